"""What the caller has said about a file."""

from collections.abc import Sequence
from dataclasses import dataclass
from difflib import get_close_matches

from panelglm._errors import DataError
from panelglm._files._spelling import MISSING, MISSING_NUMBER, fold_width


@dataclass(frozen=True)
class FileOptions:
    """The arguments of `read`, which documents them."""

    encoding: str = "utf-8"
    columns: tuple[str, ...] | None = None
    sep: str | None = None
    decimal: str | None = None
    header: int | None = None
    footer: int | None = None
    na: tuple[str, ...] | None = None
    text: tuple[str, ...] = ()
    ignore_case: bool = False
    sheet: str | None = None
    labels: bool = True
    date_order: str | None = None
    optional: tuple[str, ...] = ()  # of `columns` and `text`, those that the file may lack

    def select(self, names: Sequence[str]) -> dict[str, int]:
        """Map the name of each column to be read to its position, in the file's order."""
        present = set(map(fold_width, names)) if self.optional else set()
        absent = {name for name in self.optional if fold_width(name) not in present}
        for name in self.text:
            if name not in absent:
                _position(name, names)
        wanted = names if self.columns is None else self.columns
        found = {name: _position(name, names) for name in wanted if name not in absent}
        return dict(sorted(found.items(), key=lambda item: item[1]))

    def missing(self) -> frozenset[str]:
        """The spellings of a missing value in any column."""
        return MISSING if self.na is None else frozenset(["", *map(fold_width, self.na)])

    def missing_numbers(self) -> frozenset[str]:
        """Those, and the spellings that count only among numbers."""
        return self.missing() | MISSING_NUMBER if self.na is None else self.missing()

    def choose(self, names: Sequence[str], kind: str) -> str:
        """Pick one of a file's tables: the one asked for, or the only one."""
        if not names:
            raise DataError(f"it has no {kind} with data in it.")
        if self.sheet in names or (self.sheet is None and len(names) == 1):
            return self.sheet or names[0]
        trouble = f"several {kind}s" if self.sheet is None else f"no {kind} {self.sheet!r}"
        raise DataError(f"it has {trouble}; set sheet= to one of {', '.join(map(repr, names))}.")

    def is_text(self, name: str) -> bool:
        return fold_width(name) in map(fold_width, self.text)


def _position(name: str, names: Sequence[str]) -> int:
    if name not in names:
        name, names = fold_width(name), [fold_width(other) for other in names]
    if (count := names.count(name)) == 1:
        return names.index(name)
    if count:
        raise DataError(
            f"{count} columns are called {name!r}; rename them, or leave them out of columns=."
        )
    by_lower_case = {other.lower(): other for other in names}
    if near := get_close_matches(name.lower(), by_lower_case, n=1):
        raise DataError(f"there is no column {name!r}; did you mean {by_lower_case[near[0]]!r}?")
    raise DataError(
        f"there is no column {name!r}; the names read are {', '.join(map(repr, names[:20]))}"
        f"{' and more' if len(names) > 20 else ''}. If those are wrong, set header= or sep=."
    )
