"""A binary model's trials under fe(), with their log sampling weights, sorted by unit."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from panelglm._design import Floats, Ints, Mask
from panelglm._dummies import Unwritten, row_blocks
from panelglm._effects.conditioned import counted_trials, unit_of
from panelglm._effects.projection import Projection
from panelglm._kernels import core
from panelglm._rows import Rows

Total = Callable[..., Any]  # of function(weighted trials, *arguments), over the partitions

# Of its unit's heaviest, in a row's log weight. Pairs are divided by their unit's geometric mean,
# so a row of next to no weight would otherwise give the others the say of many units.
LEAST_SHARE = 1e-3


class UnitRun(NamedTuple):
    """The entries of some whole units."""

    entries: slice
    units: Ints
    counts: Floats
    shares: Floats  # of their units' trials
    outcomes: Ints
    columns: Floats
    logs: Floats

    def within(self, table: Floats) -> Floats:
        """Less the units' means."""
        codes = self.units - self.units[0]
        means = core.sum_by_code((table * self.shares).T, codes, codes[-1] + 1)
        return np.asarray(table - means.T.take(codes, 1))


class WeightedTrials:
    """An entry is a row's successes, or its failures."""

    def __init__(self, rows: Rows, aliased: Mask | None) -> None:
        self.rows, self.unit, (trials, each) = rows, unit_of(rows.design), counted_trials(rows)
        assert each is not None
        # Of an aliased one the other factors may leave only rounding, which would pass for a term.
        given = enumerate(rows.design.main.columns)
        self.columns = [own for j, own in given if aliased is None or not aliased[j]]
        self.trials = np.where(each > 0, 1.0 if trials is None else trials, 0.0)
        heaviest = np.zeros(self.unit.count)
        np.maximum.at(heaviest, self.unit.codes, each)
        raised = np.maximum(each, LEAST_SHARE * heaviest[self.unit.codes])
        self.logs = np.log(np.where(each > 0, raised, 1.0))
        order = self.unit.codes.argsort(kind="stable")
        counts = (self.trials * [1 - rows.y, rows.y]).round().T[order]
        places, self.outcomes = counts.nonzero()
        self.owners, self.counts = order[places], counts[places, self.outcomes]
        self.units = self.unit.codes[self.owners]
        self.sizes = np.bincount(self.units, self.counts, self.unit.count)
        self.mean_logs = self.by_unit(self.logs[self.owners])

    def by_unit(self, values: Floats) -> Floats:
        """The means of the entries' values."""
        return np.bincount(self.units, self.counts * values, self.unit.count) / self.sizes.clip(1)

    @cached_property
    def _less_levels(self) -> tuple[list[Any], Floats]:
        """The columns and the logs, less the other factors' effects, which would hide the rest."""
        design, columns = self.rows.design, self.columns
        # A factor that holds whole units adds nothing to theirs.
        others = tuple(own for own in design.absorbed if not self.unit.lies_within(own))
        if not others:
            return columns, self.logs
        levels = Projection(replace(design, absorbed=others, slopes=()), 1)
        written: Any = [own for own in columns if not isinstance(own, Unwritten)]
        both: Any = [*written, self.logs]
        *within, logs = Projection(design, 1).residuals(both, self.trials)
        # Taken alone, those effects hold some of the units' too, so they serve only between units.
        means = (self.by_unit(own[self.owners]) for own in levels.residuals(written, self.trials))
        left = (own + mean[self.unit.codes] for own, mean in zip(within, means, strict=True))
        return [own if isinstance(own, Unwritten) else next(left) for own in columns], logs

    def blocks(self, width: int) -> Iterator[UnitRun]:
        """Short, so that a narrow table of that width stays in the cache."""
        (columns, logs), size = self._less_levels, len(self.units)
        firsts = self.units[[own.start for own in row_blocks(size, min(8 * width, 512))]]
        for ends in pairwise([*np.unique(self.units.searchsorted(firsts)), size]):
            rows = self.owners[part := slice(*ends)]
            x = np.reshape([own[rows] for own in columns], (len(columns), len(rows)))
            units, counts = self.units[part], self.counts[part]
            shares = counts / self.sizes[units]
            yield UnitRun(part, units, counts, shares, self.outcomes[part], x, logs[rows])
