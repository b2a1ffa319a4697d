import sys
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
import pydantic

import shoal

from . import _sheet, _stored, _table

_Column = pydantic.StrictInt | str  # its number from 1, or its name


class CSV(_stored.Stored):
    """Your own table, with one example in each row and its class in the column `label`.

    By default that is the column called label, class, target or y, or else the last. The others
    hold numbers, unless they are in `ignore` or `categorical`. Numbers are standardised, and with
    `missing=mean` filled in, by the training rows alone. Categories become one-hot.
    """

    def __init__(
        self,
        path: Path,
        test_path: Path | None = None,
        label: _Column | None = None,
        ignore: list[_Column] | None = None,
        categorical: list[_Column] | None = None,
        missing: Literal["error", "mean"] = "error",
        standardize: bool = True,
        header: bool | None = None,
        delimiter: Annotated[str, pydantic.Field(pattern=r'^[^"\r\n]$')] | None = None,
        decimal: Literal["point", "comma"] | None = None,
        encoding: str = "utf-8",
        test_fraction: _stored.Fraction = 0.1,
        split_seed: _stored.Seed = 0,
    ) -> None:
        sources = _stored.files(path, test_path)
        options = _table.Options(label, ignore or [], categorical or [], header, decimal, missing)

        def convert(out: shoal.Conversion) -> None:
            table, counts = None, []
            for source in sources:
                table = _table.Table(_sheet.Sheet(source, encoding, delimiter), options, table)
                out.notes.setdefault("assumed", table.assumed)
                for numbers, codes in table.blocks():
                    out.append("numbers", numbers)
                    out.append("codes", codes)
                counts.append(len(out.read("codes")))
            assert table is not None
            numbers, codes = out.take("numbers"), out.take("codes")
            _stored.number_classes(out, list(table.codes[0]), codes[:, 0], sources[0])
            # In the order of their names, so that the order of the rows does not matter.
            ranks = [np.argsort(np.argsort(list(names))) for names in table.codes[1:]]
            if test_path is None:
                rows = (
                    np.append(row, [rank[code] for rank, code in zip(ranks, coded, strict=True)])
                    if ranks
                    else row
                    for row, coded in zip(numbers, codes[:, 1:], strict=True)
                )
                _stored.hold_out(out, rows, test_fraction, split_seed, sources[0])
            else:
                _stored.split_given(out, counts[0], sources[1])
            _store_inputs(out, numbers, codes[:, 1:], ranks, standardize)

        key = {
            "table": options,
            "sheet": [delimiter, encoding],
            "standardize": standardize,
            "split": [test_fraction, split_seed],
        }
        converted = shoal.cached("csv", sources, convert, key)
        self.use(converted)
        if (column := converted.notes["assumed"]) and shoal.rank() == 0:
            print(f"The label is the last column, {column}: see dataset.label.", file=sys.stderr)


def _store_inputs(
    out: shoal.Conversion,
    numbers: shoal.Array,
    codes: shoal.Array,
    ranks: list[shoal.Array],
    standardize: bool,
) -> None:
    train, width = out.read("train"), numbers.shape[1] + sum(map(len, ranks))
    rows = max(1, _stored.BLOCK_BYTES // (8 * width))
    parts = [train[start : start + rows] for start in range(0, len(train), rows)]
    count = np.maximum(1, sum(np.isfinite(numbers[part]).sum(0) for part in parts))
    with np.errstate(over="ignore", invalid="ignore"):
        mean = sum(np.nansum(numbers[part], 0) for part in parts) / count
        spread = np.sqrt(sum(np.nansum((numbers[part] - mean) ** 2, 0) for part in parts) / count)
        spread[spread <= 1e-12 * np.abs(mean)] = 1  # a constant column, but for rounding
        for start in range(0, len(numbers), rows):
            block = numbers[start : start + rows]
            block = np.where(np.isnan(block), mean, block)
            hot = [
                rank[coded, None] == np.arange(len(rank))
                for rank, coded in zip(ranks, codes[start : start + rows].T, strict=True)
            ]
            inputs = np.hstack([(block - mean) / spread if standardize else block, *hot])
            inputs = inputs.astype(np.float32)
            if not (np.isfinite(inputs).all() and np.isfinite(spread).all()):
                raise shoal.DataError(
                    f"The table holds {np.abs(block).max():g}, which is too large for float32."
                )
            out.append("inputs", inputs)
