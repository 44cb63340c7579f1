"""A finished run, and what is worked out draw by draw: group effects and predictions."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from panelglm._bayes.chains import Settings
from panelglm._bayes.likelihood import is_rugged
from panelglm._design import Design, Floats, Ints
from panelglm._errors import ModelError
from panelglm._formula import Recipe
from panelglm._kernels import CONVERGED, core
from panelglm._models.estimate import Estimates
from panelglm._models.model import Model
from panelglm._models.quadrature import hermite_rule
from panelglm._models.random import Random
from panelglm._models.solve import Solution
from panelglm._results.means import predictors
from panelglm._results.predict import expected_outcome
from panelglm._results.state import Rows, State

MOST_KEPT = 10**8  # numbers held for quantiles of effects or predictions
FEWEST_KEPT = 200  # draws
TAILS = 4.0  # degrees of freedom of the proposals for a group's effects


@dataclass
class Run:
    model: Model
    recipe: Recipe
    method: str
    settings: Settings
    seed: int  # for the group effects
    thetas: Floats  # the draws of every chain, by the solver's parameters
    statistics: dict[str, Any]

    @cached_property
    def state(self) -> State:
        """What a fit's predictions and tables read, at the posterior mean. It has no covariance."""
        model, theta, none = self.model, self.thetas.mean(axis=0), np.empty((0, 0))
        estimates = Estimates(
            kind=model.kind,
            method=self.method,
            names=model.layout.names,
            parameters=model.transform() @ theta,
            covariance=none,
            aliased=model.layout.aliased,
            direction=None,
            loglik=math.nan,
            count=len(theta),
            nobs=model.outcome.nobs,
            df_resid=model.outcome.nobs - len(theta),
            dispersion=None,
            converged=True,
            iterations=0,
            covariances=tuple(model.covariances) if isinstance(model, Random) else (),
            notes=(),
        )
        rows = Rows(None, model, Solution(CONVERGED, 0, 1.0, theta, math.nan, none, none))
        return State(model.family, model.options, self.recipe, estimates, rows)

    def kept(self, each: int) -> Ints:
        """Every draw, or as many, evenly spaced, as memory allows at `each` numbers a draw."""
        total, room = len(self.thetas), MOST_KEPT // max(each, 1)
        if room < min(total, FEWEST_KEPT):
            raise ModelError(
                f"Quantiles of {each:,} values are past the limit of {MOST_KEPT // FEWEST_KEPT:,}; "
                "ask for means, or for fewer rows at a time."
            )
        return np.linspace(0, total - 1, min(total, room)).round().astype(np.intp)

    def effects(self, draws: Ints) -> Iterator[Floats]:
        """For each of these draws, the groups' effects given it: the same at every call."""
        model = self.state.rows().model
        assert isinstance(model, Random)
        covariance, d, groups = model.covariances[0], model.dimensions, len(model.modes)
        kernel = core.EffectDraws(
            model.bundles(), model.modes, covariance.cells, *hermite_rule(1, d)[::2]
        )
        kernel.remember, mapping = False, model.mapping()
        # The normal approximation is exact in a linear model. Elsewhere the pull of the start
        # shrinks by a fixed share at each step, which is less where there can be two modes.
        steps = (8 + 4 * d) * (4 if is_rugged(model.family) else 1)
        shape = (1 if model.family.linear else steps, groups)
        for draw in draws:
            generator, theta = np.random.default_rng([self.seed, draw]), self.thetas[draw]
            z = generator.standard_normal((*shape, d))
            if model.family.linear:
                log_density = -0.5 * (z**2).sum(axis=-1)
            else:
                z /= np.sqrt(generator.chisquare(TAILS, shape) / TAILS)[..., None]
                log_density = -0.5 * (TAILS + d) * np.log1p((z**2).sum(axis=-1) / TAILS)
            proposals = np.dstack([z, log_density, -generator.standard_exponential(shape)])
            u = kernel.draw(theta if mapping is None else mapping @ theta, proposals)
            yield u @ covariance.root(theta[model.layout.size :]).T

    def predictions(self, design: Design, type: str, effects: str, draws: Ints) -> Iterator[Floats]:
        """For each of these draws, levels by rows."""
        fitted, model = self.state, self.model
        state = State(fitted.family, fitted.options, self.recipe, fitted.estimates, fitted.live)
        known = effects == "estimated" and any((t.group.codes >= 0).any() for t in design.random)
        drawn, transform = self.effects(draws), model.transform()
        for draw in draws:
            if known:
                state.effects = {design.random[0].group.name: pd.DataFrame(next(drawn))}
            at = predictors(state, design, transform @ self.thetas[draw], effects)
            if type == "response":
                yield expected_outcome(state, design, at)
            elif model.family.kind == "multinomial":
                yield np.insert(at.eta, model.outcome.base, 0.0, axis=0)
            else:
                yield at.eta
