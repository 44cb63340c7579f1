"""Race panelglm against its peers on the same panel.

Every entrant runs in a process of its own and is timed from data in memory to estimates with
standard errors. The first slope is compared, so that a wrong answer cannot win. Exits 1 if a
model falls short of its goal. Peers that are absent are skipped; README.md says how to get them.
"""

import argparse
import contextlib
import json
import subprocess
import sys
import tempfile
from dataclasses import asdict, dataclass
from math import prod
from pathlib import Path

import pandas as pd
from harness import PEER_PYTHON, RSCRIPT, Result, launch, machine
from workloads import MODELS, SHAPES, SIZES, VERBAGG_COVARIATES, simulate

HERE = Path(__file__).parent
SMALL_ROWS = 20_000  # below this, call overhead decides: the goal is at most 2, without edi
UNTUNED_GOAL = 2
# Peers integrate these by quadrature. On re-negbin they use Laplace, which is less work than ours.
EXACT = ("re-logit", "re-poisson", "re-ordinal")


@dataclass(frozen=True)
class Panel:
    """Data to race on, written out for each language when first needed."""

    data: pd.DataFrame
    terms: list[str]
    stem: Path

    def file(self, suffix: str) -> Path:
        path = self.stem.with_suffix(suffix)
        if not path.exists():
            (self.data.to_csv if suffix == ".csv" else self.data.to_parquet)(path, index=False)
        return path

    def design_bytes(self) -> int:
        levels = self.data.select_dtypes(exclude="number").nunique()
        widths = [prod(levels.get(name, 2) - 1 for name in term.split(":")) for term in self.terms]
        return 8 * len(self.data) * int(1 + sum(widths))


def verbagg(csv: Path | None, folder: Path) -> Panel | None:
    """lme4's VerbAgg, from the given file or exported from R; None if there is neither."""
    if csv is None:
        csv = folder / "exported.csv"
        export = "write.csv(lme4::VerbAgg, commandArgs(TRUE), row.names = FALSE)"
        with contextlib.suppress(FileNotFoundError):
            subprocess.run([RSCRIPT, "-e", export, csv], capture_output=True)
        if not csv.exists():
            return None
    data, needed = pd.read_csv(csv), ["r2", *VERBAGG_COVARIATES, "id", "item"]
    if absent := [name for name in needed if name not in data]:
        sys.exit(f"{csv} lacks {', '.join(absent)}; leave out --verbagg to export the data from R.")
    return Panel(data[needed], VERBAGG_COVARIATES, folder / "verbagg")


def time_entrant(entrant: str, name: str, panel: Panel, args: argparse.Namespace) -> Result:
    model, terms = MODELS[name], " ".join(panel.terms)
    nodes = SHAPES[args.shape].nodes if name in EXACT else 1
    if entrant.startswith("R:"):
        command = [RSCRIPT, HERE / "entrants.R", entrant[2:], name, panel.file(".csv"), terms]
        command += [nodes, model.formula(panel.terms), model.family]
    else:
        python = sys.executable if entrant == "panelglm" else PEER_PYTHON
        command = [
            python,
            HERE / "entrants.py",
            entrant,
            name,
            panel.file(".parquet"),
            terms,
            nodes,
        ]
    return launch(command, args.limit, args.threads)


def race(name: str, panel: Panel, args: argparse.Namespace) -> dict[str, object]:
    """Time and print each entrant, and return the model's record."""
    small = len(panel.data) < SMALL_ROWS and name != "verbagg"
    goal = UNTUNED_GOAL if args.shape != "balanced" else MODELS[name].goal
    goal = min(goal, 2) if small else goal
    design = panel.design_bytes()
    print(f"\n{name}: {len(panel.data):,} rows, a design matrix of {design / 1e6:,.2f} MB")
    peers = [peer for peer in SHAPES[args.shape].peers(name) if not (small and peer == "edi")]
    results: dict[str, Result] = {}
    for entrant in ["panelglm", *peers]:
        raced = sum(results[peer].status != "absent" for peer in peers if peer in results)
        if entrant != "panelglm" and raced == args.peers:
            break
        results[entrant] = time_entrant(entrant, name, panel, args)
        print(f"  {entrant:12} {results[entrant]}", flush=True)
    ratio, short = judge(results, goal, args)
    if ratio is not None:
        print(f"  {ratio:.1f}x the fastest peer; the goal is {goal}x", flush=True)
    entrants = {
        entrant: {key: value for key, value in asdict(result).items() if pd.notna(value)}
        for entrant, result in results.items()
    }
    record = {"model": name, "rows": len(panel.data), "design_bytes": design, "goal": goal}
    return record | {"ratio": ratio, "short": short, "entrants": entrants}


