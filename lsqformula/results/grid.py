"""The reference grid behind adjusted means, as in emmeans: every combination of the predictors.

A category takes each of its levels, and so does a number that has just two values. Any other number
is held at its mean. A mean over the grid is taken term by term, each over its own predictors alone,
so the whole grid is never built. Effects of `shrink` stay at 0 unless the groups are named.
"""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import numpy as np
import pandas as pd

from lsqformula import limits
from lsqformula.data import dtypes
from lsqformula.errors import (
    DataError,
    OptionError,
    UnavailableError,
    check_limit,
    listing,
    nearest,
)
from lsqformula.formula.design import Design
from lsqformula.formula.evaluate import Batch, Table
from lsqformula.formula.expression import Column, Node, calls, column_names
from lsqformula.formula.fill import Filler
from lsqformula.formula.terms import TEMPORAL
from lsqformula.formula.terms.categories import seen_levels
from lsqformula.linalg.precise import Array
from lsqformula.results.linear import MeanRows, require_predictors, stays_at_zero
from lsqformula.results.model import Model
from lsqformula.results.nesting import Nest
from lsqformula.solving.problem import block_of

_BATCH_ROWS = 65_536


@dataclass(frozen=True)
class Grid:
    """The values of each predictor, and a design that reads just those."""

    design: Design
    values: Mapping[str, pd.Index]
    asked: Sequence[str]  # the predictors that make the cells, the last varying fastest
    derived: Mapping[str, Node]  # predictors that are categories computed from columns
    named: Collection[str]  # the predictors that are asked for, or set by `at=`
    nests: Sequence[Nest]

    @classmethod
    def of(
        cls, model: Model, asked: Sequence[str], at: Any, what: str, compared: Any = None
    ) -> "Grid":
        """The grid for some predictors, each named by its column or as the formula has it.

        If only differences are wanted, `compared` names the predictors that they are across.
        """
        at = {} if at is None else at
        if not isinstance(at, Mapping):
            raise OptionError("at= takes a dict from columns to values, such as {'age': [30, 60]}.")
        _check_settable(model, [*asked, *at] if compared is None else compared, what)
        design = model.estimate.design
        if design.effects:  # which stay at their mean over the rows
            design = replace(design, effects=(), storage="sparse")
        derived = _derived(design, at)
        design, aliases = _reading(design, derived)
        columns = column_names(*design.predictors)
        for name in (*asked, *at):
            if name not in aliases:
                raise OptionError(f"The model has no predictor {name!r}. {nearest(name, columns)}")
        asked = [aliases[name] for name in asked]
        if len(set(asked)) < len(asked):
            raise OptionError(f"{what} was given the same predictor twice in {asked}. Drop one.")
        values: dict[str, Any] = {
            c.node.name: c.levels for c in design.categories if isinstance(c.node, Column)
        }
        values |= {aliases[name]: _given(design, aliases[name], at[name]) for name in at}
        typical = _typical(model, [name for name in columns if name not in values], what)
        for name in asked:
            if name in typical and len(typical[name]) == 1:
                raise OptionError(
                    f"{name!r} is not a category. Give its values, as in at={{{name!r}: [1, 2]}}, "
                    "or use slopes."
                )
        values = {name: (values | typical)[name] for name in columns}
        named = {*asked, *(aliases[name] for name in at)}
        return cls(design, values, asked, derived, named, model.nests)

    @property
    def index(self) -> pd.Index:
        """The cells."""
        if len(self.asked) == 1:
            return self.values[self.asked[0]].rename(self.asked[0])
        return pd.MultiIndex.from_product([self.values[n] for n in self.asked], names=self.asked)

    def mean_rows(self) -> MeanRows:
        """Each cell's row: the mean of the design's columns over the other predictors."""
        design, cells = self.design, self._places(self.asked, self.design.layout.size)
        count, parts = len(cells[self.asked[0]]), {}

        def mean(*nodes: Node) -> tuple[MeanRows, Array]:
            """The mean rows for the cells that these expressions tell apart, and each cell's."""
            used, nests = self._with_nests(column_names(*nodes))
            own = [name for name in self.asked if name in used]
            others = [n for n in used if n not in own and len(self.values[n]) > 1]
            if (key := (*own, *others, *(nest.factors for nest in nests))) not in parts:
                parts[key] = self._means(own, others, nests)
            places = np.zeros(count, np.intp)
            for name in own:
                places = places * len(self.values[name]) + cells[name]
            return parts[key], places

        columns, offset, levels = np.zeros((count, design.layout.size)), np.zeros(count), None
        columns[:, 0] = 1.0
        for piece, start, _ in design.layout.placed:
            if stays_at_zero(piece, self.named):
                continue
            rows, places = mean(*(coding.node for coding in piece.codings))
            span = slice(start, start + piece.width)
            columns[:, span] = rows.columns[places, span]
        if design.offset is not None:
            rows, places = mean(design.offset)
            offset = rows.offset[places]
        if design.absorbed is not None and not stays_at_zero(design.absorbed, self.named):
            rows, places = mean(design.absorbed.codings[0].node)
            levels = rows.levels and rows.levels._replace(shares=rows.levels.shares[places])
        if not (np.isfinite(columns).all() and np.isfinite(offset).all()):
            raise DataError("A term is undefined at these values. Choose others with at=.")
        return MeanRows(columns, offset, levels)

    def _with_nests(self, used: list[str]) -> tuple[list[str], list[Nest]]:
        """Some predictors with all that share a nest with them, and those nests."""
        nests: dict[int, Nest] = {}
        for _ in self.nests:  # once for each, since one nest can lead to another
            for i, nest in enumerate(self.nests):
                reads = column_names(*(coding.node for coding in nest.codings(self.design)))
                if not set(reads).isdisjoint(used):
                    used, nests[i] = list(dict.fromkeys([*used, *reads])), nest
        return used, list(nests.values())

    def _places(self, names: Sequence[str], width: int) -> dict[str, Array]:
        """Every combination of some predictors, as places among their values.

        Each will need `width` numbers.
        """
        sizes = [len(self.values[name]) for name in names]
        what = f"The grid over {listing(names)} has {{}} values"
        cells = math.prod(sizes) * width
        check_limit(cells, limits.MEAN_CELLS, what, "Choose fewer with at=.")
        return dict(zip(names, np.indices(sizes).reshape(len(sizes), math.prod(sizes))))

    def _means(self, own: Sequence[str], others: Sequence[str], nests: Sequence[Nest]) -> MeanRows:
        """For each combination of `own`, the mean over `others`. The rest take any value."""
        design, places = self.design, self._places([*own, *others], self.design.layout.dense)
        count, each = (math.prod(len(self.values[n]) for n in names) for names in (own, others))
        first = np.zeros(count * each, np.intp)
        columns = {n: pd.Series(v.take(places.get(n, first))) for n, v in self.values.items()}
        batch = Table(columns, count * each).rows()
        for coding in design.categories:
            if coding.codes(batch).min() < 0:
                raise DataError(
                    f"The grid gives {coding.name} a level that the fit did not see. Choose "
                    "other values with at=."
                )
        block = block_of(Filler(design, targets=False), batch)
        offset = 0.0 if design.offset is None else batch.evaluate(design.offset)
        weights = np.ones((count, each))
        for nest in nests:
            averaged = set(column_names(nest.codings(design)[-1].node)).isdisjoint(own)
            weights *= nest.weights(design, batch, averaged).reshape(count, each)
        weights[~weights.any(axis=1)] = 1.0  # a cell that does not exist, and so is undetermined
        weights /= weights.sum(axis=1, keepdims=True)
        cells = np.arange(batch.size) // each
        return MeanRows.summed(
            design, block._replace(weights=weights.ravel()), offset, cells, count
        )


