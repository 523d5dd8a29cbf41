"""Working problems: the weighted least squares problems that approximate a loss near a fit.

With a row's score ψ and a curvature h, the working response is η + ψ/h and the weight is w·h.
Whatever h is, the gradient at the fit is that of the loss, so the solution lies downhill.

A block is some rows of [1 X y], as arrays.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from lsqformula.formula.design import Design
from lsqformula.formula.evaluate import Batch
from lsqformula.linalg import gram as grams
from lsqformula.linalg.absorb import CrossedAbsorber
from lsqformula.linalg.block import Block, Combination
from lsqformula.linalg.gram import Gram
from lsqformula.linalg.precise import Array
from lsqformula.solving import fitted_rows, level_means
from lsqformula.solving.estimate import Estimate
from lsqformula.solving.family import Family
from lsqformula.solving.loss import FittedRows, Loss
from lsqformula.solving.problem import Problem

# Gives each row's weight in a step, before the user's own weights.
Curvature = Callable[[FittedRows], Array]
# A row on the far wrong side of a family's fit has almost no curvature. These floors keep its
# working response within so far of η, and every weight above zero.
_FARTHEST, _LIGHTEST = 1e6, 1e-100
# The loosest tolerance for crossed effects. Like the error, it falls with the step's square.
_LOOSEST = 1e-4
# The share of the way from y to its mean at which μ starts. Under the log link, a μ that is too
# large comes down by at most 1 in η at each step, so amounts start nearer to y.
_START_OF_PROBABILITIES, _START_OF_AMOUNTS = 1 / 2, 1 / 6
# A mean that allows for the row's effects is a better guess than y itself.
_START_BESIDE_EFFECTS = 0.8


class Measures(NamedTuple):
    """What a pass finds of a fit, and of the step that led to it."""

    loss: float = 0.0  # Σw·deviance, up to a constant
    largest: float = 0.0  # the largest change in any row's η
    wrong: float = 0.0  # the largest, apart from moves toward a bound that the response lies at

    def merge(self, other: "Measures") -> "Measures":
        largest, wrong = map(max, self[1:], other[1:])
        return Measures(self.loss + other.loss, largest, wrong)


class _Pass(NamedTuple):
    """What `expand` gathers from some blocks."""

    gram: Gram
    measures: Measures
    weights: list[Array]

    def merge(self, other: "_Pass") -> "_Pass":
        gram = self.gram.merge(other.gram)
        return _Pass(gram, self.measures.merge(other.measures), self.weights + other.weights)


def working_problem(
    problem: Problem, estimate: Estimate, loss: Loss, curvature: Curvature
) -> Problem:
    """Return the working problem at an estimate, with the given curvature."""
    estimate = fitted_rows.for_workers(estimate)

    @np.errstate(all="ignore")
    def rewrite(block: Block, batch: Batch) -> Block:
        rows = fitted_rows.evaluate(estimate, block, batch)
        return _rewritten(estimate.design, loss, block, rows, loss.score(rows), curvature(rows))

    return problem.reweighted(rewrite, _dispersion(loss))


def pseudo_data(problem: Problem, estimate: Estimate, loss: Loss) -> Problem:
    """Return the working problem from which a penalty can be chosen, as it is for the squares.

    Its curvature is the expected one. For an M-estimate that is a constant, which is left out of
    the weights. Outliers are then pulled in toward the fit, and least squares on these rows has, in
    large samples, the variance of the M-estimate on the real ones.
    """
    if isinstance(loss, Family):
        return working_problem(problem, estimate, loss, loss.fisher_weights)
    target = estimate.design.layout.targets[0]

    def rewrite(block: Block, batch: Batch) -> Block:
        rows = fitted_rows.evaluate(estimate, block, batch)
        block.dense[target] += loss.score(rows) / loss.information
        return block

    return problem.reweighted(rewrite)


def near_responses(problem: Problem, family: Family, mean: float) -> Problem:
    """Return the working problem that needs no fit: each μ is y, moved toward its mean.

    Beside effects that is the mean at the row's own levels, which saves several steps.
    """
    design = problem.design
    target, last = design.layout.targets[[0, -1]]
    share = _START_OF_PROBABILITIES if family.is_probability else _START_OF_AMOUNTS
    by_level = None
    if design.effects:
        share = _START_BESIDE_EFFECTS
        by_level = level_means.fit(problem, family)

    @np.errstate(all="ignore")
    def rewrite(block: Block, batch: Batch) -> Block:
        response = block.dense[last] + design.shift[last]
        typical = mean if by_level is None else by_level.means(batch)
        eta = family.link.of(response + share * (typical - response))
        block.dense[target] = eta if design.offset is None else eta - batch.evaluate(design.offset)
        weights = np.ones(batch.size) if block.weights is None else block.weights
        rows = FittedRows(response, eta, response - eta, weights)
        return _rewritten(
            design, family, block, rows, family.score(rows), family.fisher_weights(rows)
        )

    return problem.reweighted(rewrite, _dispersion(family), provisional=True)


def expand(
    problem: Problem,
    estimate: Estimate,
    step: Combination | None,
    last_step: float,
    expected: bool = False,
) -> tuple[Problem | None, Measures]:
    """Return the working problem for Newton's method, with its Gram, and measures of the fit.

    Both come from one pass. The problem is None if the weights overflow. `expected` asks for a
    family's expected curvature, which makes it Fisher scoring. After a step longer than
    `last_step` another will follow, so crossed effects are solved only as finely as that needs.
    """
    loss = estimate.loss
    assert loss is not None
    curvature = None
    if expected and isinstance(loss, Family) and not loss.canonical:
        curvature = loss.fisher_weights
    # Only these travel to a cluster's workers, never the rows.
    of_block = partial(_expand_block, fitted_rows.for_workers(estimate), curvature)
    shape = problem.shape
    # The solver of crossed effects is updated from the rows' weights, if they keep their order.
    earlier = estimate.regression.absorber
    reuses = isinstance(loss, Family) and not (problem.rows.lazy or problem.design.penalised)
    crossed = earlier if isinstance(earlier, CrossedAbsorber) and reuses else None
    keeps_weights = crossed is not None

    def task(pairs: Iterator[tuple[Block, Batch]]) -> _Pass:
        measures = Measures()
        weights = []

        def blocks() -> Iterator[Block]:
            nonlocal measures
            for block, batch in pairs:
                block, own = of_block(step, block, batch)
                measures = measures.merge(own)
                if keeps_weights and block.weights is not None:
                    weights.append(block.weights)
                yield block

        gram = grams.of_blocks(shape, None, blocks())
        return _Pass(gram, measures, weights)

    gram, measures, weights = problem.reduce_pairs(task, _Pass.merge)
    if not (np.isfinite(gram.cross[0].diagonal()).all() and np.isfinite(measures.loss)):
        return None, measures
    if crossed is not None and crossed.solver is not None:
        size = np.inf if step is None else measures.largest
        tolerance = 0.0 if size <= last_step else _LOOSEST * min(size, 1.0) ** 2
        solver = crossed.solver.reweighted(np.concatenate(weights), tolerance)
        crossed = replace(crossed, weights=gram.sums[0, :, 0].copy(), solver=solver)
    expanded = problem.reweighted(
        lambda *pair: of_block(None, *pair)[0], _dispersion(loss), provisional=True
    )
    return expanded.with_gram(gram, crossed), measures


@np.errstate(all="ignore")
def _expand_block(
    estimate: Estimate,
    curvature: Curvature | None,
    step: Combination | None,
    block: Block,
    batch: Batch,
) -> tuple[Block, Measures]:
    """Return a block's working rows, and its measures."""
    loss = estimate.loss
    assert loss is not None
    largest = wrong = 0.0
    rows = fitted_rows.evaluate(estimate, block, batch)
    if step is not None and batch.size:
        change = step.of(block)[0]
        low, high = loss.bounds
        largest = max(change.max(), -change.min())
        wrong = max(
            (change * (rows.response < high)).max(), -(change * (rows.response > low)).min()
        )
    total, score, newton = loss.expansion(rows)
    weights = newton if curvature is None else curvature(rows)
    measures = Measures(float(np.einsum("i,i", rows.weights, total)), largest, wrong)
    return _rewritten(estimate.design, loss, block, rows, score, weights), measures


def _rewritten(
    design: Design, loss: Loss, block: Block, rows: FittedRows, score: Array, curvature: Array
) -> Block:
    """Turn a block that holds its fitted values in its target into the working rows."""
    target, last = design.layout.targets[[0, -1]]
    if isinstance(loss, Family):
        curvature = np.maximum(curvature, np.abs(score) / _FARTHEST + _LIGHTEST)
    block.dense[target] += score / curvature
    if isinstance(loss, Family) and last != target:  # y itself is on another scale
        block.dense[last] = block.dense[target]
    return block._replace(weights=curvature if block.weights is None else curvature * rows.weights)


def _dispersion(loss: Loss) -> float | None:
    return 1.0 if isinstance(loss, Family) and loss.known_dispersion else None
