"""Read CSV and other delimited text."""

import bz2
import codecs
import csv
import gzip
import lzma
import os
import re
import zipfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import chain, islice, takewhile
from pathlib import Path

import numpy as np
import pandas as pd

from panelglm._errors import DataError
from panelglm._extras import require
from panelglm._files._clean import cut_clean
from panelglm._files._layout import SAMPLE_ROWS, Row, count_footer, find_header
from panelglm._files._options import FileOptions
from panelglm._files._spelling import is_number
from panelglm._files._table import WrittenTable

_SEPARATORS = "\t;|,"  # a tie goes to the earlier, since commas also occur in numbers and words
_LINE = re.compile(rb"(?!\Z)([^\r\n]*)(?:\r\n?|\n|\Z)")
_QUOTED = rb'(?<![^\s;|,])"(%s)"(?![^\s;|,])'  # a whole cell, under any usual separator
_SEP_LINE = re.compile(r'"?sep=(.)"?[,;\t]*\n?', re.IGNORECASE)
# Control bytes that text lacks, even in UTF-16 if it has no byte order mark and is mostly ASCII.
_BINARY = re.compile(rb"(?s)(?!\xff\xfe|\xfe\xff).*?(?:[\x01-\x08\x0e-\x19]|\0{4})")


def _bytes(path: Path) -> bytes | memoryview:
    """A large file is mapped, which saves a copy; but Windows would lock it after an error."""
    mapped = os.name != "nt" and path.stat().st_size > 1 << 20
    return np.memmap(path, mode="c").data if mapped else path.read_bytes()


def _unzip(path: Path) -> bytes:
    with zipfile.ZipFile(path) as archive:
        names = [name for name in archive.namelist() if not re.search("^__MACOSX/|/$", name)]
        if len(names) != 1:
            raise DataError(f"the archive has {len(names)} files, not one; unpack it first.")
        return archive.read(names[0])


_DECOMPRESS: dict[str, Callable[[Path], bytes]] = {
    ".gz": lambda path: gzip.decompress(path.read_bytes()),
    ".bz2": lambda path: bz2.decompress(path.read_bytes()),
    ".xz": lambda path: lzma.decompress(path.read_bytes()),
    ".zip": _unzip,
    ".zst": lambda path: require("pyarrow", "files").input_stream(path, "zstd").read(),
}


def read_delimited(path: Path, options: FileOptions) -> pd.DataFrame:
    """Read the table in a text file."""
    content = memoryview(_DECOMPRESS.get(path.suffix.lower(), _bytes)(path))
    try:
        if codecs.lookup(options.encoding).name != "utf-8":
            return _read(memoryview(str(content, options.encoding).encode()), options)
        return _read(content, options)
    except UnicodeError as error:
        if _BINARY.match(content[: 1 << 20]):
            raise DataError(
                "it is a binary file, not text; give it the suffix of its format, such as .gz, "
                ".xlsx or .dta, or export it as CSV. Only text is read compressed."
            ) from None
        raise DataError(
            f"it is not {options.encoding} text ({error}); name its encoding with encoding= "
            "(--encoding on the command line), such as cp932 for Japanese Excel, cp1252 for "
            "Western Excel or utf-16 for Excel's Unicode text."
        ) from None


def _read(content: memoryview, options: FileOptions) -> pd.DataFrame:
    if _has(content, b"\0"):
        raise UnicodeError("it has NUL bytes")
    content = _with_doubled_quotes(content) if _has(content, b"\\") else content
    content = content[:-1] if content[-1:] == b"\x1a" else content  # DOS's end-of-file mark
    lines = (line[1].decode() + "\n" for line in _LINE.finditer(content))
    count = SAMPLE_ROWS + (options.header or 0)
    head = [line.removeprefix("\ufeff") for line in islice(lines, count)] or ["\n"]
    if declared := _SEP_LINE.fullmatch(head[0]):
        head[0] = "\n"
    sep = options.sep or (declared and declared[1]) or _separator(head[(options.header or 1) - 1 :])
    _mend_header(head, sep)
    ends = [0]
    records = _records(chain(head, lines), sep, ends)
    rows = list(islice(records, count))
    start = find_header(rows, options, "line") + 1
    table = WrittenTable(rows[start - 1], rows[start:], options, sep)
    if len(rows) == count:  # a shorter file has been read already
        first = next(islice(_LINE.finditer(content), ends[start] - 1, None)).end(1)
        # What a library refuses is mended below, row by row, or raises there with its line.
        for tidied in (memoryview, partial(_without_empty_rows, sep=sep)):
            with suppress(ValueError, csv.Error):
                body = _without_notes(tidied(content[first:]), sum(map(len, head)), table)
                if table.only_data(columns := cut_clean(body, table)):
                    return table.from_columns(columns, str)
    return table.from_rows([*rows[start:], *records], lambda k: f"line {ends[start + k] + 1}")


