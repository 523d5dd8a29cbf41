"""The criterion of restricted maximum likelihood (REML) and its derivatives, from cross-products.

Column i is penalised by Λᵢθᵢ², where Λ = Σⱼ λⱼdⱼ for given patterns dⱼ. That is a normal prior on
θ with variance σ²/Λ. With θ integrated out and σ² at its best value, minus twice the log
likelihood is, up to a constant,

    df · log(rᵀr + θᵀΛθ) + log |XᵀX + Λ| − log |Λ|,

where df is the number of rows less the unpenalised columns (Patterson and Thompson, 1971). If σ²
is known, as for counts, the first term is (rᵀr + θᵀΛθ)/σ² instead.

Correlated effects fit that form too. Their covariance is A·diag(σ²/λ)·Aᵀ, so they are independent
along the *axes* A. The parameters are then each log λ and each *shear*, which moves an axis of more
variance toward one of less. That is an LDLᵀ factorisation, taken afresh around each trial.

*Absorbed* random effects have no columns. Their levels are eliminated first, by random_levels.py,
and are numbered after the columns. Effective degrees of freedom are *edf*.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import NamedTuple

import numpy as np
from scipy import linalg
from scipy.linalg import lapack

from lsqformula.linalg.precise import EPS, Array
from lsqformula.linalg.random_levels import Eliminated, RandomLevels
from lsqformula.parallel import cached_property


class Effects(NamedTuple):
    """One random term: q effects in each of L levels, with one covariance matrix."""

    places: Array  # (q, L): their columns, or past the columns their absorbed levels
    penalties: Array  # (q,): the number of the λ along each axis
    axes: Array  # (q, q): upper triangular, and such that the variables become orthonormal
    factor: int | None = None  # if they are absorbed: which of the levels' factors they belong to
    own_share: float = 1.0  # of their squares, that other terms of the same levels do not span

    @property
    def span(self) -> Array | slice:
        """An index for all of `places`. Absorbed levels lie in one run, so that copies nothing."""
        first = self.places[0, 0]
        return (
            self.places.ravel() if self.factor is None else slice(first, first + self.places.size)
        )


class Parameter(NamedTuple):
    """A parameter of a random term: the log λ of axis i = j, or a shear of axis j toward i > j."""

    term: int
    i: int
    j: int
    number: int  # its place in a gradient, where the shears follow every log λ


@dataclass(frozen=True)
class MixedSystem:
    """A penalised regression, or mixed model, whose penalty weights are still to be chosen.

    The λ of absorbed terms have no patterns, and come after those that do.
    """

    cross: Array  # of the columns, and then the response
    patterns: Array  # (penalties, columns); a column that is zero in all of them is unpenalised
    df: float
    levels: RandomLevels | None = None
    dispersion: float | None = None  # σ², if it is known
    terms: tuple[Effects, ...] = ()
    # For plain maximum likelihood, which does not integrate the unpenalised coefficients out: the
    # system without their columns, whose determinant takes the place of this one's.
    integrated: "MixedSystem | None" = None
    tilt: Array | None = None  # t in a further term tᵀθ of the criterion, on columns and levels

    @cached_property
    def absorbed(self) -> list[int]:
        """The numbers of the absorbed terms."""
        return [number for number, term in enumerate(self.terms) if term.factor is not None]

    @cached_property
    def penalties(self) -> int:
        """The number of weights λ: those with patterns, and one for each absorbed axis."""
        return len(self.patterns) + sum(len(self.terms[k].penalties) for k in self.absorbed)

    @cached_property
    def shears(self) -> list[Parameter]:
        """One shear for each pair of axes of each term, numbered after all the log λ."""
        pairs = (
            (k, i, j)
            for k, term in enumerate(self.terms)
            for j, i in combinations(range(len(term.axes)), 2)
        )
        return [Parameter(*pair, self.penalties + count) for count, pair in enumerate(pairs)]

    def variances(self, term: int) -> list[Parameter]:
        """Return the parameters that are the log λ of a term's axes."""
        return [
            Parameter(term, i, i, number) for i, number in enumerate(self.terms[term].penalties)
        ]


class Derivatives(NamedTuple):
    """The derivatives of the criterion in log λ and the shears. Its gradient is `sizes - spent`."""

    sizes: Array  # each penalty's value λⱼθᵀdⱼθ, in units of σ²
    spent: Array  # the effective degrees of freedom that each penalty governs
    information: Array  # the average information: like the Hessian, but never negative
    curvature: Array  # what the Hessian gains since a covariance is quadratic in its shears
    leads: Array  # whether each penalty outweighs the others on its columns


