"""The user's classes, when scikit-learn renumbers them or strips a categorical of its order.

Its ensembles hand a member 0, 1, 2 and nothing else, which no look at the data tells from a user's
own 0, 1, 2. But they clone the member first, and the call that does so still holds the classes.
"""

import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from traceback import walk_stack
from types import FrameType
from typing import Any, NamedTuple
from uuid import UUID, uuid4

import numpy as np
import pandas as pd

# The functions that clone a member, and the call of each that is given y. Where that call
# overwrites y, its decorator has it at this place among the arguments.
_CALLS = {
    "_BaseVoting": ("VotingClassifier.fit", None),
    "_BaseStacking": ("StackingClassifier.fit", None),
    "_parallel_build_estimators": ("BaseBagging.fit", 1),
    "cross_val_predict": ("cross_val_predict", 2),
}
_RENUMBERING = {"VotingClassifier", "StackingClassifier", "BaggingClassifier"}  # public names
_CLONING = (__name__, "sklearn.base", "sklearn.ensemble._base")
_MARK = "(panelglm's mark)"
_SESSION = uuid4()  # a process's number may recur on another machine


def _outwards(frame: FrameType) -> Iterator[FrameType]:
    return (own for own, _ in walk_stack(frame))


def _every_frame() -> Iterator[FrameType]:
    return (own for top in sys._current_frames().values() for own in _outwards(top))


def _package(frame: FrameType) -> str:
    return frame.f_globals.get("__name__", "").partition(".")[0]


def _callers() -> list[FrameType]:
    """scikit-learn's running calls, which wait in a thread of their own if this one is joblib's."""
    frames = list(_outwards(sys._getframe()))
    packages = map(_package, reversed(frames))
    if next((own for own in packages if own in ("joblib", "sklearn")), None) == "joblib":
        frames = list(_every_frame())
    return [own for own in frames if _package(own) == "sklearn"]


class Fitting(NamedTuple):
    """A frame's address is soon reused, so it gets a mark too. To hold it would hold its data."""

    process: tuple[UUID, int]
    address: int
    mark: UUID

    @classmethod
    def of(cls, frame: FrameType) -> "Fitting":
        return cls((_SESSION, os.getpid()), id(frame), frame.f_locals.setdefault(_MARK, uuid4()))

    def is_running(self) -> bool:
        frames = (own for own in _every_frame() if id(own) == self.address)
        return any(own.f_locals.get(_MARK) == self.mark for own in frames)


@dataclass(frozen=True)
class Labels:
    """An ensemble's sorted classes. They say nothing of data that a member meets after the call."""

    classes: pd.Index
    orders: tuple[pd.CategoricalDtype, ...] = ()  # in place of those, if nothing was renumbered
    call: Fitting | None = None
    sent: bool = False  # by that call to another process, which cannot see whether it still runs

    def if_current(self) -> "Labels | None":
        return self if self.call is None or self.sent or self.call.is_running() else None

    def __reduce__(self) -> tuple[Any, ...]:
        return _received, (self.classes, self.orders, self.call, self.if_current() is not None)


def _received(classes: pd.Index, orders: Any, call: Fitting | None, current: bool) -> Labels:
    away = call is not None and call.process != (_SESSION, os.getpid())
    return Labels(classes, orders, call, current and away)


UNSEEN = Labels(pd.Index([]))


def _is_cloning(frame: FrameType) -> bool:
    return (
        frame.f_code.co_name == "__sklearn_clone__" or frame.f_globals.get("__name__") in _CLONING
    )


def _renumbers(frame: FrameType) -> bool:
    name = frame.f_code.co_name
    if name == "__sklearn_clone__":
        return False
    if name == "cross_val_predict":
        return frame.f_locals.get("method") != "predict"
    return any(kind.__name__ in _RENUMBERING for kind in type(frame.f_locals.get("self")).__mro__)


