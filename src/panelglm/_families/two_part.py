"""Counts with a logit of their own for the zeros: zero-inflated and hurdle families."""

from abc import abstractmethod
from collections.abc import Callable
from functools import cache, cached_property

import numpy as np
from numpy.random import Generator

from panelglm._design import MAIN, ZERO, Floats, Mask
from panelglm._errors import DataError
from panelglm._families.base import (
    FAR,
    Boundary,
    Family,
    OverRows,
    Pilot,
    Predictors,
    pushed,
)
from panelglm._families.binary import LOGISTIC
from panelglm._families.counts import Counts, Poisson
from panelglm._families.links import LOG, LOGIT
from panelglm._families.negbin import NegativeBinomial
from panelglm._families.truncated import TruncatedNegativeBinomial, TruncatedPoisson
from panelglm._parameters import Block, Parameters
from panelglm._rows import ByFit, Outcome, Rows, Target

_BLOCKS = Block(MAIN, "count_"), Block(ZERO, "zero_", feeds=((1, -1, 1.0),))


class TwoPart(Counts):
    links = (LOG,)
    formula_options = {"two_part": True}
    absorbs = False
    summary_residuals = "pearson"
    instead_of_strata = '(1 | id), or "poisson" with cluster='
    sign: int  # of the zero part's predictor, in the log odds of a draw from the count part

    @property
    def predictor_count(self) -> int:
        return 2 + self.has_theta

    def blocks(self, own_intercept: bool) -> tuple[Block, ...]:
        return _BLOCKS

    def class_weights(self, rows: Rows) -> Floats:
        return rows.weight_by_class(rows.y, 2)

    def fractional(self, rows: Rows) -> None:
        self.require_whole(rows)

    def lacks_a_class(self, outcome: Outcome) -> DataError:
        assert outcome.by_class is not None
        lacking = "positive counts" if outcome.by_class[0] else "zeros"
        return DataError(
            f'family="{self.name}" needs both zeros and positive counts, but '
            f'{outcome.target.name!r} has no {lacking}; use "poisson" or "negbin".'
        )

    def at_own_means(self, counts: Floats, predictors: Floats) -> Floats:
        predictors[1] = self.sign * np.where(counts > 0, 50.0, -50.0)
        return super().at_own_means(counts, predictors)

    def boundary(self, found: Boundary, parameters: Parameters, over: OverRows) -> Boundary:
        return super().boundary(self.falling_with_theta(found, parameters), parameters, over)

    def limiting(self, at: Predictors, drift: Predictors) -> Predictors:
        assert at.second is not None and drift.second is not None
        counts = self.limiting_counts(at, drift)
        return counts._replace(second=pushed(at.second, drift.second, FAR))

    def limiting_counts(self, at: Predictors, drift: Predictors) -> Predictors:
        return super().limiting(at, drift)

    @abstractmethod
    def count_mean(self, at: Predictors) -> Floats: ...

    def mean(self, at: Predictors) -> Floats:
        assert at.second is not None
        counted = LOGIT.inverse(self.sign * at.second)[0]
        # A certain zero outweighs an infinite count.
        return np.where(counted > 0, self.count_mean(at), 0.0) * counted

    def is_direct(self, at: Predictors) -> bool:
        return False

    def mean_slopes(self, at: Predictors, mean: Callable[[Predictors], Floats]) -> list[Floats]:
        assert at.second is not None
        expected = mean(at)
        growth = expected * self.count_growth(at)
        return [growth, expected * self.sign * LOGIT.inverse(-self.sign * at.second)[0]]

    def count_growth(self, at: Predictors) -> Floats | float:
        """The slope of log `count_mean` in the count part's predictor."""
        return 1.0

    def pearson(self, y: Floats, at: Predictors, mean: Floats) -> Floats:
        return self.pearson_with_zeros_changed(y, at, mean)

    def draw(self, at: Predictors, weights: Floats | None, rng: Generator) -> Floats:
        assert at.second is not None
        counts = self.draw_counts(at, self.sign > 0, rng)
        event = rng.random(len(counts)) < LOGIT.inverse(at.second[0])[0]
        return counts * (event == (self.sign > 0))

    def modelled(self, target: Target, two_columns: bool) -> str:
        event = f"{target.name} > 0" if self.sign > 0 else "excess zero"
        return f"count part: log mean; zero part: logit of P({event})"

    def ratio_of(self, block: Block) -> str:
        return "odds" if block.part == ZERO else "rate"


