"""Random effects of one grouping factor, integrated out group by group."""

from typing import Any

import numpy as np

from panelglm._design import Floats, Grouping
from panelglm._errors import ConvergenceWarning, ModelError, UninformativeError, warn
from panelglm._kernels import CONVERGED, GRADIENT, INVALID, STALLED, core
from panelglm._models.groups import arrange
from panelglm._models.layout import block
from panelglm._models.mixed import Mixed
from panelglm._models.quadrature import LADDERS, MOST_NODES, MOST_PER_AXIS, hermite_rule
from panelglm._models.solve import TIGHT, Solution

HUGE_SD = 60.0  # on the link scale; such a variance is on its way to infinity
SETTLED = 2e-5  # the most that more nodes may move a standardised parameter


class Climb:
    """Judges, rule by rule, whether more nodes would still move the estimates.

    A batch gives it solutions whose fields have a leading axis of fits.
    """

    def __init__(self, unit: float, large: bool) -> None:
        self.unit = unit
        self.value: Any = np.inf
        self.in_errors: Any = np.inf  # the last move, in standard errors
        self.flat: Any = False  # on a path to infinity, which only a full search ends
        self.moves: list[Any] = []
        # With many rows, one step a rule is enough, as the next rule's step corrects it.
        self.tolerance = 1e-6 if large else 1e-10

    def has_settled(self, before: Floats, solution: Solution) -> Any:
        move = solution.theta - before
        longest = np.abs(move).max(axis=-1)
        square = np.einsum("...i,...ij,...j", move, solution.information, move)
        self.in_errors = np.sqrt(np.abs(square) / self.unit)
        self.flat |= self.in_errors < 0.1 * longest
        # From the fourth rule on the moves are the rules' own, and shrink at least geometrically.
        shrinking = len(self.moves) >= 3 and longest**2 < 0.5 * SETTLED * self.moves[-1]
        still = (longest < SETTLED) | (self.in_errors < 1e-4) | shrinking
        level = abs(solution.value - self.value) < 1e-3 * self.unit + 1e-6 * abs(solution.value)
        self.moves.append(longest)
        self.value = solution.value
        return (solution.status == CONVERGED) & still & level


class Random(Mixed):
    def prepare(self) -> None:
        super().prepare()
        self.groups = arrange(self.design.random[0].group)
        self.dimensions = d = len(self.covariances[0].labels)
        self.modes = np.zeros((self.groups.grouping.count, d))
        self.origin = np.zeros(self.layout.size + self.extra)
        self.ladder: tuple[int, ...] = ()
        asked = self.options.quadrature
        if self.family.linear:
            self.nodes = 1  # any rule is exact
        elif isinstance(asked, str):
            self.ladder = LADDERS.get(d, ())
        elif asked > MOST_PER_AXIS or int(asked) ** d > MOST_NODES:
            raise ModelError(
                f"quadrature={asked} in {d} dimension(s) is past the limit of {MOST_PER_AXIS} "
                f"nodes a dimension and {MOST_NODES:,} in all; use fewer."
            )
        else:
            self.nodes = int(asked)
        if self.family.binary or self.family.categorical:
            self._check_variation()

    def _check_variation(self) -> None:
        outcome, name = self.outcome, self.groups.grouping.name
        _, low, high = self.groups.summarise(outcome.y, outcome.weights)
        shares = self.family.binary and ((low > 0) & (low < 1)).any()
        if not (shares or (low < high).any()):
            raise UninformativeError(
                f"No group of {name!r} is informative: {outcome.name!r} never varies within one, "
                "so the variance has no finite estimate. Fit a pooled model with one row a group."
            )

    def bundles(self) -> core.Bundles:
        basis = self.effect_bases[0]
        first = sum(len(own.columns) for own in self.layout.bases)
        effects = block(0, first, len(basis.columns), basis.intercept)
        if self.family.kind == "multinomial":
            effects = tuple((slot, -1, -1) for slot in range(self.dimensions))
        source = self.source(more=(basis,) if basis.columns else (), effects=effects)
        return self.groups.bundles(
            source, self.groups.by_size(), source.entries + self.extra, False
        )

    def kernel(self, bundles: core.Bundles, nodes: int, settling: bool = False) -> core.GroupedSum:
        rule = hermite_rule(nodes, self.dimensions)
        return core.GroupedSum(
            bundles, self.modes, self.covariances[0].cells, rule.nodes, rule.log_weights, settling
        )

    def objective(self, bundles: core.Bundles | None = None) -> core.Objective:
        packed = bundles or self.bundles()
        if self.family.linear and packed.segments == 1:
            closed_form = core.LinearMixed(packed, self.covariances[0].cells, self.origin)
            closed_form.rough, closed_form.sd_count = self.extra + 1, self.extra
            return closed_form
        # Louis's Hessian is that of the integral, and so of the rule once it has settled.
        rough = -1 if self.ladder else 0
        if self.nodes == 1:
            rough = self.extra + self.family.shaped
        # Rough modes leave noise in the value, which only a large fit's tolerance ignores.
        settling = rough < 0 and self.large
        return self.assemble(lambda: self.kernel(packed, self.nodes, settling), rough, heavy=True)

    def search(self, start: Floats) -> tuple[core.Objective, Solution]:
        self.origin = start
        if not self.ladder:
            return super().search(start)
        bundles, theta, iterations = self.bundles(), start, 0
        climb = Climb(self.unit, self.large)
        for nodes in self.ladder:
            self.nodes = nodes
            objective = core.Objective()  # frees the last rule's scratch before this one takes more
            objective, first = self.objective(bundles), self.nodes == self.ladder[0]
            # In one dimension the later rules are cheap too, so a subsample's start will do.
            rough = first and self.dimensions == 1
            tolerance = TIGHT if climb.flat else climb.tolerance
            solution = self.maximise(
                objective,
                theta,
                tolerance=1e-4 if rough else 1e-6 if first else tolerance,
                polish=not rough,
                most=8 if rough else 40,
                subsample=self.large and first,
            )
            iterations += solution.iterations
            if solution.status == INVALID:
                break
            if climb.has_settled(theta, solution):
                break
            theta = solution.theta
            if self.nodes >= 7 and np.abs(theta[self.layout.size :]).max() > HUGE_SD:
                solution = solution._replace(status=STALLED)
                break
        else:
            if not climb.in_errors < 1e-2:
                warn(
                    ConvergenceWarning(
                        f"The integral over {self.groups.grouping.name!r} had not settled at "
                        f"{self.nodes} nodes a dimension: the last ones moved the estimates by "
                        f"{climb.in_errors:.2g} standard errors. Its variance may be too large "
                        "to estimate; consider strata() or fewer random terms."
                    )
                )
        if solution.status == CONVERGED and climb.flat:
            solution = self.maximise(objective, solution.theta, subsample=False)
            iterations += solution.iterations
        return objective, solution._replace(iterations=iterations)

    def scores(self, theta: Floats) -> tuple[Floats, Grouping | None]:
        grouping = self.groups.grouping
        return self.unit_scores(
            self.kernel(self.bundles(), self.nodes), theta, grouping.count
        ), grouping

    def effects(self, theta: Floats) -> dict[str, Floats]:
        bundles, covariance = self.bundles(), self.covariances[0]
        self.assemble(lambda: self.kernel(bundles, 1)).evaluate(theta, GRADIENT)
        return {covariance.group: self.modes @ covariance.root(theta[self.layout.size :]).T}
