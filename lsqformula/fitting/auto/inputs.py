"""How each column can enter a formula, as a curve or as levels, and how such terms are written.

An input is an expression that terms are made of: a column, or a part of a date. A node is a parsed
expression, and a batch is a set of a table's rows on which to evaluate one. `counts` holds the
number of sampled rows that have each value.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, repeat
from typing import NamedTuple

import numpy as np
import pandas as pd

from lsqformula.data import dtypes
from lsqformula.data.dtypes import LABELS, Array, agree_to_nine_digits
from lsqformula.data.misread import quoted
from lsqformula.errors import LsqError
from lsqformula.fitting.auto import tails
from lsqformula.formula.design import ABSORBED_LEVELS
from lsqformula.formula.evaluate import Batch
from lsqformula.formula.expression import Column, Named, Node, call
from lsqformula.formula.terms import shrink, smooths
from lsqformula.formula.terms.dates import are_iso, is_parsed

# Text whose values have fewer rows each than this, on average, names rows and not groups.
_IDENTIFIER_ROWS = 1.15
IDENTIFIER_NAME = re.compile(
    r"(^|[\W_])(?i:id|key|index|row(names?|id)?|unnamed: \d+)$|[a-z]I[Dd]$"
)
TIME_NAME = re.compile(r"(?i)year|month|week|day|date|hour|time|period|step|age|^[tx]$")
# The most levels of the largest category, which is absorbed, of the next, and of any other.
_MOST_LEVELS = 60_000, 1_000, 300
_MOST_DATE_LEVELS = 10  # so few dates in text serve better as levels than as a calendar
_YEARS, _FEWEST_YEARS = np.arange(1500, 2200), 5
# Missing rows whose mean response differs by this many standard errors are worth an indicator.
_TELLING = 3.0


@dataclass(frozen=True)
class Input:
    """An expression that terms can be made of."""

    text: str
    column: str  # what the summary calls it if it is left out
    curve: bool  # or else levels
    period: float | None = None
    labelled: bool = False  # whether its values are labels, which need no C()
    codes: "Input | None" = None  # its numbers as levels, if they repeat enough to be codes
    dated: bool = False  # whether it is a date, or a part of one
    needed: bool = False  # whether to keep it even if a sample shows no effect
    doubtful: bool = False  # whether it has so many levels that it is tried only after the others
    lacking: str | None = None  # the text of the column, if it is numbers with some missing
    levels: int = 0  # about how many it has in all the rows, if it is a category
    compressed: str | None = None  # its text on a logarithmic scale, if it has a long tail
    bends: bool = False  # whether the response is nearer to a line in that than in itself
    direction: str | None = None  # "increasing" or "decreasing", if the caller asked for that
    clipped: bool = False  # whether infinite values are taken as the nearest finite one
    alone: bool = False  # whether it may join no interaction
    passing: bool = False  # whether its levels never return, and so must crowd out no other term

    def on_scale(self, is_linear: bool) -> "Input":
        """Compress any long tail, unless the link `is_linear` and the response is straight in it.

        Otherwise a few far rows would decide a curve's slope, and the corners of a surface.
        """
        if self.compressed is None or (is_linear and not self.bends):
            return self
        return replace(self, text=self.compressed)


def with_shrunken_indicators(inputs: Sequence[Input]) -> list[Input]:
    """Fill in missing numbers by hand, and offer `isna(x)` as a category.

    The indicator that missing="impute" adds has no penalty. Under a family, its coefficient would
    be infinite if a few missing rows all had the response 0.
    """
    filled = []
    for x in inputs:
        if x.lacking is None:
            filled.append(x)
        else:
            filled.append(replace(x, text=f"fillna({x.text}, median({x.text}))"))
            filled.append(Input(f"isna({x.lacking})", x.column, curve=False, needed=x.needed))
    return filled


class Effect(NamedTuple):
    """The term for one input, or for the interaction of several. `k` caps a smooth's columns."""

    inputs: tuple[Input, ...]
    k: int | None = None

    @classmethod
    def of(cls, *inputs: Input, k: int | None = None) -> "Effect":
        """Put the inputs in the order of the term's columns: a cycle, curves, then levels."""
        return cls(tuple(sorted(inputs, key=lambda x: (not x.curve, x.period is None, x.text))), k)

    @property
    def curves(self) -> int:
        return sum(x.curve for x in self.inputs)

    @property
    def shape(self) -> tuple[int, int]:
        """The most columns of each curve, and their degree."""
        by_level = self.curves < len(self.inputs)
        return smooths.shape_of(self.curves, by_level, self.k) if self.curves else (0, 0)

    def __str__(self) -> str:
        curves = [x for x in self.inputs if x.curve]
        groups = [x for x in self.inputs if not x.curve]
        if not curves:
            return ":".join(f"shrink({g.text})" for g in groups)
        args = [x.text for x in curves]
        args += [f"by={g.text}" if g.labelled else f"by=C({g.text})" for g in groups[:1]]
        args += [f"period={curves[0].period:g}"] if curves[0].period else []
        args += [f"k={self.k}"] if self.k else []
        args += [f"monotone={curves[0].direction!r}"] if curves[0].direction else []
        return ":".join([f"ss({', '.join(args)})", *(f"shrink({g.text})" for g in groups[1:])])


