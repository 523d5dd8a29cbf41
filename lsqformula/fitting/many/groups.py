"""`fit_by`: a fit for each group, equal to a separate fit of the group's rows.

Least squares on a design that all groups share is solved as a batch. Any other model is fitted one
group at a time, and so is the odd group for which the batch is not good enough.

A design is the description of the model's columns, with their levels and knots. Groups go by
number, which is their position in the result's index. A lazy source, such as Parquet files, is read
one partition at a time, and a chunk is the rows of some whole groups that fit in memory together.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from lsqformula.data.sources import Source
from lsqformula.data.sources.frames import Frame
from lsqformula.errors import DataError, UnavailableError
from lsqformula.fitting.many import baselines, routing, shared_design
from lsqformula.fitting.many.batched_fits import BatchedFits
from lsqformula.fitting.many.collection import (
    SOLVER_SLACK,
    Collection,
    FitTable,
    require_one_response,
)
from lsqformula.fitting.many.separate import SeparateFitter
from lsqformula.fitting.options import Options
from lsqformula.formula.evaluate import Table
from lsqformula.formula.expression import Column, Node, column_names
from lsqformula.formula.formula import Formula
from lsqformula.linalg.precise import Array
from lsqformula.results import prediction
from lsqformula.results.model import Model
from lsqformula.rows.checks import check_kinds
from lsqformula.rows.labels import Labels, count_by_key
from lsqformula.rows.rows import Rows, table_of
from lsqformula.rows.selection import Selection
from lsqformula.solving import rowwise, unchanged
from lsqformula.solving.problem import Problem, with_origin


def fit_by(formula: Formula, source: Source, options: Options, is_chunk: bool = False) -> "Groups":
    """Solve as a batch the groups that can be, then fit the others one at a time.

    `is_chunk` says that the source is part of a larger one, whose rows have passed the checks.
    """
    require_one_response(formula, "fit_by")
    source = source.select(options.needed([formula]))
    options = options.for_formula(formula)
    without_folds = replace(options, cv=None)
    rows = without_folds.rows(source, formula, already_checked=is_chunk)
    # A group counts even if none of its rows is usable, or has a time.
    having_keys = Selection(tuple(map(Column, options.groups)))
    keyed = replace(rows, selection=having_keys)
    if rows.untimed:
        keyed = Rows.open(rows.source, options.groups, having_keys)
    labels = Labels.learn(keyed, options.groups)
    design, rows, is_shared = shared_design.learn(formula, without_folds, rows)

    # HAC errors need each group's rows in order, which a lazy source gives only chunk by chunk.
    batch_each_chunk = is_shared and rows.lazy and options.errors.kind == "HAC"
    names = options.estimator.names(design)
    if is_shared and not batch_each_chunk:
        batch, unbatched = shared_design.solve(design, options, rows, labels)
        table = batch.table
    else:
        Problem(with_origin(design, rows), rows).accumulate()  # to raise any fault in the data
        batch, unbatched = None, np.ones(labels.count, bool)
        table = FitTable.empty(len(names), labels.count)
        table.nobs[:] = count_by_key(rows, labels)
    unbatched &= table.nobs > 0
    table.clear(unbatched)

    options = replace(options, estimator=options.estimator.among(lambda: [design]))
    fitter = SeparateFitter(formula, source, options, labels, table.nobs.copy())
    parts = list(_fit_unbatched(fitter, np.flatnonzero(unbatched).tolist(), batch_each_chunk))
    separate_names = dict.fromkeys(name for part in parts for name in part.names)
    all_names = names
    if separate_names and (formula.instruments or not separate_names.keys() <= set(names)):
        all_names = list(
            dict.fromkeys([*(name for name in names if name in separate_names), *separate_names])
        )
    if all_names != names:
        table = FitTable.empty(len(all_names), labels.count)._replace(nobs=table.nobs)
    rsquared = np.full(labels.count, np.nan)
    for part in parts:
        table.put(part.groups, all_names, part.table, part.names)
        rsquared[part.groups] = part.rsquared
    on_baselines: tuple[str, ...] = ()
    if not is_chunk:
        presence = partial(baselines.in_groups, rows, labels)
        table, on_baselines = baselines.comparable(table, all_names, design, presence)
    return Groups(
        formula=formula.text,
        unit="group",
        index=labels.index,
        names=all_names,
        table=table,
        method=options.estimator.method,
        has_errors=options.estimator.ordinary or any(part.has_errors for part in parts),
        validated=options.cv is not None,
        notes=(*on_baselines, *_failure_notes(fitter, with_example=True)),
        on_baselines=on_baselines,
        columns=tuple(source.columns),
        known_rsquared=rsquared,
        fitter=fitter,
        batch=batch,
        unbatched=unbatched,
    )


class _Part(NamedTuple):
    """The results of one group, or of one chunk of groups, under its own coefficients' names."""

    groups: Array
    names: list[str]
    table: FitTable
    rsquared: Array | float
    has_errors: bool


