"""What a formula's bars need, and nobody types.

`a^b` is the category whose levels are the pairs of values that occur. One column of a basis is the
response of a first stage.
"""

import numpy as np
import pandas as pd

from lsqformula.data import dtypes
from lsqformula.formula.expression import Call, Node
from lsqformula.formula.terms import Term, register


def crossed(node: Node) -> tuple[Node, ...]:
    """The categories that an effect combines, or just itself."""
    return node.args if isinstance(node, Call) and node.function == "combinations" else (node,)


def _combinations(*columns: pd.Series) -> pd.Series:
    """Each row's tuple of values, made once for each that occurs. Missing if any value is."""
    coded = [dtypes.factorize(column, str(column.name)) for column in columns]
    complete = np.flatnonzero(np.all([each.codes >= 0 for each in coded], axis=0))
    key = np.zeros(len(complete), np.intp)
    for codes, values, _ in coded:
        key, distinct = pd.factorize(key * len(values) + codes[complete])
    example = np.empty(len(distinct), np.intp)
    example[key] = complete
    tuples = list(zip(*(values.take(codes[example]).tolist() for codes, values, _ in coded)))
    every = np.full(len(columns[0]), -1)
    every[complete] = key
    return pd.Series(
        pd.Categorical.from_codes(every, pd.Index(tuples, object, tupleize_cols=False))
    )


def _column(basis: dtypes.Array, which: int) -> dtypes.Array:
    return basis[int(which)]


register(
    Term("combinations", shown="{0}^{1}", on_series=_combinations, kind="category"),
    Term("column", shown="{0}[{1}]", compute=_column),
)
