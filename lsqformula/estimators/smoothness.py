"""Fits with `s` and `shrink` terms, whose penalties are weighed by REML on the Gram.

The ordinary terms are solved first, as accurately as ever. REML then works on their orthonormal
basis and their residual, beside the penalised columns in a basis where each penalty is diagonal.
"""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace
from itertools import combinations
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import linalg, sparse

from lsqformula.errors import DataError
from lsqformula.estimators.least_squares import Estimator, LeastSquares, estimate_of
from lsqformula.formula.bind import Formula
from lsqformula.formula.design import Coding, Design, Piece
from lsqformula.formula.evaluate import Batch
from lsqformula.formula.expression import children, term_of
from lsqformula.formula.fill import Filler
from lsqformula.linalg import reml, smoothing
from lsqformula.linalg.absorb import Absorber
from lsqformula.linalg.block import Combination
from lsqformula.linalg.precise import Array
from lsqformula.linalg.smoothing import Margin
from lsqformula.linalg.solve import UNRESOLVED, Regression
from lsqformula.solving.covariance import COV_TYPES, Covariance, Meat, StandardErrors
from lsqformula.solving.estimate import Estimate
from lsqformula.solving.problem import Problem

# Separate curves for up to this many levels each get their own smoothness.
_OWN_SMOOTHNESS = 20


def penalised_term(formula: Formula) -> str | None:
    """The first factor that asks for this estimator, if any does."""
    factors = (formula.factors[i] for i in formula.used)
    return next((name for name, node in factors if term_of(node).name in ("s", "shrink")), None)


@dataclass(frozen=True)
class Smoothness(Estimator):
    """Minimises Σwr² plus a penalty on each `s` and `shrink` term, weighed by REML."""

    method = "REML"
    storage = "absorbed"
    cov_types = COV_TYPES

    def fit(self, problem: Problem) -> Estimate:
        if not problem.design.penalised:  # as a step of a search may be
            return LeastSquares().fit(problem)
        return MixedModel(problem).estimate()

    def covariance(self, problem: Problem, estimate: Estimate, asked: StandardErrors) -> Covariance:
        """The Bayesian covariance. A robust one keeps the part that allows for smoothing's bias."""
        found = LeastSquares().covariance(problem, estimate, asked)
        if found.kind == "nonrobust" or not estimate.design.penalised:
            return found
        return replace(found, meat=found.meat.plus(_penalty_meat(problem, estimate), found.sigma2))


class _Part(NamedTuple):
    """Some combinations of a piece's columns, with penalties of their own."""

    piece: Piece
    start: int
    basis: Array  # (the piece's columns, combinations)
    patterns: Array  # (penalties, combinations)


def _is_curve(coding: Coding) -> bool:
    return term_of(coding.node).penalty is not None


def _inputs(codings: list[Coding] | tuple[Coding, ...]) -> frozenset[Hashable]:
    """What some codings are functions of, whatever their knots."""
    return frozenset(
        ("curve", children(c.node)[0]) if _is_curve(c) else (c.shrunk, c.node) for c in codings
    )


def _parts(design: Design, totals: Array) -> Iterator[_Part]:
    """Each penalised piece, split into its interaction and whichever lesser effects the formula
    has nowhere else. So s(x, z) is a whole surface alone, and only what it adds beside s(x)."""
    written = {_inputs(piece.codings) for piece in design.pieces}
    taken = written | {_inputs([])} if design.intercept else set(written)
    for piece, start, _ in (placed for placed in design.layout.placed if placed.piece.penalised):
        curves = _curves(piece, totals[start : start + piece.width])
        for bent in (s for n in range(len(curves) + 1) for s in combinations(curves, n)):
            inputs = _inputs([c for c in piece.codings if c in bent or c not in curves])
            if len(bent) < len(curves) and inputs in taken:
                continue
            taken.add(inputs)
            margins = [
                curves[c]
                if c in bent
                else Margin.flat(np.ones((c.width, 1)) if c in curves else np.eye(c.width))
                for c in piece.codings
            ]
            levels = [c.indicators and 1 < c.width <= _OWN_SMOOTHNESS for c in piece.codings]
            apart = levels.index(True) if any(levels) and _inputs(bent) not in written else None
            patterns = smoothing.patterns([m.curvature for m in margins], apart if bent else None)
            yield _Part(piece, start, smoothing.tensor(margins), patterns)


