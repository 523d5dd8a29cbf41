"""Means and slopes over the rows of a mixed model are those of the population of groups."""

import numpy as np
import pandas as pd
from references import close
from scipy import integrate, special, stats


def grouped():
    random = np.random.default_rng(0)
    g = np.arange(600) // 10
    data = pd.DataFrame({"g": g, "t": np.arange(600) % 2, "x": random.uniform(0, 2, 600)})
    eta = random.normal(size=60)[g] + (0.3 + random.normal(0, 0.5, 60)[g]) * data["x"]
    return data.assign(y=random.poisson(3 * np.exp(eta)), yes=1 * (eta > random.logistic(size=600)))


def test_a_mean_count_is_the_lognormal_mean_with_the_error_of_both_its_parts():
    fit = grouped().lsq.fit("y ~ t + (1 | g)", family="poisson", cov_type="nonrobust")
    means = fit.means("t", average="rows")
    variance = fit.variance_components["variance"].item()
    close(means["estimate"], np.exp(fit.theta.cumsum() + variance / 2), 1e-8)
    assert "the random effects" in means.attrs["note"]
    # Each group's effect is almost known, so the variance's own is close to 2σ⁴/G.
    error = np.sqrt(fit.bse["Intercept"] ** 2 + 2 * variance**2 / 60 / 4)
    close(means["std_err"].iloc[0] / means["estimate"].iloc[0], error, 0.03)


def test_a_mean_probability_is_the_integral():
    fit = grouped().lsq.fit("yes ~ t + (1 | g)", family="binomial")
    effect = stats.norm(fit.theta["Intercept"], fit.variance_components["std_dev"].item())
    expected = integrate.quad(lambda eta: special.expit(eta) * effect.pdf(eta), -15, 15)[0]
    close(fit.means("t", average="rows")["estimate"].iloc[0], expected, 1e-6)


def test_a_slope_includes_the_growth_of_a_random_slope():
    fit = grouped().lsq.fit("y ~ x + (x | g)", family="poisson")
    table = fit.variance_components
    (first, second), correlation = table["std_dev"], table["corr_Intercept"].iloc[1]
    covariance = correlation * first * second
    mean = np.exp(fit.theta.sum() + (first**2 + 2 * covariance + second**2) / 2)
    slope = fit.slopes("x", at={"x": 1})
    close(slope["estimate"].item(), mean * (fit.theta["x"] + covariance + second**2), 1e-6)
    pair = fit.pairs("x", at={"x": [1.001, 0.999]}, average="rows")
    close(slope["std_err"].item(), pair["std_err"].item() / 0.002, 1e-3)
