"""Choosing among listed formulas (`compare`), or among the points of a grid (`tune`).

A candidate is a formula with its estimator, and a scorer gives candidates' errors on the folds. A
fit's recipe is the formula and options that it was made with. `scope` holds the caller's variables.
"""

import math
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np
import pandas as pd

from lsqformula import limits
from lsqformula.data.sources import Source
from lsqformula.errors import DataError, FormulaError, OptionError, check_limit, listing, warn
from lsqformula.estimators.registry import ESTIMATOR_KEYWORDS, PENALTY_WEIGHT_KEYWORDS
from lsqformula.fitting.options import Options
from lsqformula.fitting.search.candidates import Candidate, Scorer, formulas_of
from lsqformula.fitting.search.choice import Choice, Tried, choose, prepare
from lsqformula.formula import parse
from lsqformula.formula.bind import match_unpenalised
from lsqformula.formula.expression import Node
from lsqformula.formula.formula import Formula
from lsqformula.results.forecast.back_transform import check_original
from lsqformula.results.model import Model
from lsqformula.rows.splits import LeaveOneOut


def _choose_among(
    source: Source, options: Options, given: Sequence[Candidate], labels: pd.Index, rule: str
) -> Choice:
    """Score all of some candidates and choose one. Warn of any that could not be scored."""
    metrics = [estimator.metric for _, estimator in given]
    if len({metric.quantile for metric in metrics if metric and metric.quantile}) > 1:
        raise OptionError(
            "Different quantiles answer different questions, so no test error can choose among "
            "them. Fit each one, and use lsq.side_by_side."
        )
    rows, candidates = prepare(source, options, given)
    # A relative metric is on the scale of its own response, so it differs between responses.
    distinct_metrics = {
        metric and (metric.name, metric.relative and formula.nodes[0])
        for (formula, _), metric in zip(given, metrics)
    }

    def strategy(scorer: Scorer, unused: Set[Node]) -> Tried:
        """Score the candidates that need none of the `unused` inputs."""
        able = [
            i
            for i, (offered, _) in enumerate(candidates)
            if unused.isdisjoint(offered.known_inputs)
        ]
        tried = [candidates[i] for i in able]
        scores = scorer.score(tried)
        if len(distinct_metrics) > 1:  # the candidates have only the RMS in common
            scores.test.loss[:] = np.nan
        return Tried(tried, scores, labels[able], len(able))

    choice = choose(rows, options, candidates, strategy, rule)
    infeasible = choice.table["train_rms"].isna()
    may_separate = [bool(method.family) and not method.terms for _, method in candidates]
    separated = infeasible & np.array(may_separate, bool)
    if separated.any():
        names = listing(labels[separated].tolist(), 3)
        warn(f"{names} cannot be chosen: a term predicts the response perfectly (separation).")
    if (infeasible & ~separated).any():
        warn(f"{listing(labels[infeasible & ~separated].tolist(), 3)} cannot meet the constraints.")
    unscored = labels[choice.table["test_rms"].isna() & ~infeasible]
    if len(unscored):
        warn(f"{listing(unscored.tolist(), 3)} cannot be chosen: some test rows get no prediction.")
    return choice


def _check_count(count: int) -> None:
    if not count:
        raise OptionError("There are no candidates. Give at least one.")
    check_limit(count, limits.CANDIDATES, "There are {} candidates", "Use a coarser grid.")


def clock_options(candidates: object) -> dict[str, Any]:
    """Return the `time=`, `panel=` and `step=` of the first fit in a list or dict of candidates."""
    if isinstance(candidates, Mapping):
        candidates = list(candidates.values())
    if not isinstance(candidates, list):  # which `compare` refuses
        return {}
    recipes = [
        candidate.recipe
        for candidate in candidates
        if isinstance(candidate, Model) and candidate.recipe
    ]
    if not recipes:
        return {}
    _, fitted_with = recipes[0]
    return {
        "time": fitted_with.time,
        "panel": list(fitted_with.panel) or None,
        "step": fitted_with.step,
    }


def _candidate_of(model: Model, source: Source, options: Options) -> Candidate:
    """Return the formula and estimator of a fit, which must have seen rows as `options` will."""
    if model.recipe is None:
        raise OptionError(
            f"The saved fit {model.formula!r} cannot be fitted to folds. Fit it again."
        )
    formula, fitted_with = model.recipe
    for name in "time", "panel", "step", "weights", "freq_weights":
        if getattr(fitted_with, name) != getattr(options, name):
            raise OptionError(
                f"The fit {model.formula!r} has {name}={getattr(fitted_with, name)!r}, but the "
                f"comparison has {getattr(options, name)!r}. Give every fit and compare the same."
            )
    if absent := [name for name in formula.columns if name not in source.columns]:
        raise DataError(f"The fit {model.formula!r} reads {listing(absent)}. Add that to the data.")
    replace(options, keywords={}).estimating(
        fitted_with.keywords
    )  # which refuses what does not combine
    return Candidate(formula, fitted_with.estimator)


def _label(candidate: str | Model) -> str:
    """Name a candidate that was given in a list."""
    if isinstance(candidate, Model):
        return ", ".join(filter(None, [candidate.formula, candidate.method]))
    return parse.as_text(candidate)


