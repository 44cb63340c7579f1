"""Well-scaled columns that span a design matrix, and the way back to the user's."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from panelglm._design import Floats, Mask
from panelglm._dummies import (
    MOST_BYTES,
    Dummy,
    are_coded,
    by_cells,
    check_room,
    without_contrasts,
    written_out,
)
from panelglm._estimation.exact_sums import exact_sums
from panelglm._estimation.recoding import ROUNDING, Recoding
from panelglm._estimation.spans import SUSPECT
from panelglm._kernels import core

ALIASED = 1e-8  # of a column's spread; what is left of one that is less than this adds nothing
NEARLY_COLLINEAR = 1e-2  # the same; from here the columns are made orthogonal
CANCELLING = 1e3  # a weight in a sum of standardised columns, from which its rounding matters
SUMS_A_ROW = 8  # of a sketch; with few, the lone rows of two levels might meet in all of them

Scaling = tuple[Floats, Floats]  # each column's centre and reciprocal scale


class Basis(NamedTuple):
    """The kernels see (column - centre) * scale, after a column of ones if `intercept`."""

    centre: Floats
    scale: Floats
    intercept: bool
    transform: Floats  # the user's coefficients from those of the basis
    aliased: Mask | None = None  # over the recoded coefficients; None until they are screened
    mixture: "tuple[Basis, Floats, Floats] | None" = None  # these sums of its columns, less those
    recoding: Recoding | None = None  # of the design's columns, before all else
    instead: Mask | None = None  # the user's aliased coefficients, if contrasts make them others

    @property
    def lost(self) -> Mask | None:
        """The user's coefficients that are aliased."""
        return self.aliased if self.instead is None else self.instead

    def columns(self, given: tuple[Floats, ...]) -> tuple[Floats, ...]:
        """From the design's."""
        if self.mixture is not None:
            return self.mixture[0].mixed(given, *self.mixture[1:])
        given = without_contrasts(given) if self.recoding is None else self.recoding.columns(given)
        if self.aliased is None:
            return given
        return tuple(given[j] for j in np.flatnonzero(~self.aliased[self.intercept :]))

    def keeping(self, present: Mask) -> "Basis":
        """With the other coefficients aliased."""
        own = present[self.intercept :]
        kept = self.centre[own], self.scale[own], self.intercept, self.transform[:, present]
        return Basis(*kept, ~present, recoding=self.recoding)

    def mixed(self, given: tuple[Floats, ...], mixing: Floats, less: Floats) -> tuple[Floats, ...]:
        """Sums of the standardised columns. A dummy that one of them only restores stays a code."""
        coded = are_coded(columns := self.columns(given))
        if not coded.any() and np.abs(mixing).max() < CANCELLING:
            return tuple(mixing.T @ self.standardised(given) - less[:, None])
        restored = (
            coded & (np.count_nonzero(mixing, 0) == 1) & (mixing.diagonal() == 1 / self.scale)
        )
        weights, rows = mixing.T[~restored] * self.scale, len(columns[0])
        check_room(len(weights), rows, "centre numbers that are far from zero", MOST_BYTES)
        sums = iter(exact_sums(weights, columns, weights @ self.centre + less[~restored]))
        pairs = zip(columns, restored, strict=True)
        return tuple(column if kept else next(sums) for column, kept in pairs)

    def standardised(self, given: tuple[Floats, ...]) -> Floats:
        """As the kernels see them, without the intercept, as columns by rows."""
        columns = np.array(written_out(self.columns(given)), ndmin=2)
        return (columns - self.centre[:, None]) * self.scale[:, None]


def standard_basis(scaling: Scaling, intercept: bool) -> Basis:
    return Basis(*scaling, intercept, core.unscaling(*scaling, intercept))


def coded_scaling(columns: tuple[Floats, ...], centred: bool) -> Scaling:
    """Dummies are not centred, so that they stay zero outside their cells."""
    centre, scale = np.zeros(len(columns)), np.full(len(columns), 2.0)
    plain = [j for j, column in enumerate(columns) if not isinstance(column, Dummy)]
    centre[plain], scale[plain] = core.standardise([columns[j] for j in plain], centred)
    for cells, positions in by_cells(columns):
        if cells.values is not None:
            scale[positions[positions >= 0]] = core.standardise([cells.values], False)[1]
    return centre, scale


