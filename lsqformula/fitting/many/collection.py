"""Many fits of one formula: their table of results, and what any such collection can do."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from lsqformula.data.sources import Source
from lsqformula.data.sources.frames import Frame
from lsqformula.errors import DataError, LsqError, OptionError, UnavailableError, listing
from lsqformula.formula.expression import Column
from lsqformula.formula.formula import Formula
from lsqformula.linalg.precise import Array
from lsqformula.parallel import cached_property
from lsqformula.results.model import Model
from lsqformula.rows.columns import attach
from lsqformula.rows.labels import Labels
from lsqformula.rows.rows import table_of
from lsqformula.solving import satterthwaite
from lsqformula.solving.covariance import Covariance
from lsqformula.solving.estimate import Estimate

# A fit's results for some rows of its own group, as a Series or a frame.
OnRows = Callable[[Model, Frame], Any]


class FitTable(NamedTuple):
    """Every fit's results, with the fits on the last axis."""

    theta: Array
    bse: Array
    rms: Array
    nobs: Array
    df: Array  # for t: one for each fit, or like `theta` if the fits were made one by one

    @classmethod
    def unset(cls, width: int, count: int) -> "FitTable":
        """For a caller that will fill in every fit."""
        theta, bse = np.empty((width, count)), np.empty((width, count))
        return cls(theta, bse, np.empty(count), np.empty(count, np.int64), np.empty(count))

    @classmethod
    def empty(cls, width: int, count: int) -> "FitTable":
        table = cls.unset(width, count)._replace(df=np.empty((width, count)))
        table.clear(slice(None))
        table.nobs[:] = 0
        return table

    @classmethod
    def of(cls, estimate: Estimate, covariance: Covariance | None) -> "FitTable":
        """The table of a single fit."""
        theta, sums = estimate.joined(estimate.theta), estimate.sums
        bse, df = np.full(len(theta), np.nan), np.nan
        if covariance is not None:
            bse = estimate.joined(covariance.standard_errors(estimate))
            df = satterthwaite.of_coefficients(estimate, covariance)
        parts = theta, bse, np.sqrt(sums.ssr / sums.weight), sums.rows, df
        return cls(*(np.array(part)[..., None] for part in parts))

    def clear(self, at: Array | slice) -> None:
        """Mark some fits as having no results. They keep their count of rows."""
        self.theta[:, at] = self.bse[:, at] = self.rms[at] = self.df[..., at] = np.nan

    def put(self, at: Array, names: list[str], other: "FitTable", its_names: list[str]) -> None:
        """Fill in some fits from another table, matching its coefficients by name."""
        rows = (
            np.arange(len(names)) if its_names == names else pd.Index(names).get_indexer(its_names)
        )
        self.theta[rows[:, None], at], self.bse[rows[:, None], at] = other.theta, other.bse
        self.rms[at], self.nobs[at] = other.rms, other.nobs
        self.df[(rows[:, None], at) if self.df.ndim == 2 else at] = other.df


