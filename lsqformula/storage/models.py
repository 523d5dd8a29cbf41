"""Format version 3: what a saved model holds, and the checks that its parts agree.

A design lists a model's columns: a coding is those of one factor, and a piece those of one term.
Targets are the responses, less any offset. In memory, a block is some rows of all those columns, in
an order that is chosen for speed and may change between releases. So an array with an entry for
each block column is written in *coefficient order*: the constant, the columns of the coefficients
after the intercept, then the targets. A record is one of the classes that `names` lists.
"""

from collections.abc import Callable
from dataclasses import fields, replace
from functools import partial
from typing import Any, TypeVar

import numpy as np
import pandas as pd

from lsqformula.data.dtypes import Array, without_dictionary
from lsqformula.errors import ModelFileError
from lsqformula.formula.coding import Coding, Piece
from lsqformula.formula.design import Design
from lsqformula.formula.evaluate import Table
from lsqformula.formula.expression import Column, Named, code_in
from lsqformula.formula.terms import lags
from lsqformula.linalg.block import Combination
from lsqformula.linalg.cr2 import ClusterMoments
from lsqformula.linalg.solve import Regression
from lsqformula.results import staggered
from lsqformula.results.forecast import history, own_rows
from lsqformula.results.model import Model
from lsqformula.solving.estimate import Estimate
from lsqformula.storage import checks
from lsqformula.storage.expressions import without_values
from lsqformula.storage.records import Reader, Saved, Writer
from lsqformula.storage.values import check, read_index, write_index

T = TypeVar("T")


def without_rows(model: Model) -> Model:
    """Return the model as it is saved: with the sums that it needs, and nothing of any one row.

    Results that need the rows are computed first, and kept. Then the rows, the folds of single rows
    and the arguments that the user's functions saw are dropped.
    """
    staggered.caution(model)  # which keeps it among the facts
    model = _with_history(model)
    model = model.detached() if model.problem else model
    validation = model.validation
    if validation is not None and (validation.by_row or (validation.test[:, 0] == 1).any()):
        validation = validation.pooled()  # a fold's sums over one row would give that row away
    estimate, design = model.estimate, model.estimate.design
    if any(code_in(node) for node in (*design.predictors, *(y for _, y in design.responses))):
        responses = tuple(Named(name, without_values(node)) for name, node in design.responses)
        design = replace(design.rewritten(without_values), responses=responses)
        estimate = replace(estimate, design=design)
    return replace(model, estimate=estimate, validate=validation)


def _with_history(model: Model) -> Model:
    """Return the model with what forecasts need, and with no times but the ends of its series.

    The history is the last rows of each series, as far back as its lags reach. Earlier rows leave
    only a hash of their responses, by which `predict` can recognise the fit's own rows.
    """
    if model.calendar is None or not history.is_timed(model):
        return replace(model, calendar=None)
    past = history.of_model(model)
    step = model.calendar.step
    if step.unit == "observed":
        ends = past.calendar.origins + past.calendar.counts
        step = step.withholding(int(ends.min()) - max(past.length, 1))
    columns = {name: without_dictionary(column) for name, column in past.columns.items()}
    for name, column in columns.items():
        if isinstance(column.dtype, pd.CategoricalDtype):  # its levels would show unsaved rows
            columns[name] = column.cat.remove_unused_categories()
    past = replace(past, calendar=replace(past.calendar, step=step), columns=columns)
    facts = model.facts | {"history": past}
    facts.pop(own_rows.FILE_TEST, None)  # loading makes it again
    hashes = own_rows.response_hashes(model)
    if hashes is not None:
        facts["response_hashes"] = hashes
    return replace(model, calendar=replace(model.calendar, step=step, stamps=None), facts=facts)


def _match_checksums(
    saved: dict[str, Array], table: Table, series_in_fit: Array, lengths: Array
) -> Array:
    """Return whether the first `lengths` rows of each series have the checksums in a file.

    Formats 1 and 2 hold Σ yₜ·cos(t) for each column y of the response and each series, in place
    of a hash. The sum is zero for a series of one row, and for a column of labels.
    """
    clock = lags.clock_of(table)
    count = len(lengths)
    matches = np.ones(count, bool)
    for name in table.columns:
        if name not in saved:
            return np.zeros(count, bool)
        is_numeric = table.kind(Column(name)) == "number"
        values = table.rows().evaluate(Column(name)) if is_numeric else np.zeros(table.size)
        used = (clock.counted < lengths[clock.series]) & np.isfinite(values)
        series = clock.series[used]
        sums = np.bincount(series, (values * np.cos(clock.counted))[used], count)
        sums[np.bincount(series, minlength=count) < 2] = 0
        matches &= np.isclose(sums, saved[name][series_in_fit], rtol=1e-9, atol=0)
    return matches


def _coefficient_order(design: Design) -> Array:
    """Return the block column of each entry of a saved array."""
    return np.concatenate([[0], design.all_positions[design.intercept :], design.layout.targets])


