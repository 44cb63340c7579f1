"""The result of a fit. It holds a `Fitted`, and leaves each job to the module for it."""

import os
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd

from panelglm._extras import Deferred, is_dask
from panelglm._results import coefficients
from panelglm._results.fitted import Fitted, Sample
from panelglm._results.pipeline import updated
from panelglm._results.series import by_term

if TYPE_CHECKING:
    from panelglm._batch.bootstrap import Bootstrap
    from panelglm._inference import (
        classification,
        diagnostics,
        functions,
        hypotheses,
        intervals,
        margins,
        means,
        predictions,
        submodels,
        variances,
    )
    from panelglm._inference.classification import Classification
    from panelglm._report import column, summary
    from panelglm._report.text import Text
    from panelglm._results import group_errors, null, residuals, working
else:
    classification = Deferred("_inference.classification")
    diagnostics = Deferred("_inference.diagnostics")
    functions = Deferred("_inference.functions")
    hypotheses = Deferred("_inference.hypotheses")
    intervals = Deferred("_inference.intervals")
    margins = Deferred("_inference.margins")
    means = Deferred("_inference.means")
    predictions = Deferred("_inference.predictions")
    submodels = Deferred("_inference.submodels")
    variances = Deferred("_inference.variances")
    column = Deferred("_report.column")
    summary = Deferred("_report.summary")
    group_errors = Deferred("_results.group_errors")
    null = Deferred("_results.null")
    residuals = Deferred("_results.residuals")
    working = Deferred("_results.working")


