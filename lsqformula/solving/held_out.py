"""The folds of a Problem: for each, the Problem of its training rows, and its test rows.

A Problem is a design on some rows, and its Gram is their cross-products. It can keep a Gram for
each key, which here is a row's fold. A fold's Grams are sums of those wherever they can be, and so
need no pass over the rows. A `residual` is a combination of the columns [1 X y]: −θ on the
predictors, and 1 on the response.
"""

from dataclasses import dataclass

import numpy as np

from lsqformula.formula.design import Design
from lsqformula.linalg.block import Block, Combination
from lsqformula.linalg.gram import Basis, Gram
from lsqformula.linalg.precise import Array
from lsqformula.parallel import cached_property
from lsqformula.rows.rows import Rows
from lsqformula.rows.splits import Fold, KeyFilter, Split
from lsqformula.solving import unseen
from lsqformula.solving.problem import FoldPlan, Problem
from lsqformula.solving.unseen import MeanLevels

# A sum of squares that is this share of the terms that cancel in it still has six digits.
_FEWEST_DIGITS = 1e-9


@dataclass(frozen=True, eq=False)
class HeldOut:
    """One fold: its training Problem, and its test rows as the training design sees them.

    A level that the training rows lack stands for the mean of those that they have.
    """

    train: Problem
    rows: Rows
    full: Design | None = None  # the design of all rows, which has every level
    merged: Problem | None = None  # the test rows, if their Gram is a sum of known ones

    @cached_property
    def mean_levels(self) -> MeanLevels | None:
        """How to predict unseen levels, or None if the test rows can have none."""
        train = self.train
        if not train.design.categories or (train.design is self.full and train.has_every_level):
            return None
        return unseen.mean_levels(train.design, lambda: train.level_counts, self.full)

    @cached_property
    def test(self) -> Problem:
        """The test rows, with further columns for any mean levels."""
        if self.mean_levels is not None:
            return Problem(self.mean_levels.design, self.rows)
        return self.merged or Problem(self.train.design, self.rows)

    @cached_property
    def grams(self) -> tuple[Gram, Gram]:
        """The training and test Grams, in the same columns.

        If absorbed levels are unseen, the test sums have a further level: see `MeanLevels`.
        """
        train = self.train.gram
        means = self.mean_levels
        if means is not None:
            return train, means.gram_of(self._test_gram(means.basis(train.basis)))
        if self.test is self.merged and self.test.gram.basis is train.basis:
            return train, self.test.gram
        return train, self._test_gram(train.basis)

    def _test_gram(self, basis: Basis | None) -> Gram:
        """Return the test rows' Gram in a basis, and keep it for `squares`."""
        gram = vars(self.test)["gram"] = self.test.accumulate(basis)
        return gram

    def squares(self, residual: Combination) -> float:
        """Return Σwr² over the test rows."""
        means = self.mean_levels
        return self.test.squares(residual if means is None else means.carry(residual))

    def rough_squares(self, residuals: Combination) -> tuple[float, Array]:
        """Return the test rows' Σw, and their Σwr² for many residuals, to enough digits to choose.

        They come from the test Gram if it is known and the effects are at most one.
        """
        if self.mean_levels is not None:
            residuals = self.mean_levels.carry(residuals)
        if self.merged is not None and self.train.design.has_one_level_a_row:
            weight = float(self.test.gram.cross[0, 0, 0])
            squares = self.test.gram.quadratic_forms(residuals)[0].clip(min=0.0)
            # Large absorbed effects cancel in the Gram, and can take all its digits with them.
            between = 0.0 if residuals.offsets is None else np.square(residuals.offsets).max()
            if squares.min() >= _FEWEST_DIGITS * weight * between:
                return weight, squares

        def of(block: Block) -> Array:
            weights = np.ones(block.dense.shape[1]) if block.weights is None else block.weights
            return np.append(weights.sum(), residuals.of(block) ** 2 @ weights)

        sums = self.test.reduce(
            lambda blocks: np.sum(list(map(of, blocks)), axis=0), np.add, len(residuals)
        )
        return float(sums[0]), sums[1:]


def fold_of(problem: Problem, split: Split, fold: Fold) -> HeldOut:
    """Return one fold of the split whose keys the problem has."""
    train = problem.among(fold.train).with_plan(FoldPlan([split], fold, problem.plan.scheme))
    test = problem.among(fold.test)
    return HeldOut(train, test.rows, problem.design, test)


def folds_of(problem: Problem) -> list[HeldOut]:
    """Return the folds for a choice that an estimator makes, all with the problem's columns."""
    found = []
    for split in problem.plan.inner_splits(problem.rows):
        by_fold = problem.by(split.keys)
        counts = by_fold.keyed.count
        filled = (f for f in split.folds if counts[f.train].any() and counts[f.test].any())
        found += [fold_of(by_fold, split, fold) for fold in filled]
    return found


def folds_without_grams(problem: Problem) -> list[HeldOut]:
    """Return the same folds for an estimator that reads the rows, and so needs no Gram."""
    found = []
    for split in problem.plan.inner_splits(problem.rows):
        for fold in split.folds:
            train = problem.rows.where(KeyFilter(split.keys, fold.train))
            test = problem.rows.where(KeyFilter(split.keys, fold.test))
            if train.count_used() and test.count_used():
                found.append(HeldOut(Problem(problem.design, train), test))
    return found
