"""The terms that a formula gets: the main effects that earn their place, and their interactions.

An input is an expression that terms are made of, and an effect is the term for some inputs. A
term's gain is the fall in the REML criterion, which is on the scale of a chi-squared statistic.
"""

import math
from typing import NamedTuple

import numpy as np

from lsqformula.fitting.auto import interactions
from lsqformula.fitting.auto.additive import Additive
from lsqformula.fitting.auto.inputs import Effect, Input, Slopes
from lsqformula.fitting.auto.main_effects import MainEffects
from lsqformula.fitting.auto.term_columns import TermColumns
from lsqformula.fitting.auto.trials import MOST_COLUMNS, Trials, least_gain
from lsqformula.linalg import reml
from lsqformula.linalg.forward import PenalisedFit
from lsqformula.linalg.precise import Array

_LEAST_MAIN_SAVING = 5e-4  # the share of the loss that a main effect must save
# A saved model grows as the square of its columns. So among this many, a curve that barely bends
# gets only a few.
_LARGE, _PLAIN = 300, 5
_GIVEAWAY = 0.01  # the share of the variance that a column leaves, if it gives the response away
_SUSPECTS = 3  # so many of the strongest inputs are checked for that
_SLIGHT_LEVERAGE = 0.02
_SAME_PREDICTION = 1e-3  # as a share of the median error
_PERIODS, _STEADY_Z = 8, 2.0
_STRAIGHT_Z = 20.0  # a trend as steady as this is straight already
_STEADIER = 3.0  # the log link must multiply a lower z by this


class Found(NamedTuple):
    """The terms that a search kept, and how they predict its rows."""

    effects: list[Effect | Slopes]  # the main effects, strongest first, and the interactions
    tested: tuple[Array, Array, Array]  # leave-one-out predictions, responses and weights


def choose_terms(search: MainEffects) -> Found:
    """Keep the main effects that matter, and search for interactions beside them."""
    additive = search.best_fit
    columns = search.columns
    least = _least_main_gain(additive)
    # The effects are judged again at the final bar, so that one of two twins clears it.
    gains = dict(zip((effect.inputs[0] for effect in additive.mains), additive.gains(least)))
    main_of, fit = _resize_curves(search.trials, additive)
    ranked = sorted(dict.fromkeys([*gains, *search.inputs]), key=lambda x: -gains.get(x, -np.inf))
    kept = {x for x in gains if gains[x] > least or x.needed or x.doubtful}
    # A number that serves only as a code has no order for an interaction to follow.
    ranked = [x for x in ranked if x in kept or x.codes not in kept]
    if additive.slopes:  # where weak numbers are worth keeping, so are weak categories
        kept.update(*(effect.inputs for effect in additive.in_use))
    lasting = (main_of[x] for x in kept if not x.passing)
    room = MOST_COLUMNS - additive.slope_count - columns.total_width(lasting)
    crossed, fit = interactions.search(search.trials, fit, ranked, room)
    # An interaction hands its share of each input to the main effect, which needs columns for it.
    for x in {x for effect in crossed for x in effect.inputs}:
        kept.add(x)
        if x not in main_of or main_of[x].k in (2, _PLAIN):
            main_of[x] = Effect.of(x)
    mains = [main_of[x] for x in ranked if x in kept]
    tested = _test_predictions(fit, columns), columns.response, columns.weights
    return Found([*additive.slopes, *mains, *crossed], tested)


def _test_predictions(fit: PenalisedFit, columns: TermColumns) -> Array:
    """Return each row's leave-one-out prediction, or its fitted value if it has little leverage.

    Among rows with equal inputs, leaving one out moves its prediction away from its response, so
    bins of the predictions would sort them by response. Even rounding errors would do that.
    """
    misses = np.where(fit.leverage < _SLIGHT_LEVERAGE, fit.misses_in_fit, fit.misses)
    predictions = columns.response - misses / np.sqrt(columns.weights)
    unit = _SAME_PREDICTION * np.median(np.abs(columns.response - predictions))
    return np.round(predictions / unit) * unit if unit > 0 else predictions


