"""The journal table of several fits, and the choice of which coefficients to show."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from lsqformula.errors import OptionError, UnavailableError, nearest, one_of, whole_number
from lsqformula.formula.design import Design
from lsqformula.formula.hypotheses import spellings, tight
from lsqformula.report.document import Summary, TextTable, number
from lsqformula.report.summaries import lines_of
from lsqformula.results import inference
from lsqformula.results.effects import rsquared_within
from lsqformula.results.means import names_of
from lsqformula.results.model import Model

_STARS = 0.05, 0.01, 0.001
_SAFE_LABEL = re.compile(r"[\w:.\-/ ]*", re.ASCII)  # what LaTeX takes in \label


def _tested(get: Callable[[Any], Any]) -> Callable[[Model], Any]:
    return lambda model: None if model.validation is None else get(model.validation)


def _first_stage_f(model: Model) -> float | None:
    """The least, if several terms are instrumented."""
    found = model.estimate.details.get("instruments", {})
    return min((v for k, v in found.items() if k.split("[")[0] == "first_stage_f"), default=None)


# Each statistic's label, its significant digits, and its value: None or an error if it has none.
_STATISTICS: dict[str, tuple[str, int, Callable[[Model], Any]]] = {
    "response": ("Response", 0, lambda m: m.estimate.design.responses[0].name),
    "nobs": ("Rows", 0, lambda m: m.estimate.sums.rows),
    "n_clusters": ("Clusters", 0, inference.clusters),
    "rsquared": ("R-squared", 4, lambda m: m.rsquared),
    "rsquared_within": ("Within R-squared", 4, rsquared_within),
    "rsquared_adj": ("Adjusted R-squared", 4, lambda m: m.rsquared_adj),
    "rms": ("RMS", 6, lambda m: np.sqrt(m.mse)),
    "test_rms": ("Test RMS", 6, _tested(lambda validation: validation.rms)),
    "n_test": ("Test rows", 0, _tested(lambda validation: validation.counts[0])),
    "sigma": ("Sigma", 6, lambda m: np.sqrt(m.require_sigma("sigma").sigma2)),
    "df_resid": ("Residual df", 0, lambda m: m.df_resid()),
    "fvalue": ("F", 4, lambda m: inference.overall(m)[0]),
    "first_stage_f": ("First-stage F", 4, _first_stage_f),
    "llf": ("Log-likelihood", 6, lambda m: m.likelihood("llf")[0]),
    "aic": ("AIC", 6, lambda m: m.likelihood("aic")[1]),
    "bic": ("BIC", 6, lambda m: m.likelihood("bic")[2]),
    "method": ("Method", 0, lambda m: m.method),
    "cov_type": ("Standard errors", 0, lambda m: m.covariance.kind if m.covariance else "none"),
}
_USUAL = [
    *("response", "nobs", "n_clusters", "rsquared", "rsquared_within"),
    *("rms", "test_rms", "first_stage_f", "method", "cov_type"),
]


def matching(patterns: Any, designs: Sequence[Design], what: str) -> list[str]:
    """The coefficients that some patterns pick, in the patterns' order.

    A pattern is the name of a coefficient or term. Failing that, it is a regular expression.
    """
    if patterns is None:
        return []
    names = list(dict.fromkeys(name for design in designs for name in design.all_names))
    exact = {spelling: [name] for name in names for spelling in spellings(name)}
    for design in designs:
        for term, positions in inference.positions_by_term(design).items():
            for spelling in spellings(term):
                exact.setdefault(spelling, []).extend(design.all_names[i] for i in positions)
    found = []
    for pattern in names_of(patterns, f"{what}="):
        picked = exact.get(tight(pattern))
        if picked is None:
            with suppress(re.error):
                picked = list(filter(re.compile(pattern).search, names))
        if not picked:
            hint = nearest(pattern, names[:2_000])
            raise OptionError(f"{what}={pattern!r} matches no coefficient or term. {hint}")
        found += picked
    return list(dict.fromkeys(found))


def side_by_side(
    models: Mapping[str, Model],
    keep: Any,
    drop: Any,
    labels: Any,
    digits: Any,
    stars: Any,
    stats: Any,
    caption: str | None,
    label: str | None,
) -> Summary:
    """Coefficients over their standard errors, then the effects held fixed, then statistics."""
    decimals = None if digits is None else whole_number(digits, "digits", 0)
    levels, fits = _star_levels(stars), list(models.values())
    if label is not None and not (isinstance(label, str) and _SAFE_LABEL.fullmatch(label)):
        raise OptionError(f"label= takes letters, digits and ':._-' for LaTeX, not {label!r}.")

    def shown(value: Any, significant: int = 5) -> str:
        if decimals is None or not isinstance(value, float) or not np.isfinite(value):
            return number(value, significant)
        return f"{value:z.{decimals}f}"

    names, effects = _rows(fits, keep, drop)
    columns = [_cells(model, names, shown, levels) for model in fits]
    coefficients = []
    for name, *cells in zip(names, *columns):
        values, errors = zip(*cells)
        coefficients += [[name, *values]] * any(values) + [["", *errors]] * any(errors)
    present = [[name, *("Yes" if has else "No" for has in row)] for name, row in effects.items()]
    statistics = _statistics(fits, _USUAL if stats is None else names_of(stats, "stats="), shown)
    blocks = [block for block in (coefficients, present, statistics) if block]
    rows = _relabelled([row for block in blocks for row in block], labels, fits)
    rules = np.cumsum([len(block) for block in blocks])[:-1].tolist()
    parts: list[str | TextTable] = [TextTable(["", *models], rows, True, rules)]
    if any(model.covariance for model in fits):
        key = ", ".join(f"{'*' * k} p < {level:g}" for k, level in enumerate(levels, 1))
        parts.append("Standard errors are in parentheses." + (f" {key}." if key else ""))
    floats = caption is not None or label is not None
    return Summary(caption or "Models side by side", parts, (label or "") if floats else None)


def _star_levels(stars: Any) -> list[float]:
    """The p-values below which a coefficient gets one star, two, and so on."""
    if stars is None or isinstance(stars, bool):
        return list(_STARS) if stars else []
    levels = list(stars) if isinstance(stars, Iterable) else [stars]
    if not all(isinstance(level, float) and 0 < level < 1 for level in levels):
        raise OptionError(f"stars= takes True, False or p-values like [0.1, 0.05], not {stars!r}.")
    return sorted(set(levels), reverse=True)


def _rows(fits: Sequence[Model], keep: Any, drop: Any) -> tuple[list[str], dict[str, list[bool]]]:
    """The coefficients to list; and the unlisted effects, with whether each fit has them."""
    designs = [model.estimate.design for model in fits]
    lines = [list(lines_of(design)) for design in designs]
    names = list(dict.fromkeys(name for own in lines for name, at in own if at is not None))
    names = names if keep is None else matching(keep, designs, "keep")
    dropped, listed, effects = set(matching(drop, designs, "drop")), set(names), []
    for design, own in zip(designs, lines):
        short = {at for _, at in own}
        effects += [
            term
            for term, positions in inference.positions_by_term(design).items()
            if positions and positions[0] not in short
            if listed.isdisjoint(own_names := [design.all_names[i] for i in positions])
            if not dropped.issuperset(own_names)
        ]
        effects += [coding.name for coding in design.effects]
    held = [
        {
            *(p.term for p in d.pieces if any(c.levels is not None for c in p.codings)),
            *(c.name for c in d.effects),
        }
        for d in designs
    ]
    # `| year` and `C(year)` are the same effects.
    rows = {name: [not {name, f"C({name})"}.isdisjoint(own) for own in held] for name in effects}
    for name in effects:
        rows.pop(f"C({name})", None)
    return [name for name in names if name not in dropped], rows


def _cells(
    model: Model, names: Sequence[str], shown: Callable[[float], str], levels: Sequence[float]
) -> list[tuple[str, str]]:
    """Each coefficient and its standard error; empty if the model lacks it, or it is aliased."""
    positions = {name: at for at, name in enumerate(model.estimate.design.all_names)}

    def cell(at: int | None) -> tuple[str, str]:
        if at is None or np.isnan(model.theta[at]):
            return "", ""
        if model.covariance is None:
            return shown(model.theta[at]), ""
        stars = "*" * sum(model.pvalues[at] < level for level in levels)
        return shown(model.theta[at]) + stars, f"({shown(model.bse[at])})"

    return [cell(positions.get(name)) for name in names]


def _statistics(fits: Sequence[Model], names: list[str], shown: Any) -> list[list[str]]:
    """A row for each statistic that any of the fits has. A test error comes with its rows."""
    if "test_rms" in names and "n_test" not in names:
        after = names.index("test_rms") + 1
        names = [*names[:after], "n_test", *names[after:]]
    rows = []
    for name in names:
        label, significant, get = _STATISTICS[one_of(name, "Each of stats", tuple(_STATISTICS))]
        values = []
        for model in fits:
            value = None
            with suppress(UnavailableError):
                value = get(model)
            values.append("" if value is None or value != value else shown(value, significant))
        rows += [[label, *values]] * any(values)
    return rows


def _relabelled(rows: list[list[str]], labels: Any, fits: Sequence[Model]) -> list[list[str]]:
    """The rows under the caller's labels for coefficients, effects, statistics and responses."""
    if labels is None:
        return rows
    if not isinstance(labels, Mapping):
        raise OptionError("labels= takes a dict from names to the labels to show.")
    designs = [model.estimate.design for model in fits]
    known = [row[0] for row in rows] + [design.responses[0].name for design in designs]
    known += [*_STATISTICS, *(name for design in designs for name in design.all_names)]
    spelt = {spelling: name for name in known for spelling in spellings(name)}
    new = {}
    for name, text in labels.items():
        if tight(str(name)) not in spelt:
            hint = nearest(str(name), known[:2_000])
            raise OptionError(f"labels= names {name!r}, which none of the fits has. {hint}")
        new[spelt[tight(str(name))]] = str(text)
    new = {_STATISTICS[name][0]: text for name, text in new.items() if name in _STATISTICS} | new
    for row in rows:
        named = len(row) if row[0] == _STATISTICS["response"][0] else 1
        row[:named] = [new.get(cell, cell) for cell in row[:named]]
    return rows
