"""The likelihood under several grouping factors, on the one-factor kernel where it has nodes."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.random import Generator

from panelglm._design import Design, Floats, Grouping, Ints
from panelglm._effects.crossed import CrossedIntegral
from panelglm._effects.groups import INTERCEPT_EFFECT, Groups, arrange
from panelglm._effects.independent import independent_units
from panelglm._effects.laplace import JointLikelihood
from panelglm._effects.nested import Innermost, Level, NestedIntegral, numbered
from panelglm._effects.quadrature import draw_steps, proposals
from panelglm._effects.rules import LADDERS, hermite_rule
from panelglm._effects.system import MANY_LEVELS, Cholesky, banded, effect_indices
from panelglm._estimation.likelihood import Settings
from panelglm._kernels import GRADIENT, core

SLACK = 1e-2  # the gradient is the integral's, which a coarse rule's value follows only so far
# By dimension, the nodes that show Laplace's error. Beyond these a rule costs more than the fit.
CHECKING_NODES = {1: 11, 2: 7, 3: 5, 4: 3, 5: 3}


def nested_chain(design: Design) -> list[int] | None:
    """The random terms, finest first, if each lies in the next and only the finest has slopes."""
    terms = design.random
    order = sorted(range(len(terms)), key=lambda k: -terms[k].group.count)
    if len(terms[order[0]].matrix.labels) not in LADDERS:
        return None
    for inner, outer in pairwise(terms[k] for k in order):
        if outer.matrix.columns or inner.group.straddling(outer.group) is not None:
            return None
    return order


class Nesting(NamedTuple):
    groups: Groups  # of the finest factor, under its new numbers
    bundles: core.Bundles
    numbers: list[Ints]
    sizes: list[Ints]


class Crossing(NamedTuple):
    bundles: core.Bundles
    system: Cholesky
    outer: list[int]  # the other random terms, in the order of the equations
    numbers: list[Ints]  # of their levels there
    cells: list[tuple[int, int]]  # see core.CrossedSum


class SeveralLikelihood(JointLikelihood):
    """`modes` has the integrated factor's effects, and then the others' in their rule's order."""

    @cached_property
    def chain(self) -> list[int] | None:
        return nested_chain(self.rows.design)

    def varies_within(self, group: Grouping) -> bool:
        """Whether some group has several levels of the response, or shares of successes."""
        one = np.empty(group.count)
        one[group.codes] = self.y
        return bool((one[group.codes] != self.y).any() or (one != np.floor(one)).any())

    def objective(self, settings: Settings) -> core.Objective:
        if settings.nodes == 1:
            return super().objective(settings)
        size = len(self.layout.entries) + self.layout.variance_count
        if self.chain:
            objective, rough = core.Callback(self._nested(settings).evaluate, size), -1
        else:
            objective = core.Callback(self._crossed(settings).evaluate, size)
            rough = 0 if settings.settled and not self.has_long_levels(settings.integrated) else -1
        objective.slack = SLACK
        return self.mapped(objective, rough)

    def scores(self, params: Floats, settings: Settings) -> tuple[Floats, Grouping | None]:
        if settings.nodes == 1:
            return super().scores(params, settings)
        design, mapping = self.rows.design, self.layout.mapping
        units, point = independent_units(design), self.layout.for_kernel(params)
        if self.chain:
            parts = self._nested(settings).scores(point)
            owners = [design.random[self.chain[-1]].group.owners(units.codes)]
        else:
            parts, crossing = self._crossed(settings).scores(point), self._crossing(settings)
            owners = [design.random[settings.integrated].group.owners(units.codes)]
            for k, numbers in zip(crossing.outer, crossing.numbers, strict=True):
                own = design.random[k].group.owners(units.codes)[numbers.argsort()]
                owners.append(own.repeat(self._width(k)))
        scores = np.zeros((units.count, parts.shape[1]))
        np.add.at(scores, np.concatenate(owners), parts)
        return scores if mapping is None else scores @ mapping, units

    # What both rules need of the one-factor kernel.

    def _width(self, k: int) -> int:
        return len(self.layout.parameters.covariances[k].labels)

    def _split_modes(self, terms: list[int]) -> list[Floats]:
        """Views, as groups by effects."""
        shapes = [(self.rows.design.random[k].group.count, self._width(k)) for k in terms]
        ends = np.cumsum([count * width for count, width in shapes])
        return list(map(np.reshape, np.split(self.modes, ends[:-1]), shapes))

    def _cell_places(self, terms: list[int]) -> list[int]:
        covariances, first = self.layout.parameters.covariances, len(self.layout.entries)
        own = (covariances[k] for k in terms)
        return [first + j for c in own for j in range(c.first, c.first + len(c.cells))]

    def _effects_of(self, k: int, first: int) -> tuple[tuple[int, int, int], ...]:
        """The kernel's entries for a term whose slopes start at that column."""
        matrix = self.rows.design.random[k].matrix
        slopes = [(0, first + j, -1) for j in range(len(matrix.columns))]
        return (*INTERCEPT_EFFECT * matrix.intercept, *slopes)

    def _bundled(
        self, k: int, groups: Groups, extra: int, keys: tuple[Floats, ...]
    ) -> core.Bundles:
        """With `extra` columns of ones before the entries."""
        entries = INTERCEPT_EFFECT * extra + self.layout.entries
        effects, slopes = self._effects_of(k, len(self.columns)), self.rows.design.random[k].matrix
        source = self.source(None, entries, effects, keys, slopes.columns, k)
        return groups.bundles(source, groups.by_size(), len(entries), False)

    def _rule(self, k: int, nodes: int) -> tuple[Any, Floats, Floats]:
        rule = hermite_rule(nodes, self._width(k))
        return self.layout.parameters.covariances[k].cells, rule.nodes, rule.log_weights

    # Nested factors.

    def _nesting(self) -> Nesting:
        assert self.chain
        if (k := self.chain[0]) not in self.bundles:
            chain = [self.rows.design.random[j].group for j in self.chain]
            numbers, sizes = numbered(chain)
            groups = arrange(replace(chain[0], codes=numbers[0][chain[0].codes]))
            self.bundles[k] = Nesting(groups, self._bundled(k, groups, 1, ()), numbers, sizes)
        return self.bundles[k]

    def _nested(self, settings: Settings) -> NestedIntegral:
        assert self.chain
        nesting, (modes, *outer_modes) = self._nesting(), self._split_modes(self.chain)
        rule, remember = self._rule(self.chain[0], settings.nodes), settings.remember

        def make(shifts: Floats, results: Floats, weights: Floats | None) -> core.Objective:
            def kernel() -> core.NestedSum:
                own = core.NestedSum(nesting.bundles, modes, *rule, settings.large, weights)
                own.shift_by(shifts)
                own.write_to(results)
                own.remember = remember
                return own

            return self.threaded(kernel, heavy=True)

        size = 1 + len(self.layout.entries) + len(rule[0])
        level: Any = Innermost(make, len(modes), size)
        counts = settings.outer_nodes or (settings.nodes,) * len(outer_modes)
        for sizes, count, own in zip(nesting.sizes, counts, outer_modes, strict=True):
            level = Level(level, sizes, count, own[:, 0], remember)
        top = self.rows.design.random[self.chain[-1]].group
        weights = np.ones(top.count)
        if self.rows.group_weights is not None:
            weights[top.codes] = self.rows.group_weights
        places = np.array([*range(len(self.layout.entries)), *self._cell_places(self.chain)])
        return NestedIntegral(level, places, weights)

    def draw_effects(
        self, draws: Iterable[tuple[Floats, Generator]], settings: Settings
    ) -> Iterator[dict[str, Floats]]:
        """Given each of these params, from the outermost factor inwards."""
        assert self.chain
        integral, nesting = self._nested(settings._replace(remember=False)), self._nesting()
        covariances, (k, *outer) = self.layout.parameters.covariances, self.chain
        modes = self._split_modes(self.chain)[0]
        kernel = core.EffectDraws(nesting.bundles, modes, *self._rule(k, 1))
        kernel.remember, shifts = False, np.zeros(len(modes))
        kernel.shift_by(shifts)
        for params, rng in draws:
            point = self.layout.for_kernel(params)
            intercepts, shifts[:] = integral.draw(point, 1 + draw_steps(self.family, 1), rng)
            own = np.concatenate([[0.0], point[integral.places[: -len(outer)]]])
            u = kernel.draw(own, proposals(self.family, modes.shape, rng))
            effects = [u @ covariances[k].root(params[self.layout.fixed :]).T]
            effects += [own[:, None] * self.layout.scale for own in intercepts]
            found = zip(self.chain, effects, nesting.numbers, strict=True)
            yield {covariances[j].group: own[numbers] for j, own, numbers in found}

    # Crossed factors.

    def _crossing(self, settings: Settings) -> Crossing:
        if (k := settings.integrated) in self.bundles:
            return self.bundles[k]
        self.bundles.clear()
        terms, outer = self.rows.design.random, [j for j in self.order if j != k]
        inner, others = terms[k].group, [terms[j].group for j in outer]
        numbers = [
            banded(own, inner) if own.count > MANY_LEVELS else np.arange(own.count)
            for own in others
        ]
        others = [
            replace(own, codes=new[own.codes]) for own, new in zip(others, numbers, strict=True)
        ]
        effects, _ = effect_indices([inner, *others], [1, *map(self._width, outer)])
        pattern = core.SparseFactor(effects, inner.count, True)
        system = Cholesky(
            effects, pattern, " and ".join(repr(own.name) for own in (inner, *others))
        )
        keys, cells, slot = list(pattern.places()), [], 0
        for j in outer:
            basis, slopes = self.layout.effect_bases[j], terms[j].matrix.columns
            columns = [-1] * basis.intercept + list(range(len(keys), len(keys) + len(slopes)))
            keys += list(np.ascontiguousarray(basis.standardised(slopes))) if slopes else []
            cells += [
                (slot + b, columns[a]) for a, b in self.layout.parameters.covariances[j].cells
            ]
            slot += len(columns)
        bundles = self._bundled(k, arrange(inner), len(cells), tuple(keys))
        self.bundles[k] = Crossing(bundles, system, outer, numbers, cells)
        return self.bundles[k]

    def _crossed(self, settings: Settings) -> CrossedIntegral:
        k, crossing = settings.integrated, self._crossing(settings)
        modes = self._split_modes([k, *crossing.outer])[0]
        kernel = core.CrossedSum(crossing.bundles, modes, *self._rule(k, settings.nodes))
        kernel.cross_with(crossing.system.pattern, crossing.cells)
        entries = range(len(self.layout.entries))
        places = np.array([*self._cell_places(crossing.outer), *entries, *self._cell_places([k])])
        return CrossedIntegral(
            kernel, crossing.system, places, self.modes[modes.size :], settings.settled
        )

    def laplace_errors(self, params: Floats, settings: Settings, terms: list[int]) -> list[Floats]:
        """For each of these terms, what Laplace's method misses of the gradient in its cells,
        with the other factors' effects held at their last modes.
        """
        design, layout = self.rows.design, self.layout
        order, numbers = self.order, self.numbers if settings.nodes == 1 else []
        if settings.nodes > 1:
            crossing, k = self._crossing(settings), settings.integrated
            order = [k, *crossing.outer]
            numbers = [np.arange(design.random[k].group.count), *crossing.numbers]
        modes, shifts, variances = {}, {}, params[layout.fixed :]
        for k, own, new in zip(order, self._split_modes(order), numbers, strict=True):
            term, modes[k] = design.random[k], own[new]
            effects = (modes[k] @ layout.parameters.covariances[k].root(variances).T).T
            shifts[k] = np.einsum(
                "ai,ai->i", effects[:, term.group.codes], term.matrix.dense(design.rows)
            )
        eta, errors = self.predictors(params), []
        for k in terms:
            term, basis = design.random[k], layout.effect_bases[k]
            offsets = [eta[0] + sum(shifts[j] for j in order if j != k), *eta[1:]]
            table = self.y, self.weights, term.matrix.columns, basis.centre, basis.scale, offsets
            source = core.Source(self.family.kernel, *table, (), self._effects_of(k, 0))
            groups, point = arrange(term.group), layout.for_kernel(params)[self._cell_places([k])]
            bundles = groups.bundles(source, groups.by_size(), 0, False)
            fine, coarse = (
                core.GroupedSum(bundles, modes[k], *self._rule(k, nodes)).evaluate(point, GRADIENT)[
                    1
                ]
                for nodes in (CHECKING_NODES[self._width(k)], 1)
            )
            errors.append(fine - coarse)
        return errors
