"""What expressions give (numbers, labels, dates or time spans), as far as the data's dtypes tell.

Functions that run by block see dates and spans as days in float64, which cannot hold an hour
exactly. So they are compared, added and divided as whole microseconds.
"""

import datetime
import re
from collections.abc import Callable, Sequence
from typing import Any

import pandas as pd

from lsqformula.data import dtypes, misread
from lsqformula.data.dtypes import LABELS, Kind
from lsqformula.errors import DataError
from lsqformula.formula.evaluate import Table
from lsqformula.formula.expression import (
    SEQUENCES,
    Call,
    Column,
    Const,
    Foreign,
    Node,
    call,
    column_names,
    describe,
    is_foreign,
    plain,
    walk,
)
from lsqformula.formula.inputs import CHOICES

Peek = Callable[[str], pd.Series]  # the first rows of a column
TIMES = ("date", "span")
_MARKS: dict[Any, Kind] = {"date_at": "date", "span_of": "span"}
# These give what they are given. Those of numbers turn a category into a number.
_OF_LABELS = {"lag", "labels.fillna", "labels.where"}
_OF_NUMBERS = {"fillna", "where", "clip", "minimum", "maximum", "min", "max", "mean", "quantile"}
_SCALING = {"abs", "absolute", "negative", "multiply", "divide"}
_ISO_DATE = re.compile(r"\d{4}-\d\d.*")
_EXAMPLE_ROWS = 1_000


class Operands:
    def __init__(self, peek: Peek) -> None:
        self._peek = peek
        self.seen: dict[str, pd.Series] = {}

    def kind(self, node: Node) -> Kind:
        if isinstance(node, Const):
            types = {str: "text", datetime.date: "date", datetime.timedelta: "span"}
            found: Any = (kind for type_, kind in types.items() if isinstance(node.value, type_))
            return next(found, "number")
        if (example := self._example(node)) is not None:
            return dtypes.kind_of(example, describe(node))
        if not isinstance(node, Call):
            return "number"
        if node.function in _SCALING:
            spans = [self.kind(arg) == "span" for arg in node.args]
            scaled = spans[0] if node.function == "divide" else any(spans)
            return "span" if scaled else "number"
        if node.function not in _OF_LABELS | _OF_NUMBERS:
            return _MARKS.get(node.function, "number")
        kind = self.kind(_passed_on(node))
        return "number" if kind in LABELS and node.function in _OF_NUMBERS else kind

    def _example(self, node: Node) -> pd.Series | None:
        """Some values of a column, or of the caller's code if it runs on the first rows."""
        if isinstance(node, Column):
            if node.name not in self.seen:
                self.seen[node.name] = self._peek(node.name)
            return self.seen[node.name]
        if not is_foreign(node):
            return None
        head = {name: self._peek(name).iloc[:_EXAMPLE_ROWS] for name in column_names(node)}
        try:
            values = Table(head, min(map(len, head.values()))).series(node)
        except Exception:  # a real fault will show when it runs on all rows
            return None
        return values if values.ndim == 1 else None

    def categories(self, node: Node) -> pd.CategoricalDtype | None:
        while isinstance(node, Call) and node.function in _OF_LABELS:
            node = _passed_on(node)
        dtype = getattr(self._example(node), "dtype", None) if isinstance(node, Column) else None
        return dtype if isinstance(dtype, pd.CategoricalDtype) else None

    def zone(self, node: Node) -> Any:
        """The time zone of the first dates in an expression."""
        for part in walk(node):
            example = self._example(part)
            if example is None or dtypes.kind_of(example, describe(part)) != "date":
                continue
            if example.dtype == object and len({_zone_name(v) for v in example.dropna()}) > 1:
                raise DataError(
                    f"{describe(part)!r} holds dates in several time zones. Put them in one, with "
                    "pd.to_datetime(..., utc=True).dt.tz_convert(...)."
                )
            return dtypes.zone_of(example)
        return None

    def as_fitted(self, node: Node) -> Node:
        """Values for pandas, which keep their order of categories or time zone on any new rows."""
        if isinstance(node, Const) or is_foreign(node):
            return node
        if (dtype := self.categories(node)) is not None:
            levels = dtype.categories.tolist()
            held = Const(Foreign(None, levels, identity=hash(tuple(levels))))
            return call("as_category", node, held, bool(dtype.ordered))
        kind, derived = self.kind(node), isinstance(node, Call)
        if kind == "date" and ((zone := self.zone(node)) or derived):
            return call("in_zone", node, Const(Foreign(None, zone, identity=str(zone))))
        return call("as_span", node) if kind == "span" and derived else node

    def with_dates(self, args: Sequence[Node]) -> Sequence[Node]:
        """Beside a column of dates, text is a date, by default in the column's zone."""
        given = [plain(arg) for arg in args if isinstance(arg, Const)]
        if not any(isinstance(value, (str, datetime.date, *SEQUENCES)) for value in given):
            return args
        columns = (arg for arg in args if not isinstance(arg, Const))
        if (dates := next((arg for arg in columns if self.kind(arg) == "date"), None)) is None:
            return args
        zone = self.zone(dates)

        def dated(value: Any) -> Any:
            if isinstance(value, SEQUENCES):
                return tuple(map(dated, value))
            if not isinstance(value, str | datetime.date):
                return value
            stamp = pd.Timestamp(value)
            return stamp if stamp.tz else stamp.tz_localize(zone)

        return [Const(dated(plain(arg))) if isinstance(arg, Const) else arg for arg in args]

    def check_alphabetical(self, node: Node) -> None:
        """Refuse to order text that stands for numbers, or for dates other than ISO ones."""
        if self.kind(node) == "text" and (example := self._example(node)) is not None:
            values = example.dropna().iloc[:_EXAMPLE_ROWS].astype(str).tolist()
            if not all(map(_ISO_DATE.fullmatch, values)):
                misread.check_not_misread(values, describe(node))


def _passed_on(node: Call) -> Node:
    """The argument that decides what a call gives."""
    choices = node.args[1:] if node.function in CHOICES else node.args
    return next((arg for arg in choices if not isinstance(arg, Const)), choices[0])


def _zone_name(date: Any) -> str:
    return str(getattr(date, "tzinfo", None))
