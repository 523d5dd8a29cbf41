"""Pictures of results. Each function draws on the axes it is given."""

from typing import Any

import numpy as np
import pandas as pd
import scipy  # loads scipy.special on first use

from lsqformula.errors import UnavailableError, require
from lsqformula.linalg.precise import Array
from lsqformula.models import curves, diagnostics, forecast, prediction
from lsqformula.models.covariance import t_quantile
from lsqformula.models.many import Many
from lsqformula.models.model import Model
from lsqformula.models.selection import Contest
from lsqformula.models.validation import Validation
from lsqformula.report.summaries import lines_of

_MOST_POINTS = 20_000
_MOST_LINES = 40
_DATA, _MODEL = "#4477aa", "#cc3311"


def new_axes(ax: Any, rows: int = 1, columns: int = 1) -> Any:
    if ax is not None:
        return ax
    size = (9, 7) if rows > 1 else (7, 4.5)
    return require("matplotlib.pyplot", "plot").subplots(
        rows, columns, figsize=size, layout="constrained"
    )[1]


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
        rows = rows[
            np.concatenate([np.random.default_rng(0).integers(len(rows), size=_MOST_POINTS), *ends])
        ]
    many = len(rows) > 2_000
    ax.scatter(
        x[rows],
        y[rows],
        s=4 if many else 12,
        alpha=0.3 if many else 0.55,
        color=_DATA,
        linewidths=0,
        rasterized=many,
    )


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
    _scatter(
        third,
        scipy.special.ndtri((np.arange(len(ordered)) + 0.5) / len(ordered)),
        ordered / (ordered.std() or 1),
    )
    third.axline((0, 0), slope=1, color=_MODEL, lw=1)
    _label(third, "Normal Q-Q", "normal quantile", "standardised residual")
    _label(fourth, "Influence", "leverage", "studentised residual")
    if model.covariance is None:
        fourth.text(
            0.5,
            0.5,
            f"No valid formula under\n{model.method}",
            ha="center",
            transform=fourth.transAxes,
        )
        return
    influence = diagnostics.influence(model)
    leverage, student, cooks = (
        influence[name].to_numpy() for name in ("leverage", "student_resid", "cooks_d")
    )
    _scatter(fourth, leverage, student)
    fourth.axhline(0, color=_MODEL, lw=1)
    count = min(3, len(cooks))
    for row in np.argpartition(np.nan_to_num(cooks), -count)[-count:]:
        if np.isfinite(student[row]):
            fourth.annotate(
                _text(influence.index[row]),
                (leverage[row], student[row]),
                (3, 3),
                textcoords="offset points",
                fontsize=8,
            )


