import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from hypothesis import given, settings
from hypothesis import strategies as st
from references import close, conditioned, exact, matrices, same_fit
from scipy import optimize, sparse
from sklearn.linear_model import QuantileRegressor, Ridge
from sklearn.svm import SVR

import lsqformula as lsq

FORMULA = "y ~ x + z + g"


@pytest.mark.parametrize("weights", [None, "w"])
@pytest.mark.parametrize(
    "right",
    ["x + z + g", "0 + x + z", "poly(z, 3, raw=True) + C(many)", "x + z + I(x + z) + I(1e6 + w)"],
)
def test_ridge_equals_scikit_learn(frame, right, weights):
    y, X = matrices(f"y ~ {right}", frame)
    fit, free = frame.lsq.fit(f"y ~ {right}", ridge=7.5, weights=weights), "Intercept" in X
    slopes = X.iloc[:, int(free) :].to_numpy(float)
    expected = Ridge(7.5, fit_intercept=free, solver="svd").fit(slopes, y, weights and frame["w"])
    close(fit.theta, [expected.intercept_] * free + list(expected.coef_))
    close(fit.mse, np.average((y - expected.predict(slopes)) ** 2, weights=weights and frame["w"]))


@pytest.mark.parametrize(
    "options", [{"ridge": 1}, {"constraints": "x >= 3"}, {"loss": "max"}], ids=str
)
def test_statistics_without_a_formula_say_so(frame, options):
    fit = frame.lsq.fit(FORMULA, **options)
    for name in (
        "bse",
        "tvalues",
        "pvalues",
        "sigma",
        "aic",
        "bic",
        "llf",
        "fvalue",
        "rsquared_adj",
        "df_resid",
    ):
        with pytest.raises(lsq.UnavailableError, match="no valid formula"):
            getattr(fit, name)
    for call in (
        fit.conf_int,
        fit.cov_params,
        fit.anova,
        fit.influence,
        fit.vif,
        lambda: fit.test("x = 0"),
        lambda: fit.predict(frame, interval="confidence"),
    ):
        with pytest.raises(lsq.UnavailableError, match="no valid formula"):
            call()
    assert "no valid formula" in str(fit.summary())
    close(fit.rsquared, 1 - (fit.resid**2).sum() / (frame["y"].var() * 399))
    with pytest.raises(lsq.OptionError, match="no valid formula"):
        frame.lsq.fit(FORMULA, cov_type="HC1", **options)


@pytest.mark.parametrize("options", [{}, {"cov_type": "HC3"}, {"cluster": "firm"}], ids=str)
def test_equalities_give_the_errors_of_the_model_that_they_leave(frame, options):
    texts = ["x + z = 1", "g[T.b] = 0.5", "2*x + 2*z = 2"]
    fit = frame.lsq.fit(FORMULA, constraints=texts, weights="w", **options)
    frame = frame.assign(rest=frame["z"] + 0.5 * (frame["g"] == "b"), c=frame["g"] == "c")
    small = frame.lsq.fit("y ~ I(x - z) + c + offset(rest)", weights="w", **options)
    a, b, c = small.bse
    close(fit.bse, [a, b, b, 0, c])
    close([fit.sigma, fit.aic, fit.df_resid], [small.sigma, small.aic, 397])
    close(fit.predict(frame, interval="confidence"), small.predict(frame, interval="confidence"))
    assert fit.pvalues.isna().tolist() == [False, False, False, True, False]


def test_bounds_equal_scipy(frame):
    y, X = matrices(FORMULA, frame)
    fit = frame.lsq.fit(FORMULA, constraints=["z >= 0", "-1 <= x <= 1.5", "g[T.c] <= 5"])
    bounds = [-np.inf, -1, 0, -np.inf, -np.inf], [np.inf, 1.5, np.inf, np.inf, 5]
    close(fit.theta, optimize.lsq_linear(X.to_numpy(float), y, bounds, "bvls").x)
    assert (fit.theta["z"], fit.theta["x"]) == (0, 1.5)
    close(fit.predict(frame), X @ fit.theta)


