"""Saving a fit."""

import contextlib
import os
from typing import Any, Self

from panelglm._errors import ModelError
from panelglm._results.results import Results
from panelglm._results.state import State


class Saving(Results):
    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the fit to a file that :func:`panelglm.load` reads.

        The file holds no code and no data rows, but it does hold the factors' levels, and each
        group's label, effect and ``between()`` means. It appears whole or not at all.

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

        container.write(path, schema.encode(self._state, self._from_rows(residuals=True)))

    def _from_rows(self, null_model: bool = True, residuals: bool = False) -> dict[str, Any]:
        """The cached properties that need the rows, for a fit that is to go without them."""
        names = ["deviance"] + ["null_deviance", "df_null", "_tests"] * null_model
        known = {}
        for name in names + ["_residual_quantiles"] * residuals:
            with contextlib.suppress(ModelError):  # no slopes to test, or no rows even now
                known[name] = getattr(self, name)
        return known

    @classmethod
    def _restore(cls, state: State, known: dict[str, Any]) -> Self:
        fit = cls(state)
        vars(fit).update(known)
        return fit
