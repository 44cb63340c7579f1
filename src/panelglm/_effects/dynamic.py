"""A linear model with fe() and lags of its response, free of Nickell's bias.

The normal equations of the lags are set equal to their means, as in Breitung, Kripfganz and
Hayakawa (2022). The other equations hold as they are, so the search is over the lags alone.
"""

from typing import Any, NamedTuple

import numpy as np

from panelglm._design import Design, Floats, Grouping
from panelglm._effects.absorbed import Absorbed
from panelglm._effects.absorbed_likelihood import AbsorbedLikelihood
from panelglm._effects.coded_intercepts import CodedIntercepts, keeps_codes
from panelglm._effects.corrections import times
from panelglm._effects.feedback import Feedback, less_effects, products
from panelglm._errors import BiasError
from panelglm._estimation.data import add_each
from panelglm._estimation.effects import Found
from panelglm._estimation.lagged import conditioned_formula, linking_effects
from panelglm._estimation.layout import Layout
from panelglm._estimation.likelihood import Likelihood, Settings
from panelglm._estimation.model import Model
from panelglm._estimation.solve import Solution, negated, some
from panelglm._families.base import Family
from panelglm._kernels import CONVERGED, core
from panelglm._rows import ByFit, Rows

MOST_STEPS, MOST_HALVINGS = 60, 12
SHARP = 0.3  # the share of their slope that the moments lose within a standard error
CONTRADICTED = 3.0  # standard errors
Root = tuple[Floats, Floats, ByFit]  # the params, the slopes of the bias there, and the steps taken


class Lags(NamedTuple):
    """The least squares fit, and how it moves as the lags' coefficients are held elsewhere.

    Stacked fits give the arrays a leading axis, which `contrasts` lacks if they share it.
    """

    unit: str
    names: tuple[str, ...]
    contrasts: Floats  # their coefficients, from the params
    origin: Floats  # params
    paths: Floats  # params by lags
    equal: bool = False  # a unit's errors are taken to have one variance


class DynamicLikelihood(AbsorbedLikelihood):
    """Its scores are the corrected moments, once the settings have the `lags`."""

    held: tuple[Lags, Feedback, Floats] | None = None

    def _prepared(self, lags: Lags) -> tuple[Feedback, Floats]:
        """And the residuals, followed by the rate at which each lag takes from them."""
        held = self.held
        if held is None or not np.array_equal(held[0].origin, lags.origin):
            design, directions = self.rows.design, [lags.origin, *np.moveaxis(lags.paths, -1, 0)]
            columns = np.array([self.fixed(np.ascontiguousarray(own)) for own in directions])
            columns[0] = self.y - columns[0]
            columns[1:] -= 0.0 if design.main.offset is None else design.main.offset
            feedback = Feedback(self.rows, _named(design, lags.unit), lags.names)
            held = self.held = lags, feedback, less_effects(self, columns, self.weights)
        return held[1:]

    def _at_lags(self, lags: Lags, params: Floats) -> tuple[Floats, Floats, Floats, Floats]:
        feedback, columns = self._prepared(lags)
        shifts = self.rows.by_row(times(lags.contrasts, params - lags.origin))
        residuals = columns[0] - sum(map(np.multiply, shifts, columns[1:]))
        variances = feedback.variances(residuals, residuals, lags.equal)
        return residuals, variances, *feedback.shares(times(lags.contrasts, params), variances)

    def bias(self, lags: Lags, params: Floats) -> tuple[Floats, Floats]:
        """The means of the lags' moments, and their derivatives in the lags' coefficients."""
        feedback, columns = self._prepared(lags)
        with np.errstate(all="ignore"):  # far past a unit root
            residuals, variances, shares, slopes = self._at_lags(lags, params)
            moved = [feedback.variances(residuals, own, lags.equal) for own in columns[1:]]
            sums = products(shares, np.array([variances, *moved]), self.rows.starts)
            return sums[..., 0], slopes - 2 * sums[..., 1:]

    def cost_of_equality(self, lags: Lags, params: Floats) -> tuple[Floats, Floats]:
        """What taking the variances as `equal` changes in those means, and its variance."""
        residuals, variances, shares, _ = self._at_lags(lags, params)
        variances = variances - self._prepared(lags)[0].variances(residuals, residuals, False)
        codes = _named(self.rows.design, lags.unit).codes
        sums = np.array([np.bincount(codes, own * variances) for own in shares])
        return sums.sum(axis=1), (sums**2).sum(axis=1)

    def _bias_by_row(self, params: Floats, lags: Lags, exact: bool) -> Floats:
        """Rows by lags. Unless it is `exact`, only its sums over the unit's levels are right."""
        _, variances, shares, _ = self._at_lags(lags, params)
        bias = shares * variances
        if exact:
            bias += self._prepared(lags)[0].transfers(times(lags.contrasts, params), variances)
        return np.ascontiguousarray(bias.T)

    def _less(self, scores: Any, bias: Floats, lags: Lags, units: Grouping | None) -> Any:
        if lags.contrasts.ndim == 2 or (firsts := self.rows.firsts(units)) is None:
            return scores - bias @ lags.contrasts
        return scores - np.einsum("ij,ijk->ik", bias, lags.contrasts.repeat(np.diff(firsts), 0))

    def scores(self, params: Floats, settings: Settings) -> tuple[Floats, Grouping | None]:
        scores, units = super().scores(params, settings)
        if settings.lags is None:
            return scores, units
        bias = self._bias_by_row(params, settings.lags, True)
        return self._less(scores, bias, settings.lags, units), units

    def scores_within(
        self, params: Floats, settings: Settings, clusters: set[str]
    ) -> tuple[Floats, Grouping | None]:
        scores, units = super().scores_within(params, settings._replace(lags=None), clusters)
        if settings.lags is None:
            return scores, units
        bias = self._bias_by_row(
            params, settings.lags, units is None or units.name != settings.lags.unit
        )
        if units is not None:
            bias = core.sum_by_code(bias, units.codes, units.count)
        return self._less(scores, bias, settings.lags, units), units


