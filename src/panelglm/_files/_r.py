"""Read a data frame from an R file.

rdata parses the file, but converts all its objects or none, and ignores the classes that say what
a vector's numbers mean. So the wanted columns are converted here.
"""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from panelglm._errors import DataError
from panelglm._extras import require
from panelglm._files._options import FileOptions
from panelglm._files._stored import level_names, select, tidy

Node = Any  # an RObject of rdata's parser


def read_r(path: Path, options: FileOptions) -> pd.DataFrame:
    """Read the chosen data frame, or the only one."""
    rdata, encoding = require("rdata", "files"), options.encoding
    try:
        root = rdata.parser.parse_file(path, extension=path.suffix.lower()).object
    except (NotImplementedError, KeyError, ValueError, RecursionError) as error:
        raise DataError(
            f"it cannot be read as R data ({error}); save the data frame alone, with saveRDS()."
        ) from None
    objects = {path.stem: root}
    if not _is_frame(root):
        objects = _pairs(root, encoding) or dict(_members(root, encoding))
    frames = [name for name, node in objects.items() if _is_frame(node)]
    columns = list(_columns(objects[options.choose(frames, "data frame")], encoding))
    chosen, nodes = select([name for name, _ in columns], options), dict(columns)
    return tidy(lambda name: _convert(nodes[name], encoding), chosen, options)


def _values(node: Node | None, encoding: str = "utf-8") -> Any:
    """A vector's elements, or none if the node is absent."""
    if node is None or node.info.type.name != "STR":
        return [] if node is None or node.value is None else node.value
    decode = require("rdata.conversion", "files").convert_char
    texts = [decode(text, default_encoding=encoding) for text in node.value]
    if raw := [text for text in texts if isinstance(text, bytes)]:
        raise DataError(f"{raw[0]!r} is not {encoding} text; name its encoding with encoding=.")
    return texts


def _pairs(node: Node | None, encoding: str = "utf-8") -> dict[str, Node]:
    """The members of a pairlist, in which R keeps attributes and the objects of a workspace."""
    found = {}
    while node is not None and node.info.type.name == "LIST":
        symbol = node.tag.referenced_object or node.tag
        found[symbol.value.value.decode(encoding, "replace")], node = node.value
    return found


def _members(node: Node, encoding: str) -> Iterator[tuple[str, Node]]:
    if node.info.type.name == "VEC":
        names = _values(_pairs(node.attributes).get("names"), encoding)
        yield from zip(map(str, names), node.value, strict=False)


def _is_frame(node: Node) -> bool:
    return "data.frame" in _values(_pairs(node.attributes).get("class"))


def _columns(frame: Node, encoding: str) -> Iterator[tuple[str, Node]]:
    """A matrix or a frame within the frame gives a column for each of its own."""
    for name, node in _members(frame, encoding):
        shape = _values(_pairs(node.attributes).get("dim"))
        if _is_frame(node):
            yield from ((f"{name}.{inner}", part) for inner, part in _columns(node, encoding))
        elif len(shape) > 1 and len(node.value) > (rows := shape[0]):
            dimnames = _values(_pairs(node.attributes).get("dimnames"))
            labels = _values(dimnames[1], encoding) if dimnames else []
            for k, label in enumerate(labels or range(1, len(node.value) // rows + 1)):
                yield f"{name}.{label}", replace(node, value=node.value[k * rows : (k + 1) * rows])
        else:
            yield name, node


def _convert(node: Node, encoding: str) -> pd.Series:
    attributes, values = _pairs(node.attributes), _values(node, encoding)

    def attribute(name: str) -> Any:
        return _values(attributes.get(name), encoding)

    classes = attribute("class")
    if "POSIXlt" in classes:
        units = ["second", "minute", "hour", "day", "month", "year"]
        parts = pd.DataFrame(
            {u: _convert(v, encoding) for u, v in zip(units, values, strict=False)}
        )
        return pd.to_datetime(parts.astype(float) + [0, 0, 0, 0, 1, 1900])
    if node.info.type.name == "VEC":
        return pd.Series([_values(item, encoding) for item in values], dtype=object)
    if "integer64" in classes:  # the bits of an integer in a double; the least one stands for NA
        values = np.ma.masked_equal(values.astype(np.float64).view(np.int64), -(2**63))
    column = pd.Series(np.ma.getdata(values) if isinstance(values, np.ndarray) else values)
    if column.dtype.kind in "ib":
        column = column.convert_dtypes().mask(np.ma.getmaskarray(values))
    elif column.dtype.kind == "f":  # R's NA is a signalling NaN, on which arithmetic warns
        column = pd.Series(np.where(column.isna(), np.nan, column))
    if "factor" in classes:
        levels = ["NA" if level is None else level for level in attribute("levels")]  # addNA()
        names = level_names(dict(enumerate(levels, 1)))
        codes = column.fillna(0).to_numpy(int) - 1
        return pd.Series(pd.Categorical.from_codes(codes, [*names.values()], "ordered" in classes))
    if len(declared := attribute("na_values")):  # haven's record of SPSS's missing codes
        column = column.mask(column.isin(declared))
    if len(span := attribute("na_range")):
        column = column.mask(column.between(*span))
    if "Date" in classes or "POSIXct" in classes:
        seconds = np.floor(column.astype(float)) * 86400 if "Date" in classes else column
        micro = (seconds.astype(float) * 1e6).round().replace([np.inf, -np.inf], np.nan)
        times = pd.Series(micro.to_numpy().astype("M8[us]"))
        zone = next(iter(attribute("tzone")), "") or "UTC"
        return times.dt.tz_localize("UTC").dt.tz_convert(zone).dt.tz_localize(None)
    return column
