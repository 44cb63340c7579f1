"""Fits without their rows, as a batch keeps them: one made alone, or a stack's all together."""

from dataclasses import fields, replace
from typing import Any, NamedTuple

import numpy as np

from panelglm._design import Floats, Ints
from panelglm._effects.mixed import boundary_notes
from panelglm._estimation.covariance import Reference, Uniform
from panelglm._estimation.finish import Estimates
from panelglm._estimation.model import Model
from panelglm._estimation.solve import Solution
from panelglm._formula import Recipe
from panelglm._results.fitted import Fitted, Sample, sample_of
from panelglm._results.keep import FOR_PREDICTION
from panelglm._rows import ByFit, whole

COUNTS = ("parameter_count", "nobs", "size", "df_resid", "iterations")
BY_FIT = ("values", "loglik", "dispersion", *COUNTS)  # of `Estimates`


def _at(numbers: ByFit, places: Any) -> ByFit:
    """A number that has no axis of fits holds for them all."""
    own = numbers[places] if np.ndim(numbers) else numbers
    return own.item() if isinstance(own, np.generic) else own


def reference_at(reference: Reference, places: Any) -> Reference:
    own: Any = reference
    return replace(own, **{f.name: _at(getattr(own, f.name), places) for f in fields(own)})


class Kept(NamedTuple):
    """A stack's numbers have a leading axis of fits.

    Its covariance may lack that axis, and is then shared, at a dispersion of one.
    """

    fitted: Fitted
    fits: Ints  # their positions in the batch, in order
    places: Ints | None = None  # theirs in the stack; None for a fit that was made alone
    general: bool = False  # the recipe is each fit's own, and there are no groups
    totals: Floats | None = None  # of each fit's response, unless the groups' effects are known

    def place(self, fits: Any) -> Any:
        return 0 if self.places is None else self.places[self.fits.searchsorted(fits)]

    def covariances(self, places: Any, among: Any = slice(None)) -> Floats:
        matrix = self.fitted.estimates.covariance.matrix
        return self._of(places, matrix[..., among, :][..., among])

    def _of(self, places: Any, matrix: Floats) -> Floats:
        if matrix.ndim == 3:
            return matrix[places]
        return np.multiply.outer(_at(self.fitted.estimates.dispersion, places), matrix)

    def at(self, k: int) -> Fitted:
        """The batch's k-th fit. One of a stack has no groups' effects yet: see `revived`."""
        if self.places is None:
            return self.fitted
        fitted, place = self.fitted, self.place(k)
        stacked, covariance = fitted.estimates, fitted.estimates.covariance
        numbers = {name: _at(getattr(stacked, name), place) for name in BY_FIT}
        numbers |= {name: whole(numbers[name]) for name in COUNTS}
        clusters = {name: whole(_at(own, place)) for name, own in covariance.clusters.items()}
        reference = reference_at(fitted.reference, place)
        by_units = covariance.by_default and any(clusters.values())
        factored = covariance.factored
        covariance = covariance._replace(
            matrix=self.covariances(place),
            factored=factored and factored._replace(inner=self._of(place, factored.inner)),
            df=_at(covariance.df, place),
            clusters={name: count for name, count in clusters.items() if count},
            name="" if by_units else covariance.name,  # that of fits with too few
            reference=covariance.reference and reference,
        )
        cells = fitted.parameters.variances(numbers["values"])
        notes = stacked.notes + boundary_notes(fitted.parameters, cells)
        estimates = stacked._replace(**numbers, covariance=covariance, converged=True, notes=notes)
        sample = fitted.known.get("sample")  # that of a design that they all share
        if sample is None or sample.used.all():
            sample = Sample(np.broadcast_to(True, estimates.nobs), 0, {}, {})
        known = {
            "reference": reference,
            "sample": sample,
            "events": _at(fitted.known["events"], place),
        }
        return replace(fitted, estimates=estimates, known=fitted.known | known)


def detached(fitted: Fitted) -> Fitted:
    """Without its rows, and with no more of what needs them than a prediction does."""
    for statistic in FOR_PREDICTION:
        statistic(fitted)
    model = fitted.held
    assert model is not None
    fitted.known["sample"] = sample_of(model, np.broadcast_to(True, model.design.rows))
    return fitted.without_rows()


def of_one(fitted: Fitted, general: bool) -> Kept:
    """Of a fit that was made alone. Conditional modes take a pass over the rows, so they wait."""
    model, estimates, first = fitted.held, fitted.estimates, np.zeros(1, np.intp)
    assert model is not None
    if len(model.design.random) != 1 or not (estimates.aliased is estimates.direction is None):
        return Kept(detached(fitted), first, None, general)
    bare = replace(
        fitted, held=None, data=None, solution=None, known={"reference": fitted.reference}
    )
    return Kept(bare, first, totals=np.array([model.outcome.total]))


def of_stack(model: Model, solution: Solution, estimates: Estimates, recipe: Recipe) -> Kept:
    covariance, outcome = estimates.covariance, model.outcome
    reference = covariance.reference or Uniform(covariance.df, covariance.df)
    if not covariance.is_sandwich:
        reference = model.effects.reference(lambda: (model, solution), covariance)
    known = {"reference": reference, "events": model.family.events(outcome)}
    fitted = Fitted(*Fitted.parts_of(model, recipe), None, None, known, estimates, None)
    places = np.flatnonzero(model.data.pending)
    return Kept(fitted, places, places, totals=outcome.total)


def revived(fitted: Fitted, model: Model) -> Fitted:
    """A fit with its groups' effects, from one pass over its rows at its estimates."""
    layout, values = model.layout, fitted.estimates.values
    params: Any = np.linalg.solve(layout.transform, values - layout.values(np.zeros(layout.size)))
    roots = fitted.parameters.roots(values)
    for own, root in zip(model.parameters.covariances, roots, strict=True):
        # The stack scaled the random slopes otherwise, so the factor must be made triangular again.
        factor = np.transpose(np.linalg.qr(np.linalg.solve(own.transform, root).T, "r"))
        first = layout.fixed + own.first
        params[first : first + len(own.cells)] = [factor[cell] for cell in own.cells]
    solution = Solution(0, 0, 1.0, params, np.nan, np.empty(0), np.empty(0))
    return detached(replace(fitted, held=model, solution=solution, known=dict(fitted.known)))
