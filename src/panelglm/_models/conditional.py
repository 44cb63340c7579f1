"""strata(): the likelihood of each unit's outcomes given their total."""

import numpy as np

from panelglm._design import Floats, Grouping, Ints, Mask
from panelglm._errors import DataError, ModelError, UninformativeError
from panelglm._families import Family, get_family
from panelglm._kernels import core
from panelglm._models.basis import Residualiser
from panelglm._models.groups import Groups, arrange
from panelglm._models.model import Model
from panelglm._models.solve import Collinear, Solution

INTERCEPT_EFFECT = ((0, -1, -1),)
LATTICE_BYTES = 2**30
_CONDITIONAL = {"binomial": "logit", "poisson": "log", "ordinal": "logit", "multinomial": "logit"}


def check_conditional(family: Family) -> None:
    if _CONDITIONAL.get(family.name) == family.link:
        return
    if family.name in _CONDITIONAL:
        instead = f'link="{_CONDITIONAL[family.name]}", or ' + (
            "(1 | id)" if family.categorical else "fe()"
        )
        what = f"the {family.link} link"
    else:
        instead = "(1 | id)" if family.two_part else "fe()"
        instead += ', or "poisson" with cluster=' if family.variance == "mu" else ""
        what = f'family="{family.name}"'
    if family.linear:
        raise ModelError(f"In a linear model, fe() does what strata() would; use {instead}.")
    raise ModelError(
        f"strata() has no estimator for {what}: no total of a unit's outcomes removes its "
        f"intercept. Use {instead}."
    )


class Strata:
    """The strata that carry information, and the kernels for them."""

    def __init__(self, family: Family, groups: Groups, y: Floats, weights: Floats | None) -> None:
        self.family, self.groups = family, groups
        totals, low, high = groups.summarise(y, weights)
        counts = family.variance == "mu"
        self.informative: Mask = (high > 0) & (groups.sizes > 1) if counts else low < high
        self.units = groups.by_size(self.informative)
        self.keys: Ints | None = None
        self.cuts = family.levels - 1 if family.kind == "ordinal" else 1
        self.modes = np.zeros((self.cuts, len(totals)))
        if counts:
            self.modes[0] = np.log(
                np.maximum(totals, 1e-300) / np.maximum(groups.weight(weights), 1e-300)
            )
        elif family.kind == "multinomial" and len(self.units):
            self._group_alike(y)

    def _group_alike(self, y: Floats) -> None:
        levels, grouping = self.family.levels, self.groups.grouping
        cells = np.bincount(
            grouping.codes * levels + y.astype(np.intp), None, grouping.count * levels
        )
        counts = cells.reshape(-1, levels)[self.units]
        order = np.lexsort((*counts.T, self.groups.sizes[self.units]))
        self.units, counts = self.units[order], counts[order]
        self.keys = np.concatenate([[0], (counts[1:] != counts[:-1]).any(axis=1).cumsum()])
        self.states = float(np.exp(np.log1p(counts).sum(axis=1).max().clip(max=700)).round())

    def bundles(self, source: core.Source) -> core.Bundles:
        if self.keys is not None:
            slots, longest = self.family.slots, int(self.groups.sizes[self.units].max())
            needed = 64 * (
                self.states * (3 + source.entries / slots) + longest * slots * source.entries
            )
            if needed > LATTICE_BYTES:
                raise ModelError(
                    f"A stratum of {self.groups.grouping.name!r} has {self.states:.3g} "
                    f"combinations of outcome counts, whose recursion needs {needed / 2**30:.3g} "
                    "GB; the limit is 1 GB. Merge outcome levels, use shorter strata, or use "
                    "(1 | id)."
                )
        return self.groups.bundles(source, self.units, source.entries, True, self.keys)

    def kernel(self, bundles: core.Bundles) -> core.BundleSum:
        if self.keys is not None:
            return core.ConditionalMultinomial(bundles, int(self.states))
        if self.family.variance == "mu":  # the same as maximising the intercepts out
            return core.GroupedSum(bundles, self.modes)
        return core.ConditionalLogit(bundles, self.modes, self.cuts)


def kernel_family(family: Family) -> Family:
    """Blow-up and cluster works on binary outcomes."""
    return get_family("binomial") if family.kind == "ordinal" else family


class Conditional(Model):
    kind = "conditional"

    def prepare(self) -> None:
        assert self.design.strata is not None
        family, outcome, grouping = self.family, self.outcome, self.design.strata
        check_conditional(family)
        if family.binary and (outcome.trials is not None or not core.describe(outcome.y)[3]):
            raise DataError(
                f"strata() needs a 0 or 1 in each row, but {outcome.name!r} gives shares or "
                "trials; use one row a trial, or fe()."
            )
        groups = arrange(grouping)
        if outcome.weights is not None:
            _, low, high = groups.summarise(outcome.weights)
            if (low < high).any():
                raise DataError(
                    f"With strata(), weights count whole strata, but they vary within "
                    f"{grouping.name} = {grouping.labels[np.argmax(low < high)]}; "
                    "make them constant in each stratum."
                )
        self.strata = Strata(family, groups, outcome.y, outcome.weights)
        if not len(self.strata.units):
            raise UninformativeError(
                f"No stratum of {grouping.name!r} is informative: {outcome.name!r} never varies "
                "within one. Use a pooled model, or other strata."
            )
        self.uninformative[grouping.name] = grouping.count - len(self.strata.units)

    @property
    def method(self) -> str:
        if self.family.kind == "ordinal":
            return "blow-up and cluster (conditional logits of y > k)"
        return "exact conditional likelihood"

    def bundles(self) -> core.Bundles:
        effects = () if self.family.kind == "multinomial" else INTERCEPT_EFFECT
        return self.strata.bundles(self.source(family=kernel_family(self.family), effects=effects))

    def objective(self) -> core.Objective:
        bundles = self.bundles()
        return self.assemble(lambda: self.strata.kernel(bundles), heavy=True)

    def solve(self) -> tuple[core.Objective, Solution]:
        objective, solution = super().solve()
        check_varies_within(self, solution)
        return objective, solution

    def scores(self, theta: Floats) -> tuple[Floats, Grouping | None]:
        grouping = self.strata.groups.grouping
        return self.unit_scores(self.strata.kernel(self.bundles()), theta, grouping.count), grouping

    def loglik(self, value: float) -> float:
        terms = self.stratum_constants()
        return value if terms is None else value + float(terms.sum())

    def stratum_constants(self) -> Floats | None:
        """What turns each stratum's Poisson profile likelihood into the multinomial's."""
        if self.family.variance != "mu":
            return None
        groups, outcome = self.strata.groups, self.outcome
        totals = groups.summarise(outcome.y)[0]
        terms = core.log_factorial(totals) - groups.summarise(core.log_factorial(outcome.y))[0]
        terms += totals * (1 - np.log(np.maximum(totals, 1e-300)))
        if outcome.weights is not None:
            terms *= outcome.weights[groups.first_rows()]
        return terms * self.strata.informative

    def informative_weights(self) -> Floats | None:
        kept = self.strata.informative[self.strata.groups.grouping.codes]
        return self.outcome.weights_within(kept)

    def residualiser(self) -> Residualiser | None:
        return self.strata.groups.differences


def check_varies_within(model: Model, solution: Solution) -> None:
    """A column that varies within groups only by rounding passes the solver's own screen."""
    least = solution.information.diagonal()[: model.to_screen].min(initial=np.inf)
    if least < 1e-15 * model.outcome.total_weight:
        raise Collinear