def merge_scalings(parts: Sequence[Scaling]) -> Scaling:
    """Of all the partitions. A constant column keeps its exact centre, and a scale of zero."""
    centres, scales = map(np.array, zip(*parts, strict=True))
    low, high = centres.min(axis=0), centres.max(axis=0)
    centre = centres.mean(axis=0).clip(low, high)
    spread = np.maximum((2 / np.where(scales > 0, scales, np.inf)).max(axis=0), high - low)
    return centre, 2 / np.where(spread > ROUNDING * np.abs(centre) + 1e-300, spread, np.inf)


class Products(NamedTuple):
    """The weighted cross-products of some columns, held as the R of their QR factors.

    That keeps the digits that tell a nearly collinear column from an aliased one.
    """

    triangle: Floats
    squares: Floats  # of the columns to screen, before anything was taken from them
    weight: float

    @classmethod
    def merge(cls, parts: Sequence["Products"]) -> "Products":
        triangles, squares, weights = zip(*parts, strict=True)
        triangle = np.asarray(np.linalg.qr(np.concatenate(triangles), "r"))
        return cls(triangle, np.sum(squares, axis=0), sum(weights))


def triangle_of(pieces: Sequence[Floats], root: Floats) -> Floats:
    """The R of the pieces' columns times `root`, by runs of rows, as QR makes several copies."""
    step = max(4096, 16 * sum(map(len, pieces)))
    runs = (slice(first, first + step) for first in range(0, max(len(root), 1), step))
    parts = [
        np.linalg.qr((np.concatenate([own[:, rows] for own in pieces]) * root[rows]).T, "r")
        for rows in runs
    ]
    return np.asarray(np.linalg.qr(np.concatenate(parts), "r") if parts[1:] else parts[0])


def sketch(rows: int, width: int) -> Any:
    """Rows by a few random sums of them, in which so many columns nearly keep their geometry.

    Columns that are aliased stay so exactly, and what is new in any other keeps about its size.
    """
    from scipy.sparse import csr_array

    rng, share = np.random.default_rng(0), width // 4 + 32
    places = rng.integers(share, size=(rows, SUMS_A_ROW)) + share * np.arange(SUMS_A_ROW)
    values = rng.normal(size=places.size) / SUMS_A_ROW**0.5
    starts = np.arange(0, places.size + 1, SUMS_A_ROW)
    return csr_array((values, places.ravel(), starts), (rows, share * SUMS_A_ROW))


def screened_basis(
    plain: Basis, products: Products, scaling: Callable[[Basis], Scaling], coded: Mask
) -> Basis:
    """Without aliased columns, and orthogonal if the rest are nearly collinear.

    The columns come last in `products`, after any that the model has already.
    """
    first, intercept = products.triangle.shape[1] - len(plain.centre), plain.intercept
    norms, root = np.sqrt(products.squares), np.sqrt(products.weight)
    floors = ALIASED * norms + ROUNDING * np.abs(plain.centre * plain.scale) * root
    kept, triangle = _independent(products.triangle[first:, first:], floors)
    present = np.concatenate([np.ones(int(intercept), bool), kept])
    basis = plain.keeping(present)
    if not (np.diag(triangle) < NEARLY_COLLINEAR * norms[kept]).any():
        return basis
    step = np.eye(present.sum())
    mixing = _around_codes(triangle, norms[kept], coded[kept], basis.scale, root)
    step[intercept:, intercept:] = mixing = (
        np.linalg.inv(triangle) * root if mixing is None else mixing
    )
    zeros = np.zeros(len(mixing))
    centre, scale = scaling(basis._replace(mixture=(basis, mixing, zeros)))
    # The sums have a spread of one, though a sample that misses a rare level sees far less.
    scale = scale.clip(max=np.where(coded[kept], basis.scale.clip(min=2.0), 2.0))
    if intercept:  # and rows that do not count, such as a hurdle's zeros, may see far more
        means = products.triangle[0, first:][kept] @ mixing / products.triangle[0, 0]
        wide = scale < np.where(coded[kept], basis.scale.clip(max=1.0), 1.0) / CANCELLING
        centre, scale = np.where(wide, means, centre), np.where(wide, 1.0, scale)
    transform = basis.transform @ step @ core.unscaling(centre, scale, intercept)
    mixture = basis, mixing, centre  # which must be taken off before a sum is rounded
    return basis._replace(centre=zeros, scale=scale, transform=transform, mixture=mixture)


