"""Small models of every kind that release 0.2.0 could save, and the results to compare."""

import re
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd
from reference.released import cases as released
from reference.released.cases import STEPS, Case, frames

import lsqformula as lsq

FOLDER = Path(__file__).parent
TIMED = "y ~ lags(y, 2) + trend()"
FAR_STEPS = 30
# These large files would show nothing that "absorbed" and "absorbed_clustered" do not.
LARGE = "absorbed_means", "absorbed_aliased"


def is_north(labels):
    return labels.str.startswith("n").astype(float)


def code_of(labels):
    return labels.map({"a": 1.0, "b": 4.0, "c": 2.0})


def ratio(top, bottom):
    return top / bottom


def decay(x, height, rate):
    return height * np.exp(-rate * x)


CONTEXT = released.CONTEXT | {f.__name__: f for f in (is_north, code_of, ratio, decay)}


def _arima(formula, orders, data="plain", seasonal=None, **options):
    errors = lsq.arima(*orders) if seasonal is None else lsq.arima(*orders, seasonal=seasonal)
    return Case(formula, {"errors": errors, "time": "month", **options}, data, forecast=True)


CASES = {
    **{name: case for name, case in released.CASES.items() if name not in LARGE},
    # Terms
    "r_functions": Case(
        "y ~ relevel(factor(g), 'b') + cut(z, c(0, 2, 6)) + interaction(h, k > 1) "
        "+ poly(x, w, degree=2)"
    ),
    "r_mathematics": Case(
        "y ~ plogis(x) + pnorm(x / 2) + lgamma(z) + signif(w, 1) + pmin(x, z) + nchar(text_day):x "
        "+ substr(h, 1, 1) + cut(w, 3) + as_date(text_day).dt.month"
    ),
    "date_names": Case("y ~ day.dt.day_name() + toupper(g) + I(x > 0 | holes > 2)"),
    "date_parts": Case(
        "y ~ month.dt.year + month.dt.quarter + day.dt.day + month.dt.day_of_year "
        "+ I(day.dt.month_name() == 'March') + hour.dt.normalize() + hour.dt.date:x"
    ),
    "r_text": Case(
        "y ~ as.character(k) + tolower(trimws(h)) + I(size <= 'medium') + I(g != 'a') "
        "+ pmax(x, holes, na.rm=TRUE) + qnorm(z / 200) + qlogis(w / 40) + factorial(fold)"
    ),
    "imputed": Case("y ~ holes + maybe + lump(firm, 4)", {"missing": "impute", "cv": 3}),
    "indicators": Case("y ~ i(k, x, ref=1) + z"),
    "own_functions": Case("y ~ is_north(h) + code_of(g) + ratio(x, z)"),
    # Penalties and constraints
    "lasso": Case("y ~ x + z + w + g", {"lasso": "cv"}),
    "lasso_1se": Case("y ~ x + z + w + g", {"lasso": "cv", "rule": "1se", "cv": 3}),
    "ridge_chosen": Case("y ~ x + z + w + g", {"ridge": "cv"}),
    "elastic_net": Case("y ~ x + z + w + g", {"lasso": 5, "ridge": 2, "cv": 3}),
    "equalities": Case("y ~ x + z + w", {"constraints": "x + w = 2", "cov_type": "HC1"}),
    # Smooths and shrinkage
    "smooth": Case("y ~ s(x, k=8) + s(z, by=h, k=5)"),
    "smooth_beside_a_line": Case("y ~ x + s(x, k=6) + s(w, k=5) + g", {"cv": 3}),
    "smooth_departures": Case("y ~ s(x, k=6) + s(x, by=g, k=4)", {"weights": "w"}),
    "smooth_by_level": Case("y ~ x + s(z, by=h, k=5)"),
    "smooth_slope": Case("y ~ s(z, by=x, k=6) + s(year, k=2)"),
    "smooth_cycle": Case("y ~ x + s(I(y + z), period=8, k=6)"),
    "smooth_clustered": Case("y ~ s(x, k=6) + z", {"cluster": "firm"}),
    "smooth_trend": Case("fraction ~ s(trend(), k=6)", {"time": "month"}, forecast=True),
    "smooth_lag": Case("y ~ s(lag(y), k=5) + s(month, k=5)", {"time": "month"}, forecast=True),
    "surface": Case("y ~ s(x, z, k=16)"),
    "shrunk": Case("y ~ x + shrink(firm) + x:shrink(g)"),
    "shrunk_intercepts": Case("I(y + firm) ~ x + I(firm > 5) + shrink(firm)", {"cv": 3}),
    "shrunk_lines": Case("I(y + firm + firm * z / 3) ~ z + shrink(firm) + z:shrink(firm)"),
    "shrunk_crossed": Case("I(y + firm + k) ~ x + shrink(firm) + shrink(k)", {"weights": "w"}),
    "shrunk_nested": Case("I(y + firm) ~ x + shrink(g) + shrink(interaction(g, firm))"),
    "shrunk_clustered": Case("I(y + firm) ~ x + shrink(firm)", {"cluster": "firm"}),
    "shrunk_absorbed": Case("I(y + sin(id)) ~ x + shrink(id)", {}, "long"),
    "shrunk_slopes": Case("y ~ shrink_slopes(x, z, w) + shrink(g)", {"cov_type": "HC1"}),
    # Effects, instruments and their covariances
    "effects": Case("y ~ x + z | firm + g^h", {"cluster": "firm"}),
    "one_effect": Case("y ~ x + z | firm", {"cv": 3}),
    "one_effect_clustered": Case("y ~ x + z | firm", {"cluster": "firm", "weights": "w"}),
    "effects_two_way": Case("y ~ x + z | firm + k", {"cluster": ["firm", "many"]}),
    "event_study": Case("y ~ i(k, h == 'north', ref=1) | firm + k", {"cluster": "firm"}),
    "few_clusters": Case("y ~ x + I(firm == 3)", {"cluster": "g"}),
    "joint_clusters": Case("y ~ x + z", {"cluster": "g^k"}),
    "driscoll_kraay": Case(
        "y ~ x | unit", {"cov_type": "DK", "time": "month", "panel": "unit"}, "panel"
    ),
    "instruments": Case("y ~ x | g | z ~ w + k"),
    "instruments_clustered": Case("y ~ z | x ~ I(x + w)", {"cluster": "firm"}),
    "counted": Case("y ~ x + g", {"freq_weights": "k"}),
    "bootstrap": Case("y ~ x + z", {"cov_type": "bootstrap", "cluster": "firm"}),
    # Other losses, and curves
    "quantile": Case("y ~ x + z", {"loss": lsq.quantile(0.8), "cv": 3}),
    "quantile_bootstrap": Case("y ~ x", {"loss": "absolute", "cov_type": "bootstrap"}),
    "huber": Case("y ~ x + z", {"loss": "huber"}),
    "nonlinear": Case("y ~ a * exp(b * z) + c * x", {"start": {"a": 1, "b": -0.5, "c": 1}}),
    "own_curve": Case("y ~ decay(z, a, b) + c * x", {"start": {"a": 1, "b": 0.5, "c": 1}}),
    "bounded_curve": Case(
        "I(y + abs(z - 3) * 3) ~ a + b * x + c * hinge(z, d)",
        {"start": {"a": 0, "b": 1, "c": 1, "d": 3.5}, "constraints": "b <= 1.5"},
    ),
    # Time
    "arima": _arima("y ~ 1", (1, 0, 1)),
    "arima_drift": _arima("irregular ~ trend()", (1, 1, 0), cv=lsq.forward(2, horizon=2)),
    "arima_seasonal": _arima("log(irregular) ~ 1", (0, 1, 1), seasonal=(0, 1, 1, 12)),
    "arima_regression": _arima("y ~ x", (2, 0, 0), seasonal=(1, 0, 0, 4), cov_type="HC1"),
    "arima_panel": _arima("y ~ 1", (0, 0, 2), "panel", panel="unit"),
    "seasons": Case("y ~ lag(y) + season() + fourier('7D', 1)", {"time": "day"}, forecast=True),
    "trading_days": Case(TIMED, {"time": "trading_day"}, forecast=True),
    "stepped": Case(TIMED, {"time": "trading_day", "step": "B"}, forecast=True),
    "observed": Case(TIMED, {"time": "day", "step": "observed"}, "holes", forecast=True),
    "row_order": Case(TIMED, {"cv": lsq.forward(2, horizon=2)}, forecast=True),
    "growth": Case("diff(log(irregular)) ~ lag(x, '1Q')", {"time": "month"}, forecast=True),
    "lead": Case("lead(y, 2) ~ y + x", {"time": "day", "cov_type": "HAC", "maxlags": 2}),
    "lasso_lags": Case("y ~ lags(y, 4)", {"time": "day", "lasso": 2}, forecast=True),
    "quantile_lags": Case("y ~ lag(y)", {"time": "day", "loss": lsq.quantile(0.8)}, forecast=True),
    # Searches, and several fits
    "auto": Case("y ~ x + z + g", {"call": "auto"}),
    "auto_raw": Case("y ~ x + holes + maybe + text_day", {"call": "auto", "cv": 3}),
    "auto_series": Case("irregular ~ 1", {"call": "auto", "time": "month"}, forecast=True),
    "chosen": Case("y ~ x + z + w", {"call": "select"}),
    "tuned": Case("y ~ poly(x, d) + z", {"call": "tune", "grid": {"d": [1, 2, 3]}}),
    "groups": Case("y ~ x + poly(z, 2)", {"call": "fit_by"}),
    "groups_clustered": Case("y ~ x", {"call": "fit_by", "keys": "h", "cluster": "firm", "cv": 3}),
    "groups_smooth": Case("y ~ s(x, k=5) + shrink(g)", {"call": "fit_by", "keys": "h"}),
    "groups_lasso": Case("y ~ x + z + w", {"call": "fit_by", "keys": "h", "lasso": "cv"}),
    "groups_series": Case(
        TIMED, {"call": "fit_by", "keys": "unit", "time": "month"}, "panel", True
    ),
    "groups_arima": _arima("y ~ 1", (1, 0, 0), "panel", call="fit_by", keys="unit"),
    "windows": Case("y ~ x", {"call": "rolling", "window": 100, "time": "day"}),
    "responses": Case("y + w ~ x + g"),
    "vector_autoregression": Case("y + x ~ lag(y) + lag(x)", {"time": "day"}, forecast=True),
}


