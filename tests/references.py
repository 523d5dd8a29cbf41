"""Slow, plain references that share no code with the package."""

import tracemalloc
from contextlib import contextmanager

import formulaic
import mpmath
import numpy as np
import pandas as pd
import statsmodels.api as sm
from numpy.testing import assert_allclose

HOUSE = "price ~ area + hinge(area,1.5) + beds + condo + C(zipgroup)"
SCALARS = [
    "rsquared",
    "rsquared_adj",
    "fvalue",
    "f_pvalue",
    "llf",
    "aic",
    "bic",
    "ssr",
    "nobs",
    "df_resid",
]
CONTEXT = {"hinge": lambda x, knot: np.maximum(x - knot, 0)}


def matrices(formula, data):
    y, X = formulaic.model_matrix(formula, data, context=CONTEXT)
    return y.iloc[:, 0], X


def ols(formula, data, weights=None, **options):
    y, X = matrices(formula, data)
    X = pd.DataFrame(X).astype(float)
    model = sm.OLS(y, X) if weights is None else sm.WLS(y, X, data.loc[y.index, weights])
    return model.fit(use_t=True, **options)


def close(actual, expected, tolerance=1e-9):
    """Equal relative to each value, or to a thousandth of the largest."""
    expected = np.asarray(expected, float)
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=0.0)
    assert np.shape(actual) == expected.shape
    assert_allclose(np.asarray(actual, float), expected, tolerance, tolerance * scale / 1_000)


def agrees(fit, result, tolerance=1e-9):
    assert list(fit.theta.index) == list(result.params.index)
    for name in ("params", "bse", "tvalues", "pvalues", *SCALARS):
        close(getattr(fit, name), getattr(result, name), tolerance)
    close(fit.conf_int(0.1), result.conf_int(0.1), tolerance)
    close(fit.cov_params(), result.cov_params(), tolerance)
    close(fit.fittedvalues.dropna(), result.fittedvalues, tolerance)
    close(fit.resid.dropna(), result.resid, tolerance)
    close(fit.sigma, np.sqrt(result.scale), tolerance)


def same_fit(a, b, tolerance=1e-9):
    assert list(a.theta.index) == list(b.theta.index)
    assert (a.nobs, a.rank, a.aliased) == (b.nobs, b.rank, b.aliased)
    close(a.table(), b.table(), tolerance)
    close([a.rms, a.rsquared, a.relative_error], [b.rms, b.rsquared, b.relative_error], tolerance)
    assert (a.cv is None) == (b.cv is None)
    if a.cv is not None:
        close(a.cv.table, b.cv.table, tolerance)


def folds_equal_refits(data, formula, cv, splits, response="y", tolerance=1e-8, **options):
    """Check each fold's row of the table against a fit on its training rows alone."""
    fit = data.lsq.fit(formula, cv=cv, **options)
    assert len(fit.cv.table) == len(splits)
    squares = weight = 0
    for (_, row), (train, test) in zip(fit.cv.table.iterrows(), splits):
        refit, held = data.iloc[train].lsq.fit(formula, **options), data.iloc[test]
        errors = held[response] - refit.predict(held, unseen="mean")
        w = held[options["weights"]] if options.get("weights") else 1 + 0 * errors
        squares, weight = squares + (w * errors**2).sum(), weight + w.sum()
        assert (row["n_train"], row["n_test"], row["n_unscored"]) == (refit.nobs, len(held), 0)
        assert row["n_unseen"] == refit.predict(held, unseen="nan").isna().sum()
        close(row[fit.cv.theta.columns], refit.theta.reindex(fit.cv.theta.columns), tolerance)
        close(
            [row["train_rms"], row["train_relative"]], [refit.rms, refit.relative_error], tolerance
        )
        close(row["test_rms"], np.sqrt(np.average(errors**2, weights=w)), tolerance)
        close(row["test_mae"], np.average(errors.abs(), weights=w), tolerance)
    close(fit.cv.rms, np.sqrt(squares / weight), tolerance)
    return fit


@contextmanager
def peak_memory():
    """Gives a function that tells, afterwards, the most bytes that the block held at once."""
    peak = []
    tracemalloc.start()
    try:
        yield lambda: peak[0]
    finally:
        peak.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()


def label_splits(labels):
    labels = np.asarray(labels)
    return [(np.flatnonzero(labels != v), np.flatnonzero(labels == v)) for v in np.unique(labels)]


def exact(X, y, weights=None):
    """θ, standard errors and the residual sum of the stored values, to 80 digits."""
    with mpmath.workdps(80):
        roots = [mpmath.sqrt(w) for w in (np.ones(len(y)) if weights is None else weights)]
        A = mpmath.matrix([[root * v for v in row] for root, row in zip(roots, X.tolist())])
        b = mpmath.matrix([root * v for root, v in zip(roots, y.tolist())])
        inverse = (A.T * A) ** -1
        theta = inverse * (A.T * b)
        ssr = sum(r * r for r in b - A * theta)
        errors = [mpmath.sqrt(inverse[i, i] * ssr / (A.rows - A.cols)) for i in range(A.cols)]
        return np.array(theta.T.tolist()[0], float), np.array(errors, float), float(ssr)


def conditioned(condition, rows, seed=0):
    random = np.random.default_rng(seed)
    left, right = (np.linalg.qr(random.normal(size=shape))[0] for shape in ((rows, 5), (5, 5)))
    X = left * np.geomspace(1, 1 / condition, 5) @ right
    return pd.DataFrame(X, columns=list("abcde")).assign(
        y=X @ random.normal(size=5) + 1e-3 * random.normal(size=rows), w=random.uniform(1, 2, rows)
    )
