"""A forecast: the values of the next steps and their intervals, or why there are none.

A *level* is the response with any differences summed: log(y), for the response diff(log(y)). An
*input* is a made-up column that holds a weighted sum of earlier levels, such as a lag; `Feedback`
is the model rewritten to read those. A `History` holds the end of each series, a `Future` the steps
to come, and `Paths` the forecasts along them. A *lead-in* is the past steps that a path runs
through, to predict the holes among them.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from lsqformula import limits
from lsqformula.data.dtypes import Kind
from lsqformula.errors import DataError, UnavailableError, check_limit, listing, warn, whole_number
from lsqformula.formula.evaluate import Table
from lsqformula.formula.expression import Column, column_names, describe, walk
from lsqformula.formula.terms.lags import longest_reach, reads_times
from lsqformula.linalg.precise import Array
from lsqformula.results import prediction, unpredictable
from lsqformula.results.forecast import calibrated, history, intervals
from lsqformula.results.forecast.arima_paths import paths_of
from lsqformula.results.forecast.back_transform import BackTransform, check_original
from lsqformula.results.forecast.feedback import Feedback
from lsqformula.results.forecast.future import Future
from lsqformula.results.forecast.history import History
from lsqformula.results.forecast.new_rows import newer_history, warn_of_series_without_response
from lsqformula.results.forecast.paths import Paths
from lsqformula.results.forecast.tables import known_values
from lsqformula.results.model import Model
from lsqformula.rows.checks import depends_on_other_rows_error
from lsqformula.solving import rowwise
from lsqformula.solving.covariance import checked_alpha

# Series are forecast in bundles, whose working arrays hold about this many numbers each.
_BUNDLE_CELLS = 16_000_000


def forecast(
    models: Sequence[Model],
    steps: int,
    future: object = None,
    alpha: float = 0.05,
    newer: object = None,
    original: bool = False,
    shared: bool = False,
) -> pd.DataFrame:
    """Forecast the next steps of one model, or of several that may read each other's lags.

    `future` is a frame of the other columns' values at those steps, which if `shared` serves other
    models too, and so may start earlier. `newer` holds rows to start from, in place of the fit's
    own. Several responses get a column level of their names. A series that has no forecast gets NaN
    and a warning, unless none has one.
    """
    steps = whole_number(steps, "steps")
    check_original(original, "A forecast")
    check_limit(steps, limits.FORECAST_STEPS, "The forecast has {} steps", "Use fewer.")
    past = _starting_history(models, newer)
    feedback = Feedback([model.estimate for model in models], past.calendar)
    feedback.check_steps(steps)
    originals = BackTransform.of_levels(feedback) if original else []
    columns = max(len(feedback.lag_pairs), *(m.estimate.design.layout.dense for m in models))
    _check_size(past, feedback, steps, columns)

    ahead = _future_of(models, feedback, past, steps, future, originals, shared)
    table = ahead.table(list(_kinds_of(models)))
    no_interval = _why_no_interval(models, feedback, ahead)
    failure = ""
    band = np.full((steps, len(models), 3, len(ahead.grid)), np.nan)  # step, response, band, series
    for series, lead_in in _bundles(feedback, ahead, table, columns):
        window = ahead.grid[series, past.length - lead_in - feedback.depth : past.length + steps]
        paths = paths_of(feedback, table, window, lead_in)
        lower = upper = np.full_like(paths.levels, np.nan)
        why, undetermined = _diagnose(paths, ahead)
        if not (no_interval or np.isnan(paths.levels[lead_in:]).all()):
            lower, upper = _bounds(models, paths, past.calendar.labels[series], alpha)
        with_bounds = np.stack([paths.levels, lower, upper], axis=2)[lead_in:]
        band[..., series] = np.where(undetermined[:, None, None], np.nan, with_bounds)
        failure = why or failure
    infinite = np.isinf(band[0, :, 0]).any(axis=0)
    if infinite.any():
        band[..., infinite] = np.nan
        failure = "A value that the forecast reads is infinite, as log(0) is. Mark it as missing."
    failed = np.isnan(band[:, :, 0]).any(axis=(0, 1))
    if failed.all():
        raise DataError(failure)
    if failed.any():
        labels = listing(past.calendar.labels[failed].tolist())
        warn(f"The forecasts of {labels} are NaN. {ahead.complaint or failure}")
    if no_interval:
        warn(f"A forecast interval {no_interval}, so lower and upper are NaN.")
    else:
        _warn_of_missing_weights(models[0].weights, table, ahead, ~failed)

    rows = ahead.grid[:, past.length : past.length + steps].T.ravel()
    for j, transform in enumerate(originals):
        undone = transform.band(table, rows, band[:, j].transpose(1, 0, 2).reshape(3, -1))
        band[:, j] = undone.reshape(3, steps, -1).swapaxes(0, 1)
    values = band.transpose(3, 0, 1, 2).reshape(-1, 3 * len(models))
    return pd.DataFrame(values, ahead.index(), _column_labels(feedback, originals))


def _bounds(
    models: Sequence[Model], paths: Paths, labels: pd.Index, alpha: float
) -> tuple[Array, Array]:
    """Return the bounds along the paths of the series with these labels: (step, response, series).

    They are the classical ones, unless `auto` has calibrated them.
    """
    first = models[0]
    covariances = [model.require_covariance("A forecast interval") for model in models]
    spread = first.facts.get(calibrated.FACT)
    if spread is None:
        return intervals.bounds(paths, covariances, first.weights, correlation(models), alpha)
    assert first.calendar is not None
    weights = intervals.weights_along(paths, first.weights)
    standard_errors = np.sqrt(intervals.variances(paths, covariances, weights, correlation(models)))
    steps = np.arange(len(paths.rows)) - paths.lead_in
    series = first.calendar.find(labels)
    lower, upper = spread.bounds(paths.levels, standard_errors, steps, series, checked_alpha(alpha))
    return lower, upper


def _check_size(past: History, feedback: Feedback, steps: int, columns: int) -> None:
    """Refuse a forecast whose arrays would be too large."""
    cells = past.length + (steps + min(feedback.depth, steps)) * (feedback.depth + 1)
    what = "The forecast takes {} numbers"
    check_limit(len(past.calendar.labels) * cells, limits.GRAM_CELLS, what, "Use fewer steps.")
    what = "Over all its steps, the forecast of one series takes {} numbers"
    check_limit(steps * columns, limits.SERIES_CELLS, what, "Use fewer steps or lags.")


def _bundles(
    feedback: Feedback, ahead: Future, table: Table, columns: int
) -> Iterator[tuple[Array, int]]:
    """Yield sets of series to forecast together, each with the steps of history to pass through.

    Those are none, unless a series lacks a level that its lags read. Its path then starts as early
    as its history allows, so that the model predicts each hole from the steps before it.
    """
    length = ahead.past.length
    spare = length - feedback.depth
    has_hole = np.zeros(len(ahead.grid), bool)
    for j in np.unique(feedback.lag_pairs[:, 0]) if spare else ():
        levels = known_values(table, feedback.levels[j].node)
        has_hole |= np.isnan(levels[ahead.grid[:, spare:length]]).any(axis=1)
    for chosen, lead_in in (~has_hole, 0), (has_hole, spare):
        series = np.flatnonzero(chosen)
        size = _BUNDLE_CELLS // ((lead_in + ahead.steps) * columns) + 1
        for start in range(0, len(series), size):
            yield series[start : start + size], lead_in


def _column_labels(feedback: Feedback, originals: Sequence[BackTransform]) -> pd.Index:
    """Label the forecast's columns. Each of several responses is named for what its numbers are."""
    if len(feedback.names) == 1:
        return pd.Index(prediction.BAND)
    names = [describe(transform.column) for transform in originals] or [
        describe(level.node) if level.earlier else name
        for name, level in zip(feedback.names, feedback.levels)
    ]
    return pd.MultiIndex.from_product([names, prediction.BAND], names=["response", None])


