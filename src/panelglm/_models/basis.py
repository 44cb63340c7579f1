"""Well-scaled columns that span a design matrix, and the way back to the user's."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from panelglm._design import Floats, Mask, Matrix
from panelglm._kernels import core

# Takes columns by rows, and removes from them what the model explains otherwise.
Residualiser = Callable[[Floats], Floats]

ALIASED = 1e-8  # of a column's spread; what is left of one that is less than this adds nothing
ROUNDING = 1e-13  # of its size


class Basis(NamedTuple):
    """The kernels see (column - centre) * scale, after a column of ones if `intercept`."""

    columns: tuple[Floats, ...]
    centre: Floats
    scale: Floats
    intercept: bool
    transform: Floats  # the user's coefficients from those of the basis
    aliased: Mask | None = None  # over the user's coefficients

    @property
    def size(self) -> int:
        return len(self.columns) + self.intercept

    def standardised(self) -> Floats:
        """The columns as the kernels see them, without the intercept, as columns by rows."""
        return (np.array(self.columns, ndmin=2) - self.centre[:, None]) * self.scale[:, None]


def standard_basis(columns: tuple[Floats, ...], intercept: bool, centred: bool) -> Basis:
    centre, scale = core.standardise(columns, centred)
    return Basis(columns, centre, scale, intercept, core.unscaling(centre, scale, intercept))


def screened_basis(
    matrix: Matrix,
    intercept: bool,
    centred: bool,
    weights: Floats | None,
    residualise: Residualiser | None = None,
) -> Basis:
    """Without aliased columns, and orthogonal if the rest are nearly collinear."""
    plain = standard_basis(matrix.columns, intercept, centred)
    if not matrix.columns:
        return plain
    x = plain.standardised()
    root = np.ones(x.shape[1]) if weights is None else np.sqrt(weights / weights.max())
    norms = np.sqrt(np.einsum("ji,ji,i->j", x, x, root * root))
    offsets = np.abs(plain.centre * plain.scale) * np.linalg.norm(root)
    left = x - (x @ root**2 / (root @ root))[:, None] if intercept else x
    left = (residualise(left) if residualise else left) * root
    kept, triangle = _independent(
        np.asarray(np.linalg.qr(left.T, "r")), ALIASED * norms + ROUNDING * offsets
    )
    mixing = np.eye(len(triangle))
    basis = standard_basis(
        tuple(matrix.columns[j] for j in np.flatnonzero(kept)), intercept, centred
    )
    if (np.diag(triangle) < 1e-2 * norms[kept]).any():
        mixing = np.linalg.inv(triangle) * np.linalg.norm(root)
        columns = tuple(mixing.T @ x[kept])
        whitened = standard_basis(columns, intercept, centred)
        step = np.eye(basis.size)
        step[intercept:, intercept:] = mixing
        basis = whitened._replace(transform=basis.transform @ step @ whitened.transform)
    present = np.concatenate([np.ones(int(intercept), bool), kept])
    transform = np.zeros((len(present), basis.size))
    transform[present] = basis.transform
    return basis._replace(transform=transform, aliased=~present)


def _independent(r: Floats, floors: Floats) -> tuple[Mask, Floats]:
    """Which columns add to those before them, and the triangular factor of those."""
    kept = np.zeros(r.shape[1], bool)
    q, count = np.zeros(r.shape[::-1]), 0
    for j, column in enumerate(r.T):
        for _ in range(2):  # a second pass restores the orthogonality that cancellation loses
            column = column - (q[:count] @ column) @ q[:count]
        length = np.linalg.norm(column)
        if length > floors[j]:
            kept[j], q[count], count = True, column / length, count + 1
    return kept, np.triu(q[:count] @ r[:, kept])
