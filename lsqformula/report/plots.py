"""Pictures of results. Each function draws on the axes it is given."""

from typing import Any

import numpy as np
import pandas as pd
import scipy  # loads scipy.special on first use

from lsqformula.errors import UnavailableError, require
from lsqformula.fitting.many.results import Many
from lsqformula.fitting.search.choice import Choice
from lsqformula.linalg.precise import Array
from lsqformula.report import curves
from lsqformula.report.summaries import lines_of
from lsqformula.results import diagnostics, prediction
from lsqformula.results.model import Model
from lsqformula.results.series import forecast
from lsqformula.results.validation import Validation
from lsqformula.solving.covariance import t_quantile

_MOST_POINTS = 20_000
_MOST_LINES = 40
_DATA, _MODEL = "#4477aa", "#cc3311"


def new_axes(ax: Any, rows: int = 1, columns: int = 1) -> Any:
    if ax is not None:
        return ax
    size = (9, 7) if rows > 1 else (7, 4.5)
    pyplot = require("matplotlib.pyplot", "plot")
    return pyplot.subplots(rows, columns, figsize=size, layout="constrained")[1]


def _text(value: object) -> str:
    """A user's text, short, and never read as mathematics."""
    text = " ".join(str(value).split())
    return (text if len(text) <= 50 else text[:47] + "...").replace("$", r"\$")


def _label(ax: Any, title: str, x: object, y: object) -> Any:
    ax.set(title=title, xlabel=_text(x), ylabel=_text(y))
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def _scatter(ax: Any, x: Any, y: Array) -> None:
    """All points if they are few; otherwise a seeded sample, with the most extreme ones."""
    rows = np.flatnonzero(np.isfinite(y) & pd.notna(x))
    if len(rows) > _MOST_POINTS:
        ends = [np.argpartition(np.asarray(v)[rows], (50, -50))[np.r_[:50, -50:0]] for v in (x, y)]
        drawn = np.random.default_rng(0).integers(len(rows), size=_MOST_POINTS)
        rows = rows[np.concatenate([drawn, *ends])]
    crowded = len(rows) > 2_000
    size, alpha = (4, 0.3) if crowded else (12, 0.55)
    ax.scatter(x[rows], y[rows], size, color=_DATA, alpha=alpha, lw=0, rasterized=crowded)


