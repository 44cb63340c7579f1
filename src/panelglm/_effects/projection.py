"""The columns of the absorbed effects, and weighted least squares on them without forming them.

Rows are sorted by the factor with most effects, whose levels are called groups. The kernels
eliminate those, and solve for the unknowns of the other factors' terms by conjugate gradients.
"""

from collections.abc import Mapping, Sequence
from functools import cached_property, reduce
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from panelglm._design import Design, Floats, Grouping, Ints, Mask
from panelglm._effects.groups import arrange
from panelglm._estimation.basis import Basis
from panelglm._estimation.solve import MANY_ROWS, run_side_by_side
from panelglm._families.base import Family
from panelglm._families.continuous import LEAST_SQUARES
from panelglm._kernels import core
from panelglm._options import thread_count

# The most unknowns whose equations are formed: where that solves them all, and beside a large
# factor whose rows then merge into spells.
MOST_DENSE, MOST_DENSE_BESIDE_SPELLS = 24, 64
MOST_MOVES = 0.35  # the share of a group's rows that may start a spell, for merging to pay
FEW_SPELLS = 6  # of movers in a level, which may then well be separated
ROUNDING = 1e-27  # of a column's sum of squares
MOST_REFINEMENTS = 5
LIGHTEST = 1e-9  # of the mean weight in a row's levels


class AbsorbedFactor(NamedTuple):
    """On the sorted rows."""

    name: str
    codes: Ints
    levels: int
    slopes: tuple[Floats, ...]  # as given
    columns: tuple[Floats, ...]  # the same, centred and orthonormal within each level
    transform: Floats | None  # by level, the effects as given from those of the columns
    origins: tuple[Floats, ...] = ()  # by slope, a value that it has in each level

    def from_origins(self, codes: Ints, slopes: Sequence[Floats]) -> tuple[Floats, ...]:
        """Of any rows. Whole numbers stay exact, and dates lose their leading digits."""
        return tuple(z - own[codes] for z, own in zip(slopes, self.origins, strict=True))


class Sums(NamedTuple):
    """What a pass over the rows finds; see `core.Sweep.evaluate`."""

    products: Floats
    value: float
    group_decrement: float
    weight: float
    shape_slope: float
    shape_curvature: float
    convex_groups: float
    longest: float
    overshoot: float
    highest: float
    deepest: float


def _factor(
    grouping: Grouping, codes: Ints, slopes: tuple[Floats, ...], plain: bool
) -> AbsorbedFactor:
    """Gram-Schmidt in every level at once, so that dates and years need no rescaling."""
    count, size = grouping.count, 1 + len(slopes)
    if not slopes:
        return AbsorbedFactor(grouping.name, codes, count, slopes, slopes, None)
    transform, columns = np.zeros((count, size, size)), [np.ones(len(codes))]
    transform[:, 0, 0], sizes = 1.0, np.bincount(codes, None, count).clip(1)
    origins = tuple(np.zeros((len(slopes), count)))
    for a, (slope, origin) in enumerate(zip(slopes, origins, strict=True), 1):
        origin[codes] = slope
        column, own = slope - origin[codes], transform[:, :, a]
        own[:, 0], own[:, a] = -origin, 1.0
        before = np.bincount(codes, column * column, count)
        for b, earlier in enumerate(columns):
            share = np.bincount(codes, column * earlier, count) / sizes
            column -= share[codes] * earlier
            own -= share[:, None] * transform[:, :, b]
        after = np.bincount(codes, column * column, count)
        noise = 1e-20 * before + ROUNDING * sizes * origin**2
        scale = np.sqrt(sizes / np.where(after > noise, after, np.inf))
        own *= scale[:, None]
        columns.append(column * scale[codes])
    factor = AbsorbedFactor(
        grouping.name, codes, count, slopes, tuple(columns[1:]), transform, origins
    )
    if not plain:
        return factor
    factor = factor._replace(slopes=factor.from_origins(codes, slopes))
    return factor._replace(columns=_varying_slopes(factor))


