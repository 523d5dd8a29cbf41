"""Contrasts: how a category of k levels becomes k - 1 columns. They are formulaic's.

Its objects give the columns and their names. This module finds the object that a formula means, in
R's spelling or patsy's, and turns it into a `Coding`.

A `Coding` describes the columns of one factor of a formula, and its node is the expression that
gives the category's values. The baseline is the level that treatment contrasts give no column.
"""

from collections.abc import Collection, Sequence

import numpy as np
import pandas as pd
from formulaic.transforms import TRANSFORMS
from formulaic.transforms import contrasts as contr
from formulaic.transforms.contrasts import Contrasts

from lsqformula import limits
from lsqformula.data import dtypes
from lsqformula.errors import DataError, FormulaError, check_limit, listing
from lsqformula.formula.coding import Coding
from lsqformula.formula.expression import Node, is_number

# The names under which a formula finds contrasts: R's `contr.sum`, or patsy's `Sum`.
BY_NAME = {
    name: TRANSFORMS[name] for name in ("contr", "Treatment", "Poly", "Sum", "Helmert", "Diff")
}
_TREATMENT = contr.TreatmentContrasts()


def as_contrast(contrast: object) -> Contrasts:
    """Return formulaic's object for contrasts given by name, class, instance or matrix."""
    if isinstance(contrast, str):
        contrast = getattr(contr.ContrastsRegistry, contrast.removeprefix("contr."), None)
    try:
        contrast = contrast() if isinstance(contrast, type) else contrast
        if isinstance(contrast, Contrasts):
            return contrast
        custom = contr.CustomContrasts(contrast)
        if custom.contrasts.ndim == 2:
            return custom
    except (TypeError, ValueError):
        pass
    raise FormulaError(
        "contrasts are contr.treatment, contr.sum, contr.helmert, contr.poly, contr.diff, "
        "contr.SAS or a matrix. For two columns, write C(a):C(b)."
    )


def without_count(
    function: object, args: Sequence[Node], options: Collection[str]
) -> Sequence[Node]:
    """Drop the number of levels from R's `contr.sum(4)`, since formulaic takes none."""
    if not (args and is_number(args[0])):
        return args
    if function is contr.TreatmentContrasts and "base" in options:
        raise FormulaError("Give the baseline alone, as in C(g, base=2).")
    kinds = contr.SumContrasts, contr.PolyContrasts, contr.HelmertContrasts
    return args[1:] if any(function is kind for kind in kinds) else args


def is_matrix(contrast: Contrasts) -> bool:
    """Tell whether the user gave the contrasts as a matrix of their own."""
    return isinstance(contrast, contr.CustomContrasts)


def fixes_levels(contrast: Contrasts) -> bool:
    """Tell whether contrasts were written for a set number of levels."""
    return is_matrix(contrast) or bool(getattr(contrast, "scores", None))


def baseline(contrast: Contrasts, levels: pd.Index, name: str) -> int | None:
    """Return the position of the level that treatment contrasts drop; None for other contrasts."""
    if not isinstance(contrast, contr.TreatmentContrasts):
        return None
    if contrast.base is _TREATMENT.base:
        return int(contrast.get_drop_field(range(len(levels)), reduced_rank=False))
    at = dtypes.position(contrast.base, levels)  # which also finds a level typed as it prints
    if at < 0:
        raise DataError(
            f"The baseline {contrast.base!r} of {name} is not in the rows used. Choose from "
            f"{listing(levels.tolist())}."
        )
    return at


def named_baseline(contrast: Contrasts, levels: pd.Index) -> int | None:
    """Return the baseline's position, if the user named one and it is among the levels."""
    base = getattr(contrast, "base", _TREATMENT.base)
    at = -1 if base is _TREATMENT.base else dtypes.position(base, levels)
    return None if at < 0 else at


def treatment(contrast: Contrasts | None, level: object) -> Contrasts:
    """Return treatment contrasts with the baseline that `base=` gave."""
    if contrast is not None and not isinstance(contrast, contr.TreatmentContrasts):
        raise FormulaError("base= goes with contr.treatment only.")
    return contr.TreatmentContrasts(level)


def reference(given: str | float, levels: pd.Index) -> int:
    """Return the position that R's `ref=` or `base=` means: text is a level, a number counts.

    A number that is one level's name and another's position is refused, since it has two readings.
    """
    by_name = dtypes.position(given, levels)
    counts = type(given) in (int, float) and given in range(1, len(levels) + 1)
    if counts and by_name not in (-1, int(given) - 1):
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


def indicators(node: Node, name: str, levels: pd.Index) -> Coding:
    """Code a category in full, with an indicator column for each level."""
    return Coding(node, name, np.arange(len(levels)), None, levels)


def reduced(contrast: Contrasts | None, node: Node, name: str, levels: pd.Index) -> Coding:
    """Code a category with one column fewer than its levels. None means treatment contrasts.

    Treatment contrasts are the indicators less one. formulaic says which one is dropped and how
    the rest are named, so a category of a million levels needs no matrix.
    """
    contrast = _TREATMENT if contrast is None else contrast
    dropped = baseline(contrast, levels, name)
    if dropped is None:
        return _by_matrix(contrast, node, name, levels)
    picks = np.arange(len(levels) - 1)
    picks[dropped:] += 1
    return Coding(node, name, picks, None, levels, prefix=_prefix(contrast, range(len(levels))))


def _prefix(contrast: Contrasts, levels: Sequence[object]) -> str:
    """Return what formulaic puts before a level in a column's name, as the "T." of `g[T.b]`."""
    return str(contrast.get_factor_format(levels).format(name="", field=""))[1:-1]


def _by_matrix(contrast: Contrasts, node: Node, name: str, levels: pd.Index) -> Coding:
    """Code a category by the matrix of contrasts such as sum, Helmert or polynomial ones."""
    if len(levels) == 1:
        return Coding(node, name, np.arange(0), None, levels)
    most = limits.DEGREE if isinstance(contrast, contr.PolyContrasts) else limits.BASIS_COLUMNS
    what = f"The term {name} has contrasts over {{}} levels"
    check_limit(len(levels), most, what, "Use the default treatment contrasts.")
    listed = levels.tolist()
    try:
        matrix = np.array(contrast.get_coding_matrix(listed), float).T
        fields = [str(field) for field in contrast.get_coding_column_names(listed)]
        prefix = _prefix(contrast, listed)
    except Exception as error:
        raise FormulaError(
            f"The contrasts of {name} do not fit its {len(levels)} levels: {error}"
        ) from error
    return Coding(node, name, np.arange(len(matrix)), fields, levels, matrix, prefix)
