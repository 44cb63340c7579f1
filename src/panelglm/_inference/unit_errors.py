"""The variance and the bound on the bias of averages whose short units are taken by their totals.

Both are sums over the units, and need only two digits, so an even sample of them serves.
"""

from collections.abc import Iterator

import numpy as np

from panelglm._design import Floats, Ints
from panelglm._effects.totals import NODES, Kinds, Totals, numbered
from panelglm._families.base import level_sums
from panelglm._formula.derivatives import Rate
from panelglm._inference.intercept_errors import InterceptErrors
from panelglm._inference.populations import TargetPopulation
from panelglm._inference.short_panels import ShortPanel
from panelglm._options import SAMPLING

SAMPLED, FEWEST_SAMPLED = 500, 40  # units in all, and in each group of by=
AT_ONCE = 2**15  # numbers in an array
TOGETHER = 32  # averages whose errors' products are all found
# A bias that swings about zero peaks at 1.4 times its root mean square; 1.96 errors must hold that.
AS_ERROR = 0.75


class UnitSample:
    """A member is a short unit's rows in one group. Those that weigh more are taken more often."""

    def __init__(self, panel: ShortPanel, population: TargetPopulation) -> None:
        self.panel, chosen = panel, population.chosen
        self.groups = self.rows = self.members = self.places = np.zeros(0, np.intp)
        rows = np.flatnonzero(panel.short) if chosen is None else chosen[panel.short[chosen]]
        if panel.totals is None or not len(rows):
            return
        members, count = panel.units[panel.unit.codes[rows]], len(panel.totals.cells)
        if population.groups.codes is None:
            keys, members, _ = numbered(members)
        else:
            members += count * population.groups.codes[rows].astype(np.intp)
            keys, members = np.unique(members, return_inverse=True)
        groups, units = np.divmod(keys, count)
        weights = None if population.weights is None else population.weights[rows]
        taken, chances = _even_sample(panel.totals, groups, units, np.bincount(members, weights))
        self.groups, self.units, self.weights = groups[taken], units[taken], 1 / chances
        numbers = np.full(len(keys), -1)
        numbers[taken] = np.arange(len(taken))
        members = numbers[members]
        # The sampled rows, and the place of each once they are sorted by their members.
        self.rows, members = rows[members >= 0], members[members >= 0]
        self.members, self.places = np.sort(members), members.argsort(kind="stable").argsort()

    def note(
        self, probes: Floats, rows: Ints | slice, eta: Floats, shares: Floats, rate: Rate | None
    ) -> None:
        """In an average's `probes`: the predictor, and the weight of the mean or its derivative."""
        ends = (rows.start, rows.stop) if isinstance(rows, slice) else (rows[0], rows[-1] + 1)
        among = slice(*np.searchsorted(self.rows, ends))
        own, places = self.rows[among], self.places[among]
        taken = own - rows.start if isinstance(rows, slice) else np.searchsorted(rows, own)
        probes[0, places] = eta[taken]
        probes[1 if rate is None else 2, places] = (shares if rate is None else shares * rate)[
            taken
        ]

    def errors(self, group: int, probes: Floats, mixture: Floats) -> Floats:
        """Of each mixture of the averages that have those `probes`: the variance, the bound, and
        the sum of the members' standard deviations over their intercepts.
        """
        found = np.zeros((3, len(mixture)))
        size = len(mixture) if len(probes) <= TOGETHER else TOGETHER // 2
        for some in (slice(first, first + size) for first in range(0, len(mixture), size or 1)):
            if len(used := np.flatnonzero(mixture[some].any(axis=0))):
                weights = mixture[some, used]
                for members, kinds in self._runs(group, max(len(used) * NODES, weights.size)):
                    targets = self._targets(members, probes, used)
                    found[:, some] += self._errors(members, kinds, targets, weights)
        return found

    def _runs(self, group: int, numbers: int) -> Iterator[tuple[slice, Kinds]]:
        """Of the group's members that have one length, each of which takes that many `numbers`."""
        totals, (first, end) = self.panel.totals, np.searchsorted(self.groups, [group, group + 1])
        if totals is None or first == end:
            return
        kinds = totals.kinds[self.units[first:end]]
        starts = first + np.searchsorted(kinds, [own.first for own in totals.lengths])
        for own, start, stop in zip(totals.lengths, starts, [*starts[1:], end], strict=True):
            step = max(AT_ONCE // max(numbers, own.solver[0].size), 1)
            yield from ((slice(k, min(k + step, stop)), own) for k in range(start, stop, step))

    def _targets(self, members: slice, probes: Floats, used: Ints) -> Floats:
        """Members by averages by intercepts: what each would add to each at that intercept."""
        totals, count = self.panel.totals, (members.stop - members.start) * len(used)
        assert totals is not None
        rows = slice(*np.searchsorted(self.members, [members.start, members.stop]))
        eta, *weights = np.nan_to_num(probes[used, :, rows]).swapaxes(0, 1)
        below, t = totals.located(eta)
        pairs = (self.members[rows] - members.start) * len(used) + np.arange(len(used))[:, None]
        places = np.add.outer([0, 1], below + NODES * pairs).ravel()
        found = np.zeros((count, len(totals.intercepts)))
        for own, curve in zip(weights, totals.curves[:2], strict=True):
            if own.any():
                sums = np.bincount(places, np.append(own * (1 - t), own * t), count * NODES)
                found += sums.reshape(count, NODES) @ curve.T
        return found.reshape(-1, len(used), len(totals.intercepts))

    def _errors(self, members: slice, kinds: Kinds, targets: Floats, mixture: Floats) -> Floats:
        """Each member's are averaged over its intercept, given its total."""
        totals, units = self.panel.totals, self.units[members]
        assert totals is not None
        own, posteriors = totals.kinds[units] - kinds.first, totals.posteriors[totals.cells[units]]
        chances, posteriors = kinds.chances[own], posteriors[:, None]
        estimates = targets @ kinds.solver[own].swapaxes(1, 2)
        means = estimates @ chances.swapaxes(1, 2)

        def squares(values: Floats, weights: Floats) -> Floats:
            products = (values * weights) @ values.swapaxes(1, 2)
            return np.einsum("mqk,qk->mq", mixture @ products, mixture)

        variances = squares(estimates, posteriors @ chances) - squares(means, posteriors)
        biases = np.sqrt(squares(means - targets, posteriors).clip(0))
        spreads = squares(targets - (targets * posteriors).sum(2, keepdims=True), posteriors)
        return self.weights[members] @ np.array([variances.clip(0), biases, spreads.clip(0) ** 0.5])


def _even_sample(
    totals: Totals, groups: Ints, units: Ints, sizes: np.ndarray
) -> tuple[Ints, Floats]:
    """Members in order of group and cell, and the chance with which each was taken."""
    counts = np.bincount(groups)
    wanted = max(SAMPLED / np.count_nonzero(counts), FEWEST_SAMPLED)
    chances = (wanted * sizes / np.bincount(groups, sizes)[groups]).clip(max=1.0)
    chances[counts[groups] <= wanted] = 1.0
    # The rows' own order does not affect this one, and it keeps like units together.
    within = np.arctan(totals.centres[units] - totals.centres.mean()) / 4
    order = np.argsort(groups * len(totals.posteriors) + totals.cells[units] + within)
    taken = order[np.diff(np.floor(np.cumsum(chances[order]) + 0.4999), prepend=0) > 0]
    return taken, chances[taken]


class ShortPanelErrors(InterceptErrors):
    """The delta method serves all but the short units' own intercepts."""

    def __init__(self, sample: UnitSample, of_means: bool) -> None:
        super().__init__(sample.panel.fitted, of_means)
        self.sample, self.panel = sample, sample.panel
        vars(self)["intercepts"] = sample.panel

    def noisy(self, spreads: Floats) -> Floats:
        unit, weights = self.panel.unit, self.panel.weights * self.panel.short
        for own in spreads:
            means = np.bincount(unit.codes, own * weights, unit.count) / level_sums(unit, weights)
            own -= means[unit.codes] * self.panel.short
        return spreads

    def _of_slopes(self, gradient: Floats, moves: Floats, mixture: Floats) -> Floats:
        """As `variances` where no intercept is estimated, which needs only sums by unit."""
        unit = self.panel.unit
        sums = np.array([np.bincount(unit.codes, np.nan_to_num(own)) for own in moves])
        sums = sums / level_sums(unit, self.panel.weights)
        for j, own in enumerate(self.panel.moves()):
            gradient[:, j] -= mixture @ (sums @ np.bincount(unit.codes, own))
        return self.estimates.covariance.variances(gradient)

    def squared(
        self, gradient: Floats, moves: Floats, mixture: Floats, group: int, probes: Floats | None
    ) -> Floats:
        """The mean squared error, with the bias at its bound."""
        assert probes is not None
        panel, covariance = self.panel, self.estimates.covariance
        estimated = panel.several or not panel.short.all()
        variances = (self.variances if estimated else self._of_slopes)(gradient, moves, mixture)
        if panel.inefficiency != 1:
            variances += (panel.inefficiency - 1) * covariance.variances(gradient)
        own, bound, spread = self.sample.errors(group, probes, mixture)
        bound *= AS_ERROR * (1 + 2 * self._relative_error()) ** 2
        own += (panel.intercepts_doubt * spread) ** 2
        return variances + own + bound**2

    def _relative_error(self) -> float:
        """Of the slopes. Those that are too small by chance would understate the bound."""
        solution, model = self.fitted.solution, self.panel.model
        assert solution is not None
        size = float(solution.params @ solution.information @ solution.params)
        size /= model.unit if model.rows.weight_type == SAMPLING else 1.0
        return float(max(size, 4.0) ** -0.5)
