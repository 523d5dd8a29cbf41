"""Two-stage least squares, from one factorisation of the Gram, the matrix of cross-products.

Factor the columns in the order X (exogenous), Z (instruments), D (endogenous), y. In the
orthonormal basis that this gives, what X leaves of D and y has coordinates [Π; V] and [π; v]: the
upper ones lie along Z, and the lower ones along the first stage's residuals. So β regresses π on Π,
and every statistic of the fit is arithmetic on those few numbers.

A regression holds combinations of the columns of [1 X y]. Its `residual` gives y − Xθ, and its
`root` gives an orthonormal basis of the span of X. A block column is a position in [1 X y].
"""

from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple

import numpy as np
import scipy  # loads scipy.special on first use

from lsqformula.errors import DataError, listing
from lsqformula.estimators.base import Estimator, estimate_of
from lsqformula.estimators.weak_instruments import ReducedForm, with_strength
from lsqformula.formula.design import Design
from lsqformula.formula.expression import column_names
from lsqformula.formula.formula import Formula
from lsqformula.linalg.block import Combination
from lsqformula.linalg.precise import Array
from lsqformula.linalg.solve import Regression
from lsqformula.solving import bootstrap, sandwich
from lsqformula.solving.covariance import Covariance, StandardErrors
from lsqformula.solving.estimate import Estimate
from lsqformula.solving.problem import Problem

# A part of an endogenous column that is below this share of it is rounding.
_NOTHING = 1e-10


@dataclass(frozen=True, eq=False)
class Instrumented(Estimate):
    """An estimate whose design has no instruments, so that `predict` needs none.

    `second_stage` has them. Its residual is the same, and its coordinates are the same ones with
    the first stage's fitted values in place of the endogenous columns.
    """

    second_stage: Estimate | None = None
    reduced_form: ReducedForm | None = None  # unless the first stages all fit exactly

    def detached(self) -> Estimate:
        inherited = {field.name: getattr(self, field.name) for field in fields(Estimate)}
        return Estimate(**inherited).detached()


class _Stages(NamedTuple):
    """The factorisation, as the module's docstring describes it."""

    full: Regression  # of y on X, Z and D
    exogenous: int  # how many columns of X are kept
    instruments: int  # and of Z
    coordinates: Array  # of each column of D, then of y, beyond those along X
    remainders: Combination  # what X leaves of each of the same
    slack: dict[int, float]  # for each aliased column, the norm that rounding could leave of it


