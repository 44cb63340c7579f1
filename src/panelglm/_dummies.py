"""The columns of large factor terms, held as a code for each row."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import NDArray

from panelglm._errors import DataError

MOST_BYTES = 8 * 2**30  # of columns that are written out
MOST_CONTRAST_BYTES = 2 * 2**30  # the same, for columns that screening copies several times
BLOCK = 2**20  # numbers that are written out at a time
FAINT_WEIGHT = 1e-4  # of a level in a contrast; polynomials have less from 16 levels


class CellCodes(NamedTuple):
    """Columns that share the rows out: each row has its value in one of them, and 0 in the rest."""

    codes: NDArray[np.int32]  # from 0 to `size` - 1
    size: int
    values: NDArray[np.float64] | None  # None for ones


class Unwritten(NDArrayOperatorsMixin):
    """A column of codes. To NumPy it is an array, which is written out at each use."""

    __slots__ = ()

    def __getitem__(self, rows: Any) -> NDArray[np.float64]:
        raise NotImplementedError

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.asarray(self[:], dtype)

    def __array_ufunc__(self, ufunc: Any, method: Any, *inputs: Any, **options: Any) -> Any:
        arrays = (own[:] if isinstance(own, Unwritten) else own for own in inputs)
        return getattr(ufunc, method)(*arrays, **options)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name in self.__slots__:  # as pickle and NumPy probe for
            raise AttributeError(name)
        return getattr(self[:], name)


class Dummy(Unwritten):
    """One cell's column."""

    __slots__ = ("cells", "code")

    def __init__(self, cells: CellCodes, code: int) -> None:
        self.cells, self.code = cells, code

    def __len__(self) -> int:
        return len(self.cells.codes)

    def __getitem__(self, rows: Any) -> NDArray[np.float64]:
        codes, _, values = self.cells
        inside = codes[rows] == self.code
        return inside.astype(float) if values is None else np.where(inside, values[rows], 0.0)


class Contrast(Unwritten):
    """A weighted sum of the dummies of a factor's levels, which have these `codes`.

    Treatment contrasts would have the `dummy` in its place. The column named by `margin` is the
    plain sum, if the model has it.
    """

    __slots__ = ("codes", "dummy", "margin", "weights")

    def __init__(
        self, dummy: Dummy, codes: NDArray[np.intp], weights: NDArray[np.float64], margin: str
    ) -> None:
        self.dummy, self.codes, self.weights, self.margin = dummy, codes, weights, margin

    @property
    def is_faint(self) -> bool:
        """In the first level, as a polynomial of high degree is; its rounding hides aliasing."""
        return bool(0 < abs(self.weights[0]) < FAINT_WEIGHT)

    def __len__(self) -> int:
        return len(self.dummy)

    def __getitem__(self, rows: Any) -> NDArray[np.float64]:
        codes, size, values = self.dummy.cells
        table = np.bincount(self.codes, self.weights, size)
        return table[codes[rows]] if values is None else table[codes[rows]] * values[rows]


_UNWRITTEN = frozenset([Dummy, Contrast])


def repay_codes_beside_effects(rows: int, dummies: int) -> bool:
    """Beside any effects, fewer are quicker written out."""
    return dummies >= 32 and rows * dummies >= (2**21 if dummies >= 64 else 2**24)


def row_blocks(rows: int, width: int) -> list[slice]:
    step = BLOCK // max(width, 1) + 1
    return [slice(first, min(first + step, rows)) for first in range(0, rows, step)]


def any_coded(columns: Sequence[Any]) -> bool:
    return not _UNWRITTEN.isdisjoint(map(type, columns))


def any_faint(columns: Iterable[Any]) -> bool:
    return any(type(own) is Contrast and own.is_faint for own in columns)


def are_coded(columns: Sequence[Any]) -> NDArray[np.bool_]:
    return np.array([type(own) is Dummy for own in columns], bool)


def by_cells(columns: Iterable[Any]) -> list[tuple[CellCodes, NDArray[np.intp]]]:
    """For each set of cells, each code's position among the columns, or -1."""
    found: dict[int, tuple[CellCodes, NDArray[np.intp]]] = {}
    for j, column in enumerate(columns):
        if type(column) is Dummy:
            if (key := id(column.cells)) not in found:
                found[key] = column.cells, np.full(column.cells.size, -1)
            found[key][1][column.code] = j
    return list(found.values())


def without_contrasts(columns: tuple[Any, ...]) -> tuple[Any, ...]:
    """They are written out, since no kernel takes them."""
    if Contrast not in map(type, columns):
        return columns
    contrasts = [own for own in columns if type(own) is Contrast]
    check_room(len(contrasts), len(contrasts[0]), "use treatment contrasts", MOST_CONTRAST_BYTES)
    return tuple(np.asarray(own) if type(own) is Contrast else own for own in columns)


def without_dummies(columns: Sequence[Any]) -> tuple[Any, ...]:
    """With None for each, as a kernel takes them beside their cells."""
    return tuple(None if type(own) is Dummy else own for own in columns)


def in_rows(columns: Sequence[Any], rows: Any) -> tuple[Any, ...]:
    """Codes stay codes."""
    return join_columns([columns], lambda own: own[0][rows])


def written_out(columns: Sequence[Any]) -> tuple[NDArray[np.float64], ...]:
    """As arrays, for what cannot work on codes."""
    if not any_coded(columns):
        return tuple(columns)
    check_room(len(columns), len(columns[0]), "use fewer rows", MOST_BYTES)
    return tuple(map(np.asarray, columns))


def check_room(columns: int, rows: int, advice: str, most: int) -> None:
    if (size := 8 * columns * rows) > most:
        raise DataError(
            f"This needs {columns:,} columns written out, which would take {size / 2**30:.1f} GB, "
            f"and the limit is {most >> 30} GB; {advice}, or absorb the largest factor with fe()."
        )


def join_columns(
    parts: Sequence[Sequence[Any]], join: Callable[[list[Any]], Any]
) -> tuple[Any, ...]:
    """Each column from its rows in the parts, which have the same terms. Codes stay codes."""
    joined: dict[int, CellCodes] = {}

    def column(own: tuple[Any, ...]) -> Any:
        first = own[0]
        if type(first) is Contrast:
            dummy = column(tuple(part.dummy for part in own))
            return Contrast(dummy, first.codes, first.weights, first.margin)
        if type(first) is not Dummy:
            return join(list(own))
        if id(first.cells) not in joined:
            codes, _, values = map(list, zip(*(part.cells for part in own), strict=True))
            numbers = None if values[0] is None else join(values)
            joined[id(first.cells)] = CellCodes(join(codes), first.cells.size, numbers)
        return Dummy(joined[id(first.cells)], first.code)

    return tuple(map(column, zip(*parts, strict=True)))
