"""Predictions for new rows, with intervals, or an error that says why a row has none."""

from collections import Counter
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from lsqformula.data import misread
from lsqformula.data.sources import Source, open_source
from lsqformula.errors import DataError, OptionError, UnavailableError, listing, nearest, one_of
from lsqformula.estimators.smoothness import unseen_variances
from lsqformula.formula.design import Coding, Design
from lsqformula.formula.evaluate import UNSEEN, Batch, Table
from lsqformula.formula.expression import Column, Const, Node, column_names, describe
from lsqformula.linalg.block import Block
from lsqformula.linalg.precise import Array
from lsqformula.results.forecast.history import open_rows
from lsqformula.results.forecast.original import Original
from lsqformula.results.model import Model
from lsqformula.rows.columns import attach
from lsqformula.rows.rows import entangled
from lsqformula.solving import rowwise, satterthwaite
from lsqformula.solving.covariance import Covariance, checked_alpha, t_quantile
from lsqformula.solving.estimate import Estimate
from lsqformula.solving.faults import Culprit, explain, spoiled
from lsqformula.solving.unseen import for_every_row, mean_levels

BAND = ["prediction", "lower", "upper"]
UNSEEN_RULES = "raise", "nan", "mean"
_UNSEEN_REMEDY = "Pass unseen='mean' to average over the fit's levels, or unseen='nan' to get NaN."


class _Uncertainty(NamedTuple):
    """What was asked for beside the prediction."""

    covariance: Covariance
    alpha: float | None  # for an interval
    weight: Node | None  # of a new row, for a prediction interval
    std_err: bool

    @property
    def columns(self) -> list[str]:
        return [BAND[0], *["std_err"] * self.std_err, *BAND[1:] * (self.alpha is not None)]


def predict(
    model: Model,
    new: Any,
    interval: Any,
    alpha: float,
    unseen: Any,
    weights: Any,
    std_err: bool = False,
    original: bool = False,
) -> Any:
    """Predictions for `new`, or for the fit's own rows if that is None."""
    design = model.estimate.design
    undo = Original.of(design.responses[0]) if original else None
    if original and std_err:
        raise OptionError("std_err is on the response's own scale. With original, use interval=.")
    unseen = None if unseen is None else one_of(unseen, "unseen", UNSEEN_RULES)
    kind = None if interval is None else one_of(interval, "interval", ("confidence", "prediction"))
    if weights is not None and kind != "prediction":
        raise OptionError(
            "weights= sets the width of prediction intervals. Add interval='prediction'."
        )
    if new is None:
        rows = model.require_problem("Predicting the fit's own rows").rows
        weight = _weight(model, rows.source, weights, own=True)[1] if kind == "prediction" else None
    else:
        if design.entangled:
            raise entangled(design.entangled[0], "predict")
        source = open_source(new)
        source, weight = _weight(model, source, weights) if kind == "prediction" else (source, None)
        rows = open_rows(
            model,
            source,
            [] if weight is None else column_names(weight),
            undo.reads if undo else (),
        )
    asked = None
    if kind is not None or std_err:
        covariance = model.require_covariance("An interval" if kind else "A standard error")
        if kind == "prediction":
            model.require_sigma("A prediction interval")
        checked = checked_alpha(alpha) if kind else None
        asked = _Uncertainty(covariance, checked, weight, bool(std_err))
    fallback = _for_every_row(model) if unseen == "mean" else None
    task = partial(_predict, model.estimate, fallback, asked, unseen, new is not None)
    if undo is not None:
        task = partial(undo.applied, task)
    return rows.by_row(task, asked.columns if asked else "prediction", design.kinds)


def _for_every_row(model: Model) -> Estimate:
    estimate = model.estimate
    if estimate.design.categories and model.problem is None and "level_counts" not in model.facts:
        raise UnavailableError(
            "unseen='mean' needs the number of rows of each level, which this file, from release "
            "0.1.0, does not hold. Fit and save the model again, or pass unseen='nan'."
        )
    return for_every_row(estimate, mean_levels(estimate.design, lambda: model.level_counts))


