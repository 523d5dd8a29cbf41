"""Which factors of each term drop a column, so that no term repeats what earlier ones span.

This is formulaic's rank reduction. A factor that spans the intercept is the constant plus its
reduced columns, so a term is a sum of products of reduced factors.
"""

from functools import lru_cache
from itertools import product

from lsqformula.formula.parse import Product

Scoped = tuple[tuple[int, bool], ...]  # factors, and whether each drops a column


@lru_cache(maxsize=256)
def scopes_of(terms: tuple[Product, ...], spanning: frozenset[int]) -> list[list[Scoped]]:
    """For each term, its products that are new. The `spanning` factors span the intercept."""
    seen: set[frozenset[int]] = set()
    scopes = []
    for term in terms:
        products = _products(term.factors, spanning)
        fresh = [part for key, part in products.items() if key not in seen]
        seen.update(products)
        scopes.append(_rejoin(fresh) if len(fresh) > 1 else fresh)
    return scopes


@lru_cache(maxsize=1_024)
def _products(factors: tuple[int, ...], spanning: frozenset[int]) -> dict[frozenset[int], Scoped]:
    """A term as a sum of products: each spanning factor is the constant, or reduced."""
    choices = product(*((i, None) if i in spanning else (i,) for i in factors))
    parts = ([i for i in chosen if i is not None] for chosen in choices)
    return {frozenset(part): tuple((i, i in spanning) for i in part) for part in parts}


def _rejoin(parts: list[Scoped]) -> list[Scoped]:
    """Where both a product and that product times a reduced factor are kept, code it in full."""
    kept: list[Scoped] = []
    for part in sorted(parts, key=len):
        for other in kept:
            if len(other) + 1 == len(part) and len(extra := set(part) - set(other)) == 1:
                factor, reduced = extra.pop()
                if reduced:
                    joined = tuple((i, r and i != factor) for i, r in part)
                    kept = _rejoin([*(k for k in kept if k is not other), joined])
                    break
        else:
            kept.append(part)
    return kept
