import shutil
import zipfile
import zlib
from pathlib import Path

import numpy as np

import shoal

from . import _stored

_Pair = tuple[shoal.Array, shoal.Array]
_USUAL = (("x", "y"), ("inputs", "labels"), ("images", "labels"), ("arr_0", "arr_1"))


class NPZ(_stored.Stored):
    """Your own NumPy arrays: x and y, or x_train, y_train, x_test and y_test, in an .npz file.

    `inputs` and `labels` give other names for x and y. Pictures of uint8 are scaled to 0 to 1. If
    x and y are integers of one shape, they are sequences with a label at each position.
    """

    def __init__(
        self,
        path: Path,
        test_path: Path | None = None,
        inputs: str | None = None,
        labels: str | None = None,
        test_fraction: _stored.Fraction = 0.1,
        split_seed: _stored.Seed = 0,
    ) -> None:
        sources = _stored.files(path, test_path)

        def convert(out: shoal.Conversion) -> None:
            found = [_pairs(source, inputs, labels, out.scratch) for source in sources]
            if test_path and len(found[0]) + len(found[1]) > 2:
                raise shoal.DataError(
                    f"{sources[len(found[0]) == 1]} holds both training and test arrays. Give it "
                    "as dataset.path, with no dataset.test_path."
                )
            parts = [(s, *pair) for s, pairs in zip(sources, found, strict=True) for pair in pairs]
            _store(out, parts)
            if len(parts) == 1:
                _stored.hold_out(out, out.read("inputs"), test_fraction, split_seed, sources[0])
            else:
                _stored.split_given(out, len(parts[0][1]), sources[-1])

        options = {"names": [inputs, labels], "split": [test_fraction, split_seed]}
        self.use(shoal.cached("npz", sources, convert, options))


def _pairs(path: Path, inputs: str | None, labels: str | None, scratch: Path) -> list[_Pair]:
    """One pair of inputs and labels, or a training and a test pair."""
    try:
        with zipfile.ZipFile(path) as archive:
            members = {name.removesuffix(".npy").lower(): name for name in archive.namelist()}
            for usual in _USUAL:
                x, y = (inputs or usual[0]).lower(), (labels or usual[1]).lower()
                forms = ["{}"] if x in members else _split_forms(x, members)
                if forms and all(form.format(y) in members for form in forms):
                    return [
                        (
                            _unpack(archive, members[form.format(x)], scratch),
                            _unpack(archive, members[form.format(y)], scratch),
                        )
                        for form in forms
                    ]
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise shoal.DataError(
            f"{path} is not a whole .npz file ({error}). Write it with numpy.savez(FILE, x=X, y=Y)."
        ) from None
    raise shoal.DataError(
        f"{path} holds the arrays {', '.join(members) or 'of nothing'}, and not {inputs or 'x'} "
        f"and {labels or 'y'}. Name yours with dataset.inputs and dataset.labels."
    )


def _split_forms(x: str, members: dict[str, str]) -> list[str]:
    found = []
    for splits in (["train"], ["test", "val", "valid"]):
        forms = [form for split in splits for form in (f"{{}}_{split}", f"{split}_{{}}")]
        found += [form for form in forms if form.format(x) in members][:1]
    return found


def _unpack(archive: zipfile.ZipFile, name: str, scratch: Path) -> shoal.Array:
    """Through a file, since NumPy reads a member of an archive into memory whole."""
    where = f"{archive.filename}: {name.removesuffix('.npy')}"
    if (size := archive.getinfo(name).file_size) > shutil.disk_usage(scratch).free:
        raise shoal.DataError(
            f"{where} unpacks to {size:,} bytes, more than the cache's disk has free. Set "
            "SHOAL_CACHE to another folder."
        )
    file = scratch / f"{len(list(scratch.iterdir()))}.npy"
    with archive.open(name) as packed, file.open("wb") as unpacked:
        shutil.copyfileobj(packed, unpacked)
    try:
        array = np.asarray(np.lib.format.open_memmap(file, "r"))
    except ValueError as error:
        raise shoal.DataError(
            f"{where} cannot be read without pickle, or is damaged ({error}) Save an array of "
            "numbers or strings, as with y.astype(str), whose rows have one length."
        ) from None
    if not array.ndim or not array.size:
        raise shoal.DataError(f"{where} has the shape {array.shape}, and so no examples.")
    return array


