"""The strength of a first stage under the fit's own covariance, and the remedy if it is weak.

d is an endogenous column, and y the response. The coordinates of a fit are orthonormal
combinations of its columns, in which XᵀWX is the identity. The meat is the covariance of those
coordinates, and loadings are weights on them.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from lsqformula.linalg.block import Combination
from lsqformula.linalg.precise import Array
from lsqformula.solving import degrees, sandwich
from lsqformula.solving.anderson_rubin import AndersonRubin, strong_from
from lsqformula.solving.covariance import Covariance, StandardErrors
from lsqformula.solving.estimate import Estimate
from lsqformula.solving.problem import Problem

# Unequal variances alone do not make a first stage weak whose classical F is this many times the
# bound, so the pass that would measure them is saved.
_BEYOND_DOUBT = 1_000


class ReducedForm(NamedTuple):
    """The regressions of the endogenous columns, and of y, on all the exogenous ones."""

    position: int  # of the first endogenous column, among the coefficients
    estimate: Estimate  # whose last coordinates are the instruments', beyond the exogenous columns
    explained: Array  # the values of those coordinates, with a column for each d and one for y
    residuals: Combination  # of each d and of y
    products: Array  # of those residuals

    def covariance(self, problem: Problem, asked: StandardErrors, mixture: Array) -> Covariance:
        """Return the covariance of the regression of a mixture of d and y."""
        ssr = float(mixture @ self.products @ mixture)
        estimate = replace(
            self.estimate,
            regression=self.estimate.regression.with_residual(
                self.residuals.mixed(mixture[:, None])
            ),
            sums=self.estimate.sums._replace(ssr=ssr),
        )
        return sandwich.robust(problem, estimate, asked, Covariance.classical(estimate), estimate)


def with_strength(
    problem: Problem, form: ReducedForm, asked: StandardErrors, of_fit: Covariance
) -> Covariance:
    """Add to a fit's covariance its effective F, and Anderson and Rubin's test if that is small.

    Montiel Olea and Pflueger's (2013) effective F is ‖π‖²/tr Cov(π), for the first stage's
    coefficients π on orthonormal instruments. Under classical errors it is the usual F.

    Several endogenous columns are as weak as their weakest canonical mixture, which under classical
    errors is Cragg and Donald's (1993) criterion. As in a conditional F, each further column uses
    up one instrument. Anderson and Rubin's test of one coefficient does not serve there.
    """
    if asked.kind == "bootstrap":  # which is itself unsound with weak instruments
        asked = StandardErrors("cluster", asked.ways) if asked.ways else StandardErrors("HC1")
    explained = form.explained[:, :-1]
    count, width = explained.shape
    spare = count - width + 1
    estimate = form.estimate
    residual_df = estimate.sums.rows - estimate.parameters
    bound = strong_from(spare, width)
    if residual_df <= 0:
        return of_fit
    loadings = np.eye(estimate.coordinates)[-count:]

    def meat_of(covariance: Covariance) -> Array:
        return covariance.meat.weighted(loadings) @ loadings.T

    strengths = []
    has_errors = True
    for mixture in _canonical_mixtures(form):
        squares = np.sum((form.explained @ mixture) ** 2) * count / spare
        classical = count * (mixture @ form.products @ mixture) / residual_df
        is_clear = squares > _BEYOND_DOUBT * bound * classical
        if is_clear and asked.kind.startswith(("nonrobust", "HC")):
            continue
        first = form.covariance(problem, asked, mixture)
        variances = first.variances(estimate, loadings, lone_share=first.lone_share or 0.0)
        # The instruments may have no errors, as if each is a cluster. Then the classical F serves.
        has_errors = not np.isnan(variances).any()
        noise = np.trace(meat_of(first)) if has_errors else classical
        strengths.append(float(squares / noise) if noise > 0 else np.inf)
    strength = min(strengths, default=np.inf)
    if strengths and (has_errors or width > 1):
        of_fit = replace(of_fit, effective_f=strength)
    if strength >= bound:
        return of_fit
    of_fit = replace(of_fit, weak=True)
    if width > 1:
        return of_fit

    d, y = form.explained.T
    if not has_errors:
        meats = np.full((3, count, count), np.nan)
        return replace(of_fit, anderson_rubin=AndersonRubin(form.position, y, d, meats, 1.0, 0.0))
    # The meat is a quadratic in the mixture, so one more mixture gives its cross term.
    of_d = meat_of(first)
    of_y = meat_of(form.covariance(problem, asked, np.array([0.0, 1.0])))
    unit = np.sqrt(np.trace(of_y) / np.trace(of_d)) or 1.0
    of_both = meat_of(form.covariance(problem, asked, np.array([-unit, 1.0])))
    meats = np.stack([of_y, (of_both - of_y) / unit - unit * of_d, of_d])
    factor, df = degrees.of_joint_test(estimate, first, loadings, count)
    return replace(of_fit, anderson_rubin=AndersonRubin(form.position, y, d, meats, factor, df))


def _canonical_mixtures(form: ReducedForm) -> Array:
    """Return rows of weights on the endogenous columns, and 0 on y, with uncorrelated first stages.

    The classical F of every other mixture lies between theirs. A single column has the weight 1.
    """
    explained, left = form.explained[:, :-1], form.products[:-1, :-1]
    inverse = np.linalg.inv(np.linalg.qr(explained, mode="r"))
    mixtures = (inverse @ np.linalg.eigh(inverse.T @ left @ inverse)[1]).T
    largest = np.take_along_axis(mixtures, np.abs(mixtures).argmax(axis=1)[:, None], axis=1)
    return np.pad(mixtures / largest, [(0, 0), (0, 1)])