class ZeroInflatedPoisson(TwoPart):
    """p [y = 0] + (1 - p) f(y), where logit(p) is the zero part."""

    likelihood_kernel, sign = "INFLATED", -1
    towards_zero = -1, 1
    plateaus, bounded_parameters = (ZERO,), 1

    @property
    def rugged(self) -> bool:
        return True

    def has_on_boundary(self, other: Family) -> bool:
        simpler = (Poisson, NegativeBinomial, ZeroInflatedPoisson)[: 3 if self.has_theta else 1]
        return any(other.same_as(kind(other.name, LOG)) for kind in simpler)

    def pilots(self, parameters: Parameters) -> tuple[Pilot, ...]:
        apart = _NegativeBinomialApart if self.has_theta else _PoissonApart
        return (Pilot(_made(apart), lowered=ZERO),)  # the counts explain some of the zeros

    def is_idle(self, block: Block, coefficients: Floats) -> bool:
        own = coefficients[block.indices]
        return block.part == ZERO and own[0] == -np.inf and bool(np.isnan(own[1:]).all())

    def count_mean(self, at: Predictors) -> Floats:
        return LOG.inverse(at.eta)[0]

    def boundary(self, found: Boundary, parameters: Parameters, over: OverRows) -> Boundary:
        found, zero = super().boundary(found, parameters, over), parameters.blocks[1]
        if over(_rows_with_excess_zeros, found.values[zero.indices]):
            return found
        found.separated[zero.indices] = False
        if zero.intercept:  # its slopes then have no meaning
            found.aliased[zero.slopes] = True
            found.values[zero.indices] = found.direction[zero.indices] = 0
            found.values[zero.positions.start], found.direction[zero.positions.start] = -100.0, -1.0
        note = "The zero part is on its boundary: there are no excess zeros."
        return found._replace(notes=(*found.notes, note))


def _rows_with_excess_zeros(rows: Rows, coefficients: Floats) -> ByFit:
    return (rows.design.parts[ZERO].linear(coefficients, len(rows.y)) >= -12).sum()


class ZeroInflatedNegativeBinomial(ZeroInflatedPoisson):
    has_theta, bounded_parameters = True, 2


class _PoissonApart(ZeroInflatedPoisson):
    """The counts, and a logit of their zeros, each as if it were alone."""

    likelihood_kernel = "APART"

    def pilots(self, parameters: Parameters) -> tuple[Pilot, ...]:
        return ()

    def baselines(self, outcome: Outcome, offset: ByFit) -> dict[int, ByFit]:
        assert outcome.by_class is not None
        zeros = LOGIT.near(outcome.by_class.T[0] / outcome.weight)
        return super().baselines(outcome, offset) | {1: zeros}


class _NegativeBinomialApart(_PoissonApart):
    has_theta = True


@cache
def _made(kind: type[Counts]) -> Counts:
    return kind("", LOG)


class HurdlePoisson(TwoPart):
    """1 - p if y = 0, else p f(y) / (1 - f(0)), where logit(p) is the zero part."""

    likelihood_kernel, sign = "HURDLE", 1
    towards_zero = 0, -1

    def has_on_boundary(self, other: Family) -> bool:
        return self.has_theta and other.same_as(HurdlePoisson(other.name, LOG))

    def pilots(self, parameters: Parameters) -> tuple[Pilot, ...]:
        counts = _made(NegativeBinomial if self.has_theta else Poisson)
        return Pilot(counts, MAIN, self._count_rows), Pilot(LOGISTIC, ZERO, self._gate_rows)

    def _count_rows(self, rows: Rows) -> Rows:
        return rows._replace(weights=self.informative_weights(rows))

    def _gate_rows(self, rows: Rows) -> Rows:
        return rows._replace(y=(rows.y > 0).astype(float))

    def informative_weights(self, rows: Rows) -> Floats:
        return rows.weights_within(rows.y > 0)

    def pins_effect(self, low: Floats, high: Floats) -> Mask:
        return high > 1

    def at_own_means(self, counts: Floats, predictors: Floats) -> Floats:
        predictors[1] = np.where(counts > 0, 50.0, -50.0)
        return self.best_means(counts, predictors)  # truncation moves them below the counts

    @cached_property
    def positive_part(self) -> TruncatedPoisson:
        kind = TruncatedNegativeBinomial if self.has_theta else TruncatedPoisson
        return kind(self.name, LOG, shape_formula=self.shape_formula)

    def limiting_counts(self, at: Predictors, drift: Predictors) -> Predictors:
        return self.positive_part.limiting(at, drift)

    def count_mean(self, at: Predictors) -> Floats:
        return self.positive_part.mean(at)

    def count_growth(self, at: Predictors) -> Floats:
        return self.positive_part.growth(at)

    def averaged_mean(self, at: Predictors) -> None:
        return None


class HurdleNegativeBinomial(HurdlePoisson):
    has_theta, bounded_parameters, shape_moves_mean = True, 1, True
