"""Writes small files for each dataset plugin."""

import io
import struct
import tarfile

import numpy as np
from PIL import Image

CIFAR_FILES = [*(f"data_batch_{n}.bin" for n in range(1, 6)), "test_batch.bin"]


def pictures(count, shape, classes=2, seed=0):
    """All different, and brighter in a band that tells the class."""
    images = np.random.default_rng(seed).integers(120, size=(count, *shape), dtype=np.uint8)
    labels = np.arange(count) % classes
    for image, label in zip(images, labels, strict=True):
        image[label :: 2 * classes][: 1 + 3 * label] += 130
    return images, labels


def write_cifar(folder, images, labels, tests):
    """The archive, with the last examples in its test batch."""
    planes = [images[..., colour].reshape(len(images), -1) for colour in range(3)]
    records = np.column_stack([labels, *planes]).astype(np.uint8)
    path = folder / "cifar-10-binary.tar.gz"
    parts = [*np.array_split(records[:-tests], 5), records[-tests:]]
    with tarfile.open(path, "w:gz", compresslevel=1) as archive:
        for name, part in reversed(list(zip(CIFAR_FILES, parts, strict=True))):
            member = tarfile.TarInfo(f"cifar-10-batches-bin/{name}")
            member.size = part.size
            archive.addfile(member, io.BytesIO(part.tobytes()))
    return path


def write_images(folder, images, labels):
    for number, (image, label) in enumerate(zip(images, labels, strict=True)):
        (folder / f"kind {label}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / f"kind {label}" / f"{number}.png")
    return folder


def options(name, folder, count=112):
    """Those of a dataset with `count` different examples, of which a tenth are for testing."""
    images, labels = pictures(count, (32, 32, 3))
    path, tests = folder / "my data", round(count / 10)
    if name == "mnist_sample":
        return {}
    if name in ("mnist", "fashion_mnist"):
        path.mkdir()
        for prefix, part in (("train", slice(-tests)), ("t10k", slice(-tests, None))):
            for kind, array in (("images", images[part, ..., 0]), ("labels", labels[part])):
                head = struct.pack(f">{1 + array.ndim}I", 0x800 + array.ndim, *array.shape)
                file = path / f"{prefix}-{kind}-idx{array.ndim}-ubyte"
                file.write_bytes(head + array.astype(np.uint8).tobytes())
    elif name == "cifar10":
        path = write_cifar(folder, images, labels, tests)
    elif name == "images":
        write_images(path, images, labels)
    elif name == "npz":
        np.savez(path := folder / "data.npz", x=images, y=labels)
    elif name == "csv":
        rows = (f"{i},{image[0, 0, 0]},kind {labels[i]}\n" for i, image in enumerate(images))
        path.write_text("number,light,kind\n" + "".join(rows))
    elif name == "text":
        path.write_text("".join(f"line {i:<59}\n" for i in range(count)))
    return {"path": str(path)}


def everything(dataset, split):
    return dataset.examples(split, np.arange(dataset.length(split)))


def contents(dataset):
    return [array.tobytes() for split in ("train", "test") for array in everything(dataset, split)]
