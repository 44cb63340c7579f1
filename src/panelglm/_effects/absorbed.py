"""fe(): an intercept for each level of one or more factors."""

from collections.abc import Callable, Mapping
from functools import partial

import numpy as np
import pandas as pd

from panelglm._design import Design, Floats, Grouping
from panelglm._effects.absorbed_likelihood import AbsorbedLikelihood
from panelglm._effects.ascent import COLLINEAR, Optimum, least_pivot, limited_inverse
from panelglm._effects.coded_intercepts import absorbed_likelihood
from panelglm._effects.conditional import check_varies_within
from panelglm._effects.crossed_counts import bias_of_counts
from panelglm._effects.intercepts import PERFECT, is_perfect, suits_grouped_kernel
from panelglm._effects.projection import Projection, effects_in
from panelglm._effects.rank import rank_of
from panelglm._effects.rescaled import Rescaled, is_rescaled, spread_within
from panelglm._effects.uncertainty import AbsorbedIntercepts
from panelglm._errors import DataError, ModelError, SeparationWarning
from panelglm._estimation.carried import MOST_SEARCHES
from panelglm._estimation.concerned import concerned_beyond_rounding
from panelglm._estimation.data import Data
from panelglm._estimation.effects import Drift, Effects, Found, Frames, Intercepts, Known
from panelglm._estimation.layout import Bases, Layout
from panelglm._estimation.likelihood import Likelihood
from panelglm._estimation.model import Model
from panelglm._estimation.separation import Separation, as_direction
from panelglm._estimation.solve import Collinear, Solution
from panelglm._families.base import Family, Notice, Predictors, pushed
from panelglm._kernels import CONVERGED, STALLED, core
from panelglm._options import Options
from panelglm._parameters import Parameters
from panelglm._rows import ByFit

SUSPECT_ITERATIONS = 15  # each step towards infinity gains a constant share, so it takes more
STEEP = 200.0  # a slope at which the effects alone would take a search's every step to catch up


