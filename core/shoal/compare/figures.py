"""A comparison as figures for a paper: the metric against steps, seconds and bytes."""

import functools
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib.style
import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from shoal.compare.groups import Group
from shoal.compare.results import Comparison
from shoal.compare.runs import COST_NAMES, COSTS
from shoal.compare.table import marked_labels, printable
from shoal.data.dataset import Array

MOST_CURVES = 24
_COLUMN, _PAGE, _PLOT_HEIGHT = 3.3, 6.9, 2.15  # inches
_CHARACTERS_PER_INCH = 17
_AXES = {"step": "Steps", "seconds": "Seconds of training", "bytes_sent": "Bytes sent"}
# Okabe and Ito's colours, without yellow. Markers and dashes tell curves apart with no colour.
_COLOURS = ("#000000", "#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9")
_MARKERS = "os^DvPX*"
_MARKER_GAP = 0.16  # as a share of the diagonal of the plot
_DASHES = ((), (4, 1.5), (1, 1.2), (5, 1.2, 1, 1.2), (2.5, 1))
_STYLE: Any = {
    "font.size": 8,
    "legend.fontsize": 7.5,
    "xtick.labelsize": 7,
    "ytick.labelsize": 7,
    "axes.linewidth": 0.6,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "0.9",
    "grid.linewidth": 0.5,
    "pdf.fonttype": 42,  # publishers refuse Type 3 fonts
    "savefig.dpi": 300,
    "text.parse_math": False,  # a $ in a setting is a $
}


class _Curve(NamedTuple):
    label: str
    style: dict[str, Any]
    runs: Array  # by run, evaluation, and then the costs and the metric


def draw(comparison: Comparison, folder: Path) -> list[Path]:
    """One figure a column wide for each cost, and one a page wide with all three.

    Returns the PNG of the wide one, unless there was no curve to draw.
    """
    groups = [group for group in comparison.groups if _stack(group).size]
    if not groups:
        return []
    notes = []
    if len(groups) > MOST_CURVES:
        notes.append(f"The best {MOST_CURVES} of {len(groups)} groups.")
        scores = [-comparison.metric.sign * _stack(group)[:, -1, -1].mean() for group in groups]
        groups = [groups[place] for place in sorted(np.argsort(scores)[:MOST_CURVES])]
    if any(len(group.finished) > 1 for group in groups):
        notes.append("Lines: means over seeds. Bands: lowest to highest.")
    labels, footnotes = marked_labels(groups, printable)
    notes += footnotes
    curves = [_Curve(labels[i], _style(i), _stack(group)) for i, group in enumerate(groups)]

    key = comparison.metric.key
    layouts = {f"{key}-{COST_NAMES[cost]}": (cost,) for cost in COSTS} | {key: COSTS}
    with matplotlib.style.context(["default", _STYLE]):
        for name, costs in layouts.items():
            figure = _figure(comparison, curves, costs, notes)
            figure.savefig(folder / f"{name}.pdf", metadata={"CreationDate": None})
            figure.savefig(folder / f"{name}.png")
    return [folder / f"{key}.png"]


def _stack(group: Group) -> Array:
    """The finished runs' curves, at the steps that they all have."""
    curves = [run.curve for run in group.finished]
    if not curves:
        return np.empty(0)
    steps = functools.reduce(np.intersect1d, (curve[:, 0] for curve in curves))
    places = (np.intersect1d(curve[:, 0], steps, return_indices=True)[1] for curve in curves)
    return np.stack([curve[own] for curve, own in zip(curves, places, strict=True)])


