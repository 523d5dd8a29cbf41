"""Scoring all the moves of a stepwise search from one factor of its present model in each fold.

A move adds or removes some terms. This file turns terms into columns of the shared Grams, for the
algebra in `linalg/stepwise.py`. It serves least squares and plain ridge.

A Gram is the matrix of weighted cross-products of [1 X y] over some rows, and a factor is its
Cholesky factor. A design says which columns a formula has, in pieces that each belong to a term.
The union is the design that has the columns of every candidate.
"""

from collections.abc import Collection, Iterable, Sequence

import numpy as np

from lsqformula import parallel
from lsqformula.fitting.search.candidates import Candidate, CandidateScores, FoldScorer
from lsqformula.fitting.search.union import Union
from lsqformula.formula.formula import Formula
from lsqformula.formula.operators import Product
from lsqformula.linalg.absorb import Absorber
from lsqformula.linalg.block import Combination
from lsqformula.linalg.gram import Gram
from lsqformula.linalg.precise import Array
from lsqformula.linalg.solve import usable_basis
from lsqformula.linalg.stepwise import BoundedSums, GramPair, SubsetFit
from lsqformula.solving.problem import Problem
from lsqformula.solving.scoring import ScoreTable
from lsqformula.solving.unseen import MeanLevels

Move = tuple[Product, ...]  # terms that enter together, or leave together
# A sum is left to the main solver if the bound on its rounding is above this share of it. The
# bound is pessimistic by a few digits.
TRUSTED = 1e-7


class MoveScorer:
    """A subset of the largest candidate's terms, fitted on each fold and on all rows."""

    def __init__(self, scorer: FoldScorer, largest: Candidate, terms: Collection[Product]) -> None:
        shared = scorer.shared([largest])
        whole = shared.folds.problem

        def fit(problem: Problem, test: Gram, means: MeanLevels | None) -> _FoldModel:
            return _FoldModel(problem, test, means, shared.unions[problem.design], largest, terms)

        self._folds = [
            fit(held_out.train, held_out.grams[1], held_out.mean_levels)
            for held_out in shared.held_outs
        ]
        self._whole = fit(whole, whole.gram, None)

    @parallel.single_threaded_blas()  # many small products, which threads would only slow
    def try_moves(self, moves: Sequence[Move], adding: bool) -> BoundedSums:
        """Return Σwr² over all folds' test rows, after each move."""
        return BoundedSums(*np.sum([fold.try_moves(moves, adding) for fold in self._folds], axis=0))

    @parallel.single_threaded_blas()
    def make(self, move: Move) -> None:
        """Add some terms to the model, or remove them if they are in it."""
        for fold in (*self._folds, self._whole):
            fold.make(move)

    @parallel.single_threaded_blas()
    def scores(self) -> CandidateScores | None:
        """Return the present model's scores, or None if the Grams give too few of their digits."""
        # These have a row for each fold and then for all rows, and a column for train and test.
        sums = [fold.sums() for fold in (*self._folds, self._whole)]
        value, error = np.array(sums).transpose(1, 0, 2)
        error[-1, 1] = 0  # the fit on all rows has no test
        if (error > TRUSTED * value).any():
            return None
        weights = np.array([fold.weights for fold in self._folds])
        train = ScoreTable.of_squares(weights[:, 0], value[None, :-1, 0])
        test = ScoreTable.of_squares(weights[:, 1], value[None, :-1, 1])
        return CandidateScores(np.array([self._whole.rank]), value[-1:, 0], train, test)


def can_score_moves(scorer: FoldScorer, largest: Candidate, smallest: Iterable[Formula]) -> bool:
    """Return whether a `MoveScorer` gives what fitting each subset of some terms alone would.

    Each term must have the same columns in every model, and the Gram must settle their rank.
    `smallest` holds the least model that each term can be in.
    """
    full, estimator = largest
    if estimator.ridge_weight is None or full.effects or scorer.scheme.backtests:
        return False
    shared = scorer.shared([largest])
    whole = shared.folds.problem
    union = shared.unions[whole.design]
    design = union.design_of(full)
    if design.absorbed and (estimator.ridge_weight or not design.intercept):
        return False
    # Without an intercept, say, whichever category comes first has a column for every level.
    pieces = set(design.pieces)
    if not all(pieces.issuperset(union.design_of(formula).pieces) for formula in smallest):
        return False
    if estimator.ridge_weight:
        return True
    # The Gram cannot tell a column that others span from one that they very nearly span.
    rank = _FoldModel(whole, whole.gram, None, union, largest, full.terms).rank
    return rank == whole.solve(union.columns(full)).rank


