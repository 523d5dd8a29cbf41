"""Plots of a fit's residuals, of its coefficients, and of its training and test error.

A design describes a fit's model matrix, a piece is one term's columns in it, and a coding is one
factor's. θ is the vector of coefficients, and λ the weight of a lasso or ridge penalty.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
import scipy  # loads scipy.special on first use

from lsqformula.errors import LimitError, OptionError, UnavailableError
from lsqformula.estimators import penalties
from lsqformula.fitting.many.collection import Collection
from lsqformula.fitting.many.rolling import Rolling
from lsqformula.fitting.search.choice import Choice
from lsqformula.formula import outcomes
from lsqformula.formula.design import Design
from lsqformula.formula.expression import describe
from lsqformula.linalg.precise import Array
from lsqformula.report import coefficients, drawing, event_plot, family_plots
from lsqformula.report.drawing import DATA, MODEL, MOST_LABELS, Axes
from lsqformula.report.family_plots import Outcomes
from lsqformula.report.summaries import ranked_by
from lsqformula.results import diagnostics, event_studies, prediction
from lsqformula.results.coefficients import interval
from lsqformula.results.model import Model
from lsqformula.results.validation import Validation
from lsqformula.rows.rows import Rows

PANEL_SIZE = 9, 7  # in inches
_LABEL_HEIGHT = 0.16  # in inches
_MOST_DOTTED_FOLDS = 500
_MOST_BARRED_FOLDS = 200  # more are pooled into one pair of bars


def rows_in_memory(model: Model) -> Rows:
    """Return the fit's rows for a plot that draws each one, or refuse if they are not in memory."""
    rows = model.require_problem("This plot").rows
    if rows.lazy:
        raise UnavailableError(
            "This plot needs the rows in memory. Fit a sample of them to see it."
        )
    return rows


def diagnostic_panel(model: Model, ax: Axes) -> Axes:
    """Draw three checks that suit the model's family, and each row's influence."""
    rows = _outcomes(model)
    first, second, third, influence_ax = _four_axes(ax)
    family = model.estimate.family
    response, node = model.estimate.design.responses[0]
    if model.yes_or_no:
        family_plots.calibration(first, rows, model.sampled)
        family_plots.roc_curve(second, rows)
        family_plots.predictions_by_outcome(third, rows, outcomes.labels_of(node) or (0, 1))
    else:
        drawing.scatter(first, rows.observed, rows.predicted)
        centre = rows.predicted.mean()
        first.axline((centre, centre), slope=1, color=MODEL, lw=1)
        drawing.label_axes(first, "Predicted against actual", response, "predicted")
        residuals = rows.observed - rows.predicted
        scaled = residuals * np.sqrt(rows.weights)
        if family is None:
            _residuals(second, rows.predicted, residuals, "residual")
            _normal_quantiles(third, scaled)
        else:
            pearson = scaled / np.sqrt(np.maximum(family.variance(rows.predicted), 1e-100))
            _residuals(second, rows.predicted, pearson, "Pearson residual")
            dispersion = 1.0 if family.known_dispersion else np.mean(pearson**2)
            family_plots.variance_function(third, rows, family, dispersion)
    _influence(influence_ax, model)
    return first.figure


def calibration(model: Model, ax: Axes) -> Axes:
    """Draw a binomial fit's calibration, from its out-of-fold predictions if it has folds."""
    family = model.estimate.family
    if family is None or not family.is_probability:
        raise UnavailableError("plot.calibration needs family='binomial'. Use fit.plot().")
    held_out = model.validation is not None
    rows = _outcomes(model, held_out)
    title = "Calibration out of fold" if held_out else "Calibration"
    return family_plots.calibration(drawing.new_axes(ax), rows, model.sampled, title)


