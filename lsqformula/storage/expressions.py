"""Expression trees as strict JSON, and back.

A file names functions, and never holds code. It holds a call of the caller's own function without
any of the caller's values.

A node is a `Column`, a `Const` or a `Call`, and `Foreign` wraps a function or object of the
caller's. To show later that such a function is unchanged, a fit keeps a witness: some of its real
arguments and results. A file holds a probe instead: a recipe for made-up arguments, and a digest of
the results.
"""

import copy
import datetime
import inspect
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from lsqformula import limits
from lsqformula.data.dtypes import Array
from lsqformula.errors import ModelFileError
from lsqformula.formula import calling, expression
from lsqformula.formula.expression import Call, Column, Const, Foreign, Node
from lsqformula.formula.probes import MadeUp, Probe, Witness, check_unchanged
from lsqformula.formula.terms import LEARNERS
from lsqformula.storage.values import check, read_value, write_value

# The types that matter to a function and that every pandas can make. Others are inferred.
_DTYPE = re.compile(r"object|bool|float\d\d|u?int64|(datetime|timedelta)64\[[\w/+:, -]+\]")
_LEVELS_TRIED = 20


@np.errstate(all="ignore")
def _probe_of(node: Call) -> Probe | None:
    """Return the probe to save in place of a call's witness. The function must be unchanged."""
    assert isinstance(node.function, Foreign)
    witness: Witness | Probe | None = node.function.witness
    if not isinstance(witness, Witness):
        return witness
    check_unchanged(node, witness)
    return Probe.of(node, witness)


def without_values(node: Node) -> Node:
    """Return an equivalent expression whose calls hold none of the caller's values.

    A probe replaces each witness. A `category` argument loses its list of levels, unless the
    function reads that, as `.cat.codes` does.
    """
    inner = expression.with_children(node, without_values)
    if not (isinstance(inner, Call) and isinstance(inner.function, Foreign)):
        return inner
    function = copy.copy(inner.function)
    unlisted: dict[Node, Node] = {}
    function.witness = _probe_of(inner)
    for position, child in enumerate(expression.children(inner)):
        if not (isinstance(child, Call) and child.function == "as_category"):
            continue
        column, _, ordered = child.args
        if not (expression.constant_value(ordered) or _reads_levels(inner, position)):
            unlisted[child] = expression.call("as_category", column, (), False)
    return expression.with_children(
        inner._replace(function=function), lambda arg: unlisted.get(arg, arg)
    )


def _reads_levels(node: Call, position: int) -> bool:
    """Tell whether the function's results may change with the list of an argument's levels.

    It is tried with a longer list in another order, and on single rows that list only their own.
    """
    assert isinstance(node.function, Foreign)
    witness = node.function.witness
    if not isinstance(witness, Witness):
        return True
    columns = [i for i, arg in witness.args.items() if isinstance(arg, pd.Series | pd.DataFrame)]

    def holds(rows: Array, levels: pd.Index) -> bool:
        given = witness.args | {i: calling.rows_of(witness.args[i], rows) for i in columns}
        given[position] = given[position].cat.set_categories(levels)
        return calling.same_results(calling.run_with(node, given), witness.result, rows)

    with suppress(Exception), np.errstate(all="ignore"):
        column = witness.args[position]
        levels = column.cat.categories
        extra = levels.max() + 1 if levels.dtype.kind in "iuf" else f"{levels[0]} (other)"
        trials = [(np.arange(len(column)), levels[::-1].insert(0, extra))]
        for row in column.dropna().drop_duplicates().index[:_LEVELS_TRIED]:
            trials.append((np.array([row]), levels[levels == column[row]]))
        return not all(holds(*trial) for trial in trials)
    return True


def write_node(node: Node) -> dict[str, Any]:
    """Write an expression. The caller's own functions and objects are written by name only."""
    if isinstance(node, Column):
        return {"column": node.name}
    if isinstance(node, Const):
        if not isinstance(node.value, Foreign):
            return {"constant": write_value(node.value)}
        try:
            return {"object": write_value(node.value.value)}
        except ModelFileError:
            if isinstance(node.value.value, datetime.tzinfo):
                raise
            return {"supplied": _name(node.value)}
    saved: dict[str, Any] = {"args": list(map(write_node, node.args))}
    if node.options:
        saved["options"] = [[key, write_node(value)] for key, value in node.options]
    if isinstance(node.function, Foreign):
        return {"own": _name(node.function), **saved, **_write_probe(_probe_of(node))}
    return {"function": node.function, **saved}


def _write_probe(probe: Probe | None) -> dict[str, Any]:
    """Write what the caller's function gives for made-up values, to check it after loading."""

    def recipe(value: MadeUp | list[MadeUp] | float) -> dict[str, Any]:
        if isinstance(value, MadeUp):
            return {"column": list(value)}
        if isinstance(value, list):
            return {"frame": list(map(list, value))}
        return {"number": write_value(value)}

    if probe is None:
        return {}
    return {"probe": [[[i, recipe(value)] for i, value in probe.args.items()], list(probe.digest)]}


