"""How short a panel is under fe(): its informative rows, and the intercepts that they estimate."""

from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np

from panelglm._design import Design, Floats, Grouping
from panelglm._effects.conditioned import counted_trials, other_factors, unit_of
from panelglm._estimation.data import add_each
from panelglm._estimation.likelihood import Likelihood
from panelglm._estimation.model import Model
from panelglm._estimation.score_sums import count_informative
from panelglm._families.base import level_sums
from panelglm._options import SAMPLING
from panelglm._rows import ByFit, Rows


class Lengths(NamedTuple):
    """Over the rows that carry information."""

    trials: ByFit
    # By absorbed factor. One that uneven weights estimate with twice the variance counts twice.
    intercepts: tuple[ByFit, ...]
    loss: ByFit  # the mean of those multiples

    @classmethod
    def of(cls, model: Model) -> "Lengths":
        trials, *each = model.total("apply", _lengths, merge=add_each)
        if model.outcome.weight_type != SAMPLING:
            return cls(trials, tuple(each), 1.0)
        worth = np.maximum(model.total("apply", _effective_trials), 1e-150)
        counts = np.round(trials / worth, 9).clip(min=1.0) * each
        return cls(trials, tuple(counts), np.maximum(counts.sum(0) / np.maximum(sum(each), 1), 1))

    @property
    def shortest(self) -> ByFit:
        """The mean rows a level, of the factor that has fewest."""
        return self.trials / np.maximum(np.max(self.intercepts, axis=0), 1)

    @property
    def shrinkage(self) -> float:
        """About what undoes the bias of the plain estimates."""
        return float(1 - 1 / max(self.shortest, 1))

    def second_order(self, but_units: bool = False) -> ByFit:
        """About the share of the slopes' effect that a correction of first order leaves as bias."""
        shares = np.divide(self.intercepts, np.maximum(self.trials, 1))
        return (shares.sum(axis=0) - shares.max(axis=0) * but_units) * shares.sum(axis=0)

    def described(self, model: Model) -> str:
        each = " and ".join(
            f"{own.name!r} has {self.trials / max(count, 1):.1f}"
            for own, count in zip(model.design.absorbed, self.intercepts, strict=True)
        )
        return each + " (rows of uneven weights count for less)" * bool(self.loss > 1)


def effects_a_level(design: Design, levels: Grouping) -> int:
    """The effects of each level. A slope biases the estimates about as much as an intercept."""
    return 1 + len(design.slope_columns(levels.name))


def effects_unless_nested(design: Design, levels: Grouping) -> int:
    """Intercepts add none if each level is a union of a finer factor's."""
    by_size = sorted(design.absorbed, key=lambda own: -own.count)
    finer = takewhile(lambda own: own is not levels, by_size)
    count = effects_a_level(design, levels)
    return 0 if count == 1 and any(own.lies_within(levels) for own in finer) else count


def estimated_effects(likelihood: Any, levels: Grouping) -> float:
    """The same, less those that cost nothing, as a firm's does if none of its workers move."""
    design, family = likelihood.rows.design, likelihood.family
    # `Adjusted` allows for the rest of them itself, down to the last one.
    if levels is (unit := unit_of(design)) or family.has_theta or family.rows_to_correct:
        return effects_unless_nested(design, levels)
    return effects_a_level(design, levels) * likelihood.identified_share(unit)


def identified_others(likelihood: Any) -> float:
    """The finite effects that the factors besides the unit add."""
    others = other_factors(likelihood.rows.design)
    return sum(
        count_informative(likelihood, own) * estimated_effects(likelihood, own) for own in others
    )


def _trials(likelihood: Likelihood) -> Floats:
    """The independent ones in each row, if it carries information."""
    rows, kept = likelihood.rows, likelihood.informative_rows()
    each = rows.trials if rows.weight_type == SAMPLING else rows.weights
    if likelihood.family.rows_to_correct:  # whose trials are not independent
        each = rows.copies
    each = np.ones(len(rows.y), bool) if each is None else each
    return each if kept is None else each * kept


def _lengths(likelihood: Likelihood) -> tuple[ByFit, ...]:
    rows = likelihood.rows
    return 1.0 * rows.reduce(_trials(likelihood)), *(
        count_informative(likelihood, own) * estimated_effects(likelihood, own)
        for own in rows.design.absorbed
    )


def _effective_trials(likelihood: Likelihood) -> Floats:
    """For each factor, the sum over its levels of Kish's (sum w)^2 / sum w^2."""
    rows, trials = likelihood.rows, _trials(likelihood)
    weights, found = trials * weights_of_trials(rows), []
    for levels in rows.design.absorbed:
        squares = level_sums(levels, weights * weights_of_trials(rows))
        found.append(rows.reduce(weights * (level_sums(levels, weights) / squares)[levels.codes]))
    return np.array(found)


def weights_of_trials(rows: Rows) -> Floats:
    weights = counted_trials(rows)[1]
    assert weights is not None
    return weights
