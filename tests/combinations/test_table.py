"""Every estimator and kind of term, crossed with every option.

Each combination equals a plain reference or is refused by name, as the manual's table says. The
references build on the plain fit, which the other tests hold to statsmodels, R and NIST.
"""

import re
from collections.abc import Callable
from itertools import combinations, product
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest
from references import close, folds_equal_refits, label_splits

import lsqformula as lsq
from lsqformula.estimators.combinations import REFUSALS, Part

pytestmark = pytest.mark.filterwarnings("ignore::lsqformula.LsqWarning")
ROWS = 96


class Model(NamedTuple):
    """`formula` has a place for one more column. Iterations stop short of the last digits."""

    formula: str
    options: dict = {}  # noqa: RUF012
    linear: bool = False  # whether θ is linear in the response
    learns: bool = False  # whether its columns or penalty depend on the number of rows
    tolerance: float = 1e-7
    draw: Callable | None = None  # a family's responses, from a generator and their means

    def rows(self, data):
        if self.draw is None:
            return data
        mean = np.exp(0.3 * data["x"] + 0.1 * data["z"])
        return data.assign(y=self.draw(np.random.default_rng(1), mean) * 1.0)

    def text(self, more="u"):
        if "start" in self.options and " + " in more:
            more = more.replace(" + ", " + extra * ")
        return self.formula.format(more)

    def given(self, more="u", **options):
        own = dict(self.options)
        if "start" in own and " + " in more:
            own["start"] = own["start"] | {"extra": 0.0}
        return own | options

    def fit(self, data, more="u", **options):
        return lsq.fit(self.text(more), data, **self.given(more, **options))


def family(name, draw):
    return Model("y ~ x + z + {}", {"family": name}, tolerance=1e-6, draw=draw)


PLAIN = "y ~ x + g + {}"
MODELS = {
    "least squares": Model(PLAIN, linear=True),
    "`poly`, `bs`, `cut`": Model(
        "y ~ poly(x, 2) + bs(z, df=4) + cut(w, 2) + {}", linear=True, learns=True
    ),
    "`lump`, `i`": Model("y ~ lump(g, min_count=3) + i(firm, x, ref=2) + {}", linear=True),
    "`ridge=`": Model(PLAIN, {"ridge": 3}),
    "`lasso=`": Model(PLAIN, {"lasso": 4}),
    "`constraints=` with `=`": Model(PLAIN, {"constraints": "x + Intercept = 3"}),
    "`constraints=` with `>=`": Model(PLAIN, {"constraints": "x >= 2.5"}),
    "Huber": Model(PLAIN, {"loss": "huber"}, learns=True),
    "binomial": family("binomial", lambda random, mean: random.binomial(1, mean / (1 + mean))),
    "Poisson": family("poisson", lambda random, mean: random.poisson(3 * mean)),
    "negative binomial": family(
        "negative_binomial", lambda random, mean: random.negative_binomial(2, 1 / (1 + 2 * mean))
    ),
    "gamma": family("gamma", lambda random, mean: random.gamma(4, mean)),
    "quantile": Model("y ~ x + z + {}", {"loss": lsq.quantile(0.7123)}),
    '`"max"`': Model("y ~ x + z + {}", {"loss": "max"}),
    "`svr`": Model("y ~ x + z + {}", {"loss": lsq.svr(C=0.7123)}, tolerance=1e-6),
    "`s`": Model("y ~ s(z) + x + {}", learns=True, tolerance=1e-4),
    "`shrink`": Model("y ~ shrink(firm) + x + {}", learns=True, tolerance=1e-4),
    "monotone `s`": Model(
        "y ~ s(z, k=6, monotone='decreasing') + x + {}", learns=True, tolerance=1e-4
    ),
    "random slopes": Model("y ~ x + (x | firm) + {}", learns=True, tolerance=1e-4),
    "absorbed effects": Model("y ~ x + {} | g + firm", linear=True),
    "instruments": Model("y ~ g + {} | x ~ v", linear=True),
    "`start=`": Model(
        "y ~ a * exp(b * z) + c * x + d * {}",
        {"start": {"a": 3, "b": -0.3, "c": 1, "d": 0}},
        tolerance=1e-6,
    ),
    "`errors=`": Model("y ~ x + {}", {"errors": lsq.arima(2, 0, 0)}, learns=True, tolerance=1e-5),
}