@settings(max_examples=60)
@given(st.integers(0, 10**6), st.integers(0, 2), st.integers(1, 7), st.sampled_from([0, 2.0]))
def test_constraints_meet_the_optimality_conditions(seed, equalities, inequalities, ridge):
    random, names = np.random.default_rng(seed), ["Intercept", "a", "b", "c"]
    data = pd.DataFrame(random.normal(size=(30, 4)), columns=[*names[1:], "y"])
    A = random.normal(size=(equalities + inequalities, 4)).round(2)
    b = A @ random.normal(size=4) - np.r_[np.zeros(equalities), random.uniform(0, 1, inequalities)]
    texts = [
        " + ".join(f"{w}*{n}" for w, n in zip(row, names))
        + f" {'=' if i < equalities else '>='} {b[i]}"
        for i, row in enumerate(A)
    ]
    theta = data.lsq.fit("y ~ a + b + c", constraints=texts, ridge=ridge).theta.to_numpy()
    X = np.column_stack([np.ones(30), data[names[1:]]])
    gradient, slack = X.T @ (X @ theta - data["y"]) + ridge * theta * [0, 1, 1, 1], A @ theta - b
    assert slack.min() > -1e-9
    assert (np.abs(slack[:equalities]) < 1e-9).all()
    normals = np.vstack([A[np.abs(slack) < 1e-9], -A[:equalities], np.zeros(4)])
    multipliers = optimize.lsq_linear(normals.T, gradient, (0, np.inf), "bvls", tol=1e-14)
    assert np.linalg.norm(multipliers.fun) < 1e-7


@pytest.mark.parametrize(
    "texts", [["x >= 1", "x <= 0"], ["x = 1", "x = 2"], ["x + z = 1", "x >= 1", "z >= 0.001"]]
)
def test_infeasible_constraints(frame, texts):
    with pytest.raises(lsq.OptionError, match="infeasible"):
        frame.lsq.fit(FORMULA, constraints=texts)


def test_absolute_and_max_losses(frame):
    y, X = matrices(FORMULA, frame)
    X, n = X.to_numpy(float), len(y)
    for weights in (np.ones(n), frame["w"]):
        best = optimize.linprog(
            np.r_[np.zeros(5), weights, weights],
            A_eq=np.c_[X, np.eye(n), -np.eye(n)],
            b_eq=y,
            bounds=[(None, None)] * 5 + [(0, None)] * 2 * n,
        )
        close(
            (weights * frame.lsq.fit(FORMULA, loss="absolute", weights=weights).resid.abs()).sum(),
            best.fun,
        )
    median = frame.lsq.fit("y ~ x + z", loss="absolute")
    close(median.theta, sm.QuantReg(y, X[:, :3]).fit(p_tol=1e-10, max_iter=10_000).params, 1e-5)
    assert median.residual_norm(0) == n - 3
    best = optimize.linprog(
        np.eye(6)[5], np.c_[np.r_[X, -X], -np.ones(2 * n)], np.r_[y, -y], bounds=(None, None)
    )
    close(frame.lsq.fit(FORMULA, loss="max").residual_norm(np.inf), best.fun)


def test_huber_equals_statsmodels(frame):
    frame.loc[:9, "y"] += 50
    y, X = matrices(FORMULA, frame)
    close(
        frame.lsq.fit(FORMULA, loss="huber").theta,
        sm.RLM(y, X.astype(float)).fit(conv="coefs", tol=1e-13, maxiter=500).params,
        1e-8,
    )


def test_support_vectors_equal_scikit_learn(frame):
    expected = SVR(kernel="linear", C=0.05, epsilon=0.3, tol=1e-9).fit(
        frame[["x", "z"]], frame["y"]
    )
    close(
        frame.lsq.fit("y ~ x + z", loss=lsq.svr(epsilon=0.3, C=0.05)).theta,
        [*expected.intercept_, *expected.coef_[0]],
        1e-5,
    )


@pytest.mark.parametrize("p", [0.5, 1, 2, 3, np.inf])
def test_residual_norms(frame, p, small_blocks):
    fit = frame.lsq.fit(FORMULA)
    close(fit.residual_norm(p), np.linalg.norm(fit.resid, p))


@pytest.mark.parametrize("left", ["y + log(w)", "cbind(y, log(w))"])
@pytest.mark.parametrize("options", [{}, {"cov_type": "HC1", "cv": 3}], ids=str)
def test_several_responses(frame, left, options):
    fits = frame.lsq.fit(f"{left} ~ x + g", **options)
    assert list(fits) == ["y", "log(w)"]
    for name in fits:
        alone = frame.lsq.fit(f"{name} ~ x + g", **options)
        same_fit(fits[name], alone)
        close(
            [*fits.theta.loc[name], *fits.bse.loc[name], fits.rms[name]],
            [*alone.theta, *alone.bse, alone.rms],
        )
        close(fits.predict(frame)[name], alone.fittedvalues)


def test_textbook_advertising(reference):
    data = reference("advertising.csv")
    solution = lsq.factor(data.filter(like="channel")).solve(data["target"])
    close([*solution.x, solution.rms], [62.07662454, 99.98500403, 1442.837463, 132.6381903])


