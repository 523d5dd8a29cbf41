"""From a Gram to an estimate: by least squares, or by a method that starts from it."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from lsqformula import limits, parallel
from lsqformula.errors import DataError, OptionError, check_limit, listing
from lsqformula.formula import hypotheses
from lsqformula.formula.hypotheses import Statement
from lsqformula.linalg import constrained, losses, refinement
from lsqformula.linalg.block import Block, Combination
from lsqformula.linalg.gram import Basis, Gram
from lsqformula.linalg.precise import EPS, Array
from lsqformula.linalg.solve import Regression, solve
from lsqformula.solving.estimate import Estimate, Sums
from lsqformula.solving.options import Options, SupportVectors
from lsqformula.solving.problem import Problem

# Refinement is free up to this many values; raw powers, whose conversion cancels, get more.
_POLISHED_CELLS = 2_000
_POLISHED_POWER_CELLS = 500_000
_RESOLVED = 1e3


class InfeasibleError(OptionError):
    """No coefficients meet the constraints."""


def least_squares(
    problem: Problem,
    gram: Gram,
    ridge: float = 0.0,
    regram: Callable[[Basis], Gram] | None = None,
    columns: Array | None = None,
) -> Regression:
    """The solution for every target, as accurate as the stored values allow."""
    solution = solve(problem.system(ridge, columns), gram, regram or problem.gram)
    design, shape = problem.design, problem.shape
    budget = _POLISHED_POWER_CELLS if design.centred_powers else _POLISHED_CELLS
    plain = not (ridge or shape.groups or shape.dense < shape.columns or columns is not None)
    if plain and gram.count[0] * shape.columns <= budget and not problem.sample.lazy:
        return refinement.polish(solution, replace(problem, keys=None))
    return solution


def estimate(problem: Problem, gram: Gram, solution: Regression, options: Options) -> Estimate:
    """The estimate for the first target, under any constraints or other loss."""
    design = problem.design
    found = Estimate(design, solution.target(0), Sums.of(design, gram, solution.ssr[0]))
    if options.method is None:
        return found
    problem = replace(problem, keys=None)
    if options.constraints:
        statements = _statements(options, found, problem.sample.vetted)
        found = _constrain(found, statements, problem.sample.vetted) if statements else found
    elif options.loss != "squared":
        found = replace(found, solution=_under_loss(problem, found, options.loss))
    ssr = squares(problem, gram, found.solution)
    return replace(found, sums=found.sums._replace(ssr=ssr))


def squares(problem: Problem, gram: Gram, solution: Regression) -> float:
    """Σwr² over a problem's rows: from their Gram, or from the rows if that cancels."""

    def task(blocks: Iterator[Block]) -> float:
        residuals = ((solution.residual.of(b, precise=True)[0], b.weights) for b in blocks)
        return float(sum(r @ (r if w is None else r * w) for r, w in residuals))

    value = gram.squares(solution.residual)
    return problem.reduce(task, float.__add__) if value is None else value


def _statements(options: Options, start: Estimate, partial: bool) -> list[Statement]:
    """The constraints on one fit's coefficients. `partial` rows are a fold or group.

    A term that only related fits have is zero here. What these rows leave undetermined could meet
    any constraint, so one that rests on it is dropped.
    """
    design, terms = start.design, dict(options.related)
    known, width = list(dict.fromkeys((*design.names, *terms))), len(design.names)
    leveled = {p.term for p in design.pieces if any(c.levels is not None for c in p.codings)}
    # A category that lacks the usual baseline has its own, and determines only differences.
    rebased = {name: terms[name] for name in design.baselines if name in known[width:]}
    absent = [terms[name] in leveled and name not in rebased for name in known[width:]]
    free = [*(start.aliased & partial), *absent]

    def is_determined(weights: dict[int, float]) -> bool:
        constant = weights.get(0, 0.0) if design.intercept else 0.0
        for term in rebased.values():
            total = sum(weight for i, weight in weights.items() if terms.get(known[i]) == term)
            if not np.isclose(total, constant):
                return False
        return not any(free[i] for i in weights)

    return [
        statement._replace(weights={i: w for i, w in statement.weights.items() if i < width})
        for statement in hypotheses.read(options.constraints, known)
        if is_determined(statement.weights)
    ]


