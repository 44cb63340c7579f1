"""Each candidate's own fit, by the one pipeline: in stacks where they serve, and else alone."""

from contextlib import suppress
from typing import NamedTuple

import numpy as np

from panelglm._batch.alone import check_base
from panelglm._batch.records import LOST, Pulse
from panelglm._batch.stack import starts_of
from panelglm._design import Floats, Ints, Mask
from panelglm._errors import (
    DataError,
    PanelGLMError,
    PanelGLMWarning,
    collecting_warnings,
)
from panelglm._estimation.covariance import Uniform
from panelglm._estimation.finish import Estimates, estimate
from panelglm._estimation.model import Model
from panelglm._estimation.solve import Solution
from panelglm._kernels import CONVERGED, GRADIENT, core
from panelglm._results import coefficients
from panelglm._results.fitted import Fitted
from panelglm._results.null import height, likelihood_ratio, value_scale
from panelglm._results.penalised import is_penalised, is_tilted
from panelglm._results.pipeline import make_model, solve
from panelglm._rows import ByFit
from panelglm._scan.candidates import Candidates
from panelglm._scan.findings import Findings
from panelglm._scan.null import Null, candidate_positions, with_candidates
from panelglm._scan.scores import Steps

FAR_OUT = 28.0  # on the link's scale: about where the solver leaves a separated row


class Refits(NamedTuple):
    null: Null
    test: str | None  # "lr" or "wald"; None for the estimates alone
    findings: Findings
    pulse: Pulse

    def make(self, block: Candidates, steps: Steps, chosen: Mask) -> None:
        null, incomplete, left = self.null, block.gaps > 0, chosen.copy()
        warm = steps.sound & null.is_regular
        stacked = chosen & ~_started_far_out(null, block, steps, chosen & warm)
        kinds = [(warm & ~incomplete, True), (warm & incomplete, True)]
        # Without a guess the pipeline screens the columns, unless it takes them to be screened.
        if null.model.layout.aliased is None and null.reread is None:
            kinds.append((~warm & incomplete, False))
        for kind, guessed in kinds if null.stack_size > 1 else ():
            places = np.flatnonzero(kind & stacked)
            for first in range(0, len(places) - 1, null.stack_size):
                at = places[first : first + null.stack_size]
                # Fits that are set aside hold anything, and alone each says what is wrong with it.
                with np.errstate(all="ignore"), suppress(PanelGLMError, np.linalg.LinAlgError):
                    left[at] = ~self._together(block.take(at), steps if guessed else None, at)
                self.pulse(int(np.count_nonzero(~left[at])))
        for k in np.flatnonzero(left):
            guesses = (steps.guess[k], steps.null_guess[k]) if warm[k] else None
            self._alone(block.take(slice(k, k + 1)), guesses)
            self.pulse(1)

    def _together(self, block: Candidates, steps: Steps | None, at: Ints) -> Mask:
        """Which are done. The others' guesses may have been improved."""
        null, column, incomplete = self.null, block.standardised().ravel(), block.gaps.any()
        if incomplete:
            rows = np.flatnonzero(~np.isnan(column))
            data, parts = null.stacked(rows, starts_of(null.design.rows - block.gaps))
            column = column[rows]
        else:
            data, parts = null.complete_stack(len(at))
        data.pulse = lambda: self.pulse(0)

        def fitted(
            columns: list[Floats], guess: Floats | None
        ) -> tuple[Model, Solution, Estimates]:
            model = null.extended(data, columns, parts)
            return estimate(null.started(model.check() if incomplete else model, guess))

        if data.family != null.model.family:  # other rows have made the weights of another type
            return np.zeros(len(at), bool)
        if self.test == "lr" and is_tilted(null.fitted):
            return np.zeros(len(at), bool)
        model, solution, estimates = fitted([column], steps and steps.guess[at])
        data.singles_out(~(np.einsum("sjj->s", solution.inverse) * data.outcome.weight < LOST))
        if steps and not model.effects.has_unit_effects:  # those that are separated are far along
            arrived = solution.status == CONVERGED
            steps.guess[at[arrived]] = solution.params[arrived]
        [own], covariance = candidate_positions(model.parameters.blocks), estimates.covariance
        values, matrix = estimates.values[:, own], covariance.matrix[:, own[:, None], own]
        if self.test == "lr":
            if is_penalised(null.fitted):
                gain = _penalised_gain(model, solution, null.solution.params)
            elif incomplete:
                below = _height(*fitted([], steps and steps.null_guess[at]))
                gain = 2 * (_height(model, solution, estimates) - below)
            else:
                gain = 2 * (_height(model, solution, estimates) - height(null.fitted))
            statistic = gain.clip(0) / (estimates.dispersion if model.family.profiled else 1.0)
        else:
            statistic = np.einsum("si,sij,sj->s", values, core.invert(matrix), values)
        se, scale = np.sqrt(matrix.diagonal(0, 1, 2)), block.scale[:, None]
        data.singles_out(~(np.isfinite(statistic) & (se > 0).all(axis=1)))
        if self.test is not None:
            reference = covariance.reference or Uniform(covariance.df, covariance.df)
            if not covariance.is_sandwich:
                reference = model.effects.reference(lambda: (model, solution), covariance)
            df = reference.each(np.eye(model.parameters.count)[own]).min(axis=-1)
            df = np.broadcast_to(df, len(at))
            self.findings.tested(
                block.places[data.pending], statistic[data.pending], df[data.pending]
            )
        done = data.pending
        self.findings.estimated(block.places[done], (values * scale)[done], (se * scale)[done])
        return done

    def _alone(self, one: Candidates, guesses: tuple[Floats, Floats] | None) -> None:
        """From the guesses; and if they lead to no maximum, just as a single fit is made."""
        place, reason = int(one.places[0]), ""
        for own in (guesses, None) if guesses else (None,):
            with collecting_warnings() as notices:
                try:
                    self._record(place, *self._fits(one, own), notices)
                    return
                except PanelGLMError as error:
                    reason = str(error)
                except (ArithmeticError, np.linalg.LinAlgError) as error:
                    reason = f"The arithmetic failed ({error}); rescale the candidate."
        self.findings.failed(place, reason)

    def _fits(
        self, one: Candidates, guesses: tuple[Floats, Floats] | None
    ) -> tuple[Fitted, Fitted, float]:
        """With the candidate and without it, and what its coefficient is to be multiplied by."""
        null, spec, design = self.null, self.null.spec, None
        [column] = one.standardised() if guesses else one.values
        if one.gaps[0]:
            present = ~np.isnan(column)
            design, column = null.rows_of(present), column[present]
            check_base(spec.family, design, spec.options)

        def fitted(columns: list[Floats], guess: Floats | None) -> Fitted:
            if guess is not None:
                return solve(null.started(null.alone(design, columns), guess), spec.recipe, None)
            own = design or null.design
            own = own.with_parts(with_candidates(own.parts, columns))
            return solve(make_model(spec.family, own, spec.options), spec.recipe, None)

        large, small = fitted([column], guesses and guesses[0]), null.fitted
        if design is not None and self.test == "lr":
            with collecting_warnings():
                small = fitted([], guesses and guesses[1])
        return large, small, one.scale[0] if guesses else 1.0

    def _record(
        self, place: int, large: Fitted, small: Fitted, scale: float, notices: list[PanelGLMWarning]
    ) -> None:
        [own], findings = candidate_positions(large.parameters.blocks), self.findings
        if coefficients.redundant(large)[own].any():
            raise DataError(f"The candidate is {large.effects.alias_reason}.")
        if len(own) < len(findings.levels):
            raise DataError("A level of the response has no row in which the candidate is known.")
        if not large.estimates.converged or (self.test == "lr" and not small.estimates.converged):
            raise DataError(f"The fit did not converge. {large.effects.stall_advice}")
        values, se = coefficients.coefficients(large)[own], coefficients.standard_errors(large)[own]
        findings.estimated(place, values * scale, se * scale)
        findings.warned(place, notices)
        if self.test is None:
            return
        contrasts = np.eye(large.parameters.count)[own]
        if self.test == "lr":
            with np.errstate(divide="ignore", invalid="ignore"):
                statistic = np.divide(likelihood_ratio(small, large), value_scale(large))
        else:
            statistic = coefficients.wald_statistic(large, contrasts)
        findings.tested(place, statistic, large.reference.joint(contrasts))
        if np.isnan(findings.p_value[place]):
            findings.errors[place] = (
                'The candidate is separated, so it has no Wald test; use test="lr", or '
                'bias_correction="firth".'
                if np.isinf(values).any() and self.test == "wald"
                else str(notices[-1] if notices else "No residual is left to test it against.")
            )


