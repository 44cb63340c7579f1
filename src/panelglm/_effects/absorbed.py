"""fe(): an intercept for each level of one or more factors."""

from collections.abc import Callable, Mapping

import numpy as np
import pandas as pd

from panelglm._design import Design, Floats
from panelglm._effects.conditional import check_varies_within
from panelglm._effects.intercepts import AbsorbedLikelihood, is_perfect
from panelglm._effects.uncertainty import AbsorbedIntercepts
from panelglm._errors import DataError, ModelError
from panelglm._estimation.effects import Drift, Effects, Found, Frames, Intercepts, Known
from panelglm._estimation.likelihood import Likelihood
from panelglm._estimation.model import Model
from panelglm._estimation.separation import find_separation
from panelglm._estimation.solve import Collinear, Solution
from panelglm._families.base import Family, Predictors
from panelglm._kernels import CONVERGED, EXPECTED, core
from panelglm._options import Options
from panelglm._rows import ByFit

MOST_DUMMIES = 40  # up to here, the smaller factors are quicker as columns than as equations
SUSPECT_ITERATIONS = 8  # each step towards infinity gains a constant share, so it takes more


class Absorbed(Effects):
    name, title, short_title = "absorbed", "fixed effects", "fixed"
    own_intercept = whole_groups = False
    alias_reason = "absorbed by fe() or aliased with earlier columns"

    def check_design(self, family: Family, design: Design, options: Options) -> None:
        if not family.absorbs:
            instead = "strata() or " * (family.conditioning is not None)
            raise ModelError(
                f'fe() absorbs the intercepts of one predictor, but family="{family.name}" has '
                f"several, and its estimates would be badly biased; use {instead}(1 | id)."
            )
        if family.biased_by_intercepts and family.has_likelihood and len(design.absorbed) <= 2:
            options = options._replace(bias_correction=False)
        super().check_design(family, design, options)

    def check(self, model: Model) -> None:
        if model.data.singles_out(model.total("informative_groups") == 0):
            names = " and ".join(repr(g.name) for g in model.design.absorbed)
            raise DataError(
                f"No level of {names} is informative: their intercepts predict "
                f"{model.outcome.target.name!r} perfectly. Use a pooled model, or other groups."
            )

    def check_sampled(self, model: Model) -> None:
        raise ModelError(
            "fe() maximises its intercepts out, so it has no posterior; use (1 | id), strata(id), "
            "or factor(id) for an intercept with a prior at each level."
        )

    def stacked_rows(self, family: Family, design: Design) -> int:
        # Pearson's dispersion needs each fit's intercepts.
        return 0 if family.dispersed and not family.linear else super().stacked_rows(family, design)

    def likelihood(self, family: Family, design: Design) -> type[Likelihood]:
        return AbsorbedLikelihood

    def search(self, model: Model) -> Found:
        several = len(model.design.absorbed) > 1
        if several and (found := self._with_dummies(model.fork())) is not None:
            return found
        objective, subsample = model.objective(), model.settings.large and not several
        start = self.neutral(model)
        solution = model.solve(objective, start, screen=model.to_screen, subsample=subsample)
        check_varies_within(model, solution)
        if model.options.bias_correction and solution.status == CONVERGED:
            solution = self._corrected(model, objective, solution)
        rank = model.likelihood.projection().rank() if several else model.data.group_count(0)
        return Found(model, objective, solution, rank)

    def _with_dummies(self, model: Model) -> Found | None:
        """None if they are many, aliased or separated, which the joint equations deal with."""
        likelihood, slopes = model.likelihood, model.layout.coefficients
        first, *others = (groups.grouping.count for groups in likelihood.factors)
        dummies = sum(others) - len(others)
        hard = model.layout.aliased is not None or any(map(np.any, likelihood.infinite[1:]))
        if hard or model.options.bias_correction or not 0 < dummies <= MOST_DUMMIES:
            return None
        objective = likelihood.with_dummies()
        try:
            solution = model.solve(objective, np.zeros(objective.size), screen=slopes + dummies)
            check_varies_within(model, solution)
        except Collinear:
            return None
        if solution.status != CONVERGED or solution.iterations >= SUSPECT_ITERATIONS:
            return None
        own = np.r_[:slopes, slopes + dummies : objective.size]
        params, inverse = solution.params[own], solution.inverse[np.ix_(own, own)]
        likelihood.keep_dummies(params, solution.params[slopes : slopes + dummies])
        solution = solution._replace(
            params=params, inverse=inverse, information=core.invert(inverse)
        )
        unless_needed = core.Callback(lambda *at: model.objective().evaluate(*at), len(params))
        return Found(model, unless_needed, solution, first + dummies)

    def _corrected(self, model: Model, objective: core.Objective, solution: Solution) -> Solution:
        params = solution.params + solution.inverse @ model.total("bias", solution.params)
        separated = find_separation(model, objective, solution) is not None
        value, _, information = objective.evaluate(params, EXPECTED)
        if separated or not np.isfinite(value):
            raise ModelError(
                "bias_correction needs finite slopes, but some columns predict the outcome "
                "perfectly, or nearly; fit without it to see which."
            )
        inverse = core.invert(information)
        return solution._replace(
            params=params, value=value, information=information, inverse=inverse
        )

    def method(self, model: Model) -> str:
        corrected = ", with analytic bias correction" if model.options.bias_correction else ""
        return f"{super().method(model)}, intercepts absorbed{corrected}"

    def many_intercepts(self, model: Model) -> tuple[str, ByFit]:
        counts = [grouping.count for grouping in model.design.absorbed]
        k = counts.index(max(counts))
        return model.design.absorbed[k].name, model.data.group_count(k)

    def add(self, at: Predictors, design: Design, known: Known) -> Predictors:
        for grouping in design.absorbed:
            if (unseen := int((grouping.codes < 0).sum())) > 0:
                raise DataError(
                    f"{unseen} rows have a level of {grouping.name!r} that the fit has not seen, "
                    "so it has no intercept for them; drop those rows, or use "
                    f"(1 | {grouping.name})."
                )
            at = at._replace(eta=at.eta + known.estimated()[grouping.name][grouping.codes, 0])
        return at

    def limiting(self, family: Family, at: Predictors, drift: Drift, link: bool) -> Predictors:
        """The intercepts move along with separated slopes, so only infinite ones are followed."""
        return at._replace(eta=_with_infinities(family, at.eta))

    def intercepts(self, solved: Callable[[], tuple[Model, Solution]]) -> Intercepts:
        model, solution = solved()
        return AbsorbedIntercepts(model.likelihood, solution.params)

    def fixef(self, family: Family, frames: Frames) -> dict[str, pd.Series]:
        return {
            name: pd.Series(_with_infinities(family, own[name].to_numpy()), own.index, name=name)
            for name, own in frames().items()
        }

    def removed(self, family: Family, groups: Mapping[str, int]) -> tuple[str, str] | None:
        refusal = (
            "Outside linear models, fits that absorb different factors with fe() have no valid "
            "likelihood ratio; use pg.hausman(), or a random intercept."
        )
        return None if family.linear else (f", absorbing {', '.join(sorted(groups))}", refusal)


def _with_infinities(family: Family, eta: Floats) -> Floats:
    return np.where(is_perfect(eta) & family.link.unbounded, np.copysign(np.inf, eta), eta)
