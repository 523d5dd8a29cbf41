"""The main jobs, each beside its peers."""

import fereg
import formulaic
import glum
import numpy as np
import polars as pl
import polars_ds as pds
import polars_ols  # noqa: F401  (adds a namespace to polars)
import pyfixest
import scipy.linalg
import statsmodels.formula.api as smf
from harness import HOUSE, bend, houses, job, names, numbers, plus, reported
from sklearn.linear_model import LinearRegression, Ridge
from sklearn.model_selection import KFold, cross_validate
from statsmodels.tsa.ar_model import AutoReg

import lsqformula as lsq


def statsmodels(formula, data, name, **options):
    fit = smf.ols(formula, data, eval_env={"hinge": bend, "np": np}).fit(**options)
    return (fit.params, fit.bse, fit.ssr)[0][name]


def polars_ds(frame, columns, target="y", **options):
    """Coefficients alone, from columns that are already built: less than we are timed on."""
    return lambda: frame.select(
        pds.lin_reg(*columns, target=target, add_bias=True, **options)
    ).item()[0]


def house_columns(data):
    built = {"hinge": bend(data["area"], 1.5)} | {f"z{i}": data["zipgroup"] == i for i in (2, 3, 4)}
    return pl.from_pandas(data.assign(**built).astype(float)), ["area", "beds", "condo", *built]


@job("core", 774)
def small(rows):
    data = houses(rows)

    def scikit_learn():
        y, X = formulaic.model_matrix(HOUSE, data, context={"hinge": bend}, output="numpy")
        return LinearRegression(fit_intercept=False).fit(X, y).coef_[0, 1]

    return {
        "ours": lambda: reported(data.lsq.fit(HOUSE), "area"),
        "statsmodels": lambda: statsmodels(HOUSE, data, "area"),
        "formulaic + scikit-learn": scikit_learn,
    }


@job("core", 5_000_000)
def tall(rows):
    data = houses(rows)
    model = glum.GeneralizedLinearRegressor(
        family="normal", alpha=0, drop_first=True, formula=HOUSE
    )
    return {
        "ours": lambda: reported(data.lsq.fit(HOUSE), "area"),
        "polars-ds": polars_ds(*house_columns(data), "price"),
        "glum": lambda: model.fit(data, context={"hinge": bend}).coef_[0],
    }


@job("core", 1_000_000)
def dense(rows):
    data = numbers(rows, 50)
    X = data[names(50)].to_numpy()
    return {
        "ours": lambda: reported(data.lsq.fit(f"y ~ {plus(50)}"), "x0"),
        "polars-ds": polars_ds(pl.from_pandas(data), names(50)),
        "scikit-learn": lambda: Ridge(1e-9, solver="cholesky").fit(X, data["y"]).coef_[0],
    }


@job("core", 1_000_000)
def cv(rows):
    data = numbers(rows, 50)
    X, model = data[names(50)].to_numpy(), Ridge(1e-9, solver="cholesky")
    return {
        "ours": lambda: data.lsq.fit(f"y ~ {plus(50)}", cv=10).cv.table,
        "scikit-learn": lambda: cross_validate(model, X, data["y"], cv=KFold(10, shuffle=True)),
    }


@job("core", 2_000_000)
def levels(rows):
    data = numbers(rows, 3, a=1_000, b=120)
    return {
        "ours": lambda: reported(data.lsq.fit(f"y ~ {plus(3)} + C(a) + C(b)"), "x0"),
        "fereg": lambda: fereg.feols(f"y ~ {plus(3)} | a + b", data).coef()["x0"],
        "pyfixest": lambda: pyfixest.feols(f"y ~ {plus(3)} | a + b", data).coef()["x0"],
    }


def grouped(data, width):
    frame, last = pl.from_pandas(data), data["g"].max()
    ols = pl.col("y").least_squares.ols(*names(width), add_intercept=True, mode="coefficients")

    def by_group(expression):
        return frame.group_by("g").agg(expression).filter(g=last)[0, 1]

    return {
        "ours": lambda: reported(data.lsq.fit_by("g", f"y ~ {plus(width)}"), "x0")[last],
        "polars-ds": lambda: by_group(pds.lin_reg(*names(width), target="y", add_bias=True))[0],
        "polars-ols": lambda: by_group(ols)["x0"],
    }


