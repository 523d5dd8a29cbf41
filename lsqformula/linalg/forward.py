"""Adding penalised terms to a fit one at a time, and judging each by leave-one-out error.

A penalised fit's hat matrix is Q'Q, for a Q with about as many rows as the fit has effective
degrees of freedom. With the earlier penalties held fixed, a new term is a small regression on
what Q leaves of its columns, and it only adds rows to Q. Single precision is enough to choose by.

Q and any set of columns are arrays of the shape (columns, rows of data), and a Gram is the matrix
of such columns' cross-products. A gain is a fall in the REML criterion, which is −2 times the
restricted log likelihood, and edf means effective degrees of freedom.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from lsqformula import parallel
from lsqformula.linalg import reml
from lsqformula.linalg.precise import Array
from lsqformula.parallel import cached_property

# A row of Q with less than this many degrees of freedom is dropped.
LIVE = 0.1
# Errors count linearly beyond this many times the residuals' RMS, so no outlier decides.
HUBER = 2.5
# A row that all but fixes its own fit has a leave-one-out error of little but rounding.
LEAST_ROOM = 0.05
# This share of each column's squares covers the rounding of single precision.
_JITTER = 1e-5
# The prior variances that screening tries, as multiples of the best-known column's error variance.
_VARIANCES = np.geomspace(0.03, 3_000, 8)
_ROWS_A_THREAD, _THREADED = 2_500, 50_000_000


class Addition(NamedTuple):
    """What adding a term would do."""

    saving: float  # the share of the leave-one-out loss that it removes
    z: float  # that saving over its standard error
    edf: float
    fit: "PenalisedFit"


class Extension(NamedTuple):
    """A new term's part in a fit, once REML has chosen its penalties."""

    rows: Array  # those that it adds to Q
    overlap: Array  # each is the term's own columns, less these multiples of the earlier rows
    fitted: Array  # what it takes from the residuals
    solution: reml.RemlFit


