"""Plots that check a family's fit: calibration, the ROC curve, and the variance function.

A single yes or no says little about its probability, and a single count little about its variance.
So rows are pooled into bins of similar predictions, and each bin is compared with the model.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd

from lsqformula.linalg.precise import Array
from lsqformula.report import drawing
from lsqformula.report.drawing import DATA, MODEL, Axes
from lsqformula.solving.family import Family
from lsqformula.solving.ranking import Ranking

_MOST_BINS = 10
_LEAST_ROWS_A_BIN = 15
_ROC_POINTS = 1_000
_Z = 1.959964  # for 95% intervals


class Outcomes(NamedTuple):
    """The rows that a fit used and can predict."""

    observed: Array
    predicted: Array
    weights: Array

    def binned(self, *values: Array) -> Array:
        """Sum each of some values within bins of about equally many rows, in order of prediction.

        Rows with the same prediction share a bin.
        """
        count = int(np.clip(len(self.predicted) // _LEAST_ROWS_A_BIN, 2, _MOST_BINS))
        edges = np.unique(self.predicted)
        if len(edges) > count:
            edges = np.quantile(self.predicted, np.arange(1, count) / count)
        _, bins = np.unique(np.searchsorted(edges, self.predicted), return_inverse=True)
        return np.array([np.bincount(bins, by_row) for by_row in values])


def calibration(ax: Axes, rows: Outcomes, sampled: bool, title: str = "Calibration") -> Axes:
    """Draw each bin's share of successes against its mean prediction, with Wilson's interval.

    Weights count trials, unless they are `sampled`. A bin then has Kish's size (Σw)²/Σw².
    """
    observed, predicted, w = rows
    weight, successes, expected, squares = rows.binned(w, w * observed, w * predicted, w * w)
    size = weight**2 / squares if sampled else weight
    share = np.clip(successes / weight, 0, 1)
    centre = (size * share + _Z**2 / 2) / (size + _Z**2)
    half_width = _Z * np.sqrt(size * share * (1 - share) + _Z**2 / 4) / (size + _Z**2)
    ends = np.array([centre - half_width, centre + half_width])
    drawing.points_with_intervals(ax, expected / weight, share, ends, upright=True)
    low, high = min(ends.min(), (expected / weight).min()), max(ends.max(), predicted.mean())
    ax.plot([low, high], [low, high], color=MODEL, lw=1, zorder=0)
    return drawing.label_axes(ax, title, "predicted probability", "observed share")


def roc_curve(ax: Axes, rows: Outcomes) -> None:
    """Draw the shares of successes and of failures that lie above each threshold."""
    observed, predicted, w = rows
    counts = pd.DataFrame({"false": w * (1 - observed), "true": w * observed})
    above = counts.groupby(-predicted).sum().cumsum().to_numpy()
    corners = np.vstack([[0, 0], above[:: drawing.stride(len(above), _ROC_POINTS)], above[-1]])
    ax.plot(*(corners / above[-1]).T, color=DATA)
    ax.plot([0, 1], [0, 1], color="grey", lw=0.8, ls=":")
    title = f"ROC curve, AUC {Ranking.of(predicted, observed, w).area:.3f}"
    drawing.label_axes(ax, title, "false positive rate", "true positive rate")


def predictions_by_outcome(ax: Axes, rows: Outcomes, labels: tuple[object, object]) -> None:
    """Draw a histogram of the predictions for the failures, and one for the successes."""
    observed, predicted, w = rows
    edges = np.histogram_bin_edges(predicted, 30, (0, predicted.max()))
    handles = []
    for weights, colour in (w * (1 - observed), DATA), (w * observed, MODEL):
        shares, _ = np.histogram(predicted, edges, weights=weights / weights.sum())
        handles.append(ax.stairs(shares, edges, fill=True, color=colour, alpha=0.45))
    drawing.legend(ax, handles, labels)
    drawing.label_axes(ax, "Predictions by outcome", "predicted probability", "share of the rows")


def variance_function(ax: Axes, rows: Outcomes, family: Family, dispersion: float) -> None:
    """Draw each bin's mean of w·(y − μ)² beside its mean of φ·V(μ), which that should equal."""
    observed, predicted, w = rows
    count, *sums = rows.binned(
        np.ones(len(w)), predicted, w * (observed - predicted) ** 2, family.variance(predicted)
    )
    mean, observed_variance, assumed = np.array(sums) / count
    ax.plot(mean, observed_variance, "o", color=DATA, label="observed")
    ax.plot(mean, dispersion * assumed, ".-", color=MODEL, lw=1, label="the family's")
    if 0 < 30 * mean[0] < mean[-1] and observed_variance.all():
        ax.set(xscale="log", yscale="log")
    else:
        ax.set_ylim(bottom=0)
    ax.legend(frameon=False)
    drawing.label_axes(ax, "Variance against mean", "predicted", "variance")
