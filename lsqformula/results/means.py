"""Adjusted means, and their pairwise comparisons.

A mean is over a reference grid, as in R's emmeans, or over the fit's own rows. Under a family, the
grid is averaged on the link's scale, and the rows on the response's.

A cell is one combination of the predictors that were asked for. η is the linear predictor and μ the
mean response. `LinearFunctions` holds each result's value and its gradient in the coefficients,
from which its standard error follows.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from lsqformula import parallel
from lsqformula.errors import OptionError, check_limit, name_list, one_of
from lsqformula.linalg.precise import Array
from lsqformula.results import row_averages, tukey, weak_first_stage
from lsqformula.results.grid import Grid
from lsqformula.results.mean_rows import Estimates, LinearFunctions, link_for, scale_note
from lsqformula.results.model import Model
from lsqformula.results.noted import noted
from lsqformula.solving.covariance import t_quantile
from lsqformula.solving.links import Link
from lsqformula.solving.weak_functions import WeakFunctions

Names = str | Iterable[str]
_ADJUSTMENTS = ("tukey", "holm", "bonferroni", "none")
_NORMAL_DF = 1e12  # stands for infinity in the integrals of Tukey's method
_MOST_PAIRS = 100_000
_MOST_LOADINGS = 1 << 19  # to hold at once


def means(
    model: Model,
    of: Names,
    by: Names | None,
    at: Mapping[str, Any] | None,
    alpha: float,
    average: str = "grid",
    scale: str = "response",
) -> pd.DataFrame:
    """Average the prediction over the grid or the rows, for each level of `of` within `by`."""
    asked = [*name_list(by, "by="), *name_list(of, "means", 1)]
    grid = Grid.build(model, asked, at, "means", over_rows=is_over_rows(average))
    return on_grid(model, grid, alpha, scale)


def is_over_rows(average: str) -> bool:
    """Read the option `average=`."""
    return one_of(average, "average", ("grid", "rows")) == "rows"


def on_grid(model: Model, grid: Grid, alpha: float, scale: str = "response") -> pd.DataFrame:
    """Tabulate the adjusted mean of each of a grid's cells.

    Its test and interval are found on the link's scale, so that the interval stays within the
    response's range. The standard error follows by the delta method.
    """
    link = link_for(model, scale)
    functions = _on_link_scale(model, grid, link)
    estimates = Estimates.of(model, functions, are_means=True)
    table = estimates.table(model, grid.index, alpha)
    errors = estimates.note(model)
    covariance = model.covariance
    if estimates.has_errors and covariance is not None and covariance.anderson_rubin is not None:
        below, above = WeakFunctions.of(
            model.estimate, covariance, estimates.on_beta, estimates.errors, estimates.df
        ).reach(alpha)
        table = table.assign(
            p=np.nan, lower=estimates.values - below, upper=estimates.values + above
        )
        errors += " The first stage is weak, so p is NaN, and intervals build on Anderson-Rubin's."
    if link is not None or model.estimate.family is None:
        for name in table.columns.intersection(["estimate", "lower", "upper"]):
            table[name] = model.estimate.uncapped_mean(table[name].to_numpy())
    scales = scale_note(model, link)
    if link is not None and estimates.has_errors:
        table["std_err"] *= link.derivative(functions.values)
        scales += f" Tests and intervals are made on the {link.name} scale."
    return noted(table, grid.description(model), scales, errors.strip())


def _on_link_scale(model: Model, grid: Grid, link: Link | None) -> LinearFunctions:
    """Return each cell's mean of η; or over rows, given a `link`, the link of its mean of μ."""
    if not grid.over_rows:
        return LinearFunctions.at_rows(model, grid.mean_rows())
    rows = model.require_problem("average='rows'").rows
    cells = grid.settings()
    functions = row_averages.average(model, grid.design, rows, cells, named=grid.named, link=link)
    if link is None:
        return functions
    linear = link.of(functions.values)
    return functions.mapped(linear, 1 / link.derivative(linear))


