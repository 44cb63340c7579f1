"""Simulation from a fit, and its bootstrap."""

from typing import TYPE_CHECKING, Any

import pandas as pd

from panelglm._results.results import Results

if TYPE_CHECKING:
    from panelglm._batch.bootstrap import Bootstrap


class Resampling(Results):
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
        from panelglm._batch.simulate import simulate

        return simulate(self._state, n, seed)

    def bootstrap(
        self, reps: int = 999, seed: Any = None, cluster: str | None = None, executor: Any = None
    ) -> "Bootstrap":
        """Refit to resampled rows, or to whole groups if the model has groups or clusters.

        Parameters
        ----------
        reps : int
            At most 1,000,000.
        seed : int or numpy.random.Generator, optional
            It gives the same draws for any number of threads or workers.
        cluster : str, optional
            The column whose groups are resampled.
        executor : dask.distributed.Client or concurrent.futures.Executor, optional

        Returns
        -------
        Bootstrap
            With `draws`, `bias`, `se`, `failed` and `confint(method="percentile")` or ``"bca"``.

        Examples
        --------
        >>> import panelglm as pg
        >>> fit = pg.fit("union ~ wage", pg.dataset("males"), "binomial")
        >>> boot = fit.bootstrap(199, seed=1, cluster="nr")
        >>> boot.draws.shape, bool(boot.se["wage"] > fit.se["wage"])
        ((199, 2), True)
        """
        from panelglm._batch.bootstrap import bootstrap

        return bootstrap(self._state, reps, seed, cluster, executor)
