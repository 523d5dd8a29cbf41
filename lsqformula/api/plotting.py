"""`fit.plot`."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from lsqformula.errors import OptionError, require
from lsqformula.report import plots, series
from lsqformula.report import terms as panels
from lsqformula.results.model import Model


@dataclass(frozen=True, repr=False)
class FitPlots:
    """A fit's plots. They need matplotlib; each takes `ax=` and returns what it drew on.

    Examples
    --------
    >>> fit.plot.effect("area").get_xlabel()
    'area'
    """

    _model: Model

    def __call__(self, *, ax: Any = None) -> Any:
        """Predicted against actual, residuals, Q-Q and influence. Returns the figure.

        `ax` is four axes, or one whose place the four take.
        """
        axes = np.ravel(plots.new_axes(ax, 2, 2))
        if len(axes) == 1 and axes[0].get_subplotspec() is not None:
            figure, grid = axes[0].figure, axes[0].get_subplotspec().subgridspec(2, 2)
            axes[0].set_axis_off()
            axes = np.array([figure.add_subplot(cell) for cell in grid])
        if len(axes) != 4:
            raise OptionError("The panel has four plots. Pass the axes of plt.subplots(2, 2).")
        plots.panel(self._model, axes)
        return axes[0].figure

    def effect(self, column: str, *, by: Any = None, at: Any = None, ax: Any = None) -> Any:
        """Adjusted means along a column, with 95% intervals, over the data.

        `by` and `at` are as for `Fit.means`. The title says what is averaged over or held fixed.
        """
        return plots.effect(self._model, column, by, at, plots.new_axes(ax))

    def coefficients(self, keep: Any = None, *, ax: Any = None) -> Any:
        """Coefficients with 95% intervals; by default the first 40 after the intercept.

        `keep` picks them as in `side_by_side`. If each is for one period, as in an event study,
        they are drawn along time, with the reference at zero.
        """
        return plots.coefficients(self._model, plots.new_axes(ax), keep)

    def terms(self, terms: Any = None, *, ax: Any = None) -> Any:
        """A panel for each term, with its 95% band and the partial residuals. Returns the figure.

        `terms` names one or several; by default the twelve that move the predictions most.
        `ax` has an axes for each.
        """
        parts = panels.parts(self._model, terms)
        if ax is None:
            down, across, size = panels.grid(len(parts))
            pyplot = require("matplotlib.pyplot", "plot")
            ax = pyplot.subplots(down, across, figsize=size, layout="constrained")[1]
        axes = np.ravel(ax).tolist()
        if len(axes) < len(parts) and terms is not None:
            raise OptionError(f"{len(parts)} terms need as many axes, and ax= has {len(axes)}.")
        panels.draw(parts, axes)
        return axes[0].figure

    def folds(self, *, ax: Any = None) -> Any:
        """Train and test error by fold."""
        return plots.folds(self._model, plots.new_axes(ax))

    def stability(self, *, ax: Any = None) -> Any:
        """The coefficients across folds."""
        return plots.stability(self._model, plots.new_axes(ax))

    def path(self, *, ax: Any = None) -> Any:
        """Test error against λ, for a fit that chose its penalty."""
        return plots.path(self._model, plots.new_axes(ax))

    def series(
        self,
        steps: int = 0,
        future: Any = None,
        *,
        original: bool = False,
        key: Any = None,
        ax: Any = None,
    ) -> Any:
        """The series with its fit; or its recent past, with `steps` of forecast.

        `original` undoes the response's transform, and `key` picks a series of a panel.
        """
        return series.plot(self._model, steps, future, key, plots.new_axes(ax), original)
