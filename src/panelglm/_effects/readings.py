"""Weights by row do not say how likely a pair of rows was to be seen, so they must be read.

Each reading gives the log of what a pair's product of weights is divided by.
"""

from functools import partial

import numpy as np

from panelglm._design import Floats
from panelglm._effects.dropout import for_dropout
from panelglm._effects.pairs import Pairs, Reading
from panelglm._effects.weight_ties import Tie, Total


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


def chosen_reading(total: Total, columns: int) -> tuple[Reading, Tie | None]:
    """With any tie that it fits."""
    if (reading := for_dropout(total)) is not None:
        return reading, None
    tie = Tie.found(total, columns)
    return partial(less_tie, tie), tie
