"""Arrays are C-contiguous float64 or intp. The .pxi files give each kernel's equations."""

from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray
from typing_extensions import disjoint_base

_Floats: TypeAlias = NDArray[np.float64]
_Ints: TypeAlias = NDArray[np.intp]
# likelihood, link, variance, predictors, levels, shaped
_Family: TypeAlias = tuple[str, str, str | None, int, int, bool, *tuple[bool, ...]]
_Entry: TypeAlias = tuple[int, int, int]  # predictor, column, level
_Evaluation: TypeAlias = tuple[float, _Floats, _Floats]  # value, gradient, information

class Order(IntEnum):
    ADJUSTMENT = 0
    GRADIENT = 1
    OBSERVED = 2
    EXPECTED = 3
    FISHER = 4

class Status(IntEnum):
    CONVERGED = 0
    SINGULAR = 1
    INVALID = 2
    STALLED = 3

class Structure(IntEnum):
    INDEPENDENCE = 0
    EXCHANGEABLE = 1
    AR1 = 2
    UNSTRUCTURED = 3

class Form(IntEnum):
    SUM = 0
    POSITIVE_SUM = 1
    EXPONENTIAL = 2
    LENGTH = 3

class PriorShape(IntEnum):
    PRIOR_FLAT = 0
    PRIOR_NORMAL = 1
    PRIOR_STUDENT = 2
    PRIOR_EXPONENTIAL = 3

class Bound(IntEnum):
    FREE = -2
    POSITIVE = -1

def standardise(columns: Sequence[_Floats], centred: bool) -> tuple[_Floats, _Floats]: ...
def describe_candidates(block: _Floats, centred: bool) -> _Floats: ...  # 3, candidates
def unscaling(centre: _Floats, scale: _Floats, intercept: bool) -> _Floats: ...
def family_derivatives(
    family: _Family,
    y: _Floats,
    weights: _Floats | None,
    eta: _Floats,  # predictors, rows
    order: int = ...,
    third: bool = ...,
    result: _Floats | None = ...,
) -> tuple[_Floats, _Floats, _Floats, _Floats]: ...
def inverse_link(link: str, eta: ArrayLike) -> _Floats: ...
def level_chances(family: _Family, eta: _Floats, thresholds: _Floats | None = ...) -> _Floats: ...
def log_factorial(y: _Floats) -> _Floats: ...
def log_factorial_totals(
    y: _Floats, weights: _Floats | None, starts: _Ints | None = ...
) -> Any: ...
def checksum(array: np.ndarray) -> int: ...
def fingerprint(x: _Floats) -> int | None: ...
def describe(y: _Floats) -> tuple[float, float, float, bool]: ...
def class_totals(
    y: _Floats, weights: _Floats | None, count: int, starts: _Ints | None = ...
) -> _Floats: ...
def long_tails(ordered: _Floats) -> _Floats: ...  # columns, 2, 3, fits
def sum_by_code(scores: _Floats, codes: _Ints, count: int) -> _Floats: ...
def products_by_run(left: _Floats, right: _Floats, starts: _Ints) -> _Floats: ...
def exceeds(matrices: _Floats, others: _Floats, factors: _Floats) -> NDArray[np.bool_]: ...
def project_responses(y: _Floats, axes: _Floats) -> _Floats: ...
def constant_responses(y: _Floats) -> NDArray[np.bool_]: ...
def eigen(matrices: _Floats) -> tuple[_Floats, _Floats]: ...

@disjoint_base
class ResidualProducts:
    def __init__(
        self, axes: _Floats, directions: _Floats, order: _Ints | None, starts: _Ints | None
    ) -> None: ...
    def of(self, y: _Floats, lengths: _Floats) -> _Floats: ...

def conditional_rows(y: _Floats, weights: _Floats, eta: _Floats, starts: _Ints) -> _Floats: ...
def shares_elsewhere(
    values: _Floats,
    codes: _Ints,
    count: int,
    order: _Ints | None,
    starts: _Ints,
    of_whole: bool = True,
) -> _Floats: ...
def group_sums(
    values: _Floats, weights: _Floats | None, order: _Ints | None, starts: _Ints
) -> _Floats: ...  # 3, groups
def sort_by_group(codes: _Ints, count: int) -> tuple[_Ints | None, _Ints]: ...
def invert(information: _Floats) -> _Floats: ...
def congruent(transform: _Floats, matrix: _Floats) -> _Floats: ...

@disjoint_base
class Arena: ...

