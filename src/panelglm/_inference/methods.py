"""A fit's tests, intervals and margins."""

import pandas as pd

from panelglm._results import coefficients
from panelglm._results.results import Results


class Inference(Results):
    def tidy(self, level: float = 0.95) -> pd.DataFrame:
        """The coefficient table."""
        return coefficients.wald_table(self._state, level)

    def confint(self, level: float = 0.95) -> pd.DataFrame:
        """Confidence intervals."""
        return self.tidy(level)[["lower", "upper"]]
