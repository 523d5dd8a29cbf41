"""Evaluation of the user's own functions, with a test of whether they work row by row.

A function such as `x.rank()` gives a row a value that depends on the other rows. It can be fitted,
but it would mean something else in a fold, a partition or new data. To find that out, the function
is run again on subsets of the rows. `probes` checks that it has not changed since the fit.

A node is the call in a formula's expression tree, and a `UserCall` runs it on any arguments. A
witness is some of the fit's arguments with their results, which are kept for later checks. The
clock holds each row's series and time.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from lsqformula.data import dtypes
from lsqformula.data.dtypes import Array
from lsqformula.data.time.clock import Clock
from lsqformula.errors import DataError, FormulaError, LsqError
from lsqformula.formula import probes
from lsqformula.formula.calling import UserCall, Values, same_results, scattered
from lsqformula.formula.expression import Call, Foreign, describe

_SUBSET_ROWS = 300
_SEARCHED_COLUMNS = 4


class Result(NamedTuple):
    """What a function gave, and what the subsets showed about it."""

    values: Values
    rowwise: bool  # whether each row's value comes from that row alone
    witness: probes.Witness | probes.Probe | None  # for checking the function later
    own_categories: bool = False  # whether it gives a category whose levels depend on the rows


@np.errstate(all="ignore")
def evaluate(
    node: Call,
    args: Sequence[Any],
    columns: Sequence[int],
    size: int,
    clock: Clock | None = None,
    own_categories: Sequence[int] = (),
) -> Result:
    """Call the function. `columns` are the positions of the arguments that differ by row.

    Code that depends on the order of the rows, such as `x.shift()`, reads the `clock`. The
    arguments at `own_categories` have only the levels that their rows show.
    """
    assert isinstance(node.function, Foreign)
    run = UserCall(node, columns, size, own_categories)
    witness = node.function.witness
    if witness:
        probes.check_unchanged(node, witness, own_categories)
    try:
        args, values = run.at_full_width(args)
    except LsqError:
        raise
    except Exception as error:
        raise FormulaError(
            f"Cannot evaluate {describe(node)}: {type(error).__name__}: {error}"
        ) from error
    rowwise, levels_vary = _try_subsets(run, args, values, was_rowwise=bool(witness))
    if witness:
        if not (rowwise and _agrees_when_joined(run, args, values, witness)):
            raise DataError(
                f"The value of {describe(node)} in one row depends on the other rows, though the "
                "rows first seen did not show it. Compute it as a column first, or use a built-in "
                "such as center(), min() or lag()."
            )
    elif rowwise and size and columns:
        witness = probes.Witness.of(run, args, values)
    elif not rowwise and clock is not None and _depends_on_order(run, args, values):
        values = clock.each_series(run, args, columns)
    return Result(values, rowwise, witness, levels_vary)


def _try_subsets(
    run: UserCall, args: Sequence[Any], values: Values, was_rowwise: bool
) -> tuple[bool, bool]:
    """Tell whether rows keep their values in subsets, and whether a category's levels change.

    A function that fails on a subset needs the other rows, unless the fit showed that it does not.
    """
    levels_vary = False
    try:
        for rows in _subsets([args[i] for i in run.columns], run.size):
            part = run(run.taken(args, rows), fresh=True)
            if part.ndim == 1 and isinstance(part.dtype, pd.CategoricalDtype):
                levels_vary |= part.dtype != values.dtype
            if not same_results(part, values, rows):
                return False, levels_vary
    except Exception:
        return was_rowwise, levels_vary
    return True, levels_vary


def _subsets(columns: Sequence[Values], size: int) -> Iterator[Array]:
    """Yield subsets of the rows on which means, ranks, shifts, fills and clipped tails differ."""
    if size < 2 or not columns:
        return
    sample = scattered(size, 2 * _SUBSET_ROWS)
    yield sample[: len(sample) // 2]
    alone: set[int | np.intp] = set()
    for column in (column for column in columns[:_SEARCHED_COLUMNS] if column.ndim == 1):
        alone.update(_unusual_rows(column, sample))
    yield from (np.array([row]) for row in sorted(alone))


def _unusual_rows(column: pd.Series, sample: Array) -> list[int | np.intp]:
    """Return rows worth trying alone: the extremes or a few labels, and a few missing ones.

    A function that clips at a quantile or fills with a mean changes only such rows, so a sample of
    the others would not show it. `sample` holds the rows among which labels are sought.
    """
    values = dtypes.stored_numbers(column)
    if values is not None and values.dtype.kind != "b":
        least = values.argmin()  # which is a NaN if there is one
        if not math.isnan(values[least]):
            return [least, values.argmax()]
    gaps = np.flatnonzero(pd.isna(column.array))
    rows = list(gaps[[0, len(gaps) // 2, -1]]) if len(gaps) else []
    if column.dtype.kind not in "iufMm":
        return [*rows, *sample[~column.iloc[sample].astype(str).duplicated().to_numpy()][:4]]
    return [*rows, column.argmin(), column.argmax()] if len(gaps) < len(column) else rows


def _depends_on_order(run: UserCall, args: Sequence[Any], values: Values) -> bool:
    """Tell whether reversing or shuffling the rows changes their values, as with `x.shift()`."""
    orders = np.arange(run.size)[::-1], np.random.default_rng(0).permutation(run.size)
    return not all(same_results(run(run.taken(args, rows)), values, rows) for rows in orders)


def _agrees_when_joined(
    run: UserCall, args: Sequence[Any], values: Values, witness: probes.Witness | probes.Probe
) -> bool:
    """Tell whether these rows and the witness's keep their values when they are run together.

    This finds `year - year.min()` where each partition holds one year, which no subset can show.
    """
    if isinstance(witness, probes.Probe):
        return True  # made-up text could mislead a function that infers a format
    if any(i not in run.columns and args[i] != value for i, value in witness.args.items()):
        return True  # the parameters of a nonlinear fit have moved
    rows = scattered(len(values), _SUBSET_ROWS)
    both = run.taken(args, rows)
    try:
        for i in run.columns:
            both[i] = pd.concat([witness.args[i], both[i]], ignore_index=True)
        joined = run(both)
    except Exception:
        return True

    def converted(part: Sequence[Any] | dict[int, Any]) -> bool:
        """Tell whether joining changed these rows' dtype, which may rightly change their values."""
        return any(both[i].ndim == 1 and both[i].dtype != part[i].dtype for i in run.columns)

    count = len(witness.result)
    old_agree = converted(witness.args) or same_results(joined[:count], witness.result)
    return old_agree and (converted(args) or same_results(joined[count:], values, rows))
