"""The results of many fits of one formula: the record that groups, windows and responses extend."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from lsqformula.data.sources import Source
from lsqformula.data.sources.frames import Frame
from lsqformula.errors import DataError, LsqError, OptionError, UnavailableError
from lsqformula.formula.expression import Column
from lsqformula.formula.formula import Formula
from lsqformula.linalg.precise import Array
from lsqformula.parallel import cached_property
from lsqformula.results.forecast import history
from lsqformula.results.model import Model
from lsqformula.rows.labels import Labels
from lsqformula.solving import degrees, unchanged
from lsqformula.solving.covariance import Covariance
from lsqformula.solving.estimate import Estimate

# `unchanged` allows an RMS error to be off by 1e-13 of the response's. Scaling the squares by this
# makes that 1e-8, which is how closely the batched solver and a separate fit are sure to agree.
SOLVER_SLACK = 1e10


class FitTable(NamedTuple):
    """Every fit's results, with the fits on the last axis. It is filled in place."""

    theta: Array  # (coefficients, fits)
    bse: Array
    rms: Array
    nobs: Array
    df: Array  # for t: one for each fit, or one for each coefficient of each

    @classmethod
    def uninitialised(cls, width: int, count: int) -> "FitTable":
        """Allocate `count` fits of `width` coefficients, for a caller that will fill them all."""
        theta, bse = (np.empty((width, count)) for _ in range(2))
        return cls(theta, bse, np.empty(count), np.empty(count, np.int64), np.empty(count))

    @classmethod
    def empty(cls, width: int, count: int) -> "FitTable":
        """Return `count` fits that have no rows and NaN for every result."""
        theta, bse, df = (np.full((width, count), np.nan) for _ in range(3))
        return cls(theta, bse, np.full(count, np.nan), np.zeros(count, np.int64), df)

    @classmethod
    def of(
        cls, estimate: Estimate, covariance: Covariance | None, testable: bool = True
    ) -> "FitTable":
        """Return the table of a single fit. Unless it is `testable`, it gives no p-values."""
        theta = estimate.joined(estimate.theta)
        df: Array | float
        if covariance is None:
            bse, df = np.full(len(theta), np.nan), np.nan
        else:
            bse = estimate.joined(covariance.standard_errors(estimate))
            is_valid = testable and not covariance.weak
            df = degrees.of_coefficients(estimate, covariance) if is_valid else np.nan
        sums = estimate.sums
        parts = theta, bse, np.sqrt(sums.ssr / sums.weight), sums.rows, df
        return cls(*(np.array(part)[..., None] for part in parts))

    def check_refit(self, number: int, estimate: Estimate, source: Source) -> None:
        """Raise if a fit that was made again has another RMS error, since its rows were edited."""
        if not np.isnan(self.rms[number]):
            sums = estimate.sums
            response = SOLVER_SLACK * sums.response / sums.weight
            unchanged.check_squares(source, sums.ssr / sums.weight, self.rms[number] ** 2, response)

    def clear(self, fits: Array | slice) -> None:
        """Set the results of some fits to NaN. They keep their count of rows."""
        self.theta[:, fits] = self.bse[:, fits] = self.rms[fits] = self.df[..., fits] = np.nan

    def put(self, fits: Array, names: list[str], other: "FitTable", other_names: list[str]) -> None:
        """Fill in some fits from another table, matching its coefficients to `names`."""
        if other_names == names:
            rows = np.arange(len(names))
        else:
            rows = pd.Index(names).get_indexer(other_names)
        cells = rows[:, None], fits
        self.theta[cells] = other.theta
        self.bse[cells] = other.bse
        self.rms[fits] = other.rms
        self.nobs[fits] = other.nobs
        self.df[cells if self.df.ndim == 2 else fits] = other.df


