"""The estimators, which turn a model's rows into coefficients. base.py has their interface."""
