"""Arrays are C-contiguous float64 or intp. The .pxi files give each kernel's equations."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from panelglm._design import Floats, Ints
from panelglm._families import Family

_Entry = tuple[int, int, int]  # slot, column, level
_Evaluation = tuple[float, Floats, Floats]  # value, gradient (size), information (size, size)

KINDS: tuple[str, ...]
LINKS: tuple[str, ...]
VARIANCES: tuple[str, ...]

def standardise(
    columns: Sequence[Floats], centred: bool, intercept: bool
) -> tuple[Floats, Floats, Floats]: ...
def family_derivatives(
    family: Family,
    y: Floats,
    weights: Floats | None,
    eta: Floats,  # slots, rows
    order: int = ...,
    third: bool = ...,
    result: Floats | None = ...,
) -> tuple[Floats, Floats, Floats, Floats]: ...
def inverse_link(link: str, eta: ArrayLike) -> Floats: ...
def log_factorial(y: Floats) -> Floats: ...
def fingerprint(x: Floats) -> int | None: ...
def describe(y: Floats) -> tuple[float, float, float, bool]: ...
def group_sums(
    values: Floats, weights: Floats | None, order: Ints | None, starts: Ints
) -> Floats: ...  # 3, groups
def sort_by_group(codes: Ints, count: int) -> tuple[Ints | None, Ints]: ...
def invert(information: Floats) -> Floats: ...

class Arena: ...

class Source(Arena):
    rows: int
    entries: int
    effects: int
    def __init__(
        self,
        family: Family,
        y: Floats,
        weights: Floats | None,
        columns: Sequence[Floats],
        centre: Floats,
        scale: Floats,
        offsets: Sequence[Floats | None],  # by slot
        entries: Sequence[_Entry],
        effects: Sequence[_Entry] = ...,
        keys: Sequence[Floats] = ...,
    ) -> None: ...

class Objective(Arena):
    size: int
    rough: int
    spreads: int
    segments: int
    def select(self, segment: int = ..., thinning: int = ...) -> None: ...
    def evaluate(self, theta: Floats, order: int = ...) -> _Evaluation: ...

class Callback(Objective):
    def __init__(
        self, function: Callable[[Floats, int], _Evaluation], size: int, rough: int = ...
    ) -> None: ...

class Mapped(Objective):
    def __init__(self, inner: Objective, matrix: Floats, base: Floats | None = ...) -> None: ...

class Sum(Objective):
    @property
    def parts(self) -> int: ...
    def unit_scores(self, theta: Floats, units: int) -> Floats: ...  # units, size

class Threaded(Objective):
    def __init__(
        self, workers: list[Sum], run: Callable[[Callable[[int], None], int], None]
    ) -> None: ...
    def work(self, index: int) -> None: ...

class Pooled(Sum):
    def __init__(self, source: Source, starts: Ints | None = ...) -> None: ...
    def predictors(self, theta: Floats, result: Floats | None = ...) -> Floats: ...  # slots, rows
    def products(self, d1: Floats, d2: Floats | None = ...) -> tuple[Floats, Floats]: ...

class Bundles(Arena):
    count: int
    units: int
    segments: int
    longest: int
    def __init__(
        self,
        source: Source,
        order: Ints | None,
        starts: Ints,
        units: Ints,
        size: int,
        within: bool,
        keys: Ints | None = ...,
        segments: Ints | None = ...,
    ) -> None: ...

class BundleSum(Sum):
    def row_slopes(self, theta: Floats) -> Floats: ...  # slots, rows

class ModeSum(BundleSum):
    remember: bool

class Grouped(ModeSum):
    def __init__(
        self,
        bundles: Bundles,
        modes: Floats,  # groups, effects
        cells: Sequence[tuple[int, int]] = ...,
        nodes: Floats | None = ...,  # nodes, effects
        log_weights: Floats | None = ...,
        settling: bool = ...,
    ) -> None: ...

class Linear(BundleSum):
    def __init__(
        self, bundles: Bundles, cells: Sequence[tuple[int, int]], origin: Floats
    ) -> None: ...

class Conditional(ModeSum):
    def __init__(self, bundles: Bundles, modes: Floats, cuts: int = ...) -> None: ...

class Lattice(BundleSum):
    def __init__(self, bundles: Bundles, states: int) -> None: ...

class Effects(Arena):
    size: int
    depth: int
    rows: int
    def __init__(self, index: NDArray[np.intc], size: int) -> None: ...  # depth, rows, like z
    def expand(self, z: Floats, u: Floats, base: Floats, out: Floats) -> None: ...
    def collect(self, z: Floats, v: Floats) -> Floats: ...
    def sensitivities(
        self, spread: Floats, d2: Floats, u: Floats, slope: Floats, v: Floats, d1: Floats
    ) -> None: ...
    def collect_entries(self, z: Floats, pooled: Pooled, d2: Floats) -> Floats: ...

class SparseFactor(Arena):
    split: int
    sparse_size: int
    def __init__(self, effects: Effects, leading: int) -> None: ...
    def diagonal(self) -> Ints: ...
    def assemble(self, z: Floats, d2: Floats, values: Floats) -> None: ...
    def eliminate(self, values: Floats) -> None: ...
    def substitute(self, values: Floats, right: Floats, forward: bool) -> None: ...
    def invert(self, values: Floats, inverse: Floats) -> None: ...
    def apply_inverse(self, inverse: Floats, z: Floats, result: Floats) -> None: ...

class Newton(Arena):
    most: int
    def __init__(
        self, objective: Objective, unit: float, reach: float, linear: bool = ...
    ) -> None: ...
    def maximise(
        self, start: Floats, tolerance: float = ..., screen: int = ..., polish: bool = ...
    ) -> tuple[int, int, float, Floats, float, Floats, Floats]: ...
    def maximise_each(
        self,
        first: int,
        last: int,
        theta: Floats,  # fits, size
        value: Floats,
        inverse: Floats,  # fits, size, size
        report: Ints,  # fits, 2
        tolerance: float = ...,
        screen: int = ...,
        expected: bool = ...,
    ) -> None: ...

class Density(Objective):
    def __init__(
        self,
        likelihood: Objective,
        after: Sequence[int],
        spans: Sequence[tuple[int, int]],
        sums: Floats,  # rows, size
        first: Ints,  # quantities + 1
        quantities: Floats,  # quantities, 7
    ) -> None: ...
    def expand(self, points: Floats, count: int) -> tuple[Floats, Floats]: ...

class EffectDraws(Grouped):
    def draw(self, theta: Floats, proposals: Floats) -> Floats: ...

def value_and_gradient(objective: Mapped, point: Floats) -> tuple[float, Floats]: ...

class Tally:
    @property
    def count(self) -> int: ...
    def __call__(self, z: Floats) -> dict[str, Floats]: ...
