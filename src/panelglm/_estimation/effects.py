"""What every kind of effects answers: how a unit's rows are tied together.

The kinds are in `panelglm._effects`. They hold nothing, so a fit without rows has one too. The
answers here are those for independent rows.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, ClassVar, NamedTuple

import numpy as np
import pandas as pd
from numpy.random import Generator

from panelglm._design import Design, Floats, Grouping
from panelglm._errors import ModelError, inapplicable
from panelglm._estimation.covariance import Covariance, Reference, Uniform
from panelglm._estimation.data import Data
from panelglm._estimation.layout import Bases, Layout, make_layout
from panelglm._estimation.likelihood import Likelihood
from panelglm._estimation.model import Model
from panelglm._estimation.solve import MANY_ROWS, Solution
from panelglm._families.base import Family, Notice, Predictors
from panelglm._kernels import core
from panelglm._options import Options
from panelglm._parameters import Parameters
from panelglm._rows import ByFit, Rows

if TYPE_CHECKING:
    from panelglm._estimation.separation import Separation

Sampler = Callable[[Generator], Floats]
Drift = Callable[[], Predictors | None]  # how separation moves the predictors, if there is any
Frames = Callable[[], dict[str, pd.DataFrame]]  # the estimated effects, as users see them


class Known(NamedTuple):
    """Of the groups' effects."""

    roots: list[Floats]  # of each random term's covariance
    estimated: Callable[[], Mapping[str, Floats]]  # by grouping factor, as groups by effects
    choice: str  # they are "estimated", "zero", or left to "average" over
    drift: Drift | None = None  # if rows are to go all the way along a path of separation


class Found(NamedTuple):
    """The end of a search."""

    model: Model  # as it was last evaluated
    objective: core.Objective
    solution: Solution
    absorbed: ByFit = 0  # parameters that the objective maximises out
    notices: tuple[Notice, ...] = ()
    excess: ByFit = 0.0  # the likelihood's bias, which is taken from it
    separation: "Separation | None" = None  # if the search has found it already


class Working(NamedTuple):
    """Of estimating equations: their working correlation, and their criterion."""

    structure: str
    parameters: Floats
    waves: pd.Index
    steps: Floats  # each wave's time
    qic: float


class Intercepts(ABC):
    """Estimated intercepts in the delta method, with D their dummies and W the working weights.

    They move with a parameter by -(D'WD)^-1 D' m, and given all their covariance is (D'WD)^-1.
    """

    weights: Floats
    scores: Floats  # each row's, in its intercept

    @abstractmethod
    def moves(self) -> Iterator[Floats]:
        """m for each parameter: W times its column."""

    @abstractmethod
    def spread(self, values: Floats) -> Floats:
        """D (D'WD)^-1 D' values."""

    @abstractmethod
    def variances(self, design: Design, covariance: Covariance, dispersion: float) -> Floats:
        """Of each new row's predictor."""