def _curves(piece: Piece, totals: Array) -> dict[Coding, Margin]:
    """The margin of each curve in a piece, centred on the rows if the piece's sums allow it."""
    totals = totals.reshape([coding.width for coding in piece.codings], order="F")
    if not all(coding.indicators or _is_curve(coding) for coding in piece.codings):
        totals = np.ones_like(totals)
    found = {}
    for axis, coding in enumerate(piece.codings):
        if penalty := term_of(coding.node).penalty:
            own = np.moveaxis(totals, axis, 0).reshape(coding.width, -1).sum(axis=1)
            slope, bend = penalty(coding)
            found[coding] = Margin.of_curve(slope, bend, own if own.any() else own + 1)
    return found


class MixedModel:
    """A problem in the columns that REML works on: the ordinary basis, then the penalised ones."""

    def __init__(self, problem: Problem) -> None:
        self.problem, design = problem, problem.design
        size, self.shrunk = (
            design.layout.size,
            bool(design.absorbed_levels) and not design.absorbs_constant,
        )
        gram, sums = problem.gram.cross[0, :size, :size], problem.gram.sums[0, :, :size]
        parts = list(_parts(design, gram[0]))
        self.block_columns = np.flatnonzero(np.isin(np.arange(size), _positions(design)))
        free = design.order[~np.isin(design.order, self.block_columns)]
        self.plain = plain = problem.solve(
            free, design.layout.targets[:1], absorb=design.absorbs_constant
        )
        self.df = int(problem.gram.count[0]) - plain.rank
        if self.df < 1:
            raise DataError(
                "The ordinary terms fit every row, which leaves nothing to choose a smoothness by. "
                "Use fewer terms, or more rows."
            )
        basis = _stacked(parts, size)
        ordinary = np.column_stack([plain.root.matrix, plain.residual.matrix])
        rows, level_sums = basis.T @ gram, sums @ basis
        own, beside = basis.T @ rows.T, rows @ ordinary
        squares, self.means = own.diagonal().copy(), None
        if plain.absorber is not None:
            beside -= level_sums.T @ plain.absorber.effects(sums @ ordinary)
            self.means = plain.absorber.project(own, level_sums)
        # A column that ordinary terms span, as x spans the straight line of s(x), is left to them.
        left = own.diagonal() - (beside[:, :-1] ** 2).sum(axis=1)
        kept = np.flatnonzero(left >= UNRESOLVED * squares)
        self.basis, rank = basis[:, kept], len(plain.root)
        self.means = None if self.means is None else self.means[:, kept]
        beside, at = beside[kept], slice(rank, rank + len(kept))
        cross = linalg.block_diag(np.eye(rank), own[np.ix_(kept, kept)], plain.ssr)
        cross[at, :rank], cross[at, -1] = beside[:, :-1], beside[:, -1]
        cross[:rank, at], cross[-1, at] = beside[:, :-1].T, beside[:, -1]
        patterns = linalg.block_diag(np.zeros((0, rank)), *(part.patterns for part in parts))
        patterns = patterns[:, np.append(np.arange(rank), rank + kept)]
        levels = None
        if self.shrunk:
            plainly = sums @ ordinary
            by_level = np.column_stack([plainly[:, :-1], level_sums[:, kept], plainly[:, -1]])
            levels = reml.Levels(sums[:, 0].copy(), by_level)
        self.system = reml.Mixed(cross, patterns[patterns.any(axis=1)], self.df, levels)
        # The piece of each penalised column.
        owners = [part.piece for part in parts for _ in range(part.basis.shape[1])]
        self.owners = [owners[i] for i in kept]

    def lift(self, weights: Array) -> Combination:
        """Combinations of the system's columns, as combinations of a block's."""
        ordinary, penalised = np.split(weights, [len(self.plain.root)])
        offsets = None if self.means is None else self.means @ penalised
        return Combination(self.basis @ penalised, offsets) - self.plain.root.mixed(-ordinary)

    def regression(self, trial: reml.Trial) -> Regression:
        """The solution at some penalties, in a block's columns."""
        plain, absorber = self.plain, self.plain.absorber
        residual, root, null = (
            plain.residual - self.lift(trial.theta[:, None]),
            self.lift(trial.root),
            plain.null,
        )
        if self.system.levels is not None:
            effects = trial.means @ np.append(-trial.theta, 1.0)
            residual = Combination(residual.matrix, effects[:, None])
            root = Combination(root.matrix, trial.means[:, :-1] @ trial.root)
            null = Combination(null.matrix, np.zeros((len(effects), len(null))))
            absorber = Absorber(1 / trial.level_variances)
        kept = np.append(plain.kept, self.block_columns)
        ssr = np.array([trial.squares])
        return replace(
            plain, residual=residual, ssr=ssr, root=root, kept=kept, null=null, absorber=absorber
        )

    def estimate(self, rough: bool = False) -> Estimate:
        trial = reml.choose(self.system, rough)
        if not np.isfinite(trial.criterion):
            raise DataError(
                "The s() and shrink() terms cannot be solved for. Rescale their inputs."
            )
        design, rank = self.problem.design, len(self.plain.root)
        edf: dict[str, float] = {}
        priors, prior = {}, None
        for piece in (piece for piece in design.pieces if piece.penalised):
            own = np.flatnonzero([owner is piece for owner in self.owners])
            if piece is design.absorbed:
                spent, prior = trial.level_edf, np.array([[1 / trial.weights[-1]]])
            else:
                spent = trial.edf[rank + own].sum()
                prior = _prior(design, piece, self.basis[:, own], trial.ridge[rank + own])
            edf[piece.term] = edf.get(piece.term, 0.0) + float(spent)
            if prior is not None:
                priors[_prior_key(design, piece)] = prior
        details = {
            "edf": pd.DataFrame({"edf": edf}),
            "parameters": self.plain.rank + sum(edf.values()),
        }
        details["penalties"] = trial.logs
        return replace(estimate_of(self.problem, self.regression(trial)), details=details | priors)