class RemlFit:
    """The penalised solution θ = (XᵀX + Λ)⁻¹Xᵀy at one value of log λ, and the REML criterion.

    Any absorbed levels are eliminated first. Random effects are measured along their `axes`, in
    every result but `unmixed`. The criterion is infinite if the factorisation fails.
    """

    def __init__(self, system: MixedSystem, logs: Array, axes: Sequence[Array] = ()) -> None:
        """Solve at the log λ in `logs`, with a (q, q) matrix of `axes` for each random term.

        That takes one Cholesky factorisation of XᵀX + Λ, which also gives its determinant.
        """
        self.system = system
        self.logs = logs
        self.axes = tuple(axes or (term.axes for term in system.terms))
        self.weights = np.exp(logs)  # λ
        self.parts = self.weights[: len(system.patterns), None] * system.patterns  # λⱼdⱼ
        self.ridge = self.parts.sum(axis=0)  # the diagonal of Λ
        size = len(self.ridge)
        cross = system.cross
        self.log_determinant = 0.0  # log |XᵀX + Λ| − log |Λ|
        if system.levels is not None:
            self.levels = self._eliminated(system.levels)
            cross = cross - self.levels.explained
            self.log_determinant = self.levels.log_determinant
        cross = self._mixed(self._mixed(cross, True).T, True)
        matrix = np.array(cross[:size, :size], order="F")
        np.einsum("ii->i", matrix)[:] += self.ridge
        self._lower, failed = lapack.dpotrf(matrix, lower=1, overwrite_a=1)
        self.criterion = np.inf
        self._integrated: RemlFit | None = None
        self.theta = np.zeros(size)
        if failed:
            return
        if size:
            self.theta = lapack.dpotrs(self._lower, cross[:size, size], lower=1)[0]
        # An exact fit would send the logarithm, and with it every λ, to minus infinity.
        floor = max(1e3 * EPS * system.cross[size, size], np.finfo(float).tiny ** 0.5)
        self.squares = cross[size, size] - self.theta @ cross[:size, size]  # rᵀr + θᵀΛθ
        known = system.dispersion is not None
        self.squares = self.squares if known else max(self.squares, floor)
        self.log_determinant += 2 * np.log(self._lower.diagonal()).sum()
        self.log_determinant -= np.log(self.ridge[self.ridge > 0]).sum()
        misfit = self.squares * self.precision if known else system.df * np.log(self.squares)
        if system.integrated is not None:
            self._integrated = RemlFit(system.integrated, logs, self.axes)
            if not np.isfinite(self._integrated.criterion):
                return
        if system.tilt is not None:
            misfit += self._tilt @ np.append(self.theta, self.effects)
        self.criterion = float(misfit + self.integrated.log_determinant)

    @cached_property
    def _tilt(self) -> Array:
        """The system's tilt along the axes, or zeros."""
        tilt = self.system.tilt
        if tilt is None:
            return np.zeros(len(self.ridge) + len(self.effects))
        for term, axes in zip(self.system.terms, self.axes):
            tilt = mixed(tilt, term.places, axes.T)
        return tilt

    @property
    def penalty_value(self) -> float:
        """θᵀΛθ."""
        of_levels = sum(np.square(self.standardised[k]).sum() for k in self.system.absorbed)
        return float(self.ridge @ self.theta**2 + of_levels)

    def _eliminated(self, levels: RandomLevels) -> Eliminated:
        """Eliminate the absorbed levels, with the terms of each grouping factor side by side."""
        terms = self.system.terms
        factors = [
            [k for k in self.system.absorbed if terms[k].factor == factor]
            for factor in range(len(levels.blocks))
        ]
        axes = [linalg.block_diag(*(self.axes[k] for k in terms_of)) for terms_of in factors]
        weights = [np.concatenate([self.weights_of(k) for k in terms_of]) for terms_of in factors]
        return Eliminated(levels, axes, weights)

    def weights_of(self, term: int) -> Array:
        """Return the λ along each axis of a term."""
        return self.weights[self.system.terms[term].penalties]

    def _mixed(self, rows: Array, transposed: bool) -> Array:
        """Multiply the rows of each correlated term's columns by its axes, or their transpose."""
        for term, axes in zip(self.system.terms, self.axes):
            if term.factor is None and len(axes) > 1:
                rows = mixed(rows, term.places, axes.T if transposed else axes)
        return rows

    def unmixed(self, rows: Array) -> Array:
        """Rewrite coefficients, such as `theta` or `root`, as those of the system's own columns."""
        return self._mixed(rows, False)

    @property
    def integrated(self) -> "RemlFit":
        """The fit whose determinant is in the criterion: this one, unless that is not REML's."""
        return self._integrated or self

    @property
    def precision(self) -> float:
        """1/σ², as it is known or at its best value."""
        dispersion = self.system.dispersion
        return self.system.df / self.squares if dispersion is None else 1 / dispersion

    @cached_property
    def root(self) -> Array:
        """A triangular R with RRᵀ = (XᵀX + Λ)⁻¹, after any levels are eliminated."""
        return lapack.dtrtri(self._lower, lower=1)[0].T if len(self.ridge) else self._lower

    @cached_property
    def effects(self) -> Array:
        """The absorbed effects. A plain intercept's is its level's shrunken mean residual."""
        if self.system.levels is None:
            return np.zeros(0)
        return self.levels.effects @ np.append(-self.unmixed(self.theta), 1.0)

    @cached_property
    def level_root(self) -> Array:
        """Minus the rows that `root` would have for the absorbed effects."""
        return self.levels.effects @ np.pad(self.unmixed(self.root), ((0, 1), (0, 0)))

    @cached_property
    def edf(self) -> Array:
        """Each column's effective degrees of freedom, the diagonal of I − (XᵀX + Λ)⁻¹Λ.

        That is 1 for a column that is free, and 0 for one that is shrunk away.
        """
        return np.maximum(1 - self.ridge * np.einsum("ij,ij->i", self.root, self.root), 0.0)

    def live(self, least: float) -> Array:
        """Return the columns of `root` that have more than `least` effective degrees of freedom."""
        return np.flatnonzero(1 - self.ridge @ self.root**2 > least)

    @cached_property
    def standardised(self) -> list[Array]:
        """Each term's effects in units of their prior, u = √λ·b, as (q, L)."""
        both = np.append(self.theta, self.effects)
        return [
            both[term.span].reshape(term.places.shape) * np.sqrt(self.weights_of(k))[:, None]
            for k, term in enumerate(self.system.terms)
        ]

    @cached_property
    def learned(self) -> list[Array]:
        """For each term, Σ(I − Cov(u)) over its levels. Its diagonal is the edf along each axis."""
        by_term = []
        if self.system.levels is not None:
            upper = lapack.dlauum(self.root)[0] if len(self.ridge) else self.root
            inverse = self.unmixed(self.unmixed(upper + np.triu(upper, 1).T).T)
            absorbed = linalg.block_diag(*self.levels.covariances(np.pad(inverse, (0, 1))))
        start = 0
        for k, term in enumerate(self.system.terms):
            width, count = term.places.shape
            if term.factor is None:
                rows = self.root[term.span].reshape(width, -1)
                covariance = rows @ rows.T
            else:
                covariance = absorbed[start : start + width, start : start + width]
                start += width
            scale = np.sqrt(self.weights_of(k))
            by_term.append(count * np.eye(width) - covariance * np.outer(scale, scale))
        return by_term

    def slope(self, term: int) -> Array:
        """Return the criterion's gradient in a term's covariance matrix, along its axes."""
        effects = self.standardised[term]
        scale = np.sqrt(self.weights_of(term))
        gradient = self.integrated.learned[term] - self.precision * effects @ effects.T
        return gradient * np.outer(scale, scale)

    def change(self, parameter: Parameter) -> Array:
        """Return how fast a parameter lowers its term's covariance, in units of the prior."""
        term, i, j, _ = parameter
        weights = self.weights_of(term)
        change = np.zeros((len(weights), len(weights)))
        change[i, j] = change[j, i] = np.sqrt(weights[i] / weights[j])
        return change

    @cached_property
    def derivatives(self) -> Derivatives:
        """The criterion's gradient and average information.

        Let parameter j lower the prior covariance at the rate Gⱼ, so that Gⱼ = Λ⁻¹λⱼdⱼΛ⁻¹ for a
        log λ. With uⱼ = ΛGⱼΛθ, sⱼ = uⱼᵀθ and S = rᵀr + θᵀΛθ, the average information is

            (uⱼᵀΛ⁻¹uₖ − uⱼᵀ(XᵀX + Λ)⁻¹uₖ − sⱼsₖ/S) / σ²,

        without the last term if σ² is known.
        """
        system = self.system
        size, first = len(self.ridge), len(system.patterns)
        shares = self.parts / np.where(self.ridge > 0, self.ridge, 1.0)  # of each column's Λ
        leads = (2 * shares - 1) * shares @ (self.edf + EPS) >= 0

        # A row for each parameter that has no pattern, over the columns and then the levels. One
        # more row holds the tilt, whose derivative −tᵀ(XᵀX + Λ)⁻¹uⱼ has the same form.
        others = [variance for k in system.absorbed for variance in system.variances(k)]
        others += system.shears
        pulls, halves = np.zeros((2, len(others) + 1, len(self._tilt)))  # u and Λ^-½·u
        pulls[-1] = self._tilt
        spent = np.append(shares @ self.integrated.edf, np.zeros(len(others)))
        for row, parameter in enumerate(others):
            change = self.change(parameter)
            span = system.terms[parameter.term].span
            half = change @ self.standardised[parameter.term]
            halves[row, span] = half.ravel()
            half *= np.sqrt(self.weights_of(parameter.term))[:, None]
            pulls[row, span] = half.ravel()
            spent[first + row] = (change * self.integrated.learned[parameter.term]).sum()
        u = np.vstack([self.parts * self.theta, pulls[:, :size]])
        half = np.vstack([shares * (np.sqrt(self.ridge) * self.theta), halves[:, :size]])
        sizes = u @ self.theta
        products = half @ half.T
        if system.levels is not None:  # whose part of u is carried through their elimination
            sizes[first:] += pulls[:, size:] @ self.effects
            whitened = np.array([self.levels.inverse @ row for row in pulls[:, size:]])
            products[first:, first:] += halves[:, size:] @ halves[:, size:].T
            products[first:, first:] -= whitened @ whitened.T
            u[first:] -= self._mixed((whitened @ self.levels.whitened).T[:size], True).T
        whitened = u @ self.root
        products -= whitened @ whitened.T
        sizes, information = sizes[:-1], products[:-1, :-1]
        if system.dispersion is None:
            information -= np.outer(sizes, sizes / self.squares)
        return Derivatives(
            sizes=self.precision * sizes,
            spent=spent - products[-1, :-1],
            information=self.precision * information,
            curvature=self._curvature(),
            leads=np.append(leads, np.ones(len(others), bool)),
        )

    def _curvature(self) -> Array:
        """Return the Hessian's term in the gradient, which shapes it at a singular covariance.

        A shear n of axis j adds n²/λⱼ to the variance along the axis that it moves toward. Where
        the criterion would fall by that, the term is left out, so that the Hessian stays positive.
        """
        system = self.system
        curvature = np.zeros((system.penalties + len(system.shears),) * 2)
        for term, j in dict.fromkeys((shear.term, shear.j) for shear in system.shears):
            numbers = [
                other.number for other in system.shears if (other.term, other.j) == (term, j)
            ]
            values, vectors = np.linalg.eigh(self.slope(term)[j + 1 :, j + 1 :])
            rising = vectors * np.maximum(values, 0.0) @ vectors.T
            curvature[np.ix_(numbers, numbers)] = 2 * rising / self.weights_of(term)[j]
        return curvature

    def expected_information(self, parameters: Sequence[Parameter]) -> Array:
        """Return Fisher's information tr(M·Gⱼ·M·Gₖ), where M = Λ − Λ(XᵀX + Λ)⁻¹Λ.

        That needs the covariance of every pair of effects, so it suits a few levels only.
        """
        terms = self.system.terms
        size = len(self.ridge)
        root = self.root
        if self.system.levels is not None:
            of_levels = self.levels.inverse.T.toarray()
            root = np.block(
                [[root, np.zeros((size, len(of_levels)))], [-self.level_root, of_levels]]
            )
        by_term: dict[int, list[int]] = {}
        for position, parameter in enumerate(parameters):
            by_term.setdefault(parameter.term, []).append(position)
        roots = {
            k: (root[terms[k].places].T * np.sqrt(self.weights_of(k))).T.reshape(-1, root.shape[1])
            for k in by_term
        }
        changes = {
            k: np.array([self.change(parameters[i]) for i in positions])
            for k, positions in by_term.items()
        }
        information = np.zeros((len(parameters), len(parameters)))
        for a, b in [*combinations(by_term, 2), *zip(by_term, by_term)]:
            learned = (np.eye(len(roots[a])) if a == b else 0.0) - roots[a] @ roots[b].T
            learned = learned.reshape(terms[a].places.shape + terms[b].places.shape)
            products = np.tensordot(learned, learned, ([1, 3], [1, 3]))
            block = np.tensordot(changes[a], products, ([1, 2], [0, 2]))
            block = np.tensordot(block, changes[b], ([1, 2], [1, 2]))
            information[np.ix_(by_term[a], by_term[b])] = block
            information[np.ix_(by_term[b], by_term[a])] = block.T
        return information


def mixed(rows: Array, places: Array, matrix: Array) -> Array:
    """Return a copy of `rows` with each level's q rows multiplied by a (q, q) matrix.

    `places` is (q, levels), and holds the numbers of those rows.
    """
    rows = rows.copy()
    rows[places] = np.tensordot(matrix, rows[places], 1)
    return rows
