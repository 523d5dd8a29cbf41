"""The strength of a first stage under the fit's own covariance, and the remedy if it is weak.

d is the one endogenous column, and y the response. The coordinates of a fit are orthonormal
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
    """The regressions of one endogenous column d, and of y, on all the exogenous ones."""

    position: int  # of d, among the coefficients
    estimate: Estimate  # whose last coordinates are the instruments', beyond the exogenous columns
    explained: Array  # the values of those coordinates, with a column for d and one for y
    residuals: Combination  # of d and of y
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
    """
    if asked.kind == "bootstrap":  # which is itself unsound with weak instruments
        asked = StandardErrors("cluster", asked.ways) if asked.ways else StandardErrors("HC1")
    d, y = form.explained.T
    estimate = form.estimate
    residual_df = estimate.sums.rows - estimate.parameters
    bound = strong_from(len(d))
    if residual_df <= 0:
        return of_fit
    is_clear = np.mean(d**2) * residual_df > _BEYOND_DOUBT * bound * form.products[0, 0]
    if is_clear and asked.kind.startswith(("nonrobust", "HC")):
        return of_fit
    loadings = np.eye(estimate.coordinates)[-len(d) :]

    def meat_of(covariance: Covariance) -> Array:
        return covariance.meat.weighted(loadings) @ loadings.T

    first = form.covariance(problem, asked, np.array([1.0, 0.0]))
    of_d = meat_of(first)
    if np.isnan(first.variances(estimate, loadings, lone_share=first.lone_share or 0.0)).any():
        # The instruments have no errors, as if each is a cluster. Only the classical F is left.
        if np.mean(d**2) * residual_df >= bound * form.products[0, 0]:
            return of_fit
        meats = np.full((3, len(d), len(d)), np.nan)
        return replace(of_fit, anderson_rubin=AndersonRubin(form.position, y, d, meats, 1.0, 0.0))
    of_fit = replace(of_fit, effective_f=float(d @ d / np.trace(of_d)))
    if d @ d >= bound * np.trace(of_d):
        return of_fit

    # The meat is a quadratic in the mixture, so one more mixture gives its cross term.
    of_y = meat_of(form.covariance(problem, asked, np.array([0.0, 1.0])))
    unit = np.sqrt(np.trace(of_y) / np.trace(of_d)) or 1.0
    of_both = meat_of(form.covariance(problem, asked, np.array([-unit, 1.0])))
    meats = np.stack([of_y, (of_both - of_y) / unit - unit * of_d, of_d])
    factor, df = degrees.of_joint_test(estimate, first, loadings, len(d))
    return replace(of_fit, anderson_rubin=AndersonRubin(form.position, y, d, meats, factor, df))
