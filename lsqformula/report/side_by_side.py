"""The regression table of a journal: several fits, with a column each.

It has three blocks of rows: coefficients over their standard errors, Yes or No for each fixed or
random effect with the spreads of the random ones, and statistics.

A design describes a fit's model matrix. A piece is one term's columns in it, which are products of
those of its codings, one for each factor.
"""

import re
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from itertools import chain, product
from typing import NamedTuple

import numpy as np

from lsqformula.errors import (
    OptionError,
    UnavailableError,
    name_list,
    nearest,
    one_of,
    whole_number,
)
from lsqformula.estimators.instruments import first_stage_fs
from lsqformula.formula import outcomes
from lsqformula.formula.coding import Coding
from lsqformula.formula.design import Design
from lsqformula.formula.expression import describe
from lsqformula.formula.hypotheses import normalised, spellings
from lsqformula.report import coefficients
from lsqformula.report.document import Summary, TextTable, number
from lsqformula.results import event_studies, random_effects, terms, wald
from lsqformula.results.coefficients import rsquared_within
from lsqformula.results.model import Model
from lsqformula.results.validation import Validation

Names = str | Iterable[str] | None
Row = list[str]  # a heading, and then a cell for each fit
_STARS = 0.05, 0.01, 0.001
_RESIDUAL_SD = "SD of residuals"
_SAFE_LABEL = re.compile(r"[\w:.\-/ ]*", re.ASCII)  # what LaTeX takes in \label
Value = float | str | None


class _NamePart(NamedTuple):
    """One factor's part in a coefficient's name, as "g[T.b]" is in "x:g[T.b]"."""

    factor: str
    label: str  # begins with the factor's name
    reference: str  # for a category, what its levels are compared with; else empty


class _SharedRow(NamedTuple):
    """A coefficient, and its position in each fit, or None in a fit that lacks it."""

    name: str
    parts: tuple[_NamePart, ...]
    positions: list[int | None]
    reference: str = ""  # what it is compared with, if the fits differ in that

    def heading(self, labels: Mapping[str, str]) -> str:
        """Return the row's heading, using any label for its whole name or for its categories."""
        relabelled = {
            part: labels[part.factor] + part.label.removeprefix(part.factor)
            for part in self.parts
            if part.reference and part.factor in labels
        }
        name = self.name
        if name in labels:
            name = labels[name]
        elif relabelled:
            name = ":".join(relabelled.get(part, part.label) for part in self.parts)
        return f"{name} ({self.reference})" if self.reference else name


class _Format(NamedTuple):
    """How the table writes its numbers."""

    decimals: int | None  # None for significant digits
    star_levels: list[float]  # the p-values below which a coefficient gets one star, two, and so on
    exp: bool = False  # whether coefficients are exponentiated

    @classmethod
    def checked(cls, digits: int | None, stars: bool | Iterable[float] | None) -> "_Format":
        """Read the options `digits=` and `stars=`."""
        decimals = None if digits is None else whole_number(digits, "digits", 0)
        if stars is None or isinstance(stars, bool):
            return cls(decimals, list(_STARS) if stars else [])
        levels = list(stars) if isinstance(stars, Iterable) else [stars]
        if not all(isinstance(level, float) and 0 < level < 1 for level in levels):
            raise OptionError(
                f"stars= takes True, False or p-values like [0.1, 0.05], not {stars!r}."
            )
        return cls(decimals, sorted(set(levels), reverse=True))

    def text(self, value: Value, significant: int = 5) -> str:
        """Write a value to the caller's decimal places, or else to so many significant digits."""
        if value is None:
            return ""
        if self.decimals is None or not isinstance(value, float) or not np.isfinite(value):
            return number(value, significant)
        return f"{value:z.{self.decimals}f}"

    def coefficient(self, model: Model, position: int | None) -> tuple[str, str]:
        """Write a coefficient with its stars, and its standard error. An absent one is blank."""
        if position is None or np.isnan(model.theta[position]):
            return "", ""
        if model.covariance is None:
            return self._estimate(model.theta[position])
        return self._estimate(model.theta[position], model.bse[position], model.pvalues[position])

    def effect_on_treated(self, model: Model) -> tuple[str, str]:
        """Write the average effect of a `sunab` term as a coefficient is written."""
        if event_studies.sunab_piece(model.estimate.design) is None:
            return "", ""
        effect = event_studies.att(model, None, 0.05).iloc[0]
        return self._estimate(effect["estimate"], effect.get("std_err"), effect.get("p", np.nan))

    @np.errstate(over="ignore")
    def _estimate(
        self, value: float, error: float | None = None, pvalue: float = np.nan
    ) -> tuple[str, str]:
        if self.exp:
            value = np.exp(value)
            error = error and error * value  # by the delta method
        stars = "*" * sum(pvalue < level for level in self.star_levels)
        return self.text(value) + stars, "" if error is None else f"({self.text(error)})"

    def footnote(self) -> str:
        """Write the key to the parentheses and stars."""
        key = ", ".join(f"{'*' * k} p < {level:g}" for k, level in enumerate(self.star_levels, 1))
        ratios = "Coefficients are exponentiated. " if self.exp else ""
        return f"{ratios}Standard errors are in parentheses." + (f" {key}." if key else "")


