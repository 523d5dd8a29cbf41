"""Predictions and forecasts from many fits, with each row sent to the fit of its group."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from lsqformula.data.sources import Source
from lsqformula.data.sources.frames import Frame
from lsqformula.data.time import stamps
from lsqformula.errors import DataError, OptionError, UnavailableError, listing, warn
from lsqformula.fitting.many.collection import Collection
from lsqformula.linalg.precise import Array
from lsqformula.results.forecast.forecast import forecast
from lsqformula.results.forecast.future import SHARED_NEEDS_TIMES
from lsqformula.results.model import Model
from lsqformula.rows.columns import attach
from lsqformula.rows.rows import table_of

ByRow: TypeAlias = pd.Series | pd.DataFrame  # a result for each row
Predictor = Callable[[Model, Frame], ByRow]  # applies a fit to some rows of its group


def rows_by_key(keys: Array) -> dict[int, Array]:
    """Return the positions of each key's rows, in order. Rows with a negative key are left out."""
    rows = np.flatnonzero(keys >= 0)
    rows = rows[keys[rows].argsort(kind="stable")]
    present, starts = np.unique(keys[rows], return_index=True)
    return dict(zip(present.tolist(), np.split(rows, starts[1:])))


def assemble(
    parts: Sequence[tuple[Array, ByRow]],
    index: pd.Index,
    values: Array | None = None,
    name: str = "prediction",
) -> ByRow:
    """Join parts, each with the positions of its rows, into one Series or frame on `index`.

    Other rows keep their `values`, or are NaN. `name` names the Series if there are no parts.
    """
    example = parts[0][1] if parts else pd.Series(name=name)
    if values is None:
        values = np.full((len(index), *example.shape[1:]), np.nan)
    for positions, part in parts:
        values[positions] = part.to_numpy()
    if isinstance(example, pd.DataFrame):
        return pd.DataFrame(values, index, example.columns, copy=False)
    return pd.Series(values, index, name=example.name, copy=False)


def predict(
    fits: Collection,
    source: Source,
    predictor: Predictor,
    unseen: str,
    points_only: bool,
    extra_columns: Sequence[str],
) -> Any:
    """Predict each row from its own group's fit, lazily on a lazy source.

    `points_only` says that `predictor` gives plain ŷ, which batched groups can give without it.
    `extra_columns` are those that it reads besides the formula's, such as weights.
    """
    source = _with_keys(fits, source)
    needed = dict.fromkeys((*fits.index.names, *fits.columns, *extra_columns))
    source = source.select([name for name in needed if name in source.columns])
    if source.lazy:
        fits.prepare_to_predict(points_only)
    return source.by_row(partial(_predict_frame, fits, predictor, unseen, points_only))


def _predict_frame(
    fits: Collection, predictor: Predictor, unseen: str, points_only: bool, frame: Frame
) -> ByRow:
    """Predict rows that are in memory. A missing key gives NaN; one with no fit is `unseen`."""
    table = table_of(frame)
    numbers = fits.labels.of(table).astype(np.intp)
    has_no_fit = numbers < 0
    missing_key = table.missing(*fits.labels.nodes)
    if missing_key is not None:
        has_no_fit &= ~missing_key

    if points_only:
        values, needs_model = fits.predict_in_batch(frame, numbers)
    else:
        values, needs_model = None, numbers >= 0
    waiting = rows_by_key(np.where(needs_model, numbers, -1))
    parts = []
    for number, model in fits.models(list(waiting)):
        positions = waiting.pop(number)
        with fits.naming_group(number):
            parts.append((positions, predictor(model, frame.take(positions))))
    for positions in waiting.values():  # of the groups that could not be fitted
        has_no_fit[positions] = True
    if has_no_fit.any() and unseen != "nan":
        keys = _keys_in(fits, frame, has_no_fit)
        raise DataError(
            f"No fit was made for {listing(fits.index.names)} = {listing(keys)}. Pass "
            "unseen='nan' to get NaN for such rows, or fit the group as a term to pool it."
        )

    if not parts and values is None:  # any fit, on no rows, shows which columns the result has
        no_rows = numbers[:0]
        first_fit = np.flatnonzero(~np.isnan(fits.table.rms))[:1].tolist()
        parts = [(no_rows, predictor(m, frame.take(no_rows))) for _, m in fits.models(first_fit)]
    return assemble(parts, frame.index, values)


