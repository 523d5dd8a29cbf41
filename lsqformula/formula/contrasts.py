"""Contrasts other than the default: how the levels of a category become one column fewer."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import pandas as pd

from lsqformula import limits
from lsqformula.data import dtypes
from lsqformula.errors import DataError, FormulaError, check_limit, listing
from lsqformula.formula.design import Coding
from lsqformula.formula.expression import Node, is_number

NAMES = ("contr", "Treatment", "Poly", "Sum", "Helmert", "Diff")


def _contr() -> Any:
    from formulaic.transforms import contrasts  # slow to import, and most fits need none of it

    return contrasts


def named(name: str) -> Any:
    """What one of `NAMES` stands for in a formula."""
    from formulaic.transforms import TRANSFORMS

    return TRANSFORMS[name]


def as_contrast(contrast: Any) -> Any:
    """formulaic's object for whatever was given as contrasts."""
    if isinstance(contrast, str):
        contrast = getattr(_contr().ContrastsRegistry, contrast.removeprefix("contr."), None)
    try:
        contrast = contrast() if isinstance(contrast, type) else contrast
        if isinstance(contrast, _contr().Contrasts):
            return contrast
        custom = _contr().CustomContrasts(contrast)
        if custom.contrasts.ndim == 2:
            return custom
    except (TypeError, ValueError):
        pass
    raise FormulaError(
        "contrasts are contr.treatment, contr.sum, contr.helmert, contr.poly, contr.diff, "
        "contr.SAS or a matrix. For two columns, write C(a):C(b)."
    )


def without_count(function: Any, args: Sequence[Node], options: Collection[str]) -> Sequence[Node]:
    """A call's arguments, less the number of levels that R's contrasts take first."""
    if not (args and is_number(args[0])):
        return args
    if function is _contr().TreatmentContrasts and "base" in options:
        raise FormulaError("Give the baseline alone, as in C(g, base=2).")
    kinds = _contr().SumContrasts, _contr().PolyContrasts, _contr().HelmertContrasts
    return args[1:] if any(function is kind for kind in kinds) else args


def is_matrix(contrast: Any) -> bool:
    return isinstance(contrast, _contr().CustomContrasts)


def fixes_levels(contrast: Any) -> bool:
    """Whether a contrast was written for a set number of levels."""
    return is_matrix(contrast) or bool(getattr(contrast, "scores", None))


def baseline(contrast: Any, levels: pd.Index, name: str) -> int | None:
    """The position of the level that treatment contrasts drop, or None for other contrasts."""
    if not isinstance(contrast, _contr().TreatmentContrasts):
        return None
    if contrast.base is _contr().TreatmentContrasts().base:
        return len(levels) - 1 if isinstance(contrast, _contr().SASContrasts) else 0
    if (at := dtypes.position(contrast.base, levels)) < 0:
        raise DataError(
            f"The baseline {contrast.base!r} of {name} is not in the rows used. Choose from "
            f"{listing(levels.tolist())}."
        )
    return at


def named_baseline(contrast: Any, levels: pd.Index) -> int | None:
    """The position of the baseline, if the user named one and it is among the levels."""
    unnamed = _contr().TreatmentContrasts().base
    base = getattr(contrast, "base", unnamed)
    return None if base is unnamed or (at := dtypes.position(base, levels)) < 0 else at


def treatment(contrast: Any, level: Any) -> Any:
    """Treatment contrasts with the baseline that `base=` gave."""
    if contrast is not None and not isinstance(contrast, _contr().TreatmentContrasts):
        raise FormulaError("base= goes with contr.treatment only.")
    return _contr().TreatmentContrasts(level)


def reference(given: Any, levels: pd.Index) -> int:
    """The position that R's `ref=` or `base=` means: text names a level, and a number counts."""
    by_name = dtypes.position(given, levels)
    counts = type(given) in (int, float) and given in range(1, len(levels) + 1)
    if counts and by_name not in (-1, given - 1):
        counted = levels.tolist()[int(given) - 1]
        raise FormulaError(
            f"{given} may be a level, or as in R the position of the level {counted}. Put the one "
            f"that you mean in quotes: '{given}' or '{counted}'."
        )
    if by_name < 0 and not counts:
        raise DataError(
            f"The level {given!r} is not in the rows used. Choose from {listing(levels.tolist())}."
        )
    return int(given) - 1 if counts else by_name


def coding(contrast: Any, node: Node, name: str, levels: pd.Index) -> Coding:
    """The columns of contrasts that are not indicators."""
    if len(levels) == 1:
        return Coding(node, name, np.arange(0), None, levels)
    most = limits.DEGREE if isinstance(contrast, _contr().PolyContrasts) else limits.BASIS_COLUMNS
    what = f"The term {name} has contrasts over {{}} levels"
    check_limit(len(levels), most, what, "Use the default treatment contrasts.")
    listed = levels.tolist()
    try:
        matrix = np.array(contrast.get_coding_matrix(listed), float).T
        fields = [str(field) for field in contrast.get_coding_column_names(listed)]
        prefix = contrast.get_factor_format(listed).format(name="", field="")[1:-1]
    except Exception as error:
        raise FormulaError(
            f"The contrasts of {name} do not fit its {len(levels)} levels: {error}"
        ) from error
    return Coding(node, name, np.arange(len(matrix)), fields, levels, matrix, prefix)