def with_aliased_at_zero(basis: Basis, plain: Basis, products: Floats, faint: bool) -> Basis | None:
    """Recoding shares a coefficient out, so null vectors take back what an aliased one has got.

    `products` are the plain basis's. None if they leave in doubt which of the user's are aliased.
    Where `faint` contrasts would leave the others huge, the aliased ones need not be the last.
    """
    aliased, first = basis.aliased, int(basis.intercept)
    assert aliased is not None
    assert basis.recoding is not None
    null = np.eye(len(aliased))[:, aliased]
    kept = products[~aliased]
    null[~aliased] = -np.linalg.solve(kept[:, ~aliased], kept[:, aliased])
    sums = plain.transform @ (null := null * (np.abs(null) > 1e-10))
    null = sums * (np.abs(sums) > 1e-12 * (np.abs(plain.transform) @ np.abs(null)))
    constant = first + np.flatnonzero(plain.scale == 0)
    if plain.transform[constant].any():
        return None
    null[constant, aliased.cumsum()[constant] - 1] = 1.0
    if basis.recoding.contrasts:
        # A column is a sum of earlier ones if a null vector ends in it.
        spreads = np.where(plain.scale > 0, plain.scale, 1.0)[:, None]
        ends = np.linalg.qr(null[first:] / spreads)[0][::-1].T
        sure, likely = (_independent(ends, np.full(len(spreads), own))[0] for own in (1e-5, 1e-10))
        doubt = (sure != likely).any() or sure.sum() != aliased.sum()
        if faint and (doubt or np.linalg.svd(ends[:, sure])[1].min() < 1 / CANCELLING):
            from scipy.linalg import qr

            sure = np.isin(np.arange(len(sure)), qr(ends, mode="r", pivoting=True)[1][: len(ends)])
        elif doubt:
            return None
        aliased = np.pad(sure[::-1], (first, 0))
    transform = basis.transform - null @ np.linalg.solve(null[aliased], basis.transform[aliased])
    transform[aliased] = 0.0
    return basis._replace(transform=transform, instead=aliased)


def _around_codes(
    triangle: Floats, norms: Floats, coded: Mask, scale: Floats, root: float
) -> Floats | None:
    """A mixing that makes only the other columns orthogonal, to the coded ones and to each other.

    A coded column that is nearly a sum of earlier ones counts among the others. None without codes.
    """
    order, count = np.argsort(~coded, kind="stable"), np.count_nonzero(coded)
    if not count:
        return None
    ordered = np.asarray(np.linalg.qr(triangle[:, order], "r"))
    if not (apart := ordered.diagonal()[:count] ** 2 >= SUSPECT * norms[coded] ** 2).all():
        fewer = np.isin(np.arange(len(coded)), order[:count][apart])
        return _around_codes(triangle, norms, fewer, scale, root)
    mixing = np.diag(1 / scale)
    mixing[np.ix_(order, order[count:])] = np.linalg.inv(ordered)[:, count:] * root
    return mixing


def _independent(r: Floats, floors: Floats) -> tuple[Mask, Floats]:
    """Which columns add to those before them, and the triangular factor of those."""
    kept = np.zeros(r.shape[1], bool)
    q, count = np.zeros(r.shape[::-1]), 0
    for j, column in enumerate(r.T):
        for _ in range(2):  # a second pass restores the orthogonality that cancellation loses
            column = column - (q[:count] @ column) @ q[:count]
        length = np.linalg.norm(column)
        if length > floors[j]:
            kept[j], q[count], count = True, column / length, count + 1
    return kept, np.triu(q[:count] @ r[:, kept])
