"""The earlier home of `results.forecast.forecast`."""

from typing import Any

from lsqformula.results.forecast import forecast as moved
from lsqformula.results.forecast.history import is_timed as is_timed


def forecast(model: Any, *args: Any) -> Any:
    return moved.forecast([model], *args)
