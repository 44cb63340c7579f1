"""strata(): each unit's intercept is removed by conditioning on its totals."""

from collections.abc import Mapping

import numpy as np

from panelglm._design import Design, Floats, Grouping
from panelglm._effects.given_totals import shared_counts, shared_levels
from panelglm._effects.groups import arrange
from panelglm._effects.strata import (
    ConditionalLikelihood,
    GivenCount,
    GivenCuts,
    GivenLevels,
    strata_for,
)
from panelglm._errors import DataError, ModelError
from panelglm._estimation.effects import Drift, Effects, Found, Sampler
from panelglm._estimation.likelihood import Likelihood
from panelglm._estimation.model import Model
from panelglm._estimation.solve import Collinear, Solution, least
from panelglm._families.base import Family, Predictors
from panelglm._families.links import IDENTITY
from panelglm._kernels import core
from panelglm._options import PRECISION, Options
from panelglm._rows import Rows


def check_varies_within(model: Model, solution: Solution) -> None:
    """A column that varies within groups only by rounding passes the solver's own screen."""
    diagonal = solution.information.diagonal(0, -2, -1)[..., : model.to_screen]
    if model.data.singles_out(least(diagonal) < 1e-15 * model.outcome.weight):
        raise Collinear


def _is_composite(family: Family) -> bool:
    """Blow-up and cluster adds up likelihoods that share their rows."""
    return family.ordered


