"""The result of a fit. It holds the numbers, and leaves each job to the module for it."""

import math
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd

from panelglm._errors import ModelError
from panelglm._formula import update_formula
from panelglm._options import Options
from panelglm._results import coefficients, null, residuals
from panelglm._results.state import Sample, State, fit_state


class Results:
    """The estimates and residuals. `Fit` adds inference, reports and the rest."""

    def __init__(self, state: State) -> None:
        self._state = state

    @property
    def formula(self) -> str:
        """The formula, with any dot written out."""
        return self._state.recipe.formula

    @property
    def family(self) -> str:
        return self._state.family.name

    @property
    def link(self) -> str:
        return self._state.family.link

    @property
    def method(self) -> str:
        """How the model was estimated, with any approximation named."""
        return self._state.estimates.method

    def _by_term(self, values: np.ndarray) -> pd.Series:
        return pd.Series(values, coefficients.term_index(self._state.estimates.names), copy=False)

    @cached_property
    def coef(self) -> pd.Series:
        """The coefficients: NaN where a column is aliased, infinite under separation."""
        return self._by_term(coefficients.coefficients(self._state.estimates))

    @cached_property
    def se(self) -> pd.Series:
        """Their standard errors."""
        return self._by_term(coefficients.standard_errors(self._state.estimates))

    @cached_property
    def vcov(self) -> pd.DataFrame:
        """Their covariance."""
        index = self.coef.index
        return pd.DataFrame(coefficients.covariance(self._state.estimates), index, index)

    @property
    def loglik(self) -> float:
        """The log-likelihood, with every constant; NaN for the quasi families."""
        return self._state.estimates.loglik

    @property
    def aic(self) -> float:
        return 2 * self._state.estimates.count - 2 * self.loglik

    @property
    def bic(self) -> float:
        return math.log(self.nobs) * self._state.estimates.count - 2 * self.loglik

    @property
    def nobs(self) -> int:
        """The complete rows of positive weight, informative or not."""
        return self._state.estimates.nobs

    @property
    def df_resid(self) -> int:
        return self._state.estimates.df_resid

    @property
    def converged(self) -> bool:
        return self._state.estimates.converged

    @property
    def iterations(self) -> int:
        return self._state.estimates.iterations

    @property
    def dispersion(self) -> float | None:
        """The residual variance or Pearson dispersion; 1 for binomial and Poisson GLMs."""
        dispersion = self._state.estimates.dispersion
        return 1.0 if dispersion is None and self._state.family.kind == "glm" else dispersion

    @property
    def theta(self) -> float | None:
        """The negative binomial's size: the variance is mu + mu^2 / theta."""
        estimates = self._state.estimates
        if not self._state.family.has_theta:
            return None
        k = len(estimates.names)
        if estimates.direction is not None and estimates.direction[k]:
            return math.inf if estimates.direction[k] > 0 else 0.0
        return math.exp(estimates.parameters[k])

    @property
    def theta_se(self) -> float | None:
        theta, k = self.theta, len(self._state.estimates.names)
        if theta is None:
            return None
        inside = 0 < theta < math.inf
        return theta * math.sqrt(self._state.estimates.covariance[k, k]) if inside else math.nan

    @cached_property
    def _null(self) -> null.Null:
        return null.fit_null(self._state)

    @cached_property
    def deviance(self) -> float:
        """As in R for GLMs; -2 `loglik` for other models."""
        return null.deviance(self._state)

    @cached_property
    def null_deviance(self) -> float:
        """The deviance without the slopes, but with intercepts, offsets and effects."""
        return null.null_deviance(self._state, self._null)

    @cached_property
    def df_null(self) -> int:
        return self._null.estimates.df_resid

    @property
    def r2(self) -> float | None:
        """For linear fits. With fe() it is the within R-squared."""
        if not (self._state.family.linear and null.is_glm(self._state)):
            return None
        return 1 - self.deviance / self.null_deviance if self.null_deviance else math.nan

    @property
    def adj_r2(self) -> float | None:
        if self.r2 is None:
            return None
        return 1 - (1 - self.r2) * self.df_null / self.df_resid if self.df_resid else math.nan

    @property
    def re_cov(self) -> dict[str, pd.DataFrame]:
        """By grouping factor, the covariance of its random effects."""
        variances = self._state.variance_parameters(self._state.estimates.parameters)
        return {
            c.group: pd.DataFrame(c.matrix(variances), list(c.labels), list(c.labels))
            for c in self._state.estimates.covariances
        }

    @property
    def sample(self) -> Sample:
        """The rows used, and the counts of missing rows, groups and uninformative groups."""
        return self._state.sample

    @cached_property
    def _tests(self) -> pd.DataFrame:
        return null.slope_tests(self._state, self._null)

    def tests(self) -> pd.DataFrame:
        """All slopes against none: likelihood ratio, Wald and score tests.

        Where the likelihood ratio is not valid (robust covariances, REML, bias correction,
        ordinal strata), there is only the Wald row.
        """
        return self._tests.copy()

    def residuals(self, type: str = "deviance") -> Any:
        """Deviance, Pearson or response residuals of the rows used, given the estimated effects."""
        return residuals.residuals(self._state, type)

    def ranef(self) -> dict[str, pd.DataFrame]:
        """By grouping factor, the conditional modes: a row a group and a column a term."""
        if self._state.estimates.kind != "random":
            raise ModelError("ranef() needs a random term such as (1 | id); for fe(), use fixef().")
        return {name: frame.copy() for name, frame in self._state.effects.items()}

    def fixef(self) -> dict[str, pd.Series]:
        """By absorbed factor, the intercepts; infinite for a level that is predicted perfectly."""
        if self._state.estimates.kind != "absorbed":
            raise ModelError("fixef() needs a term such as fe(id); the coefficients are in coef.")
        limit = np.inf if self._state.family.link == "identity" else 1e20
        intercepts = {name: frame[name] for name, frame in self._state.effects.items()}
        return {
            name: s.where(s.abs() < limit, np.copysign(np.inf, s)) for name, s in intercepts.items()
        }

    def update(self, formula: str | None = None, **options: Any) -> Self:
        """Fit again on the original data, with R's changes to the formula, or other options.

        Examples
        --------
        >>> import panelglm as pg
        >>> fit = pg.fit("union ~ wage", pg.dataset("males"), "binomial")
        >>> fit.update(". ~ . + exper", link="probit").formula
        'union ~ wage + exper'
        """
        state = self._state
        data = options.pop("data") if "data" in options else state.rows("update()").data
        family, kept = options.pop("family", self.family), state.options
        if family != self.family:
            kept = kept._replace(link=None, variance=None)
        unknown = [name for name in options if name not in Options._fields]
        if unknown:
            raise ModelError(
                f"{unknown[0]}= is not an option of fit(): {', '.join(Options._fields)}."
            )
        changed = self.formula if formula is None else update_formula(self.formula, formula)
        return type(self)(fit_state(changed, data, family, kept._replace(**options)))
