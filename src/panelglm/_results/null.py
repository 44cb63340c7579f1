"""Deviances, and the comparison with the model that has no slopes."""

from dataclasses import replace

import numpy as np
import pandas as pd

from panelglm._design import NOMINAL, Floats, Parts
from panelglm._errors import ModelError, PanelGLMWarning, collecting_warnings, warn
from panelglm._estimation.model import Model
from panelglm._families.base import Family
from panelglm._kernels import EXPECTED, OBSERVED, core
from panelglm._results.coefficients import redundant, wald_statistic
from panelglm._results.distributions import wald_tail
from panelglm._results.fitted import Fitted, remembered
from panelglm._results.penalised import needs_one_penalty, penalised_gain
from panelglm._results.pipeline import solve
from panelglm._rows import Rows

REFITTED = (
    "REML cannot compare other fixed terms, so the models are refitted by maximum likelihood."
)


def refit(fitted: Fitted, model: Model) -> Fitted:
    """Without warnings, which would repeat the fit's own or concern a model nobody asked for."""
    with collecting_warnings():
        return solve(model, fitted.recipe, fitted.data)


def _without_slopes(parts: Parts) -> Parts:
    return {name: matrix.with_terms(()) for name, matrix in parts.items() if name != NOMINAL}


@remembered
def null_fit(fitted: Fitted) -> Fitted:
    """Intercepts, thresholds, offsets and effects stay."""
    model = fitted.model()
    plain = {"bias_correction": False, "reml": False, "vcov": "model", "cluster": None}
    options = model.options._replace(nominal=None, **plain)  # type: ignore[arg-type]
    return refit(fitted, model.but(data=model.data.derived(_without_slopes), options=options))


def height(fitted: Fitted) -> float:
    """The log-likelihood, up to a constant; with a Pearson dispersion, at a dispersion of one."""
    return fitted.solved()[1].value if fitted.family.profiled else fitted.estimates.loglik


def likelihood_ratio(small: Fitted, large: Fitted) -> float:
    """Its statistic, before any dispersion divides it."""
    if needs_one_penalty(small, large):
        return max(penalised_gain(small, large), 0.0)
    return max(2 * (height(large) - height(small)), 0.0)


def value_scale(fitted: Fitted) -> float:
    """What differences in `height` are divided by."""
    return fitted.estimates.dispersion if fitted.family.profiled else 1.0  # type: ignore[return-value]


@remembered
def deviance(fitted: Fitted) -> float:
    """Against the saturated model for GLMs; otherwise -2 loglik."""
    if not fitted.is_glm:
        return -2 * float(fitted.estimates.loglik)
    return _deviance_at(fitted, fitted.solved()[1].value)


def _saturated(rows: Rows, family: Family, log_shape: float) -> float:
    return float(family.saturated(rows, log_shape).sum())


def _deviance_at(fitted: Fitted, value: float) -> float:
    log_shape = fitted.parameters.log_shape(fitted.estimates.values)
    best = fitted.model().data.over_rows(_saturated, fitted.family, log_shape)
    return max(2 * float(best - value), 0.0)


@remembered
def null_deviance(fitted: Fitted) -> float:
    if not fitted.effects.has_likelihood:
        return np.nan
    if not fitted.is_glm:
        return deviance(null_fit(fitted))
    model, solution = null_fit(fitted).solved()
    if fitted.family.has_theta:  # as glm.nb does, hold it at the full model's
        size = len(solution.params)
        base = np.append(np.zeros(size - 1), fitted.parameters.log_shape(fitted.estimates.values))
        held = core.Mapped(model.evaluated(penalty=None).objective(), np.eye(size)[:, :-1], base)
        solution = model.maximise(held, solution.params[:-1], subsample=False)
    return _deviance_at(fitted, solution.value)


@remembered
def df_null(fitted: Fitted) -> int:
    return null_fit(fitted).estimates.df_resid


def r_squared(fitted: Fitted) -> tuple[float, float] | None:
    """Plain and adjusted, for linear fits."""
    if not fitted.is_least_squares:
        return None
    total, df_resid = null_deviance(fitted), fitted.estimates.df_resid
    plain = 1 - deviance(fitted) / total if total else np.nan
    return plain, 1 - (1 - plain) * df_null(fitted) / df_resid if df_resid else np.nan


def slope_contrasts(fitted: Fitted) -> Floats:
    return np.eye(fitted.parameters.count)[~fitted.parameters.baselines & ~redundant(fitted)]


@remembered
def tests(fitted: Fitted) -> pd.DataFrame:
    contrasts = slope_contrasts(fitted)
    if not len(contrasts):
        raise ModelError("The model has no slopes to test; add a term.")
    statistics = {"wald": wald_statistic(fitted, contrasts)}
    if not likelihood_objection(fitted):
        null = null_fit(fitted)
        gain, score = likelihood_ratio(null, fitted), _score(fitted, null)
        with np.errstate(divide="ignore", invalid="ignore"):
            gain, score = np.divide([gain, score], value_scale(fitted))
        statistics = {"lr": gain, **statistics, "score": score}
    values = np.array(list(statistics.values()))
    p_value = wald_tail(values, fitted.reference, contrasts)
    return pd.DataFrame(
        {"statistic": values, "df": len(contrasts), "p_value": p_value}, [*statistics]
    )


