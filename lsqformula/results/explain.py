"""A fit by term: the degrees of freedom that each one spends, and its part of each prediction."""

import textwrap
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from lsqformula.data.sources import open_source
from lsqformula.estimators.smoothness import prior_of
from lsqformula.formula.design import Design
from lsqformula.formula.evaluate import Batch, Table
from lsqformula.formula.fill import Filler
from lsqformula.linalg.block import Block, Combination
from lsqformula.linalg.precise import Array
from lsqformula.results import prediction
from lsqformula.results.forecast.history import open_rows
from lsqformula.results.model import Model
from lsqformula.rows.rows import entangled
from lsqformula.solving import rowwise
from lsqformula.solving.estimate import Estimate

_LONGEST_NAME = 100  # a term may list hundreds of columns


def edf(model: Model) -> pd.Series:
    """Each term's effective degrees of freedom."""
    model.require_covariance("edf")
    estimate, design = model.estimate, model.estimate.design
    spent = dict.fromkeys(["Intercept"] * design.intercept + [p.term for p in design.pieces], 0.0)
    for term, aliased in zip(design.terms, estimate.aliased):
        spent[term] += not aliased
    if design.absorbed is not None and estimate.regression.absorber is not None:
        spent[design.absorbed.term] += estimate.regression.absorber.rank - design.intercept
    for i, effect in enumerate(design.effects):  # those after the first repeat the constant
        spent[f"| {effect.name}"] = effect.level_count - (i > 0)
    if design.penalised:
        spent |= estimate.details["edf"]
    return pd.Series(spent, dtype=float, name="edf")


def penalised_terms(model: Model) -> pd.DataFrame:
    """Each penalised term's columns and edf, and the spread of its effects if it has just one
    for each level."""
    estimate, sigma2, spent = model.estimate, model.require_covariance("edf").sigma2, edf(model)
    rows: dict[str, tuple[int, float, float]] = {}
    for piece in (piece for piece in estimate.design.pieces if piece.penalised):
        prior = prior_of(estimate, piece)
        spread = np.sqrt(sigma2 * prior.item()) if prior is not None and prior.size == 1 else np.nan
        earlier = rows.get(piece.term, (0,))[0]
        rows[piece.term] = earlier + piece.width, spent[piece.term], spread
    names = [textwrap.shorten(term, _LONGEST_NAME, placeholder=" ...)") for term in rows]
    return pd.DataFrame(rows.values(), names, ["columns", "edf", "spread"])


def columns_by_term(estimate: Estimate) -> dict[str, list[int]]:
    """The block columns of each term that has any."""
    found: dict[str, list[int]] = {}
    for piece, start, _ in estimate.design.layout.placed:
        found.setdefault(piece.term, []).extend(range(start, start + piece.width))
    return found


def parts(model: Model, new: Any) -> Any:
    """Each term's columns times their coefficients, for `new` or for the fit's own rows."""
    estimate, design = model.estimate, model.estimate.design
    model.require_linear("explain")
    if new is None:
        rows = model.require_problem("Explaining the fit's own rows").rows
    elif design.entangled:
        raise entangled(design.entangled[0], "explain")
    else:
        rows = open_rows(model, open_source(new), [])
    return rows.by_row(partial(_of_table, estimate, new is not None), _names(design), design.kinds)


def of_batch(estimate: Estimate, batch: Batch) -> pd.DataFrame:
    """The same for some of the fit's rows."""
    values = rowwise.on_batch(estimate, Filler(estimate.design, False), _output(estimate), batch)
    return pd.DataFrame(values.T, columns=_names(estimate.design))


def _terms(design: Design) -> list[str]:
    return list(dict.fromkeys(piece.term for piece in design.pieces))


def _names(design: Design) -> list[str]:
    effects = (f"| {effect.name}" for effect in design.effects)
    offsets = (name for name, _ in design.offsets)
    return [*["Intercept"] * design.intercept, *_terms(design), *offsets, *effects]


def _of_table(estimate: Estimate, new: bool, table: Table) -> Array:
    count = len(_names(estimate.design))
    keep = rowwise.complete(table, estimate.design.predictor_inputs)
    out = rowwise.on_table(
        estimate, _output(estimate), table, outputs=count, keep=keep, extra=count
    )
    failed = ~np.isfinite(out).all(axis=0) & (True if keep is None else keep)
    if new and failed.any():
        rows = table.rows(np.flatnonzero(failed))
        prediction.explain_failure(estimate, rows, strict=True, remedy="Leave those rows out.")
    if new:
        prediction.check_shrunken_levels(estimate.design, table, keep)
    return out


def _output(estimate: Estimate) -> rowwise.Output:
    """A row of parts for each of the `_names`."""
    design, columns, terms = estimate.design, columns_by_term(estimate), _terms(estimate.design)
    matrix = np.zeros((design.layout.size, len(terms)))
    for i, term in enumerate(terms):
        own = columns.get(term, [])
        matrix[own, i] = -estimate.regression.residual.matrix[own, 0]
    # The intercept or the effects have taken up the shifts of the block's columns.
    if design.intercept:
        matrix[0] -= estimate.loadings(Combination(matrix)).listed[0]
    else:
        matrix[0] += (design.shift * design.scale) @ matrix

    def output(block: Block, batch: Batch) -> Array:
        constant = [np.full(batch.size, estimate.theta.listed[0])] if design.intercept else []
        offsets = [batch.evaluate(node) for _, node in design.offsets]
        values = np.vstack([*constant, Combination(matrix).of(block), *offsets])
        if design.effects:
            return np.vstack(
                [values, np.asarray(estimate.theta.levels)[np.array(block.levels, ndmin=2)]]
            )
        if design.absorbed is not None:
            rest = rowwise.predictions(estimate)(block, batch)[0] - values.sum(axis=0)
            values[design.intercept + terms.index(design.absorbed.term)] += rest
        return values

    return output