def _starting_history(models: Sequence[Model], newer: object) -> History:
    """Return the ends of the series to go on from, or refuse a model that cannot forecast."""
    first = models[0]
    if not history.is_timed(first):
        raise UnavailableError(
            "forecast needs a term such as lag() or trend(), or time=. For other models, use "
            "predict."
        )
    if first.estimate.design.cross_row_factors:
        raise depends_on_other_rows_error(first.estimate.design.cross_row_factors[0], "forecast")
    if newer is not None:
        return newer_history(models, newer)
    past = History.joined([history.of_model(model) for model in models])
    assert first.calendar is not None
    warn_of_series_without_response(first.calendar, past.calendar)
    return past


def _needs_future(names: Sequence[str]) -> str:
    return (
        f"The forecast needs future values of {listing(names)}. Pass them as a frame with a row "
        "for each step: fit.forecast(steps, future)."
    )


def _kinds_of(models: Sequence[Model]) -> dict[str, Kind]:
    """Return what each column that the models read holds."""
    kinds = {name: kind for model in models for name, kind in model.estimate.design.kinds.items()}
    if models[0].weights:
        kinds[models[0].weights] = "number"
    return kinds


def _future_of(
    models: Sequence[Model],
    feedback: Feedback,
    past: History,
    steps: int,
    data: object,
    originals: Sequence[BackTransform],
    shared: bool,
) -> Future:
    """Return the steps to forecast. Raise if a term reads a time or column that nothing gives."""
    calendar = past.calendar
    nodes = [node for estimate in feedback.estimates for node in estimate.design.predictors]
    nodes += [transform.node for transform in originals]
    spare = longest_reach(nodes, calendar, ahead=True)
    ahead = Future(past, steps, spare, data, _kinds_of(models), shared)
    if calendar.timed and ahead.times is None:
        needs_times = any(reads_times(part) for node in nodes for part in walk(node))
        if needs_times or (calendar.doubt and data is None):
            raise DataError(
                calendar.doubt
                or "The times are irregular, so the forecast needs future values of "
                f"{calendar.time or 'the index'!r}: fit.forecast(steps, future)."
            )
    absent = [name for name in feedback.unlagged_columns(nodes) if name not in ahead.given]
    if absent:
        raise DataError(_needs_future(absent))
    return ahead


