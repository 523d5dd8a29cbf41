"""An `Estimate`: the solver's regression, read back as the coefficients θ that users see.

The solver sees block columns: those of [1 X y], shifted and scaled for accuracy, and in an order of
its own. The `design` describes them, and its `positions` give each coefficient's block column. The
regression's `residual` is a combination of those columns: −θ on the predictors, and 1 on the
response. A target is a response column, less any offset.

A category with very many levels is absorbed: it has no columns, and a combination holds its effects
as `offsets`. The coefficients that do have columns are called listed. A column is aliased if it is
a linear combination of earlier ones, and so has no coefficient.
"""

from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

import numpy as np

from lsqformula.formula.design import Design
from lsqformula.linalg.arima import Process
from lsqformula.linalg.block import Combination
from lsqformula.linalg.gram import Gram
from lsqformula.linalg.precise import Array, product
from lsqformula.linalg.solve import Regression
from lsqformula.parallel import cached_property
from lsqformula.solving.family import Family
from lsqformula.solving.loss import Loss
from lsqformula.solving.penalty_results import ElasticNetResult, RemlResult


class Sums(NamedTuple):
    """Over some rows: their count, Σw, Σwr² and Σwy²."""

    rows: int
    weight: float
    ssr: float
    response: float

    @classmethod
    def of(cls, design: Design, gram: Gram, ssr: float, which: int = -1) -> "Sums":
        """Read the sums from a Gram, which is the weighted cross-products of the block columns.

        Target number `which` is the response. Its shift is undone, so that Σwy² is of the user's y.
        """
        y = design.layout.targets[which]
        cross = gram.cross[0]
        shift = design.shift[y]
        squares = cross[y, y] + shift * (2 * cross[0, y] + shift * cross[0, 0])
        return cls(int(gram.count[0]), float(cross[0, 0]), float(ssr), float(squares))

    def merge(self, other: "Sums") -> "Sums":
        """Return the sums over the rows of both."""
        return Sums(self.rows + other.rows, *(a + b for a, b in zip(self[1:], other[1:])))


class Loadings(NamedTuple):
    """Values for each listed coefficient and each absorbed level, along the first axis of each.

    They may be θ itself, its standard errors, or how it depends on some other coordinates.
    """

    listed: Array
    levels: Array | None


