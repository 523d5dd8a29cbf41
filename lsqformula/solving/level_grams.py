"""The cross-products ZᵀWZ of random terms' variables within each level.

A random term's *variables* z are what its effects multiply, such as 1 and x in `(x | g)`. Terms
that have columns find their products in the *Gram*, the weighted cross-products of [1 X y].
*Absorbed* terms have no columns, so their slopes or nested groups need one more reading of the
rows. A `Block` is some of those rows as arrays, while `blocks` are the small diagonal blocks of
ZᵀWZ, as (variables, variables, levels).

Variables such as 1, year and year² are so nearly dependent that their products lose most digits.
Then the rows are read again with the variables made orthonormal by a *mixing* matrix M, as in
CholeskyQR2 (Fukaya et al., 2014).
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby, pairwise

import numpy as np
from scipy import linalg, sparse

from lsqformula.errors import DataError, listing
from lsqformula.formula.design import Design
from lsqformula.formula.evaluate import Batch
from lsqformula.formula.random_terms import RandomTerm
from lsqformula.linalg.block import Block, Sparse
from lsqformula.linalg.gram import AMPLIFICATION
from lsqformula.linalg.precise import Array
from lsqformula.parallel import cached_property
from lsqformula.solving.problem import Problem

# Eigenvalues of the variables' scaled Gram: the least that one pass resolves, and the least that
# is more than the rounding of the variables themselves.
_RESOLVED, _DEPENDENT = 1e-14, 1e-26
# An independent term must have this share of its squares to itself, or REML has too few digits.
_LEAST_OWN_SHARE = 1e-10


@dataclass(frozen=True, eq=False)
class LevelGrams:
    """The products of a problem whose rows hold z·M in place of some terms' variables z."""

    problem: Problem
    mixings: dict[RandomTerm, Array] = field(default_factory=dict)  # M, which is upper triangular

    @classmethod
    def of(cls, problem: Problem) -> "LevelGrams":
        """Find the products, in variables that keep their digits. Refuse dependent variables."""
        first = grams = cls(problem)
        while True:
            mixings = {}
            for term in (term for term in problem.design.random_terms if term.width > 1):
                orthonormal, least = _orthonormalising(grams.pooled(term))
                if least * AMPLIFICATION < 1:
                    mixings[term] = grams.mixing(term) @ orthonormal
                    norms = np.sqrt(first.pooled(term).diagonal())
                    if not norms.all() or abs(mixings[term].T * norms).max() ** -2 < _DEPENDENT:
                        raise DataError(
                            f"The variables of {term.name}, {listing(term.labels)}, are linearly "
                            "dependent, so their variances cannot be told apart. Remove one."
                        )
            if not mixings:
                return grams
            mixings = grams.mixings | mixings
            rewrite = partial(_with_mixed_variables, problem.design, mixings)
            grams = cls(problem.reweighted(rewrite, problem.dispersion), mixings)

    def mixing(self, term: RandomTerm) -> Array:
        """Return a term's M, which is the identity if its variables were left as they are."""
        return self.mixings.get(term, np.eye(term.width))

    @cached_property
    def absorbed(self) -> tuple[tuple[Array, ...], tuple[sparse.csr_array, ...]]:
        """The diagonal blocks of ZᵀWZ for each absorbed factor, innermost first, and the links.

        An outer factor's link is the sparse ZᵀWZ of all inner effects by its own effects.
        """
        problem, design = self.problem, self.problem.design
        if not design.absorbs_random:
            return (problem.gram.sums[0, None, None, :, 0].copy(),), ()
        task = partial(_products_by_level, len(design.absorbed_codings), design.absorbed_levels)
        totals, partners = problem.reduce(task, _merged)
        starts = [*design.level_starts, design.absorbed_levels]
        blocks, links = [], []
        for first, last in pairwise(np.cumsum([0, *map(_width, absorbed_factors(design))])):
            begin, end = starts[first], starts[last]
            width = last - first
            lower = totals[first:last, begin:end].reshape(width, width, -1)
            is_lower = np.tri(width, dtype=bool)[..., None]
            blocks.append(np.where(is_lower, lower, lower.transpose(1, 0, 2)))
            if begin:
                variable, inner = np.nonzero(totals[first:last, :begin])
                cells = first + variable, inner
                entries = totals[cells], (inner, partners[cells] - begin)
                links.append(sparse.csr_array(entries, (begin, end - begin)))
        return tuple(blocks), tuple(links)

    def _of_factor(self, term: RandomTerm) -> tuple[Array, slice]:
        """Return the blocks of all terms with a term's levels, and where its own variables lie."""
        design = self.problem.design
        if term in design.absorbed_terms:
            factors = zip(absorbed_factors(design), self.absorbed[0])
            terms, blocks = next(pair for pair in factors if term in pair[0])
        else:
            terms = [other for other in design.random_terms if other.grouping == term.grouping]
            terms = [other for other in terms if other not in design.absorbed_terms]
            columns = np.vstack(list(map(design.columns_of, terms)))
            blocks = self.problem.gram.cross[0][columns[:, None], columns]
        start = _width(terms[: terms.index(term)])
        return blocks, slice(start, start + term.width)

    def by_level(self, term: RandomTerm) -> Array:
        """Return a term's ZᵀWZ in each level, as (variables, variables, levels)."""
        blocks, span = self._of_factor(term)
        return blocks[span, span]

    def pooled(self, term: RandomTerm) -> Array:
        """Return a term's ZᵀWZ summed over its levels, as (variables, variables)."""
        return self.by_level(term).sum(axis=2)

    def axes(self, term: RandomTerm) -> Array:
        """Return the mixing that makes correlated variables orthonormal in the average level."""
        if term.width == 1:
            return np.eye(1)
        return _orthonormalising(self.pooled(term) / term.levels)[0]

    def own_share(self, term: RandomTerm) -> float:
        """Return the least share of a term's squares that others of the same levels do not span."""
        blocks, span = self._of_factor(term)
        if len(blocks) == term.width:
            return 1.0
        pooled = blocks.sum(axis=2)
        whole, alone = (_orthonormalising(gram)[0] for gram in (pooled, pooled[span, span]))
        share = np.linalg.norm(np.linalg.solve(alone, whole[span]), 2) ** -2
        if share < _LEAST_OWN_SHARE:
            _refuse_independent_category(self.problem.design, term)
            raise DataError(
                f"{term.name} cannot be told from the other random effects of its groups. Remove "
                "one that repeats another, centre a variable that is far from zero, or let them "
                "be correlated, as in (x | g)."
            )
        return float(share)

    def fits_every_row(self, term: RandomTerm) -> bool:
        """Tell whether a term's effects leave no residual degree of freedom within its levels."""
        rows = self.problem.gram.count[0]
        if rows > term.width * term.levels:
            return False
        axes = self.axes(term)
        blocks = axes.T @ self.by_level(term).transpose(2, 0, 1) @ axes
        return bool(rows <= np.linalg.matrix_rank(blocks, hermitian=True, rtol=1e-9).sum())


