"""A few made-up rows that stand for all the data on the client, and bases made from them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from panelglm._design import Floats
from panelglm._kernels import core
from panelglm._models.basis import Basis


def extent(columns: tuple[Floats, ...]) -> Floats:
    """Two rows with the centres and scales that these columns would be given."""
    centre, scale = core.standardise(columns, True)
    spread = 2 / np.where(scale > 0, scale, np.inf)
    return np.array([centre - spread, centre + spread])


def merge_extents(extents: Sequence[Floats]) -> tuple[Floats, ...]:
    """Columns whose centre is exact if they are constant."""
    rows = np.concatenate(extents)
    low, high = rows.min(axis=0), rows.max(axis=0)
    centre = rows.mean(axis=0).clip(low, high)
    spread = np.maximum((rows[1::2] - rows[::2]).max(axis=0), np.ptp(rows[1::2] + rows[::2], 0)) / 2
    return tuple(np.column_stack([centre - spread, centre + spread]))


class Moments(NamedTuple):
    weight: float
    mean: Floats
    root: Floats  # root' root is the sum of squares and products about the mean

    @classmethod
    def of(cls, x: Floats, weights: Floats) -> "Moments":
        """From columns by rows. QR keeps the digits that tell collinear from aliased."""
        x, weights = x[:, weights > 0], weights[weights > 0]
        if not len(weights):
            return cls(0.0, np.zeros(len(x)), np.zeros((0, len(x))))
        mean = (x @ weights / weights.sum()).clip(x.min(axis=1), x.max(axis=1))
        root: Any = np.linalg.qr(((x - mean[:, None]) * np.sqrt(weights)).T, "r")
        return cls(float(weights.sum()), mean, root)


def equivalent_rows(parts: Sequence[Moments]) -> Floats:
    """Columns by rows, with the means and covariances of all the partitions."""
    means = Moments.of(np.array([p.mean for p in parts]).T, np.array([p.weight for p in parts]))
    square = np.zeros((len(means.mean),) * 2)  # so that there are always two rows a column
    root = np.linalg.qr(np.concatenate([means.root, *(part.root for part in parts), square]), "r")
    root *= np.sqrt(len(root) / means.weight)
    return np.ascontiguousarray(np.concatenate([means.mean + root, means.mean - root]).T)


def on_columns(basis: Basis, columns: tuple[Floats, ...], origin: Floats) -> Basis:
    """The client's basis on a partition's columns. `origin` is a point near the data."""
    if basis.aliased is None:  # not screened, so it only centres and scales
        return basis._replace(columns=columns[: len(basis.centre)])
    first, count = int(basis.intercept), len(basis.centre)
    mixing = basis.transform[first:, first:]
    mixed = mixing.T @ (np.array(columns) - origin[:, None])
    if basis.intercept:
        mixed += (basis.transform[0, 1:] + origin @ mixing)[:, None]
    return basis._replace(columns=tuple(mixed), centre=np.zeros(count), scale=np.ones(count))
