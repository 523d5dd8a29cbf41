"""The list of estimators, and which one a call's options and formula ask for."""

from collections.abc import Mapping
from dataclasses import replace
from numbers import Real
from typing import Any

from lsqformula.errors import OptionError, listing, one_of
from lsqformula.estimators import losses
from lsqformula.estimators.arima import Arima
from lsqformula.estimators.base import Estimator
from lsqformula.estimators.combinations import Part
from lsqformula.estimators.instruments import TwoStage
from lsqformula.estimators.least_squares import LeastSquares
from lsqformula.estimators.nonlinear import Nonlinear
from lsqformula.estimators.penalties.elastic_net import ElasticNet
from lsqformula.estimators.penalties.reml import Reml
from lsqformula.estimators.piecewise import Minimax, SupportVectors
from lsqformula.estimators.quantile import Absolute, Quantile
from lsqformula.formula.expression import term_of
from lsqformula.formula.formula import Formula
from lsqformula.solving.family import Family
from lsqformula.solving.loss import Loss

# The first of these that takes all the caller's keywords makes the estimator.
ESTIMATORS: tuple[type[Estimator], ...] = (LeastSquares, Nonlinear, Arima)
ESTIMATOR_KEYWORDS = frozenset(name for kind in ESTIMATORS for name in kind.keywords)
# Options that `tune` may vary without changing how a formula is read, but for `codes_every_level`.
PENALTY_WEIGHT_KEYWORDS = ("lasso", "ridge", "standardize", "rule")
# Losses with kinks are minimised by linear programs, so each is an estimator of its own.
_KINKED = {"absolute": Absolute(), "max": Minimax()}
_PART_OF_KINKED = {
    Quantile: Part.QUANTILE,
    Minimax: Part.MINIMAX,
    SupportVectors: Part.SUPPORT_VECTORS,
}
_PART_OF_KEYWORD = {
    "ridge": Part.RIDGE,
    "lasso": Part.LASSO,
    "standardize": Part.PENALTY_OPTION,
    "rule": Part.PENALTY_OPTION,
    "unpenalised": Part.PENALTY_OPTION,
    "constraints": Part.EQUALITY,  # inequalities are found once the coefficients have names
    "start": Part.CURVE,
    "errors": Part.ARIMA,
}
# What users of other packages may write for a family.
_OTHER_NAMES = {
    **dict.fromkeys(("logit", "logistic", "bernoulli"), "family='binomial'"),
    "probit": "family='binomial', link='probit'",
    "quasibinomial": "family='binomial', whose errors are robust given trials",
    "quasipoisson": "family='poisson', whose errors are robust",
    **dict.fromkeys(("nb", "negbin", "nbinom"), "family='negative_binomial'"),
}
# Families of other packages, which must not be taken for a misspelling of one of ours.
_LACKED = ("multinomial", "ordinal", "cox", "tweedie", "beta", "inverse.gaussian")
# Values that ask for nothing, as None does.
_IDLE: dict[str, tuple[Any, ...]] = {"ridge": (0,), "loss": ("squared",), "constraints": ([], ())}


