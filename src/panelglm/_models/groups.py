"""Rows arranged by group, as the grouped kernels need them."""

from typing import NamedTuple

import numpy as np

from panelglm._design import Floats, Grouping, Ints, Mask
from panelglm._kernels import core


class Groups(NamedTuple):
    grouping: Grouping
    order: Ints | None  # the rows in group order; None if they already are
    starts: Ints
    sizes: Ints

    def summarise(self, values: Floats, weights: Floats | None = None) -> Floats:
        """Each group's weighted sum, least value and greatest."""
        return core.group_sums(values, weights, self.order, self.starts)

    def weight(self, weights: Floats | None) -> Floats:
        return self.sizes.astype(float) if weights is None else self.summarise(weights)[0]

    def first_rows(self) -> Ints:
        return self.starts[:-1] if self.order is None else self.order[self.starts[:-1]]

    def by_size(self, kept: Mask | None = None) -> Ints:
        """Groups of like size go side by side, so that few lanes are padding."""
        units = np.arange(len(self.sizes)) if kept is None else np.flatnonzero(kept)
        if self.sizes.min() == self.sizes.max():
            return units
        # Sixteen-bit keys get NumPy's radix sort; longer groups never share a vector.
        return units[np.minimum(self.sizes[units], 60_000).astype(np.uint16).argsort(kind="stable")]

    def bundles(
        self, source: core.Source, units: Ints, size: int, within: bool, keys: Ints | None = None
    ) -> core.Bundles:
        return core.Bundles(source, self.order, self.starts, units, size, within, keys)

    def differences(self, x: Floats) -> Floats:
        """Columns by rows, measured from each group's first row."""
        return x - x[:, self.first_rows()][:, self.grouping.codes]


def arrange(grouping: Grouping) -> Groups:
    order, starts = core.sort_by_group(grouping.codes, grouping.count)
    return Groups(grouping, order, starts, starts[1:] - starts[:-1])
