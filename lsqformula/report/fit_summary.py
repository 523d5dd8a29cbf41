"""The summary of one fit: its rows, coefficients, goodness of fit and errors, then its folds.

θ is the vector of coefficients. The design describes the model matrix, and a piece is one term's
columns in it. edf is the effective degrees of freedom that a penalised term spends.
"""

from collections import Counter

import numpy as np

from lsqformula.errors import LimitError
from lsqformula.formula.random_terms import is_random
from lsqformula.report import event_plot, goodness
from lsqformula.report.coefficients import summary_lines
from lsqformula.report.document import Summary, TextTable, number, p_value
from lsqformula.report.summaries import brief, of_validation
from lsqformula.results import (
    coefficients,
    main_effects,
    random_effects,
    short_panels,
    smooth_tests,
    staggered,
)
from lsqformula.results.cautions import cautions
from lsqformula.results.forecast import stability
from lsqformula.results.forecast.history import is_timed
from lsqformula.results.model import Model
from lsqformula.solving.covariance import statistic_name

_MOST_CAUSES = 6  # columns with missing values to name
_MOST_IMPUTED = 20
_LONGEST_FORMULA = 44  # in a repr


def of_fit(model: Model) -> Summary:
    """Put together what `Fit.summary` shows."""
    design = model.estimate.design
    opening = _rows_used(model), _imputed(model), goodness.what_is_modelled(model)
    parts: list[str | TextTable] = [
        " ".join(filter(None, opening)),
        _coefficient_table(model),
    ]
    if model.covariance is not None:
        parts.append(model.untestable or main_effects.where_tested(design))
    parts += event_plot.summary_parts(model)
    if design.effects:
        absorbed = ", ".join(f"{c.name} ({c.level_count:,} levels)" for c in design.effects)
        parts.append(f"Absorbed effects: {absorbed}.")
    parts += _penalised_parts(model)
    parts += [goodness.of_fit(model), goodness.of_errors(model)]
    if model.calendar is not None and is_timed(model):
        parts.append(str(model.calendar))
    parts += [*model.estimate.notes, *model.notes, staggered.caution(model)]
    parts += [*cautions(model), *short_panels.cautions(model), *stability.notes([model])]
    if model.validation is not None:
        folds = of_validation(model.validation, model.estimate, model.kept)
        parts += [folds.title, *folds.parts]
    if model.ordinary:
        kind = "Weighted least squares" if model.weights else "Least squares"
    else:
        kind = f"Fit under {model.method}"
    settings = f", with {model.settings}" if model.settings else ""
    return Summary(f"{kind}: {model.formula}{settings}", list(filter(None, parts)))


def one_line(model: Model) -> str:
    """Describe a fit for its repr: the formula, the rows, and the training and test errors."""
    formula = model.formula
    if len(formula) > _LONGEST_FORMULA:
        formula = formula[: _LONGEST_FORMULA - 3] + "..."
    family = model.estimate.family
    sums = model.estimate.sums
    error = f"RMS {number(np.sqrt(model.mse), 4)}"
    if family is not None:
        error = family.name
    text = f"{formula!r}: {sums.rows:,} rows, {error}"
    return text if model.validation is None else f"{text}, {brief(model.validation, family)}"


def _rows_used(model: Model) -> str:
    """Say how many rows were used, and why the others were left out."""
    used = model.estimate.sums.rows
    total, missing, zero_weight = model.tally
    singletons = model.estimate.design.singletons
    family = model.estimate.family
    commonest = Counter(missing).most_common(_MOST_CAUSES)
    causes = [f"{count:,} missing {name}" for name, count in commonest]
    if len(missing) > _MOST_CAUSES:
        causes.append(f"{len(missing) - _MOST_CAUSES:,} more columns")
    if zero_weight:
        causes.append(f"{zero_weight:,} of zero weight")
    if singletons:
        causes.append(f"{singletons:,} singletons")
    if constant := model.estimate.design.constant_rows:
        ends = "all zeros or all ones" if family and family.is_probability else "all zeros"
        causes.append(f"{constant:,} in absorbed levels that are {ends}")
    text = f"{used:,} rows used, {total - used:,} left out"
    if causes:
        text += f" ({', '.join(causes)})"
    kind = "sampling weights" if model.sampled else "weights"
    return text + (f"; {kind} {model.weights}." if model.weights else ".")


