"""The reference grid behind adjusted means, as in emmeans: every combination of the predictors.

A category takes each of its levels, and so does a number that has just two values. Any other number
is held at its mean. A mean over the grid is taken term by term, each over its own predictors alone,
so the whole grid is never built. Effects of `shrink` stay at 0 unless the groups are named.

A grid `over_rows` has only the predictors that the caller named. The others keep each row's values.

A cell is one combination of the predictors that were asked for. A design describes the columns of
the design matrix. Its pieces are the columns of one term each, and a piece's codings are the
columns of its factors. A nest is a term such as a/b, in which each level of a has its own levels of
b. A batch is some rows of the data, and its block is those rows of [1 X y] as arrays.
"""

import itertools
import math
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, NamedTuple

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
from lsqformula.formula.expression import NONE, Column, Node, calls, column_names, with_children
from lsqformula.formula.fill import Filler
from lsqformula.formula.levels import distinct_values
from lsqformula.formula.outcomes import trials_of
from lsqformula.formula.terms import TEMPORAL
from lsqformula.linalg.precise import Array
from lsqformula.results.mean_rows import MeanRows, require_predictors, stays_at_zero
from lsqformula.results.model import Model
from lsqformula.results.nesting import Nest
from lsqformula.results.random_effects import refuse_absorbed_groups
from lsqformula.solving.problem import block_of

UNDEFINED = "A term is undefined at these values. Choose others with at=."
_BATCH_ROWS = 65_536
_MOST_NAMED = 12  # of the predictors in a description


