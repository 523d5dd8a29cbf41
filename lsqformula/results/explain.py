"""Each term's contribution to each prediction: its columns times their coefficients.

With the intercept, offsets and absorbed effects, the contributions sum to the linear predictor.
A design says which columns each term has. A batch is some rows of the data, and its block is their
values in those columns. An absorbed category has an effect for each level, but no columns.
"""

from typing import Any

import numpy as np
import pandas as pd

from lsqformula.data.sources import open_source
from lsqformula.errors import one_of
from lsqformula.formula.design import Design
from lsqformula.formula.evaluate import Batch, Table
from lsqformula.formula.expression import Node, column_names
from lsqformula.formula.fill import Filler
from lsqformula.linalg.block import Block, Combination
from lsqformula.linalg.precise import Array
from lsqformula.results import prediction, random_effects, terms, unpredictable
from lsqformula.results.forecast.new_rows import open_rows
from lsqformula.results.model import Model
from lsqformula.solving import rowwise
from lsqformula.solving.estimate import Estimate


def contributions(model: Model, data: Any, by: str = "term") -> Any:
    """Return a frame with a part for each term or column, for `data` or the fit's own rows."""
    model.require_linear("explain")
    if data is None:
        rows = model.require_problem("Explaining the fit's own rows").rows
    else:
        prediction.require_independent_rows(model, "explain")
        rows = open_rows(model, open_source(data), [])
    estimate = model.estimate
    design = estimate.design
    headings = _headings(design)
    count = len(headings)
    new_rows = data is not None
    shares = None
    if one_of(by, "by", ("term", "column")) == "column":
        headings, shares = _shares_by_column(design)
    if estimate.nonnegative:
        headings = [*headings, "(raised to 0)"]
    if estimate.ceiling is not None:
        headings = [*headings, "(lowered to the ceiling)"]

    def task(table: Table) -> Array:
        complete = rowwise.complete(table, design.predictor_inputs)
        output = _output(estimate)
        out = rowwise.on_table(estimate, output, table, outputs=count, keep=complete, extra=count)
        if new_rows:  # a complete new row that has no prediction is an error
            failed = ~np.isfinite(out).all(axis=0)
            if complete is not None:
                failed &= complete
            if failed.any():
                batch = table.rows(np.flatnonzero(failed))
                unpredictable.explain_failure(estimate, batch, True, remedy="Leave those rows out.")
            unpredictable.check_shrunken_levels(design, table, complete)
        if shares is not None:
            out = shares @ out
        if estimate.nonnegative:
            out = np.vstack([out, np.maximum(-out.sum(axis=0), 0.0)])
        if estimate.ceiling is not None:
            total = out.sum(axis=0)
            out = np.vstack([out, estimate.capped(total) - total])
        return out

    return rows.by_row(task, headings, design.kinds)


def of_batch(estimate: Estimate, batch: Batch) -> pd.DataFrame:
    """Return the contributions for a batch of the fit's own rows, as the HTML report shows."""
    filler = Filler(estimate.design, targets=False)
    values = rowwise.on_batch(estimate, filler, _output(estimate), batch)
    return pd.DataFrame(values.T, columns=_headings(estimate.design))


def _headings(design: Design) -> list[str]:
    """Name the contributions: the intercept, terms, offsets and absorbed effects, in that order."""
    intercept = ["Intercept"] if design.intercept else []
    offsets = [name for name, _ in design.offsets]
    effects = [f"| {effect.name}" for effect in design.effects]
    return intercept + terms.term_names(design) + offsets + effects


def _shares_by_column(design: Design) -> tuple[list[str], Array]:
    """Return the input columns, and the matrix that turns the terms' parts into theirs.

    A term of several columns is shared equally among them, which is the Shapley value of a pure
    interaction. A part that reads no column, such as the intercept, keeps its own name.
    """
    read: list[list[Node]] = [[]] if design.intercept else []
    read += [[c.node for c in terms.codings_of(design, t)] for t in terms.term_names(design)]
    read += [[node] for _, node in design.offsets]
    read += [[effect.node] for effect in design.effects]
    owners = [list(column_names(*nodes)) or [name] for name, nodes in zip(_headings(design), read)]
    names = list(dict.fromkeys(name for columns_read in owners for name in columns_read))
    return names, np.array(
        [[(name in columns_read) / len(columns_read) for columns_read in owners] for name in names]
    )


def _output(estimate: Estimate) -> rowwise.Output:
    """Return the function that computes a block's contributions, a row for each heading."""
    design = estimate.design
    names = terms.term_names(design)
    columns = terms.block_columns_by_term(design)
    matrix = np.zeros((design.layout.size, len(names)))  # combines a block's columns by term
    for i, term in enumerate(names):
        positions = columns.get(term, [])
        matrix[positions, i] = -estimate.regression.residual.matrix[
            positions, 0
        ]  # y - Xθ weights X by -θ
    # A block's columns are shifted. Column 0 is the constant, which gives each term its shift back.
    if design.intercept:
        matrix[0] -= estimate.loadings(Combination(matrix)).listed[0]
    else:
        matrix[0] += (design.shift * design.scale) @ matrix
    combinations = Combination(matrix)

    def output(block: Block, batch: Batch) -> Array:
        intercept = [np.full(batch.size, estimate.theta.listed[0])] if design.intercept else []
        offsets = [batch.evaluate(node) for _, node in design.offsets]
        values = np.vstack([*intercept, combinations.of(block), *offsets])
        if design.effects:
            effects = np.asarray(estimate.theta.levels)[np.array(block.levels, ndmin=2)]
            return np.vstack([values, effects])
        if design.absorbs_random:
            for term, part in random_effects.absorbed_parts(estimate, block).items():
                values[design.intercept + names.index(term)] += part
        elif design.absorbed is not None:  # it has no columns, and contributes what is left
            row = design.intercept + names.index(design.absorbed.term)
            values[row] += rowwise.predictions(estimate)(block, batch)[0] - values.sum(axis=0)
        return values

    return output
