"""Families with a shape under fe(): the root of the score less its bias."""

import numpy as np

from panelglm._design import Floats
from panelglm._effects.absorbed import Absorbed
from panelglm._effects.ascent import limited_inverse
from panelglm._effects.conditioned import unit_of
from panelglm._effects.corrections import moved, times
from panelglm._effects.lengths import Lengths, effects_unless_nested
from panelglm._effects.score_bias import score_bias, telling_weights, unweighted
from panelglm._effects.steep import SLIGHT, trial_weight, widened
from panelglm._errors import ModelError
from panelglm._estimation.data import add_each
from panelglm._estimation.effects import Effects, Found
from panelglm._estimation.likelihood import Likelihood, Penalty, family_by_row
from panelglm._estimation.model import Model
from panelglm._estimation.separation import Separation, at_its_limit, lost_slopes
from panelglm._estimation.solve import Solution, greatest
from panelglm._families.base import Family
from panelglm._kernels import CONVERGED, OBSERVED, STALLED, core
from panelglm._rows import ByFit

MOST_UNEVEN = 1.0  # in `_check_uneven`; simulations then leave up to half a standard error of bias
MOST_STEPS = 100
SUSPECT_SLOPE = 4.0  # of a standardised column; separation leaves a larger one
FAINT = 1e-2  # a row's information on a standardised column
FARTHEST = 15.0  # a log(theta) that still rises here has no finite root


def _of_slopes(model: Model, found: Separation) -> Separation:
    """Without any boundary of the shape, which an adjusted likelihood need not reach."""
    assert found.direction is not None
    slopes = np.arange(model.layout.size) < model.layout.coefficients
    flat = np.linalg.svd(np.linalg.qr(found.flat)[0] * slopes[:, None])[0]
    flat, direction = flat[:, : lost_slopes(model, found)], found.direction.copy()
    direction[model.parameters.count :] = 0.0
    distances = found.flat @ found.distances @ flat
    return found._replace(direction=direction, flat=flat, distances=distances)


def _is_on_boundary(root: Found) -> bool:
    """A root that flat is tilted in the slopes, which would pass for infinite along with theta."""
    model = root.model
    if root.separation is not None or not model.family.bounded_parameters:
        return False
    separation = at_its_limit(model.fork(), root)[1]
    if separation is None or separation.direction is None:
        return False
    return bool(separation.direction[model.parameters.count :].any())


def _check_uneven(model: Model, lengths: Lengths) -> None:
    """What such weights add to the bias is corrected only to first order."""
    left = lengths.second_order() * (1 - lengths.loss**-2.0)
    if model.data.singles_out(left * np.sqrt(lengths.trials / lengths.loss) > MOST_UNEVEN):
        raise ModelError(
            "Sampling weights that vary within levels bias the estimates of "
            f'family="{model.family.name}" under fe(), by more than a correction removes here: '
            f"of informative rows a level, {lengths.described(model)}. Give each unit one weight, "
            "such as its longitudinal one; bias_correction=False gives the biased estimates."
        )


def _steepening(likelihood: Likelihood, params: Floats) -> tuple[ByFit, ByFit]:
    rows, weights = likelihood.rows, telling_weights(likelihood)
    given = rows.y, unweighted(rows, weights), likelihood.predictors(params), unit_of(rows.design)
    if (found := family_by_row(likelihood).steepening(*given)) is None:
        return 0.0, 1.0
    return rows.reduce(found[0]), rows.reduce(found[1]) + 1e-300


def _allowing(found: Found, lengths: Lengths, flat: Floats | None) -> Found:
    """With the bias that is left in theta in its error, where that would show."""
    model, solution = found.model, found.solution
    theta = np.exp(solution.params[..., -1].clip(-FARTHEST, FARTHEST))
    others = np.sum(lengths.intercepts, axis=0) - np.max(lengths.intercepts, axis=0)
    bias = model.family.theta_doubt(theta, lengths.shortest, others, model.outcome)
    bias = bias / np.sqrt(np.abs(solution.inverse[..., -1, -1]) * trial_weight(model) + 1e-300)
    if not model.data.singles_out((bias > SLIGHT) & (solution.status == CONVERGED)):
        return found
    return widened(found, solution.inverse[-1], 0.0, flat, bias)


