"""How a series carries its own past forward, for `auto`: its lags, its trend and its seasons.

There are three kinds of formula. One returns to a mean or a line, and has free lags. The others
wander, as they are differenced over one step or one season: `offset(lag(y, m))` says so, and keeps
predictions on the response's own scale. Each kind gets the further terms that lower its error on
forward folds. The kinds are then compared by their errors over several steps, and an explosive fit
is never taken.

A *driver* is any other column on offer. Drivers that are numbers enter here as straight lines,
which go on rising when their input leaves its past range. The *later search*, in `search`, then
adds curves and shrunken categories beside the terms that are chosen here.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from lsqformula.data.sources import Source
from lsqformula.data.time.order import BAD_SERIES
from lsqformula.errors import DataError, LsqError
from lsqformula.fitting.auto.inputs import Input
from lsqformula.fitting.fit import pose
from lsqformula.fitting.forecaster.reading import calendar_periods
from lsqformula.fitting.options import Options
from lsqformula.fitting.search.candidates import Candidate, FoldScorer
from lsqformula.formula.evaluate import Batch
from lsqformula.formula.expression import Node, calls, reach
from lsqformula.formula.formula import Formula
from lsqformula.formula.terms import LOOKBACK, shrink
from lsqformula.formula.terms.lags import clock_of
from lsqformula.linalg.forecasting import seasons
from lsqformula.linalg.forecasting.series import Ragged, lagged, row_means
from lsqformula.linalg.precise import Array
from lsqformula.parallel import cached_property
from lsqformula.results.forecast import stability
from lsqformula.results.forecast.backtest import Backtest
from lsqformula.results.forecast.tables import means_by_series
from lsqformula.rows.forward import ForwardFolds
from lsqformula.rows.rows import Rows
from lsqformula.solving.estimate import Estimate

Bind = Callable[
    [Sequence[str]], tuple[Formula, Rows]
]  # from terms' texts to a formula and its rows

# A term must save this share of the test RMS. Errors within a tie differ by rounding alone.
_LEAST_SAVING, _TIE = 0.01, 1e-9
# A season must come round this often, so that its lag leaves enough rows to choose by.
_FEWEST_CYCLES = 3
_LONGEST_SEASON, _MOST_LEVELS, _MOST_WAVES, _MOST_NUMBERS, _FOLD_ROWS = 400, 24, 6, 20, 15
_ROUNDING = 1e-13  # the relative error of an exact fit
_FEWEST_ROWS = 6  # to choose terms by
_SHAPE_ROWS = 100  # with which bends and categories are tried beside the lags
_SELDOM = 0.05  # the share of steps at which a switch may change
_MANY_ROWS = 300  # with which a differenced formula may have further lags
_HORIZONS = 1, 2, 3, 4
_MANY_CYCLES = 40  # with which errors half a season and a season ahead count too
# Errors are multiplied by exp(price · parameters / rows), as in Akaike's criterion. A mean or a
# line fits even a random walk closely (Dickey and Fuller, 1979), so it counts for more parameters.
_PRICE, _STATIONARY_PARAMETERS = 3.0, 10
_UNLIKE_SCALES = 2.0  # the ratio of large series' changes to small ones' that calls for weights


class Dynamics(NamedTuple):
    """A formula's terms in time."""

    terms: list[str]
    safe: list[str]  # those to use instead if the finished formula is explosive
    wanders: bool = True  # whether the formula is differenced
    withheld: Sequence[str] = ()  # the drivers to which the later search must give no term

    @property
    def has_intercept(self) -> bool:
        return "0" not in self.terms


def without_bad_series(
    response: str, source: Source, options: Options, scope: Mapping[str, Any]
) -> Source:
    """Return a panel without the series that a fit with lags would leave out, and warn of them.

    One repeated time would otherwise cost every series its lags, and an infinite value its scale.
    """
    if not options.panel or source.lazy or options.freq_weights or options.estimator.family:
        return source
    try:
        rows = options.rows(source, options.bind(f"{response} ~ trend()", source, scope))
    except DataError:  # The fault is in most series. The search will meet it, and say so.
        return source
    if rows.order is None or BAD_SERIES not in rows.untimed:
        return source
    return source.select(list(source.columns)).first().take(np.sort(rows.order))


def series_of(batch: Batch, response: Node) -> Ragged:
    """Return the responses of some rows, by series and step."""
    clock = clock_of(batch.table)
    numbers = np.unique(batch.of(clock.series), return_inverse=True)[1]
    return Ragged.of(numbers, batch.of(clock.steps), batch.evaluate(response), seasons.STEPS)


