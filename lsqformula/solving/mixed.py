"""A Problem with smooths and random effects, as the mixed model that REML works on.

REML is restricted maximum likelihood. The *ordinary* terms, which have no penalty, are solved
first, with any effects absorbed. The columns of the *system* are then their orthonormal basis, and
the penalised columns in a basis where each penalty is diagonal. Its response is the ordinary terms'
residual. It all comes from the *Gram*, the weighted cross-products of [1 X y].

A *design* is a formula with its levels and knots learned. A *piece* is a run of its columns: all
products of some *codings*, each of which is one factor's columns. A *block* is some rows of [1 X y]
as arrays, and *block columns* are places in it. *Absorbed* levels have no columns: their effects
are eliminated from the equations instead.

A *trial* is the system's solution at some penalty weights λ. A penalty's *pattern* is its diagonal,
and a random term's *axes* are the directions along which its effects are independent. A regression
holds combinations of the block columns: its `residual` gives y − Xθ, and its `root` R has RRᵀ =
(XᵀWX + Λ)⁻¹ for the whole penalty Λ.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy import linalg, sparse

from lsqformula.errors import DataError
from lsqformula.formula.coding import Piece
from lsqformula.formula.design import Design
from lsqformula.formula.evaluate import Batch
from lsqformula.formula.fill import variables
from lsqformula.formula.random_terms import RandomTerm, places
from lsqformula.formula.terms import missing
from lsqformula.formula.terms.smooths import is_cautious
from lsqformula.linalg.absorb import Absorber
from lsqformula.linalg.block import Combination
from lsqformula.linalg.precise import Array
from lsqformula.linalg.random_levels import RandomAbsorber, RandomLevels
from lsqformula.linalg.reml_fit import Effects, MixedSystem, RemlFit, mixed
from lsqformula.linalg.solve import UNRESOLVED, Regression
from lsqformula.solving import free_lines
from lsqformula.solving.estimate import Estimate, Sums
from lsqformula.solving.level_grams import LevelGrams, absorbed_factors
from lsqformula.solving.mixed_basis import PenalisedBasis
from lsqformula.solving.partial import Partialled
from lsqformula.solving.problem import Problem

# Sums by level are held sparse if at most this share is nonzero, as where two factors are crossed.
_SPARSE_SHARE = 0.1
# In the covariance, a straight line's penalty is at most this share of its column's squares.
_HEAVIEST_LINE = 0.1


class MixedModel:
    """`system` is the problem in REML's columns, and `regression` reads a solution back.

    `ordinary` is the fit of the ordinary terms, which may have been held to some constraints.
    `basis` is given to reuse the penalised columns of the same rows under other weights.
    """

    def __init__(
        self,
        problem: Problem,
        ordinary: Estimate | None = None,
        basis: PenalisedBasis | None = None,
    ) -> None:
        self.problem = problem
        self.ordinary = ordinary or ordinary_fit(problem)
        free = self.ordinary.regression
        self._rank = len(free.root)
        self.basis = basis or PenalisedBasis.of(problem.design, problem.gram.cross[0])
        self.grams = LevelGrams.of(problem)
        self._partialled = Partialled.of(self.grams.problem, free, self.basis.columns)
        if basis is None:
            kept = self._unspanned()
            self.basis = self.basis.take(kept)
            self._partialled = self._partialled.take(kept)
        design = problem.design
        with_columns = (t for t in design.random_terms if t.numbers[0] in self.basis.pieces)
        self.terms = [*with_columns, *design.absorbed_terms]  # as the system has them
        patterns, effects = self._penalties()
        df = int(problem.gram.count[0]) - self.ordinary.parameters - len(self.lines)
        self.system = MixedSystem(
            self._cross_products(), patterns, df, self._levels(), problem.dispersion, effects
        )

    @property
    def lines(self) -> Array:
        """The columns of the basis that have no penalty: the straight lines of `s` terms."""
        return np.flatnonzero(~self.basis.patterns.any(axis=0))

    def _unspanned(self) -> Array:
        """Return the penalised columns that the ordinary terms do not span.

        One that they do, as x spans the straight line of s(x), is left to them. But a spanned level
        of a random term stays, since its effect is as uncertain as the others and passes that on.
        """
        is_kept = self._partialled.remainder_squares >= UNRESOLVED * self._partialled.squares
        for term in self.problem.design.random_terms:
            in_term = np.isin(self.basis.pieces, term.numbers)
            is_kept[in_term] = is_kept[in_term].any()
        if len(lines := self.lines):
            pieces = self.basis.pieces
            is_kept[lines] = free_lines.independent(self.problem, self._partialled, lines, pieces)
        return np.flatnonzero(is_kept)

    def _cross_products(self) -> Array:
        """Return the Gram of the orthonormal basis, the penalised columns and the residual."""
        partialled = self._partialled
        cross = linalg.block_diag(np.eye(self._rank), partialled.cross, partialled.free.ssr)
        penalised = slice(self._rank, -1)
        cross[penalised, : self._rank] = partialled.along
        cross[: self._rank, penalised] = partialled.along.T
        cross[penalised, -1] = cross[-1, penalised] = partialled.target
        return cross

    def _penalties(self) -> tuple[Array, tuple[Effects, ...]]:
        """Return the penalties' patterns, as (penalties, system columns), and the random terms.

        Correlated effects get a λ for each axis, in place of one for each piece. A term's `table`
        holds its effects' places as (variables, levels), where absorbed ones follow the columns.
        """
        design = self.problem.design
        patterns = np.pad(self.basis.patterns, ((0, 0), (self._rank, 0)))
        size = patterns.shape[1]
        factor_of = {t: i for i, terms in enumerate(absorbed_factors(design)) for t in terms}
        tables = {
            term: np.vstack([self.columns_of(piece)[places(piece)] for piece in term.pieces])
            for term in self.terms
            if term not in factor_of
        }
        for table in (table for table in tables.values() if len(table) > 1):
            by_axis = np.zeros((len(table), size))
            np.put_along_axis(by_axis, table, 1.0, axis=1)
            patterns = np.vstack([patterns[~patterns[:, table.ravel()].any(axis=1)], by_axis])
        effects = []
        count, start = len(patterns), size
        for term in self.terms:
            if term in factor_of:  # with a further level that takes the unseen ones
                table = start + np.arange(term.width * (term.levels + 1)).reshape(term.width, -1)
                penalties = count + np.arange(term.width)
                count, start = count + term.width, start + table.size
            else:
                table = tables[term]
                penalties = patterns[:, table[:, 0]].argmax(axis=0)
            axes, share = self.grams.axes(term), self.grams.own_share(term)
            effects.append(Effects(table, penalties, axes, factor_of.get(term), share))
        return patterns, tuple(effects)

    def _levels(self) -> RandomLevels | None:
        """Return the cross-products of any absorbed random effects, or None if there are none.

        They are those with each other, and with the system's columns and response.
        """
        problem = self.grams.problem
        if not problem.design.absorbed_terms:
            return None
        free = self._partialled.free
        sums = problem.gram.sums[0, :, : problem.shape.columns]
        ordinary = sums @ free.root.matrix, sums @ free.residual.matrix
        if np.count_nonzero(sums) < _SPARSE_SHARE * sums.size:
            parts = ordinary[0], sparse.csc_array(sums) @ self.basis.columns, ordinary[1]
            products = sparse.hstack(list(map(sparse.csc_array, parts)), "csr")
            # A curve's basis mixes all its B-splines, which fills its columns in.
            if products.nnz >= _SPARSE_SHARE * np.prod(products.shape):
                products = products.toarray()
        else:
            products = np.hstack([ordinary[0], sums @ self.basis.columns, ordinary[1]])
        return RandomLevels(*self.grams.absorbed, products)

    def axes(self, trial: RemlFit) -> tuple[Array, ...]:
        """Return a trial's axes in the terms' own variables, which other weights leave valid."""
        return tuple(self.grams.mixing(term) @ axes for term, axes in zip(self.terms, trial.axes))

    def in_system(self, axes: Sequence[Array]) -> list[Array]:
        """Rewrite axes from the terms' own variables to the system's, which undoes `axes`."""
        pairs = zip(self.terms, axes)
        return [
            linalg.solve_triangular(self.grams.mixing(term), of_term) for term, of_term in pairs
        ]

    def linear_term(self, on_columns: Array, on_levels: Array) -> Array:
        """Return the weights, on the system's coefficients, of a linear function of θ.

        The function has the weights `on_columns` for the block columns' coefficients, and
        `on_levels` for the absorbed effects.
        """
        columns = self._in_block_columns(np.eye(len(self.system.cross) - 1))
        weights = on_columns @ columns.matrix
        if columns.offsets is not None:  # of absorbed fixed effects, which follow the columns
            weights -= on_levels @ columns.offsets
        if self.system.levels is not None:
            weights = np.append(weights, on_levels)
        for k in self.system.absorbed:
            weights = mixed(
                weights, self.system.terms[k].places, self.grams.mixing(self.terms[k]).T
            )
        return weights

    def unrestricted(self) -> MixedSystem:
        """Return the system whose criterion is that of plain maximum likelihood, not of REML.

        That integrates out only the random effects, and has n degrees of freedom for n − p. The
        log-determinant comes from the system `integrated`, in which an identity matrix replaces the
        fixed columns so that they add nothing to it.
        """
        system = self.system
        is_random = np.append(system.patterns.any(axis=0), True)  # the response is kept too
        cross = system.cross.copy()
        if self._partialled.effects is not None:  # they are fixed effects, like the free columns
            columns = self.basis.columns
            gram = self.grams.problem.gram.cross[0, : columns.shape[0], : columns.shape[0]]
            cross[self._rank : -1, self._rank : -1] = columns.T @ (columns.T @ gram).T
        cross = cross * np.outer(is_random, is_random) + np.diag(1.0 * ~is_random)
        levels = system.levels
        if levels is not None:
            levels = levels._replace(sums=levels.sums @ sparse.diags_array(1.0 * is_random))
        integrated = replace(system, cross=cross, levels=levels)
        return replace(system, df=int(self.problem.gram.count[0]), integrated=integrated)

    @property
    def smooths(self) -> list[Array]:
        """The system's columns for each piece that has a curve of `ss`."""
        pieces = self.problem.design.pieces
        return [self.columns_of(piece) for piece in pieces if is_cautious(piece)]

    def columns_of(self, piece: Piece) -> Array:
        """Return the system's columns for a penalised piece."""
        number = self.problem.design.pieces.index(piece)
        return self._rank + np.flatnonzero(self.basis.pieces == number)

    def edf(self, trial: RemlFit, piece: Piece) -> float:
        """Return the effective degrees of freedom of a penalised piece.

        A slope's are those of what its variable adds to the earlier ones of its term.
        """
        for k, term in enumerate(self.terms):
            if piece in term.pieces:
                turn = linalg.solve_triangular(self.system.terms[k].axes, trial.axes[k])
                by_variable = (turn @ trial.learned[k] @ np.linalg.inv(turn)).diagonal()
                owners = np.repeat(term.numbers, [variable.width for variable in term.variables])
                in_piece = owners == term.numbers[term.pieces.index(piece)]
                return max(float(by_variable[in_piece].sum()), 0.0)
        return float(trial.edf[self.columns_of(piece)].sum())

    def prior_of_curves(self, trial: RemlFit, piece: Piece) -> Array:
        """Return the covariance, over σ², of one level's curve before the level has any rows."""
        columns = self.columns_of(piece)
        start = next(
            first for placed, first, _ in self.problem.design.layout.placed if placed is piece
        )
        table = places(piece)
        # A free line has no prior, so the fitted lines' own sizes stand for one.
        ridge = trial.ridge[columns]
        sizes = np.abs(trial.theta[columns]) * np.sqrt(trial.precision)
        spreads = np.divide(1, np.sqrt(ridge), out=sizes, where=ridge > 0)
        roots = self.basis.columns[:, columns - self._rank] * spreads
        # A row for each of a level's coefficients, with all the levels side by side.
        roots = roots.tocsr()[start + table.ravel()].reshape(len(table), -1).tocsr()
        return (roots @ roots.T).toarray() / table.shape[1]

    def for_covariance(self, trial: RemlFit) -> RemlFit:
        """Return the trial whose weights the covariance uses.

        A curve that is shrunk to nothing is not known to be flat. So its straight line keeps about
        the variance that it would have as an ordinary term.
        """
        patterns = self.system.patterns
        logs = trial.logs.copy()
        curved = np.concatenate([np.zeros(0, int), *self.smooths])
        has_one_penalty = np.count_nonzero(patterns, axis=0) == 1
        for penalty in np.flatnonzero(np.count_nonzero(patterns, axis=1) == 1):
            line = patterns[penalty].argmax()
            if line in curved and has_one_penalty[line]:
                squares = self._partialled.squares[line - self._rank]
                most = _HEAVIEST_LINE * squares / patterns[penalty, line]
                if most > 0:  # a fold may have just one value of the input
                    logs[penalty] = min(logs[penalty], np.log(most))
        return (
            trial if np.array_equal(logs, trial.logs) else RemlFit(trial.system, logs, trial.axes)
        )

    def regression(self, trial: RemlFit, for_covariance: RemlFit) -> Regression:
        """Return a trial's solution in the block columns, where predictions can use it.

        The coefficients come from `trial`, and the root of their covariance from `for_covariance`.
        Absorbed effects are turned back from their axes to their own variables.
        """
        free = self._partialled.free
        root = self._in_block_columns(trial.unmixed(for_covariance.root))
        residual = free.residual - self._in_block_columns(trial.unmixed(trial.theta[:, None]))
        solution = replace(
            free.with_residual(residual),
            root=root,
            ssr=np.array([trial.squares]),
            kept=np.append(free.kept, _penalised_columns(self.problem.design)),
        )
        if self.system.levels is None:
            return solution
        design = self.problem.design
        axes = self.axes(trial)
        by_term = (
            sparse.kron(axes[k], sparse.eye_array(self.terms[k].levels + 1))
            for k in self.system.absorbed
        )
        unmix = sparse.block_diag(list(by_term), "csr")
        absorber: Absorber = RandomAbsorber.of(unmix @ trial.levels.inverse.T)
        return replace(
            solution,
            residual=Combination(residual.matrix, unmix @ trial.effects[:, None]),
            root=Combination(root.matrix, unmix @ for_covariance.level_root),
            null=Combination(free.null.matrix, np.zeros((design.absorbed_levels, len(free.null)))),
            absorber=absorber if design.absorbs_random else Absorber(absorber.weights),
        )

    def _in_block_columns(self, weights: Array) -> Combination:
        """Rewrite (system columns, k) weights as k combinations of the block columns."""
        combination = self._partialled.combination(*np.split(weights, [self._rank]))
        matrix = combination.matrix
        for term, columns in self.problem.design.correlated_columns.items():
            if term in self.grams.mixings:
                matrix = mixed(matrix, columns[:, :-1], self.grams.mixings[term])
        return Combination(matrix, combination.offsets)


