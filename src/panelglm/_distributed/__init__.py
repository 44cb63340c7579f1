"""One model over the partitions of a Dask frame.

`partitions` cuts the frame into whole units and has each read into a `Shard`, which stays on its
worker. `models` are the usual ones, except that whatever passes over rows is asked of the shards.
"""

import dataclasses
from typing import Any

from panelglm._distributed.models import spread_model
from panelglm._distributed.partitions import read_partitions
from panelglm._errors import ModelError
from panelglm._fit import Fit
from panelglm._options import Options
from panelglm._results.state import solve_state


def fit_partitions(formula: str, frame: Any, family: str, options: Options) -> Fit:
    for name in ("vcov", "cluster"):
        if getattr(options, name) is not None:
            raise ModelError(
                f"{name}= is not available for a Dask frame; drop it, or call .compute() first."
            )
    data = read_partitions(formula, frame, family, options)
    state = solve_state(spread_model(data, options), data.recipe, None)
    state.sample = data.sample(state.rows().model.uninformative)
    fit = Fit(state)
    # The null model would double the cost of random effects, whose summary does without it.
    known = fit._from_rows(null_model=state.estimates.kind != "random")
    rowless = dataclasses.replace(state, live=None)
    rowless.target, rowless.sample, rowless.effects = state.target, state.sample, state.effects
    return Fit._restore(rowless, known)
