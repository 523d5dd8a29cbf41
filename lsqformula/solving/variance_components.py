"""What a REML fit says of its random terms: their covariances, and how well those are known.

REML is restricted maximum likelihood, and a *trial* is its solution at some penalty weights λ. A
term's effects are independent along its *axes*, each with the variance σ²/λ. Its parameters are
each log λ, and the *shears* that turn one axis toward another. The diagonal of `trial.learned` has
the effective degrees of freedom (edf) along each axis. A *piece* is a run of a term's columns.
"""

import numpy as np

from lsqformula.formula.random_terms import is_random
from lsqformula.linalg import reml
from lsqformula.linalg.precise import Array
from lsqformula.linalg.reml_fit import Derivatives, Parameter, RemlFit
from lsqformula.solving.mixed import MixedModel
from lsqformula.solving.penalty_results import Components

# A variance is at zero if its effects have fewer effective degrees of freedom than this.
_AT_ZERO = 1e-4
# Up to so many effects, Satterthwaite's method takes the observed information, as lmerTest does.
# With more it takes the average information, which is then close to that, and costs nothing.
_FEW_EFFECTS = 1_000


def covariances(model: MixedModel, trial: RemlFit) -> tuple[dict[int, Array], tuple[int, ...]]:
    """Return each random term's covariance over σ², and those that are singular.

    A term is known by the number of its first piece. One that the fixed effects span has zeros.
    """
    terms = model.problem.design.random_terms
    by_term = {term.numbers[0]: np.zeros((term.width, term.width)) for term in terms}
    singular = set(by_term)
    for k, (term, axes) in enumerate(zip(model.terms, model.axes(trial))):
        varies = trial.learned[k].diagonal() > _AT_ZERO
        by_term[term.numbers[0]] = axes * (varies / trial.weights_of(k)) @ axes.T
        if varies.all():
            singular.remove(term.numbers[0])
    return by_term, tuple(sorted(singular))


def unbounded(model: MixedModel, trial: RemlFit) -> str | None:
    """Return a term whose effects dwarf the noise by more than REML can measure, if any."""
    lightest = reml.at_lightest(trial)
    for term, effects, learned in zip(model.terms, model.system.terms, trial.learned):
        if (lightest[effects.penalties] & (learned.diagonal() > reml.NO_EFFECT)).any():
            return term.name
    return None


def of(model: MixedModel, trial: RemlFit) -> Components | None:
    """Return the variance components that are not zero. Smoothness counts as known.

    They serve only for the degrees of freedom of t. A family that fixes σ² needs them too, since z
    tests of a treatment that varies only between a few groups would reject too often.
    """
    system = model.system
    variances = [parameter for k in range(len(system.terms)) for parameter in system.variances(k)]
    axis_edf = [learned.diagonal() for learned in trial.learned]
    live = [
        parameter
        for parameter in variances + system.shears
        if axis_edf[parameter.term][parameter.j] > reml.NO_EFFECT
    ]
    if not live:
        return None
    curves = (p for p in model.problem.design.pieces if p.penalised and not is_random(p))
    # The edf of the curves count their free lines again.
    df = system.df + len(model.lines) - sum(model.edf(trial, piece) for piece in curves)
    derivatives = trial.derivatives
    information = _information(trial, derivatives, live)
    scale = np.abs(information.diagonal()) ** -0.5
    inverse = np.linalg.pinv(information * np.outer(scale, scale), hermitian=True)
    to_axes = [np.linalg.inv(axes) for axes in model.axes(trial)]
    return Components(
        pieces=tuple(model.terms[parameter.term].numbers[0] for parameter in live),
        weights=np.array([trial.weights_of(k)[i] * (1 if i == j else 2) for k, i, j, _ in live]),
        drifts=_drifts(trial, live),
        inverse=inverse * np.outer(scale, scale),
        df=float(df),
        pairs=tuple(to_axes[k][[i, j]] for k, i, j, _ in live),
    )


def _drifts(trial: RemlFit, live: list[Parameter]) -> Array:
    """Return ∂ log σ² / ∂ parameter for the `live` parameters, which is 0 if σ² is known."""
    system = trial.system
    sizes = trial.derivatives.sizes[[parameter.number for parameter in live]]
    return sizes / system.df if system.dispersion is None else np.zeros(len(live))


def _information(trial: RemlFit, derivatives: Derivatives, live: list[Parameter]) -> Array:
    """Return the Hessian of the REML criterion in the `live` parameters, those not at zero.

    The average information is the mean of the observed and the expected, which gives the observed.
    Where that is dear to find, or not positive definite, the average stands for it. A family that
    fixes σ² takes the expected, since its variances are not at REML's optimum.
    """
    system = trial.system
    numbers = [parameter.number for parameter in live]
    average = derivatives.information[np.ix_(numbers, numbers)]
    curvature = derivatives.curvature[np.ix_(numbers, numbers)]
    if sum(term.places.size for term in system.terms) <= _FEW_EFFECTS:
        through_noise = np.outer(derivatives.sizes[numbers], _drifts(trial, live))
        expected = trial.expected_information(live) - through_noise
        if system.dispersion is not None:
            return expected + curvature
        observed = 2 * average - expected + curvature
        if np.linalg.eigvalsh(observed)[0] > 0:
            return observed
    return average + curvature