@pytest.fixture
def data():
    random = np.random.default_rng(7)
    frame = pd.DataFrame(random.normal(size=(ROWS, 3)), columns=["v", "u", "x"])
    frame = frame.assign(
        x=frame["x"] + frame["v"],
        z=random.uniform(1, 5, ROWS),
        g=random.permutation(ROWS) % 3,
        k=np.arange(ROWS) % 4,
        half=np.arange(ROWS) // (ROWS // 2),
        firm=random.permutation(ROWS) % 6,
        w=random.integers(1, 4, ROWS),
        t=np.arange(ROWS),
    )
    noise = np.convolve(random.normal(size=ROWS + 2), [0.4, 0.3, 0.2], "valid")
    signal = frame.eval("2 * x + u + 6 * exp(-0.5 * z) + 0.5 * g + 0.3 * firm")
    return frame.assign(y=signal + noise, g=frame["g"].map(dict(enumerate("abc"))))


def same(fit, reference, model, errors=True):
    assert len(fit.theta) == len(reference.theta)
    close(fit.theta, reference.theta, model.tolerance)
    close(fit.rms, reference.rms, model.tolerance)
    if errors:
        close(fit.table(), reference.table(), 10 * model.tolerance)


def weights(model, data, _):
    fit = model.fit(data.assign(w=data["w"] * 1.0, p=data["w"] * (data["k"] > 0)), weights="p")
    same(fit, model.fit(data[data["k"] > 0], weights="w"), model)
    assert not np.allclose(fit.theta, model.fit(data[data["k"] > 0]).theta)
    if not model.learns:
        expanded = data.loc[data.index.repeat(data["w"])]
        same(model.fit(data, weights="w"), model.fit(expanded), model, errors=False)


def frequencies(model, data, _):
    fit = model.fit(data, freq_weights="w")
    same(fit, model.fit(data.loc[data.index.repeat(data["w"])]), model)


def sampling_weights(model, data, _):
    fit = model.fit(data, sampling_weights="w")
    same(fit, model.fit(data, weights="w"), model, errors=False)
    same(model.fit(data.assign(w=100 * data["w"]), sampling_weights="w"), fit, model)


