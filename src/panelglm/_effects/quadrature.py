"""Random effects of one grouping factor, integrated out group by group."""

from collections.abc import Iterable, Iterator
from functools import cached_property

import numpy as np
from numpy.random import Generator

from panelglm._design import MAIN, Design, Floats, Grouping
from panelglm._effects.groups import arrange
from panelglm._effects.mixed import Mixed, MixedLikelihood
from panelglm._effects.rules import HUGE_SD, LADDERS, MOST_NODES, MOST_PER_AXIS, TAILS, hermite_rule
from panelglm._errors import ConvergenceWarning, DataError, ModelError
from panelglm._estimation.effects import Found
from panelglm._estimation.layout import Layout
from panelglm._estimation.likelihood import Likelihood, Settings
from panelglm._estimation.model import Model
from panelglm._estimation.solve import TIGHT, Solution, greatest, negated, some
from panelglm._families.base import Family
from panelglm._kernels import CONVERGED, GRADIENT, INVALID, OBSERVED, STALLED, core
from panelglm._options import Options
from panelglm._parameters import Parameters
from panelglm._rows import ByFit, Rows

SETTLED = 2e-5  # the most that more nodes may move a standardised parameter
LONG_GROUPS = 24  # rows; from here an intercept's integrand is nearly normal
FEW_GROUPS = 400  # an eighth of fewer gives a poor start
VANISHED = 0.03  # a diagonal cell of the factor of the covariance, as a share of its start


class GroupedLikelihood(MixedLikelihood):
    def __init__(self, rows: Rows, family: Family, layout: Layout, threads: int | None) -> None:
        super().__init__(rows, family, layout, threads)
        self.groups = arrange(rows.design.random[0].group, rows.starts)
        self.covariance = layout.parameters.covariances[0]
        self.modes = np.zeros((self.groups.grouping.count, len(self.covariance.labels)))

    def informative_groups(self) -> ByFit:
        """Those with several levels of the response, or shares of successes."""
        _, low, high = self.groups.summarise(self.y, self.weights)
        return self.groups.total(np.floor(low) < high)

    @cached_property
    def bundles(self) -> core.Bundles:
        matrix, first = self.rows.design.random[0].matrix, len(self.columns)
        columns = [-1] * matrix.intercept + list(range(first, first + len(matrix.columns)))
        predictors = range(len(self.layout.parameters.of(MAIN)))
        effects = tuple([(k, column, -1) for k in predictors for column in columns])
        source = self.source(effects=effects, slopes=matrix.columns)
        size = source.entries + self.layout.variance_count
        return self.groups.bundles(source, self.groups.by_size(), size, False)

    def kernel(self, settings: Settings) -> core.GroupedSum:
        nodes, _, log_weights = hermite_rule(settings.nodes, self.modes.shape[1])
        # Rough modes leave noise in the value, which only a large fit's tolerance ignores.
        rough, cells = settings.settled and settings.large, self.covariance.cells
        weights = self.rows.group_weights
        weights = None if weights is None else weights[self.groups.first_rows()]
        kernel = core.GroupedSum(
            self.bundles, self.modes, cells, nodes, log_weights, rough, weights
        )
        kernel.remember = settings.remember
        return kernel

    def objective(self, settings: Settings) -> core.Objective:
        variances = self.layout.variance_count
        # Louis's Hessian is that of the integral, and so of the rule once it has settled.
        rough = variances + self.family.shaped if settings.nodes == 1 else -settings.settled
        return self.assemble(lambda: self.kernel(settings), rough, heavy=True)

    def scores(self, params: Floats, settings: Settings) -> tuple[Floats, Grouping | None]:
        kernel, grouping = self.kernel(settings._replace(settled=False)), self.groups.grouping
        return self.unit_scores(kernel, params, grouping.count), grouping

    def effects(self, params: Floats) -> dict[str, Floats]:
        self.assemble(lambda: self.kernel(Settings())).evaluate(params, GRADIENT)
        root = self.covariance.root(params[self.layout.fixed :])
        return {self.covariance.group: self.modes @ root.T}

    def draw_effects(
        self, draws: Iterable[tuple[Floats, Generator]], settings: Settings
    ) -> Iterator[dict[str, Floats]]:
        """Given each of these params, by a few Metropolis steps from the groups' modes."""
        rule = hermite_rule(1, self.modes.shape[1])[::2]
        kernel = core.EffectDraws(self.bundles, self.modes, self.covariance.cells, *rule)
        kernel.remember = False
        for params, rng in draws:
            proposed = proposals(self.family, self.modes.shape, rng)
            u = kernel.draw(self.layout.for_kernel(params), proposed)
            yield {self.covariance.group: u @ self.covariance.root(params[self.layout.fixed :]).T}


def draw_steps(family: Family, dimensions: int) -> int:
    """The start's pull shrinks by a fixed share a step, which is less if there can be two modes."""
    return (8 + 4 * dimensions) * (4 if family.rugged else 1)


