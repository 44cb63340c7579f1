"""Columns that suit the solver better than the user's, and span the same.

Contrasts give way to treatment dummies, which are sparse. A factor times a number that is far from
zero nearly repeats the factor's own dummies, so the number is measured from an origin in each cell.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from panelglm._design import INTERCEPT, MAIN, Design, Floats, Grouping, Ints, Mask, Matrix
from panelglm._dummies import CellCodes, Contrast, Dummy, Unwritten, by_cells
from panelglm._estimation.spans import as_sums
from panelglm._kernels import core
from panelglm._rows import Rows

FAR = 100  # ranges of a cell's numbers, from zero
GLANCE = 512  # rows
ROUNDING = 1e-13  # of a column's size

OverRows = Callable[..., Any]  # `Data.over_rows`


class Recoding(NamedTuple):
    contrasts: list[int]  # their positions
    origins: dict[int, float]  # by position
    back: Floats  # the user's coefficients from the new ones, both with an intercept first
    absorber: str | None = None  # the factor whose intercepts make up for any other origins
    written: tuple[int, ...] = ()  # ordinary columns, whose rows that are not zero count as a cell

    def columns(self, given: tuple[Any, ...]) -> tuple[Any, ...]:
        columns = list(given)
        for j in self.contrasts:
            columns[j] = columns[j].dummy
        for cells, positions in by_cells(columns) if self.origins else ():
            moved = np.isin(positions, list(self.origins))
            if cells.values is not None and moved.any():
                origins = np.array([self.origins.get(j, 0.0) for j in positions.tolist()])
                values = np.where(moved[cells.codes], cells.values - origins[cells.codes], 0.0)
                own = cells._replace(values=values)
                for code in np.flatnonzero(moved).tolist():
                    columns[positions[code]] = Dummy(own, code)
        for j in self.origins.keys() & self.written:
            columns[j] = np.where(columns[j] != 0, columns[j] - self.origins[j], 0.0)
        return tuple(columns)

    def sparing(self, aliased: Mask) -> "Recoding | None":
        """Without the origins that these columns would have to make up for. None if that fails."""
        shared = np.flatnonzero(self.back[1:, 1:][aliased].any(axis=0) & ~aliased)
        if self.contrasts or not len(shared):
            return None
        back = self.back.copy()
        back[:, 1 + shared] = np.eye(len(back))[:, 1 + shared]
        origins = {j: own for j, own in self.origins.items() if j not in shared}
        return self._replace(origins=origins, back=back) if origins else None

    def cells(self, given: tuple[Any, ...]) -> Iterator[tuple[CellCodes, Ints]]:
        """As `by_cells` of its columns, with the `written` ones too."""
        yield from by_cells(self.columns(given))
        for j in self.written:
            yield CellCodes((given[j] != 0).astype(np.int32), 2, given[j]), np.array([-1, j])


def recoded(design: Design, part: str, centred: bool, over_rows: OverRows) -> Recoding | None:
    matrix = design.part(part)
    contrasts = [j for j, own in enumerate(matrix.columns) if type(own) is Contrast]
    recoding = Recoding(contrasts, {}, np.empty(0))
    if contrasts:
        if (back := _from_treatment(matrix, part, centred, recoding, over_rows)) is None:
            return None
        recoding = recoding._replace(back=back)
    if part == MAIN and _with_intercepts(design):
        zeros, unlike = over_rows(_glance, merge=np.logical_or.reduce)
        recoding = recoding._replace(written=tuple(np.flatnonzero(zeros & ~unlike).tolist()))
    if any(cells.values is not None for cells, _ in recoding.cells(matrix.columns)):
        recoding = _with_origins(design, part, recoding, over_rows)
    return recoding if recoding.contrasts or recoding.origins else None


def _glance(rows: Rows) -> Mask:
    """By written column, whether a few rows have a zero, and show that it is no dummy's date."""
    columns, step = rows.design.main.columns, rows.design.rows // GLANCE + 1
    found = np.zeros((2, len(columns)), bool)
    for j, column in enumerate(columns):
        if not isinstance(column, Unwritten):
            sizes = np.abs(column[::step])
            least, most = sizes.min(initial=np.inf, where=sizes > 0), sizes.max(initial=0.0)
            found[:, j] = not sizes.all(), least < FAR * max(most - least, 1.0)
    return found


def _has_fellows(columns: Sequence[Any]) -> bool:
    """Whether every contrast has all the others of its factor."""
    contrasts = [own for own in columns if type(own) is Contrast]
    present = {id(cells): at >= 0 for cells, at in by_cells(own.dummy for own in contrasts)}
    return all(present[id(own.dummy.cells)][own.codes[1:]].all() for own in contrasts)


def _by_margin(columns: Sequence[Any]) -> list[list[int]]:
    """The positions of the contrasts that share each margin."""
    found = defaultdict(list)
    for j, own in enumerate(columns):
        if type(own) is Contrast:
            found[id(own.dummy.cells), own.margin].append(j)
    return list(found.values())


def _named_margins(rows: Rows, part: str, centred: bool) -> Mask:
    """By margin, whether the column of its name is the sum of its contrasts' dummies."""
    matrix = rows.design.part(part)
    named: dict[str, Any] = dict(zip(matrix.names, matrix.columns, strict=True))
    named |= {INTERCEPT: 1.0} if centred else {}

    def is_named(own: Any) -> bool:
        total = Contrast(own.dummy, own.codes, np.ones(len(own.codes)), own.margin)
        return own.margin in named and np.allclose(total, named[own.margin], rtol=ROUNDING, atol=0)

    return np.array([is_named(matrix.columns[own[0]]) for own in _by_margin(matrix.columns)])


