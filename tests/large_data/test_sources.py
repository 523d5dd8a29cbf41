import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import dask.dataframe as dd
import distributed
import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset
import pytest
from references import close, same_fit
from threadpoolctl import threadpool_info, threadpool_limits

import lsqformula as lsq
from lsqformula import parallel
from lsqformula.data import progress, quantiles

CUTS = [0, 0, 90, 90, 91, 260, 400]
KINDS = ["polars", "arrow", "scan", "dataset", "file", "folder", "glob", "function", "dask"]
KINDS += ["duckdb"]
LEARNED = (
    "y ~ g + C(k) + scale(x) + poly(z, 3) + bs(w, df=5) + cr(firm, df=4, constraints='center')"
)


@pytest.fixture
def data(frame):
    frame.loc[380:, "g"] = "A late level"
    frame.loc[:95, "w"] = frame["w"].where(frame.index > 40)
    frame.loc[::11, "x"] = np.nan
    return frame.astype({"g": object})


def parts(data):
    return [data[a:b] for a, b in pairwise(CUTS)]


def source_of(kind, data, folder):
    for i, part in enumerate(parts(data)):
        part.to_parquet(
            folder / f"part.{i + 7}.parquet",
            row_group_size=50,
            schema=pa.Schema.from_pandas(data, preserve_index=False),
            index=False,
        )
    files = [str(folder / f"part.{i + 7}.parquet") for i in range(6)]
    data.to_parquet(folder / "_whole", row_group_size=70)
    return {
        "polars": lambda: pl.from_pandas(data),
        "arrow": lambda: pa.Table.from_pandas(data),
        "scan": lambda: pl.scan_parquet(files),
        "dataset": lambda: pyarrow.dataset.dataset(files),
        "duckdb": lambda: duckdb.connect().read_parquet(files),
        "file": lambda: folder / "_whole",
        "folder": lambda: folder,
        "glob": lambda: str(folder / "part.*.parquet"),
        "function": lambda: lambda: iter(parts(data)),
        "dask": lambda: dd.from_map(lambda part: part, parts(data), meta=data[:0]),
    }[kind]()


def computed(rows):
    return rows.compute() if hasattr(rows, "compute") else rows


MODELS = {
    "plain": ("y ~ x + g", {"cv": 5, "weights": "w"}),
    "learned": (LEARNED, {"cv": "h", "cluster": ["firm", "many"]}),
    "ill-conditioned": (
        "y ~ x + I(x + 1e-9 * z) + C(many)",
        {"cov_type": "HAC", "maxlags": 3, "cv": lsq.forward(2)},
    ),
}


# A glob differs from its folder only in how the files are found, which one model shows.
@pytest.mark.parametrize(
    ("model", "kind"),
    [(model, kind) for model in MODELS for kind in KINDS if kind != "glob" or model == "plain"],
)
def test_every_source_gives_the_same_fit(data, kind, model, tmp_path, monkeypatch):
    formula, options = MODELS[model]
    monkeypatch.setattr(quantiles, "_THINNING", 4)
    source = source_of(kind, data, tmp_path)
    fit, expected = lsq.fit(formula, source, **options), data.lsq.fit(formula, **options)
    same_fit(fit, expected)
    assert str(fit.summary()).splitlines()[2] == str(expected.summary()).splitlines()[2]
    assert isinstance(fit.resid, pd.Series) == (kind in ("polars", "arrow"))
    close(computed(fit.resid), expected.resid, 1e-6)
    close(computed(fit.cv.predictions), expected.cv.predictions, 1e-6)
    close(
        computed(expected.predict(source, interval="confidence")),
        expected.predict(data, interval="confidence"),
        1e-6,
    )


@pytest.mark.filterwarnings("ignore:Aliased")
@pytest.mark.parametrize("kind", ["polars", "scan", "folder", "function", "dask"])
def test_choosing_and_groups(data, kind, tmp_path):
    source = source_of(kind, data, tmp_path)
    for call in (
        lambda d: lsq.compare(["y ~ x", "y ~ g + ns(z, df=3)"], d, cv=2),
        lambda d: lsq.tune("y ~ poly(x, d)", {"d": [1, 2]}, d),
    ):
        close(call(source).table, call(data).table)
    for formula in ("y ~ x + h", "y ~ center(x)"):
        fits, expected = (
            lsq.fit_by(["g", "k"], formula, source),
            data.lsq.fit_by(["g", "k"], formula),
        )
        close(fits.theta, expected.theta)
        same_fit(fits["b", 2], expected["b", 2])


