"""Adjusted means, and their differences with p-values that allow for their number."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd

from lsqformula import parallel
from lsqformula.errors import OptionError, check_limit, one_of
from lsqformula.linalg.precise import Array
from lsqformula.results import linear, tukey
from lsqformula.results.grid import Grid
from lsqformula.results.linear import Estimates, Linear
from lsqformula.results.model import Model
from lsqformula.solving.covariance import t_quantile

_ADJUSTMENTS = ("tukey", "holm", "bonferroni", "none")
_MOST_PAIRS = 100_000
_BLOCK_CELLS = 1 << 19  # the most loadings to hold at once


def names_of(given: Any, what: str, least: int = 0) -> list[str]:
    """None, one or several names, as a list."""
    several = isinstance(given, Iterable) and not isinstance(given, str)
    names = list(given) if several else [] if given is None else [given]
    if len(names) < least or not all(isinstance(name, str) for name in names):
        raise OptionError(f"{what} takes a name or a list of names, not {given!r}.")
    return names


def means(model: Model, of: Any, by: Any, at: Any, alpha: float) -> pd.DataFrame:
    """The mean prediction over the reference grid, for each level of `of` within each of `by`."""
    grid = Grid.of(model, [*names_of(by, "by="), *names_of(of, "means", 1)], at, "means")
    return on_grid(model, grid, alpha)


def on_grid(model: Model, grid: Grid, alpha: float) -> pd.DataFrame:
    """The adjusted mean of each of a grid's cells."""
    found = Estimates.of(model, Linear.of(model, grid.mean_rows()))
    return linear.table(model, found, grid.index, alpha)


def pairs(model: Model, of: Any, by: Any, at: Any, adjust: Any, alpha: float) -> pd.DataFrame:
    """Each adjusted mean less each later one. The pairs within a level of `by` are one family."""
    adjust = one_of("none" if adjust is None else adjust, "adjust", _ADJUSTMENTS)
    within, compared = names_of(by, "by="), names_of(of, "pairs", 1)
    grid, outer = Grid.of(model, [*within, *compared], at, "pairs", compared), len(within)
    cells = grid.index.to_frame(index=False)
    size = int(np.prod([len(grid.values[name]) for name in grid.asked[outer:]]))
    if size < 2:
        raise OptionError(f"pairs needs two levels or more, and {of!r} has one.")
    count, remedy = len(cells) * (size - 1) // 2, "Choose fewer levels with at=."
    check_limit(count, _MOST_PAIRS, f"{of!r} makes {{}} pairs", remedy)
    starts = np.arange(0, len(cells), size)[:, None]
    first, second = ((starts + places).ravel() for places in np.triu_indices(size, 1))
    labels = [" ".join(map(str, cell)) for cell in cells.iloc[:, outer:].itertuples(index=False)]
    named = [f"{labels[a]} - {labels[b]}" for a, b in zip(first, second)]
    index = pd.Index(named, name="contrast")
    if outer:
        index = pd.MultiIndex.from_arrays(
            [*(cells[n].take(first) for n in grid.asked[:outer]), index]
        )
    each = Linear.of(model, grid.mean_rows())
    blocks = parallel.slices(count, _BLOCK_CELLS // model.estimate.design.layout.size + 1)
    found = Estimates.joined(
        [Estimates.of(model, each.differences(first[some], second[some])) for some in blocks]
    )
    table = linear.table(model, found, index, alpha)
    if not found.has_errors or adjust == "none":
        return table
    return _adjusted(table, len(starts), adjust, found.df, alpha)


def _adjusted(
    table: pd.DataFrame, families: int, adjust: str, df: Array, alpha: float
) -> pd.DataFrame:
    """p-values and intervals that hold for each whole family. Holm's intervals are Bonferroni's.

    A family is a run of rows. Those of its pairs that have no p do not count.
    """
    p, t = table["p"].to_numpy(copy=True), table["t"].to_numpy()
    known = ~np.isnan(p)
    counts = known.reshape(families, -1).sum(axis=1).clip(1).repeat(len(p) // families)
    critical = t_quantile(df, alpha) * np.ones(len(p))
    for count in np.unique(counts[counts > 1]).tolist():
        rows = known & (counts == count)
        if adjust == "tukey":
            size = (1 + np.sqrt(1 + 8 * count)) / 2  # so many means make that many pairs
            p[rows] = tukey.survival(np.abs(t[rows]), size, df[rows])
            critical[rows] = tukey.quantiles(alpha, size, df[rows])
        else:
            by_family = p[rows].reshape(-1, count)
            p[rows] = (_holm(by_family) if adjust == "holm" else by_family * count).ravel()
            critical[rows] = t_quantile(df[rows], alpha / count)
    estimate, half = table["estimate"], critical * table["std_err"]
    return table.assign(p=np.minimum(p, 1), lower=estimate - half, upper=estimate + half)


def _holm(p: Array) -> Array:
    """Holm's step-down adjustment of each row of p-values."""
    order, adjusted = p.argsort(axis=1), np.empty_like(p)
    scaled = np.take_along_axis(p, order, axis=1) * np.arange(p.shape[1], 0, -1)
    np.put_along_axis(adjusted, order, np.maximum.accumulate(scaled, axis=1), axis=1)
    return adjusted
