"""sampling_weights=, against R's survey package and known populations."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from references import close

import lsqformula as lsq

FOLDER = Path(__file__).parents[1] / "reference/means"
R = json.loads((FOLDER / "means.json").read_text())
DESIGNS = {"rows": {}, "districts": {"cluster": "district", "cov_type": "CR1"}}
MODELS = {"linear": ("y", {}), "logit": ("I(y > 0)", {"family": "binomial"})}


@pytest.mark.parametrize("name", DESIGNS)
@pytest.mark.parametrize("kind", MODELS)
def test_coefficients_and_standardised_means_equal_survey(name, kind):
    response, family = MODELS[kind]
    rows = pd.read_csv(FOLDER / "sample.csv")
    fit = rows.lsq.fit(f"{response} ~ x + g", sampling_weights="w", **DESIGNS[name], **family)
    factor = (fit.nobs - 1) / fit.df_resid  # which survey's variances lack
    theta, errors = np.transpose(R[f"{name} {kind}"])
    close(fit.theta, theta, 1e-7)
    close(fit.bse, errors * np.sqrt(factor), 1e-6)
    tables = fit.means("g", average="rows"), fit.pairs("g", average="rows")[:1]
    for table, key in zip(tables, ("means", "pair")):
        estimate, of_theta, of_rows = np.reshape(R[f"{name} {kind} {key}"], (-1, 3)).T
        close(table["estimate"], estimate, 1e-7)
        close(table["std_err"], np.sqrt(factor * of_theta + of_rows), 1e-6)


def test_averages_are_those_of_the_rows_repeated(frame):
    frame["k"] += 1
    formula = "y ~ g * x * z"
    fit = lsq.fit(formula, lambda: [frame[:100], frame[100:]], sampling_weights="k")
    repeated = frame.lsq.fit(formula, freq_weights="k")
    for ask in (
        lambda each: each.means("g"),
        lambda each: each.pairs("g", average="rows"),
        lambda each: each.slopes("x", by="g", at={"x": [0, 1]}),
    ):
        close(ask(fit)["estimate"], ask(repeated)["estimate"], 1e-8)


def test_the_units_of_the_weights_do_not_matter(frame, tmp_path):
    fits = [frame.lsq.fit("y ~ g * x", sampling_weights=frame["w"] * c) for c in (1, 1e6)]
    close(*(fit.slopes("x") for fit in fits), 1e-7)
    fits[1].save(tmp_path / "model.json")
    fits[1] = lsq.load(tmp_path / "model.json")
    close(*(fit.table() for fit in fits))
    new = frame[["g", "x"]][:5]
    close(*(fit.predict(new, interval="prediction") for fit in fits))


def test_degrees_of_freedom(frame):
    w = frame["w"] ** 3
    fit = frame.lsq.fit("y ~ x", sampling_weights=w)
    close(fit.test("x").df_denom, (w**2).sum() ** 2 / (w**4).sum())
    equal = frame.lsq.fit("y ~ x", sampling_weights=0 * w + 7)
    close(equal.table(), frame.lsq.fit("y ~ x", cov_type="HC1").table())


def test_groups_equal_separate_fits(frame):
    frame["w"] **= 3
    fits = frame.lsq.fit_by("g", "y ~ x", sampling_weights="w")
    alone = frame[frame["g"] == "b"].lsq.fit("y ~ x", sampling_weights="w")
    close(fits["b"].table(), alone.table())
    close(fits.pvalues.loc["b"], alone.pvalues)


def test_size_and_coverage_under_skewed_weights():
    """The slope is 1 in one half of the population and -1 in the other, so its average is 0."""
    random = np.random.default_rng(0)
    rejected = []
    for _ in range(200):
        rows = pd.DataFrame(random.normal(size=(200, 4)), columns=list("xzyw"))
        rows = rows.assign(g=random.choice([-1, 1], 200), w=np.exp(rows["w"])).eval("y = y + g * x")
        fit = rows.lsq.fit("y ~ x * g + z", sampling_weights="w")
        rejected.append([fit.pvalues["z"] < 0.05, fit.slopes("x")["p"].item() < 0.05])
    assert all(0.02 <= share <= 0.08 for share in np.mean(rejected, axis=0))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"weights": "w"}, "without weights="),
        ({"cov_type": "nonrobust"}, "Classical errors are wrong"),
        ({"loss": "huber"}, "sampling_weights=.*bootstrap"),
    ],
)
def test_refusals(frame, options, words):
    with pytest.raises(lsq.OptionError, match=words):
        frame.lsq.fit("y ~ x", sampling_weights="w", **options)
    with pytest.raises(lsq.UnavailableError, match="sampling_weights="):
        _ = frame.lsq.fit("y ~ x", sampling_weights="w").aic


@pytest.mark.parametrize("options", [{"lasso": 0.1}, {"constraints": "x >= 0"}], ids=str)
def test_a_model_without_errors_is_refused_with_the_remedy(options):
    data = pd.DataFrame(np.random.default_rng(0).uniform(1, 2, (30, 3)), columns=["x", "y", "w"])
    with pytest.raises(lsq.OptionError, match=r"^sampling_weights= .* same column as weights="):
        data.lsq.fit("y ~ x", sampling_weights="w", **options)
    assert np.isfinite(data.lsq.fit("y ~ x", weights="w", **options).theta).all()


def test_cr1_under_a_family_has_t_on_the_sampled_clusters():
    random = np.random.default_rng(0)
    data = pd.DataFrame({"x": random.normal(size=200), "y": random.random(200) < 0.5})
    data = data.assign(w=random.uniform(1, 3, 200), psu=np.arange(200) % 8)
    options = {"sampling_weights": "w", "cluster": "psu", "cov_type": "CR1"}
    assert data.lsq.fit("y ~ x", family="binomial", **options).test("x").df_denom == 7