def pairs(
    model: Model,
    of: Names,
    by: Names | None,
    at: Mapping[str, Any] | None,
    adjust: str | None,
    alpha: float,
    average: str = "grid",
    scale: str = "response",
) -> pd.DataFrame:
    """Compare each adjusted mean with each later one. Each level of `by` is a family of tests."""
    adjust = one_of("none" if adjust is None else adjust, "adjust", _ADJUSTMENTS)
    link = link_for(model, scale, "ratio")
    is_ratio = scale.lower() == "ratio"
    within = name_list(by, "by=")
    compared = name_list(of, "pairs", 1)
    grid = Grid.build(model, [*within, *compared], at, "pairs", compared, is_over_rows(average))
    means_per_family = int(np.prod([len(grid.values[name]) for name in grid.asked[len(within) :]]))
    if means_per_family < 2:
        raise OptionError(f"pairs needs two levels or more, and {of!r} has one.")
    cells = grid.index.to_frame(index=False)
    count = len(cells) * (means_per_family - 1) // 2
    check_limit(count, _MOST_PAIRS, f"{of!r} makes {{}} pairs", "Choose fewer levels with at=.")

    # Each family is a run of cells, and has the same pairs of positions within its run.
    family_starts = np.arange(0, len(cells), means_per_family)[:, None]
    first, second = ((family_starts + i).ravel() for i in np.triu_indices(means_per_family, 1))
    functions = _on_link_scale(model, grid, link_for(model, "response") if is_ratio else link)
    if link is not None:
        functions = functions.mapped(link.mean(functions.values), link.derivative(functions.values))
    runs = parallel.slices(count, _MOST_LOADINGS // model.estimate.design.layout.size + 1)
    estimates = Estimates.concatenated(
        [Estimates.of(model, functions.differences(first[run], second[run])) for run in runs]
    )
    index = _labels(cells, len(within), first, second, "/" if is_ratio else "-")
    table = estimates.table(model, index, alpha)
    notes = [grid.description(model), scale_note(model, link), estimates.note(model)]
    is_tested = estimates.has_errors and not model.untestable
    if is_tested and adjust != "none" and means_per_family > 2:
        df = np.broadcast_to(np.minimum(estimates.df, _NORMAL_DF), count)
        widens = model.require_covariance("pairs").widens  # then p does not follow from t
        adjust = "bonferroni" if widens and adjust == "tukey" else adjust
        table = _adjust_for_multiplicity(table, len(family_starts), adjust, df, alpha)
        if widens:
            each = alpha * len(family_starts) / count
            ends = weak_first_stage.widen(model, table, estimates.on_beta, df, each)
            table = table.assign(lower=ends["lower"], upper=ends["upper"])
        notes.append(f"Adjusted by {adjust.capitalize()}'s method for {means_per_family:,} means.")
    # Pairs that are all multiples of one coefficient make one test, which needs no adjustment.
    involved = weak_first_stage.is_moved_by(model, grid.asked[len(within) :])
    notes.append(weak_first_stage.replace_tests(model, table, alpha, involved))
    if is_ratio:
        table = _exponentiated(table)
        family = model.estimate.family
        notes[1] = "Odds ratios." if family and family.link.name == "logit" else "Ratios of means."
    return noted(table, *notes)


def _labels(cells: pd.DataFrame, within: int, first: Array, second: Array, sign: str) -> pd.Index:
    """Label the pairs of some cells, whose first `within` columns say which family each is in."""
    labels = [" ".join(map(str, cell)) for cell in cells.iloc[:, within:].itertuples(index=False)]
    names = [f"{labels[a]} {sign} {labels[b]}" for a, b in zip(first, second)]
    index = pd.Index(names, name="contrast")
    families = [cells[name].take(first) for name in cells.columns[:within]]
    return pd.MultiIndex.from_arrays([*families, index]) if within else index


def _exponentiated(table: pd.DataFrame) -> pd.DataFrame:
    """Turn differences of logarithms into ratios, whose errors follow by the delta method."""
    ends = table.columns.intersection(["estimate", "lower", "upper"])
    table[ends] = np.exp(table[ends])
    if "std_err" in table:
        table["std_err"] *= table["estimate"]
    return table


def _adjust_for_multiplicity(
    table: pd.DataFrame, families: int, adjust: str, df: Array, alpha: float
) -> pd.DataFrame:
    """Replace the p-values and intervals by ones that hold for each whole family at once.

    A family is a run of rows, and those of its pairs that have no p-value do not count. Holm's
    method has no intervals of its own, and gets Bonferroni's.
    """
    p = table["p"].to_numpy(copy=True)
    t = table["t" if "t" in table else "z"].to_numpy()
    known = ~np.isnan(p)
    family_sizes = known.reshape(families, -1).sum(axis=1).clip(1).repeat(len(p) // families)
    critical = t_quantile(df, alpha) * np.ones(len(p))
    for size in np.unique(family_sizes[family_sizes > 1]).tolist():
        rows = known & (family_sizes == size)
        if adjust == "tukey":
            k = (1 + np.sqrt(1 + 8 * size)) / 2  # k means make k(k - 1)/2 pairs
            p[rows] = tukey.survival(np.abs(t[rows]), k, df[rows])
            critical[rows] = tukey.quantiles(alpha, k, df[rows])
        else:
            by_family = p[rows].reshape(-1, size)
            p[rows] = (_holm(by_family) if adjust == "holm" else by_family * size).ravel()
            critical[rows] = t_quantile(df[rows], alpha / size)
    half_width = critical * table["std_err"]
    return table.assign(
        p=np.minimum(p, 1),
        lower=table["estimate"] - half_width,
        upper=table["estimate"] + half_width,
    )


def _holm(p: Array) -> Array:
    """Apply Holm's (1979) step-down adjustment to each row of m p-values.

    The i-th smallest is multiplied by m - i + 1, and then raised to the largest before it.
    """
    order = p.argsort(axis=1)
    scaled = np.take_along_axis(p, order, axis=1) * np.arange(p.shape[1], 0, -1)
    adjusted = np.empty_like(p)
    np.put_along_axis(adjusted, order, np.maximum.accumulate(scaled, axis=1), axis=1)
    return adjusted
