"""Simulate how often 5% tests reject a true hypothesis, and how often 95% intervals cover.

    python benchmarks/error_rates.py [--draws 1000] [--peer-draws 300] [words in a design's name]

It prints a Markdown table. Draw i of every design has the seed i, for us and for the peers, which
are statsmodels and pyfixest with the nearest options. "Power" is how often the same test rejects a
value 2.8 true standard errors away, which a test that knew that error would do 80% of the time.
"""

import argparse
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import error_rates_of_averages
import numpy as np
import pandas as pd

import lsqformula as lsq


class Design(NamedTuple):
    """A way to draw data in which the `tested` coefficients are zero, and the fit to make."""

    name: str
    draw: Callable[[np.random.Generator], pd.DataFrame]
    formula: str
    options: dict[str, Any] = {}  # noqa: RUF012 - never changed
    tested: tuple[str, ...] = ("d",)
    peers: tuple[str, ...] = ("statsmodels", "pyfixest")
    ask: Callable[[lsq.Fit], pd.DataFrame] | None = None  # for a quantity other than a coefficient
    slow: bool = False  # whether it gets only 40% of the draws


def noise(random, rows, names="dxy"):
    return pd.DataFrame(random.normal(size=(rows, len(names))), columns=list(names))


def skewed(random):
    """A lognormal regressor, and errors whose spread grows with it."""
    d = np.exp(random.normal(size=100))
    return pd.DataFrame({"d": d, "y": random.normal(size=100) * np.sqrt(d), "row": range(100)})


def survey(random):
    return noise(random, 1_000).assign(w=np.exp(0.83 * random.normal(size=1_000)))


def clustered(sizes, treated):
    """Whole clusters are treated, and a tenth of the errors' variance is the cluster's."""
    g = np.repeat(np.arange(len(sizes)), sizes)

    def draw(random):
        def shared():
            return random.normal(0, 0.32, len(sizes))[g] + random.normal(0, 0.95, len(g))

        d = 1.0 * (random.permutation(len(sizes)) < treated)[g]
        w = np.exp(0.8 * random.normal(size=len(g)))
        y = shared()
        columns = {"g": g, "d": d, "x": shared(), "z": shared(), "w": w, "y": y}
        return pd.DataFrame(columns | {"count": random.poisson(np.exp(y / 2))})

    return draw


def costs(random):
    rows = noise(random, 50)
    return rows.assign(y=random.gamma(2, np.exp(rows["x"] / 2)))


def ten_groups(random):
    """Five of ten groups of 30 are treated, and their effects on the link's scale have SD 0.8."""
    g = np.arange(10).repeat(30)
    effects = random.normal(0, 0.8, 10)[g]
    yes = random.logistic(size=len(g)) < effects
    return pd.DataFrame({"g": g, "d": g % 2, "yes": yes, "count": random.poisson(np.exp(effects))})


def autoregressive(random, rho, *shape):
    """Stationary AR(1) series of unit variance, along the last axis."""
    values = random.normal(size=shape)
    for t in range(1, shape[-1]):
        values[..., t] = rho * values[..., t - 1] + np.sqrt(1 - rho**2) * values[..., t]
    return values


