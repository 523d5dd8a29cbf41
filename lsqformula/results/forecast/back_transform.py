"""Predictions on the scale of the response's own column, for `original=True`.

A *level* is the response with any differences summed: log(y), for the response diff(log(y)).
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from lsqformula.errors import OptionError, UnavailableError
from lsqformula.formula.evaluate import Table
from lsqformula.formula.expression import Column, Named, Node, column_names, inputs
from lsqformula.linalg.precise import Array
from lsqformula.results.forecast.feedback import Feedback
from lsqformula.results.forecast.responses import lags_of, solve_for
from lsqformula.results.forecast.tables import TableView

VALUE = Column("the prediction", "input")


def check_original(original: object, who: str) -> None:
    """Refuse a value of `original=` such as "mean", which only `predict` can give."""
    if original not in (True, False, None):
        raise OptionError(
            f"{who} takes original=True or False, not {original!r}. For a logarithm, True gives "
            "the median."
        )


class BackTransform(NamedTuple):
    """The back-transform of a response: for log(y), the column y and the expression exp(VALUE).

    `VALUE` is a made-up column that holds the predictions on the response's scale.
    """

    column: Node
    node: Node

    @classmethod
    def of(cls, response: Named) -> "BackTransform":
        """Solve a response for its first column, or refuse one that has no inverse."""
        name, node = response
        column = Column(next(iter(column_names(node)), ""))
        inverse = solve_for(node, column, VALUE)
        if inverse is None:
            raise UnavailableError(
                f"original=True cannot undo the response {name}. It undoes logs, roots, "
                "differences and arithmetic. Leave it out, and undo the result yourself."
            )
        return cls(column, inverse)

    @classmethod
    def of_levels(cls, feedback: Feedback) -> list["BackTransform"]:
        """Return the back-transforms for forecasts, whose differences have been summed already."""
        transforms = [
            cls.of(Named(name, level.node)) for name, level in zip(feedback.names, feedback.levels)
        ]
        for name, original in zip(feedback.names, transforms):
            if any(lags_of(original.node, level.column) for level in feedback.levels):
                raise UnavailableError(
                    f"original=True cannot undo the response {name} over several steps. Write it "
                    "as a difference, such as diff(log(y))."
                )
        return transforms

    @property
    def reads(self) -> list[Node]:
        """The inputs that it needs of each row, such as the denominator of a ratio."""
        return [node for node in inputs(self.node) if node != VALUE]

    def values(self, table: Table, rows: Array, predictions: Array) -> Array:
        """Back-transform the predictions for some rows of a table."""
        view = TableView(table, rows, {VALUE: predictions})
        undone = view.rows().evaluate(self.node)
        absent = view.missing(*self.reads)
        return undone if absent is None else np.where(absent, np.nan, undone)

    def applied(self, predict: Callable[[Table], Array], table: Table) -> Array:
        """Predict every row of a table with `predict`, and back-transform the result."""
        return self.band(table, np.arange(table.size), predict(table))

    def band(self, table: Table, rows: Array, band: Array) -> Array:
        """Back-transform a row of predictions, and the rows of their two bounds if they follow.

        A bound that passes a pole of the transform, as 1/y has at zero, becomes infinite.
        """
        undone = np.array([self.values(table, rows, values) for values in band])
        if len(undone) == 1:
            return undone
        centre = undone[0]
        lower, upper = np.sort(undone[1:], axis=0)  # a falling transform swaps them
        # Past a pole, both bounds lie on one side. The nearer is then the only finite one.
        sides = [lower > centre, upper < centre]
        low = np.select(sides, [-np.inf, upper], lower)
        high = np.select(sides, [lower, np.inf], upper)
        return np.array([centre, low, high])
