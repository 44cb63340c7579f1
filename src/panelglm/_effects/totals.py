"""Estimates of a binary row's mean from its unit's total, with little bias at any intercept.

A unit of T trials has T + 1 totals, and an estimate for each. They are chosen so that their
expectation, as a function of the intercept, comes near the mean. docs/derivations.md has the
mathematics. A predictor here is measured from its unit's centre, and an intercept is that centre's.
"""

from typing import NamedTuple

import numpy as np

from panelglm._design import Floats, Ints
from panelglm._families.links import Link

# These are in log odds, and so are multiplied by a link's `typical_sd`.
INTERCEPTS = 6 * np.sinh(np.linspace(-2.4, 2.4, 73))  # 0.4 apart in the middle
STEP, NODES = 0.3, 181  # of the tables, over the predictor
FARTHEST = 18.0  # from its unit's median, beyond which a row's outcome is as good as certain
WIDE = 2.0  # the scale of the logistic distribution from which that of the intercepts starts

EM_STEPS, KEPT_WIDE = 8, 0.1
MOST_ESTIMATES = 1200  # one for each total of each kind; more units than that share their kinds
MOST_UNLIKE = 0.05  # of `Totals.unlike`, from which kinds bias an average; steep slopes bring that
MOST_ALONE = 60_000  # estimates, where each unit is then its own kind


class Kinds(NamedTuple):
    """Of the units of one length. A kind's units have nearly the same predictors."""

    first: int  # the number of the first kind
    chances: Floats  # kinds by intercepts by totals
    solver: Floats  # kinds by totals by intercepts: from a target to its estimates


