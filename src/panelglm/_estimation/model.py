"""A family under a kind of effects, on some data."""

import math
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from panelglm._design import MAIN, Floats, Grouping, copied
from panelglm._dummies import any_faint, are_coded
from panelglm._errors import ModelError, PanelGLMWarning, warn
from panelglm._estimation.basis import (
    Basis,
    Products,
    merge_scalings,
    screened_basis,
    with_aliased_at_zero,
)
from panelglm._estimation.coded import least_squares, without_aliased
from panelglm._estimation.data import Data, InMemory, Merge, add_each, scaling_of
from panelglm._estimation.lagged import check_lags
from panelglm._estimation.layout import Bases
from panelglm._estimation.likelihood import Likelihood, Settings
from panelglm._estimation.solve import MANY_ROWS, Collinear, Search, Solution, least, some
from panelglm._families.base import Family
from panelglm._kernels import SINGULAR, core
from panelglm._options import FREQUENCY, Options
from panelglm._rows import ByFit, Rows

if TYPE_CHECKING:
    from panelglm._estimation.effects import Effects

ENOUGH_CLUSTERS = 10  # with fewer, a sandwich is too rough to be the default
SMALL, LARGE = Settings(), Settings(large=True)


def _remade(make: Callable[..., Likelihood], method: str, given: tuple, *own: Any) -> Likelihood:
    return getattr(make(*own), method)(*given)