class Absorbed(Effects):
    name, title, short_title = "absorbed", "fixed effects", "fixed"
    own_intercept = whole_groups = False
    alias_reason = "absorbed by fe() or aliased with earlier columns"

    def check_design(self, family: Family, design: Design, options: Options) -> None:
        if not family.absorbs:
            instead = "strata() or " * (family.conditioning is not None)
            raise ModelError(
                f'fe() absorbs the intercepts of one predictor, but family="{family.name}" has '
                f"several, and its estimates would be badly biased; use {instead}(1 | id)."
            )
        super().check_design(family, design, options)

    def check(self, model: Model) -> None:
        if model.data.singles_out(model.total("informative_groups") == 0):
            raise _nothing_left(model)

    def check_sampled(self, model: Model) -> None:
        raise ModelError(
            "fe() maximises its intercepts out, so it has no posterior; use (1 | id), strata(id), "
            "or factor(id) for an intercept with a prior at each level."
        )

    def stacked_rows(self, family: Family, design: Design) -> int:
        coded = design.has_codes and family.dispersed and not family.linear
        return 0 if design.slopes or coded else super().stacked_rows(family, design)

    def stacks_scores(self, family: Family, design: Design, clusters: tuple[Grouping, ...]) -> bool:
        within = clusters and all(design.absorbed[0].lies_within(own) for own in clusters)
        return len(design.absorbed) == 1 and bool(within or not design.has_codes)

    def sets_aside_separated(self, family: Family) -> bool:
        return True

    def likelihood(self, family: Family, design: Design) -> type[Likelihood]:
        if design.has_codes:
            return absorbed_likelihood  # type: ignore[return-value]
        return Rescaled if is_rescaled(family) else AbsorbedLikelihood

    def layout(
        self, family: Family, data: Data, parameters: Parameters, bases: Bases, scale: float
    ) -> Layout:
        if is_rescaled(family):
            scale = spread_within(data)
        return super().layout(family, data, parameters, bases, scale)

    def search(self, model: Model) -> Found:
        design, in_memory = model.design, isinstance(model.bound, AbsorbedLikelihood)
        whole = in_memory and model.likelihood.joint
        grouped = suits_grouped_kernel(model.family, design)
        if whole and not grouped and (found := self._with_dummies(model)) is not None:
            return found
        # Two passes over the caller's columns cost less than regrouping them once.
        if whole and (not grouped or (model.family.linear and model.settings.large)):
            return self._ascend(model)
        objective, subsample = model.objective(), model.settings.large and grouped
        start = self.neutral(model) if model.guess is None else model.guess
        on_edge = model.family.link.unbounded and not model.family.shaped and whole
        brief = {"most": SUSPECT_ITERATIONS} if on_edge else {}
        solution = model.solve(
            objective, start, screen=model.to_screen, subsample=subsample, **brief
        )
        check_varies_within(model, solution)
        if on_edge and model.data.singles_out(solution.iterations >= SUSPECT_ITERATIONS):
            return self._ascend(model)  # which finds the very rows that are separated
        if not (in_memory or grouped or model.family.linear):  # slopes may have separated rows
            model = model.with_likelihood("at_maximum", solution.params)
            objective = model.objective()
        notices = () if grouped else _notices(model, solution)
        return Found(model, objective, solution, model.total("rank"), notices)

    def _with_dummies(self, model: Model) -> Found | None:
        """The grouped kernel is quicker if the other factors are tiny, and nothing that follows
        needs the effects. None if it is not, or meets aliasing or separation.
        """
        family, likelihood = model.family, model.likelihood
        later = family.dispersed or family.shaped or family.biased_by_intercepts
        plain = model.options.vcov == "model" and model.layout.aliased is None
        if later or family.rugged or not plain:
            return None
        if (objective := likelihood.with_dummies()) is None:
            return None
        try:
            solution = model.solve(objective, np.zeros(objective.size), screen=objective.size)
            check_varies_within(model, solution)
        except Collinear:
            return None
        if solution.status != CONVERGED or 2 * solution.iterations > SUSPECT_ITERATIONS:
            return None
        # Levels that no group links to the rest leave a small pivot; a lone one, only rounding.
        squares = solution.information.diagonal()
        if not (solution.least_pivot > COLLINEAR and squares.min() > 1e-10 * squares.max()):
            return None
        size = model.layout.size
        params, inverse = solution.params[:size].copy(), solution.inverse[:size, :size].copy()
        own = solution._replace(params=params, inverse=inverse, information=core.invert(inverse))
        rank = likelihood.dummies_found(objective.size - size)
        return Found(model, _lazy(model), own, rank)

    def _ascend(self, model: Model) -> Found:
        likelihood: AbsorbedLikelihood = model.likelihood
        optimum = likelihood.climb(model.unit, model.to_screen)
        information, params = optimum.information, optimum.point.params
        inverse = limited_inverse(information, optimum.flat)
        pivot = least_pivot(information, inverse)
        found = optimum.status, optimum.iterations, pivot, params, optimum.value
        solution = Solution(*found, information, inverse)
        notices = _notices(model, solution)
        objective = likelihood.objective(model.settings) if not likelihood.grouped else _lazy(model)
        separation = _separation(model, optimum, inverse)
        return Found(model, objective, solution, likelihood.rank(), notices, separation=separation)

    def method(self, model: Model) -> str:
        return f"{super().method(model)}, intercepts absorbed"

    def bias_left(self, model: Model, solution: Solution) -> Floats | None:
        family, design = model.family, model.design
        if not (family.counts and family.link.multiplicative) or family.rows_to_correct:
            return None
        if not ((len(design.absorbed) > 1 or design.slopes) and model.layout.coefficients):
            return None
        return model.total("apply", bias_of_counts, solution.params)

    def many_intercepts(self, model: Model) -> tuple[str, ByFit]:
        counts = [grouping.count for grouping in model.design.absorbed]
        k = counts.index(max(counts))
        return model.design.absorbed[k].name, model.data.group_count(k)

    def add(self, at: Predictors, design: Design, known: Known) -> Predictors:
        for grouping in design.absorbed:
            if (unseen := int((grouping.codes < 0).sum())) > 0:
                raise DataError(
                    f"{unseen} rows have a level of {grouping.name!r} that the fit has not seen, "
                    "so it has no intercept for them; drop those rows, or use "
                    f"(1 | {grouping.name})."
                )
        effects, first = known.estimated(), design.absorbed[0].name
        eta = at.eta + effects_in(design, effects)
        if known.drift is not None and effects[first].shape[1] > 1 + len(
            design.slope_columns(first)
        ):
            drift = known.drift()
            moves = effects_in(design, effects, 1) + (0.0 if drift is None else drift.eta)
            eta = np.where(is_perfect(eta), eta, pushed(eta, moves, PERFECT))
        return at._replace(eta=eta)

    def null_effects(self, model: Model, values: Floats | None) -> dict[str, Floats]:
        """Random effects, less those that fit their sum. Separated rows link their levels too."""
        design, likelihood = model.design, model.likelihood
        projection = Projection(design, model.options.threads)
        if values is None and rank_of(projection, None)[0] == _most_rank(design):
            return {}
        rng, start = np.random.default_rng(0), {}
        for grouping in design.absorbed:
            spreads = [
                1.0,
                *(np.ptp(z) or np.abs(z[0]) or 1.0 for z in design.slope_columns(grouping.name)),
            ]
            start[grouping.name] = rng.normal(size=(grouping.count, len(spreads))) / spreads
        columns = [effects_in(design, start)]
        [fitted] = projection.fit(columns, _presence(model.rows.weights))
        null = {name: own - fitted[name] for name, own in start.items()}
        if values is None:
            return null
        [offsetting] = projection.fit([values], _presence(likelihood.informative_weights()))
        return {name: own + offsetting[name] for name, own in null.items()}

    def limiting(self, family: Family, at: Predictors, drift: Drift, link: bool) -> Predictors:
        """The effects move along with separated slopes, so `add` has followed the path."""
        return at._replace(eta=_with_infinities(family, at.eta))

    def intercepts(self, solved: Callable[[], tuple[Model, Solution]]) -> Intercepts:
        model, solution = solved()
        return AbsorbedIntercepts(model.likelihood, solution.params, model.layout.scale)

    def fixef(self, family: Family, frames: Frames) -> dict[str, pd.Series]:
        found = {}
        for frame in frames().values():
            values = frame.to_numpy().T
            labels = list(dict.fromkeys(frame.columns))  # they recur for a path of separation
            for k, label in enumerate(labels):
                own = values[k]
                if len(values) > len(labels):
                    own = pushed(own, values[len(labels) + k], np.inf)
                found[label] = pd.Series(_with_infinities(family, own), frame.index, name=label)
        return found

    def removed(self, family: Family, groups: Mapping[str, int]) -> tuple[str, str] | None:
        refusal = (
            "Outside linear models, fits that absorb different factors with fe() have no valid "
            "likelihood ratio; use pg.hausman(), or a random intercept."
        )
        return None if family.linear else (f", absorbing {', '.join(sorted(groups))}", refusal)


