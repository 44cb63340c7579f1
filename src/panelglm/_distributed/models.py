"""On the client: the usual models and solver, with each pass over the rows sent to the workers."""

import dataclasses
import uuid
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from panelglm._design import Design, Floats, Grouping, Matrix
from panelglm._distributed.partitions import Partitioned
from panelglm._distributed.shard import Request, Share, Summary, with_matrices
from panelglm._distributed.sketch import equivalent_rows, merge_extents
from panelglm._distributed.tasks import gather
from panelglm._errors import UninformativeError
from panelglm._families import UNBOUNDED, Family
from panelglm._formula.groups import group_labels
from panelglm._kernels import core
from panelglm._models.absorbed import Absorbed
from panelglm._models.basis import Basis, Residualiser, standard_basis
from panelglm._models.conditional import Conditional
from panelglm._models.groups import arrange
from panelglm._models.layout import second_matrix
from panelglm._models.model import Model
from panelglm._models.outcome import Outcome
from panelglm._models.pooled import Pooled
from panelglm._models.random import Random
from panelglm._options import Options, check_options
from panelglm._results.state import groupings


@dataclasses.dataclass(frozen=True)
class Outline(Design):
    """The names and counts of all the data. Its columns only give centres and scales."""

    data: Any = None  # a Partitioned


def _on_share(request: Request, function: Callable[[Share], Any], reading: Any) -> Any:
    return function(reading.shard.share(request))


def _on_model(function: Callable[..., Any], arguments: tuple[Any, ...], share: Share) -> Any:
    return 0 if share.idle else function(share.model, *arguments)


def _roughness(key: str, settings: dict[str, Any], share: Share) -> int:
    return -1 if share.idle else share.objective(key, settings).rough


def _evaluate(
    key: str, settings: dict[str, Any], thinning: int, theta: Floats, order: int, share: Share
) -> tuple[Any, ...]:
    if share.idle:
        return 0.0, np.zeros(len(theta)), np.zeros((len(theta), len(theta)))
    objective = share.objective(key, settings)
    objective.select(0, thinning)
    return tuple(objective.evaluate(theta, order))


class _Sum(core.Callback):
    """The partitions' objectives, added in order."""

    def __init__(self, model: "Spread", settings: dict[str, Any]) -> None:
        # The callback holds no reference to this object, so the rows go when the fit ends.
        key, thinning, each = uuid.uuid4().hex, [1], model.each

        def evaluate(theta: Floats, order: int) -> tuple[Any, ...]:
            parts = each(partial(_evaluate, key, settings, thinning[0], theta, order))
            with np.errstate(all="ignore"):  # the solver shortens a step that overflows
                return tuple(sum(values) for values in zip(*parts, strict=True))

        rough = max(each(partial(_roughness, key, settings))) if settings else -1
        super().__init__(evaluate, model.layout.size + model.extra, rough)
        self.thinning, self.sd_count = thinning, model.extra

    def select(self, segment: int = 0, thinning: int = 1) -> None:
        self.thinning[0] = thinning


class _Screen(Model):
    """Finds the aliased columns among a few rows with the covariances of all the data."""

    within: Floats | None = None

    def informative_weights(self) -> None:
        return None

    def residualiser(self) -> Residualiser | None:
        within, main = self.within, self.design.main
        if within is None:
            return None
        scale = standard_basis(main.columns, False, main.intercept).scale
        return lambda _: within * scale[:, None]


