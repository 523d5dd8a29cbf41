"""Partial residual plots: a panel for each term, with its centred contribution and 95% band.

The partial residuals are a term's contribution plus the fit's residuals. They scatter evenly about
a term whose form is right. Terms are drawn at a sample of the fit's rows, so only where data are.
A saved model has no rows, so its terms are drawn on a grid, without residuals.

Under a family, terms add up on the link's scale, so they are drawn there. The residuals are then
the working ones, (y − μ)·dη/dμ.

A design describes the model matrix, and a block is some rows of that as arrays. A coding is the
columns of one factor of a term. An absorbed category has an effect for each level, but no columns.
"""

import math
import textwrap
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from lsqformula.data import dtypes
from lsqformula.errors import OptionError, UnavailableError, nearest
from lsqformula.formula.coding import Coding
from lsqformula.formula.evaluate import Batch
from lsqformula.formula.expression import Column, Node, calls, column_names, describe
from lsqformula.formula.fill import Filler
from lsqformula.formula.terms import TEMPORAL
from lsqformula.formula.terms.missing import name_of
from lsqformula.formula.terms.smooths import input_of, is_curve
from lsqformula.linalg.block import Combination
from lsqformula.linalg.precise import Array
from lsqformula.report import drawing
from lsqformula.report.drawing import Axes
from lsqformula.report.term_grid import MOST_LINES, Grid, Input
from lsqformula.results import random_effects, terms
from lsqformula.results.model import Model
from lsqformula.solving import fitted_rows
from lsqformula.solving.covariance import t_quantile
from lsqformula.solving.problem import block_of

_SAMPLE_ROWS = 4_000
_MOST_PANELS = 12
_PANELS_ACROSS = 3
_MOST_NAMED_LEVELS = 30
_MOST_BANDS = 3  # in one panel
_OUTLYING = 0.005  # the share of the points at each end that may lie outside the axes
# A rare event's working residual is huge, so the axes reach only this many median ones past a term.
_WORKING_REACH = 4


class TermEffect(NamedTuple):
    """A term's contribution to the predictions of some rows, about its mean."""

    term: str
    inputs: list[Input]
    values: Array
    half_width: Array  # of the 95% band
    residuals: Array | None  # None for a model without its rows
    link: str | None  # the name of the scale, under a family


def plot(model: Model, names: str | Sequence[str] | None, ax: Axes) -> Axes:
    """Draw the named terms, or the largest, on the caller's axes or new ones. Return the figure."""
    effects = term_effects(model, names)
    axes = np.ravel(drawing.new_axes(ax, *layout(len(effects))))
    if len(axes) < len(effects) and names is not None:
        raise OptionError(f"{len(effects)} terms need as many axes, and ax= has {len(axes)}.")
    draw(effects, axes)
    return axes[0].figure


def term_effects(model: Model, names: str | Sequence[str] | None) -> list[TermEffect]:
    """Evaluate the named terms, or by default the dozen that move the predictions most."""
    model.require_linear("plot.terms")
    design = model.estimate.design
    known = terms.term_names(design)
    if not known and names is None:
        raise UnavailableError("The model has no terms but the intercept.")
    chosen = known if names is None else [names] if isinstance(names, str) else list(names)
    for term in chosen:
        if term not in known:
            raise OptionError(f"The model has no term {term!r}. {nearest(str(term), known)}")
    chosen = list(dict.fromkeys(chosen))
    if model.problem is not None:
        effects = list(_at_rows(model, chosen))
    else:
        grids = {term: Grid.of(design, term) for term in chosen}
        lacking = [term for term, grid in grids.items() if grid is None]
        if lacking and (names is not None or lacking == chosen):
            model.require_problem(f"Drawing {lacking[0]}")
        effects = [_on_grid(model, grid) for grid in grids.values() if grid is not None]
    if names is not None:
        return effects
    return sorted(effects, key=lambda effect: -effect.values.std())[:_MOST_PANELS]


