"""Keeping rows from showing through the sums by group that a file holds."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

from panelglm._design import Design, Floats, Grouping, Ints, Mask

SWEEPS = 30


@dataclass
class Cover:
    """A group has a sum of a column for each of its effects, and needs two more rows than that."""

    design: Design
    widths: list[int]  # by random term, the number of its effects
    hid: bool = False  # whether it has had to change anything

    def blurred(self, columns: Iterable[Any], weights: Floats) -> Iterator[Any]:
        """For sums under these weights: with its mean in place of the values that would show."""

        def exposed_by(own: Floats) -> Mask:
            terms = zip(self.design.groupings, self.widths, strict=True)
            return reduce(np.logical_or, (_exposed(own, *term) for term in terms))

        shared = None  # by the columns without zeros
        for column in columns:
            if not _is_continuous(values := np.asarray(column)):
                yield column
                continue
            if values.all():
                exposed = shared = exposed_by(weights) if shared is None else shared
            else:
                exposed = exposed_by(weights * (values != 0))
            if self._hides(exposed):
                others = values[values != 0]
                column = np.where(exposed, others.mean() * (len(others) > 2), values)
            yield column

    def exposed_slopes(self, weights: Floats) -> Mask:
        """Rows to leave out. A mean for a random slope's column could overstate what is known."""
        exposed = np.zeros(self.design.rows, bool)
        while True:
            before = exposed.sum()
            for term, width in zip(self.design.random, self.widths, strict=True):
                for values in filter(_is_continuous, map(np.asarray, term.matrix.columns)):
                    exposed |= _exposed(weights * (values != 0) * ~exposed, term.group, width)
            if exposed.sum() == before:
                self._hides(exposed)
                return exposed

    def evened(self, products: Iterable[Floats], cells: Ints, weights: Floats) -> Iterable[Floats]:
        """Under several factors a cell may be one row, whose products give its predictor away.

        The rows of a group with such a cell share its products out, in proportion to a number for
        each of their groups. Those are raked until every group has its own total of `weights`.
        """
        terms = list(zip(self.design.random, self.widths, strict=True))
        lead = max(terms, key=lambda own: (own[1], own[0].group.count))[0].group
        small = np.bincount(cells)[cells] < sum(self.widths) + 2
        mixed = (np.bincount(lead.codes, small, lead.count) > 0)[lead.codes] & (weights != 0)
        if not self._hides(mixed):
            return products
        shares = mixed * 1.0

        def part_of_total(values: Floats, group: Grouping) -> Floats:
            wanted, given = (np.bincount(group.codes, own * mixed) for own in (values, shares))
            return np.asarray(shares * (wanted / np.where(given > 0, given, np.inf))[group.codes])

        for group in self.design.groupings * SWEEPS * (len(terms) > 1):
            shares = part_of_total(np.abs(weights), group)
        return (np.where(mixed, part_of_total(own, lead), own) for own in products)

    def _hides(self, rows: Mask) -> bool:
        self.hid |= (found := bool(rows.any()))
        return found


def _exposed(weights: Floats, group: Grouping, width: int) -> Mask:
    """The rows of groups in which too few have any weight to speak of."""
    sizes = np.abs(weights)
    weighty = sizes > 1e-4 * np.bincount(group.codes, sizes)[group.codes]
    return np.asarray((np.bincount(group.codes, weighty) < width + 2)[group.codes] & (sizes > 0))


def _is_continuous(values: Floats) -> bool:
    """A dummy is no secret, like its level."""
    return bool(((values != 0) & (values != 1) & (values != -1)).any())
