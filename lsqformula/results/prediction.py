"""Predictions for new rows with their intervals, and the fitted values and residuals of a fit.

For a row x, the variance of the predicted mean is xᵀ·Cov(θ)·x. A prediction interval adds σ²/w,
the variance of a new observation of weight w. All is worked out for the linear predictor
η = xᵀθ + offset, and `Estimate.mean` then takes it to the scale of the response. A batch is some
rows of the data, and its block is those rows of the design matrix.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from lsqformula.data.sources import Source, open_source
from lsqformula.errors import DataError, OptionError, UnavailableError, one_of
from lsqformula.formula.evaluate import Batch, Table
from lsqformula.formula.expression import Column, Const, Node, column_names, describe
from lsqformula.linalg.block import Block
from lsqformula.linalg.precise import Array
from lsqformula.results import smearing, unpredictable, weak_first_stage
from lsqformula.results.calibration import FEWEST_ROWS, Calibration
from lsqformula.results.forecast.back_transform import VALUE, BackTransform
from lsqformula.results.forecast.new_rows import open_rows
from lsqformula.results.forecast.series_weights import series_weights
from lsqformula.results.model import Model
from lsqformula.rows.checks import depends_on_other_rows_error
from lsqformula.rows.columns import attach
from lsqformula.rows.rows import Rows
from lsqformula.solving import degrees, filters, rowwise, unchanged
from lsqformula.solving.covariance import Covariance, checked_alpha, t_quantile
from lsqformula.solving.estimate import Estimate
from lsqformula.solving.mixed import unseen_variances
from lsqformula.solving.unseen import for_every_row, mean_levels

BAND = ["prediction", "lower", "upper"]
UNSEEN_RULES = "raise", "nan", "mean"
_FOR_NEW_RESPONSES = "prediction", "calibrated"


def predict(
    model: Model,
    data: Any,
    *,
    interval: str | None,
    alpha: float,
    unseen: str | None,
    weights: Any,
    std_err: bool,
    original: bool | str,
    scale: str = "response",
) -> Any:
    """Predict the rows of `data`, or the fit's own rows if it is None. See `Fit.predict`."""
    estimate = model.estimate
    if unseen is not None:
        unseen = one_of(unseen, "unseen", UNSEEN_RULES)
    if interval is not None:
        interval = one_of(interval, "interval", ("confidence", *_FOR_NEW_RESPONSES))
    on_link = one_of(scale, "scale", ("response", "link")) == "link"
    if original and std_err:
        raise OptionError("std_err is on the response's own scale. With original, use interval=.")
    if on_link and estimate.family and (original or interval in _FOR_NEW_RESPONSES):
        raise OptionError("original= and prediction intervals are on the response's own scale.")
    if weights is not None and interval not in _FOR_NEW_RESPONSES:
        raise OptionError(
            "weights= sets the width of prediction intervals. Add interval='prediction'."
        )

    back_transform = BackTransform.of(estimate.design.responses[0]) if original else None
    quadrature = quadrature_for(model, back_transform, original)
    also_read = back_transform.reads if back_transform else ()
    rows, weight = _rows_and_weight(model, data, interval, weights, also_read)
    uncertainty = _uncertainty(model, interval, alpha, weight, bool(std_err))
    fallback = _estimate_for_unseen_levels(model) if unseen == "mean" else None
    if on_link:  # without its loss, an estimate predicts η
        estimate, fallback = replace(estimate, loss=None), fallback and replace(fallback, loss=None)
    task = _Predictor(estimate, uncertainty, unseen, fallback, data is not None).predict
    if back_transform is not None:
        task = partial(_on_original_scale, task, back_transform, quadrature)
    names = uncertainty.columns if uncertainty else "prediction"
    return rows.by_row(task, names, estimate.design.kinds)


def _uncertainty(
    model: Model, interval: str | None, alpha: float, weight: Node | None, std_err: bool
) -> "_Uncertainty | None":
    """Return what to give beside each prediction, or refuse what the model cannot give."""
    if not (interval or std_err):
        return None
    level = checked_alpha(alpha) if interval else None
    by_default = interval == "prediction" and model.calibrated and model.calibration is not None
    if interval == "calibrated" or by_default:
        calibration = _require_calibration(model)
        calibration.check(alpha)
        covariance = model.require_covariance("A standard error") if std_err else None
        return _Uncertainty(covariance, level, weight, std_err, calibration)
    covariance = model.require_covariance("An interval" if interval else "A standard error")
    if interval == "prediction":
        _require_spread(model)
    return _Uncertainty(covariance, level, weight, std_err)


