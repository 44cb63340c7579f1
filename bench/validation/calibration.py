"""Simulation-based calibration of pg.sample (Talts and others, 2018).

Parameters are drawn from fixed proper priors, data from the model, and the true values ranked among
thinned posterior draws. If the posterior is right, every rank is uniform. The first group's effect
is ranked too. The exit status is 1 if a chi-squared test gives a p-value under 0.001.
"""

import argparse
import sys
import time
import warnings

import numpy as np
import pandas as pd
from scipy import special

import panelglm as pg

GROUPS, EACH = 12, 6
RANKS, BINS, THINNING = 100, 10, 4
LEAST_P = 0.001
SHARED = {"x": "normal(0, 1)", "sd(group)": "normal(0, 1)"}
PRIORS = {
    "binomial": SHARED | {"(Intercept)": "normal(0, 1)"},
    "ordinal": SHARED | {"*": "normal(0, 1.5)"},
    "negbin": SHARED | {"(Intercept)": "normal(1, 0.5)", "theta": "exponential(0.3)"},
}


def simulate(family: str, rng: np.random.Generator) -> tuple[dict[str, float], pd.DataFrame]:
    """x is neither centred nor scaled, so that the priors' own scale is put to the test."""
    group = np.repeat(np.arange(GROUPS), EACH)
    x = rng.normal(0.5, 0.6, len(group))
    truth = {"x": rng.normal(), "sd(group)": abs(rng.normal())}
    effects = truth["sd(group)"] * rng.normal(size=GROUPS)
    truth["effect"], eta = effects[0], truth["x"] * x + effects[group]
    if family == "ordinal":
        cuts = np.sort(rng.normal(0, 1.5, 3))
        truth |= dict(zip(("0|1", "1|2", "2|3"), cuts, strict=True))
        y = np.searchsorted(cuts, eta + rng.logistic(size=len(x)))
    elif family == "binomial":
        truth["(Intercept)"] = rng.normal()
        y = rng.binomial(1, special.expit(truth["(Intercept)"] + eta))
    else:
        truth |= {"(Intercept)": rng.normal(1, 0.5), "theta": rng.exponential(1 / 0.3)}
        mean = np.exp(truth["(Intercept)"] + eta)
        y = rng.poisson(rng.gamma(truth["theta"], mean / truth["theta"]))
    return truth, pd.DataFrame({"y": y, "x": x, "group": group})


def replicate(family: str, rng: np.random.Generator) -> tuple[dict[str, int], int]:
    """The ranks, and the divergences. Passing over data sets for what they show leaves ranks
    uniform, so those that lack a level or any variation are drawn again."""
    while True:
        truth, data = simulate(family, rng)
        varies = (data.groupby("group").y.nunique() > 1).any()
        if varies and (family != "ordinal" or data.y.nunique() == 4):
            break
    run = {"chains": 1, "draws": THINNING * (RANKS - 1), "tune": 150, "seed": rng}
    posterior = pg.sample("y ~ x + (1 | group)", data, family, priors=PRIORS[family], **run)
    draws = posterior.draws.assign(effect=posterior.ranef("draws")["group"].iloc[:, 0])[::THINNING]
    return {name: int((draws[name] < truth[name]).sum()) for name in draws}, posterior.divergences


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", default=list(PRIORS), help=", ".join(PRIORS))
    parser.add_argument("--reps", type=int, default=400)
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args()
    if not set(args.families) <= set(PRIORS):
        parser.error(f"the families are {', '.join(PRIORS)}")
    warnings.filterwarnings("ignore", "R-hat|There are fewer|.* divergence", pg.PanelGLMWarning)
    least = 1.0
    for family in args.families:
        rng, start = np.random.default_rng(args.seed), time.process_time()
        ranks, divergences = zip(*(replicate(family, rng) for _ in range(args.reps)), strict=True)
        print(
            f"{family}: {args.reps} data sets, {time.process_time() - start:.0f} s, "
            f"{sum(divergences)} divergences in {np.count_nonzero(divergences)} of them"
        )
        for name, column in pd.DataFrame(ranks).items():
            counts, expected = np.bincount(column * BINS // RANKS, None, BINS), args.reps / BINS
            p_value = special.chdtrc(BINS - 1, ((counts - expected) ** 2).sum() / expected)
            least = min(least, p_value)
            print(f"  {name:12} p = {p_value:.3f}  {counts}", flush=True)
    return int(least < LEAST_P)


if __name__ == "__main__":
    sys.exit(main())