def _diagnose(paths: Paths, ahead: Future) -> tuple[str, Array]:
    """Say why some paths fail, and mask by (step, origin) those that the fit does not determine.

    Paths take an aliased coefficient, or a new level of a shrunken term, as zero. A model that has
    either is therefore checked even if its paths are finite.
    """
    estimates = paths.feedback.estimates
    rows = paths.rows[paths.lead_in :]
    undetermined = np.zeros(rows.size, bool)
    aliased = any(len(estimate.regression.aliased) for estimate in estimates)
    shrunk = any(coding.shrunk for estimate in estimates for coding in estimate.design.categories)
    is_finite = np.isfinite(paths.levels[paths.lead_in :]).all()
    if is_finite and not (aliased or shrunk):
        return "", undetermined.reshape(rows.shape)
    table, complete = paths.table_at(rows.ravel(), paths.inputs[:, paths.rows.size - rows.size :])
    why = "" if is_finite else _missing_input(paths, table, ahead)
    for estimate in estimates:  # A row with all its inputs but no prediction fails as in `predict`.
        unpredictable.check_shrunken_levels(estimate.design, table, complete)
        values = rowwise.on_table(estimate, rowwise.predictions(estimate), table, keep=complete)[0]
        failed = np.flatnonzero(complete & ~np.isfinite(values))
        try:
            if len(failed):
                remedy = "Change those future values."
                unpredictable.explain_failure(estimate, table.rows(failed), True, remedy=remedy)
        except DataError as error:
            why = str(error)
            undetermined[failed] = True
    return why, np.logical_or.accumulate(undetermined.reshape(rows.shape))


def _missing_input(paths: Paths, table: Table, ahead: Future) -> str:
    """Say which input the table of forecast rows lacks, and how to give it."""
    feedback = paths.feedback
    needed = [node for estimate in feedback.estimates for node in estimate.design.predictor_inputs]
    lacking = [node for node, mask in zip(needed, table.masks(needed)) if mask is not None]
    exogenous = [node for node in lacking if node not in feedback.inputs]
    last_step = table.rows(slice(table.size - paths.rows.shape[1], None))
    # The future, and not a hole in the history, lacks a plain column or a lag that has run out.
    columns = [node.name for node in exogenous if isinstance(node, Column)]
    not_given = [name for name in column_names(*exogenous) if name not in ahead.given]
    runs_out = any(last_step.of(table.lacking(node)).all() for node in exogenous)
    if columns or (not_given and runs_out):
        return _needs_future(list(dict.fromkeys(not_given + columns)))
    missing = describe((exogenous or lacking or [feedback.levels[0].node])[0])
    if feedback.process is not None:  # whose past errors need every column
        missing = " and ".join(column_names(*needed)) or missing
    return (
        f"The forecast needs {missing}, which is missing at the end of the series or among its "
        "future values. Fill that value, or use fewer lags."
    )


def _why_no_interval(models: Sequence[Model], feedback: Feedback, ahead: Future) -> str:
    """Complete the sentence "A forecast interval ...", or return "" if there can be one."""
    first = models[0]
    if first.covariance is None:
        return f"has no valid formula under {first.method}"
    if first.weights is not None and first.weights not in ahead.given:
        return f"needs future values of the weights {first.weights!r}"
    return intervals.why_none(feedback, first.covariance)


def _warn_of_missing_weights(
    weights: str | None, table: Table, ahead: Future, forecast_made: Array
) -> None:
    """Name the series that have a forecast but no interval, for want of a future weight."""
    if weights is None:
        return
    rows = ahead.grid[:, ahead.past.length : ahead.past.length + ahead.steps]
    lacking = np.isnan(known_values(table, Column(weights))[rows]).any(axis=1) & forecast_made
    if lacking.any() and ahead.past.calendar.panel:
        labels = listing(ahead.past.calendar.labels[lacking].tolist())
        warn(
            f"The series {labels} have no future weights, so lower and upper are NaN. Give those, "
            "or fit again with these series."
        )


def correlation(models: Sequence[Model]) -> Array:
    """Return the correlation matrix of the residuals of responses that were fitted together.

    The first model keeps it as a fact, so that it is saved.
    """
    if len(models) == 1:
        return np.ones((1, 1))

    def from_rows(_: object) -> Array:
        errors = np.array([prediction.fitted(model, residual=True) for model in models])
        weights = prediction.row_weights(models[0]).to_numpy()
        used = (weights > 0) & np.isfinite(errors).all(axis=0)
        cross = (errors[:, used] * weights[used]) @ errors[:, used].T
        sizes = np.sqrt(cross.diagonal()).clip(np.finfo(float).tiny ** 0.25)
        return np.where(np.eye(len(models)), 1.0, cross / np.outer(sizes, sizes))

    return models[0].fact("correlation", from_rows)
