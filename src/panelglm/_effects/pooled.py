"""Independent rows."""

import numpy as np

from panelglm._design import Design, Floats, Grouping
from panelglm._errors import ModelError
from panelglm._estimation.coded import CodedLikelihood
from panelglm._estimation.effects import Effects, Found
from panelglm._estimation.finish import SHORT_PANEL
from panelglm._estimation.likelihood import Likelihood, Settings
from panelglm._estimation.model import Model
from panelglm._estimation.second_starts import higher_start
from panelglm._estimation.shapes import shaped_start
from panelglm._estimation.starts import (
    mean_deviance,
    pooled_start,
    regression_start,
    rough_estimates,
    without_slopes,
)
from panelglm._families.base import Family
from panelglm._kernels import INVALID, core


class PooledLikelihood(Likelihood):
    def objective(self, settings: Settings) -> core.Objective:
        source = self.source()
        return self.assemble(lambda: core.PooledSum(source, self.rows.starts))

    def scores(self, params: Floats, settings: Settings) -> tuple[Floats, Grouping | None]:
        kernel = core.PooledSum(self.source(), self.rows.starts)
        return self.unit_scores(kernel, params, len(self.y)), None


class Pooled(Effects):
    name = title = short_title = "pooled"
    has_leverages, has_unit_effects, takes_firth = True, False, True

    def likelihood(self, family: Family, design: Design) -> type[Likelihood]:
        return CodedLikelihood if design.has_codes else PooledLikelihood

    def neutral(self, model: Model) -> Floats:
        return without_slopes(model) / model.layout.scale

    def search(self, model: Model) -> Found:
        start: Floats

        def checked_start() -> Floats:
            nonlocal start
            start = pooled_start(model)[0]
            return start

        if model.family.starts_with_shape:
            (model, start), screen, restart = shaped_start(model, self), 0, None
        else:  # a large fit begins on a subsample too, and needs a better start only if that fails
            (start, screen), restart = pooled_start(model, not model.settings.large), checked_start
        objective = model.objective()
        solution = model.solve(objective, start, screen=screen, restart=restart)
        # Under a link with a bounded range, an offset can put the first start outside it.
        if model.family.has_deviance and model.data.singles_out(solution.status == INVALID):
            solution = model.solve(objective, regression_start(model), screen=screen)
        if (higher := higher_start(model, start, solution, objective)) is not None:
            solution = model.solve(objective, higher, screen=0, subsample=False)
        return Found(model, objective, solution)

    def sampling_start(self, model: Model) -> tuple[Model, Floats]:
        if model.family.starts_with_shape:
            return shaped_start(model, self)
        plain = model.but(family=model.family.with_dispersion(False))
        params = rough_estimates(plain)
        if not model.family.dispersed:
            return model, params
        dispersion, exact = mean_deviance(plain, params)
        if exact and model.outcome.nobs > len(params):
            raise ModelError(
                f"The terms fit {model.outcome.target.name!r} exactly, so its dispersion has no "
                "posterior; drop the term that repeats the response."
            )
        return model, np.append(params, np.log(plain.unit * 1e6 if exact else dispersion))

    def many_intercepts(self, model: Model) -> tuple[str, int] | None:
        main = model.design.main
        if len(main.names) < SHORT_PANEL:
            return None
        name, span = max(main.terms.items(), key=lambda term: len(term[1]))
        return (name, len(span)) if len(span) >= SHORT_PANEL else None


POOLED = Pooled()
