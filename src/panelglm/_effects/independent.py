"""The independent units of a model with several grouping factors."""

from functools import partial

import numpy as np
import pandas as pd

from panelglm._design import Design, Grouping
from panelglm._effects.system import links
from panelglm._errors import ModelError, listed


def independent_units(design: Design) -> Grouping:
    """The coarsest factor if the others are nested in it, and else the sets of rows that share no
    level. Raises unless any clusters contain them.
    """
    top = min(design.groupings, key=lambda group: group.count)
    crossed = [group for group in design.groupings if group.straddling(top) is not None]
    if not crossed:
        return top
    from scipy.sparse import csgraph

    units, name = top, " and ".join(group.name for group in (*crossed, top))
    for group in crossed:
        count, components = csgraph.connected_components(links(units, group), directed=False)
        codes = components[units.codes].astype(np.intp)
        units = Grouping(name, codes, count, partial(pd.RangeIndex, count))
    cut = [own.name for own in design.clusters if units.straddling(own) is not None]
    if cut or units.count == 1:
        lack = f"the clusters of {listed(cut)} share their levels" if cut else "they link all rows"
        raise ModelError(
            f"{crossed[0].name!r} is crossed with {top.name!r} and {lack}, so there are no "
            "independent units for a robust covariance; cluster by a column that contains both "
            "factors, or leave out vcov= and cluster=."
        )
    return units
