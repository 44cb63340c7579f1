"""What all models with random effects share: their variances, starts and checks."""

import math

import numpy as np

from panelglm._design import Floats
from panelglm._errors import DataError, ModelError
from panelglm._families import DISTRIBUTIONS, get_family
from panelglm._kernels import CONVERGED, GRADIENT, INVALID, core
from panelglm._models.covariance import Covariance, effect_basis, triangle_cells
from panelglm._models.layout import block
from panelglm._models.model import Model
from panelglm._models.pooled import Pooled
from panelglm._models.reml import restricted
from panelglm._models.solve import LOOSE, Solution

MOST_EFFECTS = 30  # of one grouping factor


def _effect_products(model: "Mixed", k: int) -> Floats:
    basis = model.effect_bases[k]
    source = core.Source(
        get_family("gaussian").kernel,
        model.outcome.y,
        None,
        *basis[:3],
        (),
        block(0, 0, len(basis.columns), basis.intercept),
    )
    return core.PooledSum(source).evaluate(np.zeros(basis.size))[2]


def _log_reciprocal_sum(model: Model) -> float:
    return -model.outcome.weighted_sum(np.log(model.outcome.y))


class Mixed(Model):
    kind = "random"
    nodes = 1  # per dimension, in the rule that the fit ended with
    modes: Floats  # of u, from the last evaluation
    log_dispersion = 0.0  # to start from

    def prepare(self) -> None:
        family, design = self.family, self.design
        self.effect_bases = [effect_basis(term) for term in design.random]
        self.covariances: list[Covariance] = []
        self.extra = 0
        for term, basis in zip(design.random, self.effect_bases, strict=True):
            labels, blocks, transform = term.matrix.labels, term.blocks, basis.transform
            if family.kind == "multinomial":
                if len(design.random) > 1 or term.matrix.columns:
                    raise ModelError(
                        "A multinomial model takes one random intercept, as in (1 | id), which "
                        "already has a dimension for each level; drop the other random terms."
                    )
                labels = tuple(
                    f"{level}:{labels[0]}"
                    for k, level in enumerate(self.outcome.levels or ())
                    if k != self.outcome.base
                )
                blocks, transform = (len(labels),), np.eye(len(labels))
            self._check_group(term.group.name, term.group.count, len(labels))
            cells = triangle_cells(blocks)
            self.covariances.append(
                Covariance(term.group.name, labels, cells, self.extra, transform)
            )
            self.extra += len(cells)

    def _check_group(self, name: str, count: int, width: int) -> None:
        if count < 2:
            raise DataError(
                f"{name!r} has one level, so it has no variance to estimate; drop its random term."
            )
        if width > MOST_EFFECTS:
            instead = f"for a factor f, (1 | {name}) + (1 | {name}:f) is the usual substitute"
            if self.family.kind == "multinomial":
                instead = "merge outcome levels, or use strata()"
            raise ModelError(
                f"{name!r} has {width} random effects, and the limit is {MOST_EFFECTS}; {instead}."
            )
        if self.family.dispersed and count * width >= self.outcome.nobs:
            raise DataError(
                f"{name!r} has {count * width} random effects for {self.outcome.nobs} rows, so "
                "they cannot be told from the residuals; drop or simplify its random term."
            )

    def _pooled(self) -> Pooled:
        family = self.family._replace(shaped=self.family.has_theta)
        pooled = Pooled(family, self.design, self.outcome, self.options, self.layout.bases)
        pooled.screened = self.screened
        return pooled

    def _extended(self, pooled: Floats, sd: float) -> Floats:
        variances = np.zeros(self.extra)
        for covariance, basis in zip(self.covariances, self.effect_bases, strict=True):
            for k, (a, b) in enumerate(covariance.cells, covariance.first):
                variances[k] = sd * (a == b) * (0.6 if a and basis.columns else 1.0)
        shape = [self.log_dispersion] * (self.family.shaped and self.family.dispersed)
        return np.concatenate([pooled, shape, variances / math.sqrt(len(self.covariances))])

    def neutral(self) -> Floats:
        return self._extended(self._pooled().neutral(), 0.7)

    def start(self) -> Floats:
        """The pooled estimates, with the variances neither small nor large."""
        self._check_slopes()
        if self.family.name == "inverse_gaussian":
            return self._gamma_start()
        family, pooled = self.family, self._pooled()
        theta = pooled.rough_estimates()
        if family.dispersed:
            value = pooled.objective().evaluate(theta, GRADIENT)[0]
            count = (
                self.outcome.nobs if family.variance == "constant" else self.outcome.total_weight
            )
            constant = self.outcome.low == self.outcome.high
            self._check_residual(not constant and -2 * value / count > 1e-18 * pooled.unit)
            self.log_dispersion = math.log(-value / count)  # half of what the pooled fit leaves
        if family.linear:
            theta = theta / self._rescale_response()
        elif family.has_theta:
            theta[-1] = min(max(theta[-1] + 0.5, -2.0), 3.0)
        elif family.link in DISTRIBUTIONS:
            theta *= 1.12  # pooling shrinks these slopes
        return self._extended(
            theta, 1.0 if family.link in ("logit", "cauchit", "identity") else 0.6
        )

    def _gamma_start(self) -> Floats:
        """The inverse Gaussian's likelihood is bounded as means grow, and so has false optima."""
        family = self.family._replace(name="gamma", variance="mu^2")
        options = self.options._replace(quadrature=1)
        gamma = type(self)(family, self.design, self.outcome, options, self.layout.bases)
        gamma.screened = self.screened
        start = gamma.start()
        found = gamma.maximise(
            gamma.objective(), start, tolerance=LOOSE, polish=False, subsample=False
        )
        theta, size = start if found.status == INVALID else found.theta, self.layout.size
        theta[size:] = np.where(
            np.abs(theta[size:]) < 0.1 * start[size:], 0.3 * start[size:], theta[size:]
        )
        theta[size - 1] += self.total(_log_reciprocal_sum) / self.outcome.total_weight
        self.log_dispersion = theta[size - 1]
        return theta

    def _check_slopes(self) -> None:
        for k, term in enumerate(self.design.random):
            if self.effect_bases[k].size > 1:
                products = self.total(_effect_products, k)
                sizes = np.sqrt(products.diagonal())
                if np.linalg.eigvalsh(products / sizes / sizes[:, None])[0] < 1e-13:
                    raise DataError(
                        f"The random effects of {term.group.name!r} "
                        f"({', '.join(term.matrix.labels)}) are collinear; leave one out."
                    )

    def _check_residual(self, some_left: bool) -> None:
        if not some_left:
            raise DataError(
                f"The model fits {self.outcome.name!r} exactly, which leaves no variance to "
                "estimate; drop the random terms, or use fewer terms."
            )

    def _rescale_response(self) -> float:
        """To an sd near one, which is the scale that the solver's steps assume."""
        outcome, main = self.outcome, self.design.main
        log_weight = math.log(outcome.total_weight / outcome.nobs)
        self.response_scale = scale = math.exp(0.5 * (self.log_dispersion - log_weight))
        self.log_dispersion = log_weight
        self.kernel_y, self.kernel_offset = outcome.y / scale, None
        if main.offset is not None:
            self.kernel_y -= main.offset / scale
        if main.intercept and abs(self.kernel_y[0]) > 1e3:
            # Taken from both sides, so that it cancels the intercept before small terms are added.
            self.kernel_offset = np.full(len(outcome.y), -self.kernel_y[0])
            self.kernel_y += self.kernel_offset
        self.covariances = [c._replace(transform=c.transform * scale) for c in self.covariances]
        return scale

    def transform(self) -> Floats:
        transform = super().transform()
        transform[: len(self.layout.names)] *= self.response_scale
        return transform

    def loglik(self, value: float) -> float:
        return super().loglik(value) - self.outcome.nobs * math.log(self.response_scale)

    def solve(self) -> tuple[core.Objective, Solution]:
        start = self.start()
        objective, solution = self.search(start)
        if solution.status != CONVERGED:
            # Where an integrand is not log-concave, Laplace has spikes that small variances avoid.
            self.modes = np.zeros_like(self.modes)
            smaller = np.concatenate([start[: self.layout.size], 0.3 * start[self.layout.size :]])
            second = self.search(smaller) if self.nodes == 1 else (objective, solution)
            if second[1].status == CONVERGED or solution.status == INVALID:
                objective, solution = second
            else:
                self.modes = np.zeros_like(self.modes)
        if solution.status == INVALID:
            return objective, solution
        if self.family.dispersed:
            self._check_residual(solution.theta[self.layout.size - 1] > self.log_dispersion - 30)
        if self.options.reml:
            solution = restricted(self, objective, solution, start)
        solution = self._on_boundary(solution)
        if self.family.linear:  # as lmer: given the variances
            count = self.layout.size - 1
            inverse = solution.inverse.copy()
            inverse[:count], inverse[:, :count] = 0.0, 0.0
            inverse[:count, :count] = core.invert(solution.information[:count, :count].copy())
            solution = solution._replace(inverse=inverse)
        return objective, solution

    def search(self, start: Floats) -> tuple[core.Objective, Solution]:
        objective = self.objective()
        return objective, self.maximise(
            objective, start, subsample=self.large and not self.family.linear
        )

    def _on_boundary(self, solution: Solution) -> Solution:
        """Set to zero the cells that differ from it by less than the solver resolves."""
        theta, first = solution.theta.copy(), self.layout.size
        cells = theta[first:]
        cost = cells**2 * np.abs(solution.information.diagonal()[first:])
        cells[(np.abs(cells) < 1e-2) & (cost < 1e-8 * self.unit)] = 0.0
        for covariance in self.covariances:
            factor = covariance.factor(cells)
            if factor.diagonal().all():
                continue
            zero = ~covariance.root(cells).any(axis=1)
            labels = ", ".join(np.array(covariance.labels)[zero])
            self.notes.append(
                f"The variance of {labels} in {covariance.group} is on its boundary, zero."
                if zero.sum() == (factor.diagonal() == 0).sum()
                else f"The covariance of {covariance.group} is on its boundary: it is singular, "
                "as with a correlation of 1 or -1."
            )
        return solution._replace(theta=theta)

    @property
    def method(self) -> str:
        if self.family.linear:
            return f"{'REML' if self.options.reml else 'maximum likelihood'}, closed-form integral"
        if self.nodes == 1:
            return "maximum likelihood, Laplace approximation"
        dimensions = len(self.covariances[0].labels)
        each = f" in each of {dimensions} dimensions" if dimensions > 1 else ""
        return (
            f"maximum likelihood, adaptive Gauss-Hermite quadrature with {self.nodes} nodes{each}"
        )