def fitted(case):
    data, options = frames(case)[0], dict(case.options)
    call = options.pop("call", "fit")
    if call == "fit_by":
        return data.lsq.fit_by(options.pop("keys", ["g", "h"]), case.formula, **options)
    found = getattr(data.lsq, call)(case.formula, context=CONTEXT, **options)
    return found.best if isinstance(found, lsq.Comparison) else found


def past_the_range(data):
    """A few rows whose numbers lie below and above all those that were fitted."""
    rows, side = data[:4], np.array([-1.5, -1.1, 1.2, 3.0])
    return rows.assign(x=4 * side, z=5.0**side, w=3.0**side, year=1960 + 70 * side)


def results(fit, case):
    """Whatever numbers a model gives without its rows, each as a frame."""
    data, future = frames(case)
    far, new_levels = past_the_range(data), data[:3].assign(firm=99, id=-1)
    questions = {
        "theta": lambda: fit.theta,
        "bse": lambda: fit.bse,
        "pvalues": lambda: fit.pvalues,
        "rms": lambda: np.atleast_1d(fit.rms),
        "rsquared": lambda: np.atleast_1d(fit.rsquared),
        "predictions": lambda: fit.predict(data)[::17],
        "intervals": lambda: fit.predict(data, interval="prediction")[::17],
        "unseen": lambda: fit.predict(data.assign(g="new"), unseen="mean")[::17],
        "far": lambda: fit.predict(far),
        "far_confidence": lambda: fit.predict(far, interval="confidence", std_err=True),
        "far_intervals": lambda: fit.predict(far, interval="prediction"),
    }
    if "shrink" in case.formula:
        questions["new_levels"] = lambda: fit.predict(new_levels, interval="prediction")
    if isinstance(fit, lsq.Fit):
        for name in "df_resid", "sigma", "rsquared_adj", "fvalue", "f_pvalue", "llf", "aic":
            questions[name] = lambda name=name: [getattr(fit, name)]
        held = {name: 2 for name in "xzw" if re.search(rf"~.*\b{name}\b", case.formula)}
        questions["edf"] = lambda: fit.edf
        questions["half_widths"] = lambda: fit.conf_int()["upper"] - fit.theta
        questions["means"] = lambda: fit.means("g", at=held).iloc[:, :4]
        questions["effects"] = lambda: [value for one in fit.effects.values() for value in one]
        questions["path"] = lambda: fit.path[::25]
    if case.data == "long":  # the first of over 500 levels stand for the rest
        for name in "pvalues", "half_widths":
            questions[name] = lambda ask=questions[name]: ask()[:20]
    if isinstance(fit, lsq.Fit) and fit.cv is not None:
        questions["cv"] = lambda: [fit.cv.rms, fit.cv.mae]
        questions["by_horizon"] = lambda: fit.cv.by_horizon
    if case.forecast:
        later = future.assign(y=np.cos(np.arange(len(future))))
        questions["forecast"] = lambda: fit.forecast(STEPS)
        questions["forecast_given"] = lambda: fit.forecast(STEPS, future, alpha=0.2)
        questions["forecast_far"] = lambda: fit.forecast(FAR_STEPS, original=True).iloc[4::5]
        questions["forecast_later"] = lambda: fit.forecast(STEPS, history=later)
    found = {}
    for name, ask in questions.items():
        with suppress(lsq.LsqError):
            found[name] = pd.DataFrame(ask())
    return {name: table for name, table in found.items() if len(table)}
