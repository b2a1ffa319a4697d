"""The CPU time of one worker's set_topology("auto") on 128 hosts of 8, and of its first
all-gather's plan.

python -m benchmarks.planning
"""

import time

import shoal
from shoal.native import native

HOSTS, WORKERS = 128, 8

if __name__ == "__main__":
    region = native.Region(size=HOSTS * WORKERS, cores=1, timeout=0)
    cluster = shoal.Cluster(tuple(rank // WORKERS for rank in range(HOSTS * WORKERS)))
    start = time.process_time()
    group = shoal.Group(native.Group(0, region, 0), shoal.create("topology", "auto"), cluster)
    print(f"{HOSTS} hosts x {WORKERS} workers: {time.process_time() - start:.2f} s")
    start = time.process_time()
    group.plan("all_gather", 0)
    print(f"the first all-gather: {time.process_time() - start:.2f} s")
