"""Functions f(θ) of the coefficients, such as a ratio, with errors by the delta method."""

from collections.abc import Iterable

import numpy as np
import pandas as pd

from lsqformula.errors import FormulaError, warn
from lsqformula.formula import hypotheses
from lsqformula.linalg.precise import Array
from lsqformula.results import wald, weak_first_stage
from lsqformula.results.model import Model


def estimate(model: Model, text: str | Iterable[str], alpha: float) -> pd.DataFrame:
    """Estimate functions f(θ), each with the variance ∇fᵀ·Cov(θ)·∇f of its linearisation."""
    names = model.estimate.design.all_names
    functions = hypotheses.functions(text, names, model.theta)
    gradients = wald.Contrasts.from_mappings(model, [function.gradient for function in functions])
    for function, gradient in zip(functions, gradients.weights):
        if not np.isfinite([function.value, *gradient]).all():
            raise FormulaError(
                f"{function.text!r} is undefined at the fitted coefficients, or has no derivative "
                "there. Check their signs in fit.theta."
            )
    values = np.array([function.value for function in functions])
    index = [function.text for function in functions]
    if model.covariance is None:
        return pd.DataFrame({"estimate": values}, index)
    if model.untestable:
        warn(model.untestable)
    table = gradients.table(values, index, alpha)
    weak = model.covariance.anderson_rubin
    if weak is not None and weak.position in gradients.involved:
        involved = gradients.weights[:, gradients.involved.index(weak.position)] != 0
        linear = _are_proportional(model, index, values, weak.position)
        if reason := weak_first_stage.replace_tests(model, table, alpha, involved, linear):
            name = names[weak.position]
            warn(f"{reason} For a function of {name} alone, apply it to the ends of conf_int().")
    return table


def _are_proportional(model: Model, texts: list[str], values: Array, position: int) -> Array:
    """Tell which functions, with these `values`, are proportional to the coefficient β there.

    A multiple of β follows it to −2β. 1/β and |β| do not, though their errors scale alike.
    """
    theta = model.theta.copy()
    theta[position] *= -2
    moved = hypotheses.functions(texts, model.estimate.design.all_names, theta)
    return np.isclose([function.value for function in moved], -2 * values, 1e-7, 0)
