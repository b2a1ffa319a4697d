"""Reads the rows and the numbers of a CSV file, as spreadsheets save it."""

import contextlib
import csv
import itertools
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

import webencodings

import shoal

Row = tuple[int, list[str]]  # the line that it starts on, and its cells
LONGEST_LINE = 1 << 24  # characters
_DELIMITERS = "\t;|,"  # the comma is last, since it may be the decimal mark
_GROUPING = " '\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{RIGHT SINGLE QUOTATION MARK}"
_NUMBER = {
    mark: re.compile(
        rf"[+-]?(\d*|[1-9]\d{{0,2}}([{other}{_GROUPING}]\d{{3}})+)(\{mark}\d*)?([eE][+-]?\d+)?"
    )
    for mark, other in (".,", ",.")
}
_PLAIN = {
    mark: str.maketrans(mark, ".", other + _GROUPING) for mark, other in ((".", ","), (",", "."))
}
_TRUTH = {"true": 1.0, "false": 0.0}


class Sheet:
    def __init__(self, path: Path, encoding: str, delimiter: str | None) -> None:
        self.path = path
        with path.open("rb") as file:
            try:  # a byte order mark overrules `encoding`
                self.encoding = webencodings.decode(file.read(4), encoding)[1].codec_info.name
            except LookupError:
                raise shoal.ConfigError(
                    f"dataset.encoding={encoding} is unknown. Try utf-8, cp1252 or utf-16."
                ) from None
        self.delimiter = delimiter or max(_DELIMITERS, key=self._regularity)

    def rows(self) -> Iterator[Row]:
        """Without empty rows, and without the titles above the table."""
        reader = csv.reader(
            self._lines(), delimiter=self.delimiter, skipinitialspace=True, strict=True
        )
        line, started = 1, False
        try:
            for cells in reader:
                cells = list(map(str.strip, cells))
                started = started or sum(map(bool, cells)) > 1
                if started and any(cells):
                    yield line, cells
                line = reader.line_num + 1
        except csv.Error as error:
            raise shoal.DataError(
                f"{self.path}, line {line}: {error}. Check that each quote is closed at the end of "
                "its cell."
            ) from None

    def _lines(self) -> Iterator[str]:
        with self.path.open(encoding=self.encoding, errors="replace", newline="") as file:
            for number, line in enumerate(iter(lambda: file.readline(LONGEST_LINE), ""), 1):
                if "\0" in line or "\N{REPLACEMENT CHARACTER}" in line:
                    raise shoal.DataError(
                        f"{self.path}, line {number}: this is not {self.encoding} text. Save the "
                        "table as 'CSV UTF-8', or set dataset.encoding, as to cp1252 or utf-16."
                    )
                if len(line) == LONGEST_LINE:
                    raise shoal.DataError(
                        f"{self.path}, line {number}: the limit is {LONGEST_LINE:,} characters."
                    )
                yield line.removeprefix("\N{ZERO WIDTH NO-BREAK SPACE}")

    def _regularity(self, delimiter: str) -> int:
        """How many of the first rows it cuts into the same number of cells."""
        widths: Counter[int] = Counter()
        with contextlib.suppress(csv.Error):
            reader = csv.reader(self._lines(), delimiter=delimiter, skipinitialspace=True)
            widths.update(len(row) for row in itertools.islice(reader, 100) if len(row) > 1)
        return max(widths.values(), default=0)


def number(cell: str, mark: str) -> float | None:
    """The finite number that a cell holds, if `mark` is the decimal mark."""
    cell = cell.replace("\N{MINUS SIGN}", "-")
    if _NUMBER[mark].fullmatch(cell):
        with contextlib.suppress(ValueError):
            value = float(cell.translate(_PLAIN[mark]))
            return value if math.isfinite(value) else None
    return _TRUTH.get(cell.lower())


def decimal_mark(sheet: Sheet, rows: Iterable[Row], columns: list[int]) -> str:
    """From the first number that can be read in only one way."""
    doubt = None
    for line, cells in rows:
        if not re.search("[.,]", "".join(cells)):
            continue
        for column in columns:
            point, comma = (number(cells[column], mark) for mark in ".,")
            if (point is None) != (comma is None):
                return "," if point is None else "."
            if point != comma and (sheet.delimiter != "," or "," in cells[column]):
                doubt = doubt or (
                    f"{sheet.path}, line {line}, column {column + 1}: '{cells[column]}' may be "
                    f"{point:g} or {comma:g}. Set dataset.decimal=point or dataset.decimal=comma."
                )
    if doubt:
        raise shoal.DataError(doubt)
    return "."
