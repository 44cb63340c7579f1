"""Binary slopes under fe() that are so steep that the analytic step overshoots.

They order most units' outcomes perfectly, so few rows count, however long the panel. The bias then
grows faster than the slopes, and is too large if it is taken at the plain maximum.
"""

from typing import NamedTuple

import numpy as np

from panelglm._design import Floats
from panelglm._effects.ascent import limited_inverse
from panelglm._effects.corrections import moved, square_of_slopes, stepped
from panelglm._effects.lengths import Lengths, estimated_effects, weights_of_trials
from panelglm._effects.score_bias import fitted_weights, score_bias
from panelglm._estimation.data import add_each
from panelglm._estimation.effects import Found
from panelglm._estimation.likelihood import Likelihood, family_by_row
from panelglm._estimation.model import Model
from panelglm._families.base import MOST_LEVERAGE, level_sums
from panelglm._families.links import LOGIT
from panelglm._kernels import EXPECTED, core
from panelglm._options import SAMPLING
from panelglm._rows import ByFit

# All from simulations, with slopes of up to 3 on a standard normal column of a probit.
LEAST_SHARE, UNUSUAL, SHOWING = 0.07, 1.5, 0.45  # see `Step.overshoots`
MOST_LEFT = 0.2  # the length times the share squared; the root's bias is a few times that in errors
ALONG, ACROSS = 2.0, 0.5  # times the share: what the errors gain, along the bias and across it
IN_LOGIT = 0.4  # of both the bias that is left and that gain
MOST_STEPS = 30
CLOSE = 0.01  # standard errors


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

    def overshoots(self, lengths: Lengths) -> ByFit:
        """Gentle slopes lose about the `usual` share, and the excess tells how steep they are."""
        usual = self.dispersion * sum(lengths.intercepts) / np.maximum(lengths.trials, 1)
        steep = self.share > np.maximum(UNUSUAL * usual, LEAST_SHARE)
        return steep & (self.length * self.share**2 > SHOWING * usual)


def score_root(found: Found, step: Step, flat: Floats | None) -> Found | None:
    """Where the score equals its bias, from the maximum; or None if too much bias is left there."""
    model, dispersion = found.model, step.dispersion
    params = found.solution.params - step.move / (1 + step.share)
    for _ in range(MOST_STEPS):
        value, score, information = model.data.evaluate(found.objective, params, EXPECTED)
        if not np.isfinite(value):
            return None
        bias = model.total("apply", score_bias, params, dispersion, merge=add_each)[0]
        inverse = limited_inverse(information, flat)
        params = params + (move := inverse @ (score - bias))
        if move @ (score - bias) < CLOSE**2 * trial_weight(model) * dispersion:
            break
    else:
        return None
    found = stepped(found._replace(model=model.evaluated()), params)
    step = Step.measured(found, inverse @ bias, dispersion)
    counted = IN_LOGIT if model.family.link is LOGIT else 1.0
    if not counted * step.length * step.share**2 <= MOST_LEFT:
        return None
    return _widened(found, step.move, counted * step.share)


def _widened(found: Found, move: Floats, share: float) -> Found:
    """The intercepts take up much of the few rows' scores that count, so errors are too small."""
    information = found.solution.information
    along = information @ move
    along = np.outer(along, along) / (move @ along)
    information = along / (1 + ALONG * share) + (information - along) / (1 + ACROSS * share)
    return moved(
        found, found.solution._replace(information=information, inverse=core.invert(information))
    )
