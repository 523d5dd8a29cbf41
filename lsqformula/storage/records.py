"""The package's records as JSON, field by field, and back.

A record is an instance of one of the classes in `names.SAVED_CLASSES`. It is written as
`{"record": its saved name, field: value, ...}`, without the fields that have an empty default.
Reading only looks up names in that table, and checks each value against its field's type.
"""

import dataclasses
import types
from collections import abc, defaultdict
from collections.abc import Mapping
from functools import cache
from typing import Any, Literal, NamedTuple, TypeVar, Union, get_args, get_origin, get_type_hints

from lsqformula.errors import ModelFileError
from lsqformula.formula.expression import Call, Column, Const
from lsqformula.storage.expressions import read_node, write_node
from lsqformula.storage.names import SAVED_CLASSES
from lsqformula.storage.values import check, read_value, write_value

T = TypeVar("T")
Saved = dict[str, Any]
_NO_DEFAULT = dataclasses.MISSING
_SAVED_NAME = {saved.kind: name for name, saved in SAVED_CLASSES.items()}


class _Field(NamedTuple):
    """One field of a record."""

    saved_name: str
    annotation: object
    default: object


@cache
def _fields_of(kind: Any) -> dict[str, _Field]:
    """Return a class's fields, by the names that they have in the code."""
    hints = get_type_hints(kind, localns={"Column": Column, "Const": Const, "Call": Call})
    if issubclass(kind, tuple):
        defaults = {name: kind._field_defaults.get(name, _NO_DEFAULT) for name in hints}
    else:
        defaults = {
            field.name: field.default_factory()
            if callable(field.default_factory)
            else field.default
            for field in dataclasses.fields(kind)
            if field.init
        }
    renamed = SAVED_CLASSES[_SAVED_NAME[kind]].renamed
    return {
        name: _Field(renamed.get(name, name), hints[name], default)
        for name, default in defaults.items()
    }


def _is_default(value: object, default: object) -> bool:
    """Return whether a field is None or empty by default, and so can be omitted from a file."""
    if isinstance(default, tuple | dict | list) and not default:
        return type(value) is type(default) and not value
    return value is None and default is None


class Writer:
    """Writes any value that a model can hold."""

    def value(self, value: Any) -> Any:
        """Return the JSON of an expression, a record, or a plain value that may hold those."""
        if isinstance(value, Column | Const | Call):
            return {"expression": write_node(value)}
        if type(value) in _SAVED_NAME:
            return self.record(value)
        if isinstance(value, tuple) and hasattr(value, "_fields"):  # it would open as a bare tuple
            raise ModelFileError(f"A value of type {type(value).__name__} cannot be saved.")
        return write_value(value, self.value)

    def record(self, record: Any, **written: Any) -> Saved:
        """Write a record. Fields that are `written` already are given by their saved names."""
        kind: Any = type(record)
        for name, field in _fields_of(kind).items():
            value = getattr(record, name)
            if field.saved_name not in written and not _is_default(value, field.default):
                written[field.saved_name] = self.value(value)
        return {"record": _SAVED_NAME[kind], **written}


class _AnyName(defaultdict[str, Any]):
    """A context that claims to have every name."""

    def __contains__(self, name: object) -> bool:
        return True


class Reader:
    """The inverse of `Writer`. `context` has the caller's functions, by name.

    Without one, a model is read only to be checked, and a dummy takes those functions' place.
    """

    def __init__(self, context: Mapping[str, Any] | None, check_functions: bool = True) -> None:
        self._context = _AnyName(lambda: id) if context is None else context
        self._check_functions = check_functions

    def value(self, saved: Any) -> Any:
        """Rebuild an expression, a record or a plain value from its JSON."""
        if isinstance(saved, dict) and "expression" in saved and len(saved) == 1:
            return read_node(saved["expression"], self._context, self._check_functions)
        if isinstance(saved, dict) and "record" in saved:
            name = saved["record"]
            check(name in SAVED_CLASSES, f"{name!r} is no part of a model in this release")
            return self.record(SAVED_CLASSES[name].kind, saved)
        return read_value(saved, self.value)

    def record(self, kind: type[T], saved: Saved, **read: Any) -> T:
        """Read a record. Fields that are `read` already are given by their saved names."""
        fields = _fields_of(kind)  # type: ignore[arg-type]
        known = {field.saved_name for field in fields.values()}
        for name in saved.keys() - {"record", *read}:
            check(name in known, f"{name!r} is no part of a model in this release")
            read[name] = self.value(saved[name])
        values = {}
        for name, (saved_name, annotation, default) in fields.items():
            if saved_name in read:
                check(is_of(read[saved_name], annotation), f"{saved_name!r} has the wrong type")
                values[name] = read[saved_name]
            else:
                check(default is not _NO_DEFAULT, f"it lacks {saved_name!r}")
        return kind(**values)


def is_of(value: Any, hint: Any) -> bool:
    """Return whether a value has the type of an annotation, checking containers item by item.

    This is how a loaded field is checked. An annotation that cannot be checked, such as `Any`,
    passes. An int passes for a float, and text does not pass for a sequence.
    """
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
