"""The losses that `loss=` names. Those here are solved on the whole matrix."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from lsqformula import limits, parallel
from lsqformula.errors import OptionError, check_limit, one_of
from lsqformula.estimators.huber import Huber
from lsqformula.estimators.least_squares import Estimator, LeastSquares, estimate_of
from lsqformula.linalg import losses
from lsqformula.linalg.block import Block, Combination
from lsqformula.linalg.precise import EPS, Array
from lsqformula.linalg.solve import Regression
from lsqformula.solving.estimate import Estimate
from lsqformula.solving.problem import Problem

_RESOLVED = 1e3


@dataclass(frozen=True)
class SupportVectors:
    epsilon: float
    C: float

    def __str__(self) -> str:
        return f"svr(epsilon={self.epsilon:g}, C={self.C:g})"


@dataclass(frozen=True)
class Loss(Estimator):
    """Minimises a loss other than squares."""

    name: str | SupportVectors
    keywords = ("loss",)

    @classmethod
    def from_keywords(cls, **given: Any) -> Estimator:
        loss = given["loss"]
        if isinstance(loss, SupportVectors):
            return cls(loss)
        name = one_of(loss, "loss", ("squared", "absolute", "max", "huber"))
        return {"squared": LeastSquares(), "huber": Huber()}.get(name, cls(name))

    @property
    def method(self) -> str:
        return f"loss={self.name}"

    def check(self, weighted: bool) -> None:
        if self.name == "max" and weighted:
            raise OptionError("loss='max' does not combine with weights=. Drop one of them.")

    def fit(self, problem: Problem) -> Estimate:
        return estimate_of(problem, _under_loss(problem, LeastSquares().fit(problem), self.name))


def _moved(regression: Regression, step: Array) -> Regression:
    residual = regression.residual - regression.root.mixed(step[:, None])
    return regression.with_residual(residual)


def _gather(problem: Problem, columns: Combination, precise: bool) -> tuple[Array, Array]:
    """Some combinations' values on every row, and the rows' weights."""

    def of(block: Block) -> tuple[Array, Array]:
        values = columns.of(block, precise=precise).T
        return values, np.ones(len(values)) if block.weights is None else block.weights

    parts = problem.reduce(lambda blocks: list(map(of, blocks)), parallel.extend, len(columns))
    values, weights = map(np.concatenate, zip(*parts))
    return values, weights


def _under_loss(problem: Problem, start: Estimate, loss: str | SupportVectors) -> Regression:
    regression, sums = start.regression, start.sums
    limit = limits.LINEAR_PROGRAM_CELLS
    what = f"loss={loss} builds the matrix, which has {{}} values"
    check_limit(sums.rows * len(start.design.names), limit, what, "Fit a sample of the rows.")
    if isinstance(loss, SupportVectors):
        return _support_vectors(problem, start, loss)
    # Orthonormal columns and residuals, all of size one, suit every solver.
    size, reach = np.sqrt(sums.weight), np.inf
    response = np.eye(len(regression.root.matrix))[:, start.design.layout.targets[:1]]
    while sums.ssr and regression.rank:
        wanted = np.hstack([regression.root.matrix * size, regression.residual.matrix, response])
        values, weights = _gather(problem, Combination(wanted), regression.delicate)
        X, r, y = values[:, :-2], values[:, -2], np.abs(values[:, -1])
        # A solver resolves only so far below the largest residual. Past a huge outlier, go again.
        needed = _RESOLVED * np.median(np.abs(r))
        if reach == np.inf:
            reach = np.abs(r).max() or 1.0
        elif y.any() and max(needed, EPS * np.median(y[y > 0])) < reach:
            reach = max(reach / _RESOLVED, needed) / 10
        else:
            break
        regression = _moved(regression, losses.SOLVERS[loss](X, r / reach, weights) * reach * size)
        if loss == "max":
            break
    return regression


def _support_vectors(problem: Problem, start: Estimate, loss: SupportVectors) -> Regression:
    design, regression = start.design, start.regression
    if not design.intercept or len(design.names) < 2:
        raise OptionError(
            "loss=svr() fits an intercept and at least one term. Remove '0 +', or add a term."
        )
    remedy = "Use loss='absolute' or 'huber'."
    check_limit(start.sums.rows, limits.SVR_ROWS, "loss=svr() was given {} rows", remedy)
    columns = np.append(design.positions[1:], design.layout.targets[0])
    picked = np.eye(design.layout.size)[:, columns] / design.scale[columns]
    values, weights = _gather(problem, Combination(picked), False)
    slopes, intercept = losses.support_vectors(
        values[:, :-1], values[:, -1], weights, loss.epsilon, loss.C
    )
    residual = picked @ np.append(-slopes, 1.0)[:, None]
    residual[0] = -intercept
    # The penalty determines every coefficient.
    nothing = slice(0)
    return replace(
        regression,
        residual=Combination(residual),
        kept=design.order,
        aliased=regression.aliased[nothing],
        null=regression.null.pick(nothing),
        slack=regression.slack[nothing],
        low=None,
    )
