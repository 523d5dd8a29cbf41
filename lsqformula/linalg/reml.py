"""The search for the penalty weights that minimise the REML criterion of reml_fit.py.

It starts with Fellner-Schall updates (Wood and Fasiolo, 2017), and ends with Newton steps on the
average information (Gilmour, Thompson and Cullis, 1995). Each step costs one Cholesky
factorisation, and no pass over the rows.

Correlated effects are searched in variables that are orthonormal over the rows, so the path is the
same whatever their origin and units, and whichever level of a category is its baseline.

A *trial* is the penalised solution at some weights λ, whose logarithms are its `logs`. A penalty's
*pattern* is its diagonal over the columns. A random term's effects are independent along its
*axes*, and a *shear* turns one axis toward another. A step has a change for each log λ and then for
each shear. Effective degrees of freedom are *edf*, and a trial's `root` R has RRᵀ = (XᵀX + Λ)⁻¹.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np

from lsqformula import parallel
from lsqformula.linalg.precise import EPS, Array
from lsqformula.linalg.reml_fit import Derivatives
from lsqformula.linalg.reml_fit import MixedSystem as MixedSystem
from lsqformula.linalg.reml_fit import RemlFit as RemlFit

# The criterion is a chi-squared statistic, and the search ends when a step gains little of it. A
# few variances are found to many digits. Where penalties are many or overlap, the last steps
# only trade one for another, so the tolerance grows fast with their number.
_FINE, _FEW, _GROWING, _COARSEST = 1e-10, 8, 2e-9, 0.2
# Noise gains this much about one time in ten. It is the price of one parameter in the AIC.
LEAST_GAIN = 2.0
# A penalty stays within this factor of its columns' squares, so that their sum keeps its digits.
_RANGE = 1e9
# Each log λ may move this far in a step: less after it turns back, and more while it does not.
_LONGEST, _TURNING, _CONTINUING = 3.0, 0.6, 1.7
# Shares of the information's diagonal: for penalties that can replace each other, and for a few.
_DAMPING, _FINE_DAMPING = 0.02, 1e-4
_NEAR = 1.0  # after a shorter step than this, a few penalties are left to Newton's method
NO_EFFECT = 0.01  # a term with fewer effective degrees of freedom has been shrunk away
_FIXED_POINT_STEPS, _MOST_STEPS, _MOST_RETRIES, _MOST_PIVOTS = 3, 100, 6, 20
# Independent effects whose variables have less than this share to themselves may have two optima.
_CONFOUNDED = 0.2
# A warm start lies at most this far above the middle of the range, where steps still gain.
_WARMEST = 6.0


def choose(
    system: MixedSystem,
    optional: Sequence[Array] = (),
    rough: bool = False,
    start: tuple[Array, Sequence[Array]] | None = None,
) -> RemlFit:
    """Return the solution at the REML weights, or only near them if `rough`.

    REML leaves a little of about half of all groups of columns that are only noise. So an
    `optional` group that gains next to nothing is shrunk away altogether, and the rest are chosen
    again. `start` has the log λ and the axes that were best for a similar system.
    """
    tolerance = _COARSEST if rough else _tolerance(system.patterns)
    low, middle, high = _search_range(system)
    # NumPy and SciPy each bring a BLAS, whose idle threads spin and stall the other's.
    with parallel.single_threaded_blas():
        if start is None:
            starts = (_aligned(RemlFit(system, logs)) for logs in _starts(system, middle))
            ends = [_minimise(first, low, high, tolerance, _FIXED_POINT_STEPS) for first in starts]
            trial = min(ends, key=lambda end: end.criterion)
        else:
            warm = RemlFit(system, start[0].clip(low, middle + _WARMEST), start[1])
            trial = _minimise(warm, low, high, tolerance, 0)
        if not (optional and np.isfinite(trial.criterion)):
            return trial
        pairs = zip(optional, gains(trial, optional, LEAST_GAIN))
        weak = [i for group, gain in pairs if gain < LEAST_GAIN for i in group]
        if trial.edf[weak].sum() < NO_EFFECT:
            return trial
        held = np.flatnonzero(system.patterns[:, weak].any(axis=1))
        low[held] = high[held]
        trial = RemlFit(system, np.maximum(trial.logs, low), trial.axes)
        return _minimise(trial, low, high, tolerance, 0)


def _starts(system: MixedSystem, middle: Array) -> list[Array]:
    """Return the log λ to search from.

    An independent intercept and slope on the calendar year are nearly the same column. At one
    optimum they only share the groups' means. At another both are so large that their difference
    follows the groups' slopes, and a second start is needed to find that.
    """
    shares = _own_shares(system)
    return [middle, middle + np.log(shares)] if shares.min(initial=1) < _CONFOUNDED else [middle]


def _own_shares(system: MixedSystem) -> Array:
    """Return each penalty's share of squares that other terms of its levels do not span."""
    shares = np.ones(system.penalties)
    for term in system.terms:
        shares[term.penalties] = term.own_share
    return shares