def _penalised_columns(design: Design) -> Array:
    """Return the block columns of all the pieces that have a penalty."""
    placed = design.layout.placed
    spans = (range(first, first + piece.width) for piece, first, _ in placed if piece.penalised)
    return np.array([column for span in spans for column in span], np.intp)


def ordinary_columns(design: Design) -> Array:
    """Return the block columns that have no penalty, in the order that decides their rank."""
    return design.order[~np.isin(design.order, _penalised_columns(design))]


def ordinary_fit(problem: Problem) -> Estimate:
    """Return least squares on the terms that have no penalty.

    Where two columns were always missing together, the second's indicator is zero and not
    aliased, so that a new row which lacks only one of them has a prediction.
    """
    design = problem.design
    columns = ordinary_columns(design)
    solved = problem.solve(columns, design.layout.targets[:1], absorb=design.absorbs_constant)
    if problem.gram.count[0] <= solved.rank:
        raise DataError(
            "The ordinary terms fit every row, which leaves nothing to choose a smoothness by. Use "
            "fewer terms, or more rows."
        )
    placed = design.layout.placed
    indicators = [
        first for piece, first, _ in placed if missing.is_indicator(piece.codings[0].node)
    ]
    stays_aliased = ~np.isin(solved.aliased, indicators)
    solved = replace(
        solved,
        kept=np.append(solved.kept, solved.aliased[~stays_aliased]),
        aliased=solved.aliased[stays_aliased],
        null=solved.null.pick(np.flatnonzero(stays_aliased)),
        slack=solved.slack[stays_aliased],
    )
    return Estimate(design, solved, Sums.of(design, problem.gram, solved.ssr[0]))


def unseen_variances(estimate: Estimate, batch: Batch) -> dict[int | None, Array]:
    """Return the variance over σ² of each row's unseen effects, by their term's first piece.

    Such an effect is predicted as zero, and is as uncertain as its prior says.
    """
    design = estimate.design
    terms = {term.numbers[0]: term for term in design.random_terms}
    variances: dict[int | None, Array] = {}
    for number, prior in estimate.reml.priors.items() if estimate.reml else ():
        piece = design.pieces[number]
        if piece in design.absorbed_pieces:  # its unseen level's variance is in the covariance
            continue
        term = terms.get(number) or RandomTerm((number,), (piece,))  # or a curve for each level
        unseen = np.any([coding.codes(batch) == coding.width for coding in term.groups], axis=0)
        if unseen.any():
            columns = variables([term], batch.where(unseen))
            variances[number] = np.zeros(batch.size)
            variances[number][unseen] = np.einsum("ij,ij->j", prior @ columns, columns)
    return variances
