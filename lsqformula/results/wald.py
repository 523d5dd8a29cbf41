"""Wald tests and standard errors for linear functions Rθ of the coefficients θ.

The covariance of θ is never formed, since that would square the condition number. It is kept as
A·M·Aᵀ. The "meat" M is the covariance of the solution's orthonormal coordinates, and the "loadings"
A say how each coefficient depends on them. So Rθ has loadings R·A, and covariance (RA)·M·(RA)ᵀ.

An absorbed category has no columns: the mean of each of its levels is subtracted instead. Its
levels' means are further coordinates.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import scipy  # loads scipy.special on first use
from scipy import sparse

from lsqformula.errors import FormulaError, UnavailableError, check_limit, warn
from lsqformula.formula import hypotheses
from lsqformula.linalg.absorb import LevelWeights
from lsqformula.linalg.precise import Array
from lsqformula.parallel import cached_property
from lsqformula.results import main_effects, weak_first_stage
from lsqformula.results.model import Model
from lsqformula.results.terms import positions_by_term
from lsqformula.solving import degrees, satterthwaite, weak_functions
from lsqformula.solving.covariance import (
    Covariance,
    f_pvalue,
    root_loadings,
    statistic_name,
    t_quantile,
    two_sided,
)
from lsqformula.solving.estimate import Loadings

_MOST_TESTED = 3_000  # a joint test decomposes a matrix of this size

# Relative tolerances, each a little above the rounding in its step.
_REPEATED = 1e-14  # a singular value of statements that repeat each other
_CONTRADICTED = 1e-7  # the part of Rθ - r that no θ could produce
_SINGULAR = 1e-13  # an eigenvalue of a covariance that cannot support all the statements
_CANCELLED = 1e-11  # the loadings of a function that constraints fix


class JointTest(NamedTuple):
    """An F test of `df_num` independent statements. If `df_denom` is infinite, df_num·F is χ²."""

    df_num: int
    df_denom: float
    fvalue: float

    @property
    def pvalue(self) -> float:
        return float(f_pvalue(self.df_num, self.df_denom, self.fvalue))


@dataclass(frozen=True, eq=False)
class Contrasts:
    """Linear functions Rθ of some of a model's coefficients."""

    model: Model
    involved: list[int]  # the coefficients' positions in `design.all_names`
    weights: Array  # R: a row for each function, and a column for each involved coefficient

    @classmethod
    def from_mappings(cls, model: Model, rows: list[dict[int, float]]) -> "Contrasts":
        """Build R from a mapping for each function, from a coefficient's position to its weight."""
        involved = sorted({position for row in rows for position in row})
        for position in involved:
            if np.isnan(model.theta[position]):
                name = model.estimate.design.all_names[position]
                raise UnavailableError(
                    f"The coefficient {name!r} is aliased, so it cannot be tested."
                )
        check_size(len(involved))
        column_of = {position: column for column, position in enumerate(involved)}
        weights = np.zeros((len(rows), len(involved)))
        for i, row in enumerate(rows):
            weights[i, [column_of[position] for position in row]] = list(row.values())
        return cls(model, involved, weights)

    @classmethod
    def each_of(cls, model: Model, positions: list[int]) -> "Contrasts":
        """Return the functions that are some coefficients themselves, so that R is the identity."""
        check_size(len(positions))
        return cls(model, positions, np.eye(len(positions)))

    @property
    def values(self) -> Array:
        """Rθ at the fitted coefficients."""
        return self.weights @ self.model.theta[self.involved]

    @cached_property
    def factors(self) -> tuple[Array, Array]:
        """The loadings RA and the meat M, of which the covariance is (RA)·M·(RA)ᵀ."""
        of_coefficients, meat = _loadings_and_meat(self.model, self.involved)
        loadings = self.weights @ of_coefficients
        if self.model.estimate.restricted:
            loadings = zero_if_cancelled(loadings, np.abs(self.weights) @ np.abs(of_coefficients))
        return loadings, meat

    def standard_errors(self) -> Array:
        """Return each function's standard error, or NaN if it rests on one that is NaN."""
        estimate = self.model.estimate
        covariance = self.model.require_covariance("A test")
        loadings, meat = self.factors
        if len(meat) == estimate.coordinates:
            # No absorbed level takes part. This also recognises a variance that is only rounding.
            variances = covariance.variances(estimate, loadings)
        else:
            variances = np.einsum("ij,ij->i", loadings @ meat, loadings)
        errors = np.sqrt(np.where(variances < 0, np.nan, variances))
        undefined = (self.weights != 0) @ np.isnan(self.model.bse[self.involved])
        if covariance.lone_share is not None and len(meat) == estimate.coordinates:
            undefined &= np.count_nonzero(self.weights, axis=1) == 1  # an average may bear it
        return np.where(undefined, np.nan, errors)

    def df(self) -> Any:
        """Return t's degrees of freedom: one number, or one for each function."""
        if not np.ndim(self.model.df):
            return self.model.df
        estimate = self.model.estimate
        design = estimate.design
        loadings, on_levels = np.hsplit(self.factors[0], [estimate.coordinates])
        level_weights = None
        if design.absorbed is not None and on_levels.size:
            places = np.array(self.involved) - design.absorbed_at
            places = places[(places >= 0) & (places < design.absorbed.width)]
            levels = np.take(design.absorbed.codings[0].picked, places)
            indicators = LevelWeights.one_each(levels, design.absorbed_levels).mixtures
            level_weights = LevelWeights(sparse.csr_array(on_levels), indicators)
        covariance = self.model.require_covariance("A test")
        return degrees.of_functions(estimate, covariance, loadings, level_weights)

    def table(self, values: Array, index: Any, alpha: float) -> pd.DataFrame:
        """Tabulate the tests and intervals of some `values` that vary as these functions do."""
        covariance = self.model.require_covariance("A test")
        df = self.df()
        table = t_table(values, self.standard_errors(), df, index, alpha)
        on_beta = weak_functions.on_beta(self.model.estimate, covariance, self.factors[0])
        return weak_first_stage.widen(self.model, table, on_beta, df, alpha)

    def joint_test(self, targets: Array | float = 0.0) -> JointTest:
        """Run the Wald test of Rθ = `targets`, on the degrees of freedom that suit these rows.

        A weakly instrumented coefficient gets Anderson and Rubin's test, and only by itself. Beside
        it, one statement gets the F that its widened p implies, and several get none.
        """
        covariance = self.model.require_covariance("A test")
        df_denom = covariance.df
        if not len(self.weights):
            return JointTest(0, df_denom, np.nan)
        loadings, meat = self.factors
        df_num, fvalue = _f_statistic(loadings, meat, self.values - targets)
        errors = self.standard_errors()
        if np.isnan(fvalue) or self.model.untestable or np.isnan(errors).any():
            return JointTest(df_num, df_denom, np.nan)
        if covariance.lone_share is not None:  # the errors make up for lone clusters, and so must F
            fvalue *= np.min(np.vecdot(loadings @ meat, loadings) / errors**2)
        weak = covariance.anderson_rubin
        if weak is not None and self.involved == [weak.position]:
            beta = float(np.ravel(targets)[0] / self.weights[0, 0])
            return JointTest(len(weak.of_response), weak.df, weak.fvalue(beta))
        if weak is not None and (
            weak.position in self.involved or (covariance.weak and df_num > 1)
        ):
            return JointTest(df_num, df_denom, np.nan)
        if covariance.widens:
            p = self.table(self.values - targets, None, 0.05)["p"].iloc[0]
            df = float(np.ravel(self.df())[0])
            return JointTest(1, df, float(scipy.special.stdtrit(df, p / 2) ** 2))
        estimate = self.model.estimate
        if np.ndim(self.model.df) and (df_num == 1 or covariance.moments is None):
            # Fai and Cornelius's method combines the df of uncorrelated rotations of the rows.
            _, eigenvectors = np.linalg.eigh(loadings @ meat @ loadings.T)
            uncorrelated = replace(self, weights=eigenvectors[:, -df_num:].T @ self.weights)
            df_denom = satterthwaite.of_joint_test(uncorrelated.df())
        else:
            on_coordinates = loadings[:, : estimate.coordinates]
            factor, df_denom = degrees.of_joint_test(estimate, covariance, on_coordinates, df_num)
            fvalue *= factor
        return JointTest(df_num, df_denom, fvalue)


