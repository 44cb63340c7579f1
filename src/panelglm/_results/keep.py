"""What a fit works out before it gives up its rows, and what of that a file may hold."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace

import numpy as np

from panelglm._errors import ModelError
from panelglm._results import estimability, limits, null
from panelglm._results.fitted import Fitted
from panelglm._results.group_errors import discreet_curvature, effect_curvature
from panelglm._results.moments import slope_moments
from panelglm._results.new_rows import known_strata
from panelglm._results.residuals import pearson_dispersion, residual_quantiles
from panelglm._results.working import working

FOR_PREDICTION = (
    working,
    estimability.null_vectors,
    estimability.null_effects,
    limits.limits,
    limits.discreet_limits,
    known_strata,
    slope_moments,
)
ALWAYS = (*FOR_PREDICTION, discreet_curvature, effect_curvature, null.unrestricted_loglik)
WITH_NULL_MODEL = (null.deviance, null.null_deviance, null.df_null, null.tests, pearson_dispersion)
EVERYTHING = (*WITH_NULL_MODEL, residual_quantiles)


def without_rows(fitted: Fitted, statistics: tuple = EVERYTHING) -> Fitted:
    return _keeping(fitted, (*ALWAYS, *statistics))


def _keeping(fitted: Fitted, statistics: Iterable[Callable[[Fitted], object]]) -> Fitted:
    for statistic in statistics:
        with suppress(ModelError):  # no slopes to test, or no rows even now
            statistic(fitted)
    return fitted.without_rows()


def for_a_file(fitted: Fitted) -> Fitted:
    """Also without the sums and corners from which a row's continuous values would follow."""
    exact = limits.limits, effect_curvature
    fitted = _keeping(fitted, (own for own in (*ALWAYS, *EVERYTHING) if own not in exact))
    known = fitted.known | {
        "reference": fitted.reference.discreet(),
        "limits": limits.discreet_limits(fitted),
        "effect_curvature": discreet_curvature(fitted),
    }
    if (strata := known_strata(fitted)) is not None:
        known["known_strata"] = strata.discreet(fitted.family)
    if estimability.null_vectors(fitted) and (effects := estimability.null_effects(fitted)):
        known["null_effects_folded"] = True
        known["null_effects"] = {  # of the intercepts; a slope's is no value of a row
            name: np.hstack([estimability.folded(own[:, :1]), own[:, 1:]])
            for name, own in effects.items()
        }
    return replace(fitted, known=known)
