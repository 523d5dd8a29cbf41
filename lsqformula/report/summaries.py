"""What each kind of result says about itself."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress

import numpy as np
import pandas as pd

from lsqformula.errors import UnavailableError
from lsqformula.fitting.many.collection import Collection
from lsqformula.fitting.search.choice import Choice
from lsqformula.formula.design import Design
from lsqformula.linalg.precise import Array
from lsqformula.report.document import Summary, TextTable, number, p_value
from lsqformula.results import effects, explain, inference
from lsqformula.results.cautions import cautions
from lsqformula.results.forecast.history import is_timed
from lsqformula.results.model import Model
from lsqformula.results.validation import Validation, pooled_rms

_LONG_CATEGORY = 30
_MOST_ROWS = 20
Line = tuple[str, int | None]


def lines_of(design: Design, kept: Array | None = None) -> Iterator[Line]:
    """Each coefficient's name and position. A long category is one line, with no position."""
    yield from [("Intercept", 0)] * design.intercept
    at = listed = int(design.intercept)
    for piece in design.pieces:
        own = np.arange(piece.width) if kept is None else kept[at : at + piece.width].nonzero()[0]
        most = 0 if piece is design.absorbed else _LONG_CATEGORY
        if piece.penalised:
            pass  # which `_penalised` lists
        elif len(own) > most and any(c.levels is not None for c in piece.codings):
            yield f"{piece.term} ({len(own):,} coefficients)", None
        else:
            yield from ((design.names[listed + i], at + i) for i in own.tolist())
        at, listed = at + piece.width, listed + piece.width * (piece is not design.absorbed)


def _title(model: Model) -> str:
    kind = "Weighted least squares" if model.weights else "Least squares"
    kind = kind if model.method is None else f"Fit under {model.method}"
    return f"{kind}: {model.formula}" + (f", with {model.settings}" if model.settings else "")


def _rows_used(model: Model) -> str:
    used, (rows, missing, zeros) = model.estimate.sums.rows, model.tally
    causes = [f"{count:,} missing {name}" for name, count in Counter(missing).most_common(6)]
    if len(missing) > 6:
        causes.append(f"{len(missing) - 6:,} more columns")
    if zeros:
        causes.append(f"{zeros:,} of zero weight")
    if singletons := model.estimate.design.singletons:
        causes.append(f"{singletons:,} singletons")
    text = f"{used:,} rows used, {rows - used:,} left out"
    text += f" ({', '.join(causes)})" if causes else ""
    return text + (f"; weights {model.weights}." if model.weights else ".")


def _goodness(model: Model) -> list[str]:
    centred = "" if model.has_constant else " (uncentred)"
    text = f"RMS {number(np.sqrt(model.mse))}, relative error {number(model.relative_error, 4)}"
    text += f", R-squared{centred} {number(model.rsquared, 4)}"
    covariance = model.covariance
    if covariance is None:
        lacking = f"Standard errors and tests have no valid formula under {model.method}."
        return [f"{text}.", lacking]
    if not model.has_sigma:
        return [f"{text}.", f"Standard errors: {covariance.kind}."]
    text += f", adjusted {number(model.rsquared_adj, 4)}"
    within = model.estimate.design.effects
    text += f", within {number(effects.rsquared_within(model), 4)}." if within else "."
    sigma = number(np.sqrt(covariance.sigma2))
    errors = f"Sigma {sigma} on {round(model.df_resid(), 1):,} degrees of freedom"
    with suppress(UnavailableError):
        fvalue, pvalue = inference.overall(model)
        errors += "" if np.isnan(fvalue) else f"; F {number(fvalue, 4)}, p {p_value(pvalue)}"
    kind = "" if covariance.kind == "nonrobust" else f" Standard errors: {covariance.kind}."
    if (count := inference.clusters(model)) is not None:
        way = " in the smaller set" if " and " in covariance.kind else ""
        kind += f" With {count:,} clusters{way}, t has {covariance.df:,} degrees of freedom."
    return [text, f"{errors}.{kind}"]


def _penalised(model: Model) -> list[TextTable]:
    """A line for each `s` or `shrink` term, if there are any."""
    if not model.estimate.design.penalised:
        return []
    rows = [
        [term, f"{columns:,}", f"{edf:.2f}", "" if np.isnan(spread) else number(spread, 5)]
        for term, columns, edf, spread in explain.penalised_terms(model).itertuples()
    ]
    return [TextTable(["penalised term", "columns", "edf", "std dev of effects"], rows)]


def of_fit(model: Model) -> Summary:
    columns: dict[str, tuple[Array, int]] = {"theta": (model.theta, 6)}
    if model.covariance is not None:
        half = model.half_widths(0.05)
        columns |= {"std err": (model.bse, 5), "t": (model.tvalues, 3)}
        columns |= {"df": (model.df, 3)} if np.ndim(model.df) else {}
        columns |= {"p": (model.pvalues, 3)}
        columns |= {"95% lower": (model.theta - half, 5), "95% upper": (model.theta + half, 5)}

    def cell(name: str, at: int) -> str:
        values, digits = columns[name]
        return p_value(values[at]) if name == "p" else number(values[at], digits)

    def cells(at: int | None) -> list[str]:
        return ["" if at is None else cell(name, at) for name in columns]

    rows = [[name, *cells(at)] for name, at in lines_of(model.estimate.design, model.kept)]
    parts: list[str | TextTable] = [_rows_used(model), TextTable(["term", *columns], rows)]
    if model.estimate.design.effects:
        parts.append(effects.absorbed(model.estimate.design))
    parts += [*_penalised(model), *_goodness(model)]
    if model.calendar is not None and is_timed(model):
        parts.append(str(model.calendar))
    parts += [*model.estimate.notes, *model.notes, *cautions(model)]
    if model.validation is not None:
        folds = of_validation(model.validation, model.estimate.design, model.kept)
        parts += [folds.title, *folds.parts]
    return Summary(_title(model), parts)


