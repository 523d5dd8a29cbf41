"""Event studies: the average effect on the treated, and the check that the data identify them.

`att` is Sun and Abraham's (2021) interaction-weighted estimator: the mean of the coefficients of
`sunab`, each weighted by its cell's rows. As in fixest, those weights are taken as known.
A cell is one cohort in one period. A piece is the columns of one term of the formula, and a coding
is those of one of its factors.
"""

import operator
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pandas as pd

from lsqformula.errors import DataError, UnavailableError, one_of
from lsqformula.formula.coding import Coding, Piece
from lsqformula.formula.design import Design
from lsqformula.formula.evaluate import Batch
from lsqformula.formula.expression import children, column_names
from lsqformula.formula.terms import adoption
from lsqformula.linalg.precise import Array
from lsqformula.results import mean_rows
from lsqformula.results.mean_rows import Estimates, LinearFunctions, MeanRows
from lsqformula.results.model import Model
from lsqformula.results.noted import noted
from lsqformula.results.terms import term_names
from lsqformula.rows.rows import Rows
from lsqformula.solving import degrees
from lsqformula.solving.cluster_plan import span
from lsqformula.solving.covariance import root_loadings

_BATCH_ROWS = 1 << 18
_MANY_CELLS = 100
_IN_NULL_VECTOR = 1e-6  # a smaller share of a null vector is rounding


def sunab_piece(design: Design) -> Piece | None:
    """Return the piece of a design's one `sunab` term, if it has just one and by itself."""
    pieces = adoption.pieces_of(design)
    return pieces[0] if len(pieces) == 1 and len(pieces[0].codings) == 1 else None


def checked(model: Model) -> Model:
    """Refuse an event study that the data cannot identify, and keep the weights for `att`."""
    design = model.estimate.design
    for piece in adoption.pieces_of(design):
        _check_cohorts_are_given(model, piece)
    if len(model.estimate.regression.aliased):
        _check_identified(model)
    sunab = sunab_piece(design)
    if sunab is None or model.problem is None:
        return model
    shares = _cell_shares(sunab.codings[0], model.problem.rows)
    return _with_fewer_moments(replace(model, facts=model.facts | {"cell_shares": shares}), sunab)


def _with_fewer_moments(model: Model, sunab: Piece) -> Model:
    """Drop what CR2's degrees of freedom need for single cells, if the cells are many.

    That is clusters × cells² numbers, and would fill a saved file. `att` and the other terms keep
    their own degrees of freedom. Each cell gets the least of any cell's, which is cautious.
    """
    covariance, estimate = model.covariance, model.estimate
    if covariance is None or covariance.moments is None or sunab.width <= _MANY_CELLS:
        return model
    of_coefficients = root_loadings(estimate).listed
    is_cell = np.zeros(len(of_coefficients), bool)
    is_cell[estimate.design.places_of(sunab)] = True
    has_error = np.isfinite(covariance.standard_errors(estimate).listed)
    df = degrees.of_functions(estimate, covariance, of_coefficients[is_cell & has_error])
    averages = (_averages(model, sunab, by)[0].loadings for by in ("period", "cohort"))
    basis = span(np.vstack([of_coefficients[~is_cell], *averages]))
    moments = covariance.moments.restricted(basis, float(np.min(df, initial=covariance.df)))
    return replace(model, covariance=replace(covariance, moments=moments))


def _check_cohorts_are_given(model: Model, piece: Piece) -> None:
    """Refuse a missing cohort, which may mean a unit that was never treated or one unknown."""
    cohorts = (children(coding.node)[0] for coding in filter(adoption.is_sunab, piece.codings))
    terms = term_names(model.estimate.design)
    for name in column_names(*cohorts):
        if name in model.tally.missing or f"isna({name})" in terms:  # left out, or imputed
            raise DataError(
                f"In the term {piece.term}: {name!r} is missing in some rows. If those units were "
                f"never treated, fill it with a time past the data, as in fillna({name}, Inf). "
                "Otherwise leave them out."
            )


