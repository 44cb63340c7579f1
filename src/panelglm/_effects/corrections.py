"""Estimates under fe() less their bias to first order, for panels that are not too short.

Estimating each level's intercept leaves the score with a mean that is not zero. The family says
what each row adds to it; docs/derivations.md has the formulas.
"""

from typing import Any, NamedTuple

import numpy as np

from panelglm._design import Design, Floats, Grouping
from panelglm._effects.absorbed import Absorbed
from panelglm._effects.ascent import limited_inverse
from panelglm._effects.conditioned import counted_trials, unit_of
from panelglm._errors import ModelError
from panelglm._estimation.data import add_each
from panelglm._estimation.effects import Effects, Found
from panelglm._estimation.likelihood import Likelihood, Penalty, family_by_row
from panelglm._estimation.model import Model
from panelglm._estimation.score_sums import count_informative
from panelglm._estimation.separation import Separation, at_its_limit, lost_slopes
from panelglm._estimation.solve import Solution, greatest
from panelglm._families.base import MOST_LEVERAGE, Family, level_sums
from panelglm._families.links import LOGIT
from panelglm._kernels import CONVERGED, EXPECTED, OBSERVED, STALLED, core
from panelglm._options import SAMPLING
from panelglm._rows import ByFit, Rows

FEWEST_ROWS = 5  # a level; one step leaves a probit 6% too low at four, and 27% at three
FEWEST_FOR_ALL = 4  # rows an intercept, over all the factors
FEWEST_FOR_MARGINS = 3
MOST_UNEVEN = 1.0  # in `_check_uneven`; simulations then leave up to half a standard error of bias
MOST_STEPS = 100
NUDGE = 1e-4  # of log(theta), for the slope of the bias
SUSPECT_SLOPE = 4.0  # of a standardised column; separation leaves a larger one
FAINT = 1e-2  # a row's information on a standardised column
FARTHEST = 15.0  # a log(theta) that still rises here has no finite root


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


def _width(design: Design, levels: Grouping) -> int:
    """The effects of each level. A slope biases the estimates about as much as an intercept."""
    return 1 + len(design.slope_columns(levels.name))


def estimated_effects(likelihood: Any, levels: Grouping) -> float:
    """The same, less those that cost nothing, as a firm's does if none of its workers move."""
    design, family = likelihood.rows.design, likelihood.family
    # `Adjusted` allows for them itself, down to the last one.
    if levels is (unit := unit_of(design)) or family.has_theta or family.rows_to_correct:
        return _width(design, levels)
    return _width(design, levels) * likelihood.identified_share(unit)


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
    weights, found = trials * _weights_of_trials(rows), []
    for levels in rows.design.absorbed:
        squares = level_sums(levels, weights * _weights_of_trials(rows))
        found.append(rows.reduce(weights * (level_sums(levels, weights) / squares)[levels.codes]))
    return np.array(found)


def _weights_of_trials(rows: Rows) -> Floats:
    weights = counted_trials(rows)[1]
    assert weights is not None
    return weights


def _mean_weights(rows: Rows, levels: Grouping, curvature: Floats) -> Floats | None:
    """Sampling weights multiply a level's bias, where more rows would leave it as it is."""
    if rows.weight_type != SAMPLING or rows.weights is None:
        return None
    return level_sums(levels, _weights_of_trials(rows) * curvature) / level_sums(levels, curvature)


def bias_by_curvature(likelihood: Likelihood, levels: Grouping, curvature: Floats) -> Floats:
    """By level, the share of its effects' bias that falls on a row, over the row's curvature."""
    means = _mean_weights(likelihood.rows, levels, curvature)
    shares = estimated_effects(likelihood, levels) / level_sums(levels, curvature)
    return shares if means is None else shares * means


