"""Means, scales, polynomials and knots, learned for every group at once.

A separate fit turns `scale(x)` into `(x - mean) / sd`. Here the constants become tables with an
entry for each group, which each row looks up, so one design serves all the groups. A term with no
such form here makes `fit_by` fit the groups one at a time.
"""

from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd

from lsqformula.formula.design import Design
from lsqformula.formula.evaluate import Batch, Table
from lsqformula.formula.expression import (
    Call,
    Column,
    Const,
    Foreign,
    Named,
    Node,
    call,
    learns,
    plain,
    walk,
    with_children,
)
from lsqformula.formula.formula import Formula
from lsqformula.formula.terms import LEARNERS, TERMS, Term, register
from lsqformula.linalg import spline_tables
from lsqformula.linalg.precise import Array
from lsqformula.parallel import cached_property

GROUP = Column("(group)")  # each row's group, by number
# A spread below this share of the mean may be rounding, which a separate fit tells exactly.
_FLAT = 1e-12


class _NoTable(Exception):
    """A term, or one of its options, cannot be learned for all groups at once."""


def _entry(table: Foreign, groups: Array) -> Array:
    return table.value.take(groups.astype(np.intp), axis=-1)


def _curves(table: Foreign, groups: Array, x: Array) -> Array:
    return table.value(groups.astype(np.intp), x)


register(Term("group_entry", compute=_entry), Term("group_curves", compute=_curves))


def looked_up(table: Array) -> Node:
    """Each row's entry in a table with one for each group."""
    return call("group_entry", Const(Foreign(None, np.nan_to_num(table, nan=1.0))), GROUP)


class _Values:
    """An expression's values, sorted within each group. `apart` marks groups to fit separately."""

    def __init__(self, node: Node, values: Array, sizes: Array, apart: Array) -> None:
        self.node, self.values, self.sizes, self.apart = node, values, sizes, apart
        self.starts = np.minimum(sizes.cumsum() - sizes, len(values) - 1)

    def total(self, values: Array) -> Array:
        sums = np.zeros(len(self.sizes))
        sums[self.sizes > 0] = np.add.reduceat(values, self.starts[self.sizes > 0])
        return sums

    @cached_property
    def mean(self) -> Array:
        mean = self.total(self.values) / self.sizes
        self.apart |= ~(np.sqrt(self.variance(0, mean)) > _FLAT * np.abs(mean))
        return mean

    def variance(self, ddof: Any, about: Array | None = None) -> Array:
        apart = self.values - (self.mean if about is None else about).repeat(self.sizes)
        return self.total(apart * apart) / (self.sizes - ddof)

    @cached_property
    def ordered(self) -> Array:
        ordered = self.values.copy()
        for start, stop in pairwise([0, *self.sizes.cumsum().tolist()]):
            ordered[start:stop].sort()
        return ordered

    @cached_property
    def distinct(self) -> "_Values":
        new = np.append(True, self.ordered[1:] != self.ordered[:-1])
        new[self.starts[self.sizes > 0]] = True
        return _Values(self.node, self.ordered[new], self.total(new * 1.0).astype(int), self.apart)

    def quantiles(self, levels: Array) -> Array:
        """(levels, groups), interpolated as NumPy does."""
        ranks = levels[:, None] * np.maximum(self.sizes - 1, 0)
        low, high = (self.ordered[self.starts + r(ranks).astype(int)] for r in (np.floor, np.ceil))
        return low + (high - low) * (ranks % 1)

    def knots(self, df: Any, spare: int, knots: Any, others: tuple[Any, ...]) -> Array:
        """Each group's least value, its inner knots and its greatest: (groups, knots)."""
        if any(
            option is not None and option is not False and option != "extend" for option in others
        ):
            raise _NoTable
        count = np.size(knots) if knots is not None else 0 if df is None else int(df) - spare
        found = self.quantiles(np.linspace(0, 1, count + 2)).T
        if knots is not None:
            found[:, 1:-1] = np.sort(np.ravel(knots))
        tied: Any = ~(np.diff(found) > 0).all(axis=1)
        self.apart |= tied
        return np.where(tied[:, None], np.arange(count + 2), found)

    def through(self, curves: spline_tables.Curves) -> Node:
        return call("group_curves", Const(Foreign(None, curves)), GROUP, self.node)


def _scale(x: _Values, center: Any = True, scale: Any = True, ddof: Any = 1) -> Node:
    if not (isinstance(center, bool) and isinstance(scale, bool)):
        raise _NoTable
    origin = x.mean * center
    node = call("subtract", x.node, looked_up(origin))
    if not scale:
        return node
    spread = np.sqrt(x.variance(ddof, origin))
    return call("divide", node, looked_up(np.where(x.apart, 1.0, spread)))