def check_size(count: int) -> None:
    """Refuse a joint test of too many coefficients."""
    remedy = "Absorb a large category with |, or test it by anova(typ=2) with classical errors."
    check_limit(count, _MOST_TESTED, "A Wald test would involve {} coefficients", remedy)


def has_independent_rows(covariance: Covariance) -> bool:
    """Tell whether rows count as independent, so that different levels' means are uncorrelated."""
    return covariance.kind.startswith(("nonrobust", "HC"))


def zero_if_cancelled(loadings: Array, summand_sizes: Array) -> Array:
    """Zero each row of loadings that is only the rounding left by a sum of such sizes.

    A function that the constraints fix then has a standard error of exactly zero.
    """
    largest = np.abs(loadings).max(axis=1, initial=0)
    survives = largest > _CANCELLED * summand_sizes.max(axis=1, initial=0)
    return loadings * survives[:, None]


def _loadings_and_meat(model: Model, involved: list[int]) -> tuple[Array, Array]:
    """Return A and M such that the involved coefficients have the covariance A·M·Aᵀ.

    Each involved level of an absorbed category adds one coordinate: the mean of its rows.
    """
    estimate = model.estimate
    covariance = model.require_covariance("A test")
    meat = covariance.meat
    listed, levels = root_loadings(estimate)
    inner = meat.weighted(np.eye(listed.shape[1]))
    if levels is None or meat.levels is None:
        return listed[involved], inner

    # Find the involved coefficients among the rows of `listed` stacked on `levels`.
    row_numbers = Loadings(np.arange(len(listed)), len(listed) + np.arange(len(levels)))
    rows = estimate.joined(row_numbers)[involved]
    level_rows = rows[rows >= len(listed)]
    if len(level_rows) and estimate.design.absorbs_random:
        raise UnavailableError(
            "With so many groups, random effects cannot be tested. Read their rows of fit.table()."
        )
    if len(level_rows) > 1 and not has_independent_rows(covariance):
        raise UnavailableError(
            f"With errors {covariance.kind}, levels of a category this large can be tested only "
            "one at a time."
        )
    loadings = np.hstack([np.vstack([listed, levels])[rows], rows[:, None] == level_rows])
    chosen = level_rows - len(listed)
    across = np.zeros((len(chosen), len(inner))) if meat.across is None else meat.across[chosen]
    return loadings, np.block([[inner, across.T], [across, np.diag(meat.levels[chosen])]])


