"""Times Shoal beside PyTorch on a GPU, and prints the tables. Run it under `shoal run`."""

import math
import statistics
import sys
from collections.abc import Callable, Mapping

import torch

import shoal
from benchmarks import shapes
from benchmarks.timing import paired_ratio, seconds_of, take_turns

CALLS = 5  # in a sample
RESNET_50 = list(map(math.prod, shapes.resnet50()))


def race(contenders: Mapping[str, Callable[[], object]]) -> dict[str, list[float]]:
    """Seconds for each call, from the first being made until the GPU has finished the last."""

    def sampler(call: Callable[[], object]) -> Callable[[], float]:
        def run() -> None:
            for _ in range(CALLS):
                call()
            torch.cuda.synchronize()

        def sample() -> float:
            shoal.barrier()
            return seconds_of(run) / CALLS

        return sample

    return take_turns({name: sampler(call) for name, call in contenders.items()}, 9)


def microseconds(samples: list[float]) -> str:
    return f"{statistics.median(samples) * 1e6:,.0f}"


def blend() -> None:
    xs, ys = ([torch.randn(n, device="cuda") for n in RESNET_50] for _ in "xy")
    pairs = list(zip(xs, ys, strict=True))
    samples = race(
        {
            "`shoal.blend`": lambda: shoal.blend(xs, ys, 0.9, 0.1),
            "`lerp_` on each tensor": lambda: [x.lerp_(y, 0.1) for x, y in pairs],
            "`torch._foreach_lerp_`": lambda: torch._foreach_lerp_(xs, ys, 0.1),
        }
    )
    print(f"| Blend of {len(xs)} tensors | Microseconds | Shoal's lead |\n|---|---|---|")
    for name, times in samples.items():
        lead = paired_ratio(times, samples["`shoal.blend`"])
        print(f"| {name} | {microseconds(times)} | {lead:.2f}x |")


def all_reduce() -> None:
    cases = {"4 KB": [1024], "4 MB": [1 << 20], "ResNet-50": RESNET_50, "1 GB": [1 << 28]}
    cases["ResNet-50, unaligned"] = [length + 1 for length in RESNET_50]
    lines = [f"| Mean on {shoal.size()} workers | On the GPU | Through the host | Lead |"]
    lines.append("|---|---|---|---|")
    for name, sizes in cases.items():
        direct, staged = _all_reduce(sizes).values()
        lead = paired_ratio(staged, direct)
        lines.append(f"| {name} | {microseconds(direct)} | {microseconds(staged)} | {lead:.1f}x |")
    if shoal.rank() == 0:
        print(*lines, sep="\n")


def _all_reduce(sizes: list[int]) -> dict[str, list[float]]:
    xs = [torch.randn(n, device="cuda") for n in sizes]
    pinned = [torch.empty(n, pin_memory=True) for n in sizes]
    arrays = [tensor.numpy() for tensor in pinned]

    def through_host() -> None:
        torch._foreach_copy_(pinned, xs, non_blocking=True)
        torch.cuda.synchronize()
        shoal.all_reduce(arrays, "mean", out=arrays)
        torch._foreach_copy_(xs, pinned, non_blocking=True)

    return race({"direct": lambda: shoal.all_reduce(xs, "mean", out=xs), "staged": through_host})


if __name__ == "__main__":
    torch.cuda.set_device(shoal.rank() % torch.cuda.device_count())
    {"blend": blend, "all_reduce": all_reduce}[sys.argv[1]]()