@dataclass(frozen=True)
class PenalisedFit:
    """A penalised fit on some rows. Its residuals and Q are multiplied by `root_weights`."""

    residuals: Array  # in units of their spread, so that single precision holds any response
    basis: Array  # Q
    leverage: Array
    root_weights: Array
    squares: float  # of the residuals, plus the penalty
    unit: float  # the variance that the residuals were divided by

    @property
    def dispersion(self) -> float | None:
        """The variance of `residuals`, if it is not to be estimated again with each term."""
        return None

    @property
    def limit(self) -> float:
        """The size of error beyond which Huber's loss is linear."""
        return HUBER * float(np.sqrt(np.mean(self.residuals**2)))

    @property
    def errors(self) -> Array:
        """Each row's residual in the fit that leaves it out."""
        return self.residuals / np.maximum(1 - self.leverage, LEAST_ROOM)

    @property
    def misses(self) -> Array:
        """Those errors in the units of the response, times the root of the user's weights."""
        return self.errors * np.sqrt(self.unit)

    @property
    def misses_in_fit(self) -> Array:
        """The same as `misses`, for the fit that has every row."""
        return self.residuals * np.sqrt(self.unit)

    @property
    def criterion(self) -> float:
        """n·log of the leave-one-out squared error, which is on the scale of a gain."""
        squares = self.unit * np.mean(self.errors**2)
        return len(self.residuals) * float(np.log(squares or np.finfo(float).tiny))

    def _losses(self, limit: float) -> Array:
        """Return Huber's loss of each leave-one-out error e: e², or 2·limit·|e| − limit²."""
        errors = self.errors
        clipped = errors.clip(-limit, limit)
        return clipped * (2 * errors - clipped)

    def adding(self, columns: Array, patterns: Array, least_gain: float) -> Addition | None:
        """Return what adding a term would do, or None if it gains no more than `least_gain`.

        `columns` has a row for each of its columns, and `patterns` the diagonal of each of its
        penalties, whose weights REML chooses. The Gram for that is of what Q leaves of the columns.
        """
        columns = columns * self.root_weights
        overlaps = crossed(columns, self.basis)
        along = columns @ self.residuals.astype(np.float32)
        gram = crossed(columns, columns)
        cross = np.empty((len(columns) + 1,) * 2)
        cross[:-1, :-1] = gram - overlaps @ overlaps.T + np.diag(_JITTER * gram.diagonal())
        cross[-1, :-1] = cross[:-1, -1] = along
        cross[-1, -1] = squares = self.squares
        df = len(self.residuals) - 1
        system = reml.MixedSystem(cross, patterns, df, dispersion=self.dispersion)
        chosen = reml.choose(system, rough=True)
        before = df * np.log(squares) if self.dispersion is None else squares / self.dispersion
        if not before - chosen.criterion > least_gain:
            return None
        live = chosen.root[:, chosen.live(LIVE)]
        mixes = np.column_stack([chosen.theta, live]).T.astype(np.float32)
        overlap = mixes @ overlaps
        fitted, added = np.split(combined(mixes, columns) - combined(overlap, self.basis), [1])
        after = self.extended(Extension(added, overlap[1:], fitted[0], chosen))
        return Addition(*self.saving_by(after), chosen.edf.sum(), after)

    def saving_by(self, other: "PenalisedFit") -> tuple[float, float]:
        """Return the share of the leave-one-out loss that another fit saves, and its z score."""
        ratio = self.unit / other.unit
        losses = self._losses(self.limit)
        saved = losses - other._losses(self.limit * ratio**0.5) / ratio
        return saved.sum() / losses.sum(), z_score(saved)

    def extended(self, term: Extension) -> "PenalisedFit":
        """Return the fit that has a further term."""
        return replace(
            self,
            residuals=self.residuals - term.fitted,
            basis=np.concatenate([self.basis, term.rows]),
            leverage=self.leverage + np.einsum("ij,ij->j", term.rows, term.rows),
            squares=term.solution.squares,
        )

    @cached_property
    def _robust_residuals(self) -> Array:
        """The residuals, clipped and standardised."""
        clipped = self.residuals.clip(-self.limit, self.limit)
        along = self.root_weights / np.linalg.norm(self.root_weights)  # the constant's direction
        centred = clipped - along * (along @ clipped)
        return (centred / (centred.std() or 1.0)).astype(np.float32)

    @cached_property
    def _weights(self) -> Array:
        """The weights, with a mean of 1."""
        weights = self.root_weights.astype(float) ** 2
        return (weights / weights.mean()).astype(np.float32)

    def centred(self, columns: Array) -> Array:
        """Return some columns less their weighted means."""
        return columns - (columns @ self._weights / len(self._weights))[:, None]

    def screen_levels(self, codes: Array) -> float:
        """Estimate the gain of a random effect for each level, given the rows' level codes."""
        squares = np.bincount(codes, self._robust_residuals * np.sqrt(self._weights)) ** 2
        counts = np.bincount(codes, self._weights)
        return max(_gain(squares, counts, multiple / counts.max()).sum() for multiple in _VARIANCES)

    def screen(self, left: list[Array], right: list[Array]) -> Array:
        """Estimate the gain of the interaction of each `left` set of columns with each `right` one.

        Each product is scored as if it were orthogonal to all else, which takes two matrix
        products for all the pairs. The result is (left sets, right sets).
        """
        residuals = self._robust_residuals
        lefts, rights = np.concatenate(left), np.concatenate(right)
        squares = (lefts * (residuals * np.sqrt(self._weights)) @ rights.T).astype(float) ** 2
        # Halfway to the variance that allows for unequal errors, which is too noisy by itself.
        variances = (lefts**2 * (self._weights * (1 + residuals**2) / 2) @ (rights**2).T).astype(
            float
        )
        heights, widths = [len(columns) for columns in left], [len(columns) for columns in right]

        def by_pair(operation: np.ufunc, values: Array) -> Array:
            """Reduce a value for each pair of columns to one for each pair of sets."""
            values = operation.reduceat(values, np.cumsum([0, *heights[:-1]]), axis=0)
            return operation.reduceat(values, np.cumsum([0, *widths[:-1]]), axis=1)

        largest = by_pair(np.maximum, variances).repeat(heights, axis=0).repeat(widths, axis=1)
        priors = (multiple / np.where(largest > 0, largest, 1.0) for multiple in _VARIANCES)
        gains = (_gain(squares, variances, prior) for prior in priors)
        return np.max([by_pair(np.add, gain) for gain in gains], axis=0)


def crossed(left: Array, right: Array) -> Array:
    """Return the cross-products of two sets of columns, `left @ right.T`, in threads."""
    parts = _spans(left.size * len(right), left.shape[1])
    return parallel.map_reduce(lambda rows: left[:, rows] @ right[:, rows].T, parts, np.add)


def combined(weights: Array, columns: Array) -> Array:
    """Return weighted sums of some columns, `weights @ columns`, in threads."""
    out = np.empty((len(weights), columns.shape[1]), np.result_type(weights, columns))
    parts = _spans(len(weights) * columns.size, columns.shape[1])
    parallel.each(lambda rows: np.matmul(weights, columns[:, rows], out=out[:, rows]), parts)
    return out


def _spans(multiplications: int, rows: int) -> list[slice]:
    """Cut the rows of data among threads, if there is enough work to pay for starting them."""
    return parallel.slices(rows, _ROWS_A_THREAD if multiplications > _THREADED else rows)


def z_score(savings: Array) -> float:
    """Return the sum of the rows' savings over its standard error."""
    spread = savings.std() * np.sqrt(len(savings))
    return float(savings.sum() / spread) if spread else 0.0


def _gain(squares: Array, variances: Array, prior: Array) -> Array:
    """Return the gain of one column whose coefficient has the prior variance τ.

    If its product with the residuals is u, with variance v, that is u²τ/(1 + τv) − log(1 + τv).
    """
    return squares * prior / (1 + prior * variances) - np.log1p(prior * variances)
