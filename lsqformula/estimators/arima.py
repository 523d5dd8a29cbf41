"""A regression whose errors are an ARIMA process.

The model is y = xᵀβ + u, where u follows the process of `linalg.arima`. The fit maximises the exact
likelihood, or minimises the conditional sum of squares (CSS); `linalg.arima_likelihood` has both.
The fitted values are predictions one step ahead, and the residuals are their errors.

A *stack* is a set of series with the same length and holes. A *root* is a matrix R for which σ²·RRᵀ
is the covariance of the coefficients. The *linearised* model is the linear one whose columns are
the derivatives of the prediction by each coefficient.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from lsqformula import limits
from lsqformula.errors import (
    DataError,
    FormulaError,
    OptionError,
    check_limit,
    listing,
    one_of,
    whole_number,
)
from lsqformula.estimators import tangent
from lsqformula.estimators.base import Estimator
from lsqformula.estimators.least_squares import LeastSquares
from lsqformula.formula import expression
from lsqformula.formula.design import Design
from lsqformula.formula.expression import Call, Const, Named, Node, call, column_names, reach
from lsqformula.formula.formula import Formula
from lsqformula.formula.terms.derivatives import combination
from lsqformula.linalg import gram as grams
from lsqformula.linalg.arima import Orders, Process
from lsqformula.linalg.arima_likelihood import Likelihood, Stack
from lsqformula.linalg.arrays import ArrayRows
from lsqformula.linalg.block import Block, Combination
from lsqformula.linalg.precise import EPS, Array
from lsqformula.linalg.solve import Regression, Rounding, System, solve
from lsqformula.solving import faults, filters
from lsqformula.solving.covariance import Covariance, StandardErrors
from lsqformula.solving.estimate import Estimate, Sums
from lsqformula.solving.problem import Problem

# A column whose differences are this small a share of it repeats, but for rounding.
_REPEATING = 1e-12
# Errors this small a share of the response are only its rounding.
_ROUNDING = 16 * EPS
_AT_EDGE = (
    "The moving average lies at the edge of invertibility, as when a series is differenced too "
    "often. Its standard errors are not to be trusted."
)


@dataclass(frozen=True, repr=False)
class Arima(Estimator):
    """Maximises the likelihood over the regression's coefficients and the process's."""

    orders: Orders
    exact: bool = True  # or else by conditional least squares
    keywords = ("errors",)
    gaussian = True
    storage = "dense"

    @classmethod
    def from_keywords(cls, **given: Any) -> Estimator:
        errors = given["errors"]
        if not isinstance(errors, Arima):
            raise OptionError(
                f"errors= takes a process such as lsq.arima(0, 1, 1), not {errors!r}. For robust "
                "standard errors, use cov_type=."
            )
        return errors

    @classmethod
    def of(
        cls, p: int, d: int, q: int, seasonal: Sequence[int] | None, method: str = "exact"
    ) -> "Arima":
        """Check the orders and method that a user gave, and return their estimator."""
        given = [p, d, q]
        if seasonal is not None:
            if not (isinstance(seasonal, tuple | list) and len(seasonal) == 4):
                raise OptionError(
                    f"seasonal= is (P, D, Q, period), as in (0, 1, 1, 12), not {seasonal!r}."
                )
            given += seasonal
        least = 0, 0, 0, 0, 0, 0, 2  # the last is the period
        orders = Orders(*map(whole_number, given, Orders._fields, least))
        check_limit(
            max(orders[:-1]), limits.DEGREE, "An order is {}", "For a long lag, use seasonal=."
        )
        check_limit(orders.depth, limits.LOOKBACK, "The longest lag is {}", "Use a shorter period.")
        return cls(orders, one_of(method, "method", ("exact", "css")) == "exact")

    def __repr__(self) -> str:
        text = ", ".join(map(str, self.orders[:3]))
        if any(self.orders[3:6]):
            text += f", seasonal={self.orders[3:]}"
        return f"arima({text})" if self.exact else f"arima({text}, method='css')"

    @property
    def method(self) -> str:
        return f"errors={self}"

    def narrowed(self, formula: Formula) -> Formula:
        """Refuse lags of the response, and leave out the rows that the process takes as given."""
        (name, response), *others = formula.responses
        if others:
            raise FormulaError("errors= takes one response. Stack the series, and use fit_by.")
        if reach(response) or reach(response, ahead=True):
            raise FormulaError(
                f"With errors=, the response {name} cannot read other steps. For differences, give "
                "d, as in lsq.arima(0, 1, 1)."
            )
        response_columns = set(column_names(response))
        for term, node in formula.parts[1:]:
            if reach(node) and response_columns & set(column_names(node)):
                raise FormulaError(
                    f"With errors=, the term {term} cannot lag the response. Give p instead, as in "
                    "lsq.arima(2, 0, 0)."
                )
        # This offset of zero puts the rows in time order, and leaves out the first of each series.
        needed = call("lag", response, 0), *expression.inputs(*formula.nodes)
        orders = self.orders
        # A forward fold needs two of the longest lags, and two rows for each coefficient.
        longest_lags = orders.depth - orders.given(self.exact)
        least = 2 * (longest_lags + len(orders.names) + len(formula.terms))
        start = filters.rows_with_innovations(orders, self.exact, needed)
        start = start._replace(options=(("needs", Const(least)),))
        return replace(formula, offsets=(*formula.offsets, Named("", start)))

    def names(self, design: Design) -> list[str]:
        return [*self._columns(design), *self.orders.names]

    def _columns(self, design: Design) -> dict[str, Node]:
        """Return the regression's columns by name, without the intercept if it is differenced."""
        if both := [name for name in self.orders.names if name in design.names]:
            raise FormulaError(f"The column {both[0]!r} has the name of a coefficient. Rename it.")
        removed = int(design.intercept and self.orders.d + self.orders.D > 0)
        return dict(list(zip(design.names, filters.columns_of(design)))[removed:])

    def fit(self, problem: Problem) -> Estimate:
        """Search for the process, with β at its best, and return the linearised model at θ̂."""
        series = _Series(self, self._columns(problem.design), problem)
        likelihood = series.likelihood
        names = self.names(problem.design)
        if series.is_fitted_exactly:  # which leaves nothing to learn a process from
            process, _ = likelihood.process_at(np.zeros(len(self.orders.names)))
            return series.estimate(process, names, root=None)
        minimum = likelihood.maximum()
        process, _ = likelihood.process_at(minimum.point)
        if not minimum.converged:
            where = tangent.format_parameters(self.orders.names, process.coefficients)
            raise DataError(
                f"The fit did not converge: it had not settled at {where}. Use lower orders, or "
                "difference a series that drifts."
            )
        at_bound = (np.abs(minimum.point) >= likelihood.bounds) & likelihood.identified
        _, ma, _, sma = self.orders.split(at_bound)
        at_edge = ma.any() or sma.any()
        # The edge is a true maximum of the exact likelihood, but only a bound on the squares.
        root = None if at_edge and not self.exact else likelihood.root(minimum)
        estimate = series.estimate(process, names, root)
        return replace(estimate, notes=(_AT_EDGE,)) if at_edge else estimate

    def covariance(
        self, problem: Problem, estimate: Estimate, asked: StandardErrors
    ) -> Covariance | None:
        """Return the covariance of the linearised model, whose rows are weighted by precision.

        The exact likelihood's is its inverse Hessian, as in R, where σ² is Σr²/f over all n rows.
        """
        if not self.exact:
            return LeastSquares().covariance(problem, estimate, asked)
        weights = filters.weight_of_rows(estimate.design)
        weighted = problem.reweighted(lambda b, rows: b._replace(weights=rows.evaluate(weights)))
        covariance = LeastSquares().covariance(weighted, estimate, asked)
        if covariance is None or covariance.kind != "nonrobust":
            return covariance
        return replace(covariance, meat=covariance.meat.times(covariance.df / estimate.sums.rows))