class Model:
    """It reads the rows only through `data`, and is not changed once it is made."""

    # Params near the maximum, from a fit much like this one. Its columns must not be collinear.
    guess: Floats | None = None

    def __init__(
        self,
        family: Family,
        effects: "Effects",
        data: Data,
        options: Options,
        bases: Bases | None = None,
        scale: float = 1.0,
    ) -> None:
        effects = effects.estimator(family, data, options)
        self.family, self.effects, self.data, self.options = family, effects, data, options
        self.design, self.outcome, self.scale = data.design, data.outcome, scale
        parameters = effects.parameters(family, data.design)
        self.layout = effects.layout(
            family, data, parameters, bases or data.bases(parameters), scale
        )
        self.parameters = self.layout.parameters
        self._make: Callable[..., Likelihood] = effects.likelihood(family, data.design)
        self.bound = data.bind(self._make, family, self.layout, options.threads)
        # A subsample would lack rare levels, and its steps cost as much as the whole's.
        # Where codes are summed as codes, a pass costs too little to be worth sparing.
        sparse = (
            data.large and data.design.has_codes and not (data.design.random or data.design.strata)
        )
        self.settings = LARGE if data.large and not sparse else SMALL
        self.unit: ByFit = family.unit(data.outcome)
        # The longest step that is safe, where the params have a natural scale.
        self.reach = 4.0 if family.link.unbounded or family.free_dispersion else math.inf

    def check(self) -> Self:
        """Raise unless all the data has an estimator; each row has been checked already."""
        family, data, outcome = self.family, self.data, self.outcome
        if outcome.by_class is not None and data.singles_out(least(outcome.by_class) == 0):
            raise family.lacks_a_class(outcome)
        fractional = outcome.fractional > 0
        for own in self.default_clusters() if some(fractional) else ():
            # A stack may have enough clusters although one of its fits has not.
            fractional &= data.level_count(own) < min(own.count, ENOUGH_CLUSTERS)
        if not self.options.robust and self.effects.has_likelihood and data.warns(fractional):
            warn(
                PanelGLMWarning(
                    f"{outcome.target.name!r} gives {outcome.fractional} counts that are not whole "
                    f"numbers, so the {family.name} likelihood is only a working one; consider a "
                    "quasi family or robust standard errors."
                )
            )
        self.effects.check(self)
        if self.design.lagged_response:
            check_lags(self)
        return self

    def default_clusters(self) -> tuple[Grouping, ...]:
        """The factors that may serve, unless too few of their levels prove to be informative."""
        if self.options.vcov is not None or self.options.cluster is not None:
            return ()
        units = self.effects.units(self.family, self.design)
        if self.design.strata is not None and self.design.weight_type == FREQUENCY:
            return units  # each copy of a stratum is a cluster
        return units and tuple([own for own in units if own.count >= ENOUGH_CLUSTERS])

    def but(self, **changes: Any) -> "Model":
        """With other arguments. The bases stay, unless the data changes."""
        own: Any = {"family": self.family, "effects": self.effects, "options": self.options}
        kept = {} if "data" in changes else {"data": self.data, "bases": self.layout.bases}
        return Model(**own | kept | changes)

    def evaluated(self, **settings: Any) -> Self:
        other = copied(self)
        other.settings = self.settings._replace(**settings)
        return other

    def starting_at(self, guess: Floats, nodes: int) -> Self:
        """`nodes` are those that the other fit's quadrature needed."""
        other = self.evaluated(nodes=nodes)
        other.guess = guess
        return other

    def with_likelihood(self, method: str, *arguments: Any) -> Self:
        """With the one that this method of its likelihood gives, in every partition."""
        other = copied(self)
        if isinstance(self.bound, Likelihood):
            other.bound = getattr(self.bound, method)(*arguments)
        else:
            other._make = partial(_remade, self._make, method, arguments)
            other.bound = self.data.bind(
                other._make, self.family, self.layout, self.options.threads
            )
        return other

    def fork(self) -> Self:
        """With scratch of its own, so that a search disturbs no other."""
        if not self.design.groupings or not isinstance(self.bound, Likelihood):
            return self
        other = copied(self)
        other.bound = self.bound.fork()
        return other

    @property
    def likelihood(self) -> Any:
        """For what needs all the rows in memory."""
        assert isinstance(self.bound, Likelihood)
        return self.bound

    @property
    def rows(self) -> Rows:
        assert isinstance(self.data, InMemory)
        return self.data.rows

    @property
    def restricted(self) -> bool:
        return self.effects.restricted(self.options)

    def total(self, method: str, *arguments: Any, merge: Merge = sum) -> Any:
        return self.data.total(self.bound, method, *arguments, merge=merge)

    def objective(self) -> core.Objective:
        objective, penalty = self.data.objective(self.bound, self.settings), self.settings.penalty
        return objective if penalty is None else penalty.less(objective)

    def penalised(self) -> core.Objective:
        """The objective, with Firth's penalty if the search had it."""
        if (penalty := self.settings.jeffreys) is None:
            return self.objective()
        return penalty.added_to(self.objective(), self.effects.independent_rows)

    @property
    def to_screen(self) -> int:
        return self.layout.coefficients if self.layout.aliased is None else 0

    def screened_bases(self) -> Bases:
        """Nominal columns go first, since a main column that repeats one adds nothing."""
        bases: Bases = {}
        thresholds = {block.part for block in self.layout.blocks if block.shift is not None}
        for part, plain in reversed(self.layout.bases.items()):
            before = {k: own for k, own in bases.items() if k in thresholds and len(own.centre)}
            before = before if part == MAIN else {}
            bases[part] = own = self._screened(part, plain, before)
            if own.recoding and own.aliased is not None and own.transform[own.aliased].any():
                if not before and (mended := self._at_zero(part, plain, own)) is not None:
                    bases[part] = mended
                    continue
                fewer = own.recoding.sparing(own.aliased[own.intercept :])
                again = self.layout.bases | {part: self.data.basis(part, own.intercept, fewer)}
                found = self.but(bases=again).screened_bases()
                faint = any_faint(self.design.part(part).columns)
                if faint and len(found[part].centre) != len(own.centre):
                    raise ModelError(
                        "Some columns are aliased, as when a level has no informative rows, and "
                        "polynomial contrasts of so many levels round too much to show which. Use "
                        "treatment contrasts, or centre any column that is far from zero."
                    )
                return found
        return dict(reversed(bases.items()))

    def _at_zero(self, part: str, plain: Basis, screened: Basis) -> Basis | None:
        """None for nearly collinear columns too, whose products lose the null vectors' digits."""
        if screened.mixture is not None or not self.design.has_codes:
            return None
        zeros = np.zeros(len(plain.transform))
        products = self.total("apply", least_squares, part, zeros, merge=add_each)[2]
        faint = any_faint(self.design.part(part).columns)
        return with_aliased_at_zero(screened, plain, products, faint)

    def _screened(self, part: str, plain: Basis, before: Bases) -> Basis:
        if not len(plain.centre):
            return plain._replace(aliased=plain.transform.diagonal() == 0)
        given = self.design.part(part).columns
        coded = are_coded(given if plain.recoding is None else plain.recoding.columns(given))
        dense = not coded.any()
        # On many rows the kernel's passes are quicker than QR, but they remove no intercepts.
        quicker = self.design.rows >= MANY_ROWS and self.effects.own_intercept
        if not before and (quicker or not dense):
            squares = partial(self.total, "apply", least_squares, part, merge=add_each)
            if (basis := without_aliased(plain, squares, dense)) is not None:
                return basis
        weight, centred = self.outcome.weight / self.outcome.nobs, self.design.part(part).intercept
        products = self.total("products", part, before, weight, merge=Products.merge)
        scaling = partial(self.data.over_rows, scaling_of, part, centred, merge=merge_scalings)
        return screened_basis(plain, products, scaling, coded)

    def maximise(self, objective: core.Objective, start: Floats, **search: Any) -> Solution:
        if self.layout.variance_count:  # singular covariances take many steps
            search.setdefault("most", 200 + 20 * self.layout.variance_count)
        if self.settings.large or search.get("subsample"):
            search["subsample"] = self.guess is None and search.get("subsample", True)
        own = Search(**search)
        solution = self.data.maximise(objective, start, self.unit, self.reach, own)
        if self.data.singles_out(solution.status == SINGULAR):
            raise Collinear
        return solution

    def solve(self, objective: core.Objective, start: Floats, **search: Any) -> Solution:
        """The maximum, with the information from which the family takes its errors."""
        if self.family.linear:
            return self._least_squares(objective, start, search["screen"])
        return self.maximise(objective, start, expected=self.family.expected_errors, **search)

    def _least_squares(self, objective: core.Objective, start: Floats, screen: int) -> Solution:
        """One pass, and a second only where the first would lose digits to cancellation."""
        solution = self.maximise(objective, start, screen=screen, linear=True)
        explained = solution.square(solution.params - start)
        again = (solution.least_pivot < 1e-3) | (explained > -2e4 * solution.value)
        if not some(again):
            return solution
        second = self.maximise(objective, solution.params, linear=True, only=again)
        return second.where(again, solution)
