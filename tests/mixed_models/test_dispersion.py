"""Mixed models of responses whose dispersion is not 1."""

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, special, stats


def test_overdispersion_beside_random_effects_does_not_pass_for_bends():
    random = np.random.default_rng(0)
    data = pd.DataFrame({"g": np.arange(300) % 10, "x": random.uniform(size=300)})
    effects = random.normal(0, 0.7, 10)
    data["y"] = random.negative_binomial(1, 1 / (1 + 20 * np.exp(effects[data["g"]])))
    mixed = data.lsq.fit("y ~ s(x) + (1 | g)", family="poisson")
    fixed = data.lsq.fit("y ~ s(x) + C(g)", family="poisson")
    assert mixed.edf["s(x)"] == pytest.approx(fixed.edf["s(x)"], abs=0.5)
    spread = mixed.variance_components["std_dev"].item()
    assert spread == pytest.approx(effects.std(ddof=1), rel=0.25)


def test_a_gamma_intercept_is_near_that_by_quadrature():
    """Leaving out the determinant's pull on it would make it 0.06 too low."""
    random = np.random.default_rng(0)
    y = np.exp(random.normal(0, 0.6, (100, 1))) * random.gamma(2, 1 / 2, (100, 3))
    nodes, weights = np.polynomial.hermite_e.hermegauss(30)

    def minus_llf(values):
        intercept, spread, log_shape = values
        scales = np.exp(intercept + spread * nodes - log_shape)
        by_group = stats.gamma.logpdf(y[..., None], np.exp(log_shape), scale=scales).sum(axis=1)
        return -special.logsumexp(by_group, axis=1, b=weights / weights.sum()).sum()

    best = optimize.minimize(minus_llf, [0, 0.6, np.log(2)])
    data = pd.DataFrame({"g": np.arange(100).repeat(3), "y": y.ravel()})
    fit = data.lsq.fit("y ~ (1 | g)", family="gamma")
    assert fit.theta["Intercept"] == pytest.approx(best.x[0], abs=0.02)
    assert fit.llf == pytest.approx(-best.fun, abs=1.3)