class Slopes(NamedTuple):
    """The term for straight lines in many numbers, under one penalty."""

    inputs: tuple[Input, ...]

    def __str__(self) -> str:
        return f"shrink_slopes({', '.join(x.text for x in self.inputs)})"


class Sample(NamedTuple):
    """Some rows, their response, and how many rows they stand for."""

    batch: Batch
    response: Array
    rows: int


class _LeftOut(Exception):
    """Why a column cannot be used."""


def read(
    offered: Sequence[tuple[str, Node]], sample: Sample, named: bool
) -> tuple[list[Input], dict[str, str]]:
    """Return the inputs that some expressions give, and the reason why each other gives none.

    Numbers that the caller `named` are never taken for identifiers.
    """
    inputs: list[Input] = []
    left_out = {}
    level_counts = {}  # for each category, the rows of each level
    for text, node in offered:
        name = node.name if isinstance(node, Column) else text
        try:
            bare = shrink.unmarked(node)  # the g of C(g)
            counts, absent = _counts(bare, sample)
            if bare is node and (dates := as_dates(text, node, sample.batch)):
                x, *date_parts = calendar(name, dates, sample.batch)
            elif bare is not node or sample.batch.table.kind(bare) in LABELS:
                x, date_parts = _labels(text, name, counts, sample), []
                level_counts[text] = counts
            else:
                is_named = named or len(offered) == 1
                x, date_parts = _numbers(text, name, node, counts, sample, is_named), []
        except _LeftOut as reason:
            left_out[name] = str(reason)
        except (LsqError, TypeError):
            if named:
                raise
            left_out[name] = "neither numbers, text nor dates"
        else:
            inputs += [_with_missing(x, text, absent, sample.response), *date_parts]
    ranked = sorted(level_counts, key=lambda text: -len(level_counts[text]))
    most = dict(zip(ranked, chain(_MOST_LEVELS, repeat(_MOST_LEVELS[-1]))))
    inputs = [
        _lumped(x, level_counts[x.text], most[x.text], sample) if x.text in most else x
        for x in inputs
    ]
    return inputs, left_out


def _with_missing(x: Input, text: str, absent: Array, response: Array) -> Input:
    """Record that the `absent` rows lack an input, and keep it if their mean response differs.

    That is a z test, and such an input earns its place by its indicator of missing values alone.
    """
    if not absent.any():
        return x
    gap = response[absent].mean() - response[~absent].mean()
    differs = gap**2 * len(absent) * absent.var() > _TELLING**2 * response.var()
    return replace(x, needed=bool(differs), lacking=text if x.curve and not x.dated else None)


