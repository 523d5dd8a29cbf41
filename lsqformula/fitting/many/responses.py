"""Several responses on the rows that have them all, from one factorisation."""

from dataclasses import replace
from functools import partial

import pandas as pd

from lsqformula.fitting.fit import fit_rows, pose
from lsqformula.fitting.many.results import Many, Results
from lsqformula.fitting.options import Options
from lsqformula.formula.formula import Formula
from lsqformula.results.cautions import aliasing
from lsqformula.results.model import Model
from lsqformula.rows.rows import Rows
from lsqformula.solving.covariance import Covariance
from lsqformula.solving.estimate import Estimate, Sums


def fit_responses(formula: Formula, rows: Rows, options: Options) -> Many:
    problem, method = pose(formula, options, rows), options.estimator.method
    design, regression, rows = problem.design, problem.regression, problem.rows
    results = Results.empty(len(design.all_names), len(formula.responses))
    for i in range(len(formula.responses)):
        sums = Sums.of(design, problem.gram, regression.ssr[i], i)
        estimate = Estimate(design, regression.target(i), sums)
        covariance: Covariance | None = Covariance.classical(estimate)
        if method or options.errors.kind != "nonrobust":  # these pass over the residuals
            model = _alone(formula, rows, replace(options, cv=None), i)
            estimate, covariance = model.estimate, model.covariance
        results.put(i, design.all_names, estimate, covariance)
    return Many(
        formula=formula.text,
        unit="response",
        index=pd.Index([name for name, _ in formula.responses], name="response"),
        names=design.all_names,
        rows=results,
        method=method,
        member=partial(_alone, formula, rows, options),
        validated=options.cv is not None,
        cautions=tuple(aliasing(estimate)),
    )


def _alone(formula: Formula, rows: Rows, options: Options, which: int) -> Model:
    response = formula.responses[which]
    text = f"{response.name} ~{formula.text.partition('~')[2]}"
    return fit_rows(replace(formula, text=text, responses=(response,)), rows, options)
