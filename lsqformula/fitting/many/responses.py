"""Several responses, as in `y + z ~ x`, each fitted on the rows that have them all.

The fits share a design, which describes the predictors' columns, and a Gram, which holds the
cross-products of those and all the responses.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from lsqformula.errors import OptionError, UnavailableError
from lsqformula.fitting.fit import fit_rows, pose
from lsqformula.fitting.many.collection import Collection, FitTable
from lsqformula.fitting.options import Options
from lsqformula.formula.expression import column_names
from lsqformula.formula.formula import Formula
from lsqformula.linalg.precise import Array
from lsqformula.results import prediction
from lsqformula.results.cautions import aliasing
from lsqformula.results.forecast import stability
from lsqformula.results.forecast.forecast import correlation
from lsqformula.results.forecast.history import is_timed
from lsqformula.results.model import Model
from lsqformula.rows.rows import Rows
from lsqformula.solving.covariance import Covariance
from lsqformula.solving.estimate import Estimate, Sums


def fit_responses(formula: Formula, rows: Rows, options: Options) -> "Responses":
    """Fit each response. Plain least squares with classical errors needs one factorisation."""
    options = options.for_formula(formula)
    count = len(formula.responses)
    left = column_names(*(node for _, node in formula.responses))
    right = column_names(*formula.nodes[count:])
    is_autoregression = bool(set(left) & set(right))
    if getattr(options.cv, "horizons", ()) and is_autoregression:
        raise OptionError(
            "horizon= tests one response at a time, which would take the others' lags as "
            "known. For responses that read each other, use cv=5, which is one step ahead."
        )
    problem = pose(formula, options, rows)
    rows = problem.rows.for_testing
    ordinary = options.estimator.ordinary and options.errors.kind == "nonrobust"
    fits: list[tuple[Estimate, Covariance | None, bool]] = []
    for i in range(count):
        if not ordinary or formula.effects or formula.instruments or options.missing == "impute":
            model = _fit_one(formula, rows, options.without_validation(), i)
            fits.append((model.estimate, model.covariance, not model.untestable))
        else:
            sums = Sums.of(problem.design, problem.gram, problem.regression.ssr[i], i)
            estimate = Estimate(problem.design, problem.regression.target(i), sums)
            fits.append((estimate, Covariance.classical(estimate), True))
    names = list(dict.fromkeys(name for fit, *_ in fits for name in fit.design.all_names))
    table = FitTable.empty(len(names), count)
    for i, fit in enumerate(fits):
        table.put(np.array([i]), names, FitTable.of(*fit), fit[0].design.all_names)
    responses = Responses(
        formula=formula.text,
        unit="response",
        index=pd.Index([name for name, _ in formula.responses], name="response"),
        names=names,
        table=table,
        method=options.estimator.method,
        has_errors=fits[0][1] is not None,
        validated=options.cv is not None,
        cautions=tuple(aliasing(fits[-1][0])),
        bound_formula=formula,
        rows=rows,
        options=options,
    )
    if not (is_autoregression and formula.temporal):
        return responses
    # The responses' lags may be explosive together, though none is alone.
    plain = (
        replace(responses, options=options.without_validation(), known={})
        if options.cv
        else responses
    )
    return replace(
        responses, notes=tuple(stability.notes([model for _, model in plain.all_models()]))
    )


def _fit_one(formula: Formula, rows: Rows, options: Options, which: int) -> Model:
    """Fit the formula with only one of its responses."""
    response = formula.responses[which]
    text = f"{response.name} ~{formula.text.partition('~')[2]}"
    return fit_rows(replace(formula, text=text, responses=(response,)), rows, options)


@dataclass(frozen=True, eq=False, kw_only=True)
class Responses(Collection):
    """The fits of several responses. Each is made in full when it is first needed."""

    bound_formula: Formula
    rows: Rows
    options: Options

    def model(self, number: int) -> Model:
        if number not in self.known:
            self.rows.source.check_unchanged()
            model = _fit_one(self.bound_formula, self.rows, self.options, number)
            self.table.check_refit(number, model.estimate, self.rows.source)
            self.known[number] = model
        return super().model(number)

    def models(
        self, numbers: Iterable[int], validated: bool = False
    ) -> Iterator[tuple[int, Model]]:
        return ((number, self.model(number)) for number in numbers)

    def without_rows(self) -> Collection:
        models = [model for _, model in self.all_models()]
        if is_timed(models[0]):  # a joint forecast needs the residuals' correlation, which is kept
            correlation(models)
        return super().without_rows()

    def rsquared(self) -> Array:
        return np.array([model.rsquared for _, model in self.all_models()])

    def fitted(self, residual: bool) -> pd.DataFrame:
        if self.rows.lazy:
            raise UnavailableError("On a lazy source, ask each response's fit with fits[name].")
        parts = [prediction.fitted(model, residual) for _, model in self.all_models()]
        return pd.concat(parts, axis=1, keys=self.index)
