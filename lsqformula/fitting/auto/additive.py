"""The fit of some main effects on the rows of the search, with penalties chosen by REML.

An effect is the term for an input, and pooled slopes are straight lines under one ridge penalty.
A batch is some rows of a table, a block is their columns [1 X y], and a piece is a run of columns
that belongs to one term. A term's edf is its effective degrees of freedom, and its gain is the fall
in the REML criterion, which is on the scale of a chi-squared statistic.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lsqformula.errors import DataError
from lsqformula.fitting.auto.family_fit import FamilyFit, fixes_dispersion, working_rows
from lsqformula.fitting.auto.inputs import Effect, Input, Slopes
from lsqformula.formula.coding import Piece
from lsqformula.formula.evaluate import Batch
from lsqformula.formula.fill import Filler
from lsqformula.formula.terms.smooths import curves_in
from lsqformula.linalg import reml
from lsqformula.linalg.block import Block
from lsqformula.linalg.forward import LIVE, PenalisedFit
from lsqformula.linalg.precise import Array
from lsqformula.linalg.solve import Regression
from lsqformula.parallel import cached_property
from lsqformula.solving.family import Family
from lsqformula.solving.loss import FittedRows
from lsqformula.solving.mixed import MixedModel
from lsqformula.solving.problem import Problem, block_of

_IN_USE = 0.3  # the edf below which a term is as good as shrunk away


@dataclass(frozen=True)
class WorkingPoint:
    """The linear predictors at which weighted least squares stands in for a family.

    That approximation is the working problem of Fisher scoring.
    """

    family: Family
    rows: FittedRows
    is_fit: bool = True  # whether they come from a fit, so that a known dispersion applies

    @classmethod
    def start(cls, family: Family, response: Array, weights: Array) -> "WorkingPoint":
        """Start where each mean lies halfway from its response to the mean of all."""
        mean = np.average(response, weights=weights)
        if mean in family.bounds:
            raise DataError(
                f"The response is {mean:.0f} in all {len(response):,} rows of the search, so "
                f"family={family.name!r} has nothing to fit. Use rows in which it varies."
            )
        eta = family.link.of((response + mean) / 2)
        return cls(family, FittedRows(response, eta, response - eta, weights), is_fit=False)

    @cached_property
    def working(self) -> tuple[Array, Array]:
        """The weights and the response of the working problem."""
        weights, residuals = working_rows(self.family, self.rows)
        return weights, self.rows.linear_predictor + residuals

    def approximate(self, problem: Problem, batch: Batch) -> Problem:
        """Return the working problem, where `batch` holds the rows of the search."""
        design = problem.design
        by_position = np.zeros((2, batch.table.size))
        by_position[:, batch.positions()] = self.working

        def rewrite(block: Block, part: Batch) -> Block:
            weights, response = by_position[:, part.positions()]
            offset = 0.0 if design.offset is None else part.evaluate(design.offset)
            block.dense[design.layout.targets] = response - offset
            return block._replace(weights=weights)

        known = self.is_fit and fixes_dispersion(self.family)
        return problem.reweighted(rewrite, 1.0 if known else None)


@dataclass(frozen=True)
class Additive:
    """The fit of some main effects, and of any pooled slopes, on the rows of the search.

    Under a family, the penalties are chosen on the working problem at some linear predictors.
    """

    mains: list[Effect]
    slopes: Sequence[Slopes]
    model: MixedModel
    batch: Batch
    point: WorkingPoint | None

    @cached_property
    def _solution(self) -> reml.RemlFit:
        return reml.choose(self.model.system, rough=True)

    @cached_property
    def _regression(self) -> Regression:
        return self.model.regression(self._solution, self._solution)

    @property
    def _pieces(self) -> list[Piece]:
        """The penalised pieces: those of the main effects, and then the slopes'."""
        return [piece for piece in self.model.problem.design.pieces if piece.penalised]

    @property
    def slope_count(self) -> int:
        return sum(len(slopes.inputs) for slopes in self.slopes)

    @property
    def edf(self) -> list[float]:
        """The effective degrees of freedom of each main effect."""
        return [self.model.edf(self._solution, piece) for piece in self._pieces[: len(self.mains)]]

    @property
    def in_use(self) -> list[Effect]:
        return [effect for effect, edf in zip(self.mains, self.edf) if edf > _IN_USE]

    def gains(self, least: float) -> list[float]:
        """Return each main effect's gain, once the weaker ones that gain under `least` are out.

        A category whose levels are absorbed has no columns to judge, so its edf stands in.
        """
        groups = list(map(self.model.columns_of, self._pieces[: len(self.mains)]))
        gains = reml.gains(self._solution, groups, least)
        return [gain if len(group) else edf for gain, group, edf in zip(gains, groups, self.edf)]

    def clear_inputs(self, least: float) -> set[Input]:
        """Return the inputs whose main effects gain more than `least`."""
        pairs = zip(self.mains, self.gains(least))
        return {effect.inputs[0] for effect, gain in pairs if gain > least}

    def curve_at(self, x: Input, values: Array) -> Array:
        """Return an input's fitted curve at some values, up to a constant."""
        piece = self._pieces[[effect.inputs[0] for effect in self.mains].index(x)]
        design = self.model.problem.design
        start = next(start for placed, start, _ in design.layout.placed if placed is piece)
        theta = -self._regression.residual.matrix[:, 0] * design.scale
        return theta[start : start + piece.width] @ curves_in(piece)[0].columns(values)

    @property
    def slopes_gain(self) -> float:
        """What the pooled slopes gain of the REML criterion."""
        columns = self.model.columns_of(self._pieces[len(self.mains)])
        return reml.gains(self._solution, [columns], reml.LEAST_GAIN).item()

    def deviance(self, price: float) -> float:
        """Return the leave-one-out error, on the scale of a gain.

        Choosing each penalty on these rows flatters that error, so each curve in use adds `price`.
        """
        return self.fit.criterion + price * sum(effect.curves for effect in self.in_use)

    @cached_property
    def fit(self) -> PenalisedFit:
        """The residuals and a factor Q of the hat matrix QᵀQ, to which terms can be added."""
        batch = self.batch
        solution = self._solution
        problem = self.model.problem
        regression = self._regression
        block = block_of(Filler(problem.design), batch, problem.rows.selection.weights)
        if problem.rewrite is not None:
            block = problem.rewrite(block, batch)
        scale = np.ones(batch.size) if block.weights is None else np.sqrt(block.weights)
        basis = regression.root.pick(solution.live(LIVE)).of(block) * scale
        leverage = np.einsum("ij,ij->j", basis, basis)
        if regression.absorber is not None:
            leverage += regression.absorber.leverage(block) * scale**2
        residuals = regression.residuals(block)[0]
        unit = solution.squares / batch.size
        fit = PenalisedFit(
            residuals * scale / unit**0.5,
            basis.astype(np.float32),
            leverage,
            scale.astype(np.float32),
            batch.size,
            unit,
        )
        if self.point is None:
            return fit
        rows = self.point.rows
        step = self.point.working[1] - residuals - rows.linear_predictor
        return FamilyFit.of(fit, self.point.family, rows.moved(step))
