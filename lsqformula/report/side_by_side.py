"""The journal table of several fits, and the choice of which coefficients to show."""

import re
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from lsqformula.errors import OptionError, UnavailableError, nearest, one_of, whole_number
from lsqformula.estimators.instruments import first_stage_fs
from lsqformula.formula.design import Design
from lsqformula.formula.expression import describe
from lsqformula.formula.hypotheses import spellings, tight
from lsqformula.report.coefficients import rows_of
from lsqformula.report.document import Summary, TextTable, number
from lsqformula.report.summaries import lines_of
from lsqformula.results import inference
from lsqformula.results.effects import crossing, rsquared_within
from lsqformula.results.means import names_of
from lsqformula.results.model import Model

_STARS = 0.05, 0.01, 0.001
_SAFE_LABEL = re.compile(r"[\w:.\-/ ]*", re.ASCII)  # what LaTeX takes in \label


def _tested(get: Callable[[Any], Any]) -> Callable[[Model], Any]:
    return lambda model: None if model.validation is None else get(model.validation)


def _first_stage_f(model: Model) -> float | None:
    """The least, if several terms are instrumented."""
    return min(first_stage_fs(model.estimate.details.get("instruments", {})), default=None)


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
    "n_unseen": ("with unseen levels", 0, _tested(lambda v: v.counts[1] or np.nan)),
    "n_unscored": ("more with no prediction", 0, _tested(lambda v: v.counts[2] or np.nan)),
    "sigma": ("Sigma", 6, lambda m: np.sqrt(m.require_sigma("sigma").sigma2)),
    "df_resid": ("Residual df", 0, lambda m: m.df_resid()),
    "fvalue": ("F", 4, lambda m: inference.overall(m)[0]),
    "first_stage_f": ("First-stage F, equal variances", 4, _first_stage_f),
    "llf": ("Log-likelihood", 6, lambda m: m.likelihood("llf")[0]),
    "aic": ("AIC", 6, lambda m: m.likelihood("aic")[1]),
    "bic": ("BIC", 6, lambda m: m.likelihood("bic")[2]),
    "method": ("Method", 0, lambda m: m.method or "least squares"),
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

    designs = [model.estimate.design for model in fits]
    kept, dropped = _coefficients(designs, keep), set(matching(drop, designs, "drop"))
    listed = rows_of(designs, kept, dropped)
    present = _effect_rows(designs, set(kept), dropped)
    usual = [name for name in _USUAL if name != "method" or any(model.method for model in fits)]
    statistics = _statistics(fits, usual if stats is None else names_of(stats, "stats="), shown)
    renamed = _renamed(labels, [row[0] for row in (*present, *statistics)], designs)
    coefficients = []
    for row in listed:
        values, errors = zip(*(_cell(*pair, shown, levels) for pair in zip(fits, row.positions)))
        coefficients += [[row.heading(renamed), *values]] * any(values)
        coefficients += [["", *errors]] * any(errors)
    for line in (*present, *statistics):
        named = len(line) if line[0] == _STATISTICS["response"][0] else 1
        line[:named] = [renamed.get(cell, cell) for cell in line[:named]]
    blocks = [block for block in (coefficients, present, statistics) if block]
    rows = [line for block in blocks for line in block]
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


def _coefficients(designs: Sequence[Design], keep: Any) -> list[str]:
    """Those asked for, or else those that each fit's summary lists."""
    if keep is not None:
        return matching(keep, designs, "keep")
    lines = (line for design in designs for line in lines_of(design))
    return list(dict.fromkeys(name for name, at in lines if at is not None))


def _effect_rows(designs: Sequence[Design], kept: set[str], dropped: set[str]) -> list[list[str]]:
    """Yes or No for each absorbed effect, and for each category that is too large to list."""
    held, labels = [], dict[Hashable, str]()
    for design in designs:
        terms = {piece.term: _identity(design, piece.term) for piece in design.pieces}
        effects: dict[Hashable, str] = {crossing(c): c.name for c in design.effects}
        held.append({*terms.values(), *effects})
        listed = {at for _, at in lines_of(design)}
        for term, positions in inference.positions_by_term(design).items():
            own = {design.all_names[i] for i in positions}
            if own - dropped and positions[0] not in listed and own.isdisjoint(kept):
                labels.setdefault(terms[term], term)
        labels |= effects
    return [
        [name, *("Yes" if key in own else "No" for own in held)] for key, name in labels.items()
    ]


def _identity(design: Design, term: str) -> Hashable:
    """What makes two terms the same effects, as `factor(year)` and `| year` are."""
    codings = [c for piece in design.pieces if piece.term == term for c in piece.codings]
    return term if any(coding.levels is None for coding in codings) else crossing(*codings)


def _cell(
    model: Model, at: int | None, shown: Callable[[float], str], levels: Sequence[float]
) -> tuple[str, str]:
    """A coefficient and its standard error; empty if the model lacks it, or it is aliased."""
    if at is None or np.isnan(model.theta[at]):
        return "", ""
    if model.covariance is None:
        return shown(model.theta[at]), ""
    stars = "*" * sum(model.pvalues[at] < level for level in levels)
    return shown(model.theta[at]) + stars, f"({shown(model.bse[at])})"


def _statistics(fits: Sequence[Model], names: list[str], shown: Any) -> list[list[str]]:
    """A row for each statistic that any of the fits has. A test error comes with its rows."""
    if "test_rms" in names and "n_test" not in names:
        after = names.index("test_rms") + 1
        names = [*names[:after], "n_test", "n_unseen", "n_unscored", *names[after:]]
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


def _renamed(labels: Any, headings: list[str], designs: Sequence[Design]) -> dict[str, str]:
    """The caller's labels, under each name that they stand for, however that was spelt.

    Those are the names of coefficients, factors, responses, statistics and other `headings`.
    """
    if labels is None:
        return {}
    if not isinstance(labels, Mapping):
        raise OptionError("labels= takes a dict from names to the labels to show.")
    known = [*headings, *(design.responses[0].name for design in designs)]
    known += [coding.name for design in designs for coding in design.codings]
    known += [name for design in designs for name in design.all_names]
    # A category goes by its column's name too, and a statistic by its name in `stats=`.
    aliases = [(describe(c.node), c.name) for design in designs for c in design.categories]
    aliases += [(name, label) for name, (label, _, _) in _STATISTICS.items()]
    meanings: dict[str, list[str]] = {}
    for typed, name in (*aliases, *zip(known, known)):
        for spelling in spellings(typed):
            meanings.setdefault(spelling, []).append(name)
    for name in labels:
        if tight(str(name)) not in meanings:
            hint = nearest(str(name), dict.fromkeys([*known[:2_000], *_STATISTICS]))
            raise OptionError(f"labels= names {name!r}, which none of the fits has. {hint}")
    found = {own: str(text) for name, text in labels.items() for own in meanings[tight(str(name))]}
    return found | {str(name): str(text) for name, text in labels.items()}