def _at_rows(model: Model, names: Sequence[str]) -> Iterator[TermEffect]:
    """Evaluate some terms at a sample of the fit's rows, with the residuals there."""
    design = model.estimate.design
    batch = model.require_problem("plot.terms").rows.sample_rows(_SAMPLE_ROWS)
    block = block_of(Filler(design), batch)
    family = model.estimate.family
    if family is None:
        residuals = model.estimate.regression.residuals(block)[0]
    else:
        rows = fitted_rows.evaluate(model.estimate, block, batch)
        residuals = family.score(rows) / family.fisher_weights(rows).clip(np.finfo(float).tiny)
    columns = terms.block_columns_by_term(design)
    for term in names:
        if design.absorbs_random and term in (piece.term for piece in design.absorbed_pieces):
            values = random_effects.absorbed_parts(model.estimate, block)[term]
            variances = np.full(len(values), np.nan)
        elif design.absorbed is not None and term == design.absorbed.term:
            values, variances = _of_absorbed_levels(model, np.asarray(block.levels))
        else:
            term_columns = columns.get(term, [])
            selector = np.zeros((design.layout.size, len(term_columns)))
            selector[term_columns, np.arange(len(term_columns))] = 1.0
            z = Combination(selector).of(block).T  # sparse columns are written out
            values, variances = _of_columns(model, z, term_columns)
        values = values - values.mean()
        inputs = (_input_of(coding, batch, values) for coding in terms.codings_of(design, term))
        distinct = list({x.name: x for x in inputs}.values())
        yield _effect(model, term, distinct, values, variances)._replace(residuals=residuals)


def _on_grid(model: Model, grid: Grid) -> TermEffect:
    """Evaluate a term without the fit's rows."""
    design = model.estimate.design
    inputs = grid.inputs()
    if design.absorbed is not None and grid.term == design.absorbed.term:
        values, variances = _of_absorbed_levels(model, inputs[0].values)
    else:
        term_columns = terms.block_columns_by_term(design)[grid.term]
        values, variances = _of_columns(
            model, grid.columns() * design.scale[term_columns], term_columns
        )
    return _effect(model, grid.term, inputs, values - values.mean(), variances)


def _effect(
    model: Model, term: str, inputs: list[Input], values: Array, variances: Array
) -> TermEffect:
    """Return a term's values with their band, and as yet no residuals."""
    t = 1 if model.covariance is None else t_quantile(model.covariance.df, 0.05)
    family = model.estimate.family
    link = None if family is None else family.link.name
    return TermEffect(term, inputs, values, t * np.sqrt(variances.clip(0)), None, link)


def _of_absorbed_levels(model: Model, codes: Array) -> tuple[Array, Array]:
    """Return the absorbed category's coefficient at each code, and its variance or NaN."""
    values = np.asarray(model.estimate.theta.levels)[codes]
    if model.covariance is None:
        return values, np.full(len(values), np.nan)
    errors = np.asarray(model.covariance.standard_errors(model.estimate).levels)
    return values, errors[codes] ** 2


def _of_columns(model: Model, z: Array, columns: list[int]) -> tuple[Array, Array]:
    """Return zᵀθ for each row z of a term's columns once centred, and its variance or NaN."""
    estimate = model.estimate
    regression = estimate.regression
    z = z - z.mean(axis=0)
    values = -z @ regression.residual.matrix[columns, 0]  # y - Xθ weights X by -θ
    if model.covariance is None:
        return values, np.full(len(values), np.nan)
    loadings = np.zeros((len(columns), estimate.coordinates))
    loadings[:, : len(regression.root)] = regression.root.matrix[columns]
    cov_theta = model.covariance.meat.weighted(loadings) @ loadings.T
    variances = np.einsum("ij,ij->i", z @ cov_theta, z)
    # The error of the mean is added, or the band of a straight line would pinch to nothing. A loss
    # other than squares has no σ² to give it.
    if not np.isnan(model.covariance.sigma2):
        variances += model.covariance.sigma2 / estimate.linear_sums.weight
    return values, variances


