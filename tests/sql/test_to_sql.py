"""`to_sql` is run in real databases and compared with `predict`."""

import os
import shutil
import sqlite3
import subprocess
import tempfile
from contextlib import closing, contextmanager
from unittest import mock

import duckdb
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import lsqformula as lsq
from lsqformula.report import sql

pytest.importorskip("sqlglot")
ODD = "a\"b'; --{0}"


def sample(n, seed, reach):
    rng = np.random.default_rng(seed)
    x, z = rng.uniform(-reach, reach, (2, n))
    frame = pd.DataFrame({"x": x, "z": z, ODD: rng.normal(size=n)})
    frame["g"] = rng.choice(["it's", "back\\", '"; --', "rare"], n, p=[0.4, 0.3, 0.25, 0.05])
    frame["k"] = rng.integers(1, 4, n)
    frame["b"] = rng.random(n) < 0.5
    frame["t"] = pd.Timestamp("2020") + pd.to_timedelta(rng.integers(0, 10**8, n), unit="s")
    frame["y"] = np.sin(2 * x) + x * z + frame["k"] * (1 + x) + rng.normal(size=n)
    frame["y"] += frame["g"].str.len()
    frame["yes"] = (rng.random(n) < 0.5).astype(int)
    frame["day"] = frame["t"].astype(str).str[:10]
    frame["end"] = frame["t"] + pd.to_timedelta(rng.integers(0, 40, n), unit="D")
    frame["utc"] = frame["t"].dt.tz_localize("UTC")
    frame["id"] = 2**60 + rng.integers(0, 600, n)  # which a double would round
    frame["dose"] = rng.choice(np.float32([0.1, 0.2]), n)
    frame["y"] += frame["id"] % 3 * (1 + x) + 5 * frame["dose"]
    frame.loc[:4, "z"] = np.nan
    frame.loc[3:8, "g"] = None
    frame.loc[7:9, "end"] = pd.NaT
    return frame


def with_times(frame):
    """Add the columns that SQLite has no type for."""
    return frame.assign(
        local=frame["utc"].dt.tz_convert("America/New_York"), wait=frame["end"] - frame["t"]
    )


TRAIN, NEW = with_times(sample(300, 0, 2)), with_times(sample(60, 1, 3))
NEW.loc[20:22, "g"] = "new"
NEW.loc[30:34, "x"] = [-1, 0, 1, 2, -2]  # the edges of intervals
TYPES = dict.fromkeys(NEW, "FLOAT8") | {"g": "TEXT", "day": "TEXT", "k": "INTEGER", "id": "BIGINT"}
TYPES |= {"b": "BOOLEAN", "t": "TIMESTAMP", "end": "TIMESTAMP", "dose": "REAL", "wait": "INTERVAL"}
TYPES |= {"utc": "TIMESTAMPTZ", "local": "TIMESTAMPTZ"}


@contextmanager
def postgres():
    """Start a server that listens only on a socket in its own folder."""
    psycopg = pytest.importorskip("psycopg")
    if not (shutil.which("initdb") and shutil.which("pg_ctl")):
        pytest.skip("PostgreSQL's programs are not on the PATH")
    user = "nobody" if os.geteuid() == 0 else None  # it does not run as root
    with tempfile.TemporaryDirectory() as folder:
        if user:
            shutil.chown(folder, user)

        def run(*command):
            subprocess.run([*command, "-D", f"{folder}/data"], check=True, user=user, cwd=folder)

        run("initdb", "-A", "trust", "-U", "test", "-E", "UTF8", "--no-locale", "--no-sync")
        run("pg_ctl", "start", "-l", f"{folder}/log", "-o", f"-k {folder} -h '' -c jit=off")
        try:
            yield psycopg.connect(host=folder, user="test", dbname="postgres", autocommit=True)
        finally:
            run("pg_ctl", "stop", "-m", "immediate")


@contextmanager
def connected(dialect):
    if dialect == "postgres":
        with postgres() as connection, closing(connection):
            yield connection
    else:
        with closing((duckdb if dialect == "duckdb" else sqlite3).connect(":memory:")) as own:
            yield own