def _options_of_each(
    texts: Sequence[str], source: Source, options: Options, scope: Mapping[str, Any]
) -> list[Options]:
    """Return each formula's options, in which `unpenalised=` names only terms that it has."""
    wanted = options.keywords.get("unpenalised")
    if not (wanted and texts):
        return [options] * len(texts)
    wanted = wanted if isinstance(wanted, str) else " + ".join(wanted)
    plain = options.estimating({"unpenalised": None})
    matches = [match_unpenalised(plain.bind(text, source, scope), wanted) for text in texts]
    if absent := [name for name in matches[0] if not any(match[name] for match in matches)]:
        raise OptionError(f"unpenalised= names {listing(absent)}, which no formula has as a term.")
    kept = (" + ".join(name for name in match if match[name]) for match in matches)
    return [options.estimating({"unpenalised": terms or None}) for terms in kept]


def compare(
    formulas: Iterable[str | Model] | Mapping[Any, str | Model],
    source: Source,
    options: Options,
    scope: Mapping[str, Any],
    rule: str,
    original: bool = False,
) -> Choice:
    """Choose among a list of formulas, or a dict from names to formulas.

    A fit may stand for a formula, and brings its own estimator.
    With `original`, errors are on the scale of the column that the responses are transforms of.
    """
    check_original(original, "compare")
    if isinstance(formulas, str) or not isinstance(formulas, Iterable):
        raise OptionError("compare takes a list of formulas, or a dict from names to formulas.")
    if isinstance(formulas, Mapping):
        pairs = list(formulas.items())
    else:
        pairs = [(_label(given), given) for given in formulas]
    _check_count(len(pairs))
    texts = [given for _, given in pairs if not isinstance(given, Model)]
    bound = (
        Candidate(its_options.bind(text, source, scope), its_options.estimator)
        for text, its_options in zip(texts, _options_of_each(texts, source, options, scope))
    )
    candidates = [
        _candidate_of(given, source, options) if isinstance(given, Model) else next(bound)
        for _, given in pairs
    ]
    scheme = options.scheme(formulas_of(candidates)) if original else None
    if scheme is not None:
        if isinstance(scheme, LeaveOneOut):
            raise OptionError("original=True does not combine with leave_one_out. Use cv=10.")
        options = replace(options, cv=replace(scheme, original=True))
    labels = pd.Index([name for name, _ in pairs], name="model", tupleize_cols=False)
    return _choose_among(source, options, candidates, labels, rule)


def _check_grid(text: str, grid: Any, source: Source, options: Options) -> None:
    """Raise unless a grid maps options, or names that the formula uses, to lists of values."""
    lists = grid.values() if isinstance(grid, Mapping) else ()
    if not lists or not all(isinstance(v, Iterable) and not isinstance(v, str) for v in lists):
        raise OptionError(
            "The grid maps names to lists of values, as in {'d': range(1, 11)} or "
            "{'ridge': [0.1, 1]}."
        )
    for key in grid:
        if key in ESTIMATOR_KEYWORDS:
            if options.keywords.get(key):
                raise OptionError(f"{key} is both an option and in the grid. Keep one.")
        elif key in source.columns:
            raise OptionError(
                f"The grid's {key!r} is also a column, which the formula would use instead. Rename "
                "it in the formula and the grid."
            )
        elif key not in parse.names_in(text):
            raise FormulaError(
                f"The grid's {key!r} is not in the formula. Use it there, as in poly(x, {key}), or "
                "tune an option such as 'ridge'."
            )


def tune(
    text: str, grid: Any, source: Source, options: Options, scope: Mapping[str, Any], rule: str
) -> Choice:
    """Choose among every combination of values for names in a formula, and for options."""
    _check_grid(text, grid, source, options)
    values = [v if hasattr(v, "__len__") else list(v) for v in grid.values()]
    _check_count(math.prod(map(len, values)))
    formulas: dict[tuple[int, ...], Formula] = {}
    candidates = []
    points = list(product(*values))
    for point in points:
        named = dict(zip(grid, point))
        settings = {name: value for name, value in named.items() if name not in ESTIMATOR_KEYWORDS}
        point_options = options.estimating({name: named[name] for name in named.keys() - settings})
        # Points that differ only in the weight of a penalty share one formula, and so one design.
        key = tuple(id(named[name]) for name in named if name not in PENALTY_WEIGHT_KEYWORDS)
        key += (point_options.estimator.codes_every_level,)
        if key not in formulas:
            shown = ", ".join(f"{name} = {value}" for name, value in settings.items())
            formulas[key] = replace(
                point_options.bind(text, source, {**scope, **settings}), settings=shown
            )
        candidates.append(Candidate(formulas[key], point_options.estimator))
    names = list(grid)
    # A list cannot be a label, so it becomes a tuple.
    keys = [tuple(tuple(v) if isinstance(v, list | np.ndarray) else v for v in p) for p in points]
    if len(names) > 1:
        labels = pd.MultiIndex.from_tuples(keys, names=names)
    else:
        labels = pd.Index([key for (key,) in keys], name=names[0], tupleize_cols=False)
    return _choose_among(source, options, candidates, labels, rule)
