"""The shift and scale of a design's columns, which keep the Gram accurate and in range.

A column such as a timestamp varies little beside its size, and summing its squares would lose that
variation. So it is shifted by roughly its mean, which the intercept takes up. A column of extreme
size is scaled by a power of two. Both are chosen from a sample, and undone in the coefficients.

A design lists a model's columns, and its origin is their shifts and scales. The Gram is the matrix
of their cross-products, XᵀWX, whose first column is the constant. Dense columns are those that are
written out, unlike wide sets of indicators. Targets are the responses, less any offset.
"""

import numpy as np

from lsqformula.data.dtypes import Array
from lsqformula.errors import DataError
from lsqformula.formula.design import Design
from lsqformula.formula.evaluate import Batch
from lsqformula.formula.fill import Filler

# Columns beyond this size, or its reciprocal, are rescaled so that their squares stay in range.
_EXTREME = 1e60


@np.errstate(all="ignore")
def with_origin(design: Design, sample: Batch) -> Design:
    """Return the design with a shift and scale for each column that a sample shows to need them.

    A response is never scaled, so one whose squares would overflow is refused. Columns are shifted
    only if an intercept or absorbed levels can take the shift up.
    """
    layout = design.layout
    shift = np.zeros(layout.size)
    scale = np.ones(layout.size)
    columns = Filler(design)(sample)[0][1:]  # without the constant
    if sample.size:
        size = np.abs(columns).max(axis=1)
        extreme = ((size > _EXTREME) & (size < np.inf)) | ((size > 0) & (size < 1 / _EXTREME))
        if extreme.any():
            for (name, _), position in zip(design.targets, layout.targets):
                if extreme[position - 1] and not 1e-120 < size[position - 1] < 1e120:
                    raise DataError(
                        f"The response {name} is near {size[position - 1]:.0e}, where its squares "
                        "leave the range of float64. Rescale it."
                    )
            extreme[layout.targets - 1] = False
            scale[1 : layout.dense][extreme] = 2.0 ** -np.frexp(size[extreme])[1].clip(-1000, 1000)
            columns *= scale[1 : layout.dense, None]
        # One row shows no spread, and its own values would be saved as the shifts.
        if sample.size > 1 and (design.intercept or design.absorbs_constant):
            shift[1 : layout.dense] = _centres(columns) / scale[1 : layout.dense]
    return design.with_origin(shift, scale)


def needs_no_origin(cross: Array, dense: int) -> bool:
    """Tell from the Gram of unshifted columns that none is far from zero or of extreme size.

    `cross` is the Gram, and its first `dense` columns are tested. One is far from zero if its mean
    accounts for 95% of its sum of squares.
    """
    weight, *sums = cross[0, :dense].tolist()
    return all(
        _EXTREME**-2 < squares < _EXTREME**2 and total * total < 0.95 * squares * weight
        for total, squares in zip(sums, cross.diagonal()[1:dense].tolist())
    )


def _centres(columns: Array) -> Array:
    """Return a shift for each column whose mean is over 4 SDs from zero, and 0 for the others.

    `columns` has the shape (columns, rows). The mean is rounded to a multiple of a power of two
    near the SD, so subtracting it is exact.
    """
    first = columns[:, 0]
    offsets = columns - first[:, None]
    mean_offset = offsets.sum(axis=1) / columns.shape[1]
    spread = np.sqrt(np.einsum("ij,ij->i", offsets, offsets) / columns.shape[1] - mean_offset**2)
    grid = np.ldexp(0.5, np.frexp(spread)[1])
    centre = np.where(spread > 0, np.round((first + mean_offset) / grid) * grid, first)
    return np.where((np.abs(centre) > 4 * spread) & np.isfinite(centre), centre, 0.0)
