"""The levels of one absorbed factor in stacked fits, each fit at its own params."""

import numpy as np

from panelglm._design import Design, Floats, Grouping
from panelglm._effects.absorbed import Absorbed
from panelglm._effects.groups import INTERCEPT_EFFECT, arrange
from panelglm._estimation.likelihood import Likelihood, Settings
from panelglm._families.base import Family
from panelglm._kernels import core


def scores_and_predictors(likelihood: Likelihood, params: Floats) -> tuple[Floats, Floats]:
    """Each level's score; and the rows' predictors, with the intercepts that are best."""
    rows, family, weights = likelihood.rows, likelihood.family, likelihood.informative_weights()
    groups, eta = (
        arrange(rows.design.absorbed[0], rows.starts),
        Likelihood.predictors(likelihood, params),
    )
    totals = groups.weight(weights)
    means = groups.summarise(rows.y, weights)[0] / np.where(totals > 0, totals, 1.0)
    means = family.inside_range(means, rows.y.mean())
    modes = family.link.near(means) - groups.summarise(eta[0])[0] / groups.sizes
    source = likelihood.source(effects=INTERCEPT_EFFECT)
    bundles = groups.bundles(source, groups.by_size(totals > 0), likelihood.layout.size, False)
    scores = core.GroupedSum(bundles, modes).unit_scores(params, len(modes))
    eta[0] += modes[groups.grouping.codes]
    return scores, eta


def fitted_predictors(likelihood: Likelihood, params: Floats) -> Floats:
    if likelihood.rows.starts is None:
        return likelihood.predictors(params)
    return scores_and_predictors(likelihood, params)[1]


class Plain(Absorbed):
    """Maximum likelihood, in one fit or in a stack."""

    def stacks_scores(self, family: Family, design: Design, clusters: tuple[Grouping, ...]) -> bool:
        # Under other links a search for the intercepts needs a start inside their range.
        if not (
            clusters and len(design.absorbed) == 1 and (family.link.unbounded or family.linear)
        ):
            return False
        return all(design.absorbed[0].lies_within(own) for own in clusters)

    def stacked_scores(
        self, likelihood: Likelihood, params: Floats, settings: Settings
    ) -> tuple[Floats, Grouping | None]:
        return scores_and_predictors(likelihood, params)[0], likelihood.rows.design.absorbed[0]
