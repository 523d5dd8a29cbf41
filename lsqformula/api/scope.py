"""The names that a formula may use besides its columns."""

import sys
from collections import ChainMap
from collections.abc import Mapping
from types import FrameType
from typing import Any

from lsqformula.errors import OptionError

_GO_BETWEENS = ("lsqformula.", "sklearn.", "joblib.")
_COMPREHENSIONS = ("<listcomp>", "<dictcomp>", "<setcomp>", "<genexpr>")


def caller_scope(context: Mapping[str, Any] | None) -> Mapping[str, Any]:
    """`context`, then the locals and globals of the code that called the package."""
    if context is not None and not isinstance(context, Mapping):
        raise OptionError("context= must be a dict from names to functions or constants.")
    frame: FrameType = sys._getframe()
    while frame.f_back and str(frame.f_globals.get("__name__")).startswith(_GO_BETWEENS):
        frame = frame.f_back
    layers: list[Any] = [context or {}, frame.f_locals]
    # A comprehension sees only those of its function's names that its own code mentions.
    while frame.f_back and frame.f_code.co_name in _COMPREHENSIONS:
        frame = frame.f_back
        layers.append(frame.f_locals)
    return ChainMap(*layers, frame.f_globals)