def likelihood_objection(fitted: Fitted, asked: bool = False) -> str | None:
    """Why likelihood ratios do not test the fit's coefficients, as words to follow "not valid".

    Where they are `asked` for by name, a sandwich that was only the default is no objection. Nor
    is REML: a profile is then of its own criterion, and a ratio is of fits by `unrestricted`.
    """
    if not fitted.effects.has_likelihood:
        return f"after {fitted.effects.short_title}, which has no likelihood"
    covariance = fitted.estimates.covariance
    if covariance.is_sandwich and not (asked and covariance.by_default):
        return f"when the covariance is {covariance.describe()}"
    if fitted.restricted and not asked:
        return "under REML"
    corrected = fitted.options.one_step and not fitted.family.has_theta
    return "for bias-corrected estimates" if corrected or not fitted.effects.maximises else None


def falls_back_on_wald(what: str, *fits: Fitted) -> bool:
    """Whether a correction that was only the default leaves a likelihood method no likelihood."""
    if all(fit.effects.maximises for fit in fits) or any(
        fit.options.bias_correction or fit.options.robust for fit in fits
    ):
        return False
    warn(
        PanelGLMWarning(
            f"{what} goes by Wald's statistic: corrected estimates maximise no likelihood."
        )
    )
    return True


def for_margins(fitted: Fitted) -> Fitted:
    """The fit from which averages of the means are taken."""
    return (fitted.effects.corrects_bias and fitted.held and _margins_fit(fitted)) or fitted


@remembered
def _margins_fit(fitted: Fitted) -> Fitted | None:
    model = fitted.effects.for_margins(fitted.model())
    return None if model is None else refit(fitted, model)


def warn_of_default(what: str, *fits: Fitted) -> None:
    """For a method that goes by the likelihood, whatever the default covariance allows for."""
    for own in (fit.estimates.covariance for fit in fits):
        if own.by_default:
            warn(
                PanelGLMWarning(
                    f"{what} uses the likelihood, which ignores that the standard errors are "
                    f"{own.describe()}; wald(), drop1() and confint() allow for that by default."
                )
            )
            return


def allow_likelihood(fitted: Fitted, what: str, instead: str) -> None:
    """Raise unless a likelihood method may be asked of the fit; warn of what it then ignores."""
    if objection := likelihood_objection(fitted, asked=True):
        raise ModelError(f"{what} is not valid {objection}; use {instead}.")
    warn_of_default(what, fitted)


def model_based(fitted: Fitted) -> Fitted:
    """With the model's own covariance in place of a default sandwich."""
    if not fitted.estimates.covariance.by_default:
        return fitted
    model = fitted.model("The model's own covariance")
    return refit(fitted, model.but(options=model.options._replace(vcov="model")))


def unrestricted(fitted: Fitted) -> Fitted:
    """By maximum likelihood, since REML's criteria under other terms are of other contrasts.

    Without its rows, only the fit's log-likelihood is replaced.
    """
    if not fitted.restricted:
        return fitted
    options = fitted.options._replace(reml=False)
    if fitted.held is not None:
        return refit(fitted, fitted.model().but(options=options))
    if (loglik := unrestricted_loglik(fitted)) is None:
        raise ModelError(
            "This REML fit was saved in format 1, without the maximum likelihood that comparing "
            "other fixed terms needs; fit it again."
        )
    return replace(fitted, options=options, estimates=fitted.estimates._replace(loglik=loglik))


@remembered
def unrestricted_loglik(fitted: Fitted) -> float | None:
    """What a REML fit keeps for pg.anova when it gives up its rows."""
    if not fitted.restricted or fitted.held is None:
        return None
    model, solution = fitted.solved()
    gain = fitted.effects.unrestricted_value(model, solution) - solution.value
    return fitted.estimates.loglik + gain


def _score(fitted: Fitted, null: Fitted) -> float:
    model, count, known = fitted.model(), fitted.parameters.count, null.parameters.count
    layout = model.layout
    point = np.concatenate([np.zeros(count), null.estimates.values[known:]])
    point[:count][fitted.parameters.baselines] = null.estimates.values[:known]
    point[count + fitted.family.shaped :] *= null.model().layout.scale / layout.scale
    point -= layout.values(np.zeros(layout.size))
    present = layout.transform.any(axis=1)
    params = np.linalg.solve(layout.transform[present], point[present])
    order = EXPECTED if fitted.is_glm else OBSERVED
    _, gradient, information = model.objective().evaluate(params, order)
    # Variances and shapes are held. Their observed information with the slopes grows with the
    # score itself, until the whole matrix is singular and the statistic has a pole.
    size = layout.coefficients
    return float(gradient[:size] @ core.invert(information[:size, :size].copy()) @ gradient[:size])
