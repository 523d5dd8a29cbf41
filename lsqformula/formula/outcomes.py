"""The ways to write a binomial response, each of which becomes a share of successes.

Booleans, 0 and 1, and shares are numbers already. Two labels become a test for the second, and
`cbind(successes, failures)` becomes a share whose weight is the number of trials.

A node is the expression tree of a response. The calls that are put into it here are computed in
`terms/outcomes.py`. A pass reads all the rows once.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from lsqformula.data.dtypes import LABELS
from lsqformula.errors import DataError, FormulaError, listing
from lsqformula.formula import expression, parse
from lsqformula.formula.evaluate import Table
from lsqformula.formula.expression import Call, Named, Node, call
from lsqformula.formula.formula import Formula
from lsqformula.formula.levels import distinct_values
from lsqformula.formula.scanning import Scan


def is_counts(text: str) -> bool:
    """Return whether a formula's left side is one call of `cbind`."""
    return parse.as_text(text).lstrip().startswith("cbind(")


def as_binomial(formula: Formula, preview: Table, scan_of: Callable[[Formula], Scan]) -> Formula:
    """Return the formula with each response as a share. Finding a response's labels is a pass."""
    responses = formula.responses
    if is_counts(formula.text):
        if len(responses) != 2:
            raise FormulaError("A binomial response is cbind(successes, failures): two columns.")
        share = call("outcome.share", *(node for _, node in responses))
        name = f"cbind({', '.join(name for name, _ in responses)})"
        return replace(formula, responses=(Named(name, share),))

    def as_share(response: Named) -> Named:
        name, node = response
        if preview.kind(node) not in LABELS:
            return response
        alone = Formula(formula.text, (response,), (), ())
        labels = distinct_values(scan_of(alone), [node])[node].levels().tolist()
        if len(labels) != 2:
            raise DataError(
                f"family='binomial' needs two labels in {name}, but it has {len(labels):,}: "
                f"{listing(labels)}. Say which is a success, as in I({name} == {labels[-1]!r})."
                if labels
                else f"{name} has no values. Use rows that have a response."
            )
        return Named(name, call("outcome.success", node, *labels))

    return replace(formula, responses=tuple(map(as_share, responses)))


def labels_of(response: Node) -> tuple[Any, Any] | None:
    """Return the labels of a failure and a success, if the response had labels."""
    if not (isinstance(response, Call) and response.function == "outcome.success"):
        return None
    failure, success = map(expression.constant_value, response.args[1:])
    return failure, success


def trials_of(response: Node) -> Node | None:
    """Return the expression for each row's number of trials, if the response was two counts."""
    if not (isinstance(response, Call) and response.function == "outcome.share"):
        return None
    return call("add", *response.args)


def refuse_two_labels(name: str, node: Node, table: Table) -> None:
    """Raise if a response is a yes or no in words, which only the binomial family can fit."""
    if table.kind(node) not in LABELS:
        return
    values = table.coded(node).values
    if len(values) == 2 and all(isinstance(v, str) and not v.strip().isdigit() for v in values):
        raise DataError(
            f"{name!r} holds the labels {listing(values.tolist())}, but least squares needs a "
            f"number. Pass family='binomial' to model their probability, or write "
            f"I({name} == {max(values)!r})."
        )
