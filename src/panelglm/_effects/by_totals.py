"""Residuals of a binary model under fe() whose mean is near zero, however short the units.

A short unit's intercept is not estimated at all: its rows' means come from its total. The other
intercepts are known well enough for a correction of first order.
"""

from collections.abc import Mapping
from functools import cached_property

import numpy as np

from panelglm._design import Design, Floats, Ints, Mask
from panelglm._effects.conditioned import counted_trials, unevenly_weighted, unit_of
from panelglm._effects.intercepts import is_perfect
from panelglm._effects.lengths import estimated_effects
from panelglm._effects.projection import Projection, effects_in
from panelglm._effects.totals import Totals
from panelglm._estimation.model import Model
from panelglm._families.base import Family, level_sums, not_whole
from panelglm._kernels import core
from panelglm._options import SAMPLING
from panelglm._rows import Rows

LONGEST = 60  # trials of a unit that is taken by its total
MOST_VARIANCE = 2.0  # of an intercept in log odds, beyond which a first order overshoots
APART = 9.0  # log odds between levels, which only separation brings
AT_ONCE = 2**14  # rows


def trials_in(rows: Rows) -> Floats:
    trials = rows.trials if rows.weight_type == SAMPLING else rows.weights
    return np.broadcast_to(1.0, len(rows.y)) if trials is None else trials


def has_totals(rows: Rows, family: Family) -> bool:
    """Whether the rows are whole binomial trials of one weight a unit, under only intercepts."""
    if rows.design.slopes or not family.link.distribution or unevenly_weighted(rows).any():
        return False
    trials, binary = trials_in(rows), ((rows.y == 0) | (rows.y == 1)).all()
    if not (binary or (family.has_likelihood and not not_whole(trials * rows.y).any())):
        return False
    return rows.weights is None or not not_whole(trials).any()


def other_effects(
    design: Design, effects: Mapping[str, Floats], perfect: Mask
) -> tuple[Floats, Mask]:
    """What factors besides the unit add; and the rows that at most their unit makes `perfect`."""
    unit = unit_of(design)
    others = effects_in(design, {**effects, unit.name: np.zeros((unit.count, 1))})
    constant = is_perfect(effects[unit.name][:, 0])[unit.codes]
    return others, (constant | ~perfect) & ~is_perfect(others)


def _information(means: Floats, slopes: Floats) -> Floats:
    """Of one trial on its predictor."""
    return slopes**2 / (means * (1 - means) + 1e-12)


