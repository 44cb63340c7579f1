"""What a batch keeps of each fit, and how a slab of fits fills it in."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np

from panelglm._batch.native import has_segmented_kernel, solve_segments
from panelglm._batch.ordinary import collecting_warnings
from panelglm._batch.spec import Spec
from panelglm._batch.stack import Piece, Stack
from panelglm._design import Floats
from panelglm._errors import DataError, PanelGLMError, PanelGLMWarning, warn
from panelglm._models.estimate import SHORT_PANEL
from panelglm._models.solve import MANY_ROWS
from panelglm._results import coefficients

LOGLIK, DF, NOBS, CONVERGED = range(4)
LINEAR_MIXED_ROWS = 300  # from here one fit at a time is quicker, as it uses the closed form

Pulse = Callable[[int], None]  # is told how many more fits are done, and raises to stop the work


@dataclass
class Records:
    """A row a fit. A coefficient that a fit lacks is NaN."""

    names: tuple[str, ...]
    coef: Floats
    se: Floats
    facts: Floats  # LOGLIK, DF, NOBS, CONVERGED
    errors: dict[int, PanelGLMError] = field(default_factory=dict)
    warnings: dict[type, tuple[int, PanelGLMWarning]] = field(default_factory=dict)  # the first

    @classmethod
    def blank(cls, fits: int, names: Sequence[str] = ()) -> "Records":
        coef, se = np.full((2, fits, len(names)), np.nan)
        facts = np.zeros((fits, 4))
        facts[:, :NOBS] = np.nan
        return cls(tuple(names), coef, se, facts)

    def positions(self, names: tuple[str, ...]) -> list[int]:
        """Of these coefficients, which are added if they are new."""
        known = set(self.names)
        new = tuple(name for name in names if name not in known)
        if new:
            blank = np.full((len(self.coef), len(new)), np.nan)
            self.names += new
            self.coef, self.se = np.hstack([self.coef, blank]), np.hstack([self.se, blank])
        position = {name: k for k, name in enumerate(self.names)}
        return [position[name] for name in names]

    def warn_of_failures(self, failed: int, lack: str) -> None:
        if failed:
            cause = next(iter(self.errors.values()), "separation, aliasing or no convergence.")
            share = f"{failed:,} of {len(self.coef):,} replicates"
            warn(PanelGLMWarning(f"{share} have no {lack}. One cause: {cause}"))

    def paste(self, first: int, other: "Records") -> None:
        rows = slice(first, first + len(other.coef))
        at = slice(None) if other.names == self.names else self.positions(other.names)
        self.coef[rows, at], self.se[rows, at], self.facts[rows] = other.coef, other.se, other.facts
        self.errors |= {first + k: error for k, error in other.errors.items()}
        for kind, (k, warning) in other.warnings.items():
            self.warnings.setdefault(kind, (first + k, warning))


def join(tables: Sequence[Records], names: tuple[str, ...] | None = None) -> Records:
    """One after another, with only these coefficients, or with all that any has."""
    if len(tables) == 1 and names in (None, tables[0].names):
        return tables[0]
    whole, first = Records.blank(sum(len(t.coef) for t in tables), names or ()), 0
    for table in tables:
        whole.paste(first, table)
        first += len(table.coef)
    if names is not None:
        whole.names, whole.coef, whole.se = (
            names,
            whole.coef[:, : len(names)],
            whole.se[:, : len(names)],
        )
    return whole


def _fit_alone(spec: Spec, stack: Stack, k: int) -> Records:
    table = Records.blank(1)
    with collecting_warnings() as found:
        try:
            state = spec.solve(stack.member(k))
        except PanelGLMError as error:
            table.errors[0] = error.with_traceback(None)
            return table
        except (ArithmeticError, np.linalg.LinAlgError) as error:
            table.errors[0] = DataError(f"The arithmetic failed ({error}); rescale these rows.")
            return table
    estimates = state.estimates
    facts = [estimates.loglik, state.degrees_of_freedom, estimates.nobs, estimates.converged]
    return Records(
        estimates.names,
        coefficients.coefficients(estimates)[None],
        coefficients.standard_errors(estimates)[None],
        np.array([facts], float),
        warnings={type(warning): (0, warning) for warning in found},
    )


def _fit_together(spec: Spec, stack: Stack, pulse: Pulse) -> Records:
    """Rows whose CONVERGED is zero remain to be fitted."""
    design, solved = stack.design, None
    longest = LINEAR_MIXED_ROWS if design.random and spec.family.linear else MANY_ROWS
    worthwhile = stack.fits > 1 and design.rows < stack.fits * longest
    if worthwhile and has_segmented_kernel(spec.family, design, spec.options):
        with collecting_warnings() as found, suppress(DataError):
            solved = solve_segments(spec.family, stack, spec.options, lambda: pulse(0))
        if found:
            solved = None  # each fit then says whether the warning is its own
    if solved is None:
        return Records.blank(stack.fits)
    intercepts = design.absorbed or len(design.main.names) >= SHORT_PANEL
    if (spec.family.name == "binomial" and intercepts) or spec.recipe.lagged_response:
        solved.plain[0] = False  # the ordinary path warns of bias on short panels
    facts = np.column_stack([solved.loglik, solved.df, solved.nobs, solved.plain])
    solved.coef[~solved.plain] = solved.se[~solved.plain] = np.nan
    return Records(solved.names, solved.coef, solved.se, facts)


def fit_piece(spec: Spec, piece: Piece, pulse: Pulse) -> Records:
    if not isinstance(piece, Stack):
        table = Records.blank(1)
        table.errors[0] = piece
        pulse(1)
        return table
    table = _fit_together(spec, piece, pulse)
    left = np.flatnonzero(table.facts[:, CONVERGED] == 0).tolist()
    pulse(piece.fits - len(left))
    for k in left:
        table.paste(k, _fit_alone(spec, piece, k))
        pulse(1)
    return table