def _outcomes(model: Model, held_out: bool = False) -> Outcomes:
    """Return the rows of the fit, with their fitted values or else their first `held_out` ones."""
    rows_in_memory(model)
    weights = prediction.row_weights(model).to_numpy()
    predicted = prediction.fitted(model, residual=False).to_numpy()
    observed = predicted + prediction.fitted(model, residual=True).to_numpy()
    if held_out:
        predicted = _require_validation(model).predictions().to_numpy().reshape(len(weights), -1)
        predicted = predicted[:, 0]
    if model.sampled:  # whose scale says nothing of the variance
        weights = weights / weights[weights > 0].mean()
    used = (weights > 0) & np.isfinite(observed) & np.isfinite(predicted)
    return Outcomes(observed[used], predicted[used], weights[used])


def _residuals(ax: Axes, predicted: Array, residuals: Array, name: str) -> None:
    drawing.scatter(ax, predicted, residuals)
    ax.axhline(0, color=MODEL, lw=1)
    drawing.label_axes(ax, "Residuals", "predicted", name)


def _normal_quantiles(ax: Axes, residuals: Array) -> None:
    ordered = np.sort(residuals)
    normal = scipy.special.ndtri((np.arange(len(ordered)) + 0.5) / len(ordered))
    drawing.scatter(ax, normal, ordered / (ordered.std() or 1))
    ax.axline((0, 0), slope=1, color=MODEL, lw=1)
    drawing.label_axes(ax, "Normal Q-Q", "normal quantile", "standardised residual")


def _four_axes(ax: Axes) -> list[Axes]:
    """Return the caller's four axes, four that divide the caller's one, or four new ones."""
    axes = list(np.ravel(drawing.new_axes(ax, 2, 2, PANEL_SIZE)))
    if len(axes) == 1 and axes[0].get_subplotspec() is not None:
        (whole,) = axes
        whole.set_axis_off()
        axes = [
            whole.figure.add_subplot(cell) for cell in whole.get_subplotspec().subgridspec(2, 2)
        ]
    if len(axes) != 4:
        raise OptionError("The panel has four plots. Pass the axes of plt.subplots(2, 2).")
    return axes


def _influence(ax: Axes, model: Model) -> None:
    """Plot studentised residuals against leverage, naming the rows of greatest Cook's distance."""
    drawing.label_axes(ax, "Influence", "leverage", "studentised residual")
    try:
        influence = diagnostics.influence(model)
    except UnavailableError:
        reason = (
            "Not drawn: leverage and Cook's distance are for least squares or a family, with no "
            f"penalty or constraint. This fit is under {model.method}."
        )
        drawing.leave_blank(ax, reason)
        return
    except LimitError:
        drawing.leave_blank(ax, "Not drawn: the absorbed levels are too many to find leverages.")
        return
    leverage, _, student, cooks = influence.to_numpy().T
    drawing.scatter(ax, leverage, student)
    ax.axhline(0, color=MODEL, lw=1)
    ax.margins(0.08)
    ax.locator_params("x", nbins=5)  # leverages have many digits
    worst = np.argsort(np.nan_to_num(cooks))[-3:]
    worst = worst[np.isfinite(student[worst])]
    _name_points(ax, leverage[worst], student[worst], influence.index[worst])


def _name_points(ax: Axes, x: Array, y: Array, names: pd.Index) -> None:
    """Label a few points, each on its roomier side and at least a line above the one below it."""
    left, right = ax.get_xlim()
    bottom, top = ax.get_ylim()
    inches = ax.get_position().height * ax.figure.get_figheight()
    line_height = _LABEL_HEIGHT / inches * (top - bottom)
    height = -np.inf
    for rank, i in enumerate(np.argsort(y, kind="stable")):
        highest = top - line_height * (len(names) - rank - 0.5)  # leaves room for those above
        height = min(max(y[i], height + line_height), highest)
        side = 1 if x[i] < (left + right) / 2 else -1
        ax.annotate(
            drawing.short_text(names[i]),
            xy=(x[i], y[i]),
            xytext=(x[i] + side * 0.05 * (right - left), height),
            arrowprops={"arrowstyle": "-", "lw": 0.5, "color": "grey", "shrinkA": 0},
            fontsize=8,
            ha="left" if side > 0 else "right",
            va="center",
        )


