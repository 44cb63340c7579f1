"""Power, bias and coverage, by simulation."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from numpy.random import Generator, SeedSequence

from panelglm._batch.run import Slab, cut, run
from panelglm._batch.spec import Columns, Spec, take_columns
from panelglm._batch.stack import Piece, Stack, split_by_runs, stack_up, starts_of, take
from panelglm._design import Design, Ints
from panelglm._errors import (
    DataError,
    ModelError,
    PanelGLMWarning,
    choose,
    collecting_warnings,
    warn,
)
from panelglm._estimation.weights import weighed
from panelglm._families import get_family
from panelglm._formula import parse
from panelglm._formula.snapshots import KeptData
from panelglm._formula.syntax import column_names, is_call
from panelglm._formula.table import open_table
from panelglm._formula.values import Numbers
from panelglm._many.fits import Fits
from panelglm._many.origins import Member, Origin
from panelglm._many.rejections import TESTS, Power
from panelglm._options import FREQUENCY, PRECISION, Options, read_options
from panelglm._results.null import allow_likelihood, falls_back_on_wald
from panelglm._simulate.replicates import check_replicates, seed_sequence
from panelglm._simulate.responses import MOST_WRITTEN_OUT, check_distribution
from panelglm._simulate.true_parameters import TrueParameters, outcome_levels

PILOTS = 20  # draws of a random design, from which the factors' levels are learnt


def _read(data: Any, names: Any = None) -> tuple[Columns, int]:
    """A replicate's columns and its number of rows."""
    if type(data) is dict and names:  # the usual case, which a Table would slow severalfold
        arrays = [data.get(name) for name in names]
        plain = all(type(a) is np.ndarray and a.ndim == 1 for a in arrays)
        if plain and len(sizes := set(map(len, arrays))) == 1:  # type: ignore[arg-type]
            return dict(zip(names, arrays, strict=True)), sizes.pop()
    table = open_table(data)
    columns = {name: table.array(name) for name in (table.names() if names is None else names)}
    for name, column in columns.items():
        if column is None:
            raise table.unknown(name)
    return columns, table.rows


def _end_to_end(replicates: list[tuple[Columns, int]]) -> tuple[dict[str, Any], Ints]:
    columns = {}
    for name, first in replicates[0][0].items():
        parts = [own[name] for own, _ in replicates]
        if isinstance(first, np.ndarray) and first.dtype.kind in "fiubOV":
            columns[name] = np.concatenate(parts)
        else:
            columns[name] = pd.concat(map(pd.Series, parts), ignore_index=True).array
    return columns, starts_of([rows for _, rows in replicates])


@dataclass(frozen=True)
class StandIn:
    """Values for the response's columns, until the responses are drawn."""

    names: tuple[str, ...]
    values: Any

    def added_to(self, columns: Columns, rows: int) -> Columns:
        count = len(self.values)  # levels are shuffled, so that a lag cannot drop all of one
        order = np.random.default_rng(0).permutation(rows) if count > 1 else np.arange(rows)
        values = self.values.take(order % count)
        return {**columns, **dict.fromkeys(self.names, values)}


def _stand_in(formula: str, columns: Columns, family: Any, coef: Any, reference: Any) -> StandIn:
    left = parse(formula).left
    named = column_names(left) if left else ()
    absent = tuple(name for name in named if name not in columns)
    kind = get_family(family) if isinstance(family, str) else None
    if left and is_call(left, "cbind"):
        if len(absent) > 1:
            raise ModelError(
                f"The design must give the trials of {left.label}: write cbind(s, n - s), with a "
                "column n."
            )
        return StandIn(absent, np.zeros(1))
    if not (kind and kind.has_levels):
        return StandIn(named if len(named) == 1 else absent, np.ones(1))
    if not absent:
        return StandIn((), np.ones(1))
    levels = outcome_levels(kind, coef, reference)
    return StandIn(absent, pd.Categorical(levels, levels, ordered=True))