def brief(validation: Validation) -> str:
    """A test error and the rows that it rests on, for a repr."""
    scored, unseen, unscored = validation.counts
    counts = (f"{unseen:,} unseen", f"{unscored:,} unscored")
    odd = ", ".join(text for text in counts if text[0] != "0")
    return f"test RMS {number(validation.rms, 4)} on {scored:,}" + (f" ({odd})" if odd else "")


def rests_on(scored: int, unseen: int, unscored: int = 0) -> str:
    """The sentence that goes with every test error."""
    return (
        f"The test error rests on {scored:,} rows; {unseen:,} had unseen levels, and "
        f"{unscored:,} more had no prediction."
    )


def of_validation(validation: Validation, design: Design, kept: Array | None = None) -> Summary:
    test, train = number(validation.rms), number(pooled_rms(validation.train))
    title = f"Cross-validation, {validation.scheme}: test RMS {test}, train RMS {train}."
    validation = validation.pooled() if validation.by_row else validation
    labels = validation.labels
    scores = {
        name.replace("_relative", "_rel"): values
        for name, values in validation.scores().items()
        if values.any() or not name.startswith("n_")
    }
    parts: list[str | TextTable] = [rests_on(*validation.counts)]
    parts.append(_frame(pd.DataFrame(scores, labels), "fold", digits=5))
    if validation.by_horizon is not None:
        parts.append(_frame(validation.by_horizon, "horizon", digits=5))
    low, high, spread = validation.spread
    columns = {"least": low, "greatest": high}
    if len(labels) <= 5 and not validation.by_row:
        columns = {f"fold {label}": theta for label, theta in zip(labels, validation.theta)}
    if len(labels) > 1 or validation.by_row:
        columns["std dev"] = spread
    listed = {name: i for i, name in enumerate(design.names)}
    moving = [
        [name, *(number(v[listed[name]], 5) for v in columns.values())]
        for name, at in lines_of(design, kept)
        if at is not None
    ]
    return Summary(title, [*parts, TextTable(["theta by fold", *columns], moving)])


def _frame(frame: pd.DataFrame, corner: str, most: int = _MOST_ROWS, digits: int = 6) -> TextTable:
    """A frame as a table; of one with more than `most` rows, only the first and last."""

    def render(part: pd.DataFrame) -> list[list[str]]:
        return [
            [_joined(label), *(number(value, digits) for value in values)]
            for label, *values in part.itertuples(name=None)
        ]

    headers, half = [corner, *map(str, frame.columns)], _MOST_ROWS // 2
    if len(frame) <= most:
        return TextTable(headers, render(frame))
    gap = ["..."] * len(headers)
    return TextTable(headers, [*render(frame.iloc[:half]), gap, *render(frame.iloc[-half:])])


def _joined(label: object) -> str:
    return ", ".join(map(str, label)) if isinstance(label, tuple) else str(label)


def _corner(index: pd.Index, default: str) -> str:
    return ", ".join(str(name) for name in index.names if name is not None) or default


def of_choice(choice: Choice) -> Summary:
    table = choice.table.drop(columns="change", errors="ignore")
    best, rms = _joined(table.index[choice.winner]), table["test_rms"].iloc[choice.winner]
    how = "Least test error" if choice.rule == "min" else "Simplest within one standard error"
    parts: list[str | TextTable] = [
        f"{how}: {best}, with test RMS {number(rms)}. These folds chose it, so .best.cv has its "
        f"honest error. {rests_on(choice.tested, choice.unseen)}"
    ]
    parts.append(_frame(table, _corner(table.index, "model"), most=200))
    if table["test_rms"].isna().any():
        parts.append("A test error of NaN marks a candidate that cannot predict the test rows.")
    if table["aic"].isna().any():
        parts.append("AIC and BIC have no valid formula under a penalty, constraint or other loss.")
    return Summary(f"{len(table):,} candidates, by {choice.scheme}", parts)


def of_many(many: Collection) -> Summary:
    results, shown = many.table, many.names[:_LONG_CATEGORY]
    values = np.vstack([results.rms, results.theta[: len(shown)]])
    frame = pd.DataFrame(values.T, many.index, ["rms", *shown])
    frame.insert(0, "nobs", results.nobs, allow_duplicates=True)
    parts: list[str | TextTable] = [_frame(frame, _corner(many.index, many.unit)), *many.cautions]
    parts += many.notes
    if len(shown) < len(many.names):
        parts.append(f"{len(many.names) - len(shown):,} more coefficients are in .theta.")
    if many.validated:
        parts.append("Each fit's folds are in fits[key].cv.")
    if many.undetermined:
        parts.append(
            f"{many.undetermined:,} of them are too small or singular, and have NaN where nothing "
            "is determined."
        )
    return Summary(f"{len(many.index):,} fits by {many.unit}: {many.formula}", parts)