def _reordered(
    regression: Regression, move: Callable[[Array], Array], numbers: Array
) -> Regression:
    """Apply `move` to a regression's arrays by column, and renumber column i as `numbers[i]`."""
    parts = {field.name: getattr(regression, field.name) for field in fields(regression)}
    combinations = {
        name: replace(part, matrix=move(part.matrix))
        for name, part in parts.items()
        if isinstance(part, Combination)
    }
    low = None if regression.low is None else move(regression.low)
    kept, aliased = numbers[regression.kept], numbers[regression.aliased]
    return replace(regression, low=low, kept=kept, aliased=aliased, **combinations)  # type: ignore[arg-type]


def _in_block_order(design: Design, values: Array, fill: float = 0.0) -> Array:
    """Spread an array in coefficient order over the block columns."""
    order = _coefficient_order(design)
    check(len(values) == len(order), "an array does not match its terms")
    placed = np.full((design.layout.size, *values.shape[1:]), fill)
    placed[order] = values
    return placed


class ModelWriter(Writer):
    """Writes models, and any record that holds some."""

    def record(self, record: Any, **written: Any) -> Saved:
        """Write a record without anything of one row, and with its arrays in coefficient order."""
        if isinstance(record, Design):
            return self._design(record)
        if isinstance(record, Model):
            record = without_rows(record)
        elif isinstance(record, ClusterMoments):
            record = record.pooled  # a cluster of one row would give that row away
        elif isinstance(record, Estimate):
            order = _coefficient_order(record.design)
            numbers = np.zeros(record.design.layout.size, np.intp)
            numbers[order] = np.arange(len(order))
            regression = _reordered(record.regression, lambda values: values[order], numbers)
            written["regression"] = self.value(regression)
        return super().record(record, **written)

    def _design(self, design: Design) -> Saved:
        """Write a design. Shared codings and levels are written once, and referred to by number."""
        factors = ((coding.name, coding.node) for coding in design.codings)
        for name, node in (*design.responses, *design.offsets, *factors):
            try:
                self.value(node)
            except ModelFileError as error:
                raise ModelFileError(f"The term {name} cannot be saved. {error}") from None
        write = super().record
        levels = [coding.levels for coding in design.categories]
        numbers = {id(x): i for group in (levels, design.codings) for i, x in enumerate(group)}
        order, absorbed = _coefficient_order(design), design.absorbed
        return write(
            design,
            levels=list(map(write_index, levels)),
            codings=[write(c, levels=numbers.get(id(c.levels))) for c in design.codings],
            pieces=[
                write(piece, codings=[numbers[id(coding)] for coding in piece.codings])
                for piece in design.pieces
            ],
            effects=[numbers[id(coding)] for coding in design.effects],
            absorbs=None if absorbed is None else design.pieces.index(absorbed),
            storage="dense" if design.storage == "dense" else "sparse",
            origin=self.value((design.shift[order], design.scale[order])),
            names=design.names,
        )


class ModelReader(Reader):
    """The inverse of `ModelWriter`. Blocks are laid out as this release would lay them out."""

    def record(self, kind: type[T], saved: Saved, **read: Any) -> T:
        """Read a record, check that its parts agree, and put its arrays in block order."""
        record: Any = self._design(saved) if kind is Design else super().record(kind, saved, **read)
        if isinstance(record, Estimate):
            design = record.design
            order = _coefficient_order(design)
            checks.regression(record.regression, len(order), design.absorbed_levels)
            regression = _reordered(record.regression, lambda a: _in_block_order(design, a), order)
            record = replace(record, regression=regression)
        elif isinstance(record, Model):
            checks.model(record)
            if "checksums" in record.facts:  # by which an older file recognises its own rows
                test = partial(_match_checksums, record.facts["checksums"])
                record = replace(record, facts=record.facts | {own_rows.FILE_TEST: test})
        return record

    def _design(self, saved: Saved) -> Design:
        """Rebuild a design, whose codings share their levels and are referred to by number.

        The shifts and scales were saved in coefficient order, and are spread over the block
        columns. Only a dense column can be shifted, so the design is made dense if need be.
        """
        saved, record = dict(saved), super().record
        levels: list[pd.Index] = list(map(read_index, saved.pop("levels")))
        codings = [
            record(Coding, part, levels=None if part["levels"] is None else levels[part["levels"]])
            for part in saved.pop("codings")
        ]
        pieces = tuple(
            record(Piece, part, codings=tuple(codings[number] for number in part["codings"]))
            for part in saved["pieces"]
        )
        names = saved.pop("names")
        effects = tuple(codings[number] for number in saved.get("effects", ()))
        design = record(Design, saved, pieces=pieces, effects=effects)
        checks.design(design)
        check(design.names == names, "its terms do not match its names")
        assert design.origin is not None
        shift, scale = design.origin
        as_codes = _coefficient_order(design) >= design.layout.dense
        if ((shift != 0) | (scale != 1))[as_codes].any():  # which only dense columns can be
            design = replace(design, storage="dense")
        return design.with_origin(
            _in_block_order(design, shift), _in_block_order(design, scale, 1.0)
        )
