"""Confidence intervals for predictions."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from panelglm._design import Design, Floats, Matrix
from panelglm._dummies import Contrast, Dummy, by_cells, join_columns
from panelglm._errors import ModelError, choose
from panelglm._estimation.covariance import LEAST_SHARE, Covariance, Unmultiplied
from panelglm._estimation.model import Model
from panelglm._estimation.solve import Solution
from panelglm._families.base import Family, Predictors
from panelglm._families.links import LOGIT, Link
from panelglm._inference.delta import ExpectedOutcome, Slope, conditional_variances, link_slopes
from panelglm._results.coefficients import MISSED
from panelglm._results.distributions import critical_value
from panelglm._results.fitted import Fitted
from panelglm._results.group_errors import known_groups
from panelglm._results.new_rows import NewRows, overridden, rows_for
from panelglm._results.predict import identified, labelled, limiting_predictors

COLUMNS = ("estimate", "lower", "upper")
AT_ONCE = 2**18  # numbers in the slopes of a chunk of rows
EffectErrors = Callable[[Floats], tuple[Floats, Floats, Floats]]  # see `KnownGroups.errors`


def predict(fitted: Fitted, newdata: Any, type: str, effects: str, level: float) -> pd.DataFrame:
    family = fitted.family
    choose("With interval=, type", type, ("response", "link"))

    def result_for(rows: NewRows) -> pd.DataFrame:
        design = rows.design
        band = confidence_band(fitted, design, type, effects, level, rows.expected)
        levels = pd.MultiIndex.from_product([COLUMNS, family.levels])
        columns = levels if band.shape[1] > 1 else COLUMNS
        values = band.reshape(len(columns), design.rows)
        result = labelled(design, values, columns, newdata is not None)
        at = limiting_predictors(fitted, design, effects, type == "link")
        mean = None if type == "link" else band[0]
        return identified(fitted, design, result, at, mean, every_row=newdata is not None)

    sets = rows_for(fitted, newdata, effects, type == "link")
    return overridden([result_for(rows) for rows in sets], sets)


def confidence_band(
    fitted: Fitted,
    design: Design,
    type: str,
    effects: str,
    level: float,
    expected: Callable[[Floats], Floats] | None = None,
) -> Floats:
    """Estimate, lower and upper, by outcome levels, by rows. `expected` is for known strata."""
    at = limiting_predictors(fitted, design, effects, type == "link")
    seen = effects == "estimated" and any((term.group.codes >= 0).any() for term in design.random)
    known = known_groups(fitted, design) if seen else None
    levels, blocks = len(fitted.family.levels) or 1, len(fitted.parameters.blocks)
    width = len(fitted.estimates.values)
    if _on_codes(fitted, design):
        width = blocks * sum(len(own.terms) for own in design.parts.values())
    length = AT_ONCE // (width + 4 * levels * blocks) + 1
    if design.rows <= length or design.strata or design.absorbed:  # their rows are taken together
        errors: EffectErrors | None = known.errors if known else None
        return _band(fitted, design, at, type, effects, level, errors, expected)
    band = np.empty(0)
    for rows in (slice(first, first + length) for first in range(0, design.rows, length)):
        errors = partial(known.errors, rows=rows) if known else None
        own = _band(fitted, *_part(design, at, rows), type, effects, level, errors, None)
        band = band if band.size else np.empty((*own.shape[:2], design.rows))
        band[..., rows] = own
    return band


def _part(design: Design, at: Predictors, rows: Any) -> tuple[Design, Predictors]:
    """Of what the means depend on, given the predictors."""

    def cut(matrix: Matrix) -> Matrix:
        columns = join_columns([matrix.columns], lambda own: own[0][rows])
        return replace(matrix, columns=columns, offset=None)

    design = design.with_matrices(cut).with_groupings(lambda g: replace(g, codes=g.codes[rows]))
    variance = None if at.variance is None else at.variance[rows]
    unseen = None if at.unseen is None else at.unseen[:, rows]
    at = at.take(rows)._replace(variance=variance, roots=at.roots, unseen=unseen)
    return replace(design, rows=at.eta.shape[1]), at


def _band(
    fitted: Fitted,
    design: Design,
    at: Predictors,
    type: str,
    effects: str,
    level: float,
    errors: EffectErrors | None,
    expected: Callable[[Floats], Floats] | None,
) -> Floats:
    family, sides = fitted.family, np.array([0.0, -1.0, 1.0])[:, None, None]
    with np.errstate(divide="ignore", over="ignore", invalid="ignore"):
        direct = fitted.effects.has_means and family.is_direct(at)
        if type == "link" or direct or design.absorbed:
            band = at.eta + sides * _link_widths(fitted, design, at, errors, level)
            band[0] = at.eta
            if type == "link" or direct:
                band = family.with_base(band) if type == "link" else through_link(family.link, band)
            else:  # an intercept's own error dwarfs that of any shape
                band = np.array([family.mean(at._replace(eta=own)) for own in band])
            band[1:, :, np.isinf(at.eta).any(axis=0)] = np.nan
            return band
        if fitted.effects.has_means:
            outcome = ExpectedOutcome(fitted, design, at, effects)
            mean, slopes = outcome.mean, outcome.slopes()
            margins = sides * _widths(fitted, design, slopes, len(mean), errors, level)
        else:
            mean, variances, missed = conditional_variances(fitted, design, expected)
            variances[missed > MISSED * variances] = np.nan
            margins = sides * critical_value(level, fitted.df) * np.sqrt(variances)
        band = np.array([mean, *(around_mean(family, mean, own) for own in margins[1:])])
    if not fitted.effects.has_means:  # the total fixes these
        fixed = (margins[2] <= 1e-9 * mean) | (mean < 1e-12)
        np.copyto(band, mean, where=fixed | np.isnan(band))
    if fitted.estimates.covariance.unknown is not None:
        band[np.isnan(margins)] = np.nan
    band[0] = mean
    return band


def _link_widths(
    fitted: Fitted, design: Design, at: Predictors, errors: EffectErrors | None, level: float
) -> Floats:
    if not design.groupings or not (own := fitted.effects.intercepts(lambda: _solved(fitted))):
        finite = np.isfinite(at.eta).all(axis=0)  # a row at its limit has no variance to lose
        slopes = [s._replace(values=s.values * finite) for s in link_slopes(fitted, design, at)]
        return _widths(fitted, design, slopes, len(at.eta), errors, level)
    covariance, dispersion = fitted.estimates.covariance, fitted.estimates.dispersion or 1
    variances = own.variances(design, covariance, dispersion)
    if (root := covariance.unknown) is not None:
        factored = Unmultiplied(root, np.eye(root.shape[1]))
        missed = own.variances(design, covariance._replace(factored=factored), 0.0)
        variances = np.where(missed > MISSED * variances, np.nan, variances)
    return critical_value(level, fitted.df) * np.sqrt(covariance.not_negative(variances))[None]


def _solved(fitted: Fitted) -> tuple[Model, Solution]:
    if fitted.options.robust:
        raise ModelError(
            "An absorbed intercept rests on its own few rows, so a robust covariance gives its "
            "predictions no interval; fit without vcov= and cluster=, or use margins()."
        )
    return fitted.solved("An interval with fe()")


def _widths(
    fitted: Fitted,
    design: Design,
    slopes: list[Slope],
    levels: int,
    errors: EffectErrors | None,
    level: float,
) -> Floats:
    """Of the intervals, on either side: outcome levels by rows."""
    own = fitted.estimates.covariance
    widths = np.empty((levels, design.rows))
    if _on_codes(fitted, design):
        variances = np.array([_coded_variances(own, slopes, k) for k in range(levels)])
        return critical_value(level, fitted.df) * np.sqrt(own.not_negative(variances))
    sharper = fitted.reference.sharpened(own.matrix) - own.matrix if design.random else np.zeros(0)
    for k in range(levels):
        jacobian, unknown = np.zeros((len(own.matrix), design.rows)), np.zeros(1)
        df: Any = fitted.df
        widening: Any = 1.0
        for slope in slopes:
            for column, j in zip(slope.columns, slope.positions, strict=True):
                jacobian[j] += slope.values[k] * column
        if errors is not None:
            moves, unknown, widening = errors(np.array([s.values[k] for s in slopes if s.of_main]))
            jacobian += moves.T
        variances, rounding = own.forms(jacobian.T, slice(None))
        if sharper.any():
            variances += np.einsum("ji,ji->i", sharper @ jacobian, jacobian)
        variances = own.not_negative(own.above_rounding(variances, rounding))
        variances[own.lacks(jacobian.T, MISSED)] = np.nan
        if design.random and fitted.family.linear and not own.is_sandwich:
            df = fitted.reference.each(jacobian[: fitted.parameters.count].T)
        if errors is not None:
            df = _with_effects(fitted, df, unknown / (variances + 1e-300))
        widths[k] = critical_value(level, df) * np.sqrt((variances + unknown) * widening)
    return widths


def _on_codes(fitted: Fitted, design: Design) -> bool:
    """Random effects and contrasts make each row's gradient dense. A factor times a number
    that is far from zero needs the digits that only a factored covariance keeps.
    """
    covariance = fitted.estimates.covariance
    if not design.has_codes or design.random or covariance.unknown is not None:
        return False
    if any(Contrast in map(type, part.columns) for part in design.parts.values()):
        return False
    sets = (cells for part in design.parts.values() for cells, _ in by_cells(part.columns))
    return covariance.factored is None or all(cells.values is None for cells in sets)


def _coded_variances(whole: Covariance, slopes: list[Slope], level: int) -> Floats:
    """From the few entries of each row's gradient that are not zero, whatever the factors' size."""
    covariance, places, columns, coded = whole.matrix, [], [], []
    for values, own, positions, _ in slopes:
        for column, j in zip(own, positions, strict=True):
            if not isinstance(column, Dummy):
                places.append(j)
                columns.append(values[level] * column)
        for (codes, _, numbers), among in by_cells(own):
            weights = values[level] * (among >= 0)[codes] * (1.0 if numbers is None else numbers)
            coded.append((np.asarray(positions)[among][codes], weights))
    dense, shared = np.reshape(columns, (-1, slopes[0].values.shape[1])), covariance[places]
    total, rounding = whole.forms(dense.T, places)
    errors = np.sqrt(np.abs(covariance.diagonal()))
    for at, weights in coded:
        others = sum(covariance[at, theirs] * own for theirs, own in coded)
        total += weights * (others + 2 * np.einsum("ji,ji->i", shared[:, at], dense))
    by_codes = sum(errors[at] * np.abs(weights) for at, weights in coded)
    crossed = np.sqrt(by_codes * (by_codes + 2 * errors[places] @ np.abs(dense)))
    return whole.above_rounding(total, np.maximum(rounding, LEAST_SHARE * crossed))


def _with_effects(fitted: Fitted, df: Floats, ratio: Floats) -> Floats:
    """The degrees of freedom of a variance, once the effects add `ratio` times as much (Welch).

    What they add rests mostly on the noise within the groups, which the residuals estimate.
    """
    residual = max(fitted.estimates.df_resid, 1) if fitted.family.linear else np.inf
    share = 1 / (1 + np.maximum(ratio, 0.0))
    return 1 / (share**2 / df + (1 - share) ** 2 / residual)


def through_link(link: Link, band: Floats) -> Floats:
    if not (link.unbounded or link.additive):  # these turn or break at zero, so a limit stops there
        band[1:] = np.where(band[1:] * band[0] > 0, band[1:], np.copysign(0.0, band[0]))
    means = np.where((band == 0) & link.pole, np.copysign(np.inf, band), link.inverse(band)[0])
    return np.array([means[0], means[1:].min(axis=0), means[1:].max(axis=0)])


def around_mean(family: Family, mean: Floats, margins: Floats) -> Floats:
    """On the logit scale for a mean between two bounds, and on the log scale beside one."""
    low, high = family.support
    low = max(low, 0.0) if family.link.multiplicative else low
    if np.isinf(low) and np.isinf(high):
        return mean + margins
    if np.isinf(low) or np.isinf(high):
        bound = high if np.isinf(low) else low
        return bound + (mean - bound) * np.exp(margins / (mean - bound))
    width = high - low
    share = (mean - low) / width
    logit = np.log(share) - np.log1p(-share)
    return low + width * LOGIT.inverse(logit + margins / (width * share * (1 - share)))[0]
