"""The columns of a caller's matrix, a few at a time. The matrix is never copied whole."""

import mmap
import sys
from abc import ABC, abstractmethod
from contextlib import suppress
from typing import Any

import numpy as np

from panelglm._design import Floats, Ints
from panelglm._errors import DataError

MAPPED_BYTES = 2**24  # of a file that are held in memory while its rows are passed over
TURNED_ROWS = 1024  # a transposed copy of so many stays in cache


class MatrixColumns(ABC):
    """Rows by columns. A missing value is NaN."""

    is_sparse = False

    def __init__(self, matrix: Any) -> None:
        self.matrix = matrix
        self.rows, self.count = map(int, matrix.shape)

    @abstractmethod
    def part(self, span: slice) -> "MatrixColumns":
        """These columns alone, in memory and in their own type, to read quickly or to pickle."""

    def unturned_part(self, span: slice) -> "MatrixColumns":
        """The same, lying in memory as they do here, which decides the order of a sum over them."""
        return self.part(span)

    @abstractmethod
    def view(self, span: slice) -> Floats:
        """Columns by rows, perhaps a view of the caller's own."""

    def read(self, span: slice) -> Floats:
        """The same, contiguous."""
        return np.ascontiguousarray(self.view(span))

    def gathered(self, places: Ints) -> Floats:
        """The same, of the columns at these places, which are in order."""
        if places[-1] - places[0] < len(places):
            return self.read(slice(places[0], places[-1] + 1))
        return np.vstack([self.view(slice(k, k + 1)) for k in places])

    @property
    @abstractmethod
    def column_bytes(self) -> float:
        """What a `part` holds for each column."""

    @property
    @abstractmethod
    def by_rows(self) -> bool:
        """Whether each `part` takes a pass over all the rows, so that wide ones are quicker."""


class DenseColumns(MatrixColumns):
    """A NumPy array, or anything that is sliced like one, such as an HDF5 data set."""

    @property
    def column_bytes(self) -> float:
        return self.rows * self.matrix.dtype.itemsize

    @property
    def by_rows(self) -> bool:
        steps = getattr(self.matrix, "strides", None)
        return steps is None or abs(steps[1]) < abs(steps[0])

    def view(self, span: slice) -> Floats:
        block = self.matrix[:, span]
        if isinstance(block, np.ma.MaskedArray):
            return np.ma.filled(block.astype(float), np.nan).T
        return np.asarray(block, float).T

    def unturned_part(self, span: slice) -> MatrixColumns:
        block = self.matrix[:, span]
        return DenseColumns(np.array(block, subok=isinstance(block, np.ma.MaskedArray)))

    def part(self, span: slice) -> MatrixColumns:
        block = self.matrix[:, span]
        if not isinstance(block, np.ndarray):
            block = np.asarray(block)
        mapping = _shared_mapping(block)
        if isinstance(block, np.ma.MaskedArray) or not (self.by_rows or mapping):
            return DenseColumns(block)
        own = np.empty(block.shape, block.dtype, order="F")
        step = self.rows
        if self.by_rows:
            step = min(MAPPED_BYTES // abs(block.strides[0] or 1) + 1, TURNED_ROWS)
        for first in range(0, self.rows, step):
            own[first : first + step] = run = block[first : first + step]
            if mapping:
                _release(mapping, run)
        return DenseColumns(own)


def _shared_mapping(array: Any) -> mmap.mmap | None:
    """The file that the array views. Not a private mapping, whose edits are only in its pages."""
    while isinstance(array, np.ndarray):
        if isinstance(array, np.memmap) and isinstance(array.base, mmap.mmap):
            return None if array.mode == "c" else array.base
        array = array.base
    return None


def _release(mapping: mmap.mmap, read: np.ndarray) -> None:
    """Pages that have been read would count as this process's memory until it unmapped them."""
    if not hasattr(mmap, "MADV_DONTNEED"):
        return
    reach = np.multiply(np.subtract(read.shape, 1), read.strides)
    start = read.ctypes.data - np.frombuffer(mapping, np.uint8).ctypes.data
    first = (start + int(reach[reach < 0].sum())) // mmap.PAGESIZE * mmap.PAGESIZE
    with suppress(OSError):  # as for locked pages; it is only advice
        mapping.madvise(mmap.MADV_DONTNEED, first, start + int(reach[reach > 0].sum()) + 1 - first)


class ScipyColumns(MatrixColumns):
    """SciPy's. What is not stored is zero."""

    is_sparse = True

    def __init__(self, matrix: Any) -> None:
        sliced = matrix.format in ("csc", "csr", "coo")
        super().__init__(matrix if sliced else matrix.tocsc())

    @property
    def column_bytes(self) -> float:
        return 8 + (8 + self.matrix.dtype.itemsize) * self.matrix.nnz / max(self.count, 1)

    @property
    def by_rows(self) -> bool:
        return self.matrix.format != "csc"

    def _compressed(self, span: slice) -> Any:
        own, (first, last, _) = self.matrix, span.indices(self.count)
        if own.format != "coo":
            return own[:, span].tocsc()
        kept = np.flatnonzero((own.col >= first) & (own.col < last))
        cells = own.data[kept], (own.row[kept], own.col[kept] - first)
        return type(own)(cells, (self.rows, last - first)).tocsc()

    def view(self, span: slice) -> Floats:
        """SciPy's own slice and conversions would take several times as long, under the GIL."""
        if self.by_rows:
            return self.part(span).view(slice(None))
        own, (first, last, _) = self.matrix, span.indices(self.count)
        starts, block = own.indptr[first : last + 1], np.zeros((last - first, self.rows))
        stored = slice(starts[0], starts[-1])
        columns = np.repeat(np.arange(len(block)) * self.rows, np.diff(starts))
        np.add.at(block.ravel(), columns + own.indices[stored], own.data[stored].astype(float))
        return block

    def part(self, span: slice) -> MatrixColumns:
        return ScipyColumns(self._compressed(span))


def is_matrix(given: Any) -> bool:
    return len(getattr(given, "shape", ())) == 2 and hasattr(given, "dtype")


def open_matrix(matrix: Any, what: str, rows: int) -> MatrixColumns:
    """Of something that `is_matrix`. `what` names the argument, which must have so many rows."""
    if getattr(matrix.dtype, "kind", None) not in ("b", "i", "u", "f"):
        raise DataError(
            f"{what} must hold real numbers, not {matrix.dtype}; convert it, with NaN for what is "
            "missing."
        )
    if matrix.shape[0] != rows:
        turned = "; it may need transposing" if matrix.shape[1] == rows else ""
        raise DataError(
            f"{what} has {matrix.shape[0]:,} rows and the data has {rows:,}. It needs a row for "
            f"each row of the data, in the same order, complete or not{turned}."
        )
    sparse = sys.modules.get("scipy.sparse")  # which is slow to import
    return ScipyColumns(matrix) if sparse and sparse.issparse(matrix) else DenseColumns(matrix)
