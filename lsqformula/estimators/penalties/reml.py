"""The penalties of smooths and random effects, weighed by restricted maximum likelihood (REML).

The terms are a mixed model (Wood, 2011), which solving/mixed.py sets up from the Gram. Equality
constraints hold while the weights are chosen, so "x = 2" gives the fit that `offset(2*x)` would.

The *Gram* is the weighted cross-products of [1 X y]. A *trial* is the solution at some penalty
weights λ, and a *piece* is a run of a term's columns. Under a family, each step solves a *working
problem*: the weighted least squares problem that approximates the deviance near the present fit.
"""

from collections import defaultdict
from dataclasses import dataclass, replace

import numpy as np

from lsqformula import limits
from lsqformula.errors import DataError, check_limit
from lsqformula.estimators.base import estimate_of
from lsqformula.estimators.constraints import Constraints
from lsqformula.estimators.penalties import reml_covariance, smooths
from lsqformula.estimators.penalties.base import Penalty, Solution
from lsqformula.formula.random_terms import is_random
from lsqformula.formula.terms.smooths import is_cautious
from lsqformula.linalg import reml
from lsqformula.linalg.precise import Array
from lsqformula.solving import variance_components, working
from lsqformula.solving.covariance import Covariance, StandardErrors
from lsqformula.solving.estimate import Estimate
from lsqformula.solving.family import Integrated
from lsqformula.solving.laplace import Laplace, best_dispersion, pulls_on_fixed_effects
from lsqformula.solving.mixed import MixedModel, ordinary_fit
from lsqformula.solving.mixed_basis import PenalisedBasis
from lsqformula.solving.penalty_results import RemlResult
from lsqformula.solving.problem import Problem

# Laplace's term takes a pass for the leverages at each step. Beside curves alone it fades as the
# rows grow, so from this many it is left out, as in mgcv's `bam`.
_MANY_ROWS = 20_000
_CAUTIOUS_CHOICES = 4


