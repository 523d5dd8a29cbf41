"""What each kind of result says about itself."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd

from lsqformula.design.design import Design
from lsqformula.errors import UnavailableError
from lsqformula.linalg.precise import Array
from lsqformula.models import fitting, inference
from lsqformula.models.covariance import t_quantile
from lsqformula.models.forecast import is_timed
from lsqformula.models.many import Many
from lsqformula.models.model import Model
from lsqformula.models.selection import Contest
from lsqformula.models.validation import Validation, pooled_rms
from lsqformula.report.document import Summary, Table, number

_LONG_CATEGORY = 30
_MOST_ROWS = 20
_SPACINGS = {
    "grid": "Time counts steps on a regular grid; a lag that falls in a hole is missing.",
    "trading days": "The times are trading days, so time counts rows.",
    "irregular": "The times are irregular, so time counts rows.",
    "rows": "No times were given, so time counts rows in their order.",
}
Line = tuple[str, int | None]


def lines_of(design: Design) -> Iterator[Line]:
    """Each coefficient's name and position. A long category is one line, with no position."""
    yield from [("Intercept", 0)] * design.intercept
    at = listed = int(design.intercept)
    for piece in design.pieces:
        if piece.width > _LONG_CATEGORY and any(c.levels is not None for c in piece.codings):
            yield f"{piece.term} ({piece.width:,} coefficients)", None
        else:
            yield from zip(design.names[listed : listed + piece.width], range(at, at + piece.width))
        at, listed = at + piece.width, listed + piece.width * (piece is not design.eliminated)


def _title(model: Model) -> str:
    kind = "Weighted least squares" if model.weights else "Least squares"
    kind = kind if model.method is None else f"Fit under {model.method}"
    return f"{kind}: {model.formula}" + (f", with {model.settings}" if model.settings else "")


def _rows_used(model: Model) -> str:
    used, (rows, missing, zeros) = model.estimate.sums.rows, model.tally
    causes = [
        f"{count:,} missing {name}"
        for name, count in sorted(missing.items(), key=lambda item: -item[1])
    ]
    causes = (
        causes[:6]
        + [f"{len(causes) - 6:,} more columns"] * (len(causes) > 6)
        + [f"{zeros:,} of zero weight"] * bool(zeros)
    )
    text = f"{used:,} rows used, {rows - used:,} left out" + (
        f" ({', '.join(causes)})" if causes else ""
    )
    return text + (f"; weights {model.weights}." if model.weights else ".")


def _goodness(model: Model) -> list[str]:
    centred = "" if model.has_constant else " (uncentred)"
    text = f"RMS {number(np.sqrt(model.mse))}, relative error {number(model.relative_error, 4)}"
    text += f", R-squared{centred} {number(model.rsquared, 4)}"
    covariance = model.covariance
    if covariance is None:
        return [
            f"{text}.",
            f"Standard errors and tests have no valid formula under {model.method}.",
        ]
    text += f", adjusted {number(model.rsquared_adj, 4)}."
    errors = (
        f"Sigma {number(np.sqrt(covariance.sigma2))} on {model.df_resid():,} degrees of freedom"
    )
    with suppress(UnavailableError):
        fvalue, pvalue = inference.overall(model)
        errors += "" if np.isnan(fvalue) else f"; F {number(fvalue, 4)}, p {number(pvalue, 3)}"
    return [
        text,
        f"{errors}."
        + ("" if covariance.kind == "nonrobust" else f" Standard errors: {covariance.kind}."),
    ]


def of_fit(model: Model) -> Summary:
    columns: dict[str, tuple[Array, int]] = {"theta": (model.theta, 6)}
    if model.covariance is not None:
        half = t_quantile(model.covariance.df, 0.05) * model.bse
        columns |= {"std err": (model.bse, 5), "t": (model.tvalues, 3), "p": (model.pvalues, 3)}
        columns |= {"95% lower": (model.theta - half, 5), "95% upper": (model.theta + half, 5)}
    rows = [
        [
            name,
            *(
                "" if at is None else number(values[at], digits)
                for values, digits in columns.values()
            ),
        ]
        for name, at in lines_of(model.estimate.design)
    ]
    parts: list[str | Table] = [
        _rows_used(model),
        Table(["term", *columns], rows),
        *_goodness(model),
    ]
    if model.calendar is not None and is_timed(model):
        parts.append(_SPACINGS[model.calendar.spacing])
    parts += fitting.cautions(model)
    if model.validation is not None:
        folds = of_validation(model.validation, model.estimate.design)
        parts += [folds.title, *folds.parts]
    return Summary(_title(model), parts)


def _clipped(rows: Sequence[Any], render: Any, width: int) -> list[list[str]]:
    """The first and last rows of a long table."""
    if len(rows) <= _MOST_ROWS:
        return [render(row) for row in rows]
    half = _MOST_ROWS // 2
    return [*map(render, rows[:half]), ["..."] * width, *map(render, rows[-half:])]


