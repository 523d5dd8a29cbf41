"""`auto(monotone=)`: columns in which the whole prediction may only rise, or only fall.

Such a column enters as one monotone curve, and in no other term. Every link rises, so the
prediction then follows that curve.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from lsqformula.errors import OptionError, nearest, one_of
from lsqformula.fitting.auto.inputs import Input
from lsqformula.formula.expression import Column, Node, column_names
from lsqformula.formula.formula import Formula


def read(given: object, offer: Formula, offered: Sequence[tuple[str, Node]]) -> dict[str, str]:
    """Check `monotone=` against the formula that lists the columns to consider."""
    if given is None:
        return {}
    if not isinstance(given, Mapping):
        raise OptionError("monotone= takes a dict, such as {'income': 'increasing'}.")
    columns = [node.name for _, node in offered if isinstance(node, Column)]
    terms = [[offer.factors[i].node for i in term.factors] for term in offer.terms]
    terms += [[node] for _, node in offer.offsets]
    for name in given:
        if name not in columns:
            raise OptionError(
                f"monotone= names {name!r}, which is not among the columns that auto considers. "
                f"{nearest(str(name), columns)}"
            )
        if sum(name in column_names(*nodes) for nodes in terms) > 1:
            raise OptionError(
                f"Another term in {name!r} could turn the prediction back. Under monotone=, list "
                "that column only once, by itself."
            )
    return {
        name: one_of(word, f"monotone[{name!r}]", ("increasing", "decreasing"))
        for name, word in given.items()
    }


def applied(inputs: Sequence[Input], directions: Mapping[str, str]) -> list[Input]:
    """Return the inputs with one for each such column: a curve that has its direction."""
    directed = [x for x in inputs if x.column not in directions]
    for name, direction in directions.items():
        for x in [x for x in inputs if x.column == name][:1]:  # a date's other parts repeat
            if x.labelled:
                raise OptionError(f"monotone= needs numbers, but {name!r} is a category.")
            directed.append(replace(x, curve=True, codes=None, direction=direction, alone=True))
    return directed