@dataclass(frozen=True, eq=False, kw_only=True)
class Collection:
    """The record behind `Fits`. This plain one is what a file holds: its fits have no rows."""

    formula: str
    unit: str  # "response", "group" or "window"
    index: pd.Index
    names: list[str]
    table: FitTable
    method: str | None = None  # how the fits depart from least squares
    has_errors: bool = True  # whether their standard errors have a formula
    validated: bool = False
    cautions: tuple[str, ...] = ()  # to be warned of
    notes: tuple[str, ...] = ()  # for the summary alone
    columns: tuple[str, ...] = ()  # those that the fits read
    known_rsquared: Array | None = None
    known: dict[int, Model | None] = field(default_factory=dict)  # None for a group with no fit

    def __post_init__(self) -> None:
        count, (theta, bse, *others) = len(self.index), self.table
        shapes = {theta.shape, bse.shape, *((len(self.names), *part.shape)[-2:] for part in others)}
        if shapes != {(len(self.names), count)}:
            raise ValueError("its table does not match its names")

    @property
    def undetermined(self) -> int:
        """How many fits have a coefficient that their rows do not determine."""
        return int(np.isnan(self.table.theta).any(axis=0).sum())

    def rsquared(self) -> Array:
        assert self.known_rsquared is not None
        return self.known_rsquared

    def model(self, at: int) -> Model:
        """One of the fits."""
        self._require_models()
        if (model := self.known.get(at)) is None:
            raise DataError(f"The group {self.index[at]!r} has too few usable rows for a fit.")
        return model

    def models(self, chosen: Iterable[int], validated: bool = False) -> Iterator[tuple[int, Model]]:
        """Those of some fits that exist. Unless `validated`, they may lack their folds."""
        self._require_models()
        return ((at, model) for at in chosen if (model := self.known.get(at)) is not None)

    def each(self) -> Iterator[tuple[int, Model]]:
        """Every fit in full, one after another."""
        return self.models(range(len(self.index)), validated=True)

    def _require_models(self) -> None:
        if self.unit == "window":
            raise UnavailableError(
                "Windows are not kept as separate fits. Read .theta or .predictions, or fit the "
                "window's rows."
            )

    def saved(self) -> "Collection":
        """The plain collection with all that this one can tell without its rows."""
        everyone = () if self.unit == "window" else self.models(range(len(self.index)), True)
        shared = {name: getattr(self, name) for name in Collection.__dataclass_fields__}
        shared.update(known_rsquared=self.rsquared(), known=dict(everyone))
        return Collection(**shared)

    def fitted(self, residual: bool) -> Any:
        """Fitted values or residuals for every input row."""
        raise _no_rows("resid" if residual else "fittedvalues")

    def on_own_rows(self, compute: Callable[[Model], Any], validated: bool = False) -> Any:
        """Each input row's result from its own group's fit."""
        raise _no_rows("A result for the fits' own rows")

    # Sending new rows to their groups

    @cached_property
    def labels(self) -> Labels:
        index, nodes = self.index, tuple(Column(str(name)) for name in self.index.names)
        if not isinstance(index, pd.MultiIndex):
            return Labels(nodes, (index,))
        codes = np.ravel_multi_index(index.codes, index.levshape)
        return Labels(nodes, tuple(index.levels), pd.Index(codes))

    def _with_keys(self, source: Source) -> Any:
        for name in self.index.names:
            if name.startswith("(key") and name not in source.columns:
                raise DataError(
                    "The groups were given as values, so new rows cannot name theirs. Give fit_by "
                    "the name of a column, or use fits[key]."
                )
            source = attach(source, name, "key")[0]
        return source

    def route(self, source: Source, compute: OnRows, unseen: str, quick: bool, extra: Any) -> Any:
        """Each new row's result from its group's fit. `quick` says that this is just ŷ."""
        source = self._with_keys(source)
        read = (*self.index.names, *self.columns, *extra)
        source = source.select([name for name in dict.fromkeys(read) if name in source.columns])
        task = partial(self._route, compute, unseen, quick)
        if isinstance(source, Frame):
            return task(source)
        self.prepare(quick)
        return source.by_row(task)

    def prepare(self, quick: bool) -> None:
        """Make the fits that the partitions of a lazy source will need, all together."""

    def predicted(self, frame: Frame, keys: Array) -> tuple[Array, Array]:
        """ŷ for the rows that need no separate fit, and a mask of those that do."""
        return np.full(len(frame), np.nan), keys >= 0

    def _route(self, compute: OnRows, unseen: str, quick: bool, frame: Frame) -> Any:
        table = table_of(frame)
        keys = self.labels.of(table).astype(np.intp)
        absent, lost = table.missing(*self.labels.nodes), keys < 0
        lost &= True if absent is None else ~absent
        values, left = self.predicted(frame, keys) if quick else (None, keys >= 0)
        rows, parts = rows_by_key(np.where(left, keys, -1)), []
        for at, model in self.models(list(rows)):
            with self.naming(at):
                parts.append((rows[at], compute(model, frame.take(rows.pop(at)))))
        for positions in rows.values():
            lost[positions] = True
        if lost.any() and unseen != "nan":
            columns = (frame.columns[name][lost] for name in self.index.names)
            found = [key[0] if len(key) == 1 else key for key in dict.fromkeys(zip(*columns))]
            raise DataError(
                f"No fit was made for {listing(self.index.names)} = {listing(found)}. Pass "
                "unseen='nan' to get NaN for such rows, or fit the group as a term to pool it."
            )
        if not parts and values is None:  # any fit shows what the result looks like
            some = next(self.models(np.flatnonzero(~np.isnan(self.table.rms))[:1].tolist()), None)
            parts = [(keys[:0], compute(some[1], frame.take(keys[:0])))] if some else []
        return assembled(parts, frame.index, values)

    def split(self, data: Any, what: str) -> dict[int, Any]:
        """A pandas frame's rows, by group."""
        if data is None:
            return {}
        data = pd.DataFrame(data) if isinstance(data, dict) else data
        if not isinstance(data, pd.DataFrame):
            raise OptionError(f"{what}= must be a pandas frame, with the keys of the groups.")
        source = self._with_keys(Frame.of_pandas(data))
        keys = self.labels.of(table_of(source.select(self.index.names)))
        return {at: data.iloc[rows] for at, rows in rows_by_key(keys).items()}

    @contextmanager
    def naming(self, at: int) -> Iterator[None]:
        """Name the group in any error."""
        try:
            yield
        except LsqError as error:
            raise type(error)(f"In the group {self.key(at)!r}: {error}") from None

    def key(self, at: int) -> Any:
        """A fit's key, in Python's own types."""
        return self.index[at : at + 1].tolist()[0]


def rows_by_key(keys: Array) -> dict[int, Array]:
    """The positions of the rows of each key from 0 up."""
    rows = np.flatnonzero(keys >= 0)
    rows = rows[keys[rows].argsort(kind="stable")]
    present, starts = np.unique(keys[rows], return_index=True)
    return dict(zip(present.tolist(), np.split(rows, starts[1:])))


def assembled(
    parts: Sequence[tuple[Array, Any]],
    index: pd.Index,
    values: Array | None = None,
    name: str = "prediction",
) -> Any:
    """One Series or frame from those of some rows, over any `values` that are known already."""
    like = parts[0][1] if parts else pd.Series(name=name)
    out = np.full((len(index), *like.shape[1:]), np.nan) if values is None else values
    for positions, part in parts:
        out[positions] = part.to_numpy()
    if like.ndim == 2:
        return pd.DataFrame(out, index, like.columns, copy=False)
    return pd.Series(out, index, name=like.name, copy=False)


def _no_rows(what: str) -> UnavailableError:
    return UnavailableError(
        f"{what} needs the training rows, which saved fits do not hold. Use predict on them."
    )


def one_response(formula: Formula, what: str) -> None:
    if len(formula.responses) > 1:
        raise OptionError(f"{what} takes one response. Call it for each.")
