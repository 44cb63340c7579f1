"""Time one Python entrant: entrants.py ENTRANT MODEL PANEL.parquet TERMS NODES

Each entrant prepares its input untimed, and returns a function that fits the model with
standard errors and gives the first slope. A column `w` holds weights.
"""

import sys
import warnings
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd
from harness import THREADS, Run, report, require
from workloads import MODELS, Model, design_matrix


@dataclass(frozen=True)
class Job:
    name: str
    model: Model
    data: pd.DataFrame
    terms: list[str]
    nodes: int

    def arrays(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The design, the response and the units' codes."""
        y = self.data[self.model.response].to_numpy(float)
        return design_matrix(self.data, self.terms), y, pd.factorize(self.data["id"])[0]

    def weights(self) -> dict[str, np.ndarray]:
        return {"weights": self.data["w"].to_numpy()} if "w" in self.data else {}


def panelglm(job: Job) -> Run:
    import panelglm as pg

    model, formula = job.model, job.model.formula(job.terms)
    key = {"multinomial": "2:", "zinb": "count_"}.get(job.name, "") + job.terms[0]
    options = model.options | ({"weights": "w"} if job.weights() else {})
    options["reml"] = False  # as the peers are asked
    if "fe(" in formula:  # and their estimator and errors
        options |= {"bias_correction": False, "vcov": "model"}

    def run() -> float:
        fit = pg.fit(formula, job.data, model.family, threads=THREADS, **options)
        assert fit.converged and fit.se[key] > 0
        return fit.coef[key]

    return run


def glmm(job: Job) -> Run:
    import glmm as peer

    model, formula = job.model, job.model.formula(job.terms)
    family = {"negbin": "negativebinomial"}.get(model.family, model.family)
    factors = [c for c in ("id", "item", "region") if c in model.terms]
    factors += [c for c in ("f", "g") if c in job.terms]
    numbers = [c for c in [model.response, *job.terms] if c in job.data and c not in factors]
    table = {c: job.data[c].to_numpy(float) for c in numbers}
    table |= {c: pd.Categorical(job.data[c].astype(str)) for c in factors}
    # By default glmm also refits for likelihood-ratio tables, which no other entrant makes.
    options = {"anova_test": "Wald", "satterthwaite": False, "reml": False} | job.weights()
    link = model.options.get("link")
    return lambda: peer.fit(table, formula, family, link=link, nagq=job.nodes, **options).beta[1]


def edi(job: Job) -> Run:
    import edi_kernels as k

    x, y, unit = job.arrays()
    bare, whole, group = x[:, 1:], y.astype(np.int32), unit.astype(np.int32) + 1
    weights, levels = job.weights(), int(y.max())
    call, position = {
        "ols": (lambda: k.fast_ols(x, y, estimate_only=False), 1),
        "logit": (lambda: k.fast_logistic_regression(x, y, **weights), 1),
        "probit": (lambda: k.fast_probit_regression(x, y), 1),
        "poisson": (lambda: k.fast_poisson_regression(x, y, **weights), 1),
        "negbin": (lambda: k.fast_neg_bin(x, whole), 1),
        "zinb": (lambda: k.fast_zinb(x, x[:, :3], y), 1),
        "ordinal": (lambda: k.fast_ordinal_regression(bare, y), 0),
        "re-logit": (lambda: k.fast_logistic_glmm(x, y, group, 1), 1),
        "re-poisson": (lambda: k.fast_poisson_glmm(x, y, group, 1), 1),
        "re-ordinal": (lambda: k.fast_ordinal_glmm(bare, whole, group, levels, 0), 0),
    }[job.name]

    def run() -> float:
        result = call()
        return result["b" if "b" in result else "params"][position]

    return run


def fereg(job: Job) -> Run:
    import fereg as peer

    call, factors = {
        "fe-logit": (partial(peer.feglm, family="logit"), "id"),
        "fe-poisson": (peer.fepois, "id + t"),
    }[job.name]
    formula = f"{job.model.response} ~ {' + '.join(job.terms)} | {factors}"
    options = {"vcov": "iid", "nthreads": THREADS, "weights": "w" if job.weights() else None}
    return lambda: call(formula, job.data, **options).coef()[job.terms[0]]


def gpboost(job: Job) -> Run:
    import gpboost as peer

    x, y, unit = job.arrays()
    groups = np.column_stack([unit, job.data["item"]] if job.name == "re-crossed" else [unit])

    def run() -> float:
        model = peer.GPModel(
            group_data=groups, likelihood="bernoulli_logit", num_parallel_threads=THREADS
        )
        return model.fit(y=y, X=x).get_coef(std_err=True).iloc[0, 1]

    return run


def statsmodels(job: Job) -> Run:
    import statsmodels.api as sm
    from statsmodels.discrete.conditional_models import ConditionalLogit

    x, y, unit = job.arrays()
    if job.name == "clogit":
        return lambda: ConditionalLogit(y, x[:, 1:], groups=unit).fit(disp=0).params[0]
    model = {"logit": sm.Logit, "poisson": sm.Poisson, "multinomial": sm.MNLogit}[job.name]
    return lambda: np.atleast_1d(model(y, x).fit(disp=0).params[1])[0]


def firthmodels(job: Job) -> Run:
    import firthmodels as peer

    x, y, _ = job.arrays()
    return lambda: peer.FirthLogisticRegression().fit(x[:, 1:], y).coef_[0]


ENTRANTS = {f.__name__: f for f in (panelglm, glmm, edi, fereg, gpboost, statsmodels, firthmodels)}


def main(entrant: str, name: str, path: str, terms: str, nodes: str) -> None:
    package = "edi_kernels" if entrant == "edi" else entrant
    require(package)
    warnings.simplefilter("ignore")
    panel = pd.read_parquet(path)
    if entrant != "panelglm":
        panel = panel.dropna()
    report(ENTRANTS[entrant](Job(name, MODELS[name], panel, terms.split(), int(nodes))), package)


if __name__ == "__main__":
    main(*sys.argv[1:])