def scale_weights(batch: Batch, response: Node) -> Array | None:
    """Return a weight of 1 / scale² for each row of a panel's table, if its scales are unlike.

    A series' scale is its mean absolute change over one season, or over one step if it has no
    such change. One that never changes takes the median scale. The median series has weight 1.
    """
    clock = clock_of(batch.table)
    if clock.doubt:
        return None
    values = np.full(batch.table.size + 1, np.nan)  # the last stands for a row that is not there
    values[batch.positions()] = batch.evaluate(response)
    scales = np.zeros(len(clock.edges) - 1)
    for steps in (1, *(calendar_periods(clock.calendar, horizon=1) or ())[:1]):
        means = means_by_series(clock, np.abs(values[:-1] - values[clock.earlier(int(steps))]))
        scales = np.where(means > 0, means, scales)
    known = scales[(scales > 0) & np.isfinite(scales)]
    if not len(known):
        return None
    small, median, large = np.quantile(known, [0.05, 0.5, 0.95])
    if large < _UNLIKE_SCALES * small:
        return None
    return ((median / np.where(np.isin(scales, known), scales, median)) ** 2)[clock.series]


def is_explosive(formula: Formula, rows: Rows, options: Options) -> bool:
    """Fit a formula, and return whether its forecasts would grow exponentially."""
    options = options.for_formula(formula)
    return _explosive(options.estimator.fit(pose(formula, options, rows)), rows)


def _explosive(estimate: Estimate, rows: Rows) -> bool:
    return stability.is_explosive([estimate], clock_of(rows.head).calendar)