class Totals:
    """`offsets` are by trial, unit after unit; `sizes` and `successes` are by unit.

    A cell is a kind of unit with one total. Slopes feel the differences within a kind more than
    averages do, and need `fine` ones. `unlike` is their mean square, in log odds.
    """

    def __init__(
        self, link: Link, offsets: Floats, sizes: Ints, successes: Ints, fine: bool = False
    ) -> None:
        scale = link.typical_sd
        self.link, self.intercepts, self.step = link, scale * INTERCEPTS, scale * STEP
        self.nodes = self.step * (np.arange(NODES) - NODES // 2)
        self.centres, self.kinds = np.empty(len(sizes)), np.empty(len(sizes), np.intp)
        self.patterns = self._patterns(offsets, sizes, fine)
        chances = list(map(self._chances, self.patterns))
        firsts = np.cumsum([0, *map(len, chances)])
        width = int(sizes.max()) + 1
        keys, self.cells, counts = numbered(self.kinds * width + successes)
        kinds, totals = np.divmod(keys, width)
        ends = np.searchsorted(kinds, firsts)
        cells = [
            (kinds[a:b] - first, totals[a:b])
            for first, a, b in zip(firsts, ends, ends[1:], strict=False)
        ]
        seen = np.vstack([own[k, :, s] for own, (k, s) in zip(chances, cells, strict=True)])
        prior = _distribution(seen := seen + 1e-200, counts)
        self.posteriors = seen * prior / (seen @ prior)[:, None]
        self.lengths = [
            Kinds(first, own, _solver(own, prior, 1 / len(sizes)))
            for first, own in zip(firsts, chances, strict=False)
        ]
        signed = np.vstack([own.solver[at] for own, at in zip(self.lengths, cells, strict=True)])
        self.present, self.counts, self.signed = cells, counts, signed
        self.curves = link.inverse(self.intercepts[:, None] + self.nodes)
        self.table = (signed @ self.curves[:2]).reshape(2, -1)

    def _patterns(self, offsets: Floats, sizes: Ints, fine: bool) -> list[Floats]:
        """For each length, its kinds' sorted predictors. It fills in `centres` and `kinds`."""
        starts, scale, found = np.cumsum(sizes) - sizes, self.link.typical_sd, []
        variances, thirds, fourths = np.empty((3, len(sizes)))
        for size in np.flatnonzero(np.bincount(sizes)):
            units = np.flatnonzero(sizes == size)
            own = np.sort(offsets[starts[units, None] + np.arange(size)]).T.copy()
            median = (own[size // 2] + own[(size - 1) // 2]) / 2
            np.clip(own, median - scale * FARTHEST, median + scale * FARTHEST, out=own)
            self.centres[units] = centres = own.mean(axis=0)
            own -= centres
            squares = own * own
            variances[units] = squares.mean(axis=0)
            thirds[units] = np.einsum("tu,tu->u", squares, own) / size
            fourths[units] = np.einsum("tu,tu->u", squares, squares) / size
            found.append((units, own))
        features, most = [variances**0.5, thirds / (variances + 1e-9) / 4], MOST_ESTIMATES
        if fine:
            features.append(2 * (fourths**0.25 - features[0]))
            most = min(2 * most + len(sizes) // 4, 6 * most)
        self.kinds[:] = _alike(sizes, np.arcsinh(np.divide(features, scale)), most)
        patterns = self._means(found, variances)
        if self.unlike > MOST_UNLIKE and not fine and (sizes + 1).sum() <= MOST_ALONE:
            self.kinds[np.lexsort((thirds, variances, sizes))] = np.arange(len(sizes))
            patterns = self._means(found, variances)
        return patterns

    def _means(self, found: list[tuple[Ints, Floats]], variances: Floats) -> list[Floats]:
        """Of each kind's predictors. It fills in `unlike`."""
        patterns, squares = [], 0.0
        for units, own in found:
            kinds = self.kinds[units] - self.kinds[units].min()
            counts = np.bincount(kinds)
            means = np.array([np.bincount(kinds, row) for row in own]) / counts
            # Averaging narrows a pattern, and its variance is what moves the totals most.
            wanted, left = np.bincount(kinds, variances[units]) / counts, (means**2).mean(axis=0)
            patterns.append(means * np.sqrt(wanted / (left + 1e-300)))
            squares += float(counts @ (wanted - left))
        self.unlike = squares / len(variances) / self.link.typical_sd**2
        return patterns

    @property
    def doubt(self) -> float:
        """From simulations: the bias that kinds leave in a unit's estimate, over its spread."""
        return min(4 * self.unlike, 0.8) * self.unlike * (self.unlike > MOST_UNLIKE)

    def _chances(self, pattern: Floats) -> Floats:
        """Of each total, by adding the trials one at a time."""
        chances = np.zeros((len(pattern) + 1, pattern.shape[1], len(self.intercepts)))
        chances[0] = 1.0
        for t, own in enumerate(pattern, 1):
            moved = chances[:t] * self.link.inverse(own[:, None] + self.intercepts)[0]
            chances[:t] -= moved
            chances[1 : t + 1] += moved
        return np.moveaxis(chances, 0, -1).copy()

    def steepness(self) -> float:
        """The slope of the residuals along the predictors, over that of the posterior densities.

        A posterior mean spreads a unit's weight over more rows than any one intercept does.
        """
        true, assumed, first = 1e-12, 1e-12, 0
        for pattern, (kinds, _) in zip(self.patterns, self.present, strict=True):
            own, first = slice(first, first + len(kinds)), first + len(kinds)
            densities = self.link.inverse(pattern[:, :, None] + self.intercepts)[1]
            sums = np.array([(densities * pattern[:, :, None] ** k).sum(axis=0) for k in range(3)])
            sums = sums[:, kinds]
            true += float(self.counts[own] @ (_scatter(sums) * self.signed[own]).sum(axis=1))
            assumed += float(self.counts[own] @ _scatter((sums * self.posteriors[own]).sum(axis=2)))
        return true / assumed

    def located(self, predictors: Floats) -> tuple[Ints, Floats]:
        """The node below each, and how far it lies towards the next."""
        places = np.clip(predictors / self.step + NODES // 2, 0, NODES - 1.000001)
        below = np.nan_to_num(places).astype(np.intp)
        return below, places - below

    def estimates(self, cells: Ints, predictors: Floats) -> Floats:
        """Of each row's mean and its first two derivatives, by cubic interpolation."""
        below, t = self.located(predictors)
        below += cells * NODES
        (value, slope), (rise, last) = (self.table.take(below + k, axis=1) for k in (0, 1))
        secant = (rise - value) / self.step
        cubic = (slope + last - 2 * secant) * t
        square = 3 * secant - 2 * slope - last
        return np.array(
            [
                value + self.step * t * (slope + t * (square + cubic)),
                slope + t * (2 * square + 3 * cubic),
                (square + 3 * cubic) * (2 / self.step),
            ]
        )

    def nearest(self, cells: Ints, predictors: Floats) -> Ints:
        """Each row's place in a table of cells by nodes."""
        places = np.nan_to_num(predictors / self.step + NODES / 2, copy=False)
        return places.clip(0, NODES - 1, places).astype(np.intp) + cells * NODES

    def expected(self, curve: Floats, places: Ints | slice) -> Floats:
        """At those places, the posterior mean of a curve that is by intercepts by nodes."""
        return (self.posteriors @ curve).ravel()[places]


def numbered(keys: Ints) -> tuple[Ints, Ints, Ints]:
    """As `np.unique` with the inverse and the counts, without sorting."""
    counts = np.bincount(keys)
    present = np.flatnonzero(counts)
    return present, (np.cumsum(counts > 0) - 1)[keys], counts[present]


def _scatter(sums: Floats) -> Floats:
    """The weighted sum of squares about the mean, from the sums of the first three powers."""
    return sums[2] - sums[1] ** 2 / (sums[0] + 1e-300)


def _alike(sizes: Ints, features: Floats, most: int) -> Ints:
    """Each unit's kind, in order of length: the finest bins that take at `most` these estimates."""
    width, ranks = 0.03, numbered(sizes)[1]
    while True:
        kinds = ranks
        for bins in np.rint(features / width).astype(np.intp):
            bins -= bins.min()
            _, kinds, counts = numbered(kinds * (bins.max() + 1) + bins)
        if (np.bincount(kinds, sizes + 1) / counts).sum() <= most or width > 0.3:
            return kinds
        width *= 1.5


def _distribution(likelihoods: Floats, counts: Ints) -> Floats:
    """Roughly that of the intercepts. It only says where a small bias matters most."""
    wide = np.gradient(INTERCEPTS) / np.cosh(INTERCEPTS / (2 * WIDE)) ** 2
    prior = wide = wide / wide.sum()
    for _ in range(EM_STEPS):
        prior = prior * (counts / (likelihoods @ prior) @ likelihoods) / counts.sum()
    return (1 - KEPT_WIDE) * prior + KEPT_WIDE * wide


def _solver(chances: Floats, prior: Floats, share: float) -> Floats:
    """The estimates minimise their squared bias plus `share` of their variance, over the prior."""
    weighted = chances.swapaxes(1, 2) * prior
    products = (1 - share) * weighted @ chances
    np.einsum("kss->ks", products)[:] += share * weighted.sum(axis=2) + 1e-100
    return np.asarray(np.linalg.solve(products, weighted), float)
