"""Predicting a level that a fit did not see, as the mean over the levels that it did.

A prediction is linear in each category's columns. So the mean of the predictions over the levels,
weighted by their rows, is the prediction at the mean of those columns. Each category gets one
further level that stands for that mean, and each term gets the columns that this level needs.

A `residual` here is not a vector of rows, but the combination of columns that gives one: −θ on the
predictors, and 1 on the response.

A design describes the model matrix. A piece is one term's columns in it, which are products of
those of its codings, one for each factor. A Gram holds the columns' cross-products. An absorbed
category has no columns, and its levels' effects are a combination's `offsets`.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import reduce
from itertools import compress, product

import numpy as np
from scipy import sparse

from lsqformula.data.dtypes import code_type
from lsqformula.formula.coding import Coding, Piece
from lsqformula.formula.design import Design
from lsqformula.formula.evaluate import Batch
from lsqformula.linalg.block import Combination
from lsqformula.linalg.gram import Basis, Gram
from lsqformula.linalg.precise import Array
from lsqformula.rows.rows import Rows
from lsqformula.rows.splits import Keys
from lsqformula.solving.estimate import Estimate


class MeanLevels:
    """A design with a mean level for some categories, and the map from the original's columns.

    `shares` holds, under the id of a category's levels, each level's share of the rows. A level
    whose share is zero counts as unseen.
    """

    def __init__(self, original: Design, shares: dict[int, Array]) -> None:
        self._original = original
        self._shares = shares
        recoded = {id(coding): self._recoded(coding) for coding in original.codings}
        pieces = [
            replace(p, codings=tuple(recoded[id(c)] for c in p.codings)) for p in original.pieces
        ]
        kept = dict(zip(original.pieces, pieces))
        added = [
            (start, *piece_and_means)
            for piece, start, _ in original.layout.placed
            for piece_and_means in self._mean_pieces(kept[piece])
        ]
        design = replace(
            original,
            pieces=(*pieces, *(piece for _, piece, _ in added)),
            storage="dense" if original.storage == "dense" else "sparse",
            absorbs=original.pieces.index(original.absorbed) if original.absorbed else None,
            effects=tuple(recoded[id(coding)] for coding in original.effects),
            origin=None,
        )
        # Where each original column now lies. The spare column has no place.
        layout = original.layout
        starts = {piece: at for piece, at, _ in design.layout.placed}
        self._moved = np.zeros(layout.size - any(p.sparse for p in layout.placed), np.intp)
        self._moved[layout.targets] = design.layout.targets
        for piece, start, _ in layout.placed:
            self._moved[start : start + piece.width] = starts[kept[piece]] + np.arange(piece.width)
        # The map moves each coefficient there, and gives a mean level the mean of its levels'.
        original_columns = np.arange(len(self._moved))
        entries = [(np.ones(len(original_columns)), self._moved, original_columns)]
        for start, piece, means in added:
            columns = start + means.col
            entries.append(
                (means.data * original.scale[columns], starts[piece] + means.row, columns)
            )
        values, new, old = map(np.concatenate, zip(*entries))
        self._map = sparse.csr_array((values, (new, old)), (design.layout.size, layout.size))
        shift = np.zeros(design.layout.size)
        shift[self._moved] = original.shift[original_columns]
        scale = np.ones(design.layout.size)
        scale[self._moved] = original.scale[original_columns]
        self.design = design.with_origin(shift, scale)

    def _recoded(self, coding: Coding) -> Coding:
        """Return the coding with unseen levels sent to the mean level, and contrasts for that."""
        shares = self._shares.get(id(coding.levels))
        if shares is None:
            return coding
        mean = len(shares)
        # The last two entries are those of the negative codes UNSEEN and MISSING.
        recode = np.append(np.where(shares > 0, np.arange(mean), mean), [mean, -1])
        matrix = coding.matrix
        if matrix is not None:
            matrix = np.column_stack([matrix, matrix @ shares])
        return replace(coding, recode=recode.astype(code_type(mean + 1)), matrix=matrix)

    def _mean_pieces(self, piece: Piece) -> Iterator[tuple[Piece, sparse.coo_array]]:
        """Yield the further pieces that a piece needs for rows at a mean level.

        There is one for each set of its indicator-coded categories that may be at their mean level
        together. Each comes with the matrix that averages the piece's coefficients into its own.
        """
        options = [
            (False, True) if c.indicators and c.recode is not None else (False,)
            for c in piece.codings
        ]
        for at_mean in filter(any, product(*options)):
            codings = []
            means = sparse.eye_array(1)
            for coding, is_mean in zip(piece.codings, at_mean):
                averaging = sparse.eye_array(coding.width)
                if is_mean:
                    shares = self._shares[id(coding.levels)]
                    averaging = sparse.coo_array(shares[None, coding.picks])
                    coding = replace(coding, picks=np.array([len(shares)]))
                codings.append(coding)
                means = sparse.kron(averaging, means, "coo")  # the first factor varies fastest
            yield replace(piece, codings=tuple(codings)), means

    def carry(self, combination: Combination) -> Combination:
        """Rewrite combinations of the original design's columns as combinations of these."""
        offsets = combination.offsets
        original = self._original
        parts: list[Array] = []
        if offsets is not None:  # a category's mean level comes after its own
            for coding, by_level in zip(
                original.absorbed_codings, np.split(offsets, original.level_starts[1:])
            ):
                shares = self._shares.get(id(coding.levels))
                parts += [by_level] if shares is None else [by_level, shares @ by_level]
            offsets = np.vstack(parts)
        return Combination(self._map @ combination.matrix, offsets)

    def basis(self, basis: Basis | None) -> Basis | None:
        """Rewrite the better-conditioned basis of a training Gram in terms of these columns."""
        return basis and Basis(self._moved[basis.replaces], self.carry(basis.columns))

    def gram_of(self, gram: Gram) -> Gram:
        """Turn a Gram of these columns into one of the original's, with the means filled in."""
        basis_columns = gram.cross.shape[1] - self._map.shape[0]
        back = sparse.block_diag([self._map, sparse.eye_array(basis_columns)], "csc").T
        cross = back @ (back @ gram.cross[0]).T
        return Gram(gram.count, cross[None], (back @ gram.sums[0].T).T[None])

    def count(self, rows: Rows) -> int:
        """Count those of some rows that have an unseen level."""
        codings = [coding for coding in self.design.categories if coding.recode is not None]

        def unseen(batch: Batch) -> int:
            at_mean = (coding.codes(batch) == coding.level_count - 1 for coding in codings)
            return int(np.count_nonzero(reduce(np.logical_or, at_mean)))

        return rows.reduce(lambda batches: sum(map(unseen, batches)), int.__add__, 1 << 20)


