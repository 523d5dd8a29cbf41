"""Several responses on the rows that have them all, from one factorisation."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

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
from lsqformula.results.forecast.forecast import correlation
from lsqformula.results.forecast.history import is_timed
from lsqformula.results.model import Model
from lsqformula.rows.rows import Rows
from lsqformula.solving.covariance import Covariance
from lsqformula.solving.estimate import Estimate, Sums


def fit_responses(formula: Formula, rows: Rows, options: Options) -> "Responses":
    options = options.suited(formula)
    if getattr(options.cv, "horizons", ()):
        own = column_names(*(node for _, node in formula.responses))
        if set(own) & set(column_names(*formula.nodes[len(formula.responses) :])):
            raise OptionError(
                "horizon= tests one response at a time, which would take the others' lags as "
                "known. For responses that read each other, use cv=5, which is one step ahead."
            )
    problem, method = pose(formula, options, rows), options.estimator.method
    rows, count = problem.rows.testable, len(formula.responses)
    fits: list[tuple[Estimate, Covariance | None]] = []
    for i in range(count):
        if method or options.errors.kind != "nonrobust" or formula.effects or formula.instruments:
            model = _alone(formula, rows, options.without_validation(), i)
            fits.append((model.estimate, model.covariance))
        else:
            sums = Sums.of(problem.design, problem.gram, problem.regression.ssr[i], i)
            estimate = Estimate(problem.design, problem.regression.target(i), sums)
            fits.append((estimate, Covariance.classical(estimate)))
    names = list(dict.fromkeys(name for fit, _ in fits for name in fit.design.all_names))
    table = FitTable.empty(len(names), count)
    for i, fit in enumerate(fits):
        table.put(np.array([i]), names, FitTable.of(*fit), fit[0].design.all_names)
    return Responses(
        formula=formula.text,
        unit="response",
        index=pd.Index([name for name, _ in formula.responses], name="response"),
        names=names,
        table=table,
        method=method,
        has_errors=fits[0][1] is not None,
        validated=options.cv is not None,
        cautions=tuple(aliasing(fits[-1][0])),
        bound=formula,
        rows=rows,
        options=options,
    )


def _alone(formula: Formula, rows: Rows, options: Options, which: int) -> Model:
    response = formula.responses[which]
    text = f"{response.name} ~{formula.text.partition('~')[2]}"
    return fit_rows(replace(formula, text=text, responses=(response,)), rows, options)


@dataclass(frozen=True, eq=False, kw_only=True)
class Responses(Collection):
    """The fits of several responses. Each is made in full when it is first needed."""

    bound: Formula
    rows: Rows
    options: Options

    def model(self, at: int) -> Model:
        if at not in self.known:
            self.rows.source.check_unchanged()
            self.known[at] = _alone(self.bound, self.rows, self.options, at)
        return super().model(at)

    def models(self, chosen: Iterable[int], validated: bool = False) -> Iterator[tuple[int, Model]]:
        return ((at, self.model(at)) for at in chosen)

    def saved(self) -> Collection:
        models = [model for _, model in self.each()]
        if is_timed(models[0]):  # a joint forecast will need this
            correlation(models)
        return super().saved()

    def rsquared(self) -> Array:
        return np.array([self.model(at).rsquared for at in range(len(self.index))])

    def fitted(self, residual: bool) -> Any:
        if self.rows.lazy:
            raise UnavailableError("On a lazy source, ask each response's fit with fits[name].")
        parts = [prediction.fitted(self.model(at), residual) for at in range(len(self.index))]
        return pd.concat(parts, axis=1, keys=self.index)
