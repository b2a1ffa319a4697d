"""Builds csrc without TensorFlow, and checks and times its GPU code.

Without a GPU, it compiles the CUDA code if nvcc is there, and runs the kernels' logic on the CPU.
It needs scikit-build-core, pybind11 and pytest, and on a GPU also PyTorch.
"""

import argparse
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

from scikit_build_core.build import build_wheel

ROOT = Path(__file__).resolve().parents[1]
BUILD = ROOT / "build/gpu"
SITE = BUILD / "site"
PROGRAMS = BUILD / "cmake/csrc/cuda/tests"
PYTEST = [sys.executable, "-m", "pytest", "-q", "-rs", "tests/gpu"]

failures: list[tuple[str | Path, ...]] = []


def run(*command: str | Path) -> None:
    print("\n$", *command, flush=True)
    if subprocess.run(command).returncode:
        failures.append(command)


def build(cuda: str) -> None:
    options = {"SHOAL_TENSORFLOW": "OFF", "SHOAL_TESTS": "ON", "SHOAL_NO_SPILLS": "ON"}
    options["SHOAL_CUDA"] = cuda
    settings = {f"cmake.define.{name}": value for name, value in options.items()}
    wheel = build_wheel(str(BUILD), {"build-dir": str(BUILD / "cmake"), **settings})
    shutil.rmtree(SITE, ignore_errors=True)
    with zipfile.ZipFile(BUILD / wheel) as archive:
        archive.extractall(SITE)
    os.environ["PYTHONPATH"] = os.pathsep.join(
        [str(SITE), *filter(None, [os.getenv("PYTHONPATH")])]
    )


def emulate() -> None:
    for program in ("emulated_kernel", "emulated_path", "mirrored_path", "nccl"):
        run(PROGRAMS / f"{program}_tests")


def test() -> None:
    run(PROGRAMS / "kernel_tests")
    run(*PYTEST)


def mirror() -> None:
    build("OFF")
    run(*PYTEST, "-k", "not nccl")


def sanitize() -> None:
    sanitizer = ["compute-sanitizer", "--error-exitcode=1"]
    for tool in ("memcheck", "racecheck", "synccheck"):
        run(*sanitizer, f"--tool={tool}", PROGRAMS / "kernel_tests")
    own_kernels = ["--target-processes=all", "--kernel-name=kns=shoal"]
    run(*sanitizer, *own_kernels, *PYTEST, "-k", "every_collective and ring-3")


def benchmark() -> None:
    run(PROGRAMS / "kernel_benchmark")
    for workers, case in ((1, "blend"), (2, "all_reduce"), (4, "all_reduce")):
        launcher = [sys.executable, "-m", "shoal", "run", "-n", str(workers)]
        run(*launcher, sys.executable, "-m", "benchmarks.gpu", case)


STEPS = {step.__name__: step for step in (emulate, test, benchmark, sanitize, mirror)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(STEPS), default=list(STEPS))
    chosen = parser.parse_args().only
    os.chdir(ROOT)
    build("AUTO")
    if chosen != ["emulate"] and not shutil.which("nvidia-smi"):
        print("There is no NVIDIA driver here, so only the emulated tests run.")
        chosen = ["emulate"]
    for name in sorted(chosen, key=list(STEPS).index):  # the last one builds anew
        STEPS[name]()
    for command in failures:
        print("FAILED:", *command)
    sys.exit(bool(failures))
