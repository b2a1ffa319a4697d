import itertools
import os
import sys
import unicodedata
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
import pydantic
from PIL import Image, ImageOps
from tqdm import tqdm

import shoal

from . import _stored

_FORMATS = ["JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF"]
# With some that cannot be decoded, so that such pictures are not left out unnoticed.
_SUFFIXES = "jpg jpeg jpe jfif png bmp gif tif tiff webp ppm pgm pbm avif heic heif jxl svg dng"
_Picture = tuple[Path, str]  # and its class


class Images(_stored.Stored):
    """Your own pictures, in one folder for each class.

    `path` holds the classes' folders, or else `train` and one of `test`, `val`, `valid` and
    `validation`, which hold them. Each picture is turned upright, scaled, and cut to a square.
    """

    def __init__(
        self,
        path: Path,
        test_path: Path | None = None,
        size: Annotated[int, pydantic.Field(ge=1, le=4096)] = 32,
        channels: Literal[1, 3] = 3,
        skip_damaged: bool = False,
        test_fraction: _stored.Fraction = 0.1,
        split_seed: _stored.Seed = 0,
    ) -> None:
        self.size, self.channels, self.skip_damaged = size, channels, skip_damaged
        try:
            folders = _folders(path, test_path)
            splits = [_pictures(folder) for folder in folders]
        except OSError as error:
            raise shoal.DataError(
                f"Cannot list the folder {error.filename}: {error.strerror}."
            ) from None

        def convert(out: shoal.Conversion) -> None:
            names: dict[str, int] = {}
            counts = []
            for folder, pictures in zip(folders, splits, strict=True):
                codes = [names.setdefault(name, len(names)) for name in self._store(out, pictures)]
                if not codes:
                    raise shoal.DataError(f"No picture in {folder} can be decoded.")
                out.append("codes", np.array(codes, np.int32))
                counts.append(len(codes))
            _stored.number_classes(out, list(names), out.take("codes"), folders[0])
            if len(folders) == 1:
                _stored.hold_out(out, out.read("inputs"), test_fraction, split_seed, folders[0])
            else:
                _stored.split_given(out, counts[0], folders[1])

        options = {
            "folders": [folder.absolute() for folder in folders],
            "form": [size, channels, skip_damaged],
            "split": [test_fraction, split_seed],
        }
        sources = [file for pictures in splits for file, _ in pictures]
        converted = shoal.cached("images", sources, convert, options)
        self.use(converted)
        if (skipped := converted.notes.get("skipped")) and shoal.rank() == 0:
            print(f"Left out {len(skipped)} damaged, such as {skipped[0]}", file=sys.stderr)

    def _store(self, out: shoal.Conversion, pictures: list[_Picture]) -> Iterator[str]:
        """Yield the class of each picture that was stored."""
        step = min(256, max(16, _stored.BLOCK_BYTES // (self.size**2 * self.channels)))
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            decoded = itertools.chain.from_iterable(
                pool.map(self._decode, [file for file, _ in pictures[start : start + step]])
                for start in range(0, len(pictures), step)
            )
            shown = tqdm(pictures, "Converting", unit="picture", delay=3, mininterval=1)
            for (file, name), pixels in zip(shown, decoded, strict=True):
                if not isinstance(pixels, Exception):
                    out.append("inputs", pixels[None])
                    yield name
                elif self.skip_damaged:
                    out.notes.setdefault("skipped", []).append(str(file))
                else:
                    raise shoal.DataError(
                        f"{file} is damaged, or is not one of {', '.join(_FORMATS)} ({pixels}). "
                        "Replace it, or set dataset.skip_damaged=true."
                    )

    def _decode(self, file: Path) -> shoal.Array | Exception:
        try:
            with Image.open(file, formats=_FORMATS) as opened:
                opened.draft(None, (2 * self.size, 2 * self.size))  # a JPEG decodes faster so
                picture = _opaque(ImageOps.exif_transpose(opened))
                picture = picture.convert("L" if self.channels == 1 else "RGB")
        except Exception as error:  # the decoders raise all kinds
            return error
        square = ImageOps.fit(picture, (self.size, self.size))
        return np.asarray(square).reshape(self.size, self.size, self.channels)


def _opaque(picture: Image.Image) -> Image.Image:
    """In 8 bits, and on white where it is transparent."""
    if picture.mode.startswith("I"):  # Pillow would clip 16-bit grey at 255
        return Image.fromarray((np.asarray(picture).clip(0, 65535) >> 8).astype(np.uint8))
    if picture.mode == "F":
        raise ValueError("its pixels are floats, whose range is unknown")
    if picture.has_transparency_data:
        white = Image.new("RGBA", picture.size, "white")
        return Image.alpha_composite(white, picture.convert("RGBA"))
    return picture


def _folders(path: Path, test_path: Path | None) -> list[Path]:
    root = Path(path).expanduser()
    inside = {folder.name.lower(): folder for folder in _entries(root) if folder.is_dir()}
    tests = [inside[name] for name in ("test", "val", "valid", "validation") if name in inside]
    # A class may be called train too, as in Pascal VOC.
    train = inside.get("train")
    if train is None or not (tests or all(entry.is_dir() for entry in _entries(train))):
        train, tests = root, []
    if test_path is not None:
        tests = [Path(test_path).expanduser()]
    return _stored.distinct([train, *tests[:1]])


def _pictures(root: Path) -> list[_Picture]:
    found = [
        (file, unicodedata.normalize("NFC", folder.name))
        for folder in _entries(root)
        if folder.is_dir()
        for file in _walk(folder, {root.resolve()})
    ]
    if not found:
        raise shoal.DataError(
            f"{root} has no folders with pictures. Make one for each class, as in {root}/cat/1.jpg."
        )
    return found


def _walk(folder: Path, seen: set[Path]) -> Iterator[Path]:
    if (real := folder.resolve()) in seen:  # a link back
        return
    seen.add(real)
    for entry in _entries(folder):
        if entry.is_dir():
            yield from _walk(entry, seen)
        elif entry.suffix[1:].lower() in _SUFFIXES.split():
            yield entry


def _entries(folder: Path) -> list[Path]:
    """Without hidden ones, and what macOS and Synology leave behind."""
    hidden = (".", "__MACOSX", "@eaDir")
    return sorted(entry for entry in folder.iterdir() if not entry.name.startswith(hidden))