@disjoint_base
class Source(Arena):
    rows: int
    entries: int
    effects: int
    def __init__(
        self,
        family: _Family,
        y: _Floats,
        weights: _Floats | None,
        columns: Sequence[_Floats],
        centre: _Floats,
        scale: _Floats,
        offsets: Sequence[_Floats | None],  # by predictor
        entries: Sequence[_Entry],
        effects: Sequence[_Entry] = ...,
        keys: Sequence[_Floats] = ...,
        cells: Sequence[Any] = ...,
    ) -> None: ...

@disjoint_base
class Objective(Arena):
    size: int
    rough: int
    sd_count: int
    slack: float
    segments: int
    def select(self, segment: int = ..., thinning: int = ...) -> None: ...
    def evaluate(self, params: _Floats, order: int = ...) -> _Evaluation: ...
    def evaluate_each(
        self, params: _Floats, fits: _Ints, order: int = ...
    ) -> tuple[_Floats, _Floats, _Floats]: ...

@disjoint_base
class Callback(Objective):
    def __init__(
        self, function: Callable[[_Floats, int], _Evaluation], size: int, rough: int = ...
    ) -> None: ...

@disjoint_base
class Mapped(Objective):
    def __init__(self, inner: Objective, matrix: _Floats, base: _Floats | None = ...) -> None: ...

@disjoint_base
class Jeffreys(Objective):
    def __init__(
        self, inner: Objective, adjusts: bool, strength: float = ..., shape: float | None = ...
    ) -> None: ...

@disjoint_base
class Sum(Objective):
    @property
    def parts(self) -> int: ...
    def unit_scores(self, params: _Floats, units: int) -> _Floats: ...  # units, size

@disjoint_base
class Threaded(Objective):
    def __init__(
        self, workers: list[Sum], run: Callable[[Callable[[int], None], int], None]
    ) -> None: ...
    def work(self, index: int) -> None: ...

@disjoint_base
class PooledSum(Sum):
    outer: bool
    def __init__(self, source: Source, starts: _Ints | None = ...) -> None: ...
    def predictors(
        self, params: _Floats, result: _Floats | None = ...
    ) -> _Floats: ...  # predictors, rows
    def products(self, d1: _Floats, d2: _Floats | None = ...) -> tuple[_Floats, _Floats]: ...

@disjoint_base
class ClusterScores(PooledSum):
    @property
    def squares(self) -> float: ...
    def __init__(self, source: Source, starts: _Ints | None, codes: _Ints) -> None: ...

@disjoint_base
class CandidateSum(PooledSum):
    def __init__(self, source: Source) -> None: ...
    def derivatives(
        self,
        params: _Floats,
        order: int,
        block: _Floats,
        centres: _Floats,
        scales: _Floats,
        m: int,
        incomplete: bool,
    ) -> tuple[_Floats, _Floats, _Floats, _Floats, _Floats, _Floats]: ...

@disjoint_base
class CodedSum(PooledSum):
    def __init__(
        self,
        source: Source,
        entries: _Ints,
        feeds: Sequence[tuple[object, ...]],
        size: int,
        starts: _Ints | None = ...,
    ) -> None: ...

@disjoint_base
class Bundles(Arena):
    count: int
    units: int
    segments: int
    longest: int
    def __init__(
        self,
        source: Source,
        order: _Ints | None,
        starts: _Ints,
        units: _Ints,
        size: int,
        within: bool,
        keys: _Ints | None = ...,
        segments: _Ints | None = ...,
    ) -> None: ...

@disjoint_base
class BundleSum(Sum):
    def row_slopes(self, params: _Floats) -> _Floats: ...  # predictors, rows

@disjoint_base
class ModeSum(BundleSum):
    remember: bool

@disjoint_base
class GroupedSum(ModeSum):
    def __init__(
        self,
        bundles: Bundles,
        modes: _Floats,  # groups, effects
        cells: Sequence[tuple[int, int]] = ...,
        nodes: _Floats | None = ...,  # nodes, effects
        log_weights: _Floats | None = ...,
        settling: bool = ...,
        group_weights: _Floats | None = ...,  # groups
    ) -> None: ...
    def shift_by(self, shifts: _Floats) -> None: ...  # predictors with effects, groups

@disjoint_base
class NestedSum(GroupedSum):
    # results: 1 + (1 + shifts) size, groups
    def write_to(self, results: _Floats, places: _Ints) -> None: ...

@disjoint_base
class Loadings(Arena):
    def __init__(
        self, source: Source, cells: Sequence[tuple[int, int, int]], slots: int, capacity: int
    ) -> None: ...

@disjoint_base
class JointSum(PooledSum):
    def __init__(
        self,
        source: Source,
        pattern: SparseFactor,
        cells: Sequence[tuple[int, int, int]],
        weighted: bool = ...,
    ) -> None: ...
    def assemble(self, params: _Floats, v: _Floats, values: _Floats) -> tuple[float, _Floats]: ...
    def sweep(
        self, params: _Floats, v: _Floats, inverse: _Floats, order: int, by_unit: bool = ...
    ) -> tuple[float, _Floats, _Floats, _Floats, _Floats]: ...
    def curvature(
        self, params: _Floats, v: _Floats, inverse: _Floats, move: _Floats, follows: _Floats
    ) -> tuple[_Floats, _Floats]: ...

