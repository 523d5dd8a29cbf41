"""The options of a call: listed, checked, and applied to the data.

To attach an option's values is to add them to the source, the caller's data, as a column. A scheme
is a way to cut rows into folds. The estimator is the method that the options ask for, such as least
squares or the lasso, and a `Part` is one entry in the table of what does not combine.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypedDict

import pandas as pd

from lsqformula.data.sources import Source, open_source
from lsqformula.data.time.order import Timing
from lsqformula.data.time.stamps import date_index
from lsqformula.errors import OptionError, one_of, whole_number
from lsqformula.estimators import combinations, registry
from lsqformula.estimators.arima import Arima
from lsqformula.estimators.base import Estimator
from lsqformula.estimators.combinations import Part
from lsqformula.estimators.least_squares import LeastSquares
from lsqformula.estimators.registry import ESTIMATOR_KEYWORDS
from lsqformula.fitting.foreign_options import refuse_unknown
from lsqformula.formula import learn, outcomes, parse
from lsqformula.formula.expression import Column, Node, call, calls, column_names, reach
from lsqformula.formula.formula import Formula
from lsqformula.formula.impute import impute
from lsqformula.formula.preview import Preview
from lsqformula.formula.terms import LEARNERS, LOOKBACK
from lsqformula.rows.columns import attach
from lsqformula.rows.forward import ForwardFolds
from lsqformula.rows.given import given_scheme
from lsqformula.rows.rows import Rows, schema_of
from lsqformula.rows.selection import Selection
from lsqformula.rows.splits import KFold, Scheme
from lsqformula.rows.stratified import stratified
from lsqformula.solving import cov_types
from lsqformula.solving.covariance import StandardErrors


class _CommonKeywords(TypedDict, total=False):
    """The options of every call: the rows' times, and what a formula's names mean."""

    time: Any
    panel: Any
    step: Any
    context: Mapping[str, Any] | None


class RowKeywords(_CommonKeywords, total=False):
    """The options that say which rows are used, and what a formula's names mean."""

    missing: str


class AutoKeywords(_CommonKeywords, total=False):
    """The options of `fit` that `auto` takes too."""

    weights: Any
    freq_weights: Any
    sampling_weights: Any
    family: str | None
    link: str | None
    cov_type: str | None
    cluster: Any
    maxlags: int | None


class Keywords(RowKeywords, AutoKeywords, total=False):
    """Every option of `fit` but `cv`. The docstring of `lsq.fit` says what each one means."""

    lasso: float | str | None
    ridge: float | str | None
    standardize: bool | None
    unpenalised: str | Iterable[str] | None
    constraints: str | Iterable[str] | None
    loss: Any
    start: Mapping[str, float] | None
    errors: Arima | None


class FitKeywords(Keywords, total=False):
    """A single fit also takes the `rule` by which it chooses λ. A search has its own."""

    rule: str


_COUNTING = LOOKBACK | {"trend", "phase"}


