"""Choosing among listed formulas, or among the points of a grid."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np
import pandas as pd

from lsqformula import limits
from lsqformula.errors import FormulaError, OptionError, check_limit, listing, warn
from lsqformula.fitting.search.arena import Candidate
from lsqformula.fitting.search.contest import Contest, Judge
from lsqformula.formula import parse as parser
from lsqformula.formula.formula import Formula
from lsqformula.solving.job import Request
from lsqformula.solving.options import non_negative


def _run(request: Request, candidates: Sequence[Candidate], index: pd.Index) -> Contest:
    specs = list(dict.fromkeys(spec for spec, _ in candidates))
    judge = Judge(request, specs, any(ridge for _, ridge in candidates))
    contest = judge.decide(candidates, judge.score(candidates), index)
    infeasible = contest.table["train_rms"].isna()
    if infeasible.any():
        warn(f"{listing(index[infeasible].tolist(), 3)} cannot meet the constraints.")
    if len(unscored := index[contest.table["test_rms"].isna() & ~infeasible]):
        warn(
            f"{listing(unscored.tolist(), 3)} cannot be chosen: in some fold, the training rows "
            "are too few to predict most test rows. Use fewer folds or smaller models."
        )
    return contest


def _check_count(count: int) -> None:
    if not count:
        raise OptionError("There are no candidates. Give at least one.")
    check_limit(count, limits.CANDIDATES, "There are {} candidates", "Use a coarser grid.")


def compare(request: Request, formulas: Any, scope: Mapping[str, Any]) -> Contest:
    if isinstance(formulas, str) or not isinstance(formulas, Iterable):
        raise OptionError("compare takes a list of formulas, or a dict from names to formulas.")
    pairs = list(formulas.items()) if isinstance(formulas, Mapping) else [(f, f) for f in formulas]
    _check_count(len(pairs))
    ridge = request.options.ridge
    candidates = [Candidate(request.spec(formula, scope), ridge) for _, formula in pairs]
    index = pd.Index([name for name, _ in pairs], name="model", tupleize_cols=False)
    return _run(request, candidates, index)


def _check_grid(request: Request, formula: str, grid: Any) -> None:
    lists = grid.values() if isinstance(grid, Mapping) else ()
    if not lists or not all(isinstance(v, Iterable) and not isinstance(v, str) for v in lists):
        raise OptionError(
            "The grid maps names to lists of values, as in {'d': range(1, 11)} or "
            "{'ridge': [0.1, 1]}."
        )
    for key in grid:
        if key == "ridge" and request.options.ridge:
            raise OptionError("ridge is both an option and in the grid. Keep one.")
        if key != "ridge" and key in request.source.columns:
            raise OptionError(
                f"The grid's {key!r} is also a column, which the formula would use instead. Rename "
                "it in the formula and the grid."
            )
        if key != "ridge" and key not in parser.names_in(formula):
            raise FormulaError(
                f"The grid's {key!r} is not in the formula. Use it there, as in poly(x, {key}), or "
                "tune 'ridge'."
            )


def tune(request: Request, formula: str, grid: Any, scope: Mapping[str, Any]) -> Contest:
    _check_grid(request, formula, grid)
    values = [v if hasattr(v, "__len__") else list(v) for v in grid.values()]
    _check_count(math.prod(map(len, values)))
    specs: dict[str, Formula] = {}
    candidates, points = [], list(product(*values))
    for point in points:
        settings = dict(zip(grid, point))
        ridge = non_negative(settings.pop("ridge", request.options.ridge), "ridge")
        replace(request.options, ridge=ridge).check_method()
        key = repr([id(value) for value in settings.values()])
        if key not in specs:
            specs[key] = request.spec(formula, {**scope, **settings})
            shown = ", ".join(f"{name} = {value}" for name, value in settings.items())
            specs[key] = replace(specs[key], settings=shown)
        candidates.append(Candidate(specs[key], ridge))
    labels = [tuple(tuple(v) if isinstance(v, list | np.ndarray) else v for v in p) for p in points]
    if len(grid) > 1:
        return _run(request, candidates, pd.MultiIndex.from_tuples(labels, names=list(grid)))
    index = pd.Index([label for (label,) in labels], name=next(iter(grid)), tupleize_cols=False)
    return _run(request, candidates, index)