def _check_settable(model: Model, names: Sequence[str], what: str) -> None:
    """Refuse to set an absorbed effect, or to hold fixed a term that depends on time."""
    design = model.estimate.design
    require_predictors(model, what)
    absorbed = column_names(*(coding.node for coding in design.effects))
    for name in names:
        if name in absorbed:
            raise UnavailableError(
                f"{what} cannot set {name!r}, whose effects are absorbed. Read fit.effects, or "
                f"write C({name}) before the bar."
            )
    for coding in replace(design, effects=()).codings:
        if calls(coding.node, TEMPORAL):
            raise UnavailableError(
                f"{what} cannot hold {coding.name} fixed, since it depends on time. Use slopes or "
                "estimate, or compute it as a column first."
            )


def _reading(design: Design, derived: Mapping[str, Node]) -> tuple[Design, dict[str, str]]:
    """The design that reads each derived category as a column; and the column for each name
    that a caller may use, such as `dose` or `C(dose)`."""
    columns = {node: Column(name) for name, node in derived.items()}
    nodes = {coding.name: columns.get(coding.node, coding.node) for coding in design.codings}
    aliases = {name: node.name for name, node in nodes.items() if isinstance(node, Column)}
    design = design.rewritten(lambda node: columns.get(node, node), {})
    return design, aliases | {name: name for name in column_names(*design.predictors)}


