"""KungFu's throughput statistics and its vote on them, which kungfu.python offers."""

import dataclasses

import shoal

_THRESHOLD = 0.8  # of the reference


@dataclasses.dataclass
class _Statistics:
    sent: int = 0  # and the seconds in collectives, when the window began
    seconds: float = 0
    throughput: float = 0  # bytes in a second, over the last window
    reference: float = 0
    logged: list[float] = dataclasses.field(default_factory=list)


_statistics = _Statistics()


def calc_stats() -> None:
    """Take this worker's throughput in collectives since the last call."""
    world, known = shoal.world(), _statistics
    sent, seconds = world.bytes_sent, world.seconds_transferring + world.seconds_waiting
    if sent > known.sent and seconds > known.seconds:
        known.throughput = (sent - known.sent) / (seconds - known.seconds)
    known.sent, known.seconds = sent, seconds


def check_interference() -> bool:
    """A collective: whether most workers are well below the first throughput that it saw."""
    known = _statistics
    known.reference = known.reference or known.throughput
    votes = shoal.all_reduce(int(known.throughput < _THRESHOLD * known.reference))
    return bool(votes > shoal.size() // 2)


def log_stats() -> None:
    """Keep the last throughput for `print_strategy_stats`."""
    _statistics.logged.append(_statistics.throughput)


def print_strategy_stats() -> None:
    for number, throughput in enumerate(_statistics.logged or [_statistics.throughput]):
        print(f"throughput {number}: {throughput / 2**20:.2f} MiB/s")