@disjoint_base
class CrossedSum(GroupedSum):
    def cross_with(self, pattern: SparseFactor, cells: Sequence[tuple[int, int, int]]) -> None: ...
    def assemble(self, params: _Floats, v: _Floats, values: _Floats) -> tuple[float, _Floats]: ...
    def sweep(
        self, params: _Floats, v: _Floats, inverse: _Floats, order: int, by_unit: bool = ...
    ) -> tuple[float, _Floats, _Floats, _Floats, _Floats]: ...

@disjoint_base
class LinearMixed(BundleSum):
    def __init__(
        self,
        bundles: Bundles,
        cells: Sequence[tuple[int, int]],
        origins: _Floats,
        observations: _Floats | _Ints,
        weights: _Floats | None = ...,
    ) -> None: ...
    def restriction(self, params: _Floats, root: _Floats) -> _Floats: ...

@disjoint_base
class Restricted(Objective):
    def __init__(
        self,
        likelihood: Objective,
        count: int,
        constants: _Floats,
        restriction: Callable[[_Floats, _Floats], _Floats],
    ) -> None: ...

@disjoint_base
class ConditionalLogit(ModeSum):
    def __init__(self, bundles: Bundles, modes: _Floats, cuts: int = ...) -> None: ...

@disjoint_base
class ConditionalMultinomial(BundleSum):
    def __init__(self, bundles: Bundles, states: int) -> None: ...

@disjoint_base
class EffectIndex(Arena):
    size: int
    depth: int
    rows: int
    def __init__(self, index: NDArray[np.intc], size: int) -> None: ...  # depth, rows, like z
    def expand(self, z: _Floats, u: _Floats, base: _Floats, out: _Floats) -> None: ...
    def collect(self, z: _Floats, v: _Floats) -> _Floats: ...
    def collect_entries(self, z: _Floats, pooled: PooledSum, d2: _Floats) -> _Floats: ...

@disjoint_base
class SparseFactor(Arena):
    first: int
    split: int
    sparse_size: int
    def __init__(self, effects: EffectIndex, leading: int, integrated: bool = ...) -> None: ...
    def places(self) -> _Floats: ...
    def diagonal(self) -> _Ints: ...
    def eliminate(self, values: _Floats) -> None: ...
    def substitute(self, values: _Floats, right: _Floats, forward: bool) -> None: ...
    def invert(self, values: _Floats, inverse: _Floats) -> None: ...

@disjoint_base
class LevelBlocks(Arena):
    size: int
    split: int
    levels: int
    own_size: int
    sparse_size: int
    def __init__(
        self, pattern: SparseFactor, counts: Sequence[int], widths: Sequence[int]
    ) -> None: ...
    def positions(self, index: NDArray[np.intc]) -> _Ints: ...  # rows, depth

@disjoint_base
class LevelSweep(Arena):
    log_dets: _Floats
    def __init__(self, blocks: LevelBlocks, values: _Floats, roots: _Floats) -> None: ...
    def substitute(self, right: _Floats, mean: _Floats, forward: bool) -> None: ...
    def invert(self) -> _Floats: ...

@disjoint_base
class Newton(Arena):
    most: int
    expected: bool
    def expect(self, information: _Floats) -> None: ...
    def __init__(
        self, objective: Objective, unit: float, reach: float, linear: bool = ...
    ) -> None: ...
    def maximise(
        self, start: _Floats, tolerance: float = ..., screen: int = ..., polish: bool = ...
    ) -> tuple[int, int, float, _Floats, float, _Floats, _Floats]: ...
    def maximise_each(
        self,
        first: int,
        last: int,
        units: _Floats,  # fits
        params: _Floats,  # fits, size
        value: _Floats,  # fits
        information: _Floats,  # fits, size, size
        inverse: _Floats,  # fits, size, size
        least_pivot: _Floats,  # fits
        report: _Ints,  # fits, 2
        tolerance: float = ...,
        screen: int = ...,
        polish: bool = ...,
    ) -> None: ...

@disjoint_base
class LogPosterior(Objective):
    def __init__(
        self,
        likelihood: Objective,
        after: Sequence[int],
        spans: Sequence[tuple[int, int]],
        sums: _Floats,  # rows, size
        first: _Ints,  # quantities + 1
        quantities: _Floats,  # quantities, 7
    ) -> None: ...
    def expand(self, points: _Floats, count: int) -> tuple[_Floats, _Floats]: ...

