"""What the error in absorbed effects adds to a robust variance, under a family.

A slope or difference on the response's scale depends on the effects α after `|` through some
weights g. Given the other coefficients, gᵀα moves with a row's score by dᵀ(DᵀWD)⁻g, where d holds
the row's indicators and D all of them. That is one more coordinate of the fit, for the sandwich.

The coordinates of a fit are combinations of its columns, and its `root` holds them. The meat is
their covariance.
"""

from dataclasses import replace

import numpy as np

from lsqformula.linalg.absorb import Absorber
from lsqformula.linalg.block import Combination
from lsqformula.linalg.precise import Array
from lsqformula.solving import effects, meats, sandwich, working
from lsqformula.solving.covariance import Covariance, StandardErrors
from lsqformula.solving.estimate import Estimate
from lsqformula.solving.problem import Problem


def solved(absorber: Absorber, mixtures: Array) -> Array:
    """Return (DᵀWD)⁻g for each column g of `mixtures`, which has a row for each level."""
    # The diagonal of the matrix that `project` is given sets the accuracy that it seeks.
    sizes = np.diag(np.einsum("ij,ij->j", mixtures, absorber.effects(mixtures)))
    return absorber.project(sizes, mixtures)


def meat(problem: Problem, estimate: Estimate, asked: StandardErrors, mixtures: Array) -> Array:
    """Return the meat of the fit's coordinates and of each mixture, less the coordinates' own part.

    It is HC1 or CR1, since the corrections for leverage need orthonormal coordinates. The scores of
    a level sum to zero, so clusters that hold whole levels cannot see its error. Then the rows
    count as independent, for this part alone.
    """
    regression, family = estimate.regression, estimate.family
    assert family is not None and regression.absorber is not None
    on_columns = np.zeros((len(regression.root.matrix), mixtures.shape[1]))
    root = regression.root.beside(Combination(on_columns, -solved(regression.absorber, mixtures)))
    linear = replace(estimate, sums=estimate.linear_sums, loss=None)
    widened = replace(linear, regression=replace(regression, root=root))
    is_nested = False
    if asked.kind == "cluster":
        asked = asked._replace(correction="CR1")
        ways = meats.learn_clusters(problem.rows, asked)
        is_nested = bool(effects.nested_in(estimate.design.effects, ways, problem.rows))
    if is_nested or asked.kind not in ("cluster", "HC0", "HAC", "DK"):
        asked = StandardErrors("HC1")
    rows = working.pseudo_data(problem, estimate, family)
    inner = sandwich.robust(rows, widened, asked, Covariance.classical(widened)).meat.inner
    own = estimate.coordinates
    inner[:own, :own] = 0.0
    if is_nested:  # the two parts then come from different sandwiches
        inner[:own] = inner[:, :own] = 0.0
    return inner