def _input_of(coding: Coding, batch: Batch, effect: Array) -> Input:
    """Choose what to draw one factor of a term against.

    That is a category's levels, the argument of a smooth, the one column of data that the factor
    reads, or else its own value. A factor of several columns has only the term's `effect`.
    """
    node: Node = coding.node
    if coding.levels is not None:
        return Input(describe(node), coding.codes(batch), coding.levels)
    names = column_names(node)
    reads_one_column = (
        len(names) == 1
        and not calls(node, TEMPORAL)
        and batch.table.kind(Column(names[0])) in ("number", "date")
        and coding.name != f"isna({names[0]})"
    )
    if is_curve(coding):
        node = input_of(coding)
    elif reads_one_column:
        node = Column(names[0])
    elif coding.picks is not None:
        return Input("its columns together", effect)
    values = batch.evaluate(node)
    if batch.table.kind(node) == "date":
        values = dtypes.dates_at(values)
    return Input(name_of(node), values)


def layout(count: int) -> tuple[int, int, tuple[float, float]]:
    """Return the rows and columns of a grid of so many panels, and its size in inches."""
    across = min(count, _PANELS_ACROSS)
    down = math.ceil(count / across)
    return down, across, (max(3.7 * across, 6), max(2.9 * down, 4))


def draw(effects: Sequence[TermEffect], axes: Axes) -> None:
    """Draw one term on each of some axes, in the way that suits its inputs. Hide the rest."""
    axes = np.ravel(axes)
    for effect, ax in zip(effects, axes):
        numbers = [x for x in effect.inputs if x.levels is None]
        categories = [x for x in effect.inputs if x.levels is not None]
        if len(numbers) > 1:
            _draw_surface(ax, effect, *numbers[:2])
        elif numbers:
            _draw_curves(ax, effect, numbers[0], categories)
        else:
            widest, *others = sorted(categories, key=lambda x: -len(np.unique(x.values)))
            _draw_levels(ax, effect, widest, others)
        ax.set_title(drawing.plain_text(textwrap.fill(effect.term, 40, max_lines=2)), fontsize=10)
        ax.tick_params(labelsize=8)
    for ax in axes[len(effects) :]:
        ax.set_axis_off()


def _lines(by: Sequence[Input], count: int) -> Iterator[tuple[str, Array, str]]:
    """Split `count` rows by some categories. Yield the label, rows and colour of the commonest."""
    if not by:
        yield "", np.arange(count), drawing.MODEL
        return
    cells = pd.Series(np.arange(count)).groupby([category.values for category in by]).indices
    commonest = sorted(cells.values(), key=lambda rows: -len(rows))[:MOST_LINES]
    for i, rows in enumerate(commonest):
        levels = (
            category.levels[category.values[rows[0]]]
            for category in by
            if category.levels is not None
        )
        label = drawing.short_text(", ".join(map(str, levels)))
        yield label, rows, drawing.PALETTE[i % len(drawing.PALETTE)]


def _draw_curves(ax: Axes, effect: TermEffect, x: Input, by: Sequence[Input]) -> None:
    """Draw a term along a number, with a curve for each combination of the categories `by`."""
    _draw_partial_residuals(ax, x.values, effect, grey=bool(by))
    lines = list(_lines(by, len(x.values)))
    for label, rows, colour in lines:
        rows = rows[np.argsort(x.values[rows], kind="stable")]
        values = effect.values[rows]
        ax.plot(x.values[rows], values, color=colour, lw=1.6, label=label)
        if len(lines) <= _MOST_BANDS:
            lower = values - effect.half_width[rows]
            upper = values + effect.half_width[rows]
            ax.fill_between(x.values[rows], lower, upper, color=colour, alpha=0.25, lw=0)
    _label(ax, effect, x.name, len(lines) if by else 0)
    drawing.tidy_dates(ax, x.values)
    if x.values.dtype.kind == "f" and not (x.values % 1).any():
        ax.xaxis.get_major_locator().set_params(integer=True)


