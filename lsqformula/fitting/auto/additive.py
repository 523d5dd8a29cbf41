"""What the search knows of its rows: the fit of the main effects, and any other term's columns."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lsqformula.fitting.auto.family_fit import FamilyFit, working_rows
from lsqformula.fitting.auto.inputs import Effect, Input, Slopes
from lsqformula.formula.coding import Piece
from lsqformula.formula.evaluate import Batch
from lsqformula.formula.expression import children
from lsqformula.formula.fill import Filler
from lsqformula.formula.formula import Formula
from lsqformula.formula.learn import Learner
from lsqformula.formula.terms.smooths import Curve
from lsqformula.linalg import reml, smoothing
from lsqformula.linalg.block import Block
from lsqformula.linalg.forward import LIVE, PenalisedFit
from lsqformula.linalg.precise import Array
from lsqformula.parallel import cached_property
from lsqformula.rows.rows import Rows
from lsqformula.solving.family import Family
from lsqformula.solving.loss import FittedRows
from lsqformula.solving.mixed import MixedModel
from lsqformula.solving.problem import Problem, block_of

_IN_USE = 0.3  # the edf below which a term is as good as shrunk away
# A sketch is the few smoothest of so many quadratic B-splines.
_SKETCH, _SKETCH_SHAPE = 4, (8, 2)


@dataclass(frozen=True)
class Near:
    """A family, and the linear predictors on the search's rows at which to approximate it."""

    family: Family
    rows: FittedRows
    is_fit: bool = True  # whether they come from a fit, so that a known dispersion applies

    @classmethod
    def responses(cls, family: Family, response: Array, weights: Array) -> "Near":
        """Start where each mean lies halfway from its response to the mean of all."""
        eta = family.link.of((response + np.average(response, weights=weights)) / 2)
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

        known = self.is_fit and self.family.known_dispersion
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
    near: Near | None

    @cached_property
    def _trial(self) -> reml.RemlFit:
        return reml.choose(self.model.system, rough=True)

    @property
    def _pieces(self) -> list[Piece]:
        """The penalised pieces: those of the main effects, and then the slopes'."""
        return [piece for piece in self.model.problem.design.pieces if piece.penalised]

    @property
    def slope_count(self) -> int:
        return sum(len(each.inputs) for each in self.slopes)

    @property
    def edf(self) -> list[float]:
        """The effective degrees of freedom of each main effect."""
        return [self.model.edf(self._trial, piece) for piece in self._pieces[: len(self.mains)]]

    @property
    def in_use(self) -> list[Effect]:
        return [effect for effect, edf in zip(self.mains, self.edf) if edf > _IN_USE]

    def gains(self, least: float) -> list[float]:
        """Return each effect's REML gain. Absorbed levels have none, so their edf is given."""
        groups = list(map(self.model.columns_of, self._pieces[: len(self.mains)]))
        gains = reml.gains(self._trial, groups, least)
        return [gain if len(group) else edf for gain, group, edf in zip(gains, groups, self.edf)]

    @property
    def slopes_gain(self) -> float:
        """What the pooled slopes gain of the REML criterion."""
        own = self.model.columns_of(self._pieces[len(self.mains)])
        return reml.gains(self._trial, [own], reml.LEAST_GAIN).item()

    def deviance(self, price: float) -> float:
        """Return the leave-one-out error, on the scale of a gain.

        Choosing each penalty on these rows flatters that error, so each curve in use adds `price`.
        """
        return self.fit.criterion + price * sum(effect.curves for effect in self.in_use)

    @cached_property
    def fit(self) -> PenalisedFit:
        """The fit on its rows, ready for further terms."""
        batch, trial = self.batch, self._trial
        problem, regression = self.model.problem, self.model.regression(trial, trial)
        block = block_of(Filler(problem.design), batch, problem.rows.selection.weights)
        if problem.rewrite is not None:
            block = problem.rewrite(block, batch)
        scale = np.ones(batch.size) if block.weights is None else np.sqrt(block.weights)
        basis = regression.root.pick(trial.live(LIVE)).of(block) * scale
        leverage = np.einsum("ij,ij->j", basis, basis)
        if regression.absorber is not None:
            leverage += regression.absorber.leverage(block) * scale**2
        residuals = regression.residuals(block)[0]
        unit = trial.squares / batch.size
        fit = PenalisedFit(
            residuals * scale / unit**0.5,
            basis.astype(np.float32),
            leverage,
            scale.astype(np.float32),
            batch.size,
            unit,
        )
        if self.near is None:
            return fit
        rows = self.near.rows
        step = self.near.working[1] - residuals - rows.linear_predictor
        return FamilyFit.of(fit, self.near.family, rows.moved(step))


