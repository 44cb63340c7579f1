"""The default for a binary model under fe() that cannot be conditioned.

An analytic step leaves a bias that more units do not shrink. Where it could show, the slopes go on
to the root of the residuals from the units' totals, or the fit is refused. Where steep slopes make
the step overshoot and there are no totals, they go to the root of the score less its bias.
"""

from typing import Any, NamedTuple

import numpy as np

from panelglm._design import MAIN, Floats, Grouping, copied
from panelglm._effects.ascent import limited_inverse
from panelglm._effects.by_totals import LONGEST, ByTotals, has_totals, other_effects
from panelglm._effects.conditioned import unit_of
from panelglm._effects.corrections import Corrected, moved, stepped
from panelglm._effects.intercepts import PERFECT, is_perfect
from panelglm._effects.lengths import Lengths
from panelglm._effects.projection import effects_in
from panelglm._effects.score_bias import score_bias
from panelglm._effects.steep import (
    SLIGHT,
    UNDER_ANY_LINK,
    UNDER_LOGIT,
    Step,
    score_root,
    trial_weight,
    widened,
)
from panelglm._errors import ModelError
from panelglm._estimation.data import Data, InMemory, add_each
from panelglm._estimation.effects import Effects, Found
from panelglm._estimation.model import Model
from panelglm._estimation.score_sums import by_code, lies_in_clusters
from panelglm._estimation.separation import Separation
from panelglm._estimation.solve import Solution
from panelglm._families.base import Family
from panelglm._families.links import LOGIT
from panelglm._options import Options
from panelglm._rows import ByFit

# Limits on `_doubt`, from simulations with bimodal effects and rare outcomes.
NEGLIGIBLE = 0.35  # below which the step stands, on short units
TOLERATED = 0.4  # the same, where nothing better applies
IN_LOGIT = 0.13  # the share of the doubt that is left under that link
FOR_OTHER_FACTORS = 0.2  # whose intercepts are still corrected only to first order
SHORT, LONG = 8, 24  # rows a unit, between which a rare outcome's bias hardly falls
TOO_FAR, SAFE = 0.5, 0.3  # shares of the slopes: after the first, a search starts from the second
MOST_STEPS = 10
NUDGE = 0.04  # of the slopes
CLOSE = 1.5  # standard errors; a step leaves about a tenth of its length to go


def _doubt(lengths: Lengths, dispersion: ByFit, but_units: bool = False) -> ByFit:
    """In proportion to the standard errors of bias that a correction of first order can leave.

    With one factor it is the root of the units over the cube of their length.
    """
    scale = np.sqrt(lengths.trials * dispersion) * np.maximum(dispersion, 1.0)
    return lengths.second_order(but_units) * scale


class Equations(NamedTuple):
    """By row. The slopes make the residuals orthogonal to the columns, less their projections."""

    weights: Floats
    residuals: Floats

    def columns(self, likelihood: Any) -> Floats:
        x = likelihood.layout.bases[MAIN].standardised(likelihood.rows.design.main.columns)
        return np.asarray(likelihood.projection.residuals(x, self.weights))

    def scores(self, likelihood: Any, clusters: set[str]) -> tuple[Floats, Grouping | None]:
        """By unit where the clusters allow, and else by row."""
        design, scores = likelihood.rows.design, (self.columns(likelihood) * self.residuals).T
        unit = unit_of(design)
        if not lies_in_clusters(design, unit, clusters):
            return scores, None
        return by_code(scores, unit.codes, unit.count), unit


class Stepped(Corrected):
    """It stops at the analytic step while that is enough, or becomes `Refined` or `Rooted`."""

    def estimator(self, family: Family, data: Data, options: Options) -> Effects:
        """Other rows or columns may need no more than the step."""
        return Stepped()

    def _settled(
        self,
        found: Found,
        params: Floats,
        lengths: Lengths,
        dispersion: ByFit,
        separation: Separation | None,
    ) -> Found:
        model, link = found.model, found.model.family.link
        plain = found.solution
        step = Step.of(found, plain.params - params, dispersion)
        # What uneven weights add is no smaller in a logit, and their tails make it noisy too.
        share = np.minimum(IN_LOGIT + lengths.loss - 1, 1) if link is LOGIT else link.distribution
        doubt = _doubt(lengths, step.dispersion) * share * (1 + 2 * (lengths.loss - 1) ** 2)
        showing = doubt * np.clip(lengths.shortest, SHORT, LONG) / SHORT > NEGLIGIBLE
        usual = sum(lengths.intercepts) / np.maximum(lengths.trials, 1)
        steep = step.overshoots(usual) & link.distribution
        if not model.data.singles_out(showing | steep):
            return stepped(found, params)
        flat = separation.flat if separation is not None and separation.flat.size else None
        suited = lengths.shortest <= LONGEST and _doubt(lengths, 1.0, True) <= FOR_OTHER_FACTORS
        if suited and model.data.over_rows(has_totals, model.family, merge=all):
            if not isinstance(model.data, InMemory):
                advice = "Fit it in memory, which removes that too; or use"
                raise _too_many(model, lengths, not showing, advice)
            if steep and step.share > TOO_FAR:
                params = plain.params - step.move * SAFE / step.share
            found, unlike = _refined(stepped(found, params), lengths, flat)
            # The other factors' intercepts are still estimated, which makes steep slopes noisy.
            others = lengths.second_order(True) / lengths.second_order()
            gain = min(step.share, SAFE) * others * steep
            bias = unlike / (lengths.shortest - 2) * step.length / max(step.share, 1e-300)
            return widened(found, step.move, gain, flat, bias) if gain or bias > SLIGHT else found
        if doubt > TOLERATED:
            raise _too_many(model, lengths, False, "Use")
        if not steep:
            return stepped(found, params)

        def bias_at(params: Floats, steep: bool) -> Floats:
            given = params, step.dispersion, False, steep
            return np.asarray(model.total("apply", score_bias, *given, merge=add_each)[0])

        limits = UNDER_LOGIT if link is LOGIT else UNDER_ANY_LINK
        if (root := score_root(found, step, bias_at, flat, limits)) is None:
            raise _too_many(model, lengths, True, "Use")
        root.model.effects = Rooted()
        return root


