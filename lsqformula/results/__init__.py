"""One fitted model: its covariance, validation, predictions and tests."""