def _started_far_out(null: Null, block: Candidates, steps: Steps, chosen: Mask) -> Mask:
    """Which are rare, and have one outcome in all their carriers. Their guesses become the limit.

    On the way there each Newton step would add only about 1 to the carriers' predictor.
    """
    model, far = null.model, np.zeros(len(chosen), bool)
    if model.effects.has_unit_effects or model.options.firth or not model.family.link.unbounded:
        return far
    for k in np.flatnonzero(chosen & (np.abs(steps.estimate[:, 0]) > 0.4)):
        carriers = np.flatnonzero(block.values[k] != block.centre[k])
        moves = (block.values[k, carriers] - block.centre[k]) * block.scale[k]
        y, moves = model.rows.y[carriers][moves == moves], moves[moves == moves]
        [sign] = model.family.infinite_intercepts(y.min(keepdims=True), y.max(keepdims=True))
        if abs(sign) == 1 and (moves.min() > 0.5 or moves.max() < -0.5):
            limit = sign * np.sign(moves[0]) * FAR_OUT / np.abs(moves).min()
            steps.guess[k], far[k] = np.insert(steps.null_guess[k], null.ends, limit), True
    return far


def _penalised_gain(model: Model, solution: Solution, start: Floats) -> Floats:
    """Of stacked fits. The candidate is held at zero under the penalty of the model that has it."""
    objective, size = model.penalised(), model.layout.size
    free = np.delete(np.arange(size), candidate_positions(model.layout.blocks))
    restricted = core.Mapped(objective, np.eye(size)[:, free])
    found = model.maximise(restricted, np.tile(start, (len(solution.params), 1)), tolerance=1e-9)
    model.data.singles_out(found.status != CONVERGED)
    return 2 * (model.data.evaluate(objective, solution.params, GRADIENT)[0] - found.value)


def _height(model: Model, solution: Solution, estimates: Estimates) -> ByFit:
    return solution.value if model.family.profiled else estimates.loglik
