"""Small unbalanced multilevel designs, some with true variances of zero, against glmmTMB.

Every fit must converge, with a Laplace log-likelihood never below glmmTMB's by more than 1e-4.
"""

import sys

import numpy as np
from against import Case, arguments, r_answers, r_failed_to_converge, tmb_call
from models import TERM, Cell, panel

MARGIN = 1e-4
FAMILIES = [
    ("gaussian", "identity"),
    ("binomial", "logit"),
    ("binomial", "probit"),
    ("poisson", "log"),
    ("negbin", "log"),
    ("gamma", "log"),
    ("zip", "log"),
    ("hurdle_poisson", "log"),
]
STRUCTURES = ["laplace", "slope", "diagonal", "nested", "crossed"]


def design(seed: int) -> Case:
    rng = np.random.default_rng([1, seed])
    cell = Cell(*FAMILIES[seed % len(FAMILIES)], STRUCTURES[seed % len(STRUCTURES)])
    sizes = rng.integers(1, rng.integers(8, 16), rng.integers(10, 30))
    return Case(seed, cell, "x + z", panel(cell, sizes, rng.choice([0, 0.3, 0.7, 1.2]), rng), {})


def main() -> int:
    given = arguments(__doc__, 200)
    cases = [design(seed) for seed in range(given.count)]
    calls = [(tmb_call(c.cell, f"{c.terms} + {TERM[c.cell.effects]}"), c.data) for c in cases]
    converged, gaps = 0, []
    for case, answer in zip(cases, r_answers(calls, given.cache), strict=True):
        fit = case.fit()
        converged += fit.converged
        gaps.append(fit.loglik - (answer.get("loglik") or np.nan))
        if not fit.converged or not gaps[-1] >= -MARGIN or (given.verbose and gaps[-1] > MARGIN):
            theirs = answer.get("error", not r_failed_to_converge(answer))
            print(case, f"gap {gaps[-1]:+.2g}; converged: {fit.converged}, glmmTMB {theirs}")
    below, above = (int((sign * np.array(gaps) > MARGIN).sum()) for sign in (-1, 1))
    print(
        f"{converged} of {len(cases)} converged. Beside glmmTMB's, the log-likelihood is lower in "
        f"{below} and higher in {above} (least gap {np.nanmin(gaps):+.2g}); "
        f"glmmTMB failed on {np.isnan(gaps).sum()}."
    )
    return int(below > 0 or converged < len(cases))


if __name__ == "__main__":
    sys.exit(main())
