"""What a formula's bars need, and nobody types.

`a^b` is the category whose levels are the pairs of values that occur. One column of a basis is the
response of a first stage.
"""

import numpy as np
import pandas as pd

from lsqformula.data import dtypes
from lsqformula.formula.expression import Call, Node
from lsqformula.formula.terms import Term, register
from lsqformula.formula.terms.categories import Seen


def crossed(node: Node) -> tuple[Node, ...]:
    """The categories that an effect combines, or just itself."""
    return node.args if isinstance(node, Call) and node.function == "combinations" else (node,)


def _combinations(*columns: pd.Series) -> pd.Series:
    """Each row's tuple of values, made once for each that occurs. Missing if any value is.

    The tuples are sorted, so that the order of the rows does not decide which comes first.
    """
    coded = [dtypes.factorize(column, str(column.name)) for column in columns]
    complete = np.flatnonzero(np.all([each.codes >= 0 for each in coded], axis=0))
    key = np.zeros(len(complete), np.intp)
    for codes, values, _ in coded:
        key, distinct = pd.factorize(key * len(values) + codes[complete])
    example = np.empty(len(distinct), np.intp)
    example[key] = complete
    order = np.lexsort([_ranks(each)[each.codes[example]] for each in reversed(coded)])
    example, key = example[order], order.argsort()[key]
    tuples = list(zip(*(values.take(codes[example]).tolist() for codes, values, _ in coded)))
    every = np.full(len(columns[0]), -1)
    every[complete] = key
    return pd.Series(
        pd.Categorical.from_codes(every, pd.Index(tuples, object, tupleize_cols=False))
    )


def _ranks(coded: dtypes.Coded) -> dtypes.Array:
    """The place of each value in the order that it would have as a level."""
    _, values, in_order = coded
    seen = Seen(values, order=values if in_order else None, rows=0, undefined=0)
    return seen.levels().get_indexer(values)


def _column(basis: dtypes.Array, which: int) -> dtypes.Array:
    return basis[int(which)]


register(
    Term("combinations", shown="^", on_series=_combinations, kind="category"),
    Term("column", shown="{0}[{1}]", compute=_column),
)
