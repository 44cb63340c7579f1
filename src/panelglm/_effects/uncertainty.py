"""What absorbed intercepts add to the uncertainty of predictions, as in the model with dummies."""

from collections.abc import Iterator
from itertools import zip_longest

import numpy as np

from panelglm._design import Design, Floats
from panelglm._effects.intercepts import AbsorbedLikelihood
from panelglm._errors import ModelError
from panelglm._estimation.effects import Intercepts
from panelglm._kernels import EXPECTED

MOST_CROSSINGS = 20_000_000  # levels of the largest absorbed factor, times those of the others


class AbsorbedIntercepts(Intercepts):
    def __init__(self, likelihood: AbsorbedLikelihood, params: Floats) -> None:
        family, eta = likelihood.family, likelihood.predictors(params)
        _, d1, d2 = family.derivatives(likelihood.y, likelihood.weights, eta, EXPECTED)
        self.scores, self.weights, self.couplings = d1[0], -d2[0], -d2[1:2]
        self.fitted, self.projection = likelihood.rows.design, likelihood.projection()

    def moves(self) -> Iterator[Floats]:
        yield from (self.weights * column for column in self.fitted.main.columns)
        yield from self.couplings

    def spread(self, values: Floats) -> Floats:
        x = values[None] / np.where(self.weights != 0, self.weights, np.inf)
        return (x - self.projection.residuals(x, self.weights))[0]

    def variances(self, design: Design, covariance: Floats, dispersion: float) -> Floats:
        weights, count = self.weights, len(design.main.columns) + len(self.couplings)
        first, *others = self.projection.groupings
        codes = {grouping.name: grouping.codes for grouping in design.absorbed}
        size = sum(grouping.count for grouping in others)
        if size * max(first.count, 5 * size) > MOST_CROSSINGS:
            raise ModelError(
                "The absorbed factors have too many levels for intervals, which need a table of "
                f"one against the others of at most {MOST_CROSSINGS:,} cells; use margins()."
            )
        # The first factor's block of D'WD is diagonal, and is eliminated. `old` and `new` hold the
        # rows' places among the other factors' levels.
        starts = np.cumsum([0, *(grouping.count for grouping in others)])
        old = [start + g.codes for start, g in zip(starts, others, strict=False)]
        new = [start + codes[g.name] for start, g in zip(starts, others, strict=False)]
        totals, group = np.bincount(first.codes, weights), codes[first.name]
        totals = np.where(totals > 0, totals, np.inf)
        shares, block = np.zeros((first.count, size)), np.zeros((size, size))
        for a in old:
            np.add.at(shares, (first.codes, a), weights / totals[first.codes])
            for b in old:
                np.add.at(block, (a, b), weights)
        block -= shares.T @ (shares * np.where(np.isinf(totals), 0.0, totals)[:, None])
        inverse = np.linalg.pinv(block, 1e-10, hermitian=True) if size else block
        solved = shares @ inverse
        own = (1 / totals + np.einsum("gs,gs->g", solved, shares))[group]
        own += sum(sum(inverse[a, b] for b in new) - 2 * solved[group, a] for a in new)
        left = np.empty((count, design.rows))
        for j, (moves, z) in enumerate(
            zip_longest(self.moves(), design.main.columns, fillvalue=0.0)
        ):
            means = np.bincount(first.codes, moves) / totals
            centred = moves - weights * means[first.codes]
            effects = inverse @ sum((np.bincount(a, centred, size) for a in old), np.zeros(size))
            left[j] = z - (means - shares @ effects)[group] - sum(effects[a] for a in new)
        covariance = covariance[:count, :count]
        return np.einsum("ji,ji->i", covariance @ left, left) + own * dispersion
