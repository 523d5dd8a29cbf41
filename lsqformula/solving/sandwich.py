"""Robust and clustered covariances, from a further pass over the rows."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from lsqformula import limits
from lsqformula.errors import DataError, check_limit
from lsqformula.formula.evaluate import Batch
from lsqformula.linalg import products
from lsqformula.linalg.block import Block
from lsqformula.linalg.precise import Array
from lsqformula.rows.labels import Labels
from lsqformula.solving import rowwise
from lsqformula.solving.covariance import Covariance, Meat, StandardErrors
from lsqformula.solving.estimate import Estimate
from lsqformula.solving.problem import Problem

Pairs = Iterator[tuple[Block, Batch]]
_FULL_LEVERAGE = 1 - 1e-10


class _Scores(NamedTuple):
    """Each row's pull on the coordinates; and, where they exist, on its own level's mean."""

    inner: Array  # (coordinates, rows)
    own: Any = None
    levels: Any = None
    series: Any = None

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
    if regression.absorber is None:
        return _Scores(inner)
    own = pull * regression.absorber.leverage(block)
    if estimate.baseline is not None:
        inner = np.vstack([inner, own * (block.levels == estimate.baseline)])
    return _Scores(inner, own, block.levels)


class _Sum:
    """A meat being added up in place, since a million levels make it large."""

    def __init__(self, estimate: Estimate) -> None:
        width, absorbed = estimate.coordinates, estimate.design.absorbed_levels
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
    problem: Problem, estimate: Estimate, asked: StandardErrors, plain: Covariance
) -> Covariance:
    """The covariance that was asked for, in place of the classical one."""
    kind, extra = asked.kind, len(estimate.regression.root)
    if kind == "cluster":
        return _clustered(problem, estimate, asked.cluster, plain)
    if kind == "HAC":
        lags = int(asked.maxlags or 0)
        task, merge = partial(_serial, estimate, lags), partial(_joined, estimate, lags)
        meat = problem.reduce_pairs(task, merge, extra).meat
        return replace(plain, kind=f"HAC, {lags} lags", meat=meat)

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
        total.add(a, b, 2 * (1 - lag / (lags + 1)))


def _last(scores: _Scores, count: int) -> _Scores:
    return scores.cut(np.arange(max(scores.size - count, 0), scores.size))


def _serial(estimate: Estimate, lags: int, pairs: Pairs) -> _Run:
    total, head, tail = _Sum(estimate), None, None
    for block, batch in pairs:
        scores, clock = _scores(estimate, block), batch.table.clock
        if clock is not None and clock.calendar.panel is not None:
            scores = scores._replace(series=batch.of(clock.series))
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
    problem: Problem, estimate: Estimate, names: tuple[str, ...], plain: Covariance
) -> Covariance:
    sets = [[name] for name in names] + ([list(names)] if len(names) == 2 else [])
    ways = [Labels.learn(problem.rows, columns) for columns in sets]
    width, kind = estimate.coordinates, f"clustered by {' and '.join(names)}"
    for name, way in zip(names, ways):
        if way.count < 2 and problem.rows.vetted:  # one group must not stop the others
            reason = f"its rows have one value of {name!r}"
            return replace(plain, kind=kind, df=0, meat=plain.meat.times(np.nan), reason=reason)
        if way.count < 2:
            raise DataError(
                f"cluster={name!r} has one value in all the rows used. Clustering needs at least "
                "two."
            )
    most = max(way.count for way in ways)
    what = f"Clustering on {' and '.join(names)} needs {{}} sums"
    check_limit(most * width, limits.GRAM_CELLS, what, "Use coarser clusters or fewer terms.")

    def merge(a: list[tuple[Array, Any]], b: list[tuple[Array, Any]]) -> list[tuple[Array, Any]]:
        return [(x + y, s + t) for (x, s), (y, t) in zip(a, b)]

    totals = problem.reduce_pairs(partial(_by_cluster, estimate, ways), merge, width, span=2 * most)
    meats = []
    for way, sign, (inner, own) in zip(ways, (1, 1, -1), totals):
        meat = Meat(inner @ inner.T)
        if estimate.design.absorbed_levels:
            meat = Meat(meat.inner, own @ inner.T, np.asarray(own.power(2).sum(axis=1)).ravel())
        correction = way.count / (way.count - 1) * (estimate.sums.rows - 1) / plain.df
        meats.append(meat.times(sign * correction))
    return replace(
        plain,
        kind=kind,
        df=min(way.count for way in ways) - 1,
        meat=reduce(Meat.plus, meats),
        reason="the two-way clustered variance is negative" if len(names) == 2 else "",
    )


def _by_cluster(estimate: Estimate, ways: list[Labels], pairs: Pairs) -> list[tuple[Array, Any]]:
    """For each way of clustering, the scores summed by cluster, and by level and cluster."""
    width, absorbed = estimate.coordinates, estimate.design.absorbed_levels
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