def _bias_of_uneven(
    likelihood: Likelihood, predictors: Floats, weights: Floats, curvature: Floats, levels: Grouping
) -> Floats | float:
    """What the slopes gain where a level's weights go with its rows' predictors or outcomes.

    The chances of outcomes in such a sample are not the model's, so the rows' own derivatives stand
    in for the expectations.
    """
    rows, predictor = likelihood.rows, np.arange(len(predictors))
    if (means := _mean_weights(rows, levels, curvature)) is None:
        return 0.0
    ratios = np.where(weights > 0, means[levels.codes] / _weights_of_trials(rows), 1.0)
    if np.allclose(ratios, 1.0, 1e-12, 0.0):
        return 0.0
    kernel = family_by_row(likelihood).kernel
    _, d1, d2, d3 = core.family_derivatives(kernel, rows.y, weights, predictors, OBSERVED, True)
    information = np.abs(level_sums(levels, curvature))[levels.codes]
    # The fitted intercept leaves this share of the variance of a row's score.
    left = 1 - (curvature / information).clip(0, MOST_LEVERAGE) * (2 - ratios)
    pulls = (1 - ratios) * d1[0] / np.maximum(information * left, 1e-150)
    variances = level_sums(levels, pulls * d1[0])[levels.codes] / information
    return np.asarray(pulls * d2[predictor * (predictor + 1) // 2] + d3 * variances / 2)


def _bias_of_even(
    likelihood: Likelihood, predictors: Floats, weights: Floats, curvature: Floats, levels: Grouping
) -> tuple[Floats, Floats]:
    family, rows = family_by_row(likelihood), likelihood.rows
    if (means := _mean_weights(rows, levels, curvature)) is None:
        return family.intercept_bias(rows.y, weights, predictors, curvature, levels)
    mean = means[levels.codes]
    own = family.intercept_bias(rows.y, weights / mean, predictors, curvature / mean, levels)
    return own[0] * mean, own[1] * mean


def bias_by_row(
    likelihood: Likelihood, predictors: Floats, weights: Floats, only_uneven: bool
) -> tuple[Floats, Floats, Floats]:
    """The bias of each row's slopes in its predictors, and of its value; and its curvatures."""
    family, rows = family_by_row(likelihood), likelihood.rows
    curvatures = -family.derivatives(rows.y, weights, predictors, EXPECTED)[2]
    slopes, value = np.zeros_like(predictors), np.zeros(len(rows.y))
    for levels in rows.design.absorbed:
        given = likelihood, predictors, weights, curvatures[0], levels
        own = (0.0, 0.0) if only_uneven else _bias_of_even(*given)
        count = estimated_effects(likelihood, levels)
        slopes += (own[0] + _bias_of_uneven(*given)) * count
        value += own[1] * count
    return slopes, value, curvatures


def fitted_weights(likelihood: Likelihood) -> Floats:
    """With zero for the rows that are predicted perfectly."""
    weights = likelihood.informative_weights()
    return np.ones(len(likelihood.y)) if weights is None else weights


def _score_bias(
    likelihood: Any, params: Floats, share: ByFit, only_uneven: bool = False
) -> tuple[Floats, ByFit, ByFit]:
    """In the params; that of the value; and the slope of theta's in log(theta)."""
    family, rows, design = family_by_row(likelihood), likelihood.rows, likelihood.rows.design
    predictors, kept = likelihood.predictors(params), likelihood.informative_rows()
    weights = fitted_weights(likelihood)
    weights, alone = (weights, None) if kept is None else (weights * kept, weights * ~kept)
    slopes, value, curvatures = bias_by_row(likelihood, predictors, weights, only_uneven)
    # The intercepts move to take up this much of the bias, which then reaches no slope.
    curvature = curvatures[0]
    if not slopes[0].any():
        taken = slopes[0]
    elif len(design.absorbed) == 1 and not design.slopes:
        levels = design.absorbed[0]
        taken = (np.bincount(levels.codes, slopes[0]) / level_sums(levels, curvature))[levels.codes]
    else:
        curvature = np.abs(curvature)  # a projection takes no negative weights
        working = slopes[0] / np.where(curvature > 0, curvature, np.inf)
        taken = working - likelihood.projection.residuals(working[None], curvature)[0]
    bias = list(likelihood.column_sums(slopes[0] - curvature * taken) * share)
    excess = rows.reduce(value) * share
    if not likelihood.family.shaped:
        return np.array(bias).T, excess, 0.0

    coupling = curvatures[len(predictors) * (len(predictors) - 1) // 2]

    def of_theta(slopes: Floats) -> ByFit:
        own = rows.reduce(slopes[-1] - coupling * taken) * share
        if alone is None or not alone.any():
            return own
        # A row alone in its level says nothing of theta, so all of its score is bias.
        return own + rows.reduce(family.derivatives(rows.y, alone, predictors)[1][-1])

    bias.append(of_theta(slopes))
    predictors[-1] += NUDGE
    nudged = of_theta(bias_by_row(likelihood, predictors, weights, only_uneven)[0])
    return np.array(bias).T, excess, (nudged - bias[-1]) / NUDGE


def _is_binary(rows: Rows) -> ByFit:
    return rows.trials is None and rows.reduce(rows.y == rows.y.round(), np.logical_and)


def _observations(likelihood: Likelihood) -> ByFit:
    return likelihood.rows.observations(likelihood.informative_rows())


def _square_within(likelihood: Any, params: Floats) -> ByFit:
    given = likelihood.predictors(params), fitted_weights(likelihood), True
    curvature = np.abs(bias_by_row(likelihood, *given)[2][0])
    left = likelihood.projection.residuals(likelihood.fixed(params)[None], curvature)[0]
    return likelihood.rows.reduce(curvature * left * left)


def square_of_slopes(found: Found) -> ByFit:
    """In the information, with any offset, which brings bias as a column's slope does."""
    model, solution = found.model, found.solution
    if model.design.main.offset is None:
        return solution.square(solution.params)
    return model.total("apply", _square_within, solution.params)


def times(matrix: Floats, vector: Floats) -> Floats:
    return np.einsum("...ij,...j->...i", matrix, vector)


def moved(found: Found, solution: Solution) -> Found:
    """At other estimates. What the search knew of separation holds, but not its inverse."""
    if (known := found.separation) is not None:
        inverse = solution.inverse
        if known.direction is not None:
            inverse = limited_inverse(solution.information, known.flat)
        known = known._replace(inverse=inverse)
    return found._replace(solution=solution, separation=known)


def _not_finite() -> ModelError:
    return ModelError(
        "A bias correction needs finite slopes, but some columns predict the outcome perfectly, or "
        "nearly; fit with bias_correction=False to see which."
    )


def stepped(found: Found, params: Floats) -> Found:
    """At corrected params, with the information there."""
    value, _, information = found.model.data.evaluate(found.objective, params, EXPECTED)
    if found.model.data.singles_out(~np.isfinite(value)):
        raise _not_finite()
    corrected = {"params": params, "value": value, "information": information}
    return moved(found, found.solution._replace(**corrected, inverse=core.invert(information)))


def _of_slopes(model: Model, found: Separation) -> Separation:
    """Without any boundary of the shape, which an adjusted likelihood need not reach."""
    assert found.direction is not None
    slopes = np.arange(model.layout.size) < model.layout.coefficients
    flat = np.linalg.svd(np.linalg.qr(found.flat)[0] * slopes[:, None])[0]
    flat, direction = flat[:, : lost_slopes(model, found)], found.direction.copy()
    direction[model.parameters.count :] = 0.0
    distances = found.flat @ found.distances @ flat
    return found._replace(direction=direction, flat=flat, distances=distances)


def plain_model(model: Model) -> Model:
    return model.but(effects=Absorbed(), options=model.options._replace(bias_correction=False))


class Debiased(Absorbed):
    """What the estimators of a binary response under fe() share."""

    corrects_bias = True

    def for_margins(self, model: Model) -> Model | None:
        """Their bias is small at the plain estimates, and large at those without a bias."""
        lengths = Lengths.of(model)
        if lengths.shortest < FEWEST_FOR_MARGINS and model.layout.coefficients:
            raise ModelError(
                f"Effects on the probability need {FEWEST_FOR_MARGINS} informative rows a level, "
                f"but {lengths.described(model)}. Report the coefficients, or use "
                'family="gaussian" or (1 | id); bias_correction=False gives the biased effects.'
            )
        plain = plain_model(model)
        return plain.but(effects=Evened()) if lengths.loss > 1 else plain


class Evened(Absorbed):
    """The plain estimates, less only the bias that uneven weights add, which averages keep."""

    maximises = False

    def search(self, model: Model) -> Found:
        found = super().search(model)
        solution = found.solution
        if not model.layout.coefficients or solution.status != CONVERGED:
            return found
        model, separation = at_its_limit(found.model.fork(), found)
        inverse = solution.inverse if separation is None else separation.inverse
        bias = model.total("apply", _score_bias, solution.params, 1.0, True, merge=add_each)[0]
        return stepped(found._replace(model=model), solution.params - times(inverse, bias))


class Corrected(Debiased):
    """One step from the maximum (Fernandez-Val 2009; with Weidner 2016)."""

    name, maximises = "absorbed, corrected", False

    def search(self, model: Model) -> Found:
        found = super().search(model)
        model, _, solution = found[:3]
        data, asked = model.data, model.options.bias_correction
        if not model.layout.coefficients or data.singles_out(solution.status != CONVERGED):
            return found
        model, separation = at_its_limit(model.fork(), found)
        found, separated = (
            found._replace(model=model),
            separation is not None and separation.direction is not None,
        )
        if data.singles_out(model.total("apply", _observations) == 0):
            return found  # every row is separated, which leaves no finite slope to correct
        dispersion = self._dispersion(model, solution)
        lengths = Lengths.of(model)
        self._check_length(model, lengths, dispersion)
        bias = model.total("apply", _score_bias, solution.params, dispersion, merge=add_each)[0]
        inverse = solution.inverse if separation is None else separation.inverse
        step = times(inverse, bias)
        if asked:  # near separation the step is long, and would turn the slopes round
            wild = solution.square(step) > np.maximum(square_of_slopes(found), model.unit)
            if separated or data.singles_out(wild & (greatest(np.abs(step)) > 1)):
                raise _not_finite()
        return self._settled(found, solution.params - step, lengths, dispersion, separation)

    def _settled(
        self,
        found: Found,
        params: Floats,
        lengths: Lengths,
        dispersion: ByFit,
        separation: Separation | None,
    ) -> Found:
        """From the params that the step has reached."""
        return stepped(found, params)

    def _dispersion(self, model: Model, solution: Solution) -> ByFit:
        """Shares that vary less than a binomial's bias the slopes less, in proportion."""
        binomial = model.family.has_likelihood & (model.outcome.fractional == 0)
        if not np.all(binomial):
            binomial = binomial | model.data.over_rows(_is_binary, merge=all)
        if np.all(binomial):
            return np.ones_like(solution.value)
        left = np.maximum(
            model.total("apply", _observations) - sum(Lengths.of(model).intercepts), 1
        )
        return np.where(binomial, 1.0, model.total("pearson", solution.params) / left)[()]

    def _check_length(self, model: Model, lengths: Lengths, dispersion: ByFit) -> None:
        short = lengths.shortest < FEWEST_ROWS * dispersion
        short |= lengths.trials < FEWEST_FOR_ALL * dispersion * sum(lengths.intercepts)
        if model.data.singles_out(short & model.family.link.distribution):
            instead = "the logit link with one short factor"
            if model.options.bias_correction and model.family.link is LOGIT:
                instead = "the default, bias_correction=None"
            raise ModelError(
                f"With an intercept for each level, the slopes of this binary model are biased, "
                f"and a correction holds only from {FEWEST_ROWS} informative rows a level of each "
                f"factor ({FEWEST_FOR_ALL} over all of them), but {lengths.described(model)}. Use "
                f'{instead}, (1 | id) with within() and between(), or family="gaussian"; '
                "bias_correction=False gives the biased estimates."
            )

    def method(self, model: Model) -> str:
        return f"{Effects.method(self, model)}, intercepts absorbed, with analytic bias correction"

    def contains(self, other: Effects) -> bool:
        return isinstance(other, Corrected) or super().contains(other)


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
            data.group_count(k) * _width(model.design, own)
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
                "apply", _score_bias, params, share, merge=add_each
            )
            information[..., -1, -1] += curvature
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
        found = found._replace(model=model, objective=model.objective(), excess=excess)
        return moved(found, solution)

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