def coefficient_intervals(model: Model, ax: Axes, keep: str | Iterable[str] | None = None) -> Axes:
    """Draw coefficients with 95% intervals: a row for each, or along time for an event study."""
    design = model.estimate.design
    names = _default_names(model) if keep is None else coefficients.matching(keep, [design], "keep")
    sunab = event_studies.sunab_piece(design)
    if sunab is not None and (keep is None or names == sunab.labels):
        return event_plot.plot(model, ax)
    if not names:
        return drawing.leave_blank(ax, "No coefficients")
    positions = pd.Index(design.all_names).get_indexer(names)
    theta = model.theta[positions]
    title = "Coefficients"
    ends = np.full((2, len(names)), np.nan)
    if model.covariance is not None and not model.untestable:
        title += " with 95% intervals"
        ends = np.array([end[positions] for end in interval(model, 0.05).values()])
    periods = None if keep is None else _as_periods(design, names)
    if periods is not None:
        name, estimated, references = periods
        x = drawing.axis_values(estimated)
        drawing.points_with_intervals(ax, x, theta, ends, upright=True)
        ax.axhline(0, color="grey", lw=0.8, zorder=0)
        zeros = np.zeros(len(references))
        ax.plot(drawing.axis_values(references), zeros, "o", color=DATA, mfc="white")
        if x.dtype.kind in "iu":
            ax.xaxis.get_major_locator().set_params(integer=True)
        drawing.tidy_dates(ax, x)
        return drawing.label_axes(ax, title, name, "coefficient (θ)")
    drawing.points_with_intervals(ax, np.arange(len(names)), theta, ends, upright=False)
    ax.axvline(0, color="grey", lw=0.8)
    drawing.label_rows(ax, names)
    return drawing.label_axes(ax, title, "coefficient (θ)", "")


def _default_names(model: Model) -> list[str]:
    """Return the first coefficients of the summary, less an intercept that would dwarf them."""
    design = model.estimate.design
    names = coefficients.shown_by_default(design, model.kept) or list(design.all_names)
    if design.intercept and len(names) > 1:
        names = names[1:]
    return names[:MOST_LABELS]


def _as_periods(design: Design, names: list[str]) -> tuple[str, pd.Index, pd.Index] | None:
    """Return an event study's time variable, each coefficient's period, and the reference periods.

    Return None unless the coefficients are for levels that are numbers or dates.
    """
    for piece in design.pieces:
        wide = [coding for coding in piece.codings if coding.width > 1]
        if len(wide) != 1 or not wide[0].indicators or not set(names) <= set(piece.labels):
            continue
        (coding,) = wide
        assert coding.levels is not None and coding.picks is not None
        if coding.levels.dtype.kind in "iufM" or isinstance(coding.levels, pd.PeriodIndex):
            estimated = coding.levels[coding.picks[pd.Index(piece.labels).get_indexer(names)]]
            references = coding.levels.delete(coding.picked)
            return describe(coding.node), estimated, _near(references, coding.levels[coding.picks])
    return None


def _near(references: pd.Index, estimated: pd.Index) -> pd.Index:
    """Leave out a reference such as -1000 or infinity, which is a code for the never treated."""
    if estimated.dtype.kind not in "iuf":
        return references
    span = estimated.max() - estimated.min()
    return references[
        (estimated.min() - span <= references) & (references <= estimated.max() + span)
    ]


