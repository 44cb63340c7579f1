"""A fit's tests, intervals and margins."""

from collections.abc import Sequence

import pandas as pd

from panelglm._inference import hypotheses, intervals, variances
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
