"""Running a function on every partition.

Each task is a pure function of its partition, so Dask can redo what a dead worker held.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from panelglm._errors import PanelGLMError, RowError
from panelglm._extras import require

dask = require("dask", "dask")


def _guarded(function: Callable[[Any], Any], part: Any) -> Any:
    """Errors come back as values, since a worker would log a raised one as its own failure."""
    try:
        return part if isinstance(part, PanelGLMError) else function(part)
    except PanelGLMError as error:
        return error.with_traceback(None)


def _tasks(function: Callable[[Any], Any], parts: Sequence[Any]) -> list[Any]:
    task = dask.delayed(partial(_guarded, function), name="panelglm", pure=False)
    return [task(part) for part in parts]


def hold(function: Callable[[Any], Any], parts: Sequence[Any]) -> list[Any]:
    """The results stay on the workers."""
    return list(dask.persist(*_tasks(function, parts)))


def gather(function: Callable[[Any], Any], parts: Sequence[Any]) -> list[Any]:
    """The results come to the client, in the order of the partitions."""
    results = list(dask.compute(*_tasks(function, parts)))
    for result in results:
        if isinstance(result, PanelGLMError):
            counted = " (The count is that of one partition.)" * isinstance(result, RowError)
            raise type(result)(f"{result}{counted}")
    return results
