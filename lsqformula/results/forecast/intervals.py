"""The variance of an iterated forecast's error.

Let ψ be the impulse response, the weights with which an error passes through the lags, and x each
step's predictors along the forecast. The error h steps ahead is then exactly

    Σ ψ(i) · (e(h - i) - x(h - i)ᵀ(θ̂ - θ))

so the shocks e and the error of θ̂ both compound through one recursion. Only ψ is unknown. Least
squares understates how long errors persist in a short series, and the variance grows faster than
in proportion to that, so ψ comes from lag coefficients that are raised by about their bias.

An *origin* is the last step that a forecast may read. A *level* is the response with any
differences summed: log(y), for the response diff(log(y)). An *input* is a made-up column that holds
a weighted sum of earlier levels, such as a lag; `Feedback` is the model rewritten to read those.
`Paths` holds the forecasts from many origins. A *loading* is the multiple of an independent error
of variance one.
"""

from collections.abc import Sequence

import numpy as np

from lsqformula import parallel
from lsqformula.formula.evaluate import Batch
from lsqformula.formula.expression import Column, column_names
from lsqformula.formula.terms.lags import clock_of
from lsqformula.linalg.block import Block
from lsqformula.linalg.precise import Array
from lsqformula.results.forecast.arima_paths import ArimaPaths
from lsqformula.results.forecast.feedback import Feedback
from lsqformula.results.forecast.paths import CELLS, Paths, run_recursion
from lsqformula.results.forecast.tables import known_values
from lsqformula.solving import rowwise
from lsqformula.solving.covariance import Covariance, checked_alpha, t_quantile
from lsqformula.solving.estimate import Estimate

# A sum ρ of lag coefficients with variance v is too low by about v / (1 - ρ) for each constant or
# trend in the model. These multiples of that give 95% intervals their coverage in series of 40
# points and more: for a model of a constant and lags, and for one with terms that may trend.
_BIAS_OF_LAGS_ALONE = 3.5
_BIAS_WITH_TERMS = 6.0


