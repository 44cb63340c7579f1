"""A fit of weighted pairs is refused if another reading of its weights gives other slopes."""

from functools import partial

import numpy as np
from scipy.special import ndtri

from panelglm._design import Floats
from panelglm._effects.ascent import limited_inverse
from panelglm._effects.conditioned import unit_of
from panelglm._effects.dropout import Dropout
from panelglm._effects.pairs import Reading
from panelglm._effects.readings import from_others
from panelglm._effects.weight_ties import Tie
from panelglm._errors import ModelError
from panelglm._estimation.data import add_each
from panelglm._estimation.effects import Found

MOST_BIAS = 0.5  # standard errors
LIKELY, CERTAIN = 0.05, 1e-4  # that chance alone gives such a change, in any param


def _differences(found: Found, reading: Reading) -> tuple[Floats, ...]:
    """In standard errors: the step to that reading; what chance does not explain of it, at each of
    the two levels; and how far a tie of unit variance could move the params.
    """
    model, errors = found.model, found.model.settings.pairs
    left, gradient, information = model.total(
        "both_gradients", errors.params, reading, merge=add_each
    )
    inverse = limited_inverse(information, found.separation and found.separation.flat)
    variances, of_changes, reach = model.total("doubts", errors, reading, inverse)
    change, sds = np.abs(inverse @ gradient - errors.inverse @ left), np.sqrt(variances) + 1e-300
    by_chance = -ndtri(np.array([[LIKELY], [CERTAIN]]) / (2 * len(change))) * np.sqrt(of_changes)
    return change / sds, *(change - by_chance) / sds, reach / sds


def check_readings(found: Found, tie: Tie, dropout: Dropout) -> None:
    unit = unit_of(found.model.design).name
    for rival in dropout.rivals(tie):
        change, likely, *_ = _differences(found, rival)
        if ((change > MOST_BIAS) & (likely > 0)).any():
            raise ModelError(
                f"The sampling weights within the levels of {unit!r} rise or follow other rows' "
                "outcomes, as those that make up for dropout do. The slopes here depend on "
                "whether units left for good. Name the waves in panel=, as numbers or dates. If "
                "units left, keep those that start at the first and have no gap; or fit those that "
                "stayed to the end, each with its last weight in all its rows. If not, give each "
                "unit one weight."
            )
    if not tie.unfitted:
        return
    _, likely, certain, reach = _differences(found, partial(from_others, tie.centre))
    reach *= np.sqrt(tie.unfitted)
    # Beyond the tie's reach it is the heavy units' slopes that differ, as weights are meant for.
    if ((likely > MOST_BIAS) & (certain < reach) & (reach > MOST_BIAS)).any():
        raise ModelError(
            f"The sampling weights vary within the levels of {unit!r}, and go with the outcome and "
            "the predictors together. The slopes here depend on how much of a row's weight is its "
            "unit's, which the data do not tell. Give each unit one weight, such as its "
            "longitudinal one; bias_correction=False gives the biased estimates."
        )
