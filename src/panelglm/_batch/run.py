"""Slabs of fits, run on threads or on the caller's executor.

The slabs are cut by the data alone, and each has its own random numbers, so the results do not
depend on who runs them.
"""

from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from functools import partial
from pickle import PicklingError
from typing import Any, NamedTuple, TypeVar

import numpy as np

from panelglm._batch.records import Pulse, Records, fit_piece, join
from panelglm._batch.spec import Spec
from panelglm._design import Design, Ints
from panelglm._errors import ModelError
from panelglm._options import thread_count
from panelglm._progress import Progress
from panelglm._simulate.replicates import MOST_REPLICATES

TASKS = 100
SLAB_ROWS = 2**16  # enough to hide Python's share of the work
SLAB_CELLS = 2**21

_Table = TypeVar("_Table")


class Slab(NamedTuple):
    """Some fits, whose designs are made where they are fitted."""

    fits: int
    make: Callable[[], list[Any]]
    fit: Callable[[Spec, Any, Pulse], Records] = fit_piece  # of each thing that is made


def cut(spec: Spec, design: Design, sizes: Ints, most_rows: int = 0) -> Iterator[range]:
    """The fits of each slab, from their numbers of rows and a design like theirs.

    Threads wait on each other for Python's share of each slab, so those of quick fits grow towards
    `most_rows`.
    """
    width = (len(design.main.names) + 2) * len(design.parts)
    rows = min(SLAB_ROWS, SLAB_CELLS // width)
    most = min(SLAB_CELLS // width**2, 4096)
    if not spec.stacked_rows(design):
        most = min(most, len(sizes) // TASKS)
    elif design.random and (
        spec.family.shaped
        or spec.family.has_levels
        or len(design.parts) + len(design.random[0].matrix.names) > 1
    ):
        rows //= 8  # these take long, so smaller slabs share the work better
    elif not design.random:
        rows = max(rows, min(4 * rows, 2 * SLAB_CELLS // width, most_rows))
    ends, first = np.cumsum(sizes), 0
    while first < len(sizes):
        last = int(ends.searchsorted(ends[first] - sizes[first] + rows, "right"))
        yield (fits := range(first, max(first + 1, min(last, first + most))))
        first = fits.stop


def check_fits(count: int) -> int:
    if count > MOST_REPLICATES:
        raise ModelError(
            f"A batch is limited to {MOST_REPLICATES:,} fits, and this one has {count:,}; "
            "fit it in parts."
        )
    return count


def _fit_slabs(
    spec: Spec, slabs: Sequence[Slab], pulse: Pulse = lambda fits: None
) -> list[Records]:
    return [slab.fit(spec, piece, pulse) for slab in slabs for piece in slab.make()]


def _gather(
    pending: list[futures.Future], collect: Callable[[int, futures.Future], list[_Table]]
) -> list[_Table]:
    tables = []
    for k, future in enumerate(pending):
        while not future.done():  # without a timeout, Windows would not see Ctrl-C
            futures.wait([future], 0.1)
        tables += collect(k, future)
    return tables


def on_threads(tasks: Sequence[Callable[[], list[_Table]]], threads: int) -> list[_Table]:
    """All that the tasks give, in order."""
    pool = futures.ThreadPoolExecutor(threads)
    try:
        pending = [pool.submit(task) for task in tasks]
        tables = _gather(pending, lambda _, future: future.result())
    except BaseException:
        pool.shutdown(wait=False, cancel_futures=True)  # those running stop at their next pulse
        raise
    pool.shutdown()
    return tables


def _on_executor(spec: Spec, slabs: Sequence[Slab], executor: Any, pulse: Pulse) -> list[Records]:
    """Dask runs a dead worker's tasks again. What an executor gives up on is done here."""
    lost: tuple[type[BaseException], ...] = (futures.BrokenExecutor,)
    if hasattr(executor, "get_executor"):
        from distributed import KilledWorker

        executor, lost = executor.get_executor(pure=False), (KilledWorker,)
    count = min(TASKS, len(slabs))
    tasks = [slabs[len(slabs) * k // count : len(slabs) * (k + 1) // count] for k in range(count)]

    def collect(k: int, future: futures.Future) -> list[Records]:
        try:
            tables = future.result()
        except lost:
            return _fit_slabs(spec, tasks[k], pulse)
        except (PicklingError, AttributeError) as error:
            if "pickle" not in str(error) and "local object" not in str(error):
                raise
            raise ModelError(
                f"This executor cannot send the work to its workers ({error}); define the design "
                "function at the top level of a module, or use threads or Dask."
            ) from error
        pulse(sum(slab.fits for slab in tasks[k]))
        return list(tables)

    pending: list[futures.Future] = []
    try:
        for task in tasks:
            try:
                pending.append(executor.submit(_fit_slabs, spec, task))
            except futures.BrokenExecutor:
                break
        tables = _gather(pending, collect)
    finally:
        for future in pending:
            future.cancel()
    return tables + [t for task in tasks[len(pending) :] for t in _fit_slabs(spec, task, pulse)]


def run(
    spec: Spec, slabs: Sequence[Slab], names: tuple[str, ...] | None, executor: Any = None
) -> Records:
    if not (
        executor is None
        or isinstance(executor, futures.Executor)
        or hasattr(executor, "get_executor")
    ):
        raise ModelError(
            "executor must be a dask.distributed.Client or a concurrent.futures.Executor, "
            f"not {type(executor).__name__}."
        )
    if executor is not None and spec.options.threads is not None:
        raise ModelError("An executor sets the number of workers itself; leave threads= out.")
    threads = min(thread_count(spec.options.threads), len(slabs))
    progress = Progress(sum(slab.fits for slab in slabs))
    try:
        if executor is not None:
            tables = _on_executor(spec.threaded(1), slabs, executor, progress)
        elif threads > 1:
            fit = partial(_fit_slabs, spec.threaded(1), pulse=progress)
            tables = on_threads([partial(fit, [slab]) for slab in slabs], threads)
        else:
            tables = _fit_slabs(spec, slabs, progress)
    finally:
        progress.stop()
    table = join(tables, names)
    if len(table.errors) == len(table.coef) and isinstance(table.errors[0], ModelError):
        raise table.errors[0]  # the model is at fault, not the rows
    return table
