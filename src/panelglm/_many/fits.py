"""The result of many fits."""

import os
from collections.abc import Hashable, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from panelglm._batch.kept import Kept
from panelglm._batch.records import CONVERGED, LOGLIK, NOBS, Records
from panelglm._design import Floats
from panelglm._errors import ModelError, PanelGLMError, RowError, choose, warn
from panelglm._fit import Fit
from panelglm._inference import multiplicity
from panelglm._many import inference
from panelglm._many.origins import Origin, edited
from panelglm._many.predictions import crossed, predictions
from panelglm._results.coefficients import wald_columns
from panelglm._results.distributions import critical_value, two_sided_tail
from panelglm._results.fitted import Fitted
from panelglm._results.series import term_index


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

    def __init__(self, keys: pd.Index, table: Records, origin: Origin) -> None:
        self._keys, self._table, self._origin = keys, table, origin

    def _key(self, k: int) -> Any:
        return self._keys[k : k + 1].tolist()[0]

    def _completed(self, kept: Kept, k: int) -> Fitted:
        return self._origin.completed(kept, k, self._key(k))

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
        """The standard errors: a row a fit and a column a term."""
        return self._frame(self._table.se)

    @cached_property
    def p_value(self) -> pd.DataFrame:
        """The p-values of two-sided Wald tests: a row a fit and a column a term."""
        return self._frame(two_sided_tail(self._statistic, self._table.df))

    @cached_property
    def loglik(self) -> pd.Series:
        """Each fit's log-likelihood; NaN if it failed."""
        return self._fact(LOGLIK, "loglik", float)

    @cached_property
    def nobs(self) -> pd.Series:
        """The rows that each fit used; 0 if it failed."""
        return self._fact(NOBS, "nobs", int)

    @cached_property
    def converged(self) -> pd.Series:
        """Whether each fit reached an optimum."""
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
        if isinstance(error, RowError) and self._origin.read is not None:
            try:
                self._origin.read(k).solve()
            except PanelGLMError as labelled:
                return labelled
        return error

    @property
    def failed(self) -> int:
        """How many fits have an error."""
        return len(self._table.errors)

    @cached_property
    def theta(self) -> pd.Series | None:
        """The family's shape, as `Fit.theta`; None if it has none."""
        values = inference.thetas(self._table)
        return None if values is None else pd.Series(values, self._keys, name="theta")

    def tidy(
        self, level: float = 0.95, exponentiate: bool = False, adjust: str | None = None
    ) -> pd.DataFrame:
        """Wald tests and intervals, indexed by fit and term.

        Parameters
        ----------
        exponentiate : bool
            The estimates and intervals are ratios; `se` stays on the link scale.
        adjust : {None, "BH", "holm", "bonferroni"}
            Of each term's p-values, over the fits that have one. "BH" controls the false discovery
            rate and leaves the intervals alone; the others come with Bonferroni's intervals.

        Examples
        --------
        >>> import panelglm as pg
        >>> fits = pg.fit_many("union ~ wage", pg.dataset("males"), "binomial", by="year")
        >>> bool(fits.tidy(adjust="BH").loc[(1980, "wage"), "p_value"] < 0.05)
        True
        """
        if not isinstance(exponentiate, bool | np.bool_ | int):
            raise ModelError(f"exponentiate is True or False, not {type(exponentiate).__name__}.")
        table = self._table
        columns = wald_columns(table.coef, table.se, table.df, level)
        if adjust is not None and choose("adjust", adjust, ("BH", "holm", "bonferroni")) == "BH":
            columns["p_value"] = multiplicity.false_discovery_rates(columns["p_value"])
        else:
            columns = {name: values[..., None] for name, values in columns.items()}
            multiplicity.adjust(columns, adjust, len(self), level)
        with np.errstate(over="ignore"):
            columns |= {
                n: np.exp(columns[n]) for n in ("estimate", "lower", "upper") if exponentiate
            }
        index = crossed(self._keys, term_index(table.names).rename("term"))
        return pd.DataFrame({name: values.ravel() for name, values in columns.items()}, index)

    def wald(self, hypothesis: str | Sequence[str]) -> pd.DataFrame:
        """`Fit.wald`, with a row a fit; NaN in a fit that cannot test the hypothesis.

        Examples
        --------
        >>> import panelglm as pg
        >>> fits = pg.fit_many("wage ~ school + exper", pg.dataset("males"), by="year")
        >>> fits.wald(["school", "exper"]).shape
        (8, 3)
        """
        numbers = inference.wald(self._table, hypothesis)
        return pd.DataFrame(numbers, self._keys, ["statistic", "df", "p_value"])

    def variances(self, level: float = 0.95) -> pd.DataFrame:
        """`Fit.variances` with Wald's limits, indexed by fit and term.

        Examples
        --------
        >>> import panelglm as pg
        >>> fits = pg.fit_many("wage ~ exper + (1 | nr)", pg.dataset("males"), by="ethn")
        >>> list(fits.variances().loc["other"].index)
        ['sd(nr)', 'sd(Residual)']
        """
        if not self._origin.recipe.plan.random:
            raise ModelError(
                "variances() needs a random term such as (1 | id), and this model has none."
            )
        names, numbers = inference.variances(self._table, critical_value(level))
        index = crossed(self._keys, pd.Index(names, name="term"))
        return pd.DataFrame(numbers.reshape(-1, 3), index, ["estimate", "lower", "upper"])

    def predict(self, newdata: Any, type: str = "response", effects: str = "estimated") -> Any:
        """Predictions for each row of `newdata`, with a column a fit.

        If `newdata` has the columns of ``by=``, each row is predicted by its own group's fit, and
        the result is that of one fit. A fit that failed gives NaN.

        Parameters
        ----------
        type : {"response", "link"}
            The expected outcome, or the linear predictor.
        effects : {"estimated", "zero", "average"}
            As in `Fit.predict`.

        Examples
        --------
        >>> import panelglm as pg
        >>> fits = pg.fit_many("union ~ wage", pg.dataset("males"), "binomial", by="year")
        >>> fits.predict({"wage": [1.0, 2.0]}).shape
        (2, 8)
        >>> fits.predict({"wage": [1.0, 2.0], "year": [1980, 1987]}).shape
        (2,)
        """
        if newdata is None:
            raise ModelError("A batch predicts for newdata; fits[key].predict() needs none.")
        self._origin.check(self._key(0))
        batch = self._keys, self._table.kept, self._origin, self._completed
        return predictions(*batch, newdata, type, effects)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the batch to a file that `pg.load` reads, as `Fit.save` does.

        Examples
        --------
        >>> import pathlib, tempfile
        >>> import panelglm as pg
        >>> fits = pg.fit_many("union ~ wage", pg.dataset("males"), "binomial", by="year")
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     fits.save(pathlib.Path(folder, "years.pglm"))
        ...     pg.load(pathlib.Path(folder, "years.pglm")).coef.equals(fits.coef)
        True
        """
        from panelglm._many import saved
        from panelglm._storage import container

        if self.failed == len(self):
            raise ModelError(f"Every fit failed, so there is none to save: {self._cause(0)}")
        self._origin.check(self._key(0))
        causes = {k: self._cause(k) for k in self._table.errors}
        content = saved.encode(self._keys, self._table, self._origin, causes, self._completed)
        container.write(path, content)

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
        """That fit, made again in full; after `load`, without its rows. A failed one raises."""
        k = self._keys.get_loc(key) if key in self else None
        if not isinstance(k, int | np.integer):
            shown = ", ".join(map(repr, self._keys[:5].tolist())) + ", ..." * (len(self) > 5)
            raise UnknownFitError(f"There is no fit {key!r}; the keys are {shown}.")
        if k in self._table.errors:
            error = self._cause(int(k))
            raise type(error)(f"Fit {key!r} failed: {error}")
        if self._origin.read is None:
            kept = self._table.kept[self._holders[k]]
            return Fit(self._completed(kept, int(k)))
        fit = Fit(self._origin.read(int(k)).solve())
        if self._differs(fit, int(k)):  # the batch only views the caller's columns
            slopes = any(len(own.labels) > 1 for own in fit._fitted.parameters.covariances)
            raise edited(key, slopes)
        return fit

    @cached_property
    def _holders(self) -> np.ndarray:
        holders = np.zeros(len(self), np.intp)
        for position, kept in enumerate(self._table.kept):
            holders[kept.fits] = position
        return holders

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
            warn(type(warning)(f"In fit {self._key(k)!r}, and perhaps later ones: {warning}"))
        return self
