"""A fit's summary and plots."""

from functools import cached_property
from typing import Any

import numpy as np

from panelglm._inference.methods import Inference
from panelglm._report import column, summary
from panelglm._report.text import Text


class Reports(Inference):
    def _knows(self, *cached: str) -> bool:
        """Whether these properties, which need the rows, can be had."""
        return self._state.live is not None or all(name in vars(self) for name in cached)

    @cached_property
    def _residual_quantiles(self) -> list[float]:
        """Empty where a residual says little: for categories, and given strata's totals."""
        state = self._state
        if state.family.categorical or state.estimates.kind == "conditional":
            return []
        values = self.residuals(summary.residual_type(self)).to_numpy()
        weights = state.rows().model.outcome.weights
        values = values if weights is None else values[weights > 0]
        return np.quantile(values, (0, 0.25, 0.5, 0.75, 1)).tolist()

    def summary(self) -> Text:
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
        return summary.summary(self)

    def __repr__(self) -> str:
        return str(summary.brief(self))

    def plot(self, kind: str = "coef", ax: Any = None, **options: Any) -> Any:
        """Draw the fit, and return the matplotlib figure. It needs the ``plot`` extra.

        Parameters
        ----------
        kind : str
            Each kind takes its own options:

            ``"coef"``
                Slopes and intervals. `terms`, and as in `tidy` `exponentiate`, `standardize`,
                `level` and `method`.
            ``"effect"``
                Predictions and their band along `variable`, with the design's other columns at
                their means. `by` (a second variable), `level`, `bins`, and `observations`:
                "auto", "points", "bins" or "none".
            ``"residuals"``
                Against fitted values, with binned means. `type` ("pearson") and `bins`.
            ``"ranef"``
                The conditional modes in order. `group` and `level`.
            ``"rootogram"``
                Observed counts hanging from the expected ones. `max_count`.
            ``"likelihood"``
                The profile of `terms`: one or two of the coefficients, "theta" and "sd(id)".
                `level`.
        ax : matplotlib Axes, optional
            Where to draw; a list of them for a plot with several panels.

        Examples
        --------
        >>> import panelglm as pg
        >>> fit = pg.fit("union ~ wage + married", pg.dataset("males"), "binomial")
        >>> fit.plot("effect", variable="wage", by="married").axes[0].get_xlabel()
        'wage'
        """
        from panelglm._report import plots

        return plots.plot(self, kind, ax, options)

    def _table_column(self) -> column.Column:
        statistics = {}
        if self._knows("deviance", "null_deviance", "df_null") and self.r2 is not None:
            assert self.adj_r2 is not None
            within = "within " * (self._state.estimates.kind == "absorbed")
            name = f"{within}R-squared"
            statistics = {name[0].upper() + name[1:]: self.r2, f"Adjusted {name}": self.adj_r2}
        return column.fit_column(self, statistics)
