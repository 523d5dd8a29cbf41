"""A job's design learned, its Gram accumulated and its system solved."""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from lsqformula.errors import LsqError
from lsqformula.formula.expression import Column, Node
from lsqformula.formula.fill import needs_no_origin
from lsqformula.formula.learn import Learner
from lsqformula.linalg.solve import Regression
from lsqformula.rows.keys import Keys
from lsqformula.solving import methods
from lsqformula.solving.estimate import Estimate, misplaces_powers
from lsqformula.solving.job import Job
from lsqformula.solving.problem import Evidence, Problem

_WORTH_TRUSTING = 50_000
# Up to this size, a Gram costs less than the sample that would tell whether to shift its columns.
_SMALL_CELLS = 30_000


def solve_job(
    job: Job, keys: Keys | None = None, centre: bool = True
) -> tuple[Evidence, Regression]:
    """The Grams by key, and the least squares solution on all rows."""
    evidence = gather(job, keys, centre and job.options.method is None)
    problem = evidence.problem
    solution = methods.least_squares(problem, evidence.total, job.options.ridge, evidence.regram)
    if centre and misplaces_powers(problem.design, solution):
        return solve_job(job, keys, centre=False)
    return evidence, solution


def estimate_job(job: Job) -> Estimate:
    evidence, solution = solve_job(job)
    return methods.estimate(evidence.problem, evidence.total, solution, job.options)


def gather(job: Job, keys: Keys | None, centre: bool) -> Evidence:
    """The first pass, made on a guess that it checks where that saves a pass.

    The guess is that the first partition shows every level, or that columns which look complete
    are. If it is wrong, the pass says so and is made again.
    """

    def attempt(job: Job, guess: bool) -> Evidence:
        learner = Learner([job.spec], job.sample, centre, guess)
        design = learner.sole_design(job.spec, job.options.storage)
        if job.sample.size_hint * design.layout.size <= _SMALL_CELLS and not job.sample.lazy:
            with suppress(LsqError):
                evidence = Evidence(Problem(design, learner.scan, keys))
                if needs_no_origin(evidence.total.cross[0], design.layout.dense):
                    return evidence
        return Evidence(Problem.centred(design, learner.scan, keys))

    trusted = _trusted(job)
    if trusted or (job.sample.lazy and not job.spec.stateful):
        # Any complaint may come from the guess; a real one will be made again.
        with suppress(LsqError):
            return attempt(replace(job, sample=job.sample.trusting(trusted)), guess=True)
    return attempt(job, guess=False)


def _trusted(job: Job) -> frozenset[Node]:
    """Float columns that go straight into the Gram, and that look complete."""
    table, spec = job.sample.data.table, job.spec
    if table is None or table.size < _WORTH_TRUSTING:
        return frozenset()
    if spec.stateful or job.sample.criteria.filters:
        return frozenset()
    alone = [spec.factors[term.factors[0]] for term in spec.terms if len(term.factors) == 1]
    columns = [node for _, node in (*spec.responses, *alone) if isinstance(node, Column)]
    plain = [node for node in columns if table.kind(node) == "number"]
    step = table.size // 500
    complete = all(not np.isnan(table.numbers(node)[::step].sum()) for node in plain)
    return frozenset(plain if complete else ())
