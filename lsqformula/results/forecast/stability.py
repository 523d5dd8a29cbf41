"""Whether a model's lags are explosive, so that its forecasts run away.

Levels that obey yₜ = cₜ + Σₖ Aₖ·yₜ₋ₖ are explosive if det(I − Σₖ Aₖ·zᵏ) has a root inside the unit
circle. The Schur-Cohn test decides that without finding the roots.

A *level* is the response with any differences summed: log(y), for the response diff(log(y)). An
*input* is a made-up column that holds a weighted sum of earlier levels, such as a lag; `Feedback`
is the model rewritten to read those. A model is *time-invariant* if it is linear in those, with the
same coefficients in every row.
"""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from lsqformula.data.time.calendar import Calendar
from lsqformula.errors import LsqError
from lsqformula.linalg.arima import to_reflections
from lsqformula.results.forecast import history
from lsqformula.results.forecast.feedback import Feedback
from lsqformula.results.forecast.future import Future
from lsqformula.results.forecast.history import History
from lsqformula.results.forecast.paths import Paths
from lsqformula.results.forecast.tables import known_values
from lsqformula.results.model import Model
from lsqformula.solving.estimate import Estimate

# Growth by this share over the longest lag, or over ten steps, still counts as a unit root.
_TOLERANCE = 0.01
# The test takes the square of the polynomial's degree, and is not made past this one.
_HIGHEST_DEGREE = 20_000
# Any other model is explosive if so many steps take a forecast to this multiple of the data's size.
_TRIAL_STEPS, _RUNAWAY = 100, 1_000
_NOTE = (
    "The lags are explosive: a forecast runs away from the data ever faster. Difference the "
    "response or take its logarithm, and look for outliers among the last rows."
)


def notes(models: Sequence[Model]) -> list[str]:
    """Return the summary's sentence if the forecasts of one or several responses are explosive."""
    calendar = models[0].calendar
    if calendar is None or not history.is_timed(models[0]):
        return []
    explodes = is_explosive([model.estimate for model in models], calendar)
    with suppress(LsqError):  # which says that there are no forecasts
        explodes = explodes or _runs_away(models, calendar)
    return [_NOTE] * explodes


@np.errstate(all="ignore")
def _runs_away(models: Sequence[Model], calendar: Calendar) -> bool:
    """Forecast a model whose lag coefficients vary, and return whether it leaves the data's scale.

    The path stops where it needs a future value that the fit's own rows do not give.
    """
    feedback = Feedback([model.estimate for model in models], calendar)
    if feedback.time_invariant or not 0 < feedback.depth <= _TRIAL_STEPS:
        return False
    past = History.joined([history.of_model(model) for model in models])
    ahead = Future(past, _TRIAL_STEPS, 0, None, {})
    table = ahead.table([name for model in models for name in model.estimate.design.kinds])
    window = ahead.grid[:, past.length - feedback.depth :]
    levels = np.abs(Paths(feedback, table, window).levels)
    for j, model in enumerate(models):
        sums = model.estimate.sums
        latest = np.abs(known_values(table, feedback.levels[j].node)[window[:, feedback.depth - 1]])
        if (levels[:, j] > _RUNAWAY * (latest + np.sqrt(sums.response / sums.weight))).any():
            return True
    return False


def is_explosive(estimates: Sequence[Estimate], calendar: Calendar) -> bool:
    """Return whether a departure grows exponentially through the lags, which a unit root does not.

    This is False for a model whose lag coefficients vary, as they do in `lag(y):x`.
    """
    try:
        feedback = Feedback(estimates, calendar)
    except LsqError:  # it has no forecasts
        return False
    count = len(estimates)
    process = feedback.process
    depth = feedback.depth if process is None else process.autoregression.degree
    if not (feedback.time_invariant and 0 < count * depth <= _HIGHEST_DEGREE):
        return False
    polynomials = np.zeros((count * depth + 1, count, count))  # power of z, response, response read
    if process is None:
        responses, lags = feedback.lag_pairs.T
        polynomials[0] = np.eye(count)
        polynomials[lags, :, responses] = -feedback.lag_coefficients(feedback.slopes).T
    else:
        polynomials[:, 0, 0] = process.autoregression.coefficients
    shrinking = (1 + _TOLERANCE / max(depth, 10)) ** -np.arange(len(polynomials), dtype=float)
    on_circle = np.linalg.det(np.fft.fft(polynomials * shrinking[:, None, None], axis=0))
    return to_reflections(np.fft.ifft(on_circle).real[1:]) is None