@dataclass(frozen=True)
class TwoStage(Estimator):
    """Instruments some of a design's terms by others, which get no coefficients."""

    endogenous: tuple[str, ...]
    instruments: tuple[str, ...]

    method = "two-stage least squares"

    @classmethod
    def of(cls, formula: Formula) -> "TwoStage":
        roles = formula.endogenous, formula.instruments
        return cls(*(tuple(map(formula.name_of, terms)) for terms in roles))

    def fit(self, problem: Problem) -> Estimate:
        """Estimate β = (X̂ᵀWX̂)⁻¹X̂ᵀWy, where X̂ has D's first-stage fitted values in its place."""
        design = problem.design
        term_of = dict(zip(design.positions.tolist(), design.terms))
        d, z = (
            [c for c, term in term_of.items() if term in role]
            for role in (self.endogenous, self.instruments)
        )
        x = [column for column in design.order.tolist() if column not in {*d, *z}]
        stages = _factor_stages(problem, x, z, d)
        structural, projected, kept = self._second_stage(stages, x, d)
        estimate = estimate_of(problem, structural, structural.ssr[0])
        names = dict(zip(design.positions.tolist(), design.names))
        instrumented = [names[d[j]] for j in kept]
        idle = [names[column] for column in z if column in stages.full.aliased]
        tests = _diagnostic_tests(stages, kept, instrumented, estimate)
        reported, columns = self.reported(design)
        form = None
        if np.isfinite(first_stage_fs(tests)).any():
            position = reported.all_names.index(instrumented[0])
            form = _reduced_form(stages, kept, position, estimate)
        return Instrumented(
            reported,
            _narrowed(estimate.regression, columns),
            estimate.sums,
            instrument_tests=tests,
            aliasing_cause=estimate.aliasing_cause,
            notes=self._notes(tests, instrumented, idle),
            second_stage=replace(estimate, regression=replace(estimate.regression, root=projected)),
            reduced_form=form,
        )

    def reported(self, design: Design) -> tuple[Design, Array]:
        """Return the design without instruments, and where each of its block columns was."""
        pieces = tuple(piece for piece in design.pieces if piece.term not in self.instruments)
        narrow = replace(design, pieces=pieces, origin=None)
        read = column_names(*narrow.predictors, *(node for _, node in narrow.responses))
        narrow = replace(narrow, kinds={name: design.kinds[name] for name in read})
        columns = np.full(narrow.layout.size, design.layout.size - 1)  # which is the spare one
        columns[0], columns[narrow.layout.targets] = 0, design.layout.targets
        columns[narrow.positions] = design.positions[~np.isin(design.terms, self.instruments)]
        return narrow.with_origin(design.shift[columns], design.scale[columns]), columns

    def _second_stage(
        self, stages: _Stages, x: list[int], d: list[int]
    ) -> tuple[Regression, Combination, list[int]]:
        """Regress π on Π by QR, or raise `DataError` if the model is not identified.

        Return the regression on X and D, its root with D's fitted values, and which of D it keeps.
        """
        full, before, count, coordinates, remainders, _ = stages
        kept, relations = _independent_endogenous(stages, d)
        if count < len(kept):
            raise DataError(
                f"Too few instruments: {listing(self.endogenous)} need at least {len(kept)}, but "
                f"{listing(self.instruments)} give {count} that the other terms and the effects do "
                "not already span. Add instruments, or instrument fewer terms."
            )
        along, triangle = np.linalg.qr(coordinates[:count, kept])
        sizes = np.linalg.norm(coordinates[:, kept], axis=0)
        if (np.abs(triangle.diagonal()) <= _NOTHING * sizes).any():
            raise DataError(
                f"The instruments {listing(self.instruments)} do not move each of "
                f"{listing(self.endogenous)} on its own, so the model is not identified. Add "
                "instruments, or instrument fewer terms."
            )
        inverse = np.linalg.inv(triangle)
        weights = np.zeros((len(d) + 1, len(kept) + 1))  # on D and y: the root, then the residual
        weights[kept, :-1] = inverse
        weights[kept, -1] = -inverse @ (along.T @ coordinates[:count, -1])
        weights[-1, -1] = 1.0
        root_and_residual = remainders.mixed(weights)
        exogenous = full.root.pick(slice(before))
        lost = [d[j] for j in range(len(d)) if j not in kept]
        of_x, of_d = np.flatnonzero(np.isin(full.aliased, x)), np.isin(full.aliased, lost)
        regression = replace(
            full,
            residual=root_and_residual.pick(slice(-1, None)),
            ssr=full.ssr + ((coordinates @ weights[:, -1]) ** 2).sum(),
            root=exogenous.beside(root_and_residual.pick(slice(-1))),
            kept=np.array([*full.kept[:before], *(d[j] for j in kept)], np.intp),
            aliased=np.array([*full.aliased[of_x], *lost], np.intp),
            null=full.null.pick(of_x).beside(remainders.mixed(relations)),
            slack=np.append(full.slack[of_x], full.slack[of_d]),
        )
        fitted = full.root.pick(slice(before, before + count)).mixed(along)
        return regression, exogenous.beside(fitted), kept

    def _notes(self, tests: dict[str, float], kept: list[str], idle: list[str]) -> tuple[str, ...]:
        """Write the summary's notes. `kept` names the endogenous columns with coefficients."""
        notes = [f"Instrumented: {', '.join(self.endogenous)}, by {', '.join(self.instruments)}."]
        if strengths := first_stage_fs(tests):
            shown = ", ".join(f"{f:.4g}" for f in strengths)
            notes[0] += f" First-stage F {shown}, assuming equal variances."
        if exact := [name for name, f in zip(kept, strengths) if f == np.inf]:
            notes.append(
                f"The first stage fits {listing(exact)} exactly, so instrumenting that changes "
                "nothing: it counts as exogenous."
            )
        if idle:
            notes.append(f"Other terms span the instrument(s) {listing(idle)}, which add nothing.")
        return tuple(notes)

    def covariance(self, problem: Problem, estimate: Estimate, asked: StandardErrors) -> Covariance:
        """Return the second stage's covariance, with Anderson and Rubin's test if it is needed."""
        assert isinstance(estimate, Instrumented) and estimate.second_stage is not None
        second = estimate.second_stage
        problem = problem.with_design(second.design)
        if asked.kind == "bootstrap":
            covariance = bootstrap.refitted(self.fit, problem, estimate, asked, second)
        else:
            covariance = sandwich.robust(
                problem, second, asked, Covariance.classical(estimate), estimate
            )
        form = estimate.reduced_form
        return covariance if form is None else with_strength(problem, form, asked, covariance)


def first_stage_fs(tests: dict[str, float]) -> list[float]:
    """Pick from a fit's tests the first-stage F of each endogenous column."""
    return [value for name, value in tests.items() if name.split("[")[0] == "first_stage_f"]


def _factor_stages(problem: Problem, x: list[int], z: list[int], d: list[int]) -> _Stages:
    """Regress y on the block columns x, z and d, and read off the coordinates of D and y."""
    full = problem.solve(np.array(x + z + d), problem.design.layout.targets[:1])
    before, count = (int(np.isin(full.kept, columns).sum()) for columns in (x, z))
    # Each of D and y is its own remainder plus a combination of the kept columns. The remainder
    # of a kept column is nothing, and that of an aliased one is its relation.
    chosen = np.equal.outer(full.aliased, d).astype(float)
    left = full.null.mixed(chosen).beside(full.residual)
    is_itself = np.equal.outer(full.kept[before:], [*d, -1])
    beyond = full.root.pick(slice(before, None))
    coefficients = is_itself - left.matrix[full.kept[before:]]
    coordinates = scipy.linalg.solve_triangular(beyond.matrix[full.kept[before:]], coefficients)
    remainders = left - beyond.mixed(-coordinates)
    # These rows are known exactly, and rounding in them would tie θ to the instruments.
    remainders.matrix[z], remainders.matrix[d] = 0.0, np.eye(len(d), len(d) + 1)
    slack = dict(zip(full.aliased.tolist(), full.slack * np.sqrt(problem.gram.cross[0, 0, 0])))
    return _Stages(full, before, count, coordinates, remainders, slack)


