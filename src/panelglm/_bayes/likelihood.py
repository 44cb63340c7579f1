"""The likelihood that is sampled: which models have one, and kernels for it that keep no memory."""

import numpy as np

from panelglm._design import Floats
from panelglm._errors import AliasWarning, ModelError, warn
from panelglm._families import Family
from panelglm._kernels import GRADIENT, core
from panelglm._models.conditional import Conditional
from panelglm._models.estimate import listed
from panelglm._models.model import Model
from panelglm._models.pooled import Pooled
from panelglm._models.quadrature import LADDERS
from panelglm._models.random import Random

MOST_PARAMETERS = 1000
SETTLED = 0.02  # the most that a finer rule may change the log density, one point against another


def check_sampled(model: Model) -> None:
    """Raise unless the model has an exact likelihood and every option bears on it."""
    family, design, options = model.family, model.design, model.options
    for name in ("vcov", "cluster", "reml", "bias_correction"):
        if getattr(options, name) not in (None, False):
            raise ModelError(f"{name}= applies to fit() and not to a posterior; leave it out.")
    if family.quasi:
        raise ModelError(
            f"{family.name} has no likelihood, and so no posterior; use binomial, poisson, negbin "
            "or gamma, with (1 | id) for extra variation."
        )
    if design.absorbed:
        raise ModelError(
            "fe() maximises its intercepts out, so it has no posterior; use (1 | id), strata(id), "
            "or factor(id) for an intercept with a prior at each level."
        )
    if family.kind == "ordinal" and design.strata is not None:
        raise ModelError(
            "Ordinal strata() is a composite of logits and not a likelihood, so it has no "
            "posterior; use (1 | id) with within() and between()."
        )
    if len(design.random) > 1:
        raise ModelError(
            "Nested and crossed effects are not integrated exactly, and a Laplace approximation is "
            "not the posterior; keep one grouping factor (the others can be factor() terms), or "
            "use fit()."
        )
    if isinstance(model, Random) and not family.linear:
        if options.quadrature == 1:
            raise ModelError(
                "quadrature=1 is the Laplace approximation, not the posterior; leave it out."
            )
        if model.dimensions not in LADDERS:
            raise ModelError(
                f"{design.random[0].group.name!r} has {model.dimensions} random effects, and only "
                f"{max(LADDERS)} are integrated exactly; use fewer, or fit() for a Laplace fit."
            )
    if model.layout.size + model.extra > MOST_PARAMETERS:
        raise ModelError(
            f"The model has {model.layout.size + model.extra:,} parameters, and the limit for "
            f"sampling is {MOST_PARAMETERS:,}; replace a factor of many levels by (1 | id)."
        )


def is_rugged(family: Family) -> bool:
    """Whether a group's effects often have two modes."""
    return family.kind == "inflated" or family.link == "cauchit"


class Likelihood:
    """A model without aliased columns, with any dispersion as a parameter."""

    def __init__(self, model: Model) -> None:
        check_sampled(model)
        family, design, outcome = model.family, model.design, model.outcome
        options, bases = model.options._replace(threads=1), model.screened_bases()
        shaped = family._replace(shaped=family.shaped or family.dispersed)
        self.model = model = type(model)(shaped, design, outcome, options, bases)
        self.nodes = 0
        self.ladder: list[int] = []
        if isinstance(model, Random):
            self.start, self.bundles = model.start(), model.bundles()
            model.origin = self.start
            if not family.linear:
                # Where two modes merge the curvature vanishes, and a rule with a node at its
                # centre has a spike, which draws in the search for the posterior's mode.
                even, asked = is_rugged(family), options.quadrature
                self.ladder = [count - even for count in _ladder(LADDERS[model.dimensions][-1])]
                self.nodes = self.ladder[3] if isinstance(asked, str) else int(asked)
        elif isinstance(model, Conditional):
            self.start, self.bundles = model.neutral(), model.bundles()
        else:
            self.start = _pooled_start(Pooled(family, design, outcome, options, bases))
        if not len(self.start):
            raise ModelError("The model has no parameters to sample; add a term that varies.")
        if model.layout.aliased is not None and model.layout.aliased.any():
            lost = listed([model.layout.names[j] for j in np.flatnonzero(model.layout.aliased)])
            warn(
                AliasWarning(f"No draws (NaN) for {lost}: constant or aliased with other columns.")
            )

    def objective(self, nodes: int | None = None, remember: bool = False) -> core.Objective:
        """One for each thread. Only with `remember` does it move the start of its mode searches."""
        model = self.model
        kernel: core.BundleSum
        if isinstance(model, Random) and model.family.linear:
            return model.objective(self.bundles)
        if isinstance(model, Random):
            kernel = model.kernel(self.bundles, nodes or self.nodes)
        elif isinstance(model, Conditional):
            kernel = model.strata.kernel(self.bundles)
        else:
            return model.objective()
        if isinstance(kernel, core.ModeSum):
            kernel.remember = remember
        return model.assemble(lambda: kernel)

    def error(self, nodes: int, thetas: Floats) -> float:
        """How far the rule's error at some point is from that at the first, by another rule."""
        finer = [count for count in self.ladder if count > 2.5 * nodes]
        other = finer[0] if finer else max(count for count in self.ladder if count != nodes)
        rules = self.objective(nodes), self.objective(other)
        values = np.array([[rule.evaluate(t, GRADIENT)[0] for t in thetas] for rule in rules])
        gaps = np.subtract(*values[:, np.isfinite(values).all(axis=0)])
        return float(np.abs(gaps - gaps[:1]).max(initial=0.0))

    def settle(self, thetas: Floats, least: int = 0) -> bool:
        """Take the fewest nodes that serve at all these points; say whether that is a change."""
        if not self.ladder or self.model.options.quadrature != "auto":
            return False
        before = self.nodes
        enough = (n for n in self.ladder[:-1] if n >= least and self.error(n, thetas) < SETTLED)
        self.nodes = next(enough, self.ladder[-1])
        return self.nodes != before

    @property
    def method(self) -> str:
        model = self.model
        if not isinstance(model, Random):
            return "exact conditional likelihood" if model.design.strata else "independent rows"
        rule = f"by adaptive quadrature, {self.nodes} nodes a dimension"
        return f"group effects integrated out {rule if self.ladder else 'in closed form'}"


def _ladder(most: int) -> list[int]:
    """Closer rungs than a fit's, since every node is paid for at every step of every chain."""
    counts = [3]
    while counts[-1] < most:
        counts.append(min(most, max(counts[-1] + 2, int(1.25 * counts[-1]) | 1)))
    return counts


def _pooled_start(model: Pooled) -> Floats:
    theta, family, outcome = model.rough_estimates(), model.family, model.outcome
    if not family.dispersed:
        return theta
    deviance = -2 * model.objective().evaluate(theta, GRADIENT)[0]
    count = outcome.nobs if family.variance == "constant" else outcome.total_weight
    exact = not deviance / count > 1e-18 * model.unit
    if exact and outcome.nobs > len(theta):
        raise ModelError(
            f"The terms fit {outcome.name!r} exactly, so its dispersion has no posterior; drop the "
            "term that repeats the response."
        )
    return np.append(theta, np.log(model.unit * 1e6 if exact else deviance / count))
