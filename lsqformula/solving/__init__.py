"""What every estimator works with: a Problem, the Estimate that it yields, and its covariance."""
