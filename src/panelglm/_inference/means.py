"""Adjusted means, and their contrasts."""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations, permutations, product
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from panelglm._design import MAIN
from panelglm._errors import ModelError, choose
from panelglm._families.base import Predictors
from panelglm._families.links import LOGIT
from panelglm._formula.syntax import column_names
from panelglm._formula.values import level_name
from panelglm._inference import multiplicity
from panelglm._inference.averages import Averager
from panelglm._inference.bands import through_link
from panelglm._inference.chunks import AT_ONCE
from panelglm._inference.intervals import exponentiated
from panelglm._inference.populations import (
    Choices,
    balanced_grid,
    check_cells,
    fitted_rows,
    names_in,
)
from panelglm._inference.quantities import Quantities, Tabulated, as_frame, outcome_levels, tabulate
from panelglm._inference.scenarios import Scenarios
from panelglm._results.distributions import critical_value
from panelglm._results.fitted import Fitted

MOST_CONTRASTS = 20_000  # rows of the result


class MeansRequest(NamedTuple):
    over: str | Sequence[str]
    by: str | Sequence[str] | None
    at: Mapping[str, Any] | None
    grid: str
    type: str
    level: float
    where: Any


class _Means:
    def __init__(self, fitted: Fitted, request: MeansRequest, purpose: str) -> None:
        critical_value(request.level)
        self.link = choose("type", request.type, ("response", "link")) == "link"
        balanced = choose("grid", request.grid, ("observed", "balanced")) == "balanced"
        self.inverted = _averages_link(fitted, request)
        scenarios = Scenarios(fitted, purpose)
        self.names, self.choices = names_in("over", request.over), Choices(scenarios, request.at)
        if not self.names:
            raise ModelError(f"{purpose} needs a variable to go over; name one.")
        if shared := set(self.names) & set(names_in("by=", request.by)) if balanced else None:
            raise ModelError(f"{shared.pop()!r} is in both over and by=; leave it out of one.")
        labels = [_label(scenarios, name) for name in self.names]
        levels = [self.choices.pop(label) or scenarios.level_settings(label) for label in labels]
        if not balanced:
            _check_overlap(scenarios, labels, list(self.choices.rows))
            self.population = fitted_rows(scenarios, request.by, request.where)
        elif request.where is None:
            by = {
                name: scenarios.label_of('With grid="balanced", by', name)
                for name in names_in("by=", request.by)
            }
            _check_overlap(scenarios, labels, [*self.choices.rows, *by.values()])
            # As in emmeans, at= chooses the levels of a by= variable, and so is its index.
            self.choices.varied |= {own: n for n, own in by.items() if own in self.choices.rows}
            others = [name for name, own in by.items() if own not in self.choices.rows]
            self.population = balanced_grid(scenarios, others, [*labels, *self.choices.rows])
        else:
            raise ModelError('where= selects fitted rows, so it needs grid="observed".')
        self.cells = len(self.population.groups.keys) * len(self.choices)
        check_cells(self.cells * math.prod(map(len, levels)))
        cells = list(product(*levels))
        self.keys = [tuple(key for key, _ in cell) for cell in cells]
        self.settings = [dict(zip(labels, (row for _, row in cell), strict=True)) for cell in cells]
        self.averager = Averager(fitted, scenarios, self.population, self.link or self.inverted)
        self.fitted, outcome = self.averager.fitted, outcome_levels(fitted)
        if self.link:
            own = [(block.level,) for block in fitted.parameters.of(MAIN) if block.level]
            outcome = (["level"], own) if own else ([], [()])
        self.index = [outcome, self.choices.index, self.population.index]

    def __iter__(self) -> Iterator[Quantities]:
        return (self.averager.average(at, self.settings) for _, at in self.choices)


def _averages_link(fitted: Fitted, request: MeansRequest) -> bool:
    """On its grid emmeans averages the predictor and then inverts it, if one gives the mean."""
    one_predictor = fitted.family.is_direct(Predictors(np.zeros((1, 1)), None, 0.0))
    return one_predictor and (request.grid, request.type) == ("balanced", "response")


def _label(scenarios: Scenarios, name: str) -> str:
    groups = column_names(*(node for own in scenarios.plan.absorbed for node in own.variables))
    if name in groups:
        raise ModelError(
            f"fe() absorbs the levels of {name!r}, which then have no means of their own; write "
            f"factor({name}) in its place, or use by={name!r}."
        )
    label = scenarios.label_of("A name in over", name)
    if not scenarios.moves_a_term(label):
        own = [key for key, node in scenarios.variables.items() if name in column_names(node)]
        raise ModelError(
            f"The model has only lags or group means of {name!r}, which are variables of their "
            f"own; go over {' or '.join(own) or 'one of those'}."
        )
    return label


def _check_overlap(scenarios: Scenarios, over: list[str], others: list[str]) -> None:
    """Where a column and a variable made from it are both set, neither may be lost."""
    labels = list(dict.fromkeys(over + others))
    for column, made in permutations(labels, 2):
        if made in scenarios.inputs or not scenarios.follows(made, [column]):
            continue
        if (column in over and made not in over) or not scenarios.moves_a_term(column, labels):
            raise ModelError(f"{made} is made from {column}, and both are set; leave out one.")


