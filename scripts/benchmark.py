"""Times Shoal beside MPICH, Open MPI, MultiWorkerMirroredStrategy and Horovod.

Prints the tables of docs/performance.md. It needs two idle cores and 16 GB of memory, and on its
first run installs the peers from the package index.
"""

import argparse
import os
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from benchmarks import peers
from benchmarks.report import Report
from benchmarks.sections import algorithms, collectives, job, mesh, tensorflow

from shoal.launch.cores import usable_cpus

SECTIONS = {
    section.__name__: section
    for section in (
        *(collectives.sizes, collectives.kinds, collectives.types),
        *(collectives.workers, collectives.topologies),
        *(tensorflow.interfaces, tensorflow.steps),
        *(algorithms.algorithms, algorithms.loops, algorithms.updates, algorithms.memory),
        *(mesh.mesh, job.start, job.job),
    )
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(SECTIONS), default=list(SECTIONS))
    chosen, report = parser.parse_args().only, Report()
    os.sched_setaffinity(0, usable_cpus()[: peers.CORES])
    for name in chosen:
        start = time.monotonic()
        SECTIONS[name](report)
        print(f"\n({name}: {time.monotonic() - start:.0f} s)", file=sys.stderr)
    report.finish()
