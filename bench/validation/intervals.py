"""How often 95% intervals cover the true slope, in seeded simulations of five-period panels.

Each estimator gets data from a model under which it is consistent. The intervals are those that
confint() gives by default, and Wald's where that is a profile. Exits 1 if a coverage lies outside
93% to 97%, a range that is meant for the default number of replicates.
"""

import argparse
import sys
from collections import Counter

import numpy as np
from scipy.special import logit, ndtr

import panelglm as pg

PERIODS, SLOPE = 5, 0.5
# name: formula, family and options
ESTIMATORS = {
    "pooled, clustered": ("marginal ~ x + z", "binomial", {"cluster": "id"}),
    "conditional": ("confounded ~ x + z + strata(id)", "binomial", {}),
    "random intercept": ("mixed ~ x + z + (1 | id)", "binomial", {}),
    "blow-up and cluster": ("grade ~ x + z + strata(id)", "ordinal", {}),
}


def simulate(rng: np.random.Generator, units: int) -> dict[str, np.ndarray]:
    unit = np.repeat(np.arange(units), PERIODS)
    level, effect = rng.normal(size=(2, units))[:, unit]
    x, z = level + rng.normal(size=len(unit)), rng.normal(size=len(unit))
    eta, noise = SLOPE * x - 0.3 * z, rng.logistic(size=len(unit))
    # Logistic in each row but correlated within a unit, so that the pooled slope is SLOPE.
    shared = logit(ndtr((effect + rng.normal(size=len(unit))) / np.sqrt(2)))
    confounded = eta + effect + 0.7 * level + noise
    return {
        "id": unit,
        "x": x,
        "z": z,
        "marginal": eta + shared > 0,
        "mixed": eta + effect + noise > 0,
        "confounded": confounded > 0,
        "grade": np.digitize(confounded, [-1.5, 0, 1.5]),
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replicates", type=int, default=2000)
    parser.add_argument("--units", type=int, default=500)
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args()
    if args.replicates < 1 or args.units < 20:
        parser.error("give at least 1 replicate and 20 units")
    rng, covered = np.random.default_rng(args.seed), Counter[tuple[str, str]]()
    for _ in range(args.replicates):
        data = simulate(rng, args.units)
        for name, (formula, family, options) in ESTIMATORS.items():
            fit = pg.fit(formula, data, family, **options)
            for method in ("wald",) if options or family == "ordinal" else ("profile", "wald"):
                lower, upper = fit.confint(method=method).loc["x"]
                covered[name, method] += lower <= SLOPE <= upper
    error = np.sqrt(0.95 * 0.05 / args.replicates)
    print(f"{args.replicates:,} replicates of {args.units:,} units; Monte Carlo error {error:.2%}")
    for (name, method), count in covered.items():
        print(f"{name:20} {method:8} {count / args.replicates:.2%}")
    return int(not all(0.93 <= count / args.replicates <= 0.97 for count in covered.values()))


if __name__ == "__main__":
    sys.exit(main())
