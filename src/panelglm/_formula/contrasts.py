"""The contrasts that C() may name, as R's contr.sum, contr.helmert and contr.poly give them."""

from collections.abc import Callable
from typing import Any

import numpy as np

from .._design import INTERCEPT, Floats
from .._dummies import CellCodes, Contrast, Dummy
from .values import ColumnSet, Factor


class Contrasts(ColumnSet):
    """The columns that stand for a factor."""


def _sum(count: int) -> Floats:
    return np.eye(count - 1, count) - np.eye(count)[-1]


def _helmert(count: int) -> Floats:
    return np.diag(np.arange(count))[1:] - np.tri(count - 1, count)


def _polynomial(count: int) -> Floats:
    """Orthonormal on equally spaced levels.

    The eigenvectors of the matrix of their three-term recurrence hold the polynomials' values, and
    stay accurate at any degree, which running the recurrence does not.
    """
    k = np.arange(1.0, count)
    steps = k * np.sqrt((count**2 - k**2) / (4 * k**2 - 1))
    vectors = np.linalg.eigh(np.diag(steps, -1))[1]
    return (vectors * np.sign(vectors[0]))[1:]


_MATRICES: dict[str, Callable[[int], Floats]] = {
    "sum": _sum,
    "helmert": _helmert,
    "poly": _polynomial,
}


def contrast_columns(factor: Factor, contrast: str) -> Contrasts:
    count = len(factor.levels)
    suffixes = [str(k) for k in range(1, count)]
    if contrast == "poly":
        suffixes = [".L", ".Q", ".C", *(f"^{k}" for k in range(4, count))][: count - 1]
    cells, levels = CellCodes(factor.codes.astype(np.int32), count, None), np.arange(count)
    columns: Any = [
        Contrast(Dummy(cells, k), levels, weights, INTERCEPT)
        for k, weights in enumerate(_MATRICES[contrast](count), 1)
    ]
    return Contrasts(columns, suffixes)