@np.errstate(all="ignore")
def variances(
    paths: Paths, covariances: Sequence[Covariance], weights: Array | None, correlation: Array
) -> Array:
    """Return the variance of each forecast level's error, with the axes (step, response, origin).

    `covariances` are those of each response's θ̂, `weights` are those of the forecast rows, and
    `correlation` is between the responses' shocks.
    """
    if isinstance(paths, ArimaPaths):
        return paths.variances(covariances[0])
    feedback = paths.feedback
    steps, origins = paths.rows.shape
    sigmas = np.sqrt(list(map(_shock_variance, feedback.estimates, covariances)))
    shock_scales = np.ones((steps, 1)) if weights is None else 1 / np.sqrt(weights)
    family = feedback.estimates[0].family
    if family is not None:
        shock_scales = shock_scales * np.sqrt(family.variance(paths.levels[:, 0]))
    loadings = [
        _theta_loadings(paths, estimate, covariance, paths.rows, paths.inputs)
        for estimate, covariance in zip(feedback.estimates, covariances)
    ]
    in_reach = feedback.lag_pairs[:, 1] < steps
    if not in_reach.any():  # no forecast is read as a lag, so no error compounds
        of_theta = np.stack([(of_response**2).sum(axis=1) for of_response in loadings], axis=1)
        return of_theta + (sigmas[:, None] * shock_scales[:, None]) ** 2

    jacobians = paths.jacobians.copy()
    for j, covariance in enumerate(covariances):
        correction = _bias_correction(paths, j, covariance, loadings[j])
        jacobians[:, :, j] += correction[: len(jacobians), : jacobians.shape[1]]
    coefficients = np.nan_to_num(feedback.lag_coefficients(jacobians)[..., in_reach])
    lag_pairs = feedback.lag_pairs[in_reach]
    depth = int(lag_pairs[:, 1].max())
    if paths.lead_in:  # A level that was observed has no error.
        coefficients = coefficients * ~paths.observed.swapaxes(1, 2)[..., None]
        loadings = [
            np.where(paths.observed[:, j, None], 0.0, of_response)
            for j, of_response in enumerate(loadings)
        ]
    mixing = _square_root(correlation)
    count = len(covariances)

    def propagate(errors: Sequence[Array], start: int = 0) -> Array:
        """Pass columns of errors, from step `start` on, through the lags.

        Each response has loadings with the axes (step, column, origin). The responses' errors are
        correlated, so each column becomes `count` independent ones.
        """
        state = np.zeros((depth + steps - start, count, errors[0].shape[1], count, origins))
        for j, of_response in enumerate(errors):
            np.multiply(of_response[:, :, None], mixing[j, :, None], out=state[depth:, j])
        state = state.reshape(len(state), count, -1, origins)
        later = coefficients if len(coefficients) == 1 else coefficients[start:]
        return run_recursion(later, lag_pairs, state)

    if coefficients.shape[:2] == (1, 1) and weights is None and family is None:
        # Every shock has the same impulse response ψ, so their variance is σ²·Σψ².
        impulses = np.zeros((count, steps, 1, origins))
        impulses[:, 0] = sigmas[:, None, None]
        propagated = propagate([np.hstack(both) for both in zip(impulses, loadings)])
        of_shocks = _sum_squares(propagated[:, :, :count]).cumsum(axis=0)
        return of_shocks + _sum_squares(propagated[:, :, count:])
    # Otherwise each step's shock is a column of its own.
    total = _sum_squares(propagate(loadings))
    shock_scales = np.broadcast_to(shock_scales, (steps, origins))
    shocked = np.flatnonzero(~paths.observed.all(axis=(1, 2)))
    for chunk in parallel.slices(len(shocked), CELLS // (steps * origins) + 1):
        start = shocked[chunk.start]
        units = np.arange(start, steps)[:, None] == shocked[chunk]
        shocks = np.nan_to_num(units[..., None] * shock_scales[shocked[chunk]])
        unknown = ~paths.observed[start:, :, None]
        by_response = [shocks * sigmas[j] * unknown[:, j] for j in range(count)]
        total[start:] += _sum_squares(propagate(by_response, start))
    return np.where(np.isnan(shock_scales)[:, None], np.nan, total)


def _shock_variance(estimate: Estimate, covariance: Covariance) -> float:
    """Return σ². A robust loss has none, but outliers will recur, so all its residuals count."""
    if np.isnan(covariance.sigma2) and estimate.loss is not None and estimate.family is None:
        df = estimate.sums.rows - estimate.parameters
        return estimate.sums.ssr / df if df > 0 else np.nan
    return covariance.sigma2


def why_none(feedback: Feedback, covariance: Covariance) -> str:
    """Complete the sentence "A forecast interval ...", or return "" if the estimate allows one."""
    estimate = feedback.estimates[0]
    family = estimate.family
    if estimate.design.effects and covariance.kind != "nonrobust" and covariance.multiple is None:
        return f"with errors {covariance.kind} needs the effects written as terms, with C()"
    if estimate.quantile is not None:
        return "has no meaning for a quantile"
    if family is None:
        return ""
    if family.is_probability or feedback.levels[0].earlier:
        return f"has no meaning for this response under {family.title}"
    if np.isnan(covariance.sigma2):
        return f"has no valid formula under {family.title} with errors {covariance.kind}"
    if family.may_be_overdispersed(False) and covariance.kind != "nonrobust":
        return f"under {family.title} needs cov_type='nonrobust', or family='negative_binomial'"
    return ""


@np.errstate(all="ignore")
def bounds(
    paths: Paths,
    covariances: Sequence[Covariance],
    weights: str | None,
    correlation: Array,
    alpha: float,
) -> tuple[Array, Array]:
    """Return each forecast's lower and upper bound, with the axes (step, response, origin).

    They lie t·√variance from it. Under a family they are quantiles of the response's distribution,
    whose mean is uncertain by all of the variance but the last step's own.
    """
    row_weights = weights_along(paths, weights)
    total = variances(paths, covariances, row_weights, correlation)
    levels = paths.levels
    family = paths.feedback.estimates[0].family
    if family is None:
        quantiles = np.array([t_quantile(covariance.df, alpha) for covariance in covariances])
        half_widths = quantiles[:, None] * np.sqrt(total)
        return levels - half_widths, levels + half_widths
    dispersion = covariances[0].sigma2 / (
        np.ones(1) if row_weights is None else row_weights[:, None]
    )
    spread = (total - dispersion * family.variance(levels)).clip(0) / levels**2
    tails = checked_alpha(alpha) / 2, 1 - alpha / 2
    lower, upper = (family.quantile(tail, levels, spread, dispersion) for tail in tails)
    return lower, upper


def weights_along(paths: Paths, column: str | None) -> Array | None:
    """Return the weights of the forecast rows, with the axes (step, origin), if there are any."""
    return None if column is None else known_values(paths.table, Column(column))[paths.rows]


def _sum_squares(errors: Array) -> Array:
    """Return the variance of a sum of independent errors, which has a column for each of them."""
    return np.einsum("hjco,hjco->hjo", errors, errors)


def _square_root(matrix: Array) -> Array:
    """Return R with RRᵀ equal to a covariance matrix, which may be singular."""
    if not np.isfinite(matrix).all():
        return np.full_like(matrix, np.nan)
    values, vectors = np.linalg.eigh(matrix)
    return vectors * np.sqrt(values.clip(0))


def _theta_loadings(
    paths: Paths, estimate: Estimate, covariance: Covariance, rows: Array, inputs: Array
) -> Array:
    """Write each prediction's error xᵀ(θ̂ − θ) as Σ lᵢzᵢ, for independent z of variance one.

    Return the loadings l for some rows with these inputs, with the axes (step, i, origin).
    """
    regression = estimate.regression
    rank = len(regression.root)
    inner = covariance.meat.inner  # θ̂'s covariance in orthonormal coordinates, or its diagonal
    is_diagonal = inner.ndim == 1
    factor = np.sqrt(inner[:rank, None]) if is_diagonal else _square_root(inner[:rank, :rank]).T

    def output(block: Block, batch: Batch) -> Array:
        """Return the loadings of some rows of the design matrix, with the axes (i, row)."""
        coordinates = regression.coordinates(block)
        loadings = factor * coordinates if is_diagonal else factor @ coordinates
        if regression.absorber is not None:
            # The rest is the error of the absorbed effects, which stays with a series.
            rest = covariance.of_rows(estimate, block) - (loadings**2).sum(axis=0)
            loadings = np.vstack([loadings, np.sqrt(rest.clip(0))])
        if estimate.family is None:
            return loadings
        return loadings * estimate.family.link.derivative(
            rowwise.predictions(estimate)(block, batch)
        )

    table, complete = paths.table_at(rows.ravel(), inputs)
    outputs = rank + (regression.absorber is not None)
    free = Estimate(estimate.design, regression.unrestricted(), estimate.sums)
    by_row = rowwise.on_table(free, output, table, outputs=outputs, keep=complete, extra=rank)
    return by_row.reshape(outputs, *rows.shape).swapaxes(0, 1)


def _bias_correction(paths: Paths, j: int, covariance: Covariance, loadings: Array) -> Array:
    """Return what to add to response j's derivatives by the inputs: (step, origin, input).

    The persistence ρ is raised by a multiple of Var(ρ̂) / (1 − ρ), but never past a unit root.
    """
    feedback = paths.feedback
    estimate = feedback.estimates[j]
    direction, unit_root = _persistence(feedback, j)
    if not direction.any():
        return np.zeros((1, 1, len(direction)))
    first = paths.lead_in
    rows = paths.rows[first:]
    inputs = paths.inputs[:, first * rows.shape[1] :]
    loadings = loadings[first:]
    slopes = paths.jacobians[0 if feedback.time_invariant else first :, :, j]
    if feedback.time_invariant:  # one complete row tells the same as any other
        one = np.isfinite(loadings[0]).all(axis=0).argmax(keepdims=True)
        rows = rows[:1, one]
        inputs = inputs[:, one]
        loadings = loadings[:1, :, one]
    # ρ is a prediction's derivative along the direction, so its error is that of the loadings.
    moved_inputs = inputs + paths.increment * direction[:, None]
    moved = _theta_loadings(paths, estimate, covariance, rows, moved_inputs)
    # A persistence that varies is judged by its mean over the steps so far.
    counts = np.arange(1, len(rows) + 1)[:, None]
    errors = np.nan_to_num((moved - loadings) / paths.increment).cumsum(axis=0)
    variance = (errors**2).sum(axis=1) / counts**2
    persistence = np.nan_to_num(slopes @ direction).cumsum(axis=0) / counts
    gap = unit_root - persistence
    codings = estimate.design.codings
    if estimate.regression.absorber is None and all(feedback.reads_inputs(c.node) for c in codings):
        multiple = _BIAS_OF_LAGS_ALONE
    else:  # A constant for each series of a panel adds to the bias, as the first one does.
        panel = set(clock_of(paths.table).calendar.panel)
        by_series = [c for c in estimate.design.categories if panel & set(column_names(c.node))]
        multiple = _BIAS_WITH_TERMS + max((c.level_count for c in by_series), default=1) - 1
    rise = np.where(gap > 0, np.minimum(multiple * variance / gap, gap), 0.0)
    rise = rise[(np.arange(len(paths.jacobians)) - first).clip(0)]
    return rise[..., None] * direction / (direction @ direction)


def _persistence(feedback: Feedback, j: int) -> tuple[Array, float]:
    """Return how the inputs move under a lasting change, and the move in response j that keeps it.

    A lasting change is a shift of the level; or if the inputs are differences, a steady rise. For
    plain lags the direction is all ones, the persistence is the sum of their coefficients, and the
    move that keeps the shift is 1, a unit root.
    """
    responses, lags = feedback.lag_pairs.T
    for order in range(3):
        change = (responses == j) * (-lags.astype(float)) ** order
        direction = (feedback.weights @ change).round(9)
        unit_root = (order == 0) - feedback.earlier[j] @ change
        if direction.any():
            size = np.abs(direction).max() * (-1 if unit_root < 0 else 1)
            return direction / size, unit_root / size
    return direction, 0.0
