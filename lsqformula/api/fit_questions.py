"""The part of `Fit` that answers questions: tests, adjusted means, and what each term does."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import pandas as pd

from lsqformula.fitting.foreign_names import Advised
from lsqformula.fitting.importance import importance
from lsqformula.results import (
    delta_method,
    diagnostics,
    event_studies,
    explain,
    means,
    slopes,
    smooth_tests,
    wald,
)
from lsqformula.results.means import Names
from lsqformula.results.model import Model


@dataclass(frozen=True, eq=False, repr=False)
class FitQuestions(Advised):
    """The calls that ask something of a fitted model. Each hands its work to `results`."""

    _model: Model

    def test(self, hypotheses: str | Iterable[str]) -> wald.Test:
        """Test linear equalities on the coefficients jointly, under the fit's covariance.

        A term's name, such as "C(year)", tests that all its coefficients are zero. The name of one
        `s` term gives Wood's test that the whole smooth is zero.

        Examples
        --------
        >>> fit.test("beds = 0, area = 150").df_num
        2
        """
        return smooth_tests.test(self._model, hypotheses)

    def estimate(self, functions: str | Iterable[str], *, alpha: float = 0.05) -> pd.DataFrame:
        """Estimate any functions of the coefficients, with standard errors by the delta method.

        Returns
        -------
        DataFrame
            `estimate`, `std_err`, `t`, `p`, `lower` and `upper`, a row for each function. Only
            `estimate` where standard errors have no formula.

        Examples
        --------
        >>> fit.estimate("-beds / area")["estimate"].round(2).tolist()
        [0.16]
        """
        return delta_method.estimate(self._model, functions, alpha)

    def means(
        self,
        of: Names,
        *,
        by: Names | None = None,
        at: Mapping[str, Any] | None = None,
        average: str = "grid",
        scale: str = "response",
        alpha: float = 0.05,
    ) -> pd.DataFrame:
        """Return adjusted means, as in R's emmeans. The columns are those of `estimate`.

        Other categories are averaged with equal weights, and other numbers held at their means.

        Parameters
        ----------
        of, by : str or list of str
            The predictors whose levels make the rows.
        at : dict, optional
            One or several values for any predictor, in place of its levels or its mean.
        average : {"grid", "rows"}
            "rows" predicts every row of the fit with the named predictors set, and averages.
        scale : {"response", "link"}
            Under a family, the scale of the means.

        Examples
        --------
        >>> houses.lsq.fit("price ~ area + C(zipgroup)").means("zipgroup").shape
        (4, 6)
        """
        return means.means(self._model, of, by, at, alpha, average, scale)

    def pairs(
        self,
        of: Names,
        *,
        by: Names | None = None,
        at: Mapping[str, Any] | None = None,
        average: str = "grid",
        scale: str = "response",
        adjust: str | None = "tukey",
        alpha: float = 0.05,
    ) -> pd.DataFrame:
        """Return each adjusted mean less each later one, within each level of `by`.

        Parameters
        ----------
        of, by, at, average
            As for `means`.
        scale : {"response", "link", "ratio"}
            Under a family: differences on either scale, or odds ratios and ratios of means.
        adjust : {"tukey", "holm", "bonferroni", "none"}
            How p-values and intervals allow for the number of pairs.

        Examples
        --------
        >>> fit.pairs("beds", at={"beds": [2, 3, 4]}).index.tolist()
        ['2 - 3', '2 - 4', '3 - 4']
        """
        return means.pairs(self._model, of, by, at, adjust, alpha, average, scale)

    def slopes(
        self,
        of: Names,
        *,
        by: Names | None = None,
        at: Mapping[str, Any] | None = None,
        scale: str = "response",
        alpha: float = 0.05,
    ) -> pd.DataFrame:
        """Return average marginal effects: the prediction's mean slope in a column.

        Parameters
        ----------
        of : str or list of str
            Columns of numbers.
        by : str or list of str, optional
            Columns whose values split the rows.
        at : dict, optional
            Values to give some predictors in every row. Each combination has its own slope.
        scale : {"response", "link"}
            Under a family, the scale of the prediction.

        Examples
        --------
        >>> houses.lsq.fit("price ~ area * condo").slopes("area", by="condo").shape
        (2, 6)
        """
        return slopes.slopes(self._model, of, by, alpha, at, scale)

    def att(self, *, by: str | None = None, alpha: float = 0.05) -> pd.DataFrame:
        """Return the average effect on the treated, from a `sunab` term. Columns are as in `means`.

        Parameters
        ----------
        by : {"period", "cohort"}, optional
            An effect for each period since adoption, with those before it; or for each cohort.

        Examples
        --------
        >>> import numpy as np
        >>> panel = pd.DataFrame({"unit": np.arange(60) // 5, "t": np.arange(60) % 5})
        >>> panel["start"] = np.array([2, 3, np.inf])[panel["unit"] % 3]
        >>> panel["y"] = 2 * (panel["t"] >= panel["start"]) + np.sin(panel.index) / 100
        >>> panel.lsq.fit("y ~ sunab(start, t) | unit + t").att()["estimate"].round(1).item()
        2.0
        """
        return event_studies.att(self._model, by, alpha)

    def importance(self) -> pd.Series:
        """Return how much the test RMS rises without each term, largest first.

        It uses the folds of `cv=`, or else five. Under a family, the rise is in the mean deviance.

        Examples
        --------
        >>> list(fit.importance().index)
        ['area', 'beds']
        """
        return self._model.fact("importance", lambda _: importance(self._model)).copy()

    def explain(self, data: Any = None, *, by: str = "term") -> Any:
        """Split each prediction among the terms, as a frame whose rows sum to the predictions.

        Parameters
        ----------
        data : any source that `lsq.fit` takes, or a dict, optional
            The rows; by default those of the fit.
        by : {"term", "column"}
            With ``"column"``, each input column has one part. An interaction is shared equally.

        Examples
        --------
        >>> fit.explain({"area": [2.0], "beds": [3]}).round()
           Intercept   area  beds
        0       61.0  323.0 -78.0
        """
        return explain.contributions(self._model, data, by)

    def influence(self) -> Any:
        """Return each row's leverage, its two studentised residuals, and its Cook's distance.

        Examples
        --------
        >>> list(fit.influence())
        ['leverage', 'standard_resid', 'student_resid', 'cooks_d']
        """
        return diagnostics.influence(self._model)

    def vif(self, by: str = "column") -> Any:
        """Return variance inflation factors, which are infinite for an aliased column.

        `by="term"` gives a frame of each term's generalised factor, as in R's car.

        Examples
        --------
        >>> fit.vif().round(1).to_dict()
        {'area': 2.1, 'beds': 2.1}
        """
        return diagnostics.inflation_factors(self._model, by)

    def residual_norm(self, p: float = 2) -> float:
        """Return the ℓp norm of the unweighted residuals. For p = 0, count the nonzero ones.

        Examples
        --------
        >>> fit.residual_norm(0)
        932.0
        """
        return diagnostics.residual_norm(self._model, p)