def table(
    columns: Mapping[str, Model],
    *,
    keep: Names,
    drop: Names,
    labels: Mapping[str, str] | None,
    digits: int | None,
    stars: bool | Iterable[float],
    exp: bool,
    stats: Names,
    caption: str | None,
    label: str | None,
) -> Summary:
    """Build the table for some models, by column heading. `lsq.side_by_side` has the options."""
    style = _Format.checked(digits, stars)._replace(exp=exp)
    if label is not None and not (isinstance(label, str) and _SAFE_LABEL.fullmatch(label)):
        raise OptionError(f"label= takes letters, digits and ':._-' for LaTeX, not {label!r}.")
    models = list(columns.values())
    for model in models if exp else ():
        coefficients.require_ratios(model)
    designs = [model.estimate.design for model in models]
    if keep is None:
        kept = [name for design in designs for name in coefficients.shown_by_default(design)]
    else:
        kept = coefficients.matching(keep, designs, "keep")
    dropped = set(coefficients.matching(drop, designs, "drop"))

    effect_rows = _effect_rows(designs, set(kept), dropped)
    if stats is None:
        effect_rows += _spread_rows(models, style)
    statistic_rows = _statistic_rows(stats, models, style)
    renamed = _resolve_labels(labels, [*effect_rows, *statistic_rows], designs)
    for row in (*effect_rows, *statistic_rows):
        is_response = row[0] == _STATISTICS["response"].label
        named = slice(None if is_response else 1)  # the responses' names take labels too
        row[named] = [renamed.get(cell, cell) for cell in row[named]]

    coefficient_rows = _coefficient_rows(
        models, _shared_rows(designs, kept, dropped), renamed, style
    )
    blocks = coefficient_rows, effect_rows, statistic_rows
    rules = np.cumsum([len(block) for block in blocks if block])[:-1].tolist()
    body = TextTable(["", *columns], list(chain(*blocks)), decimal=True, rules=rules)
    if label is None and caption is not None:
        label = ""  # which still makes LaTeX float the table
    return Summary(caption or "Models side by side", [body, *_footnotes(columns, style)], label)


def _footnotes(columns: Mapping[str, Model], style: _Format) -> list[str]:
    """Write the key to the table, and name the models that have no tests."""
    footnotes = [style.footnote()] if any(model.covariance for model in columns.values()) else []
    if untested := [heading for heading, model in columns.items() if model.untestable]:
        footnotes.append(
            f"No tests for {', '.join(untested)}: the data chose the terms, or values were imputed."
        )
    return footnotes


