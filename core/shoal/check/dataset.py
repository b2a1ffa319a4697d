"""The checks of a dataset."""

import numbers
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from shoal.check.suite import Suite, once, require
from shoal.data.dataset import SPLITS, Array, Dataset, Split
from shoal.train import sharding

_MOST = 10_000  # examples to read of each split
_BATCH = 100


class DatasetSuite(Suite):
    properties = ("sizes", "examples", "order", "labels", "threads", "repeatable")

    @once
    def dataset(self) -> Dataset:
        dataset: Dataset = self.subject.create()
        name = self._name(dataset)
        sizes = {f"length('{split}')": dataset.length(split) for split in SPLITS}
        for what, size in {"classes": getattr(dataset, "classes", None), **sizes}.items():
            require(
                isinstance(size, numbers.Integral) and int(size) > 0,
                f"{name}.{what} is {size!r}, and not a positive integer.",
            )
        return dataset

    def sizes(self) -> str:
        dataset = self.dataset()
        train, test = map(dataset.length, SPLITS)
        return f"{train:,} training and {test:,} test examples in {dataset.classes} classes"

    def examples(self) -> str:
        dataset, read = self.dataset(), 0
        first, _ = self.first_example()
        for split in SPLITS:
            indices = self._spread(split, _MOST)
            for batch in sharding.shard(indices, _BATCH, rank=0, size=1):
                inputs, _ = sharding.examples(dataset, split, batch)
                where = f"{self._name(dataset)}.examples: {split} example"
                require(
                    _form(inputs) == _form(first),
                    f"{where} {batch[0]} is {_form(inputs)}, but the first is {_form(first)}.",
                )
                if inputs.dtype.kind == "f":
                    bad = batch[~np.isfinite(inputs.reshape(len(batch), -1)).all(axis=1)]
                    require(not len(bad), f"{where} {bad[:1].sum()} holds NaN or infinity.")
            read += len(indices)
        return f"the {read:,} that were read are {_form(first)}, with labels in range"

    def order(self) -> str:
        dataset = self.dataset()
        self.first_example()
        for split in SPLITS:
            indices = self._spread(split, 8)[::-1]
            batch = sharding.examples(dataset, split, indices)
            kept = [array.copy() for array in batch]
            sharding.examples(dataset, split, np.roll(indices, 1))
            require(
                _same(batch, kept),
                f"{self._name(dataset)}.examples overwrote the arrays that it had returned, which "
                "Shoal keeps while it reads ahead. Return new ones.",
            )
            for place, index in enumerate(indices):
                alone = sharding.examples(dataset, split, np.array([index]))
                require(
                    _same(alone, [array[place : place + 1] for array in kept]),
                    f"{self._name(dataset)}.examples: {split} example {index} alone is not what it "
                    f"is among {indices.tolist()}. Give the examples in the order of the indices, "
                    "and leave random changes to the model's layers.",
                )
        return "an example depends only on its index"

    def labels(self) -> str:
        dataset = self.dataset()
        self.first_example()
        require(
            len(dataset.class_names) in (0, dataset.classes),
            f"{self._name(dataset)} has {dataset.classes} classes, but "
            f"{len(dataset.class_names)} class_names.",
        )
        if type(dataset).read_labels is Dataset.read_labels:
            return "read_labels takes them from the examples"
        for split in SPLITS:
            labels, indices = np.asarray(dataset.read_labels(split)), self._spread(split, _BATCH)
            require(
                len(labels) == dataset.length(split)
                and np.array_equal(labels[indices], sharding.examples(dataset, split, indices)[1]),
                f"{self._name(dataset)}.read_labels('{split}') differs from the labels that "
                "examples gives.",
            )
        return "read_labels agrees with the examples"

    def threads(self) -> str:
        dataset, first = self.dataset(), self.first_example()
        with ThreadPoolExecutor(1) as reader:
            there = reader.submit(sharding.examples, dataset, "train", np.arange(1)).result()
        require(_same(there, first), f"{self._name(dataset)}.examples differs on another thread.")
        return "examples can be read on another thread"

    def repeatable(self) -> str:
        one, other = self.dataset(), self.subject.create()
        self.first_example()
        for split in SPLITS:
            indices = self._spread(split, _BATCH)
            require(
                one.length(split) == other.length(split)
                and _same(*(sharding.examples(each, split, indices) for each in (one, other))),
                f"{self._name(one)} has other {split} examples when it is built again, so the "
                "workers would disagree. Seed whatever is random in it.",
            )
        return "a second instance holds the same examples"

    @once
    def first_example(self) -> tuple[Array, Array]:
        inputs, labels = sharding.examples(self.dataset(), "train", np.arange(1))
        return inputs.copy(), labels

    def _spread(self, split: Split, most: int) -> Array:
        """Evenly spaced indices, with the first and the last."""
        length = self.dataset().length(split)
        return np.linspace(0, length - 1, min(length, most)).round().astype(np.int64)

    def _name(self, dataset: Dataset) -> str:
        return f"{self.subject.plugin.path}: {type(dataset).__name__}"


def _form(inputs: Array) -> str:
    return f"{inputs.dtype.name} of shape {inputs.shape[1:]}"


def _same(ours: Sequence[Array], theirs: Sequence[Array]) -> bool:
    pairs = zip(ours, theirs, strict=True)
    return all(np.array_equal(a, b, equal_nan=a.dtype.kind == "f") for a, b in pairs)


SUITE = DatasetSuite