class Effects(ABC):
    name: ClassVar[str]  # in saved fits
    title: ClassVar[str]
    short_title: ClassVar[str]
    own_intercept: ClassVar[bool] = True  # the groups' intercepts do not take its place
    independent_rows: ClassVar[bool] = True  # the likelihood is a product over the rows
    maximises: ClassVar[bool] = True  # the estimates are at the maximum of the objective
    corrects_bias: ClassVar[bool] = False  # that of having an intercept for each few rows
    has_likelihood: ClassVar[bool] = True  # if the family has one
    has_leverages: ClassVar[bool] = False
    takes_firth: ClassVar[bool] = False
    has_unit_effects: ClassVar[bool] = True
    has_means: ClassVar[bool] = True  # a row has one of its own, whatever the other rows hold
    whole_groups: ClassVar[bool] = True  # a resample must keep each group's rows together
    drawn_around: ClassVar[str] = "estimated"  # the effects= that new responses start from
    typical: ClassVar[str] = "estimated"  # the effects= under which means describe the population
    alias_reason: ClassVar[str] = "constant or aliased with earlier columns"
    stall_advice: ClassVar[str] = (
        "The estimates may lie on the edge of what the link allows; try its default, or fewer "
        "terms."
    )

    # Checks.

    def check_design(self, family: Family, design: Design, options: Options) -> None:
        """Raise for a model without an estimator, or an option that it would ignore."""
        if options.quadrature != "auto":
            raise inapplicable("quadrature", "models with a random term such as (1 | id)")
        if options.reml:
            raise inapplicable("reml", "linear models with a random term")
        if options.one_step:
            raise inapplicable("bias_correction", "fe() models that their intercepts bias")

    def check(self, model: Model) -> None:  # noqa: B027
        """Raise unless the data has an estimator."""

    def exposed_to_lags(self, model: Model) -> tuple[Grouping, ...]:
        """The factors whose effects a lagged response would bias, if they link a unit's periods."""
        lagged = model.design.lagged_response
        # Effects that are drawn around an intercept may depend on the first value.
        safe = lagged is None or (lagged.conditioned and self.own_intercept)
        return () if safe else model.design.groupings

    def advice_on_lags(self, model: Model) -> str:
        """Sentences to come before the formula with initial()."""
        if self.own_intercept:
            return ""
        return (
            'A correction holds only for family="gaussian" under fe(), with terms that are linear '
            "in the response's lags, such as lag(y, 1:2) and lag(y):x; or for a GLM under fe() "
            "with many more periods than its past lingers. "
        )

    def check_sampled(self, model: Model) -> None:  # noqa: B027
        """Raise unless the likelihood is exact."""

    def require_likelihood(self, what: str, instead: str) -> None:  # noqa: B027
        """Raise unless it `has_likelihood`."""

    def stacked_rows(self, family: Family, design: Design) -> int:
        """The most rows a fit at which a batch gains by solving its fits together."""
        return MANY_ROWS if len(design.groupings) <= 1 else 0

    # Estimation.

    def estimator(self, family: Family, data: Data, options: Options) -> "Effects":
        """These, or a kind of them that suits the family and the rows."""
        return self

    def named(self, name: str) -> "Effects":
        """The `estimator` that a saved fit had."""
        return self

    def for_margins(self, model: Model) -> Model | None:
        """Another model, if averages of the means are better taken from its estimates."""
        return None

    def parameters(self, family: Family, design: Design) -> Parameters:
        return family.parameters(design, self.own_intercept)

    def layout(
        self, family: Family, data: Data, parameters: Parameters, bases: Bases, scale: float
    ) -> Layout:
        return make_layout(parameters, bases, family.predictor_count, scale=scale)

    @abstractmethod
    def likelihood(self, family: Family, design: Design) -> type[Likelihood]: ...

    def restricted(self, options: Options) -> bool:
        """Whether the estimator is REML, which is the default wherever there is one."""
        return False

    def unrestricted_value(self, model: Model, solution: Solution) -> float:
        """The most that the likelihood reaches, near a solution that may be REML's."""
        return solution.value

    def criterion(self, model: Model) -> core.Objective:
        """What the estimates maximise."""
        return model.penalised()

    def neutral(self, model: Model) -> Floats:
        """Valid params without slopes."""
        return np.zeros(model.layout.size)

    @abstractmethod
    def search(self, model: Model) -> Found: ...

    def check_solution(self, model: Model, solution: Solution) -> None:  # noqa: B027
        """Raise Collinear for what the solver's own screen misses."""

    def sampling_start(self, model: Model) -> tuple[Model, Floats]:
        """The model as a sampler is to evaluate it, and params near its maximum."""
        return model, self.neutral(model)

    def ladder(self, model: Model) -> tuple[int, ...]:
        """The nodes a dimension that quadrature="auto" tries in turn."""
        return ()

    def method(self, model: Model) -> str:
        return "maximum likelihood" if model.family.has_likelihood else "maximum quasi-likelihood"

    def sampled_method(self, model: Model) -> str:
        return "independent rows"

    def approximation(
        self, family: Family, options: Options, parameters: Parameters
    ) -> bool | None:
        """True for Laplace's, False for quadrature, and None where the likelihood is exact."""
        return None

    def spent_df(self, coefficients: ByFit, parameters: ByFit) -> ByFit:
        """What the fit takes from the residual degrees of freedom."""
        return coefficients

    def sets_aside_separated(self, family: Family) -> bool:
        """Whether such rows leave df_resid. They would water down Pearson's dispersion."""
        return family.profiled and family.discrete

    def conditioned_df(self, model: Model) -> float:
        """How many totals the residuals are held to, besides what `spent_df` counts."""
        return 0

    def inverse(self, model: Model, solution: Solution) -> Floats:
        """Of the information, at a dispersion of one."""
        return solution.inverse

    def units(self, family: Family, design: Design) -> tuple[Grouping, ...]:
        """The factors that the errors may be clustered by, if no covariance is asked for."""
        if design.panel is None:
            return design.absorbed
        return (design.panel, *(own for own in design.absorbed if own.name != design.panel.name))

    def always_clustered(self, design: Design) -> tuple[str, ...]:
        """The clusters that the formula asks for, however few, unless the options name others."""
        return ()

    @property
    def has_hat_matrix(self) -> bool:
        """Whether a GLM's estimates are weighted least squares on `Likelihood.whitened` rows."""
        return self.independent_rows and self.maximises

    def stacks_scores(self, family: Family, design: Design, clusters: tuple[Grouping, ...]) -> bool:
        """Whether stacked fits have scores for these clusters, or for the model's own units."""
        return not (design.groupings or design.has_codes)

    def own_clusters(self, family: Family, design: Design) -> dict[str, int]:
        """Those by which `covariance` is a sandwich already."""
        return {}

    def covariance(self, model: Model, solution: Solution) -> Floats:
        """The params', unless a robust one is asked for."""
        return self.inverse(model, solution)

    def reference(
        self, solved: Callable[[], tuple[Model, Solution]], covariance: Covariance
    ) -> Reference:
        """For tests and intervals from the model's own covariance. It is asked for on first use."""
        return Uniform(covariance.df, covariance.df)

    def working(self, model: Model, solution: Solution) -> Working | None:
        return None

    def many_intercepts(self, model: Model) -> tuple[str, ByFit] | None:
        """The factor with most levels that each have an estimated intercept, and how many."""
        return None

    # Expectations and draws.

    def check_choice(self, effects: str) -> None:
        if effects != "estimated":
            raise ModelError(f'effects="{effects}" applies only to models with random effects.')

    def add(self, at: Predictors, design: Design, known: Known) -> Predictors:
        """With the groups' effects."""
        return at

    def limiting(self, family: Family, at: Predictors, drift: Drift, link: bool) -> Predictors:
        """Where separation sends the predictors: for the means, or on the `link` scale."""
        moves = drift()
        if moves is None:
            return at
        return Family.limiting(family, at, moves) if link else family.limiting(at, moves)

    def expected(self, family: Family, design: Design, at: Predictors) -> Floats:
        """Levels by rows, or one row of means."""
        return family.mean(at)

    def row_fits(
        self, family: Family, rows: Rows, at: Predictors, mean: Floats, pearson: bool
    ) -> Floats:
        """For residuals: each row's Pearson residual's size, or else its value in the kernel."""
        return family.row_fits(rows, at, mean, pearson)

    def sampler(self, family: Family, rows: Rows, at: Predictors, roots: list[Floats]) -> Sampler:
        """Of new responses for the fitted rows. `at` has no random effects."""
        weights = rows.weights_of_one
        return lambda rng: family.draw(self.redrawn(at, rows.design, roots, rng), weights, rng)

    def redrawn(
        self, at: Predictors, design: Design, roots: list[Floats], rng: Generator
    ) -> Predictors:
        return at

    def intercepts(self, solved: Callable[[], tuple[Model, Solution]]) -> Intercepts | None:
        """Those that add to the coefficients' uncertainty."""
        return None

    def null_effects(self, model: Model, values: Floats | None) -> dict[str, Floats]:
        """Absorbed effects that add up to `values` (None: zeros) in the informative rows.

        Whatever those rows leave undecided is random, so a new row that they do not identify shows.
        """
        return {}

    def group_effects(self, model: Model, params: Floats) -> dict[str, Floats]:
        return model.data.group_effects(model.bound, params)

    def ranef(self, frames: Frames) -> dict[str, pd.DataFrame]:
        raise ModelError("ranef() needs a random term such as (1 | id); for fe(), use fixef().")

    def fixef(self, family: Family, frames: Frames) -> dict[str, pd.Series]:
        raise ModelError("fixef() needs a term such as fe(id); the coefficients are in coef.")

    # Comparisons.

    def likelihood_name(self, family: Family) -> str:
        return "Log-likelihood"

    def has_criteria(self, family: Family) -> bool:
        """Whether AIC and BIC mean anything."""
        return True

    def removed(self, family: Family, groups: Mapping[str, int]) -> tuple[str, str] | None:
        """If only fits that remove these groups alike compare: words for it, and the refusal."""
        return None

    def bias_left(self, model: "Model", solution: Solution) -> Floats | None:
        """In the coefficients' score, if the estimates keep one that may show."""
        return None

    def contains(self, other: "Effects") -> bool:
        """Whether a model under the other's can be a special case of one under these."""
        return type(other) is type(self) or not other.has_unit_effects