@dataclass(frozen=True)
class Options:
    """The checked options. Values for each row are attached as columns, and held by name."""

    estimator: Estimator = field(default_factory=LeastSquares)
    keywords: Mapping[str, Any] = field(default_factory=dict)  # those that made the estimator
    errors: StandardErrors = field(default_factory=StandardErrors)
    errors_given: bool = False  # whether `errors` was asked for, or is left to the estimator
    weights: str | None = None
    sampled: bool = False  # whether the weights are sampling weights
    freq_weights: str | None = None
    time: str | None = None
    panel: tuple[str, ...] = ()
    step: Any = None
    missing: str = "drop"
    cv: Scheme | int | None = None  # a number of folds, whose kind depends on the formula
    groups: tuple[str, ...] = ()  # the keys of `fit_by`
    cv_columns: tuple[str, ...] = ()
    date_columns: tuple[str, ...] = ()  # that auto's folds go by; a row may lack their values
    index: tuple[str, ...] = ()  # its named levels, which stand as columns but are no part of `.`
    lazy: bool = False  # whether the rows are read in passes
    dated: bool = False  # whether an index of dates makes the default folds go forward

    @classmethod
    def read(
        cls,
        data: Any,
        given: Mapping[str, Any],
        *,
        cv: Any = None,
        groups: Any = None,
        allowed: Collection[str] = FitKeywords.__annotations__,
    ) -> tuple[Source, "Options"]:
        """Open the data and check a call's options against it.

        Return the source, with any values that were given for each row attached as columns, and the
        options, which name those columns. `allowed` lists the keywords that this call takes.
        """
        refuse_unknown(given, allowed)
        source = data if isinstance(data, Source) else open_source(data)
        source, levels = source.with_index()
        if not (given or levels) and cv is None and groups is None:
            return source, _DEFAULTS
        named: dict[str, Any] = {"step": given.get("step"), "index": levels, "lazy": source.lazy}
        if any(given.get(role) is not None for role in ("time", "panel", "step")):
            require_memory(source, "time=, panel= and step=")
        for role in ("weights", "freq_weights", "time"):
            if given.get(role) is not None:
                source, named[role] = attach(source, given[role], role)
        cov_type = given.get("cov_type")
        if given.get("sampling_weights") is not None:
            cov_type = _errors_for_sampling_weights(given)
            source, named["weights"] = attach(source, given["sampling_weights"], "weights")
            named["sampled"] = True
        source, named["panel"] = _attach_all(source, given.get("panel"), "panel")
        source, cluster = _attach_clusters(source, given.get("cluster"))
        source, named["groups"] = _attach_all(source, groups, "key")
        source, named["cv"], named["cv_columns"] = _attach_folds(source, cv)
        errors = cov_types.read(cov_type, cluster, given.get("maxlags"))
        named["errors_given"] = cov_type is not None or bool(cluster)
        if errors.kind == "DK" and "time" not in named:
            raise OptionError("cov_type='DK' sums the rows of each period. Give time=.")
        missing = one_of(given.get("missing", "drop"), "missing", ("drop", "raise", "impute"))
        keywords = {name: given[name] for name in given if name in ESTIMATOR_KEYWORDS}
        options = cls(errors=errors, missing=missing, **named).estimating(keywords)
        return source, options.for_index(source)

    def for_index(self, source: Source) -> "Options":
        """Return the options with `dated` set, if the index has dates and `cv=` names no scheme."""
        if not (isinstance(self.cv, int) or (self.cv is None and self.estimator.chooses)):
            return self
        index = source.first_index()
        if isinstance(index, pd.RangeIndex) or date_index(index) is None:
            return self
        return replace(self, dated=True)

    def estimating(self, keywords: Mapping[str, Any]) -> "Options":
        """Return the options with the estimator that these further keywords ask for."""
        if not keywords:
            return self
        keywords = {**self.keywords, **keywords}
        combinations.check(registry.parts_of_keywords(keywords) | self._parts)
        return replace(self, estimator=registry.for_keywords(keywords), keywords=keywords)

    @property
    def _parts(self) -> dict[Part, str]:
        """The options other than the estimator's that the table of refusals knows."""
        asked = {
            Part.WEIGHTS: self.weights and "weights=",
            Part.FREQUENCY_WEIGHTS: self.freq_weights and "freq_weights=",
            Part.IMPUTE: self.missing == "impute" and "missing='impute'",
            Part.LAZY_SOURCE: self.lazy and "a lazy source",
        }
        parts = {part: words for part, words in asked.items() if isinstance(words, str)}
        if self.sampled and self.errors.kind == "HC1":
            return parts | dict.fromkeys((Part.SAMPLING_WEIGHTS, Part.WEIGHTS), "sampling_weights=")
        return parts | combinations.parts_of_errors(self.errors)

    def for_formula(self, formula: Formula) -> "Options":
        """Return the options with the estimator that the formula's own terms ask for, if any."""
        if not (formula.effects or formula.instruments or formula.penalised or formula.unpenalised):
            return self
        parts = registry.parts_of_keywords(self.keywords) | registry.parts_of_formula(formula)
        combinations.check(parts | self._parts)
        classical = self.errors_given and self.errors.kind == "nonrobust"
        return replace(self, estimator=registry.for_formula(formula, self.estimator, classical))

    def without_validation(self) -> "Options":
        """Return the options without `cv=`, unless the fit needs its folds to choose λ."""
        return self if self.estimator.chooses else replace(self, cv=None)

    @property
    def columns(self) -> list[str]:
        """The columns that options name, which `.` leaves out."""
        return [*column_names(*self.row_inputs), *filter(None, [self.time]), *self.panel]

    @property
    def row_inputs(self) -> list[Node]:
        """The columns that options name and that a row must have a value in, to be used."""
        names = (
            self.weights,
            self.freq_weights,
            *self.errors.cluster,
            *self.groups,
            *self.cv_columns,
        )
        return [Column(name) for name in names if name is not None]

    @property
    def _binomial(self) -> bool:
        """Whether the response is a yes or no, or a share of successes."""
        family = self.estimator.family
        return family is not None and family.is_probability

    def has_one_response(self, text: str) -> bool:
        """Return whether a formula has one response, which may be two counts under a family."""
        return len(parse.parse(text).responses) == 1 or (
            self._binomial and outcomes.is_counts(text)
        )

    def bind(self, text: str, source: Source, scope: Mapping[str, Any]) -> Formula:
        """Read a formula, resolving its names against the source and the caller's scope."""
        penalised = any(self.keywords.get(name) is not None for name in ("lasso", "ridge"))
        if self.keywords.get("unpenalised") and not penalised:
            raise OptionError("unpenalised= exempts terms from a penalty. Give lasso= or ridge=.")
        schema = schema_of(source)
        formula = self.estimator.bind(text, schema, scope, {*self.columns, *self.index})
        if self._binomial:
            preview = Preview(schema.sample)
            formula = outcomes.as_binomial(formula, preview, partial(self.rows, source))
        if self.missing == "impute":
            formula = impute(formula, Preview(schema.sample), partial(self.rows, source))
        return self.estimator.narrowed(formula)

    def scheme(self, formulas: Sequence[Formula]) -> Scheme | None:
        """Return the scheme of folds that `cv=` means for these formulas, if it was given."""
        if isinstance(self.cv, int):
            return self.folds(self.cv, formulas)
        return self.cv and self._stratified(self.cv.for_formulas(formulas), formulas)

    def _stratified(self, scheme: Scheme, formulas: Sequence[Formula]) -> Scheme:
        """Return the scheme, made to keep the share of a yes-or-no response in each fold."""
        response = formulas[0].nodes[0]
        known = not calls(response, LEARNERS) and len(formulas[0].responses) == 1
        return stratified(scheme, response) if self._binomial and known else scheme

    def inner_scheme(self, formulas: Sequence[Formula]) -> Scheme:
        """Return how to split rows for a fit's own choice of λ, if `cv=` does not serve."""
        scheme = self.cv.inner() if isinstance(self.cv, Scheme) else None
        scheme = scheme or self.folds(5, formulas)
        if isinstance(scheme, ForwardFolds):
            scheme = replace(scheme, or_fewer=True)
        return self._stratified(scheme.for_formulas(formulas), formulas)

    def folds(self, count: int, formulas: Sequence[Formula]) -> Scheme:
        """Return a scheme of `count` folds: forward ones if time matters, else random ones."""
        said = self.time is not None or self.step is not None or self.errors.kind == "HAC"
        timed = said or self.dated or any(formula.temporal for formula in formulas)
        if timed:
            return ForwardFolds(count).for_formulas(formulas)
        return self._stratified(KFold(count), formulas)

    def needed(self, formulas: Sequence[Formula]) -> list[str]:
        """Return the columns that must be read, for these formulas and the options."""
        used = (name for formula in formulas for name in formula.columns)
        return list(dict.fromkeys((*used, *self.columns, *self.date_columns)))

    def rows(
        self,
        source: Source,
        *formulas: Formula,
        windows: bool = False,
        already_checked: bool = False,
    ) -> Rows:
        """Return the rows that all the formulas can use. A group's are `already_checked`."""
        inputs = *learn.known_inputs(formulas), *self.row_inputs
        weights: Node | None = None if self.weights is None else Column(self.weights)
        if formulas and (trials := outcomes.trials_of(formulas[0].nodes[0])) is not None:
            weights = trials if weights is None else call("multiply", weights, trials)
        selection = Selection(
            inputs=tuple(dict.fromkeys(inputs)),
            weights=weights,
            freq_weights=None if self.freq_weights is None else Column(self.freq_weights),
            refuse_missing=self.missing == "raise",
            already_checked=already_checked,
            code=learn.known_code(formulas) if source.lazy else (),
        )
        timing = self._timing(source, formulas, windows)
        terms = [node for formula in formulas for node in formula.nodes]
        return Rows.open(source, self.needed(formulas), selection, timing, terms)

    def _timing(self, source: Source, formulas: Sequence[Formula], windows: bool) -> Timing | None:
        """Return how to put the rows in time order, or None if nothing depends on that.

        Lags, trends and windows count steps, so they need each series' times to be distinct.
        Forward folds and HAC errors need only the order.
        """
        nodes = [node for formula in formulas if formula.temporal for node in formula.nodes]
        if nodes or windows:
            require_memory(source, "Windows" if windows else "lag(), trend() and errors=")
        if self.freq_weights and (nodes or self.errors.kind == "HAC"):
            raise OptionError(
                "freq_weights= does not combine with time series terms or HAC errors: copies of a "
                "row would share its time. Use weights=."
            )
        asked = self.time or self.panel or self.step is not None or self.errors.kind == "HAC"
        if not (nodes or windows or asked or isinstance(self.cv, ForwardFolds)):
            return Timing(None, by=self.groups, keeps_rows=True) if self.dated else None
        distinct = windows or any(calls(node, _COUNTING) for node in nodes)
        farthest = max(map(reach, nodes), default=0)
        serial = self.errors.kind == "HAC"
        return Timing(
            self.time, self.panel, farthest, distinct, step=self.step, by=self.groups, serial=serial
        )


