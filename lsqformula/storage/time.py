"""What a saved model holds of time: its calendar, and the end of each series."""

from dataclasses import replace
from typing import Any

from lsqformula.data.time.calendar import Grid
from lsqformula.data.time.clock import Calendar
from lsqformula.results import fingerprints
from lsqformula.results.model import Model
from lsqformula.results.series.forecast import is_timed
from lsqformula.results.series.history import History, history


def for_saving(model: Model) -> Model:
    """The model with the facts that forecasts need, and a calendar that holds no row's time."""
    if not is_timed(model):
        return replace(model, calendar=None)
    history(model)
    if fingerprints.are_needed(model):
        fingerprints.of_training(model)
    return model


def from_version_1(model: Model, calendar: dict[str, Any], past: dict[str, Any]) -> Model:
    """The model with the calendar and history that release 0.1.0 saved, given field by field."""
    grid = calendar["grid"] and Grid(*calendar["grid"])
    prints = past.pop("fingerprints")
    length = max(map(len, past["columns"].values()), default=0) // len(past["last"])
    facts = {**model.facts, "history": History(length, **past), "fingerprints": prints}
    return replace(model, calendar=Calendar(**{**calendar, "grid": grid}), facts=facts)
