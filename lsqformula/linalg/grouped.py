"""A regression for each group of a matrix's rows, from readings of the rows that all share.

A row's key is the number of its group. The matrix [1 X y] arrives in blocks of rows, and one
reading of them gives each key's Gram, which is its weighted cross-products. `batched` factors those
as RᵀR, and that settles most keys.

A key is doubtful if its Gram has too few digits. The doubtful keys are summed again together in
another round, each in a basis of its own that makes its columns more nearly orthogonal. So the
number of readings does not grow with the number of keys.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import numpy as np

from lsqformula import parallel
from lsqformula.linalg import batched
from lsqformula.linalg.batched import Receiver, Solved, Systems
from lsqformula.linalg.batched_basis import BasisChange
from lsqformula.linalg.block import Block, Matrix, Shape, to_dense
from lsqformula.linalg.gram import Gram, accumulate
from lsqformula.linalg.precise import Array
from lsqformula.linalg.solve import MOST_ROUNDS

T = TypeVar("T")
# A change of basis makes many temporaries, which stay in cache on so many rows at a time.
_CACHED_ROWS = 16_384


def keys_of(block: Block) -> Array:
    """Return each row's key, which the blocks of a matrix with one key do not carry."""
    return np.zeros(block.dense.shape[1], np.intp) if block.keys is None else block.keys


def dense_columns(block: Block, width: int, columns: Array) -> Array:
    """Return a (columns, rows) copy of some of a block's `width` columns, dense or sparse."""
    return (to_dense(block, width) if block.sparse else block.dense)[columns]


class KeyFactors:
    """Each key's R⁻ᵀ and θ in the basis of its last round, which robust errors need.

    Residuals and leverages are computed in that basis too, since the original one may cancel.
    """

    def __init__(self, width: int, keys: int) -> None:
        self._combinations = np.zeros((width, width - 1, keys))  # the rows of R⁻ᵀ, and then −θ
        self._basis_matrix = np.zeros((width, width, keys))  # row j: what is added to column j

    def store(self, keys: Array | slice, solved: Solved, basis: BasisChange) -> None:
        """Record some keys' solutions and their basis, in place of any from an earlier round."""
        self._combinations[:, :, keys] = solved.combinations
        self._basis_matrix[:, :, keys] = 0.0
        for j, weights in basis.items():
            self._basis_matrix[j][: len(weights), keys] = weights

    @parallel.cached_property
    def _basis(self) -> BasisChange:
        return BasisChange.from_matrix(self._basis_matrix)

    def predictors_and_residuals(self, columns: Array, keys: Array) -> tuple[Array, Array]:
        """Return X in each row's own key's basis, and the residuals y − Xθ.

        `columns` is [X y] with the axes (columns, rows), and is overwritten. `keys` is (rows,).
        """
        self._basis.take(keys).apply(columns)
        predictors, residuals = columns[:-1], columns[-1]
        for minus_theta, column in zip(self._combinations[-1], predictors):
            residuals += minus_theta.take(keys) * column
        return predictors, residuals

    def coordinates(self, predictors: Array, keys: Array) -> Iterator[Array]:
        """Yield each entry of R⁻ᵀxᵢ in turn, for every row i, with the R of that row's key.

        These are the rows' coordinates in a basis that is orthonormal within each key.
        """
        for used, row in enumerate(self._combinations[:-1], 1):
            yield np.einsum("is,is->s", row[:used].take(keys, axis=1), predictors[:used])

    def leverage(self, predictors: Array, keys: Array) -> Array:
        """Return ‖R⁻ᵀxᵢ‖² for each row: its leverage in its own key's fit, at unit weight."""
        return sum(map(np.square, self.coordinates(predictors, keys)), np.zeros(len(keys)))

    def loadings(self, to_reported: Callable[[Array], None]) -> Array:
        """Return how θ depends on the orthonormal coordinates: (keys, coordinates, predictors).

        `to_reported` rewrites combinations of the matrix's columns, in place, as ones of the
        columns that θ is given for.
        """
        reported = self._combinations.copy()
        self._basis.undo(reported)
        to_reported(reported)
        return reported[:-1].transpose(2, 0, 1).copy()

    def sandwich_variances(self, meat: Array, loadings: Array) -> Array:
        """Return the diagonal of (XᵀWX)⁻¹·meat·(XᵀWX)⁻¹ for each key: (predictors, keys).

        `meat` is (keys, predictors, predictors), in each key's basis.
        """
        root = self._combinations[:-1].transpose(2, 0, 1).copy()
        bread = root.transpose(0, 2, 1) @ loadings
        return np.einsum("sji,sji->is", meat @ bread, bread)