@dataclass(frozen=True, eq=False)
class Estimate:
    """What an estimator found: the coefficients, their sums of squares, and how it found them."""

    design: Design
    regression: Regression
    sums: Sums
    pinned: dict[int, float] = field(default_factory=dict)  # coefficients held at a bound
    notes: tuple[str, ...] = ()  # sentences for the summary
    loss: Loss | None = None  # of a fit by reweighting, at the scale that it found
    deviance: float | None = None  # under a family, whose `sums` are on the response's scale
    working_sums: Sums | None = None  # of its last reweighted fit; `ssr` is Pearson's statistic
    quantile: float | None = None  # the quantile that was fitted, in place of the mean
    elastic_net: ElasticNetResult | None = None
    reml: RemlResult | None = None
    process: Process | None = None  # of ARIMA errors
    # Under the exact ARIMA likelihood a residual r has the variance f·σ², and `sums` has Σr²/f.
    log_determinant: float | None = None  # Σ log f
    unscaled_ssr: float | None = None  # Σr², by which edited rows are noticed
    instrument_tests: dict[str, float] | None = None  # first-stage F, Sargan and Wu-Hausman
    nonnegative: bool = False  # whether predictions of least squares are raised to zero
    ceiling: float | None = None  # under the log link, the most that it predicts
    constrained: bool = False  # whether equalities tie some coefficients
    linearised: bool = False  # whether the columns are a curve's derivatives at θ, not terms
    effective_parameters: float | None = None  # if they are fewer than the rank
    # An iterative fit is exact only to a share of this size, which no outlier sways.
    typical_response: float | None = None
    aliasing_cause: Literal["float32", "size"] | None = None  # of aliasing by rounding

    @property
    def family(self) -> Family | None:
        return self.loss if isinstance(self.loss, Family) else None

    @property
    def linear_sums(self) -> Sums:
        """The sums of the least squares problem that gave the regression.

        Under a family, that is the last reweighted one.
        """
        return self.working_sums or self.sums

    @property
    def residual_squares(self) -> float:
        """Σwr², as a pass over the training rows finds it."""
        return self.sums.ssr if self.unscaled_ssr is None else self.unscaled_ssr

    def capped(self, linear_predictor: Array) -> Array:
        """Lower the linear predictor to where it gives the ceiling, if there is one."""
        if self.ceiling is None:
            return linear_predictor
        return np.minimum(linear_predictor, np.log(self.ceiling))

    def mean(self, linear_predictor: Array) -> Array:
        """Return the predictions for some values of the linear predictor."""
        return self.uncapped_mean(self.capped(linear_predictor))

    @np.errstate(over="ignore")
    def uncapped_mean(self, linear_predictor: Array) -> Array:
        """Return `mean` without its ceiling, which the end of an interval may pass."""
        if self.nonnegative:
            return np.maximum(linear_predictor, 0.0)
        return linear_predictor if self.loss is None else self.loss.mean(linear_predictor)

    @cached_property
    def baseline(self) -> int | None:
        """The absorbed level whose effect is the intercept, or None if there is no such level.

        That is the level which the category's coding omits, or if it has no rows, the first that
        has.
        """
        piece = self.design.absorbed  # the description of that category
        absorber = self.regression.absorber
        if piece is None or absorber is None:
            return None
        if not (self.design.intercept and self.design.absorbs_constant):
            return None
        picks = piece.codings[0].picks  # the levels that have coefficients, in increasing order
        weights = absorber.weights
        assert picks is not None
        omitted = int(np.count_nonzero(picks == np.arange(len(picks))))
        return omitted if weights[omitted] else int(np.argmax(weights > 0))

    @property
    def parameters(self) -> float:
        """The degrees of freedom that it spends: its rank, or under a penalty what is effective."""
        effective = self.effective_parameters
        return self.regression.rank if effective is None else effective

    @property
    def restricted(self) -> bool:
        """Whether θ is tied by more than the data, so that terms cannot just be left out."""
        return self.linearised or self.constrained

    @property
    def instrumented(self) -> bool:
        """Whether θ comes from two stages, and so maximises no likelihood."""
        return self.instrument_tests is not None

    @property
    def coordinates(self) -> int:
        """How many orthonormal coordinates the covariance is held in.

        There is one for each direction in which θ is free, and one for the baseline level's mean.
        """
        return len(self.regression.root) + (self.baseline is not None)

    def loadings(self, combination: Combination, low: Array | None = None) -> Loadings:
        """Rewrite combinations of the block columns as coefficients of the user's own columns.

        The results have a column for each combination. Absorbed levels become differences from the
        baseline, whose effect joins the intercept. `low` may hold further digits of the
        combinations.
        """
        design = self.design
        matrix = combination.matrix
        if not (design.shifted_columns or design.centred_powers or design.absorbed_levels):
            return Loadings(matrix.take(design.positions, axis=0), None)

        unshifted = _unshifted(design, matrix, low)
        listed = unshifted[design.positions]
        constant = unshifted[0]
        levels = None if combination.offsets is None else -combination.offsets
        if levels is not None and self.baseline is not None:
            constant, levels = constant + levels[self.baseline], levels - levels[self.baseline]
        elif levels is not None and design.absorbs_constant:
            levels[: design.absorbed_codings[0].level_count] += constant
        if design.intercept:
            listed[0] = constant
        return Loadings(listed, levels)

    @cached_property
    def aliased(self) -> Array:
        """A mask of the listed coefficients that are aliased."""
        mask = np.zeros(self.design.layout.size, bool)
        mask[self.regression.aliased] = True
        return mask[self.design.positions]

    @cached_property
    def theta(self) -> Loadings:
        """The coefficients, with NaN where nothing determines them."""
        regression = self.regression
        low = None if regression.low is None else -regression.low
        listed, levels = self.loadings(-regression.residual, low)
        listed = np.where(self.aliased, np.nan, listed[:, 0] + 0.0)
        listed[list(self.pinned)] = list(self.pinned.values())
        if levels is not None and regression.absorber is not None:
            levels = np.where(regression.absorber.weights > 0, levels[:, 0], np.nan)
        return Loadings(listed, levels)

    def detached(self) -> "Estimate":
        """Return a copy without what serves only further passes over the rows."""
        absorber = self.regression.absorber
        if absorber is None:
            return self
        return replace(self, regression=replace(self.regression, absorber=absorber.detached()))

    def theta_under(self, design: Design) -> Array:
        """Return θ by the listed names of another design, with NaN for names that it lacks."""
        if self.design is design or self.design.names == design.names:
            return self.theta.listed
        by_name = dict(zip(self.design.all_names, self.joined(self.theta)))
        return np.array([by_name.get(name, np.nan) for name in design.names])

    def joined(self, values: Loadings) -> Array:
        """Merge listed and absorbed values into one array, in the order of their names."""
        if values.levels is None:
            return values.listed
        return self.design.in_order_of_names(values.listed, values.levels)


def _unshifted(design: Design, matrix: Array, low: Array | None) -> Array:
    """Convert coefficients of the shifted and scaled block columns to those of the originals.

    `matrix` is (block columns, combinations). Beyond scaling, the conversion changes only the
    constant, and centred powers by the binomial theorem. Those sums cancel, so they use extended
    precision if `low` has further digits of `matrix`.
    """

    def combine(columns: Array, weights: Array) -> Array:
        """Return `weights @ matrix[columns]`."""
        if low is None:
            return weights @ matrix[columns]
        head, tail = product(weights[None], matrix[columns])
        return (head + (tail + weights @ low[columns]))[0]

    scale = design.scale
    unshifted = matrix * scale[:, None]
    to_constant = -design.shift * scale
    to_constant[0] = 1.0
    involved = {0, *design.shifted_columns}
    # Raw powers may be fitted as powers of x − c. `change` expands those in 1, x, x², ...
    for span, change in design.centred_powers:
        columns = np.arange(span.start, span.stop)
        involved.update(columns.tolist())
        constant, *powers = (weights * scale[span] for weights in change)
        to_constant[span] += constant
        for k, column in enumerate(columns):
            unshifted[column] = combine(columns[k:], powers[k][k:])
    columns = np.array(sorted(involved))
    unshifted[0] = combine(columns, to_constant[columns])
    return unshifted


def misplaces_powers(design: Design, regression: Regression) -> bool:
    """Return whether a polynomial has an aliased power below one that is kept.

    Raw powers are fitted as powers of x − c. Expanding a kept (x − c)³ would then give a
    coefficient to an aliased x², so the caller must fit again without centring.
    """
    for columns, _ in design.centred_powers if len(regression.aliased) else ():
        aliased = np.isin(np.arange(columns.start, columns.stop), regression.aliased)
        if (aliased[:-1] > aliased[1:]).any():
            return True
    return False