@dataclass(frozen=True, eq=False)
class Reml(Penalty):
    """A penalty on each `s` and `shrink` term. Its weights are chosen, unless they are given."""

    log_weights: Array | None = None
    basis: PenalisedBasis | None = None  # the columns that those weights apply to
    axes: tuple[Array, ...] = ()  # and the axes of correlated effects
    laplace: Laplace | None = None  # under a family
    start: RemlResult | None = None  # where to start the search for the weights
    trusts_family: bool = False  # whether classical errors were asked for
    quasi: bool = False  # whether the dispersion is estimated, though the family fixes it
    depends_on_response = True

    @property
    def title(self) -> str:
        return "REML"

    @property
    def ridge_weight(self) -> None:
        return None

    @property
    def integrated(self) -> Integrated:
        return Integrated() if self.laplace is None else self.laplace.integrated

    def times(self, factor: float) -> "Reml":
        """Return the penalty with each of its given weights multiplied."""
        assert self.log_weights is not None
        return replace(self, log_weights=self.log_weights + np.log(factor))

    def most_choices(self, problem: Problem) -> int:
        """Return the Newton step after which the weights are held.

        That is early for `ss`, whose weights serve only to predict and are too rough to settle.
        """
        cautious = any(map(is_cautious, problem.design.pieces))
        return _CAUTIOUS_CHOICES if cautious else super().most_choices(problem)

    def near(self, problem: Problem, estimate: Estimate) -> "Reml":
        """Return the penalty whose criterion is the Laplace approximation near an estimate.

        Overdispersion would pass for bends in a curve. So where errors are robust to it, REML
        estimates the dispersion, as under mgcv's quasi families. Beside random effects, which
        model some of that spread, it stays at 1, as in glmer, unless there are curves as well and
        the counts clearly vary more than the effects explain.
        """
        family = estimate.family
        if self.log_weights is not None or estimate.reml is None or family is None:
            return self
        design = problem.design
        if any(map(is_cautious, design.pieces)):  # for prediction, the working problem's is enough
            quasi = family.may_be_overdispersed(False) and not self.trusts_family
            return replace(self, start=estimate.reml, quasi=quasi)
        is_plain = all(is_random(piece) for piece in design.pieces if piece.penalised)
        laplace = None
        has_random = any(coding.shrunk for coding in design.codings)
        has_levels = has_random or design.effects
        weighted = problem.rows.selection.weights is not None
        quasi = family.may_be_overdispersed(weighted) and not self.trusts_family
        if has_random:
            quasi = quasi and not is_plain and _is_overdispersed(estimate)
        is_worthwhile = has_levels or estimate.sums.rows < _MANY_ROWS
        if (family.known_dispersion and is_worthwhile) or pulls_on_fixed_effects(design):
            laplace = Laplace.near(problem, estimate)
        # Curves' weights are found only roughly, and from a warm start they would never settle.
        return replace(
            self, laplace=laplace, quasi=quasi, start=estimate.reml if is_plain else None
        )

    def fit(self, problem: Problem, constraints: Constraints) -> Solution:
        """Solve under the equalities, and under whichever inequalities turn out to bind."""
        if not problem.design.penalised:  # as a step of a search may be
            return Penalty().fit(problem, constraints)
        solution = self._solve(problem, constraints.as_equalities())
        if constraints.first_inequality(problem.design) is None:
            return smooths.monotone(problem, solution)
        if self.log_weights is None and (
            binding := _binding(solution.penalty, problem, constraints)
        ):
            solution = self._solve(problem, constraints.as_equalities(binding))
        # Other weights may make other inequalities bind. These weights stay.
        fixed = solution.penalty
        assert isinstance(fixed, Reml)
        return fixed._solve(
            problem, constraints.as_equalities(_binding(fixed, problem, constraints))
        )

    def _solve(self, problem: Problem, equalities: Constraints) -> Solution:
        """Return the solution under some equalities, with the effective degrees of freedom."""
        model = mixed_model(problem, equalities, self.basis)
        trial = self._trial(model)
        for_covariance = model.for_covariance(trial)
        result = _result(model, trial, for_covariance)
        if self.quasi:
            result = replace(result, dispersion=float(1 / trial.precision))
        estimate = replace(
            estimate_of(problem, model.regression(trial, for_covariance)),
            pinned=model.ordinary.pinned,
            constrained=model.ordinary.constrained,
            reml=result,
            effective_parameters=model.ordinary.parameters + sum(result.edf.values()),
        )
        fixed = Reml(trial.logs, model.basis, model.axes(trial), self.laplace, quasi=self.quasi)
        return Solution(estimate, fixed)

    def _trial(self, model: MixedModel) -> reml.RemlFit:
        """Return the solution at the given weights, or else at those that REML chooses."""
        system = model.system if self.laplace is None else self.laplace.system(model)
        if self.quasi:
            system = replace(system, dispersion=None)
        if self.log_weights is None:
            _check_variances_are_determined(model)
            trial = reml.choose(system, model.smooths, start=_start(model, self.start))
        else:
            trial = reml.RemlFit(system, self.log_weights, model.in_system(self.axes))
        if not np.isfinite(trial.criterion):
            raise DataError("The penalised terms overflow float64. Rescale their largest columns.")
        return trial

    def covariance(
        self, problem: Problem, estimate: Estimate, asked: StandardErrors, constraints: Constraints
    ) -> Covariance:
        """Return the Bayesian covariance, or a robust one that keeps its allowance for bias."""
        if estimate.reml is None:
            return super().covariance(problem, estimate, asked, constraints)
        return reml_covariance.of(
            problem, estimate, asked, lambda: mixed_model(problem, constraints)
        )


def _is_overdispersed(estimate: Estimate) -> bool:
    """Tell whether Pearson's χ² is three standard deviations above its degrees of freedom.

    Effects with a level for each row would take up any such spread, and cannot be told from it.
    """
    sums = estimate.linear_sums
    if any(term.width * term.levels >= sums.rows for term in estimate.design.random_terms):
        return False
    df = max(sums.rows - estimate.parameters, 0)
    return bool(sums.ssr > df + 3 * np.sqrt(2 * df))


def mixed_model(
    problem: Problem, equalities: Constraints, basis: PenalisedBasis | None = None
) -> MixedModel:
    """Return the mixed model whose ordinary terms keep to some equalities."""
    what = "REML would need {} pairs of a level and a column"
    remedy = "Merge rare levels with lump(), or give the other terms fewer columns."
    check_limit(problem.shape.levels * problem.shape.columns, limits.MIXED_CELLS, what, remedy)
    return MixedModel(problem, equalities.project(problem, ordinary_fit(problem)).estimate, basis)


