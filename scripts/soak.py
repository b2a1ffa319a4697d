"""Kills and freezes the workers of one training run at random, and checks that it ends as if not.

It leaves the runs in FOLDER/whole and FOLDER/broken. Further arguments go to `shoal train`.
"""

import argparse
import contextlib
import json
import os
import random
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import psutil

STEPS_FOR_EACH_FAULT = 40
PATIENCE = 200  # seconds for the job to make any progress
MARK = "SOAK_TEST_OF"


def marked(**variables: str) -> list[psutil.Process]:
    """The processes that the broken run has started, orphans too, with these variables."""
    wanted = {MARK: str(os.getpid()), **variables}.items()
    processes = psutil.process_iter(["environ"])
    return [p for p in processes if wanted <= (p.info["environ"] or {}).items()]


def last_step(folder: Path) -> int:
    with contextlib.suppress(FileNotFoundError, IndexError):
        return int(json.loads((folder / "metrics.jsonl").read_text().split("\n")[-2])["step"])
    return 0


def wait_for(condition: Callable[[], object], job: subprocess.Popen[bytes]) -> None:
    deadline = time.monotonic() + PATIENCE
    while not condition():
        if job.poll() is not None or time.monotonic() > deadline:
            sys.exit(f"The job has {'stalled' if job.poll() is None else 'ended too soon'}.")
        time.sleep(0.02)


def strike(job: subprocess.Popen[bytes], folder: Path, number: int, dice: random.Random) -> None:
    """One fault in five comes while the workers start, and the others in training or saving."""
    attempt = {"SHOAL_RESTART_COUNT": str(number), "SHOAL_RANK": str(dice.randrange(2))}
    fault, starting = dice.choice([signal.SIGKILL, signal.SIGSTOP]), dice.random() < 0.2
    wait_for(lambda: marked(**attempt), job)
    if not starting:
        step = STEPS_FOR_EACH_FAULT * number + dice.randrange(10, 30)
        wait_for(lambda: last_step(folder) >= step, job)
    time.sleep(dice.random() * (1 if starting else 0.05))
    print(f"{fault.name} to rank {attempt['SHOAL_RANK']} at step {last_step(folder)}", flush=True)
    marked(**attempt)[0].send_signal(fault)


def soak(folder: Path, faults: int, seed: int, overrides: Sequence[str]) -> None:
    steps = STEPS_FOR_EACH_FAULT * (faults + 1)
    train = [sys.executable, "-m", "shoal", "train", "model=convnet", f"train.steps={steps}"]
    train += ["checkpoint.every=7", "wandb.mode=offline", *overrides]
    whole, broken = folder / "whole", folder / "broken"
    subprocess.run([*train, f"hydra.run.dir='{whole}'"], check=True)
    shared = set(Path("/dev/shm").iterdir())
    variables = {**os.environ, MARK: str(os.getpid()), "SHOAL_HOST_TIMEOUT": "1"}
    job = subprocess.Popen(
        [*train, f"hydra.run.dir='{broken}'", f"restarts={faults}"], env=variables
    )
    try:
        dice = random.Random(seed)
        for number in range(faults):
            strike(job, broken, number, dice)
        if job.wait(PATIENCE):
            sys.exit(f"The job has failed with status {job.returncode}.")
    finally:
        job.kill()
    hashes = {
        json.loads((r / "summary.json").read_text())["weights_sha256"] for r in (whole, broken)
    }
    if len(hashes) != 1:
        sys.exit(f"The weights differ: {hashes}")
    if left := [*marked(), *(set(Path("/dev/shm").iterdir()) - shared)]:
        sys.exit(f"Left behind: {left}")
    print(f"After {faults} faults the weights are the same, and nothing is left behind.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--faults", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    options, overrides = parser.parse_known_args()
    soak(options.folder, options.faults, options.seed, overrides)
