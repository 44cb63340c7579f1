"""The covariance of one grouping factor's random effects, by its Cholesky factor."""

from typing import NamedTuple

import numpy as np

from panelglm._design import Floats, RandomTerm
from panelglm._errors import DataError
from panelglm._models.basis import Basis, standard_basis
from panelglm._models.layout import block_diagonal


class Covariance(NamedTuple):
    """The user's effects are transform @ L @ u for standard normal u; L's cells are parameters."""

    group: str
    labels: tuple[str, ...]
    cells: tuple[tuple[int, int], ...]
    first: int  # where the cells start among the variance parameters
    transform: Floats

    def factor(self, variances: Floats) -> Floats:
        """L, from all the model's variance parameters."""
        factor = np.zeros((len(self.labels),) * 2)
        for k, cell in enumerate(self.cells, self.first):
            factor[cell] = variances[k]
        return factor

    def root(self, variances: Floats) -> Floats:
        return self.transform @ self.factor(variances)

    def matrix(self, variances: Floats) -> Floats:
        root = self.root(variances)
        return root @ root.T


def triangle_cells(blocks: tuple[int, ...]) -> tuple[tuple[int, int], ...]:
    starts = np.cumsum((0, *blocks)).tolist()
    return tuple(
        (start + a, start + b)
        for start, size in zip(starts, blocks, strict=False)
        for a in range(size)
        for b in range(a + 1)
    )


def effect_basis(term: RandomTerm) -> Basis:
    """Slopes are scaled, and centred where a free correlation with the intercept absorbs it."""
    matrix = term.matrix
    tied = term.blocks[0] - 1 if matrix.intercept else 0
    basis = standard_basis(matrix.columns[:tied], matrix.intercept, True)
    if tied < len(matrix.columns):
        rest = standard_basis(matrix.columns[tied:], False, False)
        basis = Basis(
            matrix.columns,
            np.concatenate([basis.centre, rest.centre]),
            np.concatenate([basis.scale, rest.scale]),
            matrix.intercept,
            block_diagonal([basis.transform, rest.transform]),
        )
    if matrix.columns and not basis.scale.all():
        raise DataError(
            f"The random slope of {matrix.names[int(np.argmin(basis.scale))]!r} in "
            f"{term.group.name!r} is on a constant column; leave it out."
        )
    return basis