def test_accessors_in_either_import_order():
    for imports in ("lsqformula, polars, dask.dataframe", "polars, dask.dataframe, lsqformula"):
        uses = "polars.DataFrame().lsq, polars.LazyFrame().lsq, dask.dataframe.DataFrame.lsq"
        code = f"import {imports}; {uses}"
        subprocess.run([sys.executable, "-c", code], check=True)


def test_threads_share_the_levels_of_two_way_clusters(frame, tmp_path, monkeypatch):
    monkeypatch.setenv("LSQFORMULA_THREADS", "4")
    data = pd.concat([frame] * 50, ignore_index=True)
    data = data.assign(a=data.index * 7 % 3_001 * 1e6, b=data.index % 997 * 0.5)
    for part in range(8):
        data[part::8].to_parquet(tmp_path / f"{part}.parquet")
    expected = data.lsq.fit("y ~ x", cluster=["a", "b"])
    for _ in range(3):
        same_fit(lsq.fit("y ~ x", tmp_path, cluster=["a", "b"]), expected)


def test_folders_named_by_value(data, tmp_path):
    data.to_parquet(tmp_path, partition_cols=["k", "h"])
    same_fit(lsq.fit("y ~ x + k + h", tmp_path), data.lsq.fit("y ~ x + k + h"))


def test_csv_chunks_with_a_leading_run_of_missing_text(data, tmp_path):
    data.loc[:120, "g"] = None
    data.to_csv(tmp_path / "data.csv", index=False)
    same_fit(
        lsq.fit("y ~ x + g", lambda: pd.read_csv(tmp_path / "data.csv", chunksize=50), cv=4),
        data.lsq.fit("y ~ x + g", cv=4),
    )


def test_bad_files_are_named(data, tmp_path):
    fit = lsq.fit("y ~ x", source_of("folder", data, tmp_path))
    last = tmp_path / "part.12.parquet"
    data.assign(x="text").to_parquet(last)
    with pytest.raises(lsq.DataError, match="part.12.parquet' changed"):
        fit.resid.compute()
    for source in (tmp_path, pyarrow.dataset.dataset(tmp_path)):
        with pytest.raises(lsq.DataError, match="'x' is .*part.12.parquet"):
            lsq.fit("y ~ x", source)
    data.drop(columns="x").to_parquet(last)
    with pytest.raises(lsq.DataError, match="'x' is absent from .*part.12"):
        lsq.fit("y ~ x", tmp_path)
    last.write_bytes(last.read_bytes()[:-40])
    for source in (tmp_path, pyarrow.dataset.dataset(tmp_path), pl.scan_parquet(last)):
        with pytest.raises(lsq.DataError, match="part.12.parquet|polars query"):
            lsq.fit("y ~ z", source)
    with pytest.raises(lsq.DataError, match="No file"):
        lsq.fit("y ~ x", tmp_path / "*.pq")


def test_sources_that_change_are_refused(data):
    shared, random = iter(parts(data)[1:]), np.random.default_rng(0)
    for source, words in [
        (iter(parts(data)), "lambda: pd.read_csv"),
        (lambda: (part for part in shared), "differs between passes"),
        (lambda: [data[:200], data[200:].assign(z=random.normal(size=200))], "column 'z' changed"),
        (lambda: [data[:200], data[200:].sample(frac=1)], "differs between passes"),
        (lambda: [data[:200], data[200:].astype({"z": str})], "'z' holds text in chunk 2"),
        (lambda: [data[:200], data[200:].drop(columns="z")], "'z' is absent from chunk 2"),
    ]:
        with pytest.raises(lsq.DataError, match=words):
            lsq.fit("y ~ z", source, cv=3)


def test_what_a_lazy_source_cannot_do_is_refused(data):
    for formula, options, words in [
        ("y ~ lag(y)", {}, r"lag\(\)"),
        ("y ~ x", {"cv": lsq.leave_one_out()}, "leave_one_out"),
        ("y ~ x", {"weights": np.ones(400)}, "must name a column"),
    ]:
        with pytest.raises(lsq.OptionError, match=words):
            lsq.fit(formula, lambda: parts(data), **options)


