"""Read CSV and other delimited text."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import pandas as pd

from panelglm._errors import DataError
from panelglm._files._layout import SAMPLE_ROWS, Layout, Row, count_footer, filled, find_header
from panelglm._files._options import Options

_SEPARATORS = "\t;|,"  # a tie goes to the earlier, since commas also occur in numbers and words
_SEP_LINE = re.compile(r'"?sep=(.)"?[,;\t]*\n?', re.IGNORECASE)
_ENCODING_ADVICE = (
    "name its encoding with encoding= (--encoding on the command line), such as cp932 for "
    "Japanese Excel, cp1252 for Western Excel or utf-16 for Excel's Unicode text."
)


@dataclass(frozen=True)
class _Records:
    """A file's records: its lines, except that a quoted cell may run over several."""

    texts: list[str]
    sep: str

    def cells(self, index: int) -> Row:
        return next(_reader([self.texts[index]], self.sep), [])

    def between(self, start: int, stop: int) -> list[Row]:
        return [self.cells(index) for index in range(start, min(stop, len(self.texts)))]

    def place(self, index: int) -> str:
        breaks = sum(text.count("\n") for text in self.texts[:index])
        return f"line {breaks + 1}"


def _reader(lines: list[str], sep: str) -> Iterator[list[str]]:
    return csv.reader(lines, delimiter=sep, skipinitialspace=True)


def read_delimited(path: Path, options: Options) -> pd.DataFrame:
    """Read the table in a text file."""
    records = _split_records(_decode(path, options.encoding), options)
    top = records.between(0, SAMPLE_ROWS + (options.header or 0))
    start = find_header(top, options, "line") + 1
    header = top[start - 1]
    stop = len(records.texts)
    tail = records.between(max(start, stop - SAMPLE_ROWS - (options.footer or 0)), stop)
    stop -= count_footer(tail, header, options)
    indices = _data_records(records, start, stop, header)
    sample = [records.cells(index) for index in indices[:SAMPLE_ROWS]]
    layout = Layout.of(header, sample, options, records.sep)
    body = _parse([records.texts[index] for index in indices], records.sep, layout, sample, options)
    return layout.frame(body, options, lambda row: records.place(indices[row]))


def _decode(path: Path, encoding: str) -> list[str]:
    try:
        with path.open(encoding=encoding) as file:
            lines = file.readlines()
    except (UnicodeError, LookupError) as error:
        raise DataError(f"it is not {encoding} text ({error}); {_ENCODING_ADVICE}") from None
    if any("\0" in line for line in lines):
        raise DataError(f"it is not {encoding} text (it has NUL bytes); {_ENCODING_ADVICE}")
    if lines:
        lines[0] = lines[0].removeprefix("\ufeff")
        lines[-1] = lines[-1].removesuffix("\x1a")  # DOS's end-of-file mark
    return lines


def _split_records(lines: list[str], options: Options) -> _Records:
    sep = options.sep
    if lines and (declared := _SEP_LINE.fullmatch(lines[0])):
        sep, lines[0] = sep or declared[1], "\n"
    sep = sep or _find_separator(lines[(options.header or 1) - 1 :])
    if sep == " ":
        lines = [line.strip() + "\n" for line in lines]
    if not any(line.count('"') % 2 for line in lines if '"' in line):
        return _Records(lines, sep)
    texts, start = [], 0
    # A quote that is never closed swallows the extra line, and so gives itself away.
    reader = csv.reader([*lines, "\n"], delimiter=sep, skipinitialspace=True)
    try:
        for _ in reader:
            if reader.line_num > len(lines):
                break
            texts.append("".join(lines[start : reader.line_num]))
            start = reader.line_num
    except csv.Error:
        pass  # the cell outgrew the csv module's limit: the same fault, reported below
    if start < len(lines):
        raise DataError(f'line {start + 1} opens a quote (") that is never closed; correct it.')
    return _Records(texts, sep)


def _find_separator(lines: list[str]) -> str:
    """The separator that cuts the most lines into one same number of cells."""
    sample = list(islice(filter(str.strip, lines), SAMPLE_ROWS))

    def agreement(sep: str) -> int:
        widths = Counter(len(row) for row in _reader(sample, sep) if len(row) > 1)
        return max(widths.values(), default=0)

    best = max(_SEPARATORS, key=agreement)
    if agreement(best) * 2 > len(sample):
        return best
    sample = [line.strip() for line in sample]
    return " " if agreement(" ") == len(sample) else best


def _data_records(records: _Records, start: int, stop: int, header: Row) -> list[int]:
    """The indices of the records that hold data, once each is known to fit the header."""
    sep, width, named = records.sep, len(header), filled(header)[-1] + 1
    padding = f'{sep} \t\n"\u3000\xa0'
    indices = [index for index in range(start, stop) if records.texts[index].strip(padding)]
    if not indices:
        raise DataError(f"there are no rows below the header ({records.place(start - 1)}).")
    # Counting separators is far quicker than parsing, and settles nearly every line.
    doubtful = [
        index
        for index in indices
        if (text := records.texts[index]).count(sep) != width - 1 or '"' in text or sep == " "
    ]
    rows = _reader([records.texts[index] for index in doubtful], sep)
    for index, row in zip(doubtful, rows, strict=True):
        if len(row) < named or (len(row) > width and filled(row[width:])):
            remedy = (
                "add its empty cells, or use footer= if it is a note below the table"
                if len(row) < named
                else f"put quotes around any value that has {sep!r} in it"
            )
            raise DataError(
                f"{records.place(index)} has {len(row)} cells but the header "
                f"({records.place(start - 1)}) has {named}: {records.texts[index].strip()[:60]!r}; "
                f"{remedy}. If the table was misread, set sep= or header=."
            )
    return indices


def _parse(
    texts: list[str], sep: str, layout: Layout, sample: list[Row], options: Options
) -> pd.DataFrame:
    """Cut records into columns: floats where the sample shows measurements, else text."""
    decimal = layout.decimal if layout.decimal and layout.decimal != sep else "."
    fraction = re.compile(rf"\s*-?\d+{re.escape(decimal)}\d*[1-9]")
    measured = [
        position
        for name, position in layout.positions.items()
        if layout.decimal == decimal
        and not options.is_text(name)
        and any(fraction.match(row[position]) for row in sample if position < len(row))
    ]
    # pandas wants a first line as wide as the table; rows may lack the unnamed cells at its end.
    names = sep.join(map(str, range(len(layout.header))))
    source = "".join([names, "\n", *texts]).encode()

    def columns(floats: list[int]) -> pd.DataFrame:
        return pd.read_csv(
            io.BytesIO(source),
            sep=sep,
            header=0,
            names=range(len(layout.header)),
            index_col=False,
            usecols=list(layout.positions.values()),
            dtype={k: float if k in floats else object for k in layout.positions.values()},
            decimal=decimal,
            keep_default_na=False,
            na_values=dict.fromkeys(floats, list(options.missing())),
            skipinitialspace=True,
        )

    try:
        return columns(measured)
    except ValueError:  # some measurement is not written plainly
        return columns([])
