"""Which absorbed effects are identified, where rounding may hide a dependence among slopes.

Age in years is the date less a constant for each person, but as doubles it is not quite that, and
exact arithmetic would count an effect that least squares cannot see.
"""

import numpy as np

from panelglm._design import Floats, Mask
from panelglm._effects.projection import Projection

PROBES = 7  # which one pass over the rows serves
MOST_PROBES = 280
UNSEEN = 1e-3  # what is left of a random vector of effects, where the rows say nothing


def rank_of(projection: Projection, weights: Floats | None) -> tuple[int, bool]:
    """On the sorted rows of positive weight; and false if that is only an upper bound."""
    found = projection.rank(weights)
    if not _may_hide(projection):
        return found.rank, found.exact
    # Probes are spared what is known, but the mask does not carry over to orthonormal slopes.
    sloped = any(factor.slopes for factor in projection.factors)
    probed = projection.made_plain() if sloped else projection
    known = probed.rank(weights) if sloped else found
    hidden = len(_unseen(probed, weights, known.redundant))
    return min(found.rank, known.rank - hidden), known.exact and hidden < MOST_PROBES


def redundant_unknowns(plain: Projection, weights: Floats) -> Mask:
    """Those that the others account for, in a `plain` projection."""
    redundant: Mask = plain.rank(weights).redundant
    if _may_hide(plain) and len(unseen := _unseen(plain, weights, redundant)):
        from scipy.linalg import qr

        redundant[qr(unseen, mode="r", pivoting=True)[1][: len(unseen)]] = True
    return redundant


def _may_hide(projection: Projection) -> bool:
    design = projection.design
    slopes = (z for own in design.absorbed for z in design.slope_columns(own.name))
    return bool(projection.others) and not all(np.array_equal(z, z.round()) for z in slopes)


def _sizes(projection: Projection) -> Floats:
    """The root mean square of each unknown's column, in its level."""
    sizes = []
    for factor in projection.factors:
        rows = np.bincount(factor.codes, None, factor.levels).clip(1)
        sizes.append(np.ones(factor.levels))
        sizes += [np.bincount(factor.codes, z * z, factor.levels) / rows for z in factor.columns]
    return np.sqrt(np.concatenate(sizes))


def _unseen(projection: Projection, weights: Floats | None, pinned: Mask) -> Floats:
    """A basis of the directions that move no row and no pinned unknown, each times its size.

    Random effects, less those that fit their sum, span them.
    """
    rng, sizes = np.random.default_rng(0), _sizes(projection)
    present = None if weights is None else (weights > 0).astype(float)
    scales = ~pinned / np.where(sizes > 0, sizes, np.inf)
    basis = left = np.empty((0, len(sizes)))
    while len(basis) == len(left) < MOST_PROBES:
        probes = rng.normal(size=(PROBES, len(sizes))) * scales
        fitted = projection.regress(list(map(projection.expand, probes)), present, pinned)[1]
        left = np.vstack([basis, (probes - fitted) * sizes])
        _, lengths, axes = np.linalg.svd(left, full_matrices=False)
        basis = axes[lengths > UNSEEN]
    return basis
