"""Small least squares and ridge candidates, solved together across candidates and folds.

A Gram is the matrix of weighted cross-products of the columns [1 X y] over some rows, and each
candidate's is part of a shared one. A grid of a hundred small candidates would otherwise spend
longer in Python's calls than in reading the rows.

A problem is a model's columns on one fold's training rows, or on all rows, and its design says what
those columns are. A stack is an array with a small system for each entry of its last axis.
"""

from collections.abc import Sequence

import numpy as np

from lsqformula.linalg import batched
from lsqformula.linalg.batched_basis import BasisChange
from lsqformula.linalg.gram import AMPLIFICATION, Gram
from lsqformula.linalg.precise import Array
from lsqformula.linalg.solve import Rounding, usable_basis
from lsqformula.solving.problem import Problem

# Past this width, LAPACK on one system at a time is quicker.
_WIDEST = 64
# The most numbers in one stack of Grams.
_CELLS = 2_000_000


def solve_candidates(
    problems: Sequence[Problem],
    grams: Sequence[tuple[Gram, Gram]],
    columns: Sequence[Sequence[Array | None]],
    ridges: Sequence[float | None],
) -> tuple[Array, Array, Array]:
    """Return the rank and the training and test Σwr² of each candidate on each problem.

    Each problem comes with its training and test Grams, and each candidate's columns in them. A
    candidate's ridge weight is None if its estimator is of another kind. The sums are NaN for
    what a batch cannot solve, or leaves in doubt. Each result is (candidates, problems).
    """
    rank = np.zeros((len(ridges), len(problems)), int)
    train, test = np.full((2, *rank.shape), np.nan)
    solvable = [
        (i, k, positions, ridge)
        for k, problem in enumerate(problems)
        if not problem.design.absorbed_levels
        for i, (positions, ridge) in enumerate(zip(columns[k], ridges))
        if positions is not None and len(positions) <= _WIDEST
        if ridge is not None and not (ridge and grams[k][0].basis)
    ]
    width = max((len(positions) for _, _, positions, _ in solvable), default=0) + 1
    step = _CELLS // width**2
    for jobs in (solvable[start : start + step] for start in range(0, len(solvable), step)):
        by_problem: dict[int, list[tuple[Array, float]]] = {}
        for _, k, positions, ridge in jobs:
            by_problem.setdefault(k, []).append((positions, ridge))
        stacks = [
            _stack(problems[k], grams[k], positions, width) for k, positions in by_problem.items()
        ]
        where = tuple(np.array([pair[:2] for pair in jobs]).T)
        solved = _solve(*(np.concatenate(parts, axis=-1) for parts in zip(*stacks)))
        rank[where], train[where], test[where] = solved
    return rank, train, test


def _solve(train: Array, test: Array, ridge: Array, noise: Array) -> tuple[Array, Array, Array]:
    """Solve a stack of training Grams, and score each solution on both of its Grams.

    `train` and `test` are (width, width, systems), with the response last. `ridge` and `noise` are
    (width, systems): each column's penalty, and the size of its rounding. Return each system's rank
    and its training and test Σwr², which are NaN if rounding leaves them in doubt.
    """
    width, _, count = train.shape
    # The batched solver keeps its column 0 for a constant. Here it is not fitted, and is 1.
    cross = np.zeros((width + 1, width + 1, count))
    cross[0, 0] = 1.0
    cross[1:, 1:] = train
    steps = np.arange(width)
    cross[steps + 1, steps + 1] += ridge
    rounding = Rounding(np.zeros(width + 1), np.append(0, noise.max(axis=1)))
    systems = batched.Systems(False, rounding)
    room = np.full(count, width)
    solved = batched.solve_many(systems, cross, room, BasisChange(), first=True)
    residual = np.vstack([solved.combinations[-1, 1:], np.ones(count)])  # −θ, and 1 on y
    good = ~solved.doubtful
    sums = []
    for gram in (train, test):
        sums.append(np.einsum("is,is->s", np.einsum("ijs,js->is", gram, residual), residual))
        size = np.einsum("is,is->s", residual**2, gram[steps, steps])
        good &= sums[-1] * AMPLIFICATION >= size  # or too many of its digits have cancelled
    return solved.kept.sum(axis=0), np.where(good, sums[0], np.nan), np.where(good, sums[1], np.nan)


def _stack(
    problem: Problem, grams: tuple[Gram, Gram], candidates: list[tuple[Array, float]], width: int
) -> tuple[Array, Array, Array, Array]:
    """Return the candidates' training and test Grams, ridge weights and rounding, as stacks.

    Candidates lie on the last axis. Narrow ones are padded to `width` with a column of zeros.
    """
    train, test = grams
    design = problem.design
    system = problem.system(targets=design.layout.targets[:1])
    width_of_design = design.layout.size
    size = train.cross.shape[1]  # the design's own columns, then any of a better-conditioned basis
    index = np.full((width, len(candidates)), size)
    index[-1] = system.targets
    for i, (columns, _) in enumerate(candidates):
        if train.basis is not None:
            *columns, index[-1, i] = usable_basis(system._replace(columns=columns), train)[2]  # type: ignore[assignment]
        index[: len(columns), i] = columns
    padded = np.zeros((2, size + 1, size + 1))
    padded[:, :size, :size] = train.cross[0], test.cross[0]
    penalty, noise = np.zeros((2, size + 1))
    penalty[:width_of_design] = problem.ridge(1.0)
    noise[:width_of_design] = system.rounding.norms(train)
    if train.basis is not None:
        noise[width_of_design:size] = noise[:width_of_design] @ np.abs(train.basis.columns.matrix)
    cells = index[:, None] * (size + 1) + index
    ridges = [ridge for _, ridge in candidates]
    return padded[0].take(cells), padded[1].take(cells), penalty[index] * ridges, noise[index]