class TermColumns:
    """The inputs' values on the rows of the search, from which any term's columns are made.

    The formula's first penalised terms must be the inputs' main effects, in their order.
    """

    def __init__(self, inputs: Sequence[Input], formula: Formula, rows: Rows) -> None:
        learner = Learner([formula], rows)
        self.batch = learner.scan.sample_rows(rows.head.size)
        self.weights = rows.selection.weights_of(self.batch)
        self.response = self.batch.evaluate(formula.responses[0].node)
        self.values: dict[Input, Array] = {}  # numbers or codes, with the missing ones filled in
        self._curves: dict[tuple[Input, int, int], Curve] = {}
        self._sketches: dict[Input, Array] = {}
        pieces = (piece for piece in learner.design(formula, "sparse").pieces if piece.penalised)
        for x, piece in zip(inputs, pieces):
            coding = piece.codings[0]
            if x.curve:
                self.values[x] = self.batch.evaluate(children(coding.node)[0])
            else:
                self.values[x] = coding.codes(self.batch)
            if x.codes:
                self.values[x.codes] = np.unique(self.values[x], return_inverse=True)[1]

    def distinct(self, x: Input) -> int:
        """Count an input's distinct values, or its levels."""
        return len(np.unique(self.values[x])) if x.curve else int(self.values[x].max()) + 1

    def width(self, effect: Effect) -> int:
        """Count the coefficients that an effect's term would have."""
        return math.prod(
            self._curve(x, *effect.shape).width if x.curve else self.distinct(x)
            for x in effect.inputs
        )

    def of(self, effect: Effect) -> tuple[Array, Array]:
        """Return an effect's columns and its penalties, diagonal in that basis."""
        columns, curvatures = zip(*(self._margin(x, *effect.shape) for x in effect.inputs))
        products = smoothing.tensor_product(columns).astype(np.float32, copy=False)
        return products, smoothing.penalty_diagonals(curvatures)

    def sketch(self, x: Input) -> Array:
        """Return a few columns that show the broad shape of an input's effect."""
        if x not in self._sketches:
            columns = self._margin(x, *_SKETCH_SHAPE)[0][: _SKETCH if x.curve else None]
            self._sketches[x] = columns.astype(np.float32)
        return self._sketches[x]

    def _curve(self, x: Input, columns: int, degree: int) -> Curve:
        if (key := (x, columns, degree)) not in self._curves:
            self._curves[key] = Curve.learn(np.sort(self.values[x]), x.period, columns, degree)
        return self._curves[key]

    def _margin(self, x: Input, columns: int, degree: int) -> tuple[Array, Array]:
        """Return an input's columns as a margin of a tensor product, and their curvatures."""
        if not x.curve:
            levels = np.arange(self.distinct(x))
            return self.values[x] == levels[:, None], np.zeros(len(levels))
        curve = self._curve(x, columns, degree)
        splines = curve.columns(self.values[x])
        basis, curvature = smoothing.Margin.of_curve(*curve.roughness(), splines.sum(axis=1))
        return (basis.T @ splines).astype(np.float32), curvature