@disjoint_base
class EffectDraws(GroupedSum):
    def draw(self, params: _Floats, proposals: _Floats) -> _Floats: ...

@disjoint_base
class CorrelatedRows:
    def __init__(
        self,
        structure: int,
        columns: Sequence[_Floats],
        centre: _Floats,
        scale: _Floats,
        intercept: bool,
        starts: _Ints,  # units + 1
        waves: _Ints,  # rows
        loadings: _Floats,  # rows
    ) -> None: ...
    @property
    def width(self) -> int: ...
    def whiten(
        self,
        correlation: _Floats,
        roots: _Floats,
        residuals: _Floats,
        first: int,
        last: int,
        result: _Floats,  # those units' rows, width
        scores: _Floats,  # units, width
    ) -> bool: ...
    def decaying_products(self, values: _Floats, alpha: float) -> tuple[float, float, float]: ...

def value_and_gradient(objective: Mapped, point: _Floats) -> tuple[float, _Floats]: ...

@disjoint_base
class Tally:
    @property
    def count(self) -> int: ...
    def __call__(self, z: _Floats) -> dict[str, _Floats]: ...

@disjoint_base
class Factors(Arena):
    rows: int
    groups: int
    slopes: int
    size: int
    dense_size: int
    def __init__(
        self,
        starts: _Ints,
        slopes: Sequence[_Floats],
        terms: Sequence[tuple[_Ints, int, _Floats | None]],
        dense_terms: int,
    ) -> None: ...

@disjoint_base
class TableSum(Arena):
    def work(self, worker: int) -> None: ...

@disjoint_base
class Sweep(TableSum):
    width: int
    ridge: float
    lean: float
    def __init__(
        self, source: Source, factors: Factors, threads: int, run: Callable[..., None]
    ) -> None: ...
    def evaluate(
        self,
        weights: _Floats | None,
        eta: _Floats | None,
        trial: _Floats | None,
        step: _Floats | None,
        effect_step: _Floats | None,
        log_shape: float,
        expected: bool,
        positive: bool,
        least: float,
        loss: float,
        equations: bool,
        scores: _Floats | None = None,
        by_row: bool = False,
        left: _Floats | None = None,
        derivatives: _Floats | None = None,
    ) -> tuple[_Floats, *tuple[float, ...]]: ...
    def condition(self) -> None: ...
    def projections(self, given: _Floats | None = None) -> _Floats: ...

@disjoint_base
class Laplacian(Arena):
    def __init__(self, size: int) -> None: ...

@disjoint_base
class Spells(Arena):
    count: int
    fewest: int
    def __init__(self, factors: Factors, merge: bool) -> None: ...

@disjoint_base
class Reduced(TableSum):
    sparse: bool
    iterations: int
    def __init__(self, sweep: Sweep, spells: Spells, sparse: bool, threads: int) -> None: ...
    def prepare(self, afresh: bool, pinned: NDArray[np.bool_] | None = None) -> None: ...
    def solve(
        self, goals: _Floats, forcing: float, slack: float = 0.0
    ) -> tuple[_Floats, _Floats]: ...
    def effect_step(self, step: _Floats) -> _Floats: ...
    def solved(self, right: _Floats, goals: _Floats, forcing: float) -> _Floats: ...

@disjoint_base
class Rank(Arena):
    rank: int
    exact: bool
    redundant: NDArray[np.bool_]
    def __init__(self, factors: Factors, weights: _Floats | None) -> None: ...

def by_row(values: _Floats, starts: _Ints) -> _Floats: ...
def spacious(count: int, dtype: DTypeLike = ...) -> NDArray[Any]: ...
def converted(array: NDArray[Any], dtype: DTypeLike) -> NDArray[Any]: ...
def taken(values: NDArray[Any], places: _Ints) -> NDArray[Any]: ...
def present_levels(
    codes: _Ints, count: int, kept: NDArray[np.bool_] | None = None
) -> NDArray[np.bool_]: ...
def tied_levels(
    ours: _Ints, first: int, theirs: _Ints, count: int, sides: _Floats, live: NDArray[np.bool_]
) -> tuple[NDArray[np.intc], NDArray[np.bool_]]: ...
def products_within(
    places: NDArray[np.int32],
    values: _Floats,
    own: int,
    weights: _Floats,
    bases: _Floats,
    starts: _Ints,
    size: int,
    height: int,
) -> _Floats: ...
def level_ranges(values: _Floats, weights: _Floats | None, codes: _Ints, count: int) -> _Floats: ...
def drop_singletons(
    codes: Sequence[_Ints],
    counts: Sequence[int],
    kept: NDArray[np.bool_],
    repeated: NDArray[np.bool_] | None,
) -> None: ...
