"""Small models of the kinds that came with format version 2, and the results to compare."""

from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd
from reference.released import cases as released
from reference.released.cases import CONTEXT, STEPS, Case, frames

import lsqformula as lsq

FOLDER = Path(__file__).parent
TIMED = "y ~ lags(y, 2) + trend()"
# Version 1 has files of all the older kinds. These show that version 2 spells them as it did.
OLDER = "hinge", "contrasts", "level_types", "dates", "own_function", "shifted_powers", "sparse"
OLDER += "absorbed", "aliased", "leverage_one", "two_way", "constrained", "leave_one_out", "panel"

CASES = {
    **{name: released.CASES[name] for name in OLDER},
    "r_functions": Case(
        "y ~ relevel(factor(g), 'b') + cut(z, c(0, 2, 6)) + interaction(h, k > 1) "
        "+ poly(x, w, degree=2)"
    ),
    "date_names": Case("y ~ day.dt.day_name() + toupper(g) + I(x > 0 | holes > 2)"),
    "imputed": Case("y ~ holes + maybe + lump(firm, 4)", {"missing": "impute", "cv": 3}),
    "lasso": Case("y ~ x + z + w + g", {"lasso": "cv"}),
    "elastic_net": Case("y ~ x + z + w + g", {"lasso": 5, "ridge": 2, "cv": 3}),
    "smooth": Case("y ~ s(x, k=8) + s(z, by=h, k=5)"),
    "surface": Case("y ~ s(x, z, k=16)"),
    "shrunk": Case("y ~ x + shrink(firm) + x:shrink(g)"),
    "effects": Case("y ~ x + z | firm + g^h", {"cluster": "firm"}),
    "instruments": Case("y ~ x | g | z ~ w + k"),
    "indicators": Case("y ~ i(k, x, ref=1) + z"),
    "counted": Case("y ~ x + g", {"freq_weights": "k"}),
    "quantile": Case("y ~ x + z", {"loss": lsq.quantile(0.8), "cv": 3}),
    "huber": Case("y ~ x + z", {"loss": "huber"}),
    "nonlinear": Case("y ~ a * exp(b * z) + c * x", {"start": {"a": 1, "b": -0.5, "c": 1}}),
    "arima": Case("y ~ 1", {"errors": lsq.arima(1, 0, 1), "time": "month"}, forecast=True),
    "seasons": Case("y ~ lag(y) + season() + fourier('7D', 1)", {"time": "day"}, forecast=True),
    "trading_days": Case(TIMED, {"time": "trading_day"}, forecast=True),
    "stepped": Case(TIMED, {"time": "trading_day", "step": "B"}, forecast=True),
    "row_order": Case(TIMED, {"cv": lsq.forward(2, horizon=2)}, forecast=True),
    "auto": Case("y ~ x + z + g", {"call": "auto"}),
    "chosen": Case("y ~ x + z + w", {"call": "select"}),
    "groups": Case("y ~ x + poly(z, 2)", {"call": "fit_by"}),
    "responses": Case("y + w ~ x + g"),
}


def fitted(case):
    data, options = frames(case)[0], dict(case.options)
    call = options.pop("call", None)
    if call == "auto":
        return data.lsq.auto(case.formula)
    if call == "select":
        return data.lsq.select(case.formula).best
    if call == "fit_by":
        return data.lsq.fit_by(["g", "h"], case.formula)
    return data.lsq.fit(case.formula, context=CONTEXT, **options)


def results(fit, case):
    """Whatever numbers a model gives without its rows, each as a frame."""
    data = frames(case)[0]

    questions = {
        "theta": lambda: fit.theta,
        "bse": lambda: fit.bse,
        "rms": lambda: np.atleast_1d(fit.rms),
        "predictions": lambda: fit.predict(data)[::17],
        "intervals": lambda: fit.predict(data, interval="prediction")[::17],
        "unseen": lambda: fit.predict(data.assign(g="new"), unseen="mean")[::17],
    }
    if isinstance(fit, lsq.Fit) and fit.cv is not None:
        questions["cv"] = lambda: [fit.cv.rms, fit.cv.mae]
    if case.forecast:
        questions["forecast"] = lambda: fit.forecast(STEPS)
    found = {}
    for name, ask in questions.items():
        with suppress(lsq.LsqError):
            found[name] = pd.DataFrame(ask())
    return found