def _positions(design: Design) -> list[int]:
    """The block columns of the penalised pieces."""
    placed = (placed for placed in design.layout.placed if placed.piece.penalised)
    return [i for piece, start, _ in placed for i in range(start, start + piece.width)]


def _stacked(parts: list[_Part], size: int) -> sparse.csc_array:
    """The parts' combinations side by side, as combinations of a block's columns."""
    entries, count = [(np.zeros(0), np.zeros(0, int), np.zeros(0, int))], 0
    for part in parts:
        rows, columns = np.nonzero(part.basis)
        entries.append((part.basis[rows, columns], part.start + rows, count + columns))
        count += part.basis.shape[1]
    values, rows, columns = map(np.concatenate, zip(*entries))
    return sparse.csc_array((values, (rows, columns)), (size, count))


def _prior_key(design: Design, piece: Piece) -> str:
    return f"prior {design.pieces.index(piece)}"


def _prior(design: Design, piece: Piece, basis: sparse.csc_array, ridge: Array) -> Array | None:
    """Over σ², the covariance of one level's coefficients before it has any rows."""
    shrunk = [axis for axis, coding in enumerate(piece.codings) if coding.shrunk]
    if not shrunk:
        return None
    start = next(start for placed, start, _ in design.layout.placed if placed is piece)
    grid = np.arange(piece.width).reshape([coding.width for coding in piece.codings], order="F")
    levels = int(np.prod([piece.codings[axis].width for axis in shrunk]))
    by_level = np.moveaxis(grid, shrunk, range(len(shrunk))).reshape(levels, -1, order="F")
    scaled = (basis @ sparse.diags_array(ridge**-0.5)).tocsr()[start + by_level.T.ravel()]
    scaled = scaled.reshape(by_level.shape[1], -1).tocsr()
    return (scaled @ scaled.T).toarray() / levels


def prior_variance(estimate: Estimate, piece: Piece) -> Array | None:
    """See `_prior`. None for a piece without shrunken levels."""
    return estimate.details.get(_prior_key(estimate.design, piece))


def unseen_variance(estimate: Estimate, batch: Batch) -> Array:
    """Over σ², the variance of the effects of any unseen levels in each row, predicted as zero."""
    design, total = estimate.design, np.zeros(batch.size)
    for piece in design.pieces if design.penalised else ():
        unseen = np.zeros(batch.size, bool)
        for coding in (coding for coding in piece.codings if coding.shrunk):
            unseen |= coding.codes(batch) == coding.width
        if unseen.any() and (prior := prior_variance(estimate, piece)) is not None:
            rest = tuple(coding for coding in piece.codings if not coding.shrunk)
            pieces = (replace(piece, codings=rest),) if rest else ()
            alone = replace(design, pieces=pieces, storage="dense", origin=None, absorbs=None)
            columns = Filler(alone, targets=False)(batch.where(unseen))[0][len(pieces) :]
            total[unseen] += np.einsum("ij,ij->j", prior @ columns, columns)
    return total


def _penalty_meat(problem: Problem, estimate: Estimate) -> Meat:
    """The penalty's share of the covariance. It acts as further rows, of unit variance."""
    trial = reml.Trial(MixedModel(problem).system, estimate.details["penalties"])
    inner, offsets = trial.root.T * trial.ridge @ trial.root, estimate.regression.root.offsets
    if trial.system.levels is None or offsets is None:
        return Meat(np.pad(inner, (0, estimate.coordinates - len(inner))))
    weight, variances = trial.weights[-1], trial.level_variances
    across = -weight * variances[:, None] * offsets
    return Meat(inner + weight * offsets.T @ offsets, across, weight * variances**2)
