"""What the plots share: colours, labels, ticks, and the thinning of many points.

matplotlib is optional, so it is imported only when a plot is drawn.
"""

import math
import textwrap
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from lsqformula.data.time.clock import Clock
from lsqformula.errors import OptionError, nearest, require
from lsqformula.linalg.precise import Array

Axes: TypeAlias = Any  # matplotlib's

ROW_GAP = 0.06  # between rows of panels, as a share of the height; it parts titles from labels
MOST_LABELS = 40  # along one axis
_MOST_POINTS = 20_000
_STRIPS = 2_000  # that a long line is cut into
_LETTERS_PER_INCH = 12
_REASON_WIDTH = 40  # the letters in a line of text that stands in for a plot
# Paul Tol's colours, which colour-blind readers can tell apart.
DATA = "#4477aa"
MODEL = "#cc3311"
PALETTE = "#0077bb", "#ee7733", "#009988", "#cc3311", "#33bbee", "#ee3377", "#332288", "#999933"
# matplotlib fails past these, where margins around a placeholder such as 9999-12-31 would reach.
_DATE_LIMITS = np.array(["0001-01-02", "9999-12-30"], "M8[D]")


def new_axes(
    ax: Axes, rows: int = 1, columns: int = 1, size: tuple[float, float] = (7, 4.5)
) -> Axes:
    """Return the caller's `ax=`, or if that is None the axes of a new figure of `size` inches."""
    if ax is not None:
        return ax
    pyplot = require("matplotlib.pyplot", "plot")
    figure, axes = pyplot.subplots(rows, columns, figsize=size, layout="constrained")
    figure.get_layout_engine().set(hspace=ROW_GAP)
    return axes


def plain_text(text: str) -> str:
    """Escape the dollar signs that would make matplotlib read a user's text as mathematics."""
    return text.replace("$", r"\$")


def short_text(value: object) -> str:
    """Turn a user's value into a label: on one line, and of at most 50 characters."""
    text = " ".join(str(value).split())
    return plain_text(text if len(text) <= 50 else text[:47] + "...")


def label_axes(ax: Axes, title: str, x: object, y: object) -> Axes:
    """Set the title and both labels, remove the top and right borders, and return the axes."""
    ax.set(title=title, xlabel=short_text(x), ylabel=short_text(y))
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def legend(ax: Axes, handles: list[Any], labels: Any, title: str | None = None) -> None:
    """Add a legend of a user's labels. A space keeps matplotlib from hiding one such as `_x`."""
    ax.legend(handles, [f" {short_text(label)}" for label in labels], title=title)


def leave_blank(ax: Axes, reason: str) -> Axes:
    """Write, in place of a plot, the reason that there is none."""
    lines = textwrap.fill(reason, _REASON_WIDTH)
    ax.text(0.5, 0.5, lines, ha="center", va="center", transform=ax.transAxes)
    ax.set_axis_off()
    return ax


def stride(count: int, most: int) -> int:
    """Return the smallest step that picks no more than `most` of `count` items."""
    return math.ceil(count / most)


def scatter(ax: Axes, x: Array, y: Array, colour: str = DATA, among: int = 0) -> None:
    """Draw all the points if they are few, and otherwise a seeded sample with the extreme ones.

    `among` is the number of points in the whole plot, if these are only some of them.
    """
    rows = np.flatnonzero(np.isfinite(y) & pd.notna(x))
    if len(rows) > _MOST_POINTS:
        both_ends = np.r_[:50, -50:0]
        extremes = [np.argpartition(np.asarray(v)[rows], (50, -50))[both_ends] for v in (x, y)]
        sample = np.random.default_rng(0).integers(len(rows), size=_MOST_POINTS)
        rows = rows[np.concatenate([sample, *extremes])]
    crowded = max(len(rows), among) > 2_000
    size, alpha = (4, 0.3) if crowded else (12, 0.55)
    ax.scatter(x[rows], y[rows], size, color=colour, alpha=alpha, lw=0, rasterized=crowded)


