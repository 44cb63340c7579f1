"""On a worker: a partition's rows to a design, with the constants of all the data.

Where the formula needs a summary of all the data, the reading stops with a `Question`. The client
merges the partitions' summaries, and the reading begins again with one more answer.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from panelglm._design import Design, Floats, Ints
from panelglm._distributed.shard import Shard, weight_by_kind
from panelglm._errors import COLLECTED, DataError, NoRowsError, PanelGLMWarning
from panelglm._families import Family
from panelglm._formula import Recipe
from panelglm._formula.table import Table, open_table
from panelglm._formula.values import Factor, Value, objects
from panelglm._models.outcome import Outcome, prepare_outcome
from panelglm._options import Options
from panelglm._results.state import read_design

POSITION = "`position"  # of a row in the input: its partition, then its place in ROW_BITS bits
ROW_BITS = 36
MOST_LEVELS = 100_000


def with_positions(frame: pd.DataFrame, partition_info: Any = None) -> pd.DataFrame:
    first = max(partition_info["number"], 0) << ROW_BITS if partition_info else 0
    return frame.assign(**{POSITION: np.arange(first, first + len(frame), dtype=np.int64)})


class Columns:
    """A partition's columns, converted once however often they are read."""

    def __init__(self, frame: pd.DataFrame) -> None:
        table = open_table(frame)
        self.rows, self.index = table.rows, frame.index
        self.positions: Ints = frame[POSITION].to_numpy()
        self.values = {name: table.column(name) for name in table.names() if name != POSITION}
        for name, column in frame.items():
            # Text that is all missing here must still be text, as it is in the other partitions.
            if pd.api.types.is_string_dtype(column.dtype) and column.isna().all():
                codes = np.full(self.rows, -1, np.intp)
                self.values[str(name)] = Factor(codes, objects([]), "text", False, codes < 0)

    def __sizeof__(self) -> int:
        return 8 * self.rows * (len(self.values) + 2)


class Question(NamedTuple):
    own: Any
    merge: Callable[[list[Any]], Any]


class _Unanswered(Exception):
    pass


class _Partition(Table):
    whole = False

    def __init__(self, columns: Columns, answers: tuple[Any, ...]) -> None:
        super().__init__()
        self.rows, self.index, self.values = columns.rows, columns.index, columns.values
        self.answers = list(answers)

    def names(self) -> tuple[str, ...]:
        return tuple(self.values)

    def array(self, name: str) -> Any:
        return self.values.get(name)

    def column(self, name: str) -> Value:
        if name not in self.values:
            raise self.unknown(name)
        return self.values[name]

    def combine(self, own: Any, merge: Callable[[list[Any]], Any]) -> Any:
        if self.answers:
            return self.answers.pop(0)
        if np.size(own) > MOST_LEVELS:
            raise DataError(
                f"A factor has over {MOST_LEVELS:,} levels, such as {own[0]!r}; on a Dask frame "
                "only the group in strata(), fe() or a random term may have so many."
            )
        raise _Unanswered(Question(own, merge))


class Report(NamedTuple):
    """What the client learns of a partition."""

    counts: Ints  # of rows, by input partition
    dropped: Ints  # positions
    why_empty: str | None = None
    recipe: Recipe | None = None
    summary: Any = None  # a shard.Summary
    warnings: tuple[PanelGLMWarning, ...] = ()


class Reading:
    """One attempt at a partition. It has a question, or a report and perhaps a shard."""

    def __init__(
        self,
        formula: str,
        family: str,
        options: Options,
        answers: tuple[Any, ...],
        columns: Columns,
    ) -> None:
        self.shard: Shard | None = None
        self.reply: Question | Report
        table, positions = _Partition(columns, answers), columns.positions
        warnings: list[PanelGLMWarning] = []
        token = COLLECTED.set(warnings)
        try:
            chosen, design, recipe = read_design(formula, table, family, options)
            outcome = _outcome(table, design, chosen, options.reference)
        except _Unanswered as stop:
            self.reply = stop.args[0]
        except NoRowsError as error:
            self.reply = Report(np.bincount(positions >> ROW_BITS), positions, str(error))
        else:
            dropped = positions[:0] if design.used is None else positions[~design.used]
            self.shard = Shard(dataclasses.replace(design, index=None, used=None), outcome)
            counts, summary = np.bincount(positions >> ROW_BITS), self.shard.summary(chosen)
            self.reply = Report(counts, dropped, None, recipe, summary, tuple(warnings))
        finally:
            COLLECTED.reset(token)

    def __sizeof__(self) -> int:
        return 0 if self.shard is None else self.shard.__sizeof__()


def _outcome(table: Table, design: Design, family: Family, reference: object) -> Outcome:
    """A partition may lack a kind of outcome, or any weight, so it is lent rows for the checks."""
    response, rows, weights = design.response, design.rows, design.weights
    assert response is not None
    if (family.categorical or family.two_part) and response.failures is None:
        by_kind = weight_by_kind(family, response.values, weights, response.levels)
        lent = np.flatnonzero(table.combine(by_kind, sum)).astype(float)
    elif weights is not None and not weights.any():
        lent = response.values[:1] if response.failures is None else np.ones(1)
    else:
        return prepare_outcome(design, family, reference)

    def padded(values: Floats | None) -> Floats | None:
        return None if values is None else np.r_[values, np.ones(len(lent))]

    values, failures = np.r_[response.values, lent], padded(response.failures)
    response = dataclasses.replace(response, values=values, failures=failures)
    design = dataclasses.replace(design, response=response, weights=padded(weights))
    whole = prepare_outcome(design, family, reference)
    own = whole._replace(
        y=whole.y[:rows],
        weights=weights,
        trials=None if whole.trials is None else whole.trials[:rows],
        nobs=whole.nobs - len(lent),
        total_weight=float(rows if weights is None else weights.sum()) or 1e-300,  # a divisor
    )
    return own._replace(mean=own.weighted_sum(own.y) / own.total_weight if own.nobs else whole.mean)