def coefficients_across_folds(model: Model, ax: Axes) -> Axes:
    """Draw each coefficient's value in every fold, beside its value on all the rows."""
    thetas = _require_validation(model).theta
    design = model.estimate.design
    names = _default_names(model)
    if not names:
        return drawing.leave_blank(ax, "No coefficients")
    columns = [design.names.index(name) for name in names]
    values = thetas[:: drawing.stride(len(thetas), _MOST_DOTTED_FOLDS), columns]
    theta = model.theta[pd.Index(design.all_names).get_indexer(names)]
    rows = np.arange(len(names))
    ax.scatter(values.ravel(), np.tile(rows, len(values)), color=DATA, alpha=0.6, label="a fold")
    ax.scatter(theta, rows, color=MODEL, marker="|", s=250, label="all rows")
    ax.axvline(0, color="grey", lw=0.8)
    drawing.label_rows(ax, names)
    ax.legend(frameon=False, loc="upper left", bbox_to_anchor=(1, 1))  # clear of every row
    return drawing.label_axes(ax, "Coefficients across folds", "coefficient (θ)", "")


def coefficients_across_fits(fits: Collection, names: list[str], key: Any, ax: Axes) -> Axes:
    """Draw some coefficients over windows of time, or by group: as histograms if those are many.

    `key` picks the series of a panel whose windows to draw.
    """
    positions = [fits.names.index(name) for name in names]
    thetas = fits.table.theta[positions]
    half_widths = 2 * fits.table.bse[positions]
    title = f"Coefficients by {fits.unit}, with two standard errors"
    axis_labels = fits.unit, "coefficient (θ)"
    handles = []
    if fits.unit == "window":
        times, windows, series = _window_times(fits, key)
        if series is not None:
            title = f"Windows of {drawing.short_text(series)}"
        x = drawing.axis_values(times)
        for theta, half_width in zip(thetas, half_widths):
            handles.append(drawing.line_with_band(ax, x, theta[windows], half_width[windows]))
    elif len(fits.index) <= MOST_LABELS:
        for k, (theta, half_width) in enumerate(zip(thetas, half_widths)):
            x = np.arange(len(fits.index)) + 0.4 * (k + 0.5) / len(names) - 0.2  # side by side
            handles.append(ax.errorbar(x, theta, half_width, fmt="o", capsize=3))
        drawing.label_columns(ax, fits.index)
    else:
        handles = [ax.stairs(*np.histogram(theta[np.isfinite(theta)], 60)) for theta in thetas]
        title = f"Coefficients by {fits.unit}"
        axis_labels = "coefficient (θ)", f"{fits.unit}s"
    drawing.legend(ax, handles, names)
    return drawing.label_axes(ax, title, *axis_labels)


def _window_times(fits: Collection, key: Any) -> tuple[pd.Index, Array | slice, Any]:
    """Return the times of one series' windows, their positions among the fits, and its key."""
    if not isinstance(fits, Rolling):  # saved fits have only their index to tell the time
        return fits.index, slice(None), None
    clock = fits.rows.head.clock
    assert clock is not None
    span, key = drawing.one_series(clock, key)
    order = fits.rows.order
    return clock.times[span], span if order is None else order[span], key


def _require_validation(model: Model) -> Validation:
    """Return the model's folds, or refuse a plot that needs them."""
    if model.validation is None:
        raise UnavailableError("This fit has no folds to plot. Fit with cv=5.")
    return model.validation


def error_by_fold(model: Model, ax: Axes) -> Axes:
    """Draw bars for each fold: its training and test RMS, or a family's deviance."""
    validation = _require_validation(model)
    if len(validation.labels) > _MOST_BARRED_FOLDS:
        validation = validation.pooled()
    scores = validation.scores()
    x = np.arange(len(validation.labels))
    if model.estimate.family is None:
        measure = "RMS"
        ax.bar(x - 0.2, scores["train_rms"], 0.4, color=DATA, label="train")
        ax.bar(x + 0.2, scores["test_rms"], 0.4, color=MODEL, label="test")
    else:
        measure = "mean deviance"
        ax.bar(x, scores["test_loss"], 0.6, color=MODEL, label="test")
    drawing.label_ticks(ax.xaxis, validation.labels, most=15)
    ax.margins(y=0.15)
    ax.legend(ncols=2, frameon=False, loc="upper right")
    return drawing.label_axes(ax, "Error by fold", "fold", measure)


