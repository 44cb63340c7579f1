"""What in a call could be time, and the order of its waves in all the data."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from panelglm._design import Floats, Grouping, Ints, Matrix
from panelglm._effects.weighted_trials import Total, WeightedTrials

MOST_WAVES = 500
FEWEST_LEAVERS = 0.02  # of the units
ORDERLY = 0.8  # the share of the units whose waves must be close together


def _sources(trials: WeightedTrials) -> list[Grouping | Matrix]:
    """The times of panel=, the other factors, and each numeric column or factor among the terms."""
    design, main = trials.rows.design, trials.rows.design.main
    found: list[Grouping | Matrix] = [
        own for own in (design.periods, *design.absorbed) if own and own is not trials.unit
    ]
    for label, span in main.terms.items():
        for places in [list(span)] if label in main.factors else ([j] for j in span):
            found.append(Matrix((), tuple(main.columns[j] for j in places), False, {}))
    return found


def _values(source: Grouping | Matrix, rows: int) -> np.ndarray:
    """Those of a factor's columns differ between its levels, whatever its contrasts."""
    if isinstance(source, Grouping):
        return source.codes
    return source.linear(np.arange(1.0, len(source.columns) + 1), rows)


def _labels(source: Grouping | Matrix, values: np.ndarray) -> np.ndarray:
    """Unlike codes, they are the same in every partition. Dates become numbers."""
    if isinstance(source, Matrix):
        return values
    labels = source.labels.to_flat_index()[values]
    numbers = pd.to_numeric(labels, errors="coerce")
    dated = (numbers.isna() == labels.isna()).all()
    return np.array(numbers, float) if dated else np.array([str(own) for own in labels])


class Waves(NamedTuple):
    """One of the `_sources` in some order, and the units' pattern in it."""

    source: int
    labels: np.ndarray  # sorted
    ranks: Ints  # of the labels
    declared: bool  # by panel=, in numbers or dates
    orderly: bool = False  # as a time is, or an age
    leavers_a_gap: float = 0.0  # units that leave early, for each that starts late or misses a wave

    @property
    def directed(self) -> bool:
        return self.orderly and (self.declared or self.leavers_a_gap > 1)

    def of(self, trials: WeightedTrials) -> Ints:
        """By row. Those without trials get any."""
        source = _sources(trials)[self.source]
        codes, values = pd.factorize(_values(source, len(trials.logs)))
        places = self.labels.searchsorted(_labels(source, values))
        return np.asarray(self.ranks.take(places, mode="clip")[codes])

    def backwards(self) -> "Waves":
        return self._replace(ranks=self.ranks.max() - self.ranks)


def _tallies(trials: WeightedTrials) -> Counter[tuple[int, Any]]:
    """The rows of each source and label. A source that has too many labels has None."""
    tallies = Counter[tuple[int, Any]]()
    for k, source in enumerate(_sources(trials)):
        values = _values(source, len(trials.logs))[trials.trials > 0]
        # Its first rows mostly show that, which saves sorting it all.
        if any(len(np.unique(own)) > MOST_WAVES for own in (values[: 2 * MOST_WAVES], values)):
            tallies[k, None] = 1
            continue
        values, counts = np.unique(values, return_counts=True)
        for label, count in zip(_labels(source, values).tolist(), counts, strict=True):
            tallies[k, label] += count
    return tallies


def _pattern(trials: WeightedTrials, waves: Waves) -> Floats:
    """The units: all; those that leave early; those that start late or miss a wave; those of
    several rows; and those of them whose waves differ, and unless declared are close together.
    """
    codes, ranks = (own[trials.trials > 0] for own in (trials.unit.codes, waves.of(trials)))
    sizes, sums, squares = (np.bincount(codes, own) for own in (None, ranks, ranks**2))
    sizes, sums, squares = (own[sizes > 0] for own in (sizes, sums, squares))
    beyond = sizes * squares - sums**2 - (even := sizes**2 * (sizes**2 - 1) / 12)
    whole = (2 * sums == sizes * (sizes - 1)) & (beyond == 0)
    close = (sizes > 1) & (beyond >= 0) & ((beyond <= 2 * even) | waves.declared)
    kinds = [sizes > 0, whole & (sizes < len(waves.ranks)), ~whole, sizes > 1, close]
    return np.sum(kinds, axis=1, dtype=float)


def _with_pattern(total: Total, waves: Waves) -> Waves:
    units, leavers, gaps, several, close = total(_pattern, waves)
    ratio = leavers / (gaps + 1) * (leavers > FEWEST_LEAVERS * units)
    return waves._replace(orderly=close > ORDERLY * several, leavers_a_gap=ratio)


def _has_periods(trials: WeightedTrials) -> bool:
    return trials.rows.design.periods is not None


def possible_waves(total: Total) -> Iterator[Waves]:
    """Labels need not sort in time, but where units leave, each wave has fewer than the last."""
    by_source = defaultdict[int, dict[Any, int]](dict)
    for (k, label), count in total(_tallies, merge=partial(sum, start=Counter())).items():
        by_source[k][label] = count
    for k, tally in sorted(by_source.items()):
        if None in tally or len(tally) > MOST_WAVES:
            continue
        labels, places = np.unique(list(tally), return_inverse=True)
        ranks = (-np.bincount(places, list(tally.values()))).argsort(kind="stable").argsort()
        declared = k == 0 and labels.dtype.kind == "f" and bool(total(_has_periods))
        waves = _with_pattern(total, Waves(k, labels, np.arange(len(labels)), declared))
        # The labels' order reversed is more likely a panel that grows.
        if len(np.unique(np.sign(np.diff(ranks)))) > 1:
            by_size = _with_pattern(total, waves._replace(ranks=ranks))
            waves = by_size if by_size.leavers_a_gap > max(waves.leavers_a_gap, 1) else waves
        yield waves
