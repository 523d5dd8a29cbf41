"""A stepwise search's model on every fold, kept factored as its terms enter and leave."""

from collections.abc import Collection, Iterable, Sequence

import numpy as np

from lsqformula.fitting.search.scoring import Candidate, Scorer, Scores
from lsqformula.fitting.search.union import Union
from lsqformula.formula.design import Design
from lsqformula.formula.formula import Formula
from lsqformula.formula.parse import Product
from lsqformula.linalg.absorb import Absorber
from lsqformula.linalg.block import Combination
from lsqformula.linalg.gram import Gram
from lsqformula.linalg.precise import Array
from lsqformula.linalg.solve import stand_ins
from lsqformula.linalg.sweep import Estimated, Tableau
from lsqformula.solving.problem import Problem
from lsqformula.solving.unseen import MeanLevels

Move = tuple[Product, ...]  # terms that enter together, or leave together
# A sum is found the plain way if the bound on its rounding is above this share. The bound is
# pessimistic by a few digits.
TRUSTED = 1e-7


class Sweeps:
    """The subsets of one formula's terms, under least squares or plain ridge."""

    def __init__(self, scorer: Scorer, largest: Candidate, terms: Collection[Product]) -> None:
        shared = scorer.shared([largest])
        whole = shared.folds.problem

        def fold(problem: Problem, test: Gram, means: MeanLevels | None) -> _Fold:
            return _Fold(problem, test, means, shared.union_of(problem), largest, terms)

        self._folds = [fold(h.train, h.grams[1], h.mean_levels) for *_, h in shared.each]
        self._whole = fold(whole, whole.gram, None)

    def try_each(self, moves: Sequence[Move]) -> Estimated:
        """Σwr² over all folds' test rows, after each move."""
        return Estimated(*np.sum([fold.try_each(moves) for fold in self._folds], axis=0))

    def make(self, move: Move) -> None:
        for fold in (*self._folds, self._whole):
            fold.make(move)

    def scores(self) -> Scores | None:
        """The present model's scores, or None if the Grams give too few of their digits."""
        every = *self._folds, self._whole
        value, error = np.array([fold.errors() for fold in every]).transpose(1, 0, 2)
        error[-1, 1] = 0  # the fit on all rows has no test
        if (error > TRUSTED * value).any():
            return None
        weights = np.array([fold.weights for fold in self._folds])
        train = np.column_stack([weights[:, 0], value[:-1, 0]])
        test = np.column_stack([weights[:, 1], value[:-1, 1], np.full(len(weights), np.nan)])
        return Scores(np.array([self._whole.rank]), value[-1:, 0], train[None], test[None])


def can_sweep(scorer: Scorer, largest: Candidate, smallest: Iterable[Formula]) -> bool:
    """Whether each term has the same columns in every model, and the Gram settles their rank.

    `smallest` holds the least model that each term can be in.
    """
    full, estimator = largest
    if estimator.ridge_weight is None or full.effects or scorer.scheme.backtests:
        return False
    shared = scorer.shared([largest])
    whole = shared.folds.problem
    union = shared.union_of(whole)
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
    rank = _Fold(whole, whole.gram, None, union, largest, full.terms).rank
    return rank == whole.solve(union.columns(full)).rank


class _Fold:
    """One fold's tableau. Beside an absorbed category there are two: without it and with it."""

    def __init__(
        self,
        problem: Problem,
        test: Gram,
        means: MeanLevels | None,
        union: Union,
        largest: Candidate,
        terms: Collection[Product],
    ) -> None:
        (full, estimator), train = largest, problem.gram
        design, self.weights = union.design_of(full), (train.cross[0, 0, 0], test.cross[0, 0, 0])
        order, self._of_term = _arranged(design, full)
        self._of_move: dict[Move, Array] = {}
        # Least squares with a coefficient for each row leaves no residual.
        self._exact_rank = None if estimator.ridge_weight else train.count[0]

        index = union.index(design)[order]
        ridge, taken = problem.ridge(estimator.ridge_weight or 0.0)[index], np.zeros(len(index))
        if not (estimator.ridge_weight or design.absorbed):
            index[-1], taken[:-1] = _response(problem, index)
        cross, tested = (gram.cross[0][np.ix_(index, index)] for gram in (train, test))
        lengths, model = np.sqrt(cross.diagonal() + ridge), self._columns(tuple(terms))
        self._tableaus = [Tableau(cross, tested, ridge, lengths, model, taken)]

        name = design.absorbed and design.absorbed.term
        self._absorbed = next(((t,) for t in full.terms if full.name_of(t) == name), None)
        self._absorbing = self._absorbed is not None and self._absorbed[0] in terms
        self._levels = Absorber(train.sums[0, :, 0])
        if self._absorbed:
            # Take each level's training means out of both Grams.
            effects = self._levels.project(cross, train.sums[0][:, index])
            if means is not None:  # a last level may stand for those that training did not see
                nothing = np.zeros((problem.shape.columns, len(index)))
                effects = np.asarray(means.carry(Combination(nothing, effects)).offsets)
            half = effects.T @ (test.sums[0][:, index] - test.sums[0, :, :1] * effects / 2)
            tested = tested - half - half.T
            self._tableaus.append(Tableau(cross, tested, ridge, lengths, model, taken))

    @property
    def tableau(self) -> Tableau:
        return self._tableaus[self._absorbing]

    @property
    def rank(self) -> int:
        return self.tableau.rank + self._absorbing * self._levels.rank

    def errors(self) -> Estimated:
        found = self.tableau.errors()
        if self.rank == self._exact_rank:
            found.value[0] = found.error[0] = 0.0
        return found

    def try_each(self, moves: Sequence[Move]) -> Estimated:
        found = self.tableau.try_each([self._columns(move) for move in moves])
        if self._absorbed is not None and self._absorbed in moves:
            at, other = moves.index(self._absorbed), self._tableaus[not self._absorbing].errors()
            found.value[at], found.error[at] = other.value[1], other.error[1]
        return found

    def make(self, move: Move) -> None:
        self._absorbing ^= move == self._absorbed
        for tableau in self._tableaus:
            tableau.make(self._columns(move))

    def _columns(self, move: Move) -> Array:
        """Where some terms' columns are in the tableau."""
        if (found := self._of_move.get(move)) is None:
            columns = sorted(column for term in move for column in self._of_term[term])
            found = self._of_move[move] = np.array(columns, np.intp)
        return found


def _response(problem: Problem, index: Array) -> tuple[int, Array | float]:
    """The Gram's column for the last of some block columns, and θ₀ if that is a stand-in."""
    replaced, columns, found = stand_ins(problem.system(index[:-1], index[-1:]), problem.gram)
    if columns is None or found[-1] == index[-1]:
        return index[-1], 0.0
    return found[-1], -columns.matrix[index[:-1], replaced.argmax()]


def _arranged(design: Design, formula: Formula) -> tuple[Array, dict[Product, list[int]]]:
    """The block columns in the order that decides rank, then y; and each term's places there."""
    constant, others = design.positions[: design.intercept], design.order[design.order > 0]
    order = np.r_[constant, others, design.layout.targets[0]]
    place = np.zeros(design.layout.size, np.intp)
    place[order] = np.arange(len(order))
    by_name = {"": [0]}  # the intercept has no factors to name it
    for piece, start, _ in design.layout.placed:
        by_name.setdefault(piece.term, []).extend(place[start : start + piece.width])
    return order, {term: by_name.get(formula.name_of(term), []) for term in formula.terms}
