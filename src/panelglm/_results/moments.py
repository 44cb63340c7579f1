"""The second moments of the random slopes' columns."""

import numpy as np

from panelglm._design import Floats
from panelglm._results.fitted import Fitted, remembered
from panelglm._rows import Rows


def _sums(rows: Rows, k: int) -> Floats:
    """Of the products of a column of ones and the term's own columns."""
    z = np.vstack([np.ones(len(rows.y)), rows.design.random[k].matrix.dense(len(rows.y))])
    return (z if rows.represented is None else z * rows.represented) @ z.T


@remembered
def slope_moments(fitted: Fitted) -> dict[str, Floats]:
    """By grouping factor with a random slope, the mean of z z' over the fitted rows."""
    if fitted.held is None:
        return {}
    terms = [(k, term) for k, term in enumerate(fitted.held.design.random) if term.matrix.names]
    sums = {term.group.name: fitted.model().data.over_rows(_sums, k) for k, term in terms}
    return {name: own[1:, 1:] / own[0, 0] for name, own in sums.items()}
