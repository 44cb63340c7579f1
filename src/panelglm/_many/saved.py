"""What a saved batch holds: its table, and each fit as a saved fit, or a stack's all together."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import numpy as np
import pandas as pd

from panelglm._batch.kept import BY_FIT, Kept, reference_at
from panelglm._batch.records import Records
from panelglm._design import Ints
from panelglm._errors import DataError, FormulaError, ModelError, PanelGLMError
from panelglm._formula.storage import dump_labels, load_labels
from panelglm._many.origins import Origin
from panelglm._results.fitted import Fitted
from panelglm._storage import schema
from panelglm._storage.codecs import (
    FLAG,
    FLOATS,
    INTEGER,
    REFERENCE,
    TEXT,
    Codec,
    check,
    mapping,
    optional,
    record,
    sequence,
)

_ERRORS = {kind.__name__: kind for kind in (DataError, FormulaError, ModelError, PanelGLMError)}


def _write_level(level: pd.Index) -> dict[str, Any]:
    timed = level.dtype.kind in "Mm"
    labels = level.astype("int64").tolist() if timed else dump_labels(level.tolist())
    return {"name": level.name, "labels": labels, "time": str(level.dtype) if timed else None}


def _read_level(stored: Any) -> pd.Index:
    level = pd.Index(load_labels(stored["labels"]).tolist(), name=TEXT.read(stored["name"]))
    return level if stored["time"] is None else level.astype(TEXT.read(stored["time"]))


_BATCH = record(
    SimpleNamespace,
    keys=sequence(Codec(_write_level, _read_level)),
    table=record(Records, names=sequence(TEXT), coef=FLOATS, se=FLOATS, df=FLOATS, facts=FLOATS),
    origin=record(SimpleNamespace, by=sequence(TEXT), responses=FLAG),
    errors=sequence(record(SimpleNamespace, fit=INTEGER, kind=TEXT, message=TEXT)),
)
_RUN = record(
    SimpleNamespace,
    fits=sequence(INTEGER, list),
    general=FLAG,
    fitted=Codec(schema.encode, schema.decode),
    stack=optional(
        record(
            SimpleNamespace,
            numbers=mapping(optional(FLOATS)),
            clusters=mapping(FLOATS),
            reference=REFERENCE,
        )
    ),
)


def _stack(kept: Kept, places: Ints) -> SimpleNamespace:
    fitted = kept.fitted
    estimates, covariance = fitted.estimates, fitted.estimates.covariance
    numbers = {name: getattr(estimates, name) for name in BY_FIT}
    numbers |= {"df": covariance.df, "events": fitted.known["events"]}

    def cut(own: dict[str, Any]) -> dict[str, Any]:
        return {name: each[places] if np.ndim(each) else each for name, each in own.items()}

    shared = covariance.matrix.ndim == 2
    return SimpleNamespace(
        numbers=cut(numbers)
        | {"matrix": covariance.matrix if shared else covariance.matrix[places]},
        clusters=cut(covariance.clusters),
        reference=reference_at(fitted.reference, places),
    )


def _runs(
    kept: Kept, origin: Origin, completed: Callable[[Kept, int], Fitted]
) -> Iterator[SimpleNamespace]:
    # A covariance's own reference shows rows until it is made discreet, which is done fit by fit.
    # Nor has a stack's record a place for factors.
    own = kept.fitted.estimates.covariance
    stacked = kept.places is not None and own.reference is own.factored is None
    together = origin.complete(kept) & stacked
    for chosen in [*kept.fits[~together, None], *[kept.fits[together]] * bool(together.any())]:
        stack = _stack(kept, kept.place(chosen)) if len(chosen) > 1 else None
        fitted = completed(kept, chosen[0])
        yield SimpleNamespace(fits=chosen, general=kept.general, fitted=fitted, stack=stack)


def encode(
    keys: pd.Index,
    table: Records,
    origin: Origin,
    causes: dict[int, PanelGLMError],
    completed: Callable[[Kept, int], Fitted],
) -> dict[str, Any]:
    errors = [
        SimpleNamespace(
            fit=k, kind=next(n for n, kind in _ERRORS.items() if isinstance(e, kind)), message=e
        )
        for k, e in causes.items()
    ]
    levels = [keys.get_level_values(k) for k in range(keys.nlevels)]
    batch = SimpleNamespace(keys=levels, table=table, origin=origin, errors=errors)
    runs = [_RUN.write(own) for kept in table.kept for own in _runs(kept, origin, completed)]
    return {"batch": _BATCH.write(batch), "fits": runs}


def _kept(run: Any) -> Kept:
    fitted, stack, fits = run.fitted, run.stack, np.array(run.fits, np.intp)
    if stack is None:
        return Kept(fitted, fits[:1], general=run.general)
    numbers, count, size = stack.numbers, len(fits), len(fitted.estimates.values)
    by_fit = [own for name, own in numbers.items() if name not in ("values", "matrix")]
    by_fit += [*stack.clusters.values(), *vars(stack.reference).values()]
    check(
        run.general
        and (np.diff(fits) > 0).all()
        and numbers["values"].shape == (count, size)
        and numbers["matrix"].shape in ((count, size, size), (size, size))
        and all(np.shape(own) in ((), (count,)) for own in by_fit),
        "a stack's numbers do not line up",
    )
    numbers = {
        name: own if own is None or own.ndim else own.item() for name, own in numbers.items()
    }
    covariance = fitted.estimates.covariance._replace(
        matrix=numbers["matrix"], df=numbers["df"], clusters=stack.clusters
    )
    estimates = fitted.estimates._replace(**{n: numbers[n] for n in BY_FIT}, covariance=covariance)
    known = fitted.known | {"reference": stack.reference, "events": numbers["events"]}
    fitted = replace(fitted, estimates=estimates, known=known)
    return Kept(fitted, fits, np.arange(count), True)


def decode(content: Any) -> tuple[pd.Index, Records, Origin]:
    """Raises LookupError, TypeError or ValueError unless the parts fit together."""
    found = _BATCH.read(content["batch"])
    keys = found.keys[0] if len(found.keys) == 1 else pd.MultiIndex.from_arrays(found.keys)
    table = found.table
    table.errors = {own.fit: _ERRORS[own.kind](own.message) for own in found.errors}
    table.kept = [_kept(run) for run in sequence(_RUN).read(content["fits"])]
    fits = np.concatenate([list(table.errors), *(kept.fits for kept in table.kept)])
    check(
        table.coef.shape == table.se.shape == table.df.shape == (len(keys), len(table.names))
        and table.facts.shape == (len(keys), 3)
        and len(found.origin.by) in (0, keys.nlevels)
        and np.array_equal(np.sort(fits), np.arange(len(keys))),
        "the fits do not match their keys",
    )
    return keys, table, Origin(table.kept[0].fitted.recipe, **vars(found.origin))
