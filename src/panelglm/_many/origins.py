"""Where a batch's fits came from, so that one can be read again."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from panelglm._batch.kept import Kept, revived
from panelglm._batch.spec import Columns, Spec
from panelglm._design import Design
from panelglm._errors import DataError, collecting_warnings
from panelglm._formula import Recipe, parse
from panelglm._formula.syntax import name_node
from panelglm._kernels import core
from panelglm._results.fitted import Fitted
from panelglm._results.pipeline import make_model
from panelglm._rows import ByFit


class Member(NamedTuple):
    """One fit's rows."""

    spec: Spec
    design: Design
    recipe: Recipe
    data: Any

    def solve(self) -> Fitted:
        return self.spec.solve(self.design, self.recipe, self.data)


def with_response(name: str, right: str) -> str:
    return f"{name_node(name).label} ~ {right}"


def response_name(key: Any) -> str:
    """The columns of a bare matrix have only numbers."""
    return key if isinstance(key, str) else f"response_{key}"


def edited(key: Any, random_slopes: bool = False) -> DataError:
    rival = (
        " If it was not, the likelihood has several maxima and this fit alone reaches another; "
        "use fewer random slopes, or pg.fit() on its rows."
    )
    return DataError(
        f"The data of fit {key!r} is no longer what the batch fitted; fit the batch again, "
        f"on a copy if the data is edited in place.{rival * random_slopes}"
    )


def _checksums(columns: Columns) -> list[int]:
    arrays = (own for own in columns.values() if isinstance(own, np.ndarray))
    return [core.checksum(own) for own in arrays if own.dtype.kind in "fiub"]


@dataclass(frozen=True)
class Origin:
    recipe: Recipe  # with the levels that all the fits share
    read: Callable[[int], Member] | None = None  # None once it is saved
    sizes: ByFit = None  # each fit's input rows, where some may have been dropped
    by: tuple[str, ...] = ()  # the columns that gave the keys
    responses: bool = False  # the keys name the responses
    watched: tuple[Columns, list[int]] | None = None

    def watching(self, spec: Spec, columns: Columns) -> "Origin":
        """Where the rows will be read for a number, an edit in place must not pass unseen."""
        return self if spec.general else replace(self, watched=(columns, _checksums(columns)))

    def check(self, key: Any) -> None:
        if self.watched is not None and _checksums(self.watched[0]) != self.watched[1]:
            raise edited(key)

    def complete(self, kept: Kept) -> np.ndarray:
        """Which of its fits are known in full without their rows."""
        if self.read is None or not kept.general or self.sizes is None:
            return np.full(len(kept.fits), self.read is None or kept.general)
        nobs = np.asarray(kept.fitted.estimates.nobs)
        used = nobs[kept.places] if nobs.ndim else nobs
        sizes = self.sizes[kept.fits] if np.ndim(self.sizes) else self.sizes
        return np.broadcast_to(used == sizes, len(kept.fits))

    def named(self, fitted: Fitted, key: Any) -> Fitted:
        if not self.responses:
            return fitted
        name, recipe = response_name(key), fitted.recipe
        recipe = replace(recipe, formula=with_response(name, parse(recipe.formula).right.label))
        return replace(fitted, recipe=recipe, target=fitted.target._replace(name=name))

    def completed(self, kept: Kept, k: int, key: Any) -> Fitted:
        """The k-th fit with its own constants, groups and sample. It is not searched for again."""
        fitted = kept.at(k)
        if self.read is None:
            return self.named(replace(fitted, known=fitted.known | {"of_a_batch": True}), key)
        spec, design, recipe, _ = self.read(k)
        if kept.totals is not None and design.groupings:
            with collecting_warnings():
                model = make_model(spec.family, design, spec.options)
            if not np.isclose(model.outcome.total, kept.totals[kept.place(k)]):
                raise edited(key)
            fitted = revived(fitted, model)
        used = fitted.sample.used if design.used is None else design.used
        missing = len(used) - design.rows - design.weightless
        known = fitted.known | {"sample": fitted.sample._replace(used=used, missing=missing)}
        return self.named(replace(fitted, recipe=recipe, known=known), key)
