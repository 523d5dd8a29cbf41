"""What nonlinear fits share: the linear model of the Jacobian, and the check that θ is a minimum.

Near its optimum θ̂ a nonlinear model is linear in its parameters: f(θ) ≈ Jθ + (f(θ̂) − Jθ̂). Its
estimate is that linear model, with a column for each parameter's derivative, and the rest as an
offset. Standard errors, prediction and saving then need nothing of their own.

A `Problem` is a model's columns on some rows. Its `design` lists those columns as pieces, each with
the expression (`Node`) that computes it. A `residual` here is not a vector of rows, but the weights
on the columns that give one: −θ on the predictors, and 1 on the response. A `Tangent` holds the
Jacobian J at one point, as the `factor` R of J = QR.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from lsqformula.errors import DataError, listing
from lsqformula.formula.coding import Coding, Piece
from lsqformula.formula.expression import Named, Node
from lsqformula.linalg.block import Combination
from lsqformula.linalg.marquardt import Descent, Tangent
from lsqformula.linalg.precise import Array
from lsqformula.linalg.solve import Regression
from lsqformula.solving.estimate import Estimate, Sums
from lsqformula.solving.problem import Problem

# Derivatives this close to dependent are dependent, if they are exact, or if they are differences.
_DEPENDENT, _DEPENDENT_DIFFERENCES = 1e-11, 1e-8
# A parameter is named in a message if it moves by this share of what the leading one does.
_INVOLVED = 0.05


def problem_of(
    problem: Problem, derivatives: Mapping[str, Node], offsets: Sequence[Named]
) -> Problem:
    """Return the problem of regressing the same response, less `offsets`, on the Jacobian.

    `derivatives` holds the expression for each parameter's column.
    """
    pieces = tuple(Piece(name, (Coding(node, name),)) for name, node in derivatives.items())
    design = replace(
        problem.design, offsets=tuple(offsets), intercept=False, pieces=pieces, origin=None
    )
    return Problem(design, problem.rows, rewrite=problem.rewrite)


def estimate_at(problem: Problem, regression: Regression, theta: Array, sums: Sums) -> Estimate:
    """Return the estimate with coefficients θ, for a problem whose offset is f(θ) − Jθ."""
    design = problem.design
    residual = np.zeros((design.layout.size, 1))
    residual[design.positions, 0] = -theta
    residual[design.layout.targets[0]] = 1.0
    regression = regression.target(0).with_residual(Combination(residual))
    return Estimate(design, regression, sums, linearised=True)


def format_parameters(names: Sequence[str], theta: Array) -> str:
    """Format the parameters for a message, as in "a = 1, k = 0.5"."""
    return ", ".join(f"{name} = {value:.6g}" for name, value in zip(names, theta))


def undetermined(tangent: Tangent, exact: bool) -> Array:
    """Return the null space of the Jacobian with unit columns, as orthonormal rows.

    The data do not determine θ in those directions. `exact` says that no derivative is a finite
    difference, which would have fewer digits.
    """
    _, values, directions = np.linalg.svd(tangent.factor / tangent.scales)
    rank = np.count_nonzero(values > (_DEPENDENT if exact else _DEPENDENT_DIFFERENCES))
    return directions[rank:]


def check(search: Descent, names: Sequence[str], remedy: str, exact: bool = True) -> None:
    """Raise `DataError` if a search's parameters are not determined, or it did not converge.

    The message names the parameters involved, and ends with `remedy`.
    """

    def involved(moves: Array) -> list[str]:
        """Return the names of the parameters that move most along some direction."""
        return [name for name, move in zip(names, moves) if move >= _INVOLVED * moves.max()]

    where = f"at {format_parameters(names, search.theta)}"
    flat = undetermined(search.tangent, exact)
    if len(flat):
        tied = involved(np.linalg.norm(flat, axis=0))
        trouble = "determine {}" if len(tied) == 1 else "tell {} apart"
        raise DataError(f"The data cannot {trouble.format(listing(tied, 12))}, {where}. {remedy}")
    if not search.converged:
        moving = listing(involved(np.abs(search.remaining) * search.tangent.norms), 12)
        raise DataError(f"The fit did not converge: {moving} had not settled {where}. {remedy}")
