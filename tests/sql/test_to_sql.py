"""`to_sql` is run in real databases and compared with `predict`."""

import os
import shutil
import sqlite3
import subprocess
import tempfile
from contextlib import closing, contextmanager

import duckdb
import numpy as np
import pandas as pd
import pytest

import lsqformula as lsq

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
    frame.loc[:4, "z"] = np.nan
    frame.loc[3:8, "g"] = None
    return frame


TRAIN, NEW = sample(300, 0, 2), sample(60, 1, 3)
NEW.loc[20:22, "g"] = "new"
TYPES = ["FLOAT8"] * 3 + ["TEXT", "INTEGER", "BOOLEAN", "TIMESTAMP", "FLOAT8", "INTEGER", "TEXT"]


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
    names = ['"' + name.replace('"', '""') + '"' for name in NEW]
    columns = ", ".join(f"{name} {kind}" for name, kind in zip(names, TYPES))
    marks = ", ".join(["%s" if dialect == "postgres" else "?"] * (len(names) + 1))
    rows = NEW.assign(t=NEW["t"].astype(str)).astype(object).where(NEW.notna(), None)
    with connected(dialect) as connection:
        connection.execute(f"CREATE TABLE cases (id INTEGER, {columns})")
        for row in rows.itertuples(name=None):
            connection.execute(f"INSERT INTO cases VALUES ({marks})", row)

        def predictions(fit):
            found = connection.execute(f"SELECT {fit.to_sql(dialect)} FROM cases ORDER BY id")
            return np.array(found.fetchall(), float)[:, 0]

        yield predictions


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
        ("y ~ x + z", {"loss": "huber"}),
        ("y ~ x + z + g", {"lasso": 0.01}),
    ],
)
def test_a_database_gives_what_predict_gives(run, formula, options, tmp_path):
    fit = lsq.fit(formula, TRAIN, **options)
    rule = None if "shrink" in formula else "nan"
    expected = fit.predict(NEW, unseen=rule)
    assert expected.notna().sum() > 40
    np.testing.assert_allclose(run(fit), expected, rtol=1e-9, atol=1e-9)
    fit.save(tmp_path / "fit.json")
    assert lsq.load(tmp_path / "fit.json").to_sql() == fit.to_sql()


def test_a_formula_that_auto_wrote(run):
    fit = lsq.auto("y ~ x + z + k", TRAIN, cv=2)
    np.testing.assert_allclose(run(fit), fit.predict(NEW), rtol=1e-9, atol=1e-9)


def test_what_has_no_sql_is_refused_by_name():
    with pytest.raises(lsq.UnavailableError, match=r"In the term lag\(x\)"):
        lsq.fit("y ~ lag(x)", TRAIN.assign(n=range(300)), time="n").to_sql()
    with pytest.raises(lsq.UnavailableError, match="probit"):
        lsq.fit("yes ~ x", TRAIN, family="binomial", link="probit").to_sql()
    with pytest.raises(lsq.OptionError, match="dialect"):
        lsq.fit("y ~ x", TRAIN).to_sql("oracle")