@dataclass(frozen=True)
class TimeSearch:
    """The search for a series' `Dynamics`.

    `bind` returns the formula with some terms, and its rows. The `keys` of a panel and the `parts`
    of the calendar stand in here as plain categories, and are left for the later search to shrink.
    """

    response: str  # as it was written
    series: Ragged  # its values
    periods: Sequence[float]  # those that the times imply
    drivers: Sequence[Input]
    keys: Sequence[Input]
    parts: Sequence[Input]
    bind: Bind
    options: Options

    def run(self, needs_intercept: bool) -> Dynamics:
        """Return the kind of formula with the least error over several steps.

        The later search `needs_intercept` if it has drivers or written terms to work on.
        """
        periods = [int(m) for m in self.periods] or seasons.find_periods(self.series)
        cycles = [m for m in periods if m <= min(self._length / _FEWEST_CYCLES, _LONGEST_SEASON)]
        dies_out = not needs_intercept and self._dies_out
        candidates = list(self._wandering(cycles, needs_intercept, dies_out))
        if not (dies_out and candidates):
            candidates.append(self._stationary(cycles))
        horizons = set(_HORIZONS)
        if cycles and self.series.lengths.sum() >= _MANY_CYCLES * cycles[0]:
            horizons |= {cycles[0] // 2, cycles[0]}
        best = self._best(candidates, replace(ForwardFolds(1), horizons=tuple(sorted(horizons))))
        rivals = [*self._as_categories(self.parts), *self._shapes]
        terms = [term for term in best.terms if term not in rivals]
        return best._replace(terms=terms, withheld=self._switches if best.wanders else ())

    def _best(self, candidates: list[Dynamics], scheme: ForwardFolds) -> Dynamics:
        """Return the candidate of least cost, on the rows that they share.

        One whose lags lose most of the rows is left out, and one that fails gives way to its safe
        form.
        """
        counts = [self.bind(choice.terms)[1].count_used() for choice in candidates]
        candidates = [choice for choice, n in zip(candidates, counts) if 3 * n >= max(counts)]
        every_term = dict.fromkeys(term for choice in candidates for term in choice.terms)
        common = self.bind([term for term in every_term if term != "0"])[1]
        scored = []
        for choice in candidates:
            cost = self._cost(choice, scheme, common)
            if not np.isfinite(cost):
                choice = choice._replace(terms=choice.safe)
                cost = self._cost(choice, scheme, common)
            scored.append((cost, choice))
        return min(scored, key=lambda pair: pair[0])[1]

    @cached_property
    def _length(self) -> int:
        """The lower quartile of the series' lengths, which caps the lags, seasons and windows.

        Three series in four then have every lag, and a few short ones do not limit the rest.
        """
        return int(np.quantile(self.series.lengths, 0.25))

    @cached_property
    def _response_node(self) -> Node:
        return self.bind([])[0].responses[0].node

    @property
    def _numbers(self) -> list[str]:
        return [x.text for x in self.drivers if x.curve and not x.dated][:_MOST_NUMBERS]

    @cached_property
    def _shapes(self) -> list[str]:
        """Squares and small categories, which stand in for what the later search makes of drivers.

        Without them, lags would be chosen to mimic the effect of a holiday, or of heat and cold.
        """
        if self.series.lengths.sum() < _SHAPE_ROWS:
            return []
        terms = [f"I(({x})**2)" for x in self._numbers]
        for x in [x for x in self.drivers if not x.curve][:_MOST_NUMBERS]:
            formula, rows = self.bind([f"C({x.text})"])
            if len(rows.head.coded(shrink.unmarked(formula.factors[0].node))[1]) <= _MOST_LEVELS:
                terms.append(f"C({x.text})")
        return terms

    @cached_property
    def _switches(self) -> list[str]:
        """The drivers that take two numbers and seldom change, as when a law comes into force."""
        switches = []
        for x in [x for x in self.drivers if not (x.curve or x.labelled)][:_MOST_NUMBERS]:
            formula, rows = self.bind([f"offset(diff({x.text}, 1))"])  # which is never imputed
            changes = rows.sample_rows(rows.head.size).evaluate(formula.offsets[0][1])
            if 0 < np.count_nonzero(changes) < _SELDOM * len(changes):
                switches.append(x.text)
        return switches

    @property
    def _dies_out(self) -> bool:
        """Whether series that were never negative would soon drift below zero."""
        y = self.series.take(self.series.sample(seasons.SERIES)).matrix(seasons.STEPS)
        ahead = row_means(y[:, -6:]) + 12 * row_means(y - lagged(y, 1))
        falls = (ahead < 0) & ~(y < 0).any(axis=1) & (y[:, -6:] == 0).any(axis=1)
        return bool(falls.mean() > 0.05)

    @staticmethod
    def _as_categories(inputs: Sequence[Input]) -> list[str]:
        return [f"C({x.text})" for x in inputs if not x.curve or x.period == 24]

    def _seasonal_terms(self, cycles: Sequence[int]) -> list[str]:
        """Return the terms of a fixed seasonal pattern: by the calendar, or else by steps."""
        if self.parts and self.periods:
            return self._as_categories(self.parts)
        return [
            f"season({m})" if m <= _MOST_LEVELS else f"fourier({m}, {_MOST_WAVES})" for m in cycles
        ]

    def _stationary(self, cycles: Sequence[int]) -> Dynamics:
        """Choose among a trend, seasons, and lags of the response and of other numbers."""
        lags = sorted({1, 2, 3, *cycles, *(m + 1 for m in cycles)})
        lead = reach(self._response_node, ahead=True)  # a nearer lag would see into the future
        own_lags = [f"lag({self.response}, {k})" for k in lags if lead <= k <= 1 + self._length / 4]
        others = [term for x in self._numbers for term in (x, f"lag({x}, 1)", f"lag({x}, 2)")]
        offered = ["trend()", *own_lags, *others, *self._shapes, *self._seasonal_terms(cycles)]
        chosen = _choose(offered, self.bind, self.options)
        return Dynamics(chosen, [term for term in chosen if term not in own_lags], wanders=False)

    def _wandering(
        self, cycles: Sequence[int], needs_intercept: bool, dies_out: bool
    ) -> Iterator[Dynamics]:
        """Yield the differenced formulas, unless the response has two values, a lag or a lead.

        A series that `dies_out` gets only the one without a drift, which cannot go below zero.
        """
        y = self.response
        values = np.unique(self.series.values[~np.isnan(self.series.values)])
        if len(values) <= 2 or calls(self._response_node, LOOKBACK):
            return
        # A pull toward the recent mean does the work of exponential smoothing, with a few lags.
        # That mean is missing after each hole, so it is shorter where they are many.
        between_holes = len(self.series.values) // (int(np.isnan(self.series.values).sum()) + 1)
        memory = min(max([4, *cycles[:1]]), _MOST_LEVELS, self._length // 3, between_holes // 3)
        pull = [f"I(moving_average({y}, {memory}) - lag({y}, 1))"] * (memory > 1)
        walk = f"offset(lag({y}, 1))"
        if not needs_intercept:
            yield Dynamics([walk, *pull, "0"], [walk, "0"])
        if dies_out:
            return
        yield self._differenced(1, pull, cycles)
        if pattern := self._seasonal_terms(cycles):
            yield self._differenced(1, [*pull, *pattern], cycles)
        for m in cycles:
            recent = [f"lag(diff({y}, {m}), 1)", f"moving_average(diff({y}, {m}), 3)"]
            yield self._differenced(m, recent, cycles)
            if 3 < m <= _MOST_LEVELS and self.series.lengths.sum() >= _MANY_CYCLES * m:
                # These let the forecast lean from last season's value toward the recent means.
                means = [f"I(moving_average({y}, {k}) - lag({y}, {m}))" for k in (3, m)]
                drift = f"moving_average(diff({y}, {m}), {m})"
                yield self._differenced(m, [*recent, *means, drift], cycles)

    def _differenced(self, m: int, fixed: list[str], cycles: Sequence[int]) -> Dynamics:
        """Return the formula that is differenced over m steps, with the further terms that help.

        It always has the `fixed` terms. `cycles` are the steps in each season.
        """
        y = self.response
        # A switch moves the level once. As a plain term here, it would move it at every step.
        written = [f"offset(lag({y}, {m}))", *fixed, *(f"diff({x}, {m})" for x in self._switches)]
        offered = [
            term
            for x in self._numbers
            for term in (f"diff({x}, {m})", f"lag(diff({x}, {m}), 1)", x, f"lag({x}, 1)")
        ]
        offered += [
            term for term in self._shapes if term not in map("C({})".format, self._switches)
        ]
        if self.series.lengths.sum() >= _MANY_ROWS:
            lags = {2, *([1] if m == 1 else []), *cycles, *(k + 1 for k in cycles)}
            lags = {k for k in lags if m + k <= self._length / 2}
            offered += [f"lag(diff({y}, {m}), {k})" for k in sorted(lags)]
        terms = written
        if offered:
            terms = [*written, *_choose(offered, lambda t: self.bind([*t, *written]), self.options)]
        return Dynamics(terms, [written[0], *(term for term in terms[1:] if f"({y}, " not in term)])

    def _cost(self, dynamics: Dynamics, scheme: ForwardFolds, common: Rows) -> float:
        """Return a formula's mean squared error over the scheme's horizons, on the `common` rows.

        It is raised for each parameter. The cost of a fit that is explosive or fails is infinite.
        """
        if not common.count_used():
            return np.inf
        by_series = self._as_categories(self.keys) if dynamics.has_intercept else []
        formula, rows = self.bind([*dynamics.terms, *by_series])
        try:
            estimate = self.options.estimator.fit(pose(formula, self.options, rows))
            if _explosive(estimate, rows) or estimate.sums.rows < 2 * estimate.parameters + 2:
                return np.inf
            sums = Backtest(scheme, estimate, common).score().sums
        except LsqError:
            return np.inf
        parameters = estimate.parameters + len(estimate.regression.aliased)
        if not dynamics.wanders:
            parameters += _STATIONARY_PARAMETERS * len(self.series)
        if not sums.weight:
            return np.inf
        # Among exact fits, the one with the fewest parameters wins.
        error = max(sums.ssr / sums.weight, _ROUNDING**2 * np.nanmean(self.series.values**2))
        return float(error * np.exp(_PRICE * parameters / estimate.sums.rows))


def _choose(terms: list[str], bind: Bind, options: Options) -> list[str]:
    """Return those of some terms that lower the forward test error, in their given order.

    This is a stepwise search in both directions, in which each term must save a share of the RMS.
    """
    largest, rows = bind(terms)
    if rows.count_used() < _FEWEST_ROWS:
        return []
    estimator = options.estimator
    folds = ForwardFolds(min(max(rows.count_used() // _FOLD_ROWS, 1), 5))
    scorer = FoldScorer([Candidate(largest, estimator)], rows, replace(options, cv=folds), largest)
    # Terms of one factor keep their order, and any that the formula adds come after them.
    bound = dict(zip(terms, largest.terms[1:]))

    def costs(sets: list[set[str]]) -> Array:
        """Return the test error of each set of terms, raised for the number of its terms."""
        lacking = ({bound[term] for term in terms if term not in kept} for kept in sets)
        formulas = (largest.with_terms(set(largest.terms) - out, "") for out in lacking)
        errors = scorer.score([Candidate(formula, estimator) for formula in formulas]).test.errors
        sizes = np.array(list(map(len, sets)))
        return np.nan_to_num(errors, nan=np.inf) * (1 + _LEAST_SAVING) ** sizes

    def descend(chosen: set[str]) -> tuple[float, list[str]]:
        """Add or remove the best term, for as long as that helps."""
        while True:
            neighbours = [chosen, *(chosen ^ {term} for term in terms)]
            errors = costs(neighbours)
            if not errors.min() < errors[0] * (1 - _TIE):
                return errors[0], [term for term in terms if term in chosen]
            chosen = neighbours[errors.argmin()]

    # From nothing, lags hide a trend and a season that would together serve better.
    return min(descend(set()), descend({term for term in terms if "lag(" not in term}))[1]
