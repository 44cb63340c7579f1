"""Past each limit in docs/limits.md the refusal is a PanelGLMError, even with 2 GB of memory.

The cases run in child processes, under a cap on their address space. Run as a script, this file
starts them, and prints each refusal with the seconds that it and its preparation took.
"""

import functools
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pytest

import panelglm as pg

CAP = 2 * 2**30
ROWS = 3000


@functools.cache
def panel(rows=ROWS):
    rng, row = np.random.default_rng(0), np.arange(rows)
    drawn = {
        "x": rng.normal(size=rows),
        "z": rng.normal(size=rows),
        "y": rng.integers(2, size=rows),
    }
    return drawn | {"row": row, "id": row // 10, "other": rng.permutation(row // 2)}


def fit(formula="y ~ x", family="binomial", rows=ROWS, **options):
    return pg.fit(formula, panel(rows), family, **options)


def sample(formula="y ~ x", rows=ROWS, **options):
    return pg.sample(formula, panel(rows), "binomial", **options)


def levels(count):
    return f"factor(row %% {count})"


def powers(count, joint=" + "):
    return joint.join(f"I(x + {k})" for k in range(count))


def load_huge():
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "fit")
        fit().save(path)
        os.truncate(path, 2**31 + 1000)  # a hole, which takes no space
        pg.load(path)


def fit_partitions():
    import dask
    import dask.dataframe
    import pandas as pd

    frame = dask.dataframe.from_pandas(pd.DataFrame(panel(100_001)), npartitions=1)
    with dask.config.set(scheduler="synchronous"):
        pg.fit("y ~ factor(row)", frame, "binomial")


WIDE = f"y ~ {levels(999)} * {levels(7)}"
CROSSED = "y ~ x + (1 | other) + (1 | id)"
# name: (the limit, as both the message and docs/limits.md give it; a call that is past it)
CASES = {
    "formula length": ("200,000", lambda: fit("y ~ x" + " + x" * 50_000)),
    "nesting": ("50", lambda: fit("y ~ " + "(" * 51 + "x" + ")" * 51)),
    "terms": ("5,000", lambda: fit(f"y ~ ({powers(30)})^30")),
    "interaction": ("30", lambda: fit(f"y ~ {powers(31, ':')}")),
    "range": ("100,000", lambda: fit("y ~ I(row %in% 1:100001)")),
    "degree": ("30", lambda: fit("y ~ poly(x, 31)")),
    "dummies": ("5,000", lambda: fit("y ~ factor(row)", rows=5001)),
    "columns": ("5,000", lambda: fit(WIDE)),
    "design": ("8 GB", lambda: fit("y ~ ns(x, 35) * ns(z, 35) * ns(row, 2)", rows=300_000)),
    "free memory": ("memory", lambda: fit("y ~ ns(x, 30) * ns(z, 30)", rows=300_000)),
    "ordinal levels": ("500", lambda: fit("I(row %% 501) ~ x", "ordinal")),
    "multinomial levels": ("100", lambda: fit(f"{levels(101)} ~ x", "multinomial")),
    "coefficients": ("5,000", lambda: fit(f"{levels(100)} ~ {levels(53)}", "multinomial")),
    "nominal": ("5,000", lambda: fit("I(row %% 500) ~ x", "ordinal", nominal=f"~ {levels(11)}")),
    "nodes": ("251", lambda: fit("y ~ x + (1 | id)", quadrature=252)),
    "grid": ("30,000", lambda: fit("y ~ x + (1 + x + z | id)", quadrature=32)),
    "effects": ("30", lambda: fit(f"y ~ x + ({levels(31)} | id)")),
    "dense block": ("10,000", lambda: fit(CROSSED, rows=600_000)),
    "lattice": ("1 GB", lambda: fit(f"{levels(31)} ~ x + strata(I(row %/% 99))", "multinomial")),
    "hypotheses": ("5,000", lambda: fit().wald(["x = 0"] * 5001)),
    "hypothesis length": ("20,000", lambda: fit().wald("x" + " + x" * 5000 + " = 0")),
    "hypothesis nesting": ("50", lambda: fit().wald("(" * 51 + "x" + ")" * 51 + " = 0")),
    "margins by": ("1,000", lambda: fit().margins(by="z")),
    "margins at": ("1,000", lambda: fit().margins(at={"x": list(range(1001))})),
    "bootstrap": ("1,000,000", lambda: fit().bootstrap(10**6 + 1)),
    "power": ("1,000,000", lambda: pg.power("y ~ x", panel(), "poisson", coef=[0, 1], reps=10**9)),
    "simulations": ("1,000,000", lambda: fit().simulate(10**9)),
    "simulated values": ("67,108,864", lambda: fit().simulate(10**5)),
    "chains": ("256", lambda: sample(chains=257)),
    "draws": ("", lambda: sample(draws=10**8)),
    "sampled parameters": ("1,000", lambda: sample(f"y ~ x + {levels(1000)}")),
    "prior": ("200", lambda: sample(priors={"x": f"normal(0, {'1' * 200})"})),
    "quantiles": (
        "500,000",
        lambda: sample(draws=400, tune=200, threads=1, seed=1).predict(
            panel(500_001), interval=0.9
        ),
    ),
    "saved file": ("2 GB", load_huge),
    "dask levels": ("100,000", fit_partitions),
    "coefficient plot": ("200", lambda: fit(f"z ~ {levels(202)}", "gaussian").plot("coef")),
    "effect axis": ("60", lambda: fit(f"y ~ {levels(61)}").plot("effect")),
    "effect curves": ("10", lambda: fit(f"{levels(11)} ~ x", "multinomial").plot("effect")),
    "bins": ("1,000", lambda: fit().plot("residuals", bins=1001)),
    "rootogram": ("1,000", lambda: fit("row ~ x", "poisson").plot("rootogram")),
    "digits": ("15", lambda: pg.table(fit(), digits=16)),
}


@pytest.fixture(scope="module")
def child():
    if sys.platform != "linux" or "asan" in Path("/proc/self/maps").read_text():
        pytest.skip("needs Linux's cap on address space, of which a sanitizer reserves terabytes")
    one_thread = {f"{pool}_NUM_THREADS": "1" for pool in ("OMP", "OPENBLAS", "MKL")}
    command = [sys.executable, __file__]
    return subprocess.run(
        command, env=os.environ | one_thread, capture_output=True, text=True, timeout=300
    )


@pytest.mark.parametrize("name", CASES)
def test_refusal_names_the_documented_limit(child, name):
    outcomes = {line[0]: line[2:] for line in map(json.loads, child.stdout.splitlines())}
    assert name in outcomes, child.stderr
    refused, message = outcomes[name]
    limit = CASES[name][0]
    assert refused, message
    assert limit in message
    assert limit in (Path(__file__).parents[1] / "docs/limits.md").read_text(encoding="utf-8")


def attempt(name):
    start = time.process_time()
    try:
        CASES[name][1]()
        outcome = [False, "no error"]
    except Exception as error:
        outcome = [isinstance(error, pg.PanelGLMError), repr(error)]
    print(json.dumps([name, round(time.process_time() - start, 2), *outcome]), flush=True)


if __name__ == "__main__":
    import resource

    resource.setrlimit(resource.RLIMIT_AS, (CAP, CAP))
    fit().summary()  # loads SciPy once for all the cases
    for name in sys.argv[1:] or CASES:
        # A process each, since the extras' libraries and thread stacks together fill the cap.
        process = multiprocessing.get_context("fork").Process(target=attempt, args=[name])
        process.start()
        process.join()