@pytest.fixture(scope="module", params=["duckdb", "sqlite", "postgres"])
def run(request):
    """Return a function that gives a fit's predictions for NEW, from a database."""
    dialect = request.param
    columns = ", ".join('"' + name.replace('"', '""') + f'" {kind}' for name, kind in TYPES.items())
    marks = ", ".join(["%s" if dialect == "postgres" else "?"] * (len(TYPES) + 1))
    rows = NEW.astype(dict.fromkeys(["t", "end", "utc", "local", "wait"], str))
    rows = rows.astype(object).where(NEW.notna(), None)
    with connected(dialect) as connection:
        connection.execute(f"CREATE TABLE cases (n INTEGER, {columns})")
        for row in rows.itertuples(name=None):
            connection.execute(f"INSERT INTO cases VALUES ({marks})", row)

        def predictions(fit, **options):
            query = f"SELECT {fit.to_sql(dialect, **options)} FROM cases ORDER BY n"
            return np.array(connection.execute(query).fetchall(), float)[:, 0]

        predictions.dialect = dialect
        yield predictions


def check(run, fit, unseen="nan", **options):
    """Compare the database with `predict`, NULLs included, and return the predictions."""
    expected = fit.predict(NEW, unseen=unseen, **options)
    np.testing.assert_allclose(run(fit, **options), expected, rtol=1e-9, atol=1e-9)
    return expected


@pytest.mark.parametrize(
    ("formula", "options"),
    [
        (f"y ~ x * g + b + C(k, Sum) + `{ODD}`", {}),
        ("y ~ 0 + scale(x) + I(k / 2) + I(x % 2) + log(k):z + offset(sqrt(k))", {}),
        ("y ~ ifelse((x > 0) | (z > 0), x, 1) + clip(z, -1, 1) + asinh(x) + I(g == 'rare')", {}),
        ("y ~ s(x) + ss(z)", {}),
        ("y ~ s(x, z)", {}),
        ("y ~ s(x, by=C(k)) + ss(z, period=3)", {}),
        ("y ~ bs(x, df=5) + ns(z, 3):C(k)", {}),
        ("y ~ poly(x, 3) + poly(z, 2, raw=True)", {}),
        ("y ~ cr(z, df=4) + hinge(x, 0, 1) + hinge(k, 2)", {}),
        ("y ~ lump(g, 2) + z", {}),
        ("y ~ x + shrink(g) + (1 + x | k)", {}),
        ("y ~ x | g + k", {}),
        ("y ~ shrink_slopes(x, z) + shrink(interaction(g, (k + 1) // 2))", {}),
        ("y ~ ss(as_date(day)) + as_date(day).dt.month", {}),
        ("y ~ z + g", {"missing": "impute"}),
        ("y ~ t + C(t.dt.weekday) + t.dt.quarter + t.dt.hour + t.dt.dayofyear", {}),
        ("yes ~ x + g", {"family": "binomial"}),
        ("yes ~ x", {"family": "binomial", "link": "cloglog"}),
        ("k ~ x + offset(z / 9) | g", {"family": "poisson"}),
        ("yes ~ I(x * 9) + g + offset(z * 14)", {"family": "binomial", "link": "probit"}),
        ("y ~ cut(x, c(-3, -1, 0, 2), include.lowest=TRUE) + cut(z, 3, right=FALSE)", {}),
        ("y ~ cut(x, c(-3, 1, 3), right=FALSE, labels=FALSE) + cut(x, c(-Inf, 0, Inf)):z", {}),
        ("y ~ cut(x, c(-2, 0, 2), right=FALSE, include.lowest=TRUE)", {}),
        ("y ~ cc(x, df=4) + pnorm(z) + trunc(x) + sign(z) + expm1(x) + atan(z) + plogis(x)", {}),
        ("y ~ I(g %in% c('rare', 'a')) + k.isin([1, 3]) + ifelse(x > 0, 'up', 'down')", {}),
        ("y ~ fillna(g, 'none') + C(dose) + C(t.dt.date > '2021-06-01')", {}),
        ("y ~ I((end - t).dt.days) + I(t > '2021-03-01') + t.dt.second + utc + utc.dt.hour", {}),
        ("y ~ ss(end) + end.dt.month + end.dt.weekday", {"missing": "impute"}),
        ("y ~ a * exp(r * x)", {"start": {"a": 9, "r": 0.1}}),
        ("y ~ x + z", {"loss": "huber"}),
        ("y ~ x + z + g", {"lasso": 0.01}),
    ],
)
def test_a_database_gives_what_predict_gives(run, formula, options, tmp_path):
    fit = lsq.fit(formula, TRAIN, **options)
    assert check(run, fit, None if "shrink" in formula else "nan").notna().sum() > 30
    if run.dialect == "duckdb":
        fit.save(tmp_path / "fit.json")
        assert lsq.load(tmp_path / "fit.json").to_sql() == fit.to_sql()


