"""A fit of weighted pairs is refused if another reading of its weights gives other slopes."""

from functools import partial

import numpy as np
from scipy.special import ndtri

from panelglm._design import Floats
from panelglm._effects.ascent import limited_inverse
from panelglm._effects.conditioned import unit_of
from panelglm._effects.dropout import suspected_dropout
from panelglm._effects.pairs import Reading
from panelglm._effects.readings import from_others
from panelglm._effects.weight_ties import Tie
from panelglm._errors import ModelError
from panelglm._estimation.data import add_each
from panelglm._estimation.effects import Found

MOST_BIAS = 0.5  # standard errors
FALSE_REFUSALS = 1e-4  # heavy tails make them several times as many
FALSE_DROPOUTS = 0.05  # weights that rise steadily mostly make up for it, so less is asked


def _differences(found: Found, reading: Reading, chance: float) -> tuple[Floats, Floats]:
    """In standard errors: how far a step to that reading goes beyond chance, if it is long; and how
    far a tie of unit variance could move the params.
    """
    model, errors = found.model, found.model.settings.pairs
    left, gradient, information = model.total(
        "both_gradients", errors.params, reading, merge=add_each
    )
    inverse = limited_inverse(information, found.separation and found.separation.flat)
    variances, of_changes, reach = model.total("doubts", errors, reading, inverse)
    change, sds = np.abs(inverse @ gradient - errors.inverse @ left), np.sqrt(variances) + 1e-300
    excess = change + ndtri(chance / (2 * len(change))) * np.sqrt(of_changes)
    return excess / sds * (change > MOST_BIAS * sds), reach / sds


def check_readings(found: Found, tie: Tie) -> None:
    unit = unit_of(found.model.design).name
    if tie.shows and (rival := suspected_dropout(partial(found.model.total, "over_trials"))):
        excess = _differences(found, rival, FALSE_DROPOUTS)[0]
        if (excess > 0).any():
            raise ModelError(
                f"The sampling weights within the levels of {unit!r} rise or follow the earlier "
                "outcomes, as those that make up for dropout do. The slopes here depend on "
                "whether units left for good. If they did, name the waves in panel=, and keep "
                "the units that start at the first and have no gap; or fit those that stayed to "
                "the end, each with its last weight in all its rows."
            )
    if not tie.unfitted:
        return
    excess, reach = _differences(found, partial(from_others, tie.centre), FALSE_REFUSALS)
    reach *= np.sqrt(tie.unfitted)
    # Beyond the tie's reach it is the heavy units' slopes that differ, as weights are meant for.
    if ((excess > 0) & (excess < reach) & (reach > MOST_BIAS)).any():
        raise ModelError(
            f"The sampling weights vary within the levels of {unit!r}, and go with the outcome and "
            "the predictors together. The slopes here depend on how much of a row's weight is its "
            "unit's, which the data do not tell. Give each unit one weight, such as its "
            "longitudinal one; bias_correction=False gives the biased estimates."
        )