def _f_statistic(loadings: Array, meat: Array, gaps: Array) -> tuple[int, float]:
    """Return the rank q of some statements, and Wald's F = dᵀ(A·M·Aᵀ)⁻d / q for their gaps d.

    With the singular value decomposition A = U·S·Vᵀ, that is zᵀ(VᵀMV)⁻¹z / q for z = S⁻¹Uᵀd. This
    keeps the digits, and drops statements that repeat others. F is NaN if VᵀMV is singular, as it
    is with fewer clusters than statements.
    """
    norms = np.abs(loadings).max(axis=1)
    gaps = gaps / norms
    u, singular_values, vt = np.linalg.svd(loadings / norms[:, None], full_matrices=False)
    rank = int(np.count_nonzero(singular_values > _REPEATED * singular_values[0]))
    u, vt = u[:, :rank], vt[:rank]
    rotated = u.T @ gaps
    if np.linalg.norm(gaps - u @ rotated) > _CONTRADICTED * np.linalg.norm(gaps):
        raise FormulaError("The statements contradict each other. Remove one.")
    covariance = vt @ meat @ vt.T
    if not np.isfinite(covariance).all():
        return rank, np.nan
    eigenvalues, eigenvectors = np.linalg.eigh(covariance)
    if eigenvalues[0] <= _SINGULAR * eigenvalues[-1]:
        return rank, np.nan
    z = rotated / singular_values[:rank]
    return rank, float(((eigenvectors.T @ z) ** 2 / eigenvalues).sum() / rank)