def _fit_unbatched(
    fitter: SeparateFitter, groups: list[int], batch_each_chunk: bool
) -> Iterator[_Part]:
    """Fit some groups one at a time, or as one batch for each chunk that comes into memory."""
    for chunk, chunk_groups in fitter.chunks(groups):
        if batch_each_chunk and not chunk.source.lazy:
            with suppress(DataError):  # as when the chunk is one group, and too small
                fits = fit_by(fitter.formula, chunk.source, fitter.options, is_chunk=True)
                numbers = fitter.labels.index.get_indexer(fits.index)
                yield _Part(numbers, fits.names, fits.table, fits.rsquared(), fits.has_errors)
                continue
        for group in chunk_groups:
            model = chunk.try_fit(group, validated=False)
            if model is not None:
                table = FitTable.of(model.estimate, model.covariance, not model.untestable)
                names = model.estimate.design.all_names
                has_errors = model.covariance is not None
                yield _Part(np.array([group]), names, table, model.rsquared, has_errors)


def _failure_notes(fitter: SeparateFitter, with_example: bool) -> tuple[str, ...]:
    """Return the summary's sentence on the groups that could not be fitted, if there are any."""
    if not fitter.fit_failures:
        return ()
    count = f"{len(fitter.fit_failures):,} could not be fitted"
    if not with_example:
        return (f"{count}.",)
    group, reason = next(iter(fitter.fit_failures.items()))
    return (f"{count}, such as {fitter.labels.index[group]}: {reason}",)