def _constrain(start: Estimate, statements: list[Statement], partial: bool) -> Estimate:
    solution, names = start.solution, start.design.names
    matrix = np.zeros((len(statements), len(names)))
    for row, statement in zip(matrix, statements):
        row[list(statement.weights)] = list(statement.weights.values())
    null = start.loadings(solution.null).listed
    for statement, row in zip(statements, matrix):
        if (tied := np.abs(row @ null) > 1e-8 * np.abs(row).max()).any():
            involved = np.isin(start.design.positions, solution.aliased[tied])
            aliased = [names[i] for i in np.flatnonzero(involved)]
            raise (DataError if partial else OptionError)(
                f"The constraint {statement.text!r} bears on columns that depend on each other, "
                f"through {listing(aliased)}. Remove that term, or add a small ridge=."
            )
    bounds = np.array([s.value for s in statements]) - matrix @ np.nan_to_num(start.theta.listed)
    equal = np.array([s.equality for s in statements])
    found = constrained.shortest(matrix @ start.loadings(solution.root).listed, bounds, equal)
    if found is None:
        raise InfeasibleError(
            "The constraints are infeasible: no coefficients meet all of "
            f"{listing(dict.fromkeys(s.text for s in statements))}. Relax one."
        )
    step, binding = found
    pinned = {
        index: statement.value / weight + 0.0
        for statement, binds in zip(statements, binding)
        if binds and len(statement.weights) == 1
        for index, weight in statement.weights.items()
    }
    return replace(start, solution=_moved(solution, step), pinned=pinned)


def _moved(solution: Regression, step: Array) -> Regression:
    residual = solution.residual - solution.root.mixed(step[:, None])
    return replace(solution, residual=residual, low=None)


def _gather(problem: Problem, columns: Combination, precise: bool) -> tuple[Array, Array]:
    """Some combinations' values on every row, and the rows' weights."""

    def of(block: Block) -> tuple[Array, Array]:
        values = columns.of(block, precise=precise).T
        return values, np.ones(len(values)) if block.weights is None else block.weights

    parts = problem.reduce(lambda blocks: list(map(of, blocks)), parallel.extend, len(columns))
    values, weights = map(np.concatenate, zip(*parts))
    return values, weights


def _under_loss(problem: Problem, start: Estimate, loss: str | SupportVectors) -> Regression:
    solution, sums = start.solution, start.sums
    limit = limits.HUBER_CELLS if loss == "huber" else limits.LINEAR_PROGRAM_CELLS
    what = f"loss={loss} builds the matrix, which has {{}} values"
    check_limit(sums.rows * len(start.design.names), limit, what, "Fit a sample of the rows.")
    if isinstance(loss, SupportVectors):
        return _support_vectors(problem, start, loss)
    # Orthonormal columns and residuals, all of size one, suit every solver.
    size, reach = np.sqrt(sums.weight), np.inf
    response = np.eye(len(solution.root.matrix))[:, start.design.layout.targets[:1]]
    while sums.ssr and solution.rank:
        wanted = np.hstack([solution.root.matrix * size, solution.residual.matrix, response])
        values, weights = _gather(problem, Combination(wanted), solution.delicate)
        X, r, y = values[:, :-2], values[:, -2], np.abs(values[:, -1])
        # A solver resolves only so far below the largest residual. Past a huge outlier, go again.
        needed = _RESOLVED * np.median(np.abs(r))
        if reach == np.inf:
            reach = np.abs(r).max() or 1.0
        elif y.any() and max(needed, EPS * np.median(y[y > 0])) < reach:
            reach = max(reach / _RESOLVED, needed) / 10
        else:
            break
        solution = _moved(solution, losses.SOLVERS[loss](X, r / reach, weights) * reach * size)
        if loss == "max":
            break
    return solution


def _support_vectors(problem: Problem, start: Estimate, loss: SupportVectors) -> Regression:
    design, solution = start.design, start.solution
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
        solution,
        residual=Combination(residual),
        kept=design.order,
        aliased=solution.aliased[nothing],
        null=solution.null.pick(nothing),
        slack=solution.slack[nothing],
        low=None,
    )
