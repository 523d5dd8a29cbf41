"""The variance of a forecast's error.

Let ψ be the weights with which an error passes through the lags, and x each step's predictors
along the forecast. The error h steps ahead is then exactly

    Σ ψ(i) · (e(h - i) - x(h - i)ᵀ(θ̂ - θ))

so the shocks e and the error of θ̂ both compound through one recursion. Only ψ is unknown. Least
squares understates how long errors persist in a short series, and the variance grows faster than
in proportion to that, so ψ comes from slopes that are raised by about their bias.
"""

from collections.abc import Sequence

import numpy as np

from lsqformula import parallel
from lsqformula.formula.evaluate import Batch
from lsqformula.formula.expression import column_names
from lsqformula.linalg.block import Block
from lsqformula.linalg.precise import Array
from lsqformula.results.forecast.arima import ArimaPaths
from lsqformula.results.forecast.feedback import Feedback
from lsqformula.results.forecast.paths import CELLS, Paths, carry
from lsqformula.solving import rowwise
from lsqformula.solving.covariance import Covariance
from lsqformula.solving.estimate import Estimate

# A sum of slopes ρ with variance v is too low by about v / (1 - ρ) for each constant or trend in
# the model. These multiples of that give 95% intervals their coverage in series of 40 points and
# more: for a model of a constant and lags, and for one with other terms, any of which may trend.
_RAISE_ALONE, _RAISE_WITH_TERMS = 3.5, 6.0


