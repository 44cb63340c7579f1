"""Read Stata, SPSS and SAS files."""

from pathlib import Path

import pandas as pd

from panelglm._extras import require
from panelglm._files._options import FileOptions
from panelglm._files._stored import level_names, select, tidy


def read_labelled(reader: str, path: Path, options: FileOptions) -> pd.DataFrame:
    """Value labels become levels in the order of their codes. `reader` is pyreadstat's."""
    load = getattr(require("pyreadstat", "files"), reader)
    encoding = None if options.encoding == FileOptions.encoding else options.encoding
    _, about = load(str(path), metadataonly=True, encoding=encoding)
    chosen = select(about.column_names, options)
    frame, about = load(str(path), usecols=list(chosen.values()), encoding=encoding)

    def column(name: str) -> pd.Series:
        labels = about.variable_value_labels.get(name) if options.labels else None
        # Labels on only some values annotate a measurement; they do not make it a factor.
        if not labels or not (seen := set(frame[name].dropna())) or not seen <= labels.keys():
            return frame[name]
        levels = pd.Categorical(frame[name], sorted(seen), ordered=True)
        return pd.Series(levels.rename_categories(level_names(labels)))

    return tidy(column, chosen, options)
