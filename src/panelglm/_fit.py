"""The result of a fit. Each job's methods come from the package that does it."""

from panelglm._batch.methods import Resampling
from panelglm._report.methods import Reports
from panelglm._storage.methods import Saving


class Fit(Reports, Resampling, Saving):
    """A fitted model, from :func:`panelglm.fit`. What needs the rows is found on first use.

    Examples
    --------
    >>> import panelglm as pg
    >>> fit = pg.fit("union ~ wage + married", pg.dataset("males"), "binomial")
    >>> round(float(fit.coef["wage"]), 5), fit.nobs
    (0.69119, 4360)
    """
