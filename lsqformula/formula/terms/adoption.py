"""`sunab(cohort, period)`: Sun and Abraham's (2021) columns for staggered adoption, as in fixest.

A cohort is the units whose treatment starts in the same period. Each cohort gets an indicator for
each period but a reference, so its effects are measured against the never treated alone. A single
`treated` column would also compare late adopters with early ones, whose effects may still grow.

The factor is one category, whose levels are the cells (cohort, period) that have rows.

A coding is the columns of one factor, and a piece those of one term of the design matrix.
"""

from dataclasses import replace

import numpy as np
import pandas as pd

from lsqformula.data.dtypes import Array
from lsqformula.errors import DataError, FormulaError, listing
from lsqformula.formula import expression
from lsqformula.formula.coding import Coding, Piece
from lsqformula.formula.design import Design
from lsqformula.formula.expression import NONE, Call, Const, Node, call, constant_value, describe
from lsqformula.formula.learn_factors import Factor, FactorLearner
from lsqformula.formula.preview import Preview
from lsqformula.formula.terms import TERMS, FactorTerm, register
from lsqformula.formula.terms import factors as factors  # which registers "combinations"

_CELLS = "adoption"


def _typed(_: Preview, cohort: Node, period: Node, ref_c: Node = NONE, ref_p: Node = NONE) -> Node:
    """Check the arguments of a `sunab` call, and rewrite it as a factor of cells."""
    constant = [isinstance(node, Const) for node in (cohort, period, ref_c, ref_p)]
    if constant != [False, False, True, True]:
        raise FormulaError(
            "sunab() takes the column of each unit's first treated period, the column of periods, "
            "and perhaps constants, as in sunab(start, year, ref_p=-2)."
        )
    return call("sunab", call(_CELLS, cohort, period), ref_c, ref_p)


def cells_of(coding: Coding) -> pd.DataFrame:
    """Return the `cohort` and the `period` since adoption, for each level of a `sunab` factor.

    The period is NaN for a cohort that is never treated in the data.
    """
    assert coding.levels is not None
    cohorts, periods = (pd.Index(values) for values in zip(*coding.levels))
    cells = pd.DataFrame({"cohort": cohorts, "period": _since_adoption(cohorts, periods)})
    is_treated = cells.groupby("cohort")["period"].transform("max") >= 0
    return cells.assign(period=cells["period"].where(is_treated))


def _since_adoption(cohorts: pd.Index, periods: pd.Index) -> Array:
    """Count the periods from each cell's adoption: by subtraction, or among dates by position."""
    if isinstance(periods, pd.DatetimeIndex | pd.PeriodIndex) and type(cohorts) is type(periods):
        dates = periods.unique().sort_values()
        return (dates.searchsorted(periods) - dates.searchsorted(cohorts)).astype(float)
    # In calendar time the cohorts end together. Else negative periods already count from adoption.
    has_negative = periods.dtype.kind in "iuf" and periods.min() < 0
    if has_negative and pd.Series(periods).groupby(cohorts).max().nunique() > 1:
        return periods.to_numpy(float)
    if not (periods.dtype.kind in "iuf" and cohorts.dtype.kind in "iuf"):
        raise DataError("Its cohort and period must both be numbers, or both dates. Convert them.")
    elapsed = (periods.to_numpy(float) - cohorts.to_numpy(float)).round(9)
    # A cohort of 0 before the first period is the usual code for the never treated.
    return np.where((cohorts == 0) & (periods.min() > 0), -np.inf, elapsed)


def whole(times: pd.Series) -> pd.Series:
    """Return some cohorts or periods as integers, if they are floats that are all whole."""
    return times.astype(int) if times.dtype.kind == "f" and (times % 1 == 0).all() else times


def _factor(name: str, node: Call, learner: FactorLearner) -> Factor:
    """Give a column to each cell of a treated cohort, except for those of the references."""
    crossed, *references = node.args
    assert isinstance(crossed, Call)
    every = Coding(crossed, name, levels=learner.levels(crossed))
    cells = cells_of(every)
    ref_c, ref_p = (_listed(constant_value(reference)) for reference in references)
    for option, given, column in (("ref_c", ref_c, "cohort"), ("ref_p", ref_p, "period")):
        absent = [value for value in given if not cells[column].isin([value]).any()]
        if absent:
            known = cells[column].dropna().drop_duplicates().sort_values().tolist()
            raise DataError(f"{option}= has {listing(absent)}. Choose from {listing(known, 12)}.")

    cells = cells[cells["period"].notna() & ~cells["cohort"].isin(ref_c)]
    cohort = describe(crossed.args[0])
    if not len(cells):
        raise DataError(f"No unit is treated. {cohort} must hold each unit's first treated period.")
    last_before = (
        cells["period"].where(cells["period"] < 0).groupby(cells["cohort"]).transform("max")
    )
    if last_before.isna().any():
        always = whole(cells["cohort"][last_before.isna()]).unique().tolist()
        raise DataError(
            f"The cohorts {listing(always)} have no row before their treatment, so nothing shows "
            f"its effect. Leave those units out; or if they were never treated, set {cohort} to "
            "infinity for them."
        )
    is_reference = cells["period"].isin(ref_p) if ref_p else cells["period"] == last_before
    cells = cells[~is_reference]
    pairs = zip(cells["cohort"].astype(str).str.removesuffix(".0"), whole(cells["period"]))
    fields = [f"cohort {cohort}, period {period}" for cohort, period in pairs]
    return Factor((replace(every, picks=cells.index.to_numpy(), fields=fields),))


def _listed(value: object) -> list[object]:
    if isinstance(value, expression.SEQUENCES):
        return list(value)
    return [] if value is None else [value]


def is_sunab(coding: Coding) -> bool:
    return isinstance(coding.node, Call) and coding.node.function == _CELLS


def pieces_of(design: Design) -> list[Piece]:
    """Return the pieces of a design that hold `sunab`."""
    return [piece for piece in design.pieces if any(map(is_sunab, piece.codings))]


register(
    FactorTerm("sunab", typed={"sunab": _typed}, factor=_factor, categories=(0,)),
    replace(TERMS["combinations"], name=_CELLS, shown="sunab({0}, {1})"),
)
