"""Timing that holds up on a noisy machine."""

import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeVar

T = TypeVar("T")
Samples = dict[str, list[float]]  # for each contender, one in each turn


def seconds_of(run: Callable[[], object]) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def take_turns(contenders: Mapping[str, Callable[[], T]], turns: int) -> dict[str, list[T]]:
    """Take one sample from each contender per turn, after one turn of warming up."""
    rounds = [{name: sample() for name, sample in contenders.items()} for _ in range(1 + turns)]
    return {name: [samples[name] for samples in rounds[1:]] for name in contenders}


def paired_ratio(numerators: Sequence[float], denominators: Sequence[float]) -> float:
    """The median ratio between samples of the same turn."""
    return statistics.median(a / b for a, b in zip(numerators, denominators, strict=True))


def table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    print(f"\n{title}\n")
    for row in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(row)} |", flush=True)
