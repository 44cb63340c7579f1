"""Sampling weights that make up for units that leave for good: their readings, and the evidence.

The evidence adds up over partitions.
"""

from collections.abc import Iterator
from functools import partial

import numpy as np

from panelglm._design import Design, Floats, Ints, Mask, Matrix
from panelglm._dummies import Unwritten
from panelglm._effects.pairs import Pairs, Reading
from panelglm._effects.weight_ties import Total
from panelglm._effects.weighted_trials import WeightedTrials

# Units that leave early: their least share, and how many there are for each that misses a wave.
FEWEST_LEAVERS, LEAVERS_A_GAP, LEAVERS_WHEN_SUSPECT = 0.02, 10, 1
MOST_FALLS, FALLS_WHEN_STEADY = 0.4, 0.15  # shares of the pairs; noise alone gives a half
MOST_AGES = 120  # a time may have so many more values than a unit has rows, as an age does
ORDERLY = 0.8  # the share of the units whose waves must be close together
CLEAR, EARLIER, OWN = 3.0, "earlier", "own"  # standard errors; and see `_followed`


def by_later(time: int, pairs: Pairs) -> Floats:
    """Units leave for good, so a pair is seen if its later row is, and shares that row's weight."""
    waves, ends = _waves(_times(pairs.trials)[time]), np.array([pairs.won, pairs.lost])
    earlier = np.where(np.less(*waves[ends]), *ends)
    return np.asarray(pairs.trials.logs[earlier] + np.log(waves[ends].max(axis=0) + 1))


def by_heavier(pairs: Pairs) -> Floats:
    """The same, where only the weights tell which is later."""
    return np.minimum(pairs.trials.logs[pairs.won], pairs.trials.logs[pairs.lost])


def _times(trials: WeightedTrials) -> list[np.ndarray]:
    """The factors and columns that could be time."""
    design = trials.rows.design
    factors = (own for own in (design.periods, *design.absorbed) if own is not trials.unit)
    # What is constant in units keeps the place of codes, which another partition may write out.
    columns = (trials.unit.codes if isinstance(own, Unwritten) else own for own in trials.columns)
    return [*(own.codes for own in factors if own is not None), *columns, *_levels(design)]


def _levels(design: Design) -> Iterator[Floats]:
    """Of each factor among the terms: the place of the row's dummy, or zero at the reference."""
    main = design.main
    for label, span in main.terms.items():
        if label in main.factors and len(span) > 1:
            dummies = Matrix((), tuple(main.columns[j] for j in span), False, {})
            yield dummies.linear(np.arange(1.0, len(span) + 1), design.rows)


def _waves(times: np.ndarray) -> Ints:
    return np.unique(times, return_inverse=True)[1]


def _patterns(trials: WeightedTrials) -> Floats:
    """For each of the `_times`, the units: all; those that leave early; those that start late or
    miss a wave; and those whose waves are at least close together.
    """
    codes = trials.unit.codes
    sizes = np.bincount(codes)
    counts = np.tile([len(sizes), 0.0, len(sizes), 0.0], (len(times := _times(trials)), 1))
    longest = np.flatnonzero(codes == sizes.argmax())
    for own, time in zip(counts, times, strict=True):
        too_few = 2 * len(np.unique(time[longest])) <= len(longest)
        if too_few or len(np.unique(time[:1000])) > len(longest) + MOST_AGES:
            continue  # which saves sorting it all
        waves = _waves(time)
        means = np.bincount(codes, waves) / sizes
        variances, even = np.bincount(codes, waves**2) / sizes - means**2, (sizes**2 - 1) / 12
        whole = np.isclose(means, (sizes - 1) / 2) & np.isclose(variances, even)
        close = (variances > even - 1e-6) & (variances < 3 * even + 1e-6)
        own[1:] = np.sum(whole & (sizes <= waves.max())), np.sum(~whole), close.sum()
    return counts


def _steps(trials: WeightedTrials) -> Floats:
    """The pairs in which the weight falls, stays and rises: by time, and by the first outcome."""
    pairs = Pairs(trials, trials.trials > 0, by_heavier)
    steps = np.sign(pairs.differences(trials.logs).round(9))
    orders = (np.sign(pairs.differences(own)) for own in _times(trials))
    cells = ((3 * own + own * steps + 4).astype(np.intp) for own in orders)
    return np.reshape([np.bincount(own, minlength=9) for own in cells], (-1, 3, 3))[:, ::2] * 1.0


def _seldom_fall(steps: Floats, most: float) -> Mask:
    """Whichever outcome came first, since weights that go with a row's own would fall after it."""
    return np.all(steps[..., 0] < most * steps.sum(axis=-1), axis=-1) & steps[..., 2].any(axis=-1)


def _products_of_steps(trials: WeightedTrials, time: int) -> Floats:
    """From each row to its unit's next, less the waves' means: of the earlier outcome, the change
    in outcome, and that in the log weight. Then come ones.
    """
    codes, waves, y = trials.unit.codes, _waves(_times(trials)[time]), trials.rows.y
    order = np.lexsort((trials.logs, y, waves, codes))
    same = np.diff(codes[order]) == 0
    before, after = order[:-1][same], order[1:][same]
    table = [y[before], y[after] - y[before], trials.logs[after] - trials.logs[before]]
    counts = np.bincount(waves := waves[after]).clip(1)
    table = [own - (np.bincount(waves, own) / counts)[waves] for own in table]
    return np.asarray(np.inner(*[[*table, np.ones(len(waves))]] * 2))


def _followed(total: Total, time: int) -> str | None:
    """The outcome that a weight's change mostly goes with, whatever each wave's are scaled by."""
    products = total(_products_of_steps, time)
    inverse = np.linalg.pinv(products[:2, :2])
    slopes = inverse @ products[2, :2]
    noise = max(products[2, 2] - slopes @ products[2, :2], 0) / max(products[3, 3] - 2, 1)
    k = int(np.abs(slopes).argmax())
    clear = slopes[k] ** 2 > CLEAR**2 * noise * inverse[k, k] + 1e-18
    return (EARLIER, OWN)[k] if clear else None


def for_dropout(total: Total, leavers_a_gap: int = LEAVERS_A_GAP) -> Reading | None:
    """If some time shows it: units start together, and few miss a wave."""
    units, leavers, gaps, _ = total(_patterns).T
    fitting = (leavers > FEWEST_LEAVERS * units) & (leavers > leavers_a_gap * (gaps + 1))
    for time in np.flatnonzero(fitting).tolist():
        followed = _followed(total, time)
        if followed == EARLIER or (not followed and _seldom_fall(total(_steps), MOST_FALLS)[time]):
            return partial(by_later, time)
    return None


def suspected_dropout(total: Total) -> Reading | None:
    """Weights rise steadily in a column, which may run either way; or they follow the earlier
    outcome; or most lost rows are last.
    """
    steps = total(_steps)
    if _seldom_fall(np.vstack([steps, steps[..., ::-1]]), FALLS_WHEN_STEADY).any():
        return by_heavier
    units, *_, close = total(_patterns).T
    for time in np.flatnonzero(close > ORDERLY * units).tolist():
        if _followed(total, time) == EARLIER:
            return partial(by_later, time)
    return for_dropout(total, LEAVERS_WHEN_SUSPECT)
