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
    if values is None and len(factors) == 2:
        return _by_component(factors[0], factors[1], informative)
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


def _by_component(a: Grouping, b: Grouping, informative: Mask) -> dict[str, Floats]:
    """Two factors can trade a constant in each set of levels that the rows connect."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    ends, size = (a.codes[informative], a.count + b.codes[informative]), a.count + b.count
    links = coo_array((np.ones(len(ends[0]), bool), ends), (size, size))
    count, components = connected_components(links, directed=False)
    if count == 1:
        return {}
    shifts = np.random.default_rng(0).normal(size=(count, 1))[components]
    return {a.name: shifts[: a.count], b.name: -shifts[a.count :]}