def means(fitted: Fitted, request: MeansRequest) -> pd.DataFrame:
    if not fitted.effects.has_means:
        raise ModelError(
            "strata() removes the units' intercepts, so it identifies no means; use "
            'contrasts(type="link"), or a hybrid model with within(), between() and (1 | id).'
        )
    found = _Means(fitted, request, "means()")
    parts = [tabulate(found.fitted, own, request.level, of_means=True) for own in found]
    table = as_frame(parts, [(found.names, found.keys), *found.index], "means")
    table = table[["estimate", "se", "lower", "upper"]]
    table.attrs.update(level=request.level, quantity="linear predictor" if found.link else "mean")
    if not found.inverted:
        return table
    link, band = fitted.family.link, table[["estimate", "lower", "upper"]].to_numpy().T.copy()
    with np.errstate(divide="ignore", invalid="ignore"):
        se = table["se"] * np.abs(link.inverse(band[0])[1])
        estimate, lower, upper = through_link(link, band)
    return table.assign(estimate=estimate, se=se, lower=lower, upper=upper)


def contrasts(
    fitted: Fitted, request: MeansRequest, method: str, adjust: str | None, scale: str
) -> pd.DataFrame:
    choose("method", method, ("pairwise", "reference", "sequential"))
    ratio = choose("scale", scale, ("difference", "ratio", "odds_ratio")) != "difference"
    multiplicity.check(adjust, method == "pairwise")
    if _is_ratio_of_link(fitted, request, scale):
        request = request._replace(type="link")
    found = _Means(fitted, request, "contrasts()")
    before, after = _pairs(method, len(found.keys), found.cells)
    parts = []
    for own in found:
        if found.inverted:
            own = own.settled()
            own = own.mapped(*fitted.family.link.inverse(own.values)[:2])
        if ratio and not found.link:
            own = _logarithms(own.settled(), scale == "odds_ratio")
        # Each pair has a gradient, so a block of them takes about the memory that the fit did.
        size = max(max(AT_ONCE // 8, 8 * found.population.size) // own.gradient[0].size, 1)
        blocks = (slice(first, first + size) for first in range(0, len(after), size))
        pairs = (own.differences(after[block], before[block]) for block in blocks)
        part = Tabulated.joined([tabulate(found.fitted, each, request.level) for each in pairs])
        multiplicity.adjust(part.columns, adjust, len(found.keys), request.level)
        parts.append(part)
    names = [" ".join(map(level_name, key)) for key in found.keys]
    labels = [
        (f"{names[b]} {'/' if ratio else '-'} {names[a]}",)
        for a, b in zip(before, after, strict=True)
    ]
    table = as_frame(parts, [(["contrast"], labels), *found.index], "contrasts")
    table = exponentiated(table) if ratio else table
    quantity = scale.replace("_", " ")
    table.attrs.update(adjust=adjust, scale=scale, level=request.level, quantity=quantity)
    return table


def _is_ratio_of_link(fitted: Fitted, request: MeansRequest, scale: str) -> bool:
    """Whether the ratios asked for are exponentiated differences of the predictor."""
    family = fitted.family
    natural = (
        "ratio" if family.link.multiplicative else "odds_ratio" if family.link is LOGIT else None
    )
    if scale == "odds_ratio" and family.support != (0.0, 1.0):
        raise ModelError(f'The mean of a {family.name} fit is no probability; use scale="ratio".')
    if choose("type", request.type, ("response", "link")) == "link" and scale not in (
        "difference",
        natural,
    ):
        raise ModelError(
            f'Differences under the {family.link.name} link are not scale="{scale}"; leave out '
            'type="link" for ratios of the means.'
        )
    if request.type == "link" or fitted.effects.has_means:
        return scale == natural and _averages_link(fitted, request)
    if scale != natural:
        raise ModelError(
            "strata() removes the units' intercepts, so it identifies no means to compare; use "
            f'type="link" or scale="{natural}".'
        )
    return request.type == "response"


def _pairs(method: str, count: int, cells: int) -> tuple[Sequence[int], Sequence[int]]:
    if count < 2:
        raise ModelError("contrasts() needs two or more levels to compare; give more in at=.")
    if method != "pairwise":
        return [0] * (count - 1) if method == "reference" else range(count - 1), range(1, count)
    if (rows := math.comb(count, 2) * cells) > MOST_CONTRASTS:
        raise ModelError(
            f"That makes {rows:,} pairs, and the limit is {MOST_CONTRASTS:,}; use "
            'method="reference", or choose levels with at=.'
        )
    before, after = zip(*combinations(range(count), 2), strict=True)
    return before, after


def _logarithms(found: Quantities, odds: bool) -> Quantities:
    values = found.values
    if (values < 0).any():
        raise ModelError(
            'Ratios need positive means, and some are negative; use scale="difference".'
        )
    with np.errstate(divide="ignore", invalid="ignore"):
        rest = 1 - values if odds else 1.0
        return found.mapped(np.log(values / rest), 1 / (values * rest))