class CodedDynamic(DynamicLikelihood, CodedIntercepts):
    def _less(self, scores: Any, bias: Floats, lags: Lags, units: Grouping | None) -> Any:
        return scores.less(bias, lags.contrasts)


def _dynamic_likelihood(
    rows: Rows, family: Family, layout: Layout, threads: int | None
) -> DynamicLikelihood:
    kind = CodedDynamic if keeps_codes(rows, layout) else DynamicLikelihood
    return kind(rows, family, layout, threads)


def _named(design: Design, name: str) -> Grouping:
    return next(own for own in design.absorbed if own.name == name)


def lag_columns(design: Design) -> tuple[str, ...]:
    """Those that are linear in the response's past; none unless all that hold it are."""
    slopes = design.lagged_response and design.lagged_response.slopes
    known = {name for name, _ in slopes or ()}
    return tuple(name for name in design.main.names if name in known)


def leading_unit(model: Model) -> Grouping:
    """The factor whose effects bias the lags most."""
    first, *others = model.design.absorbed
    return (
        max(first, *others, key=lambda own: linking_effects(model.data, own)) if others else first
    )


def unlinked_others(model: Model) -> tuple[Grouping, ...]:
    """The factors whose bias a correction for the leading one leaves."""
    unit = leading_unit(model)
    return tuple(own for own in model.design.absorbed if not unit.lies_within(own))


class Dynamic(Absorbed):
    name, maximises, whole_groups = "absorbed, dynamic", False, True

    def likelihood(self, family: Family, design: Design) -> type[Likelihood]:
        return _dynamic_likelihood  # type: ignore[return-value]

    def exposed_to_lags(self, model: Model) -> tuple[Grouping, ...]:
        return unlinked_others(model)

    def advice_on_lags(self, model: Model) -> str:
        return "fe() corrects for only one factor that links a unit's periods. "

    def search(self, model: Model) -> Found:
        found = super().search(model)
        model, plain, layout = found.model, found.solution, found.model.layout
        place = {name: j for j, name in enumerate(model.parameters.names)}
        kept = {n: layout.transform[..., place[n], :] for n in lag_columns(model.design)}
        names = tuple(name for name, own in kept.items() if own.any())
        if not names or model.data.singles_out(
            (plain.status != CONVERGED) | negated(plain.value < 0)
        ):
            return found
        contrasts = np.stack([kept[name] for name in names], axis=-2)
        moves = _if(model.data.pending, plain.inverse) @ contrasts.swapaxes(-1, -2)
        paths = moves @ np.linalg.pinv(contrasts @ moves, 0.0)
        origin = _if(model.data.pending, plain.params)
        lags = Lags(leading_unit(model).name, names, contrasts, origin, paths)
        lags, root = _solved(model, lags, moves, plain)
        params, slopes, steps = root[0], _cautious(model, lags, moves, plain, root), root[2]
        # The derivative of the moments is the information, plus contrasts' slopes contrasts.
        turn = np.linalg.solve(np.eye(len(names)) + slopes @ contrasts @ moves, slopes)
        solution = plain._replace(
            params=params,
            value=plain.value - plain.square(params - plain.params) / 2,
            inverse=plain.inverse - moves @ turn @ moves.swapaxes(-1, -2),
            iterations=plain.iterations + steps,
        )
        separation = found.separation and found.separation._replace(inverse=solution.inverse)
        model = model.evaluated(lags=lags)
        return found._replace(model=model, solution=solution, separation=separation)

    def inverse(self, model: Model, solution: Solution) -> Floats:
        return core.invert(solution.information)

    def covariance(self, model: Model, solution: Solution) -> Floats:
        """The moments vary a little less than those of least squares, so this errs high."""
        return core.congruent(solution.inverse, solution.information)

    def method(self, model: Model) -> str:
        return "bias-corrected moments for a lagged response, intercepts absorbed"


