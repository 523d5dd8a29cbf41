"""The path from a job to a model: solve, add the covariance, validate."""

from dataclasses import replace

import numpy as np

from lsqformula.errors import listing
from lsqformula.results import leave_one_out, sandwich, validation
from lsqformula.results.model import Model, Training
from lsqformula.rows.schemes import LeaveOneOut
from lsqformula.solving import methods
from lsqformula.solving.estimate import Estimate
from lsqformula.solving.estimation import solve_job
from lsqformula.solving.job import Job


def fit(job: Job) -> Model:
    scheme, options = job.scheme, job.options
    one_out = isinstance(scheme, LeaveOneOut)
    splits = [] if scheme is None or one_out else scheme.splits(job.sample)
    # Folds that relearn knots or scales share no Gram with the fit.
    keys = splits[0].keys if splits and not job.spec.stateful else None
    evidence, solution = solve_job(job, keys)
    problem = replace(evidence.problem, keys=None)
    estimate = methods.estimate(problem, evidence.total, solution, options)
    job = replace(job, sample=problem.sample, options=options.among([problem.design]))
    checked = None
    if one_out and leave_one_out.is_exact(job, estimate):
        checked = leave_one_out.validate(job, estimate)
    elif scheme is not None:
        checked = validation.validate(job, splits or scheme.splits(job.sample), estimate, evidence)
    clock = job.sample.data.head.clock
    return Model(
        formula=job.spec.text,
        estimate=estimate,
        method=options.method,
        covariance=None if options.method else sandwich.covariance(problem, estimate, options),
        weights=options.weights,
        tally=job.sample.tally,
        calendar=clock.calendar if clock else None,
        validation=checked,
        settings=job.spec.settings,
        training=Training(problem, evidence.total),
    )


def cautions(model: Model) -> list[str]:
    """What a user should be told about a right result."""
    notes = aliasing(model.estimate)
    covariance = model.covariance
    if covariance is not None and covariance.reason:
        undefined = np.flatnonzero(np.isnan(model.bse) & ~np.isnan(model.theta))
        if len(undefined):
            names = model.estimate.design.all_names
            notes.append(
                f"The standard errors of {listing(names[i] for i in undefined)} are NaN: "
                f"{covariance.reason}."
            )
    if model.validation is not None and np.isnan(model.validation.rms):
        notes.append(
            "No test row could be scored: each has a level or combination that its training rows "
            "lack. Use other folds, or drop the category that they follow."
        )
    return notes


def aliasing(estimate: Estimate, most: int = 5) -> list[str]:
    design, solution = estimate.design, estimate.solution
    if not len(solution.aliased):
        return []
    listed, levels = estimate.loadings(solution.null.pick(slice(most)))
    # A coefficient counts if its column contributes more than rounding to the relation.
    sizes = np.abs(estimate.loadings(solution.root).listed).max(axis=1, initial=0.0)
    clauses = []
    for k, position in enumerate(solution.aliased[:most]):
        own = int(np.argmax(design.positions == position))
        shares = np.abs(listed[:, k]) / np.where(sizes > 0, sizes, np.inf)
        noise = solution.slack[k] * np.sqrt(estimate.sums.weight)
        involved = np.flatnonzero(shares > max(1e-6 * shares.max(), noise))
        terms = [design.terms[i] for i in involved if i != own]
        on_levels = levels is not None and np.abs(levels[:, k]).max() > solution.slack[k]
        if on_levels and design.eliminated:
            terms.insert(0, design.eliminated.term)
        cause = f"depends on {listing(dict.fromkeys(terms))}" if terms else "is zero in every row"
        clauses.append(f"{design.names[own]!r} {cause}")
    more = f"; and {len(solution.aliased) - most:,} more" if len(solution.aliased) > most else ""
    return [
        f"Aliased columns, whose coefficients are NaN: {'; '.join(clauses)}{more}. The fitted "
        "values are unaffected; remove those terms to silence this."
    ]
