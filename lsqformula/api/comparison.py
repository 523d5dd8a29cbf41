"""The result of choosing among models."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import pandas as pd

from lsqformula.api.fit import Fit
from lsqformula.errors import warn
from lsqformula.fitting.search.contest import Contest
from lsqformula.parallel import cached_property
from lsqformula.report import plots, summaries
from lsqformula.report.document import Summary
from lsqformula.results import fitting
from lsqformula.solving.job import Job


def fitted(job: Job) -> Fit:
    """Run a job, and pass on its cautions."""
    model = fitting.fit(job)
    for caution in fitting.cautions(model):
        warn(caution)
    return Fit(model)


@dataclass(frozen=True, eq=False, repr=False)
class Comparison:
    """Candidates scored on the same rows and folds.

    Examples
    --------
    >>> comparison = houses.lsq.compare({"flat": "price ~ 1", "line": "price ~ area"})
    >>> comparison.choice, comparison.best.formula
    ('line', 'price ~ area')
    """

    _contest: Contest

    @property
    def table(self) -> pd.DataFrame:
        """A row for each candidate.

        `parameters` is the rank. `train_rms` and `test_rms` are pooled over the folds, and
        `test_rms_se` is the standard error across them. `aic` and `bic` are on all shared rows.
        """
        return self._contest.table.copy()

    @property
    def choice(self) -> Hashable:
        """The label in `table` of the candidate with the least test error."""
        return self._contest.table.index.tolist()[self._contest.winner]

    @cached_property
    def best(self) -> Fit:
        """That candidate, fitted on all the rows that it can use, with its own `cv`."""
        return fitted(self._contest.best)

    def plot(self, *, ax: Any = None) -> Any:
        """Train and test error against the setting, or by candidate. Returns the axes."""
        return plots.comparison(self._contest, plots.new_axes(ax))

    def summary(self) -> Summary:
        """The report to print or export."""
        return summaries.of_contest(self._contest)

    def __repr__(self) -> str:
        count = len(self._contest.table)
        return f"<Comparison of {count:,} candidates: best {str(self.choice)[:50]!r}>"

    def _repr_html_(self) -> str:
        return self.summary().to_html()