@dataclass(frozen=True)
class Grid:
    """The values of each predictor, and a design that reads just those."""

    design: Design
    values: Mapping[str, pd.Index]
    asked: Sequence[str]  # the predictors whose combinations are the cells, the last the fastest
    derived: Mapping[str, Node]  # predictors that are categories computed from columns
    named: Collection[str]  # the predictors that are asked for, or set by `at=`
    nests: Sequence[Nest]
    over_rows: bool = False

    @classmethod
    def build(
        cls,
        model: Model,
        asked: Sequence[str],
        at: Mapping[str, Any] | None,
        what: str,
        compared: Sequence[str] | None = None,
        over_rows: bool = False,
    ) -> "Grid":
        """Build the grid for some predictors, each named by its column or as the formula has it.

        `at` gives values in place of a predictor's levels or mean, and `what` names the public
        call in errors. If only differences are wanted, `compared` names what they are across.
        """
        at = {} if at is None else at
        if not isinstance(at, Mapping):
            raise OptionError("at= takes a dict from columns to values, such as {'age': [30, 60]}.")
        _check_settable(model, [*asked, *at] if compared is None or over_rows else compared, what)
        design = model.estimate.design
        if design.effects and not over_rows:  # these stay at their mean, and are not in the grid
            design = replace(design, effects=(), storage="sparse")
        derived = _derived_categories(design, at)
        if over_rows:
            derived = _only_named(design, derived, {*asked, *at})
        design, column_of = _reading_as_columns(design, derived)
        for name in (*asked, *at):
            if name not in column_of:
                hint = nearest(name, column_names(*design.predictors))
                raise OptionError(f"The model has no predictor {name!r}. {hint}")
        asked = [column_of[name] for name in asked]
        if len(set(asked)) < len(asked):
            raise OptionError(f"{what} was given the same predictor twice in {asked}. Drop one.")
        given = {column_of[name]: values for name, values in at.items()}
        named = {*asked, *given}
        columns = [n for n in column_names(*design.predictors) if n in named or not over_rows]
        values = _predictor_values(model, design, columns, asked, given, what)
        return cls(design, values, asked, derived, named, model.nests, over_rows)

    @property
    def index(self) -> pd.Index:
        """The labels of the cells."""
        if len(self.asked) == 1:
            return self.values[self.asked[0]].rename(self.asked[0])
        return pd.MultiIndex.from_product([self.values[n] for n in self.asked], names=self.asked)

    def settings(self) -> list[list[dict[str, pd.Index]]]:
        """List for each cell the combinations of values that it averages over."""
        others = [name for name in self.values if name not in self.asked]
        self._combinations([*self.asked, *others], self.design.layout.size)  # checks the limit

        def combinations(names: Sequence[str]) -> list[dict[str, pd.Index]]:
            choices = ([self.values[n][[i]] for i in range(len(self.values[n]))] for n in names)
            return [dict(zip(names, chosen)) for chosen in itertools.product(*choices)]

        within = combinations(others)
        return [[cell | other for other in within] for cell in combinations(self.asked)]

    def description(self, model: Model) -> str:
        """Say what the cells average over, and what they hold fixed."""
        design = self.design
        counted = [piece for piece in design.pieces if not stays_at_zero(piece, self.named)]
        read = column_names(
            *(coding.node for piece in counted for coding in piece.codings),
            *(node for _, node in design.offsets),
        )
        others = {n: v for n, v in self.values.items() if n in read and n not in self.asked}
        averaged = [self._averaged(name) for name, values in others.items() if len(values) > 1]
        if self.over_rows:
            averaged.insert(0, the_rows(model))
        at_zero = len(counted) < len(design.pieces)
        if at_zero and self.over_rows and model.estimate.family is not None:
            averaged[0] += " and the random effects"
            at_zero = False
        fixed = [f"{name} = {short(v[0])}" for name, v in others.items() if len(v) == 1]
        clauses = []
        if averaged:
            clauses.append(f"averaged over {_first_few(averaged)}")
        if fixed:
            clauses.append(f"at {_first_few(fixed)}")
        fitted = model.estimate.design
        if fitted.effects and not self.over_rows:
            rows = (
                "the rows of levels whose response varies" if fitted.constant_rows else "the rows"
            )
            names = _first_few([effect.name for effect in fitted.effects])
            clauses.append(f"with the effects of {names} at their mean over {rows}")
        if at_zero:
            clauses.append("with random effects at 0")
        text = "; ".join(clauses)
        return text and f"{text[0].upper()}{text[1:]}."

    def _averaged(self, name: str) -> str:
        """Name a predictor that is averaged over: with the caller's values, or as its category."""
        if name in self.named:
            return f"{name} ({_first_few([short(value) for value in self.values[name]])})"
        codings = (c for c in self.design.categories if c.node == Column(name))
        return next(codings).name if name in self.derived else name

    def mean_rows(self) -> MeanRows:
        """Return each cell's row of the design matrix, averaged over the other predictors."""
        design = self.design
        cells = self._combinations(self.asked, design.layout.size)
        count = len(cells[self.asked[0]])
        averages: dict[tuple[Hashable, ...], MeanRows] = {}  # terms with the same inputs share one

        def average_for(*nodes: Node) -> tuple[MeanRows, Array]:
            """Average over just the predictors that some expressions read.

            Return the mean rows, and for each of the grid's cells the position of its row.
            """
            read, nests = self._with_nests(column_names(*nodes))
            fixed = [name for name in self.asked if name in read]
            averaged = [name for name in read if name not in fixed and len(self.values[name]) > 1]
            key = (*fixed, *averaged, *(nest.factors for nest in nests))
            if key not in averages:
                averages[key] = self._average(fixed, averaged, nests)
            row_of_cell = np.zeros(count, np.intp)
            for name in fixed:
                row_of_cell = row_of_cell * len(self.values[name]) + cells[name]
            return averages[key], row_of_cell

        columns = np.zeros((count, design.layout.size))
        columns[:, 0] = 1.0
        for piece, start, _ in design.layout.placed:
            if not stays_at_zero(piece, self.named):
                rows, row_of_cell = average_for(*(coding.node for coding in piece.codings))
                span = slice(start, start + piece.width)
                columns[:, span] = rows.columns[row_of_cell, span]
        offset = np.zeros(count)
        if design.offset is not None:
            rows, row_of_cell = average_for(design.offset)
            offset = rows.offset[row_of_cell]
        levels = None
        refuse_absorbed_groups(design, self.named)
        if design.absorbed is not None and not stays_at_zero(design.absorbed, self.named):
            rows, row_of_cell = average_for(design.absorbed.codings[0].node)
            levels = rows.levels and rows.levels._replace(shares=rows.levels.shares[row_of_cell])
        if not (np.isfinite(columns).all() and np.isfinite(offset).all()):
            raise DataError(UNDEFINED)
        return MeanRows(columns, offset, levels)

    def _with_nests(self, names: list[str]) -> tuple[list[str], list[Nest]]:
        """Add to some predictors all that share a nest with them. Return them, and those nests."""
        nests: dict[int, Nest] = {}
        for _ in self.nests:  # once for each, since one nest can lead to another
            for i, nest in enumerate(self.nests):
                in_nest = column_names(*(coding.node for coding in nest.codings(self.design)))
                if not set(in_nest).isdisjoint(names):
                    names = list(dict.fromkeys([*names, *in_nest]))
                    nests[i] = nest
        return names, list(nests.values())

    def _combinations(self, names: Sequence[str], width: int) -> dict[str, Array]:
        """List every combination of some predictors, as positions among each one's values.

        Refuse if that is too many, given that each will need `width` numbers.
        """
        sizes = [len(self.values[name]) for name in names]
        count = math.prod(sizes)
        what = f"The grid over {listing(names)} has {{}} values"
        check_limit(count * width, limits.MEAN_CELLS, what, "Choose fewer with at=.")
        return dict(zip(names, np.indices(sizes).reshape(len(sizes), count)))

    def _average(
        self, fixed: Sequence[str], averaged: Sequence[str], nests: Sequence[Nest]
    ) -> MeanRows:
        """For each combination of `fixed`, average the design's rows over those of `averaged`.

        Any other predictor takes its first value, so the columns that read it mean nothing.
        """
        design = self.design
        positions = self._combinations([*fixed, *averaged], design.layout.dense)
        cell_count = math.prod(len(self.values[name]) for name in fixed)
        rows_per_cell = math.prod(len(self.values[name]) for name in averaged)
        first = np.zeros(cell_count * rows_per_cell, np.intp)
        columns = {
            name: pd.Series(values.take(positions.get(name, first)))
            for name, values in self.values.items()
        }
        batch = Table(columns, len(first)).rows()
        check_levels(design, batch)

        weights = np.ones((cell_count, rows_per_cell))
        for nest in nests:
            inner_is_averaged = set(column_names(nest.codings(design)[-1].node)).isdisjoint(fixed)
            weights *= nest.weights(design, batch, inner_is_averaged).reshape(weights.shape)
        weights[~weights.any(axis=1)] = 1.0  # a cell that does not exist, and so is not estimable
        weights /= weights.sum(axis=1, keepdims=True)

        block = block_of(Filler(design, targets=False), batch)._replace(weights=weights.ravel())
        offset = 0.0 if design.offset is None else batch.evaluate(design.offset)
        cells = np.arange(batch.size) // rows_per_cell
        return MeanRows.summed(design, block, offset, cells, cell_count)


