"""Read CSV and other delimited text."""

import bz2
import csv
import gzip
import io
import lzma
import re
import zipfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice, takewhile
from pathlib import Path
from typing import IO, Any

import pandas as pd

from panelglm._errors import DataError
from panelglm._extras import require
from panelglm._files._layout import SAMPLE_ROWS, Row, find_header
from panelglm._files._options import FileOptions
from panelglm._files._spelling import is_number
from panelglm._files._table import WrittenTable

_SEPARATORS = "\t;|,"  # a tie goes to the earlier, since commas also occur in numbers and words
_SEP_LINE = re.compile(r'"?sep=(.)"?[,;\t]*\n?', re.IGNORECASE)
# Control bytes that text lacks, even in UTF-16 if it has no byte order mark and is mostly ASCII.
_BINARY = re.compile(rb"(?s)(?!\xff\xfe|\xfe\xff).*?(?:[\x01-\x08\x0e-\x19]|\0{4})")


def _unzip(path: Path) -> IO[bytes]:
    with zipfile.ZipFile(path) as archive:
        names = [name for name in archive.namelist() if not re.search("^__MACOSX/|/$", name)]
        if len(names) != 1:
            raise DataError(f"the archive has {len(names)} files, not one; unpack it first.")
        return archive.open(names[0])


DECOMPRESS: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zip": _unzip,
    ".zst": lambda path: require("pyarrow", "files").input_stream(path, compression="zstd"),
}


def read_delimited(path: Path, options: FileOptions) -> pd.DataFrame:
    """Read the table in a text file."""
    opener = DECOMPRESS.get(path.suffix.lower(), lambda path: path.open("rb"))
    try:
        with io.TextIOWrapper(opener(path), options.encoding) as file:
            return _read(path, file, options)
    except UnicodeError as error:
        with opener(path) as raw:
            binary = _BINARY.match(raw.read(4096))
        if binary:
            raise DataError(
                "it is a binary file, not text; if it is compressed or saved by a program, give it "
                "the suffix of its format, such as .gz, .xlsx or .dta, or export it as CSV."
            ) from None
        raise DataError(
            f"it is not {options.encoding} text ({error}); name its encoding with encoding= "
            "(--encoding on the command line), such as cp932 for Japanese Excel, cp1252 for "
            "Western Excel or utf-16 for Excel's Unicode text."
        ) from None


def _read(path: Path, file: IO[str], options: FileOptions) -> pd.DataFrame:
    count = SAMPLE_ROWS + (options.header or 0)
    head = [line.removeprefix("\ufeff") for line in islice(file, count)] or ["\n"]
    if any("\0" in line for line in head):
        raise UnicodeError("it has NUL bytes")
    if declared := _SEP_LINE.fullmatch(head[0]):
        head[0] = "\n"
    sep = options.sep or (declared and declared[1]) or _separator(head[(options.header or 1) - 1 :])
    _mend_header(head, sep)
    ends = [0]
    records = _records(chain(head, file), sep, ends)
    rows = list(islice(records, count))
    start = find_header(rows, options, "line") + 1
    table = WrittenTable(rows[start - 1], options, sep)
    if len(rows) == count and sep != " ":  # a shorter file has been read already
        with suppress(ImportError):  # pyarrow is optional
            from panelglm._files._clean import read_clean

            source: Path | bytes = path
            if decompress := DECOMPRESS.get(path.suffix.lower()):
                with decompress(path) as unpacked:
                    source = unpacked.read()
            if (frame := read_clean(source, ends[start], table, rows[start:])) is not None:
                return frame
    return table.from_rows([*rows[start:], *records], lambda k: f"line {ends[start + k] + 1}")


def _cells(line: str, sep: str) -> list[str]:
    return next(csv.reader([line.strip(" \n")], delimiter=sep, skipinitialspace=True), [])


def _records(lines: Iterable[str], sep: str, ends: list[int]) -> Iterator[Row]:
    """Yield rows, and add the last line of each to `ends`; a quoted cell may span several."""
    padding = " \t\n" if sep == " " else ""
    lines = (line.strip(padding) + "\n" for line in lines) if padding else lines
    # A quote that is never closed swallows the extra line, and so gives itself away.
    reader = csv.reader(chain(lines, ["\n"]), delimiter=sep, skipinitialspace=True)
    row = ["unread"]
    try:
        for row in reader:
            ends.append(reader.line_num)
            if row and row[-1].endswith("\x1a"):  # DOS's end-of-file mark
                row[-1] = row[-1][:-1]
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

    if sample and re.match(r'"[^"]*" (?:"|[\d-]|NA\b)', sample[-1]):  # as R's write.table writes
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
    if not rows or not any(map(is_number, rows[0])):
        return
    if comments and len(rows[0]) == len(names):
        lines[above] = lines[above].removeprefix("# ")
    elif all(len(row) == len(names) + 1 for row in rows) and any(row[-1] for row in rows):
        labels = [row[0] for row in rows]
        # Otherwise the extra cell may well be the half of a value with a separator in it.
        marked = lines[1].startswith('"') or sep == "\t" or (sep != "," and labels[0].isdigit())
        if marked and not comments and len(set(labels)) == len(labels):
            lines[0] = f'""{sep}{lines[0]}'
