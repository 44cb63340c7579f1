"""pg.sample beside CmdStan: the least bulk effective sample size per processor second.

Both run the same chains, draws and tuning, one chain at a time, under the same priors. Stan's
time is that of its chains' processes; compiling is left out. panelglm's is the whole call, less
its imports. Set CMDSTAN to CmdStan's folder, with its compiler on the path; without it only
panelglm is timed. The exit status is 1 if a goal is missed or the posteriors differ.
"""

import argparse
import json
import os
import resource
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
from arviz_stats.base import array_stats
from harness import machine

import panelglm as pg

GOALS = {"ordinal": 5, "logit": 10}
PRIORS = {"*": "flat", "sd(group)": "normal(0, 10)"}
OPTIMISED = ("STAN_CPP_OPTIMS=true", "STAN_NO_RANGE_CHECKS=true")
CHAINS = 4


def simulate(model: str) -> pd.DataFrame:
    rng = np.random.default_rng(0)
    if model == "ordinal":
        group, x = np.repeat(np.arange(10), 30), rng.uniform(-4, 4, 300)
        latent = 1.4 * x + rng.normal(size=10)[group] + rng.logistic(size=300)
        y = 1 + np.searchsorted([0, 0.8, 1.7, 2], latent)
        return pd.DataFrame({"x": x, "group": group + 1, "y": y})
    group, x = np.repeat(np.arange(1000), 10), rng.normal(size=(10_000, 3))
    latent = x @ [0.5, -0.3, 0.2] - 0.3 + rng.normal(size=1000)[group] + rng.logistic(size=10_000)
    return pd.DataFrame(x, columns=["x1", "x2", "x3"]).assign(group=group + 1, y=(latent > 0) * 1)


def columns(data: pd.DataFrame) -> list[str]:
    return [name for name in data if name.startswith("x")]


def run_panelglm(model: str, data: pd.DataFrame, **run: int) -> tuple[float, pd.DataFrame]:
    formula = f"y ~ {' + '.join(columns(data))} + (1 | group)"
    family = "ordinal" if model == "ordinal" else "binomial"
    start = time.process_time()
    posterior = pg.sample(formula, data, family, priors=PRIORS, chains=CHAINS, threads=1, **run)
    return time.process_time() - start, posterior.draws


def run_stan(
    model: str, data: pd.DataFrame, folder: Path, draws: int, tune: int, seed: int
) -> tuple[float, pd.DataFrame]:
    program, inputs = folder / model, folder / f"{model}.json"
    shutil.copy2(Path(__file__).parent / "stan" / f"{model}.stan", folder)
    subprocess.run(["make", "-sC", os.environ["CMDSTAN"], *OPTIMISED, program], check=True)
    sizes = {"rows": len(data), "groups": int(data.group.max()), "levels": int(data.y.max())}
    arrays = {"x": data[columns(data)], "group": data.group, "y": data.y}
    inputs.write_text(json.dumps(sizes | {k: v.to_numpy().tolist() for k, v in arrays.items()}))
    before, outputs = children_seconds(), [folder / f"{model}-{k}.csv" for k in range(CHAINS)]
    for chain, output in enumerate(outputs, 1):
        settings = ["sample", f"num_samples={draws}", f"num_warmup={tune}", f"id={chain}"]
        files = ["data", f"file={inputs}", "output", f"file={output}", "refresh=0"]
        command = [program, *settings, "random", f"seed={seed}", *files]
        subprocess.run(command, check=True, capture_output=True)
    seconds = children_seconds() - before
    shared = ("intercept", "thresholds", "slopes", "spread")
    read = {"comment": "#", "usecols": lambda name: name.startswith(shared)}
    return seconds, pd.concat([pd.read_csv(output, **read) for output in outputs])


def children_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def effective(draws: pd.DataFrame) -> np.ndarray:
    return array_stats.ess(draws.to_numpy().T.reshape(draws.shape[1], CHAINS, -1), method="bulk")


def rate(name: str, seconds: float, draws: pd.DataFrame) -> float:
    least = effective(draws).min()
    print(f"  {name:9}{seconds:8.2f} s {least:8.0f} effective {least / seconds:9.1f} a second")
    return least / seconds


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(GOALS), help="ordinal, logit")
    parser.add_argument(
        "--grades", type=Path, help="a CSV of x, group and y, for the ordinal model"
    )
    parser.add_argument("--draws", type=int, default=1000)
    parser.add_argument("--tune", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--build", type=Path, default=Path.home() / ".cache" / "panelglm-stan")
    args = parser.parse_args()
    if not set(args.models) <= set(GOALS):
        parser.error(f"the models are {', '.join(GOALS)}")
    run, passed = {"draws": args.draws, "tune": args.tune, "seed": args.seed}, True
    print(machine())
    pg.sample("y ~ x", simulate("ordinal"), seed=0)  # loads the sampler
    for model in args.models:
        data = pd.read_csv(args.grades) if args.grades and model == "ordinal" else simulate(model)
        print(f"{model}: {len(data):,} rows, {CHAINS} chains of {args.draws} after {args.tune}")
        seconds, ours = run_panelglm(model, data, **run)
        own_rate = rate("panelglm", seconds, ours)
        if "CMDSTAN" not in os.environ:
            print("  Stan     absent (CMDSTAN is not set)")
            continue
        args.build.mkdir(parents=True, exist_ok=True)
        seconds, stan = run_stan(model, data, args.build.resolve(), **run)
        ratio = own_rate / rate("Stan", seconds, stan)
        error = np.sqrt(sum(d.var().to_numpy() / effective(d) for d in (ours, stan)))
        gap = np.abs((ours.mean().to_numpy() - stan.mean().to_numpy()) / error).max()
        print(f"  {ratio:.1f} times Stan (goal {GOALS[model]})")
        print(f"  the means differ by at most {gap:.1f} Monte Carlo errors")
        passed &= ratio >= GOALS[model] and gap < 4
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