def _counts(node: Node, sample: Sample) -> tuple[pd.Series, Array]:
    """Count the rows of each value, and mark those with none. Leave out a constant."""
    codes, values, _ = sample.batch.table.coded(node)
    codes = sample.batch.of(codes)
    counts = pd.Series(np.bincount(codes[codes >= 0], minlength=len(values)), values)
    counts = counts[counts.to_numpy() > 0]
    absent = codes < 0
    noise = values.dtype.kind == "f" and agree_to_nine_digits(
        counts.index.min(), counts.index.max()
    )
    if (1 if noise else len(counts)) + absent.any() < 2:
        raise _LeftOut("constant" if len(counts) else "empty")
    return counts, absent


def _repeat(counts: pd.Series, sample: Sample) -> bool:
    """Return whether values repeat enough to name groups, and not rows."""
    # A sample shows only some of the repeats: about this share of the pairs of rows.
    repeats = (counts.sum() - len(counts)) / counts.sum() * sample.rows / sample.batch.size
    return bool(1 + repeats >= _IDENTIFIER_ROWS)


def _labels(text: str, name: str, counts: pd.Series, sample: Sample) -> Input:
    """Return the input for a category, unless it is an identifier."""
    if len(counts) > 2 and not _repeat(counts, sample):
        raise _LeftOut("identifier")
    return Input(text, name, curve=False, labelled=True, doubtful=len(counts) >= ABSORBED_LEVELS)


def _count_levels(counts: pd.Series, sample: Sample) -> float:
    """Estimate the levels in all rows, from a sample's counts (Chao, 1987)."""
    once, twice = int((counts == 1).sum()), int((counts == 2).sum())
    missed = min(once**2 / (2 * twice + 2), once * (sample.rows / sample.batch.size - 1))
    return len(counts) + missed


def _lumped(x: Input, counts: pd.Series, most: int, sample: Sample) -> Input:
    """Return a category with its rare levels merged, if it would have over the `most` levels."""
    scale = sample.rows / sample.batch.size
    levels = _count_levels(counts, sample)
    x = replace(x, needed=x.needed or (scale > 1 and _MOST_LEVELS[-1] < levels and not x.doubtful))
    x = replace(x, levels=min(int(levels), most))
    if levels <= most:
        return x
    least = sample.rows / most
    if len(counts) > most:
        least = min(least, counts.nlargest(most).iloc[-1] * scale)
    return replace(x, text=f"lump({x.text}, {int(least) + 1})")


def _numbers(
    text: str, name: str, node: Node, counts: pd.Series, sample: Sample, named: bool
) -> Input:
    """Return the input for numbers: levels if they take two values, and otherwise a curve.

    Whole numbers that repeat may be codes too. Those that never do may be an identifier, and are
    then left out unless `named`.
    """
    if len(counts) <= 2:
        return Input(text, name, curve=False)
    values = sample.batch.evaluate(node)
    is_finite = np.isfinite(values)
    finite = values[is_finite]
    low, high = float(finite.min()), float(finite.max())
    whole = not (finite % 1).any()
    if whole and len(counts) == len(values) and not named:
        # Row numbers, unless they count time. A fold leaves gaps in them.
        dense = high - low < 2 * sample.rows and not TIME_NAME.search(name)
        if dense or IDENTIFIER_NAME.search(name):
            raise _LeftOut("identifier")
    codes = None
    if whole and len(counts) > 3 and _repeat(counts, sample):
        codes = _lumped(Input(text, name, False, doubtful=True), counts, _MOST_LEVELS[0], sample)
    x = Input(text, name, curve=True, codes=codes)
    if np.isinf(values).any():
        x = replace(x, text=f"np.clip({text}, {low!r}, {high!r})", clipped=True)
    return _with_compressed(x, finite, sample.response[is_finite])


def _with_compressed(x: Input, values: Array, response: Array) -> Input:
    """Give a curve its compressed form, if its finite `values` have a long tail."""
    unit = tails.unit_of(values)
    if unit is None:
        return x
    operand = x.text if x.text == quoted(x.column) else f"({x.text})"
    text = f"asinh({x.text})" if unit == 1 else f"asinh({operand} / {unit:g})"
    return replace(x, compressed=text, bends=tails.is_straighter_compressed(values, unit, response))


