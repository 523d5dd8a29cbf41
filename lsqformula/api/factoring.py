"""`lsq.factor`: factor a matrix once, then solve for many right-hand sides.

This module checks the input and keeps the labels. The solver is `linalg.factor`.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from lsqformula import limits
from lsqformula.data import dtypes
from lsqformula.data.sources.frames import snapshot
from lsqformula.errors import DataError, check_limit
from lsqformula.linalg.conjugate import NotConverged
from lsqformula.linalg.factor import Factorization
from lsqformula.linalg.precise import EPS, Array
from lsqformula.parallel import cached_property


def _as_floats(values: Any, what: str) -> Array:
    """Convert an array, Series or frame to float64, with NaN for what is missing.

    `what` is the argument's name, for an error.
    """
    if isinstance(values, pd.Series):
        return _as_floats(values.to_frame(what if values.name is None else values.name), what)[:, 0]
    if isinstance(values, pd.DataFrame) and not all(dtype == np.float64 for dtype in values.dtypes):
        named = [(column, str(name)) for name, column in values.items()]
        columns = [dtypes.to_numbers(c, dtypes.kind_of(c, name), name) for c, name in named]
        return np.array(columns, float).T
    try:
        if not np.iscomplexobj(values):
            masked = np.ma.isMaskedArray(values)
            return np.asarray(np.ma.filled(values, np.nan) if masked else values, float)
    except (TypeError, ValueError):
        pass
    raise DataError(f"{what} must be an array of real numbers. Convert it first.")


def _unsolvable(error: NotConverged) -> DataError:
    """Make the error for a sparse matrix on which the iterative solver failed."""
    return DataError(
        f"Cannot solve with the sparse matrix A: {error}. Remove the redundant ones, or stack a "
        "small multiple of the identity under A, which is a ridge penalty."
    )


@dataclass(frozen=True, eq=False, repr=False)
class Solution:
    """The least squares solution of `A @ x ≈ b`; of those, the one of least norm.

    Attributes
    ----------
    x : array, Series or DataFrame
        Labelled by A's columns if A is a frame.
    """

    x: Any
    _factorization: Factorization
    _x: Array  # a private copy, with a column for each right-hand side, as `_b` has
    _b: Array
    _labels: pd.Index | None  # the columns of b, if it was a frame

    @cached_property
    def _residual_norms(self) -> Array:
        """The Euclidean norm of `A @ x - b`, for each right-hand side."""
        return np.linalg.norm(self._factorization.matrix @ self._x - self._b, axis=0)

    def _per_right_side(self, values: Array) -> Any:
        """Shape one value for each right-hand side like b: as a scalar, an array or a Series."""
        if np.ndim(self.x) == 1:
            return values[0].item()
        return values if self._labels is None else pd.Series(values, self._labels)

    @property
    def rank(self) -> int:
        """The rank of A."""
        return self._factorization.rank

    @property
    def rms(self) -> Any:
        """The RMS of `A @ x - b`, for each right-hand side."""
        return self._per_right_side(self._residual_norms / np.sqrt(len(self._b)))

    @property
    def feasible(self) -> Any:
        """Whether `A @ x = b` holds to within rounding, for each right-hand side."""
        return self._per_right_side(
            self._residual_norms <= self._factorization.rounding(self._x, self._b)
        )

    def __repr__(self) -> str:
        return f"<Solution of shape {np.shape(self.x)}, rank {self.rank}>"


@dataclass(frozen=True, eq=False, repr=False)
class Factor:
    """A factored matrix, from `factor`."""

    _factorization: Factorization
    _index: pd.Index | None
    _columns: pd.Index | None

    @property
    def rank(self) -> int:
        """The rank of A."""
        return self._factorization.rank

    def solve(self, b: Any) -> Solution:
        """Solve `A @ x ≈ b`, in about 2mn operations for each right-hand side.

        Parameters
        ----------
        b : array, Series or DataFrame
            One right-hand side, or a column for each. Labels are matched to A's.

        Examples
        --------
        >>> solution = lsq.factor([[1.0, 1.0]]).solve([2.0])
        >>> solution.x.round(6).tolist(), solution.feasible
        ([1.0, 1.0], True)
        """
        index = self._index
        rows = self._factorization.matrix.shape[0]
        labelled = isinstance(b, pd.Series | pd.DataFrame)
        if labelled and index is not None and not b.index.equals(index):
            if not (b.index.is_unique and len(b) == rows and index.isin(b.index).all()):
                raise DataError(
                    "The index of b does not match A's. Pass b.to_numpy() to match by position."
                )
            b = b.reindex(index)
        values = _as_floats(b.toarray() if sparse.issparse(b) else b, "b")
        if values.ndim not in (1, 2) or len(values) != rows:
            raise DataError(
                f"b has shape {values.shape}, but A has {rows:,} rows. Give b a row for each."
            )
        if not np.isfinite(values).all():
            raise DataError(
                "b has missing or infinite values. Fill them, or leave those rows out of A and b."
            )
        sides = values.reshape(rows, -1).copy()
        labels = b.columns if isinstance(b, pd.DataFrame) else None
        try:
            solutions = self._factorization.solve(sides)
        except NotConverged as error:
            raise _unsolvable(error) from None
        x = (solutions[:, 0] if values.ndim == 1 else solutions).copy()
        if x.ndim == 1 and self._columns is not None:
            x = pd.Series(x, self._columns, name=getattr(b, "name", None))
        elif self._columns is not None or labels is not None:
            x = pd.DataFrame(x, self._columns, labels)
        return Solution(x, self._factorization, solutions, sides, labels)

    def __repr__(self) -> str:
        return f"<Factor of shape {self._factorization.matrix.shape}, rank {self.rank}>"


def factor(A: Any) -> Factor:
    """Factor a matrix for repeated least squares solutions.

    Parameters
    ----------
    A : array, DataFrame or SciPy sparse matrix
        A float64 array is not copied, so leave it unchanged while you solve with it. A sparse
        matrix may have any number of columns.

    Examples
    --------
    >>> ads = lsq.datasets.load("advertising")
    >>> spending = lsq.factor(ads[["search", "social", "video"]]).solve(ads["target"])
    >>> spending.x.index.tolist(), spending.feasible
    (['search', 'social', 'video'], False)
    """
    frame = snapshot(A) if isinstance(A, pd.DataFrame) else None
    if sparse.issparse(A) and A.dtype.kind != "c":
        matrix = sparse.csr_array(A, dtype=float)
    else:
        matrix = _as_floats(A if frame is None else frame, "A")
    if matrix.ndim != 2 or 0 in matrix.shape:
        raise DataError(
            f"A has shape {matrix.shape}. It must be a matrix with at least one row and one column."
        )
    if not sparse.issparse(matrix):
        what = "The Gram of A would have {} columns"
        check_limit(min(matrix.shape), limits.COLUMNS, what, "Pass A as a SciPy sparse matrix.")
    stored = [getattr(A, "dtype", None)] if frame is None else frame.dtypes
    eps = float(np.finfo(np.float32).eps) if any(dtype == np.float32 for dtype in stored) else EPS
    try:
        factorization = Factorization(matrix, eps)
    except NotConverged as error:
        raise _unsolvable(error) from None
    except FloatingPointError:
        worst = _most_extreme_column(matrix)
        name = worst if frame is None else frame.columns[worst]
        raise DataError(
            f"Column {name!r} of A has values that are missing, infinite, or too extreme to "
            "square. Fill or rescale them."
        ) from None
    if frame is None:
        return Factor(factorization, None, None)
    return Factor(factorization, frame.index, frame.columns)


def _most_extreme_column(matrix: Array | sparse.csr_array) -> int:
    """Return a column that is not finite, or else the one whose magnitude is furthest from 1."""
    sizes = np.ravel(abs(matrix).sum(axis=0))
    extremity = np.abs(np.log(np.where(sizes == 0, 1, sizes)))
    return int(np.argmax(np.nan_to_num(extremity, nan=np.inf)))
