"""Format version 1: each record of a model, written and read side by side."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar, get_args

import numpy as np
import pandas as pd

from lsqformula.data.dtypes import Kind
from lsqformula.data.time.calendar import Grid
from lsqformula.data.time.clock import Calendar
from lsqformula.errors import ModelFileError
from lsqformula.formula.design import Coding, Design, Piece, Storage
from lsqformula.formula.expression import Node, column_names
from lsqformula.formula.formula import Named, reach
from lsqformula.linalg.absorb import Absorber
from lsqformula.linalg.block import Combination
from lsqformula.linalg.solve import Regression
from lsqformula.results import fingerprints
from lsqformula.results.model import Model
from lsqformula.results.series.forecast import is_timed
from lsqformula.results.series.history import History, history
from lsqformula.results.validation import Validation
from lsqformula.rows.rows import Tally
from lsqformula.solving.covariance import Covariance, Meat
from lsqformula.solving.estimate import Estimate, Sums
from lsqformula.storage.values import (
    check,
    read_array,
    read_index,
    read_node,
    read_value,
    write_array,
    write_index,
    write_node,
    write_series,
    write_value,
)

T = TypeVar("T")
Saved = dict[str, Any]


def _maybe(function: Callable[..., T], value: Any, *args: Any) -> T | None:
    return None if value is None else function(value, *args)


def _text(value: Any) -> str:
    check(isinstance(value, str), "a name is not text")
    return str(value)


def write(model: Model) -> Saved:
    validation, timed = model.validation, is_timed(model)
    if validation is not None and validation.by_row:
        validation = validation.pooled()  # its folds would give the rows away
    prints = fingerprints.of_training(model) if fingerprints.are_needed(model) else {}
    return {
        "formula": model.formula,
        "settings": model.settings,
        "method": model.method,
        "weights": model.weights,
        "design": _write_design(model.estimate.design),
        "estimate": _write_estimate(model.estimate),
        "covariance": _maybe(_write_covariance, model.covariance),
        "rows": model.tally.rows,
        "missing": list(model.tally.missing.items()),
        "zero_weight": model.tally.zero_weight,
        "has_constant": model.has_constant,
        "total_squares": write_value(model.total_squares),
        "log_weights": write_value(model.log_weights),
        "validation": _maybe(_write_validation, validation),
        "calendar": _maybe(_write_calendar, model.calendar if timed else None),
        "history": _write_history(history(model)) if timed else None,
        "fingerprints": [[name, write_array(values)] for name, values in prints.items()],
    }


def read(saved: Saved, context: Mapping[str, Any]) -> Model:
    design = _read_design(saved["design"], context)
    estimate = _read_estimate(saved["estimate"], design)
    facts: dict[str, Any] = {
        name: float(read_value(saved[name]))
        for name in ("has_constant", "total_squares", "log_weights")
    }
    if saved["calendar"] is not None:
        facts["history"] = _read_history(saved["history"], design)
    missing = {_text(name): int(count) for name, count in saved["missing"]}
    model = Model(
        formula=_text(saved["formula"]),
        estimate=estimate,
        method=_maybe(_text, saved["method"]),
        covariance=_maybe(_read_covariance, saved["covariance"], estimate),
        weights=_maybe(_text, saved["weights"]),
        tally=Tally(int(saved["rows"]), missing, int(saved["zero_weight"])),
        calendar=_maybe(_read_calendar, saved["calendar"]),
        validate=_maybe(_read_validation, saved["validation"], len(design.names)),
        settings=_text(saved["settings"]),
        facts=facts,
    )
    if model.calendar is not None and fingerprints.are_needed(model):
        count, prints = len(model.calendar.labels), saved["fingerprints"]
        facts["fingerprints"] = {_text(name): read_array(values, count) for name, values in prints}
    return model


def _write_term(name: str, node: Node) -> Saved:
    try:
        return {"name": name, "expression": write_node(node)}
    except ModelFileError as error:
        raise ModelFileError(f"The term {name} cannot be saved. {error}") from None


def _write_design(design: Design) -> Saved:
    def coding(c: Coding) -> Saved:
        return {
            **_write_term(c.name, c.node),
            "picks": write_array(c.picks),
            "fields": c.fields,
            "levels": _maybe(write_index, c.levels),
            "matrix": write_array(c.matrix),
            "prefix": c.prefix,
        }

    numbers = {id(c): i for i, c in enumerate(design.codings)}
    return {
        "responses": [_write_term(*part) for part in design.responses],
        "offsets": [_write_term(*part) for part in design.offsets],
        "intercept": design.intercept,
        "factors": [coding(c) for c in design.codings],
        "pieces": [
            {"term": p.term, "factors": [numbers[id(c)] for c in p.codings], "scale": p.scale}
            for p in design.pieces
        ],
        "storage": design.storage,
        "kinds": list(design.kinds.items()),
        "entangled": design.entangled,
        "shift": write_array(design.shift),
        "scale": write_array(design.scale),
        "names": design.names,
        "positions": design.positions.tolist(),
    }


def _read_design(saved: Saved, context: Mapping[str, Any]) -> Design:
    def named(part: Saved) -> Named:
        return Named(_text(part["name"]), read_node(part["expression"], context))

    def coding(part: Saved) -> Coding:
        (name, node), levels = named(part), _maybe(read_index, part["levels"])
        picks = None if part["picks"] is None else read_array(part["picks"], None, dtype=np.intp)
        fields = None if part["fields"] is None else list(map(_text, part["fields"]))
        matrix = None
        if levels is not None:
            matrix = _maybe(read_array, part["matrix"], len(fields or ()), len(levels))
            within = picks is not None and ((picks >= 0) & (picks < len(levels))).all()
            check(within and levels.is_unique, "levels do not match")
        return Coding(node, name, picks, fields, levels, matrix, _text(part["prefix"]))

    codings = [coding(part) for part in saved["factors"]]
    design = Design(
        responses=tuple(map(named, saved["responses"])),
        offsets=tuple(map(named, saved["offsets"])),
        intercept=bool(saved["intercept"]),
        pieces=tuple(
            Piece(_text(p["term"]), tuple(codings[i] for i in p["factors"]), float(p["scale"]))
            for p in saved["pieces"]
        ),
        storage="absorbed" if saved["storage"] == "eliminated" else saved["storage"],
        kinds=dict(saved["kinds"]),
        entangled=tuple(map(_text, saved["entangled"])),
        origin=(read_array(saved["shift"], None), read_array(saved["scale"], None)),
    )
    check(design.storage in get_args(Storage), "its storage is unknown")
    check(set(design.kinds.values()) <= set(get_args(Kind)), "a kind is unknown")
    check(len(design.responses) == 1, "it has several responses")
    check(len(design.shift) == len(design.scale) == design.layout.size, "sizes do not match")
    check(design.names == saved["names"], "its terms do not match its names")
    check(design.positions.tolist() == saved["positions"], "its terms do not match its columns")
    check(set(column_names(*design.predictors)) <= set(design.kinds), "a column has no kind")
    return design


def _write_estimate(estimate: Estimate) -> Saved:
    regression = estimate.regression
    combinations = {
        "residual": regression.residual,
        "root": regression.root,
        "null": regression.null,
    }
    arrays = ("ssr", "kept", "aliased", "slack", "low")
    pairs = {name: [c.matrix, c.offsets] for name, c in combinations.items()}
    return {
        **{name: list(map(write_array, pair)) for name, pair in pairs.items()},
        **{name: write_array(getattr(regression, name)) for name in arrays},
        "group_weights": write_array(regression.absorber.weights if regression.absorber else None),
        "delicate": regression.delicate,
        "sums": list(map(write_value, estimate.sums)),
        "pinned": list(estimate.pinned.items()),
    }


def _read_estimate(saved: Saved, design: Design) -> Estimate:
    size, groups = design.layout.size, design.absorbed_levels
    kept, aliased = (read_array(saved[name], None, dtype=np.intp) for name in ("kept", "aliased"))
    check(sorted([*kept, *aliased]) == sorted(design.order), "its solution lacks some terms")

    def combination(name: str, count: int | None) -> Combination:
        matrix = read_array(saved[name][0], size, count)
        check(np.isfinite(matrix).all(), "a coefficient is not finite")
        offsets = read_array(saved[name][1], groups, matrix.shape[1]) if groups else None
        return Combination(matrix, offsets)

    regression = Regression(
        residual=combination("residual", 1),
        ssr=read_array(saved["ssr"], 1),
        root=combination("root", None),
        kept=kept,
        aliased=aliased,
        null=combination("null", len(aliased)),
        slack=read_array(saved["slack"], len(aliased)),
        absorber=Absorber(read_array(saved["group_weights"], groups)) if groups else None,
        delicate=bool(saved["delicate"]),
        low=_maybe(read_array, saved["low"], size, 1),
    )
    rows, *sums = map(read_value, saved["sums"])
    check(rows > 0 and sums[0] > 0, "it has no rows")
    pinned = {int(i): float(value) for i, value in saved["pinned"]}
    return Estimate(design, regression, Sums(int(rows), *map(float, sums)), pinned)


def _write_covariance(covariance: Covariance) -> Saved:
    meats = {"meat": covariance.meat, "unknown": covariance.unknown}
    return {
        "kind": covariance.kind,
        "df": covariance.df,
        "sigma2": write_value(covariance.sigma2),
        "reason": covariance.reason,
        **{name: meat and list(map(write_array, meat)) for name, meat in meats.items()},
    }


def _read_covariance(saved: Saved, estimate: Estimate) -> Covariance:
    width, groups = estimate.coordinates, estimate.design.absorbed_levels

    def meat(parts: list[Any]) -> Meat:
        inner = read_array(parts[0], *[width] * min(len(parts[0]["shape"]), 2))
        levels = read_array(parts[2], groups) if groups else None
        return Meat(inner, _maybe(read_array, parts[1], groups, width), levels)

    return Covariance(
        kind=_text(saved["kind"]),
        df=int(saved["df"]),
        sigma2=float(read_value(saved["sigma2"])),
        meat=meat(saved["meat"]),
        unknown=_maybe(meat, saved["unknown"]),
        reason=_text(saved["reason"]),
    )


def _write_validation(validation: Validation) -> Saved:
    arrays = "train", "test", "tested", "theta", "known_spread"
    return {
        "scheme": validation.scheme,
        "labels": write_index(validation.labels),
        "by_row": validation.by_row,
        **{name: write_array(getattr(validation, name)) for name in arrays},
    }


def _read_validation(saved: Saved, width: int) -> Validation:
    labels = read_index(saved["labels"])
    return Validation(
        scheme=_text(saved["scheme"]),
        labels=labels,
        train=read_array(saved["train"], len(labels), len(Sums._fields)),
        test=read_array(saved["test"], len(labels), len(Sums._fields)),
        tested=read_array(saved["tested"], len(labels)),
        unseen=np.zeros(len(labels)),
        absolutes=np.full(len(labels), np.nan),
        thetas=read_array(saved["theta"], len(labels), width),
        by_row=bool(saved["by_row"]),
        known_spread=_maybe(read_array, saved["known_spread"], 3, width),
    )


def _write_calendar(calendar: Calendar) -> Saved:
    indexes = {name: write_index(getattr(calendar, name)) for name in ("labels", "first", "last")}
    return {
        "time": calendar.time,
        "panel": calendar.panel,
        "spacing": calendar.spacing,
        "grid": calendar.grid,
        "counts": write_array(calendar.counts),
        "offsets": write_array(calendar.offsets),
        "widest_gap": calendar.widest_gap,
        **indexes,
    }


def _read_calendar(saved: Saved) -> Calendar:
    labels, first, last = (read_index(saved[name]) for name in ("labels", "first", "last"))
    grid = None if saved["grid"] is None else Grid(*saved["grid"])
    spacings = ("grid",) if grid else ("trading days", "irregular", "rows")
    check(
        saved["spacing"] in spacings and (grid is None or grid.step > 0), "its spacing is unknown"
    )
    check(len(labels) == len(first) == len(last), "its calendar is inconsistent")
    time, panel = _maybe(_text, saved["time"]), _maybe(_text, saved["panel"])
    counts, offsets = (read_array(saved[n], len(labels), dtype=int) for n in ("counts", "offsets"))
    spacing, widest = saved["spacing"], float(saved["widest_gap"])
    return Calendar(time, panel, spacing, grid, labels, first, last, counts, offsets, widest)


def _write_history(past: History) -> Saved:
    return {
        "columns": [[name, write_series(series, name)] for name, series in past.columns.items()],
        "labels": write_index(past.labels),
        "last": write_index(past.last),
        "counters": write_array(past.counters),
        "month_ends": past.month_ends,
    }


def _read_history(saved: Saved, design: Design) -> History:
    length = max(map(reach, [*design.predictors, design.responses[0].node]))
    columns = {
        _text(name): pd.Series(read_index(values)).infer_objects()
        for name, values in saved["columns"]
    }
    labels, last = read_index(saved["labels"]), read_index(saved["last"])
    complete = all(len(column) == length * len(last) for column in columns.values())
    check(complete and len(labels) == len(last), "its history is incomplete")
    counters = read_array(saved["counters"], 3, len(last))
    return History(length, columns, labels, last, counters, bool(saved["month_ends"]))
