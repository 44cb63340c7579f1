"""How a row's sampling weight goes with its outcome and its predictors together.

Only such a tie changes a unit's mean weight when two of its outcomes are swapped. It is found by
regressing the log weights within units; docs/derivations.md has the mathematics.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import chdtri, ndtri

from panelglm._design import Floats, Ints
from panelglm._effects.weighted_trials import Total, UnitRun, WeightedTrials

MOST_COLUMNS = 1000  # that are searched
MOST_CURVES = 30  # knots over all the columns; and products of two
WIDER = 1.5  # the knots are the quantiles of a normal with this standard deviation
FARTHEST = 4.0  # standard deviations, beyond which a column moves the tie no more
BY_CHANCE = 1e-3  # that a tie shows where there is none
LEAST_PART, MISSED = 0.05, 5e-4  # of what the tie and all the terms explain; less may be misfit
TURNED = 3.0  # standard errors
UNFITTED = 4  # times the variance that the terms show
RIDGE = 0.1  # as if the terms were known to explain at most the whole variance


def _log_sums(trials: WeightedTrials) -> Floats:
    return np.array([trials.sizes @ trials.mean_logs, trials.sizes.sum()])


def _worth(trials: WeightedTrials, centre: float) -> Floats:
    """By unit. It counts in the regression about as in the slopes, where a rare heavy row has more
    say than a geometric mean would give it. The plain mean would follow noise in the weights.
    """
    return trials.by_unit(np.exp((trials.logs[trials.owners] - centre) / 2)) ** 2


def _lines(block: UnitRun) -> Floats:
    """The columns, and then the same within units."""
    x = block.columns[:MOST_COLUMNS]
    return np.vstack([x, block.within(x)])


def _sums(trials: WeightedTrials, centre: float, columns: int) -> Floats:
    """After the weights' own, those of the `_lines` and the outcome, and then of their sizes."""
    worth, df, sums = _worth(trials, centre), (trials.sizes - 1).clip(0), np.zeros(4 * columns + 2)
    for block in trials.blocks(len(sums)):
        table = np.vstack([_lines(block), block.outcomes])
        sums += np.vstack([table, np.abs(table)]) @ (block.counts * worth[block.units])
    return np.array([worth @ df, worth**2 @ df, worth @ trials.sizes, *sums])


def _products(trials: WeightedTrials, centre: float, means: Floats, sizes: Floats) -> Floats:
    worth, total = _worth(trials, centre), np.zeros((len(means), len(means)))
    for block in trials.blocks(len(means)):
        table = (np.vstack([_lines(block), block.outcomes]) - means[:, None]) / sizes[:, None]
        table *= np.sqrt(block.counts * worth[block.units])
        total += table @ table.T
    return total


class Terms(NamedTuple):
    """Of the regression: the columns within units times their unit's mean surprise, which show a
    spill; and then functions of the columns, alone and times the row's own outcome's surprise.
    """

    means: Floats  # of the `_lines`, and then the outcome's
    scales: Floats
    slopes: Floats  # of the outcome's chance
    knots: Floats  # in each column

    @property
    def columns(self) -> int:
        return len(self.scales) // 2

    @property
    def pairs(self) -> tuple[np.ndarray, ...]:
        few = self.columns * (self.columns - 1) // 2 <= MOST_CURVES
        return np.triu_indices(self.columns * few, 1)

    @property
    def untied(self) -> int:
        """How many come first, and do not change their unit's mean when outcomes are swapped."""
        return self.columns * (3 + len(self.knots)) + len(self.pairs[0]) + 1

    @property
    def size(self) -> int:
        return 2 * self.untied - 1 - self.columns

    def of(self, block: UnitRun) -> Floats:
        lines = (_lines(block) - self.means[:-1, None]) * self.scales[:, None]
        x, pairs = lines.clip(-FARTHEST, FARTHEST, lines)[: self.columns], self.pairs
        bends, ends = (np.abs(x - knot) for knot in self.knots), x.clip(-0.7, 0.7) / 0.7
        alone = np.vstack([x, *bends, ends[pairs[0]] * ends[pairs[1]], lines[self.columns :]])
        # The outcome itself would stand in for any function of the columns that these lack.
        surprise = block.outcomes - (self.means[-1] + self.slopes @ lines).clip(0, 1)
        trends = lines[self.columns :] * (surprise - block.within(surprise[None]))
        return np.vstack([trends, alone, surprise, alone * surprise])