def _given(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Return the keywords that ask for something, with `loss=` as a loss or an estimator."""

    def is_idle(name: str, value: Any) -> bool:
        plain = isinstance(value, int | float | str | list | tuple)
        return value is None or (plain and value in _IDLE.get(name, ()))

    given = {name: value for name, value in keywords.items() if not is_idle(name, value)}
    if "loss" in given and (loss := _read_loss(given.pop("loss"))) is not None:
        given["loss"] = loss
    if "family" in given or "link" in given:
        family = _read_family(given.pop("family", "gaussian"), given.pop("link", None))
        given |= {} if family is None else {"family": family}
    return given


def _read_family(name: Any, link: Any) -> Family | None:
    """Return the family that `family=` and `link=` name, or None for least squares."""
    if not isinstance(name, str):
        raise OptionError(f"family= takes a name: one of {listing(losses.FAMILIES)}.")
    if name.lower() in _LACKED:
        raise OptionError(
            f"family={name!r} is not supported. There are {listing(losses.FAMILIES)}."
        )
    if (meant := _OTHER_NAMES.get(name.lower())) is not None:
        raise OptionError(f"family={name!r} is not known. Write {meant}.")
    name = one_of(name, "family", (*losses.FAMILIES, "gaussian"))
    if name == "gaussian":
        if link not in (None, "identity"):
            raise OptionError(f"link={link!r} needs a family, as in family='binomial'.")
        return None
    kind = losses.FAMILIES[name]
    if link is not None and str(link).lower() not in kind.links:
        raise OptionError(f"family={name!r} has no link={link!r}. It takes {listing(kind.links)}.")
    return kind(kind.links[0] if link is None else link.lower())


def _read_loss(loss: Any) -> Loss | Estimator | None:
    """Return what `loss=` names: a loss for the loop, an estimator, or None for the squares."""
    if isinstance(loss, Loss | Quantile | SupportVectors):
        return loss
    if isinstance(loss, str) and loss.lower().startswith("quantile"):
        raise OptionError("Say which quantile, as in loss=lsq.quantile(0.9).")
    named: dict[str, Loss | Estimator | None] = {"squared": None, **_KINKED, **losses.LOSSES}
    return named[one_of(loss, "loss", named)]


def parts_of_keywords(keywords: Mapping[str, Any]) -> dict[Part, str]:
    """Return the parts of a model that some keywords ask for, each as a message would name it."""
    parts = {}
    for name, value in _given(keywords).items():
        if isinstance(value, Loss):
            parts[Part.FAMILY if isinstance(value, Family) else Part.LOSS] = value.title
        elif name == "loss":
            kind = next(kind for kind in _PART_OF_KINKED if isinstance(value, kind))
            parts[_PART_OF_KINKED[kind]] = value.method
        elif name in ("ridge", "lasso") and isinstance(value, str):
            parts[Part.RIDGE_BY_CV if name == "ridge" else Part.LASSO] = f"{name}={value!r}"
        elif name in ("ridge", "lasso") and isinstance(value, Real):
            parts |= {_PART_OF_KEYWORD[name]: f"{name}={float(value):g}"} if value else {}
        else:
            parts[_PART_OF_KEYWORD.get(name, Part.OTHER_ESTIMATOR)] = f"{name}="
    return parts


def parts_of_formula(formula: Formula) -> dict[Part, str]:
    """Return the parts of a model that a formula asks for, each as a message would name it."""
    parts = {}
    for name, node in (formula.factors[i] for i in reversed(formula.used)):
        if term_of(node).penalty:
            parts[Part.REML] = name
    if formula.effects:
        parts[Part.EFFECTS] = "'|'"
    if formula.instruments:
        parts[Part.INSTRUMENTS] = "instruments"
    return parts


def for_keywords(keywords: Mapping[str, Any]) -> Estimator:
    """Return the estimator that some keywords ask for."""
    given = _given(keywords)
    if isinstance(given.get("loss"), Estimator):
        if given.keys() <= {"loss", "lasso"}:  # the table has refused any lasso but 0
            return given["loss"]
    else:
        for kind in ESTIMATORS:
            if given.keys() <= set(kind.keywords):
                return kind.from_keywords(**given)
    first, *others = sorted(f"{name}=" for name in given)
    raise OptionError(f"{first} does not combine with {' and '.join(others)}. Drop one of them.")


def for_formula(formula: Formula, given: Estimator, classical: bool = True) -> Estimator:
    """Return the estimator with what the formula itself asks for, which the table has allowed.

    `classical` says whether the user asked for errors that take a family's variance on trust.
    """
    if formula.instruments:
        return TwoStage.of(formula)
    if not isinstance(given, LeastSquares):
        return given
    if isinstance(given.penalty, ElasticNet):
        return replace(given, penalty=replace(given.penalty, free_terms=formula.unpenalised))
    return replace(given, penalty=Reml(trusts_family=classical)) if formula.penalised else given
