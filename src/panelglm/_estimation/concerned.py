"""Which of the user's parameters the flat directions move.

Beside a date, an intercept is its centred value less millions of times the slope. What the flat
directions do to it is then a tiny share of its loadings, and their rounding in the slope a large
one. So it is judged by what is left of it without the parameters that are known to stay still.
"""

import numpy as np

from panelglm._design import Floats, Mask
from panelglm._estimation.spans import SUSPECT, independent_columns

REPEATED = 1e-4  # of a row's square; if less is new, it is judged again without the earlier rows
ROUNDING = 1e-14  # of a row's length
LOST = 1e-11  # the same; what is left of a row is then mostly rounding
UNMOVED = 1e-12  # the rows' squared moves, for a step of one along a path of a hundred or so


def concerned_by(loadings: Floats, flat: Floats, noise: float) -> tuple[Mask, Floats]:
    """The rows with over `noise` of their square in these orthonormal columns; and the columns
    without the rounding by which they moved the other rows.
    """
    lengths = np.linalg.norm(loadings, axis=1)
    concerned, flat = np.zeros(len(lengths), bool), flat.copy()
    rows = lengths.argsort(kind="stable")  # a date's slope comes before its intercepts
    left = loadings[rows]
    while len(rows):
        sizes = np.linalg.norm(left, axis=1)
        real = sizes > LOST * lengths[rows]
        rows, left, sizes = rows[real], left[real] / sizes[real, None], sizes[real]
        lengths[rows] /= sizes
        shares = ((left @ flat) ** 2).sum(axis=1)
        moved = shares > noise + (ROUNDING * lengths[rows]) ** 2
        concerned[rows[moved]] = True
        if not (shares[~moved] > ROUNDING**2).any():
            break
        rows, left = rows[~moved], left[~moved]
        if (still := np.count_nonzero(left, axis=1) == 1).any():  # as most are; they need no QR
            own = left[still].any(axis=0)
            flat[own] = left[:, own] = 0.0
        else:
            still = independent_columns(left @ left.T, np.full(len(left), REPEATED / SUSPECT))
            axes = np.linalg.qr(left[still].T)[0]
            flat -= axes @ (axes.T @ flat)
            left[~still] -= left[~still] @ axes @ axes.T
        rows, left = rows[~still], left[~still]
    return concerned, flat


def concerned_beyond_rounding(
    loadings: Floats,
    flat: Floats,
    noise: float,
    curvature: Floats,
    unit: Floats | float,
    slack: float = 1.0,
) -> tuple[Mask, Floats]:
    """As `concerned_by`, where `noise` is only a bound. Polynomial contrasts have true loadings of
    every size, and clearing those shows: it moves the other rows, so the columns are less flat.
    """
    allowed = slack * (UNMOVED * unit + np.abs((curvature @ flat * flat).sum(axis=0)))
    for share in 1.0, 1e-3, 1e-6, 1e-9:
        concerned, cleared = concerned_by(loadings, flat, share * noise)
        change = cleared - flat
        if ((curvature @ change * change).sum(axis=0) <= allowed).all():
            break
    return concerned, cleared


def leaving_still(loadings: Floats, flat: Floats) -> Floats:
    """The columns, without whatever moves these rows."""
    return concerned_by(loadings, flat, np.inf)[1]
