"""Times transfers on emulated links, beside what the links' latency and bandwidth give.

    shoal run -n 2 python -m benchmarks.emulation [--turns N]

Prints a Markdown table. It needs two idle cores.
"""

import argparse
import sys
import time
from statistics import median

import numpy as np

import shoal
from shoal.comm.conditions import bytes_per_second, seconds

# Latency, bandwidth, and sizes in bytes. The last link holds 62 MB, far more than an outbox.
LINKS = [
    ("0.1ms", "10Gbit", [4, 10**5, 10**6, 10**8]),
    ("1ms", "1Gbit", [4, 10**5, 10**6, 10**7]),
    ("20ms", "100Mbit", [4, 10**5, 10**6, 10**7]),
    ("50ms", "10Gbit", [4, 10**6, 10**7, 10**8]),
]


def measure(nbytes: int, repeats: int) -> float:
    """Between two hosts, auto's all-reduce is one transfer of the data in each direction."""
    data = np.zeros(nbytes // 4, np.float32)
    shoal.all_reduce(data, out=data)
    start = time.monotonic()
    for _ in range(repeats):
        shoal.all_reduce(data, out=data)
    last_start, last_end = shoal.all_reduce(np.array([start, time.monotonic()]), "max")
    return float(last_end - last_start) / repeats


def main(turns: int) -> None:
    if shoal.size() != 2:
        sys.exit(__doc__)
    rows, worst = [], 0.0
    for latency, bandwidth, sizes in LINKS:
        shoal.emulate(latency=latency, bandwidth=bandwidth)
        for nbytes in sizes:
            stated = seconds(latency) + nbytes / bytes_per_second(bandwidth)
            taken = median(measure(nbytes, 1 + int(0.05 / stated)) for _ in range(turns))
            worst = max(worst, abs(taken / stated - 1))
            times = f"{stated * 1e3:.3f} | {taken * 1e3:.3f} | {taken / stated:.3f}x"
            rows.append(f"| {latency} | {bandwidth} | {nbytes:,} | {times} |")
    if shoal.rank() == 0:
        header = "| Latency | Bandwidth | Bytes | Stated, ms | Measured, ms | Ratio |"
        print(header, "| --- | --- | ---: | ---: | ---: | ---: |", *rows, sep="\n")
        print(f"The largest error is {worst:.1%}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=5)
    main(parser.parse_args().turns)
