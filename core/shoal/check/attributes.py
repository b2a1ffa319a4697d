"""Looks for state that an algorithm keeps in plain attributes, to explain a failed check."""

import numbers
import re
import tokenize
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from shoal.sync.algorithm import Algorithm


def snapshot(algorithm: Algorithm, prefix: str = "self") -> dict[str, list[bytes]]:
    """The numbers that each attribute holds, with those of the algorithms inside this one."""
    found: dict[str, list[bytes]] = {}
    for name, value in vars(algorithm).items():
        if isinstance(value, Algorithm):
            found |= snapshot(value, f"{prefix}.{name}")
        elif name != "worker":
            found[f"{prefix}.{name}"] = list(_numbers(value))
    return found


def differing(one: Mapping[str, list[bytes]], other: Mapping[str, list[bytes]]) -> list[str]:
    return sorted(name for name in {*one, *other} if one.get(name, []) != other.get(name, []))


def where(attribute: str, file: Path) -> str:
    """The attribute, with the first line of the file that assigns it."""
    assignment = re.compile(rf"^\s*(self\.)?{attribute.rpartition('.')[2]}\b[^=(]*=")
    with tokenize.open(file) as lines:
        number = next((n for n, line in enumerate(lines, 1) if assignment.search(line)), None)
    return f"{attribute} ({file}{f', line {number}' if number else ''})"


def _numbers(value: Any) -> Iterator[bytes]:
    for leaf in tf.nest.flatten(value):
        if isinstance(leaf, numbers.Number | np.ndarray | tf.Tensor | tf.Variable | keras.Variable):
            yield np.asarray(leaf).tobytes()
        elif isinstance(leaf, tf.Module | keras.optimizers.Optimizer):
            yield from _numbers(list(leaf.variables))
        elif isinstance(leaf, tf.random.Generator):
            yield from _numbers(leaf.state)
        elif isinstance(leaf, np.random.Generator):
            yield repr(leaf.bit_generator.state).encode()
