"""What every family answers. Its log-likelihood and derivatives are its kernel's."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any, ClassVar, NamedTuple, NoReturn, Self

import numpy as np
from numpy.random import Generator

from panelglm._design import MAIN, SHAPE, Design, Floats, Grouping, Ints, Mask
from panelglm._errors import (
    DataError,
    ModelError,
    PanelGLMWarning,
    RowError,
    SeparationWarning,
    inapplicable,
)
from panelglm._families.links import Link
from panelglm._kernels import OBSERVED, core
from panelglm._options import PRECISION, Options
from panelglm._parameters import Block, Parameters, name_parameters
from panelglm._rows import ByFit, Outcome, Rows, Target

STEP = 1e-4  # on a scale where effects are of order one; differences of differences keep 7 digits
STILL = 1e-2  # a smaller drift along the path to infinity is rounding
FAR = 1e3  # a logit this large gives a probability of exactly 0 or 1

MOST_LEVERAGE = 0.5
SECOND_ORDER = 0.7  # from simulations: the bias left in log(theta), times a unit's rows squared
AddUp = Callable[[Any], Any]  # extends a sum over the rows in hand to all the partitions
OverRows = Callable[..., Any]  # function(rows, *arguments), added over all the data
Notice = str | PanelGLMWarning  # a line for the summary, which may be a warning too


class Predictors(NamedTuple):
    """A family's linear predictors on some rows."""

    eta: Floats  # the main part's, as blocks by rows
    second: Floats | None  # the zero part's or the thresholds; one column if the rows share them
    log_shape: Any  # a number, or one for each row
    # Of the random effects that remain to be integrated over: a variance for each row. With several
    # predictors it is 1 or 0, for whether any remain; and by random term, `roots` has a root of its
    # covariance and `unseen` the rows that lack its effects.
    variance: Floats | None = None
    roots: Floats | None = None
    unseen: Mask | None = None

    @property
    def shape_value(self) -> Any:
        return np.exp(np.clip(self.log_shape, -700, 700))

    def take(self, rows: Ints) -> "Predictors":
        """Those rows, with nothing left to integrate over."""
        second = self.second
        if second is not None and second.shape[1] > 1:
            second = second[:, rows]
        log_shape = self.log_shape[rows] if np.ndim(self.log_shape) else self.log_shape
        return Predictors(self.eta[:, rows], second, log_shape)


class Pilot(NamedTuple):
    """A simpler model, whose rough estimates start one part's coefficients, or all."""

    family: "Family"
    part: str | None = None
    respond: Callable[[Rows], Rows] | None = None  # its own responses and weights
    lowered: str | None = None  # a part whose intercept is then lowered by one


class Boundary(NamedTuple):
    """Estimates that go to infinity along `direction`, and what that means."""

    values: Floats
    direction: Floats
    aliased: Mask
    separated: Mask  # the infinite coefficients that no note explains
    notes: tuple[Notice, ...] = ()


def pushed(values: Floats, drift: Floats, distance: float) -> Floats:
    return values + np.where(np.abs(drift) > STILL, np.copysign(distance, drift), 0.0)