def _weight(model: Model, source: Source, given: Any, own: bool = False) -> tuple[Source, Node]:
    if isinstance(given, int | float):
        if not given > 0:
            raise OptionError("weights= must be positive.")
        return source, Const(float(given))
    if given is None and model.weights is None:
        return source, Const(1.0)
    if given is not None and own:
        raise OptionError("To give weights for each row, pass the rows as well.")
    if given is None and model.weights not in source.columns:
        raise DataError(
            f"The fit has weights {model.weights!r}, so a prediction interval needs each new "
            "row's weight. Add that column, or pass weights=."
        )
    source, name = attach(source, model.weights if given is None else given, "weights")
    return source, Column(name)


def _predict(
    estimate: Estimate,
    fallback: Estimate | None,
    asked: _Uncertainty | None,
    unseen: str | None,
    new: bool,
    table: Table,
) -> Array:
    centre, design = rowwise.predictions(estimate), estimate.design

    def with_uncertainty(block: Block, batch: Batch) -> Array:
        assert asked is not None
        covariance, alpha, weight, std_err = asked
        values, variance = centre(block, batch)[0], covariance.of_rows(estimate, block)
        if added := unseen_variances(estimate, batch):
            variance += covariance.sigma2 * sum(added.values())
        columns = [values, np.sqrt(variance)] if std_err else [values]
        if weight is not None:
            weights = batch.evaluate(weight)
            if np.any(weights < 0):
                raise DataError(
                    f"The weights {describe(weight)!r} include negative values. Make them positive."
                )
            added[None] = 1 / weights
            variance += covariance.sigma2 * added[None]
        if alpha is not None:
            df = satterthwaite.of_rows(estimate, covariance, block, added)
            half = t_quantile(df, alpha) * np.sqrt(variance)
            columns += [values - half, values + half]
        return np.stack(columns)

    keep = rowwise.complete(table, design.predictor_inputs)
    output, outputs = (with_uncertainty, len(asked.columns)) if asked else (centre, 1)
    extra = len(estimate.regression.root) if asked else 0
    out = rowwise.on_table(estimate, output, table, outputs=outputs, keep=keep, extra=extra)
    failed = ~np.isfinite(out[0])
    if keep is not None:
        failed &= keep
    if failed.any():
        if new:
            explain_failure(estimate, table.rows(np.flatnonzero(failed)), unseen in (None, "raise"))
        out[:, failed] = np.nan
        if fallback is not None:  # with no interval, which could not allow for the unseen effect
            out[0, failed] = rowwise.predicted(fallback, None, table, failed)[failed]
    if new and unseen != "mean":  # the mean of shrunken effects is the 0 that new levels have got
        out[:, check_shrunken_levels(design, table, keep, unseen)] = np.nan
    return out


def check_shrunken_levels(
    design: Design, table: Table, keep: Array | None, unseen: str | None = None
) -> Array:
    """Apply `unseen=` to the new levels of `shrink` terms, and give the rows that must be NaN.

    By default such a level has no effect, but one that only respells a known level is refused.
    """
    blank = np.zeros(table.size, bool)
    for coding in (coding for coding in design.categories if coding.shrunk):
        is_new = coding.codes(table.rows()) == coding.width
        is_new &= True if keep is None else keep
        if unseen == "nan":
            blank |= is_new
        elif is_new.any():
            levels = _levels_in(coding, table.rows().where(is_new))
            if unseen == "raise":
                raise _unseen_error(design, coding, levels, _UNSEEN_REMEDY)
            _refuse_respelt(coding, levels)
    return blank


