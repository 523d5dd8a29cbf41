"""Anderson and Rubin's (1949) test and interval, which hold however weak the instruments are.

If the endogenous column d has the coefficient β, the instruments explain nothing of y − β·d. So the
test of β is the Wald test of the instruments in that regression, under the fit's own kind of
covariance. The interval holds every β that the test does not reject.
"""

from dataclasses import dataclass

import numpy as np
import scipy  # loads scipy.special on first use

from lsqformula.linalg.precise import Array


def strong_from(instruments: int, endogenous: int = 1) -> int:
    """Return the first-stage F from which t is trusted.

    The usual 10 lets a 5% test reject 15% of the time with five instruments. The bias of two-stage
    least squares grows with their number, and so does this bound. With several endogenous columns
    no other test takes over, so it is as low as keeps that share under 8%.
    """
    return max(50 if endogenous == 1 else 20, 12 * instruments)


@dataclass(frozen=True, eq=False)
class AndersonRubin:
    """The instruments' part of the reduced form, on their orthonormal coordinates."""

    position: int  # of the endogenous column, among the coefficients
    of_response: Array
    of_endogenous: Array
    meats: Array  # the covariance for y − β·d is meats[0] + β·meats[1] + β²·meats[2]
    factor: float  # by which Wald's F is multiplied
    df: float  # of its denominator

    def fvalue(self, beta: float) -> float:
        """Return the F statistic for a value of the coefficient, or NaN if there is none."""
        gaps = self.of_response - beta * self.of_endogenous
        meat = self.meats[0] + beta * (self.meats[1] + beta * self.meats[2])
        if not (np.isfinite(meat).all() and self.df > 0):
            return np.nan
        values, vectors = np.linalg.eigh(meat)
        if values[0] <= 1e-13 * values[-1]:
            return np.nan
        return float(self.factor * np.mean((gaps @ vectors) ** 2 / values))

    def pvalue(self, beta: float = 0.0) -> float:
        return float(scipy.special.fdtrc(len(self.of_response), self.df, self.fvalue(beta)))

    def confidence_set(self, alpha: float) -> list[tuple[float, float]]:
        """Return the stretches of β that the test does not reject, which may be unbounded or none.

        F equals its critical value where c·M(β) − g(β)·g(β)ᵀ is singular, for the covariance M, the
        gaps g and a constant c. That is a quadratic eigenvalue problem in β.
        """
        if np.isnan(self.pvalue()):
            return []
        y, d, meats = self.of_response, self.of_endogenous, self.meats
        count = len(y)
        c = scipy.special.fdtri(count, self.df, 1 - alpha) * count / self.factor
        size = np.trace(meats[0])
        unit = np.sqrt(size / np.trace(meats[2]))  # of β, which balances the three matrices
        constant = (c * meats[0] - np.outer(y, y)) / size
        linear = (c * meats[1] + np.outer(y, d) + np.outer(d, y)) * unit / size
        square = (c * meats[2] - np.outer(d, d)) * unit**2 / size
        one, zero = np.eye(count), np.zeros((count, count))
        roots = scipy.linalg.eigvals(
            np.block([[zero, one], [-constant, -linear]]), np.block([[one, zero], [zero, square]])
        )
        ends = unit * np.unique(roots[np.isfinite(roots) & (roots.imag == 0)].real)
        far = 2 * np.abs(ends).max(initial=unit)
        knots = np.concatenate([[-far], ends, [far]])
        accepted = [self.pvalue(beta) >= alpha for beta in (knots[1:] + knots[:-1]) / 2]
        knots[[0, -1]] = -np.inf, np.inf
        changes = knots[np.diff(accepted, prepend=False, append=False)].tolist()
        return list(zip(changes[::2], changes[1::2]))

    def interval(self, alpha: float) -> tuple[float, float]:
        """Return the least interval that holds the confidence set, or NaN if that is empty."""
        stretches = self.confidence_set(alpha)
        return (stretches[0][0], stretches[-1][1]) if stretches else (np.nan, np.nan)


def with_pvalue(test: AndersonRubin | None, pvalues: Array) -> Array:
    """Put the test's p-value, if there is a test, in place of the one that t gave."""
    if test is not None and not np.isnan(pvalues[test.position]):
        pvalues[test.position] = test.pvalue()
    return pvalues
