"""Predict over some rows, differentiate and average: the work behind margins, means and contrasts.

The rows are taken a chunk at a time, so memory does not grow with them.
"""

import math
from collections.abc import Sequence
from functools import cached_property, partial, reduce
from typing import Any

import numpy as np

from panelglm._design import MAIN, Floats, Ints
from panelglm._dummies import Dummy
from panelglm._effects.intercepts import is_perfect
from panelglm._effects.lengths import Lengths
from panelglm._errors import NoRowsError
from panelglm._estimation.effects import Known
from panelglm._families.base import Predictors
from panelglm._formula.derivatives import Moving
from panelglm._formula.matrix import MANY_DUMMIES
from panelglm._inference.chunks import AT_ONCE, Chunk
from panelglm._inference.populations import TargetPopulation
from panelglm._inference.quantities import Quantities
from panelglm._inference.scenarios import Scenarios, Setting, Values
from panelglm._inference.scenes import Scene
from panelglm._inference.shifts import Shift, ShiftedSettings, split_by
from panelglm._inference.short_panels import short_panel
from panelglm._inference.unit_errors import UnitSample
from panelglm._inference.unmoved import Unmoved
from panelglm._results import estimability
from panelglm._results.estimability import Doubt
from panelglm._results.fitted import Fitted
from panelglm._results.null import for_margins
from panelglm._results.paths import paths

MANY_SETTINGS = 6  # of the same variables, in one chunk; from here it pays to look for shifts
TABULATED = 1e-4  # the means of a short panel are no smoother than this
CHUNK_ROWS = (256, 16_384)  # fewer rows do not repay the building of their design


