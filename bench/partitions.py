"""A random-intercept logit from Parquet on Dask workers, against the same fit in memory.

    python bench/partitions.py --rows 20000000

The peer is panelglm itself on a pandas frame. The files go in a temporary folder. Linux only, as
the peak memory of each process comes from /proc.
"""

import argparse
import multiprocessing
import re
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd

import panelglm as pg

FORMULA = "y ~ x1 + x2 + x3 + (1 | id)"
PERIODS = 10


def usage() -> np.ndarray:
    """This process's processor seconds and peak megabytes."""
    peak = re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())
    return np.array([time.process_time(), int(peak[1]) * 1024 / 1e6])


def write(folder: str, rows: int, partitions: int, scattered: bool) -> None:
    units = rows // PERIODS
    effects = np.random.default_rng(0).normal(size=units)
    for k in range(partitions):
        rng = np.random.default_rng([1, k])
        place = np.arange(k * rows // partitions, (k + 1) * rows // partitions)
        ids = place % units if scattered else place // PERIODS % units
        x = rng.normal(size=(3, len(ids)))
        y = -0.5 + [0.5, -0.3, 0.1] @ x + effects[ids] + rng.logistic(size=len(ids)) > 0
        frame = pd.DataFrame({"id": ids, "y": y, "x1": x[0], "x2": x[1], "x3": x[2]})
        frame.to_parquet(f"{folder}/part.{k:05}.parquet")


def numbers(fit: pg.Fit) -> dict:
    sd = fit.re_cov["id"].iloc[0, 0] ** 0.5
    values = {"coef, sd": np.r_[fit.coef, sd], "se": fit.se.to_numpy(), "loglik": fit.loglik}
    return {"values": values, "method": fit.method}


def in_memory(folder: str) -> dict:
    start, before = time.perf_counter(), usage()
    fit = pg.fit(FORMULA, pd.read_parquet(folder), "binomial", threads=1)
    used = {"process": usage() - [before[0], 0]}
    return numbers(fit) | {"seconds": time.perf_counter() - start, "usage": used}


def on_workers(folder: str, workers: int) -> dict:
    import dask.dataframe as dd
    from distributed import Client, LocalCluster

    settings = {"host": "127.0.0.1", "processes": True, "dashboard_address": None}
    cluster = LocalCluster(n_workers=workers, threads_per_worker=1, **settings)
    with cluster, Client(cluster) as client:
        pg.fit("x1 ~ x2", dd.read_parquet(folder).partitions[:workers])  # loads the code
        start, before = time.perf_counter(), [usage(), *client.run(usage).values()]
        fit = pg.fit(FORMULA, dd.read_parquet(folder), "binomial")
        seconds, after = time.perf_counter() - start, [usage(), *client.run(usage).values()]
    names = ["client and scheduler", *(f"worker {k + 1}" for k in range(workers))]
    used = {name: b - [a[0], 0] for name, a, b in zip(names, before, after, strict=True)}
    return numbers(fit) | {"seconds": seconds, "usage": used}


def apart(function, *arguments):
    """In a new process, so that its peak memory is its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--partitions", type=int, default=20)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--scattered", action="store_true", help="spread each unit over the files")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        apart(write, folder, given.rows, given.partitions, given.scattered)
        results = {"in memory": apart(in_memory, folder), "Dask": on_workers(folder, given.workers)}
    print(f"{FORMULA}: {given.rows:,} rows in {given.partitions} files")
    for name, result in results.items():
        print(f"{name}: {result['seconds']:.1f} s; {result['method']}")
        for process, (seconds, megabytes) in result["usage"].items():
            print(f"  {process:21}{seconds:7.1f} processor s {megabytes:8.0f} MB at peak")
    expected, found = (result["values"] for result in results.values())
    for name in expected:
        gap = np.max(np.abs(found[name] / expected[name] - 1))
        print(f"largest relative difference in {name}: {gap:.1e}")


if __name__ == "__main__":
    main()