def judge(
    results: dict[str, Result], goal: float, args: argparse.Namespace
) -> tuple[float | None, str | None]:
    """Our speed as a multiple of the fastest peer's, and how we fall short, if we do."""
    ours, *peers = results.values()
    if ours.status != "ok":
        return None, "has no result"
    finished = [peer for peer in peers if peer.status == "ok"]
    statuses = {peer.status for peer in peers}
    if finished:
        tolerance = SHAPES[args.shape].agreement
        if not any(abs(peer.answer - ours.answer) <= tolerance for peer in finished):
            return None, "agrees with no peer"
        fastest = min(peer.seconds for peer in finished)
    elif "timed out" in statuses:
        fastest = args.limit / 2  # a lower bound; the other half allows for its start-up
    else:
        return None, "has only failed peers" if "failed" in statuses else None
    ratio = fastest / ours.seconds
    return ratio, f"{ratio:.1f}x of {goal}x" if ratio < goal else None


def parse_size(text: str) -> tuple[int, int, int]:
    units, periods, covariates = SIZES.get(text) or map(int, text.split(","))
    if min(units, periods, covariates) < 1:
        raise ValueError(text)
    return units, periods, covariates


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("models", nargs="*", metavar="MODEL", help=f"any of {', '.join(MODELS)}")
    add("--size", type=parse_size, default="medium", help=f"{', '.join(SIZES)}, or N,T,P")
    add("--shape", choices=SHAPES, default="balanced", help="each has its own default models")
    add("--peers", type=int, metavar="K", help="race the K fastest peers; 0 times panelglm alone")
    add("--threads", type=int, default=1, help="above 1, wall time replaces processor time")
    add("--seed", type=int, default=1)
    add("--limit", type=float, default=120, help="seconds an entrant may take")
    add("--verbagg", type=Path, metavar="CSV", help="lme4's VerbAgg; by default exported from R")
    add("--json", type=Path, metavar="FILE", help="also write every measurement to this file")
    args = parser.parse_args()
    args.models = args.models or SHAPES[args.shape].models.split()
    if unknown := [name for name in args.models if name not in MODELS]:
        parser.error(f"there is no model {unknown[0]!r}; choose from {', '.join(MODELS)}")
    if "verbagg" in args.models and args.shape != "balanced":
        parser.error("verbagg is real data, so --shape does not apply to it")
    if "zinb" in args.models and (SHAPES[args.shape].covariates or args.size[2]) < 2:
        parser.error("zinb needs at least two covariates")
    if args.threads < 1 or (args.peers or 0) < 0:
        parser.error("--threads must be at least 1, and --peers at least 0")
    return args


def main() -> int:
    args, about = parse_arguments(), machine()
    print(", ".join(f"{key} {value}" for key, value in about.items()))
    print(f"{args.threads} thread(s). Columns: time, added peak memory, first slope, version.")
    shape, records = SHAPES[args.shape], []
    with tempfile.TemporaryDirectory() as folder:
        data = simulate(*args.size, args.seed, shape)
        simulated = Panel(data, shape.terms(data), Path(folder, "panel"))
        for name in args.models:
            panel = verbagg(args.verbagg, Path(folder)) if name == "verbagg" else simulated
            if panel is None:
                print(f"\n{name}: skipped; its data need R with lme4, or --verbagg")
            else:
                records.append(race(name, panel, args))
    if args.json:
        settings = {
            key: getattr(args, key) for key in ("size", "shape", "threads", "seed", "limit")
        }
        run = {"machine": about, "settings": settings, "models": records}
        args.json.write_text(json.dumps(run, indent=1) + "\n")
    short = [f"{record['model']} {record['short']}" for record in records if record["short"]]
    raced = sum(record["ratio"] is not None for record in records)
    print("\nshort: " + "; ".join(short) if short else f"\n{raced} raced a peer; none fell short")
    return int(bool(short))


if __name__ == "__main__":
    sys.exit(main())
