"""Robust and clustered covariances, from a further pass over the rows.

Small samples are corrected for as in statsmodels, or as in fixest if the formula has a bar.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from lsqformula import limits
from lsqformula.errors import DataError, check_limit
from lsqformula.formula.evaluate import Batch, Table
from lsqformula.linalg import products
from lsqformula.linalg.block import Block
from lsqformula.linalg.precise import Array
from lsqformula.rows.labels import Labels, count_by_key
from lsqformula.rows.rows import Rows
from lsqformula.rows.splits import Keys
from lsqformula.solving import effects, rowwise
from lsqformula.solving.covariance import Covariance, Meat, StandardErrors, root_loadings
from lsqformula.solving.estimate import Estimate
from lsqformula.solving.problem import Problem

Pairs = Iterator[tuple[Block, Batch]]
_FULL_LEVERAGE = 1 - 1e-10
# An eigenvalue further below zero than this share of the meat is not rounding.
_NEGATIVE = 1e-12
_ONLY_ROUNDING = (
    "the robust variance is zero but for rounding, as when a coefficient rests on one row or one "
    "cluster, whose residuals it makes sum to zero"
)


class _Scores(NamedTuple):
    """Each row's pull on the coordinates; and, where they exist, on its own level's mean."""

    inner: Array  # (coordinates, rows)
    own: Any = None
    levels: Any = None
    series: Any = None
    steps: Any = None  # of the clock, if the rows have times

    def cut(self, rows: Any) -> "_Scores":
        return _Scores._make(None if part is None else part[..., rows] for part in self)

    def then(self, other: "_Scores") -> "_Scores":
        pairs = zip(self, other)
        return _Scores._make(None if a is None else np.concatenate([a, b], -1) for a, b in pairs)

    @property
    def size(self) -> int:
        return self.inner.shape[1]


def _scores(
    estimate: Estimate, block: Block, pull: Array | None = None, coordinates: Array | None = None
) -> _Scores:
    regression = estimate.regression
    if coordinates is None:
        coordinates = regression.coordinates(block)
    if pull is None:
        pull = regression.residuals(block)[0]
    pull = pull if block.weights is None else pull * block.weights
    inner = np.multiply(coordinates, pull, out=coordinates)
    if regression.absorber is None or estimate.design.effects:
        return _Scores(inner)
    own = pull * regression.absorber.leverage(block)
    if estimate.baseline is not None:
        inner = np.vstack([inner, own * (block.levels == estimate.baseline)])
    return _Scores(inner, own, block.levels)


def _reported_levels(estimate: Estimate) -> int:
    """The absorbed levels that have standard errors: those of C(g), not those after a bar."""
    return 0 if estimate.design.effects else estimate.design.absorbed_levels


class _Sum:
    """A meat being added up in place, since a million levels make it large."""

    def __init__(self, estimate: Estimate) -> None:
        width, absorbed = estimate.coordinates, _reported_levels(estimate)
        self.inner = np.zeros((width, width))
        self.across, self.levels = np.zeros((width, absorbed)), np.zeros(absorbed)

    def add(self, a: _Scores, b: _Scores, weight: float = 1.0) -> None:
        """Add the products of matching rows of a and b, made symmetric."""
        cross = products.cross(a.inner) if a is b else a.inner @ b.inner.T
        self.inner += weight / 2 * (cross + cross.T)
        if a.own is None or b.own is None:
            return
        for first, second in ((a, b), (b, a))[: 1 if a is b else 2]:
            for total, row in zip(self.across, second.inner):
                np.add.at(total, first.levels, row * first.own * (weight if a is b else weight / 2))
        np.add.at(self.levels, a.levels, weight * a.own * b.own * (a.levels == b.levels))

    @property
    def meat(self) -> Meat:
        if not len(self.levels):
            return Meat(self.inner)
        return Meat(self.inner, self.across.T, self.levels)


def robust(
    problem: Problem,
    estimate: Estimate,
    asked: StandardErrors,
    plain: Covariance,
    barred: Estimate | None = None,
) -> Covariance:
    """The covariance that was asked for, in place of the classical one.

    `barred` is the estimate to report, if fixest's rules hold although it has no effects. With
    instruments, `estimate` is then the second stage.
    """
    kind, extra = asked.kind, len(estimate.regression.root)
    if kind == "nonrobust" or plain.df <= 0:
        return plain
    barred = barred or (estimate if estimate.design.effects else None)
    plain = replace(plain, reason=_ONLY_ROUNDING)
    if kind == "cluster":
        return _clustered(problem, estimate, asked.ways, plain, barred)
    if kind == "DK":
        return _driscoll_kraay(problem, estimate, asked.maxlags, plain)
    if kind == "HAC":
        lags = int(asked.maxlags or 0)
        task, merge = partial(_serial, estimate, lags), partial(_joined, estimate, lags)
        meat = problem.reduce_pairs(task, merge, extra).meat
        found = replace(plain, kind=f"HAC, {lags} lags", meat=meat)
        if barred is None:
            return found
        return _corrected(found, estimate, _Periods.of_rows(problem.rows, estimate).count)

    def add(a: tuple[Meat, Meat], b: tuple[Meat, Meat]) -> tuple[Meat, Meat]:
        return a[0].plus(b[0]), a[1].plus(b[1])

    meat, unknown = problem.reduce(partial(_independent, estimate, kind), add, extra)
    correction = estimate.sums.rows / plain.df if kind == "HC1" else 1.0
    found = replace(plain, kind=kind, meat=meat.times(correction))
    if not (unknown.inner.any() or (unknown.levels is not None and unknown.levels.any())):
        return found
    reason = f"{kind} is undefined on rows of leverage 1, which any fit matches"
    return replace(found, unknown=unknown, reason=reason)


def _independent(estimate: Estimate, kind: str, blocks: Iterator[Block]) -> tuple[Meat, Meat]:
    total, unknown, regression = _Sum(estimate), _Sum(estimate), estimate.regression
    for block in blocks:
        errors, coordinates = regression.residuals(block)[0], None
        if kind in ("HC2", "HC3"):
            coordinates, leverage = rowwise.leverages(estimate, block)
            weights = 1.0 if block.weights is None else block.weights
            leverage *= weights
            if (full := leverage > _FULL_LEVERAGE).any():
                pull = full / np.sqrt(weights)
                lone = _scores(estimate, block, pull, coordinates.copy()).cut(full)
                unknown.add(lone, lone)
                leverage[full] = 0
            errors /= 1 - leverage if kind == "HC3" else np.sqrt(1 - leverage)
        scores = _scores(estimate, block, errors, coordinates)
        total.add(scores, scores)
    return total.meat, unknown.meat


class _Run(NamedTuple):
    """Consecutive rows: their meat, and those at each end that pair with their neighbours'."""

    meat: Meat
    head: _Scores
    tail: _Scores


