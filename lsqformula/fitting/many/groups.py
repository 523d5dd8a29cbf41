"""A fit for each group, equal to a separate fit of the group's rows.

Least squares groups are solved together. Any other estimator, and the odd group whose own columns
would differ from those of the rest, is fitted by itself.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from lsqformula.data.sources import Source
from lsqformula.data.sources.frames import Frame
from lsqformula.errors import DataError, UnavailableError
from lsqformula.fitting.fit import pose
from lsqformula.fitting.many import learned, shared
from lsqformula.fitting.many.collection import (
    Collection,
    FitTable,
    assembled,
    one_response,
    rows_by_key,
)
from lsqformula.fitting.many.members import Members
from lsqformula.fitting.many.together import Together
from lsqformula.fitting.options import Options
from lsqformula.formula.design import Design
from lsqformula.formula.evaluate import Table
from lsqformula.formula.expression import Column, column_names
from lsqformula.formula.formula import Formula
from lsqformula.formula.learn import Learner
from lsqformula.linalg.precise import Array
from lsqformula.results import prediction
from lsqformula.results.model import Model
from lsqformula.rows.columns import check_kinds
from lsqformula.rows.labels import Labels, count_by_key
from lsqformula.rows.rows import Rows, Selection, table_of
from lsqformula.solving import rowwise
from lsqformula.solving.problem import Problem, centred

_SUCH_AS = ", such as "


def fit_by(formula: Formula, source: Source, options: Options, vetted: bool = False) -> "Groups":
    """Solve together what can be, then fill in the other groups one at a time."""
    one_response(formula, "fit_by")
    source, options = source.select(options.needed([formula])), options.suited(formula)
    rows = replace(options, cv=None).rows(source, formula, vetted=vetted)
    labels = _groups_of(rows, options)
    design, rows, is_shared = _pooled(formula, replace(options, cv=None), rows)
    in_chunks = is_shared and rows.lazy and shared.needs_memory(formula, options)
    names, solved = options.estimator.names(design), None
    if is_shared and not in_chunks:
        solved = shared.solve(formula, options, design, rows, labels)
    if solved is not None:
        table, apart = solved[0].table, solved[1]
    else:
        Problem(centred(design, rows), rows).accumulate()  # a fault in the data stops everything
        table, apart = FitTable.empty(len(names), labels.count), np.ones(labels.count, bool)
        table.nobs[:] = count_by_key(rows, labels)
    apart &= table.nobs > 0
    table.clear(apart)

    options = replace(options, estimator=options.estimator.among(lambda: [design]))
    members = Members(formula, source, options, labels, table.nobs.copy())
    parts = list(_separately(members, apart, in_chunks))
    if (found := _names(formula, names, [part.names for part in parts])) != names:
        names, table = found, FitTable.empty(len(found), labels.count)._replace(nobs=table.nobs)
    rsquared = np.full(labels.count, np.nan)
    for part in parts:
        table.put(part.keys, names, part.table, part.names)
        rsquared[part.keys] = part.rsquared
    return Groups(
        formula=formula.text,
        unit="group",
        index=labels.index,
        names=names,
        table=table,
        method=options.estimator.method,
        has_errors=not options.estimator.method or any(part.has_errors for part in parts),
        validated=options.cv is not None,
        notes=tuple(
            f"{len(members.failures):,} could not be fitted{_SUCH_AS}{labels.index[at]}: {reason}"
            for at, reason in list(members.failures.items())[:1]
        ),
        columns=tuple(source.columns),
        known_rsquared=rsquared,
        members=members,
        together=solved and solved[0],
        apart=apart,
    )


def _groups_of(rows: Rows, options: Options) -> Labels:
    """The groups. One counts even if none of its rows is usable, or has a time."""
    keys = Selection(tuple(map(Column, options.groups)))
    if rows.untimed:
        return Labels.learn(Rows.open(rows.source, options.groups, keys), options.groups)
    return Labels.learn(replace(rows, selection=keys), options.groups)


def _pooled(formula: Formula, options: Options, rows: Rows) -> tuple[Design, Rows, bool]:
    """The design of all the rows, the rows that it uses, and whether the groups can share it."""
    if not shared.suits(formula, options):
        problem = pose(formula, options, rows)
        return problem.design, problem.rows, False
    learner = Learner([formula], rows, centre=False)
    design = learner.design(formula, "absorbed")
    return design, learner.scan, shared.serves(design, formula, options, rows)


@dataclass(frozen=True)
class _Part:
    """The results of some groups that were fitted apart from the rest."""

    keys: Array
    names: list[str]
    table: FitTable
    rsquared: Array | float
    has_errors: bool


def _separately(members: Members, chosen: Array, in_chunks: bool) -> Iterator[_Part]:
    """Fit some groups by themselves; or `in_chunks` that are in memory, where terms can learn."""
    for chunk, keys in members.chunks(np.flatnonzero(chosen).tolist()):
        if in_chunks and isinstance(chunk.source, Frame):
            with suppress(DataError):  # as when the chunk is one group, and too small
                some = fit_by(members.formula, chunk.source, members.options, vetted=True)
                own = members.labels.index.get_indexer(some.index)
                yield _Part(own, some.names, some.table, some.rsquared(), some.has_errors)
                continue
        for key, model in chunk.each_here(keys, validated=False):
            estimate, covariance = model.estimate, model.covariance
            names, table = estimate.design.all_names, FitTable.of(estimate, covariance)
            yield _Part(np.array([key]), names, table, model.rsquared, covariance is not None)


def _names(formula: Formula, pooled: list[str], found: list[list[str]]) -> list[str]:
    """The pooled design's coefficients; or the fits' own, if the estimator gives them others."""
    own = dict.fromkeys(name for names in found for name in names)
    if not own or (own.keys() <= set(pooled) and not formula.instruments):
        return pooled
    return list(dict.fromkeys([*(name for name in pooled if name in own), *own]))


@dataclass(frozen=True, eq=False, kw_only=True)
class Groups(Collection):
    """The fits of `fit_by`, which can go back to their rows."""

    members: Members
    together: Together | None
    apart: Array  # the groups whose results did not come from `together`
    checked: dict[int, Model | None] = field(default_factory=dict)  # as `known`, with folds

    def rsquared(self) -> Array:
        self.members.source.check_unchanged()
        if self.together is None:
            return super().rsquared()
        return np.where(self.apart, super().rsquared(), self.together.rsquared())

    def model(self, at: int) -> Model:
        self.members.source.check_unchanged()
        return self.members.fit(at)

    def models(self, chosen: Iterable[int], validated: bool = False) -> Iterator[tuple[int, Model]]:
        chosen, held = list(chosen), self.checked if validated and self.validated else self.known
        new: dict[int, Model | None] = dict.fromkeys(at for at in chosen if at not in held)
        lazy = not isinstance(self.members.source, Frame)
        for at, model in self.members.each([at for at in new if self.table.nobs[at]], validated):
            new[at] = model.detached() if lazy else model
        held.update(new)
        refusals = self.members.refusals
        if held is self.checked and 0 < len(refusals) == np.count_nonzero(self.table.nobs):
            at, error = next(iter(refusals.items()))
            raise type(error)(f"No group can be validated. In {self.key(at)!r}: {error}")
        return ((at, found) for at in chosen if (found := held[at]) is not None)

    def each(self) -> Iterator[tuple[int, Model]]:
        return self.members.each(np.flatnonzero(self.table.nobs).tolist(), validated=True)

    def saved(self) -> Collection:
        # The reason why a group has no fit may quote its values.
        notes = tuple(note.partition(_SUCH_AS)[0] + "." for note in self.notes)
        return replace(super().saved(), notes=notes)

    def prepare(self, quick: bool) -> None:
        needed = self.apart | np.isnan(self.table.theta).any(axis=0) | (not quick)
        self.models(np.flatnonzero(needed).tolist())
        if self.together is not None:
            _ = self.together.pooled

    def predicted(self, frame: Frame, keys: Array) -> tuple[Array, Array]:
        if self.together is None or self.members.formula.temporal:
            return super().predicted(frame, keys)
        design = self.together.problem.design
        table = learned.numbered(table_of(frame), keys)
        read = column_names(*design.predictors)
        if not set(read) <= set(table.columns):
            return super().predicted(frame, keys)  # any one fit will say what is absent
        check_kinds(
            table, {name: design.kinds[name] for name in design.kinds.keys() & read}, "the data"
        )
        return self._from_together(table, keys, design.predictor_inputs, False)

    def _from_together(
        self, table: Table, keys: Array, inputs: Any, residual: bool
    ) -> tuple[Array, Array]:
        """Values for the rows with these inputs, and a mask of those that are left without."""
        assert self.together is not None
        complete = rowwise.complete(table, inputs)
        wanted = keys >= 0 if complete is None else complete & (keys >= 0)
        shared_rows = wanted & ~self.apart[np.maximum(keys, 0)]
        values = self.together.values(table, keys, shared_rows, residual, fussy=True)
        return values, wanted & np.isnan(values)

    def fitted(self, residual: bool) -> Any:
        source = self.members.source
        source.check_unchanged()
        if isinstance(source, Frame):
            return self._fitted(residual, source)
        self.prepare(quick=True)
        return source.by_row(partial(self._fitted, residual))

    def _fitted(self, residual: bool, frame: Frame) -> Any:
        """For all the rows if they are in memory, or else for one partition."""
        members, lazy = self.members, frame is not self.members.source
        keys, values = self.labels.of(table_of(frame)).astype(np.intp), None
        if self.together is not None:
            rows = self.together.problem.rows
            if lazy:
                rows = replace(rows, source=frame, table=table_of(frame))
            own = self.labels.of(rows.head).astype(np.intp)
            found = self._from_together(rows.head, own, rows.selection.inputs, residual)
            values = rows.unsorted(found[0])
            keys[~np.isin(keys, own[found[1]])] = -1  # the other groups are done
        positions, parts = rows_by_key(keys), []
        for at, model in self.models(positions):
            if lazy:  # the fit has let go of its rows
                some = members.options.rows(frame.take(positions[at]), members.formula, vetted=True)
                model = replace(model, problem=Problem(model.estimate.design, some))
            parts.append((positions[at], prediction.fitted(model, residual)))
        return assembled(parts, frame.index, values, "resid" if residual else "fitted")

    def on_own_rows(self, compute: Callable[[Model], Any], validated: bool = False) -> Any:
        source = self.members.source
        if not isinstance(source, Frame):
            raise UnavailableError(
                "On a lazy source, pass the rows to predict, or ask one group's fit with fits[key]."
            )
        models = self.models(range(len(self.index)), validated)
        found = ((self.members.positions[at], compute(model)) for at, model in models)
        return assembled([part for part in found if part[1] is not None], source.index)
