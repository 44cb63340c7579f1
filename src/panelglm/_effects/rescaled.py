"""fe() where the predictor has the response's unit, and the variance is a parameter."""

from dataclasses import replace

import numpy as np

from panelglm._design import MAIN, Floats
from panelglm._effects.absorbed_likelihood import AbsorbedLikelihood
from panelglm._estimation.data import Data, add_each
from panelglm._estimation.layout import Layout
from panelglm._families.base import Family
from panelglm._formula.groups import group_means
from panelglm._rows import ByFit, Rows


def is_rescaled(family: Family) -> bool:
    return family.in_response_units and family.shaped


def _squares_within(rows: Rows) -> tuple[ByFit, ByFit]:
    levels, offset = max(rows.design.absorbed, key=lambda own: own.count), rows.design.main.offset
    y = rows.y if offset is None else rows.y - offset
    left = y - group_means(y, levels.codes, levels.count, None)[levels.codes]
    return rows.reduce(left * left), rows.reduce(left != 0)


def spread_within(data: Data) -> float:
    """About the response's sd in the levels of the largest factor, as a power of two."""
    squares, count = data.over_rows(_squares_within, merge=add_each)
    spread = np.sqrt(np.where(squares > 0, squares / np.maximum(count, 1), 1.0))
    return float(2.0 ** np.round(np.log2(data.common(spread))))


class Rescaled(AbsorbedLikelihood):
    """The searches expect an sd near one, so all that it holds is in the layout's scale."""

    def __init__(self, rows: Rows, family: Family, layout: Layout, threads: int | None) -> None:
        self.scale = scale = layout.scale
        design, transform = rows.design, layout.transform.copy()
        if design.main.offset is not None:
            design = design.with_parts(
                {MAIN: replace(design.main, offset=design.main.offset / scale)}
            )
        transform[: layout.parameters.count] /= scale
        rows, layout = (
            rows._replace(design=design, y=rows.y / scale),
            layout._replace(transform=transform, scale=1.0),
        )
        super().__init__(rows, family.in_units_of(scale), layout, threads)

    def effects(self, params: Floats) -> dict[str, Floats]:
        found = super().effects(params)
        for name, own in found.items():
            # Infinite intercepts and a path of separation have no unit.
            signs = self.infinite.get(name, np.zeros(len(own)))
            own[signs == 0, : 1 + len(self.rows.design.slope_columns(name))] *= self.scale
        return found
