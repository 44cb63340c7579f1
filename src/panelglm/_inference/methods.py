"""A fit's tests, intervals and margins."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import pandas as pd

from panelglm._errors import ModelError
from panelglm._inference import (
    bands,
    diagnostics,
    hypotheses,
    intervals,
    margins,
    submodels,
    variances,
)
from panelglm._results import predict
from panelglm._results.results import Results


class Inference(Results):
    def tidy(
        self,
        exponentiate: bool = False,
        standardize: bool = False,
        level: float = 0.95,
        method: str | None = "wald",
    ) -> pd.DataFrame:
        """The coefficient table: estimate, se, statistic, p_value, lower and upper.

        Parameters
        ----------
        exponentiate : bool
            Odds, rate or hazard ratios, with `se` by the delta method. An exponentiated intercept
            is the baseline odds or rate, not a ratio; ``attrs["meaning"]`` says which each row is.
        standardize : bool
            Per standard deviation of each column, and in linear fits of the response. Nothing is
            centred.
        level : float
            Of the intervals.
        method : {"wald", "profile", None}
            Of the intervals, as in `confint`.

        Examples
        --------
        >>> import panelglm as pg
        >>> fit = pg.fit("union ~ wage", pg.dataset("males"), "binomial")
        >>> fit.tidy(exponentiate=True).loc["wage", ["estimate", "lower"]].round(2).tolist()
        [2.02, 1.75]
        """
        return intervals.tidy(self._state, exponentiate, standardize, level, method)

    def confint(self, level: float = 0.95, method: str | None = None) -> pd.DataFrame:
        """Confidence limits, `lower` and `upper`.

        Parameters
        ----------
        method : {None, "profile", "wald"}
            By default the profile likelihood, except with a robust covariance, REML or bias
            correction, and in a fit that did not converge or holds no rows.

        Examples
        --------
        >>> import panelglm as pg
        >>> fit = pg.fit("union ~ wage + strata(nr)", pg.dataset("males"), "binomial")
        >>> fit.confint().loc["wage"].round(2).tolist()
        [0.23, 0.81]
        """
        return self.tidy(level=level, method=method)[["lower", "upper"]]

    def wald(self, hypothesis: str | Sequence[str]) -> pd.Series:
        """Test linear equations in the coefficients: `statistic` (chi-squared), `df`, `p_value`.

        Parameters
        ----------
        hypothesis : str or list of str
            Coefficient names and numbers, with ``+ - * /``, brackets and ``=``. An expression
            alone is tested against zero, and a list is tested jointly.

        Examples
        --------
        >>> import panelglm as pg
        >>> fit = pg.fit("wage ~ school + exper", pg.dataset("males"), cluster="nr")
        >>> int(fit.wald(["school = 2 * exper", "exper = 0.05"]).df)
        2
        """
        return hypotheses.wald(self._state, hypothesis)

    def variances(self, level: float = 0.95, method: str = "wald") -> pd.DataFrame:
        """The random effects' standard deviations and correlations: estimate, lower and upper.

        Rows are named ``sd(id)``, ``sd(x | id)``, ``cor((Intercept), x | id)`` and
        ``sd(Residual)``.

        Parameters
        ----------
        method : {"wald", "profile"}
            Wald limits are made on the log scale. The profile, for uncorrelated effects, is better
            for a standard deviation near zero.

        Examples
        --------
        >>> import panelglm as pg
        >>> fit = pg.fit("wage ~ exper + (1 | nr)", pg.dataset("males"))
        >>> fit.variances()["estimate"].round(2).to_dict()
        {'sd(nr)': 0.39, 'sd(Residual)': 0.35}
        """
        return variances.variances(self._state, level, method)

    @property
    def icc(self) -> float | pd.Series:
        """The random intercept's share of the latent variance, where any random slopes are zero.

        A series if there are several intercepts: by group, or by level of a multinomial.
        """
        return variances.icc(self._state)

    def anova(self, test: str | None = None) -> pd.DataFrame:
        """Test each term given those before it: `df`, `statistic` and `p_value`.

        Linear fits use F, add `sum_sq` and `mean_sq`, and end with a ``Residuals`` row.

        Parameters
        ----------
        test : {None, "lr", "wald"}
            By default the likelihood ratio; but Wald with a robust covariance, REML or bias
            correction. ``attrs["test"]`` says which.

        Examples
        --------
        >>> import panelglm as pg
        >>> pg.fit("wage ~ school + married", pg.dataset("males")).anova()["df"].to_dict()
        {'school': 1, 'married': 1, 'Residuals': 4357}
        """
        return submodels.anova(self._state, test)

    def drop1(self, test: str | None = None) -> pd.DataFrame:
        """Test each term that no interaction contains, given all the others; as in `anova`.

        Examples
        --------
        >>> import panelglm as pg
        >>> fit = pg.fit("union ~ school + wage * married", pg.dataset("males"), "binomial")
        >>> list(fit.drop1().index)
        ['school', 'wage:married']
        """
        return submodels.drop1(self._state, test)

    def step(self, k: float = 2) -> Self:
        """The fit that stepwise AIC selects among this one's terms, on the same rows throughout.

        Parameters
        ----------
        k : float
            The penalty for a parameter; ``log(nobs)`` gives BIC.

        Examples
        --------
        >>> import panelglm as pg
        >>> pg.fit("union ~ wage + exper", pg.dataset("males"), "binomial").step(k=20).formula
        'union ~ wage'
        """
        return type(self)(submodels.step(self._state, k))

    def parallel_test(self, test: str | None = None) -> pd.DataFrame:
        """Ordinal fits: test each term's slopes against slopes that differ by threshold.

        `test` is as in `anova`.

        Examples
        --------
        >>> import panelglm as pg
        >>> fit = pg.fit("rating ~ contact", pg.dataset("wine"), "ordinal")
        >>> fit.parallel_test()["df"].to_dict()
        {'contact': 3}
        """
        return submodels.parallel_test(self._state, test)

    def pseudo_r2(self) -> pd.Series:
        """McFadden's, Cox and Snell's, its maximum and Nagelkerke's, against no slopes.

        Examples
        --------
        >>> import panelglm as pg
        >>> fit = pg.fit("union ~ wage", pg.dataset("males"), "binomial")
        >>> round(float(fit.pseudo_r2().mcfadden), 2)
        0.02
        """
        diagnostics.check_pseudo_r2(self._state)
        self._state.rows("pseudo_r2()")
        return diagnostics.pseudo_r2(self.loglik, self._null.estimates.loglik, self.nobs)

    def vif(self) -> pd.Series | pd.DataFrame:
        """Variance inflation by term; a frame of generalised ones if a term has several slopes.

        Examples
        --------
        >>> import panelglm as pg
        >>> pg.fit("wage ~ school + exper", pg.dataset("males")).vif().round(2).to_dict()
        {'school': 1.13, 'exper': 1.13}
        """
        return diagnostics.vif(self._state)

    def margins(
        self,
        at: Mapping[str, Any] | None = None,
        by: str | Sequence[str] | None = None,
        level: float = 0.95,
    ) -> pd.DataFrame:
        """Average marginal effects on the expected outcome, with the columns of `tidy`.

        A numeric variable gets its derivative, through every term that it is in, and a factor the
        change from its first level. Random effects are integrated over, and rows count by their
        weights. Lags and ``between()`` means are variables of their own.

        Parameters
        ----------
        at : mapping, optional
            Values to set in every row first. A list of values adds a level to the index.
        by : str or list of str, optional
            Columns within whose groups to average; each adds a level to the index.
        level : float
            Of the intervals.

        Examples
        --------
        >>> import panelglm as pg
        >>> fit = pg.fit("union ~ wage * married", pg.dataset("males"), "binomial")
        >>> fit.margins(at={"wage": 2})["estimate"].round(2).to_dict()
        {'wage': 0.14, 'marriedyes': 0.0}
        """
        return margins.margins(self._state, at, by, level)

    def predict(
        self,
        newdata: Any = None,
        type: str = "response",
        effects: str = "estimated",
        *,
        threshold: float = 0.5,
        interval: float | None = None,
    ) -> Any:
        """Predictions for the fitted rows, or for each row of `newdata` (NaN if incomplete).

        Parameters
        ----------
        type : {"response", "link", "class"}
            Ordinal and multinomial responses give a column a level. With ``strata()`` the response
            is a row's expected outcome given its stratum's total, which is one if `newdata` has
            no response.
        effects : {"estimated", "zero", "average"}
            Plug in the conditional modes, set the random effects to zero, or integrate over them.
            New groups are integrated over.
        threshold : float
            The probability above which a binary class is the success.
        interval : float, optional
            A confidence level. The result then has the columns estimate, lower and upper (above
            the levels, if it has a column for each). Conditional modes are taken as known.

        Examples
        --------
        >>> import panelglm as pg
        >>> fit = pg.fit("union ~ wage", pg.dataset("males"), "binomial")
        >>> fit.predict({"wage": [1.0, 2.0]}).round(2).tolist()
        [0.17, 0.29]
        """
        if interval is None:
            return predict.predict(self._state, newdata, type, effects, threshold)
        if threshold != 0.5:
            raise ModelError('threshold= is for type="class", which has no interval.')
        return bands.predict(self._state, newdata, type, effects, interval)

    def classification(self, threshold: float = 0.5) -> diagnostics.Classification:
        """How the fitted rows are classified: table, accuracy, sensitivity, specificity and auc.

        Ordinal and multinomial fits take the likeliest level, and give the last three by level.

        Examples
        --------
        >>> import panelglm as pg
        >>> fit = pg.fit("union ~ wage", pg.dataset("males"), "binomial")
        >>> round(fit.classification(threshold=0.25).auc, 2)
        0.62
        """
        return diagnostics.classification(self._state, threshold)
