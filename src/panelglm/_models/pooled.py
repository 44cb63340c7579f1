"""Independent rows."""

import numpy as np

from panelglm._design import Design, Floats, Grouping, Matrix
from panelglm._families import DISTRIBUTIONS, Family, get_family
from panelglm._kernels import INVALID, core
from panelglm._models.basis import Basis
from panelglm._models.layout import threshold_structure
from panelglm._models.model import Model
from panelglm._models.outcome import Outcome
from panelglm._models.solve import LOOSE, Solution
from panelglm._models.starts import inside_range, near_link
from panelglm._options import Options


class Pooled(Model):
    def objective(self) -> core.Objective:
        source = self.source()
        return self.assemble(lambda: core.PooledSum(source))

    def scores(self, theta: Floats) -> tuple[Floats, Grouping | None]:
        return self.unit_scores(core.PooledSum(self.source()), theta, self.design.rows), None

    def neutral(self) -> Floats:
        family, outcome, main = self.family, self.outcome, self.layout.bases[0]
        theta = np.zeros(self.layout.size)
        offset = self.design.main.offset
        if family.categorical:
            counts = np.bincount(outcome.y.astype(np.intp), outcome.weights, family.levels)
            if family.kind == "ordinal":
                cuts = near_link(family.link, counts.cumsum()[:-1] / counts.sum())
                thresholds = self._nearest_thresholds(
                    cuts + (0 if offset is None else offset.mean())
                )
                theta[: len(thresholds)] = thresholds
            elif main.intercept:
                theta[:: main.size] = np.log(counts[1:] / counts[0])
        elif main.intercept:
            theta[0] = near_link(family.link, outcome.mean)
            if offset is not None and family.link == "log":
                top = offset.max()
                theta[0] -= top + np.log(np.exp(offset - top).mean())
            elif offset is not None:
                theta[0] -= offset.mean() if family.link in DISTRIBUTIONS else offset.min()
        return theta

    def _nearest_thresholds(self, cuts: Floats) -> Floats:
        assert self.outcome.levels is not None
        if self.options.thresholds == "flexible":
            return cuts
        structure = threshold_structure(self.options.thresholds, self.outcome.levels)[1]
        return np.asarray(np.linalg.lstsq(structure, cuts, rcond=None)[0], float)

    def solve(self) -> tuple[core.Objective, Solution]:
        objective = self.objective()
        if self.family.linear:
            return objective, self.least_squares(objective, self.neutral(), self.to_screen)
        start, screen = self._start()
        solution = self.maximise(objective, start, screen=screen)
        if solution.status == INVALID and self.family.kind in ("glm", "count"):
            solution = self.maximise(objective, self._regression_start(), screen=screen)
        if solution.status == INVALID:
            return objective, solution
        return objective, self.with_expected_information(objective, solution)

    def rough_estimates(self) -> Floats:
        """Near enough to start another model from. The columns are screened on the way."""
        start, screen = self._start()
        solution = self.maximise(
            self.objective(),
            start,
            screen=screen,
            tolerance=LOOSE,
            polish=False,
            most=8,
            linear=self.family.linear,
        )
        return start if solution.status == INVALID else solution.theta

    def _start(self) -> tuple[Floats, int]:
        """A start, and how many parameters remain to be screened at it."""
        family = self.family
        if family.two_part:
            return self._two_part_start(), 0
        if family.kind == "ordinal" and family.link == "cauchit":  # not concave
            return self.relative(family._replace(link="logit")).rough_estimates(), 0
        if not self.layout.bases[0].intercept and family.link not in DISTRIBUTIONS:
            return self._regression_start(), self.to_screen
        return self.neutral(), self.to_screen

    def relative(self, family: Family) -> "Pooled":
        other = Pooled(family, self.design, self.outcome, self.options, self.layout.bases)
        other.screened = self.screened
        return other

    def _part(self, family: Family, matrix: Matrix, basis: Basis, outcome: Outcome) -> Floats:
        design = Design(self.design.rows, None, matrix)
        model = Pooled(family, design, outcome, Options(threads=self.options.threads), (basis,))
        model.screened = self.screened
        return model.rough_estimates()

    def _regression_start(self) -> Floats:
        """Least squares on the link of the responses, much as R's first step is."""
        family, outcome = self.family, self.outcome
        mean = inside_range(family, outcome.y, outcome.mean)
        target = np.ascontiguousarray(near_link(family.link, mean))
        working = outcome._replace(y=target, mean=float(target.mean()))
        theta = np.zeros(self.layout.size)
        if not family.linear:
            main = self.layout.bases[0]
            theta[: main.size] = self._part(get_family("gaussian"), self.design.main, main, working)
        return theta

    def _two_part_start(self) -> Floats:
        """A Poisson fit, and a logit for whether the count is zero."""
        assert self.design.zero is not None
        outcome, (main, zero) = self.outcome, self.layout.bases
        counts = outcome._replace(weights=self.informative_weights())
        event = ((outcome.y > 0) == (self.family.kind == "hurdle")).astype(float)
        gate = outcome._replace(y=event, mean=outcome.weighted_sum(event) / outcome.total_weight)
        theta = np.zeros(self.layout.size)
        count_family = get_family("negbin" if self.family.shaped else "poisson")
        theta[: main.size] = self._part(count_family, self.design.main, main, counts)[: main.size]
        zeros = self._part(get_family("binomial"), self.design.zero, zero, gate)
        if self.family.kind == "inflated" and zero.intercept:
            zeros[0] -= 1.0  # the counts explain some of the zeros
        theta[main.size : main.size + zero.size] = zeros
        return theta
