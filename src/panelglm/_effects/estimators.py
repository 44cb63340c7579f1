"""Which estimator fe() stands for."""

import numpy as np

from panelglm._design import Design
from panelglm._effects.absorbed import Absorbed
from panelglm._effects.adjusted import Adjusted, AdjustedScore
from panelglm._effects.conditioned import can_condition, can_stack_trials, unit_of
from panelglm._effects.conditioned_estimators import Conditioned, ConditionedAndCorrected
from panelglm._effects.corrections import Corrected
from panelglm._effects.dynamic import Dynamic, lag_columns
from panelglm._effects.long_dynamic import LongDynamic, has_long_correction
from panelglm._effects.paired import Paired
from panelglm._effects.pairs import can_pair
from panelglm._effects.refined import Refined, Rooted, Stepped
from panelglm._estimation.data import Data
from panelglm._estimation.effects import Effects
from panelglm._estimation.lagged import biases_lags, linking_effects
from panelglm._estimation.solve import some
from panelglm._families.base import Family
from panelglm._options import SAMPLING, Options

ESTIMATORS = (
    Absorbed,
    Conditioned,
    ConditionedAndCorrected,
    Paired,
    Corrected,
    Refined,
    Rooted,
    Adjusted,
    AdjustedScore,
    Dynamic,
    LongDynamic,
)


def _for_lags(family: Family, data: Data) -> Effects | None:
    """Period effects alone leave a lag without bias."""
    design, lagged = data.design, data.design.lagged_response
    assert lagged is not None
    if family.linear and lag_columns(design):
        linked = any(data.usual(linking_effects(data, own) > 0) for own in design.absorbed)
        return Dynamic() if linked else None
    if min(lagged.lags, default=0) <= 0 or design.slopes or not has_long_correction(family):
        return None
    biased = any(data.usual(biases_lags(data, own)) for own in design.absorbed)
    return LongDynamic() if biased else None


class FixedEffects(Absorbed):
    """As the formula gives them. A model takes the estimator that suits its family and rows."""

    def check_design(self, family: Family, design: Design, options: Options) -> None:
        # A saved fit's outline has no rows, and so no lags.
        dynamic = family.linear and (design.lagged_response or not design.rows)
        if family.biased_by_intercepts or family.has_theta or family.rows_to_correct or dynamic:
            options = options._replace(bias_correction=False)
        super().check_design(family, design, options)

    def estimator(self, family: Family, data: Data, options: Options) -> Effects:
        asked = options.bias_correction
        if asked is not None and not asked:
            return Absorbed()
        if data.design.lagged_response and (dynamic := _for_lags(family, data)):
            return dynamic
        if family.linear:
            return Absorbed()
        if family.rows_to_correct:
            return AdjustedScore()
        if family.has_theta:
            return Adjusted()
        if asked:
            return Corrected()
        # The slopes have no such bias under the log and identity links.
        if not (family.biased_by_intercepts and family.link.distribution):
            return Absorbed()
        logit = (
            family.has_likelihood and family.conditioning and family.link is family.conditioning[1]
        )
        if logit and not data.design.slope_columns(unit_of(data.design).name):
            outcome = data.outcome
            if outcome.weight_type is None and not some(outcome.trials != outcome.rows):
                return Conditioned() if data.usual(outcome.fractional == 0) else Stepped()
            if data.usual(data.over_rows(can_condition, merge=all)):
                if np.ndim(data.pending) and not data.over_rows(can_stack_trials):
                    data.singles_out(True)
                    return Absorbed()  # which writes no trials out
                return Conditioned()
            if outcome.weight_type == SAMPLING and data.usual(data.over_rows(can_pair, merge=all)):
                return Paired() if data.singles_out(True) else Absorbed()  # pairs are not stacked
        return Stepped()

    def named(self, name: str) -> Effects:
        return next((kind() for kind in ESTIMATORS if kind.name == name), self)
