"""The coefficient table: its intervals, ratios and standardised form."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from panelglm._design import SHAPE, Floats
from panelglm._errors import ModelError, choose
from panelglm._formula.syntax import is_call
from panelglm._inference.profile import profile_limits
from panelglm._results.coefficients import wald_table
from panelglm._results.fitted import Fitted, Specification
from panelglm._results.null import falls_back_on_wald, likelihood_objection

ON_SCALE = ["estimate", "se", "lower", "upper"]


def tidy(
    fitted: Fitted, exponentiate: bool, standardize: bool, level: float, method: str | None
) -> pd.DataFrame:
    for name, flag in (("exponentiate", exponentiate), ("standardize", standardize)):
        if not isinstance(flag, bool | np.bool_):
            raise ModelError(f"{name} must be True or False, not {flag!r}.")
    meanings = ratio_meanings(fitted) if exponentiate else {}
    table = wald_table(fitted, level)
    if method is None:
        valid = fitted.held and fitted.estimates.converged and not likelihood_objection(fitted)
        method = "profile" if valid else "wald"
    # A linear model's t intervals are its profile's, exactly.
    exact = fitted.is_least_squares and not fitted.estimates.covariance.is_sandwich
    profiled = choose("method", method, ("wald", "profile")) == "profile" and not exact
    if profiled and not falls_back_on_wald("The interval", fitted):
        table[["lower", "upper"]] = profile_limits(fitted, level)
    if standardize:
        table[ON_SCALE] = table[ON_SCALE].mul(_standard_units(fitted), axis=0)
    if exponentiate:
        table = exponentiated(table)
        table.attrs["meaning"] = {name: str(meaning) for name, meaning in meanings.items()}
    return table


def exponentiated(table: pd.DataFrame) -> pd.DataFrame:
    """A copy on the scale of ratios, with `se` by the delta method."""
    with np.errstate(over="ignore", invalid="ignore"):
        ratios = {name: np.exp(table[name]) for name in ("estimate", "lower", "upper")}
        return table.assign(**ratios, se=table["se"] * ratios["estimate"])


class Meaning(NamedTuple):
    """What an exponentiated coefficient is: an intercept is odds or a rate, not a ratio."""

    quantity: str
    is_ratio: bool

    def __str__(self) -> str:
        return self.quantity + " ratio" * self.is_ratio


def ratio_meanings(fitted: Specification) -> dict[str, Meaning]:
    family, parameters, response = fitted.family, fitted.parameters, fitted.recipe.plan.response[0]
    natural_log = is_call(response, "log") and len(response.children) == 1
    logged = "geometric mean" if family.link.additive and natural_log else None
    meanings, baselines = dict[int, Meaning](), parameters.baselines.tolist()
    for block in parameters.blocks:
        quantity = family.shape_ratio if block.part == SHAPE else family.ratio_of(block) or logged
        if quantity is None:
            raise ModelError(
                f"Under the {family.link.name} link, exponentiated coefficients are not ratios of "
                "anything; leave out exponentiate=, or use margins()."
            )
        meanings |= {j: Meaning(quantity, not baselines[j]) for j in block.positions}
    return {name: meanings[j] for j, name in enumerate(parameters.names)}


def _standard_units(fitted: Fitted) -> Floats:
    rows, size = fitted.model("standardize=True").rows, fitted.estimates.size
    units = np.ones(fitted.parameters.count)

    def spread(values: Floats) -> float:
        centred = values - np.average(values, weights=rows.represented)
        square = np.average(centred**2, weights=rows.represented)
        return float(np.sqrt(square * size / max(size - 1, 1))) or np.nan

    for _, position, column in fitted.parameters.columns(rows.design):
        units[position] = spread(column)
    return units / spread(rows.y) if fitted.family.linear else units
