"""Every other call and kind of input, beside the fastest peer that can do it."""

import compileall
import subprocess
import sys

import fereg
import formulaic
import numpy as np
import pandas as pd
import polars as pl
import polars_ds as pds
import statsmodels.formula.api as smf
from core import house_columns, polars_ds, statsmodels
from harness import HOUSE, bend, houses, job, names, numbers, plus, reported
from sklearn.linear_model import LinearRegression, Ridge

import lsqformula

SIZES = 1_000, 1_000_000, 10_000_000
FORMULA = f"y ~ {plus(8)}"


def ours(data, formula=FORMULA, name="x0", **options):
    return lambda: reported(data.lsq.fit(formula, **options), name)


def through_formulaic(formula, data):
    def fit():
        y, X = formulaic.model_matrix(formula, data, output="numpy")
        return Ridge(1e-9, solver="cholesky").fit(np.asarray(X)[:, 1:], np.ravel(y)).coef_[0]

    return fit


@job("calls", 6)
def import_and_first_fit(_):
    compileall.compile_dir(lsqformula.__path__[0], quiet=1)  # as pip does for the peer
    frame = "import pandas as pd; d = pd.DataFrame({'y': [1., 3, 2, 5, 4, 7], 'x': range(6)})"
    programs = {
        "ours": "import lsqformula; d.lsq.fit('y ~ x').bse",
        "statsmodels": "import statsmodels.formula.api as smf; smf.ols('y ~ x', d).fit().bse",
    }
    return {
        name: lambda code=code: subprocess.run(
            [sys.executable, "-c", f"{frame}; {code}"], check=True
        )
        for name, code in programs.items()
    }


@job("calls", 1, 500_000, 5_000_000)
def predict(rows):
    train, new = houses(1_000), houses(rows, seed=1)
    fit, theirs = train.lsq.fit(HOUSE), smf.ols(HOUSE, train, eval_env={"hinge": bend}).fit()
    y, X = formulaic.model_matrix(HOUSE, train, context={"hinge": bend}, output="numpy")
    model = LinearRegression(fit_intercept=False).fit(X, np.ravel(y))
    return {
        "ours": lambda: fit.predict(new).iloc[0],
        "statsmodels": lambda: theirs.predict(new).iloc[0],
        "formulaic + scikit-learn": lambda: model.predict(
            X.model_spec.get_model_matrix(new, context={"hinge": bend})
        )[0],
    }


@job("calls", 1)
def predict_auto(rows):
    sales = lsqformula.datasets.load("house_sales")
    fit, new = sales.lsq.auto("price"), sales.head(rows)
    return {"ours": lambda: fit.predict(new).iloc[0]}


@job("calls", *SIZES)
def fit_and_resid(rows):
    data = numbers(rows, 8)
    frame, both = (
        pl.from_pandas(data),
        pds.lin_reg(*names(8), target="y", add_bias=True, return_pred=True),
    )
    return {
        "ours": lambda: data.lsq.fit(FORMULA).resid.iloc[0],
        "polars-ds": lambda: frame.select(both)[0, 0]["resid"],
    }


@job("calls", 1_000, 1_000_000)
def summary(rows):
    data = houses(rows)
    fit, theirs = data.lsq.fit(HOUSE), smf.ols(HOUSE, data, eval_env={"hinge": bend}).fit()
    return {"ours": lambda: str(fit.summary()), "statsmodels": lambda: str(theirs.summary())}


@job("calls", *SIZES)
def robust_errors(rows):
    data = numbers(rows, 8)
    frame, report = (
        pl.from_pandas(data),
        pds.lin_reg_report(*names(8), target="y", add_bias=True, std_err="hc1"),
    )
    return {
        "ours": lambda: data.lsq.fit(FORMULA, cov_type="HC1").bse["x0"],
        "polars-ds": lambda: frame.select(report)[0, 0]["hc1_se"],
        "fereg": lambda: fereg.feols(FORMULA, data, vcov="HC1").se()["x0"],
    }