def _require_calibration(model: Model) -> Calibration:
    """Return the model's calibration, or say why it has none."""
    if model.calibration is not None:
        return model.calibration
    if model.yes_or_no:
        reason = "has no meaning for a yes or no. Use interval='confidence'"
    elif model.validation is None:
        reason = "rests on out-of-fold errors. Fit the model with cv=5"
    elif model.validation.counts[0] < FEWEST_ROWS:
        reason = f"needs at least {FEWEST_ROWS} test rows. Use interval='prediction'"
    else:
        reason = "needs errors that this file does not hold. Fit and save the model again"
    raise UnavailableError(f"A calibrated interval {reason}.")


def quadrature_for(
    model: Model, back_transform: BackTransform | None, original: Any
) -> Array | None:
    """Return the residuals and weights that original="mean" averages over, or else None."""
    if not isinstance(original, str) or back_transform is None:
        return None
    name, response = model.estimate.design.responses[0]
    is_mean = one_of(original, "original", ("mean", "median")) == "mean"
    if not is_mean or response == back_transform.column:
        return None
    smearing.require_a_mean(name, back_transform.node, VALUE)
    if model.estimate.family is not None:
        raise UnavailableError(f"original='mean' cannot undo {name} under a family. Fit y itself.")
    if model.residual_quadrature is None:
        model.require_problem("original='mean'")
    return model.residual_quadrature


def _on_original_scale(
    predict: Callable[[Table], Array],
    back_transform: BackTransform,
    quadrature: Array | None,
    table: Table,
) -> Array:
    """Undo the response's transform on a table's predictions, and on any bounds.

    The result has the shape (outputs, rows). Given a `quadrature`, whose two rows are residuals r
    and their weights, the prediction is the weighted mean of the undone ŷ + r.
    """
    rows = np.arange(table.size)
    band = predict(table)
    original = back_transform.band(table, rows, band)
    if quadrature is not None:
        undone = (back_transform.values(table, rows, band[0] + r) for r in quadrature[0])
        original[0] = sum(weight * values for weight, values in zip(quadrature[1], undone))
    return original


def _require_spread(model: Model) -> None:
    """Refuse a prediction interval from a model that does not say how far new responses spread."""
    family = model.estimate.family
    covariance = model.require_covariance("A prediction interval")
    if family is None or np.isnan(covariance.sigma2):
        model.require_sigma("A prediction interval")
    elif family.is_probability:
        raise UnavailableError(
            f"A prediction interval has no meaning under {family.title}, whose prediction is a "
            "probability. Use interval='confidence'."
        )
    elif family.may_be_overdispersed(False) and covariance.kind != "nonrobust":
        raise UnavailableError(
            f"With robust errors, {family.title} models only the mean, so it has no prediction "
            "interval. Use family='negative_binomial' or 'gamma'; or cov_type='nonrobust' if the "
            "variance does equal the mean."
        )


def require_independent_rows(model: Model, what: str) -> None:
    """Refuse a model with a factor whose value in one row depends on the other rows."""
    design = model.estimate.design
    if design.cross_row_factors:
        raise depends_on_other_rows_error(design.cross_row_factors[0], what)


def _rows_and_weight(
    model: Model, data: Any, interval: str | None, weights: Any, also_read: Sequence[Node]
) -> tuple[Rows, Node | None]:
    """Open the rows to predict. For a prediction interval, also return each row's weight."""
    weight = None
    if data is None:
        rows = model.require_problem("Predicting the fit's own rows").rows
        if interval in _FOR_NEW_RESPONSES:
            _, weight = _with_weight(model, rows.source, weights, own_rows=True)
        return rows, weight
    require_independent_rows(model, "predict")
    source = open_source(data)
    if interval in _FOR_NEW_RESPONSES:
        source, weight = _with_weight(model, source, weights, own_rows=False)
    weight_columns = [] if weight is None else column_names(weight)
    return open_rows(model, source, weight_columns, also_read), weight