@dataclass(frozen=True)
class Experiment:
    """Makes the replicates of a slab from its seed."""

    spec: Spec
    truth: TrueParameters
    stand_in: StandIn
    make: Callable[[Generator], Any] | None
    fixed: tuple[KeptData, Design] | None

    def _columns(self, fits: int, rng: Generator) -> tuple[Columns, Ints]:
        assert self.make is not None
        names = [name for name in self.spec.recipe.columns if name not in self.stand_in.names]
        columns, starts = _end_to_end([_read(self.make(rng), names) for _ in range(fits)])
        return self.stand_in.added_to(columns, starts[-1]), starts

    def pieces(self, fits: int, seed: SeedSequence) -> list[Piece]:
        rng = np.random.default_rng(seed)
        if self.fixed is None:
            pieces = self.spec.pieces(*self._columns(fits, rng))
        else:
            design = self.fixed[1]
            rows = np.tile(np.arange(design.rows), fits)
            pieces = [Stack(take(design, rows), design.rows * np.arange(fits + 1))]
        return [drawn for piece in pieces for drawn in self._respond(piece, rng)]

    def _respond(self, piece: Piece, rng: Generator) -> list[Piece]:
        """A replicate whose means are out of range fails alone."""
        if not isinstance(piece, Stack):
            return [piece]
        try:
            own = piece.design.with_groupings(lambda group: split_by_runs(group, piece.starts))
            response = self.truth.draw(own, rng)
            return [piece._replace(design=replace(piece.design, response=response))]
        except DataError as error:
            if piece.fits == 1:
                return [error.with_traceback(None)]
        members = (stack_up([piece.member(k)])[0] for k in range(piece.fits))
        return [drawn for member in members for drawn in self._respond(member, rng)]

    def reopen(self, cuts: list[range], seeds: list[SeedSequence], k: int) -> Member:
        fits, seed = next((f, s) for f, s in zip(cuts, seeds, strict=True) if k in f)
        k -= fits.start
        if self.fixed is None:
            columns, starts = self._columns(len(fits), np.random.default_rng(seed))
            data = take_columns(columns, slice(starts[k], starts[k + 1]))
        else:
            data = dict(self.fixed[0].data)
        for piece in self.pieces(len(fits), seed):
            count = piece.fits if isinstance(piece, Stack) else 1
            if k < count:
                break
            k -= count
        if not isinstance(piece, Stack):
            raise piece
        (design, recipe), response = self.spec.read(data), piece.member(k).response
        assert response is not None
        for name in column_names(*recipe.plan.response):
            del data[name]
        design = replace(design, traces=tuple(t for t in design.traces if t.name in data))
        if response.name in recipe.columns:  # a plain column, so the fit can be updated
            y = np.full(len(design.used) if design.used is not None else design.rows, np.nan)
            y[slice(None) if design.used is None else design.used] = response.values
            data[response.name] = y
            if response.classes is not None:
                codes = np.nan_to_num(y, nan=-1).astype(np.intp)
                data[response.name] = pd.Categorical.from_codes(codes, response.classes, True)
        return Member(self.spec, replace(design, response=response), recipe, data)


