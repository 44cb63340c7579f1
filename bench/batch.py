"""Many fits, beside their peers, on one thread: python bench/batch.py [contest ...]

RSCRIPT and PEER_PYTHON name the peers' interpreters. The exit status is 1 if a goal is missed.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
from harness import PEER_PYTHON, RSCRIPT, Run, launch, machine, report, require

HERE = Path(__file__).resolve()
# The peer, and the multiple of its speed that is the goal.
CONTESTS = {
    "small-poissons": ("edi", 3.0),
    "logit-3-slopes": ("edi", 2.0),
    "logit-10-slopes": ("edi", 2.0),
    "by-conditional": ("single", 1 / 1.5),
    "by-random": ("single", 1 / 1.5),
    "bootstrap": ("R", 30.0),
    "power": ("R", 30.0),
}
REJECTIONS = {0.0: (0.42, 0.05), 0.05: (0.56, 0.986)}  # by slope: of the intercept and the slope
COVARIATES = 10  # of the panels, as in race.py's large size


def regression(shape: tuple[int, ...], slopes: int, family: str) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(1)
    x = rng.normal(size=(*shape, 1 + slopes))
    x[..., 0] = 1
    eta = 0.5 + 0.3 * x[..., 1:].sum(axis=-1)
    y = rng.poisson(np.exp(eta)) if family == "poisson" else eta > rng.logistic(size=shape)
    return x, y.astype(float)


def arrays(contest: str, entrant: str) -> Run:
    small = contest == "small-poissons"
    if small:
        x, y = regression((10_000, 30), 1, "poisson")
    else:
        x, y = regression((1000,), int(contest.split("-")[1]), "binomial")
    if entrant == "edi":
        import edi_kernels as edi

        if small:
            fit, pairs = edi.fast_poisson_regression, list(zip(x, y, strict=True))
            return lambda: np.mean([fit(*pair)["b"][1] for pair in pairs])
        return lambda: edi.fast_logistic_regression(x, y)["b"][1]
    import panelglm as pg

    if small:
        return lambda: pg.fit_arrays(x, y, "poisson").coef.to_numpy()[:, 1].mean()
    return lambda: pg.fit_arrays(x, y, "binomial").coef.to_numpy()[1]


def panels(contest: str, entrant: str) -> Run:
    """1,000 panels of 100 units and 10 periods, fitted apart or as one."""
    import pandas as pd

    import panelglm as pg

    rng, row = np.random.default_rng(1), np.arange(1_000_000)
    x = {f"x{j}": rng.normal(size=len(row)) for j in range(COVARIATES)}
    eta = 0.3 * sum(x.values()) + rng.normal(size=len(row) // 10)[row // 10]
    y = (eta > rng.logistic(size=len(row))).astype(float)
    data = pd.DataFrame({"y": y, "id": row // 10, "site": row // 1000, **x})
    effects = "strata(id)" if contest == "by-conditional" else "(1 | id)"
    formula = f"y ~ {' + '.join(x)} + {effects}"
    if entrant == "single":
        return lambda: pg.fit(formula, data, "binomial").coef["x0"]
    return lambda: pg.fit_many(formula, data, "binomial", by="site").coef["x0"].mean()


def power_table(slope: float):
    import panelglm as pg

    def design(rng: np.random.Generator) -> dict[str, np.ndarray]:
        return {"x": rng.uniform(0, 30, 30)}

    return pg.power("y ~ x", design, "poisson", coef=[0.5, slope], reps=10_000, seed=1).table


def resampling(contest: str, path: str) -> Run:
    import pandas as pd

    import panelglm as pg

    if contest == "power":
        return lambda: power_table(0.05).loc["x", "power"]
    fit = pg.fit("y ~ x1 + x2 + x3", pd.read_csv(path), "poisson")
    return lambda: fit.bootstrap(999, seed=1).se["x1"]


def enter(contest: str, entrant: str, path: str) -> None:
    package = "edi_kernels" if entrant == "edi" else "panelglm"
    require(package)
    if CONTESTS[contest][0] == "R":
        report(resampling(contest, path), package)
    else:
        report((panels if contest.startswith("by-") else arrays)(contest, entrant), package)


def race(contest: str, path: Path) -> bool:
    peer, goal = CONTESTS[contest]
    python = PEER_PYTHON if peer == "edi" else sys.executable
    command = [python, HERE, "--enter", contest, peer]
    if peer == "R":
        command = [RSCRIPT, HERE.with_suffix(".R"), HERE.parent, contest]
    ours = launch([sys.executable, HERE, "--enter", contest, "panelglm", path], 120)
    theirs = launch([*command, path], 120)
    print(f"{contest}\n  {'panelglm':9}{ours}\n  {peer:9}{theirs}")
    if theirs.status != "ok":
        return ours.status == "ok"
    ratio = theirs.seconds / ours.seconds
    print(f"  {ratio:.2f} times the speed; the goal is {goal:.2f}")
    return ratio >= goal


def rejections_hold() -> bool:
    held = True
    for slope, expected in REJECTIONS.items():
        table = power_table(slope)
        print(f"  slope {slope}: rejects {table.power.round(4).tolist()}, expected {expected}")
        held &= bool((abs(table.power - list(expected)) < 0.005 + 3 * table.mc_se).all())
    return held


def main(contests: list[str]) -> int:
    if not set(contests) <= set(CONTESTS):
        sys.exit(f"The contests are {', '.join(CONTESTS)}.")
    print(machine())
    with tempfile.TemporaryDirectory() as folder:
        path, (x, y) = Path(folder, "counts.csv"), regression((500,), 3, "poisson")
        table = np.column_stack([y, x[:, 1:]])
        np.savetxt(path, table, delimiter=",", header="y,x1,x2,x3", comments="")
        met = [race(contest, path) for contest in contests]
    if "power" in contests:
        met.append(rejections_hold())
    return int(not all(met))


if __name__ == "__main__":
    if sys.argv[1:2] == ["--enter"]:
        enter(*sys.argv[2:])
    else:
        sys.exit(main(sys.argv[1:] or list(CONTESTS)))