def check_levels(design: Design, batch: Batch) -> None:
    """Refuse values of the predictors that give some category a level unknown to the fit."""
    for coding in design.categories:
        if coding.codes(batch).min(initial=0) < 0:
            raise DataError(
                f"The grid gives {coding.name} a level that the fit did not see. Choose other "
                "values with at=."
            )


def has_weighted_rows(model: Model) -> bool:
    """Tell whether a row stands for as many cases as its weight: people sampled, or trials."""
    family = model.estimate.family
    is_binomial = family is not None and family.name == "binomial"
    has_trials = trials_of(model.estimate.design.responses[0].node) is not None
    return model.sampled or (is_binomial and (has_trials or model.weights is not None))


def the_rows(model: Model) -> str:
    """Name the rows that an average is taken over."""
    if not has_weighted_rows(model):
        return "the rows"
    return f"the rows, weighted by {model.weights or 'their trials'}"


def short(value: object) -> str:
    """Write a predictor's value briefly: a date without its time, a fraction to four digits."""
    if isinstance(value, pd.Timestamp):
        return f"{value:%Y-%m-%d}"
    if isinstance(value, float) and value % 1:
        return f"{value:.4g}" if abs(value) < 1_000 else f"{value:.1f}"
    return str(value).removesuffix(".0") if isinstance(value, float) else str(value)


