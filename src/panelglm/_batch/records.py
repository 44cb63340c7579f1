"""What a batch keeps of each fit, and how a slab of fits fills it in."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from panelglm._batch.alone import check_residuals, check_varies
from panelglm._batch.kept import Kept, of_one, of_stack
from panelglm._batch.ratios import roots_alone, roots_together
from panelglm._batch.spec import Spec
from panelglm._batch.stack import Piece, Stack
from panelglm._batch.stacked import Stacked
from panelglm._design import Floats, Ints
from panelglm._effects import effects_of
from panelglm._errors import (
    DataError,
    PanelGLMError,
    PanelGLMWarning,
    collecting_warnings,
    kind_of,
    warn,
)
from panelglm._estimation.finish import estimate
from panelglm._estimation.model import Model
from panelglm._kernels import core
from panelglm._results import coefficients

LOGLIK, NOBS, CONVERGED = range(3)
MOST_CELLS = 2**22  # of all the stacked fits' information matrices
LOST = 1e10  # a variance so large, for a unit of weight, that rounding may be all there is

Pulse = Callable[[int], None]  # is told how many more fits are done, and raises to stop the work


@dataclass
class Records:
    """A row a fit. A coefficient that a fit lacks is NaN."""

    names: tuple[str, ...]
    coef: Floats
    se: Floats
    df: Floats  # of each coefficient's t distribution; perhaps one row, broadcast
    facts: Floats  # LOGLIK, NOBS, CONVERGED
    errors: dict[int, PanelGLMError] = field(default_factory=dict)
    warnings: dict[str, tuple[int, PanelGLMWarning]] = field(default_factory=dict)  # the first
    roots: Floats | None = None  # of the likelihood ratios, if the spec has hypotheses
    kept: list[Kept] = field(default_factory=list)  # if the spec keeps them
    warned: list[Ints] = field(default_factory=list)  # for each of a stack's warnings, its fits

    @classmethod
    def blank(cls, fits: int, names: Sequence[str] = ()) -> "Records":
        coef, se, df = np.full((3, fits, len(names)), np.nan)
        facts = np.zeros((fits, 3))
        facts[:, :NOBS] = np.nan
        return cls(tuple(names), coef, se, df, facts)

    def positions(self, names: tuple[str, ...]) -> list[int]:
        """Of these coefficients, which are added if they are new."""
        known = set(self.names)
        new = tuple(name for name in names if name not in known)
        if new:
            blank = np.full((len(self.coef), len(new)), np.nan)
            self.names += new
            widened = (np.hstack([own, blank]) for own in (self.coef, self.se, self.df))
            self.coef, self.se, self.df = widened
        position = {name: k for k, name in enumerate(self.names)}
        return [position[name] for name in names]

    def warn_of_failures(self, failed: int, lack: str) -> None:
        if failed:
            cause = next(iter(self.errors.values()), "separation, aliasing or no convergence.")
            share = f"{failed:,} of {len(self.coef):,} replicates"
            warn(PanelGLMWarning(f"{share} have no {lack}. One cause: {cause}"))

    def paste(self, rows: int | Ints, other: "Records") -> None:
        """At these rows, which are in order, or from that one on."""
        fits = rows + np.arange(len(other.coef)) if isinstance(rows, int) else rows
        span: Any = slice(rows, rows + len(fits)) if isinstance(rows, int) else rows
        at: Any = (
            span if other.names == self.names else (fits[:, None], self.positions(other.names))
        )
        self.df = np.require(self.df, requirements="W")
        self.coef[at], self.se[at], self.df[at] = other.coef, other.se, other.df
        self.facts[span] = other.facts
        self.take_rest(fits, other)

    def take_rest(self, fits: Ints, other: "Records") -> None:
        """All but the numbers that every fit has."""
        if other.roots is not None:
            if self.roots is None:
                self.roots = np.full((len(self.coef), *other.roots.shape[1:]), np.nan)
            self.roots[fits] = other.roots
        self.kept += [own._replace(fits=fits[own.fits]) for own in other.kept]
        self.errors |= {int(fits[k]): error for k, error in other.errors.items()}
        self.take_warnings(fits, other)

    def take_warnings(self, fits: Ints, other: "Records") -> None:
        for kind, (k, warning) in other.warnings.items():
            if kind not in self.warnings or fits[k] < self.warnings[kind][0]:
                self.warnings[kind] = int(fits[k]), warning


def by_columns(rows: int, columns: int) -> Floats:
    """An empty table that lies as a frame's does, on huge pages if it is large."""
    return core.spacious(rows * columns).reshape(columns, rows).T


def tabulated(kept: Kept) -> Records:
    """A row for each fit of a stack, which is blank unless the stack solved it."""
    fitted, estimates = kept.fitted, kept.fitted.estimates
    count, matrix = fitted.parameters.count, estimates.covariance.matrix
    coef, se = estimates.values[:, :count], np.sqrt(matrix.diagonal(0, -2, -1)[..., :count])
    df = np.broadcast_to(fitted.reference.each(np.eye(count)), coef.shape)
    if matrix.ndim == 2 and estimates.dispersion is not None:
        se = np.multiply.outer(np.sqrt(estimates.dispersion), se, out=by_columns(*coef.shape))
    if estimates.aliased is not None:
        coef = coef.copy("K")
        coef[:, estimates.aliased] = se[:, estimates.aliased] = np.nan
    facts = by_columns(len(coef), 3)
    facts[:, LOGLIK], facts[:, NOBS], facts[:, CONVERGED] = estimates.loglik, estimates.nobs, 1
    if len(kept.fits) < len(coef):
        blank = np.ones(len(coef), bool)
        blank[kept.places] = False
        coef, df = coef.copy("K"), df.copy()
        coef[blank] = se[blank] = df[blank] = np.nan
        facts[blank] = np.nan, 0, 0
    return Records(fitted.parameters.names, coef, se, df, facts, kept=[kept] * bool(len(kept.fits)))


