"""The summaries of a fit's folds, of a choice among models, and of a collection of fits."""

import numpy as np
import pandas as pd

from lsqformula.errors import listing
from lsqformula.estimators.losses.negative_binomial import NegativeBinomial
from lsqformula.fitting.many.collection import Collection
from lsqformula.fitting.search.choice import Choice
from lsqformula.formula.design import Design
from lsqformula.linalg.precise import Array
from lsqformula.report.coefficients import LONG_CATEGORY, shown_by_default
from lsqformula.report.document import Summary, TextTable, number
from lsqformula.results.forecast import stability
from lsqformula.results.validation import Validation, pooled_rms
from lsqformula.solving.estimate import Estimate
from lsqformula.solving.family import Family

_MOST_ROWS = 20
_MOST_CANDIDATES = 200
_MOST_FOLD_COLUMNS = 5
_MOST_CHECKED_SERIES = 1_000  # since each takes a whole fit
_OMITTED_UNDER_FAMILY = "train_relative", "test_relative", "test_mae"  # to make room for the loss


def pooled_error(validation: Validation, family: Family | None, digits: int = 6) -> str:
    """State the pooled test error: the RMS, or under a family the mean deviance and any AUC."""
    if family is None:
        return f"test RMS {number(validation.rms, digits)}"
    auc = "" if validation.aucs is None else f", AUC {number(validation.auc, min(digits, 4))}"
    return f"test deviance {number(validation.loss, digits)}{auc}"


def brief(validation: Validation, family: Family | None) -> str:
    """State a test error and the rows that it rests on, briefly enough for a repr."""
    scored, unseen, unscored = validation.counts
    counts = {"unseen": unseen, "unscored": unscored}
    odd = ", ".join(f"{count:,} {kind}" for kind, count in counts.items() if count)
    return f"{pooled_error(validation, family, 4)} on {scored:,}" + (f" ({odd})" if odd else "")


def rests_on(scored: int, unseen: int, unscored: int = 0) -> str:
    """Write the sentence that goes with every test error, to say which rows it covers."""
    return (
        f"The test error rests on {scored:,} rows; {unseen:,} had unseen levels, and "
        f"{unscored:,} more had no prediction."
    )


def of_validation(validation: Validation, estimate: Estimate, kept: Array | None = None) -> Summary:
    """Summarise the errors and coefficients by fold. `kept` masks the coefficients to list."""
    errors = pooled_error(validation, estimate.family)
    omitted: tuple[str, ...] = _OMITTED_UNDER_FAMILY
    if estimate.family is None:
        errors += f", train RMS {number(pooled_rms(validation.train))}"
        omitted = ()
    title = f"Cross-validation, {validation.scheme}: {errors}."
    if validation.by_row:  # leave-one-out has too many folds to list
        validation = validation.pooled()
    scores = {
        name.replace("_relative", "_rel"): values
        for name, values in validation.scores().items()
        # A count that is always zero is left out too.
        if name not in omitted and (values.any() or not name.startswith("n_"))
    }
    parts: list[str | TextTable] = [
        rests_on(*validation.counts),
        _frame_table(pd.DataFrame(scores, validation.labels), "fold", digits=5),
    ]
    if isinstance(estimate.family, NegativeBinomial):
        parts.append("Test deviance is measured from a perfect Poisson fit, so it compares alphas.")
    if validation.by_horizon is not None:
        parts.append(_frame_table(validation.by_horizon, "horizon", digits=5))
    return Summary(title, [*parts, _theta_by_fold(validation, estimate.design, kept)])