def _first_few(items: Sequence[str]) -> str:
    items = list(dict.fromkeys(items))
    more = f" and {len(items) - _MOST_NAMED:,} more" if len(items) > _MOST_NAMED else ""
    return ", ".join(items[:_MOST_NAMED]) + more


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


def _derived_categories(design: Design, set_by_caller: Collection[str]) -> dict[str, Node]:
    """Return, by name, the categories such as `cut(x, 3)` that count as predictors themselves.

    Such a category takes its column's name, if it reads one column that nothing else reads. It is
    no predictor, but follows its columns, if the caller sets them or another term uses them.
    """
    computed = {c.node: c.name for c in design.categories if not isinstance(c.node, Column)}
    blanks: dict[Node, Node] = dict.fromkeys(computed, NONE)
    other_predictors = (_replaced(node, blanks) for node in design.predictors)
    used_elsewhere = {*set_by_caller, *column_names(*other_predictors)}
    derived: dict[str, Node] = {}
    for node, name in computed.items():
        columns = column_names(node)
        if used_elsewhere.isdisjoint(columns):
            in_other_categories = column_names(*(other for other in computed if other != node))
            has_own_column = len(columns) == 1 and columns[0] not in in_other_categories
            derived[columns[0] if has_own_column else name] = node
    return derived


def _only_named(
    design: Design, derived: Mapping[str, Node], named: Collection[str]
) -> dict[str, Node]:
    """Keep the derived categories that the caller named, by their column or as in the formula."""
    nodes = {coding.node for coding in design.categories if coding.name in named}
    return {name: node for name, node in derived.items() if name in named or node in nodes}


def _replaced(node: Node, new: Mapping[Node, Node]) -> Node:
    """Replace some categories wherever an expression reads them, as s(x, by=g) does."""
    return new[node] if node in new else with_children(node, lambda child: _replaced(child, new))


def _reading_as_columns(
    design: Design, derived: Mapping[str, Node]
) -> tuple[Design, dict[str, str]]:
    """Rewrite a design to read each derived category as a column of the grid.

    Also return the column for each name that a caller may use, such as `dose` or `C(dose)`.
    """
    columns = {node: Column(name) for name, node in derived.items()}
    nodes = {coding.name: columns.get(coding.node, coding.node) for coding in design.codings}
    column_of = {name: node.name for name, node in nodes.items() if isinstance(node, Column)}
    design = design.rewritten(lambda node: _replaced(node, columns))
    return design, column_of | {name: name for name in column_names(*design.predictors)}


def _predictor_values(
    model: Model,
    design: Design,
    columns: Sequence[str],
    asked: Sequence[str],
    given: Mapping[str, Any],
    what: str,
) -> dict[str, pd.Index]:
    """Return the values of some columns that the grid's design reads.

    They are those `given` by `at=`, or else a category's levels, or else typical values from the
    fit's rows. A predictor that is `asked` for cannot be left at its mean.
    """
    values = {c.node.name: c.levels for c in design.categories if isinstance(c.node, Column)}
    values |= {name: _checked_values(design, name, given[name]) for name in given}
    typical = _typical_values(model, [name for name in columns if name not in values], what)
    for name in asked:
        if name in typical and len(typical[name]) == 1:
            raise OptionError(
                f"{name!r} is not a category. Give its values, as in at={{{name!r}: [1, 2]}}, "
                "or use slopes."
            )
    values |= typical
    return {name: values[name] for name in columns}