class Adjusted(Absorbed):
    """For a family with theta: the root of the score less its bias, however short the panel."""

    name, corrects_bias = "absorbed, adjusted", True

    def search(self, model: Model) -> Found:
        found = super().search(model)
        model, objective, plain = found[:3]
        data, family = model.data, model.family
        if not model.layout.size:
            return found
        self._check_length(model)
        _check_uneven(model, lengths := Lengths.of(model))
        data.singles_out(not family.link.unbounded)
        if data.singles_out(greatest(np.abs(plain.params[..., :-1])) > SUSPECT_SLOPE):
            model, separation = at_its_limit(model.fork(), found)
            # It could not be found again at estimates that are not the likelihood's maximum.
            if separation is not None and lost_slopes(model, separation):
                found = found._replace(separation=_of_slopes(model, separation))
        flat = found.separation.flat if found.separation and found.separation.flat.size else None
        # Intercepts that the factors share are estimated once.
        levels = sum(
            data.group_count(k) * effects_unless_nested(model.design, own)
            for k, own in enumerate(model.design.absorbed)
        )
        share = 1 - (levels - found.absorbed) / np.maximum(sum(lengths.intercepts), 1)
        params, step = plain.params.copy(), np.zeros_like(plain.params)
        # The maximum is often at an infinite theta, where the root is not.
        vague = (plain.inverse[..., -1, -1] * model.unit > 1) | (abs(params[..., -1]) > FARTHEST)
        vague &= family.has_theta
        params[..., -1] = np.where(vague, params[..., -1].clip(-3.0, 3.0), params[..., -1])
        # As in the solver, the last step is taken unchecked, and is shorter in a small sample.
        close = model.unit * np.minimum(1e-20 * (model.outcome.nobs + 100.0) ** 3, 1e-4)
        # A column that varies little within the levels moves the rows little, and takes long steps.
        spreads = np.abs(plain.information.diagonal(0, -2, -1).T / model.outcome.weight).T
        spreads, shapes = (spreads / FAINT).clip(max=1.0) ** 0.5, model.layout.coefficients
        spreads[..., shapes:] = 1.0
        for steps in range(MOST_STEPS):  # noqa: B007
            value, gradient, information = data.evaluate(objective, params + step, OBSERVED)
            if data.singles_out(~np.isfinite(value)):
                if not step.any():
                    return found._replace(solution=plain._replace(status=STALLED))
                step, done = step / 2, False
                continue
            params = params + step
            if family.bounded_parameters and data.singles_out(abs(params[..., -1]) > FARTHEST):
                return found
            bias, excess, curvature = model.total(
                "apply", score_bias, params, share, merge=add_each
            )
            information[..., -1, -1] += curvature
            if shapes:
                gained, whole = model.total("apply", _steepening, params, merge=add_each)
                information[..., :shapes, :shapes] *= np.expand_dims(1 + gained / whole, (-1, -2))
            step = times(limited_inverse(information, flat), gradient - bias)
            decrement = np.abs((step * (gradient - bias)).sum(axis=-1))
            done = ~(decrement > close)
            if np.all(done | np.logical_not(data.pending)):
                break
            if family.has_theta:  # the score is nearly linear in its reciprocal
                fall = step[..., -1]
                step[..., -1] = np.where(fall < 0, -np.log1p(np.abs(fall)), fall)
            step /= np.abs(step * spreads).max(axis=-1, keepdims=True).clip(min=1.0)
        step = step * np.expand_dims(done, -1)
        params, gain = params + step, (step * bias).sum(axis=-1)
        value, excess = value + gain, excess + gain
        status, steps = np.where(done, CONVERGED, STALLED)[()], plain.iterations + steps
        inverse = core.invert(information)
        solution = Solution(status, steps, plain.least_pivot, params, value, information, inverse)
        model = model.evaluated(penalty=Penalty(params, bias, curvature))
        root = found._replace(model=model, objective=model.objective(), excess=excess)
        root = moved(root, solution)
        return found if _is_on_boundary(root) else _allowing(root, lengths, flat)

    def _check_length(self, model: Model) -> None:
        """Any will do."""

    def method(self, model: Model) -> str:
        return "adjusted profile likelihood, intercepts absorbed"

    def likelihood_name(self, family: Family) -> str:
        return "Adjusted log-likelihood"


class AdjustedScore(Adjusted):
    """The same root, where the bias is estimated from the rows' own derivatives."""

    name, maximises = "absorbed, adjusted score", False

    def _check_length(self, model: Model) -> None:
        lengths, fewest = Lengths.of(model), model.family.rows_to_correct
        short = lengths.trials < (fewest - 1) * sum(lengths.intercepts)
        if model.data.singles_out(short | (lengths.shortest < fewest)):
            raise ModelError(
                f'With an intercept for each level, the estimates of family="{model.family.name}" '
                f"are biased, and a correction holds only from {fewest} informative rows a level "
                f"of each factor ({fewest - 1} over all of them), but {lengths.described(model)}. "
                "Use (1 | id) with within() and between(); bias_correction=False gives the biased "
                "estimates."
            )

    def method(self, model: Model) -> str:
        return "bias-corrected scores, intercepts absorbed"

    def likelihood_name(self, family: Family) -> str:
        return Effects.likelihood_name(self, family)
