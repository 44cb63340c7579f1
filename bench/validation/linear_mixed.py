"""Linear mixed models on seeded designs, singular ones included, beside lme4.

Every fit must converge, to a criterion no worse than lmer's. --store writes small designs with
lmerTest's answers, for the tests.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
import pandas as pd

import panelglm as pg

STRUCTURES = (
    "(1 | a)",
    "(x | a)",
    "(x + z | a)",
    "(x || a)",
    "(x | a) + (0 + z | a)",
    "(1 | a) + (1 | b)",
    "(1 | top) + (1 | a)",
    "(1 | region) + (1 | top) + (1 | a)",
    "(x | top) + (1 | a)",
    "(x | a) + (1 | b)",
    "(x | a) + (x | b)",
    "(x + z || a) + (x + z || b)",
    "(x + z | a) + (x + z | b)",
    "(1 | top) + (1 | a) + (1 | b)",
    "(x | top) + (z | a) + (0 + x | b)",
    "(wave || a)",
    "(wave || a) + (1 | top)",
)
NO_WORSE = 1e-5  # in log-likelihood


def _effects(rng: np.random.Generator, levels: int) -> np.ndarray:
    """An intercept and three slopes, whose covariance often has zeros or a low rank."""
    root = rng.normal(size=(4, 4)) * (np.arange(4) < rng.integers(1, 5)) / 2
    return rng.normal(size=(levels, 4)) @ (root * rng.choice([0, 0.1, 0.5, 1, 4], (4, 1))).T


def design(seed: int) -> dict:
    rng, terms = np.random.default_rng(seed), STRUCTURES[seed % len(STRUCTURES)]
    units, items = rng.choice([12, 20, 45]), rng.choice([5, 8, 20])
    sizes = np.full(units, 2) if "wave" in terms else rng.integers(3, rng.choice([7, 16]), units)
    a = np.repeat(np.arange(units), sizes)
    items, (x, z) = min(items, len(a) // 4), rng.normal(size=(2, len(a))).round(2)
    data = {"a": a, "b": rng.integers(items, size=len(a)), "top": a // 2, "region": a // 4}
    data |= {"x": x + rng.choice([0, 3]), "z": z, "wave": np.arange(len(a)) % 2, "arm": a % 3 // 2}
    columns = np.column_stack([np.ones(len(a)), x, z, data["wave"]])
    columns *= [1, "x" in terms, "z" in terms, "wave" in terms]
    y = 1 + 0.5 * x + rng.normal(size=len(a))
    for name in ("a", "b", "top", "region"):
        own = (_effects(rng, data[name].max() + 1)[data[name]] * columns).sum(axis=1)
        y += own * (f"| {name})" in terms)
    data |= {"y": y.round(2), "w": rng.choice([1, 1, 0.5, 3], len(a)) ** rng.integers(2)}
    formula = f"y ~ x + arm + {terms}"
    used = {name: own.tolist() for name, own in data.items() if name in formula + "w"}
    return {"seed": seed, "formula": formula, "reml": bool(rng.random() < 0.7), "data": used}


def with_lmer(designs: list[dict]) -> list[dict]:
    with tempfile.TemporaryDirectory() as folder:
        given, found = Path(folder, "designs.json"), Path(folder, "answers.json")
        given.write_text(json.dumps(designs))
        script = Path(__file__).with_suffix(".R")
        subprocess.run([os.environ.get("RSCRIPT", "Rscript"), script, given, found], check=True)
        answers = json.loads(found.read_text())
    return [own | {"lmer": answer} for own, answer in zip(designs, answers, strict=True)]


def compare(case: dict) -> dict:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", pg.PanelGLMWarning)
        fit = pg.fit(case["formula"], case["data"], weights="w", reml=case["reml"])
    own = {"converged": fit.converged, "steps": fit.iterations}
    gain = fit.loglik - case["lmer"]["loglik"]
    return own | {"gain": gain, "singular": case["lmer"]["singular"], "formula": case["formula"]}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--designs", type=int, default=200)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--store", type=Path, help="where to write the designs and R's answers")
    args = parser.parse_args()
    cases = with_lmer([design(seed) for seed in range(args.first, args.first + args.designs)])
    if args.store:
        lines = (json.dumps(case, separators=(",", ":")) for case in cases)
        args.store.write_text("[\n" + ",\n".join(lines) + "\n]\n")
    table = pd.DataFrame(map(compare, cases), [case["seed"] for case in cases])
    short = table[~table.converged | ~(table.gain > -NO_WORSE)]
    print(
        f"{len(table)} designs, {table.singular.sum()} singular in lme4: {table.converged.sum()} "
        f"converge, {(table.gain > 1e-3).sum()} are better than lme4 by over 0.001, and the "
        f"worst is {table.gain.min():+.1e}"
    )
    if len(short):
        print(short.to_string())
    return int(len(short) > 0)


if __name__ == "__main__":
    sys.exit(main())
