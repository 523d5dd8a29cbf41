"""Means over the distribution of random effects, which a link makes differ from those at 0.

A row's random part is normal, with the variance v = zᵀΣz for the variables z that its effects
multiply. So its mean response in the population of groups is E[μ(η + √v·u)] for a standard normal
u, which Gauss-Hermite quadrature finds. Under a log link that is exp(η + v/2).

Σ is itself estimated. Its error is split into independent parts of variance 1, and everything is
found again with Σ moved a small step along each. Arrays have those *variants* on their first axis,
after the fitted Σ. The differences give the delta method's loadings.
"""

from collections.abc import Callable, Collection
from typing import NamedTuple

import numpy as np

from lsqformula.formula.evaluate import Batch
from lsqformula.formula.fill import variables
from lsqformula.formula.random_terms import RandomTerm
from lsqformula.linalg.precise import Array
from lsqformula.results.mean_rows import stays_at_zero
from lsqformula.results.model import Model

STEP = 1e-4  # in standard errors of Σ
_NODES = 32


class Population(NamedTuple):
    """The random terms that a mean is taken over. There may be none."""

    terms: tuple[RandomTerm, ...] = ()
    covariances: tuple[Array, ...] = ()  # for each term: (variants, variables, variables)

    @classmethod
    def of(cls, model: Model, named: Collection[str]) -> "Population":
        """Take the terms whose groups the caller has not `named`."""
        reml = model.estimate.reml
        all_terms = model.estimate.design.random_terms
        terms = tuple(term for term in all_terms if stays_at_zero(term.pieces[0], named))
        if reml is None or not terms:
            return cls()
        sigma2 = model.require_variances("A mean over random effects")
        return cls(terms, tuple(sigma2 * _variants(model, term.numbers[0]) for term in terms))

    @property
    def variant_count(self) -> int:
        return len(self.covariances[0]) if self.terms else 1

    def variances(self, batch: Batch) -> Array:
        """Return v, with the axes (variants, rows)."""
        total = np.zeros((1, batch.size))
        for term, covariances in zip(self.terms, self.covariances):
            z = variables([term], batch)
            total = total + (covariances @ z * z).sum(axis=1)
        return total

    def expected(self, function: Callable[[Array], Array], eta: Array, variances: Array) -> Array:
        """Return E[f(η + √v·u)], with the axes of the `variances`."""
        nodes, weights = np.polynomial.hermite_e.hermegauss(_NODES if self.terms else 1)
        deviations = np.sqrt(np.maximum(variances, 0))
        terms = (w * function(eta + u * deviations) for u, w in zip(nodes, weights / weights.sum()))
        return sum(terms, np.zeros(()))


def _variants(model: Model, piece: int) -> Array:
    """Return a term's Σ over σ², and then the same after a step along each part of its error."""
    reml = model.estimate.reml
    assert reml is not None
    prior, components = reml.priors[piece], reml.components
    if components is None:
        return prior[None]
    slopes = np.multiply.outer(components.drifts, prior)  # ∂Σ/∂φ, for each parameter φ
    for k in np.flatnonzero(np.equal(components.pieces, piece)):
        product = np.outer(*(components.pairs[k] @ prior))
        slopes[k] -= components.weights[k] * (product + product.T) / 2
    # The information is that of −2·log-likelihood, so φ's covariance is twice its inverse.
    values, vectors = np.linalg.eigh(2 * components.inverse)
    moves = np.tensordot((vectors * np.sqrt(np.maximum(values, 0))).T, slopes, 1)
    return np.concatenate([prior[None], prior + STEP * moves])