class _FoldModel:
    """The present model on one fold.

    A large category has no columns. A model that has it is fitted on a second pair of Grams, from
    which the means of its levels have been taken out.
    """

    def __init__(
        self,
        problem: Problem,
        test: Gram,
        means: MeanLevels | None,
        union: Union,
        largest: Candidate,
        terms: Collection[Product],
    ) -> None:
        """Factor the model with `terms`, from a fold's training `problem` and its `test` Gram.

        `means` predicts the levels that only the test rows have.
        """
        full, estimator = largest
        train = problem.gram
        design = union.design_of(full)
        self.weights = train.cross[0, 0, 0], test.cross[0, 0, 0]  # Σw on each side
        # Least squares with a coefficient for each row leaves no residual.
        self._exact_rank = None if estimator.ridge_weight else train.count[0]

        # The Grams hold the block columns in the order that decides rank, and then y.
        constant = design.positions[: design.intercept]
        order = np.r_[constant, design.order[design.order > 0], design.layout.targets[0]]
        place = np.zeros(design.layout.size, np.intp)
        place[order] = np.arange(len(order))
        by_name = {"": [0]}  # the intercept has no factors to name it
        for piece, start, _ in design.layout.placed:
            by_name.setdefault(piece.term, []).extend(place[start : start + piece.width])
        self._columns_of_term = {term: by_name.get(full.name_of(term), []) for term in full.terms}
        self._columns_of_move: dict[Move, Array] = {}

        index = union.index(design)[order]
        ridge = problem.ridge(estimator.ridge_weight or 0.0)[index]
        theta0 = np.zeros(len(index))
        if not (estimator.ridge_weight or design.absorbed):
            # For a nearly exact fit, the solver has added the column y − Xθ₀, which replaces y.
            replaced, columns, solved_columns = usable_basis(
                problem.system(index[:-1], index[-1:]), train
            )
            if columns is not None and solved_columns[-1] != index[-1]:
                theta0[:-1] = -columns.matrix[index[:-1], replaced.argmax()]
                index[-1] = solved_columns[-1]
        train_cross = train.cross[0][np.ix_(index, index)]
        test_cross = test.cross[0][np.ix_(index, index)]
        lengths = np.sqrt(train_cross.diagonal() + ridge)
        self._grams = {False: GramPair(train_cross, test_cross, ridge, lengths, theta0)}

        name = design.absorbed and design.absorbed.term
        self._category = next(((t,) for t in full.terms if full.name_of(t) == name), None)
        self._absorber = Absorber(train.sums[0, :, 0])
        if self._category:
            effects = self._absorber.project(train_cross, train.sums[0][:, index])
            if means is not None:  # a last level may stand for those that training did not see
                nothing = np.zeros((problem.shape.columns, len(index)))
                effects = np.asarray(means.carry(Combination(nothing, effects)).offsets)
            # With the training means E, and the test rows' sums S and weights D by level, the test
            # Gram loses EᵀS + SᵀE − EᵀDE.
            half = effects.T @ (test.sums[0][:, index] - test.sums[0, :, :1] * effects / 2)
            test_cross = test_cross - half - half.T
            self._grams[True] = GramPair(train_cross, test_cross, ridge, lengths, theta0)

        self._absorbing = self._category is not None and self._category[0] in terms
        self._in_model = np.zeros(len(index), bool)
        self._in_model[self._columns(tuple(terms))] = True
        self._fit = self._factor(self._absorbing)

    @property
    def rank(self) -> int:
        return self._fit.rank + self._absorbing * self._absorber.rank

    def sums(self) -> BoundedSums:
        """Return Σwr² on the training rows, then on the test rows."""
        sums = self._fit.sums()
        if self.rank == self._exact_rank:
            sums.value[0] = sums.error[0] = 0.0
        return sums

    def try_moves(self, moves: Sequence[Move], adding: bool) -> BoundedSums:
        """Return Σwr² on the test rows after each move."""
        sums = self._fit.try_moves(list(map(self._columns, moves)), adding)
        if self._category is not None and self._category in moves:
            at = moves.index(self._category)
            toggled = self._factor(not self._absorbing).sums()
            sums.value[at] = toggled.value[1]
            sums.error[at] = toggled.error[1]
        return sums

    def make(self, move: Move) -> None:
        """Add or remove some terms, and factor the new model."""
        self._absorbing ^= move == self._category
        self._in_model[self._columns(move)] ^= True
        self._fit = self._factor(self._absorbing)

    def _factor(self, absorbing: bool) -> SubsetFit:
        return SubsetFit(self._grams[absorbing], np.flatnonzero(self._in_model))

    def _columns(self, move: Move) -> Array:
        """Return the places of some terms' columns in the Grams, in order."""
        columns = self._columns_of_move.get(move)
        if columns is None:
            places = sorted(place for term in move for place in self._columns_of_term[term])
            columns = self._columns_of_move[move] = np.array(places, np.intp)
        return columns