def _current(held: Labels | None) -> Labels | None:
    """In an ensemble whose cloning was not recognised, codes must not pass for numbers."""
    if held is not None and held.if_current():
        return held
    return UNSEEN if any(map(_renumbers, _callers())) else None


def _call_named(name: str, cloner: FrameType) -> FrameType | None:
    """Under n_jobs, joblib's threads make some of the clones while the call waits in its own."""

    def nearest(frame: FrameType) -> FrameType | None:
        return next((own for own in _outwards(frame) if own.f_code.co_qualname == name), None)

    if (call := nearest(cloner)) is not None:
        return call
    waiting = list(filter(None, map(nearest, sys._current_frames().values())))
    return waiting[0] if len(waiting) == 1 else None


def _target_of(call: FrameType, place: int | None) -> Any:
    if place is None or call.f_back is None:
        return call.f_locals.get("y")
    decorator = call.f_back.f_locals
    return next(iter(decorator.get("args", ())[place:]), decorator.get("kwargs", {}).get("y"))


def _stripped() -> Labels | None:
    """The orders of the categoricals that running calls were given and have made into arrays."""
    calls = [own for own in _callers() if "y" in own.f_code.co_varnames + own.f_code.co_cellvars]
    if not any(type(_target_of(own, None)) is np.ndarray for own in calls):
        return None
    found = {
        dtype: own
        for own in calls
        for dtype in _orders(_target_of(own, 1 if own.f_code.co_name == "fit" else None))
    }
    if not found:
        return None
    return Labels(UNSEEN.classes, tuple(found), Fitting.of([*found.values()][-1]))


def _orders(y: Any) -> list[pd.CategoricalDtype]:
    dtypes = y.dtypes if isinstance(y, pd.DataFrame) else [getattr(y, "dtype", None)]
    return [own for own in dtypes if isinstance(own, pd.CategoricalDtype) and own.ordered]


def _named(classes: np.ndarray, y: Any, labels: Labels | None) -> pd.Index:
    orders = _orders(y)
    if type(y) is np.ndarray and (labels := labels or _stripped()):
        if not labels.orders and y.dtype.kind == "i":
            inside = classes.min() >= 0 and classes.max() < len(labels.classes)
            return labels.classes[classes] if inside else UNSEEN.classes
        orders = [own for own in labels.orders if pd.Index(classes).isin(own.categories).all()]
    if len({tuple(own.categories.get_indexer(classes).argsort()) for own in orders}) > 1:
        return pd.Index(classes, object)  # which has no order
    return pd.Index(classes, orders[0] if orders else None)


def labels_of(classes: np.ndarray, y: Any, held: Labels | None) -> pd.Index:
    """The user's names for these classes of `y`: ordered if theirs are, and empty if unseen."""
    return _named(classes, y, _current(held))


def labels_for_pickle(held: Labels | None) -> Labels | None:
    """A worker process cannot see the call that sends it an estimator, so the orders go along."""
    return held if held and held.if_current() else _stripped()


def labels_for_clone(held: Labels | None) -> Labels | None:
    """Those of the ensemble that is now cloning an estimator, which may be `UNSEEN`.

    The estimator has `held` those of any ensemble around that one.
    """
    cloner = next(own for own in _outwards(sys._getframe()) if not _is_cloning(own))
    owner = cloner.f_code.co_qualname.partition(".")[0]
    if owner not in _CALLS or cloner.f_locals.get("method") == "predict":  # which leaves y as it is
        return _current(held)
    name, place = _CALLS[owner]
    if (call := _call_named(name, cloner)) is None:  # bagging, in a worker process
        y = getattr(cloner.f_locals.get("ensemble"), "classes_", None)
    else:
        y = _target_of(call, place)
    if y is None:
        return UNSEEN
    classes = _named(np.unique(np.asarray(y)), y, held and held.if_current())
    return Labels(classes, (), Fitting.of(call or cloner))
