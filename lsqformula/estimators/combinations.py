"""The one table of what does not combine. Any pair of parts that it does not list works.

docs/combinations.md shows the same table to users, and a test holds the two together.
"""

from collections.abc import Mapping
from enum import Enum
from typing import NamedTuple

from lsqformula.errors import OptionError
from lsqformula.solving.covariance import StandardErrors


class Part(Enum):
    """Something that a call can ask for, by an option or in its formula, as the manual names it."""

    RIDGE = "`ridge=`"
    RIDGE_BY_CV = '`ridge="cv"`'
    LASSO = "`lasso=`"
    PENALTY_OPTION = "`standardize=` or `unpenalised=`"
    EQUALITY = "`constraints=` with `=`"
    INEQUALITY = "`constraints=` with `>=`"
    LOSS = "Huber"  # or any other loss that the reweighting loop minimises
    FAMILY = "`family=`"
    QUANTILE = "quantile"
    MINIMAX = '`"max"`'
    SUPPORT_VECTORS = "`svr`"
    REML = "`s` or `shrink`"
    EFFECTS = "absorbed effects"
    INSTRUMENTS = "instruments"
    CURVE = "`start=`"
    ARIMA = "`errors=`"
    OTHER_ESTIMATOR = "another estimator"  # one that has been added, and has no row of its own
    WEIGHTS = "`weights`"
    FREQUENCY_WEIGHTS = "`freq_weights`"
    SAMPLING_WEIGHTS = "`sampling_weights`"  # for the HC1 errors that they bring; see WEIGHTS too
    SEARCH = "`compare`"
    HC_ERRORS = "HC errors"
    DEPENDENT_ERRORS = "HAC and clusters"
    BOOTSTRAP = "Bootstrap"
    IMPUTE = "Impute"
    LAZY_SOURCE = "Lazy sources"


class Refusal(NamedTuple):
    """A rule that no part in `first` combines with any part in `second`."""

    first: tuple[Part, ...]
    second: tuple[Part, ...]
    message: str  # with a {} for each of the two, which takes the user's own words for it


_DROP = "{} does not combine with {}. Drop one of them"
_NO_FORMULA = "{} has no valid formula under {}. Drop one of them"
_WHY_SAMPLED = (
    " Sampling weights bring robust standard errors, and those are what has no formula. If you "
    "need only the estimates, give the same column as weights=."
)
_ELASTIC_NET = Part.RIDGE, Part.RIDGE_BY_CV, Part.LASSO
_CONSTRAINTS = Part.EQUALITY, Part.INEQUALITY
_LINEAR_PROGRAMS = Part.QUANTILE, Part.MINIMAX, Part.SUPPORT_VECTORS
# These have solvers of their own, outside the loop that combines a model's parts.
_ON_THEIR_OWN = (*_LINEAR_PROGRAMS, Part.CURVE, Part.ARIMA, Part.OTHER_ESTIMATOR)
_PENALTIES = (*_ELASTIC_NET, Part.PENALTY_OPTION)
_ROBUST = Part.HC_ERRORS, Part.DEPENDENT_ERRORS
_NO_ERRORS = (
    *_ELASTIC_NET,
    Part.INEQUALITY,
    Part.MINIMAX,
    Part.SUPPORT_VECTORS,
    Part.OTHER_ESTIMATOR,
)
_NO_SANDWICH = Part.LOSS, Part.QUANTILE
_USE_BOOTSTRAP = f"{_NO_FORMULA}, or use cov_type='bootstrap'."

