"""Binary slopes under fe() that are so steep that the analytic step overshoots.

They order most units' outcomes perfectly, so few rows count, however long the panel. The bias then
grows faster than the slopes, and is too large if it is taken at the plain maximum.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from panelglm._design import Floats
from panelglm._effects.ascent import limited_inverse
from panelglm._effects.corrections import moved, square_of_slopes, stepped
from panelglm._effects.lengths import estimated_effects, weights_of_trials
from panelglm._effects.score_bias import fitted_weights
from panelglm._estimation.data import add_each
from panelglm._estimation.effects import Found
from panelglm._estimation.likelihood import Likelihood, family_by_row
from panelglm._estimation.model import Model
from panelglm._families.base import MOST_LEVERAGE, level_sums
from panelglm._kernels import EXPECTED
from panelglm._options import SAMPLING
from panelglm._rows import ByFit

LONG, UNUSUAL = 0.07, 1.5  # a step's share of the slopes; and that over the intercepts a row
SHOWING = 0.45  # the length times the share squared, over the intercepts a row
SHORTEST = 2.7  # a small panel's step counts as so long, since the root hides how steep it is
ACROSS = 0.25  # of what the errors gain along the bias
SLIGHT = 0.3  # standard errors of bias, which need no allowance
MOST_STEPS = 30
CLOSE = 0.01  # standard errors


class SteepMarks(NamedTuple):
    """From simulations, with slopes of up to 5 log odds on a standard normal column."""

    left: float  # the most of the root's length times its share squared, with which its bias goes
    gain: float  # times that share: what its errors gain, besides an allowance for that bias


UNDER_ANY_LINK = SteepMarks(0.25, 2.0)
UNDER_LOGIT = SteepMarks(0.6, 1.0)


def trial_weight(model: Model) -> ByFit:
    """What a squared standard error is in the information, at a dispersion of one."""
    outcome = model.outcome
    return outcome.weight / outcome.trials if outcome.weight_type == SAMPLING else 1.0


def _scatter(likelihood: Likelihood, params: Floats) -> tuple[ByFit, ByFit]:
    """Pearson's squares and their degrees of freedom, with each row counted by its leverage."""
    rows, predictors = likelihood.rows, likelihood.predictors(params)
    weights, family = fitted_weights(likelihood), family_by_row(likelihood)
    _, d1, d2 = family.derivatives(rows.y, weights, predictors, EXPECTED)
    shares = sum(
        estimated_effects(likelihood, own) / level_sums(own, -d2[0])[own.codes]
        for own in rows.design.absorbed
    )
    copies = 1.0 if rows.copies is None else rows.copies.clip(1e-300)
    scale = weights_of_trials(rows).clip(1e-300) if rows.weight_type == SAMPLING else copies
    leverages = -d2[0] * shares
    left = 1 - np.minimum(leverages / copies, MOST_LEVERAGE)
    return rows.reduce(d1[0] ** 2 * shares / scale), rows.reduce(leverages * left)


class Step(NamedTuple):
    """Against the bias."""

    move: Floats
    dispersion: ByFit
    length: ByFit  # in standard errors
    share: ByFit  # of the slopes

    @classmethod
    def of(cls, found: Found, move: Floats, dispersion: ByFit) -> "Step":
        """From the maximum. Rows that are all but certain would water down a dispersion."""
        if np.any(dispersed := dispersion != 1):
            squares, df = found.model.total(
                "apply", _scatter, found.solution.params, merge=add_each
            )
            own = np.where(dispersed, squares / np.maximum(df, 1e-300), 1.0)[()]
            move, dispersion = (move.T * own / np.maximum(dispersion, 1e-300)).T, own
        return cls.measured(found, move, dispersion)

    @classmethod
    def measured(cls, found: Found, move: Floats, dispersion: ByFit) -> "Step":
        squares = np.abs(found.solution.square(move))
        units = trial_weight(found.model) * dispersion, np.abs(square_of_slopes(found))
        length, share = (np.sqrt(squares / np.maximum(own, 1e-300)) for own in units)
        return cls(move, dispersion, length, share)

    def overshoots(self, intercepts_a_row: ByFit) -> ByFit:
        """Gentle slopes lose about the `usual` share, and the excess tells how steep they are."""
        usual = intercepts_a_row * np.maximum(self.dispersion, 1.0)
        share = self.share / np.clip(self.dispersion, 1e-150, 1.0)  # as of a binary response
        steep = (share > np.maximum(UNUSUAL * usual, LONG)) & (self.length > 1)
        return steep & (self.length * share**2 > SHOWING * usual)


def score_root(
    found: Found,
    step: Step,
    bias_at: Callable[[Floats, bool], Floats],
    flat: Floats | None,
    limits: SteepMarks,
) -> Found | None:
    """Where the score equals its bias, from the maximum; or None if too much bias is left there."""
    model, dispersion = found.model, step.dispersion
    params = found.solution.params - step.move / (1 + step.share)
    for _ in range(MOST_STEPS):
        value, score, information = model.data.evaluate(found.objective, params, EXPECTED)
        if not np.isfinite(value):
            return None
        bias = bias_at(params, True)
        inverse = limited_inverse(information, flat)
        params = params + (move := inverse @ (score - bias))
        if move @ (score - bias) < CLOSE**2 * trial_weight(model) * dispersion:
            break
    else:
        return None
    found = stepped(found._replace(model=model.evaluated()), params)
    # Only the whole bias of first order tells how steep the slopes are.
    step = Step.measured(found, inverse @ bias_at(params, False), dispersion)
    if not np.maximum(step.length, SHORTEST) * step.share**2 <= limits.left:
        return None
    gain = limits.gain * step.share
    spread = gain / np.clip(dispersion, 1e-150, 1.0) ** 0.5  # shares have a shorter step
    return widened(found, step.move, np.hypot(1 + spread, gain * step.length / 2) - 1, flat)


def widened(
    found: Found, move: Floats, gain: float, flat: Floats | None, bias: float = 0.0
) -> Found:
    """The intercepts take up much of the few rows' scores that count, so errors are too small.

    Along the `move` they also hold a `bias` of so many of them.
    """
    information = found.solution.information
    along = information @ move
    along = np.outer(along, along) / (move @ along)
    information = along / np.hypot(1 + gain, bias) + (information - along) / (1 + ACROSS * gain)
    inverse = limited_inverse(information, flat)
    return moved(found, found.solution._replace(information=information, inverse=inverse))