_DEFAULTS = Options()


def _errors_for_sampling_weights(given: Mapping[str, Any]) -> Any:
    """Return the `cov_type` that goes with `sampling_weights=`, which is a robust one."""
    if given.get("weights") is not None or given.get("freq_weights") is not None:
        raise OptionError("Give sampling_weights= without weights= or freq_weights=.")
    cov_type = given.get("cov_type")
    if str(cov_type).lower() == "nonrobust":
        raise OptionError(
            "Classical errors are wrong under sampling_weights=. Drop cov_type=, or give "
            "weights= if they measure each row's precision."
        )
    return "HC1" if cov_type is None and given.get("cluster") is None else cov_type


def refuse_bars(formula: Formula, who: str, effects: bool = True) -> None:
    """Refuse instruments, and by default absorbed effects too."""
    if formula.instruments:
        combinations.check({Part.SEARCH: who, Part.INSTRUMENTS: "instruments"})
    if effects and formula.effects:
        raise OptionError(f"{who} cannot absorb effects after '|'. Write each one as C(g).")


def require_memory(source: Source, who: str) -> None:
    """Refuse a lazy source, for something that must put the rows in time order."""
    source.in_memory(
        f"{who} need the rows in memory, to put them in order. Load the columns, or compute "
        "the lags first."
    )