def _coefficient_rows(
    models: Sequence[Model], shared: list[_SharedRow], renamed: Mapping[str, str], style: _Format
) -> list[Row]:
    """Write a row for each coefficient, and one of standard errors below it, unless it is blank."""
    written = [("Effect on the treated", map(style.effect_on_treated, models))]
    written += [(r.heading(renamed), map(style.coefficient, models, r.positions)) for r in shared]
    rows = []
    for heading, cells in written:
        values, errors = zip(*cells)
        if any(values):
            rows.append([heading, *values])
        if any(errors):
            rows.append(["", *errors])
    return rows


def _effect_rows(designs: Sequence[Design], kept: set[str], dropped: set[str]) -> list[Row]:
    """Write Yes or No for each absorbed or random effect, and each term too large to list."""
    headings: dict[Hashable, str] = {}
    keys_by_fit = []
    for design in designs:
        random = {(t.categories, frozenset(t.labels)): t.in_brackets for t in design.random_terms}
        of_random = {piece.term for term in design.random_terms for piece in term.pieces}
        fixed = (term for term in terms.term_names(design) if term not in of_random)
        keys = {term: _effect_key(design, term) for term in fixed}
        listed = {position for _, position in coefficients.summary_lines(design)}
        for term, positions in terms.positions_by_term(design).items():
            names = {design.all_names[i] for i in positions if term in keys}
            if names - dropped and positions[0] not in listed and names.isdisjoint(kept):
                headings.setdefault(keys[term], term)
        absorbed = {terms.crossed_categories(effect): effect.name for effect in design.effects}
        headings.update([*absorbed.items(), *random.items()])
        keys_by_fit.append({*keys.values(), *absorbed, *random})
    return [
        [heading, *("Yes" if key in present else "No" for present in keys_by_fit)]
        for key, heading in headings.items()
    ]


def _spread_rows(models: Sequence[Model], style: _Format) -> list[Row]:
    """Write the standard deviation of each random effect, and of the noise beside them."""
    cells: dict[str, list[str]] = {}
    for i, model in enumerate(models):
        if model.estimate.design.random_terms and model.has_variances:
            sigma2 = model.require_variances("side_by_side")
            spreads = random_effects.variance_components(model.estimate, sigma2)["std_dev"]
            for (group, effect), value in spreads.items():
                heading = f"SD of {effect} by {group}" if effect else _RESIDUAL_SD
                cells.setdefault(heading, [""] * len(models))[i] = style.text(value)
    return [[heading, *cells[heading]] for heading in sorted(cells, key=_RESIDUAL_SD.__eq__)]


def _effect_key(design: Design, term: str) -> Hashable:
    """Return a key that is equal for the same effects, such as `factor(year)` and `| year`."""
    codings = terms.codings_of(design, term)
    if any(coding.levels is None for coding in codings):
        return term
    return terms.crossed_categories(*codings)


def _resolve_labels(
    labels: Mapping[str, str] | None, rows: list[Row], designs: Sequence[Design]
) -> dict[str, str]:
    """Key the caller's labels by the table's own names, however the caller spelt those.

    A label can be for a coefficient, a factor, a response, or the heading of one of the `rows`.
    """
    if labels is None:
        return {}
    if not isinstance(labels, Mapping):
        raise OptionError("labels= takes a dict from names to the labels to show.")
    known = [row[0] for row in rows]
    known += [design.responses[0].name for design in designs]
    known += [coding.name for design in designs for coding in design.codings]
    known += [name for design in designs for name in design.all_names]
    # A category goes by its column's name too, and a statistic by its name in `stats=`.
    aliases = [(describe(c.node), c.name) for design in designs for c in design.categories]
    aliases += [(name, statistic.label) for name, statistic in _STATISTICS.items()]
    aliases += [(name, name) for name in known]
    meanings: dict[str, list[str]] = {}
    for alias, name in aliases:
        for spelling in spellings(alias):
            meanings.setdefault(spelling, []).append(name)
    resolved: dict[str, str] = {}
    for typed, text in labels.items():
        if normalised(str(typed)) not in meanings:
            hint = nearest(str(typed), dict.fromkeys([*known[:2_000], *_STATISTICS]))
            raise OptionError(f"labels= names {typed!r}, which none of the fits has. {hint}")
        resolved |= dict.fromkeys(meanings[normalised(str(typed))], str(text))
    return resolved | {str(typed): str(text) for typed, text in labels.items()}  # exact names win


