"""Blocks of numbers to a Gram, and a Gram to a solution. Arrays only: no pandas, no names."""
