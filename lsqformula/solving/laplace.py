"""The Laplace approximation to a family's marginal likelihood, near one estimate.

Minus twice its logarithm is the penalised deviance plus log |XᵀWX + Λ| − log |Λ|. REML on the
working problem has the same form, but takes the weights W as given, though they move with θ. That
is penalised quasi-likelihood, which underestimates variances. To first order the determinant gains
aᵀθ, where a = Σ wᵢ·(∂ log wᵢ/∂η)·hᵢ·xᵢ and hᵢ = xᵢᵀ(XᵀWX + Λ)⁻¹xᵢ. With that term added at each
step, the loop's fixed point is the approximation's optimum.

Beside smooths the fixed effects are integrated out too, as in mgcv (Wood, 2011). Otherwise they are
parameters, as in lme4's glmer: the determinant is the random effects' alone, and its slope pulls on
the fixed effects. Where the dispersion φ is unknown, REML on the working problem still chooses the
variances, and only that pull is added, times φ. Without it a gamma's intercept would be too low.

Λ is the diagonal penalty. The *working problem* is the weighted least squares problem that
approximates the deviance near an estimate. A *block* is some rows of [1 X y] as arrays, and *block
columns* are places in it. *Absorbed* levels have no columns: their effects are eliminated from the
equations instead. An estimate's `root` R has RRᵀ = (XᵀWX + Λ)⁻¹.
"""

import operator
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple, Self

import numpy as np
from scipy import linalg

from lsqformula.formula.design import Design
from lsqformula.formula.evaluate import Batch
from lsqformula.formula.random_terms import is_random
from lsqformula.linalg.block import Block, level_entries
from lsqformula.linalg.precise import Array
from lsqformula.linalg.reml_fit import MixedSystem
from lsqformula.solving import fitted_rows, rowwise
from lsqformula.solving.estimate import Estimate
from lsqformula.solving.family import Family, Integrated
from lsqformula.solving.mixed import MixedModel, ordinary_columns
from lsqformula.solving.problem import Problem


def is_unrestricted(family: Family, design: Design) -> bool:
    """Return whether variances maximise the likelihood itself, as in glmer, and not REML's.

    They do where the family fixes the dispersion, only random effects are penalised, and no fixed
    effects are absorbed.
    """
    return bool(family.known_dispersion) and pulls_on_fixed_effects(design)


def pulls_on_fixed_effects(design: Design) -> bool:
    """Return whether the fixed effects are parameters, and not integrated out with the rest."""
    only_random = design.penalised and all(is_random(p) for p in design.pieces if p.penalised)
    return only_random and not design.absorbs_constant


class Laplace(NamedTuple):
    """The determinant's slope a in the coefficients of a block's columns and absorbed levels."""

    on_columns: Array
    on_levels: Array
    # Its slope in the fixed effects as the random ones follow them, unless they are integrated out.
    pull: Array | None
    integrated: Integrated  # for the determinant's slope in a parameter of the family
    only_pulls: bool = False  # whether the variances are left to the working problem

    @classmethod
    def near(cls, problem: Problem, estimate: Estimate) -> Self:
        """Find the slope in one reading of the rows, with the estimate's last working weights.

        Under REML the fixed effects are integrated out with the rest. Otherwise their part of each
        leverage is removed, and the slope's pull on them is found too.
        """
        family, root = estimate.family, estimate.regression.root
        assert family is not None
        size, levels = problem.shape.columns, problem.shape.levels
        restricted = not pulls_on_fixed_effects(estimate.design)
        fixed = np.zeros(0, int) if restricted else ordinary_columns(estimate.design)
        norms = np.abs(root.matrix[fixed]).max(axis=1, initial=1e-300)
        of_fixed = (root.matrix[fixed] / norms[:, None]).T
        spanned = linalg.orth(of_fixed) if of_fixed.size else of_fixed  # the fixed effects' part

        def of_block(block: Block, batch: Batch) -> Array:
            """Return some rows' share of a, then their sums of leverage and of leverage·W."""
            coordinates, leverage = rowwise.leverages(estimate, block)
            leverage -= np.square(spanned.T @ coordinates).sum(axis=0)
            rows = fitted_rows.evaluate(estimate, block, batch)
            weights = family.fisher_weights(rows)
            leverage *= rows.weights * weights
            shares = leverage * family.weight_growth(rows)
            slope = np.zeros(size + levels + 2)
            slope[-2:] = leverage.sum(), leverage @ weights
            slope[: len(block.dense)] = block.dense @ shares
            for start, entries in (0, block.sparse), (size, level_entries(block) if levels else ()):
                for columns, values in entries:
                    np.add.at(slope[start:], columns, shares if values is None else shares * values)
            return slope

        def task(pairs: Iterator[tuple[Block, Batch]]) -> Array:
            return sum((of_block(*pair) for pair in pairs), np.zeros(size + levels + 2))

        sums = problem.reduce_pairs(task, operator.add, len(root))
        on_columns, on_levels, (edf, weighted) = np.split(sums, [size, size + levels])
        integrated = Integrated(edf, weighted / edf) if edf > 0 else Integrated()
        if restricted:
            return cls(on_columns, on_levels, None, integrated)
        on_root = on_columns @ root.matrix - (on_levels @ root.offsets if levels else 0.0)
        pull = np.zeros(size)
        pull[fixed] = np.linalg.lstsq(of_fixed, on_root)[0] / norms
        if family.known_dispersion:
            return cls(on_columns, on_levels, pull, integrated)
        pearson = estimate.linear_sums.ssr / max(estimate.sums.rows - estimate.parameters, 1)
        return cls(0 * on_columns, 0 * on_levels, pearson * pull, Integrated(), only_pulls=True)

    def system(self, model: MixedModel) -> MixedSystem:
        """Return the working problem's system, with the terms that make it the approximation."""
        tilt = model.linear_term(self.on_columns, self.on_levels)
        if self.pull is None:
            return replace(model.system, tilt=tilt)
        # The pull is part of what θ minimises: θᵀXᵀXθ − 2θᵀ(Xᵀy − pull/2).
        pull = model.linear_term(self.pull, np.zeros_like(self.on_levels))
        system = model.system if self.only_pulls else model.unrestricted()
        cross = system.cross.copy()
        cross[-1, :-1] = cross[:-1, -1] = cross[-1, :-1] - pull[: len(cross) - 1] / 2
        return replace(system, cross=cross, tilt=tilt - pull)


def best_dispersion(estimate: Estimate) -> float:
    """Return the dispersion at which a family's likelihood is taken, if it is not known.

    That is the mean deviance, as in R. Random effects follow some of the noise, so where they are
    integrated out their penalty θᵀΛθ is added, as it is to the squares of a normal response.
    """
    assert estimate.deviance is not None
    penalty = estimate.reml.penalty_value if estimate.reml and estimate.design.random_terms else 0.0
    return np.float64((estimate.deviance + penalty) / estimate.sums.weight)