def _products_within(trials: WeightedTrials, centre: float, terms: Terms) -> Floats:
    """Of the terms and then the log weights."""
    worth, total = _worth(trials, centre), np.zeros((terms.size + 1,) * 2)
    for block in trials.blocks(terms.size):
        table = block.within(np.vstack([terms.of(block), block.logs]))
        table *= np.sqrt(block.counts * worth[block.units])
        total += table @ table.T
    return total


def _inverse(products: Floats, ridge: float = 0.0) -> Floats:
    """In the directions that the terms span."""
    values, axes = np.linalg.eigh(products)
    kept = values > 1e-9 * values.max(initial=0)
    return np.asarray(axes[:, kept] / (values[kept] + ridge) @ axes[:, kept].T)


def _explained(products: Floats, terms: slice) -> tuple[float, int]:
    """Of the last column's squares, by those; and their rank."""
    own, along = products[terms, terms], products[-1, terms]
    inverse = _inverse(own)
    return float(along @ inverse @ along), round(np.sum(inverse * own))


def _terms(total: Total, centre: float, moments: Floats, weight: float, count: float) -> Terms:
    means, sizes = moments.reshape(2, -1)
    sizes = np.append(sizes[:-1].clip(1e-300), 1)  # so that no square overflows
    covariances = total(_products, centre, means, sizes) / weight
    scales = 1 / np.sqrt(np.where((own := covariances.diagonal()[:-1]) > 0, own, np.inf))
    inverse = _inverse(covariances[:-1, :-1] * scales * scales[:, None], 1e-3)
    knots = min(int(count**0.25), 2 * MOST_CURVES // max(len(scales), 1))
    places = WIDER * ndtri(np.arange(1, knots + 1) / (knots + 1))
    return Terms(means, scales / sizes[:-1], inverse @ (covariances[-1, :-1] * scales), places)


def _products_between(trials: WeightedTrials, tie: "Tie") -> Floats:
    """Of the units' mean tie, ones, trials, mean outcome and mean log weight; and the same with
    each unit's worth squared, as its pairs' weights are before they are divided.
    """
    controls = np.ones(len(trials.sizes)), trials.sizes, trials.by_unit(trials.outcomes)
    table = np.array([tie.by_unit(trials), *controls, trials.mean_logs - tie.centre])
    counts = _worth(trials, tie.centre) * (trials.sizes > 1)
    return np.array([table * own @ table.T for own in (counts, counts**2)])


class Tie(NamedTuple):
    """In all the data."""

    centre: float  # of the log weights
    shows: bool  # beyond chance and misfit
    relative: bool  # to the unit's mean columns, as one to time is
    spills: bool  # onto the unit's other rows, as under dropout
    own_effect: float  # of a row's success on its log weight
    unfitted: float  # their variance within units that a tie of another form may have
    terms: Terms
    coefficients: Floats
    inverse: Floats  # of the terms' products

    @classmethod
    def found(cls, total: Total, columns: int) -> "Tie":
        centre, searched = np.divide(*total(_log_sums)), min(columns, MOST_COLUMNS)
        df, squares, weight, *sums = total(_sums, centre, searched)
        count = df**2 / squares  # so many evenly weighted differences would tell as much
        terms = _terms(total, centre, np.divide(sums, weight), weight, count)
        products = total(_products_within, centre, terms) / df
        first, size = terms.columns, terms.size
        spans = (first, terms.untied), (first, size - first), (first, size), (0, size)
        # Without the tie; without its part within units; with all of it; and with the spill.
        explained, ranks = np.transpose([_explained(products, slice(*own)) for own in spans])
        whole, rank = explained[2], ranks[2]
        left = variance = products[-1, -1] + 1e-300
        if count > 2 * rank:
            left = min(max(variance - whole, 0) / (1 - rank / count), variance)
        gains, more = (own[[2, 2, 3]] - own[:3] for own in (explained, ranks))
        shown, within, spill = gains - left * chdtri(more.clip(1), BY_CHANCE) / count
        unfitted = left if searched < columns else np.clip(UNFITTED * shown, 0, left)
        relative, spills = np.array([within, spill]) > max(LEAST_PART * shown, MISSED * whole)
        # A spill would pass for a tie. Short units hardly tell them apart, so it must show first.
        fitted, inverse = slice(0 if spills else first, size), np.zeros((size, size))
        ridge = RIDGE * rank / count * left / variance
        inverse[fitted, fitted] = _inverse(products[fitted, fitted], ridge)
        untied = slice(fitted.start, terms.untied)
        effect = _inverse(products[untied, untied])[-1] @ products[-1, untied]
        signs = shown > MISSED * whole, relative, spills
        coefficients = inverse @ products[-1, :-1]
        return cls(centre, *signs, effect, unfitted, terms, coefficients, inverse / df)

    def by_unit(self, trials: WeightedTrials) -> Floats:
        """What it adds to each unit's mean log weight."""
        added, first = np.empty(len(trials.units)), self.terms.untied
        for block in trials.blocks(self.terms.size):
            added[block.entries] = self.coefficients[first:] @ self.terms.of(block)[first:]
        return trials.by_unit(added)

    def turned(self, total: Total) -> "Tie | None":
        """As the units' mean weights show it, if that is the other way round. An outcome that
        raises the later rows' weights lowers its own row's against them, but raises their mean.
        """
        if not self.shows:
            return None
        products, squared = total(_products_between, self)
        inverse, along = np.linalg.pinv(products[:-1, :-1]), products[-1, :-1]
        slope, units = inverse[0] @ along, products[1, 1] + 1e-300
        noise = (products[-1, -1] - along @ inverse @ along) / units
        error = np.sqrt(max(noise * inverse[0] @ squared[:-1, :-1] @ inverse[0], 0))
        # The noisier slope undoes the loss of pairs, which turns a tie in the heavy units alone.
        undone = np.linalg.pinv(squared[:-1, :-1])[0] @ squared[-1, :-1]
        # A true tie has a slope of 1, and one that showed by chance has 0.
        clear = slope < min(-0.5, 1 - TURNED * error) and undone < 0.5
        if not (clear or (self.relative and slope < 0)):
            return None
        # Dropout gives from -1 to one less the trials. More is from how the units were drawn.
        slope = max(min(slope, -1), 1 - products[1, 2] / units)
        return self._replace(coefficients=slope * self.coefficients)

    def loadings(self, trials: WeightedTrials, scores: Floats) -> Floats:
        """How the regression's own scores move the sum of these, which are by unit."""
        first, count = self.terms.untied, self.terms.size
        slopes = np.zeros((count - first, scores.shape[1]))
        for block in trials.blocks(count):
            slopes += self.terms.of(block)[first:] * block.shares @ scores[block.units]
        return self.inverse[:, first:] @ slopes

    def add_errors(self, trials: WeightedTrials, loadings: Floats, to: Floats, codes: Ints) -> None:
        """To some scores, what each row adds through the coefficients. Rows have those `codes`."""
        worth = _worth(trials, self.centre)
        combinations = np.vstack([loadings.T, self.coefficients])
        for block in trials.blocks(self.terms.size):
            table = combinations @ self.terms.of(block)
            table[-1] = block.logs - table[-1]
            table = block.within(table)
            residuals = table[-1] * block.counts * worth[block.units]
            np.add.at(to, codes[trials.owners[block.entries]], (table[:-1] * residuals).T)
