"""What the fitted rows leave undecided among the intercepts of absorbed factors."""

from collections.abc import Sequence

import numpy as np

from panelglm._design import Floats, Grouping, Mask


def null_intercepts(
    factors: Sequence[Grouping], informative: Mask, values: Floats | None
) -> dict[str, Floats]:
    """Intercepts that add up to `values` in the informative rows, and are otherwise random.

    They are those nearest to a random start. Without values they are a null vector of the dummies.
    """
    from scipy.sparse import csr_array
    from scipy.sparse.linalg import lsmr

    if values is None and len(factors) < 2:
        return {}
    starts = np.cumsum([0, *(own.count for own in factors)])
    places = np.column_stack(
        [own.codes[informative] + k for own, k in zip(factors, starts, strict=False)]
    ).ravel()
    roots = np.sqrt(np.maximum(np.bincount(places, None, starts[-1]), 1))
    rows = np.arange(0, len(places) + 1, len(factors))
    dummies = csr_array((1 / roots[places], places, rows), (len(rows) - 1, starts[-1]))
    start = np.random.default_rng(0).normal(size=starts[-1]) * roots
    target = np.zeros(len(rows) - 1) if values is None else values[informative]
    found = start + lsmr(dummies, target - dummies @ start, 0, 1e-13, 1e-13, 0, 20 * starts[-1])[0]
    parts = np.split((found / roots)[:, None], starts[1:-1])
    return {own.name: part for own, part in zip(factors, parts, strict=True)}