def _draw_levels(ax: Axes, effect: TermEffect, x: Input, by: Sequence[Input]) -> None:
    """Draw a term at a category's levels: in their own order, or by effect if they are many."""
    assert x.levels is not None
    by_level = pd.Series(effect.values).groupby(x.values).mean()
    many = len(by_level) > _MOST_NAMED_LEVELS
    order = (by_level.sort_values() if many else by_level).index
    places = order.get_indexer(x.values)
    jitter = np.random.default_rng(0).uniform(-0.25, 0.25, len(places))
    _draw_partial_residuals(ax, places + jitter, effect, grey=bool(by))
    lines = list(_lines(by, len(places)))
    for label, rows, colour in lines:
        rows = rows[np.unique(places[rows], return_index=True)[1]]  # one for each level
        ax.errorbar(
            places[rows],
            effect.values[rows],
            effect.half_width[rows] if len(lines) <= _MOST_BANDS else None,
            fmt="o-" if by else "o",
            label=label,
            color=colour,
            ms=2 if many else 4,
            lw=min(1.2, 40 / len(order)),
        )
    names = [] if many else [drawing.short_text(level)[:14] for level in x.levels[order]]
    ax.set_xticks(range(len(names)), names, rotation=90 if sum(map(len, names)) > 30 else 0)
    _label(ax, effect, f"{x.name}, in order of effect" if many else x.name, len(lines) if by else 0)


def _draw_surface(ax: Axes, effect: TermEffect, x: Input, y: Input) -> None:
    """Draw a term of two numbers as a map of the rows, coloured by its value."""
    limit = np.quantile(np.abs(effect.values), 1 - 2 * _OUTLYING) or 1.0
    style = {"cmap": "coolwarm", "vmin": -limit, "vmax": limit, "lw": 0, "rasterized": True}
    dots = ax.scatter(x.values, y.values, 16, effect.values, **style)
    bar = ax.figure.colorbar(dots, ax=ax, fraction=0.05)
    bar.ax.tick_params(labelsize=8)
    bar.set_label(f"effect on the {effect.link} scale" if effect.link else "effect", fontsize=8)
    drawing.label_axes(ax, "", x.name, y.name)
    _crop_outliers(ax.set_xlim, x.values)
    _crop_outliers(ax.set_ylim, y.values)
    drawing.tidy_dates(ax, x.values)


def _draw_partial_residuals(ax: Axes, x: Array, effect: TermEffect, grey: bool) -> None:
    """Scatter the partial residuals, and fit the axes to the term and to nearly all of them."""
    if effect.residuals is None:
        _crop_outliers(ax.set_xlim, x)
        return
    partial_residuals = effect.values + effect.residuals
    alpha = 0.2 if len(x) > 1_000 else 0.4
    colour = "#888888" if grey else drawing.DATA
    ax.scatter(x, partial_residuals, 6, color=colour, alpha=alpha, lw=0, rasterized=True)
    in_view = effect.values[_crop_outliers(ax.set_xlim, x)]
    low, high = np.quantile(partial_residuals, [_OUTLYING / 2, 1 - _OUTLYING / 2])
    if effect.link:
        reach = _WORKING_REACH * np.median(np.abs(effect.residuals))
        low = max(low, in_view.min() - reach)
        high = min(high, in_view.max() + reach)
    low = min(low, in_view.min())
    high = max(high, in_view.max())
    if high > low:
        margin = (high - low) / 10
        ax.set_ylim(low - margin, high + margin)


def _crop_outliers(set_limits: Callable[[float, float], object], values: Array) -> Array | slice:
    """Narrow an axis if a few values would squeeze the rest into a corner. Index those in view."""
    if values.dtype.kind == "f":
        low, high = np.nanquantile(values, [_OUTLYING, 1 - _OUTLYING])
        if 0 < 2 * (high - low) < np.nanmax(values) - np.nanmin(values):
            margin = (high - low) / 20
            set_limits(low - margin, high + margin)
            return (low <= values) & (values <= high)
    return slice(None)


def _label(ax: Axes, effect: TermEffect, x_name: str, named_lines: int) -> None:
    """Label a panel's axes, and add a legend if its lines have distinct colours."""
    y_name = f"{effect.link} scale" if effect.link else "effect"
    if effect.link and effect.residuals is not None:
        y_name += ", with working residuals"
    drawing.label_axes(ax, "", x_name, y_name)
    if 0 < named_lines <= len(drawing.PALETTE):
        ax.legend(fontsize=7, frameon=False, ncols=2 if named_lines > 4 else 1, handlelength=1)
