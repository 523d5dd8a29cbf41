"""What a fit with absorbed effects reports about them."""

import numpy as np
import pandas as pd

from lsqformula.errors import UnavailableError
from lsqformula.formula.design import Coding, Design
from lsqformula.formula.expression import Node, describe
from lsqformula.formula.terms.combinations import crossed
from lsqformula.results.model import Model

# A within sum of squares below this share of Σwy² is rounding: the effects span the response.
_SPANNED = 1e-26


def _require_effects(model: Model, what: str) -> tuple[Coding, ...]:
    if not model.estimate.design.effects:
        raise UnavailableError(f"{what} needs absorbed effects, as in y ~ x | firm + year.")
    return model.estimate.design.effects


def effects(model: Model) -> dict[str, pd.Series]:
    """Each effect's value at each level. The first effect holds the intercept."""
    codings, values = _require_effects(model, "effects"), model.estimate.theta.levels
    assert values is not None
    parts = np.split(values, model.estimate.design.level_starts[1:])
    return {
        c.name: pd.Series(part, _index(c), name=c.name, copy=True)
        for c, part in zip(codings, parts)
    }


def _index(coding: Coding) -> pd.Index:
    levels: pd.Index = coding.levels
    names = list(map(describe, crossed(coding.node)))
    return (
        pd.MultiIndex.from_tuples(levels, names=names) if names[1:] else levels.rename(coding.name)
    )


def rsquared_within(model: Model) -> float:
    """The share that the terms explain of what the effects alone leave."""
    _require_effects(model, "rsquared_within")
    sums, within = model.estimate.sums, model.within_squares
    if not within > _SPANNED * sums.response:
        return np.nan
    return 1 - sums.ssr / within if len(model.estimate.regression.kept) else 0.0


def crossing(*codings: Coding) -> frozenset[Node]:
    """The categories that an effect or term crosses: the same for a^b, b^a and C(a):C(b)."""
    return frozenset(node for coding in codings for node in crossed(coding.node))


def absorbed(design: Design) -> str:
    """The sentence that says what was absorbed."""
    text = ", ".join(f"{c.name} ({c.level_count:,} levels)" for c in design.effects)
    return f"Absorbed effects: {text}."