def _theta_by_fold(validation: Validation, design: Design, kept: Array | None) -> TextTable:
    """Tabulate the coefficients in each of a few folds, or their range over many."""
    labels = validation.labels
    least, greatest, std_dev = validation.spread
    columns = {"least": least, "greatest": greatest}
    if len(labels) <= _MOST_FOLD_COLUMNS and not validation.by_row:
        columns = {f"fold {label}": theta for label, theta in zip(labels, validation.theta)}
    if len(labels) > 1 or validation.by_row:
        columns["std dev"] = std_dev
    position_of = {name: i for i, name in enumerate(design.names)}
    rows = [
        [name, *(number(values[position_of[name]], 5) for values in columns.values())]
        for name in shown_by_default(design, kept)
    ]
    return TextTable(["theta by fold", *columns], rows)


def ranked_by(table: pd.DataFrame) -> tuple[str, str]:
    """Return the name and the column of the test error that ranked a table's candidates."""
    return ("loss", "test_loss") if "test_loss" in table else ("RMS", "test_rms")


def of_choice(choice: Choice) -> Summary:
    """Summarise the candidates of `compare`, `tune` or `select`, and say which was chosen."""
    table = choice.table.drop(columns="change", errors="ignore")
    best = _row_label(table.index[choice.winner])
    measure, column = ranked_by(table)
    error = number(table[column].iloc[choice.winner])
    rule = "Least test error" if choice.rule == "min" else "Simplest within one standard error"
    parts: list[str | TextTable] = [
        f"{rule}: {best}, with test {measure} {error}. These folds chose it, so .best.cv has its "
        f"honest error. {rests_on(choice.tested, choice.unseen)}",
        _frame_table(table, _heading(table) or "model", most=_MOST_CANDIDATES),
    ]
    if table["test_rms"].isna().any():
        parts.append("A test error of NaN marks a candidate that cannot predict the test rows.")
    if table["aic"].isna().any():
        parts.append(
            "AIC and BIC have no valid formula under a penalty, constraint or other loss. Under a "
            "family, read a candidate's from comparison[key].aic."
        )
    return Summary(f"{len(table):,} candidates, by {choice.scheme}", parts)


def of_many(many: Collection) -> Summary:
    """Summarise the fits of groups, windows or responses, with a row for each fit."""
    results = many.table
    shown = many.names[:LONG_CATEGORY]
    values = np.vstack([results.rms, results.theta[: len(shown)]])
    frame = pd.DataFrame(values.T, many.index, ["rms", *shown])
    frame.insert(0, "nobs", results.nobs, allow_duplicates=True)
    table = _frame_table(frame, _heading(frame) or many.unit)
    parts: list[str | TextTable] = [table, *many.cautions, *many.notes, *_explosive_groups(many)]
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


def _explosive_groups(many: Collection) -> list[str]:
    """Return a sentence that names the groups whose forecasts run away, if any do."""
    count = len(many.index)
    if not many.are_series:
        return []
    if count > _MOST_CHECKED_SERIES:
        return ["Whether a group's lags are explosive is in fits[key].summary()."]
    keys = [many.key(i) for i, model in many.models(range(count)) if stability.notes([model])]
    if not keys:
        return []
    return [f"The lags of {listing(keys)} are explosive: their forecasts run away ever faster."]


def _frame_table(
    frame: pd.DataFrame, index_heading: str, most: int = _MOST_ROWS, digits: int = 6
) -> TextTable:
    """Write a frame as a table. One of more than `most` rows shows only its first and last ten."""

    def rows_of(part: pd.DataFrame) -> list[list[str]]:
        return [
            [_row_label(label), *(number(value, digits) for value in values)]
            for label, *values in part.itertuples(name=None)
        ]

    headers = [index_heading, *map(str, frame.columns)]
    if len(frame) <= most:
        return TextTable(headers, rows_of(frame))
    half = _MOST_ROWS // 2
    gap = ["..."] * len(headers)
    return TextTable(headers, [*rows_of(frame.iloc[:half]), gap, *rows_of(frame.iloc[-half:])])


def _heading(frame: pd.DataFrame) -> str:
    return ", ".join(str(name) for name in frame.index.names if name is not None)


def _row_label(label: object) -> str:
    return ", ".join(map(str, label)) if isinstance(label, tuple) else str(label)
