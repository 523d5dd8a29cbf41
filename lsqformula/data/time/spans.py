"""Lengths of time that users write, such as "90min", "7D", "3M" and "1Y"."""

import datetime
import re
from typing import NamedTuple

import numpy as np
import pandas as pd

from lsqformula.data.time.stamps import DAY
from lsqformula.errors import OptionError

MONTH = 2_629_746_000_000  # the mean length of a Gregorian month, in microseconds
_IN_MONTHS = re.compile(r"\s*(\d*)\s*(?:([MQY])[SE]?|(mo)(?:nths?)?|(q)uarters?|(y)(?:ears?)?)\s*")
_MONTHS_IN = {"m": 1, "q": 3, "y": 12}
_UNITS = {"D": DAY, "h": DAY // 24, "min": 60_000_000, "s": 1_000_000, "ms": 1_000, "us": 1}


class Span(NamedTuple):
    """A number of calendar months, or else a fixed length."""

    months: int
    microseconds: int

    @classmethod
    def of(cls, value: object, what: str) -> "Span":
        """Read text or a timedelta. `what` names it in the error."""
        span = cls(0, 0)
        if isinstance(value, str) and (match := _IN_MONTHS.fullmatch(value)):
            letter = next(filter(None, match.groups()[1:]))[0].lower()
            span = cls(int(match[1] or 1) * _MONTHS_IN[letter], 0)
        elif isinstance(value, str | datetime.timedelta | np.timedelta64):
            span = cls(0, _fixed_length(value))
        if span.size <= 0:
            raise OptionError(
                f"{what} must be a positive span of time, such as '12h', '7D', '3M' or '1Y', not "
                f"{value!r}."
            )
        return span

    @classmethod
    def near(cls, microseconds: float) -> "Span":
        """Round a typical gap to a usual span, such as a minute for 59.98 seconds."""
        months = round(microseconds / MONTH)
        if months and abs(microseconds - months * MONTH) < 4 * DAY and microseconds % (7 * DAY):
            return cls(months, 0)
        rounded = (unit * round(microseconds / unit) for unit in _UNITS.values())
        return cls(0, next((n for n in rounded if abs(n / microseconds - 1) < 0.02), 1))

    @property
    def length(self) -> int:
        """The length in microseconds, with months at their mean length."""
        return self.microseconds or self.months * MONTH

    @property
    def size(self) -> int:
        """The number of months, or else of microseconds."""
        return self.months or self.microseconds

    def is_multiple_of(self, other: "Span") -> bool:
        """Return whether this is a whole number of the other span. Months have no fixed length."""
        return bool(self.months) == bool(other.months) and self.size % other.size == 0

    def before(self, times: pd.DatetimeIndex) -> pd.DatetimeIndex:
        """Return the times this long before. In months, a month's last day stays a last day."""
        if not self.months:
            return times - pd.Timedelta(self.microseconds, "us")
        local = times.tz_localize(None)
        earlier = local - pd.DateOffset(months=self.months)
        earlier = earlier.where(~local.is_month_end, earlier + pd.offsets.MonthEnd(0))
        return localized(earlier, times.tz)

    def __str__(self) -> str:
        """Write the span as a pandas frequency, in the largest unit that divides it."""
        units = {"YE": 12, "QE": 3, "ME": 1} if self.months else _UNITS
        name = next(name for name, size in units.items() if not self.size % size)
        count = self.size // units[name]
        return f"{count}{name}" if count > 1 else name


def _fixed_length(value: str | datetime.timedelta | np.timedelta64) -> int:
    """Return the length of a span in microseconds, or 0 if pandas cannot read it as one."""
    if isinstance(value, str):
        # pandas would read "30" as nanoseconds, and it needs a number before the unit.
        if not any(map(str.isalpha, value)) and ":" not in value:
            return 0
        value = re.sub(r"^(?=[^\W\dP])", "1", value)  # "h" is "1h", but ISO 8601's "P1D" stays
        value = re.sub(r"(?<=\d)[dw]\b", lambda unit: unit[0].upper(), value)
    try:
        return int(pd.Timedelta(value) // pd.Timedelta(1, "us"))
    except (ValueError, OverflowError):
        return 0


def localized(local: pd.DatetimeIndex, zone: datetime.tzinfo | None) -> pd.DatetimeIndex:
    """Give local times a zone. One that summer time skips moves on; a repeated one is the first."""
    if zone is None:
        return local
    return local.tz_localize(zone, np.ones(len(local), bool), "shift_forward")