@dataclass(frozen=True)
class Test:
    """A joint test of linear hypotheses.

    Attributes
    ----------
    fvalue, pvalue : float
        The Wald F statistic, under the fit's covariance, and its p-value.
    df_num, df_denom : number
        The number of independent statements, and the degrees of freedom of their variance. Where
        those are infinite, as under a family, the test is that of χ² = `df_num` · `fvalue`. For a
        whole smooth, `df_num` is its reference degrees of freedom, and `table` has its `edf`.
    table : DataFrame
        For each statement alone: `estimate` (left side less right side), `std_err`, `t` or
        `z`, `p`, and the 95% interval `lower` to `upper`.
    note : str
        At which level a term is tested, if it is also part of an interaction.
    """

    fvalue: float
    pvalue: float
    df_num: float
    df_denom: float
    table: pd.DataFrame
    note: str = ""

    __test__ = False  # for pytest, in programs that import it

    def __repr__(self) -> str:
        statistic = f"F({self.df_num:.4g}, {round(self.df_denom, 2):.10g}) = {self.fvalue:.6g}"
        if np.isinf(self.df_denom):
            statistic = f"Chi-squared({self.df_num:.4g}) = {self.df_num * self.fvalue:.6g}"
        p = "< 1e-300" if self.pvalue < 1e-300 else f"= {self.pvalue:.4g}"
        return f"{statistic}, p {p}\n{self.table}\n{self.note}".rstrip("\n")


def t_table(values: Array, errors: Array, df: Any, index: Any, alpha: float) -> pd.DataFrame:
    """Tabulate estimates with their standard errors, t tests against zero, and intervals."""
    with np.errstate(all="ignore"):
        t = np.where((errors == 0) | np.isnan(df), np.nan, values / errors)
        half_width = t_quantile(df, alpha) * errors
    columns = {
        "estimate": values,
        "std_err": errors,
        statistic_name(df): t,
        "p": two_sided(df, t),
        "lower": values - half_width,
        "upper": values + half_width,
    }
    return pd.DataFrame(columns, index)


def cluster_count(model: Model) -> int | None:
    """Return the number of clusters, in the way that has fewest, or None without clusters."""
    covariance = model.covariance
    if covariance is None or not covariance.kind.startswith("cluster"):
        return None
    return covariance.clusters or int(covariance.df) + 1  # which is all that older files hold