def _end_to_end(tables: Sequence[Records]) -> Records:
    """Of tables with the same columns."""
    count = sum(len(table.coef) for table in tables)
    coef, se, facts = (
        np.concatenate(own, out=by_columns(count, own[0].shape[1]))
        for own in zip(*((t.coef, t.se, t.facts) for t in tables), strict=True)
    )
    row, first = tables[0].df[:1], 0
    if all(own.df.strides[0] == 0 and np.array_equal(own.df[:1], row) for own in tables):
        df = np.broadcast_to(row, coef.shape)
    else:
        df = np.concatenate([own.df for own in tables])
    whole = Records(tables[0].names, coef, se, df, facts)
    for table in tables:
        whole.take_rest(np.arange(first, first + len(table.coef)), table)
        first += len(table.coef)
    return whole


def join(tables: Sequence[Records], names: tuple[str, ...] | None = None) -> Records:
    """One after another, with only these coefficients, or with all that any has."""
    if len(tables) == 1 and names in (None, tables[0].names):
        return tables[0]
    if all(table.names == (tables[0].names if names is None else names) for table in tables):
        return _end_to_end(tables)
    count, first = sum(len(table.coef) for table in tables), 0
    whole = Records.blank(count, tables[0].names if names is None else names)
    for table in tables:
        whole.paste(first, table)
        first += len(table.coef)
    if names is not None:
        coef, se, df = (own[:, : len(names)] for own in (whole.coef, whole.se, whole.df))
        return replace(whole, names=names, coef=coef, se=se, df=df)
    return whole


def _failed(error: PanelGLMError) -> Records:
    return replace(Records.blank(1), errors={0: error})


def _is_general(spec: Spec, stack: Stack) -> bool:
    return spec.general or not (stack.recipe is None or stack.design.groupings)


def _fit_alone(spec: Spec, stack: Stack, k: int) -> Records:
    with collecting_warnings() as found:
        try:
            fitted = spec.solve(stack.member(k), stack.recipe)
            roots = roots_alone(fitted, spec.hypotheses)[None] if spec.hypotheses else None
            kept = [of_one(fitted, _is_general(spec, stack))] if spec.keeps else []
        except PanelGLMError as error:
            return _failed(error.with_traceback(None))
        except (ArithmeticError, np.linalg.LinAlgError) as error:
            return _failed(DataError(f"The arithmetic failed ({error}); rescale these rows."))
    estimates = fitted.estimates
    facts = [estimates.loglik, estimates.nobs, estimates.converged]
    return Records(
        fitted.parameters.names,
        coefficients.coefficients(fitted)[None],
        coefficients.standard_errors(fitted)[None],
        coefficients.term_df(fitted)[None],
        np.array([facts], float),
        warnings={kind_of(warning): (0, warning) for warning in found},
        roots=roots,
        kept=kept,
    )


def _fit_together(spec: Spec, stack: Stack, pulse: Pulse) -> Records | None:
    """Rows whose CONVERGED is zero remain to be fitted."""
    design, response = stack.design, stack.design.response
    family = spec.family.on_levels(design, spec.options)
    if response is None or family.has_levels and family.levels != response.levels:
        return None
    data = Stacked(family, stack, spec.options, lambda: pulse(0))
    model = Model(data.family, effects_of(data.family, design), data, spec.options)
    if not 0 < max(stack.fits, model.layout.size) * model.layout.size**2 <= MOST_CELLS:
        return None
    if spec.screens:
        check_varies(model)
    model, solution, estimates = estimate(model.check())
    if spec.screens:
        check_residuals(model, estimates)
    data.singles_out(~(np.einsum("sjj->s", solution.inverse) * data.outcome.weight < LOST))
    data.singles_out(~np.isfinite(np.einsum("sjj->s", estimates.covariance.matrix)))
    roots = None
    if spec.hypotheses:
        roots = roots_together(model, solution, estimates.dispersion, spec.hypotheses)
        roots[~data.pending] = np.nan
    kept = of_stack(model, solution, estimates, stack.recipe or spec.recipe)
    table = tabulated(kept._replace(general=_is_general(spec, stack)))
    return replace(table, roots=roots, kept=table.kept if spec.keeps else [], warned=data.warned)


def fit_piece(spec: Spec, piece: Piece, pulse: Pulse) -> Records:
    if not isinstance(piece, Stack):
        pulse(1)
        return _failed(piece)
    table = None
    if piece.fits > 1 and piece.design.rows < piece.fits * spec.stacked_rows(piece.design):
        # Fits that are set aside hold anything, and alone each says whether an error is its own.
        with np.errstate(all="ignore"), suppress(DataError, np.linalg.LinAlgError):
            table = _fit_together(spec, piece, pulse)
    table = table or Records.blank(piece.fits)
    left = np.flatnonzero(table.facts[:, CONVERGED] == 0).tolist()
    pulse(piece.fits - len(left))
    for k in left:
        table.paste(k, _fit_alone(spec, piece, k))
        pulse(1)
    for fits in table.warned:  # the first was set aside to give the warning, but may have failed
        sound = fits[~np.isin(fits, list(table.errors))][:1]
        if len(sound) and sound[0] not in left:
            table.take_warnings(sound, _fit_alone(spec, piece, int(sound[0])))
    return table
