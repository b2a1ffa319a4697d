"""KungFu's functions that need no TensorFlow."""

import numpy as np

import shoal
from kungfu import interference, resizing

current_rank = shoal.rank
current_cluster_size = shoal.size
current_local_rank = shoal.local_rank
current_local_size = shoal.local_size
detached = resizing.detached
propose_new_size = resizing.propose_new_size
resize = resizing.resize
calc_stats = interference.calc_stats
check_interference = interference.check_interference
log_stats = interference.log_stats
print_strategy_stats = interference.print_strategy_stats


def run_barrier() -> None:
    """Wait now, even while a graph is being built."""
    shoal.all_reduce(np.zeros(0))


def all_reduce_int_max(x: int) -> int:
    return int(shoal.all_reduce(int(x), "max"))


def uid() -> int:
    """A number that no other worker of the job has."""
    return shoal.rank()
