"""Reading a saved fit."""

import os

from panelglm._fit import Fit
from panelglm._storage import container, schema


def load(path: str | os.PathLike[str]) -> Fit:
    """Read a fit that :meth:`Fit.save` wrote. No code in the file is run, as there is none.

    The fit predicts for new data and reports. What needs the fitted rows, such as residuals,
    margins and profile intervals, raises.

    Raises
    ------
    PanelGLMError
        If the file is absent, damaged, or from a newer version of panelglm.

    Examples
    --------
    >>> import pathlib, tempfile
    >>> import panelglm as pg
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = pathlib.Path(folder, "union.pglm")
    ...     pg.fit("union ~ wage", pg.dataset("males"), "binomial").save(path)
    ...     pg.load(path).predict({"wage": [1.0, 2.0]}).round(2).tolist()
    [0.17, 0.29]
    """
    content = container.read(path)
    try:
        return Fit(schema.decode(content))
    except KeyError as error:
        container.damaged(path, f"{error} is missing")
    except (IndexError, TypeError, ValueError) as error:
        container.damaged(path, error)
