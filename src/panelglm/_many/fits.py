"""The result of many fits."""

from collections.abc import Callable, Hashable, Iterator
from functools import cached_property

import numpy as np
import pandas as pd

from panelglm._batch.records import CONVERGED, LOGLIK, NOBS, Records
from panelglm._design import Floats
from panelglm._errors import DataError, ModelError, PanelGLMError, RowError, warn
from panelglm._fit import Fit
from panelglm._results.coefficients import term_index
from panelglm._results.distributions import critical_value, two_sided_tail
from panelglm._results.fitted import Fitted


class UnknownFitError(PanelGLMError, KeyError):
    """No fit has that key."""


class Fits:
    """Many fits of one model: a row of numbers each, and any one in full as ``fits[key]``.

    A fit that failed has NaN for its numbers, and its reason in `error`.

    Examples
    --------
    >>> import panelglm as pg
    >>> fits = pg.fit_many("union ~ wage", pg.dataset("males"), "binomial", by="year")
    >>> fits.coef.shape, fits.failed, fits[1980].nobs
    ((8, 2), 0, 545)
    """

    def __init__(self, keys: pd.Index, table: Records, reopen: Callable[[int], Fitted]) -> None:
        self._keys, self._table, self._reopen = keys, table, reopen

    def _frame(self, values: Floats) -> pd.DataFrame:
        return pd.DataFrame(values, self._keys, term_index(self._table.names), copy=True)

    def _fact(self, which: int, name: str, kind: type) -> pd.Series:
        return pd.Series(self._table.facts[:, which].astype(kind), self._keys, name=name)

    @property
    def _statistic(self) -> Floats:
        with np.errstate(divide="ignore", invalid="ignore"):
            return self._table.coef / self._table.se

    def _margin(self, level: float) -> Floats:
        return self._table.se * critical_value(level, self._table.df)

    @cached_property
    def coef(self) -> pd.DataFrame:
        """The coefficients: a row a fit and a column a term."""
        return self._frame(self._table.coef)

    @cached_property
    def se(self) -> pd.DataFrame:
        """Their standard errors."""
        return self._frame(self._table.se)

    @cached_property
    def p_value(self) -> pd.DataFrame:
        """Of two-sided Wald tests."""
        return self._frame(two_sided_tail(self._statistic, self._table.df))

    @cached_property
    def loglik(self) -> pd.Series:
        return self._fact(LOGLIK, "loglik", float)

    @cached_property
    def nobs(self) -> pd.Series:
        """The rows that each fit used; 0 if it failed."""
        return self._fact(NOBS, "nobs", int)

    @cached_property
    def converged(self) -> pd.Series:
        return self._fact(CONVERGED, "converged", bool)

    @cached_property
    def error(self) -> pd.Series:
        """Why each fit failed; None for those that did not."""
        messages = np.full(len(self), None)
        for k in self._table.errors:
            messages[k] = str(self._cause(k))
        return pd.Series(messages, self._keys, object, "error")

    def _cause(self, k: int) -> PanelGLMError:
        """A batch numbers each fit's rows from zero; alone, a fit cites the caller's labels."""
        error = self._table.errors[k]
        if isinstance(error, RowError):
            try:
                self._reopen(k)
            except PanelGLMError as labelled:
                return labelled
        return error

    @property
    def failed(self) -> int:
        """How many fits have an error."""
        return len(self._table.errors)

    def tidy(self, level: float = 0.95, exponentiate: bool = False) -> pd.DataFrame:
        """Wald tests and intervals, indexed by fit and term.

        With `exponentiate` the estimates and intervals are ratios; `se` stays on the link scale.
        """
        if not isinstance(exponentiate, bool | np.bool_ | int):
            raise ModelError(f"exponentiate is True or False, not {type(exponentiate).__name__}.")
        coef, margin = self._table.coef, self._margin(level)
        with np.errstate(over="ignore"):
            estimate, lower, upper = (
                np.exp(x) if exponentiate else x for x in (coef, coef - margin, coef + margin)
            )
        columns = {
            "estimate": estimate,
            "se": self._table.se,
            "statistic": self._statistic,
            "p_value": self.p_value.to_numpy(),
            "lower": lower,
            "upper": upper,
            "df": self._table.df,
        }
        keys = self._keys.repeat(coef.shape[1])
        levels = [keys.get_level_values(k) for k in range(keys.nlevels)]
        terms = term_index(self._table.names).take(np.tile(np.arange(coef.shape[1]), len(self)))
        index = pd.MultiIndex.from_arrays([*levels, terms.rename("term")])
        return pd.DataFrame({name: values.ravel() for name, values in columns.items()}, index)

    def keys(self) -> pd.Index:
        """The fits' labels: levels of `by`, response names, or positions."""
        return self._keys

    def __len__(self) -> int:
        return len(self._keys)

    def __iter__(self) -> Iterator[Hashable]:
        return iter(self._keys)

    def __contains__(self, key: Hashable) -> bool:
        return pd.api.types.is_hashable(key) and key in self._keys

    def __getitem__(self, key: Hashable) -> Fit:
        """That fit, made again in full. One that failed raises its error."""
        k = self._keys.get_loc(key) if key in self else None
        if not isinstance(k, int | np.integer):
            shown = ", ".join(map(repr, self._keys[:5].tolist())) + ", ..." * (len(self) > 5)
            raise UnknownFitError(f"There is no fit {key!r}; the keys are {shown}.")
        if k in self._table.errors:
            error = self._cause(int(k))
            raise type(error)(f"Fit {key!r} failed: {error}")
        fit = Fit(self._reopen(int(k)))
        if self._differs(fit, int(k)):  # the batch only views the caller's columns
            raise DataError(
                f"The data of fit {key!r} is no longer what the batch fitted; fit the batch again, "
                "on a copy if the data is edited in place."
            )
        return fit

    def _differs(self, fit: Fit, k: int) -> bool:
        """A rescaled or shifted column leaves the likelihood alone, but moves a coefficient."""
        facts = self._table.facts[k]
        if fit.nobs != facts[NOBS]:
            return True
        recorded = pd.Series(self._table.coef[k], self._table.names)
        coef, se = fit.coef[np.isfinite(fit.coef)], fit.se
        moved = (coef - recorded[np.isfinite(recorded)]).dropna().abs()
        slack = 0.1 * se[moved.index] + 1e-6 * coef.abs().max()
        exact = se.max() < 1e-9 * coef.abs().max()  # its log-likelihood is all rounding error
        return fit.converged and bool(
            (not exact and abs(fit.loglik - float(facts[LOGLIK])) > 1e-2 + 1e-6 * abs(fit.loglik))
            or (facts[CONVERGED] and (moved > slack).any())
        )

    def __repr__(self) -> str:
        stalled = int((~self.converged).sum()) - self.failed
        return (
            f"{len(self):,} fits: {self.failed:,} failed, {stalled:,} did not converge\n"
            f"{self.coef!r}"
        )

    def _pass_on_warnings(self) -> "Fits":
        """Once for each kind, however many fits gave it."""
        for k, warning in self._table.warnings.values():
            key = self._keys[k : k + 1].tolist()[0]
            warn(type(warning)(f"In fit {key!r}, and perhaps later ones: {warning}"))
        return self