@pytest.mark.parametrize("kind", [np.asarray, np.asfortranarray, sparse.csc_matrix, pd.DataFrame])
@pytest.mark.parametrize(
    ("m", "n", "rank"), [(30, 5, 5), (30, 6, 3), (5, 5, 5), (4, 9, 4), (6, 9, 2), (9_000, 8, 7)]
)
def test_factor_gives_the_least_norm_solution(kind, m, n, rank):
    random = np.random.default_rng(0)
    A = random.normal(size=(m, rank)) @ random.normal(size=(rank, n))
    b = np.column_stack([random.normal(size=m), 1e9 * A @ random.normal(size=n)])
    factor, expected = lsq.factor(kind(A)), np.linalg.pinv(A, 1e-12) @ b
    solution = factor.solve(b)
    assert solution.rank == rank
    close(np.asarray(solution.x) / [1, 1e9], expected / [1, 1e9])
    assert list(solution.feasible) == [rank == m, True]
    assert factor.solve(b[:, 0]).rms == pytest.approx(
        np.sqrt(np.mean((A @ expected - b)[:, 0] ** 2)), abs=1e-12
    )


def test_factor_is_accurate_and_keeps_labels():
    data = conditioned(1e11, 40)
    solution = lsq.factor(data[list("abcde")]).solve(data[["y", "w"]][::-1])
    close(solution.x["y"], exact(data[list("abcde")].to_numpy(), data["y"])[0])
    assert (list(solution.x.index), list(solution.rms.index)) == (list("abcde"), ["y", "w"])
    with pytest.raises(lsq.DataError, match="'b' of A"):
        lsq.factor(data.assign(b=np.nan))
    with pytest.raises(lsq.DataError, match="40 rows"):
        lsq.factor(data).solve([1, 2])


@pytest.mark.parametrize("loss", ["absolute", "huber"])
@pytest.mark.parametrize("outlier", [1e5, 999_999_999, 1e15, 1e20, 9.97e36])
def test_robust_losses_do_not_depend_on_how_far_an_outlier_lies(frame, loss, outlier):
    frame.loc[7, "y"] = 100
    y, X = matrices("y ~ x + z", frame)
    if loss == "absolute":
        expected = QuantileRegressor(alpha=0, fit_intercept=False).fit(X, y).coef_
    else:
        expected = sm.RLM(y, pd.DataFrame(X)).fit(conv="coefs", tol=1e-13, maxiter=500).params
    near = frame.copy().lsq.fit("y ~ x + z", loss=loss)
    frame.loc[7, "y"] = outlier
    far = frame.lsq.fit("y ~ x + z", loss=loss)
    close(far.theta, expected, 1e-6)
    close(far.bse, near.bse, 1e-6)


@pytest.mark.parametrize("loss", ["absolute", "huber"])
def test_robust_losses_when_most_responses_are_zero(frame, loss):
    frame["y"] = frame["k"].where(frame.index % 5 == 0, 0)
    with pytest.warns(lsq.LsqWarning, match="standard errors .* are NaN"):
        fit = frame.lsq.fit("y ~ x + z", loss=loss)
    np.testing.assert_allclose(fit.theta, 0, atol=1e-12)


def test_a_constraint_on_a_level_that_a_fold_lacks_does_not_bind_the_others(frame):
    frame["g"] = ["c"] * 40 + ["a", "b"] * 180
    frame["y"] += frame["g"].map({"a": 0, "b": 5, "c": 9})
    options = {"cv": lsq.kfold(5, shuffle=False)}
    fit = frame.lsq.fit("y ~ x + g", constraints="g[T.c] >= g[T.b]", **options)
    close(fit.cv.table, frame.lsq.fit("y ~ x + g", **options).cv.table, 1e-8)


@pytest.mark.parametrize("cov_type", [None, "bootstrap"])
@pytest.mark.parametrize("loss", ["absolute", "huber"])
def test_robust_losses_make_no_test_of_rounding(frame, loss, cov_type, monkeypatch):
    monkeypatch.setattr("lsqformula.solving.bootstrap.RESAMPLES", 100)
    frame["y"] = 0.7 + 0.3 * frame["x"] + frame["y"].where(frame.index % 11 == 0, 0)
    with pytest.warns(lsq.LsqWarning, match="standard errors .* are NaN"):
        fit = frame.lsq.fit("y ~ x + z", loss=loss, cov_type=cov_type)
    np.testing.assert_allclose(fit.theta, [0.7, 0.3, 0], atol=1e-10)
    assert fit.pvalues.isna().all()
