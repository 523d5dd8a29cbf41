"""A Problem as the solvers for penalties take it: through its Gram, or through its matrix."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import partial

import numpy as np

from lsqformula import parallel
from lsqformula.formula.design import Design
from lsqformula.linalg.block import Block, Combination
from lsqformula.linalg.penalised import Coefficients, Scaled
from lsqformula.linalg.precise import EPS, Array
from lsqformula.linalg.solve import ROUNDINGS
from lsqformula.parallel import cached_property
from lsqformula.rows import passes
from lsqformula.rows.rows import Rows
from lsqformula.rows.splits import Among
from lsqformula.solving import faults, unseen
from lsqformula.solving.estimate import Sums
from lsqformula.solving.problem import HeldOut, Problem
from lsqformula.solving.unseen import MeanLevels


def slopes(design: Design) -> Array:
    """The block columns of every listed coefficient but the intercept."""
    return design.positions[design.intercept :]


class View(ABC):
    """Some rows to solve on, or to score on. Test rows may need `means` for unseen levels."""

    def __init__(self, problem: Problem, means: MeanLevels | None = None) -> None:
        self.problem, self.design, self._means = problem, problem.design, means

    @abstractmethod
    def scaled(self) -> Scaled:
        """The regression of the first target on the `slopes` and any absorbed levels."""

    @abstractmethod
    def sums(self, ssr: float = 0.0) -> Sums:
        """The rows' count and totals, with a Σwr²."""

    @abstractmethod
    def squares(self, residual: Combination) -> float:
        """Σwr² over the rows."""

    @abstractmethod
    def folds(self) -> list[tuple["View", "View"]]:
        """The training and test rows of each fold on which to choose a penalty."""

    def rough_squares(self, residual: Combination) -> float:
        """Σwr² for a residual of the training design, to enough digits for a choice."""
        return self.squares(self._carried(residual))

    def residual(self, found: Coefficients) -> Combination:
        """A solution of the scaled regression, as a combination of the block's columns."""
        layout, columns = self.design.layout, slopes(self.design)
        vector = np.zeros(layout.size)
        vector[layout.targets[0]], vector[0] = 1.0, -found.constant
        vector[columns] = -found.theta[: len(columns)]
        effects = found.theta[len(columns) :, None] if self.design.absorbed_levels else None
        return Combination(vector[:, None], effects)

    def _carried(self, residual: Combination) -> Combination:
        return residual if self._means is None else self._means.carry(residual)

    @property
    def _rounding(self) -> Array:
        """A column that varies by no more than this is a constant, stored inexactly."""
        return ROUNDINGS * self.problem.rounding.absolute[slopes(self.design)]


class GramView(View):
    """The folds come from the same pass as the Gram."""

    def scaled(self) -> Scaled:
        design, gram = self.design, self.problem.gram
        index = np.r_[0, slopes(design), design.layout.targets[0]]
        cross, sums = gram.cross[0][index[:, None], index], gram.sums[0][:, index]
        return Scaled.of_gram(cross, sums, design.intercept, self._rounding)

    def sums(self, ssr: float = 0.0) -> Sums:
        return Sums.of(self.design, self.problem.gram, ssr)

    def squares(self, residual: Combination) -> float:
        return self.problem.squares(residual)

    def rough_squares(self, residual: Combination) -> float:
        return self.problem.gram.squares(self._carried(residual), most=1 / EPS) or 0.0

    def folds(self) -> list[tuple[View, View]]:
        def views(held_out: HeldOut) -> tuple[View, View]:
            _ = held_out.test.gram  # unseen levels need a pass, which the folds can share
            return GramView(held_out.train), GramView(held_out.test, held_out.mean_levels)

        jobs = [partial(views, held_out) for held_out in self.problem.folds()]
        return passes.together(jobs, self.problem.rows.lazy)


class MatrixView(View):
    """For rows in memory that are fewer than the columns. No Gram is made."""

    def scaled(self) -> Scaled:
        # A copy of its own, which is scaled in place and goes when its fold is done.
        design, (matrix, weights) = self.design, self._write()
        columns, y = matrix[slopes(design)], matrix[design.layout.targets[0]]
        return Scaled.of_rows(columns, y, weights, design.intercept, self._rounding)

    def sums(self, ssr: float = 0.0) -> Sums:
        (matrix, weights), y = self._written, self.design.layout.targets[-1]
        response = (matrix[y] + self.design.shift[y]) ** 2 @ weights
        return Sums(len(weights), float(weights.sum()), ssr, float(response))

    def squares(self, residual: Combination) -> float:
        matrix, weights = self._written
        return float((residual.matrix[:, 0] @ matrix) ** 2 @ weights)

    def folds(self) -> list[tuple[View, View]]:
        sides = (
            [self.problem.rows.where(Among(split.keys, keys)) for keys in (fold.train, fold.test)]
            for split in self.problem.inner_splits()
            for fold in split.folds
        )
        return [
            self._fold(Problem(self.design, a), b)
            for a, b in sides
            if a.count_used() and b.count_used()
        ]

    def _fold(self, train: Problem, test: Rows) -> tuple[View, View]:
        means = unseen.mean_levels(self.design, lambda: train.level_counts, self.design)
        return MatrixView(train), MatrixView(
            Problem(means.design if means else self.design, test), means
        )

    @cached_property
    def _written(self) -> tuple[Array, Array]:
        return self._write()

    def _write(self) -> tuple[Array, Array]:
        """A row for each block column, and the weights."""
        width = self.design.layout.size

        def task(blocks: Iterator[Block]) -> list[Array]:
            parts = []
            for block in blocks:
                parts.append(part := np.zeros((width + 1, block.dense.shape[1])))
                part[: len(block.dense)] = block.dense
                for columns, values in block.sparse:
                    part[columns, np.arange(len(columns))] = 1.0 if values is None else values
                part[-1] = 1.0 if block.weights is None else block.weights
            return parts

        parts: list[Array] = self.problem.reduce(task, parallel.extend)
        matrix = np.hstack(parts)
        if not np.isfinite(np.vecdot(matrix, matrix)).all():
            raise faults.blame(self.design, self.problem.rows)
        return matrix[:-1], matrix[-1]
