"""`Comparison`, the result of `compare`, `tune` and `select`."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd

from lsqformula.api.fit import Fit
from lsqformula.api.fits import UnknownKey
from lsqformula.errors import nearest
from lsqformula.fitting.foreign_names import OF_COMPARISON, Advised
from lsqformula.fitting.search.choice import Choice
from lsqformula.parallel import cached_property
from lsqformula.report import drawing, plots, summaries
from lsqformula.report.document import Summary


@dataclass(frozen=True, eq=False, repr=False)
class Comparison(Advised, advice=OF_COMPARISON):
    """Candidates scored on the same rows and folds.

    Examples
    --------
    >>> comparison = houses.lsq.compare({"flat": "price ~ 1", "line": "price ~ area"})
    >>> comparison.choice, comparison.best.formula
    ('line', 'price ~ area')
    """

    _choice: Choice

    @property
    def table(self) -> pd.DataFrame:
        """A row for each candidate.

        `parameters` is the rank. `train_rms` and `test_rms` are pooled over the folds, and
        `test_rms_se` is the standard error across them. `aic` and `bic` are on all shared rows.
        Under `family=` or `loss=`, candidates are ranked by `test_loss`. The binomial family
        adds `test_auc`.
        """
        return self._choice.table.copy()

    @property
    def choice(self) -> Hashable:
        """The label in `table` of the candidate that the rule chose."""
        return self._choice.table.index.tolist()[self._choice.winner]

    @cached_property
    def best(self) -> Fit:
        """That candidate, fitted on all the rows that it can use.

        Its `cv` is nested: each fold makes the choice again from its training rows.
        """
        return Fit(self._choice.best())

    def __getitem__(self, key: Hashable) -> Fit:
        """Fit any candidate alone, by its label in `table`. Its `cv` is plain, not nested."""
        labels = self._choice.table.index.tolist()
        if key not in labels:
            raise UnknownKey(f"No candidate {key!r}. {nearest(str(key), map(str, labels))}")
        return Fit(self._choice.fit(labels.index(key)))

    def __iter__(self) -> Iterator[Hashable]:
        return iter(self._choice.table.index)

    def plot(self, *, ax: Any = None) -> Any:
        """Plot train and test error against the setting, or by candidate, and return the axes."""
        return plots.error_by_candidate(self._choice, drawing.new_axes(ax))

    def summary(self) -> Summary:
        """Return the candidates' test errors and the choice among them, to print or export."""
        return summaries.of_choice(self._choice)

    def __getstate__(self) -> dict[str, Any]:
        """Keep the table and the winner, without the search and its source."""
        return {"_choice": replace(self._choice, search=None), "best": self.best}

    def __repr__(self) -> str:
        count = len(self._choice.table)
        return f"<Comparison of {count:,} candidates: best {str(self.choice)[:50]!r}>"

    def _repr_html_(self) -> str:
        return self.summary().to_html()
