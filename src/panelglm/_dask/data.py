"""The data of a Dask frame, whose passes over the rows all go to the workers."""

import uuid
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np

from panelglm._dask.tasks import gather
from panelglm._design import Design, Floats, Ints, copied
from panelglm._estimation.data import Data, Merge, Respond, Select, derive
from panelglm._kernels import core
from panelglm._rows import Outcome, Rows

Derivations = tuple[tuple[Select, Respond | None], ...]


class Request(NamedTuple):
    """Enough to make a partition's likelihood from its rows alone, as after a worker's death."""

    key: str
    derivations: Derivations
    make: Callable[..., Any]
    arguments: tuple[Any, ...]


class Shard:
    """On a worker: a partition's rows, and the latest likelihood and objective made from them."""

    def __init__(self, rows: Rows) -> None:
        self.rows = rows
        self.latest: dict[str, tuple[str, Any]] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"latest": {}}  # kernels do not pickle, and are made again

    def __sizeof__(self) -> int:
        columns = sum(len(matrix.columns) for matrix in self.rows.design.parts.values())
        return 8 * len(self.rows.y) * (2 + columns)

    def over_rows(
        self, derivations: Derivations, function: Callable[..., Any], *arguments: Any
    ) -> Any:
        rows = self.rows
        for derivation in derivations:
            rows = derive(rows, *derivation)
        return function(rows, *arguments)

    def _kept(self, kind: str, key: str, make: Callable[[], Any]) -> Any:
        if self.latest.get(kind, (None,))[0] != key:
            self.latest.pop("objective", None), self.latest.pop(kind, None)  # frees memory first
            self.latest[kind] = key, make()
        return self.latest[kind][1]

    def call(self, request: Request, method: str, *arguments: Any) -> Any:
        make = partial(self.over_rows, request.derivations, request.make, *request.arguments)
        return getattr(self._kept("likelihood", request.key, make), method)(*arguments)

    def objective(self, request: Request, settings: Any, key: str) -> core.Objective:
        return self._kept("objective", key, partial(self.call, request, "objective", settings))

    def describe(self, *objective: Any) -> tuple[int, int, int]:
        own = self.objective(*objective)
        return own.size, own.rough, own.sd_count

    def evaluate(
        self, objective: tuple[Any, ...], thinning: int, params: Floats, order: int
    ) -> Any:
        own = self.objective(*objective)
        own.select(0, thinning)
        return own.evaluate(params, order)


def _on_shard(method: Callable[..., Any], arguments: tuple[Any, ...], reading: Any) -> Any:
    return method(reading.shard, *arguments)


class _PartitionSum(core.Callback):
    """The partitions' objectives, added in order."""

    def __init__(self, each: Callable[..., list[Any]], *objective: Any) -> None:
        thinning = self.thinning = [1]  # not reached through self, so that no cycle keeps the rows

        def evaluate(params: Floats, order: int) -> tuple[Any, ...]:
            parts = each(Shard.evaluate, objective, thinning[0], params, order)
            with np.errstate(all="ignore"):  # the solver shortens a step that overflows
                return tuple(sum(values) for values in zip(*parts, strict=True))

        size, rough, sd_count = each(Shard.describe, *objective, among=slice(1))[0]
        super().__init__(evaluate, size, rough)
        self.sd_count = sd_count

    def select(self, segment: int = 0, thinning: int = 1) -> None:
        self.thinning[0] = thinning


def _summary(rows: Rows, outcome: Outcome) -> Outcome:
    return rows.summarise(outcome.target)[0]


class Partitioned(Data):
    """`places` are those of the partitions' groups, taken in turn, among the sorted groups."""

    derivations: Derivations = ()

    def __init__(
        self, readings: list[Any], design: Design, outcome: Outcome, places: Ints | None
    ) -> None:
        self.readings, self.design, self.outcome, self.places = readings, design, outcome, places

    def _each(
        self, method: Callable[..., Any], *arguments: Any, among: slice = slice(None)
    ) -> list[Any]:
        return gather(partial(_on_shard, method, arguments), self.readings[among])

    def over_rows(self, function: Callable[..., Any], *arguments: Any, merge: Merge = sum) -> Any:
        return merge(self._each(Shard.over_rows, self.derivations, function, *arguments))

    def bind(self, make: Callable[..., Any], *arguments: Any) -> Request:
        return Request(uuid.uuid4().hex, self.derivations, make, arguments)

    def total(self, bound: Request, method: str, *arguments: Any, merge: Merge = sum) -> Any:
        return merge(self._each(Shard.call, bound, method, *arguments))

    def objective(self, bound: Request, settings: Any) -> core.Objective:
        return _PartitionSum(self._each, bound, settings, uuid.uuid4().hex)

    def derived(self, select: Select, respond: Respond | None = None) -> Self:
        other = copied(self)
        other.derivations += ((select, respond),)
        other.design = self.design.with_parts(select(self.design.parts))
        if respond is not None:
            other.outcome = other.over_rows(_summary, self.outcome, merge=Outcome.merge)
        return other

    def group_effects(self, bound: Request, params: Floats) -> dict[str, Floats]:
        name = self.design.groupings[0].name
        parts = [own[name] for own in self._each(Shard.call, bound, "effects", params)]
        # Only partitions that have separated rows add the columns of a path.
        width = max(own.shape[1] for own in parts)
        for k, own in enumerate(parts):
            parts[k] = np.pad(own, ((0, 0), (0, width - own.shape[1])))
        return {name: self.joined_by_group(parts)}

    def joined_by_group(self, parts: list[Floats]) -> Floats:
        assert self.places is not None
        joined = np.empty((len(self.places), *parts[0].shape[1:]))
        ends = np.cumsum([len(part) for part in parts])
        for part, places in zip(parts, np.split(self.places, ends[:-1]), strict=True):
            joined[places] = part  # one by one, since two more copies would set the client's peak
        return joined