@dataclass(frozen=True, eq=False, kw_only=True)
class Collection:
    """The record behind `Fits`. A fit's `number` is its position in `index`.

    This base class is what a file holds, so its fits have no rows. Its subclasses keep their rows,
    and make each whole `Model` only when it is asked for.
    """

    formula: str
    unit: str  # "response", "group" or "window"
    index: pd.Index
    names: list[str]  # of the coefficients
    table: FitTable
    method: str | None = None  # a title for how the fits depart from least squares
    has_errors: bool = True  # whether their standard errors have a formula
    validated: bool = False
    cautions: tuple[str, ...] = ()  # to be warned of
    notes: tuple[str, ...] = ()  # for the summary alone
    columns: tuple[str, ...] = ()  # of the data, which the fits read
    known_rsquared: Array | None = None
    known: dict[int, Model | None] = field(default_factory=dict)  # by number; None if it failed

    def __post_init__(self) -> None:
        """Check the table's shape, since it may come from a file."""
        theta, bse, *others = self.table
        shapes = {theta.shape, bse.shape, *((len(self.names), *part.shape)[-2:] for part in others)}
        if shapes != {(len(self.names), len(self.index))}:
            raise ValueError("its table does not match its names")

    @property
    def undetermined(self) -> int:
        """The number of fits with a coefficient that their rows do not determine."""
        return int(np.isnan(self.table.theta).any(axis=0).sum())

    @property
    def are_series(self) -> bool:
        """Whether the fits are of groups in time, each of which may have forecasts."""
        return self.unit == "group" and any(m and history.is_timed(m) for m in self.known.values())

    @cached_property
    def labels(self) -> Labels:
        """The mapping from the key columns of any rows to the numbers of their groups."""
        index = self.index
        nodes = tuple(Column(str(name)) for name in index.names)
        if not isinstance(index, pd.MultiIndex):
            return Labels(nodes, (index,))
        codes = np.ravel_multi_index(index.codes, index.levshape)
        return Labels(nodes, tuple(index.levels), pd.Index(codes))

    def key(self, number: int) -> Hashable:
        """Return a fit's key, in Python's own types."""
        return self.index[number : number + 1].tolist()[0]

    @contextmanager
    def naming_group(self, number: int) -> Iterator[None]:
        """Add the group's key to the message of any error that is raised inside."""
        try:
            yield
        except LsqError as error:
            raise type(error)(f"In the group {self.key(number)!r}: {error}") from None

    def rsquared(self) -> Array:
        """Return each fit's R², which saved fits hold and the subclasses may compute."""
        assert self.known_rsquared is not None
        return self.known_rsquared

    def model(self, number: int) -> Model:
        """Return one of the fits in full, or raise the reason why it does not exist."""
        self._require_models()
        model = self.known.get(number)
        if model is None:
            raise DataError(f"The group {self.index[number]!r} has too few usable rows for a fit.")
        return model

    def models(
        self, numbers: Iterable[int], validated: bool = False
    ) -> Iterator[tuple[int, Model]]:
        """Yield those of some fits that exist. Unless `validated`, they may lack their folds."""
        self._require_models()
        pairs = ((number, self.known.get(number)) for number in numbers)
        return ((number, model) for number, model in pairs if model is not None)

    def all_models(self) -> Iterator[tuple[int, Model]]:
        """Yield every fit that exists, with its folds."""
        return self.models(range(len(self.index)), validated=True)

    def _require_models(self) -> None:
        if self.unit == "window":
            raise UnavailableError(
                "Windows are not kept as separate fits. Read .theta or .predictions, or fit the "
                "window's rows."
            )

    def without_rows(self) -> "Collection":
        """Return the record to save, after computing whatever it would need its rows for."""
        values = {part.name: getattr(self, part.name) for part in fields(Collection)}
        values["known"] = {}
        if self.unit != "window":
            values["known"] = dict(self.models(range(len(self.index)), validated=True))
        values["known_rsquared"] = self.rsquared()
        return Collection(**values)

    def fitted(self, residual: bool) -> Any:
        """Return the fitted values or residuals of every input row, lazily on a lazy source."""
        raise _no_rows("resid" if residual else "fittedvalues")

    def on_own_rows(
        self, compute: Callable[[Model], Any], validated: bool = False
    ) -> pd.Series | pd.DataFrame:
        """Gather each group's result for its own rows, in the order of the input."""
        raise _no_rows("A result for the fits' own rows")

    def prepare_to_predict(self, points_only: bool) -> None:
        """Make in advance the fits that the partitions of a lazy source will need."""

    def predict_in_batch(self, frame: Frame, numbers: Array) -> tuple[Array, Array]:
        """Return ŷ for the rows that need no whole `Model`, and a mask of those that do.

        `numbers` holds each row's group, or -1 if it has none.
        """
        return np.full(len(frame), np.nan), numbers >= 0


def _no_rows(what: str) -> UnavailableError:
    return UnavailableError(
        f"{what} needs the training rows, which saved fits do not hold. Use predict on them."
    )


def require_one_response(formula: Formula, call: str) -> None:
    """Refuse a formula with several responses, naming the public `call` that cannot take it."""
    if len(formula.responses) > 1:
        raise OptionError(f"{call} takes one response. Call it for each.")
