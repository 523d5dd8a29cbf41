"""A regression for each key of a matrix, from passes over the rows that all the keys share.

One Gram for each key settles most. The doubtful keys are accumulated again together, each with its
own stand-ins, so the number of passes does not grow with the number of keys.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import numpy as np

from lsqformula import parallel
from lsqformula.linalg import batched
from lsqformula.linalg.batched import Receiver, StandIns, Systems
from lsqformula.linalg.block import Block, Matrix, Shape
from lsqformula.linalg.gram import Gram, accumulate
from lsqformula.linalg.precise import Array
from lsqformula.linalg.solve import MOST_ROUNDS

T = TypeVar("T")


@dataclass(frozen=True)
class Rewritten:
    """A matrix whose blocks are made from those of another."""

    source: Matrix
    shape: Shape
    rewrite: Callable[[Block], Block]

    def reduce(
        self, task: Callable[[Iterator[Block]], T], merge: Callable[[T, T], T], extra: int = 0
    ) -> T:
        wider = max(self.shape.dense - self.source.shape.dense, 0)
        return self.source.reduce(lambda blocks: task(map(self.rewrite, blocks)), merge, wider)


def written_out(block: Block, size: int, columns: Array) -> Array:
    """A copy of some of a block's `size` columns, whether they are stored dense or sparse."""
    if not block.sparse:
        return block.dense[columns]
    whole = np.zeros((size, block.dense.shape[1]))
    whole[: len(block.dense)] = block.dense
    for at, values in block.sparse:
        whole[at, np.arange(len(at))] = 1.0 if values is None else values
    return whole[columns]


class Factors:
    """What robust errors need of each key's solution, in terms of the key's own stand-ins."""

    def __init__(self, width: int, keys: int) -> None:
        self.combinations = np.zeros((width, width - 1, keys))
        self.matrix = np.zeros((width, width, keys))  # the weights of the stand-ins

    def keep(self, at: Array | slice, solved: batched.Solved, stand_ins: StandIns) -> None:
        self.combinations[:, :, at], self.matrix[:, :, at] = solved.combinations, 0.0
        for j, weights in stand_ins.items():
            self.matrix[j][: len(weights), at] = weights

    @parallel.cached_property
    def stand_ins(self) -> StandIns:
        return batched.stand_ins_of(self.matrix)

    def split(self, columns: Array, keys: Array) -> tuple[Array, Array]:
        """Some rows' predictors, as stand-ins, and their residuals. `columns` is overwritten."""
        self.stand_ins.take(keys).apply(columns)
        predictors, residuals = columns[:-1], columns[-1]
        for weights, column in zip(self.combinations[-1], predictors):
            residuals += weights.take(keys) * column
        return predictors, residuals

    def leverage(self, predictors: Array, keys: Array) -> Array:
        """Each row's leverage in its own key's fit, at unit weight."""
        total = np.zeros(len(keys))
        for k, row in enumerate(self.combinations[:-1], 1):
            total += np.einsum("is,is->s", row[:k].take(keys, axis=1), predictors[:k]) ** 2
        return total

    def sandwich(self, meat: Array, unshift: Callable[[Array], None]) -> Array:
        """The variances of θ, from each key's sum of products of scores: (keys, columns, columns).

        `unshift` rewrites combinations of the matrix's columns as of those that θ is wanted for.
        """
        root = self.combinations[:-1].transpose(2, 0, 1).copy()
        lifted = self.combinations.copy()
        self.stand_ins.lift(lifted)
        unshift(lifted)
        loadings = root.transpose(0, 2, 1) @ lifted[:-1].transpose(2, 0, 1).copy()
        return np.einsum("sji,sji->is", meat @ loadings, loadings)


def solve_groups(
    matrix: Matrix,
    gram: Gram,
    columns: Array,
    systems: Systems,
    receive: Receiver,
    factors: Factors | None = None,
) -> None:
    """Solve every key on `columns`: the constant, the predictors and the response.

    A doubtful key is received again, with better results.
    """
    keys, width = np.arange(len(gram.count)), len(columns)
    picked, shared = columns, StandIns()

    def batch(opening: bool, part: slice) -> tuple[Array, Array]:
        at = part if opening else keys[part]
        cross = gram.cross.transpose(1, 2, 0)[:, :, part][picked[:, None], picked]
        stand_ins = shared.take(part)
        solved = batched.solve_many(systems, cross, gram.count[part], stand_ins, opening)
        doubtful = np.flatnonzero(solved.doubtful)
        better = batched.remainders(solved, stand_ins, doubtful)
        if factors is not None:
            factors.keep(at, solved, stand_ins)
        solved.lift(stand_ins)
        receive(at, solved)
        return keys[part][doubtful], better

    for rounds in range(1, MOST_ROUNDS + 1):
        parts = parallel.slices(len(keys), batched.batch_size(width))
        found = parallel.each(partial(batch, rounds == 1), parts)
        keys, better = (np.concatenate(some, axis=-1) for some in zip(*found))
        if not len(keys) or rounds == MOST_ROUNDS:
            return
        shared, places = batched.stand_ins_of(better), np.full(matrix.shape.keys, -1)
        places[keys] = np.arange(len(keys))
        rewrite = partial(_of_keys, matrix.shape.columns, columns, places, shared)
        gram = accumulate(Rewritten(matrix, Shape(width, width, keys=len(keys)), rewrite))
        picked, systems = np.arange(width), systems.measured()


def _of_keys(size: int, columns: Array, places: Array, stand_ins: StandIns, block: Block) -> Block:
    """The stand-ins on the rows of the keys that have a place."""
    dense, weights = written_out(block, size, columns), block.weights
    keys = places[keys_of(block)]
    if not (chosen := keys >= 0).all():
        dense, keys = dense.compress(chosen, axis=1), keys[chosen]
        weights = None if weights is None else weights[chosen]
    for part in parallel.slices(len(keys), batched.CACHED_ROWS):
        stand_ins.take(keys[part]).apply(dense[:, part])
    return Block(dense, weights=weights, keys=keys)


def keys_of(block: Block) -> Array:
    """Each row's key. A matrix of one key need not say."""
    return np.zeros(block.dense.shape[1], np.intp) if block.keys is None else block.keys
