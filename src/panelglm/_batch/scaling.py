"""Columns that are well scaled on a whole stack may be badly scaled in each of its fits."""

from dataclasses import replace

import numpy as np

from panelglm._batch.stack import Stack
from panelglm._design import Floats
from panelglm._kernels import core
from panelglm._models.layout import make_layout
from panelglm._models.model import Model

NARROW = 0.1  # a fit's range of a column, as a share of the stack's


class Rescaled:
    """The design with such columns centred and scaled fit by fit, and the way back."""

    def __init__(self, stack: Stack) -> None:
        main, starts, sizes = stack.design.main, stack.starts, stack.sizes
        step = stack.fits // 32 + 1
        sample = (
            starts[:-1:step]
            + np.random.default_rng(0).integers(2**31, size=(16, 1)) % sizes[::step]
        )
        self.columns: dict[int, tuple[Floats, Floats]] = {}
        columns = list(main.columns)
        for j, column in enumerate(columns):
            values = column[sample]
            ranges = values.max(axis=0) - values.min(axis=0)
            if ((ranges > 0) & (ranges < NARROW * (values.max() - values.min()))).any():
                totals, low, high = core.group_sums(column, None, None, starts)
                centre = totals / sizes * main.intercept
                spread = np.maximum(high - centre, centre - low)
                scale = np.where(spread > 1e-12 * np.abs(centre), 2 / spread, 0.0)
                columns[j] = (column - np.repeat(centre, sizes)) * np.repeat(scale, sizes)
                self.columns[j] = centre, scale
        self.design = replace(stack.design, main=replace(main, columns=tuple(columns)))

    def transform(self, model: Model) -> Floats:
        """From the coefficients of `design` to the caller's: a matrix for each fit, or for all."""
        count = len(model.layout.names)
        if not self.columns:
            return np.eye(count)
        main, *others = (b._replace(transform=np.eye(b.size)) for b in model.layout.bases)

        def effect(row: int, column: int) -> Floats:
            """The layout knows which coefficients a cell of the main matrix's transform moves."""
            cell = np.eye(main.size)
            cell[row, column] += 1
            bases = (main._replace(transform=cell), *others)
            layout = make_layout(
                model.family, model.design, model.outcome, bases, model.options.thresholds
            )
            return layout.transform[:count, :count]

        transform = np.eye(count)
        for j, (centre, scale) in self.columns.items():
            k = j + main.intercept
            own = effect(k, k) - np.eye(count)
            transform = transform - own + scale[:, None, None] * own
            if main.intercept:
                transform -= (centre * scale)[:, None, None] * (effect(0, k) - np.eye(count))
        return transform
