"""How well the data tell each group's random effects, in any family.

Given the parameters, the effects are taken as normal about their modes, with the curvature there.
That is exact in a linear model. The modes also move with the parameters, which the delta method
carries into an interval (Kackar and Harville 1984; Booth and Hobert 1998).
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from panelglm._design import MAIN, Design, Floats, Grouping, Ints
from panelglm._effects.cover import Cover
from panelglm._effects.elimination import Elimination, Numbering
from panelglm._errors import ModelError
from panelglm._families.base import Family, Predictors
from panelglm._parameters import Parameters
from panelglm._rows import Rows

AT_ONCE = 2**17  # numbers in the right-hand sides of one solve
FEWEST_COLUMNS = 16  # of them, to repay a sweep over the factor


class GroupCurvature(NamedTuple):
    """Sums over the rows, at the modes. A cell is a combination of groups that has rows."""

    cells: Ints  # cells by grouping factors: their groups
    products: Floats  # cells by pairs of their effects: Z'WZ, in np.triu_indices' order
    # By factor, groups by effects by the coefficients and any shape: how the effect's score moves
    # with each. A last column has the score itself.
    scores: dict[str, Floats]
    # Where a file's sums hide rows: by factor, groups by what a variance from them is multiplied by
    # to be no less than the true one. The first is a prediction's, and the others the effects'.
    widening: dict[str, Floats] | None = None

    def unwidened(self) -> dict[str, Floats]:
        return {name: np.ones((len(own), 1 + own.shape[1])) for name, own in self.scores.items()}


def _loadings(parameters: Parameters, design: Design) -> list[tuple[Ints, Floats]]:
    """By term: which main predictor each effect adds to, and how much in each row.

    The effects are in the well-scaled coordinates in which `EffectCovariance.factor` is their root.
    """
    count, found = len(parameters.of(MAIN)), []
    for own, term in zip(parameters.covariances, design.random, strict=True):
        z = term.matrix.dense(design.rows)
        found.append((np.arange(count).repeat(len(z)), own.transform.T @ np.tile(z, (count, 1))))
    return found


def _cells(groupings: Sequence[Grouping]) -> tuple[Ints, int]:
    """Number the combinations of groups that occur."""
    codes, count = groupings[0].codes, groupings[0].count
    for own in groupings[1:]:
        kept, codes = np.unique(codes * own.count + own.codes, return_inverse=True)
        count = len(kept)
    return codes, count


def group_curvature(
    family: Family, parameters: Parameters, rows: Rows, at: Predictors, cover: Cover | None
) -> GroupCurvature:
    """`at` has the rows' predictors with the effects at their modes.

    Sums under a `cover` are for a file, and give away no row.
    """
    design, loadings = rows.design, _loadings(parameters, rows.design)
    _, d1, d2 = family.derivatives(rows.y, rows.weights_in_groups, family.for_rows(at, rows))
    predictors, z = map(np.concatenate, zip(*loadings, strict=True))

    def second(a: int, b: int) -> Floats:
        return d2[max(a, b) * (max(a, b) + 1) // 2 + min(a, b)]

    def weights() -> Any:
        return -sum(second(a, a) for a in np.unique(predictors))

    if cover:
        withheld = cover.exposed_slopes(weights())
        d1[:, withheld] = d2[:, withheld] = 0.0

    def fill(found: Floats, group: Grouping, predictor: int, z: Floats) -> None:
        """Parameters by groups: how an effect's score moves with them; and last the score."""
        for block in parameters.blocks:
            slope = z * sum(
                second(predictor, other) * weight * (1.0 if level < 0 else rows.y == level)
                for other, level, weight in block.feeds
            )
            columns = [1.0] * block.intercept + list(design.part(block.part).columns)
            shown = cover.blurred(columns, slope) if cover else columns
            for j, column in zip(block.positions, shown, strict=True):
                found[j] = np.bincount(group.codes, slope * column, group.count)
        if parameters.shaped:
            found[-2] = np.bincount(group.codes, z * second(predictor, len(d1) - 1), group.count)
        found[-1] = np.bincount(group.codes, z * d1[predictor], group.count)

    scores = {}
    for group, own in zip(design.groupings, loadings, strict=True):
        sums = np.zeros((len(own[0]), parameters.count + parameters.shaped + 1, group.count))
        for found, *effect in zip(sums, *own, strict=True):
            fill(found, group, *effect)
        scores[group.name] = sums.transpose(2, 0, 1)
    codes, count = _cells(design.groupings)
    by_row: Iterable[Floats] = (
        -second(predictors[a], predictors[b]) * z[a] * z[b]
        for a, b in zip(*np.triu_indices(len(z)), strict=True)
    )
    if cover:
        by_row = cover.evened(by_row, codes, weights())
    products = [np.bincount(codes, own, count) for own in by_row]
    cells = np.zeros((count, len(design.groupings)), np.intp)
    cells[codes] = np.transpose([group.codes for group in design.groupings])
    return GroupCurvature(cells, np.transpose(products), scores)


def _widening_by_row(widening: dict[str, Floats], design: Design) -> Floats:
    if not widening:
        return np.broadcast_to(1.0, design.rows)
    known = [np.append(widening[own.name][:, 0], 1.0)[own.codes] for own in design.groupings]
    return np.asarray(np.max(known, axis=0))


