"""What a chunk of rows adds to an average under one setting, and what it leaves in doubt."""

import math
from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from functools import cached_property, partial
from itertools import chain

import numpy as np
import pandas as pd

from panelglm._design import MAIN, Design, Floats, Mask
from panelglm._estimation.effects import Known
from panelglm._families.base import STILL, Predictors
from panelglm._formula.derivatives import Moving, Rate
from panelglm._formula.evaluate import evaluate
from panelglm._formula.frame import Frame
from panelglm._formula.rates import DesignRates, design_rates
from panelglm._formula.syntax import Node
from panelglm._formula.values import Factor, level_names, objects
from panelglm._inference.chunks import AT_ONCE, Chunk
from panelglm._inference.delta import ExpectedOutcome, Multiple, Slope, link_slopes, moved_by
from panelglm._inference.quantities import Quantities
from panelglm._inference.scenarios import Setting
from panelglm._results import estimability, limits
from panelglm._results.estimability import NOTICEABLE, Doubt
from panelglm._results.paths import deciding, drift_along, drift_of, drifts


class Scene:
    """A chunk with some values set."""

    def __init__(self, chunk: Chunk, frame: Frame, setting: Setting) -> None:
        self.chunk, self.frame, self.setting = chunk, frame, setting
        self.averager, self.fitted = chunk.averager, chunk.averager.fitted
        self.sums: dict[int, Floats] = {}  # of the slopes that the outcome keeps, by their identity

    def under(self, setting: Setting) -> "Scene":
        self.averager.scenarios.evaluate_others(self.frame, setting)
        frame = self.averager.scenarios.changed(self.frame, setting)
        return Scene(self.chunk, frame, {**self.setting, **setting})

    def shifted(self, constants: Floats) -> "Scene":
        """With a constant added to each block's predictor, and the same design."""
        move = self.fitted.family.joined(self.fitted.parameters, list(constants[:, None]), 0.0)
        at, other = moved_by(self.at, move), copy(self)
        other.at = at
        if self.averager.unmoved is not None:
            other.fixed = moved_by(self.fixed, move)
        return other

    def merged(self, tolerance: float) -> "Scene":
        """With one mean row for those whose predictors nearly agree, where that saves work.

        Under any shift, the averages' relative error is about the square of the bins' width / 24.
        """
        own, chunk, family, at = self.averager, self.chunk, self.fitted.family, self.at
        by_row = own.intercepts, own.paths, chunk.codes, at.variance
        if own.linear or own.aliased or any(each is not None for each in by_row):
            return self
        shared = not np.ndim(at.log_shape) and (at.second is None or at.second.shape[1] == 1)
        if not (shared and len(at.eta) == 1 and family.link.unbounded):
            return self
        eta, parameters = at.eta[0], len(self.fitted.estimates.values)
        places = (eta - eta.min()) * (4 / math.sqrt(tolerance) / family.predictor_unit(at))
        if not places.max() < min(len(eta) / 4, AT_ONCE / parameters):
            return self
        bins = chunk.regrouped(chunk.shares, places.astype(np.intp), int(places.max()) + 1)
        sums = np.zeros((1, bins.count, parameters))
        bins.add_slopes(sums, link_slopes(self.fitted, self.design, at))
        shares, etas = bins.total(np.array([np.ones(len(eta)), eta]))
        kept, (block,) = shares > 0, self.fitted.parameters.of(MAIN)
        columns = (sums[0, kept].T / shares[kept])[list(block.slopes)]
        parts = {**self.design.parts, MAIN: replace(self.design.main, columns=tuple(columns))}
        other = Scene(chunk.regrouped(shares[kept]), self.frame, self.setting)
        other.design = replace(self.design, rows=int(kept.sum()), parts=parts)
        other.at = at._replace(eta=etas[None, kept] / shares[kept])
        return other

    @cached_property
    def design(self) -> Design:
        return self.averager.scenarios.build(self.frame)

    @cached_property
    def slope_changes(self) -> Floats | None:
        """Of the columns that have absorbed slopes, if any has been set."""
        if not (self.averager.slopes and self.setting):
            return None
        changes = self.chunk.absorbed.changes(self.design)
        return changes if changes.any() else None

    @cached_property
    def fixed(self) -> Predictors:
        fitted = self.fitted
        return fitted.family.predictors(fitted.parameters, self.design, fitted.estimates.values)

    @cached_property
    def at(self) -> Predictors:
        fitted, own, design = self.fitted, self.averager, self.design
        at, values = self.fixed, fitted.estimates.values
        if self.slope_changes is not None:
            at = at._replace(eta=at.eta + self.chunk.absorbed.effects_in(design))
        elif own.intercepts is not None:
            at = at._replace(eta=at.eta + own.intercepts[self.chunk.rows])
        if own.link:
            return at
        if design.random and not own.linear:
            at = fitted.effects.add(
                at, design, Known(fitted.parameters.roots(values), dict, "average")
            )
        return fitted.effects.limiting(fitted.family, at, partial(drift_of, fitted, design), False)

    @cached_property
    def outcome(self) -> ExpectedOutcome:
        panel, rows = self.averager.panel, self.chunk.rows
        inverse = (lambda eta: panel.means(rows, eta[0])[:, None]) if panel else None
        return ExpectedOutcome(self.fitted, self.design, self.at, "average", inverse)

    @property
    def linear(self) -> bool:
        """Whether the average is linear in the coefficients, so that what rows lack may cancel."""
        return self.averager.link or (self.outcome.direct and self.fitted.family.link.additive)

    def add(self, found: Quantities, k: int) -> None:
        if self.averager.link:
            self._add(found, k, self.at.eta, link_slopes(self.fitted, self.design, self.at))
        else:
            self._add(found, k, self.outcome.mean, self.outcome.slopes())
        self._add_departures(found, k, self.departures)
        self._note_bias(found, k, None)
        if self.slope_changes is not None:
            self._add_limits(found, k, self.design)
        if self.averager.paths is not None:
            self._add_separation(found, k)

    def _note_bias(self, found: Quantities, k: int, rate: Rate | None) -> None:
        """What the errors of a binary fe() need of a mean, or of a derivative at this `rate`."""
        own, chunk = self.averager, self.chunk
        if own.sample is not None and found.probes is not None:
            own.sample.note(found.probes[k], chunk.rows, self.at.eta[0], chunk.shares, rate)
        if self.setting and own.unmoved is not None:
            found.bias[k] += chunk.total(own.unmoved.bias(chunk.rows, self.fixed.eta[0], rate))

    def _add_limits(self, found: Quantities, k: int, changed: Design) -> None:
        """An infinite slope takes rows to a limit, or back from one, when its column moves."""
        own, chunk = self.averager, self.chunk
        assert own.intercepts is not None
        ends = np.array([chunk.absorbed.effects_in(changed), own.intercepts[chunk.rows]])
        at = Predictors(ends, None, 0.0)
        ends = self.fitted.effects.limiting(self.fitted.family, at, lambda: None, True).eta
        new, old = np.sign(ends) * np.isinf(ends)
        endless = (new != 0) if own.link else ~np.isfinite(self.outcome.mean[0])
        chunk.flag(found.doubts[k], endless & (new != old), Doubt.SEPARATED)
        chunk.flag(found.doubts[k], new != old, Doubt.AT_LIMIT)

    def add_derivative(self, found: Quantities, k: int, moving: Moving) -> None:
        rates = design_rates(self.frame, self.design, moving)
        own, chunk, undecided = self.averager, self.chunk, np.zeros(1)
        sloped = own.slopes and (own_rates := chunk.absorbed.rates(self.frame, moving)).any()
        rates = chunk.absorbed.added_to(rates, own_rates) if sloped else rates
        self._add(found, k, *self.outcome.derivative(rates))
        if own.corrected and MAIN in rates.parts:
            self._note_bias(found, k, rates.parts[MAIN].times(self.fitted.estimates.values))
        if sloped:
            of_mean = sum(slope.values[0] for slope in self.outcome.slopes() if slope.of_main)
            chunk.moves(found, k)[1:, chunk.rows] += of_mean * chunk.shares * own_rates
            undecided = chunk.absorbed.departures(own_rates)
            # Such a slope is harmless in rows that are at their limit anyway.
            endless = chunk.absorbed.are_infinite(own_rates) & (np.abs(of_mean) > 1e-12)
            chunk.flag(found.doubts[k], endless, Doubt.SEPARATED)
        if rates.undefined is not None:
            self.chunk.flag(found.doubts[k], rates.undefined, Doubt.NO_DERIVATIVE)
        if self.averager.scenarios.moves_absorbed(moving.label, not own.slopes):
            found.doubts[k] |= Doubt.ABSORBED
        if not self.linear:
            self._add_departures(found, k, self.departures)
        if own.aliased or undecided.any():
            slopes = estimability.null_slopes(self.fitted, self.design)
            moved = sum(rate.times(slopes[part], False) for part, rate in rates.parts.items())
            size = sum(rate.size(slopes[part]) for part, rate in rates.parts.items())
            moved, size = moved - undecided, size + np.abs(undecided) + bool(sloped)
            moved = np.broadcast_to(moved * (np.abs(moved) > NOTICEABLE * size), self.frame.rows)
            self._add_departures(found, k, {Doubt.ALIASED: moved})
        if self.averager.paths is not None:
            self._add_separated_slope(found, k, rates)

    def _add(
        self,
        found: Quantities,
        k: int,
        values: Floats,
        slopes: list[Slope],
        multiples: Sequence[Multiple] = (),
    ) -> None:
        chunk = self.chunk
        found.values[k] += chunk.total(values)
        chunk.add_slopes(found.gradient[k], slopes)
        for times, own in multiples:
            if id(own) not in self.sums:
                self.sums[id(own)] = np.zeros_like(found.gradient[k])
                chunk.add_slopes(self.sums[id(own)], [own])
            found.gradient[k] += times * self.sums[id(own)]
        shifts = found.gradient[k, ..., len(self.fitted.estimates.values) :]
        for j, block in enumerate(self.fitted.parameters.blocks[: shifts.shape[-1]]):
            for own in (own for own in slopes if own.positions is block.positions):
                shifts[..., j] += chunk.total(own.values)
        moves = chain(
            (own.values[0] for own in slopes if own.of_main),
            (times * own.values[0] for times, own in multiples if own.of_main),
        )
        if self.averager.spread is not None:
            found.mixture[k, k] += chunk.total(np.sum(list(moves), axis=0))
        elif found.moves is not None:
            chunk.moves(found, k)[0, chunk.rows] = by_row = sum(moves) * chunk.shares
            if self.slope_changes is not None:
                chunk.moves(found, k)[1:, chunk.rows] = by_row * self.slope_changes

    # What the data do not identify.

    @cached_property
    def departures(self) -> dict[Doubt, Floats]:
        """How far each row moves in directions where the likelihood is flat."""
        own, chunk, found = self.averager, self.chunk, {}
        if own.aliased or self.slope_changes is not None:
            moved = estimability.departures(self.fitted, self.design, own.link)
            gaps = moved - chunk.departure
            if self.slope_changes is not None:
                gaps -= chunk.absorbed.departures(self.slope_changes)
            found[Doubt.ALIASED] = gaps * (np.abs(gaps) > NOTICEABLE + 1e-8 * np.abs(moved))
        for label in filter(
            partial(own.scenarios.moves_absorbed, or_slope=not own.slopes), self.setting
        ):
            new, old = (
                _trace(frame, own.scenarios.nodes[label]) for frame in (self.frame, chunk.observed)
            )
            found[Doubt.ABSORBED] = found.get(Doubt.ABSORBED, 0.0) + new - old
        return found

    def _add_departures(self, found: Quantities, k: int, departures: dict[Doubt, Floats]) -> None:
        for doubt, moved in departures.items():
            if self.linear:
                found.departure(k, doubt)[:] += self.chunk.total(np.array([moved, np.abs(moved)]))
            else:
                settled = estimability.is_settled(self.fitted, self.at, self.outcome.mean)
                self.chunk.flag(found.doubts[k], (moved != 0) & ~settled, doubt)

    @cached_property
    def drifts(self) -> Floats:
        """Absorbed intercepts follow the fitted rows' drift, so only a change in it is known."""
        assert self.averager.paths is not None
        own = drifts(self.fitted.family, self.fitted.parameters, self.design, self.averager.paths)
        return own if self.fitted.effects.own_intercept else own - self.chunk.drifts

    @cached_property
    def without_one_limit(self) -> Mask:
        if self.averager.population.fitted_rows and not self.setting:
            return np.zeros(self.frame.rows, bool)
        design, chunk = self.design, self.chunk
        if not self.fitted.effects.own_intercept:
            if not self.averager.population.fitted_rows:
                return np.zeros(self.frame.rows, bool)
            design = replace(design, absorbed=chunk.absorbed.levels)
        return limits.without_one_limit(self.fitted, design, chunk.codes is not None)

    def _add_separation(self, found: Quantities, k: int) -> None:
        fitted, chunk, (firm, loose) = self.fitted, self.chunk, self.drifts
        sides = _sides(firm + loose)
        if self.averager.link:
            assert self.averager.paths is not None
            for j, path in enumerate(self.averager.paths):
                moved = drift_along(fitted.family, fitted.parameters, self.design, path).eta
                found.drift[k, j] += chunk.total(
                    moved if fitted.effects.own_intercept else self.drifts[j]
                )
            return
        if fitted.effects.own_intercept:
            beyond = self.without_one_limit
            sides *= sides != _sides(chunk.drifts.sum(axis=0))
        else:
            beyond = (np.count_nonzero(_sides(loose), axis=0) > 0) | self.without_one_limit
        chunk.flag(found.doubts[k], beyond, Doubt.SEPARATED)
        chunk.flag(found.doubts[k], sides.any(axis=0), Doubt.AT_LIMIT)

    def _add_separated_slope(self, found: Quantities, k: int, rates: DesignRates) -> None:
        """A slope that is not identified is harmless in rows that are at their limit anyway."""
        fitted, rows = self.fitted, self.frame.rows
        assert self.averager.paths is not None
        firm, loose = self.averager.paths

        def moves(path: Floats) -> Mask:
            by_block, size = [], 0.0
            for block in fitted.parameters.blocks:
                own, slopes = rates.parts.get(block.part), path[block.slopes]
                by_block.append(np.broadcast_to(own.times(slopes, False) if own else 0.0, rows))
                size = size + (own.size(slopes) if own else 0.0)  # type: ignore[assignment]
            drift = fitted.family.joined(fitted.parameters, by_block, 0.0)
            return np.abs(deciding(fitted.family, drift)) > 1e-4 * size

        finite = _sides(self.drifts.sum(axis=0)) == 0
        lost = moves(firm) & (finite | ~moves(loose)) | moves(firm + loose) & finite
        beyond = self.without_one_limit
        self.chunk.flag(found.doubts[k], beyond | lost.any(axis=0), Doubt.SEPARATED)


def _sides(drift: Floats) -> Floats:
    return np.sign(drift) * (np.abs(drift) > STILL)


def _trace(frame: Frame, node: Node) -> Floats:
    """An arbitrary number for each value, so that changes of level cannot cancel by chance."""
    value = evaluate(frame, node)
    factor = value if isinstance(value, Factor) else frame.own_factor(node, value)
    return (pd.util.hash_array(objects(level_names(factor.levels))) / 2.0**64)[factor.codes]