def error_by_penalty(model: Model, ax: Axes) -> Axes:
    """Draw the test error against λ: if both were searched, the lasso's at the chosen ridge."""
    path = penalties.path_of(model.estimate)
    chosen = penalties.penalty_of(model.estimate)
    name = "lasso" if "lasso" in path and path["lasso"].nunique() > 1 else "ridge"
    if name == "lasso" and "ridge" in path:
        path = path[path["ridge"] == chosen["ridge"]]
    if "test_loss" in path:  # under another loss, that is what chose λ
        measure = "test loss"
        ax.semilogx(path[name], path["test_loss"], color=DATA)
    else:
        measure = "test RMS"
        lower = path["test_rms"] - path["test_rms_se"]
        upper = path["test_rms"] + path["test_rms_se"]
        ax.fill_between(path[name], lower, upper, color=DATA, alpha=0.2, lw=0, label="± 1 SE")
        ax.semilogx(path[name], path["test_rms"], color=DATA)
    ax.axvline(chosen[name], color=MODEL, label=f"chosen: {chosen[name]:.3g}")
    ax.legend(frameon=False)
    if chosen["lasso"]:
        marked = path.iloc[:: len(path) // 9]
        top = ax.secondary_xaxis("top")
        top.set_xticks(marked[name], marked["size"])
        top.minorticks_off()
        top.set_xlabel("coefficients kept")
    return drawing.label_axes(ax, "Test error by penalty", f"{name} penalty (λ)", measure)


def error_by_candidate(choice: Choice, ax: Axes) -> Axes:
    """Draw the candidates' errors: as curves along one numeric setting, or else a row for each."""
    index = choice.table.index
    if index.nlevels == 1 and index.dtype.kind in "iuf":
        _along_setting(choice, ax)
    else:
        _in_rows(choice, ax)
    ax.legend()
    return ax


def _along_setting(choice: Choice, ax: Axes) -> None:
    """Draw the errors against a tuned number, on log scales where the values span a wide range."""
    table = choice.table.sort_index()
    x = table.index.to_numpy()
    measure, column = ranked_by(table)
    test = table[column]
    if measure == "RMS":  # a loss has no training error or standard error in the table
        error = table["test_rms_se"]
        ax.plot(x, table["train_rms"], ".-", color=DATA, label="train")
        ax.fill_between(x, test - error, test + error, color=MODEL, alpha=0.2, lw=0)
    ax.plot(x, test, ".-", color=MODEL, label="test")
    ax.axvline(choice.table.index[choice.winner], color="grey", ls=":", label="best")
    positive = x[x > 0]
    if not len(positive) or positive[-1] <= 100 * positive[0]:
        ax.xaxis.get_major_locator().set_params(integer=x.dtype.kind != "f")
    elif x[0] > 0:
        ax.set_xscale("log")
    else:
        ax.set_xscale("symlog", linthresh=positive[0])
    if test.max() > 20 * test.min() > 0:
        ax.set_yscale("log")
    drawing.label_axes(ax, "Error by candidate", table.index.name, measure)


def _in_rows(choice: Choice, ax: Axes) -> None:
    """Draw a row for each candidate, with one standard error on each side of its test RMS."""
    table = choice.table
    rows = range(len(table))
    measure, column = ranked_by(table)
    test = table[column].to_numpy()
    error = None
    if measure == "RMS":
        error = table["test_rms_se"].to_numpy()
        ax.plot(table["train_rms"], rows, "o", color=DATA, label="train")
    ax.errorbar(test, rows, xerr=error, fmt="o", color=MODEL, capsize=3, label="test")
    ax.axhline(choice.winner, color="grey", ls=":", label="best")
    if table.index.nlevels > 1:  # a grid of several settings
        labels = [", ".join(map("{}={}".format, table.index.names, row)) for row in table.index]
    elif "change" in table:  # the steps of a stepwise search
        labels = list(table["change"].replace("", "start"))
    else:
        labels = list(table.index)
    drawing.label_rows(ax, labels)
    drawing.label_axes(ax, "Error by candidate", measure, "")
