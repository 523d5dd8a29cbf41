"""What `auto` was asked: a response, the expressions on offer, and terms to keep as written.

A node is a parsed expression, and a filter keeps some of the rows, such as a fold's training rows.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Any

import numpy as np

from lsqformula.data.misread import quoted
from lsqformula.data.sources import Source
from lsqformula.data.time.stamps import date_index
from lsqformula.errors import DataError, FormulaError
from lsqformula.fitting.auto import directions, inputs, misread, response, series
from lsqformula.fitting.options import Options
from lsqformula.formula.expression import Column, Named, Node, calls, is_basis, learns, term_of
from lsqformula.formula.formula import Formula
from lsqformula.formula.parse import as_text
from lsqformula.formula.terms import TYPED, categories
from lsqformula.parallel import cached_property
from lsqformula.rows.columns import attach
from lsqformula.rows.later import LaterDates
from lsqformula.rows.rows import Rows
from lsqformula.rows.selection import Filter

_FEWEST_ROWS, _CHECKED_ROWS = 10, 2_000
_SCALES = {"log", "log1p", "log2", "log10", "sqrt", "arcsinh"}


@dataclass(frozen=True, eq=False)
class Task:
    """A response to predict, with the data and options to do it by."""

    offer: Formula  # as the caller wrote it, or `response ~ .`
    offered: list[tuple[str, Node]]  # the single values in it, from which terms are built
    written: list[str]  # its other terms, which are kept as they are
    rows: Rows  # those with a response, with every column on offer
    source: Source
    options: Options
    scope: Mapping[str, Any]  # the caller's variables and functions
    monotone: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def read(
        cls,
        text: str,
        source: Source,
        options: Options,
        scope: Mapping[str, Any],
        monotone: Mapping[str, str] | None,
    ) -> "Task":
        """Check a call of `auto`, where `text` is a column's name or a formula."""
        text = as_text(text)
        if text in source.columns or "~" not in text:
            text = f"{quoted(text) if text in source.columns else text} ~ ."
        # A function of the caller's must not displace one that `auto` writes.
        called = set(re.findall(r"(\w+)\s*\(", text))
        hidden = {name: None for name in TYPED.keys() - called if callable(scope.get(name))}
        scope = {**scope, **hidden} if hidden else scope
        task = cls._of_formula(text, source, _with_index_as_time(source, options), scope)
        if task.timed:
            sound = series.without_bad_series(task.response_text, source, task.options, scope)
            task = task if sound is source else cls._of_formula(text, sound, task.options, scope)
        task.count_rows(())
        task = task._binomial_if_two_values()._with_scale_weights()
        task = replace(task, monotone=directions.read(monotone, task.offer, task.offered))
        misread.check_text(task.offered, task.rows.sample_rows(_CHECKED_ROWS))
        return task

    @classmethod
    def _of_formula(
        cls, text: str, source: Source, options: Options, scope: Mapping[str, Any]
    ) -> "Task":
        """Sort a formula's terms into single values to build on, and others to keep as written."""
        offer = replace(options, missing="drop").bind(text, source, scope)
        if len(offer.responses) > 1 or offer.effects or offer.instruments or not offer.intercept:
            raise FormulaError(
                "auto takes one response and the columns to consider, as in 'y ~ a + b'. It always "
                "has an intercept, and takes nothing after a '|'."
            )
        offered = []
        written = [name for name, _ in offer.offsets]
        for term in offer.terms[1:]:
            factors = [offer.factors[i] for i in term.factors]
            texts = [quoted(n.name) if isinstance(n, Column) else name for name, n in factors]
            node = factors[0].node
            is_term = term_of(node).outermost or is_basis(node) or learns(node)
            if len(factors) == 1 and (categories.is_marked(node) or not is_term):
                offered.append((texts[0], node))
            else:
                written.append(":".join(texts))
        with_response = options.rows(source, offer.with_terms((), text))
        rows = replace(options.rows(source, offer), selection=with_response.selection)
        return cls(offer, offered, written, rows, source, options, scope)

    @property
    def timed(self) -> bool:
        """Whether to consider lags, a trend and seasons."""
        options = self.options
        return bool(options.time) or (options.dated and not (options.lazy or options.freq_weights))

    @property
    def picks_family(self) -> bool:
        return self.options.keywords.get("family") is None

    @property
    def picks_link(self) -> bool:
        """Whether the log link may be tried. One who transformed the response chose a scale."""
        return self.picks_family and not calls(self.response_node, _SCALES)

    @property
    def response_text(self) -> str:
        return self.offer.text.partition("~")[0].strip()

    @property
    def response_node(self) -> Node:
        return self.offer.responses[0].node

    def _binomial_if_two_values(self) -> "Task":
        """Return the task as a binomial one, if the response has two values and no family.

        A series of numbers keeps least squares, since only that has lags and forecasts.
        """
        pair = response.two_values(self.rows, self.response_node)
        if pair is None or not self.picks_family:
            return self
        if self.timed and isinstance(pair[1], Real):
            return self
        text = self.offer.text
        if isinstance(pair[1], Real) and pair != [0, 1]:
            text = f"I(({self.response_text}) == {pair[1]!r}) ~{text.partition('~')[2]}"
        options = self.options.estimating({"family": "binomial"})
        return self._of_formula(text, self.source, options, self.scope)

    def _with_scale_weights(self) -> "Task":
        """Return the task with weights that put the series of a panel on one scale, if it must."""
        options = self.options
        if not (self.timed and options.panel) or options.weights or options.estimator.family:
            return self
        batch = self.rows.sample_rows(self.rows.head.size)
        weights = series.scale_weights(batch, self.response_node)
        if weights is None:
            return self
        in_order = np.asarray(self.rows.in_caller_order(weights))
        source, name = attach(self.source, in_order, "weights")
        return self._of_formula(self.offer.text, source, replace(options, weights=name), self.scope)

    @cached_property
    def when(self) -> Named | None:
        """What says when a row happened. Every fold goes by the same."""
        return inputs.when(self.offered, self.rows.sample_rows(_CHECKED_ROWS))

    def later_dates(self) -> LaterDates | None:
        """Return the folds that go forward by a column of dates or years, unless `time=` does."""
        if self.timed:
            return None
        dates = self.when
        scheme = dates and LaterDates(5, *dates)
        return scheme if scheme and len(scheme.starts(self.rows)) else None

    def count_rows(self, filters: Sequence[Filter]) -> int:
        """Count the rows with a response that pass some filters, and refuse too few."""
        count = filtered(self.rows, filters).count_used()
        if count < _FEWEST_ROWS:
            raise DataError(
                f"auto needs at least {_FEWEST_ROWS} rows with a response, and has {count}. Write "
                "a formula for fit."
            )
        return count

    def text(self, terms: Sequence[object]) -> str:
        """Return the formula of some terms, beside those that are kept as written."""
        return f"{self.response_text} ~ {' + '.join([*map(str, terms), *self.written]) or 1}"

    def bind(self, filters: Sequence[Filter], terms: Sequence[object]) -> tuple[Formula, Rows]:
        """Return the formula with some terms, and those of its rows that pass the filters."""
        formula = self.options.bind(self.text(terms), self.source, self.scope)
        rows = self.options.rows(self.source, formula, already_checked=True)
        return formula, filtered(rows, filters)


def filtered(rows: Rows, filters: Sequence[Filter]) -> Rows:
    """Return the rows that pass all the filters."""
    for keep in filters:
        rows = rows.where(keep)
    return rows


def _with_index_as_time(source: Source, options: Options) -> Options:
    """Return the options with an index of dates as the times: by its name, or else as `dated`."""
    if options.time or options.freq_weights or source.lazy:
        return options
    dates = date_index(source.first_index())
    if dates is None:
        return options
    return replace(options, dated=True, time=dates.name if dates.name in options.index else None)