class Averager:
    """Of the mean outcome with any random effects integrated over, or of the `link` scale.

    Its `fitted` is the one that the averages are taken from.
    """

    def __init__(
        self, given: Fitted, scenarios: Scenarios, population: TargetPopulation, link: bool = False
    ) -> None:
        self.panel = short_panel(given) if population.fitted_rows and not link else None
        fitted = self.panel.fitted if self.panel else given if link else for_margins(given)
        self.corrected = self.panel is not None or fitted is not given
        self.fitted, self.scenarios, self.link = fitted, scenarios, link
        family, effects = fitted.family, fitted.effects
        self.paths = paths(fitted)
        self.aliased = bool(estimability.null_vectors(fitted))
        self.intercepts: Floats | None = None  # the absorbed ones, by fitted row
        self.spread: Floats | None = None  # on a grid, each fitted row's share in their mean
        if effects.has_means and not effects.own_intercept:
            population = self._with_intercepts(population)
        self.slopes = (
            sum(len(own.columns) for own in scenarios.design.slopes) * population.fitted_rows
        )
        self.population, totals = population, population.totals()
        self.sample = UnitSample(self.panel, population) if self.panel else None
        self.totals = np.where(totals > 0, totals, np.nan)
        self.levels = len(fitted.parameters.of(MAIN)) if link else len(family.levels) or 1
        direct = family.is_direct(Predictors(np.zeros((1, 1)), None, 0.0))
        self.linear = link or (direct and family.link.additive)  # in the main predictors
        design = scenarios.design
        if len(fitted.estimates.values) > MANY_DUMMIES:  # they may be codes here, if not in the fit
            design = scenarios.build(scenarios.frame(scenarios.inputs, slice(1)))
        columns = [x for own in design.parts.values() for x in own.columns]
        width = 16 + sum(not isinstance(column, Dummy) for column in columns)
        width += 5 * self.levels * len(fitted.parameters.blocks)
        self.length = int(np.clip(max(AT_ONCE, 16 * population.size) // width, *CHUNK_ROWS))

    def _with_intercepts(self, population: TargetPopulation) -> TargetPopulation:
        """On the link scale and on a grid, levels whose intercept is infinite are left out."""
        if self.panel is not None:
            self.intercepts = self.panel.intercepts
            return population
        fitted, design = self.fitted, self.scenarios.design
        zero = Predictors(np.zeros((1, design.rows)), None, 0.0)
        at = fitted.effects.add(zero, design, Known([], lambda: fitted.group_effects, "estimated"))
        self.intercepts = at.eta[0]
        if population.fitted_rows and not self.link:
            return population
        finite = np.isfinite(fitted.effects.limiting(fitted.family, at, lambda: None, True).eta[0])
        if population.fitted_rows:
            return population.within(finite)
        weights = self.scenarios.weights
        self.spread = finite * (1.0 if weights is None else weights)
        self.spread /= self.spread.sum()
        self.intercepts = np.full(population.size, self.spread @ np.where(finite, at.eta[0], 0.0))
        return population

    def average(
        self, at: Values, wanted: Sequence[Setting | Moving], tolerance: float = 1e-9
    ) -> Quantities:
        """With `at` set in every row: the mean under each setting, or each derivative.

        Where many settings are interpolated, it is within `tolerance` of the means' size.
        """
        population, scenarios = self.population, self.scenarios
        inputs = scenarios.inputs_under(at) if population.fitted_rows else population.inputs
        alike: dict[frozenset[str], list[int]] = {}  # by the variables that they set
        for k, own in enumerate(wanted):
            if not isinstance(own, Moving):
                alike.setdefault(frozenset(own), []).append(k)
        parts, done = [], list[int]()
        tolerance = tolerance if self.panel is None else max(tolerance, TABULATED)
        for places in alike.values():
            settings: list[Any] = [wanted[k] for k in places]
            if shifted := self._as_shifts(inputs, at, settings, tolerance):
                parts.append(shifted[0])
                done += [places[k] for k in shifted[1]]
        if left := sorted(set(range(len(wanted))).difference(done)):
            parts.append(self._over_rows(population, inputs, at, [wanted[k] for k in left]))
        found = Quantities.joined(parts, np.array(done + left))
        found = found._replace(slopes_doubt=self.slopes_doubt)
        if self.panel is not None:  # an estimate without bias can lie beyond a probability's range
            means, edge = [not isinstance(own, Moving) for own in wanted], 0.5 / population.size
            values = found.values[means]
            found.values[means] = np.where(values < 0, edge, np.where(values > 1, 1 - edge, values))
        return found

    def _as_shifts(
        self, inputs: Values, at: Values, settings: Sequence[Setting], tolerance: float
    ) -> tuple[Quantities, Ints] | None:
        """The averages under the settings that only shift the predictors, and which those are."""
        chunks = math.ceil(self.population.size / self.length)
        if (len(settings) - 1) * chunks < MANY_SETTINGS - 1:  # the designs that it would save
            return None
        modifiers = self.scenarios.modifiers(set(settings[0]), at, not self.linear)
        if modifiers is None:
            return None
        # Each part costs a chunk more; and under fe(), numbers for all the fitted rows.
        most = chunks if self.intercepts is None and len(settings) >= MANY_SETTINGS else 1
        parts, shifts = split_by(self.population, inputs, modifiers, most), []
        for part in parts:
            row = 0 if part.chosen is None or not modifiers else part.chosen[0]
            if (design := self.scenarios.shifted_design(inputs, at, settings, row)) is None:
                return None
            shifts.append(ShiftedSettings(self.fitted, settings, design))
        if len({own.places.tobytes() for own in shifts}) != 1:
            return None
        over_rows = partial(self._over_rows, tolerance=tolerance)
        sums = (
            own.averages(partial(over_rows, part, inputs, at), self.linear, tolerance)
            for own, part in zip(shifts, parts, strict=True)
        )
        return reduce(Quantities.plus, sums), shifts[0].places

    def _over_rows(
        self,
        population: TargetPopulation,
        inputs: Values,
        at: Values,
        wanted: Sequence[Setting | Moving | Shift],
        tolerance: float = 0.0,
    ) -> Quantities:
        """The share that those rows have. If any is a `Shift`, all are, and from one setting."""
        scenarios, first = self.scenarios, wanted[0]
        by_row = None if self.intercepts is None else scenarios.design.rows * (1 + self.slopes)
        width = len(self.fitted.estimates.values)
        width += len(first.constants) if isinstance(first, Shift) else 0
        found = Quantities.zeros(len(wanted), self.levels, len(self.totals), width, by_row)
        if self.spread is not None:  # the same moves, times each average's own slope
            assert found.moves is not None
            found.moves[:], found.mixture[:] = self.spread, 0.0
        if self.sample is not None:
            probes = np.zeros((len(wanted), 3, len(self.sample.members)))
            found = found._replace(sample=self.sample, probes=probes)
        with np.errstate(over="ignore", invalid="ignore", divide="ignore"):
            for rows in population.chunks(self.length):
                frame = scenarios.frame(inputs, rows, population.size)
                base = Scene(Chunk(self, rows), scenarios.changed(frame, at), at)
                base = (
                    base.under(first.anchor).merged(tolerance) if isinstance(first, Shift) else base
                )
                for k, own in enumerate(wanted):
                    if isinstance(own, Moving):
                        base.add_derivative(found, k, own)
                    elif isinstance(own, Shift):
                        base.shifted(own.constants).add(found, k)
                    else:
                        try:
                            base.under(own).add(found, k)
                        except NoRowsError:  # as where is.na(x) is made false
                            found.doubts[k] |= Doubt.NO_PREDICTION
        found.doubts[:, np.isnan(self.totals)] = Doubt.NO_ROWS
        return found._replace(codes=population.groups.codes if population.fitted_rows else None)

    @cached_property
    def slopes_doubt(self) -> float:
        if self.panel is not None or not self.corrected:
            return self.panel.slopes_doubt if self.panel else 0.0
        # The plain estimates' averages have no bias of first order, but more of the second.
        dispersion = min(self.fitted.estimates.dispersion or 1.0, 1.0)
        return 4 * float(Lengths.of(self.fitted.model()).second_order()) * dispersion**2

    @cached_property
    def unmoved(self) -> Unmoved | None:
        if self.corrected and self.intercepts is not None and is_perfect(self.intercepts).any():
            return Unmoved(self.fitted, self.intercepts)
        return None

    @cached_property
    def typical_departure(self) -> float:
        """The absorbed intercepts make up for that of the fitted rows."""
        if self.spread is None:
            return 0.0
        return float(self.spread @ estimability.departures(self.fitted, self.scenarios.design))
