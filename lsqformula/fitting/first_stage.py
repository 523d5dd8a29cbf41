"""The first stage of a fit with instruments: each endogenous column on all the exogenous ones.

A design describes the columns of the design matrix. Its pieces are the columns of one term each,
and a piece's codings are the columns of its factors.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial, reduce
from itertools import product

import numpy as np
import pandas as pd

from lsqformula.errors import UnavailableError
from lsqformula.estimators.instruments import TwoStage
from lsqformula.estimators.least_squares import LeastSquares
from lsqformula.fitting.fit import fit_rows
from lsqformula.formula.coding import Coding
from lsqformula.formula.expression import Named, Node, call
from lsqformula.results import wald
from lsqformula.results.model import Model
from lsqformula.solving import sandwich
from lsqformula.solving.covariance import Covariance, StandardErrors
from lsqformula.solving.estimate import Estimate
from lsqformula.solving.problem import Problem


class _FirstStage(LeastSquares):
    """Least squares under fixest's rules, with columns for all instruments, to test them by."""

    storage = "sparse"

    def covariance(
        self, problem: Problem, estimate: Estimate, asked: StandardErrors
    ) -> Covariance | None:
        """Return the covariance that was asked for, with the corrections of a fit with a bar."""
        if asked.kind == "bootstrap":
            return super().covariance(problem, estimate, asked)
        return sandwich.robust(problem, estimate, asked, Covariance.classical(estimate), estimate)


def models(model: Model) -> dict[str, Model]:
    """Fit each endogenous column, on the fit's rows and under its kind of covariance."""
    if not model.estimate.instrumented:
        raise UnavailableError("first_stage needs instruments, as in y ~ x | d ~ z.")
    rows = model.require_problem("first_stage").rows
    formula, options = model.recipe
    roles: TwoStage = options.estimator
    terms = tuple(term for term in formula.terms if term not in formula.endogenous)
    right = ["0"] * (not formula.intercept) + [formula.name_of(t) for t in terms if t.factors]
    effects = " + ".join(coding.name for coding in model.estimate.design.effects)
    text = " + ".join(right) + (f" | {effects}" if effects else "")
    first = replace(formula, terms=terms, offsets=(), endogenous=(), instruments=())
    first_options = replace(options, estimator=_FirstStage(), cv=None)
    return {
        d.name: fit_rows(
            replace(first, text=f"{d.name} ~ {text}", responses=(d,)), rows, first_options
        )
        for d in _columns(model, roles.endogenous)
    }


def tests(model: Model, stages: dict[str, Model]) -> pd.Series:
    """Return the fit's own tests, and each first stage's Wald F under the fit's covariance."""
    statistics = dict(model.estimate.instrument_tests or {})
    for name, stage in stages.items():
        suffix = f"[{name}]" if len(stages) > 1 else ""
        is_instrument = np.isin(stage.estimate.design.terms, model.recipe[1].estimator.instruments)
        chosen = np.flatnonzero(is_instrument & ~stage.estimate.aliased)
        test = wald.Contrasts.each_of(stage, chosen.tolist()).joint_test()
        statistics[f"first_stage_wald{suffix}"] = test.fvalue
        statistics[f"first_stage_wald_pvalue{suffix}"] = test.pvalue
    return pd.Series(statistics, name="diagnostics", dtype=float)


def _columns(model: Model, terms: tuple[str, ...]) -> Iterator[Named]:
    """Yield an expression for each column of some terms that is not aliased."""
    design = model.estimate.design
    aliased = set(np.compress(model.estimate.aliased, design.names))
    for piece in (piece for piece in design.pieces if piece.term in terms):
        for label, nodes in zip(piece.labels, product(*map(_nodes, piece.codings[::-1]))):
            node = reduce(partial(call, "multiply"), nodes)
            if label not in aliased:
                yield Named(
                    label, node if piece.scale == 1 else call("multiply", node, piece.scale)
                )


def _nodes(coding: Coding) -> list[Node]:
    """Return an expression for each column of one factor."""
    if coding.levels is None:
        return [call("column", coding.node, pick) for pick in coding.picked] or [coding.node]
    if not coding.indicators:
        raise UnavailableError(f"first_stage needs the default contrasts for {coding.name}.")
    chosen = coding.levels[coding.picks].tolist()
    return [call("labels.equal", coding.node, level) for level in chosen]
