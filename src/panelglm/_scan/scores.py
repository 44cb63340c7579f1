"""One Newton step from the null fit, for each candidate: its score test, and its refit's start."""

from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from panelglm._design import MAIN, Design, Floats, Ints, Mask
from panelglm._errors import PanelGLMError, collecting_warnings
from panelglm._estimation.model import Model
from panelglm._estimation.sandwich import meat
from panelglm._kernels import EXPECTED, OBSERVED, core
from panelglm._results.coefficients import term_df
from panelglm._results.null import value_scale
from panelglm._scan.candidates import Candidates
from panelglm._scan.null import Null, candidate_positions

COLLINEAR = 1e-6  # the share of a column's information that the others must leave it
FEWEST_AT_ONCE = 12  # candidates in one model, whose information grows with their square
FEW_ROWS = 2000  # with fewer, a stacked refit is quicker than a model of each candidate's own rows


class AtNull(NamedTuple):
    """At the null's params. The first three have one row if all the candidates share them."""

    value: Floats
    gradient: Floats
    information: Floats
    score: Floats  # candidates by their coefficients
    cross: Floats  # those coefficients' information with the params
    own: Floats


class Steps(NamedTuple):
    """By candidate, on the bases' columns. Only those that are `sound` mean anything."""

    sound: Mask  # it is far from aliased, and so are the null's columns on its rows
    near: Mask  # and the null fit to its rows is much the same as that to all
    estimate: Floats
    variance: Floats
    statistic: Floats
    df: Floats
    guess: Floats  # the params of its refit
    null_guess: Floats  # and those of the null on its rows

    @classmethod
    def blank(cls, null: Null, count: int) -> "Steps":
        size, m = null.model.layout.size, len(null.model.parameters.of(MAIN))
        shapes = (m,), (m,), (), (), (size + m,), (size,)
        return cls(*np.zeros((2, count), bool), *(np.zeros((count, *own)) for own in shapes))


def is_pooled(null: Null, errors: bool) -> bool:
    """Whether `pooled_sums` are all that a step needs."""
    robust = errors and null.fitted.estimates.covariance.is_sandwich
    return not (null.design.groupings or null.design.has_codes or robust)


def one_step(null: Null, block: Candidates, errors: bool) -> Steps:
    """Without `errors`, the variances are the model's own even where the fit's are clustered."""
    steps = Steps.blank(null, len(block.places))
    robust = errors and null.fitted.estimates.covariance.is_sandwich
    pooled = is_pooled(null, errors)
    with np.errstate(all="ignore"):
        for at in _sets(null, block.gaps > 0, pooled):
            own = block if len(at) == len(block.places) else block.take(at)
            with suppress(PanelGLMError), collecting_warnings():  # the refit will say what is wrong
                if pooled:
                    found = _stepped(null, own, pooled_sums(null, own))[0]
                else:
                    found = _together(null, own, robust)
                for column, values in zip(steps, found, strict=True):
                    column[at] = values
    return steps


def starts(null: Null, block: Candidates) -> Steps:
    """For refits alone, so without a pass over the rows where they would not use it."""
    design, steps = null.design, Steps.blank(null, len(block.places))
    if not null.is_regular:
        return steps
    if (len(design.absorbed) < 2 and not design.slopes) or null.model.layout.aliased is not None:
        return one_step(null, block, False)
    # A joint search screens the columns itself, and begins at the null's effects.
    steps.guess[:] = np.insert(null.solution.params, null.ends, 0.0)
    return steps._replace(sound=block.gaps == 0)