def _shared_rows(
    designs: Sequence[Design], names: Iterable[str], dropped: Iterable[str]
) -> list[_SharedRow]:
    """Return the rows for some coefficient names, in their order, without the dropped ones.

    `x:z` and `z:x` share a row. Two that are called `g[T.c]` do not, if their baselines differ.
    """
    key_of: dict[str, frozenset[str]] = {}  # a name's labels, in no order
    versions: dict[frozenset[str], dict[frozenset[_NamePart], _SharedRow]] = {}
    for i, design in enumerate(designs):
        for position, (name, parts) in enumerate(zip(design.all_names, _name_parts(design))):
            key_of[name] = frozenset(part.label for part in parts)
            by_reference = versions.setdefault(key_of[name], {})
            blank = _SharedRow(name, parts, [None] * len(designs))
            by_reference.setdefault(frozenset(parts), blank).positions[i] = position
    dropped_keys = {key_of[name] for name in dropped}
    rows = []
    for key in dict.fromkeys(key_of[name] for name in names):
        if key not in dropped_keys:
            common = frozenset.intersection(*versions[key])
            for row in versions[key].values():  # each is marked with what sets it apart
                references = [part.reference for part in row.parts if part not in common]
                rows.append(row._replace(reference="; ".join(references)))
    return rows


def _name_parts(design: Design) -> Iterator[tuple[_NamePart, ...]]:
    """Yield the parts of each coefficient's name, in the order of `design.all_names`."""
    if design.intercept:
        yield ()
    for piece in design.pieces:
        by_factor = []
        for coding in piece.codings:
            reference = _reference(coding)
            by_factor.append([_NamePart(coding.name, label, reference) for label in coding.labels])
        # A piece's first factor varies fastest, and a product's last.
        yield from (parts[::-1] for parts in product(*by_factor[::-1]))


def _reference(coding: Coding) -> str:
    """Say what a category's coefficients are measured against. A number has no such thing."""
    if coding.levels is None:
        return ""
    if coding.matrix is not None:  # contrasts whose columns rest on all the levels
        return f"levels {', '.join(map(str, coding.levels))}"
    baselines = coding.levels.delete(coding.picked)
    return f"baseline {', '.join(map(str, baselines))}" if len(baselines) else "no baseline"


class _Statistic(NamedTuple):
    """One row at the foot of the table."""

    label: str
    compute: Callable[[Model], Value]
    digits: int = 0  # significant ones, for a value that is neither text nor a count

    def of(self, model: Model) -> Value:
        """Return the value for a model, or None if it is NaN or has no formula there."""
        try:
            value = self.compute(model)
        except UnavailableError:
            return None
        return None if isinstance(value, float) and np.isnan(value) else value


def _of_validation(compute: Callable[[Validation], Value]) -> Callable[[Model], Value]:
    """Turn a statistic of the folds into one of a model, which is None without `cv=`."""
    return lambda model: None if model.validation is None else compute(model.validation)


def _first_stage_f(model: Model) -> float | None:
    """Return the first-stage F of the most weakly instrumented term, if there is any."""
    return min(first_stage_fs(model.estimate.instrument_tests or {}), default=None)


def _success(model: Model) -> str | None:
    """Return the label whose probability a binomial fit models, if its response has labels."""
    labels = outcomes.labels_of(model.estimate.design.responses[0].node)
    return None if labels is None else str(labels[1])