def proposals(family: Family, shape: tuple[int, ...], rng: Generator) -> Floats:
    """For core.EffectDraws, with `shape` groups by effects. A linear model's first is exact."""
    (groups, d), linear = shape, family.linear
    steps = (1 if linear else draw_steps(family, d), groups)
    z = rng.standard_normal((*steps, d))
    if linear:
        log_density = -0.5 * (z**2).sum(axis=-1)
    else:
        z /= np.sqrt(rng.chisquare(TAILS, steps) / TAILS)[..., None]
        log_density = -0.5 * (TAILS + d) * np.log1p((z**2).sum(axis=-1) / TAILS)
    return np.dstack([z, log_density, -rng.standard_exponential(steps)])


class Settling:
    """Judges, rule by rule, whether more nodes would still move the estimates."""

    def __init__(self, unit: ByFit) -> None:
        self.unit = unit
        self.value: ByFit = np.inf
        self.in_errors: ByFit = np.inf  # the last move, in standard errors
        self.flat: ByFit = False  # on a path to infinity, which only a full search ends
        self.moves: list[ByFit] = []

    def has_settled(self, before: Floats, solution: Solution) -> ByFit:
        move = solution.params - before
        longest = greatest(np.abs(move))
        self.in_errors = (abs(solution.square(move)) / self.unit) ** 0.5
        self.flat |= self.in_errors < 0.1 * longest
        # From the fourth rule on the moves are the rules' own, and shrink at least geometrically.
        shrinking = len(self.moves) >= 3 and longest * longest < 0.5 * SETTLED * self.moves[-1]
        still = (longest < SETTLED) | (self.in_errors < 1e-4) | shrinking
        level = abs(solution.value - self.value) < 1e-3 * self.unit + 1e-6 * abs(solution.value)
        self.moves.append(longest)
        self.value = solution.value
        return (solution.status == CONVERGED) & still & level


def _ladder(parameters: Parameters) -> tuple[int, ...]:
    return LADDERS.get(len(parameters.covariances[0].labels), ())


def _has_long_groups(model: Model) -> bool:
    """In a large fit with one random intercept."""
    own = model.parameters.covariances[0]
    if not (model.settings.large and own.intercept and len(own.labels) == 1):
        return False
    return not model.family.rugged and model.design.rows >= LONG_GROUPS * model.data.group_count(0)


def _near_variance(model: Model, params: Floats) -> Floats:
    """One step to near the maximum, where Newton's method would take several in the sd.

    The means of G long groups are about normal, with a variance t = sd^2 + v, so the log-likelihood
    is -(G log(t) + A / t) / 2. Its slope and curvature in the sd give t and A, and so its peak.
    """
    _, gradient, information = model.data.evaluate(model.objective(), params, OBSERVED)
    groups, sd, fixed = model.data.group_count(0), params[-1], information[:-1, :-1]
    with np.errstate(all="ignore"):
        step = core.invert(fixed) @ gradient[:-1]
        slope = (gradient[-1] - information[-1, :-1] @ step / 2) / sd
        spread = np.sqrt(slope**2 + groups * (information[-1, -1] + slope) / (2 * sd**2))
        variance = sd**2 + slope * groups / (spread - slope) ** 2
    if not (np.isfinite(variance) and np.abs(step).max(initial=0.0) < 1):
        return params
    return np.append(params[:-1] + step, np.sqrt(np.clip(variance, sd**2 / 400, 9 * sd**2)))