def _add_lagged(total: _Sum, scores: _Scores, lags: int, edge: int, later: bool) -> None:
    """Add Bartlett-weighted pairs whose later row is from `edge` on.

    Unless `later`, the earlier row must come before `edge`.
    """
    for lag in range(1, min(lags, scores.size - 1) + 1):
        start, stop = max(edge, lag), scores.size if later else min(edge + lag, scores.size)
        a, b = scores.cut(slice(start, stop)), scores.cut(slice(start - lag, stop - lag))
        if a.series is not None:
            a, b = a.cut(a.series == b.series), b.cut(a.series == b.series)
        if a.steps is not None:  # across a hole, rows lie more steps apart than rows
            share = (lags + 1 - (a.steps - b.steps)).clip(0) / (lags + 1 - lag)
            b = b._replace(inner=b.inner * share, own=None if b.own is None else b.own * share)
        total.add(a, b, 2 * (1 - lag / (lags + 1)))


def _last(scores: _Scores, count: int) -> _Scores:
    return scores.cut(np.arange(max(scores.size - count, 0), scores.size))


def _serial(estimate: Estimate, lags: int, pairs: Pairs) -> _Run:
    total, head, tail = _Sum(estimate), None, None
    for block, batch in pairs:
        scores, clock = _scores(estimate, block), batch.table.clock
        if clock is not None and clock.calendar.panel:
            scores = scores._replace(series=batch.of(clock.series))
        if clock is not None and getattr(clock.calendar, "timed", False):
            scores = scores._replace(steps=batch.of(clock.steps))
        total.add(scores, scores)
        joined = scores if tail is None else tail.then(scores)
        _add_lagged(total, joined, lags, joined.size - scores.size, later=True)
        if head is None or head.size < lags:
            head = joined.cut(np.arange(min(lags, joined.size)))
        tail = _last(joined, lags)
    assert head is not None and tail is not None
    return _Run(total.meat, head, tail)


