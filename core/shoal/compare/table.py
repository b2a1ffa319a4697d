"""A comparison as a table to read, in plain text or Markdown."""

import math
import re
from collections.abc import Callable

from shoal.compare.groups import Group, spell
from shoal.compare.results import Comparison, Estimate, Metric
from shoal.compare.runs import Run

_NOTHING = "-"


def render(comparison: Comparison, markdown: bool) -> str:
    quote = _code if markdown else printable
    columns = _columns(comparison)
    labels, footnotes = marked_labels(comparison.groups, quote)
    rows = [["Settings", *columns], *map(list, zip(labels, *columns.values(), strict=True))]
    if markdown:
        rows.insert(1, ["---", *["---:"] * len(columns)])
        lines = ["| " + " | ".join(cell.replace("|", r"\|") for cell in row) + " |" for row in rows]
    else:
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = [
            "  ".join([label.ljust(widths[0]), *map(str.rjust, cells, widths[1:])])
            for label, *cells in rows
        ]
    notes = _notes(comparison) + footnotes
    notes += [
        f"Left out: {quote(str(run.path))}, {quote(_fate(run))}"
        for run in comparison.runs
        if not run.finished
    ]
    return "\n".join([*lines, "", *(f"- {note}" if markdown else note for note in notes)])


def marked_labels(groups: list[Group], quote: Callable[[str], str]) -> tuple[list[str], list[str]]:
    """The groups' labels, and the footnotes that say which ran on an emulated network."""
    texts = list(dict.fromkeys(group.emulated for group in groups if group.emulated))
    if texts and all(group.emulated == texts[0] for group in groups):
        return [quote(group.label) for group in groups], [f"Emulated: {quote(texts[0])}"]
    marks = {text: f"[{number}]" for number, text in enumerate(texts, 1)}
    labels = [f"{quote(g.label)} {marks.get(g.emulated or '', '')}".rstrip() for g in groups]
    return labels, [f"{mark} Emulated: {quote(text)}" for text, mark in marks.items()]


def printable(text: str) -> str:
    """On one line, with nothing that a terminal would obey."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in " ".join(text.split()))


def _code(text: str) -> str:
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    space = " " * (len(fence) > 1)
    return f"{fence}{space}{printable(text)}{space}{fence}"


def _columns(comparison: Comparison) -> dict[str, list[str]]:
    groups, metric = comparison.groups, comparison.metric

    def final(key: str, scale: float = 1) -> list[str]:
        accuracy = Metric(key).is_accuracy
        return [_cell(comparison.final(group, key), scale, accuracy) for group in groups]

    def to_target(cost: str, scale: float = 1) -> list[str]:
        return [_cell(comparison.to_target(group, cost), scale) for group in groups]

    columns = {
        "Runs": [_share(len(group.finished), len(group.runs)) for group in groups],
        metric.title: final(metric.key),
        "Seconds": final("seconds"),
        "MB sent": final("bytes_sent", 1e-6),
        **{key: final(key) for key in comparison.extra},
    }
    if comparison.target is not None:
        target = metric.spell(comparison.target)
        columns[f"Reach {target}"] = [
            f"{comparison.reached(group)} of {len(group.finished)}" if group.finished else _NOTHING
            for group in groups
        ]
        columns[f"Seconds to {target}"] = to_target("seconds")
        columns[f"MB to {target}"] = to_target("bytes_sent", 1e-6)
    return columns


def _share(part: int, whole: int) -> str:
    return str(whole) if part == whole else f"{part} of {whole}"


def _cell(estimate: Estimate | None, scale: float, percent: bool = False) -> str:
    if estimate is None:
        return _NOTHING
    if not math.isfinite(estimate.mean):
        return "not finite"
    scale, unit = (100, "%") if percent else (scale, "")
    mean = estimate.mean * scale
    digits = 2 if percent else max(0, 2 - math.floor(math.log10(abs(mean)))) if mean else 0
    text = f"{'> ' * estimate.at_least}{mean:,.{digits}f}{unit}"
    exact = estimate.margin is None or estimate.margin <= 1e-12 * abs(estimate.mean)
    return text if exact else f"{text} ± {(estimate.margin or 0) * scale:,.{digits}f}"


def _notes(comparison: Comparison) -> list[str]:
    notes = []
    seeds = [[spell(run.settings.get("seed")) for run in g.finished] for g in comparison.groups]
    if any(len(set(own)) > 1 for own in seeds):
        notes.append("Means over seeds, ± their 95% confidence intervals.")
    if any(len(set(own)) < len(own) for own in seeds):
        notes.append("Runs that repeat a seed are averaged, and count as one.")
    costs = (comparison.to_target(group, "seconds") for group in comparison.groups)
    if any(cost and cost.at_least for cost in costs):
        notes.append("A cost after > is a lower bound: some runs ended short of the target.")
    return notes


def _fate(run: Run) -> str:
    progress = f" after step {run.curve[-1, 0]:,.0f}" if len(run.curve) else ""
    return f"{run.state}{progress}" + (f": {run.reason}" if run.reason else "")