def _store(out: shoal.Conversion, parts: list[tuple[Path, shoal.Array, shoal.Array]]) -> None:
    for path, x, y in parts:
        if len(x) != len(y):
            raise shoal.DataError(f"{path} has {len(x):,} inputs, but {len(y):,} labels.")
        if x.dtype.kind not in "biuf":
            raise shoal.DataError(f"{path}: the inputs are {x.dtype}, and must be real numbers.")
    _, x, y = parts[0]
    alike = x.ndim == 2 and x.shape == y.shape and x.shape[1] > 1 and x.dtype.kind in "iu"
    if alike and y.dtype.kind in "iu" and not _is_one_hot(y):
        _store_sequences(out, parts)
        return
    codes: dict[str, int] = {}
    for path, x, y in parts:
        if y.shape[1:] not in ((), (1,)):
            raise shoal.DataError(
                f"{path}: the labels have the shape {y.shape}, and not one for each example. If "
                "they are one-hot, save y.argmax(axis=1)."
            )
        for block in _stored.blocks(x):
            out.append("inputs", _numbers(x[block], block.start, path))
        for block in _stored.blocks(y):
            values, places = np.unique(y[block].reshape(-1), return_inverse=True)
            found = [codes.setdefault(_name(value, path), len(codes)) for value in values.tolist()]
            out.append("codes", np.array(found, np.int32)[places])
            if len(codes) > _stored.MOST_CLASSES:
                break
    _stored.number_classes(out, list(codes), out.take("codes"), parts[0][0])


def _is_one_hot(y: shoal.Array) -> bool:
    parts = (y[block] for block in _stored.blocks(y))
    return all((part.sum(1) == 1).all() and np.isin(part, (0, 1)).all() for part in parts)


def _numbers(rows: shoal.Array, first: int, path: Path) -> shoal.Array:
    if rows.dtype == np.uint8 and rows.ndim > 2:
        return rows
    with np.errstate(over="ignore"):
        rows = rows.astype(np.float32).reshape(len(rows), *(rows.shape[1:] or [1]))
    if len(bad := np.argwhere(~np.isfinite(rows))):
        raise shoal.DataError(
            f"{path}: input {first + bad[0][0]} holds NaN, infinity or a number too large for "
            "float32. Fill it in, or remove the example."
        )
    return rows


def _name(label: object, path: Path) -> str:
    if isinstance(label, bytes):
        return label.decode(errors="backslashreplace")
    if isinstance(label, float) and not label.is_integer():
        raise shoal.DataError(
            f"{path} has the label {label}. Labels are classes: whole numbers or text."
        )
    return str(int(label) if isinstance(label, float) else label)


def _store_sequences(
    out: shoal.Conversion, parts: list[tuple[Path, shoal.Array, shoal.Array]]
) -> None:
    """The tokens and the labels keep their numbers, and share one range."""
    classes = 0
    for path, x, y in parts:
        whole = x.dtype.kind in "iu" and y.dtype.kind in "iu" and x.shape == y.shape
        classes = max(classes, int(x.max()) + 1, int(y.max()) + 1) if whole else 0
        if not whole or x.min() < 0 or y.min() < -1 or classes > _stored.MOST_CLASSES:
            raise shoal.DataError(
                f"{path}: the tokens and labels of sequences must be integers of one shape, from 0 "
                f"to {_stored.MOST_CLASSES - 1:,}. The label -1 marks a position that has none."
            )
        for block in _stored.blocks(x):
            out.append("inputs", x[block].astype(np.int32))
            out.append("labels", y[block].astype(np.int32))
    out.notes["classes"] = classes
