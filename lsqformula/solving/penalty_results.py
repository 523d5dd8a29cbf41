"""What an estimate records about its penalty: the weights λ that were used, and what follows.

Ridge and the lasso have weights that are given or cross-validated. Restricted maximum likelihood
(REML) chooses those of smooth terms and random effects. A piece is a group of a term's columns, and
is known here by its position among all of the model's pieces.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import pandas as pd

from lsqformula.linalg.precise import Array
from lsqformula.solving.smooth_terms import ShrunkenSmooth, SmoothWithLine


@dataclass(frozen=True, eq=False)
class ElasticNetResult:
    """The weights of a ridge or lasso fit, as given or as chosen."""

    lasso: float
    ridge: float
    standardize: bool
    unpenalised: str | None = None  # as the user wrote it
    path: pd.DataFrame | None = None  # the candidates and their test errors, if one was chosen


class Components(NamedTuple):
    """The parameters of the random terms' covariances, which Satterthwaite's formula needs.

    They are each log λ, and each shear, which correlates two of a level's effects. Let c be the
    covariances, over σ², of one level's effects with some function of θ. A parameter lowers that
    function's variance at the rate weight·Σ(aᵀc)(bᵀc), summed over the levels.
    """

    pieces: tuple[int, ...]  # for each parameter, the first piece of its term
    weights: Array  # (parameters,), as is `drifts`
    drifts: Array  # ∂ log σ² / ∂ parameter
    inverse: Array  # the inverse of the information on the parameters
    df: float  # the degrees of freedom that σ² would have if the parameters were known
    pairs: tuple[Array, ...] = ()  # a and b. Older files have none, and their rate is weight·Σcᵀc.


@dataclass(frozen=True, eq=False)
class RemlResult:
    """What restricted maximum likelihood (REML) found for the `s` and `shrink` terms."""

    log_weights: Array  # log λ for each penalty, as the covariance uses it
    edf: dict[str, float]  # each penalised term's effective degrees of freedom
    # By the first piece of each random term, or of curves by level: the covariance, over σ², of
    # one level's coefficients before it has any rows.
    priors: dict[int, Array] = field(default_factory=dict)
    components: Components | None = None
    unbounded: str | None = None  # a term whose variance is too large beside σ² to measure
    smooths: dict[str, SmoothWithLine | ShrunkenSmooth] = field(default_factory=dict)  # by term
    axes: tuple[Array, ...] = ()  # along which each random term's effects have those weights
    singular: tuple[int, ...] = ()  # the first pieces of the terms with a variance at zero
    penalty_value: float = 0.0  # θᵀΛθ
    dispersion: float | None = None  # as REML estimated it, where the family's own is 1