class Fit:
    """A fitted model, from `pg.fit`. What needs the rows is found on first use.

    Examples
    --------
    >>> import panelglm as pg
    >>> fit = pg.fit("union ~ wage + married", pg.dataset("males"), "binomial")
    >>> round(float(fit.coef["wage"]), 5), fit.nobs
    (0.69119, 4360)
    """

    def __init__(self, fitted: Fitted) -> None:
        self._fitted = fitted

    @property
    def formula(self) -> str:
        """The formula, with any dot written out."""
        return self._fitted.recipe.formula

    @property
    def family(self) -> str:
        """The family's name, such as "binomial"."""
        return self._fitted.family.name

    @property
    def link(self) -> str:
        """The link's name, such as "logit"."""
        return self._fitted.family.link.name

    @property
    def method(self) -> str:
        """How the model was estimated, with any approximation named."""
        return self._fitted.estimates.method

    def _by_term(self, values: np.ndarray) -> pd.Series:
        return by_term(values, self._fitted.parameters.names)

    @cached_property
    def coef(self) -> pd.Series:
        """The coefficients: NaN where a column is aliased, infinite under separation."""
        return self._by_term(coefficients.coefficients(self._fitted))

    @cached_property
    def se(self) -> pd.Series:
        """The coefficients' standard errors, under the fit's covariance."""
        return self._by_term(coefficients.standard_errors(self._fitted))

    @cached_property
    def vcov(self) -> pd.DataFrame:
        """The coefficients' covariance matrix: the model's own, or a robust or clustered one."""
        index = self.coef.index
        return pd.DataFrame(coefficients.covariance(self._fitted), index, index)

    @property
    def loglik(self) -> float:
        """The log-likelihood, with every constant; NaN for the quasi families and gee()."""
        return float(self._fitted.estimates.loglik)

    @property
    def aic(self) -> float:
        """Akaike's criterion: -2 `loglik`, plus 2 for each estimated parameter."""
        return self._fitted.criteria[0]

    @property
    def bic(self) -> float:
        """Schwarz's criterion: -2 `loglik`, plus log(n) for each estimated parameter."""
        return self._fitted.criteria[1]

    @property
    def nobs(self) -> int:
        """The number of complete rows of positive weight, informative or not."""
        return self._fitted.estimates.nobs

    @property
    def weight_type(self) -> str | None:
        """How the weights were read: "precision", "frequency" or "sampling"; None without any."""
        return self._fitted.estimates.weight_type

    @property
    def df_resid(self) -> int:
        """The observations that carry information, less what the fit spends on them."""
        return self._fitted.estimates.df_resid

    @property
    def converged(self) -> bool:
        """Whether the search reached an optimum. A boundary, such as a zero variance, counts."""
        return bool(self._fitted.estimates.converged)

    @property
    def iterations(self) -> int:
        """The number of steps that the solver took."""
        return int(self._fitted.estimates.iterations)

    @property
    def dispersion(self) -> float | None:
        """The residual variance or Pearson dispersion; 1 for binomial and Poisson GLMs."""
        return coefficients.dispersion(self._fitted)

    @property
    def theta(self) -> float | None:
        """The family's shape: for the negative binomial, the variance is mu + mu^2 / theta."""
        return (coefficients.theta(self._fitted) or (None, None))[0]

    @property
    def theta_se(self) -> float | None:
        """The standard error of `theta`; None without a single theta."""
        return (coefficients.theta(self._fitted) or (None, None))[1]

    @property
    def deviance(self) -> float:
        """The residual deviance: as in R for GLMs and negbin, and otherwise -2 `loglik`."""
        return null.deviance(self._fitted)

    @property
    def null_deviance(self) -> float:
        """The deviance without the slopes, but with intercepts, offsets and effects."""
        return null.null_deviance(self._fitted)

    @property
    def df_null(self) -> int:
        """The residual degrees of freedom of the model that gives `null_deviance`."""
        return null.df_null(self._fitted)

    @property
    def r2(self) -> float | None:
        """R-squared of a linear fit, within groups under fe(); None for other models."""
        return (null.r_squared(self._fitted) or (None, None))[0]

    @property
    def adj_r2(self) -> float | None:
        """`r2`, adjusted for the degrees of freedom."""
        return (null.r_squared(self._fitted) or (None, None))[1]

    @property
    def re_cov(self) -> dict[str, pd.DataFrame]:
        """By grouping factor, the covariance of its random effects."""
        return coefficients.random_covariances(self._fitted)

    @property
    def correlation(self) -> pd.DataFrame | None:
        """After gee(), the working correlation by wave; NaN for a pair that no unit has."""
        return working.correlation(self._fitted)

    @property
    def qic(self) -> float | None:
        """After gee(), Pan's quasi-likelihood criterion, which takes the place of `aic`."""
        return working.qic(self._fitted)

    @property
    def sample(self) -> Sample:
        """The rows used, and the counts of missing rows, groups and uninformative groups."""
        return self._fitted.sample

    def tests(self) -> pd.DataFrame:
        """All slopes against none: likelihood ratio, Wald and score tests.

        Where the likelihood ratio is not valid (robust covariances, REML, bias correction,
        ordinal strata), there is only the Wald row.
        """
        return null.tests(self._fitted).copy()

    def residuals(self, type: str = "deviance") -> Any:
        """Deviance, Pearson or response residuals of the rows used, given the estimated effects."""
        return residuals.residuals(self._fitted, type)

    def ranef(self, statistic: str = "mode") -> dict[str, pd.DataFrame]:
        """By grouping factor, its random effects: a row a group and a column a term.

        Parameters
        ----------
        statistic : {"mode", "sd"}
            Their conditional modes, or their conditional standard deviations given the estimates.

        Examples
        --------
        >>> import panelglm as pg
        >>> fit = pg.fit("wage ~ exper + (1 | nr)", pg.dataset("males"))
        >>> round(float(fit.ranef(statistic="sd")["nr"].iloc[0, 0]), 2)
        0.12
        """
        return group_errors.ranef(self._fitted, statistic)

    def fixef(self) -> dict[str, pd.Series]:
        """By absorbed factor, the intercepts; infinite for a level that is predicted perfectly."""
        return self._fitted.effects.fixef(self._fitted.family, self._fitted.effect_frames)

    def update(self, formula: str | None = None, **options: Any) -> Self:
        """Fit again on the original data, with R's changes to the formula, or other options.

        Parameters
        ----------
        formula : str, optional
            A dot stands for that side as it was, as in ``". ~ . + x"``.
        **options
            Those of `pg.fit`, and `data` or `family`.

        Examples
        --------
        >>> import panelglm as pg
        >>> fit = pg.fit("union ~ wage", pg.dataset("males"), "binomial")
        >>> fit.update(". ~ . + exper", link="probit").formula
        'union ~ wage + exper'
        """
        return type(self)(updated(self._fitted, formula, options))

    def tidy(
        self,
        exponentiate: bool = False,
        standardize: bool = False,
        level: float = 0.95,
        method: str | None = "wald",
    ) -> pd.DataFrame:
        """The coefficient table: estimate, se, statistic, p_value, lower, upper and df.

        `df` is that of the term's t distribution, and infinite where it is the normal.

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
        return intervals.tidy(self._fitted, exponentiate, standardize, level, method)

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
        return hypotheses.wald(self._fitted, hypothesis)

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
        return variances.variances(self._fitted, level, method)

    @property
    def icc(self) -> float | pd.Series:
        """The random effects' share of the latent variance; with slopes, its mean over the rows.

        A series if there are several: by grouping factor, or by level of a multinomial.
        """
        return variances.icc(self._fitted)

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
        return submodels.anova(self._fitted, test)

    def drop1(self, test: str | None = None) -> pd.DataFrame:
        """Test each term that no interaction contains, given all the others; as in `anova`.

        Examples
        --------
        >>> import panelglm as pg
        >>> fit = pg.fit("union ~ school + wage * married", pg.dataset("males"), "binomial")
        >>> list(fit.drop1().index)
        ['school', 'wage:married']
        """
        return submodels.drop1(self._fitted, test)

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
        return type(self)(submodels.step(self._fitted, k))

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
        return submodels.parallel_test(self._fitted, test)

    def pseudo_r2(self) -> pd.Series:
        """McFadden's, Cox and Snell's, its maximum and Nagelkerke's, against no slopes.

        Examples
        --------
        >>> import panelglm as pg
        >>> fit = pg.fit("union ~ wage", pg.dataset("males"), "binomial")
        >>> round(float(fit.pseudo_r2().mcfadden), 2)
        0.02
        """
        return diagnostics.pseudo_r2(self._fitted)

    def vif(self) -> pd.Series | pd.DataFrame:
        """Variance inflation by term; a frame of generalised ones if a term has several slopes.

        Examples
        --------
        >>> import panelglm as pg
        >>> pg.fit("wage ~ school + exper", pg.dataset("males")).vif().round(2).to_dict()
        {'school': 1.13, 'exper': 1.13}
        """
        return diagnostics.vif(self._fitted)

    def margins(
        self,
        at: Mapping[str, Any] | None = None,
        by: str | Sequence[str] | None = None,
        level: float = 0.95,
        *,
        terms: str | Sequence[str] | None = None,
        where: Any = None,
    ) -> pd.DataFrame:
        """Average marginal effects on the expected outcome, with the columns of `tidy`.

        A numeric variable gets its exact derivative, through every term that it is in. A factor
        gets the change from its first level, and a 0/1 column or a step its discrete change. Random
        effects are integrated over. Lags and ``between()`` means are variables of their own. What
        the data do not identify is NaN, with a warning.

        Parameters
        ----------
        at : mapping, optional
            Values to set in every row first. A list of values adds a level to the index.
        by : str or list of str, optional
            Columns within whose groups to average; each adds a level to the index.
        level : float
            Of the intervals.
        terms : str or list of str, optional
            The variables to report, in that order.
        where : str, mapping or array of bool, optional
            The rows to average over: ``"treated == 1"``, ``{"treated": 1}``, or a mask.

        Examples
        --------
        >>> import panelglm as pg
        >>> fit = pg.fit("union ~ wage * married", pg.dataset("males"), "binomial")
        >>> fit.margins(at={"wage": 2})["estimate"].round(2).to_dict()
        {'wage': 0.14, 'marriedyes': 0.0}
        """
        return margins.margins(self._fitted, at, by, level, terms, where)

    def means(
        self,
        over: str | Sequence[str],
        by: str | Sequence[str] | None = None,
        at: Mapping[str, Any] | None = None,
        grid: str = "observed",
        type: str = "response",
        level: float = 0.95,
        *,
        where: Any = None,
    ) -> pd.DataFrame:
        """Adjusted means, a row for each level of `over`: estimate, se, lower and upper.

        Parameters
        ----------
        over : str or list of str
            The variables to set. A number takes its values from `at`, or else from the data.
        by, at, level, where
            As in `margins`.
        grid : {"observed", "balanced"}
            Set the level in every fitted row and average; or, as emmeans does, average over every
            combination of the other factors' levels, with the numbers at their means.
        type : {"response", "link"}
            Average the expected outcome, or the linear predictor.

        Examples
        --------
        >>> import panelglm as pg
        >>> fit = pg.fit("union ~ wage + married", pg.dataset("males"), "binomial")
        >>> fit.means("married")["estimate"].round(2).to_dict()
        {'no': 0.24, 'yes': 0.25}
        """
        return means.means(self._fitted, means.MeansRequest(over, by, at, grid, type, level, where))

    def contrasts(
        self,
        over: str | Sequence[str],
        method: str = "pairwise",
        adjust: str | None = "holm",
        scale: str = "difference",
        *,
        by: str | Sequence[str] | None = None,
        at: Mapping[str, Any] | None = None,
        grid: str = "observed",
        type: str = "response",
        level: float = 0.95,
        where: Any = None,
    ) -> pd.DataFrame:
        """Contrasts of the adjusted `means`, with the columns of `tidy`.

        Parameters
        ----------
        method : {"pairwise", "reference", "sequential"}
            All pairs, in the order b - a, c - a, c - b; each level against the first; or each
            against the one before.
        adjust : {"holm", "tukey", "bonferroni", None}
            Of the p-values and intervals, within each cell of `by` and `at`. Holm's p-values come
            with Bonferroni's intervals.
        scale : {"difference", "ratio", "odds_ratio"}
            Ratios are tested, and get their intervals, on the log scale.
        over, by, at, grid, type, level, where
            As in `means`.

        Examples
        --------
        >>> import panelglm as pg
        >>> fit = pg.fit("union ~ wage + ethn", pg.dataset("males"), "binomial")
        >>> list(fit.contrasts("ethn", scale="ratio").index)
        ['black / other', 'hisp / other', 'hisp / black']
        """
        request = means.MeansRequest(over, by, at, grid, type, level, where)
        return means.contrasts(self._fitted, request, method, adjust, scale)

    def estimate(
        self, expression: str | Sequence[str], level: float = 0.95
    ) -> pd.Series | pd.DataFrame:
        """A smooth function of the coefficients, with the columns of `tidy`; a list gives a frame.

        It is written with their names, numbers, ``+ - * / ^``, and functions such as ``exp``.

        Examples
        --------
        >>> import panelglm as pg
        >>> fit = pg.fit("wage ~ exper + I(exper^2)", pg.dataset("males"))
        >>> round(float(fit.estimate("-exper / (2 * I(exper^2))")["estimate"]))
        9
        """
        return functions.estimate(self._fitted, expression, level)

    def predict(
        self,
        newdata: Any = None,
        type: str = "response",
        effects: str = "estimated",
        *,
        threshold: float = 0.5,
        interval: float | None = None,
        values: Any = None,
    ) -> Any:
        """Predictions for the fitted rows, or for each row of `newdata` (NaN if incomplete).

        A Dask frame gives a Dask result, with the same partitions and index.

        Parameters
        ----------
        type : {"response", "link", "class", "probability"}
            Ordinal and multinomial responses give a column a level. With ``strata()`` the response
            is a row's expected outcome given its stratum's total: the fitted one, or for a new
            stratum that in `newdata`, which is one if there is no response.
        effects : {"estimated", "zero", "average"}
            Plug in the conditional modes, set the random effects to zero, or integrate over them.
            New groups are integrated over.
        threshold : float
            The probability above which a binary class is the success.
        interval : float, optional
            A confidence level. The result then has the columns estimate, lower and upper (above
            the levels, if it has a column for each). For a known group it includes the
            uncertainty of the group's random effects.
        values : list, optional
            For ``type="probability"``, the counts or classes that get a column each; by default
            the counts up to the largest that was fitted, or every class.

        Examples
        --------
        >>> import panelglm as pg
        >>> fit = pg.fit("union ~ wage", pg.dataset("males"), "binomial")
        >>> fit.predict({"wage": [1.0, 2.0]}).round(2).tolist()
        [0.17, 0.29]
        """
        of_rows = partial(predictions.any_prediction, type, effects, threshold, interval, values)
        if not is_dask(newdata):
            return of_rows(self._fitted, newdata)
        from panelglm._dask.predict import predict_partitions

        needs_rows = interval is not None or (type == "probability" and values is None)
        return predict_partitions(self._fitted, newdata, of_rows, needs_rows)

    def classification(self, threshold: float = 0.5) -> "Classification":
        """How the fitted rows are classified: table, accuracy, sensitivity, specificity and auc.

        Ordinal and multinomial fits take the likeliest level, and give the last three by level.
        A row is scored without its group's estimated effect, which its own outcome went into.

        Examples
        --------
        >>> import panelglm as pg
        >>> fit = pg.fit("union ~ wage", pg.dataset("males"), "binomial")
        >>> round(fit.classification(threshold=0.25).auc, 2)
        0.62
        """
        return classification.classification(self._fitted, threshold)

    def summary(self) -> "Text":
        """The model, its sample, coefficients and fit statistics, and any boundary reached.

        Returns
        -------
        str
            It shows as lines at the prompt and in a notebook.

        Examples
        --------
        >>> import panelglm as pg
        >>> fit = pg.fit("union ~ wage + strata(nr)", pg.dataset("males"), "binomial")
        >>> print(fit.summary().splitlines()[2])
        Modelled:     P(union = yes)
        """
        return summary.summary(self._fitted)

    def __repr__(self) -> str:
        return str(summary.brief(self._fitted))

    def _repr_html_(self) -> str:
        return summary.brief_html(self._fitted)

    def plot(self, kind: str = "coef", ax: Any = None, **options: Any) -> Any:
        """Draw the fit, and return the matplotlib figure. It needs the ``plot`` extra.

        Parameters
        ----------
        kind : str
            Each kind takes its own options:

            - ``"coef"``: slopes and intervals. `terms`, and as in `tidy` `exponentiate`,
              `standardize`, `level` and `method`.
            - ``"event"``: the coefficients of an ``i()`` term along its factor. `term`,
              `exponentiate`, `level` and `method`.
            - ``"means"``: adjusted means along the first of `over`, with the arguments of `means`.
            - ``"effect"``: the average prediction and its band along `variable`, over the
              observations. `by` (a second variable), `level`, `bins`, and `observations`: "auto",
              "points", "bins" or "none".
            - ``"residuals"``: against fitted values, with binned means. `type` ("pearson"), `bins`.
            - ``"ranef"``: the conditional modes in order. `group` and `level`.
            - ``"rootogram"``: observed counts hanging from the expected ones. `max_count`.
            - ``"likelihood"``: the profile of `terms`, which are one or two of the coefficients,
              "theta" and "sd(id)". `level`.
        ax : matplotlib Axes, optional
            Where to draw; a list of them for a plot with several panels.
        **options
            Every kind takes `color` and `label`, to tell this fit from others on the same axes.

        Examples
        --------
        >>> import panelglm as pg
        >>> fit = pg.fit("union ~ wage + married", pg.dataset("males"), "binomial")
        >>> fit.plot("effect", variable="wage", by="married").axes[0].get_xlabel()
        'wage'
        """
        from panelglm._report import plots

        return plots.plot(self._fitted, kind, ax, options)

    def simulate(self, n: int = 1, seed: Any = None) -> pd.DataFrame:
        """New responses for the rows used, a column each.

        Random effects are drawn anew, ``fe()`` intercepts keep their estimates, and ``strata()``
        keeps each stratum's totals. A ``cbind()`` response gives the successes.

        Examples
        --------
        >>> import panelglm as pg
        >>> fit = pg.fit("union ~ wage + (1 | nr)", pg.dataset("males"), "binomial")
        >>> fit.simulate(3, seed=1).shape
        (4360, 3)
        """
        from panelglm._simulate.responses import simulate

        return simulate(self._fitted, n, seed)

    def bootstrap(
        self, reps: int = 999, seed: Any = None, cluster: str | None = None, executor: Any = None
    ) -> "Bootstrap":
        """Refit to resampled rows, or to whole groups if the model has groups or clusters.

        With crossed random effects, or under 10 groups of them, it draws from the fitted model.

        Parameters
        ----------
        reps : int
            At most 1,000,000.
        seed : int or numpy.random.Generator, optional
            It gives the same draws for any number of threads or workers.
        cluster : str, optional
            The column whose groups are resampled.
        executor : dask.distributed.Client or concurrent.futures.Executor, optional
            By default the work is shared among threads.

        Returns
        -------
        Bootstrap
            With `draws`, `bias`, `se`, `failed`, `drawn` and `confint()`: percentile, or ``"bca"``.

        Examples
        --------
        >>> import panelglm as pg
        >>> fit = pg.fit("union ~ wage", pg.dataset("males"), "binomial")
        >>> boot = fit.bootstrap(199, seed=1, cluster="nr")
        >>> boot.draws.shape, bool(boot.se["wage"] > fit.se["wage"])
        ((199, 2), True)
        """
        from panelglm._batch.bootstrap import bootstrap

        return bootstrap(self._fitted, reps, seed, cluster, executor)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the fit to a file that `pg.load` reads.

        The file holds no code and no data rows, but it does hold the factors' levels, and each
        group's label, effect, ``between()`` means and, with ``strata()``, totals; with random
        effects, its sums of the columns. It appears whole or not at all.

        Examples
        --------
        >>> import pathlib, tempfile
        >>> import panelglm as pg
        >>> fit = pg.fit("union ~ wage", pg.dataset("males"), "binomial")
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     fit.save(pathlib.Path(folder, "union.pglm"))
        ...     pg.load(pathlib.Path(folder, "union.pglm")).coef.equals(fit.coef)
        True
        """
        from panelglm._storage import container, schema

        container.write(path, schema.encode(self._fitted))

    def _table_column(self) -> "column.Column":
        return column.fit_column(self._fitted)