def _plan(
    formula: str, design: Any, family: str, options: Options, seeds: SeedSequence, truth: tuple
) -> tuple[Experiment, Design, int]:
    """With a design like a replicate's, and the rows of one. `truth` begins with `coef`."""
    make = design if callable(design) else None
    pilot = np.random.default_rng(seeds.spawn(1)[0])
    columns, rows = first = _read(make(pilot) if make else design)
    stand_in = _stand_in(formula, columns, family, truth[0], options.reference)
    pooled, total = first
    if make is not None and options.panel is None:
        count = min(PILOTS, 2**20 // (rows + 1))
        pooled, starts = _end_to_end(
            [first, *(_read(make(pilot), list(columns)) for _ in range(count))]
        )
        total = starts[-1]
    spec, sample = Spec.learn(formula, stand_in.added_to(pooled, total), family, options)
    check_distribution(spec.family, sample)
    options = options._replace(weight_type=_weight_type(spec, sample))
    if options.weight_type == FREQUENCY:
        written = partial(_written_out, design, str(options.weights))
        plain = options._replace(weights=None, weight_type=None)
        return _plan(formula, written if make else written(), family, plain, seeds, truth)
    parameters = TrueParameters(weighed(spec.family, sample, options)[0], options, sample, *truth)
    kept = KeptData(stand_in.added_to(columns, rows), spec.recipe.columns)
    fixed = None if make else (kept, take(sample, slice(None)))
    return (
        Experiment(replace(spec, options=options), parameters, stand_in, make, fixed),
        sample,
        rows,
    )


def _weight_type(spec: Spec, sample: Design) -> str | None:
    """One for all the replicates, whatever responses they draw."""
    if sample.weights is None:
        return None
    assert sample.response is not None
    kind = weighed(spec.family, sample, spec.options)[1].weight_type
    if sample.strata is not None and kind == FREQUENCY:
        raise ModelError("Each copy of a stratum needs its own responses; list each in the design.")
    single = spec.family.has_trials and sample.response.second is None and sample.strata is None
    trials = single and spec.options.weight_type is None and not (sample.weights % 1).any()
    return PRECISION if trials else kind


def _written_out(design: Any, weights: str, *rng: Generator) -> Columns:
    """Each copy of a row is a row, which draws its own response."""
    table = open_table(design(*rng) if rng else design)
    column = table.column(weights)
    copies = column.floats if isinstance(column, Numbers) else column.codes.astype(float)  # type: ignore[union-attr]
    if column.missing is not None:
        copies = np.where(column.missing, 0.0, copies)
    if not 0 < copies.sum() <= MOST_WRITTEN_OUT or ((copies % 1 != 0) | (copies < 0)).any():
        raise DataError(
            f"To draw responses, the frequencies in {weights!r} must be whole, and add up to at "
            f"most {MOST_WRITTEN_OUT:,}."
        )
    rows = np.arange(table.rows).repeat(copies.astype(np.intp))
    return {name: table.array(name)[rows] for name in table.names() if name != weights}


def _check_ratios(reopen: Callable[[int], Member], reps: int) -> None:
    """On the first replicate that can be fitted, before the rest are."""
    for k in range(min(reps, PILOTS)):
        try:
            with collecting_warnings():
                fitted = reopen(k).solve()
        except DataError:
            continue
        if not falls_back_on_wald("The test", fitted):
            allow_likelihood(fitted, "A likelihood ratio", 'test="wald"')
        return


def power(
    formula: str,
    design: Any,
    family: str = "gaussian",
    *,
    coef: Any,
    theta: float | None = None,
    dispersion: float | None = None,
    re_cov: Any = None,
    reps: int = 10_000,
    alpha: float = 0.05,
    test: str = "wald",
    seed: Any = None,
    executor: Any = None,
    **options: Any,
) -> Power:
    """Draw responses from a known model, fit each, and count how often each term is detected.

    Parameters
    ----------
    design : frame, or function
        The predictors. A function takes a NumPy generator and returns the columns of one
        replicate; it may be called from several threads at once.
    coef : mapping or sequence
        The true coefficients, under the names that a fit gives them, or in their order.
    theta, dispersion : float
        The true values, in families that have them. For gaussian and tobit, `dispersion` is the
        residual variance.
    re_cov : mapping
        By grouping factor, the variances or covariance matrix of its effects. With ``strata()`` or
        ``fe()`` it is that of the groups' intercepts, whose mean may be given in `coef`.
    reps : int
        At most 1,000,000.
    alpha : float
        The size of each test.
    test : {"wald", "lr"}
        Of each coefficient. The likelihood ratio keeps its power under separation, and goes with
        the profile interval. Linear mixed models are then fitted by maximum likelihood.
    seed : int or numpy.random.Generator, optional
        It gives the same results for any number of threads or workers.
    executor : dask.distributed.Client or concurrent.futures.Executor, optional
    **options
        Those of `pg.fit`.

    Returns
    -------
    Power
        With `table`, `separated`, `failed`, `fits` and `plot()`.

    Examples
    --------
    >>> import panelglm as pg
    >>> design = lambda rng: {"x": rng.uniform(0, 30, 30)}
    >>> result = pg.power("y ~ x", design, "poisson", coef=[0.5, 0.05], seed=1)
    >>> round(float(result.table.loc["x", "power"]), 1)
    1.0
    """
    reps, seeds = check_replicates("reps", reps), seed_sequence(seed)
    settings, by_ratio = read_options(options), choose("test", test, TESTS) == "lr"
    if by_ratio and settings.reml:
        raise ModelError('A likelihood ratio is not valid under REML; use test="wald".')
    if by_ratio:
        settings = settings._replace(reml=False)
    if not (isinstance(alpha, Real) and 1e-15 < alpha < 1):
        raise ModelError(f"alpha lies between 0 and 1, such as 0.05; not {alpha!r}.")
    given = coef, theta, dispersion, re_cov
    experiment, sample, rows = _plan(formula, design, family, settings, seeds, given)
    spec, truth = experiment.spec, experiment.truth
    cuts = list(cut(spec, sample, np.full(reps, rows)))
    streams = seeds.spawn(len(cuts))
    slabs = [
        Slab(len(fits), partial(experiment.pieces, len(fits), stream))
        for fits, stream in zip(cuts, streams, strict=True)
    ]
    reopen, hypotheses = partial(experiment.reopen, cuts, streams), None
    if by_ratio:
        _check_ratios(reopen, reps)
        hypotheses = {name: truth.coef[name] for name in truth.fitted_names}
    table = run(
        replace(spec, hypotheses=hypotheses, keeps=True), slabs, truth.fitted_names, executor
    )
    if len(table.errors) == reps:
        raise table.errors[0]
    keys = pd.RangeIndex(reps, name="replicate")
    fits = Fits(keys, table, Origin(spec.recipe, reopen))
    result = Power(fits, table, truth.coef, float(alpha), test)
    if result.separated and not by_ratio:
        warn(
            PanelGLMWarning(
                f"{result.separated:,} of {reps:,} replicates are separated, and Wald's test does "
                'not reject an infinite coefficient; test="lr" gives the power of one that can.'
            )
        )
    table.warn_of_failures(result.failed, "test of some term, and do not enter its row")
    return result
