"""Ridge, the lasso and the elastic net, for weights that are known.

A `Problem` is a model's columns [1 X y] on some rows. Its `design` describes the columns, and its
Gram is their weighted cross-products. The solver may hold a column rescaled, so its coefficients
can differ in units from θ. A category with very many levels is absorbed: it has no columns, and its
levels' effects follow the other coefficients. Free columns are those without a penalty.

A `residual` here is not a vector of rows, but the combination of columns that gives one. Its
`matrix` has −θ on the predictors and 1 on the response, and its `offsets` hold any effects.
"""

from dataclasses import dataclass, replace

import numpy as np

from lsqformula import parallel
from lsqformula.estimators.base import estimate_of
from lsqformula.estimators.penalties.base import Penalty, Solution
from lsqformula.estimators.penalties.regressors import FromGram, FromMatrix, Penalised, Regressors
from lsqformula.linalg.absorb import HEAVIEST, Absorber
from lsqformula.linalg.block import Combination
from lsqformula.linalg.penalised import PenaltyWeights
from lsqformula.linalg.precise import Array
from lsqformula.solving.estimate import Estimate
from lsqformula.solving.penalty_results import ElasticNetResult
from lsqformula.solving.problem import Problem


@dataclass(frozen=True, eq=False)
class FixedNet(Penalty):
    """The penalty ridge·‖sθ‖² + lasso·‖sθ‖₁, where s holds a size for each coefficient."""

    result: ElasticNetResult  # the weights, as the estimate will record them
    penalised: Penalised
    by_matrix: bool = False  # whether to solve from the rows, rather than from the Gram
    sizes: Array | None = None  # None until the first solve measures them
    notes: tuple[str, ...] = ()
    guess: Array | None = None  # at the penalised coefficients, from the loop's last step
    has_covariance = False

    @property
    def quadratic(self) -> bool:
        return not self.result.lasso

    def with_weights(self, weights: PenaltyWeights) -> "FixedNet":
        return replace(self, result=replace(self.result, **weights._asdict()))

    def near(self, problem: Problem, estimate: Estimate) -> "FixedNet":
        """Return the penalty with an estimate's coefficients as the lasso's starting point."""
        return replace(self, guess=self.coefficients(estimate.regression.residual))

    def regressors(self, problem: Problem) -> Regressors:
        """Return the problem's penalised columns, in the form that the lasso's solver takes."""
        return (FromMatrix if self.by_matrix else FromGram)(problem, self.penalised)

    def sizes_for(self, problem: Problem, deviations: Array | None = None) -> Array:
        """Return the size s of each penalised coefficient, as the solver holds it.

        Under `standardize` that is its column's standard deviation, from `deviations` if they are
        known. Otherwise it is the factor that converts the coefficient to the user's units.
        """
        if self.sizes is not None:
            return self.sizes
        units = self.penalised.units(problem.design)
        if not self.result.standardize:
            return units
        if deviations is None:
            deviations = self.penalised.deviations(problem)
        return np.where(deviations > 0, deviations, units)  # a constant keeps its own units

    def solve(self, problem: Problem) -> Solution:
        """Minimise Σwr² plus the penalty, and fix the sizes for any later reweighted solve."""
        notes = self.notes
        if self.result.lasso:
            regressors = self.regressors(problem)
            sizes = self.sizes_for(problem, regressors.deviations)
            estimate, kept = self._lasso(problem, regressors, sizes)
            notes += (f"The lasso kept {kept:,} of {len(sizes):,} coefficients; the others are 0.",)
        else:
            sizes = self.sizes_for(problem)
            estimate = self._ridge(problem, sizes)
        estimate = replace(estimate, elastic_net=self.result, notes=notes)
        return Solution(estimate, replace(self, sizes=sizes))

    def coefficients(self, residual: Combination) -> Array:
        """Return the penalised coefficients of a residual, in the units that the solver holds."""
        theta = -residual.matrix[self.penalised.columns, 0]
        if self.penalised.levels and residual.offsets is not None:
            return np.append(theta, residual.offsets)
        return theta

    @np.errstate(over="ignore")
    def _ridge(self, problem: Problem, sizes: Array) -> Estimate:
        """Return the ridge fit, as least squares with the weight ridge·s² on each coefficient.

        The main solver does that, since it reads the rows again if the Gram has too few digits.
        """
        design = problem.design
        columns = self.penalised.columns
        weights = np.minimum(self.result.ridge * sizes**2, HEAVIEST)
        on_columns = np.zeros(design.layout.size)
        on_columns[columns] = weights[: len(columns)]
        if design.absorbed is None or not self.penalised.levels:
            return estimate_of(problem, problem.solve(penalty=on_columns))
        # Penalised levels leave work for the intercept. A baseline among them is held at zero.
        picks = design.absorbed.codings[0].picks  # the levels that have coefficients
        on_levels = np.full(design.absorbed_levels, HEAVIEST)
        on_levels[picks] = weights[len(columns) :][picks]
        return estimate_of(problem, problem.solve(design.positions, None, on_columns, on_levels))

    def _lasso(
        self, problem: Problem, regressors: Regressors, sizes: Array
    ) -> tuple[Estimate, int]:
        """Return the lasso's fit, and how many penalised coefficients are not zero.

        Its rank counts those and the free ones, which no penalty touches. Its `root`, the square
        root of (XᵀWX)⁻¹, is empty, since the lasso has no covariance.
        """
        weights = PenaltyWeights(self.result.lasso, self.result.ridge)
        with parallel.single_threaded_blas():  # the products are too small to share out
            (solution,) = regressors.scaled.solutions([weights], sizes, self.guess)
        nonzero = solution[regressors.scaled.free :] != 0
        columns = self.penalised.columns
        residual = regressors.residuals(solution[:, None])
        free = regressors.free_regression()
        absorber = free.absorber
        null = free.null  # the linear relations among the free columns
        if self.penalised.levels:
            # An all but infinite ridge weight marks the absorbed levels that the lasso dropped.
            absorber = Absorber(np.where(nonzero[len(columns) :], 1.0, HEAVIEST))
            null = Combination(null.matrix, np.zeros((self.penalised.levels, len(null))))
        elif absorber is not None:
            residual = absorber.normalised(residual)
        sums = regressors.sums(residual)
        regression = replace(
            free.with_residual(residual),
            ssr=np.array([sums.ssr]),
            root=residual.pick(slice(0)),
            kept=np.append(free.kept, columns[nonzero[: len(columns)]]),
            null=null,
            absorber=absorber,
        )
        return Estimate(problem.design, regression, sums), int(nonzero.sum())