def _joined(estimate: Estimate, lags: int, first: _Run, second: _Run) -> _Run:
    seam = _Sum(estimate)
    _add_lagged(seam, first.tail.then(second.head), lags, first.tail.size, later=False)
    head = first.head.then(second.head).cut(slice(lags))
    tail = _last(first.tail.then(second.tail), lags)
    return _Run(first.meat.plus(second.meat).plus(seam.meat), head, tail)


def _clustered(
    problem: Problem,
    estimate: Estimate,
    sets: Sequence[tuple[str, ...]],
    plain: Covariance,
    barred: Estimate | None,
) -> Covariance:
    """Two ways of clustering add their meats, and subtract that of their intersections."""
    names, rows = ["^".join(columns) for columns in sets], estimate.sums.rows
    ways = [Labels.learn(problem.rows, columns) for columns in sets]
    found = replace(plain, kind=f"clustered by {' and '.join(names)}")
    fewest, name = min((way.count, name) for way, name in zip(ways, names))
    if fewest < 2:
        return _too_few(found, problem.rows, f"cluster={name!r}")
    # An effect that lies within the clusters costs no degrees of freedom: they allow for it.
    nested = effects.nested_in(estimate.design.effects, ways, problem.rows)
    df = plain.df + sum(coding.level_count - 1 for coding in nested)
    if len(sets) == 2:
        ways.append(Labels.learn(problem.rows, list(dict.fromkeys(sets[0] + sets[1]))))
        found = replace(
            found, reason="the two-way clustered variance is negative, or only rounding"
        )
    meats = []
    for way, sign, (inner, own) in zip(ways, (1, 1, -1), _cluster_sums(problem, estimate, ways)):
        count = fewest if barred else way.count
        correction = count / (count - 1) * (rows - 1) / df
        meats.append(_meat_of(inner, own, sparse.eye_array(way.count)).times(sign * correction))
    found = replace(found, df=fewest - 1, meat=reduce(Meat.plus, meats))
    return _semidefinite(found, barred) if barred and len(sets) == 2 else found


def _too_few(found: Covariance, rows: Rows, option: str) -> Covariance:
    if rows.vetted:  # one group must not stop the others
        reason = f"{option} has one value in its rows"
        return replace(found, df=0, meat=found.meat.times(np.nan), reason=reason)
    raise DataError(f"{option} has one value in all the rows used. Clustering needs at least two.")


def _semidefinite(found: Covariance, estimate: Estimate) -> Covariance:
    """Set negative eigenvalues of θ's covariance to zero (Cameron, Gelbach and Miller)."""
    inner = found.meat.inner
    if not len(inner) or np.linalg.eigvalsh(inner)[0] >= -_NEGATIVE * np.abs(inner).max():
        return found
    loadings = root_loadings(estimate).listed[~estimate.aliased]
    values, vectors = np.linalg.eigh(loadings @ inner @ loadings.T)
    lacking = np.linalg.solve(loadings, vectors * np.sqrt(np.maximum(-values, 0)))
    kind = f"{found.kind}, negative eigenvalues zeroed"
    return replace(found, kind=kind, meat=Meat(inner + lacking @ lacking.T))