def _with_weight(model: Model, source: Source, given: Any, own_rows: bool) -> tuple[Source, Node]:
    """Return the source with any weights attached, and the expression for a row's weight.

    `given` is the caller's `weights=`. By default the rows have the fit's column of weights.
    """
    if isinstance(given, int | float):
        if not given > 0:
            raise OptionError("weights= must be positive.")
        return source, Const(float(given))
    if given is None and model.sampled:  # every row has one variance, σ² over the mean weight
        return source, Const(model.estimate.sums.weight / model.estimate.sums.rows)
    if given is None and model.weights is None:
        return source, filters.weight_of_rows(model.estimate.design)
    if given is not None and own_rows:
        raise OptionError("To give weights for each row, pass the rows as well.")
    if given is None and model.weights not in source.columns:
        given = series_weights(model, source)
        if given is None:
            raise DataError(
                f"The fit has weights {model.weights!r}, so a prediction interval needs each new "
                "row's weight. Add that column, or pass weights=."
            )
    source, name = attach(source, model.weights if given is None else given, "weights")
    return source, Column(name)


def _estimate_for_unseen_levels(model: Model) -> Estimate:
    """Return the estimate behind unseen="mean": an unseen level is the mean of the known ones."""
    estimate = model.estimate
    if estimate.design.categories and model.problem is None and "level_counts" not in model.facts:
        raise UnavailableError(
            "unseen='mean' needs the number of rows of each level, which this file, from release "
            "0.1.0, does not hold. Fit and save the model again, or pass unseen='nan'."
        )
    return for_every_row(estimate, mean_levels(estimate.design, lambda: model.level_counts))


class _Uncertainty(NamedTuple):
    """The standard error or interval that the caller wants beside each prediction."""

    covariance: Covariance | None  # None for a calibrated interval alone
    alpha: float | None  # None without an interval
    weight: Node | None  # of a new observation; None without a prediction interval
    std_err: bool
    calibration: Calibration | None = None

    @property
    def columns(self) -> list[str]:
        """The names of what `evaluate` returns."""
        names = ["prediction", "std_err"] if self.std_err else ["prediction"]
        return names if self.alpha is None else [*names, "lower", "upper"]

    def evaluate(self, estimate: Estimate, block: Block, batch: Batch) -> Array:
        """Return the prediction, standard error and interval for a block, as `columns` lists."""
        if self.calibration is None or self.alpha is None:
            return self._from_covariance(estimate, block, batch)
        if self.std_err:
            centre = self._replace(alpha=None, weight=None)._from_covariance(estimate, block, batch)
        else:
            centre = rowwise.means(estimate)(block, batch)
        bounds = self.calibration.bounds_of_rows(batch, centre[0], self._weights(batch), self.alpha)
        return np.vstack([centre, *bounds])

    def _weights(self, batch: Batch) -> Array:
        """Return the weight w of each new row, whose variance is σ²/w."""
        assert self.weight is not None
        weights = batch.evaluate(self.weight)
        if np.any(weights < 0):
            name = describe(self.weight)
            raise DataError(f"The weights {name!r} include negative values. Make them positive.")
        return weights

    def _from_covariance(self, estimate: Estimate, block: Block, batch: Batch) -> Array:
        """Return some rows' predictions, then any standard errors, then any interval's ends."""
        covariance = self.covariance
        assert covariance is not None
        linear_predictor = estimate.capped(rowwise.predictions(estimate)(block, batch)[0])
        variance = covariance.of_rows(estimate, block)
        # A new level of a `shrink` term adds its prior variance. These are multiples of σ².
        added = unseen_variances(estimate, batch)
        if added:
            variance += covariance.sigma2 * sum(added.values())
        columns = [estimate.mean(linear_predictor)]
        family = estimate.family
        if self.std_err:  # by the delta method
            slope = 1.0 if family is None else family.link.derivative(linear_predictor)
            columns.append(slope * np.sqrt(variance))
        if self.weight is not None:
            weights = self._weights(batch)
            if family is not None and self.alpha is not None:
                levels = self.alpha / 2, 1 - self.alpha / 2
                dispersion = covariance.sigma2 / weights
                columns += [family.quantile(p, columns[0], variance, dispersion) for p in levels]
                return np.stack(columns)
            added[None] = 1 / weights
            variance += covariance.sigma2 * added[None]
        if self.alpha is not None:
            df = degrees.of_rows(estimate, covariance, block, added)
            errors, t = np.sqrt(variance), t_quantile(df, self.alpha)
            below = above = t * errors
            if covariance.anderson_rubin is not None and self.weight is None:
                below, above = weak_first_stage.reach_of_rows(
                    estimate, covariance, block, errors, df, self.alpha
                )
            columns.append(estimate.uncapped_mean(linear_predictor - below))
            columns.append(estimate.uncapped_mean(linear_predictor + above))
        return np.stack(columns)


