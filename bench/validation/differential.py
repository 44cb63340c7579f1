"""Seeded random small models over the grid, against R. Each difference gets a reason, or fails."""

import sys
from collections import Counter

import numpy as np
from against import Case, arguments, r_answers, r_call, r_failed_to_converge
from models import cells, panel
from scipy.stats import poisson

import panelglm as pg

LOGLIK = 1e-4  # a smaller difference is agreement
ERRORS = 1e-2  # likewise, in coefficients and standard errors, as a share of the latter
TERMS = ("x", "x + z", "x * z", "x + f", "x + I(x^2)", "x + z + offset(o)")
KNOWN_TO_R = [cell for cell in cells() if r_call(cell, "x", {})]


def random_case(seed: int) -> Case:
    rng = np.random.default_rng([0, seed])

    def pick(choices):
        return choices[rng.integers(len(choices))]

    family = pick(sorted({cell.family for cell in KNOWN_TO_R}) + ["binomial", "ordinal", "poisson"])
    own = [cell for cell in KNOWN_TO_R if cell.family == family]
    effects = pick(["pooled", *sorted({cell.effects for cell in own})])
    cell = pick([cell for cell in own if cell.effects == effects])
    sizes = rng.integers(2, rng.integers(7, 13), rng.integers(12, 30))
    data = panel(cell, sizes, pick([0.4, 0.8]), rng)
    data["f"], data["w"] = rng.choice(list("abc"), len(data)), rng.integers(1, 4, len(data))
    data["o"] = rng.uniform(0, 0.3, len(data))
    bounded = cell.link in ("inverse", "1/mu^2") or family == "multinomial"
    terms, options = pick(TERMS[:-1] if bounded else TERMS), {}
    # glmmTMB's Gaussian weights count rows, and clogit's exact method has none.
    if (
        rng.random() < 0.25
        and effects != "strata"
        and not (cell.random and cell[:2] == ("gaussian", "log"))
    ):
        options["weights"] = "w"
    if cell.random and cell[:2] == ("gaussian", "identity"):
        options["reml"] = pick([False, True])
    if family == "ordinal":
        options["thresholds"] = pick(["flexible", "flexible", "equidistant", "symmetric"])
        if effects == "pooled" and "z" not in terms and rng.random() < 0.5:
            options["nominal"] = "~ z"
    return Case(seed, cell, terms, data, options)


def in_our_terms(case: Case, fit: pg.Fit, answer: dict) -> tuple[float, np.ndarray, np.ndarray]:
    """R's log-likelihood, coefficients and standard errors, under our conventions."""
    cell, names = case.cell, fit.coef.index
    loglik, coef, se = (np.array(answer[name], float) for name in ("loglik", "coef", "se"))
    order = list(range(len(names)))
    if cell.effects in ("fe", "fe2"):  # R puts the intercept first, and interactions after dummies
        order = [-1 if ":" in name else k + 1 for k, name in enumerate(names)]
    coef, se = coef[order], se[order]
    if cell.random and cell.family.startswith("hurdle"):  # glmmTMB models the zero, not its absence
        coef[names.str.startswith("zero_")] *= -1
    if cell == ("poisson", "log", "exact"):  # with nAGQ > 1, glmer leaves out the saturated model's
        weights = case.data.w if "weights" in case.options else 1
        loglik += (weights * poisson.logpmf(case.data.y, case.data.y)).sum()
    return float(loglik), coef, se


def matches_reversed(case: Case, loglik: float) -> bool:
    """With one random intercept, clmm's cloglog is the link of the outcome in reverse order."""
    if case.cell not in [("ordinal", "cloglog", effects) for effects in ("exact", "laplace")]:
        return False
    mirrored = case._replace(data=case.data.assign(y=-case.data.y, o=-case.data.o))
    return abs(mirrored.fit().loglik - loglik) < 1e-2  # its inner search is this rough


def why_lower(case: Case, moved: float, r_warns: bool) -> str:
    if case.cell.family == "ordinal" and moved < ERRORS:
        return "the ordinal package's value is inexact, at the same estimates"
    if case.cell == ("zinb", "log", "pooled") and "weights" in case.options:
        return "zeroinfl stops short under weights"
    return "it warns that it has not converged" if r_warns else "it stops at another point"


def verdict(case: Case, answer: dict) -> tuple[str, str]:
    """A reason, which starts with FAULT if nothing excuses the difference, and its figures."""
    try:
        fit = case.fit()
    except pg.PanelGLMError as error:
        return "both refuse" if "error" in answer else "FAULT: only panelglm refuses", str(error)
    if "error" in answer:
        return "R stops with an error", f"{answer['error']}; we converge: {fit.converged}"
    loglik, coef, se = in_our_terms(case, fit, answer)
    gain, finite = fit.loglik - loglik, np.isfinite(fit.coef)
    moved = np.abs((fit.coef - coef) / fit.se)[finite].to_numpy().max(initial=0.0)
    errors = fit.se
    positive = case.cell.family in ("gamma", "inverse_gaussian")
    if positive and "weights" in case.options and not case.cell.random:
        errors = fit.update(weight_type="precision").se  # glm's errors read them so
    widened = np.abs(se / errors - 1)[finite].to_numpy().max(initial=0.0)
    figures = f"loglik {gain:+.1e}, coef {moved:.1e} se, se {widened:.1e}; {answer['notes']}"
    r_warns = r_failed_to_converge(answer)
    if abs(gain) > LOGLIK and matches_reversed(case, loglik):
        return "clmm fits the mirror image of cloglog", figures
    if not fit.converged:
        return "neither converges" if r_warns else "FAULT: not converged", figures
    if gain < -LOGLIK:
        spike = r_warns and case.cell.random and case.cell.family in ("zip", "zinb")
        return (
            "R fails to converge, near a pole of Laplace's value"
            if spike
            else "FAULT: R's log-likelihood is higher",
            figures,
        )
    if gain > LOGLIK:
        return f"R's log-likelihood is lower: {why_lower(case, moved, r_warns)}", figures
    if not moved < ERRORS:
        return "FAULT: coefficients differ", figures
    idle = any(fit.sample.uninformative.values()) and case.cell.family.startswith("quasi")
    if idle and not widened < ERRORS:
        return "glm's dispersion counts the levels that are predicted perfectly", figures
    if not widened < ERRORS:
        edge = "boundary" in str(fit.summary())
        return (
            "same estimates on a boundary, where the standard errors differ"
            if edge
            else "FAULT: standard errors differ",
            figures,
        )
    return "agree", figures


def main() -> int:
    given = arguments(__doc__, 300)
    cases = [random_case(seed) for seed in range(given.count)]
    calls = [(r_call(case.cell, case.terms, case.options), case.data) for case in cases]
    tally: Counter[str] = Counter()
    for case, answer in zip(cases, r_answers(calls, given.cache), strict=True):
        reason, figures = verdict(case, answer)
        tally[reason] += 1
        if reason.startswith("FAULT") or (given.verbose and reason != "agree"):
            print(f"{reason}: {case}: {figures}")
    for reason, count in tally.most_common():
        print(f"{count:5} {reason}")
    return int(any(reason.startswith("FAULT") for reason in tally))


if __name__ == "__main__":
    sys.exit(main())