def _derived(design: Design, at: Collection[str]) -> dict[str, Node]:
    """The categories such as `cut(x, 3)` that are predictors themselves, each under its name.

    That is its column's, if nothing else reads the column. A category follows its columns instead
    if the caller sets them, or if the model also uses them as they are.
    """
    computed = {c.node: c.name for c in design.categories if not isinstance(c.node, Column)}
    taken = {*at, *column_names(*(node for node in design.predictors if node not in computed))}
    reads = {node: column_names(node) for node in computed}
    found: dict[str, Node] = {}
    for node, name in computed.items():
        if taken.isdisjoint(reads[node]):
            shared = any(set(reads[node]) & set(reads[n]) for n in computed if n != node)
            found[name if shared or len(reads[node]) != 1 else reads[node][0]] = node
    return found


def _given(design: Design, name: str, given: Any) -> pd.Index:
    """The caller's values for a predictor."""
    values = pd.Index(given if pd.api.types.is_list_like(given) else [given], tupleize_cols=False)
    if not len(values) or values.hasnans:
        raise OptionError(f"at= needs at least one value for {name!r}, and none may be missing.")
    for coding in design.categories:
        if coding.node == Column(name) and coding.levels is not None:
            if ((places := dtypes.positions(values, coding.levels)) < 0).any():
                raise OptionError(
                    f"{name!r} has no level {listing(values[places < 0].tolist())}. Choose from "
                    f"{listing(coding.levels[:100].tolist(), 12)}."
                )
            return coding.levels[places]
    wanted, found = design.kinds[name], dtypes.kind_of(pd.Series(values), name)
    if wanted in ("date", "zoned") and found == "text":
        return pd.DatetimeIndex(values)
    if wanted not in dtypes.LABELS and found != wanted.replace("zoned", "date"):
        raise OptionError(f"at= must give {dtypes.NOUNS[wanted]} for {name!r}, not {given!r}.")
    return values


def _typical(model: Model, names: Sequence[str], what: str) -> dict[str, pd.Index]:
    """For each column: its distinct values if they are labels or two numbers, else its mean."""
    if not names:
        return {}
    if model.problem is None:
        raise UnavailableError(
            f"{what} needs the mean of {listing(names)}, which a saved model does not hold. Give "
            "values with at=."
        )
    rows, kinds = model.require_problem(what).rows, model.estimate.design.kinds
    numbers = [name for name in names if kinds[name] not in dtypes.LABELS]

    def survey(values: Array) -> tuple[Array, set[float]]:
        """Some values' count and sum, and three that differ if there are so many."""
        values = values[~np.isnan(values)]
        ends = {values.min(), values.max()} if len(values) else set()
        inner = values[(values > min(ends, default=0)) & (values < max(ends, default=0))]
        return np.array([len(values), values.sum()]), ends | set(inner[:1])

    def merge(a: list[Any], b: list[Any]) -> list[Any]:
        return [(x + y, set(list(s | t)[:3])) for (x, s), (y, t) in zip(a, b)]

    def task(batches: Iterator[Batch]) -> list[Any]:
        return reduce(merge, ([survey(b.evaluate(Column(n))) for n in numbers] for b in batches))

    surveys = zip(numbers, rows.reduce(task, merge, _BATCH_ROWS) if numbers else ())
    found = {
        name: as_stored(np.array([total / count]), rows.head, name)
        for name, ((count, total), some) in surveys
        if len(some) != 2
    }
    seen = seen_levels(rows, [Column(name) for name in names if name not in found])
    return found | {column_names(node)[0]: some.levels() for node, some in seen.items()}


def as_stored(numbers: Array, table: Table, name: str) -> pd.Index:
    """Numbers as values of a column's own kind: dates and spans are counted in days."""
    kind = table.kind(Column(name))
    if kind == "date":
        zone = dtypes.as_dates(table.columns[name].iloc[:1]).dt.tz
        return pd.to_datetime(dtypes.dates_at(numbers), utc=True).tz_convert(zone)
    return pd.to_timedelta(numbers, "D") if kind == "span" else pd.Index(numbers)