def test(model: Model, text: str | Iterable[str]) -> Test:
    """Run the Wald test of Rθ = r, given as equalities or as names of terms that are zero."""
    covariance = model.require_covariance("A test")
    statements = _read_equalities(model, text)
    texts = [statement.text for statement in statements]
    contrasts = Contrasts.from_mappings(model, [s.weights for s in statements])
    targets = np.array([statement.value for statement in statements])
    errors = contrasts.standard_errors()
    if model.estimate.restricted and (errors == 0).any():
        fixed = texts[(errors == 0).argmax()]
        raise UnavailableError(f"The constraints decide {fixed!r}. To test it, fit without them.")
    one_by_one = contrasts.table(contrasts.values - targets, texts, 0.05)
    joint = contrasts.joint_test(targets)
    weak = covariance.anderson_rubin
    if model.untestable:
        warn(model.untestable)
    elif weak is not None and weak.position in contrasts.involved:
        on_weak = contrasts.weights[:, contrasts.involved.index(weak.position)]
        one_by_one.loc[on_weak != 0, ["p", "lower", "upper"]] = np.nan
        if len(contrasts.involved) > 1:
            name = model.estimate.design.all_names[weak.position]
            warn(f"F is NaN: the first stage is weak, so {name} can be tested only by itself.")
        elif len(statements) == 1 and not np.isnan(joint.fvalue):
            ends = np.sort(on_weak * weak.interval(0.05) - targets)
            one_by_one[["p", "lower", "upper"]] = joint.pvalue, *ends
    elif covariance.weak and joint.df_num > 1:
        warn("F is NaN: the first stage is weak, so statements can be tested only one at a time.")
    elif np.isnan(joint.fvalue) and not np.isnan(errors).any():
        warn(
            f"F is NaN: errors {covariance.kind} cannot support {joint.df_num} statements at once."
        )
    note = main_effects.where_tested(model.estimate.design, contrasts.involved)
    return Test(joint.fvalue, joint.pvalue, joint.df_num, joint.df_denom, one_by_one, note)


def _read_equalities(model: Model, text: str | Iterable[str]) -> list[hypotheses.Statement]:
    """Parse the hypotheses. Refuse an inequality, or a test that a penalised term is all zero."""
    design = model.estimate.design
    determined = ~np.isnan(model.theta)
    # A term is tested on those of its coefficients that are not aliased, if it has any.
    terms = {
        term: [i for i in positions if determined[i]] or positions
        for term, positions in positions_by_term(design).items()
        if positions
    }
    statements = hypotheses.read(text, design.all_names, terms)
    tested_alone: set[int] = set()
    for statement in statements:
        if not statement.equality:
            raise FormulaError(
                f"A test takes equalities, not {statement.text!r}. Write it with '='."
            )
        if len(statement.weights) == 1:
            tested_alone.update(statement.weights)
    for piece in design.pieces:
        if piece.penalised and piece.listed and tested_alone.issuperset(terms[piece.term]):
            raise UnavailableError(
                f"A test of the whole of {piece.term} has no valid formula here. Only an s() term "
                "can be tested whole, by itself. Judge others by fit.edf, fit.importance() or cv=."
            )
    return statements


def overall_f_test(model: Model) -> tuple[float, float]:
    """Test that all terms are zero, but for the constant and effects after `|`. Return F and p.

    A classical least squares fit compares sums of squares, and any other takes a Wald test.
    """
    model.require_terms("The F statistic")
    model.require_unpenalised("The F statistic")
    covariance = model.require_covariance("The F statistic")
    estimate = model.estimate
    design = estimate.design
    tested = np.flatnonzero(~estimate.aliased)[int(design.intercept) :]
    df_num = len(tested) if design.effects else estimate.regression.rank - model.has_constant
    if df_num < 1 or covariance.df < 1 or model.untestable:
        return np.nan, np.nan
    if covariance.kind == "nonrobust" and model.ordinary and not design.effects:
        explained = max(model.total_squares - estimate.sums.ssr, 0)
        with np.errstate(all="ignore"):
            fvalue = float(np.divide(explained / df_num, covariance.sigma2))
    elif design.absorbed is not None:
        raise UnavailableError(
            "An F statistic over so large a category has no valid formula with errors "
            f"{covariance.kind}. Use fit.test on chosen terms."
        )
    elif df_num != len(tested) or np.isnan(model.bse[tested]).any():
        fvalue = np.nan  # the terms span the constant between them, or a variance is undefined
    else:
        joint = Contrasts(model, tested.tolist(), np.eye(df_num)).joint_test()
        return joint.fvalue, joint.pvalue
    return fvalue, float(f_pvalue(df_num, covariance.df, fvalue))
