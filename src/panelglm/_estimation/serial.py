"""Sandwiches for errors that are correlated over time, with Bartlett's weights.

Newey and West's (1987) pairs the rows of a unit. Driscoll and Kraay's (1998) first adds up each
period's, so that units may be correlated too. Periods are counted by their order in the data.
"""

import re
from typing import Any, NamedTuple

import numpy as np

from panelglm._design import Floats
from panelglm._errors import DataError, ModelError
from panelglm._estimation.data import InMemory
from panelglm._estimation.score_sums import by_code, dense, products_of
from panelglm._rows import ByFit, Rows

SPELLINGS = ("NW", "DK")
_REQUEST = re.compile(r"(NW|DK)\s*(?:\((.*)\))?")


def _period_counts(rows: Rows) -> ByFit:
    periods = rows.design.periods
    assert periods is not None
    return periods.count if (firsts := rows.firsts(periods)) is None else np.diff(firsts)


class Serial(NamedTuple):
    across_units: bool
    lags: int | None  # None for the rule of thumb

    def lags_for(self, periods: ByFit) -> ByFit:
        return np.floor(np.sqrt(np.sqrt(periods))) if self.lags is None else self.lags

    def shared_lags(self, rows: Rows) -> int:
        """Stacked fits have one number of them."""
        return int(self.lags_for(np.median(_period_counts(rows))))

    def describe(self, rows: Rows) -> str:
        assert rows.design.periods is not None
        lags = self.shared_lags(rows)
        name = "Driscoll-Kraay" if self.across_units else "Newey-West"
        return f"{name} ({lags} lag{'s' * (lags != 1)} of {rows.design.periods.name})"

    def check(self, data: InMemory, vcov: str | None) -> None:
        rows, design = data.rows, data.design
        if design.panel is None or design.periods is None:
            raise ModelError(
                f'vcov="{vcov}" needs the panel index, and no random term; pass '
                'panel=("id", "year"), or use cluster=.'
            )
        periods, counts = design.periods, _period_counts(rows)
        if data.singles_out(rows.reduce(periods.labels.isna()[periods.codes], np.logical_or)):
            raise DataError(f'vcov="{vcov}" needs {periods.name!r} in every row; drop the others.')
        if np.all(short := self.lags_for(counts) >= counts):
            raise DataError(
                f'vcov="{vcov}" needs more periods than lags, but {periods.name!r} has '
                f"{periods.count}; use fewer lags, or cluster=."
            )
        data.singles_out(short | (self.lags_for(counts) != self.shared_lags(rows)))

    def products(self, rows: Rows, scores: Any) -> Floats:
        """Of the rows' scores, at every lag.

        Time can be cut into spans of lags + 1 periods in as many ways, and Bartlett's weight is the
        share of those in which two rows lie together. So this is a mean of sums by cluster.
        """
        units, periods = rows.design.panel, rows.design.periods
        assert units is not None
        assert periods is not None
        lags, starts = self.shared_lags(rows), rows.firsts(periods if self.across_units else None)
        # Units lie too far apart to be paired, and so do stacked fits.
        if self.across_units:
            scores = dense(by_code(scores, periods.codes, periods.count))
            times = np.arange(periods.count)
            times += 0 if starts is None else lags * starts.searchsorted(times, "right")
        else:
            times = units.codes * (periods.count + lags) + periods.codes
        order = times.argsort(kind="stable")
        times, codes, total = times[order], np.empty_like(order), np.zeros(())
        for shift in range(lags + 1):
            spans = (times + shift) // (lags + 1)
            ranks = np.append(0, (spans[1:] != spans[:-1]).cumsum())
            codes[order], count = ranks, int(ranks[-1]) + 1
            firsts = None if starts is None else np.append(ranks[starts[:-1]], count)
            total = total + products_of(by_code(scores, codes, count), None, firsts)
        return total / (lags + 1)


def serial_of(vcov: object) -> Serial | None:
    """What `vcov` asks for, if it is one of these."""
    if not isinstance(vcov, str) or (found := _REQUEST.fullmatch(vcov)) is None:
        return None
    name, lags = found.groups()
    if lags is not None and not (lags.strip().isdecimal() and len(lags) < 10):
        raise ModelError(f'vcov="{name}(2)" takes a whole number of lags, 0 or more; not {lags!r}.')
    return Serial(name == "DK", None if lags is None else int(lags))
