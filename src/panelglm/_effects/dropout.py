"""Sampling weights that make up for units that leave for good, and which reading they get.

The evidence adds up over partitions.
"""

from collections.abc import Iterator
from functools import partial

import numpy as np

from panelglm._design import Floats
from panelglm._effects.pairs import Pairs, Reading
from panelglm._effects.readings import by_heavier, by_later, less_tie
from panelglm._effects.waves import Waves, possible_waves
from panelglm._effects.weight_ties import Tie
from panelglm._effects.weighted_trials import Total, WeightedTrials

LEAVERS_A_GAP = 10  # from which the pattern is that of dropout
MOST_FALLS = 0.4  # of the pairs; noise alone gives a half
CLEAR, EARLIER, OWN = 3.0, "earlier", "own"  # standard errors; and see `_followed`
MOSTLY = 1.5  # a weight for the later row's own outcome alone gives a ratio of 1, or less


def _steps(trials: WeightedTrials, time: Waves) -> Floats:
    """The pairs in which the weight falls, stays and rises, by the first outcome."""
    pairs = Pairs(trials, trials.trials > 0, partial(by_heavier, 0.0))
    steps = np.sign(pairs.differences(trials.logs).round(9))
    order = np.sign(pairs.differences(time.of(trials).astype(float)))
    cells = (3 * order + order * steps + 4).astype(np.intp)
    return np.bincount(cells, minlength=9).reshape(3, 3)[::2].astype(float)


def _seldom_fall(total: Total, time: Waves) -> bool:
    """Whichever outcome came first, since weights that go with a row's own would fall after it."""
    steps = total(_steps, time)
    return bool(np.all(steps[:, 0] < MOST_FALLS * steps.sum(axis=1)) and steps[:, 2].any())


def _products_of_steps(trials: WeightedTrials, time: Waves) -> Floats:
    """From each row to its unit's next, less the waves' means: of the earlier outcome, the change
    in outcome, the unit's mean outcome beyond the two, and the change in log weight. The last
    gives the degrees of freedom.
    """
    codes, waves, y = trials.unit.codes, time.of(trials), trials.rows.y
    order = np.lexsort((trials.logs, y, waves, codes))
    order = order[trials.trials[order] > 0]
    same = np.diff(codes[order]) == 0
    before, after = order[:-1][same], order[1:][same]
    beyond = trials.by_unit(trials.outcomes)[codes[after]] - (y[before] + y[after]) / 2
    table = [y[before], y[after] - y[before], beyond, trials.logs[after] - trials.logs[before]]
    # Where the time is an age, it is a row's place in its unit that tells the survey's wave.
    places = np.arange(len(after)) - codes[after].searchsorted(codes[after])
    cells = np.unique(places * len(time.ranks) + waves[after], return_inverse=True)[1]
    counts = np.bincount(cells)[cells]
    table = [own - np.bincount(cells, own)[cells] / counts for own in table]
    return np.asarray(np.inner(*[[*table, np.sqrt(1 - 1 / counts)]] * 2))


def _followed(total: Total, time: Waves) -> tuple[str | None, float]:
    """The outcome that a weight's change mostly goes with, whatever each wave's are scaled by; and
    the effect of a row's own outcome, apart from that of the kind of unit that has it.
    """
    products = total(_products_of_steps, time)
    inverse = np.linalg.pinv(products[:2, :2])
    slopes = inverse @ products[3, :2]
    noise = max(products[3, 3] - slopes @ products[3, :2], 0) / max(products[4, 4] - 2, 1)
    k = int(np.abs(slopes * [1, MOSTLY]).argmax())
    clear = slopes[k] ** 2 > CLEAR**2 * noise * inverse[k, k] + 1e-18
    _, own, of_unit = np.linalg.pinv(products[:3, :3]) @ products[3, :3]
    return (EARLIER, OWN)[k] if clear else None, own - of_unit / 2


class Dropout:
    """What the columns and factors that could be time show of it."""

    def __init__(self, total: Total) -> None:
        self.total, self.times = total, list(possible_waves(total))

    def chosen_reading(self, columns: int) -> tuple[Reading, Tie | None]:
        """That of dropout, if in some time units start together, few miss a wave, and the weights
        suit it. Else that of independent rows, with the tie that it fits.
        """
        for time in self.times:
            if time.orderly and time.leavers_a_gap > LEAVERS_A_GAP:
                followed, _ = _followed(self.total, time)
                if followed == EARLIER or (not followed and _seldom_fall(self.total, time)):
                    return partial(by_later, time, 0.0), None
        tie = Tie.found(self.total, columns)
        return partial(less_tie, tie), tie

    def rivals(self, tie: Tie) -> Iterator[Reading]:
        """To the reading of independent rows, wherever the weights show signs of dropout."""
        turned = tie.turned(self.total)
        known = [own for own in self.times if own.directed]
        orderly = [own for own in self.times if own.orderly]
        for time in known or orderly + [own.backwards() for own in orderly]:
            followed, own_effect = _followed(self.total, time)
            if followed == EARLIER or (known and (tie.spills or turned)):
                yield partial(by_later, time, own_effect)
        if turned and not known:
            yield partial(less_tie, turned)
        if tie.spills and not known:
            yield from (partial(by_heavier, own) for own in (0.0, tie.own_effect))