# The first refusal that applies gives the message.
REFUSALS = (
    Refusal(
        (Part.REML,),
        (*_PENALTIES, *_ON_THEIR_OWN, Part.INSTRUMENTS),
        "The term {} is penalised by REML, which does not combine with {}. Drop one of them; ns() "
        "and C() are a curve and a category without a penalty.",
    ),
    Refusal(
        (Part.EFFECTS,),
        _ON_THEIR_OWN,
        "A formula with {} does not combine with {}. Drop one of them; C(g) gives effects under "
        "any method.",
    ),
    Refusal(
        (Part.INSTRUMENTS,),
        (*_ELASTIC_NET, *_CONSTRAINTS, Part.LOSS, Part.FAMILY, *_ON_THEIR_OWN),
        "A formula with {} does not combine with {}. Drop one of them.",
    ),
    Refusal((Part.FAMILY,), (Part.LOSS, *_ON_THEIR_OWN), f"{_DROP}."),
    Refusal(
        _CONSTRAINTS,
        (Part.LASSO, Part.RIDGE_BY_CV),
        "{} does not combine with {}. Give a number for ridge= in its place.",
    ),
    Refusal(_CONSTRAINTS, (*_LINEAR_PROGRAMS, Part.ARIMA, Part.OTHER_ESTIMATOR), f"{_DROP}."),
    Refusal(_PENALTIES, _LINEAR_PROGRAMS, f"{_DROP}, or use loss='huber'."),
    Refusal((Part.CURVE, Part.ARIMA), (*_PENALTIES, Part.LOSS, *_LINEAR_PROGRAMS), f"{_DROP}."),
    Refusal((Part.CURVE,), (Part.ARIMA,), f"{_DROP}."),
    Refusal((Part.MINIMAX, Part.ARIMA), (Part.WEIGHTS,), f"{_DROP}."),
    Refusal((Part.ARIMA,), (Part.FREQUENCY_WEIGHTS,), f"{_DROP}."),
    Refusal((*_ROBUST, Part.BOOTSTRAP), _NO_ERRORS, f"{_NO_FORMULA}."),
    Refusal(_ROBUST, _NO_SANDWICH, _USE_BOOTSTRAP),
    Refusal((Part.SAMPLING_WEIGHTS,), _NO_ERRORS, f"{_NO_FORMULA}.{_WHY_SAMPLED}"),
    Refusal((Part.SAMPLING_WEIGHTS,), _NO_SANDWICH, f"{_USE_BOOTSTRAP}{_WHY_SAMPLED}"),
    Refusal((Part.DEPENDENT_ERRORS, Part.BOOTSTRAP), (Part.ARIMA,), f"{_NO_FORMULA}."),
    Refusal(
        (Part.BOOTSTRAP,),
        (Part.EFFECTS,),
        "{} cannot take absorbed effects. Use C(), or cluster= alone.",
    ),
    Refusal((Part.BOOTSTRAP,), (Part.FAMILY,), "{} cannot take {}. Use 'HC3', or cluster= alone."),
    Refusal((Part.BOOTSTRAP,), (Part.REML,), "{} cannot take s() or shrink(). Use 'HC1'."),
    Refusal(
        (Part.SEARCH,),
        (Part.INSTRUMENTS,),
        "{} cannot take instruments. Use fit, for one model at a time.",
    ),
    Refusal(
        (Part.IMPUTE,),
        (Part.CURVE,),
        "{} does not combine with {}, whose formula has no place for an indicator. Use "
        "fillna(x, median(x)) in the formula.",
    ),
    Refusal(
        (Part.ARIMA,),
        (Part.LAZY_SOURCE,),
        "{} needs the rows in memory, to put them in order. Load the columns first.",
    ),
)


def check(asked: Mapping[Part, str]) -> None:
    """Raise `OptionError` if any two parts of a call do not combine.

    `asked` maps each part that the call has to the user's words for it, such as "ridge=", which the
    message quotes.
    """
    if len(asked) < 2:
        return
    for first_parts, second_parts, message in REFUSALS:
        first = next((asked[part] for part in first_parts if part in asked), None)
        second = next((asked[part] for part in second_parts if part in asked), None)
        if first and second:
            raise OptionError(message.format(first, second))


def parts_of_errors(errors: StandardErrors) -> dict[Part, str]:
    """Return the entry that a kind of standard errors adds to the argument of `check`.

    Classical errors combine with everything, and so add none.
    """
    if errors.kind == "nonrobust":
        return {}
    if errors.sampled and errors.kind == "HC1":
        return {Part.SAMPLING_WEIGHTS: "sampling_weights="}
    words = "cluster=" if errors.kind == "cluster" else f"cov_type={errors.kind!r}"
    if errors.kind == "bootstrap":
        return {Part.BOOTSTRAP: words}
    return {Part.HC_ERRORS if errors.kind.startswith("HC") else Part.DEPENDENT_ERRORS: words}