def of_validation(validation: Validation, design: Design) -> Summary:
    test, train = number(validation.rms), number(pooled_rms(validation.train))
    title = f"Cross-validation, {validation.scheme}: test RMS {test}, train RMS {train}."
    validation = validation.pooled() if validation.by_row else validation
    scores, labels = validation.scores(), validation.labels
    unscored = int(scores["n_unscored"].sum())
    scores = {name.replace("_relative", "_rel"): values for name, values in scores.items()}
    rows = _clipped(
        range(len(labels)),
        lambda i: [str(labels[i]), *(number(v[i], 5) for v in scores.values())],
        8,
    )
    parts: list[str | Table] = [Table(["fold", *scores], rows)]
    if unscored:
        parts.append(
            f"{unscored:,} test rows are not scored: their training rows lack their level, or "
            "cannot determine them."
        )
    low, high, spread = validation.spread
    columns = {"least": low, "greatest": high}
    if len(labels) <= 5 and not validation.by_row:
        columns = {f"fold {label}": theta for label, theta in zip(labels, validation.theta)}
    if len(labels) > 1 or validation.by_row:
        columns["std dev"] = spread
    listed = {name: i for i, name in enumerate(design.names)}
    moving = [
        [name, *(number(v[listed[name]], 5) for v in columns.values())]
        for name, at in lines_of(design)
        if at is not None
    ]
    return Summary(title, [*parts, Table(["theta by fold", *columns], moving)])


def _frame(frame: pd.DataFrame, corner: str, clip: bool = True) -> Table:
    def render(i: int) -> list[str]:
        label = frame.index[i]
        text = ", ".join(map(str, label)) if isinstance(label, tuple) else str(label)
        return [text, *(number(frame.iat[i, j]) for j in range(frame.shape[1]))]

    rows = range(len(frame))
    return Table(
        [corner, *map(str, frame.columns)],
        _clipped(rows, render, frame.shape[1] + 1) if clip else list(map(render, rows)),
    )


def _corner(index: pd.Index, default: str) -> str:
    return ", ".join(str(name) for name in index.names if name is not None) or default


def of_contest(contest: Contest) -> Summary:
    table = contest.table.drop(columns="change", errors="ignore")
    rendered = _frame(table, _corner(table.index, "model"), clip=len(table) > 200)
    best = _frame(table.iloc[[contest.winner]], "").rows[0][0]
    parts: list[str | Table] = [
        f"Least test error: {best}, with test RMS "
        f"{number(table['test_rms'].iloc[contest.winner])}.",
        rendered,
    ]
    if table["test_rms"].isna().any():
        parts.append("A test error of NaN marks a candidate that cannot predict the test rows.")
    if table["aic"].isna().any():
        parts.append("AIC and BIC have no valid formula under a penalty, constraint or other loss.")
    return Summary(f"{len(table):,} candidates, by {contest.scheme}", parts)


def of_many(many: Many) -> Summary:
    results, shown = many.rows, many.names[:_LONG_CATEGORY]
    frame = pd.DataFrame(
        np.vstack([results.rms, results.theta[: len(shown)]]).T, many.index, ["rms", *shown]
    )
    frame.insert(0, "nobs", results.nobs, allow_duplicates=True)
    parts: list[str | Table] = [_frame(frame, _corner(many.index, many.unit)), *many.cautions]
    if len(shown) < len(many.names):
        parts.append(f"{len(many.names) - len(shown):,} more coefficients are in .theta.")
    if many.undetermined:
        parts.append(
            f"{many.undetermined:,} of them are too small or singular, and have NaN where nothing "
            "is determined."
        )
    return Summary(f"{len(many.index):,} fits by {many.unit}: {many.formula}", parts)


def side_by_side(models: Mapping[str, Model]) -> Summary:
    def cells(model: Model) -> dict[str, tuple[str, str]]:
        found = {}
        for name, at in lines_of(model.estimate.design):
            if at is None:
                found[name] = "yes", ""
            elif model.covariance is None or np.isnan(model.theta[at]):
                found[name] = number(model.theta[at], 5), ""
            else:
                stars = "*" * sum(model.pvalues[at] < level for level in (0.05, 0.01, 0.001))
                found[name] = number(model.theta[at], 5) + stars, f"({number(model.bse[at], 5)})"
        return found

    columns, rows = [cells(model) for model in models.values()], []
    for name in dict.fromkeys(name for column in columns for name in column):
        values, errors = zip(*(column.get(name, ("", "")) for column in columns))
        rows += [[name, *values], ["", *errors]] if any(errors) else [[name, *values]]
    footer: dict[str, Any] = {
        "Response": lambda m: m.estimate.design.responses[0].name,
        "Rows": lambda m: m.estimate.sums.rows,
        "R-squared": lambda m: number(m.rsquared, 4),
        "RMS": lambda m: np.sqrt(m.mse),
        "Test RMS": lambda m: m.validation.rms if m.validation else "",
        "Standard errors": lambda m: m.covariance.kind if m.covariance else f"none: {m.method}",
    }
    rows += [
        [label, *(number(get(model)) for model in models.values())] for label, get in footer.items()
    ]
    note = "Standard errors are in parentheses. * p < 0.05, ** p < 0.01, *** p < 0.001."
    return Summary("Models side by side", [Table(["", *models], rows), note])
