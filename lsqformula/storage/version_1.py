"""Migration from format version 1, which release 0.1.0 wrote.

Each function takes a part of the old JSON and returns that part as version 2 would have written it.
The later migrations then apply. Version 1 saved arrays in the order of a block's columns, and that
order is read from the file itself, never from the present tuning constants.

A block is the matrix [1 X y] in memory, and coefficient order is the constant, the coefficients and
then the targets, which are the responses less any offset. A design lists the columns: a coding is
those of one factor, and a piece those of one term. A record is a class written field by field.
"""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from lsqformula.data.time import stamps
from lsqformula.data.time.calendar import Calendar
from lsqformula.data.time.step import LAST_DAY, Step
from lsqformula.formula.terms import lags
from lsqformula.results.forecast import history
from lsqformula.results.model import Model
from lsqformula.storage import version_2
from lsqformula.storage.records import Reader, Saved, Writer
from lsqformula.storage.values import read_value, write_index, write_value

# Release 0.1.0 absorbed its largest category from this many coefficients, and did not say which.
_ABSORBED_WIDTH = 500


def migrate(old: Saved, writer: Writer, reader: Reader) -> Saved:
    """Rewrite the content of a version 1 file as the present version would hold it."""
    content: Saved = version_2.migrate(_model(old))
    if old["calendar"] is None:
        return content
    # Its calendar must become today's clock, which takes more than renaming fields.
    untimed = Reader.record(reader, Model, content)  # not yet whole, so not yet checked as a model
    return writer.record(_with_time(untimed, old))


def _model(old: Saved) -> Saved:
    """Convert a model, apart from its calendar and history."""
    design, order = _design(old["design"])
    facts = {name: old[name] for name in ("has_constant", "total_squares", "log_weights")}
    missing = _dict(old["missing"])
    return _record(
        "Model",
        **_unchanged(old, "formula", "settings", "method", "weights"),
        estimate=_estimate(old["estimate"], design, order),
        covariance=old["covariance"] and _covariance(old["covariance"]),
        tally=_record("Tally", **_unchanged(old, "rows", "zero_weight"), missing=missing),
        validate=old["validation"] and _validation(old["validation"]),
        facts=_dict(facts.items()),
    )


def _record(name: str, /, **fields: Any) -> Saved:
    """Spell a record: the saved name of its class, and its fields."""
    return {"record": name, **fields}


def _unchanged(old: Saved, *names: str) -> Saved:
    """Pick the fields whose name and value need no conversion."""
    return {name: old[name] for name in names}


def _dict(pairs: Any) -> Saved:
    """Spell a dictionary as `write_value` does, from pairs that are JSON already."""
    return {"dict": [{"tuple": list(pair)} for pair in pairs]}


def _read_array(old: Saved, dtype: type = float) -> Any:
    """Read a version 1 array into NumPy."""
    values = [read_value(value) if type(value) is dict else value for value in old["values"]]
    return np.array(values, dtype).reshape(old["shape"])


def _array(old: Saved | None, dtype: type = float, rows: Any = slice(None)) -> Any:
    """Convert an array, or pass None through. `rows` picks and reorders its rows."""
    return old and write_value(_read_array(old, dtype)[rows])


def _read_index(old: Saved) -> pd.Index:
    """Read a version 1 list of labels or times into pandas."""
    values = list(map(read_value, old["values"]))
    name = read_value(old["name"])
    if old["unit"] is not None:
        return pd.DatetimeIndex(values, name=name).as_unit(old["unit"])
    return pd.Index(values, name=name, tupleize_cols=False)


def _design(old: Saved) -> tuple[Saved, list[int]]:
    """Convert a design. Also return the old block column of each entry in coefficient order."""

    def named(parts: list[Saved]) -> Saved:
        records = (
            _record("Named", name=p["name"], node=_unchanged(p, "expression")) for p in parts
        )
        return {"tuple": list(records)}

    levels, codings = [], []
    for factor in old["factors"]:
        if factor["levels"] is not None:
            levels.append(write_index(_read_index(factor["levels"])))
        coding = _record(
            "Coding",
            **_unchanged(factor, "name", "prefix"),
            node=_unchanged(factor, "expression"),
            picks=_array(factor["picks"], np.intp),
            fields=None if factor["fields"] is None else {"list": factor["fields"]},
            levels=None if factor["levels"] is None else len(levels) - 1,
            matrix=_array(factor["matrix"]),
        )
        codings.append(coding)
    # The first columns that no coefficient had were the targets: two, if there was an offset.
    listed = [0, *old["positions"][bool(old["intercept"]) :]]
    free = sorted(set(range(old["shift"]["shape"][0])) - set(listed))
    order = listed + free[: 1 + bool(old["offsets"])]
    design = _record(
        "Design",
        **_unchanged(old, "intercept", "names"),
        responses=named(old["responses"]),
        offsets=named(old["offsets"]),
        levels=levels,
        codings=codings,
        pieces=[
            _record("Piece", **_unchanged(piece, "term", "scale"), codings=piece["factors"])
            for piece in old["pieces"]
        ],
        absorbs=_absorbed(old),
        storage="dense" if old["storage"] == "dense" else "sparse",
        kinds=_dict(old["kinds"]),
        entangled={"tuple": old["entangled"]},
        origin={"tuple": [_array(old[name], rows=order) for name in ("shift", "scale")]},
    )
    return design, order