def as_dates(text: str, node: Node, batch: Batch) -> Named | None:
    """Return the expression for some values as dates, if they are dates or year-first text."""
    if (kind := batch.table.kind(node)) == "text":
        values = batch.table.coded(node)[1]
        if len(values) > _MOST_DATE_LEVELS and are_iso(values):
            return Named(f"as_date({text})", call("as_date", node))
    return Named(text, node) if kind == "date" else None


def latest_dates(offered: Sequence[tuple[str, Node]], batch: Batch) -> Named | None:
    """Return the dates that say when a row happened: of several, those that are usually latest."""
    medians = {}
    for text, node in offered:
        with suppress(LsqError, TypeError):  # such a column is left out
            if dates := as_dates(text, node, batch):
                days = batch.evaluate(dates.node)
                if np.isfinite(days).mean() > 0.5:
                    medians[Named(text, dates.node)] = np.nanmedian(days)
    return max(medians, key=medians.__getitem__, default=None)


def when(offered: Sequence[tuple[str, Node]], batch: Batch) -> Named | None:
    """Return what says when a row happened: its latest dates, or else a column named year."""
    if dates := latest_dates(offered, batch):
        return dates
    for text, node in offered:
        if text.lower() == "year" and batch.table.kind(node) == "number":
            values = batch.evaluate(node)
            years = np.unique(values[~np.isnan(values)])
            if len(years) >= _FEWEST_YEARS and np.isin(years, _YEARS).all():
                return Named(text, node)
    return None


def shared_days(offered: Sequence[tuple[str, Node]], sample: Sample) -> list[Input]:
    """Return the day on which a row happened as a category, if rows share their days.

    Rows of one day share its weather, its news and so on. Without an effect for each day, which a
    later day lacks, that would pass for an effect of the weekday or for a turn in the trend.
    """
    latest = latest_dates(offered, sample.batch)
    if latest is None:
        return []
    counts = pd.Series(np.floor(sample.batch.evaluate(latest.node))).value_counts()
    if not (len(counts) > _MOST_DATE_LEVELS and _repeat(counts, sample)):
        return []
    text = f"as_date({latest.name})" if is_parsed(latest.node) else latest.name
    days = Input(f"{text}.dt.date", latest.name, curve=False, dated=True, passing=True)
    return [replace(days, doubtful=True, alone=True, levels=int(_count_levels(counts, sample)))]


def calendar(name: str, dated: Named, batch: Batch) -> Iterator[Input]:
    """Yield a date as a number, then each part of the calendar that the dates go through often."""
    text, node = dated
    part = partial(Input, column=name, dated=True)
    yield part(text, curve=True)
    days = batch.evaluate(node)
    span = np.nanmax(days) - np.nanmin(days)
    dates = dtypes.as_dates(batch.table.series(node).iloc[batch.positions()]).dropna().dt
    text = text if isinstance(node, Column) or is_parsed(node) else f"({text})"
    monthly = dates.day.nunique() <= 4 and span > 31
    if span > 500:
        season = part(f"{text}.dt.dayofyear", curve=True, period=366)
        yield part(f"{text}.dt.month", curve=False) if monthly else season
    if span > 90 and not monthly:
        # Crossed with anything, it would all but name single dates, whose rows share their errors.
        day = part(f"{text}.dt.day", curve=False, alone=True)
        yield replace(day, curve=True, codes=day)
    if span > 7 and not monthly and dates.day_of_week.nunique() > 1:
        yield part(f"{text}.dt.weekday", curve=False)
    if span > 1 and dates.hour.nunique() > 1:
        hour = f"{text}.dt.hour"
        yield part(hour, curve=True, period=24, codes=part(hour, curve=False))
    if span > 2 * 365 and dates.day_of_week.nunique() > 1 and not monthly:
        # Holidays fall on a date, or on a weekday such as the fourth Thursday of November.
        for cell in (f"{text}.dt.day", f"{text}.dt.weekday, ({text}.dt.day + 6) // 7"):
            holidays = f"interaction({text}.dt.month, {cell})"
            yield part(holidays, curve=False, doubtful=True, alone=True)
