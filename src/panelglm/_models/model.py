"""What every kind of effects has in common: a family, its data, and the steps of a fit."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from panelglm._design import Design, Floats, Grouping
from panelglm._families import UNBOUNDED, Family
from panelglm._kernels import EXPECTED, core
from panelglm._models import density
from panelglm._models.basis import Basis, Residualiser, screened_basis
from panelglm._models.layout import (
    Entry,
    block_diagonal,
    has_intercept,
    make_layout,
    second_matrix,
    standard_bases,
)
from panelglm._models.outcome import Outcome
from panelglm._models.solve import MANY_ROWS, Solution, maximise, shared_among
from panelglm._options import Options, thread_count


class Model:
    """A likelihood on a design. It holds arrays only, and makes kernels as they are needed.

    `theta` is always the solver's parameter vector: the layout's, then `extra` more.
    """

    kind = "pooled"
    extra = 0
    absorbed_count = 0  # parameters that the objective maximises out
    response_scale = 1.0  # what the kernels' response has been divided by

    def __init__(
        self,
        family: Family,
        design: Design,
        outcome: Outcome,
        options: Options,
        bases: tuple[Basis, ...] | None = None,
    ) -> None:
        self.family, self.design, self.outcome, self.options = family, design, outcome, options
        self.screened = bases is not None
        bases = bases or standard_bases(family, design)
        self.layout = make_layout(family, design, outcome, bases, options.thresholds)
        self.large = design.rows >= MANY_ROWS
        self.uninformative: dict[str, int] = {}
        self.notes: list[str] = []
        self.kernel_y, self.kernel_offset = outcome.y, design.main.offset  # see `response_scale`
        self.prepare()

    def prepare(self) -> None:
        """Check that the model has an estimator, and arrange its groups."""

    def objective(self) -> core.Objective:
        """The log-likelihood of theta, less `loglik`'s constants."""
        raise NotImplementedError

    def neutral(self) -> Floats:
        """A valid theta without slopes."""
        return np.zeros(self.layout.size + self.extra)

    def solve(self) -> tuple[core.Objective, Solution]:
        objective = self.objective()
        return objective, self.maximise(objective, self.neutral(), screen=self.to_screen)

    @property
    def method(self) -> str:
        return "maximum quasi-likelihood" if self.family.quasi else "maximum likelihood"

    def loglik(self, value: float) -> float:
        if self.family.dispersed and not self.family.shaped:
            value = density.with_dispersion(self.family, value, self.outcome)
        return value + float(self.total(Model.constant))

    def constant(self) -> float:
        return density.constant(self.family, self.outcome)

    def total(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """function(model, *arguments), a sum over the rows; on Dask, added over the partitions."""
        return function(self, *arguments)

    def transform(self) -> Floats:
        """The user's coefficients, log shape and variance parameters, as a linear map of theta."""
        if not self.extra:
            return self.layout.transform
        return block_diagonal([self.layout.transform, np.eye(self.extra)])

    def effects(self, theta: Floats) -> dict[str, Floats]:
        """By grouping factor, the intercepts or conditional modes, as groups by effects."""
        return {}

    def scores(self, theta: Floats) -> tuple[Floats, Grouping | None]:
        """Each independent unit's gradient, and the grouping that gives the units (None: rows)."""
        raise NotImplementedError

    def row_predictors(self, theta: Floats) -> Floats:
        """Slots by rows, with any absorbed intercepts."""
        return core.PooledSum(self.source()).predictors(self.entry_coefficients(theta))

    def residualiser(self) -> Residualiser | None:
        return None

    def screened_bases(self) -> tuple[Basis, ...]:
        design, weights = self.design, self.outcome.weights
        main_weights, residualise = self.informative_weights(), self.residualiser()
        second, others = second_matrix(self.family, design), []
        if second is not None:
            intercept = self.layout.bases[1].intercept
            others = [screened_basis(second, intercept, intercept, weights)]
        if design.nominal is not None and others[0].columns:
            residualise = _projecting_out(others[0].standardised(), weights)
        main = screened_basis(
            design.main, has_intercept(design), design.main.intercept, main_weights, residualise
        )
        return main, *others

    def informative_weights(self) -> Floats | None:
        """The weights, with zero for rows that say nothing of the main coefficients."""
        if self.family.kind != "hurdle":
            return self.outcome.weights
        return self.outcome.weights_within(self.outcome.y > 0)

    @property
    def to_screen(self) -> int:
        return 0 if self.screened else self.layout.size - self.family.shaped

    @property
    def unit(self) -> float:
        """A difference in the objective's value that is small but real."""
        outcome, family = self.outcome, self.family
        weight = outcome.total_weight / outcome.nobs
        if not family.dispersed or family.shaped:
            return 1.0 if family.name == "gaussian" else weight
        size = max(abs(outcome.mean), 1e-30)
        spread = max(outcome.high - outcome.low, 1e-6 * size)
        if outcome.high == outcome.low and family.link in UNBOUNDED:
            size = spread = max(size, 1.0)
        power = {"constant": 0, "mu^2": 2, "mu^3": 3}.get(family.variance, 1)
        return 1e-6 * weight * spread**2 / size**power

    @property
    def reach(self) -> float:
        """The longest step that is safe, where the parameters have a natural scale."""
        family = self.family
        return 4.0 if family.link in UNBOUNDED or (family.dispersed and family.shaped) else math.inf

    def maximise(self, objective: core.Objective, start: Floats, **settings: Any) -> Solution:
        settings.setdefault("subsample", self.large)
        settings.setdefault("most", 200 + 20 * self.extra)  # singular covariances take many steps
        return maximise(objective, start, self.unit, self.reach, **settings)

    def least_squares(self, objective: core.Objective, start: Floats, screen: int) -> Solution:
        """One pass, and a second only where the first would lose digits to cancellation."""
        solution = self.maximise(objective, start, screen=screen, linear=True)
        step = solution.theta - start
        if (
            solution.least_pivot < 1e-3
            or step.dot(solution.information).dot(step) > -2e4 * solution.value
        ):
            solution = self.maximise(objective, solution.theta, linear=True)
        return solution

    def with_expected_information(self, objective: core.Objective, solution: Solution) -> Solution:
        """R's GLMs take their standard errors from it."""
        if self.family.canonical:
            return solution
        value, _, information = objective.evaluate(solution.theta, EXPECTED)
        if not math.isfinite(value):
            return solution
        return solution._replace(information=information, inverse=core.invert(information))

    def source(
        self,
        *,
        family: Family | None = None,
        weights: Floats | None = None,
        more: tuple[Basis, ...] = (),
        entries: tuple[Entry, ...] | None = None,
        effects: tuple[Entry, ...] = (),
        keys: tuple[Floats, ...] = (),
    ) -> core.Source:
        """The table that the kernels read. The columns of `more` follow the layout's."""
        bases = self.layout.bases + more
        columns, centre, scale = bases[0][:3]
        if len(bases) > 1:
            columns = sum((basis.columns for basis in bases), ())
            centre = np.concatenate([basis.centre for basis in bases])
            scale = np.concatenate([basis.scale for basis in bases])
        offsets = [self.kernel_offset]
        if self.design.zero is not None:
            offsets.append(self.design.zero.offset)
        return core.Source(
            (family or self.family).kernel,
            self.kernel_y,
            self.outcome.weights if weights is None else weights,
            columns,
            centre,
            scale,
            offsets,
            entries or self.layout.entries,
            effects,
            keys,
        )

    def mapping(self) -> Floats | None:
        """The kernel's parameters from theta, where they differ."""
        if self.layout.mapping is None:
            return None
        return block_diagonal([self.layout.mapping, np.eye(self.extra)])

    def entry_coefficients(self, theta: Floats) -> Floats:
        theta = theta[: self.layout.size]
        return theta if self.layout.mapping is None else self.layout.mapping @ theta

    def assemble(self, make: Any, rough: int = -1, heavy: bool = False) -> core.Objective:
        """The objective from a maker of kernels. `heavy` kernels repay threads on fewer rows."""
        worthwhile = self.large or (heavy and self.design.rows >= MANY_ROWS // 8)
        objective = shared_among(thread_count(self.options.threads), make) if worthwhile else make()
        mapping = self.mapping()
        if mapping is not None:
            objective = core.Mapped(objective, mapping)
        objective.rough, objective.sd_count = rough, self.extra
        return objective

    def unit_scores(self, kernel: core.Sum, theta: Floats, units: int) -> Floats:
        mapping = self.mapping()
        if mapping is None:
            return kernel.unit_scores(theta, units)
        return kernel.unit_scores(mapping @ theta, units) @ mapping


def _projecting_out(columns: Floats, weights: Floats | None) -> Residualiser:
    columns = columns - np.average(columns, axis=1, weights=weights)[:, None]
    weighted = columns if weights is None else columns * weights
    return lambda x: x - np.linalg.solve(weighted @ columns.T, weighted @ x.T).T @ columns
