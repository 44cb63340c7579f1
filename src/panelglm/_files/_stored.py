"""What the formats that store each column's type have in common."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from panelglm._files._cells import Cells, unify_levels
from panelglm._files._options import FileOptions
from panelglm._files._spelling import fold_width, trim


def select(stored: Sequence[str], options: FileOptions) -> dict[str, str]:
    """Map the name of each column to be read to its name in the file."""
    positions = options.select([trim(name) for name in stored])
    return {name: stored[position] for name, position in positions.items()}


def level_names(labels: Mapping[Any, str]) -> dict[Any, str]:
    """A different name for each code: one whose label is blank or shared shows the code too."""
    uses = Counter(map(fold_width, labels.values()))
    return {
        code: label
        if trim(label) and uses[fold_width(label)] == 1
        else f"{label} ({str(code).removesuffix('.0')})"
        for code, label in labels.items()
    }


def tidy(load: Callable[[str], Any], chosen: dict[str, str], options: FileOptions) -> pd.DataFrame:
    """Load the chosen columns, and merge the spellings of each level. Stored types are kept."""
    columns = {name: _tidy(name, pd.Series(load(key)), options) for name, key in chosen.items()}
    return pd.DataFrame(columns, copy=True)  # Arrow lends its memory read-only


def _tidy(name: str, column: pd.Series, options: FileOptions) -> pd.Series:
    factor = isinstance(column.dtype, pd.CategoricalDtype)
    kind = pd.api.types.infer_dtype(column.cat.categories if factor else column)
    if column.dtype == object and kind in ("integer", "boolean"):  # with missing values
        return pd.Series(pd.array(column.tolist()))
    if kind != "string" or options.is_text(name):
        return column
    codes, spellings = (column.cat.codes, column.cat.categories) if factor else column.factorize()
    cells = Cells(name, np.asarray(codes, np.intp), spellings.tolist(), lambda k: f"row {k + 1}")
    texts = enumerate(map(fold_width, cells.spellings))
    labels = unify_levels(cells, {code: text for code, text in texts if text}, options)
    if not factor:
        return cells.spread(labels, object)
    levels = list(dict.fromkeys(labels[code] for code in sorted(labels)))
    return cells.spread(labels, object).astype(pd.CategoricalDtype(levels, column.cat.ordered))
