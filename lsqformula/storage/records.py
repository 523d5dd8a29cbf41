"""The package's records as JSON, field by field, and back.

A record is one of our frozen dataclasses or NamedTuples. It is written as `{"record": its name,
field: value, ...}`, without the fields that have their default. So a new record, or a new field
with a default, saves with no edit here, and older files still open. Renaming either needs a
migration; the tests of saved files will say so.

Reading only looks up names among those records, and checks each value against its field's type.
"""

import dataclasses
import inspect
import sys
import types
from collections import abc, defaultdict
from collections.abc import Mapping
from functools import cache
from typing import Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

from lsqformula.formula.expression import Call, Column, Const
from lsqformula.storage.expressions import read_node, write_node
from lsqformula.storage.values import check, read_value, write_value

T = TypeVar("T")
Saved = dict[str, Any]
# Where a record that is part of a model can be defined. The rest hold rows, or the caller's code.
_FOLDERS = "data.time", "estimators", "fitting.many", "formula", "linalg", "results", "solving"
_MODULES = (*(f"lsqformula.{folder}." for folder in _FOLDERS), "lsqformula.rows.rows")
_NO_DEFAULT = dataclasses.MISSING


def _is_record(kind: Any) -> bool:
    if not (isinstance(kind, type) and kind.__module__.startswith(_MODULES)):
        return False
    parameters = getattr(kind, "__dataclass_params__", None)
    return parameters.frozen if parameters else issubclass(kind, tuple) and hasattr(kind, "_fields")


@cache
def _records(name: str) -> list[Any]:
    """The records of this name, wherever they have moved to."""
    modules = [module for path, module in list(sys.modules.items()) if path.startswith(_MODULES)]
    return list({kind for module in modules if _is_record(kind := vars(module).get(name))})


@cache
def fields_of(kind: Any) -> dict[str, tuple[Any, Any]]:
    """The type and the default of each field."""
    hints = get_type_hints(kind, localns={"Column": Column, "Const": Const, "Call": Call})
    if issubclass(kind, tuple):
        defaults = kind._field_defaults
        return {name: (hint, defaults.get(name, _NO_DEFAULT)) for name, hint in hints.items()}
    return {
        f.name: (hints[f.name], f.default_factory() if callable(f.default_factory) else f.default)
        for f in dataclasses.fields(kind)
        if f.init
    }


def kind_of(saved: Saved) -> Any:
    """The record that was saved: of those with its name, the one that has most of its fields."""
    kinds = _records(saved["record"])
    check(kinds, f"{saved['record']!r} is no part of a model in this release")
    if len(kinds) == 1:
        return kinds[0]
    return max(kinds, key=lambda kind: len(saved.keys() & inspect.signature(kind).parameters))


def _is_default(value: Any, default: Any) -> bool:
    """Only None and emptiness count, so that changing a default changes no file's meaning."""
    if isinstance(default, tuple | dict | list) and not default:
        return type(value) is type(default) and not value
    return value is None and default is None


class Writer:
    """Writes any value that a model can hold."""

    def value(self, value: Any) -> Any:
        if isinstance(value, Column | Const | Call):
            return {"expression": write_node(value)}
        if _is_record(type(value)):
            return self.record(value)
        return write_value(value, self.value)

    def record(self, record: Any, **written: Any) -> Saved:
        """A record, some of whose fields may be `written` already."""
        kind: Any = type(record)
        values = {name: getattr(record, name) for name in fields_of(kind) if name not in written}
        for name, value in values.items():
            if not _is_default(value, fields_of(kind)[name][1]):
                written[name] = self.value(value)
        saved = {"record": kind.__name__, **written}
        if kind_of(saved) is not kind:
            raise TypeError(f"Two records named {kind.__name__} cannot be told apart. Rename one.")
        return saved


class _AnyName(defaultdict[str, Any]):
    def __contains__(self, name: object) -> bool:
        return True


class Reader:
    """The inverse of `Writer`. `context` has the caller's functions, by name.

    Without one, a model is read only to be checked, and stand-ins take those functions' place.
    """

    def __init__(self, context: Mapping[str, Any] | None, check_functions: bool = True) -> None:
        self._context = _AnyName(lambda: id) if context is None else context
        self._check_functions = check_functions

    def value(self, saved: Any) -> Any:
        if isinstance(saved, dict) and "expression" in saved and len(saved) == 1:
            return read_node(saved["expression"], self._context, self._check_functions)
        if isinstance(saved, dict) and "record" in saved:
            return self.record(kind_of(saved), saved)
        return read_value(saved, self.value)

    def record(self, kind: type[T], saved: Saved, **read: Any) -> T:
        """A record, some of whose fields may be `read` already."""
        fields = fields_of(kind)  # type: ignore[arg-type]
        for name in saved.keys() - {"record", *read}:
            check(name in fields, f"{name!r} is no part of a model in this release")
            read[name] = self.value(saved[name])
        for name, (hint, default) in fields.items():
            check(name in read or default is not _NO_DEFAULT, f"it lacks {name!r}")
            check(name not in read or is_of(read[name], hint), f"{name!r} has the wrong type")
        return kind(**read)


def is_of(value: Any, hint: Any) -> bool:
    """Whether a value has the type of an annotation."""
    origin, arguments = get_origin(hint) or hint, get_args(hint)
    if origin in (Union, types.UnionType):
        return any(is_of(value, option) for option in arguments)
    if origin is Literal:
        return isinstance(value, str | int) and value in arguments
    if origin is Any or not isinstance(origin, type):
        return True
    if origin is float:
        return type(value) in (int, float)
    if not isinstance(value, origin) or (isinstance(value, str) and origin is not str):
        return False
    if not arguments or not isinstance(value, tuple | list | abc.Set | Mapping):
        return True
    if isinstance(value, Mapping):
        return all(is_of(pair, tuple[arguments]) for pair in value.items())  # type: ignore[valid-type]
    if origin is tuple and arguments[-1] is not Ellipsis:
        return len(value) == len(arguments) and all(map(is_of, value, arguments))
    return all(is_of(item, arguments[0]) for item in value)