def test_a_missing_extra_is_named(data, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.pyplot", None)
    with pytest.raises(lsq.LsqError, match=r"lsqformula\[plot\]"):
        data.lsq.fit("y ~ x").plot()


@pytest.mark.parametrize("terminal", [False, True])
def test_progress_shows_only_on_a_terminal(data, terminal, capsys, monkeypatch):
    monkeypatch.setattr(progress, "_QUIET_SECONDS", -1)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    for source in (lambda: parts(data), dd.from_pandas(data, 3)):
        lsq.fit("y ~ x", source)
        assert ("Reading" in capsys.readouterr().err) == terminal


@pytest.fixture
def threaded_blas():
    """Gives BLAS two threads, so that a limit of one would show if it were left behind."""
    with threadpool_limits(2, "blas"):
        yield


def test_an_interrupt_leaves_threads_as_they_were(data, small_blocks, threaded_blas):
    def chunks():
        yield from parts(data)
        raise KeyboardInterrupt

    before = threadpool_info()
    with pytest.raises(KeyboardInterrupt):
        lsq.fit("y ~ x", chunks)
    assert threadpool_info() == before
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("lsqformula")]


def test_fits_from_several_threads(data, small_blocks):
    formulas, before = [f"y ~ g + poly(x, {d})" for d in range(1, 9)], threadpool_info()
    with ThreadPoolExecutor(4) as pool:
        fits = list(pool.map(lambda formula: data.lsq.fit(formula, cv=3), formulas))
    assert threadpool_info() == before
    for formula, fit in zip(formulas, fits):
        same_fit(fit, data.lsq.fit(formula, cv=3))


def test_blas_gets_its_threads_back_when_another_thread_finishes_last():
    entered, may_leave = threading.Event(), threading.Event()

    def hold():
        with parallel.single_threaded_blas():
            entered.set()
            may_leave.wait()

    with threadpool_limits(2, "blas"), ThreadPoolExecutor(1) as pool:
        before = threadpool_info()
        with parallel.single_threaded_blas():
            held = pool.submit(hold)
            entered.wait()
        may_leave.set()
        held.result()
        assert threadpool_info() == before


def test_a_cluster_that_loses_a_worker(data, tmp_path):
    armed, fired, here = tmp_path / "armed", tmp_path / "fired", os.getpid()

    def read(part):
        if part.index.max() == 399 and os.getpid() != here and armed.exists():
            armed.rename(fired)
            os._exit(1)
        return part

    options = {"cv": 3, "cluster": "firm", "weights": "w"}
    expected = data.lsq.fit("y ~ g + scale(x)", **options)
    settings = {
        "n_workers": 2,
        "threads_per_worker": 1,
        "host": "127.0.0.1",
        "dashboard_address": None,
        "local_directory": tmp_path,
    }
    with distributed.LocalCluster(**settings) as cluster, distributed.Client(cluster):
        frame = dd.from_map(read, parts(data), meta=data[:0])
        same_fit(frame.lsq.fit("y ~ g + scale(x)", **options), expected)
        armed.touch()
        fit = frame.lsq.fit("y ~ g + scale(x)", **options)
        assert fired.exists()
        same_fit(fit, expected)
        close(fit.resid.compute(), expected.resid)
        close(frame.lsq.fit_by("k", "y ~ x").theta, data.lsq.fit_by("k", "y ~ x").theta)
        close(
            frame.lsq.compare(["y ~ x", "y ~ g"]).table, data.lsq.compare(["y ~ x", "y ~ g"]).table
        )
        close(fit.diagnostics(), expected.diagnostics())
        with pytest.raises(lsq.DataError, match=r"log\(x\)"):
            frame.lsq.fit("y ~ log(x)")


def test_rows_may_change_order_unless_their_positions_matter(frame):
    seeds = iter(range(100))

    def shuffled():
        return [frame[:1], frame[1:].sample(frac=1, random_state=next(seeds))]

    same_fit(lsq.fit("y ~ x + g", shuffled), frame.lsq.fit("y ~ x + g"))
    with pytest.raises(lsq.DataError, match="differs between passes"):
        lsq.fit("y ~ x + g", shuffled, cv=5)


