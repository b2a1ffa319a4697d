"""Slows one emulated link in mid-run, and compares auto_topology with the fixed topology.

    shoal run -n 4 python -m benchmarks.adaptation [--steps N] [--topology NAME]

Prints a Markdown table. A step sleeps in place of computing, so that the cores do not limit it.
"""

import argparse
import sys
import time
from typing import Any

import numpy as np

import shoal

NETWORK = {"latency": "0.2ms", "bandwidth": "1Gbit"}
FAULTS = [{"bandwidth": "100Mbit"}, {"bandwidth": "20Mbit"}, {"latency": "15ms"}]
COMPUTE, BYTES = 0.01, 1_600_000
WITHIN, WINDOW = 20, 10  # the last WINDOW of the WITHIN steps after the fault are measured


def run(fault: dict[str, str], adaptive: bool, topology: str, steps: int) -> tuple[Any, Any]:
    """The seconds of each step, with the policy's own, and its actions."""
    shoal.set_topology(topology)
    links = [{"hosts": [0, 1], "after_step": steps, **fault}]
    network = shoal.emulate(None, seed=0, links=links, **NETWORK)
    assert network is not None
    policies = shoal.adapt(None, *["auto_topology"] * adaptive)
    policies.say = lambda action: None
    gradients, ends = np.zeros(BYTES // 4, np.float32), [time.perf_counter()]
    for step in range(steps + WITHIN):
        network.advance_to(step)
        policies.look(step)
        time.sleep(COMPUTE)
        shoal.all_reduce(gradients[:8], "max")  # as an update's vote on its gradients
        shoal.all_reduce(gradients, "mean", out=gradients)
        ends.append(time.perf_counter())
    return shoal.all_reduce(np.diff(ends), "mean"), policies.actions


def main(steps: int, topology: str) -> None:
    if shoal.size() < 4:
        sys.exit(__doc__)
    rows = []
    for fault in FAULTS:
        fixed, _ = run(fault, False, topology, steps)
        adapted, actions = run(fault, True, topology, steps)
        healthy = slice(steps // 2, steps)
        parts = adapted[healthy], fixed[-WINDOW:], adapted[-WINDOW:], adapted[steps:]
        shares = (f"{fixed[healthy].mean() / part.mean():.0%}" for part in parts)
        changes = [a.step - steps for a in actions if a.text.startswith("route")]
        rows.append(f"| {' | '.join([*fault.values(), *shares, str(changes)])} |")
    if shoal.rank() == 0:
        late = f"steps {WITHIN - WINDOW + 1}-{WITHIN}"
        print(f"Throughput, as a share of that of {topology} before the link is slowed:\n")
        print(
            f"| Slow link | auto_topology, before | Fixed, {late} | auto_topology, {late} "
            f"| auto_topology, steps 1-{WITHIN} | Reroutes, in steps after the fault |",
            "| --- | ---: | ---: | ---: | ---: | --- |",
            *rows,
            sep="\n",
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=61, help="before the link is slowed")
    parser.add_argument("--topology", default="auto")
    main(**vars(parser.parse_args()))
