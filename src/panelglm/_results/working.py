"""The working correlation of estimating equations, and their criterion."""

import pandas as pd

from panelglm._effects.correlations import CORRELATIONS, MOST_SHOWN
from panelglm._errors import ModelError
from panelglm._estimation.effects import Working
from panelglm._results.fitted import Fitted, remembered


@remembered
def working(fitted: Fitted) -> Working | None:
    if fitted.effects.has_likelihood:
        return None
    return fitted.effects.working(*fitted.solved("The working correlation"))


def qic(fitted: Fitted) -> float | None:
    found = working(fitted)
    return None if found is None else found.qic


def correlation(fitted: Fitted) -> pd.DataFrame | None:
    if (found := working(fitted)) is None:
        return None
    if len(found.waves) > MOST_SHOWN:
        raise ModelError(
            f"The correlation has {len(found.waves):,} waves, and a frame may have {MOST_SHOWN:,}; "
            "summary() gives its parameter."
        )
    matrix = CORRELATIONS[found.structure].by_wave(found.parameters, found.steps)
    return pd.DataFrame(matrix, found.waves, found.waves)
