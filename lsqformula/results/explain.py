"""A fit by term: the degrees of freedom that each one spends, and its part of each prediction."""

from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from lsqformula.data.sources import open_source
from lsqformula.estimators.smoothness import prior_of
from lsqformula.formula.evaluate import Batch, Table
from lsqformula.linalg.block import Block, Combination
from lsqformula.linalg.precise import Array
from lsqformula.results import prediction
from lsqformula.results.forecast.history import open_rows
from lsqformula.results.model import Model
from lsqformula.rows.rows import entangled
from lsqformula.solving import rowwise
from lsqformula.solving.estimate import Estimate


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
    return pd.DataFrame(rows.values(), rows, ["columns", "edf", "spread"])


def columns_by_term(estimate: Estimate) -> dict[str, list[int]]:
    """The block columns of each term that has any."""
    found: dict[str, list[int]] = {}
    for piece, start, _ in estimate.design.layout.placed:
        found.setdefault(piece.term, []).extend(range(start, start + piece.width))
    return found


def parts(model: Model, new: Any) -> Any:
    """Each term's columns times their coefficients, for `new` or for the fit's own rows."""
    estimate, design = model.estimate, model.estimate.design
    if "linearised" in estimate.details:
        model.require_terms("explain")
    if new is None:
        rows = model.require_problem("Explaining the fit's own rows").rows
    elif design.entangled:
        raise entangled(design.entangled[0], "explain")
    else:
        rows = open_rows(model, open_source(new), [])
    columns = columns_by_term(estimate)
    terms = list(dict.fromkeys(piece.term for piece in design.pieces))
    matrix = np.zeros((design.layout.size, len(terms)))
    for i, term in enumerate(terms):
        own = columns.get(term, [])
        matrix[own, i] = -estimate.regression.residual.matrix[own, 0]
    if design.intercept:  # which has taken up the shifts of the block's columns
        matrix[0] -= estimate.loadings(Combination(matrix)).listed[0]
    names = ["Intercept"] * design.intercept + terms + [name for name, _ in design.offsets]
    names += [f"| {effect.name}" for effect in design.effects]
    task = partial(_parts, estimate, Combination(matrix), names, new is not None)
    return rows.by_row(task, names, design.kinds)


def _parts(
    estimate: Estimate, terms: Combination, names: list[str], new: bool, table: Table
) -> Array:
    design, predictions = estimate.design, rowwise.predictions(estimate)

    def output(block: Block, batch: Batch) -> Array:
        constant = [np.full(batch.size, estimate.theta.listed[0])] if design.intercept else []
        offsets = [batch.evaluate(node) for _, node in design.offsets]
        values = np.vstack([*constant, terms.of(block), *offsets])
        if design.effects:
            shifts = (design.shift * design.scale) @ terms.matrix
            values[: len(shifts)] += shifts[:, None]
            effects = np.asarray(estimate.theta.levels)[np.atleast_2d(block.levels)]
            values = np.vstack([values, effects])
        if design.absorbed is not None:
            rest = predictions(block, batch)[0] - values.sum(axis=0)
            values[names.index(design.absorbed.term)] += rest
        return values

    keep = rowwise.complete(table, design.predictor_inputs)
    out = rowwise.on_table(estimate, output, table, outputs=len(names), keep=keep, extra=len(names))
    failed = ~np.isfinite(out).all(axis=0) & (True if keep is None else keep)
    if new and failed.any():
        prediction.explain_failure(estimate, table.rows(np.flatnonzero(failed)), strict=True)
    return out