class ByTotals:
    """Its arrays are by fitted row. In `short` ones, `intercepts` measure from the unit's centre.

    `fixed` is what the slopes and any offset add, and `others` what the other factors do. Rows that
    are not `free` stay at their limit.
    """

    totals: Totals | None = None
    fine = True  # see `Totals`

    def __init__(
        self,
        model: Model,
        fixed: Floats,
        intercepts: Floats,
        others: Floats,
        free: Mask,
        shrinkage: float,
    ) -> None:
        self.model, self.link, self.fixed = model, model.family.link, fixed
        self.unit, self.trials = unit_of(model.design), trials_in(model.rows)
        self.several, self.intercepts = len(model.design.absorbed) > 1, intercepts
        free = free & (self.trials > 0)
        if self.several:
            # The levels' mean predictors have the plain slopes' bias, and shrinking removes most of
            # it. The effects alone will not do, since they also make up for the columns' means.
            trials = self.trials * free
            levels = others + self._projection.spread(trials * fixed, trials)
            others = others - (1 - shrinkage) * levels * free
            free &= ~self._outrun(levels, free & is_perfect(intercepts))
        sizes = np.bincount(self.unit.codes, self.trials * free, self.unit.count)
        self.short: Mask = free & (sizes <= LONGEST)[self.unit.codes]
        self._tabulate(others)

    def _outrun(self, levels: Floats, constant: Mask) -> Mask:
        """The rows whose levels lie so far beyond others of their `constant` unit as to be certain.

        Separated levels would hang on the others by such rows, which have next to no weight.
        """
        unit, ahead = self.unit, levels * np.sign(self.intercepts)
        last = core.level_ranges(ahead, constant.astype(float), unit.codes, unit.count)[0]
        return constant & (ahead > last[unit.codes] + APART * self.link.typical_sd)

    def residuals(self, gaps: Floats) -> Floats:
        """Weighted, and less what the intercepts can take up."""
        weights = self.weights
        return weights * (gaps - self.spread(weights * gaps))

    def moves_of(self, step: Floats) -> Floats:
        """What a step in the params adds to each row."""
        return np.asarray(self.model.likelihood.fixed(step) - self.model.likelihood.fixed(0 * step))

    def slopes_step(self, gaps: Floats, inverse: Floats) -> tuple[Floats, Floats, float]:
        """Newton's step on the `gaps`: in the params, in each row, and its length.

        The `inverse` of a like information gives the direction, and these weights the length.
        """
        weights, likelihood = self.weights, self.model.likelihood
        score = likelihood.column_sums(self.residuals(gaps))
        moves = self.moves_of(step := inverse @ score)
        left = moves - self.spread(weights * moves)
        length = float(step @ score / (weights @ left**2 + 1e-300))
        return length * step, length * moves, length

    def move(self, gaps: Floats | float, moves: Floats | float) -> None:
        """Add the slopes' `moves`, and let the intercepts take what those leave of the `gaps`."""
        weights, others = self.weights, self.others
        steps = [
            self.spread(weights * own) if np.any(own) else np.zeros(len(others))
            for own in (gaps, moves)
        ]
        self.fixed, self.intercepts = self.fixed + moves, self.intercepts + steps[0] - steps[1]
        if self.several:
            # What a unit's rows share depends on the columns' origins. So do the levels' shares of
            # the moves, which must therefore be made up for in full.
            gained, given = (own - self._over_units(weights * own) for own in steps)
            others = others + gained.clip(-1, 1) - given
        self._tabulate(others)

    def gaps(self) -> Floats:
        """The working residuals, without the bias that the estimated intercepts give them."""
        return self._gaps(self._variances())

    def _tabulate(self, others: Floats) -> None:
        """Take the short units by their totals, and find every row's information."""
        fixed, short, codes = self.fixed.copy(), self.short, self.unit.codes
        self.others = others
        self.densities, self.information = np.empty((2, len(fixed)))
        means, self.densities[~short], _ = self.link.inverse(
            fixed[~short] + self.intercepts[~short]
        )
        self.information[~short] = _information(means, self.densities[~short])
        if not short.any():
            return
        self.totals = None  # so that two are never held
        self.totals = totals = self._totals(fixed + others)
        self.cells = totals.cells[self.units]  # by unit
        np.subtract(others, totals.centres[self.units][codes], self.intercepts, where=short)
        fixed += self.intercepts
        places, trials = totals.nearest(self.cells[codes[short]], fixed[short]), self.trials[short]
        means, slopes, _ = totals.curves
        self.densities[short] = totals.expected(slopes, places)
        # Weights that depend on the total would bias a score, so every residual gets the same one.
        # These are over the mean density, which makes both 1 for a logit.
        self.mean_information, self.mean_variance = (
            trials @ totals.expected(own, places) / (trials @ self.densities[short] + 1e-300)
            for own in (_information(means, slopes), means * (1 - means))
        )
        np.multiply(self.densities, self.mean_information, self.information, where=short)

    def _totals(self, offsets: Floats) -> Totals:
        codes, trials = self.unit.codes, np.rint(self.trials * self.short)
        sizes, successes = (
            np.rint(np.bincount(codes, own, self.unit.count)).astype(np.intp)
            for own in (trials, trials * self.model.rows.y)
        )
        self.units = (np.cumsum(sizes > 0) - 1).clip(0)  # as `totals` numbers them
        order = codes.argsort(kind="stable")
        offsets = offsets[order].repeat(trials[order].astype(np.intp))
        return Totals(self.link, offsets, sizes[sizes > 0], successes[sizes > 0], self.fine)

    def _variances(self) -> Floats:
        """Of the intercepts that are estimated in each row's predictor."""
        total, weighted = np.zeros(len(self.short)), self.weights
        each = 1.0 if (own := counted_trials(self.model.rows)[1]) is None else own
        for levels in self.model.design.absorbed:
            own = level_sums(levels, weighted * each) / level_sums(levels, weighted) ** 2
            own = own.clip(max=MOST_VARIANCE * self.link.typical_sd**2)[levels.codes]
            count = estimated_effects(self.model.likelihood, levels)
            total += own * (~self.short if levels is self.unit else count)
        return total

    def _gaps(self, variances: Floats) -> Floats:
        """The working residuals from the means, less what intercepts of those variances add."""
        gaps = self.fixed + self.intercepts
        totals = self.totals
        curve = None if totals is None else totals.expected(totals.curves[2], slice(None))
        for rows in (slice(first, first + AT_ONCE) for first in range(0, len(gaps), AT_ONCE)):
            means, _, bends = self._uncorrected(rows, gaps[rows])
            if totals and curve is not None:  # the noise of two estimates would multiply
                places = totals.nearest(self.cells[self.unit.codes[rows]], gaps[rows])
                bends = np.where(self.short[rows], curve[places], bends)
            gaps[rows] = self.model.rows.y[rows] - means + variances[rows] * bends / 2
        return np.divide(gaps, self.densities + 1e-12, gaps)

    def _uncorrected(self, rows: Ints | slice, eta: Floats) -> Floats:
        if self.totals is None:
            return self.link.inverse(eta)
        found = self.totals.estimates(self.cells[self.unit.codes[rows]], eta)
        if (rest := ~self.short[rows]).any():
            found[:, rest] = self.link.inverse(eta[rest])
        return found

    @property
    def weights(self) -> Floats:
        given = self.model.rows.weights
        return self.information if given is None else self.information * given

    @cached_property
    def _projection(self) -> Projection:
        return Projection(self.model.design, self.model.options.threads)

    def _over_units(self, values: Floats) -> Floats:
        unit = self.unit
        return (np.bincount(unit.codes, values) / level_sums(unit, self.weights))[unit.codes]

    def spread(self, values: Floats) -> Floats:
        if self.several:
            return self._projection.spread(values, self.weights)
        return self._over_units(values)