class Spread(Model):
    design: Outline
    parent: Request | None = None
    rescaled = False

    def __init__(self, *arguments: Any) -> None:
        self.key = uuid.uuid4().hex
        super().__init__(*arguments)

    def request(self) -> Request:
        design, bases = self.design, self.layout.bases
        origins = tuple(
            np.array([column[0] / 2 + column[1] / 2 for column in matrix.columns])
            * matrix.intercept
            for matrix in (design.main, second_matrix(self.family, design))
            if matrix is not None
        )
        return Request(
            f"{self.key}{self.rescaled}",
            self.family,
            self.options._replace(
                threads=self.options.threads or 1
            ),  # Dask runs tasks side by side
            tuple(basis._replace(columns=()) for basis in bases),
            origins,
            tuple(dataclasses.replace(term, group=None) for term in design.random),  # type: ignore[arg-type]
            self.response_scale if self.rescaled else None,
            self.parent,
        )

    def each(self, function: Callable[[Share], Any]) -> list[Any]:
        return gather(partial(_on_share, self.request(), function), self.design.data.readings)

    def total(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return sum(self.each(partial(_on_model, function, arguments)))

    def objective(self) -> core.Objective:
        return _Sum(self, {})

    def check_informative(self) -> None:
        counts, objections = zip(*self.each(Share.uninformative), strict=True)
        if all(objections):
            raise UninformativeError(objections[0])
        self.uninformative = {name: sum(own[name] for own in counts) for name in counts[0]}

    def effects(self, theta: Floats) -> dict[str, Floats]:
        effects = np.concatenate(self.each(partial(Share.effects, theta=theta)))
        effects[self.design.data.places] = effects.copy()
        return {groupings(self.design)[0].name: effects}

    def screened_bases(self) -> tuple[Basis, ...]:
        found = zip(*self.each(Share.moments), strict=True)
        fixed, zero, within = (equivalent_rows(parts) for parts in found)
        count = len(self.design.main.columns)
        rows = {"main": fixed[:count], "nominal": fixed[count:], "zero": zero}

        def change(name: str, matrix: Matrix) -> Matrix:
            return dataclasses.replace(matrix, columns=tuple(rows.get(name, matrix.columns)))

        design = dataclasses.replace(self.design, **with_matrices(self.design, change))
        screen = _Screen(self.family, design, self.outcome._replace(weights=None), self.options)
        screen.within = within if len(within) else None
        return screen.screened_bases()


class SpreadPooled(Spread, Pooled):
    @classmethod
    def like(cls, model: Model, design: Design) -> "SpreadPooled":
        spread = cls(model.family, design, model.outcome, model.options, model.layout.bases)
        spread.screened = model.screened
        return spread

    def relative(self, family: Family) -> Pooled:
        return self.like(super().relative(family), self.design)

    def _part(self, family: Family, matrix: Matrix, basis: Basis, outcome: Outcome) -> Floats:
        design = Outline(self.design.rows, None, matrix, data=self.design.data)
        model = SpreadPooled(family, design, outcome, self.options, (basis,))
        model.screened, model.parent = self.screened, self.request()
        return model.rough_estimates()


class SpreadConditional(Spread, Conditional):
    def prepare(self) -> None:
        self.check_informative()

    def loglik(self, value: float) -> float:
        return value + float(self.total(Conditional.loglik, 0.0))


class SpreadAbsorbed(Spread, Absorbed):
    def prepare(self) -> None:
        self.check_informative()
        self.factors, self.dummies = [arrange(self.design.absorbed[0])], 0

    def _bias(self, theta: Floats) -> Floats:
        return self.total(Absorbed._bias, theta)


class SpreadRandom(Spread, Random):
    def _check_variation(self) -> None:
        self.check_informative()

    def _pooled(self) -> Pooled:
        return SpreadPooled.like(super()._pooled(), dataclasses.replace(self.design, random=()))

    def _rescale_response(self) -> float:
        self.rescaled = True
        return super()._rescale_response()

    def bundles(self) -> Any:
        """They are on the workers."""

    def objective(self, bundles: Any = None) -> core.Objective:
        return _Sum(self, {"nodes": self.nodes, "origin": self.origin})


def spread_model(data: Partitioned, options: Options) -> Spread:
    family = data.summaries[0].family
    design, outcome = _merge_designs(data, family), _merge_outcomes(data.summaries)
    check_options(options, family, design)
    if family.categorical:
        family = family._replace(levels=len(outcome.levels or ()))
    grouped = SpreadConditional if design.strata else SpreadAbsorbed
    kind = SpreadRandom if design.random else grouped if groupings(design) else SpreadPooled
    return kind(family, design, outcome, options)


def _merge_outcomes(summaries: list[Summary]) -> Outcome:
    """Its rows are one of each level, or the mean, which is all that starting values need."""
    parts = [summary.outcome for summary in summaries]
    weight = sum(part.total_weight for part in parts)
    mean = sum(part.mean * part.total_weight for part in parts) / weight
    totals = [part.weights for part in parts if part.weights is not None]
    return parts[0]._replace(
        y=np.arange(float(len(totals[0]))) if totals else np.array([mean]),
        weights=np.sum(totals, axis=0) if totals else None,
        low=min(part.low for part in parts),
        high=max(part.high for part in parts),
        mean=mean,
        total_weight=weight,
        nobs=sum(part.nobs for part in parts),
        trials=np.concatenate([part.trials for part in parts if part.trials is not None]),
    )


def _merge_designs(data: Partitioned, family: Family) -> Outline:
    designs = [summary.design for summary in data.summaries]
    first, rows = designs[0], [design.rows for design in designs]

    def merge(name: str, matrix: Matrix) -> Matrix:
        parts = [d.random[0].matrix if name == "random" else getattr(d, name) for d in designs]
        columns = merge_extents([np.reshape(part.columns, (-1, 2)).T for part in parts])
        offset = None
        if matrix.offset is not None:
            least, means = np.array([part.offset for part in parts]).T
            typical = np.average(means, weights=rows) if family.link in UNBOUNDED else least.min()
            offset = np.array([typical])
        return dataclasses.replace(matrix, columns=columns, offset=offset)

    fields = with_matrices(first, merge)
    for own in groupings(first):
        keys = data.recipe.constants.groups.get(own.name, ())
        count = sum(summary.groups for summary in data.summaries)
        group = Grouping(own.name, own.codes, count, partial(group_labels, own.name, keys))
        fields["random"] = tuple(dataclasses.replace(t, group=group) for t in fields["random"])
        fields |= {"strata": first.strata and group, "absorbed": (group,) * len(first.absorbed)}
    return Outline(sum(rows), None, data=data, **fields)
