"""Designs for error_rates.py that test an average: a slope, a pair of means or an `att`.

Each is (name, draw, formula, options, ask). `ask(fit)` gives a table whose first row is truly zero.
"""

import numpy as np
import pandas as pd


def survey(rows, skew):
    """d's effect is x, which is 0 on average. Rows of high x are drawn less often."""

    def draw(random):
        # Drawing x from N(-skew, 1) in place of N(0, 1) gives weights proportional to exp(skew·x).
        x = random.normal(-skew, 1, rows)
        d = random.integers(0, 2, rows)
        z, noise = random.normal(size=(2, rows))
        y = (d - 0.5) * x + noise
        yes = y > random.logistic(size=rows)
        return pd.DataFrame({"x": x, "z": z, "d": d, "y": y, "yes": yes, "w": np.exp(skew * x)})

    return draw


def clustered_survey(random):
    """A yes or no in 20 sampled clusters, which differ in its rate, in z and in their weights."""
    g = np.arange(600) // 30
    z, y, log_weight = random.normal(0, 0.7, (3, 20))[:, g] + random.normal(0, 0.5, (3, 600))
    yes = y > random.logistic(size=600)
    return pd.DataFrame({"g": g, "z": z, "yes": yes, "w": np.exp(log_weight)})


def propensity(random):
    """Treatment depends on x, which also moves y. The weights are the inverse probabilities."""
    x, noise = random.normal(size=(2, 500))
    chance = 1 / (1 + np.exp(-x))
    d = random.random(500) < chance
    return pd.DataFrame({"d": 1 * d, "y": x + noise, "w": 1 / np.where(d, chance, 1 - chance)})


def outcomes(random):
    """A yes or no, and an overdispersed count, that depend on x and not on d or z."""
    x, z = random.normal(size=(2, 200))
    count = random.poisson(np.exp(1 + x / 2) * random.gamma(2, 0.5, 200))
    yes = x - 1 > random.logistic(size=200)
    return pd.DataFrame({"x": x, "z": z, "d": np.arange(200) % 2, "yes": yes, "count": count})


def staggered(sizes, periods=10):
    """Cohorts of these sizes start at 3, 5 and 7, or never. Effects grow, and average zero."""
    start = np.repeat([3, 5, 7, np.inf], np.multiply(sizes, periods))
    g, t = np.indices((sum(sizes), periods)).reshape(2, -1)
    d = t >= start
    effect = 0.3 * np.where(d, t - start - (t - start)[d].mean(), 0)

    def draw(random):
        walks = random.normal(0, 0.3, (sum(sizes), periods)).cumsum(axis=1).ravel()
        y = effect + walks + random.normal(size=len(t))
        return pd.DataFrame({"g": g, "t": t, "start": start, "d": 1 * d, "y": y})

    return draw


def pair(fit):
    return fit.pairs("d", average="rows")


def slope(fit):
    return fit.slopes("z")


def coefficient(name):
    return lambda fit: fit.estimate(name)


def att(fit):
    return fit.att()


def pre_trend(fit):
    return fit.att(by="period").loc[[-2]]


SAMPLED = {"sampling_weights": "w"}
BINOMIAL = {"family": "binomial"}
SUNAB = "y ~ sunab(start, t) | g + t", {"cluster": "g"}

# fmt: off
DESIGNS = [
    ("sampling weights, 100 rows", survey(100, 0.83), "y ~ z + d * x", SAMPLED, coefficient("z")),
    ("very skewed sampling weights, 200 rows", survey(200, 1.5), "y ~ z + d * x", SAMPLED,
     coefficient("z")),
    ("sampling weights, standardised pair", survey(500, 0.83), "y ~ d * x", SAMPLED, pair),
    ("the same, logistic", survey(500, 0.83), "yes ~ d * x", SAMPLED | BINOMIAL, pair),
    ("sampling weights, logistic, 20 clusters", clustered_survey, "yes ~ z",
     SAMPLED | BINOMIAL | {"cluster": "g"}, coefficient("z")),
    ("inverse-probability weights", propensity, "y ~ d", SAMPLED, coefficient("d")),
    ("logistic, difference of risks", outcomes, "yes ~ d + x + z", BINOMIAL, pair),
    ("logistic, average slope", outcomes, "yes ~ d + x + z", BINOMIAL, slope),
    ("overdispersed Poisson, average slope", outcomes, "count ~ d + x + z", {"family": "poisson"},
     slope),
    ("att, 48 units, growing effects", staggered([12] * 4), *SUNAB, att),
    ("the same, a pre-trend", staggered([12] * 4), *SUNAB, pre_trend),
    ("att, cohorts of 2, 3 and 4 units", staggered([2, 3, 4, 20]), *SUNAB, att),
    ("att, cohorts of 1, 13 and 4 units", staggered([1, 13, 4, 20]), *SUNAB, att),
    ("att, cohorts of 1, 3 and 3 units", staggered([1, 3, 3, 20]), *SUNAB, att),
    ("att, cohorts of one unit each", staggered([1, 1, 1, 20]), *SUNAB, att),
]
# fmt: on