def _if(chosen: ByFit, values: Floats) -> Floats:
    """Zero in the other fits. Those set aside hold anything, and a NaN would reach them all."""
    if not isinstance(chosen, np.ndarray):
        return values if chosen else np.zeros_like(values)
    return np.ascontiguousarray(np.where(chosen, values.T, 0.0).T)


def _least_eigenvalue(matrices: Floats) -> ByFit:
    """Its real part; zero where a matrix is not finite."""
    finite = _if(np.isfinite(matrices).all(axis=(-2, -1)), matrices)
    return np.linalg.eigvals(finite).real.min(axis=-1)


def _variance(model: Model, plain: Solution) -> Floats:
    """Of the errors, with an axis for the lags."""
    return np.asarray(-2 * plain.value / model.outcome.size)[..., None]


def _root(model: Model, lags: Lags, moves: Floats, plain: Solution) -> Root | None:
    """Newton's steps from least squares, to the nearest root at which the moments fall.

    A stacked fit that has arrived waits where it is. One whose step must be halved is set aside.
    """
    data, spread, identity = model.data, lags.contrasts @ moves, np.eye(len(lags.names))
    errors = np.sqrt(spread.diagonal(0, -2, -1) * _variance(model, plain))
    shift, step = np.zeros((2, *errors.shape))
    least: ByFit = np.inf
    taken: ByFit = 0
    halvings = 0
    for steps in range(MOST_STEPS):
        params = lags.origin + times(lags.paths, shift + step)
        bias, slopes = model.total("bias", lags, params, merge=add_each)
        with np.errstate(all="ignore"):
            gap, turn = shift + step + times(spread, bias), identity + spread @ slopes
            size = np.linalg.norm(gap / errors, axis=-1)
        if data.singles_out(~((size < least) & (_least_eigenvalue(turn) > 0))):
            if not steps or halvings == MOST_HALVINGS:
                return None
            step, halvings, taken = step / 2, halvings + 1, taken + 1
            continue
        shift, slopes = _if(data.pending, shift + step), _if(data.pending, slopes)
        step = -np.linalg.solve(identity + spread @ slopes, gap[..., None])[..., 0]
        close = np.abs(step) < 1e-7 * errors + 1e-13 * np.abs(times(lags.contrasts, params))
        going = data.pending & negated(close.all(axis=-1))
        if not some(going) or (steps + 1 == MOST_STEPS and not data.singles_out(going)):
            return lags.origin + times(lags.paths, _if(data.pending, shift + step)), slopes, taken
        step, least = _if(going, step), np.where(going, size, np.inf)
        halvings, taken = 0, taken + going
    return None


def _cautious(model: Model, lags: Lags, moves: Floats, plain: Solution, root: Root) -> Floats:
    """The slopes a standard error further on, which gives errors up to twice those at the root.

    The moments flatten as the series grows more persistent. Estimates that fall short would
    otherwise get the smallest errors, and their intervals would miss.
    """
    (params, slopes, _), spread = root, lags.contrasts @ moves
    data, turn = model.data, np.eye(len(lags.names)) + spread @ slopes
    covariance = np.linalg.solve(turn, np.linalg.solve(turn, spread).swapaxes(-1, -2))
    covariance *= _variance(model, plain)[..., None]
    direction = covariance.diagonal(0, -2, -1) ** -0.5
    ahead = times(covariance, direction)
    ahead /= (direction * ahead).sum(axis=-1, keepdims=True) ** 0.5
    further = params + times(lags.paths, _if(data.pending, ahead))
    change = model.total("bias", lags, further, merge=add_each)[1] - slopes
    if data.singles_out(~np.isfinite(change).all(axis=(-2, -1))):
        return slopes
    change = _if(data.pending, change)
    bend: Any = np.linalg.solve(turn, spread @ change)
    loss = np.maximum(-_least_eigenvalue(bend), 0.0)
    # A slight bend costs the intervals nothing, so it counts for less.
    share = np.minimum(loss / SHARP, 0.5 / np.maximum(loss, 0.5))
    return slopes + change * share[..., None, None]


def _solved(model: Model, lags: Lags, moves: Floats, plain: Solution) -> tuple[Lags, Root]:
    """Equal variances give steadier equations, which serve unless the data contradict them."""
    if (root := _root(model, lags, moves, plain)) is not None:
        return lags, root
    lags = lags._replace(equal=True)
    if (root := _root(model, lags, moves, plain)) is not None:
        cost, variance = model.total("cost_of_equality", lags, root[0], merge=add_each)
        if (cost**2 <= CONTRADICTED**2 * variance).all():
            return lags, root
    raise BiasError(
        f"The bias-corrected equations for {', '.join(lags.names)} have no solution, as happens "
        "when a series is near a unit root, or the panel is small. Model its changes with diff(), "
        "or condition on each unit's first value, under a random intercept:\n"
        f"  {conditioned_formula(model)}\nbias_correction=False gives the biased estimates."
    )
