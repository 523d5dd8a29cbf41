"""The package's errors and its warning, with helpers that check arguments and word messages."""

import difflib
import importlib
import numbers
import os
import sys
import warnings
from collections.abc import Iterable
from typing import Any

# Two words that are so alike, on difflib's scale from 0 to 1, are one word misspelt.
MISSPELT = 0.75


class LsqError(ValueError):
    """Base of every error raised here. The message names the culprit and the remedy."""


class FormulaError(LsqError):
    """A formula, term or hypothesis cannot be read or evaluated."""


class DataError(LsqError):
    """The data cannot give a right answer."""


class UnknownColumnError(DataError):
    """A formula or an option names a column that the data lacks."""


class OptionError(LsqError):
    """An option has an invalid value, or does not combine with another."""


class InfeasibleError(OptionError):
    """No coefficients meet the constraints."""


class LimitError(LsqError):
    """The job is past one of the documented limits."""


class UnavailableError(LsqError):
    """A result has no valid formula for this fit, or needs rows that are gone."""


class ModelFileError(LsqError):
    """A model cannot be saved, or a saved one cannot be read."""


class LsqWarning(UserWarning):
    """The result is right, but the model or data may not be what was meant."""


def warn(message: str) -> None:
    """Warn at the user's line, however deep in the package the cause was found."""
    package = os.path.dirname(__file__) + os.sep
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_code.co_filename.startswith(package):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, LsqWarning, stacklevel=level)


def listing(items: Iterable[object], most: int = 6) -> str:
    """Quote the first few items and count the rest."""
    values = list(items)
    shown = ", ".join(repr(str(v) if isinstance(v, str) else v) for v in values[:most])
    return shown + (f" and {len(values) - most:,} more" if len(values) > most else "")


def nearest(name: str, known: Iterable[str], offer_all: bool = True, likeness: float = 0.6) -> str:
    """Return a sentence that offers the known names nearest to a misspelt one.

    If none has the `likeness`, from 0 to 1, it lists them all, unless `offer_all` is false.
    """
    names = list(known)
    close = difflib.get_close_matches(name, names, n=3, cutoff=likeness)
    if close:
        return f"Did you mean {' or '.join(map(repr, close))}?"
    if not offer_all:
        return "It is not built in."
    return f"Choose from {listing(names, 12)}." if names else "There are none to choose from."


def whole_number(value: Any, what: str, least: int = 1) -> int:
    """Return an argument as an int, or raise unless it is a whole number of at least `least`."""
    real = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not (real and least <= value < float("inf") and value == int(value)):
        shown = f"a {type(value).__name__}" if "\n" in repr(value) else repr(value)
        raise OptionError(f"{what} must be a whole number of at least {least}, not {shown}.")
    return int(value)


def require(module: str, extra: str) -> Any:
    """Import an optional library, or say which extra installs it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise LsqError(
            f"This needs {module.partition('.')[0]}, which is not installed. "
            f"Install it, or the extra that brings it: lsqformula[{extra}]."
        ) from error


def check_limit(size: float, limit: int, what: str, remedy: str) -> None:
    """Refuse a size past its limit. `what` holds `{}` where the size goes."""
    if size > limit:
        shown = f"{int(size):,}" if size < 1e18 else "over 1e18"
        head, _, tail = what.rpartition("{}")
        raise LimitError(f"{head}{shown}{tail}; the limit is {limit:,}. {remedy}")


def non_negative(value: Any, what: str, hint: str = "") -> float:
    """Return an argument as a float, or raise unless it is finite and at least 0."""
    real = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not (real and 0 <= float(value) < float("inf")):
        raise OptionError(f"{what} must be a finite number of at least 0, not {value!r}.{hint}")
    return float(value)


def one_of(value: Any, what: str, allowed: Iterable[str]) -> str:
    """Return the allowed word that an argument spells in any letter case, or raise."""
    names = {name.lower(): name for name in allowed}
    if not isinstance(value, str) or value.lower() not in names:
        raise OptionError(f"{what}={value!r} is not known. {nearest(str(value), names.values())}")
    return names[value.lower()]


def name_list(value: object, what: str, least: int = 0) -> list[str]:
    """Return an argument that is None, one name or several as a list of at least `least` names."""
    if isinstance(value, Iterable) and not isinstance(value, str):
        names = list(value)
    else:
        names = [] if value is None else [value]
    if len(names) < least or not all(isinstance(name, str) for name in names):
        raise OptionError(f"{what} takes a name or a list of names, not {value!r}.")
    return names
