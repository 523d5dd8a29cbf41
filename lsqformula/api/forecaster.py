"""`forecaster`, and what it returns."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import pandas as pd

from lsqformula.data.sources import open_source
from lsqformula.fitting.forecaster import build
from lsqformula.fitting.forecaster.backtest import Backtest
from lsqformula.fitting.forecaster.build import ForecasterModel
from lsqformula.fitting.foreign_names import OF_FORECASTER, Advised
from lsqformula.fitting.foreign_options import with_advice
from lsqformula.fitting.options import Options
from lsqformula.report import forecaster as report
from lsqformula.report.document import Summary, number
from lsqformula.storage import files


@with_advice
def forecaster(
    response: Any,
    horizon: int,
    data: Any,
    *,
    time: Any = None,
    panel: Any = None,
    step: Any = None,
    seasons: float | Iterable[float] | None = None,
) -> "Forecaster":
    """Forecast one series or thousands from their own past, by an average of simple models.

    Parameters
    ----------
    response : str
        The column to forecast.
    horizon : int
        How many steps ahead.
    data
        A pandas or polars frame, or a pyarrow Table.
    time, panel, step
        As for `fit`.
    seasons : number or list of numbers, optional
        The steps in each cycle, such as ``[24, 168]``, or ``[]`` for none. By default they follow
        from the step of the dates. Without dates, they are found in the values.

    Returns
    -------
    Forecaster

    Examples
    --------
    >>> weather.lsq.forecaster("temp", 24, time="time").forecast().shape
    (24, 3)
    """
    source, options = Options.read(data, {"time": time, "panel": panel, "step": step})
    return Forecaster(build.fit(response, horizon, source, options, seasons))


@dataclass(frozen=True, eq=False, repr=False)
class ForecasterBacktest:
    """A forecaster's errors from past origins, at each of which it was fitted again.

    Examples
    --------
    >>> list(weather.lsq.forecaster("temp", 6, time="time").cv.by_horizon)
    ['rms', 'mae', 'mase', 'coverage', 'n']
    """

    _backtest: Backtest

    @property
    def table(self) -> pd.DataFrame:
        """A row for the forecaster, each member and each naive forecast: its mean `weight`, its
        `rms`, `mae` and `mase`, and the number `n` of its forecasts."""
        return self._backtest.table.copy()

    @property
    def by_horizon(self) -> pd.DataFrame:
        """For each horizon: `rms`, `mae`, `mase`, the `coverage` of 95% intervals, and the number
        `n` of forecasts."""
        return self._backtest.by_horizon.copy()

    @property
    def rms(self) -> float:
        """The RMS error pooled over all series, origins and horizons."""
        return float(self._backtest.table["rms"].iloc[0])

    @property
    def mae(self) -> float:
        """The mean absolute error pooled over all series, origins and horizons."""
        return float(self._backtest.table["mae"].iloc[0])

    @property
    def mase(self) -> float:
        """The mean absolute scaled error, in which large and small series count alike."""
        return float(self._backtest.table["mase"].iloc[0])

    def summary(self) -> Summary:
        """Report the errors of the forecaster, its members and the naive forecasts."""
        return Summary("Backtest of the forecaster", report.backtest_parts(self._backtest))

    def __repr__(self) -> str:
        return f"<ForecasterBacktest: MASE {number(self.mase, 4)}, RMS {number(self.rms, 4)}>"

    def _repr_html_(self) -> str:
        return self.summary().to_html()


@dataclass(frozen=True, eq=False, repr=False)
class Forecaster(Advised, advice=OF_FORECASTER):
    """An average of simple models for each series of a frame, as `forecaster` returns it.

    Examples
    --------
    >>> co2 = lsq.datasets.load("co2").lsq.forecaster("co2", 2, time="year")
    >>> co2.forecast().index.tolist()
    [2002, 2003]
    """

    _model: ForecasterModel

    @property
    def horizon(self) -> int:
        """How many steps ahead it forecasts."""
        return self._model.ensemble.horizon

    @property
    def seasons(self) -> tuple[float, ...]:
        """The steps in each seasonal cycle."""
        return self._model.ensemble.periods

    @property
    def cv(self) -> ForecasterBacktest:
        """The backtest that set the members' weights and the intervals."""
        return ForecasterBacktest(self._model.backtest)

    def forecast(self, *, alpha: float = 0.05, history: Any = None) -> pd.DataFrame:
        """Continue every series from its last value.

        Parameters
        ----------
        alpha : float
            0.05 gives 95% intervals.
        history : DataFrame, optional
            Newer rows to start from, which may repeat or correct earlier ones, and add series.
            Each series' own members are fitted again. The regressions, the weights and the
            calibration of the intervals stay as they are.

        Returns
        -------
        DataFrame
            `prediction`, `lower` and `upper`, on the index that `Fit.forecast` gives.

        Examples
        --------
        >>> model = weather[:-24].lsq.forecaster("temp", 6, time="time")
        >>> bool(model.forecast(history=weather[-24:]).index[0] > weather["time"].max())
        True
        """
        newer = None if history is None else open_source(history)
        return build.forecast(self._model, alpha, newer)

    def summary(self) -> Summary:
        """Report the members, and their backtest beside the naive forecasts."""
        return report.summary(self._model)

    def plot(self, key: Any = None, *, alpha: float = 0.05, ax: Any = None) -> Any:
        """Draw a series' recent values and its forecast, and return the matplotlib axes.

        Parameters
        ----------
        key : optional
            The series of a panel; by default the first.
        alpha : float
            0.05 draws a 95% interval.
        ax : matplotlib axes, optional
        """
        return report.plot(self._model, key, alpha, ax)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the forecaster to a JSON file for `lsq.load`. It holds the end of each series."""
        files.save(self._model.for_saving(), path)

    def __repr__(self) -> str:
        return f"<{report.title(self._model)}, backtest MASE {number(self.cv.mase, 4)}>"

    def _repr_html_(self) -> str:
        return self.summary().to_html()
