"""What a time series model can say beyond its rows: forecasts, their intervals and backtests."""
