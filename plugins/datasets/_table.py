"""Finds the label and the features among a sheet's columns, and reads them."""

import contextlib
import functools
import itertools
import math
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

import shoal

from . import _sheet, _stored

_LABELS = ("label", "class", "target", "y")
_MISSING = {"", "na", "n/a", "#n/a", "nan", "null", "?", "-"}
_MOST_CATEGORIES = 1000
_CELLS_AT_ONCE = 1 << 16
_SWAP_MARKS = str.maketrans(",.", ".,")


@dataclass(frozen=True)
class Options:
    label: str | int | None
    ignore: Sequence[str | int]
    categorical: Sequence[str | int]
    header: bool | None
    decimal: str | None
    missing: str


class Table:
    """`like` is the training table: a test table takes its columns by name, and its codes."""

    def __init__(self, sheet: _sheet.Sheet, options: Options, like: "Table | None") -> None:
        self.sheet, self.options = sheet, options
        if (first := next(sheet.rows(), None)) is None:
            raise shoal.DataError(
                f"{sheet.path} has no table of two or more columns. Their delimiter is a comma, "
                "semicolon, tab or bar, or else dataset.delimiter."
            )
        self.header = self._is_header(*first) if options.header is None else options.header
        self.names = [_text(cell) if self.header else "" for cell in first[1]]
        while not (first[1][len(self.names) - 1] or len(self.names) - 1 in self._filled):
            self.names.pop()
        self.label: int
        self.assumed: str | None = None  # the label's column, if it was taken for being last
        self.numeric: list[int]
        self.coded: list[int]  # the label, and then the categorical columns
        self.codes: list[dict[str, int]]
        if like is None:
            self._choose_columns()
        else:
            self._match_columns(like)
        self.spellings = [{name.lower(): name for name in codes} for codes in self.codes]
        marks = {"point": ".", "comma": ",", None: None}
        self.mark = marks[options.decimal] or _sheet.decimal_mark(sheet, self._rows(), self.numeric)

    def blocks(self) -> Iterator[tuple[shoal.Array, shoal.Array]]:
        """The numbers, with NaN for a missing one, and the codes."""
        rows = self._rows()
        if (first := next(rows, None)) is None:
            raise shoal.DataError(f"{self.sheet.path} has column names, but no rows below them.")
        rows = itertools.chain([first], rows)
        while block := list(itertools.islice(rows, _CELLS_AT_ONCE // len(self.names) + 1)):
            codes = [[self._code(row, i) for i in range(len(self.coded))] for row in block]
            yield self._numbers(block), np.array(codes, np.int32)

    def _rows(self) -> Iterator[_sheet.Row]:
        width = len(self.names)
        for line, cells in itertools.islice(self.sheet.rows(), self.header, None):
            if any(cells[width:]):
                raise shoal.DataError(
                    f"{self.sheet.path}, line {line}, column {width + 1}: the table has only "
                    f"{width} columns. Quote a cell that holds {self.sheet.delimiter!r}."
                )
            if len(cells) < width:
                raise shoal.DataError(
                    f"{self._place(line, len(cells))}: the row ends after {len(cells)} of "
                    f"{width} cells. Complete or remove it."
                )
            yield line, cells

    def _is_header(self, line: int, cells: list[str]) -> bool:
        names = [cell for cell in cells if cell]
        numbers = sum(any(_sheet.number(n, mark) is not None for mark in ".,") for n in names)
        named = {*_LABELS, str(self.options.label).casefold()} - {"y", "none"}
        if numbers == 0 or any(n.casefold() in named and not n.isdecimal() for n in names):
            return True
        raise shoal.DataError(
            f"{self.sheet.path}, line {line}: the first row holds numbers. Set "
            "dataset.header=false if it is an example, or true if these are the columns' names."
        )

    @functools.cached_property
    def _filled(self) -> set[int]:
        """The columns that hold anything."""
        return {i for _, cells in self.sheet.rows() for i, cell in enumerate(cells) if cell}

    @functools.cached_property
    def _by_name(self) -> dict[str, int]:
        return {name.casefold(): i for i, name in reversed(list(enumerate(self.names))) if name}

    def _choose_columns(self) -> None:
        options = self.options
        ignored = {self._find(column, "dataset.ignore") for column in options.ignore}
        used = [i for i in range(len(self.names)) if i not in ignored]
        for i in [i for i in used if not self.names[i]]:
            if i not in self._filled:
                used.remove(i)
            elif self.header:
                raise shoal.DataError(
                    f"{self.sheet.path}: column {i + 1} has no name. If it numbers the rows, set "
                    f"dataset.ignore=[{i + 1}]; otherwise name it."
                )
        counts = Counter(self.names[i].casefold() for i in used if self.header)
        if repeated := [name for name, count in counts.items() if count > 1]:
            raise shoal.DataError(
                f"{self.sheet.path} has several columns called '{repeated[0]}'. Rename them, or "
                "give the numbers of the spare ones in dataset.ignore."
            )
        if options.label is not None:
            self.label = self._find(options.label, "dataset.label")
        else:
            usual = [i for name in _LABELS for i in used if self.names[i].casefold() == name]
            self.label = (usual or used[-1:] or [0])[0]
            self.assumed = None if usual else self.names[self.label] or str(self.label + 1)
        categorical = {self._find(column, "dataset.categorical") for column in options.categorical}
        if not (features := [i for i in used if i != self.label]):
            raise shoal.DataError(f"{self.sheet.path} has no column left besides the label.")
        self.numeric = [i for i in features if i not in categorical]
        self.coded = [self.label, *(i for i in features if i in categorical)]
        self.codes = [{} for _ in self.coded]

    def _match_columns(self, like: "Table") -> None:
        by_name = self.header and like.header
        if not by_name and len(self.names) != len(like.names):
            raise shoal.DataError(
                f"{self.sheet.path} has {len(self.names)} columns, but {like.sheet.path} has "
                f"{len(like.names)}."
            )
        self.numeric, self.coded = (
            [self._find(like.names[i] if by_name else i + 1, str(like.sheet.path)) for i in columns]
            for columns in (like.numeric, like.coded)
        )
        self.label, self.codes = self.coded[0], like.codes

    def _find(self, column: str | int, wanted_by: str) -> int:
        """By name, or by number from 1."""
        if isinstance(column, int) and 1 <= column <= len(self.names):
            return column - 1
        if (found := self._by_name.get(_text(str(column)).casefold())) is not None:
            return found
        shown = ", ".join(self.names[:30]) if self.header else f"1 to {len(self.names)}"
        raise shoal.DataError(
            f"{wanted_by} has the column '{column}', but those of {self.sheet.path} are {shown}."
        )

    def _numbers(self, block: list[_sheet.Row]) -> shoal.Array:
        rows = [[cells[i] for i in self.numeric] for _, cells in block]
        if self.mark == ",":
            rows = [[cell.translate(_SWAP_MARKS) for cell in row] for row in rows]
        values = np.empty((len(block), len(self.numeric)))
        for place, row in enumerate(rows):
            with contextlib.suppress(ValueError):  # most rows hold plain numbers
                plain = list(map(float, row))
                if math.isfinite(sum(plain)) and "_" not in "".join(row):
                    values[place] = plain
                    continue
            values[place] = [self._number(block[place], i) for i in self.numeric]
        return values + 0.0  # -0 is 0

    def _number(self, row: _sheet.Row, column: int) -> float:
        cell, place = row[1][column], self._place(row[0], column)
        if (value := _sheet.number(cell, self.mark)) is not None:
            return value
        if cell.lower() not in _MISSING:
            raise shoal.DataError(
                f"{place}: '{cell[:60]}' is not a plain number with the decimal mark "
                f"'{self.mark}'. Correct it, list the column in dataset.categorical or "
                "dataset.ignore, or name it as dataset.label."
            )
        if self.options.missing == "error":
            raise shoal.DataError(
                f"{place}: the value is missing. Fill it in, or set dataset.missing=mean."
            )
        return math.nan

    def _code(self, row: _sheet.Row, which: int) -> int:
        column, codes = self.coded[which], self.codes[which]
        cell = row[1][column]
        if (code := codes.get(cell)) is not None:
            return code
        name, place = _text(cell), self._place(row[0], column)
        # A spreadsheet may show the class 1 as 1.00.
        marks = (".," if self.mark == "." else ",.") if "." in name or "," in name else ""
        value = next((v for m in marks if (v := _sheet.number(name, m)) is not None), None)
        if value is not None and value.is_integer():
            name = str(int(value))
        elif which == 0 and (value is not None or name.lower() in _MISSING - {"-"}):
            fault = "is missing" if value is None else "is not a whole number or a name"
            raise shoal.DataError(
                f"{place}: the label '{name}' {fault}. Correct or remove the row, or choose "
                "another column with dataset.label."
            )
        if name in codes:
            return codes[name]
        # Single letters may be classes in both cases.
        if (
            len(name) > 1
            and (other := self.spellings[which].setdefault(name.lower(), name)) != name
        ):
            raise shoal.DataError(
                f"{place}: '{name}' and '{other}' differ only in case. Spell them alike."
            )
        if len(codes) == (_MOST_CATEGORIES if which else _stored.MOST_CLASSES):
            raise shoal.DataError(
                f"{place}: the column has over {len(codes):,} different values, which is the "
                "limit. List it in dataset.ignore."
            )
        return codes.setdefault(name, len(codes))

    def _place(self, line: int, column: int) -> str:
        name = f" ({self.names[column]})" if self.names[column] else ""
        return f"{self.sheet.path}, line {line}, column {column + 1}{name}"


def _text(cell: str) -> str:
    return " ".join(unicodedata.normalize("NFC", cell).split())
