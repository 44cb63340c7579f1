"""A finished run, and what is worked out draw by draw: group effects and predictions."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from panelglm._bayes.chains import ChainSettings
from panelglm._design import Design, Floats, Ints
from panelglm._errors import ModelError
from panelglm._estimation.effects import Known
from panelglm._results.fitted import Specification
from panelglm._results.predict import predictors_at

MOST_KEPT = 10**8  # numbers held for quantiles of effects or predictions
FEWEST_KEPT = 200  # draws


@dataclass(frozen=True)
class Run:
    specification: Specification
    method: str
    settings: ChainSettings
    seed: int  # for the group effects
    params_drawn: Floats  # of every chain, by the solver's params
    statistics: dict[str, Any]

    def kept(self, each: int) -> Ints:
        """Every draw, or as many, evenly spaced, as memory allows at `each` numbers a draw."""
        total, room = len(self.params_drawn), MOST_KEPT // max(each, 1)
        if room < min(total, FEWEST_KEPT):
            raise ModelError(
                f"Quantiles of {each:,} values are past the limit of {MOST_KEPT // FEWEST_KEPT:,}; "
                "ask for means, or for fewer rows at a time."
            )
        return np.linspace(0, total - 1, min(total, room)).round().astype(np.intp)

    def effects(self, draws: Ints) -> Iterator[dict[str, Floats]]:
        """For each of these draws, each factor's effects given it: the same at every call."""
        seeded = ((self.params_drawn[k], np.random.default_rng([self.seed, k])) for k in draws)
        model = self.specification.model()
        return model.likelihood.draw_effects(seeded, model.settings)

    def predictions(self, design: Design, type: str, effects: str, draws: Ints) -> Iterator[Floats]:
        """For each of these draws, levels by rows."""
        own = self.specification
        assert own.held is not None
        known = effects == "estimated" and any((t.group.codes >= 0).any() for t in design.random)
        drawn = self.effects(draws) if known else iter(())
        for values in own.held.layout.values(self.params_drawn[draws]):
            given = next(drawn) if known else {}
            at = predictors_at(
                own, design, values, Known(own.parameters.roots(values), given.copy, effects)
            )
            if type == "response":
                yield own.effects.expected(own.family, design, at)
            else:
                yield own.family.with_base(at.eta)