def _reduced_form(
    stages: _Stages, kept: list[int], position: int, estimate: Estimate
) -> ReducedForm:
    """Return the regressions of some columns of D, and of y, on X and Z."""
    full, before, count, coordinates, remainders, _ = stages
    both = np.array([*kept, -1])
    explained, left = np.split(coordinates[:, both], [count])
    instruments = full.root.pick(slice(before, before + count))
    products = left.T @ left
    products[-1, -1] += full.ssr[0]
    width = before + count
    regression = replace(full, root=full.root.pick(slice(width)), kept=full.kept[:width])
    residuals = remainders.pick(both) - instruments.mixed(explained)
    on_instruments = replace(estimate, regression=regression)
    return ReducedForm(position, on_instruments, explained, residuals, products)


def _independent_endogenous(stages: _Stages, d: list[int]) -> tuple[list[int], Array]:
    """Return which of D are not spanned by X and earlier ones, and the others' relations."""
    coordinates, slack = stages.coordinates, stages.slack
    kept: list[int] = []
    relations = np.zeros((len(d) + 1, len(d)))
    for j, column in enumerate(d):
        shares = _regress(coordinates[:, kept], coordinates[:, j])
        apart = np.linalg.norm(coordinates[:, j] - coordinates[:, kept] @ shares)
        relations[kept, j], relations[j, j] = -shares, 1.0
        if column not in slack or apart > slack[column]:
            kept.append(j)
    return kept, np.delete(relations, kept, axis=1)


@np.errstate(all="ignore")
def _diagnostic_tests(
    stages: _Stages, kept: list[int], names: list[str], estimate: Estimate
) -> dict[str, float]:
    """Compute the first-stage F, Sargan and Wu-Hausman tests, which assume equal variances.

    They test for weak instruments, for overidentifying restrictions, and for endogeneity.
    """
    full, _, count, coordinates, *_ = stages
    d, y, rows = coordinates[:, kept], coordinates[:, -1], estimate.sums.rows
    df = rows - estimate.regression.rank
    tests: dict[str, Any] = {}
    for name, column in zip(names, d.T):
        suffix = f"[{name}]" if len(names) > 1 else ""
        first_df = df + len(kept) - count
        moved, rest = (np.linalg.norm(half) for half in np.split(column, [count]))
        f = (moved / rest) ** 2 * first_df / count if rest > _NOTHING * moved else np.inf
        tests[f"first_stage_f{suffix}"] = f
        tests[f"first_stage_f_pvalue{suffix}"] = scipy.special.fdtrc(count, first_df, f)

    def unexplained(columns: Array, target: Array) -> Any:
        return ((target - columns @ _regress(columns, target)) ** 2).sum()

    # What the instruments explain of the residuals. Nothing is left if they are just enough.
    spare = count - len(kept)
    explained = unexplained(d[:count], y[:count])
    tests["sargan"] = rows * explained / np.float64(estimate.sums.ssr) if spare else np.nan
    tests["sargan_pvalue"] = scipy.special.chdtrc(spare, tests["sargan"])
    # What the first stage's residuals add to least squares. They fit the lower part of y exactly.
    added = len(y) - count
    gain = max(unexplained(d, y) - explained, 0)
    left = full.ssr[0] + explained
    tests["wu_hausman"] = gain / added / (left / (df - added)) if added else np.nan
    tests["wu_hausman_pvalue"] = scipy.special.fdtrc(added, df - added, tests["wu_hausman"])
    return {name: float(value) for name, value in tests.items()}


def _regress(columns: Array, target: Array) -> Array:
    """Return least squares coefficients on independent columns, whatever their units."""
    norms = np.linalg.norm(columns, axis=0)
    return np.linalg.lstsq(columns / norms, target)[0] / norms


def _narrowed(regression: Regression, columns: Array) -> Regression:
    """Renumber a regression for the design without instruments, which is all that predicts.

    `columns` has the old position in [1 X y] of each new column.
    """
    place = np.zeros(len(regression.root.matrix), np.intp)
    # In reverse, so that a column that is listed twice keeps its first new position.
    place[columns[::-1]] = np.arange(len(columns))[::-1]
    residual, root, null = (
        Combination(combination.matrix[columns], combination.offsets)
        for combination in (regression.residual, regression.root, regression.null)
    )
    kept, aliased = place[regression.kept], place[regression.aliased]
    return replace(regression, residual=residual, root=root, null=null, kept=kept, aliased=aliased)
