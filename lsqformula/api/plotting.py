"""`fit.plot`: the public face of one fit's plots."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from lsqformula.fitting.foreign_names import Advised
from lsqformula.report import effect_plot, event_plot, plots, series, term_plots
from lsqformula.report.drawing import new_axes
from lsqformula.results.model import Model


@dataclass(frozen=True, repr=False)
class FitPlots(Advised):
    """A fit's plots. They need matplotlib; each takes `ax=` and returns what it drew on.

    Examples
    --------
    >>> fit.plot.effect("area").get_xlabel()
    'area'
    """

    _model: Model

    def __call__(self, *, ax: Any = None) -> Any:
        """Draw predicted against actual, residuals, Q-Q and influence. Return the figure.

        Under a family, the variance function takes the place of Q-Q. A yes-or-no response has its
        calibration, ROC curve, predictions by outcome and influence.

        `ax` is four axes, or one whose place the four take.
        """
        return plots.diagnostic_panel(self._model, ax)

    def calibration(self, *, ax: Any = None) -> Any:
        """Draw the share of successes against the predicted probability, in up to ten bins.

        It is for the binomial family. A fit with `cv=` is judged by its out-of-fold predictions.
        """
        return plots.calibration(self._model, ax)

    def effect(
        self,
        column: str,
        *,
        by: str | Iterable[str] | None = None,
        at: Mapping[str, Any] | None = None,
        average: str = "grid",
        ax: Any = None,
    ) -> Any:
        """Draw adjusted means along a column, with 95% intervals, over the data.

        The options are those of `Fit.means`. The title says what is averaged over or held fixed.
        """
        return effect_plot.plot(self._model, column, by, at, new_axes(ax), average)

    def event_study(self, *, ax: Any = None) -> Any:
        """Draw a `sunab` term's average effect by period since adoption, with 95% intervals."""
        return event_plot.plot(self._model, new_axes(ax))

    def coefficients(self, keep: str | Iterable[str] | None = None, *, ax: Any = None) -> Any:
        """Draw coefficients with 95% intervals; by default the first 40 after the intercept.

        `keep` picks them as in `side_by_side`. If each is for one period, as in an event study,
        they are drawn along time, with the reference at zero.
        """
        return plots.coefficient_intervals(self._model, new_axes(ax), keep)

    def terms(self, terms: str | Sequence[str] | None = None, *, ax: Any = None) -> Any:
        """Draw each term with its 95% band and partial residuals. Return the figure.

        `terms` names one or several; by default the twelve that move the predictions most.
        `ax` has an axes for each. After `load`, curves and categories are drawn without residuals.
        """
        return term_plots.plot(self._model, terms, ax)

    def folds(self, *, ax: Any = None) -> Any:
        """Draw the training and test error by fold."""
        return plots.error_by_fold(self._model, new_axes(ax))

    def stability(self, *, ax: Any = None) -> Any:
        """Draw the coefficients across folds."""
        return plots.coefficients_across_folds(self._model, new_axes(ax))

    def path(self, *, ax: Any = None) -> Any:
        """Draw the test error against λ, for a fit that chose its penalty."""
        return plots.error_by_penalty(self._model, new_axes(ax))

    def series(
        self,
        steps: int = 0,
        future: Any = None,
        *,
        original: bool = False,
        key: Any = None,
        ax: Any = None,
    ) -> Any:
        """Draw the series with its fit; or its recent past, with `steps` of forecast.

        `original` undoes the response's transform, and `key` picks a series of a panel.
        """
        return series.plot(self._model, steps, future, key, new_axes(ax), original)