@dataclass(frozen=True)
class _Predictor:
    """The work of one call of `predict`, which a lazy source repeats for each partition."""

    estimate: Estimate
    uncertainty: _Uncertainty | None
    unseen: str | None
    fallback: Estimate | None  # for the rows that `estimate` cannot predict, under unseen="mean"
    new_rows: bool  # one of the fit's own rows that has no prediction is NaN, never an error

    def predict(self, table: Table) -> Array:
        """Return an array of (outputs, rows) for a table, after applying the rule `unseen`."""
        estimate = self.estimate
        complete = rowwise.complete(table, estimate.design.predictor_inputs)
        if self.uncertainty is None:
            out = rowwise.on_table(estimate, rowwise.means(estimate), table, keep=complete)
        else:
            output = partial(self.uncertainty.evaluate, estimate)
            count = len(self.uncertainty.columns)
            extra = len(estimate.regression.root)
            out = rowwise.on_table(
                estimate, output, table, outputs=count, keep=complete, extra=extra
            )
        failed = ~np.isfinite(out[0])
        if complete is not None:
            failed &= complete
        if failed.any():
            if self.new_rows:
                batch = table.rows(np.flatnonzero(failed))
                unpredictable.explain_failure(estimate, batch, self.unseen in (None, "raise"))
            out[:, failed] = np.nan
            if self.fallback is not None:  # no interval could allow for the unseen effect
                means = rowwise.means(self.fallback)
                averaged = rowwise.on_table(self.fallback, means, table, keep=failed)
                out[0, failed] = averaged[0, failed]
        # A new level of a `shrink` term already has the mean effect, which is 0.
        if self.new_rows and self.unseen != "mean":
            blank = unpredictable.check_shrunken_levels(
                estimate.design, table, complete, self.unseen
            )
            out[:, blank] = np.nan
        return out


def fitted(model: Model, residual: bool) -> Any:
    """Return the fitted value or the residual of every input row; NaN where an input is missing."""
    what = "resid" if residual else "fittedvalues"
    rows = model.require_problem(what, check_residuals=not residual).rows
    # The task may travel to a cluster's workers, so it refers only to rows that are in memory.
    shared = rows if residual and rows.source.shares_memory else None
    estimate = model.estimate
    output = (rowwise.residuals if residual else rowwise.means)(estimate)
    selection = rows.selection

    def task(table: Table) -> Array:
        all_used = selection.usable(table)[0] is None
        complete = None if all_used else rowwise.complete(table, selection.inputs)
        out = rowwise.on_table(estimate, output, table, targets=residual, keep=complete)
        if shared is not None:
            squares = estimate.residual_squares
            unchanged.check_residuals(shared, out[0], squares, estimate.sums.response)
        # A row of weight zero was never checked for infinities.
        return out if all_used else np.where(np.isinf(out), np.nan, out)

    return rows.by_row(task, "resid" if residual else "fitted", estimate.design.kinds)


def row_weights(model: Model) -> Any:
    """Return each input row's weight in the fit, which is zero for a row that was left out."""
    rows = model.require_problem("The rows' weights").rows
    selection = rows.selection

    def task(table: Table) -> Array:
        used = selection.mask(table)
        weights = selection.weights_of(table.rows())
        return (weights if used is None else np.where(used, weights, 0.0))[None]

    return rows.by_row(task, "weight", {})