@dataclass(frozen=True, eq=False, kw_only=True)
class Groups(Collection):
    """The fits of `fit_by`. They keep their source, and fit a group in full when that is needed."""

    fitter: SeparateFitter
    batch: BatchedFits | None
    unbatched: Array  # a mask of the groups whose results did not come from `batch`
    on_baselines: tuple[str, ...] = ()  # those of the notes that a file may hold as they are
    known_with_folds: dict[int, Model | None] = field(default_factory=dict)

    @property
    def are_series(self) -> bool:
        """Whether the formula or the options speak of time, which needs no group's whole fit."""
        return bool(self.fitter.formula.temporal or self.fitter.options.time)

    def rsquared(self) -> Array:
        """Return each group's R²: from the batch, or from its own fit if it had one."""
        self.fitter.source.check_unchanged()
        if self.batch is None:
            return super().rsquared()
        return np.where(self.unbatched, super().rsquared(), self.batch.rsquared())

    def model(self, number: int) -> Model:
        """Fit one group in full, and check that its rows still give the table's RMS."""
        self.fitter.source.check_unchanged()
        model = self.fitter.fit(number)
        self.table.check_refit(number, model.estimate, self.fitter.source)
        return model

    def _refit(self, numbers: list[int], validated: bool) -> Iterator[tuple[int, Model]]:
        """Yield the whole fits of some groups, each checked against the table."""
        for chunk, chunk_groups in self.fitter.chunks(numbers):
            for number in chunk_groups:
                model = chunk.try_fit(number, validated)
                if model is not None:
                    self.table.check_refit(number, model.estimate, self.fitter.source)
                    yield number, model

    def models(
        self, numbers: Iterable[int], validated: bool = False
    ) -> Iterator[tuple[int, Model]]:
        """Yield those of some fits that exist, after fitting and caching any that are new."""
        numbers = list(numbers)
        with_folds = validated and self.validated
        cache = self.known_with_folds if with_folds else self.known
        new: dict[int, Model | None] = {number: None for number in numbers if number not in cache}
        with_rows = [number for number in new if self.table.nobs[number]]
        for number, model in self._refit(with_rows, validated):
            # A fit that kept its rows would keep a lazy source's chunk in memory.
            new[number] = model.detached() if self.fitter.source.lazy else model
        cache.update(new)
        failures = self.fitter.fold_failures
        if with_folds and 0 < len(failures) == np.count_nonzero(self.table.nobs):
            number, error = next(iter(failures.items()))
            raise type(error)(f"No group can be validated. In {self.key(number)!r}: {error}")
        pairs = ((number, cache[number]) for number in numbers)
        return ((number, model) for number, model in pairs if model is not None)

    def all_models(self) -> Iterator[tuple[int, Model]]:
        """Yield every fit with its rows and folds, and cache none."""
        return self._refit(np.flatnonzero(self.table.nobs).tolist(), validated=True)

    def without_rows(self) -> Collection:
        # The reason why a group has no fit may quote its values, which a file must not hold.
        record = super().without_rows()
        failures = _failure_notes(self.fitter, with_example=False)
        return replace(record, notes=(*self.on_baselines, *failures))

    def prepare_to_predict(self, points_only: bool) -> None:
        """Fit in full, from one pass, every group whose rows the batch may not predict."""
        singular = np.isnan(self.table.theta).any(axis=0)
        self.models(np.flatnonzero(self.unbatched | singular | (not points_only)).tolist())
        if self.batch is not None:
            _ = self.batch.pooled  # cached now, since it may take a pass

    def predict_in_batch(self, frame: Frame, numbers: Array) -> tuple[Array, Array]:
        """Return ŷ from the batch's coefficients, and a mask of the rows that it leaves NaN."""
        if self.batch is None or self.fitter.formula.temporal:
            return super().predict_in_batch(frame, numbers)
        design = self.batch.problem.design
        table = table_of(frame)
        needed = column_names(*design.predictors)
        if not set(needed) <= set(table.columns):
            return super().predict_in_batch(frame, numbers)  # any one fit will say what is absent
        kinds = {name: design.kinds[name] for name in design.kinds.keys() & needed}
        check_kinds(table, kinds, "the data")
        return self._from_batch(table, numbers, design.predictor_inputs, residual=False)

    def _from_batch(
        self, table: Table, numbers: Array, inputs: Sequence[Node], residual: bool
    ) -> tuple[Array, Array]:
        """Return the batch's ŷ or y - ŷ, and a mask of the rows that need their group's `Model`.

        A row that lacks any of the `inputs` stays NaN.
        """
        assert self.batch is not None
        wanted = numbers >= 0
        complete = rowwise.complete(table, inputs)
        if complete is not None:
            wanted &= complete
        batched = wanted & ~self.unbatched[np.maximum(numbers, 0)]
        values = self.batch.predict(table, numbers, batched, residual, nan_on_cancellation=True)
        return values, wanted & np.isnan(values)

    def fitted(self, residual: bool) -> Any:
        source = self.fitter.source
        source.check_unchanged()
        if source.lazy:
            self.prepare_to_predict(points_only=True)
        return source.by_row(partial(self._fitted_frame, residual))

    def _fitted_frame(self, residual: bool, frame: Frame) -> routing.ByRow:
        """Return ŷ or y - ŷ for a source in memory, or for one partition of a lazy one."""
        fitter = self.fitter
        is_partition = fitter.source.lazy
        numbers = self.labels.of(table_of(frame)).astype(np.intp)
        values = None
        if self.batch is not None:
            rows = self.batch.problem.rows  # which may be in time order
            if is_partition:
                rows = replace(rows, source=frame, table=table_of(frame))
            ordered = self.labels.of(rows.head).astype(np.intp)
            values, unpredicted = self._from_batch(
                rows.head, ordered, rows.selection.inputs, residual
            )
            if fitter.source.shares_memory:
                self._check_batch(values, residual, ordered, np.unique(ordered[unpredicted]))
            values = rows.in_caller_order(values)
            numbers[~np.isin(numbers, ordered[unpredicted])] = -1  # the other groups are done
        positions = routing.rows_by_key(numbers)
        parts = []
        for number, model in self.models(positions):
            if is_partition:  # the fit has let go of its rows, so it is lent these
                group_rows = fitter.options.rows(
                    frame.take(positions[number]), fitter.formula, already_checked=True
                )
                model = replace(model, problem=Problem(model.estimate.design, group_rows))
            parts.append((positions[number], prediction.fitted(model, residual)))
        return routing.assemble(parts, frame.index, values, "resid" if residual else "fitted")

    def _check_batch(self, values: Array, residual: bool, numbers: Array, others: Array) -> None:
        """Raise if the batch's ŷ or y - ŷ no longer gives its Σwr², since the rows were edited.

        `numbers` holds each row's group. The `others` are checked when they are fitted again.
        """
        assert self.batch is not None
        rows = self.batch.problem.rows
        if not residual:
            response = self.batch.problem.design.responses[0].node
            values = rows.head.rows().evaluate(response) - values
        counted = ~np.isnan(self.table.rms) & ~self.unbatched
        counted[others] = False
        ssr, response_squares = (sums[counted].sum() for sums in self.batch.sums_by_key())
        residuals = np.where(counted[numbers], values, 0.0)
        unchanged.check_residuals(rows, residuals, ssr, SOLVER_SLACK * response_squares)

    def on_own_rows(
        self, compute: Callable[[Model], Any], validated: bool = False
    ) -> routing.ByRow:
        source = self.fitter.source
        if not isinstance(source, Frame):
            raise UnavailableError(
                "On a lazy source, pass the rows to predict, or ask one group's fit with fits[key]."
            )
        parts = []
        for number, model in self.models(range(len(self.index)), validated):
            result = compute(model)
            if result is not None:
                parts.append((self.fitter.positions[number], result))
        return routing.assemble(parts, source.index)