def _checked_values(design: Design, name: str, given: Any) -> pd.Index:
    """Check the caller's values for a predictor, and return them in the type that the fit saw."""
    values = pd.Index(given if pd.api.types.is_list_like(given) else [given], tupleize_cols=False)
    if not len(values) or values.hasnans:
        raise OptionError(f"at= needs at least one value for {name!r}, and none may be missing.")
    for coding in design.categories:
        if coding.node == Column(name) and coding.levels is not None:
            codes = dtypes.positions(values, coding.levels)
            if (codes < 0).any():
                raise OptionError(
                    f"{name!r} has no level {listing(values[codes < 0].tolist())}. Choose from "
                    f"{listing(coding.levels[:100].tolist(), 12)}."
                )
            return coding.levels[codes]
    wanted = design.kinds[name]
    kind = dtypes.kind_of(pd.Series(values), name)
    if wanted in ("date", "zoned") and kind == "text":
        return pd.DatetimeIndex(values)
    if wanted not in dtypes.LABELS and kind != wanted.replace("zoned", "date"):
        raise OptionError(f"at= must give {dtypes.NOUNS[wanted]} for {name!r}, not {given!r}.")
    return values


class _Survey(NamedTuple):
    """What a pass learns of a numeric column: its mean, and whether it has just two values."""

    weight: float
    total: float
    distinct: set[float]  # all the values if there are under three, and else any three

    @classmethod
    def of(cls, values: Array, weights: Array) -> "_Survey":
        """Summarise some rows' values, leaving out those that are missing."""
        present = ~np.isnan(values)
        values = values[present]
        weights = weights[present]
        if not len(values):
            return cls(0, 0.0, set())
        low, high = values.min(), values.max()
        between = values[(values > low) & (values < high)]
        return cls(weights.sum(), (weights * values).sum(), {low, high, *between[:1]})

    def merge(self, other: "_Survey") -> "_Survey":
        distinct = set(list(self.distinct | other.distinct)[:3])
        return _Survey(self.weight + other.weight, self.total + other.total, distinct)


def _typical_values(model: Model, names: Sequence[str], what: str) -> dict[str, pd.Index]:
    """Return each column's distinct values if they are labels or two numbers, and else its mean."""
    if not names:
        return {}
    if model.problem is None:
        raise UnavailableError(
            f"{what} needs the mean of {listing(names)}, which a saved model does not hold. Give "
            "values with at=."
        )
    rows = model.require_problem(what).rows
    numeric = [name for name in names if model.estimate.design.kinds[name] not in dtypes.LABELS]

    sampling_weights = rows.selection.weights if model.sampled else None

    def survey(batch: Batch) -> list[_Survey]:
        weights = batch.evaluate(sampling_weights) if sampling_weights else np.ones(batch.size)
        return [_Survey.of(batch.evaluate(Column(name)), weights) for name in numeric]

    def merge(a: list[_Survey], b: list[_Survey]) -> list[_Survey]:
        return list(map(_Survey.merge, a, b))

    def task(batches: Iterator[Batch]) -> list[_Survey]:
        return reduce(merge, map(survey, batches))

    surveys = rows.reduce(task, merge, _BATCH_ROWS) if numeric else []
    means = {
        name: in_column_type(np.array([seen_values.total]) / seen_values.weight, rows.head, name)
        for name, seen_values in zip(numeric, surveys)
        if len(seen_values.distinct) != 2
    }
    seen = distinct_values(rows, [Column(name) for name in names if name not in means])
    return means | {
        column_names(node)[0]: seen_values.levels() for node, seen_values in seen.items()
    }


def in_column_type(numbers: Array, table: Table, name: str) -> pd.Index:
    """Convert numbers back to the type of a column. Dates and spans are counted in days."""
    kind = table.kind(Column(name))
    if kind == "date":
        zone = dtypes.as_dates(table.columns[name].iloc[:1]).dt.tz
        return pd.to_datetime(dtypes.dates_at(numbers), utc=True).tz_convert(zone)
    return pd.to_timedelta(numbers, "D") if kind == "span" else pd.Index(numbers)
