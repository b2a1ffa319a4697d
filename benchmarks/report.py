"""Tables of Shoal beside its peers."""

from collections.abc import Iterable, Sequence
from statistics import median

from benchmarks.timing import Samples, paired_ratio, table

SHOAL = "Shoal"
WORST = 5


def best_settings(samples: Samples) -> Samples:
    """Of the contenders that are named `peer/setting`, each peer's fastest."""
    best: Samples = {}
    for name in sorted(samples, key=lambda name: median(samples[name]), reverse=True):
        best[name.split("/")[0]] = samples[name]
    return {peer: best[peer] for peer in (name.split("/")[0] for name in samples)}


def lead(samples: Samples) -> float:
    """How many times as fast Shoal is as the fastest other contender."""
    return min(paired_ratio(s, samples[SHOAL]) for name, s in samples.items() if name != SHOAL)


def duration(seconds: float) -> str:
    value, unit = (seconds * 1e3, "ms") if abs(seconds) >= 1e-3 else (seconds * 1e6, "µs")
    return f"{value:,.0f} {unit}" if abs(value) >= 100 else f"{value:.1f} {unit}"


def size(nbytes: int) -> str:
    power = min(3, (len(str(nbytes)) - 1) // 3)
    return f"{nbytes / 1000**power:g} {('B', 'KB', 'MB', 'GB')[power]}"


class Report:
    def __init__(self) -> None:
        self._leads: list[tuple[float, str, str]] = []

    def compare(self, title: str, factor: str, rows: Iterable[tuple[str, Samples]]) -> list[float]:
        """Print each contender's time in each row, and return Shoal's leads."""
        cases = {label: best_settings(samples) for label, samples in rows}
        names = list({name: None for samples in cases.values() for name in samples})
        leads = {label: lead(samples) for label, samples in cases.items()}
        self._leads += [(ratio, title, label) for label, ratio in leads.items()]
        cells = [
            [label, *(_time(samples.get(name)) for name in names), f"{leads[label]:.2f}x"]
            for label, samples in cases.items()
        ]
        table(title, [factor, *names, "Lead"], cells)
        return list(leads.values())

    def finish(self) -> None:
        if self._leads:
            rows = [[*case, f"{ratio:.2f}x"] for ratio, *case in sorted(self._leads)[:WORST]]
            table("The smallest leads", ["Table", "Row", "Lead"], rows)


def _time(samples: Sequence[float] | None) -> str:
    return duration(median(samples)) if samples else ""
