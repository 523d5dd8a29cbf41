"""A panel for each term of a fit, with its band and the partial residuals; and their importance.

A term is drawn at a sample of the fit's own rows, so it shows only where there are data.
"""

import textwrap
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from lsqformula.data import dtypes
from lsqformula.errors import OptionError, UnavailableError, nearest
from lsqformula.formula.design import Coding
from lsqformula.formula.evaluate import Batch
from lsqformula.formula.expression import (
    Column,
    Node,
    calls,
    children,
    column_names,
    describe,
)
from lsqformula.formula.fill import Filler
from lsqformula.formula.terms import TEMPORAL
from lsqformula.formula.terms.smooths import is_curve, name_of
from lsqformula.linalg.block import Combination
from lsqformula.linalg.precise import Array
from lsqformula.report import plots
from lsqformula.report.document import TextTable, number
from lsqformula.results import explain
from lsqformula.results.model import Model
from lsqformula.solving.covariance import t_quantile
from lsqformula.solving.problem import block_of

_ROWS, _EXAMPLE_ROWS, _PANELS, _ACROSS = 4_000, 4, 12, 3
_NAMED_LEVELS, _BANDED_LEVELS, BARS = 30, 3, 25
_OUTLYING = 0.005  # the share at each end that may lie outside the axes


class _Input(NamedTuple):
    """What a term is drawn against: numbers, dates, or codes with their levels."""

    name: str
    values: Array
    levels: pd.Index | None = None


class Part(NamedTuple):
    """A term on some rows, about its mean."""

    term: str
    inputs: list[_Input]
    values: Array
    half: Array  # of the 95% band
    residuals: Array


def parts(model: Model, terms: str | Sequence[str] | None) -> list[Part]:
    """Some terms; by default the dozen that move the predictions most."""
    model.require_linear("plot.terms")
    found = {part.term: part for part in _parts(model, terms)}
    if terms is None:
        if not found:
            raise UnavailableError("The model has no terms but the intercept.")
        return sorted(found.values(), key=lambda part: -part.values.std())[:_PANELS]
    return list(found.values())


def _parts(model: Model, terms: str | Sequence[str] | None) -> Iterator[Part]:
    estimate, design, covariance = model.estimate, model.estimate.design, model.covariance
    batch = model.require_problem("plot.terms").rows.first_rows(_ROWS)
    regression, block = estimate.regression, block_of(Filler(design), batch)
    residuals, columns = regression.residuals(block)[0], explain.columns_by_term(estimate)
    known = list(dict.fromkeys(piece.term for piece in design.pieces))
    for term in known if terms is None else [terms] if isinstance(terms, str) else terms:
        if term not in known:
            raise OptionError(f"The model has no term {term!r}. {nearest(str(term), known)}")
        variances = np.full(batch.size, np.nan)
        if design.absorbed is not None and term == design.absorbed.term:
            values = np.asarray(estimate.theta.levels)[block.levels]
            if covariance is not None:
                errors = np.asarray(covariance.standard_errors(estimate).levels)
                variances = errors[block.levels] ** 2
        else:
            own = columns.get(term, [])
            picker = np.zeros((design.layout.size, len(own)))
            picker[own, np.arange(len(own))] = 1.0
            written = Combination(picker).of(block).T
            written = written - written.mean(axis=0)
            values = -written @ regression.residual.matrix[own, 0]
            if covariance is not None:
                extra = estimate.coordinates - len(regression.root)
                loadings = np.pad(regression.root.matrix[own], ((0, 0), (0, extra)))
                variances = np.einsum(
                    "ij,ij->i", written @ (covariance.meat.weighted(loadings) @ loadings.T), written
                )
                # With the error of the mean, or the band of a straight line would pinch to nothing.
                variances += covariance.sigma2 / estimate.sums.weight
        half = np.sqrt(variances.clip(0)) * (t_quantile(covariance.df, 0.05) if covariance else 1)
        codings = (c for piece in design.pieces if piece.term == term for c in piece.codings)
        values = values - values.mean()
        inputs = {each.name: each for each in (_input(c, batch, values) for c in codings)}
        yield Part(term, list(inputs.values()), values, half, residuals)