def _start(model: MixedModel, earlier: RemlResult | None) -> tuple[Array, list[Array]] | None:
    """Return the log λ and the axes of an earlier result, if it has the same penalties."""
    if earlier is None or len(earlier.log_weights) != model.system.penalties:
        return None
    return earlier.log_weights, model.in_system(earlier.axes)


def marginal_likelihood(problem: Problem, estimate: Estimate, constraints: Constraints) -> Array:
    """Return −2·log-likelihood with the penalised coefficients integrated out, and its parameters.

    REML's own criterion cannot compare fits whose fixed effects differ, so this is plain maximum
    likelihood, for which the variances are chosen again. The result lacks −Σ log w.

    Under a family it is what the Laplace approximation adds to the conditional −2·log-likelihood,
    at the estimate's own variances. The count leaves out σ², or a family's own parameters.
    """
    result, family = estimate.reml, estimate.family
    assert result is not None
    if family is not None and not family.known_dispersion:
        # A gamma's expected curvature is 1 in every row, and too far from the observed one.
        problem = working.working_problem(problem, estimate, family, family.curvature)
    elif family is not None:
        problem = working.pseudo_data(problem, estimate, family)
    model = mixed_model(problem, constraints)
    system = model.unrestricted()
    count = model.ordinary.parameters + len(model.lines) + system.penalties + len(system.shears)
    if family is None:
        criterion = reml.choose(system, start=_start(model, result)).criterion
        return np.array([criterion + system.df * (1 + np.log(2 * np.pi / system.df)), count])
    trial = reml.RemlFit(system, result.log_weights, model.in_system(result.axes))
    prior = result.penalty_value / (1 if family.known_dispersion else best_dispersion(estimate))
    return np.array([prior + trial.integrated.log_determinant, count])


def _check_variances_are_determined(model: MixedModel) -> None:
    """Refuse random effects that cannot be told from the fixed effects, or from noise.

    The first holds for terms in brackets. A spanned `shrink` term, which a search may write, just
    gets no effects. The second is no fault if the noise's variance is known.
    """
    for term in model.problem.design.random_terms:
        if term.is_bracket and term not in model.terms:
            raise DataError(
                f"The variance of {term.name} cannot be estimated, since the fixed effects already "
                f"fit every level of {term.group_name!r} (it has {term.levels:,}). Remove the "
                "term, or the fixed effects that tell those levels apart."
            )
    for term in model.terms if model.system.dispersion is None else ():
        if model.grams.fits_every_row(term):
            groups = term.group_name
            rows = "one row" if term.width == 1 else "no more rows than effects"
            raise DataError(
                f"{term.name} cannot be told from noise, since {groups!r} has {rows} to a level. "
                "Remove the term or its slopes, or use coarser groups."
            )


def _binding(fixed: Penalty, problem: Problem, constraints: Constraints) -> tuple[int, ...]:
    """Return the numbers of the statements that bind, under a penalty whose weights are given."""
    assert isinstance(fixed, Reml)
    model = mixed_model(problem, Constraints(), fixed.basis)
    trial = fixed._trial(model)
    return constraints.project(
        problem, estimate_of(problem, model.regression(trial, trial))
    ).binding


def _result(model: MixedModel, trial: reml.RemlFit, for_covariance: reml.RemlFit) -> RemlResult:
    """Return what an estimate records of a trial: its weights, edf and variance components.

    `for_covariance` is the trial whose weights the standard errors use, which differs only where an
    `ss` curve was shrunk away.
    """
    edf: dict[str, float] = defaultdict(float)
    priors, singular = variance_components.covariances(model, trial)
    for number, piece in enumerate(model.problem.design.pieces):
        if piece.penalised:
            edf[piece.term] += model.edf(trial, piece)
        if not is_random(piece) and any(coding.shrunk for coding in piece.codings):
            priors[number] = model.prior_of_curves(trial, piece)
    unbounded = variance_components.unbounded(model, trial)
    return RemlResult(
        log_weights=for_covariance.logs,
        edf=dict(edf),
        priors=priors,
        components=None if unbounded else variance_components.of(model, trial),
        unbounded=unbounded,
        smooths=smooths.records(model, for_covariance),
        axes=model.axes(trial),
        singular=singular,
        penalty_value=trial.penalty_value,
    )