def fitted_by_slopes(design: Design, kept: Mask, copies: Floats | None) -> Mask:
    """The kept rows that a level's intercept and slopes fit exactly, for want of more rows."""
    exact = np.zeros(design.rows, bool)
    for grouping, matrix in zip(design.absorbed, design.slopes, strict=False):
        sizes = np.bincount(grouping.codes, kept if copies is None else kept * copies)
        rows = np.flatnonzero(kept & (sizes <= 1 + len(matrix.columns))[grouping.codes])
        if not len(rows):
            continue
        codes, slopes = grouping.codes[rows], tuple(column[rows] for column in matrix.columns)
        columns = _factor(grouping, codes, slopes, False).columns
        leverages = (1 + sum(column**2 for column in columns)) / np.bincount(codes)[codes]
        exact[rows[leverages > 1 - 1e-9]] = True
    return exact if copies is None else exact & (copies <= 1)


def _varying_slopes(factor: AbsorbedFactor) -> tuple[Floats, ...]:
    """As given, but zero in the levels where one adds only rounding to those before it."""
    if factor.transform is None:
        return ()
    varies = factor.transform.diagonal(0, 1, 2).T[1:] != 0
    return tuple(z * own[factor.codes] for z, own in zip(factor.slopes, varies, strict=True))


