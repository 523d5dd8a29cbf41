"""The earlier home of `results.forecast.baselines`."""

from lsqformula.results.forecast.baselines import baselines as baselines
