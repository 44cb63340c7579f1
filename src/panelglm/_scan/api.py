"""The scan: a null fit, and then blocks of candidates, shared among threads."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from panelglm._batch.columns import MatrixColumns
from panelglm._batch.records import Pulse
from panelglm._batch.run import on_threads
from panelglm._batch.spec import Spec
from panelglm._design import MAIN, Design, Floats, Ints, Mask
from panelglm._errors import PanelGLMWarning, choose, collecting_warnings, kind_of, warn
from panelglm._formula import parse
from panelglm._formula.lazy import collected_for
from panelglm._formula.snapshots import select_columns
from panelglm._formula.syntax import column_names
from panelglm._formula.table import open_table
from panelglm._kernels import core
from panelglm._options import Options, read_options, thread_count
from panelglm._progress import Progress
from panelglm._results.null import REFITTED, allow_likelihood, falls_back_on_wald
from panelglm._results.pipeline import make_model, read_design, solve
from panelglm._scan.candidates import Candidates, candidate_names, open_candidates
from panelglm._scan.findings import Findings
from panelglm._scan.null import Null
from panelglm._scan.refits import Refits
from panelglm._scan.scores import Steps, is_pooled, joined_steps, one_step, pooled_sums, starts

REFITTED_BELOW = 0.01  # a score test's p-value; in the far tail it is too small for rare candidates
BLOCK_CELLS = 2**20  # of candidates as floats, in each thread
PART_BYTES = 2**24  # and in their own type
FEWEST_TASKS, MOST_TASKS = 8, 1000


def scan(
    formula: str,
    data: Any,
    family: str,
    candidates: Sequence[str] | Any,
    *,
    test: str = "lr",
    **options: Any,
) -> pd.DataFrame:
    """Add each candidate to the model in turn, and test it.

    Parameters
    ----------
    formula : str
        The model without candidates, under any kind of effects. A dot leaves out the candidates.
    candidates : list of str, matrix or frame
        Columns of the data, or a column each with a row for each row of the data: of any numeric
        type, sparse or memory-mapped. A row in which one is missing is left out of its fit, and of
        the null fit that it is compared with.
    test : {"lr", "wald", "score"}
        The first two refit the model. "score" gives estimates that are one step from the null fit,
        and refits by "lr" where p < 0.01.
    **options
        Those of `pg.fit`.

    Returns
    -------
    DataFrame
        A row a candidate: estimate, se, statistic, p_value, nobs, and in error the reason why one
        has no test. The statistic is chi-squared, or under "wald" the estimate over its error.

    Examples
    --------
    >>> import panelglm as pg
    >>> males = pg.dataset("males")
    >>> found = pg.scan("union ~ married + strata(nr)", males, "binomial", ["wage", "exper"])
    >>> round(float(found.loc["wage", "estimate"]), 5)
    0.51015
    """
    test, settings = choose("test", test, ("lr", "wald", "score")), read_options(options)
    names, faults = candidate_names(candidates), dict[str, str]()
    table = open_table(data := collected_for(data, formula, settings, names or ()))
    columns, labels = open_candidates(candidates, names, table, faults)
    if names and (parsed := parse(formula)).has_dot:
        hidden = set(names) - set(column_names(*filter(None, (parsed.left, parsed.right))))
        data = select_columns(table, [name for name in table.names() if name not in hidden])
    with collecting_warnings() as notices:
        nulls, test = _null_fits(formula, data, family, settings, test)
    for notice in notices:
        warn(notice)
    levels = [block.level for block in nulls[0].model.parameters.of(MAIN)]
    findings = Findings(columns.count, levels)
    _run(nulls, test, columns, findings, thread_count(settings.threads))
    for place, label in enumerate(labels if faults else ()):
        findings.errors[place] = faults.get(str(label), findings.errors[place])
    findings.pass_on_warnings(labels, set(map(kind_of, notices)))
    return findings.table(labels, test)


def _null_fits(
    formula: str, data: Any, family: str, options: Options, test: str
) -> tuple[list[Null], str]:
    """The one asked for; then, if its ratios need it, that by maximum likelihood. And the test."""
    chosen, design, recipe = read_design(formula, data, family, options)
    design = replace(design, traces=())  # no fit outlives the call, so none need look for edits

    def reread(subset: Mask) -> Design:
        return read_design(formula, data, family, options, subset)[1]

    def null(own: Options) -> Null:
        fitted = solve(make_model(chosen, design, own), recipe, None)
        learns = any(len(numbers) for numbers in recipe.constants.numbers.values())
        return Null(Spec.of(chosen, own, recipe), design, fitted, reread if learns else None)

    first = null(options)
    if test == "wald" or falls_back_on_wald("The scan", first.fitted):
        return [first], "wald"
    allow_likelihood(first.fitted, f'test="{test}"', 'test="wald"')
    if not first.fitted.restricted:
        return [first], test
    warn(PanelGLMWarning(f"{REFITTED} The estimates and their errors are REML's."))
    with collecting_warnings():
        return [first, null(options._replace(reml=False))], test


def _steps_together(null: Null, test: str) -> bool:
    """Whether a step settles most candidates, and can be taken once their values are gone."""
    return (test == "score" or null.step_is_exact) and is_pooled(null, test == "score")


def _widths(null: Null, test: str, columns: MatrixColumns) -> tuple[int, int]:
    """The candidates of a block, and of a task. The data alone decide, so threads change no bit."""
    rows, share = columns.rows, columns.count // FEWEST_TASKS
    most = max(BLOCK_CELLS // rows, min(16, 8 * BLOCK_CELLS // rows), 1)  # each needs a null's pass
    block = min(most, max(share, BLOCK_CELLS // 8 // rows, 8), 4096)
    if block > null.stack_size:
        block -= block % null.stack_size
    task = share if columns.by_rows else columns.count // MOST_TASKS
    if _steps_together(null, test):
        task = max(task, min(share // 4, 8 * block))
    return block, block * max(min(task, int(PART_BYTES / columns.column_bytes)) // block, 1)


def _run(
    nulls: list[Null], test: str, columns: MatrixColumns, findings: Findings, threads: int
) -> None:
    block, task = _widths(nulls[0], test, columns)
    spans = [slice(first, first + task) for first in range(0, columns.count, task)]
    progress, workers = Progress(columns.count), max(min(threads, len(spans)), 1)
    for null in nulls:
        null.spec = null.spec.threaded(threads // workers)
    work = partial(Scanner(nulls, test, findings, progress).scan, columns, block)
    try:
        if workers > 1:
            on_threads([partial(work, span) for span in spans], workers)
        else:
            for span in spans:
                work(span)
    finally:
        progress.stop()


class Scanner(NamedTuple):
    nulls: list[Null]
    test: str
    findings: Findings
    pulse: Pulse

    def scan(self, columns: MatrixColumns, width: int, span: slice) -> list[None]:
        """Threads wait on each other for Python's part of a step, so blocks share one step."""
        part, null = columns.part(span), self.nulls[0]
        together, waiting, sums = _steps_together(null, self.test), [], []
        for first in range(0, part.count, width):
            places = span.start + np.arange(first, min(first + width, part.count))
            block = self._usable(places, part.read(slice(first, first + width)))
            if not len(block.places):
                continue
            if together and not block.gaps.any():
                sums.append(pooled_sums(null, block))
                waiting.append(block._replace(values=np.empty((len(block.places), 0))))
                self.pulse(0)
            else:
                self._test(block)
        if waiting:
            whole = Candidates._make(map(np.concatenate, zip(*waiting, strict=True)))
            left = whole.places[self._settle(whole, joined_steps(null, whole, sums))]
            for first in range(0, len(left), width):
                places = left[first : first + width]
                self._test(self._usable(places, part.gathered(places - span.start)))
        return []

    def _usable(self, places: Ints, values: Floats) -> Candidates:
        """On the null's rows, and without those that have no fit."""
        null, findings = self.nulls[0], self.findings
        if null.design.used is not None:
            values = values.compress(null.design.used, 1)
        nobs = null.fitted.estimates.nobs
        block = Candidates(places, values, *core.describe_candidates(values, null.centred))
        findings.nobs[places] = nobs - block.gaps
        if nobs < null.design.rows:  # as where a row has no trials
            findings.nobs[places] = (~np.isnan(values) & (null.model.rows.weights != 0)).sum(axis=1)
        if not (usable := block.scale > 0).all():
            findings.failed(places[~usable], "The candidate is constant in the rows that are used.")
            findings.failed(places[np.isnan(block.scale)], "The candidate has an infinite value.")
            absent = places[block.gaps == null.design.rows]
            findings.failed(absent, "The candidate is missing in every row that is used.")
        self.pulse(int(np.count_nonzero(~usable)))
        return block.take(usable)

    def _settle(self, block: Candidates, steps: Steps) -> Mask:
        """Keep the steps that are results. Returns which candidates are left to be refitted."""
        null, findings, scored = self.nulls[0], self.findings, self.test == "score"
        exact = null.step_is_exact and not (null.design.groupings and block.gaps.any())
        left = ~(steps.near & (scored or exact))
        if not left.all():
            at, scale = np.flatnonzero(~left), block.scale[~left, None] * null.model.layout.scale
            places = block.places[at]
            findings.estimated(
                places, steps.estimate[at] * scale, steps.variance[at] ** 0.5 * scale
            )
            findings.tested(places, steps.statistic[at], steps.df[at])
            left[at] = ~(findings.p_value[places] >= REFITTED_BELOW * (not exact))
            self.pulse(int(np.count_nonzero(~left)))
        return left

    def _test(self, block: Candidates) -> None:
        (null, *by_likelihood), findings, scored = self.nulls, self.findings, self.test == "score"
        steps = (
            one_step(null, block, scored) if scored or null.step_is_exact else starts(null, block)
        )
        left = self._settle(block, steps)
        if not left.any():
            return
        test: str | None = "wald" if self.test == "wald" else "lr"
        for other in by_likelihood:
            own = block.take(left)
            refits = Refits(other, test, findings, lambda _: self.pulse(0))
            refits.make(own, starts(other, own), np.ones(len(own.places), bool))
            failed = left & findings.errors[block.places].astype(bool)
            self.pulse(int(np.count_nonzero(failed)))
            left, test = left & ~failed, None
        Refits(null, test, findings, self.pulse).make(block, steps, left)
