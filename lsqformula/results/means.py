"""Adjusted means, and their differences with p-values that allow for their number."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
import scipy  # loads scipy.special on first use

from lsqformula.errors import OptionError, check_limit, one_of
from lsqformula.linalg.precise import Array
from lsqformula.results import linear
from lsqformula.results.grid import Grid
from lsqformula.results.linear import Linear
from lsqformula.results.model import Model
from lsqformula.solving.covariance import t_quantile

_ADJUSTMENTS = ("tukey", "holm", "bonferroni", "none")
_MOST_PAIRS = 100_000
# Past so many distinct df, Tukey's quantile is interpolated: its logarithm is smooth in 1 / df.
_SEARCHED_DF = 100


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
    return linear.table(model, Linear.of(model, grid.mean_rows()), grid.index, alpha)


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
    differences = Linear.of(model, grid.mean_rows()).differences(first, second)
    table = linear.table(model, differences, index, alpha)
    if model.covariance is None or adjust == "none":
        return table
    df = np.broadcast_to(linear.df_of(model, differences), count)
    families = np.split(np.arange(count), len(starts))
    return pd.concat([_adjusted(table.iloc[rows], adjust, df[rows], alpha) for rows in families])


def _adjusted(family: pd.DataFrame, adjust: str, df: Array, alpha: float) -> pd.DataFrame:
    """p-values and intervals that hold for a whole family. Holm's intervals are Bonferroni's."""
    p, t = family["p"].to_numpy(copy=True), family["t"].to_numpy()
    known = np.flatnonzero(~np.isnan(p))
    if (count := len(known)) < 2:
        return family
    critical = t_quantile(df, alpha / count)
    if adjust == "tukey":
        size = (1 + np.sqrt(1 + 8 * count)) / 2  # so many means make that many pairs
        p[known] = [_largest_t_exceeds(abs(t[i]), size, df[i]) for i in known]
        critical[known] = _largest_t_quantiles(alpha, size, df[known])
    elif adjust == "holm":
        known = known[p[known].argsort()]
        p[known] = np.maximum.accumulate(p[known] * np.arange(count, 0, -1))
    else:
        p *= count
    estimate, half = family["estimate"], critical * family["std_err"]
    return family.assign(p=np.minimum(p, 1), lower=estimate - half, upper=estimate + half)


@np.errstate(all="ignore")
def _largest_t_exceeds(t: float, size: float, df: float) -> float:
    """The chance that the largest t between `size` equal means exceeds t: the studentised range.

    It integrates, over the largest mean z and over log s, the chance that another mean lies more
    than √2·t·s below z. Both integrands are smooth bells, for which the trapezoid rule is exact to
    about ten digits. SciPy's version takes 30 times as long, and has no digits below 1e-12.
    """
    if not np.isfinite(t):
        return 0.0
    width = 1 / np.sqrt(2 * df)  # of the density of log s
    step = min(0.08, width / 2)
    logs = np.arange(-30 / df - 8 * width, 1.5 / df + 9 * width, step)
    total = np.exp(df * (logs - np.expm1(2 * logs) / 2)).sum()
    logs -= np.log1p(t * t / df) / 2  # a large t comes from a small s
    density = np.exp(df * (logs - np.expm1(2 * logs) / 2)) / total
    gap = np.sqrt(2) * t * np.exp(logs)[:, None]
    z: Array = gap / 2 + np.arange(-7.5, 7.5, 0.2)
    below = scipy.special.ndtr(z)
    some = -np.expm1((size - 1) * np.log1p(-scipy.special.ndtr(z - gap) / below))
    largest = size * np.exp(-z * z / 2) / np.sqrt(2 * np.pi) * below ** (size - 1)
    return float(density @ (largest * some).sum(axis=1) * 0.2)


def _largest_t_quantiles(alpha: float, size: float, df: Array) -> Array:
    """For each df, the t that the largest exceeds with chance alpha."""
    from scipy.optimize import brentq  # slow to import

    def quantile(df: float) -> float:
        bound = t_quantile(df, alpha / size**2)  # beyond Bonferroni's
        return float(brentq(lambda t: _largest_t_exceeds(t, size, df) - alpha, 0, bound))

    inverses = np.unique(1 / df)
    if len(inverses) > _SEARCHED_DF:
        inverses = np.linspace(inverses[0], inverses[-1], _SEARCHED_DF)
    return np.exp(np.interp(1 / df, inverses, np.log([quantile(1 / x) for x in inverses])))
