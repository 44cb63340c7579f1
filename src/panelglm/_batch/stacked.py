"""A stack's fits as segments of one kernel, solved without returning to Python between them.

They go through the same pipeline as one fit. Whenever it singles a fit out, for aliasing,
separation, a shape's boundary or a warning, that fit is set aside and is then made alone.
"""

import math
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from panelglm._batch.stack import Stack, split_by_runs
from panelglm._design import MAIN, Design, Floats, Grouping, Ints
from panelglm._dummies import Unwritten
from panelglm._estimation.data import InMemory
from panelglm._estimation.layout import Bases
from panelglm._estimation.solve import Search, Solution, some
from panelglm._estimation.weights import default_types, weighed
from panelglm._families.base import Family
from panelglm._kernels import CONVERGED, INVALID, core
from panelglm._options import Options
from panelglm._parameters import Parameters
from panelglm._rows import ByFit

NARROW = 0.1  # a fit's range of a column, as a share of the stack's
UNLIKE = 30.0  # a fit whose response differs in size by more needs a scale of its own
PILOTS = 4
CALL_SECONDS = 0.02
SAMPLED = np.random.default_rng(0).integers(2**31, size=(16, 1))  # rows, modulo a fit's number


def _rescaled(stack: Stack) -> tuple[Design, tuple[Floats, Floats] | None]:
    """A column that is well scaled on the whole stack may be narrow in each fit.

    Such columns are centred and scaled fit by fit. Also gives those, as fits by columns.
    """
    main, starts, sizes = stack.design.main, stack.starts, stack.sizes
    step, columns = stack.fits // 32 + 1, list(main.columns)
    sample = starts[:-1:step] + SAMPLED % sizes[::step]
    scaling = None
    for j, column in enumerate(columns):
        if isinstance(column, Unwritten):
            continue
        values = column[sample]
        ranges = values.max(axis=0) - values.min(axis=0)
        if ((ranges > 0) & (ranges < NARROW * (values.max() - values.min()))).any():
            totals, low, high = core.group_sums(column, None, None, starts)
            centre = totals / sizes * main.intercept
            spread = np.maximum(high - centre, centre - low)
            scale = np.where(spread > 1e-12 * np.abs(centre), 2 / spread, 0.0)
            columns[j] = (column - np.repeat(centre, sizes)) * np.repeat(scale, sizes)
            shape = stack.fits, len(columns)
            scaling = scaling or (np.zeros(shape), np.ones(shape))
            scaling[0][:, j], scaling[1][:, j] = centre, scale
    parts = stack.design.parts | {MAIN: replace(main, columns=tuple(columns))}
    return stack.design.with_parts(parts), scaling


class Stacked(InMemory):
    """`pulse` is called every so often, and raises to stop the work."""

    # A stack pays for steps and not for calls, and each rule's step corrects the last's.
    early_tolerances: tuple[float, ...] = (1.0, 1e-1, 1e-3, 1e-6)

    def __init__(
        self, family: Family, stack: Stack, options: Options, pulse: Callable[[], None]
    ) -> None:
        design, self.scaling = _rescaled(stack)
        design = design.with_groupings(lambda grouping: split_by_runs(grouping, stack.starts))
        self.family, weighted = weighed(family, design, options, stack.starts)
        super().__init__(*self.family.read(weighted, stack.starts))
        self.pending, self.pulse = self.outcome.nobs > 0, pulse
        self.warned: list[Ints] = []
        # Another path may lead to another maximum, as where few rows inform a random slope.
        if family.rugged or any(sum(term.blocks) > 1 for term in design.random):
            self.early_tolerances = InMemory.early_tolerances
        if design.weights is not None and options.weight_type is None:
            own = default_types(family, design, options, stack.starts, np.asarray)
            self.singles_out(np.array(own) != weighted.weight_type)

    @property
    def large(self) -> bool:
        return False

    def level_count(self, grouping: Grouping) -> ByFit:
        return np.diff(self.rows.reduce(grouping.codes, np.maximum), prepend=-1)

    def bases(self, parameters: Parameters, recode: bool = True) -> Bases:
        bases = super().bases(parameters, recode and self.scaling is None)
        if self.scaling is not None:
            main = bases[MAIN]
            transform = core.unscaling(*self.scaling, main.intercept) @ main.transform
            bases[MAIN] = main._replace(transform=transform)
        return bases

    def singles_out(self, condition: ByFit) -> bool:
        if condition is not False:
            self.pending &= np.logical_not(condition)
        return False

    def warns(self, condition: ByFit) -> bool:
        if some(condition):
            self.warned.append(np.flatnonzero(self.pending & condition))
            self.pending[self.warned[-1][:1]] = False
        return False

    def common(self, sizes: ByFit) -> float:
        typical = float(np.median(sizes[self.pending])) if self.pending.any() else 1.0
        self.singles_out(np.abs(np.log(sizes / typical)) > math.log(UNLIKE))
        return typical

    def usual(self, choices: ByFit) -> Any:
        values, places = np.unique(np.broadcast_to(choices, len(self.pending)), return_inverse=True)
        commonest = np.bincount(places, self.pending).argmax()
        self.singles_out(places != commonest)
        return values[commonest].item()

    def evaluate(
        self, objective: core.Objective, params: Floats, order: int
    ) -> tuple[ByFit, Floats, Floats]:
        return objective.evaluate_each(params, np.flatnonzero(self.pending), order)

    def maximise(
        self, objective: core.Objective, start: Floats, unit: ByFit, reach: float, search: Search
    ) -> Solution:
        count, size = len(self.pending), objective.size
        if start.ndim == 1:
            start = self._shared_start(objective, np.tile(start, (count, 1)), unit, reach, search)
        solver, units = core.Newton(objective, 1.0, reach, search.linear), np.ones(count) * unit
        solver.most, report = search.most, np.zeros((count, 2), np.intp)
        solver.expected, report[:, 0] = search.expected, INVALID
        pivots, value = np.zeros((2, count))
        params, (information, inverse) = start.copy(), np.zeros((2, count, size, size))
        results = units, params, value, information, inverse, pivots, report
        edges = np.flatnonzero(np.diff(self.pending & search.only, prepend=False, append=False))
        stride = 1
        for first, last in edges.reshape(-1, 2).tolist():
            while first < last:  # in calls short enough for Ctrl-C
                began, end = time.perf_counter(), min(first + stride, last)
                solver.maximise_each(first, end, *results, *search[:3])
                each = (time.perf_counter() - began + 1e-6) / (end - first)
                first, stride = end, max(1, int(min(32 * stride, CALL_SECONDS / each)))
                self.pulse()
        return Solution(report[:, 0], report[:, 1], pivots, params, value, information, inverse)

    def _shared_start(
        self, objective: core.Objective, start: Floats, unit: ByFit, reach: float, search: Search
    ) -> Floats:
        """The mean of a few fits, if they differ by little more than chance; it saves a step."""
        if len(start) < 10 * PILOTS or search.linear or not objective.size:
            return start
        few = Search(1.0, most=4, only=np.arange(len(start)) < PILOTS)
        status, _, _, params, _, _, inverse = (
            own[:PILOTS] for own in self.maximise(objective, start, unit, reach, few)
        )
        variances = inverse.diagonal(0, 1, 2)
        alike = (params.var(axis=0) < 9 * variances.min(axis=0)).all() and variances.max() < 1
        if alike and (status == CONVERGED).all():
            start[:] = params.mean(axis=0)
        return start
