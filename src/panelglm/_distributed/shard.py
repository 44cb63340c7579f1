"""On a worker: a partition's design, and its share of each model that the client names."""

import copy
import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from panelglm._design import Design, Floats, Matrix, RandomTerm
from panelglm._distributed.sketch import Moments, extent, on_columns
from panelglm._errors import UninformativeError
from panelglm._families import Family
from panelglm._models.absorbed import Absorbed
from panelglm._models.basis import Basis
from panelglm._models.estimate import model_class
from panelglm._models.layout import second_matrix
from panelglm._models.model import Model
from panelglm._models.outcome import Outcome
from panelglm._models.pooled import Pooled
from panelglm._models.random import Random
from panelglm._options import Options
from panelglm._results.state import groupings


class Summary(NamedTuple):
    family: Family
    design: Design  # each column is its `extent`, and an offset is its least and its mean
    outcome: Outcome  # `weights` are the totals by level, or of zeros and of positive counts
    groups: int


class Request(NamedTuple):
    """Enough to build a model's share from the shard alone, as after a worker's death."""

    key: str
    family: Family
    options: Options
    bases: tuple[Basis, ...]
    origins: tuple[Floats, ...]
    random: tuple[RandomTerm, ...]
    response_scale: float | None
    parent: "Request | None"  # a pooled model, if this is one of those that give it a start


def with_matrices(design: Design, change: Callable[[str, Matrix], Matrix]) -> dict[str, Any]:
    """The fields of a design, with each matrix changed."""
    fixed = {name: getattr(design, name) for name in ("main", "zero", "nominal")}
    random = [dataclasses.replace(t, matrix=change("random", t.matrix)) for t in design.random]
    changed = {name: matrix and change(name, matrix) for name, matrix in fixed.items()}
    return changed | {"random": tuple(random)}


def weight_by_kind(
    family: Family, y: Floats, weights: Floats | None, levels: tuple[str, ...] | None
) -> Any:
    """The total weight of each level, or of the zeros and of the positive counts."""
    kinds = y if family.categorical else y > 0
    return np.bincount(kinds.astype(np.intp), weights, len(levels) if levels else 2)


class _RandomShare(Random):
    def _check_group(self, name: str, count: int, width: int) -> None:
        """The client checks the counts of all the data."""


class Share:
    """A model on one partition, with the kernels that are slow to make."""

    def __init__(self, model: Model, objection: UninformativeError | None = None) -> None:
        self.model, self.objection = model, objection
        # Groups whose outcome never varies still inform a random effect, if others' do vary.
        self.idle = objection is not None and not isinstance(model, Random)
        self.key = ""
        self.bundles: Any = None
        self.kernel: Any = None

    def objective(self, key: str, settings: dict[str, Any]) -> Any:
        if key != self.key:
            model = self.model
            vars(model).update(settings)
            if isinstance(model, Random):
                self.bundles = self.bundles or model.bundles()
                self.kernel = model.objective(self.bundles)
            else:
                self.kernel = model.objective()
            self.key = key
        return self.kernel

    def uninformative(self) -> tuple[dict[str, int], str | None]:
        model, counts = self.model, self.model.uninformative
        if self.idle:
            [group] = groupings(model.design)
            counts = {group.name: group.count}
            if isinstance(model, Absorbed):  # which does not count those of weight zero
                counts[group.name] = int(np.count_nonzero(model.limits[0]))
        return counts, None if self.objection is None else str(self.objection)

    def effects(self, theta: Floats) -> Floats:
        if self.idle and isinstance(self.model, Absorbed):
            return self.model.limits[0][:, None]
        return next(iter(self.model.effects(theta).values()))

    def moments(self) -> list[Moments]:
        """Of the main and nominal columns; of the zero part's; of the main ones within groups."""
        model, design = self.model, self.model.design

        def of(x: Any, weights: Floats | None) -> Moments:
            weights = np.ones(design.rows) if weights is None else weights
            return Moments.of(np.reshape(x, (-1, design.rows)), weights)

        weights, residualise = model.informative_weights(), model.residualiser()
        main, nominal = design.main.columns, design.nominal.columns if design.nominal else ()
        within: Any = ()
        if residualise and main:
            within = residualise(np.array([column - column[0] for column in main]))
        zero = design.zero.columns if design.zero else ()
        return [of(main + nominal, weights), of(zero, model.outcome.weights), of(within, weights)]