def test_a_function_that_returns_one_iterator_twice_is_refused(frame):
    chunks = iter([frame[:200], frame[200:]])
    with pytest.raises(lsq.DataError, match="same iterator"):
        lsq.fit("y ~ x", lambda: chunks).resid.compute()


@pytest.mark.parametrize("kind", ["file", "function", "dask"])
def test_an_index_of_dates_out_of_order_is_not_taken_for_time_order(frame, kind, tmp_path):
    def source(data):
        data.to_parquet(tmp_path / "rows.parquet")
        lazy = {"function": lambda: [data[:90], data[90:]], "file": tmp_path / "rows.parquet"}
        return lazy.get(kind) or dd.from_pandas(data, npartitions=3, sort=False)

    dated = frame.set_axis(pd.date_range("2020-01-01", periods=400))
    shuffled = dated.sample(frac=1, random_state=0)
    options = {"cov_type": "HAC", "maxlags": 3}
    expected = shuffled.lsq.fit("y ~ x", **options)
    same_fit(lsq.fit("y ~ x", source(dated), **options), expected)
    same_fit(lsq.fit("y ~ x", pa.Table.from_pandas(shuffled), **options), expected)
    with pytest.raises(lsq.DataError, match="do not rise"):
        lsq.fit("y ~ x", source(shuffled), **options)


def two_files(frame, folder, change=lambda part: part):
    frame[:200].to_parquet(folder / "0.parquet")
    change(frame[200:]).to_parquet(folder / "1.parquet")
    return str(folder)


def test_dask_residuals_notice_a_file_that_changed_since_the_fit(frame, tmp_path):
    fit = lsq.fit("y ~ x", dd.read_parquet(two_files(frame, tmp_path)))
    two_files(frame, tmp_path, lambda part: part.assign(y=part["y"] + 100))
    with pytest.raises(lsq.DataError, match="'y' changed"):
        fit.resid.compute()


def test_dask_names_the_file_that_lacks_a_column(frame, tmp_path):
    source = dd.read_parquet(two_files(frame, tmp_path, lambda part: part.drop(columns="x")))
    with pytest.raises(lsq.DataError, match=r"'x' is absent from .*1\.parquet"):
        lsq.fit("y ~ x", source)


def test_a_dataset_may_not_round_a_later_file(frame, tmp_path):
    two_files(frame.astype({"x": "float32"}), tmp_path, lambda part: part.astype({"x": float}))
    with pytest.raises(lsq.DataError, match=r"'x' is double in .*1\.parquet"):
        lsq.fit("y ~ x", pyarrow.dataset.dataset(tmp_path))


def test_a_resumed_reader_is_noticed_even_if_chunks_start_alike(frame):
    data = frame.assign(x=frame["k"] % 2, y=frame["many"] % 2)
    data.loc[::100, ["x", "y"]] = 0
    reader = (data[start : start + 100] for start in range(0, 400, 100))
    with pytest.raises(lsq.DataError, match="differs between passes"):
        lsq.fit("y ~ x", lambda: (chunk for chunk in reader), cov_type="HC1")


def test_dask_results_by_row_after_set_index(frame, tmp_path):
    source = dd.read_parquet(two_files(frame.assign(key=range(400)), tmp_path)).set_index("key")
    close(lsq.fit("y ~ x", source).resid.compute(), frame.lsq.fit("y ~ x").resid)


def test_intervals_of_duckdb_are_time_spans(frame):
    duckdb = pytest.importorskip("duckdb")
    data = frame[["y"]].assign(wait=pd.to_timedelta((frame["z"] * 900).round(), "min"))
    data.loc[data.index[:3], "wait"] = pd.NaT
    query = duckdb.from_df(data)
    same_fit(lsq.fit("y ~ wait", query), data.lsq.fit("y ~ wait"))
    days = query.project("y, to_days(1) + wait AS wait, to_months(1) AS term")
    close(lsq.fit("y ~ I(as.numeric(wait) - 1)", days).theta, data.lsq.fit("y ~ wait").theta)
    with pytest.raises(lsq.DataError, match="'term' holds intervals in months"):
        lsq.fit("y ~ term", days)


def test_the_callers_dask_callbacks_are_kept(frame):
    from dask.callbacks import Callback

    tasks = []
    with Callback(posttask=lambda key, *_: tasks.append(key)):
        lsq.fit("y ~ x", dd.from_pandas(frame, 4))
    assert len(tasks) >= 4
