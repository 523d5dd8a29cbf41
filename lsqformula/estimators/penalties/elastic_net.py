"""The options `ridge=`, `lasso=`, `standardize=`, `rule=` and `unpenalised=`, as a penalty.

It is ridge·‖θ‖² + lasso·‖θ‖₁. The intercept, the `unpenalised=` terms and the effects after `|` are
left free. path.py chooses a weight that is "cv", and net.py solves for known weights.

A `Problem` is a model's columns on some rows. Its `design` describes the columns, and its Gram is
their weighted cross-products. A category with very many levels is absorbed: it has no columns.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from lsqformula.errors import OptionError, non_negative, one_of
from lsqformula.estimators.penalties.base import Penalty
from lsqformula.estimators.penalties.net import FixedNet
from lsqformula.estimators.penalties.path import PathSearch, Weight
from lsqformula.estimators.penalties.regressors import Penalised
from lsqformula.formula.bind import with_unpenalised
from lsqformula.formula.expression import calls
from lsqformula.formula.formula import Formula
from lsqformula.formula.terms import LOOKBACK
from lsqformula.solving.family import Family
from lsqformula.solving.loss import Loss
from lsqformula.solving.penalty_results import ElasticNetResult
from lsqformula.solving.problem import Problem

KEYWORDS = ("lasso", "ridge", "standardize", "rule", "unpenalised")


def from_keywords(**given: Any) -> Penalty:
    """Check the caller's options, and return the penalty that they ask for, which may be none."""
    lasso = _checked_weight(given.get("lasso", 0), "lasso")
    ridge = _checked_weight(given.get("ridge", 0), "ridge")
    standardize = given.get("standardize", "lasso" in given or ridge == "cv")
    if not isinstance(standardize, bool | np.bool_):
        raise OptionError(f"standardize must be True or False, not {standardize!r}.")
    rule = one_of(given.get("rule", "min"), "rule", ("min", "1se"))
    if "rule" in given and "cv" not in (lasso, ridge):
        raise OptionError("rule= says how to choose λ. Give lasso='cv' or ridge='cv' with it.")
    unpenalised = _checked_terms(given.get("unpenalised"))
    if not (lasso or ridge):
        return Penalty()
    return ElasticNet(lasso, ridge, bool(standardize), rule, unpenalised)


def _checked_weight(value: Any, name: str) -> Weight:
    """Return the value of `lasso=` or `ridge=`, which must be "cv" or a number of at least 0."""
    if isinstance(value, str) and value == "cv":
        return "cv"
    return non_negative(value, name, f" To choose it, pass {name}='cv' or use tune.")


def _checked_terms(value: Any) -> str | None:
    """Return the value of `unpenalised=` as a formula's right side. It may be a list of terms."""
    if isinstance(value, list | tuple) and all(isinstance(term, str) for term in value):
        return " + ".join(value) or None
    if value is None or (isinstance(value, str) and value.strip()):
        return value
    raise OptionError(f"unpenalised= names terms, as in 'treated + age', not {value!r}.")


@dataclass(frozen=True, eq=False)
class ElasticNet(Penalty):
    """Ridge, the lasso or both, as the user asked for them."""

    lasso: Weight = 0.0
    ridge: Weight = 0.0
    standardize: bool = False
    rule: str = "min"
    unpenalised: str | None = None
    free_terms: frozenset[str] = frozenset()  # the names that a formula gives to those terms
    has_covariance = False

    @property
    def title(self) -> str:
        weights = {"lasso": self.lasso, "ridge": self.ridge}
        return " and ".join(
            f"{name}='cv'" if weight == "cv" else f"{name}={weight:g}"
            for name, weight in weights.items()
            if weight
        )

    @property
    def ridge_weight(self) -> float | None:
        """λ if the penalty is just a known λ‖θ‖² on all but the intercept, and otherwise None."""
        if self.codes_every_level or self.unpenalised or self.ridge == "cv":
            return None
        return self.ridge

    @property
    def chooses(self) -> bool:
        return "cv" in (self.lasso, self.ridge)

    @property
    def codes_every_level(self) -> bool:
        """Whether every level of a category gets a coefficient, as under all but plain ridge.

        A baseline level would escape the penalty, so the fit would depend on which level that was.
        """
        return bool(self.lasso or self.standardize or self.ridge == "cv")

    def reads_matrix(self, problem: Problem) -> bool:
        """Return whether to solve from the rows, which are smaller than their Gram if X is wide."""
        wide = not problem.rows.lazy and problem.shape.columns > problem.rows.size_hint
        only_intercept_is_free = not (problem.shape.levels or self.unpenalised)
        return wide and only_intercept_is_free and bool(self.lasso or self.chooses)

    def coded(self, formula: Formula) -> Formula:
        """Return the formula, marked with its unpenalised terms and how to code its categories."""
        if self.unpenalised:
            formula = with_unpenalised(formula, self.unpenalised)
        return replace(formula, in_full=True) if self.codes_every_level else formula

    def prepared(self, problem: Problem) -> Problem:
        """Return the problem with unshifted columns, if no free constant could make up for a shift.

        Columns far from zero are shifted for accuracy. That changes only the intercept or free
        absorbed effects, but without either it would change the penalised fit.
        """
        design = problem.design
        if design.intercept or not design.shift.any():
            return problem
        if design.absorbed_levels and not Penalised.of(design, self.free_terms).levels:
            return problem
        unshifted = design.with_origin(np.zeros_like(design.shift), design.scale)
        return replace(problem, design=unshifted, keys=None, whole=None, chosen=None)

    def chosen(self, problem: Problem, loss: Loss | None) -> FixedNet:
        """Return the penalty with numbers for its weights, from a path search if any is "cv"."""
        lasso, ridge = (0.0 if weight == "cv" else weight for weight in (self.lasso, self.ridge))
        result = ElasticNetResult(lasso, ridge, self.standardize, self.unpenalised)
        penalised = Penalised.of(problem.design, self.free_terms)
        net = FixedNet(result, penalised, self.reads_matrix(problem))
        # A family reweights even its first solve, so the columns' SDs must be measured before it.
        if isinstance(loss, Family) and not self.chooses:
            return replace(net, sizes=net.sizes_for(problem))
        if not self.chooses:
            return net
        search = PathSearch(net, self.lasso, self.ridge, loss, self.rule == "1se")
        weights, path = search.run(problem, self.title)
        how = "least test error" if self.rule == "min" else "the one-standard-error rule"
        if any(calls(node, LOOKBACK) for node in problem.design.predictors):
            how += ", one step ahead"  # whatever horizon= says
        note = f"Chose {ElasticNet(*weights).title} among {len(path)} values by {how}; see .path."
        if isinstance(loss, Family):
            net = replace(net, sizes=net.sizes_for(problem))
        return replace(net, result=replace(result, path=path), notes=(note,)).with_weights(weights)