@job("calls", *SIZES)
def clustered_errors(rows):
    data = numbers(rows, 8, g=rows // 50)
    return {
        "ours": lambda: data.lsq.fit(FORMULA, cluster="g", cov_type="CR1").bse["x0"],
        "fereg": lambda: fereg.feols(FORMULA, data, vcov={"CRV1": "g"}).se()["x0"],
    }


@job("calls", *SIZES)
def design(rows):
    data = houses(rows)
    return {
        "ours": lambda: data.lsq.design(HOUSE),
        "formulaic": lambda: formulaic.model_matrix(HOUSE, data, context={"hinge": bend}),
    }


def labelled(rows, dtype):
    data = numbers(rows, 3, g=50)
    data["g"] = ("state " + data["g"].astype(str)).astype(dtype)
    return {
        "ours": ours(data, f"y ~ {plus(3)} + g"),
        "fereg": lambda: fereg.feols(f"y ~ {plus(3)} | g", data).coef()["x0"],
    }


@job("calls", *SIZES)
def text_column(rows):
    return labelled(rows, "str")


@job("calls", *SIZES)
def categorical_column(rows):
    return labelled(rows, "category")


def plain(data):
    return {
        "ours": ours(data),
        "polars-ds": polars_ds(pl.from_pandas(data), names(8)),
        "fereg": lambda: fereg.feols(FORMULA, data).coef()["x0"],
    }


@job("calls", *SIZES)
def five_percent_missing(rows):
    data = numbers(rows, 8)
    random = np.random.default_rng(1)
    return plain(data.apply(lambda column: column.mask(random.random(rows) < 0.05 / 9)))


@job("calls", *SIZES)
def nullable_dtypes(rows):
    return plain(numbers(rows, 8).astype("Float64"))


@job("calls", *SIZES)
def arrow_dtypes(rows):
    return plain(numbers(rows, 8).astype("double[pyarrow]"))


@job("calls", *SIZES)
def weights(rows):
    """polars-ds 0.13 fails with weights on polars 2."""
    data = numbers(rows, 8).assign(w=np.random.default_rng(1).uniform(1, 2, rows))
    frame = pl.from_pandas(data)
    wls = pl.col("y").least_squares.wls(
        *names(8), sample_weights="w", add_intercept=True, mode="coefficients"
    )
    return {
        "ours": ours(data, weights="w"),
        "polars-ols": lambda: frame.select(wls).item()["x0"],
        "fereg": lambda: fereg.feols(FORMULA, data, weights="w").coef()["x0"],
    }


@job("calls", *SIZES)
def row_major_frame(rows):
    array = np.ascontiguousarray(numbers(rows, 8))
    data = pd.DataFrame(array, columns=[*names(8), "y"], copy=False)
    return {
        "ours": ours(data),
        "polars-ds": lambda: polars_ds(pl.from_pandas(data), names(8))(),
        "scikit-learn": lambda: (
            Ridge(1e-9, solver="cholesky").fit(array[:, :8], array[:, 8]).coef_[0]
        ),
    }


@job("calls", *SIZES)
def interactions(rows):
    data, formula = numbers(rows, 3, g=6), "y ~ x0 + x1 * x2 * C(g)"
    return {
        "ours": ours(data, formula),
        "formulaic + scikit-learn": through_formulaic(formula, data),
    }


@job("calls", *SIZES)
def splines(rows):
    data, formula = numbers(rows, 3), "y ~ x0 + bs(x1, df=8) + cr(x2, df=5, constraints='center')"
    return {
        "ours": ours(data, formula),
        "formulaic + scikit-learn": through_formulaic(formula, data),
    }


@job("calls", 2_000, 20_000, 200_000)
def thousand_columns(rows):
    data = numbers(rows, 1_000)
    X = data[names(1_000)].to_numpy()
    return {
        "ours": ours(data, "y ~ ."),
        "scikit-learn": lambda: Ridge(1e-9, solver="cholesky").fit(X, data["y"]).coef_[0],
        "polars-ds": polars_ds(pl.from_pandas(data), names(1_000), singular_x_tol=0.0),
    }


@job("calls", *SIZES)
def ill_conditioned(rows):
    """Peers that form the Gram lose their digits here, so these are the ones that do not."""
    data = numbers(rows, 8)
    data["x7"] = data["x6"] + 1e-7 * data["x7"]
    X = np.column_stack([data[names(8)], np.ones(rows)])
    return {
        "ours": ours(data, name="x7"),
        "numpy lstsq": lambda: np.linalg.lstsq(X, data["y"], rcond=1e-14)[0][7],
        "statsmodels": lambda: statsmodels(FORMULA, data, "x7"),
    }


@job("calls", *SIZES)
def polars_input(rows):
    data = houses(rows)
    return {
        "ours": ours(pl.from_pandas(data), HOUSE, "area"),
        "polars-ds": polars_ds(*house_columns(data), "price"),
    }
