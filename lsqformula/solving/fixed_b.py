"""Fixed-b critical values for Bartlett's kernel, expressed as degrees of freedom.

A Newey-West or Driscoll-Kraay variance whose bandwidth is a share b of the series is both noisy and
too small, so its t and F have heavier tails than the usual ones (Kiefer and Vogelsang 2005). The
standard errors stay as they are. The tests take the degrees of freedom at which Student's t, or F,
has the fixed-b critical value at 5%.

Fixed-b theory takes the lags to be enough for the series. Where they are not, the variance is too
small by a further factor, which `persistence` estimates, and the critical value allows for that.
"""

from typing import Any, NamedTuple

import numpy as np
import scipy  # loads scipy.special on first use

# Kiefer and Vogelsang's cubic in b for the 97.5% point of t, from the highest power down.
_CUBIC = -0.5324, 0.4160, 2.9694, 1.959963984540054
# The autocorrelations that `persistence` chooses among. Nearer to 1 its factor has no bound.
_CORRELATIONS = np.linspace(0, 0.9, 181)


class FixedB(NamedTuple):
    """What sets the critical values of one fit, or with arrays of many."""

    b: Any
    shortfall: Any = 1.0  # the factor by which the variance is too small, apart from b's effect

    @classmethod
    def of(cls, lags: int, length: Any, shortfall: Any = 1.0) -> "FixedB":
        """Return the rule for so many lags of a series of this length.

        The bandwidth is lags + 1. Two more allow for the leverage of a normal regressor, whose
        fourth moment of 3 adds as much bias to a short series' variance as two lags do.
        """
        b = np.minimum((lags + 3) / length, 1.0)
        return cls(b if b.ndim else float(b), shortfall)

    def df(self, statements: int = 1) -> Any:
        """Return the denominator degrees of freedom for a test of so many statements.

        Several statements take Sun's (2014) approximation, in which F/κ has the F distribution on
        3/(2b) degrees of freedom.
        """
        b = self.b
        if statements == 1:
            critical = np.polyval(_CUBIC, b) ** 2
        else:
            bias = np.minimum(b * (1 + 2 / 3 * (statements - 1)), 50.0)
            kappa = (np.exp(bias) + 1 + bias) / 2
            critical = kappa * scipy.special.fdtri(statements, max(1.5 / b, statements), 0.95)
        return scipy.special.fdtridfd(statements, 0.95, critical * self.shortfall)


def persistence(lags: int, length: Any, coefficients: Any, ratio: Any) -> Any:
    """Return the factor by which a Bartlett variance is too small, if the scores are AR(1).

    `ratio` is that variance over the one with no lags, each summed over the orthonormal
    coordinates. With autocorrelation ρ and the bandwidth M = lags + 1,

        the true ratio is       λ = (1 + ρ)/(1 − ρ),
        the kernel's is         λ − 2ρ(1 − ρᴹ)/(M(1 − ρ)²),

    and estimating the mean shrinks the second by 1 − b + b²/3, for b = M/`length`. That gives ρ,
    and the factor is the first over the second. The series is also worth only n/λ independent
    rows, so its k `coefficients` cost n/(n − kλ) in place of n/(n − k).
    """
    if not lags:
        return 1.0
    bandwidth = lags + 1
    rho = _CORRELATIONS
    true = (1 + rho) / (1 - rho)
    of_kernel = true - 2 * rho * (1 - rho**bandwidth) / (bandwidth * (1 - rho) ** 2)
    b = np.minimum(bandwidth / length, 1.0)
    observed = np.nan_to_num(ratio) / (1 - b + b**2 / 3)
    left = np.maximum(length - coefficients, 1)
    further_cost = coefficients * (np.interp(observed, of_kernel, true) - 1)
    factor = np.interp(observed, of_kernel, true / of_kernel)
    factor = factor / (1 - np.minimum(further_cost / left, 0.5))
    return factor if factor.ndim else float(factor)
