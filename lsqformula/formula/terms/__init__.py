"""The functions that a formula can call. Each is one `Term`, in a file of this folder.

Every file here is imported with the package, so a new function needs only a file that calls
`register`. A call goes through up to four stages, and its Term fills in those that it needs:

    typed        `bs(x, df=4)`           becomes Call("bs", x, 4, ...)
    learned      from the rows in use    becomes Call("b_spline", x, knots, ...), which is saved
    computed     on any rows             gives a column, or an array with a row for each column
    coded        as a whole factor       gives the labelled columns of a design

A plain `Term` is enough for a function of floats. Its subclasses are the other kinds of function:

    Arithmetic   of floats, with care for large integers, float32 or memory     `+`, `<`, `round`
    Basis        of floats, with several columns                                `bs`, `lags`
    PandasTerm   of anything else, such as text, categories and dates           `lump`, `.dt.hour`
    TimeTerm     of a row's place in time                                       `lag`, `trend`
    FactorTerm   that makes the columns of a whole factor itself                `C`, `s`
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

from lsqformula.data.dtypes import Array, Kind
from lsqformula.formula.nodes import Call, Node


@dataclass(frozen=True, eq=False)
class Term:
    """One function that formulas can call. `name` is the function of its `Call` nodes."""

    name: str
    _: KW_ONLY

    # How it is typed.
    typed: Mapping[str, Callable[..., Node]] | None = None
    """Each name that users type, with the function that makes its node. That function takes a
    `Preview` of the data, then the user's arguments as nodes. A term that learns may leave this
    out: it is then typed as `name`, with the signature of `learn`."""
    shown: str = ""
    """How messages write a call, such as "{0} + {1}", if not as name(arguments). A lone
    symbol goes between any number of arguments."""
    outermost: bool = False
    """Whether it says how a whole factor is used, so that nothing can be computed from it."""
    categories: tuple[int, ...] = ()
    """The positions of the arguments that it reads as categories, and that may be written C(g)."""

    # What it learns from the rows.
    learn: Callable[..., Node] | None = None
    """Returns the node that replaces a call once the rows are known. It takes the call's
    arguments: a `Statistics` for each column, and the value of each constant."""
    learned: str = ""
    """The function of the node that `learn` returns, if this term also computes that node."""
    reads: int = 1
    """How many of the leading arguments it learns from. The first must be a column."""
    is_fixed: Callable[[Call], bool] | None = None
    """Whether a call was given all that it would learn, so that folds need not learn it again."""
    affine: bool = False
    """Whether other rows change its columns, but not what they span along with the constant."""

    # What it gives. A function here takes the `Table` and the call.
    compute: Callable[..., Any] | None = None
    """Returns its values on a block of rows, from its arguments as float64 arrays or constants."""
    domain: Literal["all", "some"] | None = None
    """Whether "all" finite numbers give it a finite value, as for `+`, or only "some", as for
    `log`. Either way it passes on an infinite or undefined argument. None promises neither."""
    kind: Kind | Callable[..., Kind] = "number"
    """Whether its values are numbers, dates, text and so on."""
    whole: bool | Callable[..., bool] = False
    """Whether its numbers are integers by their nature. As levels, they then print as such."""
    test: bool = False
    """Whether its numbers stand for true and false."""
    lacking: Callable[..., Array | None] | None = None
    """Returns the rows that have no value, if those are not just the ones that lack an argument."""
    complete: bool | Callable[[Call], bool] = False
    """Whether it has a value even in the rows that lack its arguments."""
    penalty: Callable[..., Sequence[Array]] | None = None
    """If its coefficients θ are shrunk: returns, for its `Coding`, the matrices D of any penalties
    λ·‖Dθ‖² on roughness. The fit chooses each λ."""

    # How it is loaded.
    check: Callable[[Call], bool] | None = None
    """Whether a call that was read from a file is within the limits on size."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Arithmetic(Term):
    """A function of floats that needs more than to call `compute` on float64."""

    exact: Callable[..., Any] | None = None
    """Does what `compute` does on arrays of Python's integers, for those too large for a float."""
    in_place: bool = False
    """Whether `compute` can write to `out=`, which saves a copy."""
    compared: Callable[..., list[Any]] | None = None
    """For a comparison: returns its arguments on a `Batch`, in the precision to compare them in."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Basis(Arithmetic):
    """A function of floats whose `compute` gives an array of the shape (columns, rows)."""

    labels: Callable[[Call, int], Sequence[str]] | None = None
    """Returns the labels of so many columns of a learned call. By default they count from 1."""
    spans_constant: Callable[[Call], bool] | None = None
    """Whether the columns of a learned call sum to 1, so that one goes beside an intercept."""
    sparse: Callable[..., tuple[Array, Array]] | None = None
    """Like `compute`, where each row has few nonzero values: returns their column numbers, and
    the values. Both have the shape (few, rows)."""
    stacks: bool = False
    """Whether its columns are just its arguments, side by side."""


@dataclass(frozen=True, eq=False, kw_only=True)
class PandasTerm(Term):
    """A function that pandas computes on whole columns, each row by itself."""

    on_series: Callable[..., Any]
    """Returns a Series, from its arguments as Series or constants."""


@dataclass(frozen=True, eq=False, kw_only=True)
class TimeTerm(Term):
    """A function that reads the clock, and perhaps its first argument at other times."""

    on_clock: Callable[..., Any]
    """Returns an array of numbers or a Series, from a whole `Table` in time order and the call."""
    back: Callable[[Call], int] | None = None
    """Returns how many steps earlier a call reads its first argument."""
    ahead: Callable[[Call], int] | None = None
    """Returns how many steps later a call reads its first argument."""
    warm_up: Callable[[Call], tuple[int, int]] | None = None
    """Returns how many steps it takes as given at the start, and how many more a fit needs."""


@dataclass(frozen=True, eq=False, kw_only=True)
class FactorTerm(Term):
    """A function that makes the columns of a whole factor, from levels or samples of the rows."""

    factor: Callable[..., Any]
    """Returns the `Factor`, from its name, the call (arguments learned) and a `FactorLearner`."""
    factor_learns: bool = False
    """Whether `factor` learns more than levels from the rows, so that folds must learn again."""
    outermost: bool = True


TERMS: dict[object, Term] = {}  # by the function of a Call
TYPED: dict[str, Term] = {}  # by the name that users type
LEARNERS: set[str] = set()  # functions whose calls are yet to be learned
TEMPORAL: set[str] = set()  # functions that read the clock, which are of two sorts:
LOOKBACK: set[str] = set()  # those that read their argument at other times,
COUNTERS: set[str] = set()  # and those of the time alone


def register(*terms: Term) -> None:
    """Make functions known to formulas and to saved models."""
    for term in terms:
        names = [term.name, term.learned] if term.learned else [term.name]
        typed = [term.name] if term.learn and term.typed is None else list(term.typed or ())
        assert TERMS.keys().isdisjoint(names) and TYPED.keys().isdisjoint(typed), term.name
        TERMS.update(dict.fromkeys(names, term))
        TYPED.update(dict.fromkeys(typed, term))
        if term.learn or (isinstance(term, FactorTerm) and term.factor_learns):
            LEARNERS.add(term.name)
        if isinstance(term, TimeTerm):
            TEMPORAL.update(names)
            (LOOKBACK if term.back or term.ahead else COUNTERS).update(names)