def _line(ax: Any, x: Any, y: Array, **style: Any) -> Any:
    """A line; if it is long, only the least and greatest value in each narrow strip."""
    if len(y) > _MOST_POINTS:
        width = len(y) // 2_000
        strips = y[: len(y) // width * width].reshape(-1, width)
        ends = [np.nan_to_num(sign * strips, nan=np.inf).argmin(axis=1) for sign in (1, -1)]
        rows = np.unique(np.append(np.array(ends) + width * np.arange(len(strips)), len(y) - 1))
        x, y = x[rows], y[rows]
    return ax.plot(x, y, **style)[0]


def _axis(index: pd.Index) -> Any:
    index = index.to_timestamp() if isinstance(index, pd.PeriodIndex) else index
    if isinstance(index, pd.DatetimeIndex):
        return index.tz_localize(None).to_numpy()
    return index.to_numpy() if index.dtype.kind in "iuf" else np.arange(len(index))


def _tidy_dates(ax: Any, values: Array) -> None:
    if values.dtype.kind == "M":
        dates = require("matplotlib.dates", "plot")
        ax.xaxis.set_major_formatter(dates.ConciseDateFormatter(ax.xaxis.get_major_locator()))


def panel(model: Model, axes: Any) -> None:
    fitted, resid = curves.fitted_and_residuals(model)
    response = model.estimate.design.responses[0].name
    first, second, third, fourth = axes
    _scatter(first, fitted + resid, fitted)
    first.axline((np.nanmean(fitted),) * 2, slope=1, color=_MODEL, lw=1)
    _label(first, "Predicted against actual", response, "predicted")
    _scatter(second, fitted, resid)
    second.axhline(0, color=_MODEL, lw=1)
    _label(second, "Residuals", "predicted", "residual")
    ordered = resid * np.sqrt(prediction.row_weights(model).to_numpy())
    ordered = np.sort(ordered[np.isfinite(ordered)])
    normal = scipy.special.ndtri((np.arange(len(ordered)) + 0.5) / len(ordered))
    _scatter(third, normal, ordered / (ordered.std() or 1))
    third.axline((0, 0), slope=1, color=_MODEL, lw=1)
    _label(third, "Normal Q-Q", "normal quantile", "standardised residual")
    _influence(model, fourth)


def _influence(model: Model, ax: Any) -> None:
    """The three rows of greatest Cook's distance are named."""
    _label(ax, "Influence", "leverage", "studentised residual")
    if model.covariance is None:
        note = f"No valid formula under\n{model.method}"
        ax.text(0.5, 0.5, note, ha="center", transform=ax.transAxes)
        return
    influence = diagnostics.influence(model)
    leverage, _, student, cooks = influence.to_numpy().T
    _scatter(ax, leverage, student)
    ax.axhline(0, color=_MODEL, lw=1)
    count = min(3, len(cooks))
    for row in np.argpartition(np.nan_to_num(cooks), -count)[-count:]:
        if np.isfinite(student[row]):
            name, place = _text(influence.index[row]), (leverage[row], student[row])
            ax.annotate(name, place, (3, 3), textcoords="offset points", fontsize=8)


def _name_ticks(axis: Any, labels: Any, **style: Any) -> None:
    """A tick for each label, or for every few if they are many."""
    step = -(-len(labels) // _MOST_LINES)
    axis.set_ticks(range(0, len(labels), step), list(map(_text, labels[::step])), **style)


def effect(model: Model, name: str, ax: Any) -> Any:
    curve, x, y, discrete = curves.effect(model, name)
    values, lower, upper = curve.to_numpy().T
    if discrete:
        jitter = np.random.default_rng(0).uniform(-0.2, 0.2, len(x))
        _scatter(ax, np.where(x < 0, np.nan, x + jitter), y)
        ax.errorbar(range(len(curve)), values, upper - values, fmt="o", color=_MODEL, capsize=4)
        _name_ticks(ax.xaxis, curve.index, rotation=90 * (len(curve) > 8))
    else:
        _scatter(ax, x, y)
        ax.fill_between(_axis(curve.index), lower, upper, color=_MODEL, alpha=0.25, lw=0)
        ax.plot(_axis(curve.index), values, color=_MODEL)
        _tidy_dates(ax, x)
    response = model.estimate.design.responses[0].name
    return _label(ax, "Fitted curve, other columns at typical values", name, response)


def _shown(model: Model) -> list[tuple[str, int]]:
    """The coefficients to draw. The intercept would dwarf the others."""
    lines = [(name, at) for name, at in lines_of(model.estimate.design) if at is not None]
    return lines[int(model.estimate.design.intercept and len(lines) > 1) :][:_MOST_LINES]


def _name_rows(ax: Any, names: list[str]) -> None:
    ax.axvline(0, color="grey", lw=0.8)
    _name_ticks(ax.yaxis, names)
    ax.set_ylim(len(names) - 0.5, -0.5)


def coefficients(model: Model, ax: Any) -> Any:
    names, at = map(list, zip(*_shown(model)))
    title, half = "Coefficients", None
    if model.covariance is not None:
        title += " with 95% intervals"
        half = t_quantile(model.covariance.df, 0.05) * model.bse[at]
    ax.errorbar(model.theta[at], range(len(at)), xerr=half, fmt="o", color=_DATA, capsize=3)
    _name_rows(ax, names)
    return _label(ax, title, "theta", "")


def _validation(model: Model) -> Validation:
    if model.validation is None:
        raise UnavailableError("This fit has no folds to plot. Fit with cv=5.")
    return model.validation


def folds(model: Model, ax: Any) -> Any:
    validation = _validation(model)
    validation = validation.pooled() if len(validation.labels) > 200 else validation
    scores, places = validation.scores(), np.arange(len(validation.labels))
    ax.bar(places - 0.2, scores["train_rms"], 0.4, color=_DATA, label="train")
    ax.bar(places + 0.2, scores["test_rms"], 0.4, color=_MODEL, label="test")
    step = -(-len(places) // 15)
    ax.set_xticks(places[::step], list(map(_text, validation.labels[::step])))
    ax.margins(y=0.15)
    ax.legend(ncols=2, frameon=False, loc="upper right")
    return _label(ax, "Error by fold", "fold", "RMS")


def stability(model: Model, ax: Any) -> Any:
    theta, listed = _validation(model).theta, model.estimate.design.names
    names, at = map(list, zip(*_shown(model)))
    values = theta[:: -(-len(theta) // 500), [listed.index(name) for name in names]]
    lines = np.arange(len(names))
    ax.scatter(values.ravel(), np.tile(lines, len(values)), color=_DATA, alpha=0.6, label="a fold")
    ax.scatter(model.theta[at], lines, color=_MODEL, marker="|", s=250, label="all rows")
    _name_rows(ax, names)
    ax.legend()
    return _label(ax, "Coefficients across folds", "theta", "")


def series(model: Model, steps: int, future: Any, key: Any, ax: Any) -> Any:
    times, actual, fitted, name, key = curves.series(model, key)
    x = _axis(times)
    _line(ax, x, actual, color=_DATA, lw=1, label="actual")
    _line(ax, x, fitted, color=_MODEL, lw=1, label="fitted")
    if steps:
        ahead = forecast.forecast(model, steps, future, 0.05)
        ahead = ahead.loc[key] if ahead.index.nlevels > 1 else ahead
        later = _axis(ahead.index)
        if ahead.index.name == "step":  # irregular times: continue at their mean spacing
            later = x[-1] + (x[-1] - x[0]) / max(len(x) - 1, 1) * later
        ax.fill_between(later, ahead["lower"], ahead["upper"], color=_MODEL, alpha=0.2, lw=0)
        ax.plot(later, ahead["prediction"], color=_MODEL, ls="--", label="forecast")
    _tidy_dates(ax, x)
    ax.legend()
    return _label(ax, "" if key is None else _text(key), times.name or "time", name)


def comparison(choice: Choice, ax: Any) -> Any:
    index = choice.table.index
    numeric = index.nlevels == 1 and index.dtype.kind in "iuf"
    (_against_setting if numeric else _by_candidate)(choice, ax)
    ax.legend()
    return ax


def _against_setting(choice: Choice, ax: Any) -> None:
    table = choice.table.sort_index()
    x, test, spread = table.index.to_numpy(), table["test_rms"], table["test_rms_se"]
    ax.plot(x, table["train_rms"], ".-", color=_DATA, label="train")
    ax.plot(x, test, ".-", color=_MODEL, label="test")
    ax.fill_between(x, test - spread, test + spread, color=_MODEL, alpha=0.2, lw=0)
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
    _label(ax, "Error by candidate", table.index.name, "RMS")


def _by_candidate(choice: Choice, ax: Any) -> None:
    table, lines = choice.table, range(len(choice.table))
    test, spread = table["test_rms"].to_numpy(), table["test_rms_se"].to_numpy()
    ax.plot(table["train_rms"], lines, "o", color=_DATA, label="train")
    ax.errorbar(test, lines, xerr=spread, fmt="o", color=_MODEL, capsize=3, label="test")
    ax.axhline(choice.winner, color="grey", ls=":", label="best")
    labels = table["change"].replace("", "start") if "change" in table else table.index
    _name_ticks(ax.yaxis, list(labels))
    ax.set_ylim(len(table) - 0.5, -0.5)
    _label(ax, "Error by candidate", "RMS", "")


def many(fits: Many, names: list[str], key: Any, ax: Any) -> Any:
    """Coefficients over time; or by group, as a histogram if the groups are many."""
    handles, count = [], len(fits.index)
    labels = f"Coefficients by {fits.unit}, with two standard errors", fits.unit, "theta"
    for name in names:
        theta, errors = (part[fits.names.index(name)] for part in fits.rows[:2])
        if fits.unit == "window":
            times, rows, series = curves.window_times(fits, key)
            labels = labels if series is None else (f"Windows of {_text(series)}", *labels[1:])
            handles.append(_banded(ax, _axis(times), theta[rows], 2 * errors[rows]))
        elif count <= _MOST_LINES:
            places = np.arange(count) + 0.4 * (len(handles) + 0.5) / len(names) - 0.2
            handles.append(ax.errorbar(places, theta, 2 * errors, fmt="o", capsize=3))
            _name_ticks(ax.xaxis, fits.index, rotation=90 * (count > 8))
        else:
            handles.append(ax.stairs(*np.histogram(theta[np.isfinite(theta)], 60)))
            labels = f"Coefficients by {fits.unit}", "theta", f"{fits.unit}s"
    # matplotlib leaves out a label that starts with an underscore.
    ax.legend(handles, [f" {_text(name)}" for name in names])
    return _label(ax, *labels)


def _banded(ax: Any, x: Array, y: Array, half: Array) -> Any:
    line, thin = _line(ax, x, y, lw=1), slice(None, None, -(-len(x) // 2_000))
    lower, upper = (y - half)[thin], (y + half)[thin]
    ax.fill_between(x[thin], lower, upper, alpha=0.2, lw=0, color=line.get_color())
    _tidy_dates(ax, x)
    return line
