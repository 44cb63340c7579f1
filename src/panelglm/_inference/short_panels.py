"""The means of a binary fit's rows under fe(), for averages that are free of the short-panel bias.

They use the corrected slopes. A short unit's means come from its total, and the others are
corrected to first order.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np

from panelglm._design import Floats, Ints, Mask
from panelglm._effects.by_totals import (
    APART,
    AT_ONCE,
    LONGEST,
    ByTotals,
    has_totals,
    other_effects,
    trials_in,
)
from panelglm._effects.conditioned import other_factors, unit_of
from panelglm._effects.intercepts import is_perfect
from panelglm._effects.lengths import Lengths, identified_others
from panelglm._effects.movers import groups_of_unit
from panelglm._families.base import level_sums
from panelglm._kernels import core
from panelglm._results.fitted import Fitted
from panelglm._results.predict import predictors

NEGLIGIBLE = 0.2  # intercepts, over the root of the trials; their bias is half that many errors
QUIET = 0.1  # a variance of estimated intercepts in log odds, beyond which its square shows
IF_LOST = 0.6  # of what makes up for infinite effects, by which that may be wrong
FEW = 6  # trials of a level's movers, under which each makes up for no more
NUDGE = 0.3  # in log odds, for differences of a mean


def fixed_part(fitted: Fitted) -> Floats:
    """What the slopes and any offset add to each fitted row."""
    design = fitted.model().design
    return fitted.family.predictors(fitted.parameters, design, fitted.estimates.values).eta[0]


def short_panel(fitted: Fitted) -> "ShortPanel | None":
    """None unless the slopes are corrected, and the rows are binomial with only intercepts."""
    if not fitted.effects.corrects_bias or not fitted.effects.for_margins(model := fitted.model()):
        return None
    return ShortPanel(fitted) if has_totals(model.rows, fitted.family) else None


def _effects_of(fitted: Fitted, fixed: Floats) -> tuple[Floats, Floats, Mask]:
    """As `ByTotals` takes them. Short units alone need none."""
    model = fitted.model()
    design, unit = model.design, unit_of(model.design)
    long = np.bincount(unit.codes, trials_in(model.rows)).max() > LONGEST
    if not (long or len(design.absorbed) > 1 or fitted.estimates.direction is not None):
        return np.zeros(design.rows), np.zeros(design.rows), np.ones(design.rows, bool)
    eta = predictors(fitted, design, "estimated").eta[0]
    others, free = other_effects(design, fitted.group_effects, is_perfect(eta))
    if fitted.estimates.direction is not None:
        far = 2 * APART * fitted.family.link.typical_sd
        free = _left_by_separation(unit.codes, (fixed + others) / far, np.abs(eta) < far)
    return eta - fixed, others, free


def _left_by_separation(units: Ints, places: Floats, uncertain: Mask) -> Mask:
    """The `uncertain` rows, and those whose `places` are within 1 of the middle of their unit's.

    A unit that has none is constant in the rows that infinite slopes leave it, and keeps its middle
    ones. The far predictors of the rest would pass for a part of their levels' effects.
    """
    finite = ~is_perfect(places)
    chosen = np.flatnonzero(uncertain | (finite & (np.bincount(units, uncertain) == 0)[units]))
    chosen = chosen[np.lexsort((places[chosen], units[chosen]))]
    sizes = np.bincount(units[chosen], minlength=units.max() + 1)
    middles = np.append(places[chosen], 0.0)[sizes.cumsum() - (sizes + 1) // 2]
    return np.asarray(uncertain | (np.abs(places - middles[units]) < 1))


class ShortPanel(ByTotals):
    """It stands for the fit's `Intercepts` in the delta method, with the weights that a short
    unit's rows are expected to have. Its `fitted` has the slopes that the averages use.
    """

    fine = False
    corrections: Floats | None = None  # the weights of the means a nudge below and above
    intercepts_doubt = 0.0  # the bias, over the spread of what a unit adds given its total
    stretches: Floats | None = None  # what a change in a row's mean gains, for rows that are stuck
    inefficiency = 1.0  # the variance of those slopes, over that of the reported ones

    def __init__(self, fitted: Fitted) -> None:
        model = fitted.model()
        self.fitted, lengths, fixed = fitted, Lengths.of(model), fixed_part(fitted)
        super().__init__(model, fixed, *_effects_of(fitted, fixed), lengths.shrinkage)
        # The units' intercepts leave these slopes no bias.
        exact = not fitted.effects.independent_rows or model.settings.equations is not None
        if self.totals is not None and (self.several or not exact):
            gaps, refine = self.gaps(), not exact and fitted.estimates.direction is None
            self.move(gaps, self._refine_slopes(gaps) if refine else 0.0)
            exact |= refine
        self.slopes_doubt = lengths.second_order(exact)
        if self.totals is not None:
            self.intercepts_doubt = self.totals.doubt
        if self.several or not self.short.all():
            self._correct(lengths.trials)
        if self.several:
            self._make_up_for_lost()

    def _make_up_for_lost(self) -> None:
        """Each effect of the other factors takes about one trial from the averages of changes.

        `_correct` gives that back for the finite ones. Where few units move, most are infinite.
        """
        likelihood = self.model.likelihood
        lost = max(likelihood.rank() - self.unit.count - identified_others(likelihood), 0.0)
        share = min(lost / self.trials.sum(), 0.5)
        if not share:
            return
        # A level takes it from its movers, so they make up for it, and most where they are few.
        groups, trials = groups_of_unit(likelihood), np.array(self.trials)
        parts = np.zeros(len(trials))
        for levels in other_factors(self.model.design):
            codes = levels.codes
            away = core.shares_elsewhere(trials, codes, levels.count, groups.order, groups.starts)
            parts += away / level_sums(levels, away * trials).clip(FEW)[codes]
        mean = self.weights @ parts / (self.weights.sum() + 1e-150) + 1e-150
        self.stretches = np.minimum(parts * (share / (1 - share) / mean), 1.0)
        self.slopes_doubt += IF_LOST * share

    def _refine_slopes(self, gaps: Floats) -> Floats:
        """Take the bias that an analytic step leaves from them. Returns what each row gains."""
        given = self.fitted
        assert given.solution is not None
        step, _, length = self.slopes_step(gaps, given.solution.inverse)
        values = given.estimates.values + self.model.layout.transform @ step
        self.fitted = replace(given, estimates=given.estimates._replace(values=values))
        self.inefficiency = float(
            self.mean_information * self.mean_variance * np.clip(length, 0.5, 2.0)
        )
        return fixed_part(self.fitted) - self.fixed  # on the user's columns, which are not centred

    def _correct(self, trials: float) -> None:
        """For the estimated intercepts' variance, with the shifts that keep each level's total."""
        variances, nudge = self._variances(), NUDGE * self.link.typical_sd
        information = self.trials * self.information
        noise = variances @ information / (information.sum() + 1e-300) / self.link.typical_sd**2
        self.intercepts_doubt += max(noise**2 - QUIET**2, 0.0) / 2
        if variances @ information > NEGLIGIBLE * trials**0.5:
            shifts = self.spread(self.weights * self._gaps(variances))
            self.corrections = (np.array([-shifts, shifts]) - variances / nudge) / (2 * nudge)

    def means(self, rows: Ints | slice, eta: Floats) -> Floats:
        """Of those rows at these predictors, with two derivatives, as the link's inverse has."""
        found = self._corrected(rows, eta)
        if self.stretches is not None:
            found *= 1 + self.stretches[rows]
            found[0] -= self.stretches[rows] * self._own_means[rows]
        return found

    @cached_property
    def _own_means(self) -> Floats:
        runs = (slice(first, first + AT_ONCE) for first in range(0, len(self.fixed), AT_ONCE))
        eta = self.fixed + self.intercepts
        return np.hstack([self._corrected(rows, eta[rows])[0] for rows in runs])

    def _corrected(self, rows: Ints | slice, eta: Floats) -> Floats:
        found = self._uncorrected(rows, eta)
        if self.corrections is None:
            return found
        nudge = NUDGE * self.link.typical_sd
        below, above = (self._uncorrected(rows, eta + own) - found for own in (-nudge, nudge))
        return found + self.corrections[0, rows] * below + self.corrections[1, rows] * above

    # As `Intercepts`.

    @cached_property
    def scores(self) -> Floats:
        return self.weights * self._gaps(np.zeros(len(self.short)))

    def moves(self) -> Iterator[Floats]:
        weights = self.weights
        return (weights * column for column in self.model.design.main.columns)
