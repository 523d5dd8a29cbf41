"""Many fits of one formula: by response, by group or by window."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from lsqformula.errors import OptionError
from lsqformula.formula.design import Design
from lsqformula.formula.formula import Formula
from lsqformula.linalg import batched
from lsqformula.linalg.precise import Array
from lsqformula.results.model import Model
from lsqformula.rows.rows import Rows
from lsqformula.solving.covariance import Covariance
from lsqformula.solving.estimate import Estimate


class Results(NamedTuple):
    """Arrays with the fits on the last axis, to be filled in."""

    theta: Array
    bse: Array
    rms: Array
    nobs: Array

    @classmethod
    def unset(cls, width: int, count: int) -> "Results":
        """For a caller that will fill in every fit."""
        shape = width, count
        return cls(np.empty(shape), np.empty(shape), np.empty(count), np.empty(count, np.int64))

    @classmethod
    def empty(cls, width: int, count: int) -> "Results":
        theta, bse = np.full((2, width, count), np.nan)
        return cls(theta, bse, np.full(count, np.nan), np.zeros(count, np.int64))

    def put(
        self, at: int, names: list[str], estimate: Estimate, covariance: Covariance | None
    ) -> None:
        """Fill in one fit, matching its coefficients by name."""
        own, sums = estimate.design.all_names, estimate.sums
        where = np.arange(len(own)) if own == names else pd.Index(own).get_indexer(names)
        self.theta[:, at] = np.append(estimate.joined(estimate.theta), np.nan)[where]
        if covariance is not None:
            errors = estimate.joined(covariance.standard_errors(estimate))
            self.bse[:, at] = np.append(errors, np.nan)[where]
        self.rms[at], self.nobs[at] = np.sqrt(sums.ssr / sums.weight), sums.rows

    @np.errstate(all="ignore")
    def put_many(
        self,
        at: Array | slice,
        design: Design,
        columns: Array,
        solved: batched.Solved,
        shift: Array,
        count: Array,
        weight: Array,
    ) -> None:
        """Fill in a batch that was solved on some scaled columns and the response, less `shift`."""
        every = np.append(columns, design.layout.targets[0])
        batched.unshift(solved, shift + (design.shift * design.scale)[every, None])
        theta, variance = solved.theta, solved.variance
        df = count - np.add.reduce(solved.kept, axis=0, dtype=np.int32)
        variance *= solved.ssr / df
        errors = np.sqrt(variance, out=variance)
        if not solved.kept.all():
            theta[~solved.kept] = errors[~solved.kept] = np.nan
        for row, column in enumerate(columns):
            if (scale := design.scale[column]) != 1:
                theta[row], errors[row] = theta[row] * scale, errors[row] * scale
            listed = int(np.argmax(design.positions == column))
            self.theta[listed, at], self.bse[listed, at] = theta[row], errors[row]
        self.rms[at] = np.sqrt(solved.ssr / weight)


@dataclass(frozen=True, eq=False)
class Many:
    formula: str
    unit: str  # "response", "group" or "window"
    index: pd.Index
    names: list[str]
    rows: Results
    method: str | None = None
    member: Callable[[int], Model] | None = None
    predict: Callable[[], Any] | None = None
    cautions: tuple[str, ...] = ()
    data: Rows | None = None  # the rows that windows end at
    validated: bool = False

    @property
    def undetermined(self) -> int:
        """How many fits have a coefficient that their rows do not determine."""
        return int(np.isnan(self.rows.theta).any(axis=0).sum())


def one_response(formula: Formula, what: str) -> None:
    if len(formula.responses) > 1:
        raise OptionError(f"{what} takes one response. Call it for each.")
