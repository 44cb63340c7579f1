"""The same model in R: its call, and its answers, which are kept between runs."""

import argparse
import hashlib
import json
import os
import subprocess
import tempfile
import warnings
from pathlib import Path
from typing import NamedTuple

import pandas as pd
from models import TERM, TWO_PART, Cell

import panelglm as pg

RSCRIPT = os.environ.get("RSCRIPT", "Rscript")
GLM_FAMILIES = {"gamma": "Gamma", "inverse_gaussian": "inverse.gaussian"}
TMB_FAMILIES = {
    "gamma": "Gamma",
    "negbin": "nbinom2",
    "zip": "poisson",
    "zinb": "nbinom2",
    "hurdle_poisson": "truncated_poisson",
    "hurdle_negbin": "truncated_nbinom2",
}


class Case(NamedTuple):
    seed: int
    cell: Cell
    terms: str
    data: pd.DataFrame
    options: dict

    def __str__(self) -> str:
        model = f"{'-'.join(self.cell)} {self.terms} {self.options or ''}"
        return f"{self.seed:4} {model} ({len(self.data)} rows)"

    def fit(self) -> pg.Fit:
        """With the options that ask for R's estimator."""
        family, link, effects = self.cell
        right = " + ".join(filter(None, [self.terms, TERM[effects]]))
        formula, options = f"y ~ {right}" + " | z" * (family in TWO_PART), {"link": link}
        options |= {"reml": False, "bias_correction": False, "vcov": "model"}
        if "weights" in self.options and family in ("gamma", "inverse_gaussian"):
            options["weight_type"] = "frequency"  # as R's log-likelihood reads them
        if self.cell.random and effects != "exact":
            options["quadrature"] = 1
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", pg.PanelGLMWarning)
            return pg.fit(formula, self.data, family, **options | self.options)


def r_call(cell: Cell, terms: str, options: dict) -> str | None:
    """On the frame `d`, with tight tolerances. None if R's packages lack the model."""
    family, link, effects = cell
    term = TERM[effects].replace("fe(", "factor(")
    right = " + ".join(filter(None, [terms, term]))
    rest = "data = d" + (", weights = w" if "weights" in options else "")
    if family == "ordinal" and effects != "strata":
        rest += f', link = "{link}", threshold = "{options.get("thresholds", "flexible")}"'
        if effects == "pooled":
            nominal = f", nominal = {options['nominal']}" if "nominal" in options else ""
            return f"clm(factor(y) ~ {right}, {rest}{nominal})"
        if effects == "diagonal" or link == "cauchit":
            return None
        right = right.replace("(1 | top/id)", "(1 | top) + (1 | id)")  # clmm fails on the first
        return f"clmm(factor(y) ~ {right}, {rest}, nAGQ = {25 if effects == 'exact' else 1})"
    if effects == "strata":
        return f"clogit(y ~ {right}, {rest})" if family == "binomial" else None
    if cell.random:
        return _mixed_call(cell, right, rest, options.get("reml", False))
    if family == "multinomial":
        rest += ", reltol = 1e-15, maxit = 2000, trace = FALSE, Hess = TRUE"
        return f"multinom(factor(y) ~ {right}, {rest})"
    if family in TWO_PART:
        function = "hurdle" if family.startswith("hurdle") else "zeroinfl"
        counts = "negbin" if family in ("zinb", "hurdle_negbin") else "poisson"
        return f'{function}(y ~ {right} | z, {rest}, dist = "{counts}", reltol = 1e-14)'
    rest += ", control = glm.control(1e-13, 100)"
    if family == "negbin":
        return f"glm.nb(y ~ {right}, {rest.replace('1e-13', '1e-11')}, link = {link})"
    return f'glm(y ~ {right}, {GLM_FAMILIES.get(family, family)}("{link}"), {rest})'


def _mixed_call(cell: Cell, right: str, rest: str, reml: bool) -> str | None:
    family, link, effects = cell
    if (family, link) == ("gaussian", "identity"):
        control = 'lmerControl("bobyqa", optCtrl = list(rhoend = 1e-9))'
        return f"lmer(y ~ {right}, {rest}, REML = {str(reml).upper()}, control = {control})"
    if effects == "exact" and family in ("binomial", "poisson"):
        exact = "nAGQ = 25, control = glmerControl(tolPwrss = 1e-12)"
        return f'glmer(y ~ {right}, {rest}, family = {family}("{link}"), {exact})'
    if effects == "exact" or family in ("multinomial", "inverse_gaussian") or link == "cauchit":
        return None
    return tmb_call(cell, right, rest)


def tmb_call(cell: Cell, right: str, rest: str = "data = d") -> str:
    family = f'{TMB_FAMILIES.get(cell.family, cell.family)}("{cell.link}")'
    zero = ", ziformula = ~ z" if cell.family in TWO_PART else ""
    return f"glmmTMB(y ~ {right}, {rest}, family = {family}{zero})"


def r_answers(calls: list[tuple[str, pd.DataFrame]], cache: Path) -> list[dict]:
    """One R process fits whichever of the calls the cache lacks."""
    cache.mkdir(parents=True, exist_ok=True)
    paths = []
    for call, data in calls:
        text = json.dumps({"call": call, "data": data.to_dict("list")})
        paths.append(cache / f"{hashlib.sha1(text.encode()).hexdigest()}.json")
        if not paths[-1].exists():
            paths[-1].with_suffix(".case").write_text(text)
    if not all(path.exists() for path in paths):
        subprocess.run([RSCRIPT, Path(__file__).with_suffix(".R"), cache], check=True)
    return [json.loads(path.read_text()) for path in paths]


def r_failed_to_converge(answer: dict) -> bool:
    return any("converge" in note for note in answer.get("notes", ()))


def arguments(description: str | None, count: int) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--count", type=int, default=count, help="how many seeds")
    cache = Path(tempfile.gettempdir()) / "panelglm-r-answers"
    parser.add_argument("--cache", type=Path, default=cache, help="where R's answers are kept")
    parser.add_argument("--verbose", action="store_true", help="list explained differences too")
    return parser.parse_args()
