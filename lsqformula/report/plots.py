"""Pictures of results. Each function draws on the axes it is given."""

import textwrap
from typing import Any

import numpy as np
import pandas as pd
import scipy  # loads scipy.special on first use

from lsqformula.errors import LimitError, OptionError, UnavailableError, require
from lsqformula.estimators import penalties
from lsqformula.fitting.many.collection import Collection
from lsqformula.fitting.many.rolling import Rolling
from lsqformula.fitting.search.choice import Choice
from lsqformula.formula.design import Coding, Design
from lsqformula.formula.expression import describe
from lsqformula.linalg.precise import Array
from lsqformula.report import curves
from lsqformula.report.side_by_side import matching
from lsqformula.report.summaries import lines_of
from lsqformula.results import diagnostics, prediction
from lsqformula.results.model import Model
from lsqformula.results.validation import Validation

_MOST_POINTS = 20_000
_MOST_LINES = 40
_LETTERS_AN_INCH = 12
# Paul Tol's colours, which colour-blind readers can tell apart.
DATA, MODEL = "#4477aa", "#cc3311"
SEVERAL = "#0077bb", "#ee7733", "#009988", "#cc3311", "#33bbee", "#ee3377", "#332288", "#999933"
# matplotlib fails past these, where margins around a placeholder such as 9999-12-31 would reach.
_DRAWN_DATES = np.array(["0001-01-02", "9999-12-30"], "M8[D]")


def new_axes(ax: Any, rows: int = 1, columns: int = 1) -> Any:
    if ax is not None:
        return ax
    size = (9, 7) if rows > 1 else (7, 4.5)
    pyplot = require("matplotlib.pyplot", "plot")
    return pyplot.subplots(rows, columns, figsize=size, layout="constrained")[1]


def short_text(value: object) -> str:
    """A user's text, short, and never read as mathematics."""
    text = " ".join(str(value).split())
    return (text if len(text) <= 50 else text[:47] + "...").replace("$", r"\$")


def label_axes(ax: Any, title: str, x: object, y: object) -> Any:
    ax.set(title=title, xlabel=short_text(x), ylabel=short_text(y))
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def _scatter(ax: Any, x: Any, y: Array, colour: str = DATA, among: int = 0) -> None:
    """All points if they are few; otherwise a seeded sample, with the most extreme ones.

    `among` is the number of points in the whole plot, if these are only some.
    """
    rows = np.flatnonzero(np.isfinite(y) & pd.notna(x))
    if len(rows) > _MOST_POINTS:
        ends = [np.argpartition(np.asarray(v)[rows], (50, -50))[np.r_[:50, -50:0]] for v in (x, y)]
        drawn = np.random.default_rng(0).integers(len(rows), size=_MOST_POINTS)
        rows = rows[np.concatenate([drawn, *ends])]
    crowded = max(len(rows), among) > 2_000
    size, alpha = (4, 0.3) if crowded else (12, 0.55)
    ax.scatter(x[rows], y[rows], size, color=colour, alpha=alpha, lw=0, rasterized=crowded)


