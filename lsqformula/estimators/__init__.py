"""How a Problem becomes coefficients: one estimator to a file. least_squares.py has the seam."""
