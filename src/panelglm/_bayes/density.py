"""The posterior density in coordinates without constraints, and its shape at the mode."""

from collections import Counter
from typing import NamedTuple

import numpy as np

from panelglm._bayes.choice import Choice
from panelglm._bayes.likelihood import Likelihood
from panelglm._bayes.parameters import (
    LENGTH,
    POSITIVE_SUM,
    SUM,
    Parameter,
    predictor_unit,
    threshold_count,
)
from panelglm._bayes.priors import FLAT
from panelglm._design import Floats
from panelglm._errors import ModelError
from panelglm._kernels import GRADIENT, INVALID, core
from panelglm._models.layout import threshold_structure
from panelglm._models.model import Model
from panelglm._models.random import Random
from panelglm._models.solve import Solution, maximise

FREE, POSITIVE = -2, -1  # in `after`, as core.Density reads it


class Whitening(NamedTuple):
    """v = centre + root @ z, where z is near standard normal."""

    centre: Floats
    root: Floats

    def points(self, z: Floats) -> Floats:
        return self.centre + z @ self.root.T


def _order(model: Model) -> list[int]:
    """What each parameter must exceed, so that the thresholds rise."""
    after, count = [FREE] * (model.layout.size + model.extra), threshold_count(model)
    after[1:count] = range(count - 1)
    if count and model.options.thresholds != "flexible":
        assert model.outcome.levels is not None
        central = int(threshold_structure(model.options.thresholds, model.outcome.levels)[2].sum())
        if central < count:
            after[central] = POSITIVE
    return after


def _gaps_between_thresholds(model: Model) -> Floats:
    """With nominal terms, the sums of theta that must be positive in the rows of the data."""
    if model.design.nominal is None or not model.layout.bases[1].columns:
        return np.empty((0, model.layout.size + model.extra))
    rows = np.unique(model.layout.bases[1].standardised().T, axis=0)
    if rows.shape[1] == 1:
        rows = rows[[0, -1]]
    structure = threshold_structure(model.options.thresholds, model.outcome.levels)[1]
    gaps = np.kron(np.insert(rows, 0, 1.0, axis=1), np.unique(np.diff(structure, axis=0), axis=0))
    return np.pad(gaps, ((0, 0), (0, model.layout.size + model.extra - gaps.shape[1])))


class Target:
    """Likelihood and priors. Without `ordered`, the thresholds are their own coordinates."""

    def __init__(
        self,
        likelihood: Likelihood,
        parameters: list[Parameter],
        choice: Choice,
        ordered: bool = True,
    ) -> None:
        model = likelihood.model
        self.likelihood, self.count = likelihood, len(parameters)
        size = model.layout.size + model.extra
        self.after = _order(model) if ordered else [FREE] * size
        self.spans: list[tuple[int, int]] = []
        terms = [(p.sums, p.form, p.factor, 0.0, FLAT) for p in parameters]  # to report
        # Normal and LKJ terms in sds and correlations, with the Jacobian that takes them to the
        # cells of L, come to powers of the sds and of L's diagonal, block by block.
        sd_powers = []
        if isinstance(model, Random):
            cells = model.covariances[0].cells
            starts = {a: b for a, b in reversed(cells)}
            sizes = Counter(starts.values())
            for a, start in sorted(starts.items()):
                last = model.layout.size + cells.index((a, a))
                self.spans.append((last - (a - start), last))
                power = sizes[start] + 2 * (choice.eta - 1)
                sd_powers.append(-power)
                terms.append((np.eye(1, size, last), POSITIVE_SUM, 1.0, power - (a - start), FLAT))
        for p in parameters:
            sums = p.centred if p.centred is not None and p.name in choice.remarks else p.sums
            power = sd_powers.pop(0) if p.form == LENGTH else float(p.form != SUM)
            terms.append((sums, p.form, p.factor, power, choice.priors.get(p.name, FLAT)))
        if ordered:
            terms += [
                (g[None], POSITIVE_SUM, 1.0, 0.0, FLAT) for g in _gaps_between_thresholds(model)
            ]
        self.sums = np.concatenate([term[0] for term in terms])
        self.first = np.cumsum([0, *(len(term[0]) for term in terms)])
        self.quantities = np.array([(*term[1:4], *term[4].for_kernel) for term in terms], float)
        self.units = np.ones(size)
        self.units[: model.layout.size - model.family.shaped] = (
            predictor_unit(model) / model.response_scale
        )

    def density(self, whitening: Whitening | None = None) -> core.Objective:
        """Of v, or of z. Each thread needs its own."""
        density = self._native(self.likelihood.objective())
        return core.Mapped(density, whitening.root, whitening.centre) if whitening else density

    def _native(self, objective: core.Objective) -> core.Density:
        return core.Density(
            objective, self.after, self.spans, self.sums, self.first, self.quantities
        )

    def expand(self, points: Floats) -> tuple[Floats, Floats]:
        """For each row of v, theta and the user's parameters."""
        return self._native(self.likelihood.objective()).expand(points, self.count)

    def coordinates(self, theta: Floats) -> Floats:
        """v, for a start whose effects are uncorrelated."""
        v = theta.copy()
        ends = {last: POSITIVE for _, last in self.spans}
        for j, before in enumerate(self.after):
            if ends.get(j, before) != FREE:
                v[j] = np.log(max(theta[j] - (theta[before] if before >= 0 else 0.0), 1e-3))
        return v

    def climb(self, start: Floats, most: int = 200) -> Solution:
        """Newton's method from v = `start`. The solution is in multiples of `units`."""
        density = core.Mapped(self._native(self.likelihood.objective()), np.diag(self.units))
        return maximise(density, start / self.units, 1.0, 4.0, most=most)

    def whiten(self, start: Floats | None = None) -> Whitening:
        """By the curvature at the mode, where the searches for the groups' modes then start."""
        model = self.likelihood.model
        neutral = self.coordinates(model.neutral())
        start = self.coordinates(self.likelihood.start) if start is None else start
        solution = self.climb(start)
        if solution.status == INVALID:
            start = neutral
            solution = self.climb(start)
        for share in (1e-3, 0.03, 0.5, 1.0):  # off the edge of the means' range, or of the order
            if solution.status == INVALID or np.isfinite(solution.information).all():
                break
            solution = self.climb((1 - share) * solution.theta * self.units + share * neutral, 0)
        if solution.status == INVALID or not np.isfinite(solution.information).all():
            raise ModelError(
                "No parameters were found at which the posterior density is positive and smooth; "
                f"check the priors, any offset and the {model.family.link} link."
            )
        centre = solution.theta * self.units
        self._native(self.likelihood.objective(remember=True)).evaluate(centre, GRADIENT)
        scales = np.sqrt(np.maximum(np.abs(solution.information.diagonal()), 1e-10))
        sizes, axes = np.linalg.eigh(solution.information / np.outer(scales, scales))
        # The symmetric root keeps each z near one parameter, so that tuning can still rescale it.
        root = (axes / np.sqrt(np.maximum(np.abs(sizes), 1e-14))) @ axes.T
        return Whitening(centre, (self.units / scales)[:, None] * root)