@job("core", 2_000_000)
def groups(rows):
    return grouped(numbers(rows, 3, g=10_000), 3)


@job("core", 2_000_000)
def groups_100_large(rows):
    return grouped(numbers(rows, 3, g=100), 3)


@job("core", 4_000_000)
def groups_500000_tiny(rows):
    return grouped(numbers(rows, 3).assign(g=np.random.default_rng(1).permutation(rows) // 8), 3)


@job("core", 2_000_000)
def groups_text_keys(rows):
    data = numbers(rows, 3, g=10_000)
    return grouped(data.assign(g="shop " + data["g"].astype(str)), 3)


@job("core", 2_000_000)
def groups_20_regressors(rows):
    return grouped(numbers(rows, 20, g=10_000), 20)


@job("core", 1_000_000)
def rolling(rows):
    data = numbers(rows, 3)
    frame = pl.from_pandas(data)
    ols = pl.col("y").least_squares.rolling_ols(
        *names(3), window_size=250, add_intercept=True, mode="coefficients"
    )
    ds = pds.rolling_lin_reg(*names(3), target="y", window_size=250, add_bias=True)
    return {
        "ours": lambda: reported(data.lsq.rolling(f"y ~ {plus(3)}", 250), "x0").iloc[-1],
        "polars-ols": lambda: frame.select(ols)[-1, 0]["x0"],
        "polars-ds": lambda: frame.select(ds)[-1, 0]["coeffs"][0],
    }


@job("core", 1_000_000)
def ar_100(rows):
    data = numbers(rows, 1).ewm(20).mean()
    return {
        "ours": lambda: reported(data.lsq.ar("y", 100), "lags(y, 100)[1]"),
        "AutoReg": lambda: AutoReg(data["y"].to_numpy(), 100, "n").fit().params[0],
    }


def against_one_fit(data, search, formula, **options):
    return {
        "ours": search,
        "one fit with cv=5": lambda: data.lsq.fit(formula, cv=5, **options).cv.table,
    }


@job("core", 1_000_000)
def tune_15_degrees(rows):
    data = numbers(rows, 1)
    return against_one_fit(
        data,
        lambda: data.lsq.tune("y ~ poly(x0, d)", {"d": range(1, 16)}).table,
        "y ~ poly(x0, 15)",
    )


@job("core", 1_000_000)
def tune_15_raw_degrees(rows):
    data, formula = numbers(rows, 1), "y ~ poly(x0, d, raw=True)"
    return against_one_fit(
        data, lambda: data.lsq.tune(formula, {"d": range(1, 16)}).table, formula, context={"d": 15}
    )


@job("core", 1_000_000)
def tune_100_ridges(rows):
    data, formula = numbers(rows, 10), f"y ~ {plus(10)}"
    return against_one_fit(
        data,
        lambda: data.lsq.tune(formula, {"ridge": np.geomspace(0.01, 1e6, 100)}).table,
        formula,
        ridge=1,
    )


@job("core", 1_000_000)
def select_30_terms(rows):
    data, formula = numbers(rows, 30), f"y ~ {plus(30)}"
    return against_one_fit(data, lambda: data.lsq.select(formula).table, formula)


def reusing(rows):
    A = np.random.default_rng(0).random((rows, rows // 20))
    A -= 0.5
    return A, A[:, 0] + np.cos(np.arange(rows))


@job("reuse", 100_000)
def reuse_first_solve(rows):
    A, b = reusing(rows)
    return {
        "ours": lambda: lsq.factor(A).solve(b).x[0],
        "A.T @ A + cho_factor": lambda: scipy.linalg.cho_solve(
            scipy.linalg.cho_factor(A.T @ A), A.T @ b
        )[0],
    }


@job("reuse", 100_000)
def reuse_second_solve(rows):
    A, b = reusing(rows)
    ours, theirs = lsq.factor(A), scipy.linalg.cho_factor(A.T @ A)
    return {
        "ours": lambda: ours.solve(b).x[0],
        "cho_solve": lambda: scipy.linalg.cho_solve(theirs, A.T @ b)[0],
    }