def mean_levels(
    design: Design, counts: Callable[[], Sequence[Array]], full: Design | None = None
) -> MeanLevels | None:
    """Return mean levels for the categories in which new rows may have a level that a fit lacks.

    The result is None if there are no such categories. `counts` gives the fit's rows by level, and
    may take a pass. `full`, if known, is a design that has all the new rows' levels.
    """

    def is_complete(coding: Coding) -> bool:
        """Return whether a coding has every level, or shrinks an unseen one to zero itself."""
        same = (
            c for c in (full.categories if full else ()) if c.node == coding.node and not c.shrunk
        )
        return coding.shrunk or any(c.level_count == coding.level_count for c in same)

    complete = list(map(is_complete, design.categories))
    if all(complete) and design is not full:
        return None
    lacking = [
        not (coding.shrunk or (whole and level_rows.all()))
        for coding, whole, level_rows in zip(design.categories, complete, counts())
    ]
    chosen = compress(zip(design.categories, counts()), lacking)
    shares = {id(coding.levels): level_rows / level_rows.sum() for coding, level_rows in chosen}
    return MeanLevels(design, shares) if shares else None


def for_every_row(estimate: Estimate, means: MeanLevels | None) -> Estimate:
    """Return an estimate for any row: an unseen level is the mean, and an aliased θ is zero.

    It serves only to predict.
    """
    regression = estimate.regression.unrestricted()
    if means is None:
        return replace(estimate, regression=regression)
    regression = regression.with_residual(means.carry(regression.residual))
    return replace(estimate, design=means.design, regression=regression)


def count_levels(design: Design, rows: Rows, keys: Keys | None = None) -> list[Array]:
    """Count the rows by key and level for each of a design's categories, in one pass."""
    codings = design.categories
    count = 1 if keys is None else keys.count

    def count_batch(batch: Batch, coding: Coding) -> Array:
        cells = coding.codes(batch)
        if keys is not None:
            cells = cells + batch.of(keys.of(batch.table)).astype(np.intp) * coding.level_count
        return np.bincount(cells, minlength=count * coding.level_count).reshape(count, -1)

    def merge(a: list[Array], b: list[Array]) -> list[Array]:
        return list(map(np.add, a, b))

    def task(batches: Iterator[Batch]) -> list[Array]:
        return reduce(
            merge, ([count_batch(batch, coding) for coding in codings] for batch in batches)
        )

    size = max([1 << 18, *(count * coding.level_count for coding in codings)])
    return rows.reduce(task, merge, size) if codings else []


def keeps_coding(design: Design, counts: Sequence[Array]) -> bool:
    """Return whether a design learned on rows with these level counts would only lose indicators.

    Without its baseline, or under contrasts, a category would be coded anew. And categories decide
    rank in the order of their sizes, which must stay the same.
    """
    lacking = {
        id(coding.levels): level_rows == 0 for coding, level_rows in zip(design.categories, counts)
    }
    for piece in (piece for piece in design.pieces if piece is not design.absorbed):
        for coding in (coding for coding in piece.codings if coding.levels is not None):
            absent = lacking[id(coding.levels)]
            if absent.sum() > (absent[coding.picks].sum() if coding.indicators else 0):
                return False
    before, after = np.array(
        [(-len(level_rows), -np.count_nonzero(level_rows)) for level_rows in counts]
    ).T
    return bool((before.argsort(kind="stable") == after.argsort(kind="stable")).all())
