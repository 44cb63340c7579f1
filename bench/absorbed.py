"""Time fe() on awkward panels beside fereg: two factors, clustered errors, one thread.

python bench/absorbed.py [shapes] [--rows 500000 5000000]
"""

import argparse
import sys
import warnings

import numpy as np
import pandas as pd
from harness import PEER_PYTHON, Run, launch, report, require

SHAPES = ("plain", "unequal-firms", "unequal-spells", "shuffled", "chain", "wide", "text")


def register(shape: str, rows: int) -> pd.DataFrame:
    """Workers of whom a tenth change firm each year."""
    rng, workers, firms = np.random.default_rng(1), rows // 10, rows // 200
    spells = rng.geometric(0.1, workers) if shape == "unequal-spells" else 10
    worker = np.repeat(np.arange(workers), spells)
    moves = (np.diff(worker, prepend=-1) > 0) | (rng.random(len(worker)) < 0.1)
    sizes = rng.pareto(1.0, firms) + 1 if shape == "unequal-firms" else np.ones(firms)
    firm = rng.choice(firms, moves.sum(), p=sizes / sizes.sum())[moves.cumsum() - 1]
    if shape == "chain":
        firm = worker * (firms - 1) // workers + moves.cumsum() % 2
    effects = rng.normal(size=workers)[worker] + rng.normal(size=firms)[firm]
    names = [f"x{j + 1}" for j in range(20 if shape == "wide" else 2)]
    data = pd.DataFrame({name: rng.normal(size=len(worker)) + 0.3 * effects for name in names})
    eta = data["x1"] + effects
    data["gaussian"] = eta + rng.normal(size=len(eta))
    data["poisson"] = rng.poisson(np.exp(1 + 0.4 * eta))
    data["worker"] = np.char.mod("W%08d", worker) if shape == "text" else worker
    data["firm"] = firm
    return data.sample(frac=1, random_state=1) if shape == "shuffled" else data


def entrant(package: str, data: pd.DataFrame, family: str) -> Run:
    require(package)
    module = __import__(package)
    formula = f"{family} ~ " + " + ".join(name for name in data if name.startswith("x"))
    if package == "panelglm":
        formula += " + fe(worker) + fe(firm)"
        return lambda: module.fit(formula, data, family, cluster="worker", threads=1).coef["x1"]
    call = module.feols if family == "gaussian" else module.fepois
    options = {"vcov": {"CRV1": "worker"}, "nthreads": 1}
    return lambda: call(f"{formula} | worker + firm", data, **options).coef()["x1"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", default=SHAPES)
    parser.add_argument("--rows", type=int, nargs="+", default=[500_000])
    parser.add_argument("--entrant", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.entrant:
        warnings.simplefilter("ignore")
        package, family = args.entrant
        report(entrant(package, register(args.shapes[0], args.rows[0]), family), package)
        return
    for shape in args.shapes:
        for rows in args.rows:
            for family in ("gaussian", "poisson"):
                for package, python in (("panelglm", sys.executable), ("fereg", PEER_PYTHON)):
                    own = [python, __file__, shape, "--rows", rows, "--entrant", package, family]
                    print(
                        f"{shape:15}{rows:10,} {family:9}{package:9}{launch(own, 150)}", flush=True
                    )


if __name__ == "__main__":
    main()