class Conditional(Effects):
    name = title = short_title = "conditional"
    own_intercept = independent_rows = has_means = False
    takes_firth = True
    alias_reason = "constant within the informative strata or aliased with earlier columns"

    def check_design(self, family: Family, design: Design, options: Options) -> None:
        super().check_design(family, design, options)
        if family.linear:
            raise ModelError("In a linear model, fe() does what strata() would; use fe().")
        if options.weight_type == PRECISION:
            raise ModelError(
                'With strata(), weights count whole strata; use weight_type="frequency" or '
                '"sampling", or fe() for precisions.'
            )
        what, instead = f'family="{family.name}"', family.instead_of_strata
        if family.conditioning is not None and family.has_likelihood:
            if family.link is (link := family.conditioning[1]):
                return
            what = f"the {family.link.name} link"
            instead = f'link="{link.name}", or {"fe()" if family.absorbs else "(1 | id)"}'
        raise ModelError(
            f"strata() has no estimator for {what}: no total of a unit's outcomes removes its "
            f"intercept. Use {instead}."
        )

    def check(self, model: Model) -> None:
        if model.data.singles_out(model.total("informative_groups") == 0):
            raise DataError(
                f"No stratum of {model.design.groupings[0].name!r} is informative: "
                f"{model.outcome.target.name!r} never varies within one. Use a pooled model, or "
                "other strata."
            )

    def check_sampled(self, model: Model) -> None:
        if _is_composite(model.family):
            raise ModelError(
                "Ordinal strata() is a composite of logits and not a likelihood, so it has no "
                "posterior; use (1 | id) with within() and between()."
            )

    def stacked_rows(self, family: Family, design: Design) -> int:
        return 0 if _is_composite(family) else super().stacked_rows(family, design)

    def likelihood(self, family: Family, design: Design) -> type[Likelihood]:
        return ConditionalLikelihood

    def search(self, model: Model) -> Found:
        objective = model.objective()
        start = self.neutral(model) if model.guess is None else model.guess
        solution = model.maximise(objective, start, screen=model.to_screen)
        check_varies_within(model, solution)
        return Found(model, objective, solution)

    def check_solution(self, model: Model, solution: Solution) -> None:
        check_varies_within(model, solution)

    def method(self, model: Model) -> str:
        if _is_composite(model.family):
            return "blow-up and cluster (conditional logits of y > k)"
        return "exact conditional likelihood"

    def sampled_method(self, model: Model) -> str:
        return self.method(model)

    def covariance(self, model: Model, solution: Solution) -> Floats:
        if not _is_composite(model.family):
            return solution.inverse
        products = model.total("score_products", solution.params, model.settings)
        return core.congruent(solution.inverse, products)

    def conditioned_df(self, model: Model) -> float:
        return model.total("informative_totals")

    def units(self, family: Family, design: Design) -> tuple[Grouping, ...]:
        """Counts are seldom Poisson, and the sandwich holds if they are not (Wooldridge 1999)."""
        strata, panel = design.groupings[0], design.panel
        own = (strata,) if strata_for(family) is GivenCount else ()
        if panel is None or not strata.lies_within(panel):
            return own
        if panel.name == strata.name:
            return () if _is_composite(family) else (strata,)
        return (panel, *own)

    def stacks_scores(self, family: Family, design: Design, clusters: tuple[Grouping, ...]) -> bool:
        return True

    def own_clusters(self, family: Family, design: Design) -> dict[str, int]:
        return {own.name: own.count for own in design.groupings if _is_composite(family)}

    def limiting(self, family: Family, at: Predictors, drift: Drift, link: bool) -> Predictors:
        """Within a stratum only differences count, so the means take the finite predictors."""
        return super().limiting(family, at, drift, link) if link else at

    def expected(self, family: Family, design: Design, at: Predictors) -> Floats:
        """Given the stratum's totals, which are one where there is no response."""
        kind, response, eta = strata_for(family), design.response, at.eta
        assert design.strata is not None
        if kind is GivenCuts:
            raise ModelError(
                "strata() removes the thresholds, so there are no probabilities or residuals; "
                'use predict(type="link").'
            )
        if not design.rows:
            return family.mean(at)
        if kind is GivenCount or (response is None and kind is not GivenLevels):
            if response is not None and (response.values < 0).any():
                raise DataError(
                    f"{response.name!r} must be zero or more in newdata, or be left out."
                )
            groups, codes = arrange(design.strata), design.strata.codes
            odds = np.exp(eta - groups.summarise(eta[0])[2][codes])
            totals = 1.0 if response is None else groups.summarise(response.values)[0][codes]
            return totals * odds / groups.summarise(odds[0])[0][codes]
        if response is None:
            raise DataError(
                "With strata(), a multinomial's probabilities depend on each stratum's outcomes; "
                f'include {design.response_name!r} in newdata, or use type="link".'
            )
        if kind is not GivenLevels and not np.isin(response.values, (0, 1)).all():
            raise DataError(f"{response.name!r} must be 0 or 1 in newdata, or be left out.")
        y = family.code(design, None, np.asarray).y if kind is GivenLevels else response.values
        expected = kind(family, Rows(design, y, None)).expected(eta)
        if kind is GivenLevels:
            rest, expected = 1 - expected.sum(axis=0), family.with_base(expected)
            rest[rest < 1e-14] = 0.0  # the rounding of the sum, where the stratum lacks that level
            expected += family.observed(np.zeros(1)) * rest
        return expected.clip(0, 1)

    def row_fits(
        self, family: Family, rows: Rows, at: Predictors, mean: Floats, pearson: bool
    ) -> Floats:
        """As though the rows were independent, with these means."""
        if strata_for(family) is GivenLevels:
            if pearson:
                return family.pearson(rows.y, at, mean)
            values = np.log(np.maximum((mean * family.observed(rows.y)).sum(axis=0), 1e-300))
            return values * (1 if rows.weights is None else rows.weights)
        at = at._replace(eta=np.clip(mean, 1e-300, family.support[1] - 2.0**-53))
        return super().row_fits(family.but(link=IDENTITY), rows, at, mean, pearson)

    def sampler(self, family: Family, rows: Rows, at: Predictors, roots: list[Floats]) -> Sampler:
        kind, strata, eta = strata_for(family), rows.design.groupings[0], at.eta
        if kind is GivenCuts:
            raise ModelError(
                "strata() removes the thresholds, so an ordinal fit has no distribution to draw "
                "from; use (1 | id), or bootstrap()."
            )
        if kind is GivenCount:
            return shared_counts(strata, rows.y, eta[0])
        if kind is GivenLevels:
            codes = family.observed(rows.y).argmax(axis=0)
            return shared_levels(strata, codes.astype(float), family.with_base(eta))
        return shared_levels(strata, rows.y, np.insert(eta, 0, 0.0, axis=0))

    def likelihood_name(self, family: Family) -> str:
        return f"{'Composite' if _is_composite(family) else 'Conditional'} log-likelihood"

    def has_criteria(self, family: Family) -> bool:
        return not _is_composite(family)

    def removed(self, family: Family, groups: Mapping[str, int]) -> tuple[str, str]:
        return f" ({', '.join(sorted(groups))})", (
            "A conditional likelihood cannot be compared with an unconditional one, or with one on "
            "other strata, by AIC or likelihood ratio; use pg.hausman(), or test within() against "
            "between() with wald()."
        )
