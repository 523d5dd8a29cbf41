"""Several responses on the rows that have them all, from one factorisation."""

from dataclasses import replace
from functools import partial

import pandas as pd

from lsqformula.fitting.many.results import Many, Results
from lsqformula.results import fitting
from lsqformula.results.covariance import Covariance
from lsqformula.results.model import Model
from lsqformula.solving.estimate import Estimate, Sums
from lsqformula.solving.estimation import solve_job
from lsqformula.solving.job import Job


def fit_responses(job: Job) -> Many:
    options, count = job.options, len(job.spec.responses)
    evidence, solution = solve_job(job)
    design, job = evidence.problem.design, replace(job, sample=evidence.problem.sample)
    results = Results.empty(len(design.all_names), count)
    for i in range(count):
        sums = Sums.of(design, evidence.total, solution.ssr[i], i)
        estimate = Estimate(design, solution.target(i), sums)
        if options.method or options.cov_type != "nonrobust":  # these pass over the residuals
            model = _alone(replace(job, scheme=None), i)
            results.put(i, design.all_names, model.estimate, model.covariance)
        else:
            results.put(i, design.all_names, estimate, Covariance.classical(estimate))
    return Many(
        formula=job.spec.text,
        unit="response",
        index=pd.Index([name for name, _ in job.spec.responses], name="response"),
        names=design.all_names,
        rows=results,
        method=options.method,
        member=partial(_alone, job),
        validated=job.scheme is not None,
        cautions=tuple(fitting.aliasing(estimate)),
    )


def _alone(job: Job, which: int) -> Model:
    response = job.spec.responses[which]
    formula = f"{response.name} ~{job.spec.text.partition('~')[2]}"
    return fitting.fit(replace(job, spec=replace(job.spec, text=formula, responses=(response,))))