_STATISTICS = {
    "response": _Statistic("Response", lambda m: m.estimate.design.responses[0].name),
    "success": _Statistic("Success", _success),
    "nobs": _Statistic("Rows", lambda m: m.estimate.sums.rows),
    "n_clusters": _Statistic("Clusters", wald.cluster_count),
    "rsquared": _Statistic("R-squared", lambda m: None if m.estimate.family else m.rsquared, 4),
    "rsquared_deviance": _Statistic(
        "Deviance R-squared", lambda m: m.rsquared if m.estimate.family else None, 4
    ),
    "rsquared_marginal": _Statistic("Marginal R-squared", lambda m: m.mixed_rsquared("")[0], 4),
    "rsquared_conditional": _Statistic(
        "Conditional R-squared", lambda m: m.mixed_rsquared("")[1], 4
    ),
    "rsquared_within": _Statistic("Within R-squared", rsquared_within, 4),
    "rsquared_adj": _Statistic("Adjusted R-squared", lambda m: m.rsquared_adj, 4),
    "rms": _Statistic("RMS", lambda m: np.sqrt(m.mse), 6),
    "deviance": _Statistic("Deviance", lambda m: m.estimate.deviance, 6),
    "test_loss": _Statistic("Test loss", _of_validation(lambda v: v.loss), 6),
    "test_auc": _Statistic("Test AUC", _of_validation(lambda v: v.auc), 4),
    "test_rms": _Statistic("Test RMS", _of_validation(lambda v: v.rms), 6),
    "n_test": _Statistic("Test rows", _of_validation(lambda v: v.counts[0])),
    "n_unseen": _Statistic("with unseen levels", _of_validation(lambda v: v.counts[1] or None)),
    "n_unscored": _Statistic(
        "more with no prediction", _of_validation(lambda v: v.counts[2] or None)
    ),
    "sigma": _Statistic("Sigma", lambda m: np.sqrt(m.require_sigma("sigma").sigma2), 6),
    "df_resid": _Statistic("Residual df", lambda m: m.df_resid(), 6),
    "fvalue": _Statistic("F", lambda m: wald.overall_f_test(m)[0], 4),
    "first_stage_f": _Statistic("First-stage F, equal variances", _first_stage_f, 4),
    "llf": _Statistic("Log-likelihood", lambda m: m.likelihood("llf")[0], 6),
    "aic": _Statistic("AIC", lambda m: m.likelihood("aic")[1], 6),
    "bic": _Statistic("BIC", lambda m: m.likelihood("bic")[2], 6),
    "method": _Statistic("Method", lambda m: m.method or "least squares"),
    "cov_type": _Statistic(
        "Standard errors", lambda m: m.covariance.kind if m.covariance else "none"
    ),
}
_KINDS_OF_RSQUARED = "rsquared_deviance", "rsquared_marginal", "rsquared_conditional"
_DEFAULT_STATISTICS = (
    *("response", "success", "nobs", "n_clusters", "rsquared", "rsquared_within", "rms"),
    *("deviance", "aic", "test_loss", "test_auc", "test_rms"),
    *("first_stage_f", "method", "cov_type"),
)


def _default_statistics(models: Sequence[Model]) -> list[str]:
    """Return the statistics that suit the kinds of model in the table."""
    families = [model.estimate.family for model in models]
    omitted = {"method"} if all(model.ordinary for model in models) else set()
    if not any(families):
        omitted |= {"deviance", "aic", "test_loss"}
    elif all(families):
        omitted |= {"rms", "test_rms"}
    return [name for name in _DEFAULT_STATISTICS if name not in omitted]


def _statistic_rows(
    stats: str | Iterable[str] | None, models: Sequence[Model], style: _Format
) -> list[list[str]]:
    """Write a row for each statistic in `stats=`, or each default one, that any model has.

    R² brings the rows of its other kinds. A test error brings the counts of the rows it rests on.
    """
    names = _default_statistics(models) if stats is None else name_list(stats, "stats=")
    if "rsquared" in names:
        after = names.index("rsquared") + 1
        names[after:after] = [name for name in _KINDS_OF_RSQUARED if name not in names]
    tests = [i for i, name in enumerate(names) if name.startswith("test_")]
    if tests and "n_test" not in names:
        names[tests[-1] + 1 : tests[-1] + 1] = ["n_test", "n_unseen", "n_unscored"]
    chosen = [_STATISTICS[one_of(name, "Each of stats", _STATISTICS)] for name in names]
    written = [[s.label, *(style.text(s.of(model), s.digits) for model in models)] for s in chosen]
    return [row for row in written if any(row[1:])]