def _read_probe(args: Any, digest: Any) -> Probe:
    """Rebuild a probe from what `_write_probe` wrote."""

    def recipe(saved: Any) -> Any:
        if "column" in saved:
            return MadeUp(*saved["column"])
        if "frame" in saved:
            return [MadeUp(*column) for column in saved["frame"]]
        return read_value(saved["number"])

    return Probe({int(i): recipe(saved) for i, saved in args}, tuple(map(float, digest)))


def _read_held(saved: Any) -> Any:
    """Read one number, column or frame of a witness, which only version 2 files hold."""
    if "frame" in saved:
        return pd.DataFrame(read_value(saved["frame"]), dtype=float)
    if "number" in saved:
        return read_value(saved["number"])
    values = pd.Series(read_value(saved["column"]), dtype=object)
    dtype = saved["dtype"]
    if isinstance(dtype, list):
        dtype = pd.CategoricalDtype(read_value(dtype[0]), bool(dtype[1]))
    elif not _DTYPE.fullmatch(dtype):
        return values.infer_objects()
    return values.astype(dtype).where(values.notna())


def _name(foreign: Foreign) -> str:
    """Return the name under which the caller must supply a function or object again."""
    if foreign.name is None:
        raise ModelFileError(
            "It holds Python code, which a saved model never does. Move the code into a named "
            "function, or compute it as a column."
        )
    return foreign.name


def read_node(
    saved: Any, context: Mapping[str, Any], check_functions: bool, depth: int = 0
) -> Node:
    """Read an expression. The caller's own functions come from `context`, by name.

    With `check_functions`, each keeps the probe that will show whether it has changed.
    """
    check(depth <= 2 * limits.NESTING, "an expression nests too deeply")
    if "column" in saved:
        check(isinstance(saved["column"], str), "a column's name is not text")
        return Column(saved["column"])
    if "constant" in saved:
        constant = Const(read_value(saved["constant"]))
        hash(constant)  # refuses a list or an array, since nodes are used as keys
        return constant
    if "object" in saved:
        return Const(Foreign(None, read_value(saved["object"])))
    if "supplied" in saved:
        return Const(_supplied(saved["supplied"], context))
    read = partial(read_node, context=context, check_functions=check_functions, depth=depth + 1)
    args = tuple(map(read, saved["args"]))
    if "own" in saved:
        given = dict(saved.get("options", ()))
        options = tuple((key, read(given[key])) for key in given)
        function = _supplied(saved["own"], context)
        if check_functions and "probe" in saved:
            function.witness = _read_probe(*saved["probe"])
        elif check_functions and "witness" in saved:
            # Files from release 0.2.0 hold some of the fit's own rows in place of a probe.
            held, result = saved["witness"]
            function.witness = Witness({int(i): _read_held(v) for i, v in held}, _read_held(result))
        return Call(function, args, options)
    return _checked(Call(saved["function"], args))


def _checked(node: Call) -> Call:
    """Refuse a call that no learned formula could hold, or that would do unbounded work.

    A file may come from anyone. So it can call only known functions, with the right number of
    arguments, and with no more knots or columns than a formula could have asked for.
    """
    name = node.function
    term = expression.term_of(node)
    compute = expression.row_function(node)
    known = compute is not None or expression.reads_clock(node)
    check(known and name not in LEARNERS, f"{name!r} is not a known function")
    check(compute is None or _takes(compute, len(node.args)), f"{name} has the wrong arguments")
    # Tuples of numbers are knots and the like. A list of labels costs only its own length.
    values = [arg.value for arg in node.args if isinstance(arg, Const)] if term.compute else []
    lengths = [len(node.args), *(len(value) for value in values if isinstance(value, tuple))]
    within = max(lengths) <= 2 * limits.BASIS_COLUMNS and (not term.check or term.check(node))
    check(within, f"{name} is past its limit")
    return node


def _takes(function: Callable[..., Any], count: int) -> bool:
    """Tell whether a function can be called with so many positional arguments."""
    if isinstance(function, np.ufunc):  # a further argument would be the array that it writes to
        return count == function.nin
    try:
        inspect.signature(function).bind(*range(count))
    except TypeError:
        return False
    return True


def _supplied(name: str, context: Mapping[str, Any]) -> Foreign:
    """Find the caller's function or object in `context`."""
    if name not in context:
        raise ModelFileError(
            f"The model uses your own {name!r}, which its file does not hold. Pass it again: "
            f"lsq.load(path, context={{{name!r}: ...}})."
        )
    return Foreign(name, context[name])