@dataclass(frozen=True, eq=False)
class _Periods:
    """Numbers the times that the rows in use have, in order. Without times, each row is one."""

    count: int
    numbers: Array | None = None  # of the clock's moments

    @classmethod
    def of_rows(cls, rows: Rows, estimate: Estimate) -> "_Periods":
        if rows.lazy or (clock := rows.head.clock) is None:
            return cls(estimate.sums.rows)
        every = np.arange(clock.moments.max() + 1)
        used = count_by_key(rows, cls(len(every), every)) > 0
        return cls(int(used.sum()), used.cumsum() - 1)

    def of(self, table: Table) -> Array:
        clock, numbers = table.clock, self.numbers
        assert clock is not None and numbers is not None
        return table.cached(self, lambda: numbers[clock.moments])


def _driscoll_kraay(
    problem: Problem, estimate: Estimate, lags: int | None, plain: Covariance
) -> Covariance:
    """Newey-West on each period's sum of scores. There are T^¼ lags by default, as in fixest."""
    periods = _Periods.of_rows(problem.rows, estimate)
    lags = int(periods.count**0.25) if lags is None else lags
    found = replace(plain, kind=f"Driscoll-Kraay, {lags} lags")
    if periods.count < 2:
        return _too_few(found, problem.rows, "time=")
    reach = min(lags, periods.count - 1)
    apart = np.arange(-reach, reach + 1)
    weights, shape = 1 - np.abs(apart) / (lags + 1), (periods.count, periods.count)
    kernel = sparse.diags_array(weights, offsets=apart, shape=shape)
    meat = _meat_of(*_cluster_sums(problem, estimate, [periods])[0], kernel)
    return _corrected(replace(found, meat=meat), estimate, periods.count)


def _corrected(found: Covariance, estimate: Estimate, periods: int) -> Covariance:
    """fixest's correction for so many periods, which it counts as it would clusters."""
    correction = periods / (periods - 1 or np.nan) * (estimate.sums.rows - 1) / found.df
    return replace(found, df=periods - 1, meat=found.meat.times(correction))


def _meat_of(inner: Array, own: Any, kernel: Any) -> Meat:
    """The products of the clusters' sums, where `kernel` weighs each pair of clusters."""
    weighted = kernel @ inner.T
    if not sparse.issparse(own):
        return Meat(inner @ weighted)
    return Meat(inner @ weighted, own @ weighted, ((own @ kernel) * own).sum(axis=1))


def _cluster_sums(
    problem: Problem, estimate: Estimate, ways: Sequence[Keys]
) -> list[tuple[Array, Any]]:
    most, width = max(way.count for way in ways), estimate.coordinates
    what, remedy = "The clusters need {} sums", "Use coarser clusters or fewer terms."
    check_limit(most * width, limits.GRAM_CELLS, what, remedy)

    def merge(a: list[tuple[Array, Any]], b: list[tuple[Array, Any]]) -> list[tuple[Array, Any]]:
        return [(x + y, s + t) for (x, s), (y, t) in zip(a, b)]

    return problem.reduce_pairs(partial(_by_cluster, estimate, ways), merge, width, span=2 * most)


def _by_cluster(estimate: Estimate, ways: Sequence[Keys], pairs: Pairs) -> list[tuple[Array, Any]]:
    """For each way of clustering, the scores summed by cluster, and by level and cluster."""
    width, absorbed = estimate.coordinates, _reported_levels(estimate)
    totals = [np.zeros((width, way.count)) for way in ways]
    entries: list[list[tuple[Any, ...]]] = [[] for _ in ways]
    for block, batch in pairs:
        scores = _scores(estimate, block)
        for way, total, listed in zip(ways, totals, entries):
            clusters = batch.of(way.of(batch.table))
            where = clusters.astype(np.intp)
            for sums, row in zip(total, scores.inner):
                np.add.at(sums, where, row)
            if absorbed:
                listed.append((scores.own, scores.levels, clusters))
    found = []
    for way, total, listed in zip(ways, totals, entries):
        own = 0
        if absorbed:
            values, levels, clusters = map(np.concatenate, zip(*listed))
            own = sparse.csr_array((values, (levels, clusters)), (absorbed, way.count))
        found.append((total, own))
    return found