def effect(model: Model, name: str, ax: Any) -> Any:
    curve, x, y, discrete = curves.effect(model, name)
    values = curve["prediction"].to_numpy()
    if discrete:
        places = np.arange(len(curve))
        _scatter(
            ax, np.where(x < 0, np.nan, x + np.random.default_rng(0).uniform(-0.2, 0.2, len(x))), y
        )
        ax.errorbar(places, values, curve["upper"] - values, fmt="o", color=_MODEL, capsize=4)
        step = -(-len(places) // _MOST_LINES)
        ax.set_xticks(
            places[::step], list(map(_text, curve.index[::step])), rotation=90 * (len(places) > 8)
        )
    else:
        _scatter(ax, x, y)
        ax.fill_between(
            _axis(curve.index), curve["lower"], curve["upper"], color=_MODEL, alpha=0.25, lw=0
        )
        ax.plot(_axis(curve.index), values, color=_MODEL)
        _tidy_dates(ax, x)
    return _label(
        ax,
        "Fitted curve, other columns at typical values",
        name,
        model.estimate.design.responses[0].name,
    )


def _shown(model: Model) -> list[tuple[str, int]]:
    """The coefficients to draw. The intercept would dwarf the others."""
    lines = [(name, at) for name, at in lines_of(model.estimate.design) if at is not None]
    return lines[int(model.estimate.design.intercept and len(lines) > 1) :][:_MOST_LINES]


def _name_rows(ax: Any, names: list[str]) -> None:
    ax.axvline(0, color="grey", lw=0.8)
    ax.set_yticks(range(len(names)), list(map(_text, names)))
    ax.set_ylim(len(names) - 0.5, -0.5)


def coefficients(model: Model, ax: Any) -> Any:
    names, at = map(list, zip(*_shown(model)))
    half = (
        None if model.covariance is None else t_quantile(model.covariance.df, 0.05) * model.bse[at]
    )
    ax.errorbar(model.theta[at], range(len(at)), xerr=half, fmt="o", color=_DATA, capsize=3)
    _name_rows(ax, names)
    return _label(
        ax, "Coefficients" + (" with 95% intervals" if model.covariance else ""), "theta", ""
    )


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
    ax.scatter(
        values.ravel(),
        np.tile(range(len(names)), len(values)),
        color=_DATA,
        alpha=0.6,
        label="a fold",
    )
    ax.scatter(
        model.theta[at], range(len(names)), color=_MODEL, marker="|", s=250, label="all rows"
    )
    _name_rows(ax, names)
    ax.legend(frameon=False)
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
    ax.legend(frameon=False)
    return _label(ax, "" if key is None else _text(key), times.name or "time", name)


def comparison(contest: Contest, ax: Any) -> Any:
    table, index = contest.table, contest.table.index
    test, spread = table["test_rms"].to_numpy(), table["test_rms_se"].to_numpy()
    if index.nlevels == 1 and index.dtype.kind in "iuf":
        order, x = index.argsort(), index.to_numpy()
        ax.plot(x[order], table["train_rms"].to_numpy()[order], ".-", color=_DATA, label="train")
        ax.plot(x[order], test[order], ".-", color=_MODEL, label="test")
        ax.fill_between(
            x[order], (test - spread)[order], (test + spread)[order], color=_MODEL, alpha=0.2, lw=0
        )
        ax.axvline(x[contest.winner], color="grey", ls=":", label="best")
        positive = x[x > 0]
        if len(positive) and positive.max() > 100 * positive.min():
            ax.set_xscale("log") if x.min() > 0 else ax.set_xscale(
                "symlog", linthresh=positive.min()
            )
        elif index.dtype.kind != "f":
            ax.xaxis.get_major_locator().set_params(integer=True)
        if np.nanmax(test) > 20 * np.nanmin(test) > 0:
            ax.set_yscale("log")
        _label(ax, "Error by candidate", index.name, "RMS")
    else:
        labels = table["change"].replace("", "start") if "change" in table else index
        ax.plot(table["train_rms"], range(len(table)), "o", color=_DATA, label="train")
        ax.errorbar(
            test, range(len(table)), xerr=spread, fmt="o", color=_MODEL, capsize=3, label="test"
        )
        ax.axhline(contest.winner, color="grey", ls=":", label="best")
        step = -(-len(table) // _MOST_LINES)
        ax.set_yticks(range(0, len(table), step), list(map(_text, list(labels)[::step])))
        ax.set_ylim(len(table) - 0.5, -0.5)
        _label(ax, "Error by candidate", "RMS", "")
    ax.legend(frameon=False)
    return ax


def many(fits: Many, names: list[str], key: Any, ax: Any) -> Any:
    handles = []
    for name in names:
        theta, errors = (part[fits.names.index(name)] for part in fits.rows[:2])
        if fits.unit == "window":
            x, rows = curves.window_times(fits, key)
            x = _axis(x)
            handles.append(_line(ax, x, theta[rows], lw=1))
            thin = slice(None, None, -(-len(x) // 2_000))
            low, high = (theta - 2 * errors)[rows][thin], (theta + 2 * errors)[rows][thin]
            ax.fill_between(x[thin], low, high, alpha=0.2, lw=0, color=handles[-1].get_color())
            _tidy_dates(ax, x)
        elif len(theta) <= _MOST_LINES:
            places = np.arange(len(theta)) + 0.4 * (len(handles) + 0.5) / len(names) - 0.2
            handles.append(ax.errorbar(places, theta, 2 * errors, fmt="o", capsize=3))
            ax.set_xticks(
                range(len(theta)), list(map(_text, fits.index)), rotation=90 * (len(theta) > 8)
            )
        else:
            handles.append(ax.stairs(*np.histogram(theta[np.isfinite(theta)], 60)))
    ax.legend(handles, [f" {_text(name)}" for name in names], frameon=False)
    if fits.unit != "window" and len(fits.index) > _MOST_LINES:
        return _label(ax, f"Coefficients by {fits.unit}", "theta", f"{fits.unit}s")
    return _label(
        ax,
        f"Coefficients by {fits.unit}, with two standard errors",
        "end of window" if fits.unit == "window" else fits.unit,
        "theta",
    )