NO_CELL = TRAIN[(TRAIN["k"] != 2) | TRAIN["b"]]
APART = TRAIN[(TRAIN["k"] == 1) == (TRAIN["g"] == "it's")]


@pytest.mark.filterwarnings("ignore::lsqformula.LsqWarning")
@pytest.mark.parametrize(
    ("formula", "rows", "options"),
    [
        ("y ~ C(k) * b + x", NO_CELL, {}),
        ("y ~ C(k, Sum) * b", NO_CELL, {}),
        ("y ~ bs(x, df=4):C(k):C(b)", NO_CELL, {}),
        ("yes ~ C(k) * b", NO_CELL, {"family": "binomial"}),
        ("y ~ I(x > 0) + b + s(z)", TRAIN.assign(b=TRAIN["x"] > 0), {}),
        ("y ~ t + ifelse(b, end, t) + x", TRAIN.assign(end=TRAIN["t"]), {}),
        ("y ~ x + b | k", TRAIN.assign(b=TRAIN["k"] == 1), {}),
        ("y ~ x + C(k) + g", APART, {}),
        ("y ~ x | k + g", APART, {}),
        ("y ~ x + C(k)", TRAIN[TRAIN["k"] == 1], {}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_row_that_the_fit_does_not_determine_is_null(run, formula, rows, options, tmp_path):
    lsq.fit(formula, rows, **options).save(tmp_path / "fit.json")
    fit = lsq.load(tmp_path / "fit.json")
    blank = check(run, fit).isna()
    assert 0 < blank.sum() < 50
    assert fit.predict(NEW, unseen="mean")[blank].notna().any()


@pytest.fixture(scope="module")
def many_groups():
    rows = sample(2_500, 2, 2)
    rows = rows[rows["id"] % 10 > 0]
    formulas = "x + C(id)", "x + shrink(id)", "x + (x | id)", "x + (1 | id/k)"
    return [lsq.fit(f"y ~ {formula}", rows) for formula in formulas]


def test_groups_that_are_too_many_for_columns(run, many_groups):
    fixed, *shrunken = many_groups
    assert all(fit._model.estimate.design.absorbed_levels > 500 for fit in many_groups)
    assert 0 < check(run, fixed).isna().sum() < 20
    for fit in shrunken:
        assert check(run, fit, None).notna().all()


def test_named_zones_and_spans_need_a_database_that_has_them(run):
    for term, reason in (("local.dt.hour + local.dt.weekday", "New_York"), ("wait", "span")):
        fit = lsq.fit(f"y ~ {term}", TRAIN)
        if run.dialect == "sqlite":
            with pytest.raises(lsq.UnavailableError, match=reason):
                run(fit)
        else:
            check(run, fit)


@pytest.fixture(scope="module")
def automatic():
    rows = TRAIN.assign(
        y=TRAIN["y"] + (TRAIN["end"].dt.day_of_week == 2) * 9 + TRAIN["utc"].dt.hour
    )
    floored = TRAIN.assign(y=np.maximum(TRAIN["x"] + TRAIN["z"] + 0.5, 0))
    return [
        lsq.auto("y ~ x + z + k + g + b + dose + end + utc", rows),
        lsq.auto("I(y > 9) ~ x + z + g + day", TRAIN),
        lsq.auto("y ~ x + z + offset(x + z)", floored, family="gaussian"),
    ]


def test_the_formulas_that_auto_writes(run, automatic):
    *_, floored = (check(run, fit, None) for fit in automatic)
    assert floored.min() == 0 < floored.max()
    with mock.patch.object(sql, "_LONG", 0):
        check(run, automatic[-1], None)


NUMBERS = st.sampled_from(["x", "z", "k", "t", "log(k)", "abs(x)", "I(x * z)", "asinh(z / 0.1)"])
CURVES = st.builds(
    str.format,
    st.sampled_from(["{}", "scale({})", "poly({}, 2)", "bs({}, degree=2)", "ns({}, 2)"]),
    NUMBERS,
)
LEVELS = st.sampled_from(["g", "b", "C(k)", "C(g, Sum)", "lump(g, 20)", "cut(z, 3)", "C(dose)"])
TERMS = st.lists(CURVES | LEVELS, min_size=1, max_size=2, unique=True).map(":".join)


@pytest.mark.filterwarnings("ignore::lsqformula.LsqWarning")
@settings(max_examples=20)
@given(st.lists(TERMS, min_size=1, max_size=3), st.sampled_from(["drop", "impute"]), st.booleans())
def test_any_formula(run, terms, missing, as_if_long):
    fit = lsq.fit(f"y ~ {' + '.join(terms)}", TRAIN, missing=missing)
    with mock.patch.object(sql, "_LONG", 0 if as_if_long else sql._LONG):
        check(run, fit)


@pytest.mark.parametrize("dtype", [object, "boolean"])
def test_true_and_false_beside_a_blank(run, dtype):
    rows = TRAIN.assign(y=TRAIN["y"] + 3 * TRAIN["b"], b=TRAIN["b"].astype(dtype))
    rows.loc[0, "b"] = None
    assert check(run, rows.lsq.fit("y ~ x + shrink(b)", missing="impute"), None).notna().all()


def test_what_has_no_sql_is_refused_by_name():
    timed = TRAIN.assign(n=range(300))
    for formula, options, message in (
        ("y ~ lag(x)", {"time": "n"}, r"In the term lag\(x\)"),
        ("y ~ x", {"time": "n", "errors": lsq.arima(1, 0, 0, method="css")}, "errors="),
        ("y ~ I(dose > 0.1)", {}, "float32"),
    ):
        with pytest.raises(lsq.UnavailableError, match=message):
            lsq.fit(formula, timed, **options).to_sql()
    with pytest.raises(lsq.OptionError, match="dialect"):
        lsq.fit("y ~ x", TRAIN).to_sql("oracle")


@pytest.mark.parametrize("response", ["log(y + 9)", "log1p(x / k)", "sqrt(y + 9)", "y"])
@pytest.mark.parametrize("original", [True, "mean"])
def test_the_response_on_its_original_scale(run, response, original):
    rows = TRAIN.assign(x=TRAIN["x"].abs())
    fit = lsq.fit(f"{response} ~ z + g", rows)
    assert check(run, fit, original=original).notna().sum() > 40


@pytest.mark.parametrize("spell", [str.upper, " {}".format])
def test_a_respelt_level_of_shrink_is_null_where_predict_refuses_it(run, spell):
    rows = TRAIN.assign(g=TRAIN["g"].replace("rare", spell("rare")).replace("back\\", "x"))
    fit = rows.lsq.fit("y ~ x + shrink(g)", missing="impute")
    with pytest.raises(lsq.DataError, match="Spell it that way"):
        fit.predict(NEW)
    expected = fit.predict(NEW, unseen="mean").mask(NEW["g"] == "rare")
    np.testing.assert_allclose(run(fit), expected, rtol=1e-9)
