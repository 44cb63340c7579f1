"""A model's likelihood on rows in memory. Only this, and its kernels, pass over the rows."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np

from panelglm._design import MAIN, Floats, Grouping, Ints, Mask, copied
from panelglm._dummies import any_coded, by_cells, row_blocks, without_dummies
from panelglm._estimation.basis import Basis, Products, sketch, triangle_of
from panelglm._estimation.layout import Entry, Layout
from panelglm._estimation.solve import MANY_ROWS, shared_among
from panelglm._families.base import STILL, Family
from panelglm._kernels import EXPECTED, core
from panelglm._options import thread_count
from panelglm._rows import ByFit, Rows

# Of a sum of squares: the value, gradient and products; and the columns' own squares.
Squares = tuple[float, Floats, Floats, Floats]


class Penalty(NamedTuple):
    """What is taken from a likelihood for its bias: a quadratic that is zero at the estimates."""

    centre: Floats
    slopes: Floats
    curvature: ByFit  # in the last param

    def less(self, objective: core.Objective) -> core.Objective:
        def evaluate(params: Floats, order: int) -> tuple[float, Floats, Floats]:
            value, gradient, information = objective.evaluate(params, order)
            move = params - self.centre
            # Far from the estimates the slope stays as it is, which keeps the penalty's sign.
            near = min(max(move[-1], -1.0), 1.0)
            gradient -= self.slopes
            gradient[-1] -= self.curvature * near
            information[-1, -1] += self.curvature * (near == move[-1])
            value -= self.slopes @ move + self.curvature * near * (move[-1] - near / 2)
            return value, gradient, information

        return core.Callback(evaluate, objective.size)


class JeffreysPenalty(NamedTuple):
    """Firth's: half the log-determinant of the coefficients' expected information."""

    dispersion: float = 1.0  # what it is multiplied by, as the kernel's value has been
    log_shape: float | None = None  # at which it holds theta
    span: Floats | None = None  # orthonormal directions that hold all the information, if not all

    def added_to(self, objective: core.Objective, by_row: bool) -> core.Objective:
        """Only a sum `by_row` has the slopes of its information."""
        if self.span is None:
            return core.Jeffreys(objective, by_row, self.dispersion, self.log_shape)
        within = self._replace(span=None).added_to(core.Mapped(objective, self.span), by_row)
        return core.Mapped(within, self.span.T)


class Settings(NamedTuple):
    """How the likelihood is evaluated."""

    nodes: int = 1  # of a quadrature rule, in each dimension
    settled: bool = False  # the rule is as good as the integral, whose Hessian then serves
    origin: Floats | None = None  # where the search began
    remember: bool = True  # each search for the groups' modes starts where the last one ended
    penalty: Penalty | None = None
    lags: Any = None  # of the response, whose scores are to be corrected
    integrated: int = 0  # of several random terms, the one that `nodes` are for
    outer_nodes: tuple[int, ...] = ()  # for the factors that it is nested in; if none, `nodes` too
    large: bool = False  # all the data, of which these rows may be a partition
    jeffreys: JeffreysPenalty | None = None
    equations: Any = None  # that the estimates solve in the score's place, and which give `scores`
    pairs: Any = None  # what the scores of weighted pairs need of all the data


class Likelihood(ABC):
    """It keeps its kernels' scratch, so each search, and each thread, works on its own `fork`."""

    moved: ByFit = 0  # the observations that `at_limit` has set aside

    def __init__(self, rows: Rows, family: Family, layout: Layout, threads: int | None) -> None:
        self.rows, self.family, self.layout, self.threads = rows, family, layout, threads
        self.y, self.weights = rows.y, rows.weights
        self.offsets = family.offsets(rows)
        if layout.scale != 1.0:
            self._rescale(layout.scale)
        self.columns: tuple[Floats, ...] = ()
        for part, basis in layout.bases.items():
            self.columns += basis.columns(rows.design.part(part).columns)

    def _rescale(self, scale: float) -> None:
        """Divide the response, less its offset, and with it any dispersion that has a formula."""
        main = self.rows.design.main
        self.y = (self.y if main.offset is None else self.y - main.offset) / scale
        self.offsets[0] = None
        if main.intercept and abs(self.y[0]) > 1e3:
            # Taken from both sides, so that it cancels the intercept before small terms are added.
            self.offsets[0] = np.full(len(self.y), -self.y[0])
            self.y -= self.y[0]
        if self.family.shape_formula:
            own = np.zeros(len(self.y)) if self.offsets[-1] is None else self.offsets[-1]
            self.offsets[-1] = own - 2 * math.log(scale)

    def fork(self) -> Self:
        return self

    def inherit(self, other: Self, params: Floats) -> None:  # noqa: B027
        """Begin at the groups' effects of a fit to the same rows with fewer columns.

        `params` are its estimates, with zero for the other columns.
        """

    @abstractmethod
    def objective(self, settings: Settings) -> core.Objective:
        """The log-likelihood of the params, less `constant`."""

    @abstractmethod
    def scores(self, params: Floats, settings: Settings) -> tuple[Floats, Grouping | None]:
        """Each independent unit's gradient, and the grouping that gives the units (None: rows)."""

    def scores_within(
        self, params: Floats, settings: Settings, clusters: set[str]
    ) -> tuple[Floats, Grouping | None]:
        """The same, for any units that lie within these clusters. Larger ones may be quicker."""
        return self.scores(params, settings)

    def constant(self) -> ByFit:
        return self.family.constant(self.rows)

    def effects(self, params: Floats) -> dict[str, Floats]:
        """By grouping factor, the intercepts or conditional modes, as groups by effects."""
        return {}

    def uninformative(self) -> np.ndarray:
        """By grouping factor, how many groups say nothing of the coefficients."""
        return np.zeros(len(self.rows.design.groupings), np.intp)

    def informative_weights(self) -> Floats | None:
        """The weights, with zero for rows that say nothing of the main coefficients."""
        return self.family.informative_weights(self.rows)

    def informative_rows(self) -> Mask | None:
        """Those that count in small-sample factors, and whose clusters count; None for all."""
        return None if self.rows.weights is None else self.rows.weights > 0

    def idle_df(self) -> ByFit:
        """The observations in the other rows, less the intercepts that are spent on them."""
        return self.moved

    def at_limit(self, params: Floats, path: Floats) -> Self:
        """With the rows set aside that this path of separation takes to their limit."""
        before, after = (self.predictors(params + k * path)[0] for k in (0, 1))
        moved, weights, other = (
            np.abs(after - before) > STILL,
            self.informative_weights(),
            copied(self),
        )
        other.moved = self.rows.observations(moved if weights is None else moved & (weights > 0))
        return other

    def group_copies(self) -> Floats | None:
        """How many of each group there are, if frequencies count whole groups."""
        return None

    def apply(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """So that `Data.total` can run any function of a likelihood where its rows are."""
        return function(self, *arguments)

    def within(self, x: Floats) -> Floats:
        """Columns by rows, less what the groups' intercepts explain."""
        return x

    def predictors(self, params: Floats) -> Floats:
        """The kernel's predictors by rows, with any absorbed intercepts."""
        entries = self.layout.for_kernel(params)[..., : len(self.layout.entries)]
        return core.PooledSum(self.source(), self.rows.starts).predictors(entries)

    def standardised_rows(self, params: Floats) -> tuple[Floats, Floats, Floats]:
        """By row of a GLM: the kernel's value, the working weight's root, and Pearson's residual.

        The residual's sign is that of the row's score.
        """
        predictors = self.predictors(params)
        values, d1, d2 = family_by_row(self).derivatives(self.y, self.weights, predictors, EXPECTED)
        roots = np.sqrt(np.abs(d2[0]))
        return values, roots, d1[0] / (roots + 1e-150)

    def whitened(self, params: Floats) -> tuple[Floats, Ints | None]:
        """Rows of a GLM's columns and then its residual, uncorrelated and of one variance.

        And which of the design's rows they are, if not all in order.
        """
        basis, (_, roots, residuals) = self.layout.bases[MAIN], self.standardised_rows(params)
        x = basis.standardised(self.rows.design.main.columns) * roots if len(basis.centre) else ()
        return np.column_stack([*[roots] * basis.intercept, *x, residuals]), None

    def whitened_products(self, params: Floats, clusters: Grouping) -> Floats | None:
        """Those of each cluster's `whitened` rows, if whitening fills in coded columns."""
        return None

    def pearson(self, params: Floats) -> ByFit:
        """The sum of the squared Pearson residuals."""
        weights, predictors = self.informative_weights(), self.predictors(params)
        _, d1, d2 = self.family.derivatives(self.y, weights, predictors, EXPECTED)
        counted = (d2[0] < 0) & np.isfinite(d2[0])
        roots = np.where(counted, d1[0], 0.0) / np.sqrt(np.where(counted, -d2[0], 1.0))
        return self.rows.reduce(roots**2)

    def weights_for(self, part: str, rows: Mask | None = None) -> Floats | None:
        """Under which these rows inform a part's coefficients."""
        weights = self.informative_weights() if part == MAIN else self.rows.weights
        return weights if rows is None else np.where(rows, 1.0 if weights is None else weights, 0.0)

    def squares_within(self, coefficients: Floats, weights: Floats | None) -> Squares | None:
        """`coded.least_squares` of the main columns, given any absorbed effects."""
        return None

    def products(self, part: str, before: dict[str, Basis], unit: float) -> Products:
        """Of a part's standardised columns, after its intercept and the columns `before`."""
        design, basis = self.rows.design, self.layout.bases[part]
        weights = self.weights_for(part)
        root = np.ones(design.rows) if weights is None else np.sqrt(weights / unit)
        first = [np.ones((int(basis.intercept), design.rows))]
        first += [own.standardised(design.part(name).columns) for name, own in before.items()]
        given, squares = basis.columns(design.part(part).columns), []
        blocks, sums = [slice(None)], None
        if any_coded(given):  # a few columns at a time, of which only a sketch is kept
            blocks = row_blocks(len(given), design.rows // 2)
            sums = sketch(design.rows, len(given) + sum(map(len, first)))

        def reduced(x: Floats) -> Floats:
            return x if sums is None else (x * root) @ sums

        pieces = list(map(reduced, first))
        for own in blocks:
            x = np.array(given[own], float)
            x -= basis.centre[own, None]
            x *= basis.scale[own, None]
            squares.append(np.einsum("ji,ji,i->j", x, x, root * root))
            pieces.append(reduced(self.within(x) if part == MAIN else x))
        triangle = triangle_of(pieces, root if sums is None else np.ones(sums.shape[1]))
        return Products(triangle, np.concatenate(squares), float(root @ root))

    def source(
        self,
        family: Family | None = None,
        entries: tuple[Entry, ...] | None = None,
        effects: tuple[Entry, ...] = (),
        keys: tuple[Floats, ...] = (),
        slopes: tuple[Floats, ...] = (),
        term: int = 0,
    ) -> core.Source:
        """The kernels' table. The random `term`'s `slopes` follow the parts' columns."""
        bases = [*self.layout.bases.values(), *self.layout.effect_bases[term : term + bool(slopes)]]
        centre, scale = bases[0][:2]
        if len(bases) > 1:
            centre = np.concatenate([basis.centre for basis in bases])
            scale = np.concatenate([basis.scale for basis in bases])
        columns, cells = self.columns, []
        if any_coded(columns):
            columns, cells = without_dummies(columns), by_cells(columns)
        table = self.y, self.weights, columns + slopes, centre, scale, self.offsets
        kernel = (family or self.family).kernel
        return core.Source(kernel, *table, entries or self.layout.entries, effects, keys, cells)

    def assemble(
        self, make: Callable[[], core.Sum], rough: int = -1, heavy: bool = False
    ) -> core.Objective:
        """The objective from a maker of kernels."""
        return self.mapped(self.threaded(make, heavy), rough)

    def threaded(self, make: Callable[[], core.Sum], heavy: bool) -> core.Objective:
        """`heavy` kernels repay threads on fewer rows."""
        worthwhile = len(self.y) >= (MANY_ROWS // 8 if heavy else MANY_ROWS)
        return shared_among(thread_count(self.threads), make) if worthwhile else make()

    def mapped(self, objective: core.Objective, rough: int) -> core.Objective:
        """Of the params, from one of the kernel's own parameters."""
        if self.layout.mapping is not None:
            objective = core.Mapped(objective, self.layout.mapping)
        objective.rough, objective.sd_count = rough, self.layout.variance_count
        return objective

    def unit_scores(self, kernel: core.Sum, params: Floats, units: int) -> Floats:
        scores = kernel.unit_scores(self.layout.for_kernel(params), units)
        return scores if self.layout.mapping is None else scores @ self.layout.mapping


def family_by_row(likelihood: Likelihood) -> Family:
    """The family, with a kernel that takes each stacked fit's own shape."""
    family = likelihood.family
    return (
        family.but(shape_formula=True)
        if family.shaped and likelihood.rows.starts is not None
        else family
    )