def _imputed(model: Model) -> str:
    """Count the imputed values of each column, the most first."""
    counts = [f"{count:,} of {name}" for name, count in Counter(model.imputed).most_common()]
    if len(counts) > _MOST_IMPUTED:
        counts[_MOST_IMPUTED:] = [f"and some of {len(counts) - _MOST_IMPUTED:,} more columns"]
    return f"Values imputed: {', '.join(counts)}." if counts else ""


def _coefficient_table(model: Model) -> TextTable:
    """Tabulate θ, with standard errors, tests and 95% intervals if the model has them."""
    columns = {"theta": (model.theta, 6)}  # the values, and their significant digits
    if model.covariance is not None:
        columns["std err"] = model.bse, 5
    if model.covariance is not None and not model.untestable:
        columns[statistic_name(model.df)] = model.tvalues, 3
        if np.ndim(model.df):
            columns["df"] = model.df, 3
        columns["p"] = model.pvalues, 3
        for end, values in coefficients.interval(model, 0.05).items():
            columns[f"95% {end}"] = values, 5

    def cell(name: str, position: int | None) -> str:
        if position is None:
            return ""
        values, digits = columns[name]
        return (p_value if name == "p" else number)(values[position], digits)

    rows = [
        [label, *(cell(name, position) for name in columns)]
        for label, position in summary_lines(model.estimate.design, model.kept)
    ]
    return TextTable(["term", *columns], rows)


def _penalised_parts(model: Model) -> list[str | TextTable]:
    """Tabulate the smooths and other penalised terms, and then the variance components."""
    design = model.estimate.design
    has_components = bool(design.random_terms) and model.has_variances
    listed = {
        p.term for p in design.pieces if p.penalised and not (has_components and is_random(p))
    }
    parts: list[str | TextTable] = [_penalised_table(model, listed)] if listed else []
    if has_components:
        parts += [_variance_table(model), *random_effects.at_zero(model.estimate)]
    return parts


def _variance_table(model: Model) -> TextTable:
    """Tabulate the spread of each random effect and of the noise, with their correlations."""
    sigma2 = model.require_variances("A summary")
    table = random_effects.variance_components(model.estimate, sigma2)
    correlations = [name.replace("corr_", "corr with ", 1) for name in table.columns[3:]]
    rows = [
        [group, effect, f"{levels:,}", number(variance, 5), number(std_dev, 5)]
        + ["" if np.isnan(value) else f"{value:.2f}" for value in corr]
        for (group, effect), levels, variance, std_dev, *corr in table.itertuples(name=None)
    ]
    return TextTable(["group", "effect", "levels", "variance", "std dev", *correlations], rows)


def _penalised_table(model: Model, listed: set[str]) -> TextTable:
    """Tabulate what each penalised term spends, with the test that a whole smooth is zero."""
    table = coefficients.penalised_terms(model)
    terms = dict.fromkeys(piece.term for piece in model.estimate.design.pieces if piece.penalised)
    cells = {
        name: {"columns": f"{columns:,}", "edf": f"{edf:.2f}", **_smooth_test(model, term)}
        for term, name, columns, edf in zip(terms, table.index, table["columns"], table["edf"])
        if term in listed
    }
    headers = list(dict.fromkeys(header for by_header in cells.values() for header in by_header))
    rows = [
        [name, *(by_header.get(header, "") for header in headers)]
        for name, by_header in cells.items()
    ]
    return TextTable(["penalised term", *headers], rows)


def _smooth_test(model: Model, term: str) -> dict[str, str]:
    """Write the cells of Wood's test of an `s` term, by column. Other terms have none."""
    reml = model.estimate.reml
    if model.covariance is None or model.untestable or reml is None or term not in reml.smooths:
        return {}
    try:
        test = smooth_tests.of_term(model, term)
    except LimitError:
        return {}
    name, statistic = "F", test.fvalue
    if np.isinf(test.df_denom):
        name, statistic = "chi-squared", test.df_num * test.fvalue
    return {"ref df": f"{test.df_num:.2f}", name: number(statistic, 4), "p": p_value(test.pvalue)}