def _least_main_gain(additive: Additive) -> float:
    """Return the gain that a main effect needs in order to stay.

    A gain is twice the logarithm of an odds ratio. So the bar rises by twice the logarithm of the
    prior odds against an effect: the inputs that show none, over those with a clear one.
    """
    gains = additive.gains(reml.LEAST_GAIN)
    idle = sum(gain < reml.LEAST_GAIN for gain in gains)
    clear = sum(gain > least_gain(len(gains)) for gain in gains)
    least = reml.LEAST_GAIN + 2 * math.log(max((1 + idle) / (1 + clear), 1))
    errors = additive.fit.errors
    loss = min(np.sum(errors**2), len(errors))  # on the scale of a gain
    return max(least, _LEAST_MAIN_SAVING * loss)


def _resize_curves(trials: Trials, additive: Additive) -> tuple[dict[Input, Effect], PenalisedFit]:
    """Return each input's main effect with the columns that it needs, and the fit with them."""
    fit = additive.fit
    is_large = trials.columns.total_width(additive.mains) > _LARGE
    resized = {}
    for effect, edf in zip(additive.mains, additive.edf):
        x = effect.inputs[0]
        resized[x], fit = trials.refined(fit, effect, edf)
        barely_bends = 2 * edf < _PLAIN < trials.columns.width(effect)
        if is_large and x.curve and not x.period and barely_bends:
            resized[x] = Effect.of(x, k=_PLAIN)
    return resized, fit


def is_steady(search: MainEffects, time: Input) -> bool:
    """Return whether the curve along time has kept to one direction, and so may be carried on.

    Part of a season, or a level that wanders, has a mean slope too, but one that will not last.
    """
    return _steadiness(search, time) > _STEADY_Z


def grows_by_a_share(plain: MainEffects, logged: MainEffects, time: Input) -> bool:
    """Return whether a steady trend is much steadier under the log link, which fits as well.

    A curve can follow such growth among the fitted dates, but a line cannot carry it on.
    """
    steadiness = _steadiness(plain, time)
    if not _STEADY_Z < steadiness < _STRAIGHT_Z:
        return False
    return _steadiness(logged, time) > _STEADIER * steadiness and not plain.beats(logged)


def _steadiness(search: MainEffects, time: Input) -> float:
    """Return the z of the mean step of the curve along time, as a random walk over some periods."""
    additive = search.best_fit
    if all(effect.inputs[0] != time for effect in additive.mains):
        return 0.0
    times = search.columns.values[time]
    steps = np.diff(additive.curve_at(time, np.linspace(times.min(), times.max(), _PERIODS + 1)))
    error = steps.std(ddof=1) / math.sqrt(_PERIODS)
    return float(abs(steps.mean()) / max(error, np.finfo(float).tiny ** 0.5))


def giveaways(search: MainEffects) -> dict[str, float]:
    """Return the columns that alone all but give the response, with the share of variance left."""
    additive = search.best_fit
    weights, response = search.columns.weights, search.columns.response
    total = weights @ (response - np.average(response, weights=weights)) ** 2

    def share_left(fitted: Additive) -> float:
        return float(np.sum(fitted.fit.misses**2) / total)

    if not (total > 0 and share_left(additive) < _GIVEAWAY):
        return {}
    gains = dict(zip(additive.mains, additive.gains(reml.LEAST_GAIN)))
    strongest = sorted(gains, key=lambda effect: -gains[effect])[:_SUSPECTS]
    shares = {
        effect.inputs[0].column: share_left(search.fit([effect]))
        for effect in strongest
        if not effect.inputs[0].dated
    }
    return {name: share for name, share in shares.items() if share < _GIVEAWAY}