def _absorbed(old: Saved) -> int | None:
    """Find which piece release 0.1.0 absorbed: the widest main effect of plain indicators."""
    if old["storage"] != "eliminated":
        return None
    widths = {}
    for number, piece in enumerate(old["pieces"]):
        factor, *others = (old["factors"][i] for i in piece["factors"])
        if not others and factor["levels"] and not factor["matrix"] and piece["scale"] == 1:
            width = len(factor["picks"]["values"])
            if width + old["intercept"] == len(factor["levels"]["values"]):
                widths[number] = width
    widest = max(widths, key=widths.__getitem__, default=None)
    return widest if widest is not None and widths[widest] >= _ABSORBED_WIDTH else None


def _estimate(old: Saved, design: Saved, order: list[int]) -> Saved:
    """Convert an estimate, moving its arrays from block order to coefficient `order`."""

    def combination(name: str) -> Saved:
        matrix, offsets = old[name]
        return _record("Combination", matrix=_array(matrix, rows=order), offsets=_array(offsets))

    def columns(name: str) -> Saved:
        return write_value(np.array([numbers[column] for column in old[name]["values"]], np.intp))

    numbers = {column: number for number, column in enumerate(order)}
    weights = _array(old["group_weights"])
    regression = _record(
        "Regression",
        **{name: combination(name) for name in ("residual", "root", "null")},
        **{name: columns(name) for name in ("kept", "aliased")},
        **{name: _array(old[name]) for name in ("ssr", "slack")},
        absorber=weights and _record("Absorber", weights=weights),
        delicate=old["delicate"],
        low=_array(old["low"], rows=order),
    )
    sums = _record("Sums", **dict(zip(("rows", "weight", "ssr", "response"), old["sums"])))
    pinned = _dict(old["pinned"])
    return _record("Estimate", design=design, regression=regression, sums=sums, pinned=pinned)


def _covariance(old: Saved) -> Saved:
    """Convert a covariance, whose meat was a plain list of three arrays."""

    def meat(parts: list[Any] | None) -> Saved | None:
        arrays = zip(("inner", "across", "levels"), map(_array, parts or ()))
        return _record("Meat", **dict(arrays)) if parts else None

    same = _unchanged(old, "kind", "df", "sigma2", "reason")
    return _record("Covariance", **same, meat=meat(old["meat"]), unknown=meat(old["unknown"]))


def _validation(old: Saved) -> Saved:
    """Convert the results of cross-validation."""
    folds = len(old["labels"]["values"])
    return _record(
        "Validation",
        **_unchanged(old, "scheme", "by_row"),
        **{name: _array(old[name]) for name in ("train", "test", "tested", "known_spread")},
        labels=write_value(_read_index(old["labels"])),
        thetas=_array(old["theta"]),
        unseen=write_value(np.zeros(folds)),  # such rows were not scored
        absolutes=write_value(np.full(folds, math.nan)),  # nor were absolute errors summed
    )


def _with_time(model: Model, old: Saved) -> Model:
    """Add to a model its calendar and history."""
    past = old["history"]
    whole = _calendar(old["calendar"], past["month_ends"])
    series = whole.select(whole.find(_read_index(past["labels"])))
    # The first counter is trend(), at each series' last row with a response.
    counts = _read_array(past["counters"])[0].astype(int)
    ends = replace(series, last=_read_index(past["last"]), counts=counts)
    length = lags.longest_reach(history.expressions_of([model.estimate.design]), whole)
    columns = {name: pd.Series(_read_index(v)).infer_objects() for name, v in past["columns"]}
    checksums = {name: _read_array(v) for name, v in old.get("fingerprints", ())}
    facts = {"history": history.History(ends, length, columns), "checksums": checksums}
    return replace(model, calendar=whole, facts=model.facts | facts)


def _calendar(old: Saved, month_ends: bool) -> Calendar:
    """Convert format 1's calendar, which has one grid for all series and counts trading rows.

    Today's calendar gives each series its own origin on a grid of steps. The old file has either a
    regular grid, or trading days, or only an order of rows.
    """
    first = _read_index(old["first"])
    last = _read_index(old["last"])
    spacing = old["spacing"]
    widest = old["widest_gap"]
    counts = _read_array(old["counts"], int)
    phases = _read_array(old["offsets"])
    step = Step("rows")
    origins = np.zeros(len(first), int)
    days = np.zeros(len(first), int)
    if old["grid"] is not None:
        unit, origin, size = old["grid"]
        step = Step(unit, size)
        start, stop = (step.count(step.ticks(t), origin, t) for t in (first, last))
        origins = origin + start * size
        counts = stop - start + 1
        phases = start.astype(float)
        if unit == "month":
            days[:] = LAST_DAY if month_ends else last.day.to_numpy()
    elif spacing == "trading days":
        step = Step("rows", weekmask="1111100")
        widest = max(widest, 4) + 2 * np.ceil(max(widest, 4) / 5)  # from weekdays to days
    elif spacing == "rows":
        numbered = old["panel"] is None and first.dtype.kind == "i"
        widest = 1.0 if numbered and last[0] - first[0] + 1 == counts[0] else np.inf
    timed = spacing != "rows"
    return Calendar(
        time=old["time"],
        panel=() if old["panel"] is None else (old["panel"],),
        timed=timed,
        step=step,
        doubt="",
        labels=_read_index(old["labels"]),
        first=first,
        last=last,
        counts=counts,
        origins=origins,
        phases=phases,
        epochs=np.full(len(first), stamps.elapsed_units(first).min() if timed else 0.0),
        days=days,
        widest_gap=float(widest),
    )