class Quadrature(Mixed):
    def check(self, model: Model) -> None:
        super().check(model)
        asked, own = model.options.quadrature, model.parameters.covariances[0]
        many = not isinstance(asked, str)
        if many and (int(asked) > MOST_PER_AXIS or int(asked) ** len(own.labels) > MOST_NODES):
            raise ModelError(
                f"quadrature={asked} in {len(own.labels)} dimension(s) is past the limit of "
                f"{MOST_PER_AXIS} nodes a dimension and {MOST_NODES:,} in all; use fewer."
            )
        if model.family.has_classes and model.data.singles_out(
            model.total("informative_groups") == 0
        ):
            raise DataError(
                f"No group of {own.group!r} is informative: {model.outcome.target.name!r} never "
                "varies within one, so the variance has no finite estimate. Fit a pooled model "
                "with one row a group."
            )

    def check_sampled(self, model: Model) -> None:
        super().check_sampled(model)
        own = model.parameters.covariances[0]
        if model.options.quadrature == 1:
            raise ModelError(
                "quadrature=1 is the Laplace approximation, not the posterior; leave it out."
            )
        if len(own.labels) not in LADDERS:
            raise ModelError(
                f"{own.group!r} has {len(own.labels)} random effects, and only {max(LADDERS)} are "
                "integrated exactly; use fewer, or fit() for a Laplace fit."
            )

    def likelihood(self, family: Family, design: Design) -> type[Likelihood]:
        return GroupedLikelihood

    def stacks_scores(self, family: Family, design: Design, clusters: tuple[Grouping, ...]) -> bool:
        return True

    def ladder(self, model: Model) -> tuple[int, ...]:
        return _ladder(model.parameters)

    def climb(self, model: Model, start: Floats) -> Found:
        found = self._climb_once(model, start)
        if (inside := self._higher_inside(found)) is None:
            return found
        other = self._climb_once(model.fork(), inside)
        gain = other.solution.value - found.solution.value
        return other if other.solution.status == CONVERGED and gain > 0 else found

    def _higher_inside(self, found: Found) -> Floats | None:
        """With few groups, a singular covariance of several effects may be a lesser maximum."""
        model, solution = found.model, found.solution
        if len(model.parameters.covariances[0].labels) == 1 or model.settings.large:
            return None
        params, sd = solution.params, model.family.link.typical_sd
        fresh = self._with_variances(model, np.zeros_like(params), sd)
        vanished = np.abs(params) < VANISHED * fresh
        if not some(edge := vanished.any(axis=-1) & (solution.status == CONVERGED)):
            return None
        start, objective = np.where(vanished, fresh, params), model.fork().objective()
        tried = model.maximise(objective, start, tolerance=1e-3, polish=False, most=30, only=edge)
        higher = (
            edge & (tried.status == CONVERGED) & (tried.value > solution.value + 0.01 * model.unit)
        )
        return tried.params if model.data.singles_out(higher) else None

    def _climb_once(self, model: Model, start: Floats) -> Found:
        asked = model.options.quadrature
        if asked == "auto" and (ladder := self.ladder(model)):
            return self._climb_ladder(model, start, ladder)
        model = model.evaluated(nodes=1 if isinstance(asked, str) else int(asked), origin=start)
        objective, subsample = model.objective(), model.settings.large
        return Found(model, objective, model.maximise(objective, start, subsample=subsample))

    def _climb_ladder(self, model: Model, params: Floats, ladder: tuple[int, ...]) -> Found:
        """Add nodes until the estimates settle."""
        data, large, fixed = model.data, model.settings.large, model.layout.fixed
        settling, iterations, notices = Settling(model.unit), 0, []
        climbing: ByFit = True
        solution: Solution | None = None
        early = iter(data.early_tolerances[1:])
        if model.guess is not None and model.settings.nodes in ladder[2:]:
            ladder, early = ladder[ladder.index(model.settings.nodes) - 1 :], iter(())
        few = False
        if _has_long_groups(model):
            ladder, few = (3, *ladder), data.group_count(0) < FEW_GROUPS
        if few and model.guess is None:
            params = _near_variance(model.evaluated(nodes=3, settled=True), params)
        for nodes in ladder:
            model, first = model.evaluated(nodes=nodes, settled=True), solution is None
            objective = core.Objective()  # frees the last rule's scratch before this one takes more
            objective = model.objective()
            # In one dimension the later rules are cheap too, so a subsample's start will do. With
            # many rows one step a rule is enough, as the next rule's step corrects it.
            rough = first and not few and len(model.parameters.covariances[0].labels) == 1
            tolerance = next(early, 1e-4 if rough else 1e-6 if first or large else 1e-10)
            tolerance = 1e-7 if few and first else tolerance
            solution = model.maximise(
                objective,
                params,
                tolerance=TIGHT if data.singles_out(settling.flat) else tolerance,
                polish=not rough,
                most=8 if rough else 40,
                subsample=large and first and not few,
                only=climbing,
            ).where(climbing, solution)
            iterations += solution.iterations * climbing
            if data.singles_out(solution.status == INVALID):
                break
            climbing = climbing & negated(settling.has_settled(params, solution)) & data.pending
            if not some(climbing):
                break
            params = solution.params
            if nodes >= 7 and data.singles_out(greatest(np.abs(params[..., fixed:])) > HUGE_SD):
                solution = solution._replace(status=STALLED)
                break
        else:
            if data.singles_out(climbing & negated(settling.in_errors < 1e-2)):
                notices.append(
                    ConvergenceWarning(
                        f"The integral over {model.design.groupings[0].name!r} had not settled at "
                        f"{nodes} nodes a dimension: the last ones moved the estimates by "
                        f"{settling.in_errors:.2g} standard errors. Its variance may be too large "
                        "to estimate; consider strata() or fewer random terms."
                    )
                )
        assert solution is not None
        if data.singles_out((solution.status == CONVERGED) & settling.flat):
            solution = model.maximise(objective, solution.params, subsample=False)
            iterations += solution.iterations
        return Found(model, objective, solution._replace(iterations=iterations), 0, tuple(notices))

    def sampled_method(self, model: Model) -> str:
        nodes = model.settings.nodes
        return f"group effects integrated out by adaptive quadrature, {nodes} nodes a dimension"

    def approximation(
        self, family: Family, options: Options, parameters: Parameters
    ) -> bool | None:
        no_rule = options.quadrature == "auto" and not _ladder(parameters)
        return no_rule or options.quadrature == 1