class Shard:
    def __init__(self, design: Design, outcome: Outcome) -> None:
        self.design, self.outcome = design, outcome
        self.latest: tuple[str, Share] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"latest": None}  # kernels do not pickle, and are made again

    def __sizeof__(self) -> int:
        matrices = self.design.main, self.design.zero, self.design.nominal
        return 8 * self.design.rows * (2 + sum(len(m.columns) for m in matrices if m))

    def summary(self, family: Family) -> Summary:
        design, outcome = self.design, self.outcome

        def outline(_: str, matrix: Matrix) -> Matrix:
            offset = matrix.offset
            offset = None if offset is None else np.array([offset.min(), offset.mean()])
            return dataclasses.replace(
                matrix, columns=tuple(extent(matrix.columns).T), offset=offset
            )

        none = np.empty(0, np.intp)
        group = next(iter(groupings(design)), None)
        bare: Any = group and dataclasses.replace(group, codes=none, make_labels=none.copy)
        fields = with_matrices(design, outline)
        fields["random"] = tuple(dataclasses.replace(t, group=bare) for t in fields["random"])
        strata, absorbed = design.strata and bare, (bare,) * len(design.absorbed)
        outlined = Design(design.rows, None, strata=strata, absorbed=absorbed, **fields)
        totals = None
        if family.categorical or family.two_part:
            totals = weight_by_kind(family, outcome.y, outcome.weights, outcome.levels)
        trials = np.array([design.rows if outcome.trials is None else outcome.trials.sum()])
        outcome = outcome._replace(y=np.empty(0), weights=totals, trials=trials)
        return Summary(family, outlined, outcome, group.count if group else 0)

    def share(self, request: Request) -> Share:
        latest = self.latest
        if latest is None or latest[0] != request.key:
            self.latest = latest = None  # frees the last model's memory first
            self.latest = latest = request.key, self._build(request)
        return latest[1]

    def _build(self, request: Request) -> Share:
        family, design = request.family, self.design
        if request.parent is not None:
            return Share(_starter(self._build(request.parent).model, family))
        matrices = design.main, second_matrix(family, design)
        bases = tuple(
            on_columns(basis, matrix.columns, origin)
            for basis, matrix, origin in zip(request.bases, matrices, request.origins, strict=False)
            if matrix is not None
        )
        # The client's outline of the random slopes gives every partition the same scales for them.
        terms = zip(design.random, request.random, strict=False)
        random = tuple(dataclasses.replace(own, matrix=common.matrix) for own, common in terms)
        outlined = dataclasses.replace(design, random=random)
        kind = _RandomShare if random else model_class(outlined)
        model, objection = kind.__new__(kind), None
        try:
            kind.__init__(model, family, outlined, self.outcome, request.options, bases)
        except UninformativeError as error:
            objection = error
        if isinstance(model, Random):
            columns = design.random[0].matrix.columns
            model.effect_bases = [model.effect_bases[0]._replace(columns=columns)]
            if request.response_scale is not None:
                model.outcome = self.outcome._replace(total_weight=1.0, nobs=1)
                model.log_dispersion = 2 * float(np.log(request.response_scale))
                model._rescale_response()
                model.outcome = self.outcome
        return Share(model, objection)


def _starter(parent: Any, family: Family) -> Pooled:
    """The simpler model of this family that `parent` would fit to find its starting values."""
    found = {}

    def record(own: Family, matrix: Matrix, basis: Basis, outcome: Outcome) -> Floats:
        design = Design(parent.design.rows, None, matrix)
        found[own] = Pooled(own, design, outcome, Options(threads=parent.options.threads), (basis,))
        return np.zeros(basis.size)

    parent = copy.copy(parent)
    parent._part = record
    (parent._regression_start if family.linear else parent._two_part_start)()
    return found[family]