def _style(place: int) -> dict[str, Any]:
    colour = _COLOURS[place % len(_COLOURS)]
    return {
        "color": colour,
        "dashes": _DASHES[place % len(_DASHES)],
        "linewidth": 1.1,
        "marker": _MARKERS[place % len(_MARKERS)],
        "markersize": 3.6,
        "markeredgewidth": 0.7,
        "markerfacecolor": "white" if (place + place // len(_MARKERS)) % 2 else colour,
    }


def _figure(
    comparison: Comparison, curves: Sequence[_Curve], costs: Sequence[str], notes: Sequence[str]
) -> Figure:
    width = _COLUMN if len(costs) == 1 else _PAGE
    figure = Figure((width, _PLOT_HEIGHT))
    panels = figure.subplots(1, len(costs), sharey=True, squeeze=False)[0]
    notes = list(notes)
    for axes, cost in zip(panels, costs, strict=True):
        notes += _plot(axes, comparison, curves, cost)
    panels[0].set_ylabel(comparison.metric.title)

    room = int(width * _CHARACTERS_PER_INCH)
    handles = [Line2D([], [], **curve.style) for curve in curves]
    labels = [textwrap.fill(curve.label, room - 12, max_lines=4) for curve in curves]
    if comparison.target is not None:
        target: Any = {"color": "0.55", "linewidth": 0.6, "zorder": 1}
        for axes in panels:
            axes.axhline(comparison.target, **target)
        handles.append(Line2D([], [], **target))
        labels.append(f"target, {comparison.metric.spell(comparison.target)}")

    # The figure grows downwards for its notes and legend, so the plots always have one size.
    below = 0.03
    if notes:
        text = "\n".join(textwrap.fill(note, int(room * 1.15), max_lines=4) for note in notes)
        inches = figure.dpi_scale_trans
        drawn = figure.text(0.05, below, text, color="0.3", size=6.5, va="bottom", transform=inches)
        below += drawn.get_window_extent().height / figure.dpi
    for columns in range(min(len(labels), 6), 0, -1):
        legend = figure.legend(
            handles,
            labels,
            ncols=columns,
            loc="lower center",
            bbox_to_anchor=(width / 2, below),
            bbox_transform=figure.dpi_scale_trans,
            borderaxespad=0.2,
            frameon=False,
            handlelength=3,
            columnspacing=1.2,
        )
        box = legend.get_window_extent()
        if box.width <= width * figure.dpi or columns == 1:
            break
        legend.remove()
    below += box.height / figure.dpi
    figure.set_figheight(_PLOT_HEIGHT + below)
    figure.tight_layout(pad=0.4, w_pad=1.2, rect=(0, below / figure.get_figheight(), 1, 1))
    figure.set_layout_engine(None)
    return figure


def _plot(axes: Axes, comparison: Comparison, curves: Sequence[_Curve], cost: str) -> list[str]:
    """Returns notes on what could not be drawn."""
    column = COSTS.index(cost)
    xs = [curve.runs[:, :, column].mean(0) for curve in curves]
    ends = [x[-1] for x in xs if x[-1] > 0]
    logarithmic = bool(ends and max(ends) > 8 * min(ends))
    for place, (curve, x) in enumerate(zip(curves, xs, strict=True)):
        shown = x > 0 if logarithmic else np.ones(len(x), bool)
        x, y = x[shown], curve.runs[:, shown, -1]
        # A few markers each, staggered so that curves which coincide can still be seen.
        many = np.isfinite(y.mean(0)).sum() > 6
        marked = (_MARKER_GAP * place / len(curves), _MARKER_GAP) if many else 1
        axes.plot(x, y.mean(0), markevery=marked, **curve.style)
        axes.fill_between(x, y.min(0), y.max(0), color=curve.style["color"], alpha=0.13, lw=0)

    axes.set_xlabel(_AXES[cost] + " (log scale)" * logarithmic)
    plain = ticker.StrMethodFormatter("{x:,.10g}")
    if logarithmic:
        axes.set_xscale("log")
        axes.xaxis.set_major_locator(ticker.LogLocator(numticks=5))
        axes.xaxis.set_minor_formatter(ticker.NullFormatter())
    else:
        axes.set_xlim(left=0)
        axes.xaxis.set_major_locator(ticker.MaxNLocator(4, steps=[1, 2, 5, 10]))
    axes.xaxis.set_major_formatter(ticker.EngFormatter("B") if cost == "bytes_sent" else plain)

    values = np.concatenate([curve.runs[:, :, -1].ravel() for curve in curves])
    values = values[np.isfinite(values)]
    if comparison.metric.is_accuracy:
        axes.yaxis.set_major_locator(ticker.MaxNLocator(6, steps=[1, 2, 5, 10]))
        axes.yaxis.set_major_formatter(lambda y, _: f"{100 * y:g}%" if y <= 1 + 1e-9 else "")
    elif len(values) and 0 < 30 * values.min() < values.max():
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter(plain)
    unseen = [c.label for c, x in zip(curves, xs, strict=True) if logarithmic and x[-1] <= 0]
    return [f"Sends nothing, so not on the bytes axis: {', '.join(unseen)}."] if unseen else []