@dataclass(frozen=True)
class Family(ABC):
    """The name is only ever printed. Numbers by fit may have a leading axis of fits."""

    name: str
    link: Link
    free_dispersion: bool = False  # a parameter of the likelihood, not Pearson's estimate after it
    has_likelihood: bool = True  # a quasi family gives a mean and a variance, but no distribution
    levels: tuple[str, ...] = ()  # those that have a column each in predictions
    base: int = 0  # the position of the level that the others are compared with
    precisions: bool = False  # the weights divide the variance; else they multiply the log-density
    shape_formula: bool = False  # the shape has coefficients of its own, and differs by row

    likelihood_kernel: ClassVar[str]
    variance_kernel: ClassVar[str | None] = None
    links: ClassVar[tuple[Link, ...]]  # the default first
    support: ClassVar[tuple[float, float]]  # of the mean
    formula_options: ClassVar[dict[str, bool]] = {}  # for `build_design`
    has_dispersion: ClassVar[bool] = False  # even where it has a likelihood
    shape_moves_mean: ClassVar[bool] = False
    bounded_parameters: ClassVar[int] = 0  # that have a simpler family at an end of their range
    has_theta: ClassVar[bool] = False  # a shape of its own, which `Fit.theta` reports
    theta_name: ClassVar[str] = "Theta"
    theta_ends: ClassVar[tuple[str, str] | None] = None  # what a theta of zero means, and infinity
    shape_power: ClassVar[float] = 1.0  # the shape is this power of what a formula gives the log of
    shape_ratio: ClassVar[str] = "theta"  # the name of that
    has_classes: ClassVar[bool] = False  # the means are the chances of levels
    has_levels: ClassVar[bool] = False  # and there is one for each level
    ordered: ClassVar[bool] = False
    counts: ClassVar[bool] = False
    has_trials: ClassVar[bool] = False  # which weights count, and `draw` takes
    absorbs: ClassVar[bool] = True  # one predictor has all that fe() would absorb
    # The rows a level from which the default `intercept_bias` holds; 0 if it is not used.
    rows_to_correct: ClassVar[int] = 0
    biased_by_intercepts: ClassVar[bool] = False  # its slopes, given one for each few rows
    plateaus: ClassVar[tuple[str, ...]] = ()  # parts in whose tails the likelihood levels off
    # For each of two parts, the way in which its predictor alone makes a zero certain, or 0.
    towards_zero: ClassVar[tuple[int, ...]] = ()
    summary_residuals: ClassVar[str | None] = "deviance"
    # What a stratum's outcomes are conditioned on to remove its intercept, and under which link.
    conditioning: ClassVar[tuple[str, Link] | None] = None
    instead_of_strata: ClassVar[str] = "fe()"

    # What it is.

    @cached_property
    def dispersed(self) -> bool:
        """Whether it has one dispersion for all rows."""
        return (self.has_dispersion or not self.has_likelihood) and not self.shape_formula

    @property
    def has_deviance(self) -> bool:
        """As a GLM: with leverages, and a saturated model."""
        return False

    @property
    def has_silent_rows(self) -> bool:
        """Whether a fitted row may say nothing of one part, as a zero that the other explains."""
        return bool(self.towards_zero)

    @property
    def precise_by_default(self) -> bool:
        """Whether weights are taken to be precisions."""
        return self.has_dispersion or not self.has_likelihood

    @property
    def in_response_units(self) -> bool:
        """Whether the predictor is, so that a search with a free dispersion must scale it."""
        return False

    @property
    def thresholds(self) -> Floats:
        """From their parameters."""
        return np.empty((0, 0))

    @property
    def discrete(self) -> bool:
        return self.counts or self.has_classes

    @property
    def latent_variance(self) -> float | None:
        """Of the residual behind a response that is a latent one cut at thresholds."""
        return self.link.latent_variance if self.has_classes else None

    @property
    def linear(self) -> bool:
        return False

    @property
    def matches_totals(self) -> bool:
        """Whether a level's intercept is the log of its total over the total of its means."""
        return False

    @property
    def rugged(self) -> bool:
        """Whether the likelihood often has several maxima."""
        return self.link.heavy_tails

    @cached_property
    def shaped(self) -> bool:
        """Whether the log of one shape, theta or the dispersion, follows the coefficients."""
        return (self.has_theta or self.free_dispersion) and not self.shape_formula

    @cached_property
    def has_one_theta(self) -> bool:
        return self.has_theta and self.shaped

    @cached_property
    def ends_in_shape(self) -> bool:
        """Whether the kernel's last predictor is the log of a shape."""
        return self.shaped or self.shape_formula

    @cached_property
    def starts_with_shape(self) -> bool:
        """Whether even a pooled search needs a start for a dispersion, or a shape's formula."""
        return self.shape_formula or (self.dispersed and self.with_dispersion(False).shaped)

    @cached_property
    def profiled(self) -> bool:
        """Whether the kernel holds the dispersion at one, and Pearson's estimate follows."""
        return self.dispersed and not self.free_dispersion

    @property
    def expected_errors(self) -> bool:
        """Whether errors come from an expected information that is not the observed one."""
        return False

    @property
    def has_fisher_information(self) -> bool:
        """Whether its kernel has the coefficients' expected information, and the slopes of that."""
        return self.likelihood_kernel in ("GLM", "NEGBIN", "ORDINAL", "MULTINOMIAL")

    @property
    def predictor_count(self) -> int:
        return 1 + self.ends_in_shape

    @cached_property
    def kernel(self) -> tuple[str, str, str | None, int, int, bool, bool, bool]:
        codes = self.likelihood_kernel, self.link.kernel, self.variance_kernel
        sizes = self.predictor_count, len(self.levels), self.ends_in_shape
        return *codes, *sizes, self.precisions, self.shape_formula

    def but(self, **changes: Any) -> Self:
        return _changed(self, **changes)

    def with_dispersion(self, free: bool) -> Self:
        return self.but(free_dispersion=free) if self.dispersed else self

    def with_limits(self, limits: tuple[float, float]) -> Self:
        raise ModelError(f'censored() needs family="tobit", not "{self.name}".')

    def in_units_of(self, scale: float) -> Self:
        """For a response that is divided by it."""
        return self

    def with_shape_formula(self) -> Self:
        if not (self.has_likelihood and (self.has_theta or self.has_dispersion)):
            raise ModelError(
                f"dispformula= models a theta or a dispersion, and {self.name} has none in its "
                "likelihood; use negbin for counts, betabinomial for trials, or ordinal for the "
                "scale of a binary outcome."
            )
        return self.but(shape_formula=True)

    def same_as(self, other: "Family") -> bool:
        same = type(self) is type(other) and self.link is other.link
        return same and self.has_likelihood == other.has_likelihood

    def has_on_boundary(self, other: "Family") -> bool:
        return False

    # Its options and parameters.

    @classmethod
    def mixed_links(cls) -> tuple[Link, ...]:
        """Those under which normal effects keep the mean in range."""
        return tuple(link for link in cls.links if link.unbounded)

    def check_design(self, design: Design, options: Options) -> None:
        """Raise for any option or term that the family would ignore."""
        if options.thresholds != "flexible" or options.nominal is not None:
            option = "thresholds" if options.nominal is None else "nominal"
            raise inapplicable(
                option, "ordinal models without strata(), which removes the thresholds"
            )
        if options.reference is not None:
            raise inapplicable("reference", "multinomial models")
        if self.shape_formula and (design.absorbed or design.strata is not None):
            raise ModelError(
                "dispformula= has no estimator beside fe() or strata(): the units' intercepts "
                "would bias it. Use (1 | id), with between(x) for effects correlated with x."
            )

    def check_weight_type(self, options: Options) -> None:
        if options.weight_type == PRECISION:
            raise ModelError(
                f"A {self.name} response has no variance for weights to divide; use weight_type="
                '"frequency" or "sampling", or an offset() for an exposure.'
            )

    def shares_of_trials(self, design: Design) -> Mask | None:
        """The rows whose response shows that the weights are its trials."""
        return None

    def blocks(self, own_intercept: bool) -> tuple[Block, ...]:
        return (Block(),)

    def parameters(self, design: Design, own_intercept: bool) -> Parameters:
        """Without `own_intercept`, the groups' intercepts take the main part's place."""
        parts = [
            (part, matrix.intercept and (own_intercept or part != MAIN), matrix.names)
            for part, matrix in design.parts.items()
        ]
        blocks = self.blocks(own_intercept)
        if self.shape_formula:
            feeds = ((self.predictor_count - 1, -1, self.shape_power),)
            blocks += (Block(SHAPE, "disp_", feeds=feeds),)
        return name_parameters(blocks, tuple(parts), self.shaped)

    def with_levels(self, levels: tuple[str, ...], base: int, options: Options) -> Self:
        return self

    def on_levels(self, design: Design, options: Options, add_up: AddUp = np.asarray) -> Self:
        """With the levels of this design's response, where they decide its predictors."""
        return self

    def levels_named_in(self, names: list[str], reference: object) -> list[str] | None:
        """For a power analysis, the levels that the user's coefficients speak of."""
        return None

    # Its response.

    def read(
        self, design: Design, starts: Ints | None = None, add_up: AddUp = np.asarray
    ) -> tuple[Rows, Outcome]:
        """Code the response, and check each row."""
        response = design.response
        assert response is not None
        rows = self.code(design, starts, add_up)
        outcome, whole = rows.summarise(Target(response.name, response.levels, response.classes))
        low, high = outcome.low, outcome.high
        self.check_range(rows, *((low, high) if starts is None else (low.min(), high.max())))
        if not whole and (fractional := self.fractional(rows)) is not None:
            outcome = outcome._replace(fractional=rows.reduce(fractional))
        if (by_class := self.class_weights(rows)) is not None:
            outcome = outcome._replace(by_class=by_class)
        return rows, outcome

    def class_weights(self, rows: Rows) -> Floats | None:
        """Of each kind of row that the estimates cannot do without."""
        return None

    def code(self, design: Design, starts: Ints | None, add_up: AddUp) -> Rows:
        response = design.response
        assert response is not None
        if response.second is not None:
            raise ModelError('cbind() gives successes and failures, which needs family="binomial".')
        if response.levels is not None:
            self.check_levels(response.name, response.levels)
        return Rows(design, response.values, design.weights, None, starts)

    def check_levels(self, name: str, levels: tuple[str, ...]) -> None:
        if levels != ("FALSE", "TRUE"):
            raise DataError(
                f'family="{self.name}" needs numbers, but {name!r} has the levels '
                f'{first_few(levels)}; use "binomial", "ordinal" or "multinomial".'
            )

    def check_range(self, rows: Rows, low: float, high: float, limit: float = 1e100) -> None:
        """Squares and cubes of responses past the limit would overflow."""
        if low < self.support[0]:
            self.refuse(rows.design, "values of zero or more", rows.y < 0, "negative values")
        if max(high, -low) > limit:
            larger = np.abs(rows.y) > limit
            self.refuse(rows.design, f"values under {limit:.0e}", larger, "larger values")

    def refuse(self, design: Design, needs: str, bad: Mask, what: str) -> NoReturn:
        assert design.response is not None
        row = int(np.argmax(bad))
        row = row if design.used is None else int(np.flatnonzero(design.used)[row])
        raise RowError(
            f'family="{self.name}" needs {needs}, but {design.response.name!r} has '
            f"{int(bad.sum())} {what} (first at row "
            f"{row if design.index is None else design.index[row]}); correct or drop those rows, "
            "or choose another family."
        )

    def fractional(self, rows: Rows) -> Mask | None:
        """The rows whose counts are not whole, if the likelihood is one of counts."""
        return None

    def lacks_a_class(self, outcome: Outcome) -> DataError:
        return DataError(f"A level of {outcome.target.name!r} has no rows.")

    def can_be_overdispersed(self, outcome: Outcome) -> bool:
        """Whether it takes the dispersion to be one, which the data may contradict."""
        return False

    def events(self, outcome: Outcome) -> float | None:
        return None

    # Where a search starts, and its scale.

    def baselines(self, outcome: Outcome, offset: ByFit) -> dict[int, ByFit]:
        """By block, the intercept without slopes. `offset` is what the offsets add to it."""
        return {0: self.link.near(outcome.mean) - offset}

    def pilots(self, parameters: Parameters) -> tuple[Pilot, ...]:
        """Where the baselines alone would be a poor start."""
        return ()

    def shape_pilot(self) -> "Family":
        """Of a family that `starts_with_shape`, a simpler one that gives a start for both."""
        return self.but(shape_formula=False).with_dispersion(False)

    def start_shape(self, outcome: Outcome) -> ByFit:
        return 0.0

    def inside_range(self, means: Floats, overall: ByFit) -> Floats:
        """Means pulled a little towards the overall one, off the edge of their range."""
        return 0.9 * means + 0.1 * overall

    def mixed_start(self, pooled: Floats) -> Floats:
        """From pooled estimates, whose slopes and theta a random effect shrinks."""
        if self.has_theta:
            pooled[..., -1] = np.minimum(np.maximum(pooled[..., -1] + 0.5, -2.0), 3.0)
        return pooled * 1.12 if self.link.distribution else pooled

    def mixed_pilot(self) -> "tuple[Family, Callable[[Rows], ByFit]] | None":
        """A family to start a mixed fit from, and the rows' total shift in the log shape."""
        return None

    def unit(self, outcome: Outcome) -> ByFit:
        """A difference in the kernel's value that is small but real."""
        return outcome.weight / outcome.nobs

    def replicates(self, outcome: Outcome) -> ByFit:
        """What the deviance is divided by to give the dispersion of greatest likelihood."""
        return outcome.size

    # Its likelihood.

    def second_column(self, rows: Rows) -> Floats | None:
        """More of the response, which the kernel takes as the offset of its second predictor."""
        return None

    def offsets(self, rows: Rows) -> list[Floats | None]:
        """By predictor of the kernel, as far as the last that may have one."""
        parts = rows.design.parts
        offsets = [matrix.offset for part, matrix in parts.items() if part != SHAPE]
        if (second := self.second_column(rows)) is not None:
            offsets.append(second)
        if self.shape_formula:
            own = parts[SHAPE].offset
            offsets += [None] * (self.predictor_count - 1 - len(offsets))
            offsets.append(None if own is None else self.shape_power * own)
        return offsets

    def densities(self, outcome: Outcome) -> ByFit:
        """How many observations have a density, which depends on the response's unit."""
        return outcome.size

    def derivatives(
        self, y: Floats, weights: Floats | None, predictors: Floats, order: int = OBSERVED
    ) -> tuple[Floats, Floats, Floats]:
        """By row, the kernel's value and its first and second derivatives in the predictors."""
        return core.family_derivatives(self.kernel, y, weights, predictors, order)[:3]

    @abstractmethod
    def constant(self, rows: Rows) -> ByFit:
        """The terms of the log-likelihood that hold no parameter, which the kernel leaves out."""

    def loglik(self, value: ByFit, outcome: Outcome, over: OverRows) -> ByFit:
        """From the kernel's value, and but for `constant`."""
        return value

    @abstractmethod
    def saturated(self, rows: Rows, log_shape: Floats | float) -> Floats:
        """The kernel's value in each row, at the predictors that fit that row best."""

    def best_means(self, y: Floats, predictors: Floats, steps: int = 25) -> Floats:
        """The kernel's values once Newton's method has fitted each row's first predictor."""
        for _ in range(steps):
            _, d1, d2 = self.derivatives(y, None, predictors)
            predictors[0] += np.clip(d1[0] / np.maximum(np.abs(d2[0]), 1e-300), -1, 1)
        return self.derivatives(y, None, predictors)[0]

    def informative_weights(self, rows: Rows) -> Floats | None:
        """The weights, with zero for rows that say nothing of the main coefficients."""
        return rows.weights

    def infinite_intercepts(self, low: Floats, high: Floats) -> Floats:
        """From each group's least and greatest response, the sign of an intercept that is infinite.

        It is NaN where the mean is on an edge that the link reaches at a finite predictor.
        """
        return np.zeros(len(low))

    def intercept_bias(
        self, y: Floats, weights: Floats, predictors: Floats, curvature: Floats, levels: Grouping
    ) -> tuple[Floats, Floats]:
        """What estimating an intercept for each level adds, on average, to each row's likelihood.

        Returns the bias of its slopes in the predictors, and of its value. `curvature` is each
        row's information on its intercept. Unless a family has the expectations, the rows' own
        derivatives stand in for them (Hahn and Newey 2004), and no likelihood goes with that.
        """
        predictor = np.arange(len(predictors))
        _, d1, d2, d3 = core.family_derivatives(self.kernel, y, weights, predictors, OBSERVED, True)
        copies = self.row_copies(weights, predictors).clip(1e-300)
        information = np.abs(level_sums(levels, curvature))[levels.codes]
        # The fitted intercept has taken a row's leverage from the square of its score.
        left = 1 - (curvature / copies / information).clip(0, MOST_LEVERAGE)
        products = d1[0] / copies * d2[predictor * (predictor + 1) // 2] / left
        return (products + d3 / 2) / information, np.zeros(len(y))

    def bias_beside(
        self, y: Floats, weights: Floats, predictors: Floats, levels: Grouping, unit: Grouping
    ) -> tuple[Floats, Floats] | None:
        """What that bias gains where each unit's intercept is estimated too, if anything."""
        return None

    def steepening(
        self, y: Floats, weights: Floats, predictors: Floats, unit: Grouping
    ) -> Floats | None:
        """If the slopes' bias is in proportion to them: its slope by row, and their information."""
        return None

    def theta_doubt(self, theta: ByFit, length: ByFit, others: ByFit, outcome: Outcome) -> ByFit:
        """The bias that may be left in its log, by units so long and by so many other effects."""
        first_order = self.has_theta and self.rows_to_correct > 0
        return first_order * SECOND_ORDER / np.maximum(length, 1.0) ** 2

    def row_copies(self, weights: Floats, predictors: Floats) -> Floats:
        """How many independent rows each of the kernel's weights stands for."""
        return weights

    def pins_effect(self, low: Floats, high: Floats) -> Mask:
        """Which groups' likelihoods fall away on both sides of their intercept."""
        return low <= high

    def boundary(self, found: Boundary, parameters: Parameters, over: OverRows) -> Boundary:
        """Note the optima at infinity that are results, and not separation."""
        step = found.direction[parameters.count] if self.has_one_theta else 0
        if step and self.theta_ends:
            end = ("zero", "infinity")[int(step > 0)]
            note = f"theta is on its boundary, {end}: {self.theta_ends[int(step > 0)]}."
            return found._replace(notes=(*found.notes, note))
        for block in parameters.of(SHAPE) if self.shape_formula else ():
            if found.separated[block.indices].any():
                found.separated[block.indices] = False
                warning = SeparationWarning(
                    f"Coefficients of dispformula= are infinite: in some rows {self.shape_ratio} "
                    "is on its boundary, zero or infinity. Merge levels, or use fewer terms there."
                )
                return found._replace(notes=(*found.notes, warning))
        return found

    def is_idle(self, block: Block, coefficients: Floats) -> bool:
        """Whether a block is on a boundary where its slopes are NaN, and have no effect."""
        return False

    def bad_rows(self, parameters: Parameters, values: Floats, over: OverRows) -> tuple[ByFit, str]:
        """How many rows the estimates give no valid distribution, and a warning to format."""
        return 0, ""

    # What it expects.

    def predictors(self, parameters: Parameters, design: Design, values: Floats) -> Predictors:
        """Without any groups' effects."""
        by_block = []
        for block in parameters.blocks:
            shared = block.part not in design.parts and values.ndim == 1
            rows = 1 if shared else design.rows
            by_block.append(design.part(block.part).linear(values[block.indices], rows))
        return self.joined(parameters, by_block, parameters.log_shape(values))

    def joined(self, parameters: Parameters, by_block: Sequence[Floats], shape: Any) -> Predictors:
        """From each block's linear predictor, and the log of the shape. It is linear in them."""
        pairs = list(zip(parameters.blocks, by_block, strict=True))
        eta = [own for block, own in pairs if block.part == MAIN]
        second = [own for block, own in pairs if block.part not in (MAIN, SHAPE)]
        if self.shape_formula:
            shape = self.shape_power * by_block[-1]
        return Predictors(np.array(eta), np.array(second) if second else None, shape)

    def for_rows(self, at: Predictors, rows: Rows) -> Floats:
        """The kernel's predictors, with any second column of the response."""
        if (column := self.second_column(rows)) is not None:
            at = at._replace(second=column[None])
        return self.for_kernel(at, rows.y)

    def for_kernel(self, at: Predictors, y: Floats) -> Floats:
        predictors = list(np.clip(at.eta, -1e20, 1e20) if self.link.unbounded else at.eta)
        predictors += [] if at.second is None else list(at.second)
        return np.array(predictors + [np.full(len(y), at.log_shape)] * self.ends_in_shape)

    def limiting(self, at: Predictors, drift: Predictors) -> Predictors:
        """Where separation sends predictors that move by `drift` along its path."""
        return at._replace(eta=pushed(at.eta, drift.eta, np.inf))

    def with_base(self, eta: Floats) -> Floats:
        """The main predictors as users see them, along the axis before the rows'."""
        return eta

    def mean(self, at: Predictors) -> Floats:
        """Levels by rows, or one row of means, given the effects."""
        return self.link.inverse(at.eta)[0]

    def averaged_mean(self, at: Predictors) -> Floats | None:
        """Over normal effects of `at.variance`, where that has a closed form."""
        if self.link.multiplicative and at.variance is not None:
            return self.mean(at._replace(eta=at.eta + at.variance / 2))
        return self.mean(at) if self.link.additive else None

    def predictor_unit(self, at: Predictors) -> Any:
        """A change in the main predictor over which the mean bends."""
        return 1.0

    def is_direct(self, at: Predictors) -> bool:
        """Whether the mean is the inverse link of one predictor."""
        return at.variance is None or self.link.additive

    def mean_slopes(self, at: Predictors, mean: Callable[[Predictors], Floats]) -> list[Floats]:
        """For each block but a shape's, the slope of `mean`, which may be an integral."""
        if self.is_direct(at):
            return [self.link.inverse(at.eta)[1]]
        return [self.difference(at, mean, "eta", k) for k in range(len(at.eta))]

    def shifted_slopes(self, at: Predictors, shifts: Floats, weights: Floats) -> Floats | None:
        """Weighted sums of the mean and its slopes over shifts of eta, if there is a quick way.

        `shifts` is predictors by nodes and `weights` nodes by sums. The result is sums, by the mean
        and then each block's slope, by levels, by rows.
        """
        return None

    @staticmethod
    def difference(at: Predictors, mean: Callable[[Predictors], Floats], of: str, k: int) -> Floats:
        step = STEP * np.eye(len(getattr(at, of)))[:, [k]]
        below, above = (mean(at._replace(**{of: getattr(at, of) + s})) for s in (-step, step))
        return (above - below) / (2 * STEP)

    @abstractmethod
    def pearson(self, y: Floats, at: Predictors, mean: Floats) -> Floats:
        """The size of each residual over its sd, at a weight and a dispersion of one."""

    def row_fits(self, rows: Rows, at: Predictors, mean: Floats, pearson: bool) -> Floats:
        """For residuals: each row's Pearson residual's size, or else its value in the kernel."""
        if pearson:
            return self.pearson(rows.y, at, mean)
        return self.derivatives(rows.y, rows.weights, self.for_rows(at, rows))[0]

    def chances(self, count: float, at: Predictors) -> Floats:
        """Of that count, in each row."""
        raise ModelError(f"A {self.name} response is not a count.")

    def observed(self, y: Floats) -> Floats:
        """The responses, in the shape of `mean`."""
        return y[None]

    def residual_signs(self, errors: Floats) -> Floats:
        return np.sign(errors[0])

    # Its draws.

    @abstractmethod
    def draw(self, at: Predictors, weights: Floats | None, rng: Generator) -> Floats:
        """Numbers, level codes in their own order, or successes in `weights` trials.

        The shape in `at` is the dispersion, where there is one.
        """

    def mean_to_draw(self, at: Predictors, largest: float = 1e100) -> Floats:
        mean, (low, high) = self.link.inverse(at.eta[0])[0], self.support
        if not ((mean >= max(low, -largest)) & (mean <= min(high, largest))).all():
            raise DataError(
                f"The coefficients give means from {mean.min():.3g} to {mean.max():.3g}, outside "
                f"the range of a {self.name} response; change them, or the link."
            )
        return mean

    # Its words.

    @property
    def title(self) -> str:
        return f"{self.name} ({self.link.name} link)"

    def modelled(self, target: Target, two_columns: bool) -> str | None:
        """Which event or order the coefficients speak of."""
        return None

    def ratio_of(self, block: Block) -> str | None:
        """What a block's exponentiated slopes are ratios of."""
        return self.link.ratio

    def require_likelihood(self, lack: str, instead: str) -> None:
        if not self.has_likelihood:
            raise ModelError(
                f"{self.name} {lack}; use binomial, poisson, negbin or gamma{instead}."
            )

    def dispersion_scale(self) -> tuple[str, float]:
        """The name under which the dispersion is shown, and its power there."""
        return "dispersion", 1.0

    def typical_dispersion(self, outcome: Outcome, spread: float) -> float:
        """As it is shown, for responses of that standard deviation."""
        return outcome.weight / outcome.size  # precisions divide it


# Small fits would notice the cost of making a family, and of its cached properties.
_changed: Any = lru_cache(maxsize=256)(replace)


def level_sums(levels: Grouping, values: Floats) -> Floats:
    """Never quite zero, since they are there to divide by."""
    return np.add(np.bincount(levels.codes, values, levels.count), 1e-150)


def first_few(levels: tuple[str, ...]) -> str:
    return ", ".join(levels[:5]) + (", ..." if len(levels) > 5 else "")


def not_whole(counts: Floats) -> Mask:
    return np.abs(counts - np.round(counts)) > 1e-6 * np.maximum(1, counts * 1e-3)
