"""Draws a scan's report."""

import os
from typing import TYPE_CHECKING

import numpy as np

from torch_dedup.errors import SetupError
from torch_dedup.offline.report import NearReport, ScanReport

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_BLUE, _GREY = "#2b6cb0", "#666666"
_MOST_FILE_MARKS = 20


def check_plot(path: str | os.PathLike[str]) -> None:
    """Raises now what `plot` would raise after a long scan."""
    try:
        from matplotlib.backend_bases import FigureCanvasBase
    except ImportError as error:
        raise SetupError("A plot needs matplotlib: pip install matplotlib.") from error
    if os.path.splitext(path)[1][1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise SetupError(f"The plot's name must end in .png, .svg or .pdf, and is {path}.")
    if not os.path.isdir(folder := os.path.dirname(os.path.abspath(path))):
        raise SetupError(f"The plot's folder, {folder}, does not exist. Make it first.")


def plot(report: ScanReport, path: str | os.PathLike[str]) -> "Figure":
    """Saves the duplicate rate along the stream beside the spread of repeat counts, and any near-duplicates."""
    check_plot(path)
    from matplotlib.figure import Figure

    widths = (3, 2, 2) if report.near else (3, 2)
    figure = Figure(figsize=(2.2 * sum(widths), 4), dpi=120, layout="constrained")
    stream, spread, *near = figure.subplots(1, len(widths), width_ratios=widths, gridspec_kw={"wspace": 0.08})
    figure.suptitle(
        f"{report.records:,} records, {report.unique:,} distinct, "
        f"{report.duplicates:,} duplicates ({report.duplicate_rate:.1%})"
        + (f", {report.near.duplicates:,} near-duplicates" if report.near else ""),
        fontweight="bold",
    )
    if report.records:
        _draw_stream(stream, report)
        _draw_spread(spread, report)
    if report.near:
        _draw_thresholds(near[0], report.near)
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path)
    return figure


def _draw_stream(axes: "Axes", report: ScanReport) -> None:
    from matplotlib.ticker import EngFormatter, MaxNLocator, PercentFormatter

    records, duplicates = np.array([(part.records, part.duplicates) for part in report.stream]).T
    edges = np.cumsum([0, *records])
    label = f"in each {records[0]:,} records" if records[0] > 1 else "each record"
    axes.stairs(duplicates / records, edges, fill=True, color=_BLUE, alpha=0.35, label=label)
    axes.plot(edges[1:], np.cumsum(duplicates) / edges[1:], color=_BLUE, linewidth=2, label="so far")
    if 1 < len(report.files) <= _MOST_FILE_MARKS:
        starts = np.cumsum([file.records for file in report.files[:-1]])
        height = axes.get_xaxis_transform()
        axes.vlines(starts, 0, 1, transform=height, color=_GREY, linestyle=":", label="next file")
    axes.set(xlabel="records read", ylabel="duplicates", xlim=(0, report.records))
    axes.set_ylim(0, min(1, 1.1 * (duplicates / records).max()) or 1)
    axes.set_title("Duplicate rate along the stream", loc="left")
    axes.xaxis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10], integer=True))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.16), ncols=3, frameon=False)


def _draw_spread(axes: "Axes", report: ScanReport) -> None:
    from matplotlib.ticker import EngFormatter, NullLocator

    bands = [(1, 1), (2, 2), (3, 4), (5, 9)]
    while bands[-1][1] < max(report.repeat_counts):
        bands.append((bands[-1][1] + 1, bands[-1][1] * 10 + 9))
    sizes = [sum(n for count, n in report.repeat_counts.items() if low <= count <= high) for low, high in bands]
    names = [f"{low:,}" if low == high else f"{low:,}\N{EN DASH}{high:,}" for low, high in bands]
    bars = axes.barh(names, sizes, color=_BLUE, log=True)
    axes.bar_label(bars, [f"{size:,}" if size else "" for size in sizes], padding=3)
    axes.set(xlabel="distinct records (log scale)", ylabel="times seen", xlim=(0.7, 4 * max(sizes) ** 1.1))
    axes.set_title("Spread of repeat counts", loc="left")
    axes.invert_yaxis()
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.xaxis.set_minor_locator(NullLocator())


def _draw_thresholds(axes: "Axes", near: NearReport) -> None:
    from matplotlib.ticker import MaxNLocator

    thresholds, counts = zip(*near.by_threshold.items(), strict=True)
    axes.plot(thresholds, counts, color=_BLUE, linewidth=2, marker="o", clip_on=False)
    axes.axvline(near.threshold, color=_GREY, linestyle=":")
    axes.set(
        xlabel="threshold", ylabel=f"dropped of the first {near.compared:,} distinct", ylim=(0, 1.1 * max(*counts, 1))
    )
    axes.set_title("Near-duplicates by threshold", loc="left")
    axes.yaxis.set_major_locator(MaxNLocator("auto", integer=True))