def solve_groups(
    matrix: Matrix,
    gram: Gram,
    columns: Array,
    systems: Systems,
    receive: Receiver,
    factors: KeyFactors | None = None,
) -> None:
    """Solve every key on `columns`: the constant, the predictors and the response.

    `gram` is the first round's Gram of each key, and `systems` holds the settings that all share.
    Results go to `receive` batch by batch, and a doubtful key is received again, with better ones.
    If `factors` is given, it records each key's last solution.
    """
    width = len(columns)
    keys = np.arange(len(gram.count))  # those of this round, in the order of `gram`
    gram_columns = columns
    basis = BasisChange()

    def solve_batch(first: bool, batch: slice) -> tuple[Array, Array]:
        """Solve some of this round's keys, and return the doubtful ones with their next basis."""
        batch_keys = batch if first else keys[batch]
        batch_basis = basis.take(batch)
        cross = gram.cross.transpose(1, 2, 0)[:, :, batch][gram_columns[:, None], gram_columns]
        solved = batched.solve_many(systems, cross, gram.count[batch], batch_basis, first)
        doubtful = np.flatnonzero(solved.doubtful)
        next_basis = batched.better_basis(solved, batch_basis, doubtful)
        if factors is not None:
            factors.store(batch_keys, solved, batch_basis)
        solved.undo(batch_basis)
        receive(batch_keys, solved)
        return keys[batch][doubtful], next_basis

    for round_number in range(1, MOST_ROUNDS + 1):
        batches = parallel.slices(len(keys), batched.batch_size(width))
        in_doubt = parallel.each(partial(solve_batch, round_number == 1), batches)
        keys, next_basis = (np.concatenate(arrays, axis=-1) for arrays in zip(*in_doubt))
        if not len(keys) or round_number == MOST_ROUNDS:
            return
        basis = BasisChange.from_matrix(next_basis)
        gram = accumulate(_Rebased(matrix, columns, keys, basis))
        gram_columns = np.arange(width)
        systems = systems.with_measured_rounding()


@dataclass(frozen=True)
class _Rebased:
    """The matrix of some keys' rows, each in its key's basis, with those keys renumbered from 0."""

    source: Matrix
    columns: Array
    keys: Array
    basis: BasisChange

    @property
    def shape(self) -> Shape:
        return Shape(len(self.columns), len(self.columns), keys=len(self.keys))

    def reduce(
        self, task: Callable[[Iterator[Block]], T], merge: Callable[[T, T], T], extra: int = 0
    ) -> T:
        """Call `task` on runs of the rewritten blocks, and `merge` its results in order."""
        source = self.source.shape
        new_keys = np.full(source.keys, -1)
        new_keys[self.keys] = np.arange(len(self.keys))
        # Only this goes to a cluster's workers: `self` holds the rows.
        rebase = partial(_rebase, source.columns, self.columns, new_keys, self.basis)
        wider = max(len(self.columns) - source.dense, 0)
        return self.source.reduce(lambda blocks: task(map(rebase, blocks)), merge, wider)


def _rebase(width: int, columns: Array, new_keys: Array, basis: BasisChange, block: Block) -> Block:
    """Return the rows of a block whose `new_keys` are not -1, each in its key's basis."""
    dense = dense_columns(block, width, columns)
    weights = block.weights
    keys = new_keys[keys_of(block)]
    chosen = keys >= 0
    if not chosen.all():
        dense = dense.compress(chosen, axis=1)
        keys = keys[chosen]
        weights = None if weights is None else weights[chosen]
    for rows in parallel.slices(len(keys), _CACHED_ROWS):
        basis.take(keys[rows]).apply(dense[:, rows])
    return Block(dense, weights=weights, keys=keys)
