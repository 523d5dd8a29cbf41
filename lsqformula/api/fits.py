"""The result of many fits of one formula."""

from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import pandas as pd

from lsqformula.api.fit import Fit
from lsqformula.data.sources.frames import snapshot
from lsqformula.errors import LsqError, OptionError, UnavailableError, nearest
from lsqformula.fitting.many.results import Many
from lsqformula.parallel import cached_property
from lsqformula.report import plots, summaries
from lsqformula.report.document import Summary


class UnknownKey(LsqError, KeyError):
    """No fit has this key."""


@dataclass(frozen=True, eq=False, repr=False)
class Fits:
    """A fit for each group, window or response. `fits[key]` is a group's or response's `Fit`.

    Examples
    --------
    >>> fits = houses.lsq.fit_by("zipgroup", "price ~ area")
    >>> fits.theta.shape, fits[1].nobs == int(fits.nobs[1])
    ((4, 2), True)
    """

    _many: Many

    @cached_property
    def _tables(self) -> list[Any]:
        many = self._many
        theta, bse, rms, nobs = many.rows
        return [
            pd.DataFrame(theta.T, many.index, many.names, copy=False),
            pd.DataFrame(bse.T, many.index, many.names, copy=False),
            pd.Series(rms, many.index, name="rms", copy=False),
            pd.Series(nobs, many.index, name="nobs", copy=False),
        ]

    @property
    def theta(self) -> pd.DataFrame:
        """The coefficients, a row for each fit; NaN where its rows do not determine them."""
        return snapshot(self._tables[0])

    params = theta

    @property
    def bse(self) -> pd.DataFrame:
        """The standard errors, a row for each fit."""
        if self._many.method:
            raise UnavailableError(
                f"A standard error has no valid formula under {self._many.method}. Fit by plain "
                "least squares."
            )
        return snapshot(self._tables[1])

    @property
    def rms(self) -> pd.Series:
        """Each fit's RMS error."""
        return snapshot(self._tables[2])

    @property
    def nobs(self) -> pd.Series:
        """The number of rows that each fit used."""
        return snapshot(self._tables[3])

    @property
    def n_singular(self) -> int:
        """How many fits are too small or singular to determine every coefficient."""
        return self._many.undetermined

    @property
    def predictions(self) -> pd.Series:
        """For windows: each row's prediction from the window that ended one row before."""
        if self._many.predict is None:
            raise UnavailableError(
                "Only rolling fits have one-step-ahead predictions. Use predict."
            )
        return self._many.predict()

    def __getitem__(self, key: Hashable) -> Fit:
        many = self._many
        if many.member is None:
            raise UnavailableError(
                "Windows are not kept as separate fits. Read .theta, or fit the window's rows."
            )
        at: Any = many.index.get_loc(key) if key in many.index else None
        if not pd.api.types.is_integer(at):
            raise UnknownKey(
                f"No {many.unit} {key!r}. {nearest(str(key), map(str, many.index[:2_000]))}"
            )
        members = vars(self).setdefault("_members", {})
        if at not in members:
            members[at] = Fit(many.member(at))
        return members[at]

    def __iter__(self) -> Iterator[Hashable]:
        return iter(self._many.index)

    def __contains__(self, key: Hashable) -> bool:
        return key in self._many.index

    def __len__(self) -> int:
        return len(self._many.index)

    def keys(self) -> pd.Index:
        """The groups, responses or row labels."""
        return self._many.index.view()

    def items(self) -> Iterator[tuple[Hashable, Fit]]:
        """Each key with its `Fit`."""
        return ((key, self[key]) for key in self)

    def predict(self, data: Any = None, **options: Any) -> pd.DataFrame:
        """For several responses: a column of predictions for each. Options as `Fit.predict`."""
        if self._many.unit != "response":
            raise UnavailableError(
                "Predict from one group with fits[key].predict, or read a rolling fit's "
                ".predictions."
            )
        parts = {key: fit.predict(data, **options) for key, fit in self.items()}
        if not all(isinstance(part, pd.Series | pd.DataFrame) for part in parts.values()):
            raise UnavailableError(
                "On a lazy source, predict each response with fits[name].predict."
            )
        return pd.concat(parts, axis=1)

    def plot(
        self, coefficients: str | Iterable[str] | None = None, *, key: Any = None, ax: Any = None
    ) -> Any:
        """Draw coefficients over time or by group. `key` picks a series of a panel."""
        known = self._many.names
        names = [coefficients] if isinstance(coefficients, str) else list(coefficients or ())
        for name in set(names) - set(known):
            raise OptionError(f"No coefficient {name!r}. {nearest(name, known)}")
        names = names or [name for name in known if name != "Intercept"][:6] or known
        return plots.many(self._many, names, key, plots.new_axes(ax))

    def summary(self) -> Summary:
        """The report to print or export."""
        return summaries.of_many(self._many)

    def __repr__(self) -> str:
        counts = f"{len(self):,} {self._many.unit}s, {self.n_singular:,} undetermined"
        return f"<Fits of {self._many.formula[:44]!r}: {counts}>"

    def _repr_html_(self) -> str:
        return self.summary().to_html()