def _input(coding: Coding, batch: Batch, effect: Array) -> _Input:
    """A coding's levels or the input of its curve; else its one column of data, or its value.
    Several columns have only their term's `effect` in common."""
    node: Node = coding.node
    if coding.levels is not None:
        return _Input(describe(node), coding.codes(batch), coding.levels)
    names = column_names(node)
    of_one_column = (
        len(names) == 1
        and not calls(node, TEMPORAL)
        and batch.table.kind(Column(names[0])) in ("number", "date")
        and coding.name != f"isna({names[0]})"
    )
    if is_curve(coding):
        node = children(node)[0]
    elif of_one_column:
        node = Column(names[0])
    elif coding.picks is not None:
        return _Input("its columns together", effect)
    values = batch.evaluate(node)
    if batch.table.kind(node) == "date":
        values = dtypes.dates_at(values)
    return _Input(name_of(node), values)


def grid(count: int) -> tuple[int, int, tuple[float, float]]:
    """The rows and columns of so many panels, and the figure's size."""
    across = min(count, _ACROSS)
    down = -(-count // across)
    return down, across, (max(3.7 * across, 6), max(2.9 * down, 4))


def draw(found: Sequence[Part], axes: Any) -> None:
    """One term on each of some axes. Any further axes are hidden."""
    axes = np.ravel(axes)
    for part, ax in zip(found, axes):
        numbers = [each for each in part.inputs if each.levels is None]
        groups = [each for each in part.inputs if each.levels is not None]
        if len(numbers) > 1:
            _surface(ax, part, *numbers[:2])
        elif numbers:
            _curves(ax, part, numbers[0], groups)
        else:
            widest, *others = sorted(groups, key=lambda each: -len(np.unique(each.values)))
            _levels(ax, part, widest, others)
        ax.set_title(textwrap.fill(part.term, 40, max_lines=2).replace("$", r"\$"), fontsize=10)
        ax.tick_params(labelsize=8)
    for ax in axes[len(found) :]:
        ax.set_axis_off()


def _subsets(groups: Sequence[_Input], count: int) -> Iterator[tuple[str, Array, str]]:
    """The name, rows and colour of each combination of some levels, the commonest first."""
    if not groups:
        yield "", np.arange(count), plots.MODEL
        return
    cells = pd.Series(np.arange(count)).groupby([each.values for each in groups]).indices
    for i, rows in enumerate(sorted(cells.values(), key=lambda rows: -len(rows))[:_NAMED_LEVELS]):
        name = ", ".join(
            str(each.levels[each.values[rows[0]]]) for each in groups if each.levels is not None
        )
        yield name, rows, plots.SEVERAL[i % len(plots.SEVERAL)]


def _curves(ax: Any, part: Part, x: _Input, groups: Sequence[_Input]) -> None:
    subsets = list(_subsets(groups, len(x.values)))
    _data(ax, x.values, part, grey=bool(groups))
    for name, rows, colour in subsets:
        rows = rows[np.argsort(x.values[rows], kind="stable")]
        at, values, half = x.values[rows], part.values[rows], part.half[rows]
        ax.plot(at, values, color=colour, lw=1.6, label=plots.short_text(name))
        if len(subsets) <= _BANDED_LEVELS:
            ax.fill_between(at, values - half, values + half, color=colour, alpha=0.25, lw=0)
    _finish(ax, x.name, len(subsets) * bool(groups))
    plots.tidy_dates(ax, x.values)


def _levels(ax: Any, part: Part, x: _Input, groups: Sequence[_Input]) -> None:
    """Levels in their own order, or by their effect if they are too many to name."""
    assert x.levels is not None
    effects = pd.Series(part.values).groupby(x.values).mean()
    many = len(effects) > _NAMED_LEVELS
    order = (effects.sort_values() if many else effects).index
    places = order.get_indexer(x.values)
    jitter = np.random.default_rng(0).uniform(-0.25, 0.25, len(places))
    _data(ax, places + jitter, part, grey=bool(groups))
    subsets = list(_subsets(groups, len(places)))
    for name, rows, colour in subsets:
        rows = rows[np.unique(places[rows], return_index=True)[1]]
        half = None if len(subsets) > _BANDED_LEVELS else part.half[rows]
        style = {"color": colour, "ms": 2 if many else 4, "lw": min(1.2, 40 / len(order))}
        fmt = "o-" if groups else "o"
        ax.errorbar(
            places[rows], part.values[rows], half, fmt=fmt, label=plots.short_text(name), **style
        )
    names = [] if many else [plots.short_text(level)[:14] for level in x.levels[order]]
    ax.set_xticks(range(len(names)), names, rotation=90 * (sum(map(len, names)) > 30))
    _finish(ax, f"{x.name}, in order of effect" if many else x.name, len(subsets) * bool(groups))


def _surface(ax: Any, part: Part, x: _Input, z: _Input) -> None:
    limit = np.quantile(np.abs(part.values), 1 - 2 * _OUTLYING) or 1.0
    style = {"cmap": "coolwarm", "vmin": -limit, "vmax": limit, "lw": 0, "rasterized": True}
    dots = ax.scatter(x.values, z.values, 16, part.values, **style)
    ax.figure.colorbar(dots, ax=ax, fraction=0.05).ax.tick_params(labelsize=8)
    plots.label_axes(ax, "", x.name, z.name)
    _fit_axis(ax.set_xlim, x.values)
    _fit_axis(ax.set_ylim, z.values)
    plots.tidy_dates(ax, x.values)


def _data(ax: Any, x: Array, part: Part, grey: bool) -> None:
    """The partial residuals, which would scatter evenly about a term that is right."""
    partial = part.values + part.residuals
    alpha = 0.2 if len(x) > 1_000 else 0.4
    colour = "#888888" if grey else plots.DATA
    ax.scatter(x, partial, 6, color=colour, alpha=alpha, lw=0, rasterized=True)
    shown = part.values[_fit_axis(ax.set_xlim, x)]
    low, high = np.quantile(partial, [_OUTLYING / 2, 1 - _OUTLYING / 2])
    low, high = min(low, shown.min()), max(high, shown.max())
    if high > low:
        ax.set_ylim(low - (high - low) / 10, high + (high - low) / 10)


def _fit_axis(set_limits: Any, values: Array) -> Array | slice:
    """Leave out any few values that would squeeze the others into a corner. Returns the others."""
    if values.dtype.kind == "f":
        low, high = np.nanquantile(values, [_OUTLYING, 1 - _OUTLYING])
        if 0 < 2 * (high - low) < np.nanmax(values) - np.nanmin(values):
            set_limits(low - (high - low) / 20, high + (high - low) / 20)
            return (low <= values) & (values <= high)
    return slice(None)


def _finish(ax: Any, name: str, lines: int) -> None:
    plots.label_axes(ax, "", name, "effect")
    if 0 < lines <= len(plots.SEVERAL):
        ax.legend(fontsize=7, frameon=False, ncols=1 + (lines > 4), handlelength=1)


def importance(rises: pd.Series, ax: Any) -> Any:
    """Bars for the terms that save the most test error."""
    shown = rises.iloc[:BARS].iloc[::-1]
    ax.barh(range(len(shown)), shown, color=plots.DATA)
    ax.set_yticks(range(len(shown)), list(map(plots.short_text, shown.index)), fontsize=8)
    return plots.label_axes(ax, "Importance", "rise in test RMS without the term", "")


def example(model: Model, rises: pd.Series) -> TextTable:
    """Each term's importance beside its part of the predictions for a few of the fit's rows."""
    batch = model.require_problem("The report").rows.first_rows(_EXAMPLE_ROWS)
    shares = explain.of_batch(model.estimate, batch).T
    shares.loc["prediction"] = shares.sum()
    order = [*rises.index, *shares.index.drop(rises.index)]
    saved = {term: number(rise, 4) for term, rise in rises.items()}
    rows = [[t, saved.get(t, ""), *(number(v, 4) for v in shares.loc[t])] for t in order]
    return TextTable(["term", "importance", *(f"example {i + 1}" for i in range(batch.size))], rows)
