"""Forecasts under ARIMA errors: the regression's own path plus the expected path of its errors.

An *origin* is the last step that a forecast may read. A *run* is one series laid out step by step,
and a *filter* turns it into its one-step errors. `window` is as in `Paths`.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from lsqformula.formula.evaluate import Table
from lsqformula.linalg.arima_filters import (
    ConditionalFilter,
    ExactFilter,
    Filter,
    filter_of,
    never_seen,
)
from lsqformula.linalg.precise import Array
from lsqformula.parallel import cached_property
from lsqformula.results.forecast.feedback import Feedback
from lsqformula.results.forecast.paths import Paths
from lsqformula.results.forecast.tables import known_values
from lsqformula.solving import filters
from lsqformula.solving.covariance import Covariance, root_loadings, unit_meat

# A forecast's derivative by θ is a finite difference over this share of a standard error.
_INCREMENT = 1e-3


def paths_of(feedback: Feedback, table: Table, window: Array, lead_in: int = 0) -> Paths:
    """Return the forecasts from the origins in `window`, allowing for any ARIMA errors."""
    if feedback.process is None:
        return Paths(feedback, table, window, lead_in)
    return ArimaPaths(feedback, table, window)


class ArimaPaths(Paths):
    """Forecasts of y = offset + xᵀβ + u, where u is an ARIMA process.

    θ is β followed by the process's coefficients. The feedback's design is the regression alone,
    with a column of zeros for each of those.
    """

    def __init__(self, feedback: Feedback, table: Table, window: Array) -> None:
        super().__init__(feedback, table, window)
        assert feedback.process is not None
        self._process = feedback.process
        self._origins = window[:, feedback.depth - 1]
        (self._estimate,) = feedback.estimates
        self._theta = np.nan_to_num(self._estimate.theta.listed)
        design = self._estimate.design
        assert design.offset is not None
        self._response = known_values(table, design.responses[0].node)
        self._offset = known_values(table, design.offset)
        columns = [known_values(table, coding.node) for coding in design.codings]
        self._columns = np.reshape(columns, (len(columns), table.size + 1))

    @cached_property
    def _runs(self) -> list[tuple[filters.Run, Array, Array]]:
        """Each series that has origins, with their positions and the count of steps up to each.

        An origin needs the steps that the process takes as given, and at least itself.
        """
        complete = ~np.isnan(self._response - self._offset - self._columns.sum(axis=0))[:-1]
        wanted = np.zeros(self.table.size + 1, bool)
        wanted[self._origins] = True
        exact = self._process.exact
        runs = filters.runs_of(self.table, complete, wanted[:-1] & (complete | exact))
        if not exact:  # A series with a hole has no forecast, which is an error if all have one.
            whole = [run for run in runs if not len(run.holes)]
            filters.refuse_holes(self.table, whole or runs, self._estimate.design.responses[0].node)
            runs = whole
        order = self._origins.argsort()
        ordered = self._origins[order]
        with_origins = []
        for run in runs:
            origins = order[slice(*ordered.searchsorted([run.rows.start, run.rows.stop]))]
            counts = run.steps[self._origins[origins] - run.rows.start] + 1
            enough = counts >= self._process.given
            if enough.any():
                with_origins.append((run, origins[enough], counts[enough]))
        return with_origins

    def _forecasts(self, theta: Array, make: Callable[..., Filter] = filter_of) -> Array:
        """Return the forecasts that these coefficients give, with the axes (step, origin)."""
        process = self._process
        process = replace(process, coefficients=theta[len(theta) - len(process.coefficients) :])
        regression = self._offset + theta @ self._columns
        errors = self._response - regression
        steps = len(self.rows)
        ahead = np.full(self.rows.shape, np.nan)
        for run, origins, counts in self._runs:
            error_filter = make(process, run.length, run.holes)
            ahead[:, origins] = error_filter.forecast(errors[run.filled], counts, steps).T
        return regression[self.rows] + ahead

    @cached_property
    def levels(self) -> Array:
        """The forecasts, with the axes (step, response, origin)."""
        forecasts = self._forecasts(self._theta)
        for run, origins, counts in self._runs:
            has_early_hole = (run.holes < self._process.orders.differenced).any()
            for origin, count in zip(origins, counts) if has_early_hole else ():
                unknown = never_seen(self._process.orders, count, run.holes, len(forecasts))
                forecasts[unknown, origin] = np.nan
        return forecasts[:, None]

    def variances(self, covariance: Covariance) -> Array:
        """Return the variance of the errors to come, plus θ̂'s part by the delta method.

        The first is σ²·Σψ². From the end of a series, it also has what the series leaves unknown.
        """
        process = self._process
        steps = len(self.rows)
        of_shocks = np.empty(self.rows.shape)
        of_shocks[:] = (process.impulse_response(steps) ** 2).cumsum()[:, None]
        for run, origins, counts in self._runs if process.exact else ():
            if len(counts) == 1:  # A backtest has too many origins for this.
                error_filter = ExactFilter(process, run.length, run.holes)
                of_shocks[:, origins[0]] = error_filter.forecast_variances(steps)
        # θ is moved along each of the orthonormal coordinates in which its covariance is held.
        increment = _INCREMENT * np.sqrt(covariance.sigma2)
        make = ExactFilter if process.exact else ConditionalFilter
        here = self._forecasts(self._theta, make)

        def change(move: Array) -> Array:
            try:
                return self._forecasts(self._theta + move, make) - here
            except np.linalg.LinAlgError:  # the move passed the edge of stationarity
                return 100 * change(move / 100)

        moves = [
            change(increment * direction) for direction in root_loadings(self._estimate).listed.T
        ]
        jacobian = np.reshape(moves, (len(moves), self.rows.size)).T / (increment or 1.0)
        meat = covariance.meat
        if covariance.kind == "nonrobust":  # on the residual degrees of freedom, as in `predict`
            meat = unit_meat(self._estimate).times(covariance.sigma2)
        of_theta = meat.variances(jacobian).reshape(self.rows.shape)
        return (covariance.sigma2 * of_shocks + of_theta)[:, None]