def _with_infinities(family: Family, eta: Floats) -> Floats:
    return np.where(is_perfect(eta) & family.link.unbounded, np.copysign(np.inf, eta), eta)


def _names(model: Model) -> str:
    return " and ".join(repr(grouping.name) for grouping in model.design.absorbed)


def _nothing_left(model: Model) -> DataError:
    return DataError(
        f"No level of {_names(model)} is informative: their intercepts predict "
        f"{model.outcome.target.name!r} perfectly. Use a pooled model, or other groups."
    )


def _presence(weights: Floats | None) -> Floats | None:
    return None if weights is None else (weights > 0).astype(float)


def _most_rank(design: Design) -> int:
    """That of connected factors, which share only a constant."""
    sizes = [own.count * (1 + len(design.slope_columns(own.name))) for own in design.absorbed]
    return sum(sizes) - len(sizes) + 1


def _lazy(model: Model) -> core.Objective:
    """An objective that is seldom needed, and whose rows would be costly to regroup."""
    made: list[core.Objective] = []

    def evaluate(params: Floats, order: int) -> tuple[float, Floats, Floats]:
        if not made:
            made.append(model.fork().objective())
        return made[0].evaluate(params, order)

    return core.Callback(evaluate, model.layout.size)


def _has_rows_left(likelihood: AbsorbedLikelihood) -> bool:
    return likelihood.weights is None or bool(likelihood.weights.any())


def _notices(model: Model, solution: Solution) -> tuple[Notice, ...]:
    """Raises unless the search has left an estimate."""
    notices = list[Notice]()
    if separated := model.total("separated_rows"):
        if not model.total("apply", _has_rows_left):
            raise _nothing_left(model)
        notices.append(
            SeparationWarning(
                f"Separation: the effects of {_names(model)} together predict {separated:,} rows "
                "perfectly, so some effects are infinite. The coefficients are their limits, as if "
                "those rows were left out."
            )
        )
    perfect = model.family.has_classes and solution.value > -1e-3 * model.unit
    if solution.status == STALLED and model.family.link.unbounded and not perfect:
        raise ModelError(
            f"The effects of {_names(model)} did not settle in {solution.iterations} steps, so the "
            "coefficients would be unreliable. Merge or drop levels that few rows link to the "
            "rest, absorb fewer factors, or use another link."
        )
    if model.total("rank_is_bound"):
        notices.append(
            f"The levels of {_names(model)} are too thinly linked to count those that are "
            "identified, so df_resid is a lower bound."
        )
    return tuple(notices)


def _separation(model: Model, optimum: Optimum, inverse: Floats) -> Separation | None:
    """By regressors: coefficients on which only the separated rows depend are infinite.

    None after a long search, which may have followed a shape to its boundary.
    """
    if model.family.bounded_parameters and optimum.iterations >= SUSPECT_ITERATIONS:
        return None
    if optimum.flat is None or optimum.path is None:
        brief = optimum.iterations < SUSPECT_ITERATIONS
        sure = optimum.status == CONVERGED and (brief or optimum.decided)
        none = np.zeros(len(model.layout.transform), bool), inverse[:, :0], np.zeros(0)
        return Separation(None, inverse, *none) if sure and inverse.diagonal().all() else None
    transform, information = model.layout.transform, optimum.information
    flat = np.linalg.qr(optimum.flat)[0]
    concerned, flat = concerned_beyond_rounding(transform, flat, 1e-9, information, model.unit)
    distances = optimum.path.params @ flat
    direction = as_direction(concerned, transform @ (flat @ distances))
    found = Separation(direction, inverse, np.zeros_like(concerned), flat, distances)
    found = found._replace(bounds=partial(model.likelihood.bounds, optimum))
    # A joint search for each coefficient is surer, but costs a fit, and may find another maximum.
    unsuited = model.settings.large or concerned.sum() > MOST_SEARCHES or model.family.rugged
    if unsuited and np.abs(optimum.point.params).max() < STEEP:
        return found
    return found._replace(shortfall=partial(model.likelihood.shortfall, optimum, flat))
