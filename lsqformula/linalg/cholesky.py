"""Cholesky factorisation in a given column order, passing over columns that add nothing."""

from contextlib import nullcontext

import numpy as np
from scipy.linalg import lapack, solve_triangular

from lsqformula import parallel
from lsqformula.linalg.precise import Array

_THREADED = 2_500


def inverse_root(cross: Array, floor: Array) -> tuple[Array, Array]:
    """The columns whose pivot exceeds its floor, and R⁻¹ for those, where RᵀR = `cross`."""
    # NumPy and SciPy each bring a BLAS, whose idle threads spin and stall the other's.
    with parallel.single_threaded_blas() if 60 < len(cross) < _THREADED else nullcontext():
        kept, lower = _factor(cross, floor)
        return kept, lapack.dtrtri(lower, lower=1, overwrite_c=1)[0].T if len(kept) else lower


def _factor(cross: Array, floor: Array) -> tuple[Array, Array]:
    size = len(cross)
    if not (cross.diagonal() > floor).any():
        return np.zeros(0, np.intp), np.zeros((0, 0))
    lower, failed = lapack.dpotrf(cross.T, lower=1)
    if not failed and (lower.diagonal() ** 2 > floor).all():
        return np.arange(size), lower
    if size == 1:
        return np.zeros(0, np.intp), np.zeros((0, 0))
    # Halving keeps the work in LAPACK however many columns are passed over.
    half = size // 2
    first, head = _factor(cross[:half, :half], floor[:half])
    link = cross[first, half:]
    if len(first):
        link = solve_triangular(head, link, lower=True, check_finite=False)
    second, tail = _factor(cross[half:, half:] - link.T @ link, floor[half:])
    rank = len(first)
    lower = np.zeros((rank + len(second),) * 2, order="F")
    lower[:rank, :rank], lower[rank:, :rank], lower[rank:, rank:] = head, link.T[second], tail
    return np.concatenate([first, second + half]), lower
