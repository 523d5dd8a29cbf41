"""Rank reduction: which categories of a term are coded in full, as formulaic decides it.

The indicators of a category sum to the constant: they "span the intercept". In `1 + g + g:x`, g
must lose a column in its main effect, but keeps them all in `g:x` because x is not a term.

formulaic's materializer makes that choice as it builds a model matrix. We have it build one row of
a small formula for each term, and read the choice from the model's specification. Only the term's
categories matter, and which of them earlier terms have already covered. So even a formula of
thousands of terms asks only a few distinct questions.
"""

from collections import defaultdict
from functools import lru_cache

import formulaic
import pandas as pd
from formulaic.parser.types import Factor, Term

from lsqformula.formula.operators import Product

# A product of factors: the position of each, and whether it is reduced by one column.
Scoped = tuple[tuple[int, bool], ...]


@lru_cache(maxsize=256)
def scopes(terms: tuple[Product, ...], spanning: frozenset[int]) -> list[list[Scoped]]:
    """Return, for each term, the products that span what it adds to the terms before it.

    `spanning` holds the positions of the factors that span the intercept. The others are called
    numeric here. Two terms can overlap only if their numeric factors are the same.
    """
    # By numeric factors, then by category: the categories of each earlier term that holds it.
    earlier: dict[frozenset[int], dict[int, list[set[int]]]] = {}
    by_term = []
    for term in terms:
        categories = [i for i in term.factors if i in spanning]
        numeric = frozenset(term.factors) - spanning
        covered: set[tuple[int, ...]] = {()} if numeric in earlier else set()
        holding = earlier.setdefault(numeric, defaultdict(list))
        for category in categories:
            for other in holding[category]:
                covered.add(tuple(k for k, i in enumerate(categories) if i in other))
            holding[category].append(set(categories))
        products = []
        for flags in _ask_materializer(len(categories), frozenset(covered)):
            reduced = dict.fromkeys(numeric, False) | {categories[k]: flag for k, flag in flags}
            products.append(tuple((i, reduced[i]) for i in term.factors if i in reduced))
        by_term.append(products)
    return by_term


@lru_cache(maxsize=1_024)
def _ask_materializer(count: int, covered: frozenset[tuple[int, ...]]) -> list[Scoped]:
    """Return how formulaic codes the interaction of the categories 0, 1, ..., `count` - 1.

    `covered` holds the interactions among them that come before it. The empty one is the intercept.
    """
    two_levels = pd.Categorical.from_codes([0], ["a", "b"])
    row = pd.DataFrame({f"g{k}": two_levels for k in range(count)}, index=[0])
    terms = (  # which formulaic sorts by degree
        Term([Factor(f"g{k}") for k in categories] or [Factor("1", eval_method="literal")])
        for categories in (*covered, range(count))
    )
    matrix = formulaic.SimpleFormula(terms).get_model_matrix(row, output="numpy")
    return [
        tuple((int(part.factor.expr[1:]), part.reduced) for part in scoped.factors)
        for scoped in matrix.model_spec.structure[-1].scoped_terms
    ]