def _as_frame(data: object, option: str) -> pd.DataFrame | None:
    """Return the rows that were given as an `option`, which must be in pandas to be split."""
    if isinstance(data, dict):
        return pd.DataFrame(data)
    if data is None or isinstance(data, pd.DataFrame):
        return data
    raise OptionError(f"{option}= must be a pandas frame, with the keys of the groups.")


def _split_by_group(
    fits: Collection, data: pd.DataFrame | None
) -> tuple[dict[int, pd.DataFrame], list[Hashable]]:
    """Return each group's rows of a frame by group number, and the keys that name no group."""
    if data is None:
        return {}, []
    keys = _with_keys(fits, Frame.of_pandas(data)).select(fits.index.names).first()
    numbers = fits.labels.of(table_of(keys))
    parts = {number: data.iloc[rows] for number, rows in rows_by_key(numbers).items()}
    return parts, _keys_in(fits, keys, numbers < 0)


def _keys_in(fits: Collection, frame: Frame, rows: Array) -> list[Hashable]:
    """Return the distinct keys of the rows in a mask."""
    columns = (frame.columns[name][rows] for name in fits.index.names)
    return [key[0] if len(key) == 1 else key for key in dict.fromkeys(zip(*columns))]


def _with_keys(fits: Collection, source: Source) -> Source:
    """Return the source with every key as a column, even one that it holds in its index."""
    for name in fits.index.names:
        if name.startswith("(key") and name not in source.columns:
            raise DataError(
                "The groups were given as values, so new rows cannot name theirs. Give fit_by "
                "the name of a column, or use fits[key]."
            )
        source = attach(source, name, "key")[0]
    return source


def forecast_all(
    fits: Collection, steps: int, future: Any, alpha: float, history: Any, original: bool
) -> pd.DataFrame:
    """Forecast as `Fits.forecast` describes. A group without a forecast is left out, and named."""
    if fits.unit != "group":
        models = [model for _, model in fits.all_models()]
        return forecast(models, steps, future, alpha, history, original)
    future, history = _as_frame(future, "future"), _as_frame(history, "history")
    everyone = range(len(fits.index))
    shared = future is not None and not {*future.columns, *future.index.names} & {*fits.index.names}
    futures = dict.fromkeys(everyone, future) if shared else _split_by_group(fits, future)[0]
    histories, unfitted = _split_by_group(fits, history)
    models_of = dict(fits.models(everyone))
    unfitted = [*(fits.key(number) for number in everyone if number not in models_of), *unfitted]
    if not models_of:
        raise UnavailableError("No group has a fit to forecast from. See .nobs.")
    forecasts: dict[Hashable, pd.DataFrame] = {}
    failures: dict[Hashable, DataError] = {}
    for number, model in models_of.items():
        arguments = futures.get(number), alpha, histories.get(number)
        try:
            with fits.naming_group(number):
                ahead = forecast([model], steps, *arguments, original, shared)
        except DataError as error:
            failures[fits.key(number)] = error
            continue
        # A key that is in panel= too would be in the index twice.
        repeated = [name for name in ahead.index.names[:-1] if name in fits.index.names]
        forecasts[fits.key(number)] = ahead.droplevel(repeated)
    if not forecasts:
        raise next(iter(failures.values()))
    if shared:
        _check_shared_future(future, model, forecasts.values())
    if unfitted:
        warn(f"The groups {listing(unfitted)} are left out, as they have no fit.")
    if failures:
        warn(f"The groups {listing([*failures])} are left out. {next(iter(failures.values()))}")
    return pd.concat(forecasts, names=fits.index.names)


def _check_shared_future(
    future: pd.DataFrame, model: Model, forecasts: Iterable[pd.DataFrame]
) -> None:
    """Refuse one frame of future values without times for groups that end at different times."""
    calendar = model.calendar
    assert calendar is not None
    if calendar.time is None:
        has_times = stamps.date_index(future.index) is not None
    else:
        has_times = calendar.time in (*future.columns, *future.index.names)
    starts = {ahead.index.get_level_values(-1)[0] for ahead in forecasts}
    if calendar.timed and not has_times and len(starts) > 1:
        raise DataError(SHARED_NEEDS_TIMES)