def _has(content: memoryview, byte: bytes) -> bool:
    """A view has no quick search of its own, so pieces that fit the cache are copied."""
    return any(byte in bytes(content[k : k + (1 << 17)]) for k in range(0, len(content), 1 << 17))


def _with_doubled_quotes(content: memoryview) -> memoryview:
    """R's write.table puts a backslash before a quote in a cell, where CSV doubles the quote.

    A cell of CSV may end with a backslash, so the rule that leaves fewer stray quotes is taken.
    """
    if not re.search(rb'\\"', content):
        return content
    doubled, escaped = (_QUOTED % cell for cell in (rb'[^"]*(?:""[^"]*)*', rb'(?:\\"|[^"])*'))
    strays = re.sub(doubled, b"", content).count(b'"')
    if not strays or strays <= re.sub(escaped, b"", content).count(b'"'):
        return content
    return memoryview(re.sub(escaped, lambda m: b'"%s"' % m[1].replace(b'\\"', b'""'), content))


def _without_notes(body: memoryview, reach: int, table: WrittenTable) -> memoryview:
    """Cut off the notes that the last `reach` bytes show below the table."""
    last = list(_LINE.finditer(body, max(0, len(body) - reach)))[1:]
    rows = [_cells(line[1].decode(), table.sep) for line in last]
    notes = count_footer(rows, table.header, table.options)
    if notes == len(last) or any(line[1].count(b'"') % 2 for line in last[-notes - 1 :]):
        raise ValueError("The last lines do not show where the table ends.")
    return body[: last[-notes - 1].end()]


def _without_empty_rows(body: memoryview, sep: str) -> memoryview:
    """A spreadsheet saves those as separators alone."""
    mark = re.escape(sep.encode())
    parts = re.split(rb"\n%s[%s ]*\r?(?=\n)" % (mark, mark), body)
    if len(parts) == 1 or any(part.count(b'"') % 2 for part in parts):
        raise ValueError("There are no empty rows, or one may lie within quotes.")
    return memoryview(b"".join(parts))


def _cells(line: str, sep: str) -> list[str]:
    return next(csv.reader([line.strip(" \n")], delimiter=sep, skipinitialspace=True), [])


def _records(lines: Iterable[str], sep: str, ends: list[int]) -> Iterator[Row]:
    """Yield rows, and add the last line of each to `ends`; a quoted cell may span several."""
    lines = (line.strip(" \t\n") + "\n" for line in lines) if sep == " " else lines
    # A quote that is never closed swallows the extra line, and so gives itself away.
    reader = csv.reader(chain(lines, ["\n"]), delimiter=sep, skipinitialspace=True)
    row = ["unread"]
    try:
        for row in reader:
            ends.append(reader.line_num)
            yield tuple(row)
    except csv.Error:  # the cell outgrew the csv module's limit: the same fault
        ends.append(reader.line_num)
        row = ["unclosed"]
    if row:
        raise DataError(f'line {ends[-2] + 1} opens a quote (") that is never closed; correct it.')


def _separator(lines: list[str]) -> str:
    """The separator that cuts the most lines into one same number of cells."""
    sample = [line for line in lines if line.strip() and not line.startswith("# ")]

    def agreement(sep: str, least: int = 2) -> int:
        widths = Counter(len(_cells(line, sep)) for line in sample)
        return max((count for width, count in widths.items() if width >= least), default=0)

    if sample and (
        re.fullmatch(r'"[^"]*"(?: "[^"]*")+\n', sample[0])
        or re.match(r'"[^"]*" (?:"|[\d-]|NA\b)', sample[-1])
    ):  # as R's write.table writes
        return " "
    best = max(_SEPARATORS, key=agreement)
    if agreement(best) * 2 > len(sample):
        return best
    return " " if agreement(" ") == len(sample) or agreement(" ", 3) * 2 > len(sample) else best


def _mend_header(lines: list[str], sep: str) -> None:
    """Undo the '# ' that numpy puts before the names, and give R's row names a header cell."""
    comments = len(list(takewhile(lambda line: line.startswith("# "), lines)))
    above = max(comments - 1, 0)
    names = _cells(lines[above].removeprefix("# "), sep)
    rows = [_cells(line, sep) for line in lines[above + 1 :] if line.strip()]
    if not rows or not any(is_number(cell) or cell in ("NA", "TRUE", "FALSE") for cell in rows[0]):
        return
    if comments and len(rows[0]) == len(names):
        lines[above] = lines[above].removeprefix("# ")
    elif all(len(row) == len(names) + 1 for row in rows) and any(row[-1] for row in rows):
        labels = [row[0] for row in rows]
        # Otherwise the extra cell may well be the half of a value with a separator in it.
        marked = lines[1].startswith('"') or sep == "\t" or (sep != "," and labels[0].isdigit())
        cut_time = sep == " " and re.search(r"-\d\d \d\d:\d\d", re.sub('"[^"]*"', "", lines[1]))
        if marked and not comments and not cut_time and len(set(labels)) == len(labels):
            lines[0] = f"column1{sep}{lines[0]}"
