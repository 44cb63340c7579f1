"""The posterior density in coordinates without constraints, and its shape at the mode."""

from collections import Counter
from typing import NamedTuple

import numpy as np

from panelglm._bayes.choice import Choice
from panelglm._bayes.likelihood import SampledLikelihood
from panelglm._bayes.ordering import FREE, POSITIVE, threshold_order, unordered
from panelglm._bayes.parameters import Form, Quantity
from panelglm._bayes.priors import FLAT
from panelglm._bayes.spreads import predictor_unit
from panelglm._design import Floats
from panelglm._errors import ModelError
from panelglm._estimation.solve import Search, Solution, maximise
from panelglm._kernels import GRADIENT, INVALID, core


class Whitening(NamedTuple):
    """v = centre + root @ z, where z is near standard normal."""

    centre: Floats
    root: Floats

    def points(self, z: Floats) -> Floats:
        return self.centre + z @ self.root.T


class PosteriorDensity:
    """Likelihood and priors. Without `ordered`, the thresholds are their own coordinates."""

    def __init__(
        self,
        likelihood: SampledLikelihood,
        parameters: list[Quantity],
        choice: Choice,
        ordered: bool = True,
    ) -> None:
        model = likelihood.model
        self.likelihood, self.count = likelihood, len(parameters)
        size = model.layout.size
        self.order = order = threshold_order(model) if ordered else unordered(size)
        self.spans: list[tuple[int, int]] = []
        terms = [(p.sums, p.form, p.factor, 0.0, FLAT) for p in parameters]  # to report
        # The LKJ density, with the Jacobian that takes sds and correlations to the cells of L,
        # comes to powers of the sds and of L's diagonal, block by block.
        sd_powers = []
        for own in model.parameters.covariances:
            starts = dict(reversed(own.cells))
            sizes = Counter(starts.values())
            for a, start in sorted(starts.items()):
                last = model.layout.fixed + own.first + own.cells.index((a, a))
                self.spans.append((last - (a - start), last))
                power = sizes[start] + 2 * (choice.eta - 1)
                sd_powers.append(-power)
                diagonal = np.eye(1, size, last)
                terms.append((diagonal, Form.POSITIVE_SUM, 1.0, power - (a - start), FLAT))
        for p in parameters:
            sums = p.centred if p.centred is not None and p.name in choice.centred else p.sums
            power = sd_powers.pop(0) if p.form == Form.LENGTH else float(p.form != Form.SUM)
            terms.append((sums, p.form, p.factor, power, choice.priors.get(p.name, FLAT)))
        terms += [(gap[None], Form.POSITIVE_SUM, 1.0, 0.0, FLAT) for gap in order.gaps]
        sums = np.concatenate([term[0] for term in terms])
        self.sums = sums if order.basis is None else sums @ order.basis
        self.first = np.cumsum([0, *(len(term[0]) for term in terms)])
        self.quantities = np.array([(*term[1:4], *term[4].for_kernel) for term in terms], float)
        self.units = np.ones(size)
        self.units[: model.layout.coefficients] = predictor_unit(model) / model.layout.scale

    def density(self, whitening: Whitening) -> core.Mapped:
        """Of z. Each thread needs its own."""
        return core.Mapped(self._native(), whitening.root, whitening.centre)

    def _native(self, remember: bool = False) -> core.LogPosterior:
        objective = self.likelihood.objective(remember=remember)
        if self.order.basis is not None:
            objective = core.Mapped(objective, self.order.basis)
        return core.LogPosterior(
            objective, self.order.after, self.spans, self.sums, self.first, self.quantities
        )

    def expand(self, points: Floats) -> tuple[Floats, Floats]:
        """For each row of v, params and the user's parameters."""
        params_drawn, values = self._native().expand(points, self.count)
        if self.order.basis is not None:
            params_drawn = params_drawn @ self.order.basis.T
        return params_drawn, values

    def coordinates(self, params: Floats) -> Floats:
        """v, for a start whose effects are uncorrelated."""
        if self.order.basis is not None:
            params = np.linalg.solve(self.order.basis, params).astype(float)
        v = params.copy()
        ends = {last: POSITIVE for _, last in self.spans}
        for j, before in enumerate(self.order.after):
            if ends.get(j, before) != FREE:
                v[j] = np.log(max(params[j] - (params[before] if before >= 0 else 0.0), 1e-3))
        return v

    def climb(self, start: Floats, most: int = 200) -> Solution:
        """Newton's method from v = `start`. The solution is in multiples of `units`."""
        density = core.Mapped(self._native(), np.diag(self.units))
        return maximise(density, start / self.units, 1.0, 4.0, Search(most=most))

    def whiten(self, start: Floats | None = None) -> Whitening:
        """By the curvature at the mode, where the searches for the groups' modes then start."""
        model = self.likelihood.model
        neutral = self.coordinates(model.effects.neutral(model))
        start = self.coordinates(self.likelihood.start) if start is None else start
        solution = self.climb(start)
        if solution.status == INVALID:
            start = neutral
            solution = self.climb(start)
        for share in (1e-3, 0.03, 0.5, 1.0):  # off the edge of the means' range, or of the order
            if solution.status == INVALID or np.isfinite(solution.information).all():
                break
            solution = self.climb((1 - share) * solution.params * self.units + share * neutral, 0)
        if solution.status == INVALID or not np.isfinite(solution.information).all():
            raise ModelError(
                "No parameters were found at which the posterior density is positive and smooth; "
                f"check the priors, any offset and the {model.family.link.name} link."
            )
        centre = solution.params * self.units
        self._native(remember=True).evaluate(centre, GRADIENT)
        scales = np.sqrt(np.maximum(np.abs(solution.information.diagonal()), 1e-10))
        sizes, axes = np.linalg.eigh(solution.information / np.outer(scales, scales))
        # The symmetric root keeps each z near one parameter, so that tuning can still rescale it.
        root = (axes / np.sqrt(np.maximum(np.abs(sizes), 1e-14))) @ axes.T
        return Whitening(centre, (self.units / scales)[:, None] * root)
