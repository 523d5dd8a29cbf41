"""Bound formulas, remembered for as long as every name in them means the same."""

from collections.abc import Collection, Iterator, Mapping
from types import ModuleType
from typing import Any

from lsqformula.data.dtypes import is_numeric
from lsqformula.formula.bind import Schema
from lsqformula.formula.formula import Formula, specify

_MOST = 128
_ABSENT = object()
_plans: dict[Any, tuple[Formula, dict[str, Any]]] = {}


class _Watched(Mapping[str, Any]):
    """A scope that notes what was asked of it."""

    def __init__(self, scope: Mapping[str, Any]) -> None:
        self._scope = scope
        self.asked: dict[str, Any] = {}

    def __getitem__(self, name: str) -> Any:
        self.asked[name] = self._scope.get(name, _ABSENT)
        return self._scope[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._scope)

    def __len__(self) -> int:
        return len(self._scope)


def plan(
    formula: str, schema: Schema, scope: Mapping[str, Any], reserved: Collection[str]
) -> Formula:
    """`specify`, without repeating it for a plain formula on the same columns."""
    key = formula if isinstance(formula, str) else None, tuple(schema.columns), frozenset(reserved)
    if known := _plans.get(key):
        spec, asked = known
        same = all(scope.get(name, _ABSENT) is value for name, value in asked.items())
        if same and all(is_numeric(schema.sample(name)) for name in spec.numeric):
            return spec
    watched = _Watched(scope)
    spec = specify(formula, schema, watched, reserved)
    if spec.repeatable and all(_is_steady(*item) for item in watched.asked.items()):
        if len(_plans) >= _MOST:
            _plans.clear()
        _plans[key] = spec, watched.asked
    return spec


def _is_steady(name: str, value: Any) -> bool:
    """Whether the same object is sure to mean the same next time."""
    return value is _ABSENT or name == "hinge" or isinstance(value, int | float | str | ModuleType)
