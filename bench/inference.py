"""Time what follows a fit, beside R: profile intervals, margins, means, clustered errors and drop1.

The model is a pooled logit with ten covariates, fitted beforehand and untimed. "cluster" times the
covariance alone, and "cluster-fit" the fit with it. One number of each result is compared. Exits 1
if a task falls short of its goal. RSCRIPT names the R to use; a package that is absent is skipped.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import pandas as pd
from harness import RSCRIPT, contest_arguments, launch, report
from workloads import simulate

HERE = Path(__file__).parent
AGREEMENT = 1e-3  # R interpolates its profiles, and marginaleffects takes one-sided differences
GOALS = dict.fromkeys(("confint", "margins", "cluster", "cluster-fit", "drop1"), 10)
GOALS |= {"means": 20, "contrasts": 20}


def enter(task: str, csv: str, formula: str) -> None:
    import panelglm as pg
    from panelglm._estimation.sandwich import choose_covariance

    data = pd.read_csv(csv)
    fit = pg.fit(formula, data, "binomial", cluster="id" if task == "cluster" else None)

    def covariance_alone() -> float:
        covariance = choose_covariance(*fit._fitted.solved(), fit.df_resid, None, False)[0]
        return float(covariance.matrix[1, 1] ** 0.5)

    levels = {"x1": [-1, 0, 1]}
    runs = {
        "confint": lambda: fit.confint().loc["x1", "lower"],
        "margins": lambda: fit.margins().loc["x1", "se"],
        "means": lambda: fit.means("x1", at=levels)["se"].iloc[0],
        "contrasts": lambda: fit.contrasts("x1", at=levels)["se"].iloc[0],
        "cluster": covariance_alone,
        "cluster-fit": lambda: pg.fit(formula, data, "binomial", cluster="id").se["x1"],
        "drop1": lambda: fit.drop1().loc["x1", "statistic"],
    }
    runs[task]()  # loads SciPy's modules, as R's packages are loaded untimed
    report(runs[task], "panelglm")


def main() -> int:
    args = contest_arguments(argparse.ArgumentParser(description=__doc__), GOALS, 300, enter)
    columns = [f"x{k}" for k in range(1, 11)]
    panel = simulate(args.units, 10, 10, seed=1)[["id", "binary", *columns]]
    short = False
    with tempfile.TemporaryDirectory() as folder:
        given = Path(folder, "panel.csv"), f"binary ~ {' + '.join(columns)}"
        panel.to_csv(given[0], index=False)
        for task in args.names:
            ours = launch([sys.executable, __file__, "--enter", task, *given], args.limit)
            theirs = launch([RSCRIPT, HERE / "inference.R", task, *given], args.limit)
            print(f"{task}\n  panelglm {ours}\n  R        {theirs}", flush=True)
            short |= ours.status != "ok"
            if ours.status == theirs.status == "ok":
                ratio, gap = theirs.seconds / ours.seconds, abs(ours.answer / theirs.answer - 1)
                print(f"  {ratio:.1f} times as fast (goal {GOALS[task]}); off by {gap:.1e}")
                short |= ratio < GOALS[task] or not gap < AGREEMENT
    return int(short)


if __name__ == "__main__":
    sys.exit(main())
