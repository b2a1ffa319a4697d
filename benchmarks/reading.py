"""Times reading each dataset beside a training step: python -m benchmarks.reading

One process reads shuffled batches of made-up files, from a warm cache. The step is that of a
built-in model that suits the data.
"""

import argparse
import itertools
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from PIL import Image

import shoal
from benchmarks.timing import paired_ratio, seconds_of, take_turns
from shoal.train import sharding

BATCH_SIZE = 32


def write_files(folder: Path, count: int) -> dict[str, tuple[Path, str]]:
    """Each dataset's path, and its model."""
    random = np.random.default_rng(0)
    pictures = random.integers(256, size=(count, 32, 32, 3), dtype=np.uint8)
    labels = np.arange(count) % 10
    np.savez(folder / "a.npz", x=pictures, y=labels)
    records = np.column_stack([labels, pictures.reshape(count, -1)]).astype(np.uint8)
    names = [*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"]
    for name, part in zip(names, np.array_split(records, 6), strict=True):
        part.tofile(folder / f"{name}.bin")
    for number, picture in enumerate(pictures):
        (place := folder / "images" / str(labels[number])).mkdir(parents=True, exist_ok=True)
        Image.fromarray(picture).save(place / f"{number}.jpg")
    table = np.column_stack([random.normal(size=(count, 50)), labels])
    header = ",".join([*(f"x{i}" for i in range(50)), "label"])
    np.savetxt(folder / "a.csv", table, "%.6g", ",", header=header, comments="")
    (folder / "a.txt").write_bytes(random.bytes(65 * count))
    return {
        "cifar10": (folder, "cnn"),
        "npz": (folder / "a.npz", "cnn"),
        "images": (folder / "images", "cnn"),
        "csv": (folder / "a.csv", "mlp"),
        "text": (folder / "a.txt", "transformer"),
    }


def batches(dataset: shoal.Dataset) -> Iterator[tuple[shoal.Array, shoal.Array]]:
    for epoch in itertools.count():
        order = sharding.epoch_order(dataset.length("train"), 0, epoch)
        yield from sharding.read(dataset, "train", sharding.shard(order, BATCH_SIZE, 0, 1))


def compare(name: str, path: Path, model_name: str, turns: int) -> list[str]:
    first, again = (seconds_of(lambda: shoal.create("dataset", name, path=path)) for _ in range(2))
    dataset = shoal.create("dataset", name, path=path)
    inputs, labels = map(tf.constant, next(batches(dataset)))
    model = shoal.create("model", model_name).build(tuple(inputs.shape[1:]), dataset.classes)
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    step: Any = tf.function(lambda: model.train_step((inputs, labels)))
    count: int = -(-dataset.length("train") // BATCH_SIZE)

    def read() -> float:
        return seconds_of(lambda: sum(1 for _ in itertools.islice(batches(dataset), count))) / count

    def train() -> float:
        return seconds_of(lambda: [step() for _ in range(10)]) / 10

    samples = take_turns({"read": read, "train": train}, turns)
    return [
        name,
        f"{first:.2f} s",
        f"{again:.3f} s",
        f"{median(samples['read']) * 1e6:,.0f} µs",
        f"{median(samples['train']) * 1e6:,.0f} µs on {model_name}",
        f"{paired_ratio(samples['read'], samples['train']):.1%}",
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--examples", type=int, default=20_000)
    parser.add_argument("--turns", type=int, default=7)
    arguments = parser.parse_args()
    header = ["Dataset", "Converting", "Opening", "Reading a batch", "Step", "Reading over step"]
    print(f"| {' | '.join(header)} |\n{'| --- ' * len(header)}|")
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["SHOAL_CACHE"] = str(Path(scratch, "cache"))
        for name, (path, model) in write_files(Path(scratch), arguments.examples).items():
            print(f"| {' | '.join(compare(name, path, model, arguments.turns))} |", flush=True)
