"""What the families with a variance function share, with a likelihood or as quasi families."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from panelglm._design import Floats
from panelglm._families.base import Family, Predictors
from panelglm._families.links import Link
from panelglm._kernels import EXPECTED
from panelglm._options import Options
from panelglm._rows import ByFit, Outcome


class WithExpectedInformation(Family):
    """One whose kernel has the expected curvature, from which R's GLMs take their errors."""

    @property
    def has_deviance(self) -> bool:
        return not self.shape_formula

    @property
    def expected_errors(self) -> bool:
        return self.has_deviance

    def pearson(self, y: Floats, at: Predictors, mean: Floats) -> Floats:
        """From the score, which stays finite where the mean and its variance do not."""
        _, d1, d2 = self.derivatives(y, None, self.for_kernel(at, y), EXPECTED)
        return np.abs(d1[:1]) / np.sqrt(np.maximum(-d2[:1], 1e-300))


@dataclass(frozen=True)
class GLM(WithExpectedInformation):
    chosen_variance: bool = False  # by variance=, so that its name does not say which

    likelihood_kernel = "GLM"
    variance_name: ClassVar[str]
    power: ClassVar[int]  # of the mean, in the variance of a small one
    canonical: ClassVar[Link]

    @property
    def expected_errors(self) -> bool:
        return self.link is not self.canonical and not self.shape_formula

    @property
    def title(self) -> str:
        variance = f", variance {self.variance_name}" * self.chosen_variance
        return f"{self.name} ({self.link.name} link{variance})"

    def check_weight_type(self, options: Options) -> None:
        """Any will do."""

    def unit(self, outcome: Outcome) -> ByFit:
        weight = outcome.weight / outcome.nobs
        if not self.profiled:
            return weight
        size, spread = abs(outcome.mean) + 1e-30, outcome.high - outcome.low
        if self.link.unbounded:  # a constant response has no scale but the link's
            size = size + (spread == 0) * (size < 1) * (1 - size)
            spread = spread + (spread == 0) * size
        return 1e-6 * weight * (spread + 1e-6 * size) ** 2 / size**self.power
