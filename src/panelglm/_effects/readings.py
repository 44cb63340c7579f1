"""Weights by row do not say how likely a pair of rows was to be seen, so they must be read.

Each reading gives the log of what a pair's product of weights is divided by.
"""

import numpy as np

from panelglm._design import Floats
from panelglm._effects.pairs import Pairs
from panelglm._effects.waves import Waves
from panelglm._effects.weight_ties import Tie


def less_tie(tie: Tie, pairs: Pairs) -> Floats:
    """Rows are lost independently. It is the unit's trials times their mean weight."""
    trials = pairs.trials
    logs = np.log(trials.sizes.clip(1)) + trials.mean_logs - tie.by_unit(trials)
    return np.asarray(logs[pairs.owners])


def from_others(centre: float, pairs: Pairs) -> Floats:
    """The same under a tie of any form, but a unit of two trials counts by its weight squared."""
    trials, owners = pairs.trials, pairs.owners
    sizes, logs = trials.sizes[owners], trials.logs - centre
    rest = sizes * (trials.mean_logs[owners] - centre) - logs[pairs.won] - logs[pairs.lost]
    return np.asarray(np.log(sizes) + centre + rest / (sizes - 2).clip(1))


def _shared_logs(own_effect: float, pairs: Pairs) -> Floats:
    """Of the successes and the failures, less what a row's own success adds to its weight alone."""
    return np.array([pairs.trials.logs[pairs.won] - own_effect, pairs.trials.logs[pairs.lost]])


def by_later(time: Waves, own_effect: float, pairs: Pairs) -> Floats:
    """Units leave for good, so a pair is seen if its later row is, and shares that row's weight."""
    waves, firsts = time.of(pairs.trials), np.full(pairs.unit.count, len(time.ranks))
    np.minimum.at(firsts, pairs.trials.units, waves[pairs.trials.owners])
    waves = waves.take([pairs.won, pairs.lost]) - firsts[pairs.owners]
    earlier = np.where(np.less(*waves), *_shared_logs(own_effect, pairs))
    return np.asarray(earlier + np.log(waves.max(axis=0) + 1))


def by_heavier(own_effect: float, pairs: Pairs) -> Floats:
    """The same, where only the weights tell which is later."""
    return np.asarray(_shared_logs(own_effect, pairs).min(axis=0))