def _aligned(trial: RemlFit) -> RemlFit:
    """Return the trial with each term's axes turned to the eigenvectors of the gradient.

    At the start all axes have one variance, so turning them changes nothing, and the data then ask
    for the most and the least variance along them.
    """
    if not (trial.system.shears and np.isfinite(trial.criterion)):
        return trial
    axes = [of_term @ np.linalg.eigh(trial.slope(k))[1] for k, of_term in enumerate(trial.axes)]
    return RemlFit(trial.system, trial.logs, axes)


def _moved(trial: RemlFit, step: Array, low: Array, high: Array) -> RemlFit:
    """Return the trial after a step, with each log λ kept between `low` and `high`.

    Shears leave a term's axes skew. An SVD of the covariance's root makes them orthogonal again,
    with the most variance first.
    """
    system = trial.system
    logs = trial.logs + step[: system.penalties]
    axes = list(trial.axes)
    sheared = [np.eye(len(of_term)) for of_term in axes]
    for k, i, j, number in system.shears:
        sheared[k][i, j] = -step[number]
    for k, term in enumerate(system.terms):
        if len(term.axes) > 1:
            turn, spreads, _ = np.linalg.svd(sheared[k] * np.exp(-logs[term.penalties] / 2))
            axes[k] = axes[k] @ (turn * np.copysign(1.0, turn.diagonal()))
            logs[term.penalties] = -2 * np.log(spreads)
    return RemlFit(system, logs.clip(low, high), axes)


def at_lightest(trial: RemlFit) -> Array:
    """Return a mask of the penalties that are at the light end of the search's range."""
    low, _, _ = _search_range(trial.system)
    return trial.logs <= low + _FINE


def gains(trial: RemlFit, groups: Sequence[Array], least: float) -> Array:
    """Return how much each group of penalised columns lowers the criterion, with λ and σ² held.

    In units of its prior, let a group have the posterior mean b and covariance V. Its gain is then
    bᵀV⁻¹b + log |V|, which is twice the log of the Savage-Dickey density ratio.

    The groups are judged from the weakest up. One that gains under `least` is taken out before
    the next is judged, so that of two which say the same, one remains.
    """
    scale = np.sqrt(trial.ridge)
    root = trial.root * scale[:, None]
    theta = trial.theta * scale
    theta *= np.sqrt(trial.precision)

    def gain(group: Array) -> float:
        covariance = root[group] @ root[group].T
        wald = theta[group] @ np.linalg.solve(covariance, theta[group])
        return float(wald + np.linalg.slogdet(covariance)[1])

    by_group = np.array([gain(group) for group in groups])
    for i in np.argsort(by_group, kind="stable"):
        group = groups[i]
        by_group[i] = gain(group)
        if by_group[i] < least and trial.edf[group].sum() > NO_EFFECT:
            # Condition the posterior on this group's coefficients being zero.
            rows = root[group]
            shares = np.linalg.solve(rows @ rows.T, rows @ root.T).T
            theta -= shares @ theta[group]
            root -= shares @ rows
    return by_group


def _tolerance(patterns: Array) -> float:
    """Choose the gain at which the search ends: tiny for a few penalties that do not overlap."""
    if len(patterns) <= _FEW and (np.count_nonzero(patterns, axis=0) <= 1).all():
        return _FINE
    return min(_GROWING * len(patterns) ** 4, _COARSEST)