def absorbed_factors(design: Design) -> list[list[RandomTerm]]:
    """Return the absorbed terms of each grouping factor, innermost first."""
    return [list(terms) for _, terms in groupby(design.absorbed_terms, lambda term: term.grouping)]


def _refuse_independent_category(design: Design, term: RandomTerm) -> None:
    """Refuse `(f || g)` for a category f, whose effects for every level hold the intercept too."""
    groups = term.group_name
    others = (other for other in design.random_terms if other.grouping == term.grouping)
    for other in others:
        for coding in (coding for piece in other.variables for coding in piece.codings):
            if coding.indicators and coding.width == coding.level_count == other.width:
                raise DataError(
                    f"{other.name} has an effect for each level of {coding.name}, so it holds the "
                    f"intercept of {groups} already, and || does not split a category. Write "
                    f"({coding.name} | {groups}), or (1 | {groups}/{coding.name}) for one variance."
                )


def _width(terms: list[RandomTerm]) -> int:
    return sum(term.width for term in terms)


def _orthonormalising(gram: Array) -> tuple[Array, float]:
    """Return a triangular M with MᵀGM = I, and the least eigenvalue of G with a unit diagonal.

    Eigenvalues that are only rounding are raised first, so that M always exists.
    """
    norms = np.sqrt(np.where(gram.diagonal() > 0, gram.diagonal(), 1.0))
    values, vectors = np.linalg.eigh(gram / np.outer(norms, norms))
    upper = np.linalg.qr((vectors * np.sqrt(np.maximum(values, _RESOLVED))).T, "r")
    return linalg.solve_triangular(upper, np.eye(len(gram))) / norms[:, None], float(values[0])


def _products_by_level(width: int, levels: int, blocks: Iterator[Block]) -> tuple[Array, Array]:
    """Return the sums of w·zᵢ·zₖ for k ≥ i, and the effects that they pair, as (width, levels).

    There are `width` absorbed variables z, with `levels` effects in all. Entry [k, e] of the sums
    is over the rows of effect e, whose variable is i. Entry [k, e] of the partners is the effect of
    variable k in those rows, which is unique since the factors are nested.
    """
    totals = np.zeros((width, levels))
    partners = np.zeros((width, levels), np.intp)
    for block in blocks:
        effects, values = np.atleast_2d(np.asarray(block.levels)), np.asarray(block.level_values)
        for i in range(width):
            weighted = values[i] if block.weights is None else values[i] * block.weights
            for k in range(i, width):
                np.add.at(totals[k], effects[i], weighted * values[k])
                if k > i:
                    partners[k, effects[i]] = effects[k]
    return totals, partners


def _merged(first: tuple[Array, Array], second: tuple[Array, Array]) -> tuple[Array, Array]:
    """Combine what `_products_by_level` found in two sets of rows."""
    return first[0] + second[0], np.maximum(first[1], second[1])


def variables_in(design: Design, block: Block) -> dict[RandomTerm, Array]:
    """Return the variables of each correlated term that has columns, from a block's entries."""
    entries = iter(block.sparse[len(block.sparse) - _width(list(design.correlated_columns)) :])
    return {
        term: np.array([next(entries).values for _ in range(term.width)])
        for term in design.correlated_columns
    }


def _with_mixed_variables(
    design: Design, mixings: dict[RandomTerm, Array], block: Block, _: Batch
) -> Block:
    """Return a block in which some terms' variables z are replaced by z·M."""

    def mixed(term: RandomTerm, variables: Array) -> Array:
        return mixings[term].T @ variables if term in mixings else variables

    values = [row for pair in variables_in(design, block).items() for row in mixed(*pair)]
    first = len(block.sparse) - len(values)
    entries = (Sparse(entry.columns, row) for entry, row in zip(block.sparse[first:], values))
    block = block._replace(sparse=(*block.sparse[:first], *entries))
    if block.level_values is None:
        return block
    terms = design.absorbed_terms
    parts = np.split(block.level_values, np.cumsum([term.width for term in terms])[:-1])
    return block._replace(level_values=np.vstack(list(map(mixed, terms, parts))))