def _attach_folds(source: Source, cv: Any) -> tuple[Source, Scheme | int | None, tuple[str, ...]]:
    """Read `cv=` as a number of folds or a scheme, and attach any columns that the scheme needs."""
    if pd.api.types.is_scalar(cv) and not isinstance(cv, str):
        return source, None if cv is None else whole_number(cv, "cv", 2), ()
    scheme = cv if isinstance(cv, Scheme) else given_scheme(cv)
    source, scheme, columns = scheme.attach_to(source)
    return source, scheme, tuple(columns)


def _attach_all(source: Source, value: Any, role: str) -> tuple[Source, tuple[str, ...]]:
    """Return the source with an option's columns, and their names. Each is a name or values."""
    names = []
    for i, column in enumerate(_listed(value)):
        source, name = attach(source, column, role if i == 0 else f"{role} {i + 1}")
        names.append(name)
    return source, tuple(dict.fromkeys(names))


def _attach_clusters(source: Source, value: Any) -> tuple[Source, tuple[tuple[str, ...], ...]]:
    """Return the source with each way of clustering, and its columns. "a^b" is one way of two."""
    ways = []
    for i, way in enumerate(_listed(value)):
        crossed = isinstance(way, str) and way not in source.columns
        parts = [part.strip(" `") for part in way.split("^")] if crossed and "^" in way else [way]
        source, names = _attach_all(source, parts, "cluster" if i == 0 else f"cluster {i + 1}")
        ways.append(names)
    return source, tuple(dict.fromkeys(ways))


def _listed(value: Any) -> Sequence[Any]:
    """Return an option's columns as a list. A list of over eight items is a column itself."""
    several = isinstance(value, list | tuple) and len(value) <= 8
    return value if several else [] if value is None else [value]
