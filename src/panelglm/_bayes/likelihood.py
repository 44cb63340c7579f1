"""The likelihood that is sampled: which models have one, and kernels for it that keep no memory."""

import numpy as np

from panelglm._design import Floats
from panelglm._errors import AliasWarning, ModelError, listed, warn
from panelglm._estimation.model import Model
from panelglm._kernels import GRADIENT, core

MOST_PARAMETERS = 1000
SETTLED = 0.02  # the most that a finer rule may change the log density, one point against another


def check_sampled(model: Model) -> None:
    """Raise unless the model has an exact likelihood and every option bears on it."""
    model.effects.require_likelihood("A posterior", "(1 | id) in its place")
    for name in ("vcov", "cluster", "reml", "bias_correction"):
        if getattr(model.options, name) not in (None, False):
            raise ModelError(f"{name}= applies to fit() and not to a posterior; leave it out.")
    lack = "has no likelihood, and so no posterior"
    model.family.require_likelihood(lack, ", with (1 | id) for extra variation")
    model.effects.check_sampled(model)
    if model.layout.size > MOST_PARAMETERS:
        raise ModelError(
            f"The model has {model.layout.size:,} parameters, and the limit for sampling is "
            f"{MOST_PARAMETERS:,}; replace a factor of many levels by (1 | id)."
        )


class SampledLikelihood:
    """A model without aliased columns, with any dispersion as a parameter."""

    def __init__(self, model: Model) -> None:
        check_sampled(model)
        family, options = model.family.with_dispersion(True), model.options._replace(threads=1)
        model = model.but(family=family, options=options, bases=model.screened_bases())
        self.model, self.start = model.effects.sampling_start(model)
        # Where two modes merge the curvature vanishes, and a rule with a node at its centre has a
        # spike, which draws in the search for the posterior's mode. Even rules have none there.
        own, self.nodes = model.effects.ladder(model), 1
        self.ladder = [count - family.rugged for count in _ladder(own[-1])] if own else []
        if self.ladder:
            self.nodes = self.ladder[3] if options.quadrature == "auto" else int(options.quadrature)
        if not len(self.start):
            raise ModelError("The model has no parameters to sample; add a term that varies.")
        if len(aliased := np.flatnonzero(model.layout.aliased)):  # type: ignore[arg-type]
            lost = listed([model.parameters.names[j] for j in aliased])
            warn(
                AliasWarning(f"No draws (NaN) for {lost}: constant or aliased with other columns.")
            )

    def objective(self, nodes: int | None = None, remember: bool = False) -> core.Objective:
        """One for each thread. Only with `remember` does it move the start of its mode searches."""
        return self.model.evaluated(nodes=nodes or self.nodes, remember=remember).objective()

    def error(self, nodes: int, params_drawn: Floats) -> float:
        """How far the rule's error at some point is from that at the first, by another rule."""
        finer = [count for count in self.ladder if count > 2.5 * nodes]
        other = finer[0] if finer else max(count for count in self.ladder if count != nodes)
        rules = self.objective(nodes), self.objective(other)
        values = np.array([[rule.evaluate(t, GRADIENT)[0] for t in params_drawn] for rule in rules])
        gaps = np.subtract(*values[:, np.isfinite(values).all(axis=0)])
        return float(np.abs(gaps - gaps[:1]).max(initial=0.0))

    def settle(self, params_drawn: Floats, least: int = 0) -> bool:
        """Take the fewest nodes that serve at all these points; say whether that is a change."""
        if not self.ladder or self.model.options.quadrature != "auto":
            return False
        before = self.nodes
        enough = (
            n for n in self.ladder[:-1] if n >= least and self.error(n, params_drawn) < SETTLED
        )
        self.nodes = next(enough, self.ladder[-1])
        return self.nodes != before

    @property
    def method(self) -> str:
        return self.model.effects.sampled_method(self.model.evaluated(nodes=self.nodes))


def _ladder(most: int) -> list[int]:
    """Closer rungs than a fit's, since every node is paid for at every step of every chain."""
    counts = [3]
    while counts[-1] < most:
        counts.append(min(most, max(counts[-1] + 2, int(1.25 * counts[-1]) | 1)))
    return counts