def _before_margins(part: str, recoding: Recoding, firsts: list[int], rows: Rows) -> list[Any]:
    """The recoded columns before the last of these contrasts, and then the margin of each."""
    columns: Any = rows.design.part(part).columns
    margins: dict[int, Dummy] = {}
    for cells, _ in by_cells(columns[j].dummy for j in firsts):
        table, own = np.zeros(cells.size, np.int32), []
        for j in firsts:
            if columns[j].dummy.cells is cells:
                own.append(j)
                table[columns[j].codes] = len(own)
        merged = CellCodes(table[cells.codes], len(own) + 1, cells.values)
        margins |= {j: Dummy(merged, code) for code, j in enumerate(own, 1)}
    return [*recoding.columns(columns)[: firsts[-1]], *(margins[j] for j in firsts)]


def _from_treatment(
    matrix: Matrix, part: str, centred: bool, recoding: Recoding, over_rows: OverRows
) -> Floats | None:
    """A contrast is its first weight times its margin, and what the others add times dummies.

    None unless each margin is a column, or a sum of earlier ones.
    """
    columns: Any = matrix.columns
    if not _has_fellows(columns):
        return None
    places = {name: j for j, name in enumerate((INTERCEPT, *matrix.names))}
    positions = {id(cells): 1 + at for cells, at in by_cells(recoding.columns(columns))}
    by_dummies, less_margins = np.eye(len(places)), np.eye(len(places))
    named, unnamed = over_rows(_named_margins, part, centred, merge=np.logical_and.reduce), []
    for fellows, is_named in zip(_by_margin(columns), named, strict=True):
        unnamed += [fellows] * (not is_named)
        for j in fellows:
            own = columns[j]
            dummies = positions[id(own.dummy.cells)][own.codes[1:]]
            by_dummies[dummies, 1 + j] = own.weights[1:] - own.weights[0]
            if is_named:
                less_margins[places[own.margin], 1 + j] = -own.weights[0]
    if unnamed:
        given = partial(_before_margins, part, recoding, [own[0] for own in unnamed])
        if (sums := as_sums(over_rows, given, len(unnamed), centred)) is None:
            return None
        for fellows, margin in zip(unnamed, sums.T, strict=True):
            if margin[1 + fellows[0] :].any():
                return None
            for j in fellows:
                by_dummies[: len(margin), 1 + j] += columns[j].weights[0] * margin
    return np.asarray(np.linalg.solve(by_dummies.T, less_margins.T).T, float)


def _with_origins(design: Design, part: str, recoding: Recoding, over_rows: OverRows) -> Recoding:
    """For the columns where a factor's intercepts make up for one, or else the cell's own dummy."""
    depth, high = over_rows(_ends, part, recoding, merge=np.maximum.reduce)
    with np.errstate(invalid="ignore"):
        ranges, middles = high + depth, (high - depth) / 2
    far = (np.abs(middles) > FAR * ranges) & (ranges > ROUNDING * np.abs(middles))
    if not far.any():
        return recoding
    far |= ranges == 0
    absorbed, absorber = np.zeros(len(far), bool), None
    for factor in _with_intercepts(design) if part == MAIN else ():
        whole = over_rows(_hold_whole_groups, recoding, factor.name, merge=np.logical_and.reduce)
        if (far & whole).sum() > absorbed.sum():
            absorbed, absorber = far & whole, factor.name
    shared = over_rows(_shared_rows, part, recoding)
    same = np.triu((shared == shared.diagonal()) & (shared == shared.diagonal()[:, None]), 1)
    same[np.isfinite(high)] = False  # those have numbers of their own
    beside_dummies = far & ~absorbed & same.any(axis=0) & (shared.diagonal() > 0)
    back = recoding.back if recoding.contrasts else np.eye(1 + len(far))
    for j in np.flatnonzero(beside_dummies):
        back[:, 1 + j] -= middles[j] * back[:, 1 + same[:, j].argmax()]
    origins = {j: middles[j] for j in np.flatnonzero(beside_dummies | absorbed).tolist()}
    return recoding._replace(origins=origins, back=back, absorber=absorber)


def _with_intercepts(design: Design) -> list[Grouping]:
    return design.absorbed_by_size if design.strata is None else [design.strata]


def _ends(rows: Rows, part: str, recoding: Recoding) -> Floats:
    """By column, minus the least of the numbers in its cell, and the greatest."""
    columns = rows.design.part(part).columns
    ends = np.full((2, len(columns) + 1), -np.inf)
    for (codes, size, values), positions in recoding.cells(columns):
        if values is not None:
            low, high = core.level_ranges(np.array(values), None, codes.astype(np.intp), size)
            ends[:, positions] = -low, high
    return ends[:, :-1]


def _hold_whole_groups(rows: Rows, recoding: Recoding, factor: str) -> Mask:
    columns = rows.design.main.columns
    [groups] = (own for own in _with_intercepts(rows.design) if own.name == factor)
    whole = np.ones(len(columns) + 1, bool)
    for (codes, _, _), positions in recoding.cells(columns):
        usual = groups.owners(codes.astype(np.intp))[groups.codes]
        astray = usual != codes
        whole[positions[codes[astray]]] = whole[positions[usual[astray]]] = False
    return whole[:-1]


def _shared_rows(rows: Rows, part: str, recoding: Recoding) -> Ints:
    """How many lie in the cells of both of two columns."""
    columns = recoding.columns(rows.design.part(part).columns)
    counts = np.zeros((len(columns) + 1, len(columns) + 1), np.intp)
    for (one, at), (other, beside) in product(by_cells(columns), repeat=2):
        np.add.at(counts, (at[one.codes], beside[other.codes]), 1)
    return counts[:-1, :-1]