class KnownGroups:
    """The effects' conditional distribution, as far as the rows of a design need it."""

    def __init__(
        self, curvature: GroupCurvature, parameters: Parameters, values: Floats, design: Design
    ) -> None:
        self.parameters, scores = parameters, list(curvature.scores.values())
        fitted = [
            replace(group, codes=codes, count=len(own))
            for group, codes, own in zip(design.groupings, curvature.cells.T, scores, strict=True)
        ]
        # A new group stands in as the first, with loadings of zero.
        asked = [
            replace(own, codes=new.codes.clip(0))
            for own, new in zip(fitted, design.groupings, strict=True)
        ]
        self.numbering = numbering = Numbering(fitted, [own.shape[1] for own in scores])
        both = [
            replace(a, codes=np.r_[a.codes, b.codes]) for a, b in zip(fitted, asked, strict=True)
        ]
        self.pattern, self.index = numbering.pattern(both), numbering.index(asked)
        loadings = _loadings(parameters, design)
        self.predictors = np.concatenate([loadings[k][0] for k in numbering.order])
        self.z = np.vstack(
            [loadings[k][1] * (design.groupings[k].codes >= 0) for k in numbering.order]
        )

        self.widening = curvature.widening or {}
        self.by_row = _widening_by_row(self.widening, design)

        factors = [own.factor(parameters.variances(values)) for own in parameters.covariances]
        try:
            elimination = Elimination(self.pattern, self._products(curvature, fitted), factors)
        except np.linalg.LinAlgError:
            raise ModelError(
                "The likelihood has no peak in some groups' effects, so they have no standard "
                'deviation; use effects="zero" or "average".'
            ) from None
        self.moves = np.empty((numbering.size, len(values)))
        step = max(AT_ONCE // numbering.size, FEWEST_COLUMNS)
        for first in range(0, len(values), step):
            some = range(len(values))[first : first + step]
            pushes = self._pushes(scores, factors, some)
            self.moves[:, first : some.stop] = elimination.solve(*pushes)[1]
        elimination.invert()
        self.covariance = elimination.values

    def _products(self, curvature: GroupCurvature, cells: list[Grouping]) -> Floats:
        """On the pattern, whose terms are in another order than the formula's."""
        widths = [own.shape[1] for own in curvature.scores.values()]
        terms = [range(*ends) for ends in pairwise(np.cumsum([0, *widths]))]
        order = np.concatenate([terms[k] for k in self.numbering.order])
        a, b = np.triu_indices(len(order))
        column = np.zeros((len(order),) * 2, np.intp)
        column[a, b] = column[b, a] = np.arange(len(a))
        at = self.pattern.blocks.positions(np.ascontiguousarray(self.numbering.index(cells).T))
        values = self.pattern.zeros()
        np.add.at(values, at.ravel(), curvature.products[:, column[order[a], order[b]]].ravel())
        return values

    def _pushes(self, scores: list[Floats], factors: list[Floats], some: range) -> Floats:
        """What each of those parameters adds to the effects' scores, and to G times them."""
        right, mean = pushes = np.zeros((2, self.numbering.size, len(some)))
        for span in self.numbering.spans:
            own, ranks = scores[span.term], self.numbering.ranks[span.term]
            covariance, factor, fixed = (
                self.parameters.covariances[span.term],
                factors[span.term],
                own.shape[2] - 1,
            )
            pushed = own[..., :-1][..., some.start : some.stop]
            span.of(right)[ranks, :, : pushed.shape[2]] = pushed
            for k, (a, b) in enumerate(covariance.cells, fixed + covariance.first):
                if k in some:
                    change = np.outer(np.eye(span.width)[a], factor[:, b])
                    span.of(mean)[ranks, :, k - some.start] = own[..., -1] @ (change + change.T)
        return pushes

    def errors(
        self, slopes: Floats, rows: slice | Ints = slice(None)
    ) -> tuple[Floats, Floats, Floats]:
        """For a quantity with these slopes in the main predictors, in those of the rows.

        Gives what the modes add to its gradient, as rows by parameters; its own variance; and
        the widening of the whole variance.
        """
        loads, index = self.z[:, rows] * slopes[self.predictors], self.index[:, rows]
        gradient: Any = sum(
            self.moves[at] * own[:, None] for at, own in zip(index, loads, strict=True)
        )
        variances = self.pattern.quadratic_forms(self.covariance, index, loads)
        return gradient, variances, self.by_row[rows]

    def sds(self) -> dict[str, Floats]:
        """Given the parameters: by grouping factor, groups by effects."""
        found, effects = {}, self.numbering.by_term(np.arange(self.numbering.size, dtype=np.intc))
        for own, index in zip(self.parameters.covariances, effects, strict=True):
            rows = (np.broadcast_to(row[:, None], index.T.shape) for row in own.transform)
            forms = [self.pattern.quadratic_forms(self.covariance, index.T, row) for row in rows]
            widening = self.widening[own.group][:, 1:] if self.widening else 1.0
            found[own.group] = np.sqrt(np.maximum(forms, 0.0).T * widening)
        return found