class Rooted(Stepped):
    name = "absorbed, corrected score"

    def method(self, model: Model) -> str:
        return "bias-corrected scores, intercepts absorbed, with errors widened for steep slopes"


class Refined(Stepped):
    name = "absorbed, by totals"

    def covariance(self, model: Model, solution: Solution) -> Floats:
        """The equations are no likelihood's score, so their variance comes from the units."""
        scores = model.settings.equations.scores(model.likelihood, {unit_of(model.design).name})[0]
        influence = scores @ solution.inverse
        return np.asarray(influence.T @ influence)

    def method(self, model: Model) -> str:
        return (
            f"{Effects.method(self, model)}, intercepts absorbed, with bias correction by the "
            f"total of each {unit_of(model.design).name}"
        )


def _too_many(model: Model, lengths: Lengths, steep: bool, advice: str) -> ModelError:
    where = "where the columns nearly predict the outcome" if steep else "in so large a panel"
    return ModelError(
        "With an intercept for each level, the slopes of this binary model are biased, and "
        f"{where} what an analytic correction leaves can exceed their standard errors: of "
        f"informative rows a level, {lengths.described(model)}. {advice} a logit of whole trials "
        'with one short factor, (1 | id) with within() and between(), or family="gaussian"; '
        "bias_correction=True gives the analytic correction all the same."
    )


def _by_totals(model: Model, params: Floats, lengths: Lengths) -> ByTotals:
    likelihood, design = model.likelihood, model.design
    effects = likelihood.effects(params)  # which go with the user's columns, not the solver's
    fixed = model.family.predictors(model.parameters, design, model.layout.values(params)).eta[0]
    intercepts, kept = effects_in(design, effects), likelihood.informative_rows()
    separated = likelihood.path is not None or likelihood.limit is not None
    perfect = ~kept if separated and kept is not None else is_perfect(intercepts)
    others, free = other_effects(design, effects, perfect)
    intercepts = np.where(free, intercepts, np.copysign(PERFECT, model.rows.y - 0.5))
    return ByTotals(model, fixed, intercepts, others, free, lengths.shrinkage)


def _information(panel: ByTotals, equations: Equations, params: Floats) -> Floats:
    """Minus the equations' slope. Totals take up some of a change in scale, which is measured."""
    likelihood, x = panel.model.likelihood, equations.columns(panel.model.likelihood)
    information = (weighted := x * equations.weights) @ x.T
    if (offset := panel.model.design.main.offset) is not None:  # it is part of that scale
        params = params + np.linalg.lstsq(information, weighted @ offset, 1e-12)[0]
    if panel.totals is not None:
        short = panel.short @ equations.weights / equations.weights.sum()
        information *= 1 + short * (np.clip(panel.totals.steepness(), 0.5, 1.0) - 1)
    along = information @ params
    if not (size := params @ along) > 0:
        return information
    share, nudged = max(NUDGE, (trial_weight(panel.model) / size) ** 0.5 / 2), copied(panel)
    nudged.move(0.0, panel.moves_of(share * params))
    fall = likelihood.column_sums(equations.residuals - nudged.residuals(nudged.gaps()))
    kept = np.clip(params @ fall / (share * size), 0.2, 1.5)
    return np.asarray(information - (1 - kept) * np.outer(along, along) / size)


def _refined(found: Found, lengths: Lengths, flat: Floats | None) -> tuple[Found, float]:
    """By Newton's steps. Like units share their tables, so the equations are a little rough.

    With the root comes `Totals.doubt`.
    """
    model, params = found.model, found.solution.params
    panel = _by_totals(model, params, lengths)
    gaps = panel.gaps()
    step = panel.slopes_step(gaps, limited_inverse(found.solution.information, flat))[0]
    for steps in range(MOST_STEPS + 1):
        if steps == MOST_STEPS or not np.isfinite(step).all():
            raise ModelError(
                "The bias correction of this binary model did not settle, as where some columns "
                "nearly predict the outcome; use the logit link, or bias_correction=False to see "
                "which."
            )
        params = params + step
        panel.move(gaps, panel.moves_of(step))
        equations = Equations(panel.weights, panel.residuals(gaps := panel.gaps()))
        information = _information(panel, equations, params)
        inverse = limited_inverse(information, flat)
        step = inverse @ model.likelihood.column_sums(equations.residuals)
        if step @ information @ step < CLOSE**2 * trial_weight(model):
            break
    found = stepped(found, params + step)
    model = found.model.evaluated(equations=equations)
    model.effects = Refined()
    solution = found.solution._replace(information=information, inverse=inverse)
    return moved(found._replace(model=model), solution), panel.totals.doubt if panel.totals else 0.0
