"""Builds csrc without Python or TensorFlow, and runs its tests under the sanitizers."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import shoal
from shoal import plugins
from shoal.comm.lowering import lower
from shoal.comm.routing import prove_gossip, prove_routes
from shoal.comm.schedule import all_gather_schedule, broadcast_schedule
from support.commands import ROOT, succeed

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

CMAKE = Path(sys.executable).with_name("cmake")
CODES = {"raw": 0, "partial": 1, "result": 2, "peer": 0, "input": 1, "output": 2, "scratch": 3}


def numbers(value):
    """As native_tests.cpp reads them: fields in order, and a list after its length."""
    if isinstance(value, str):
        return [CODES[value]]
    if isinstance(value, float):
        return [value]
    if isinstance(value, int):
        return [int(value)]
    parts = value if isinstance(value, list | tuple) else vars(value).values()
    length = [len(value)] if isinstance(value, list) else []
    return length + [number for part in parts for number in numbers(part)]


def topologies(sizes):
    def plans(all_reduce, rank):
        derived = (
            all_gather_schedule(all_reduce),
            broadcast_schedule(all_reduce, all_reduce.size - 1),
        )
        return [lower(schedule, rank) for schedule in (all_reduce, *derived)]

    def of_rank(routes, gossip, rank):
        mixes = [gossip.plans(rank, push) for push in (False, True)]
        return [(least, *plans(s, rank)) for least, s in routes.items()], *mixes

    found = []
    for name in plugins.names("topology"):
        topology = shoal.create("topology", name)
        for size in sizes:
            proved = prove_routes(topology, size), prove_gossip(topology, size)
            case = (size, *(of_rank(*proved, rank) for rank in range(size)))
            found += [case] * (case not in found)  # many topologies are alike on one host
    return found


def build_and_run(folder, options, runner, sizes):
    settings = [
        "-DSHOAL_PYTHON=OFF",
        "-DSHOAL_TESTS=ON",
        "-DCMAKE_COMPILE_WARNING_AS_ERROR=ON",
        "-DSHOAL_CUDA=OFF",
        *options,
    ]
    ninja = f"-DCMAKE_MAKE_PROGRAM={CMAKE.with_name('ninja')}"
    succeed(CMAKE, "-S", ROOT, "-B", folder, "-G", "Ninja", ninja, *settings)
    succeed(CMAKE, "--build", folder, timeout=600)
    cases = topologies(sizes)
    result = subprocess.run(
        [*runner, folder / "csrc/tests/native_tests"],
        input=" ".join(map(str, numbers(cases))),
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout == f"{len(cases)} topologies passed\n"


@pytest.mark.parametrize("sanitizers", ["address,undefined", "thread"])
def test_the_native_tests_are_clean(tmp_path, sanitizers):
    # Older sanitizer run-times cannot start under the address randomisation of newer kernels.
    runner = ["setarch", "--addr-no-randomize"]
    options = [f"-DSHOAL_SANITIZE={sanitizers}", "-DCMAKE_CXX_FLAGS=-O1"]
    build_and_run(tmp_path, options, runner, sizes=[1, 2, 3, 5, 8])


def test_the_portable_build_runs_on_arm(tmp_path):
    if not (shutil.which("aarch64-linux-gnu-g++") and shutil.which("qemu-aarch64")):
        pytest.skip("needs Debian's g++-aarch64-linux-gnu and qemu-user")
    options = [
        "-DCMAKE_SYSTEM_NAME=Linux",
        "-DCMAKE_SYSTEM_PROCESSOR=aarch64",
        "-DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++",
        "-DCMAKE_BUILD_TYPE=Release",
    ]
    build_and_run(tmp_path, options, ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu"], sizes=[1, 3])
