"""What ordinal and multinomial responses share: a chance for each level."""

from typing import ClassVar, Self

import numpy as np
import pandas as pd
from numpy.random import Generator

from panelglm._design import Design, Floats, Ints
from panelglm._errors import DataError, ModelError
from panelglm._families.base import AddUp, Family, Predictors
from panelglm._formula.values import objects, parse_numbers
from panelglm._kernels import core
from panelglm._options import Options
from panelglm._rows import ByFit, Outcome, Rows, Target


def draw_levels(chances: Floats, rng: Generator) -> Ints:
    """From chances of levels by rows."""
    cumulative = chances.cumsum(axis=0)
    return (rng.random(chances.shape[1]) * cumulative[-1] >= cumulative[:-1]).sum(axis=0)


class Categorical(Family):
    """The kernel codes the base level as 0, and the others in their own order after it."""

    support = (0.0, 1.0)
    has_classes = has_levels = True
    absorbs = False
    summary_residuals = None
    most_levels: ClassVar[int]

    def with_levels(self, levels: tuple[str, ...], base: int, options: Options) -> Self:
        return self.but(levels=levels, base=base)

    def on_levels(self, design: Design, options: Options, add_up: AddUp = np.asarray) -> Self:
        """A level without rows, as in one fit of a batch, is left out."""
        response, reference = design.response, options.reference
        assert response is not None
        if response.levels is None or response.classes is None:
            raise ModelError('cbind() gives successes and failures, which needs family="binomial".')
        unordered = self.ordered and not response.ordered and response.levels != ("FALSE", "TRUE")
        numbers = parse_numbers(objects(response.levels)) if unordered else None
        if numbers is not None and len(set(numbers[np.isfinite(numbers)])) < len(numbers):
            shown = ", ".join(f'"{level}"' for level in response.levels[:6])
            raise DataError(
                f"The levels of {response.name!r} have no order. Give it, lowest first, as in "
                f"factor({response.name}, levels = c({shown})), or use an ordered categorical."
            )
        counts = core.class_totals(response.values, None, len(response.levels))
        present = add_up(counts).nonzero()[0].tolist()
        if numbers is not None:  # levels that are all numbers have the numbers' order
            present.sort(key=numbers.item)
        levels = tuple([response.levels[k] for k in present])
        if not 2 <= len(levels) <= self.most_levels:
            raise DataError(
                f'family="{self.name}" needs 2 to {self.most_levels} levels, but '
                f"{response.name!r} has {len(levels)}; recode it, or choose another family."
            )
        if reference is None:
            return self.with_levels(levels, 0, options)
        for base, k in enumerate(present):
            if np.isscalar(reference) and reference in (levels[base], response.classes[k]):
                return self.with_levels(levels, base, options)
        raise ModelError(
            f"reference={reference!r} is not a level of {response.name!r}; "
            f"choose from {', '.join(levels)}."
        )

    def read(
        self, design: Design, starts: Ints | None = None, add_up: AddUp = np.asarray
    ) -> tuple[Rows, Outcome]:
        response, rows = design.response, self.code(design, starts, add_up)
        assert response is not None and response.classes is not None
        classes = response.classes
        if response.levels != self.levels:
            classes = classes[pd.Index(response.levels).get_indexer(self.levels)]
        outcome = rows.summarise(Target(response.name, self.levels, classes))[0]
        return rows, outcome._replace(by_class=rows.weight_by_class(rows.y, len(self.levels)))

    def code(self, design: Design, starts: Ints | None, add_up: AddUp) -> Rows:
        response, weights = design.response, design.weights
        assert response is not None
        y = response.values
        if response.levels != self.levels:
            y = pd.Index(self.levels).get_indexer(response.levels)[y.astype(np.intp)]
            if (y < 0).any():
                raise DataError(
                    f"{response.name!r} has a level that the fit has not seen; drop those rows."
                )
            y = y.astype(float)
        if self.base:
            y = np.where(y == self.base, 0.0, y + (y < self.base))
        return Rows(design, y, weights, None, starts)

    def constant(self, rows: Rows) -> ByFit:
        return 0.0

    def saturated(self, rows: Rows, log_shape: Floats | float) -> Floats:
        return np.zeros(len(rows.y))

    def is_direct(self, at: Predictors) -> bool:
        return False

    def pearson(self, y: Floats, at: Predictors, mean: Floats) -> Floats:
        sizes = self.observed(y)
        for own, chance in zip(sizes, mean, strict=True):  # a level at a time, to save memory
            own[:] = np.abs(own - chance) / np.sqrt(np.maximum(chance * (1 - chance), 1e-300))
        return sizes

    def observed(self, y: Floats) -> Floats:
        codes = np.insert(np.arange(1, len(self.levels)), self.base, 0)
        return (y == codes[:, None]).astype(float)

    def draw(self, at: Predictors, weights: Floats | None, rng: Generator) -> Floats:
        return draw_levels(self.mean(at), rng).astype(float)
