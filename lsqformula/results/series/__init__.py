"""What a fitted time series model can say beyond its rows."""
