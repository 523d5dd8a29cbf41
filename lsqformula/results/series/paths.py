"""The earlier home of `results.forecast.responses`."""

from lsqformula.results.forecast.responses import level_of as level_of