class Projection:
    """It is not changed once made. With `plain`, slopes are only measured from origins."""

    def __init__(
        self,
        design: Design,
        threads: int | None,
        fits: Ints | None = None,
        plain: bool = False,
        first: Grouping | None = None,  # for the groups, if not the factor with most effects
    ) -> None:
        factors = design.absorbed_by_size
        first = first or factors[0]
        self.design, self.plain = design, plain
        self.others = [own for own in reversed(factors) if own is not first]
        self.groups, self.asked_threads = arrange(first, fits), threads

    def __getstate__(self) -> dict[str, Any]:
        """Kernels do not pickle, and are made again."""
        return {name: own for name, own in vars(self).items() if name != "kernels"}

    def made_plain(self) -> "Projection":
        return Projection(self.design, self.asked_threads, None, True, self.groups.grouping)

    @property
    def threads(self) -> int:
        return thread_count(self.asked_threads) if self.design.rows >= MANY_ROWS else 1

    def in_order(self, values: Any) -> Any:
        """From the caller's order of rows to the sorted one."""
        order = self.groups.order
        return values if order is None or values is None else core.taken(values, order)

    def restored(self, values: np.ndarray, axis: int = -1) -> np.ndarray:
        return values if self.groups.order is None else values.take(self._places, axis)

    @cached_property
    def _places(self) -> Ints:
        places = np.empty(self.design.rows, np.intp)
        places[self.groups.order] = np.arange(self.design.rows)
        return places

    def _factor(self, grouping: Grouping) -> AbsorbedFactor:
        slopes = tuple(map(self.in_order, self.design.slope_columns(grouping.name)))
        return _factor(grouping, self.in_order(grouping.codes), slopes, self.plain)

    @cached_property
    def first(self) -> AbsorbedFactor:
        return self._factor(self.groups.grouping)

    @cached_property
    def factors(self) -> list[AbsorbedFactor]:
        """The others, smallest first. Their unknowns are in this order, and then term by term."""
        return list(map(self._factor, self.others))

    def _kernel(self, given: bool, dense_terms: int) -> core.Factors:
        columns = _varying_slopes if given else attrgetter("columns")
        terms = [(f.codes, f.levels, z) for f in self.factors for z in (None, *columns(f))]
        sloped = self.design.slope_columns(self.groups.grouping.name)
        own = columns(self.first) if sloped else ()
        return core.Factors(self.groups.starts, own, terms, dense_terms)

    @cached_property
    def kernels(self) -> tuple[core.Factors, core.Spells]:
        sizes = np.cumsum([f.levels * (1 + len(f.slopes)) for f in self.factors]).tolist()
        few, merge = len(sizes), False
        if sizes and sizes[-1] > MOST_DENSE:
            few = min(sum(size <= MOST_DENSE_BESIDE_SPELLS for size in sizes), len(sizes) - 1)
            merge = self._moves(self.factors[few:]) < MOST_MOVES
            if few and (not merge or self._moves(self.factors) < MOST_MOVES):
                few = 0
        factors = self._kernel(False, sum(1 + len(f.slopes) for f in self.factors[:few]))
        return factors, core.Spells(factors, merge)

    def _moves(self, factors: Sequence[AbsorbedFactor]) -> float:
        """In a sample of the groups, how often a row differs from the next."""
        step = len(self.groups.sizes) // 500 + 1
        firsts, sizes = self.groups.starts[:-1:step], self.groups.sizes[::step]
        rows = (firsts + (sizes - 1) // 2)[sizes > 1]
        moved = np.zeros(len(rows), bool)
        for factor in factors:
            for values in (factor.codes, *factor.slopes):
                moved |= values[rows] != values[rows + 1]
        return np.count_nonzero(moved) / (len(rows) + 1)

    def rank(self, weights: Floats | None) -> core.Rank:
        """On the sorted rows of positive weight."""
        return core.Rank(self._kernel(True, 0), weights)

    def regress(
        self, columns: Sequence[Floats], weights: Floats | None, pinned: Mask | None = None
    ) -> tuple[Floats, Floats]:
        """On sorted rows: each column's residuals, and its coefficients on the unknowns."""
        left = np.empty((len(columns), self.design.rows))
        if not len(columns):
            return left, np.empty((0, self.kernels[0].size))
        columns = [np.ascontiguousarray(column) for column in columns]
        centre, scale = core.standardise(columns, True)
        source = core.Source(LEAST_SQUARES.kernel, columns[0], None, columns, centre, scale, (), ())
        equations = LevelEquations(self, source)
        request = weights, None, None, None, None, 0.0, False, False, 0.0, 0.0
        equations.settle(request, 1e-22, pinned)
        equations.sweep.evaluate(*request, False, None, False, left)
        units = 1 / np.where(scale > 0, scale, np.inf)[:, None]
        left *= units
        return left, equations.sweep.projections()[1:] * units

    def residuals(self, x: Floats, weights: Floats | None) -> Floats:
        """Of columns by the caller's rows, after weighted least squares on the effects' columns."""
        weights = None if weights is None else np.ascontiguousarray(self.in_order(weights))
        return self.restored(self.regress(list(map(self.in_order, x)), weights)[0])

    def spread(self, values: Floats, weights: Floats) -> Floats:
        """D (D'WD)^-1 D' v on the caller's rows, over those that have weight.

        It is the regression of v / W. An outlier may have next to no weight and yet a value, and
        their ratio would leave the other rows no digits, so its weight is raised.
        """
        means = (
            (np.bincount(own.codes, weights) / np.bincount(own.codes).clip(1))[own.codes]
            for own in self.design.absorbed
        )
        weights = np.maximum(weights, LIGHTEST * reduce(np.minimum, means) * (weights > 0))
        working = values / np.where(weights > 0, weights, np.inf)
        return working - self.residuals(working[None], weights)[0]

    def fit(self, columns: Sequence[Floats], weights: Floats | None) -> list[dict[str, Floats]]:
        """For each column on the caller's rows, the `effects` that come nearest to it."""
        columns = list(map(self.in_order, columns))
        weights = None if weights is None else np.ascontiguousarray(self.in_order(weights))
        found = zip(columns, *self.regress(columns, weights), strict=True)
        return [self.effects(column - left, unknowns) for column, left, unknowns in found]

    def _by_factor(self, unknowns: Floats) -> list[Floats]:
        """Each as terms by levels."""
        ends = np.cumsum([f.levels * (1 + len(f.slopes)) for f in self.factors], dtype=np.intp)
        parts = np.split(unknowns, ends)
        return [own.reshape(-1, f.levels) for f, own in zip(self.factors, parts, strict=False)]

    def expand(self, unknowns: Floats) -> Floats:
        """What these add to each sorted row."""
        total = np.zeros(self.design.rows)
        for factor, (intercepts, *slopes) in zip(
            self.factors, self._by_factor(unknowns), strict=True
        ):
            total += intercepts[factor.codes]
            for column, own in zip(factor.columns, slopes, strict=True):
                total += column * own[factor.codes]
        return total

    def effects(self, total: Floats, unknowns: Floats) -> dict[str, Floats]:
        """By factor, as levels by effects: those that add up to `total`, given the unknowns."""
        rest, first = total - self.expand(unknowns), self.first
        products = (rest, *(rest * z for z in first.columns))
        sums = [np.bincount(first.codes, own, first.levels) for own in products]
        found = {}
        by_factor = [np.array(sums) / self.groups.sizes.clip(1), *self._by_factor(unknowns)]
        for factor, own in zip([first, *self.factors], by_factor, strict=True):
            mixed = factor.transform
            found[factor.name] = (
                own.T.copy() if mixed is None else np.einsum("lab,bl->la", mixed, own)
            )
        return {grouping.name: found[grouping.name] for grouping in self.design.absorbed}


def effects_in(design: Design, effects: Mapping[str, Floats], skip: int = 0) -> Floats:
    """What absorbed effects add to each row. They are the columns after `skip` such sets."""
    total = np.zeros(design.rows)
    for grouping in design.absorbed:
        slopes = design.slope_columns(grouping.name)
        own = effects[grouping.name][:, skip * (1 + len(slopes)) :].T
        total += own[0][grouping.codes]
        for slope, column in zip(own[1:], slopes, strict=False):
            total += slope[grouping.codes] * column
    return total


class Problem(NamedTuple):
    """On the sorted rows."""

    projection: Projection
    family: Family
    source: core.Source
    y: Floats
    columns: list[Floats]
    basis: Basis
    second: tuple[Floats, ...] = ()  # any further column of the response

    def standardised(self) -> Floats:
        """The columns as the kernel sees them."""
        x = np.array(self.columns).reshape(len(self.columns), len(self.y))
        return (x - self.basis.centre[:, None]) * self.basis.scale[:, None]


class LevelEquations:
    """The kernels for one search, with their scratch and the projections found so far."""

    def __init__(self, projection: Projection, source: core.Source) -> None:
        (factors, spells), threads = projection.kernels, projection.threads
        self.size, self.sweep = factors.size, core.Sweep(source, factors, threads, run_side_by_side)
        # A graph with so few links a level is cheap to factor. Others try the diagonal first.
        sparse = 0 < spells.count < 4 * factors.size
        self.thin = 0 < spells.fewest <= FEW_SPELLS and factors.rows >= MANY_ROWS
        self.reduced = core.Reduced(self.sweep, spells, sparse, threads)

    def solve(
        self,
        sums: Sums,
        goals: Floats,
        forcing: float,
        afresh: bool = True,
        pinned: Mask | None = None,
        slack: float = 0.0,
    ) -> tuple[Floats, Floats]:
        """After a pass: how much the projections take from its products, and their errors."""
        self.reduced.prepare(afresh, pinned)
        return self.reduced.solve(goals, forcing, slack)

    def settle(
        self, request: tuple[Any, ...], tolerance: float, pinned: Mask | None = None
    ) -> bool:
        """Project all columns but the first, to that share of the squares that are left of them.

        A column that the effects nearly explain loses digits, so what is left is projected again.
        """
        floors = np.zeros(0)
        evaluate: Any = self.sweep.evaluate
        for k in range(MOST_REFINEMENTS if self.size else 0):
            sums = Sums(*evaluate(*request, True))
            squares = np.abs(sums.products.diagonal())
            floors = floors if k else ROUNDING * (squares + abs(sums.weight))
            goals = 0.1 * tolerance * squares + floors
            goals[0] = np.inf
            explained, errors = self.solve(sums, goals, 0.0, not k, pinned)
            left = squares - explained.diagonal()
            if ((errors <= tolerance * left + floors) & (left > 1e-4 * squares - floors))[1:].all():
                return True
        return not self.size