def _poly(x: _Values, degree: Any = 1, raw: Any = False) -> Node:
    """Stieltjes' procedure in every group."""
    if raw:
        return call("powers", x.node, int(degree), 0.0, 1.0)
    x.apart |= x.distinct.sizes <= degree
    centres, norms, t = [], [], x.values - x.mean.repeat(x.sizes)
    before, current = np.zeros(len(t)), np.ones(len(t))
    for k in range(int(degree) + 1):
        norms.append(np.sqrt(x.total(current * current)))
        if k < degree:
            norm = norms[-1].repeat(x.sizes)
            current /= norm
            following = t * current - norm * before
            centres.append(x.total(following * current))
            before, current = current, following - centres[-1].repeat(x.sizes) * current
    tables = np.array(centres) + x.mean, np.array(norms)
    return call("orthogonal", x.node, *(looked_up(np.where(x.apart, 1.0, t)) for t in tables))


def _bs(x: _Values, df: Any, knots: Any, degree: Any, first: Any, *others: Any) -> Node:
    if not degree:
        raise _NoTable
    found = x.knots(df, int(degree) + bool(first), knots, others)
    return x.through(spline_tables.b_splines(found, int(degree), bool(first)))


def _ns(x: _Values, df: Any, knots: Any, first: Any, *others: Any) -> Node:
    found = x.knots(df, 1 + bool(first), knots, others)
    return x.through(spline_tables.natural_splines(found, bool(first)))


def _cr(x: _Values, df: Any, knots: Any, *others: Any) -> Node:
    return x.through(spline_tables.cardinal_splines(x.distinct.knots(df, 2, knots, others)))


def _quantile(x: _Values, level: Any) -> Node:
    if np.ndim(level):
        raise _NoTable
    return looked_up(x.quantiles(np.array([level], float))[0])


_LEARNERS: dict[Any, Callable[..., Node]] = {
    "center": lambda x: _scale(x, scale=False),
    "scale": _scale,
    "standardize": _scale,
    "mean": lambda x: looked_up(x.mean),
    "var": lambda x, ddof: looked_up(x.variance(ddof)),
    "std": lambda x, ddof: looked_up(np.sqrt(x.variance(ddof))),
    "min": lambda x: _quantile(x, 0),
    "max": lambda x: _quantile(x, 1),
    "quantile": _quantile,
    "poly": _poly,
    "bs": _bs,
    "ns": _ns,
    "cr": _cr,
}


def numbered(table: Table, keys: Array) -> Table:
    """A table with the column `GROUP`."""
    columns = {**table.columns, GROUP.name: pd.Series(np.maximum(keys, 0), copy=False)}
    return Table(columns, table.size, table.start, table.clock)


def has_tables(formula: Formula, design: Design) -> bool:
    """Whether all that the formula learns, levels aside, may have a form here."""
    names = {part.name for part in formula.stateful}
    numeric = {c.name for c in design.codings if c.levels is None}
    numeric |= {part.name for part in (*design.responses, *design.offsets)}
    found = [node for part in formula.stateful for node in walk(part.node) if learns(node)]
    functions = [node.function for node in found if isinstance(node, Call)]
    return names <= numeric and all(
        isinstance(name, str) and (name in _LEARNERS or not _is_special(name)) for name in functions
    )


def _is_special(name: str) -> bool:
    """Whether a function learns, or needs its arguments as more than numbers in a row."""
    return name in LEARNERS or TERMS[name].compute is None


def by_group(
    formula: Formula, design: Design, batch: Batch, count: int
) -> tuple[Design, Array] | None:
    """The design with each group's own constants, and a mask of the groups that it cannot serve.

    `batch` is all the rows in use, with the column `GROUP`.
    """
    keys = batch.stored(GROUP).astype(np.min_scalar_type(count))
    order, sizes = keys.argsort(kind="stable"), np.bincount(keys, minlength=count)
    apart, known = sizes < 2, dict[Node, _Values]()

    def learn(node: Node) -> Node:
        node = with_children(node, learn)
        if not (isinstance(node, Call) and node.function in LEARNERS):
            return node
        x, *settings = node.args
        if node.function not in _LEARNERS or not all(isinstance(s, Const) for s in settings):
            raise _NoTable
        if x not in known:
            if batch.table.kind(x) != "number":
                raise _NoTable
            known[x] = _Values(x, batch.evaluate(x).take(order), sizes, apart)
        return _LEARNERS[node.function](known[x], *map(plain, settings))

    try:
        with np.errstate(all="ignore"):
            nodes = {name: learn(node) for name, node in formula.stateful}
    except _NoTable:
        return None
    pooled = {c.node: nodes[c.name] for c in design.codings if c.name in nodes}
    widest = {c.node: c.name for c in sorted(design.codings, key=lambda c: c.width)}
    pooled = {node: nodes[widest[node]] for node in pooled}  # lower degrees share the highest's
    design = design.rewritten(lambda node: pooled.get(node, node), {})

    def renewed(parts: tuple[Named, ...]) -> tuple[Named, ...]:
        return tuple(Named(name, nodes.get(name, node)) for name, node in parts)

    design = replace(design, responses=renewed(design.responses), offsets=renewed(design.offsets))
    return design, apart