def _refuse_respelt(coding: Coding, levels: list[Any]) -> None:
    for level in levels:
        if isinstance(level, str) and (known := coding.by_letters.get(misread.letters(level))):
            raise DataError(
                f"{describe(coding.node)!r} has the level {level!r}, which the fit did not see, "
                f"though it saw {known!r}. Spell it that way. If it is a new level, use "
                "predict with unseen='mean'."
            )


def explain_failure(estimate: Estimate, batch: Batch, strict: bool, remedy: str = "") -> None:
    """Raise the reason that complete rows have no prediction, unless NaN is what was asked for.

    A caller that has no `unseen=` gives its own `remedy`.
    """
    design = estimate.design
    if counts := spoiled(design, batch, targets=False):
        raise explain(counts)
    if not strict:
        return
    _refuse_unseen(design, batch, remedy)
    if len(design.effects) > 1 and not len(estimate.regression.aliased):
        raise DataError(
            f"The fit cannot determine {batch.size:,} of the new rows: none of its rows connect "
            f"their levels of {listing(coding.name for coding in design.effects)}. "
            + (remedy or "Pass unseen='nan' to get NaN for them.")
        )
    if not len(estimate.regression.aliased):
        raise explain(Counter())
    aliased = [name for name, lost in zip(design.names, estimate.aliased) if lost]
    raise DataError(
        f"The fit cannot determine {batch.size:,} of the new rows: they break the relation that "
        f"made {listing(aliased)} aliased. "
        + (remedy or "Pass unseen='mean' to take those as zero, or unseen='nan' to get NaN.")
    )


def _refuse_unseen(design: Design, batch: Batch, remedy: str = "") -> None:
    for coding in design.categories:
        codes = coding.codes(batch)
        if (codes == UNSEEN).any():
            levels = _levels_in(coding, batch.where(codes == UNSEEN))
            raise _unseen_error(design, coding, levels, remedy or _UNSEEN_REMEDY)
        if (codes < 0).any():
            raise explain(Counter({Culprit(True, coding.name): int((codes < 0).sum())}))


def _levels_in(coding: Coding, batch: Batch) -> list[Any]:
    """The distinct values that some rows have for a category."""
    coded = batch.table.coded(coding.node)
    return sorted(coded.values[np.unique(batch.of(coded.codes))].tolist(), key=str)


def _unseen_error(design: Design, coding: Coding, levels: list[Any], remedy: str) -> DataError:
    assert coding.levels is not None
    hint = nearest(str(levels[0]), map(str, coding.levels[:5_000]))
    dropped = ", or dropped with singletons" if design.singletons else ""
    return DataError(
        f"{describe(coding.node)!r} has the level {listing(levels)}, which the fit did not "
        f"see{dropped}. {hint} {remedy}"
    )


def fitted(model: Model, residual: bool) -> Any:
    """Fitted values or residuals for every input row, with NaN for those that lack an input."""
    rows = model.require_problem("resid" if residual else "fittedvalues").rows
    estimate, selection = model.estimate, rows.selection
    output = (rowwise.residuals if residual else rowwise.predictions)(estimate)

    def task(table: Table) -> Array:
        all_used = selection.usable(table)[0] is None
        keep = None if all_used else rowwise.complete(table, selection.inputs)
        out = rowwise.on_table(estimate, output, table, targets=residual, keep=keep)
        # A row of weight zero was never checked for infinities.
        return out if all_used else np.where(np.isinf(out), np.nan, out)

    return rows.by_row(task, "resid" if residual else "fitted", estimate.design.kinds)


def row_weights(model: Model) -> Any:
    """Each input row's weight in the fit, which is zero for a row that is left out."""
    rows = model.require_problem("The rows' weights").rows
    selection = rows.selection

    def task(table: Table) -> Array:
        mask, weights = selection.mask(table), selection.weights_of(table.rows())
        return (weights if mask is None else np.where(mask, weights, 0.0))[None]

    return rows.by_row(task, "weight", {})
