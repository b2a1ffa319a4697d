"""Timing that holds up on a noisy machine."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence


def take_turns(
    contenders: Mapping[str, Callable[[], object]], turns: int, prepare: Callable[[str], object]
) -> dict[str, list[float]]:
    """Time each contender once per turn, after one turn of warming up."""
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(1 + turns):
        for name, run in contenders.items():
            prepare(name)
            start = time.perf_counter()
            run()
            samples[name].append(time.perf_counter() - start)
    return {name: times[1:] for name, times in samples.items()}


def paired_ratio(numerators: Sequence[float], denominators: Sequence[float]) -> float:
    """The median ratio between samples of the same turn."""
    return statistics.median(a / b for a, b in zip(numerators, denominators, strict=True))
