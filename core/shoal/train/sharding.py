"""Decides which worker gets which example, and reads ahead."""

from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from shoal.data.dataset import NO_LABEL, Array, Dataset, Split
from shoal.errors import DataError

_BLOCK_BYTES = 4 << 20  # read at once: handing over a block costs far more than slicing a batch


def epoch_order(length: int, seed: int, epoch: int) -> Array:
    """The same on every worker, whatever their number."""
    return np.random.default_rng([seed, epoch]).permutation(length)


def shard(order: Array, global_batch_size: int, rank: int, size: int) -> Iterator[Array]:
    """This rank's part of each global batch. Parts differ by at most one, and may be empty."""
    for start in range(0, len(order), global_batch_size):
        yield order[start : start + global_batch_size][rank::size]


def examples(dataset: Dataset, split: Split, indices: Array) -> tuple[Array, Array]:
    """Checked examples: a label out of range would silently add nothing to the loss."""
    inputs, labels = map(np.asarray, dataset.examples(split, indices))
    name = type(dataset).__name__
    shape = (len(indices), *dataset.label_shape)
    if len(inputs) != len(indices) or labels.shape not in (shape, (*shape, 1)):
        raise DataError(
            f"Asked for {len(indices)} examples, {name} gave inputs of shape {inputs.shape} and "
            f"labels of shape {labels.shape}. Give one input and one class number for each, "
            "or set label_shape if there is one for each position of a sequence."
        )
    allowed = np.arange(NO_LABEL if dataset.label_shape else 0, dataset.classes)
    if len(wrong := labels[~np.isin(labels, allowed)]):
        raise DataError(
            f"{name} has the {split} label {wrong[0]}, but its classes are "
            f"0 to {dataset.classes - 1}."
        )
    return inputs, labels.reshape(shape).astype(np.int32)


def read(dataset: Dataset, split: Split, batches: Iterable[Array]) -> Iterator[tuple[Array, Array]]:
    """The examples of each batch of indices. A thread reads the next block of batches."""
    inputs, labels = examples(dataset, split, np.arange(1))
    nothing = inputs[:0], labels[:0]

    def load(block: list[Array]) -> list[tuple[Array, Array]]:
        indices = np.concatenate(block)
        x, y = examples(dataset, split, indices) if len(indices) else nothing
        cuts = np.cumsum([len(batch) for batch in block[:-1]], dtype=int)
        return list(zip(np.split(x, cuts), np.split(y, cuts), strict=True))

    ahead: deque[Future[list[tuple[Array, Array]]]] = deque()
    with ThreadPoolExecutor(1) as reader:
        for block in _blocks(batches, _BLOCK_BYTES // max(1, inputs.nbytes)):
            ahead.append(reader.submit(load, block))
            if len(ahead) > 1:
                yield from ahead.popleft().result()
        while ahead:
            yield from ahead.popleft().result()


def _blocks(batches: Iterable[Array], least: int) -> Iterator[list[Array]]:
    block: list[Array] = []
    held = 0
    for batch in batches:
        block.append(batch)
        held += max(1, len(batch))
        if held >= least:
            yield block
            block, held = [], 0
    if block:
        yield block