@np.errstate(all="ignore")
def variances(
    paths: Paths, covariances: Sequence[Covariance], weights: Array | None, correlation: Array
) -> Array:
    """Of each level's error: (step, response, origin).

    `weights` has those of the forecast rows, and `correlation` is between the responses' errors.
    """
    if isinstance(paths, ArimaPaths):
        return paths.variances(covariances[0])
    feedback, (steps, origins) = paths.feedback, paths.rows.shape
    pairs = list(zip(feedback.estimates, covariances))
    sigmas = np.sqrt([covariance.sigma2 for covariance in covariances])
    shocks = np.ones((steps, 1)) if weights is None else 1 / np.sqrt(weights)
    loadings = [_loadings(paths, *pair, paths.rows, paths.inputs) for pair in pairs]
    near = feedback.cells[:, 1] < steps
    if not near.any():
        of_theta = np.stack([(own**2).sum(axis=2) for own in loadings], axis=1)
        return of_theta + (sigmas[:, None] * shocks[:, None]) ** 2
    slopes = paths.slopes.copy()
    for j, pair in enumerate(pairs):
        raised = _raised(paths, j, *pair, loadings[j])
        slopes[:, :, j] += raised[: len(slopes), : slopes.shape[1]]
    slopes, cells = paths.on_cells(slopes)[..., near], feedback.cells[near]
    slopes, depth, mixing = np.nan_to_num(slopes), int(cells[:, 1].max()), _root(correlation)

    def carried(forcing: Array, start: int = 0) -> Array:
        """What some columns of errors become. Each is split between independent sources."""
        state = np.zeros((depth + len(forcing), len(pairs), *forcing.shape[2:], len(pairs)))
        state[depth:] = forcing[..., None] * mixing[:, None, None, :]
        own = slopes if len(slopes) == 1 else slopes[start:]
        return carry(own, cells, state.reshape(*state.shape[:3], -1))

    of_theta = np.stack(loadings, axis=1)
    if slopes.shape[:2] == (1, 1) and weights is None:
        # Every shock then runs the same course, so one more column follows the first for all.
        shock = np.zeros((*of_theta.shape[:3], 1))
        shock[0] = sigmas[:, None, None]
        found, split = carried(np.concatenate([shock, of_theta], axis=3)), len(pairs)
        return _squares(found[..., :split]).cumsum(axis=0) + _squares(found[..., split:])
    total = _squares(carried(of_theta))
    shocks = np.broadcast_to(shocks, (steps, origins))
    for some in parallel.slices(steps, CELLS // (steps * origins) + 1):
        pulses = np.eye(steps - some.start, some.stop - some.start)[:, None] * shocks[some].T
        pulses = np.nan_to_num(pulses[:, None]) * sigmas[:, None, None]
        total[some.start :] += _squares(carried(pulses, some.start))
    return np.where(np.isnan(shocks)[:, None], np.nan, total)


def _squares(errors: Array) -> Array:
    return np.einsum("hjoc,hjoc->hjo", errors, errors)


def _root(matrix: Array) -> Array:
    """R with R Rᵀ equal to a covariance matrix, which may be singular."""
    if not np.isfinite(matrix).all():
        return np.full_like(matrix, np.nan)
    values, vectors = np.linalg.eigh(matrix)
    return vectors * np.sqrt(values.clip(0))


def _loadings(
    paths: Paths, estimate: Estimate, covariance: Covariance, rows: Array, inputs: Array
) -> Array:
    """How each prediction's error loads on independent errors of θ̂: (step, origin, error)."""
    regression, inner = estimate.regression, covariance.meat.inner
    rank = len(regression.root)
    root = np.sqrt(inner[:rank, None]) if inner.ndim == 1 else _root(inner[:rank, :rank]).T

    def output(block: Block, _: Batch) -> Array:
        coordinates = regression.coordinates(block)
        found = root * coordinates if inner.ndim == 1 else root @ coordinates
        if regression.absorber is None:
            return found
        # The rest is the error of the absorbed effects, which stays with a series.
        rest = covariance.of_rows(estimate, block) - (found**2).sum(axis=0)
        return np.vstack([found, np.sqrt(rest.clip(0))])

    table, keep = paths.at(rows.ravel(), inputs)
    outputs = rank + (regression.absorber is not None)
    free = Estimate(estimate.design, regression.unrestricted(), estimate.sums)
    found = rowwise.on_table(free, output, table, outputs=outputs, keep=keep, extra=rank)
    return found.T.reshape(*rows.shape, outputs)


def _raised(
    paths: Paths, j: int, estimate: Estimate, covariance: Covariance, loadings: Array
) -> Array:
    """What to add to a response's slopes on the inputs: (step, origin, input)."""
    feedback = paths.feedback
    direction, limit = _persistence(feedback, j)
    if not direction.any():
        return np.zeros((1, 1, len(direction)))
    rows, inputs = paths.rows, paths.inputs
    if feedback.steady:  # one complete row tells the same as any other
        one = np.isfinite(loadings[0]).all(axis=1).argmax(keepdims=True)
        rows, inputs, loadings = rows[:1, one], inputs[:, one], loadings[:1, one]
    moved = _loadings(paths, estimate, covariance, rows, inputs + paths.nudge * direction[:, None])
    # Slopes that vary are judged by their mean over the steps so far.
    counts = np.arange(1, len(rows) + 1)[:, None]
    errors = np.nan_to_num((moved - loadings) / paths.nudge).cumsum(axis=0)
    variance = (errors**2).sum(axis=2) / counts**2
    gap = limit - np.nan_to_num(paths.slopes[:, :, j] @ direction).cumsum(axis=0) / counts
    rise = np.where(gap > 0, np.minimum(_multiple(paths, estimate) * variance / gap, gap), 0.0)
    return rise[..., None] * direction / (direction @ direction)


def _persistence(feedback: Feedback, j: int) -> tuple[Array, float]:
    """How the inputs move under a lasting change, and the move of the response that sustains it.

    A lasting change is a shift of the level; or if the inputs are differences, a steady rise.
    """
    own, lags = feedback.cells[:, 0] == j, feedback.cells[:, 1]
    for order in range(3):
        change = own * (-lags.astype(float)) ** order
        direction = (feedback.weights @ change).round(9)
        limit = (order == 0) - feedback.earlier[j] @ change
        if direction.any():
            size = np.abs(direction).max() * (-1 if limit < 0 else 1)
            return direction / size, limit / size
    return direction, 0.0


def _multiple(paths: Paths, estimate: Estimate) -> float:
    design, clock = estimate.design, paths.table.clock
    assert clock is not None
    fed = paths.feedback.reads_inputs
    if all(fed(coding.node) for coding in design.codings) and estimate.regression.absorber is None:
        return _RAISE_ALONE
    # A constant for each series of a panel adds to the bias, as the first one does.
    panel = set(clock.calendar.panel)
    by_series = [c.level_count for c in design.categories if panel & set(column_names(c.node))]
    return _RAISE_WITH_TERMS + max(by_series, default=1) - 1