def _check_identified(model: Model) -> None:
    """Refuse effects by period since an event, if the other categories can mimic a pattern in them.

    If every unit is treated in the end, the time since treatment is the period less the unit's
    start. Then any straight line can be added to the coefficients (Borusyak, Jaravel and Spiess,
    2024), and dropping an aliased column would pick one at will.
    """
    estimate = model.estimate
    design = estimate.design
    with_sunab = adoption.pieces_of(design)
    candidates = [p for p in design.pieces if p in with_sunab or _counts_from_an_event(design, p)]
    if not candidates:
        return
    null = np.abs(estimate.loadings(estimate.regression.null).listed)
    involved = null > _IN_NULL_VECTOR * null.max(axis=0)
    # Dropping a baseline that the user named is no arbitrary choice.
    baselines = [at + k for piece, at, _ in design.layout.placed for k in piece.baseline_columns]
    involved[:, np.isin(estimate.regression.aliased, baselines)] = False
    numeric = np.zeros(len(null), bool)
    for piece, _, _ in design.layout.placed:
        numeric[design.places_of(piece)] = not (piece.is_category or piece in candidates)
    for piece in candidates:
        if piece is design.absorbed:
            continue
        in_piece = involved[design.places_of(piece)]
        if piece in with_sunab and in_piece.any():
            label = piece.labels[in_piece.any(axis=1).argmax()]
            raise DataError(
                f"The data cannot identify {label}. Each period "
                "needs units that are never treated, each cohort its reference period, and no "
                "other term may mark the treatment. If all units are treated in the end, keep the "
                "rows before the last cohort starts, which makes it the control."
            )
        # One column alone, such as that of the never treated, distorts no other.
        if ((in_piece.sum(axis=0) > 1) & ~involved[numeric].any(axis=0)).any():
            raise DataError(
                f"The data cannot identify the event study {piece.term}: the other effects can "
                "mimic a trend or shift in its coefficients, so any pre-trend would be arbitrary. "
                "It needs units that are never treated, with their level among the references, as "
                "in i(since, ref=c(-1, -1000)); or else two reference periods. If adoption is "
                "staggered, use sunab(start, period)."
            )


def _counts_from_an_event(design: Design, piece: Piece) -> bool:
    """Tell whether a piece has indicators of times before and after 0, beside two categories."""
    others = [other for other in design.pieces if other.is_category and other is not piece]
    return len(others) + len(design.effects) >= 2 and any(
        coding.indicators
        and coding.levels is not None
        and coding.levels.dtype.kind in "if"
        and coding.levels.min() < 0 <= coding.levels.max()
        for coding in piece.codings
    )


def _cell_shares(coding: Coding, rows: Rows) -> Array:
    """Return each cell's share of the rows' weight, for the cells that have a coefficient."""
    weights_of = rows.selection.weights_of

    def task(batches: Iterator[Batch]) -> Array:
        sums = np.zeros(coding.level_count)
        for batch in batches:
            sums += np.bincount(coding.codes(batch), weights_of(batch), len(sums))
        return sums

    sums = rows.reduce(task, operator.add, _BATCH_ROWS)
    return sums[coding.picked] / sums.sum()


def att(model: Model, by: str | None, alpha: float) -> pd.DataFrame:
    """Tabulate the average effect on the treated: overall, by period or by cohort."""
    piece = sunab_piece(model.estimate.design)
    if piece is None:
        raise UnavailableError(
            "att needs one sunab term, in no interaction, as in "
            "y ~ sunab(start, year) | unit + year."
        )
    by = None if by is None else one_of(by, "by", ("period", "cohort"))
    averages, labels = _averages(model, piece, by)
    estimates = Estimates.of(model, averages)
    table = estimates.table(model, labels.rename(by), alpha)
    return noted(table, mean_rows.scale_note(model, None), estimates.note(model))


def _averages(model: Model, piece: Piece, by: str | None) -> tuple[LinearFunctions, pd.Index]:
    """Return the weighted means of the cells' coefficients that `att` tabulates, and the labels."""
    design = model.estimate.design
    coding = piece.codings[0]
    cells = adoption.cells_of(coding).iloc[coding.picked]
    cells = cells.apply(adoption.whole).assign(overall="ATT")
    counted = np.flatnonzero((cells["period"] >= 0) | (by == "period"))
    keys, labels = pd.factorize(cells[by or "overall"].iloc[counted], sort=True)
    shares = model.facts["cell_shares"][counted]

    columns = np.zeros((len(labels), design.layout.size))
    positions = design.positions[design.places_of(piece)][counted]
    columns[keys, positions] = shares / np.bincount(keys, shares)[keys]
    rows = MeanRows(columns * design.scale * piece.scale, np.zeros(len(labels)))
    return LinearFunctions.at_rows(model, rows), labels


def reference_periods(design: Design) -> list[float]:
    """Return the periods since adoption that are a reference for each cohort that has them."""
    piece = sunab_piece(design)
    assert piece is not None
    coding = piece.codings[0]
    cells = adoption.cells_of(coding)
    estimated = cells.iloc[coding.picked]
    periods = cells["period"][cells["cohort"].isin(estimated["cohort"])]
    return sorted(set(periods) - set(estimated["period"]))