def _sets(null: Null, incomplete: Mask, pooled: bool) -> Iterator[Ints]:
    """The candidates that one pass over the rows can serve."""
    complete, others = np.flatnonzero(~incomplete), np.flatnonzero(incomplete & (not null.reread))
    size = null.model.layout.size
    if len(complete):
        passes = 1 if pooled else max(len(complete) // max(FEWEST_AT_ONCE, size), 1)
        yield from np.array_split(complete, passes)
    if pooled or null.design.rows >= FEW_ROWS:
        width = 2**20 // (size + 1) ** 2 + 1 if pooled else 1
        yield from (others[k : k + width] for k in range(0, len(others), width))


def _order(null: Null) -> int:
    return EXPECTED if null.fitted.is_glm else OBSERVED


def pooled_sums(null: Null, block: Candidates) -> AtNull:
    """By a kernel that forms no product of two candidates, and leaves out their missing rows."""
    layout, kernel = null.model.layout, core.CandidateSum(null.model.likelihood.source())
    arguments = *block[1:4], len(layout.parameters.of(MAIN)), bool(block.gaps.any())
    params = layout.for_kernel(null.solution.params)
    found = AtNull(*kernel.derivatives(params, _order(null), *arguments))
    if (mapping := layout.mapping) is not None:
        information = core.congruent(mapping.T, found.information)
        gradient, cross = found.gradient @ mapping, found.cross @ mapping
        found = found._replace(gradient=gradient, information=information, cross=cross)
    return found


def joined_steps(null: Null, block: Candidates, sums: list[AtNull]) -> Steps:
    """From the `pooled_sums` of each run of these complete candidates, without their values."""
    own = map(np.concatenate, zip(*(run[3:] for run in sums), strict=True))
    with np.errstate(all="ignore"):
        return _stepped(null, block, AtNull(*sums[0][:3], *own))[0]


def _together(null: Null, block: Candidates, robust: bool) -> Steps:
    """From the likelihood with all these candidates, which have the same rows, at zero."""
    columns, count = block.standardised(), len(block.places)
    design: Design | None = None
    if block.gaps.any():
        present = ~np.isnan(columns[0])
        design, columns = null.rows_of(present), columns.compress(present, 1)
    model, settings = null.alone(design, tuple(columns)), null.model.settings
    new, params = candidate_positions(model.layout.blocks, count), np.zeros(model.layout.size)
    old = np.delete(np.arange(len(params)), new)
    if len(old) != null.model.layout.size:  # a level of the outcome has gone with the missing rows
        return Steps.blank(null, count)
    params[old] = null.solution.params
    origin = None if settings.origin is None else params
    model = model.evaluated(**settings._replace(origin=origin, penalty=None)._asdict())
    objective = model.objective()
    value, gradient, information = objective.evaluate(params, _order(null))
    # The coefficients' information is sound given the rest, where theirs is only a guide, or where
    # the estimates maximise another criterion.
    if objective.rough >= 0 or model.restricted or settings.penalty:
        old = old[: null.model.layout.coefficients]
    shared = np.array([value]), gradient[None, old], information[np.ix_(old, old)][None]
    cross, own = information[new][..., old], information[new[..., None], new[:, None]]
    steps, influence = _stepped(null, block, AtNull(*shared, gradient[new], cross, own))
    if not robust:
        return steps
    weights = np.zeros((*new.shape, len(params)))
    weights[..., old] = influence[..., : len(old)]
    np.put_along_axis(weights, new[:, None], influence[..., len(old) :], -1)
    variance = _robust_variances(null, model, params, weights.reshape(new.size, -1))
    return steps._replace(variance=variance.reshape(new.shape))


def _robust_variances(null: Null, model: Model, params: Floats, weights: Floats) -> Floats:
    """Of these sums of the gradient, by the null fit's clusters."""
    estimates = null.fitted.estimates
    names = tuple(estimates.covariance.clusters)
    scores, units = model.likelihood.scores_within(params, model.settings, set(names))
    own = np.nan_to_num(scores @ weights.T, posinf=0.0, neginf=0.0)
    return meat(null.model, estimates.df_resid - 1, own, units, names).diagonal()


def _stepped(null: Null, block: Candidates, at: AtNull) -> tuple[Steps, Floats]:
    """And how each estimate moves with the gradient: that of the params, and then its own."""
    model, count = null.model, len(at.score)
    inverse = core.invert(at.information)
    shift = np.einsum("...ij,...j->...i", inverse, at.gradient)  # to the null fit on its rows
    decrement = np.einsum("ki,ki->k", shift, at.gradient)
    explained = at.cross @ inverse
    score = at.score - np.einsum("...mi,...i->...m", at.cross, shift)
    variance = core.invert(at.own - np.einsum("kmi,kni->kmn", explained, at.cross))
    estimate = np.einsum("kmn,kn->km", variance, score)
    statistic = np.einsum("km,km->k", estimate, score)

    variances, sizes = variance.diagonal(0, 1, 2), at.own.diagonal(0, 1, 2)
    sound = _is_apart(variances * sizes) & (sizes > 1e-12 * model.outcome.weight).all(axis=1)
    dispersion, df = _dispersion_and_df(null, block, -2 * at.value - decrement - statistic)
    sound &= np.isfinite(statistic) & (dispersion > 0) & (df > 0)
    if model.family.linear and model.family.profiled:  # or cancellation leaves few digits
        sound &= dispersion * df > -2 * at.value * COLLINEAR
    near = sound & null.fitted.estimates.converged
    if block.gaps.any():
        sound &= _is_apart(inverse.diagonal(0, 1, 2) * at.information.diagonal(0, 1, 2))
        most = min(1.0, 1e-4 * model.outcome.size) * dispersion
        near &= sound & ((decrement < most) | null.fitted.is_least_squares)

    moves = np.zeros((2, count, model.layout.size))
    moves[..., : shift.shape[1]] = shift
    moves[0, :, : shift.shape[1]] -= np.einsum("km,kmi->ki", estimate, explained)
    # A rare candidate's first step can go far past its maximum.
    longest = np.maximum(np.abs(moves).max(axis=-1, initial=0.0), np.abs(estimate).max(axis=-1))
    share = 1 / np.maximum(longest * np.isfinite(model.reach), 1.0)[..., None]
    params, null_guess = null.solution.params + moves * share
    guess = np.insert(params, null.ends, estimate * share[0], axis=1)
    tests = variances * dispersion[:, None], statistic / dispersion, df
    influence = np.concatenate([-variance @ explained, variance], axis=-1)
    return Steps(sound, near, estimate, *tests, guess, null_guess), influence


def _is_apart(inflation: Floats) -> Mask:
    """From each column's variance, over what it would be without the other columns."""
    return np.asarray(((inflation > 0) & (inflation < 1 / COLLINEAR)).all(axis=-1))


def _dispersion_and_df(null: Null, block: Candidates, squares: Floats) -> tuple[Floats, Floats]:
    """`squares` are what each candidate leaves in a linear model."""
    model, estimates, ones = null.model, null.fitted.estimates, np.ones(len(squares))
    lost = block.gaps
    if model.rows.copies is not None and lost.any():
        lost = np.einsum("ki,i->k", np.isnan(block.values), model.rows.copies)
    left = estimates.df_resid - 1 - lost
    dispersion = ones
    if model.family.profiled:
        dispersion = squares / left if model.family.linear else ones * value_scale(null.fitted)
    if estimates.covariance.is_sandwich:
        return dispersion, ones * estimates.covariance.df
    df = left if model.family.profiled or model.family.linear else ones * np.inf
    for term in null.design.random:  # one that is constant in each group has about the intercept's
        others = term.group.owners(np.arange(null.design.rows))[term.group.codes]
        varies = (block.values > block.values.take(others, 1)).any(axis=1)
        if not varies.all():
            varies |= (block.values < block.values.take(others, 1)).any(axis=1)
        if not varies.all():
            least = np.min(term_df(null.fitted), initial=term.group.count)
            df = np.where(varies, df, np.minimum(df, max(least - 1, 1)))
    return dispersion, df