def _minimise(
    trial: RemlFit, low: Array, high: Array, tolerance: float, safe_steps: int
) -> RemlFit:
    """Descend from a trial, with log λ between `low` and `high`, until a step gains too little.

    The first `safe_steps` are Fellner-Schall updates, and the rest are Newton steps. Each parameter
    has its own trust region, `reach`, which is halved for all when a step raises the criterion.
    """
    if not (len(low) and np.isfinite(trial.criterion)):
        return trial
    free = np.full(len(trial.system.shears), np.inf)
    reach = np.full(len(low) + len(free), _LONGEST)
    last_step = np.zeros(len(reach))
    noise = 100 * EPS * abs(trial.criterion)
    rounding = max(min(tolerance, _FINE), noise)
    is_fine = tolerance == _FINE
    newton_step = partial(_newton_step, damping=_FINE_DAMPING if is_fine else _DAMPING)
    for count in range(_MOST_STEPS):
        derivatives = trial.derivatives
        before = trial.criterion
        method = _fellner_schall_step if count < safe_steps else newton_step
        for _ in range(_MOST_RETRIES):
            down = np.maximum(np.append(low - trial.logs, -free), -reach)
            up = np.minimum(np.append(high - trial.logs, free), reach)
            step = method(derivatives, down, up, len(low))
            promised = (derivatives.spent - derivatives.sizes) @ step
            if is_fine and count >= safe_steps and abs(promised) < max(_FINE / 100, noise):
                return trial
            moved = _moved(trial, step, low, high)
            if moved.criterion <= before:
                shorter = np.maximum(_TURNING * np.abs(step), reach / 10)
                longer = np.minimum(_CONTINUING * reach, _LONGEST)
                reach = np.where(step * last_step < 0, shorter, longer)
                trial, last_step = moved, step
                break
            if moved.criterion - before < rounding:  # level but for rounding
                break
            reach = np.minimum(reach, max(np.abs(step).max(), EPS)) / 2
        if count >= safe_steps and before - trial.criterion < max(tolerance, rounding):
            break
        if is_fine and np.abs(last_step).max() < _NEAR:
            safe_steps = 0
    return trial


def _search_range(system: MixedSystem) -> tuple[Array, Array, Array]:
    """Return each log λ's least value, one that halves a typical coefficient, and its greatest."""
    squares = system.cross.diagonal()[:-1]
    # A lone column's coefficient is halved when λ is its sum of squares over its pattern.
    halving = [squares[pattern > 0] / pattern[pattern > 0] for pattern in system.patterns]
    halving += [np.ones(1)] * (system.penalties - len(halving))
    for term in system.terms:
        if len(term.axes) > 1:  # its variables' squares average 1 a level, along any axis
            levels = term.places.shape[1]
            for penalty in term.penalties:
                halving[penalty] = np.array([1 / levels, levels])
        elif term.factor is not None:
            assert system.levels is not None
            factor = [other for other in system.terms if other.factor == term.factor]
            variable = term.penalties[0] - factor[0].penalties[0]
            halving[term.penalties[0]] = system.levels.blocks[term.factor][variable, variable]
    logs = [
        np.log(values[values > 0]) if values.max(initial=0) > 0 else np.zeros(1)
        for values in halving
    ]
    middle = np.array([values.mean() for values in logs])
    top = np.array([values.max() for values in logs])
    return middle + np.log(_own_shares(system) / _RANGE), middle, top + np.log(_RANGE)


def _fellner_schall_step(derivatives: Derivatives, down: Array, up: Array, logs: int) -> Array:
    """Return the step, between `down` and `up`, for the update λ ← λ·spent/size, with no shear.

    This fixed-point update is slow to finish, but safe far from the optimum. The first `logs`
    parameters are the log λ.
    """
    ratios = np.maximum(derivatives.spent, EPS) / np.maximum(derivatives.sizes, EPS)
    ratios[logs:] = 1.0
    return np.log(ratios).clip(down, up)


def _newton_step(
    derivatives: Derivatives, down: Array, up: Array, logs: int, damping: float
) -> Array:
    """Return the step, between `down` and `up`, that minimises a quadratic model.

    In log λ the criterion flattens toward both ends, where Newton's method would creep. So the
    model is in the relative change of the variance 1/λ for a penalty that leads, and of λ itself
    for one that does not. An active set method keeps the changes within their bounds.
    """
    sign = np.where(derivatives.leads, -1.0, 1.0)
    gradient = sign * (derivatives.sizes - derivatives.spent)
    hessian = derivatives.information * sign * sign[:, None] + derivatives.curvature
    hessian += np.diag(
        damping * np.abs(hessian.diagonal()) + _DAMPING * np.abs(gradient) + 100 * EPS
    )
    bounds = np.sort([sign * down, sign * up], axis=0)
    least, most = np.hstack([np.expm1(bounds[:, :logs]), bounds[:, logs:] / _LONGEST])
    change = np.zeros(len(sign))
    free = np.ones(len(sign), bool)
    uphill = gradient  # the model's gradient at `change`
    for _ in range(_MOST_PIVOTS):
        change[free] -= np.linalg.solve(hessian[free][:, free], uphill[free])
        change = change.clip(least, most)
        uphill = gradient + hessian @ change
        held = ((change <= least) & (uphill > 0)) | ((change >= most) & (uphill < 0))
        if (held != free).all():
            break
        free = ~held
    return sign * np.append(np.log1p(change[:logs]), change[logs:])