def _line(ax: Any, x: Any, y: Array, **style: Any) -> Any:
    """A line; if it is long, only the least and greatest value in each narrow strip."""
    if len(y) > _MOST_POINTS:
        width = len(y) // 2_000
        strips = y[: len(y) // width * width].reshape(-1, width)
        ends = [np.nan_to_num(sign * strips, nan=np.inf).argmin(axis=1) for sign in (1, -1)]
        rows = np.unique(np.append(np.array(ends) + width * np.arange(len(strips)), len(y) - 1))
        x, y = x[rows], y[rows]
    return ax.plot(x, y, **style)[0]


def axis_values(index: pd.Index) -> Any:
    index = index.to_timestamp() if isinstance(index, pd.PeriodIndex) else index
    if isinstance(index, pd.DatetimeIndex):
        return index.tz_localize(None).to_numpy()
    return index.to_numpy() if index.dtype.kind in "iuf" else np.arange(len(index))


def tidy_dates(ax: Any, values: Array) -> None:
    if values.dtype.kind == "M":
        dates = require("matplotlib.dates", "plot")
        ax.set_xlim(np.clip(ax.get_xlim(), *dates.date2num(_DRAWN_DATES)))
        ax.xaxis.set_major_formatter(dates.ConciseDateFormatter(ax.xaxis.get_major_locator()))


def panel(model: Model, axes: Any) -> None:
    fitted, resid = curves.fitted_and_residuals(model)
    response = model.estimate.design.responses[0].name
    first, second, third, fourth = axes
    _scatter(first, fitted + resid, fitted)
    first.axline((np.nanmean(fitted),) * 2, slope=1, color=MODEL, lw=1)
    label_axes(first, "Predicted against actual", response, "predicted")
    _scatter(second, fitted, resid)
    second.axhline(0, color=MODEL, lw=1)
    label_axes(second, "Residuals", "predicted", "residual")
    ordered = resid * np.sqrt(prediction.row_weights(model).to_numpy())
    ordered = np.sort(ordered[np.isfinite(ordered)])
    normal = scipy.special.ndtri((np.arange(len(ordered)) + 0.5) / len(ordered))
    _scatter(third, normal, ordered / (ordered.std() or 1))
    third.axline((0, 0), slope=1, color=MODEL, lw=1)
    label_axes(third, "Normal Q-Q", "normal quantile", "standardised residual")
    _influence(model, fourth)


def _influence(model: Model, ax: Any) -> None:
    """The three rows of greatest Cook's distance are named."""
    label_axes(ax, "Influence", "leverage", "studentised residual")
    if model.covariance is None or model.method:
        _blank(ax, f"No valid formula under\n{model.method}")
        return
    try:
        influence = diagnostics.influence(model)
    except LimitError:
        _blank(ax, "Too many absorbed levels")
        return
    leverage, _, student, cooks = influence.to_numpy().T
    _scatter(ax, leverage, student)
    ax.axhline(0, color=MODEL, lw=1)
    worst = np.argsort(np.nan_to_num(cooks))[-3:]
    named = sorted(worst[np.isfinite(student[worst])], key=lambda row: student[row])
    ax.margins(0.08)
    ax.locator_params("x", nbins=5)  # leverages have many digits
    (left, right), (bottom, top) = ax.get_xlim(), ax.get_ylim()
    # Labels go on the side with more room, each at least a line above the one before.
    inches = ax.get_position().height * ax.figure.get_figheight()
    height, line = -np.inf, 0.16 / inches * (top - bottom)
    for k, row in enumerate(named):
        height = min(max(student[row], height + line), top - line * (len(named) - k - 0.5))
        side = 1 if leverage[row] < (left + right) / 2 else -1
        place = leverage[row] + side * 0.05 * (right - left), height
        style = {"fontsize": 8, "ha": "left" if side > 0 else "right", "va": "center"}
        arrow = {"arrowstyle": "-", "lw": 0.5, "color": "grey", "shrinkA": 0}
        point = leverage[row], student[row]
        ax.annotate(short_text(influence.index[row]), point, place, arrowprops=arrow, **style)


def _blank(ax: Any, reason: str) -> Any:
    ax.text(0.5, 0.5, reason, ha="center", transform=ax.transAxes)
    ax.set_axis_off()
    return ax


def _name_ticks(axis: Any, labels: Any, **style: Any) -> None:
    """A tick for each label, or for every few if they are many."""
    step = -(-len(labels) // _MOST_LINES)
    axis.set_ticks(range(0, len(labels), step), list(map(short_text, labels[::step])), **style)


def _name_columns(ax: Any, labels: Any) -> None:
    """Ticks along the bottom, slanted if they would otherwise run together."""
    room = ax.get_position().width * ax.figure.get_figwidth() * _LETTERS_AN_INCH
    longest = max(len(short_text(label)) for label in labels)
    slanted = {"rotation": 60 if len(labels) < 25 else 90, "ha": "right", "va": "center"}
    crowded = (longest + 2) * min(len(labels), _MOST_LINES) > room
    _name_ticks(ax.xaxis, labels, **(slanted | {"rotation_mode": "anchor"} if crowded else {}))


def effect(model: Model, name: Any, by: Any, at: Any, ax: Any) -> Any:
    found = curves.effect(model, name, by, at)
    count, handles = len(found.lines), []
    if count > len(SEVERAL):
        raise OptionError(
            f"by= makes {count:,} lines, and {len(SEVERAL)} can be told apart. Choose some levels "
            "with at=."
        )
    x, width = found.x, 0.6 / count
    if found.discrete:  # the lines stand side by side at each level
        beside = width * (np.arange(count) - (count - 1) / 2)
        jitter = np.random.default_rng(0).uniform(-width / 3, width / 3, len(x))
        x = x + jitter + np.append(beside, 0)[found.line]
    for k, (values, lower, upper) in enumerate(found.lines.values()):
        dots, colour = (DATA, MODEL) if by is None else (SEVERAL[k],) * 2
        _scatter(ax, x[found.line == k], found.y[found.line == k], dots, len(x))
        if found.discrete:
            places, half = np.arange(len(values)) + beside[k], upper - values
            style = {"fmt": "o", "color": colour, "ecolor": "black", "capsize": 4, "mec": "black"}
            handles.append(ax.errorbar(places, values, half, **style))
        else:
            ax.fill_between(axis_values(found.axis), lower, upper, color=colour, alpha=0.25, lw=0)
            handles += ax.plot(axis_values(found.axis), values, color=colour)
    if (loose := found.line < 0).any():
        _scatter(ax, x[loose], found.y[loose], "silver", len(x))
    if found.discrete:
        _name_columns(ax, found.axis)
    else:
        tidy_dates(ax, x)
    if by is not None:
        title = short_text(by if isinstance(by, str) else ", ".join(by))
        ax.legend(handles, [f" {short_text(label)}" for label in found.lines], title=title)
    held = textwrap.wrap(found.held.replace("$", r"\$"), 70, max_lines=3, placeholder=" ...")
    label_axes(ax, "", name, model.estimate.design.responses[0].name)
    title = "Adjusted means" + " with 95% intervals" * found.has_errors
    ax.set_title("\n".join([title, *held]), fontsize="medium")
    return ax


def _shown(model: Model) -> list[str]:
    """The coefficients to draw. The intercept would dwarf the others."""
    design = model.estimate.design
    names = [name for name, at in lines_of(design, model.kept) if at is not None]
    names = names or list(design.all_names)
    return names[int(design.intercept and len(names) > 1) :][:_MOST_LINES]


def _name_rows(ax: Any, names: list[Any]) -> None:
    """Ticks down the side, with the first at the top."""
    _name_ticks(ax.yaxis, names, **({"fontsize": "x-small"} if len(names) > 24 else {}))
    ax.set_ylim(len(names) - 0.5, -0.5)


def coefficients(model: Model, ax: Any, keep: Any = None) -> Any:
    design = model.estimate.design
    names = _shown(model) if keep is None else matching(keep, [design], "keep")
    if not names:
        return _blank(ax, "No coefficients")
    at = pd.Index(design.all_names).get_indexer(names)
    title, half = "Coefficients", np.full(len(at), np.nan)
    if model.covariance is not None:
        title += " with 95% intervals"
        half = model.half_widths(0.05)[at]
    if keep is not None and (periods := _periods(design, names)) is not None:
        coding, x, references = periods
        ax.errorbar(axis_values(x), model.theta[at], half, fmt="o", color=DATA, capsize=3)
        ax.axhline(0, color="grey", lw=0.8, zorder=0)
        ax.plot(axis_values(references), np.zeros(len(references)), "o", color=DATA, mfc="white")
        if x.dtype.kind in "iu":
            ax.xaxis.get_major_locator().set_params(integer=True)
        tidy_dates(ax, axis_values(x))
        return label_axes(ax, title, describe(coding.node), "theta")
    ax.errorbar(model.theta[at], range(len(at)), xerr=half, fmt="o", color=DATA, capsize=3)
    ax.axvline(0, color="grey", lw=0.8)
    _name_rows(ax, names)
    return label_axes(ax, title, "theta", "")


def _periods(design: Design, names: list[str]) -> tuple[Coding, pd.Index, pd.Index] | None:
    """If each coefficient is for one period, as in an event study: those, and the references."""
    for piece in design.pieces:
        wide = [coding for coding in piece.codings if coding.width > 1]
        if len(wide) == 1 and wide[0].indicators and set(names) <= set(piece.labels):
            coding, places = wide[0], pd.Index(piece.labels).get_indexer(names)
            assert coding.levels is not None and coding.picks is not None
            if coding.levels.dtype.kind in "iufM" or isinstance(coding.levels, pd.PeriodIndex):
                references = coding.levels.delete(coding.picked)
                references = references[~references.isin([-np.inf, np.inf])]  # the never treated
                return coding, coding.levels[coding.picks[places]], references
    return None


def _validation(model: Model) -> Validation:
    if model.validation is None:
        raise UnavailableError("This fit has no folds to plot. Fit with cv=5.")
    return model.validation


def folds(model: Model, ax: Any) -> Any:
    validation = _validation(model)
    validation = validation.pooled() if len(validation.labels) > 200 else validation
    scores, places = validation.scores(), np.arange(len(validation.labels))
    ax.bar(places - 0.2, scores["train_rms"], 0.4, color=DATA, label="train")
    ax.bar(places + 0.2, scores["test_rms"], 0.4, color=MODEL, label="test")
    step = -(-len(places) // 15)
    ax.set_xticks(places[::step], list(map(short_text, validation.labels[::step])))
    ax.margins(y=0.15)
    ax.legend(ncols=2, frameon=False, loc="upper right")
    return label_axes(ax, "Error by fold", "fold", "RMS")


def path(model: Model, ax: Any) -> Any:
    table, chosen = penalties.path_of(model.estimate), penalties.penalty_of(model.estimate)
    name = "lasso" if "lasso" in table and table["lasso"].nunique() > 1 else "ridge"
    if name == "lasso" and "ridge" in table:
        table = table[table["ridge"] == chosen["ridge"]]
    weights, rms, se = table[name], table["test_rms"], table["test_rms_se"]
    ax.fill_between(weights, rms - se, rms + se, color=DATA, alpha=0.2, lw=0, label="± 1 SE")
    ax.semilogx(weights, rms, color=DATA)
    ax.axvline(chosen[name], color=MODEL, label=f"chosen: {chosen[name]:.3g}")
    ax.legend(frameon=False)
    if chosen["lasso"]:
        marked, top = table.iloc[:: len(table) // 9], ax.secondary_xaxis("top")
        top.set_xticks(marked[name], marked["size"])
        top.minorticks_off()
        top.set_xlabel("coefficients kept")
    return label_axes(ax, "Test error by penalty", name, "test RMS")


def stability(model: Model, ax: Any) -> Any:
    theta, listed, names = _validation(model).theta, model.estimate.design.names, _shown(model)
    if not names:
        return _blank(ax, "No coefficients")
    at = pd.Index(model.estimate.design.all_names).get_indexer(names)
    values = theta[:: -(-len(theta) // 500), [listed.index(name) for name in names]]
    lines = np.arange(len(names))
    ax.scatter(values.ravel(), np.tile(lines, len(values)), color=DATA, alpha=0.6, label="a fold")
    ax.scatter(model.theta[at], lines, color=MODEL, marker="|", s=250, label="all rows")
    ax.axvline(0, color="grey", lw=0.8)
    _name_rows(ax, names)
    ax.legend(frameon=False, loc="upper left", bbox_to_anchor=(1, 1))  # clear of every row
    return label_axes(ax, "Coefficients across folds", "theta", "")


def comparison(choice: Choice, ax: Any) -> Any:
    index = choice.table.index
    numeric = index.nlevels == 1 and index.dtype.kind in "iuf"
    (_against_setting if numeric else _by_candidate)(choice, ax)
    ax.legend()
    return ax


def _against_setting(choice: Choice, ax: Any) -> None:
    table = choice.table.sort_index()
    x, test, spread = table.index.to_numpy(), table["test_rms"], table["test_rms_se"]
    ax.plot(x, table["train_rms"], ".-", color=DATA, label="train")
    ax.plot(x, test, ".-", color=MODEL, label="test")
    ax.fill_between(x, test - spread, test + spread, color=MODEL, alpha=0.2, lw=0)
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
    label_axes(ax, "Error by candidate", table.index.name, "RMS")


def _by_candidate(choice: Choice, ax: Any) -> None:
    table, lines = choice.table, range(len(choice.table))
    test, spread = table["test_rms"].to_numpy(), table["test_rms_se"].to_numpy()
    ax.plot(table["train_rms"], lines, "o", color=DATA, label="train")
    ax.errorbar(test, lines, xerr=spread, fmt="o", color=MODEL, capsize=3, label="test")
    ax.axhline(choice.winner, color="grey", ls=":", label="best")
    labels = table["change"].replace("", "start") if "change" in table else table.index
    if table.index.nlevels > 1:  # a grid of several settings
        labels = [", ".join(map("{}={}".format, table.index.names, row)) for row in table.index]
    _name_rows(ax, list(labels))
    label_axes(ax, "Error by candidate", "RMS", "")


def many(fits: Collection, names: list[str], key: Any, ax: Any) -> Any:
    """Coefficients over time; or by group, as a histogram if the groups are many."""
    handles, count = [], len(fits.index)
    labels = f"Coefficients by {fits.unit}, with two standard errors", fits.unit, "theta"
    for name in names:
        theta, errors = (part[fits.names.index(name)] for part in fits.table[:2])
        if isinstance(fits, Rolling):
            times, rows, series = curves.window_times(fits, key)
            labels = labels if series is None else (f"Windows of {short_text(series)}", *labels[1:])
            handles.append(_banded(ax, axis_values(times), theta[rows], 2 * errors[rows]))
        elif fits.unit == "window":  # saved, with only the index to tell the time
            handles.append(_banded(ax, axis_values(fits.index), theta, 2 * errors))
        elif count <= _MOST_LINES:
            places = np.arange(count) + 0.4 * (len(handles) + 0.5) / len(names) - 0.2
            handles.append(ax.errorbar(places, theta, 2 * errors, fmt="o", capsize=3))
            _name_columns(ax, fits.index)
        else:
            handles.append(ax.stairs(*np.histogram(theta[np.isfinite(theta)], 60)))
            labels = f"Coefficients by {fits.unit}", "theta", f"{fits.unit}s"
    # matplotlib leaves out a label that starts with an underscore.
    ax.legend(handles, [f" {short_text(name)}" for name in names])
    return label_axes(ax, *labels)


def _banded(ax: Any, x: Array, y: Array, half: Array) -> Any:
    line, thin = _line(ax, x, y, lw=1), slice(None, None, -(-len(x) // 2_000))
    lower, upper = (y - half)[thin], (y + half)[thin]
    ax.fill_between(x[thin], lower, upper, alpha=0.2, lw=0, color=line.get_color())
    tidy_dates(ax, x)
    return line
