"""A comparison as CSV files, for spreadsheets and scripts."""

import csv
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from shoal.compare.groups import spell
from shoal.compare.results import Comparison
from shoal.compare.runs import COST_NAMES

Row = dict[str, Any]


def write(comparison: Comparison, folder: Path) -> list[Path]:
    """Returns the files."""
    sheets = {folder / "groups.csv": _groups(comparison), folder / "runs.csv": _runs(comparison)}
    for path, rows in sheets.items():
        _write(path, list(rows))
    return list(sheets)


def _finals(comparison: Comparison) -> list[str]:
    return [comparison.metric.key, "steps", "seconds", "bytes_sent", *comparison.extra]


def _groups(comparison: Comparison) -> Iterator[Row]:
    keys = dict.fromkeys(key for group in comparison.groups for key in group.settings)
    for group in comparison.groups:
        row = {"group": group.label, **{key: group.settings.get(key) for key in keys}}
        row |= {"emulated": group.emulated, "runs": len(group.runs)}
        row["finished"] = len(group.finished)
        for key in _finals(comparison):
            row[key], row[f"{key}_margin"], _ = comparison.final(group, key) or (None, None, False)
        row |= {"target": comparison.target, "reached": comparison.reached(group)}
        for cost, name in COST_NAMES.items():
            mean, margin, at_least = comparison.to_target(group, cost) or (None, None, False)
            row[f"{name}_to_target"] = None if at_least else mean
            row[f"{name}_to_target_margin"] = margin
            row[f"{name}_to_target_at_least"] = mean if at_least else None
        yield row


def _runs(comparison: Comparison) -> Iterator[Row]:
    labels = {run.path: group.label for group in comparison.groups for run in group.runs}
    for run in comparison.runs:
        row: Row = {"folder": str(run.path), "group": labels.get(run.path)}
        row |= {"seed": run.settings.get("seed"), "emulated": run.emulated}
        row |= {"state": run.state, "reason": run.reason}
        row |= {key: run.summary.get(key) for key in _finals(comparison)}
        arrival = comparison.arrival(run)
        for place, name in enumerate(COST_NAMES.values()):
            row[f"{name}_to_target"] = None if arrival is None else float(arrival[place])
        yield row


def _write(path: Path, rows: Sequence[Row]) -> None:
    # The byte-order mark tells Excel that this is UTF-8.
    with path.open("w", newline="", encoding="utf-8-sig", errors="backslashreplace") as file:
        lines = [list(rows[0]), *(list(row.values()) for row in rows)] if rows else []
        csv.writer(file).writerows(map(_cell, line) for line in lines)


def _cell(value: Any) -> str:
    """An apostrophe keeps a spreadsheet from taking text for a formula, a number or a date."""
    if value is None:
        return ""
    text = spell(value)
    risky = isinstance(value, str) and text and not (text[0].isalpha() or text[0] == "/")
    return f"'{text}" if risky else text
