"""Margins in a column that has absorbed slopes, as in fe(id[t]). Rows keep their levels."""

from dataclasses import replace

import numpy as np

from panelglm._design import MAIN, Design, Floats, Ints, Mask
from panelglm._estimation.effects import Known
from panelglm._families.base import STILL, Predictors
from panelglm._formula.derivatives import Moving, derivative
from panelglm._formula.frame import Frame
from panelglm._formula.rates import DesignRates, MatrixRates
from panelglm._results.estimability import null_effects
from panelglm._results.fitted import Fitted


class AbsorbedSlopes:
    """In some of the fitted rows. Arrays are slope columns by rows, factor after factor."""

    def __init__(self, fitted: Fitted, design: Design, rows: Ints | slice) -> None:
        self.fitted, self.design, self.rows = fitted, design, rows
        self.levels = tuple(replace(own, codes=own.codes[rows]) for own in design.absorbed)

    def _by_row(self, effects: dict[str, Floats]) -> Floats:
        widths = (len(own.columns) for own in self.design.slopes)
        pairs = zip(self.levels, widths, strict=True)
        return np.vstack([effects[own.name][own.codes, 1 : 1 + width].T for own, width in pairs])

    def effects_in(self, changed: Design) -> Floats:
        """What the rows' own levels add to their predictors there."""
        zero = Predictors(np.zeros((1, changed.rows)), None, 0.0)
        known = Known([], lambda: self.fitted.group_effects, "estimated")
        return self.fitted.effects.add(zero, replace(changed, absorbed=self.levels), known).eta[0]

    def changes(self, changed: Design) -> Floats:
        new = [column for own in changed.slopes for column in own.columns]
        old = [column[self.rows] for own in self.design.slopes for column in own.columns]
        return np.subtract(new, old)

    def rates(self, frame: Frame, moving: Moving) -> Floats:
        nodes = (node for group in frame.plan.absorbed for node in group.slopes)
        rates = ((derivative(frame, node, moving) or [0.0])[0] for node in nodes)
        return np.array([np.broadcast_to(own, frame.rows) for own in rates])

    def added_to(self, others: DesignRates, rates: Floats) -> DesignRates:
        main = others.parts.get(MAIN, MatrixRates({}))
        moves = (self._by_row(dict(self.fitted.group_effects)) * rates).sum(axis=0)
        return others._replace(
            parts=others.parts | {MAIN: main._replace(offset=main.offset + moves)}
        )

    def departures(self, changes: Floats) -> Floats:
        """How far effects that the fitted rows leave undecided move each row, for these changes."""
        null = null_effects(self.fitted)
        return (self._by_row(null) * changes).sum(axis=0) if null else 0 * changes[0]

    def are_infinite(self, rates: Floats) -> Mask:
        """The rows that move along a slope that separation takes to infinity."""
        found, rows = np.zeros(rates.shape[1], bool), iter(rates)
        for levels, matrix in zip(self.levels, self.design.slopes, strict=True):
            # Any path of separation follows the intercept and slopes, and has one of each too.
            path = self.fitted.group_effects[levels.name][:, 2 + len(matrix.columns) :]
            for k, (column, rate) in enumerate(zip(matrix.columns, rows, strict=False)):
                if path.size:
                    found |= (np.abs(path[levels.codes, k]) * np.ptp(column) > STILL) & (rate != 0)
        return found