class _Series:
    """A problem's columns in memory, differenced series by series.

    Each filter starts with its series, and the likelihood counts the errors of the problem's own
    rows. It is given orthonormal columns and the residuals of least squares on the differences, so
    that it loses no digits to a large level or to collinearity. `start` is that regression.
    """

    def __init__(self, arima: Arima, columns: dict[str, Node], problem: Problem) -> None:
        self.arima = arima
        self.columns = list(columns.values())
        self.problem = problem
        design = problem.design
        *self.offsets, (_, first_rows) = design.offsets  # the last is the one that `narrowed` added
        assert isinstance(first_rows, Call)
        # This is 0 in each complete row, and NaN in any other.
        self.complete = filters.rows_with_innovations(
            Orders(0, 0, 0), arima.exact, first_rows.args[1:]
        )
        regression = replace(design, offsets=tuple(self.offsets))
        self.target = regression.targets[0].node

        table = problem.rows.head
        rows = table.rows()
        present = ~np.isnan(rows.evaluate(self.complete))
        evaluated = map(rows.evaluate, (*self.columns, self.target))
        values = np.array([np.broadcast_to(column, table.size) for column in evaluated], float)
        if not (np.isfinite(values) | ~present).all():
            raise faults.non_finite_error(faults.count_non_finite(regression, rows.where(present)))
        used = problem.rows.selection.mask(table)
        if used is None:
            used = np.ones(table.size, bool)
        self.response = rows.evaluate(design.responses[0].node)[used]
        runs = filters.runs_of(table, present, used)
        if not arima.exact:
            filters.refuse_holes(table, runs, self.complete)
        self.stacks = self._stacks(values, runs, used)

        differences = np.hstack(
            [stack.differences.reshape(len(values), -1) for stack in self.stacks]
        )
        sizes = np.abs(values).max(axis=1, where=present, initial=0.0)
        self._check_identified(differences[:-1], sizes[:-1], list(columns))
        self.start = _regress(differences, np.arange(len(columns)))
        rms = np.sqrt(self.start.ssr[0] / differences.shape[1])
        self.is_fitted_exactly = rms <= _ROUNDING * sizes[-1]
        self.likelihood = Likelihood(
            arima.orders, arima.exact, list(map(self._rotated, self.stacks))
        )

    def _stacks(self, values: Array, runs: list[filters.Run], used: Array) -> list[Stack]:
        """Difference each series, and stack those of one length and the same holes."""
        orders = self.arima.orders
        alike: dict[tuple[int, bytes], list[filters.Run]] = {}
        for run in runs:
            alike.setdefault((run.length, run.holes.tobytes()), []).append(run)
        stacks = []
        for (length, _), group in alike.items():
            counted = np.zeros((len(group), length), bool)
            for row, run in zip(counted, group):
                row[run.steps] = used[run.rows]
            differences = orders.difference(np.stack([values[:, run.filled] for run in group], 1))
            given = orders.given(self.arima.exact)
            stacks.append(Stack(differences, group[0].holes, counted[:, given:]))
        if not stacks:
            raise DataError("No series has a step after those that ARIMA errors take as given.")
        return stacks

    def _rotated(self, stack: Stack) -> Stack:
        """Replace a stack's columns by orthonormal ones, and its response by the residuals."""
        block = Block(stack.differences.reshape(len(stack.differences), -1))
        rotated = np.vstack([self.start.coordinates(block), self.start.residuals(block)])
        return stack._replace(differences=rotated.reshape(-1, *stack.differences.shape[1:]))

    def _check_identified(self, differences: Array, sizes: Array, names: list[str]) -> None:
        """Refuse too few rows, and a column that differencing reduces from its size to nothing."""
        vanishes = (np.abs(differences).max(axis=1) <= _REPEATING * sizes) & (sizes > 0)
        # A column may be constant in just one fold or group, where it is then aliased.
        excused = (np.ptp(differences, axis=1) == 0) & self.problem.rows.already_checked
        lost = vanishes & ~excused
        if lost.any():
            raise DataError(
                f"Differencing removes {listing(np.array(names)[lost].tolist())}. Leave out what "
                "is constant or repeats with the period, or difference less."
            )
        orders = self.arima.orders
        rows = len(self.response)
        count = len(orders.names) + len(names)
        if rows <= count:
            raise DataError(
                f"ARIMA errors take the first {orders.given(self.arima.exact)} steps as given, "
                f"which leaves {rows} for {count} coefficients. Use lower orders, or a longer "
                "series."
            )

    def _linearised(self, beta: Array, process: Process, names: list[str]) -> Problem:
        """Return the linear problem whose columns are the derivatives of the prediction at θ.

        With E for the one-step prediction, ŷ = E(y) + Σ βⱼ·(xⱼ − E(xⱼ)). The process's coefficients
        get columns too, for their standard errors, and the offset takes those out of ŷ again.
        """

        def expected(node: Node, **options: int) -> Node:
            return filters.expected(call("add", node, self.complete), process, **options)

        by_beta = [call("subtract", x, expected(x)) for x in self.columns]
        errors: Node = call("subtract", self.target, combination(beta.tolist(), self.columns))
        if self.is_fitted_exactly:  # so that no rounding is taken for a column
            errors = expression.ZERO
        by_process = [expected(errors, by=k) for k in range(len(process.coefficients))]
        orders = process.orders
        longest = max(stack.differences.shape[2] for stack in self.stacks) + orders.differenced
        memory = min(
            orders.depth + min(process.moving_average.memory, 2 * longest), limits.LOOKBACK
        )
        offset = call(
            "subtract",
            expected(self.target, memory=max(int(memory), 1)),
            combination(process.coefficients.tolist(), by_process),
        )
        offsets = *self.offsets, Named("the ARIMA errors", offset)
        return tangent.problem_of(self.problem, dict(zip(names, by_beta + by_process)), offsets)

    def _jacobian_and_errors(self, beta: Array, process: Process) -> tuple[Array, float]:
        """Return the columns of `_linearised` and then its residuals r, each over √f; and Σr².

        f·σ² is the variance of a row's residual.
        """
        by_stack = []
        squares = 0.0
        free = self.likelihood.identified  # any other gets a column of zeros, and so is aliased
        for error_filter, stack in replace(self.likelihood, stacks=self.stacks).filters(process):
            columns = stack.differences[:-1]
            errors = stack.differences[-1] - np.tensordot(beta, columns, 1)
            errors *= not self.is_fitted_exactly
            by_process = [
                error_filter.derivative(errors, k) * is_free for k, is_free in enumerate(free)
            ]
            matrix = np.array(
                [*map(error_filter.errors, columns), *by_process, error_filter.errors(errors)]
            )
            squares += float((stack.counted(matrix[-1]) ** 2).sum())
            by_stack.append(stack.counted(error_filter.standardised(matrix)))
        return np.hstack(by_stack), squares

    def estimate(self, process: Process, names: list[str], root: Array | None) -> Estimate:
        """Return the estimate under a process, as the linear model of `_linearised`.

        Its covariance inverts the Hessian if `root`, from the likelihood, is given, and else JᵀJ.
        """
        profile = self.likelihood.profile(process)
        to_beta = self.start.root.matrix[:-1]
        beta = to_beta @ profile.beta - self.start.residual.matrix[:-1, 0]
        linear = self._linearised(beta, process, names)
        matrix, squares = self._jacobian_and_errors(beta, process)
        rows = len(self.response)
        positions = linear.design.positions
        regression = _regress(np.vstack([np.ones(rows), matrix, self.response]), positions)
        if root is not None and root.shape[1] == regression.rank:
            count = len(profile.beta)
            whole = np.zeros_like(regression.root.matrix)
            whole[positions] = np.vstack([to_beta @ root[:count], root[count:]])
            regression = replace(regression, root=Combination(whole))
        sums = Sums(rows, float(rows), profile.ssr, float(self.response @ self.response))
        theta = np.append(beta, process.coefficients)
        estimate = replace(tangent.estimate_at(linear, regression, theta, sums), process=process)
        if not process.exact:
            return estimate
        return replace(estimate, log_determinant=profile.log_determinant, unscaled_ssr=squares)


def _regress(matrix: Array, columns: Array) -> Regression:
    """Regress on the variables in some rows of a matrix the variable in the row after them."""
    rows = ArrayRows(matrix.T)
    width = len(matrix)
    rounding = Rounding(np.full(width, EPS), np.zeros(width))
    system = System(columns, np.array([columns.max(initial=-1) + 1]), rounding)
    return solve(system, rows.gram(), partial(grams.accumulate, rows))
