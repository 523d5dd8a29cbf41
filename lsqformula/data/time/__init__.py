"""Rows in time order, and what a step of time is."""