def panel(sizes, periods, treated):
    """Some clusters are treated halfway through, and each has shocks that persist."""
    g = np.repeat(np.arange(len(sizes)), np.multiply(sizes, periods))
    t = np.arange(len(g)) % periods

    def draw(random):
        d = 1.0 * (random.permutation(len(sizes)) < treated)[g] * (t >= periods // 2)
        shocks = autoregressive(random, 0.8, len(sizes), periods)[g, t]
        return pd.DataFrame({"g": g, "t": t, "d": d, "y": shocks / 2 + random.normal(size=len(g))})

    return draw


def common_shocks(units, periods, rho):
    """The regressor and the error each have a part by unit, and a part by period that persists."""
    g, t = np.indices((units, periods)).reshape(2, -1)

    def draw(random):
        parts = random.normal(size=(2, units))[:, g] + autoregressive(random, rho, 2, periods)[:, t]
        d, y = parts + random.normal(size=parts.shape)
        return pd.DataFrame({"g": g, "t": t, "d": d, "y": y})

    return draw


def series(length, rho):
    def draw(random):
        values = autoregressive(random, rho, 4, length).T
        return pd.DataFrame(values, columns=list("dxzy")).assign(t=np.arange(length))

    return draw


def instrumented(count, strength):
    """The first stage's F is about 1 + `strength`, and its error is correlated 0.8 with y."""

    def draw(random):
        z, (u, v) = random.normal(size=(300, count)), random.normal(size=(2, 300))
        d = z.sum(axis=1) * np.sqrt(strength / 300) + 0.8 * u + 0.6 * v
        return pd.DataFrame(z).add_prefix("z").assign(d=d, y=u, g=np.arange(300) // 10)

    return draw


def counts(random):
    data = noise(random, 200)
    mean = np.exp(1 + data["x"] / 2) * random.gamma(2, 0.5, 200)
    return data.assign(y=random.poisson(mean), yes=1 * (data["x"] > random.logistic(size=200)))


def confounded(random):
    """x moves both d and y, and is missing in a fifth of the rows of `holed`."""
    data = noise(random, 300).eval("d = d + x").eval("y = y + x")
    return data.assign(holed=data["x"].where(data.index % 5 > 0))


def curved(random):
    """x moves d along a line, and y along a curve."""
    return noise(random, 200).eval("d = d + 2 * x").eval("y = y + x + sin(2 * x)")


def against_zero(table):
    """Read a prediction's interval as a test, which rejects if it leaves out zero."""
    p = 1.0 * (table["lower"] * table["upper"] < 0)
    return table.assign(estimate=table["prediction"], p=p)


def predicted(interval):
    """Ask for the interval of a mean or of a new row, less its true value."""
    random = np.random.default_rng(10**9)

    def ask(fit):
        truth = random.normal() if interval == "prediction" else 0.0
        return against_zero(fit.predict({"d": [1.0], "x": [1.0]}, interval=interval) - truth)

    return ask


def four_groups(random):
    return noise(random, 40).assign(g=np.repeat(list("abcd"), [5, 8, 12, 15]))


def worst_pair(fit):
    """Ask for the pair with the least adjusted p, so that any false rejection counts."""
    return fit.pairs("g").nsmallest(1, "p")


def forecast(steps, rho):
    """Ask for the interval of an AR(1) series some steps ahead, less a draw of its value then."""
    random = np.random.default_rng(10**9)

    def ask(fit):
        last = (fit.fittedvalues + fit.resid).iloc[-1]
        truth = random.normal(rho**steps * last, np.sqrt(1 - rho ** (2 * steps)))
        return against_zero(fit.forecast(steps).tail(1) - truth)

    return ask


UNEQUAL = [5, 8, 12, 15, 20, 28, 40, 55, 90, 180]
STATES = np.geomspace(2, 130, 50).round().astype(int)  # a range like that of the US states
BY_G = {"cluster": "g"}
TWO_WAYS = {"cluster": ["g", "t"]}
BOOTSTRAP = {"cov_type": "bootstrap"}
ARMA = {"errors": lsq.arima(1, 0, 1), "time": "t"}
FIVE = "y ~ 1 | d ~ z0 + z1 + z2 + z3 + z4"
SM, PF, ALL = ("statsmodels",), ("pyfixest",), ("d", "x", "z")


def hac(lags):
    return {"cov_type": "HAC", "maxlags": lags}


# fmt: off
DESIGNS = [
    Design("20 independent rows", lambda r: noise(r, 20), "y ~ d + x"),
    Design("the same, joint test of two", lambda r: noise(r, 20), "y ~ d + x", {}, ALL[:2], SM),
    Design("the same, a new row's interval", lambda r: noise(r, 20), "y ~ d + x", peers=(),
           ask=predicted("prediction")),
    Design("unequal variances, HC3", skewed, "y ~ d", {"cov_type": "HC3"}),
    Design("the same, each row a cluster", skewed, "y ~ d", {"cluster": "row"}, peers=()),
    Design("sampling weights", survey, "y ~ d", {"sampling_weights": "w"}),
    Design("an imputed confounder", confounded, "y ~ d + holed", {"missing": "impute"}, peers=()),
    Design("Huber's loss", lambda r: noise(r, 50), "y ~ d + x", {"loss": "huber"}, peers=()),
    Design("the median, 200 rows", lambda r: noise(r, 200), "y ~ d + x", {"loss": "absolute"},
           peers=(), slow=True),
    Design("a confounder in a smooth", curved, "y ~ d + s(x)", peers=(), slow=True),
    Design("logistic, 200 rows", counts, "yes ~ d + x", {"family": "binomial"}, peers=SM),
    Design("overdispersed Poisson", counts, "y ~ d + x", {"family": "poisson"}, peers=SM),
    Design("the same, negative binomial", counts, "y ~ d + x", {"family": "negative_binomial"},
           peers=(), slow=True),
    Design("gamma, 50 rows", costs, "y ~ d + x", {"family": "gamma"}, peers=()),
    Design("logistic, random intercepts, 10 groups", ten_groups, "yes ~ d + (1 | g)",
           {"family": "binomial"}, peers=(), slow=True),
    Design("Poisson, random intercepts, 10 groups", ten_groups, "count ~ d + (1 | g)",
           {"family": "poisson"}, peers=(), slow=True),
    Design("50 equal clusters", clustered([20] * 50, 25), "y ~ d", BY_G),
    Design("10 unequal clusters", clustered(UNEQUAL, 5), "y ~ d", BY_G),
    Design("the same, joint test of three", clustered(UNEQUAL, 5), "y ~ d + x + z", BY_G, ALL, SM),
    Design("the same, a mean's interval", clustered(UNEQUAL, 5), "y ~ d + x", BY_G, peers=(),
           ask=predicted("confidence")),
    Design("the same, with weights", clustered(UNEQUAL, 5), "y ~ d", BY_G | {"weights": "w"}),
    Design("the same, Poisson", clustered(UNEQUAL, 5), "count ~ d", BY_G | {"family": "poisson"},
           peers=SM),
    Design("the same, random intercepts", clustered(UNEQUAL, 5), "y ~ d + (1 | g)", peers=(),
           slow=True),
    Design("the same, and clustered", clustered(UNEQUAL, 5), "y ~ d + (1 | g)", BY_G, peers=(),
           slow=True),
    Design("50 states, 5 treated", clustered(STATES, 5), "y ~ d", BY_G),
    Design("50 equal clusters, 2 treated", clustered([20] * 50, 2), "y ~ d", BY_G),
    Design("panel of 30, 10 treated", panel([1] * 30, 10, 10), "y ~ d | g + t", BY_G),
    Design("panel of 30, 1 treated", panel([1] * 30, 10, 1), "y ~ d | g + t", BY_G),
    Design("approximate CR2: 10 unequal units, 300 periods",
           panel([1, 1, 1, 1, 1, 2, 2, 3, 4, 8], 300, 4), "y ~ d | g + t", BY_G, peers=PF,
           slow=True),
    Design("approximate CR2: 2,500 clusters, 4 treated", clustered([2] * 2_500, 4), "y ~ d", BY_G,
           peers=PF, slow=True),
    Design("two-way clusters, 30 by 20", common_shocks(30, 20, 0), "y ~ d", TWO_WAYS),
    Design("two-way clusters, 30 by 6", common_shocks(30, 6, 0), "y ~ d", TWO_WAYS),
    Design("five weak instruments, F near 3", instrumented(5, 2), FIVE, peers=PF),
    Design("the same, 30 clusters", instrumented(5, 2), FIVE, BY_G, peers=PF),
    Design("five weak instruments, a mean's interval", instrumented(5, 2), FIVE, peers=(),
           ask=predicted("confidence")),
    Design("one instrument, F near 10", instrumented(1, 9), "y ~ 1 | d ~ z0", peers=PF),
    Design("one instrument, F near 50", instrumented(1, 49), "y ~ 1 | d ~ z0", peers=PF),
    Design("Newey-West, 30 times, independent, 3 lags", series(30, 0), "y ~ d", hac(3), peers=SM),
    Design("Newey-West, 50 times, AR 0.5, 4 lags", series(50, 0.5), "y ~ d", hac(4), peers=SM),
    Design("the same, joint test of three", series(50, 0.5), "y ~ d + x + z", hac(4), ALL, SM),
    Design("Newey-West, 100 times, AR 0.7, 4 lags", series(100, 0.7), "y ~ d", hac(4), peers=SM),
    Design("the same, 13 lags", series(100, 0.7), "y ~ d", hac(13), peers=SM),
    Design("the same, AR(1) errors", series(100, 0.7), "y ~ d", {"errors": lsq.arima(1, 0, 0)},
           peers=(), slow=True),
    Design("Newey-West, 100 times, AR 0.9, 13 lags", series(100, 0.9), "y ~ d", hac(13), peers=SM),
    Design("Driscoll-Kraay, 10 periods, independent", common_shocks(20, 10, 0), "y ~ d | g",
           {"cov_type": "DK", "time": "t"}, peers=PF),
    Design("Driscoll-Kraay, 30 periods, AR 0.5", common_shocks(20, 30, 0.5), "y ~ d | g",
           {"cov_type": "DK", "time": "t"}, peers=PF),
    Design("Tukey's pairs, any of six", four_groups, "y ~ g", peers=(), ask=worst_pair),
    Design("forecast from a lag, 100 times, 1 step", series(100, 0.7), "y ~ lag(y)", {"time": "t"},
           peers=(), ask=forecast(1, 0.7), slow=True),
    Design("forecast from a lag, 100 times, 6 steps", series(100, 0.7), "y ~ lag(y)", {"time": "t"},
           peers=(), ask=forecast(6, 0.7), slow=True),
    Design("ARIMA(1, 0, 1) forecast, 100 times, 1 step", series(100, 0.7), "y ~ 1", ARMA,
           peers=(), ask=forecast(1, 0.7), slow=True),
    Design("ARIMA(1, 0, 1) forecast, 100 times, 6 steps", series(100, 0.7), "y ~ 1", ARMA,
           peers=(), ask=forecast(6, 0.7), slow=True),
    Design("bootstrap, 50 rows", lambda r: noise(r, 50), "y ~ d + x", BOOTSTRAP, peers=(),
           slow=True),
    Design("bootstrap, 10 unequal clusters", clustered(UNEQUAL, 5), "y ~ d", BOOTSTRAP | BY_G,
           peers=(), slow=True),
    Design("bootstrap, 50 states, 5 treated", clustered(STATES, 5), "y ~ d", BOOTSTRAP | BY_G,
           peers=(), slow=True),
    *(Design(*parts, peers=(), ask=ask, slow=True)
      for *parts, ask in error_rates_of_averages.DESIGNS),
]
# fmt: on


class Rates(NamedTuple):
    """Shares of the draws. A p-value of NaN is no rejection."""

    answered: float
    size: float
    coverage: float
    power: float


def samples(design, draws):
    return (design.draw(np.random.default_rng(seed)) for seed in range(draws))


def simulate(design: Design, draws: int) -> Rates:
    """Fit a design's draws with default settings, and count what the tests and intervals did."""
    names = list(design.tested)

    def coefficients(fit):
        return fit.table().loc[names].rename(columns={"theta": "estimate"})

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", lsq.LsqWarning)
        fits = [lsq.fit(design.formula, data, **design.options) for data in samples(design, draws)]
        ask = design.ask or coefficients
        columns = ["estimate", "p", "lower", "upper"]
        tables = np.array([ask(fit)[columns].to_numpy()[: len(names)] for fit in fits])
        theta, p, lower, upper = tables.transpose(2, 0, 1)
        away = 2.8 * np.quantile(np.abs(theta), 0.95, axis=0) / 1.96
        if len(names) == 1:
            missed = (lower > away) | (upper < away)
        else:
            wrong = f"{names[0]} = {away[0]:.17f}", *names[1:]
            p = np.array([fit.test(names).pvalue for fit in fits])
            missed = np.array([fit.test(wrong).pvalue < 0.05 for fit in fits])
    covered = (lower <= 0) & (upper >= 0)
    return Rates(np.mean(~np.isnan(p)), np.mean(p < 0.05), covered.mean(), missed.mean())


def statsmodels(design, data):
    import statsmodels.api as sm
    import statsmodels.formula.api as smf

    options = design.options
    formula, _, effects = design.formula.partition(" | ")
    formula += "".join(f" + C({name})" for name in effects.split(" + ") if name)
    errors = {"cov_type": options.get("cov_type", "nonrobust")}
    if "cluster" in options:
        errors = {
            "cov_type": "cluster",
            "cov_kwds": {"groups": data[options["cluster"]].to_numpy()},
        }
    if "maxlags" in options:
        errors["cov_kwds"] = {"maxlags": options["maxlags"]}
    if "family" in options:
        family = getattr(sm.families, options["family"].title())()
        fit = smf.glm(formula, data, family=family).fit(**errors)
    else:
        weights = options.get("weights", options.get("sampling_weights"))
        fit = smf.wls(formula, data, weights=data[weights] if weights else 1.0)
        fit = fit.fit(use_t=True, **errors)
    return float(fit.wald_test(", ".join(design.tested), scalar=True).pvalue)


def pyfixest(design, data):
    from pyfixest import feols

    options = design.options
    errors = {"vcov": options.get("cov_type", "iid")}
    if "cluster" in options:
        errors["vcov"] = {"CRV1": "+".join(np.atleast_1d(options["cluster"]))}
    if errors["vcov"] == "DK":
        errors["vcov_kwargs"] = {"time_id": "t", "panel_id": "g"}
    weights = options.get("weights", options.get("sampling_weights"))
    return feols(design.formula, data, weights=weights, **errors).pvalue()["d"]


def peer_size(peer, design, draws):
    if peer.__name__ not in design.peers or not draws:
        return ""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return (
            f"{100 * np.mean([peer(design, data) < 0.05 for data in samples(design, draws)]):.0f}"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("words", nargs="*", default=[""])
    parser.add_argument("--draws", type=int, default=1_000)
    parser.add_argument("--peer-draws", type=int, default=300)
    given = parser.parse_args()
    print("| Design | Draws | Size | Coverage | Power | statsmodels | pyfixest |")
    print("|---" + "|--:" * 6 + "|")
    for design in DESIGNS:
        if any(word in design.name for word in given.words):
            draws = given.draws * 2 // 5 if design.slow else given.draws
            rates = simulate(design, draws)
            ours = (
                f"{100 * rates.size:.1f}",
                f"{100 * rates.coverage:.1f}",
                f"{100 * rates.power:.0f}",
            )
            if not rates.answered:
                ours = "no p", "", ""
            peers = (peer_size(peer, design, given.peer_draws) for peer in (statsmodels, pyfixest))
            print("|", " | ".join([design.name, f"{draws:,}", *ours, *peers]), "|", flush=True)


if __name__ == "__main__":
    main()
