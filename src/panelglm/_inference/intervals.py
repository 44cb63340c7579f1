"""The coefficient table: its intervals, ratios and standardised form."""

import numpy as np
import pandas as pd

from panelglm._design import INTERCEPT, Floats
from panelglm._errors import ModelError
from panelglm._families import choose
from panelglm._inference.profile import profile_limits
from panelglm._inference.terms import parts
from panelglm._models.layout import threshold_structure
from panelglm._results.coefficients import wald_table
from panelglm._results.null import is_glm, likelihood_objection
from panelglm._results.state import State

ON_SCALE = ["estimate", "se", "lower", "upper"]


def tidy(
    state: State, exponentiate: bool, standardize: bool, level: float, method: str | None
) -> pd.DataFrame:
    for name, flag in (("exponentiate", exponentiate), ("standardize", standardize)):
        if not isinstance(flag, bool | np.bool_):
            raise ModelError(f"{name} must be True or False, not {flag!r}.")
    meanings = ratio_meanings(state) if exponentiate else None
    table = wald_table(state, level)
    if method is None:
        valid = state.live and state.estimates.converged and not likelihood_objection(state)
        method = "profile" if valid else "wald"
    # A linear model's t intervals are its profile's, exactly.
    exact = state.family.linear and is_glm(state) and state.robust is None
    if choose("method", method, ("wald", "profile")) == "profile" and not exact:
        table[["lower", "upper"]] = profile_limits(state, level)
    if standardize:
        table[ON_SCALE] = table[ON_SCALE].mul(_standard_units(state), axis=0)
    if exponentiate:
        table = exponentiated(table)
        table.attrs["meaning"] = meanings
    return table


def exponentiated(table: pd.DataFrame) -> pd.DataFrame:
    """A copy on the scale of ratios, with `se` by the delta method."""
    with np.errstate(over="ignore", invalid="ignore"):
        ratios = {name: np.exp(table[name]) for name in ("estimate", "lower", "upper")}
        return table.assign(**ratios, se=table["se"] * ratios["estimate"])


def baselines(state: State) -> list[bool]:
    """For each coefficient, whether it is an intercept or a threshold."""
    cuts: tuple[str, ...] = ()
    if state.family.kind == "ordinal" and state.estimates.kind != "conditional":
        cuts = threshold_structure(state.options.thresholds, state.target.levels)[0]
    return [
        j < len(cuts) or name.endswith(INTERCEPT) for j, name in enumerate(state.estimates.names)
    ]


def ratio_meanings(state: State) -> dict[str, str]:
    """What each exponentiated coefficient is: an intercept is odds or a rate, not a ratio."""
    family = state.family
    logged = family.link == "identity" and state.target.name.startswith("log(")
    if family.link not in ("logit", "log", "cloglog") and not logged:
        raise ModelError(
            f"Under the {family.link} link, exponentiated coefficients are not ratios of anything; "
            "leave out exponentiate=, or use margins()."
        )
    logs = {"mu": "rate", "mu(1-mu)": "risk"}.get(family.variance, "mean")
    kinds = {"logit": "odds", "log": logs, "cloglog": "hazard", "identity": "geometric mean"}
    return {
        name: ("odds" if family.two_part and name.startswith("zero_") else kinds[family.link])
        + ("" if baseline else " ratio")
        for name, baseline in zip(state.estimates.names, baselines(state), strict=True)
    }


def _standard_units(state: State) -> Floats:
    model = state.rows("standardize=True").model
    outcome, units = model.outcome, np.ones(len(state.estimates.names))

    def spread(values: Floats) -> float:
        centred = values - np.average(values, weights=outcome.weights)
        square = np.average(centred**2, weights=outcome.weights)
        return float(np.sqrt(square * outcome.nobs / max(outcome.nobs - 1, 1))) or np.nan

    for part in parts(state, model.design):
        for column, positions in zip(part.matrix.columns, part.slopes, strict=True):
            units[positions] = spread(column)
    return units / spread(outcome.y) if state.family.linear else units