def folds(model, data, _):
    if "errors" in model.options:  # whose test rows are predicted from the rows before them
        fit = model.fit(data, cv=lsq.forward(2))
        close(fit.cv.theta.iloc[0], model.fit(data[: ROWS // 3]).theta, model.tolerance)
        return
    splits, options = label_splits(data["k"]), model.given()
    folds_equal_refits(data, model.text(), "k", splits, tolerance=model.tolerance, **options)


def searches(model, data, _):
    cv = lsq.forward(2) if "errors" in model.options else "k"
    table = lsq.compare([model.text(), model.text("t")], data, cv=cv, **model.given()).table
    expected = [model.fit(data, more, cv=cv).cv.rms for more in ("u", "t")]
    close(table["test_rms"], expected, model.tolerance)


def pulls(model, data):
    """How much each row's residual moves θ, where θ is linear in the response."""
    fit = model.fit(data)
    moved = [model.fit(data.assign(y=np.eye(ROWS)[i])).theta for i in range(ROWS)]
    return np.array(moved) * fit.resid.to_numpy()[:, None]


def robust(model, data, _):
    fits = [model.fit(data, cov_type="HC0"), model.fit(data, cluster="t", cov_type="CR1")]
    fits.append(model.fit(data, cov_type="HAC", maxlags=1))
    plain = model.fit(data)
    for fit in fits:
        same(fit, plain, model, errors=False)
        assert np.isfinite(fit.bse).all() and not np.allclose(fit.bse, plain.bse)
    if model.linear:
        pull = pulls(model, data)
        close(fits[0].bse ** 2, (pull**2).sum(axis=0), 1e-6)
        close(fits[1].bse ** 2, (pull**2).sum(axis=0) * ROWS / plain.df_resid, 1e-6)
        serial = (pull**2).sum(axis=0) + (pull[1:] * pull[:-1]).sum(axis=0)
        as_in_fixest = ROWS / plain.df_resid if "|" in model.formula else 1
        close(fits[2].bse ** 2, serial * as_in_fixest, 1e-6)


def bootstrap(model, data, _):
    fit, random = model.fit(data, cov_type="bootstrap"), np.random.default_rng(0)
    same(fit, model.fit(data), model, errors=False)
    draws = (data.iloc[random.integers(ROWS, size=ROWS)] for _ in range(25))
    spread = np.std([model.fit(draw).theta.iloc[-1] for draw in draws])
    assert 0.6 < fit.bse.iloc[-1] / spread < 1.6


def missing(model, data, _):
    holes = data.assign(u=data["u"].mask(data["t"] < 5))
    same(model.fit(holes), model.fit(data[5:]), model)


def imputed(model, data, _):
    holes = data["u"].mask(data["t"] % 7 == 0)
    filled = data.assign(u=holes.fillna(holes.median()), lacks=holes.isna() * 1.0)
    fit = model.fit(data.assign(u=holes), missing="impute")
    close(fit.fittedvalues, model.fit(filled, "u + lacks").fittedvalues, 10 * model.tolerance)


def aliased(model, data, _):
    fit = model.fit(data.assign(nothing=0.0), "u + nothing")
    close(fit.fittedvalues, model.fit(data).fittedvalues, 10 * model.tolerance)
    assert fit.aliased == ["nothing"] or fit.theta["nothing"] == 0


def groups(model, data, _):
    fits = lsq.fit_by("half", model.text(), data, **model.given())
    for key, part in data.groupby("half"):
        alone = model.fit(part)
        close(fits.theta.loc[key].dropna(), alone.theta.dropna(), model.tolerance)
        close(fits.rms[key], alone.rms, model.tolerance)
        close(fits.predict(data).loc[part.index], alone.predict(part), 10 * model.tolerance)


def lags(model, data, _):
    fit = model.fit(data.sample(frac=1, random_state=0), "lag(u, 2)", time="t")
    same(fit, model.fit(data.assign(before=data["u"].shift(2))[2:], "before"), model)


def forecasts(model, data, _):
    fit = model.fit(data[:-1], "u" if "errors" in model.options else "lag(y)", time="t")
    ahead = fit.forecast(1, data[-1:].drop(columns="y"))["prediction"]
    close(ahead, fit.predict(data)[-1:], model.tolerance)


def awkward(data):
    """The rows in partitions that are unlike each other, with all of them as one frame.

    Levels, gaps and extremes come late. No row of the first or the fourth partition is usable, and
    the first has no value of x at all.
    """
    data = data.sort_values(["g", "firm"], ignore_index=True)
    part = data.index // 12
    data["y"] = data["y"].mask(part == 3)
    data["x"] = data["x"].mask(part == 0)
    data.loc[88:89, "u"] = np.nan
    data.loc[93, ["u", "z", "w"]] = 30.0, 9.0, 7
    return data, [rows for _, rows in data.groupby(part)]


def lazy(model, data, folder):
    import dask.dataframe as dd
    import polars as pl

    data, parts = awkward(data)
    for number, part in enumerate(parts):
        part.to_parquet(folder / f"{number}.parquet")
    sources = [lambda: parts, lambda: parts[1:] + parts[:1], folder, pl.from_pandas(data).lazy()]
    fits = [model.fit(source) for source in (*sources, dd.from_pandas(data, len(parts)))]
    expected = model.fit(data)
    for fit in fits:
        same(fit, expected, model)
    close(fit.resid.compute(), expected.resid, 100 * model.tolerance)
    for options in {"cv": lsq.forward(2)}, {"missing": "impute"}:
        if "start" not in model.options or "missing" not in options:
            fit, expected = (model.fit(source, **options) for source in (folder, data))
            same(fit, expected, model)
            close(fit.cv.rms if fit.cv else 0, expected.cv.rms if fit.cv else 0, model.tolerance)


def saved(model, data, folder):
    fit = model.fit(data, cv=lsq.forward(2))
    fit.save(folder / "model.json")
    loaded = lsq.load(folder / "model.json")
    close(loaded.table(), fit.table(), 1e-13)
    close(loaded.predict(data), fit.predict(data), 1e-13)
    assert str(loaded.summary()) == str(fit.summary())


# Each check, under its column of the table, with what a refusal must name.
CHECKS = {
    "`weights`": (weights, "weights"),
    "`freq_weights`": (frequencies, "freq_weights"),
    "`sampling_weights`": (sampling_weights, "sampling_weights"),
    "`cv`": (folds, "cv"),
    "`compare`": (searches, "choice by test error"),
    "Robust errors": (robust, "cov_type|cluster"),
    "Bootstrap": (bootstrap, "bootstrap"),
    "Missing rows": (missing, "missing"),
    "Impute": (imputed, "impute"),
    "Aliased": (aliased, "nothing|extra"),
    "`fit_by`": (groups, "fit_by"),
    "Lags": (lags, "lag"),
    "`forecast`": (forecasts, "forecast|lag"),
    "Lazy sources": (lazy, "lazy|in memory"),
    "Save": (saved, "save"),
}


def manual_tables():
    """The cells of each table on the manual's page."""
    text = (Path(__file__).parents[2] / "docs/combinations.md").read_text("utf-8")
    tables = re.findall(r"(?:^\|.*\n)+", text, re.M)
    return [[re.split(r" *\| *", line)[1:-1] for line in table.splitlines()] for table in tables]


def documented():
    """The manual's table, as whether each model combines with each option."""
    head, _, *lines = manual_tables()[0]
    return {
        (name, column): cell == "yes"
        for name, *cells in lines
        for column, cell in zip(head[1:], cells)
    }


@pytest.mark.parametrize("option", CHECKS)
@pytest.mark.parametrize("name", MODELS)
def test_each_combination_is_right_or_refused_by_name(name, option, data, tmp_path):
    check, named = CHECKS[option]
    data = MODELS[name].rows(data)
    if documented()[name, option]:
        check(MODELS[name], data, tmp_path)
    else:
        with pytest.raises(lsq.LsqError, match=named):
            check(MODELS[name], data, tmp_path)


REFUSED = {frozenset(pair) for first, second, _ in REFUSALS for pair in product(first, second)}
# How a call asks for each kind of model: its options, and what it adds to the formula.
KINDS = {
    Part.RIDGE: ({"ridge": 3}, ""),
    Part.RIDGE_BY_CV: ({"ridge": "cv"}, ""),
    Part.LASSO: ({"lasso": 4}, ""),
    Part.PENALTY_OPTION: ({"standardize": True}, ""),
    Part.EQUALITY: ({"constraints": "x = 2"}, ""),
    Part.INEQUALITY: ({"constraints": "x >= 2.5"}, ""),
    Part.LOSS: ({"loss": "huber"}, ""),
    Part.FAMILY: ({"family": "poisson"}, ""),
    Part.QUANTILE: ({"loss": "absolute"}, ""),
    Part.MINIMAX: ({"loss": "max"}, ""),
    Part.SUPPORT_VECTORS: ({"loss": lsq.svr()}, ""),
    Part.REML: ({}, " + s(z) + shrink(firm)"),
    Part.EFFECTS: ({}, " | g"),
    Part.INSTRUMENTS: ({}, " | u ~ v"),
    Part.CURVE: ({"start": {"x": 1.0}}, ""),
    Part.ARIMA: ({"errors": lsq.arima(1, 0, 0)}, ""),
}


def test_the_manuals_table_of_options_is_the_codes():
    parts = {part.value: [part] for part in Part}
    parts["`sampling_weights`"] = [Part.SAMPLING_WEIGHTS, Part.WEIGHTS]
    parts["Robust errors"] = [Part.HC_ERRORS, Part.DEPENDENT_ERRORS]
    parts["`s`"] = parts["`shrink`"] = parts["monotone `s`"] = parts["random slopes"] = [Part.REML]
    parts |= {name: [Part.FAMILY] for name, model in MODELS.items() if model.draw}
    for (name, option), combines in documented().items():
        pairs = product(parts.get(name, []), parts.get(option, []))
        refused = any(frozenset(pair) in REFUSED for pair in pairs)
        # A curve's parameter that the data cannot determine is a fault of the data.
        assert combines != refused or (name, option) == ("`start=`", "Aliased")


def test_the_manuals_table_of_pairs_is_the_codes():
    listed = {
        frozenset((Part(first), Part(second)))
        for first, others in manual_tables()[2][2:]
        for second in others.split("; ")
    }
    assert listed == {pair for pair in REFUSED if pair <= KINDS.keys()}


@pytest.mark.parametrize(
    "pair", list(combinations(KINDS, 2)), ids=lambda p: f"{p[0].name}-{p[1].name}"
)
def test_each_pair_of_models_is_fitted_or_refused_as_the_table_says(pair, data):
    (first, one), (second, other) = map(KINDS.get, pair)
    options, formula = first | second, f"y ~ x{one}{other}"
    if Part.FAMILY in pair:
        data = data.assign(y=np.exp(data["y"]))
    if Part.CURVE in pair:
        data, formula = data.rename(columns={"x": "p"}), formula.replace("~ x", "~ x * p")
    if frozenset(pair) in REFUSED:
        with pytest.raises(lsq.LsqError, match="does not combine|With start=|outermost call"):
            lsq.fit(formula, data, **options)
    else:
        fit = lsq.fit(formula, data, **options)
        close(fit.rms, np.sqrt(((data["y"] - fit.predict(data)) ** 2).mean()), 0.02)
        assert fit.theta["x"] > 1


TERMS = """
    C(firm); x:g; i(firm, ref=0); i(g, x); lump(firm, 14); interaction(g, k); relevel(g, 'c')
    C(g, contr.sum); ordered(firm); C(g, levels=['b', 'c', 'a']); hashed(firm, 4); toupper(g)
    shrink(g); x:shrink(g); shrink(firm) + shrink(g); shrink(interaction(g, k)); shrink(t > 70)
    s(z); s(x, by=g); s(x, z, k=9); s(z, by=u); s(z, period=2, k=5); shrink_slopes(u, z)
    poly(u, 3); poly(z, 3, raw=TRUE); poly(z, u, degree=2); bs(z, df=5); ns(u, df=3); cr(z, df=4)
    cc(z, df=4); scale(u); cut(z, 3); I(z > median(z)); I(u / max(u)); I(g == 'c'); hinge(z, 6)
    is.na(u); u.fillna(0); ifelse(z > 3, g, 'none'); C(round(z)); offset(z); C(day.dt.month); s(day)
"""


@pytest.mark.parametrize("missing", ["drop", "impute"])
@pytest.mark.parametrize("term", re.split(r"[;\n] +", TERMS.strip()))
def test_each_term_learns_from_all_of_an_awkward_source(term, missing, data):
    data, parts = awkward(data)
    for rows in data, *parts:
        rows["day"] = pd.Timestamp("2024-01-01") + pd.to_timedelta(rows.index, "D")
    options = {"missing": missing, "cv": 3}
    fit, expected = (lsq.fit(f"y ~ x + {term}", d, **options) for d in (lambda: parts, data))
    assert list(fit.theta.index) == list(expected.theta.index)
    close(fit.fittedvalues.compute(), expected.fittedvalues, 1e-4)
    close([fit.rms, fit.cv.rms], [expected.rms, expected.cv.rms], 1e-4)


def test_searches_groups_and_questions_on_an_awkward_source(data):
    data, parts = awkward(data)
    formula = "y ~ x + u + shrink(g) + shrink(firm)"
    for ask in [
        lambda source: lsq.auto("y ~ x + u + z + g + firm", source).theta,
        lambda source: lsq.select(formula, source).table["test_rms"],
        lambda source: lsq.fit_by("k", formula, source).rms,
        lambda source: lsq.fit("y + v ~ x + shrink(g)", source).theta,
        lambda source: lsq.fit("y ~ x * g", source, missing="impute").slopes("x"),
    ]:
        close(ask(lambda: parts), ask(data), 1e-4)


def test_the_folds_of_auto_are_the_same_rows_on_dask(data):
    import dask.dataframe as dd

    data, parts = awkward(data)
    sources = dd.from_pandas(data, len(parts)), data
    found, expected = (lsq.auto("y ~ x + g", source, cv=2).cv for source in sources)
    close(found.table, expected.table, 1e-4)
    close(found.predictions.compute(), expected.predictions, 1e-4)


def test_the_table_has_no_other_cells():
    assert documented().keys() == {(name, option) for name in MODELS for option in CHECKS}