def points_with_intervals(
    ax: Axes, places: Array, values: Array, ends: Array, upright: bool
) -> None:
    """Draw values at some places, each with a bar between its two `ends`.

    An infinite end runs to the edge of the axes.
    """
    ax.plot(*((places, values) if upright else (values, places)), "o", color=DATA)
    draw_bars = ax.vlines if upright else ax.hlines
    bounded = np.isfinite(ends).all(axis=0)
    draw_bars(places[bounded], *ends[:, bounded], color=DATA)
    unbounded = np.isinf(ends).any(axis=0)
    if unbounded.any():
        in_view = np.concatenate([values[np.isfinite(values)], ends[np.isfinite(ends)], [0.0]])
        margin = np.ptp(in_view) / 4 or 1.0
        limits = in_view.min() - margin, in_view.max() + margin
        draw_bars(places[unbounded], *ends[:, unbounded].clip(*limits), color=DATA)
        (ax.set_ylim if upright else ax.set_xlim)(limits)


def line_with_band(ax: Axes, x: Array, y: Array, half_width: Array) -> Any:
    """Draw y ± half_width along x, and return the line.

    A long line keeps only the least and greatest value in each narrow strip, which looks the same.
    """
    rows: Array | slice = slice(None)
    if len(y) > _MOST_POINTS:
        width = len(y) // _STRIPS
        strips = y[: len(y) // width * width].reshape(-1, width)
        extremes = [np.nan_to_num(sign * strips, nan=np.inf).argmin(axis=1) for sign in (1, -1)]
        starts = width * np.arange(len(strips))
        rows = np.unique(np.append(starts + np.array(extremes), len(y) - 1))
    (line,) = ax.plot(x[rows], y[rows], lw=1)
    band_rows = slice(None, None, stride(len(x), _STRIPS))
    lower = y[band_rows] - half_width[band_rows]
    upper = y[band_rows] + half_width[band_rows]
    ax.fill_between(x[band_rows], lower, upper, alpha=0.2, lw=0, color=line.get_color())
    tidy_dates(ax, x)
    return line


def axis_values(index: pd.Index) -> Array:
    """Convert an index to what matplotlib can place: numbers, local times, or else positions."""
    if isinstance(index, pd.PeriodIndex):
        index = index.to_timestamp()
    if isinstance(index, pd.DatetimeIndex):
        return index.tz_localize(None).to_numpy()
    return index.to_numpy() if index.dtype.kind in "iuf" else np.arange(len(index))


def tidy_dates(ax: Axes, x: Array) -> None:
    """If x holds dates, give its axis concise ticks, and limits that matplotlib can draw."""
    if x.dtype.kind == "M":
        dates = require("matplotlib.dates", "plot")
        ax.set_xlim(np.clip(ax.get_xlim(), *dates.date2num(_DATE_LIMITS)))
        ax.xaxis.set_major_formatter(dates.ConciseDateFormatter(ax.xaxis.get_major_locator()))


def label_ticks(axis: Any, labels: Any, most: int = MOST_LABELS, **style: Any) -> None:
    """Put the labels at 0, 1, 2 and so on along an axis, or every few of them if they are many."""
    step = stride(len(labels), most)
    axis.set_ticks(range(0, len(labels), step), list(map(short_text, labels[::step])), **style)


def label_columns(ax: Axes, labels: Any) -> None:
    """Put labels along the bottom, slanted if they would otherwise run together."""
    room = ax.get_position().width * ax.figure.get_figwidth() * _LETTERS_PER_INCH
    longest = max(len(short_text(label)) for label in labels)
    style: dict[str, Any] = {}
    if (longest + 2) * min(len(labels), MOST_LABELS) > room:
        rotation = 60 if len(labels) < 25 else 90
        style = {"rotation": rotation, "ha": "right", "va": "center", "rotation_mode": "anchor"}
    label_ticks(ax.xaxis, labels, **style)


def label_rows(ax: Axes, labels: list[Any]) -> None:
    """Put labels down the side, with the first at the top."""
    style: dict[str, Any] = {"fontsize": "x-small"} if len(labels) > 24 else {}
    label_ticks(ax.yaxis, labels, **style)
    ax.set_ylim(len(labels) - 0.5, -0.5)


def one_series(clock: Clock, key: Any) -> tuple[slice, Any]:
    """Return the rows and the key of the series of a panel to draw: by default, the first."""
    keys = clock.calendar.labels.tolist()
    if key is not None and key not in keys:
        raise OptionError(f"No series {key!r}. {nearest(str(key), map(str, keys))}")
    number = 0 if key is None else keys.index(key)
    return slice(clock.edges[number], clock.edges[number + 1]), keys[number]
