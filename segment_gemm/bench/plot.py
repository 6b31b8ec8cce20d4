"""Draws the speed-up over the peers on each workload."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure

from segment_gemm.bench.report import FLASHINFER, Row


def check_format(path: Path) -> None:
    formats = sorted(FigureCanvasBase.get_supported_filetypes())
    if path.suffix[1:].lower() not in formats:
        raise ValueError(f"cannot draw {path}: its extension must be one of {', '.join(formats)}")


def draw(rows: Sequence[Row], device: str, path: Path) -> None:
    """One panel against the fastest peer, and one against FlashInfer if it was measured."""
    panels = {"the fastest peer": ""}
    if any(row.fastest_peer(FLASHINFER) for row in rows):
        panels["FlashInfer"] = FLASHINFER
    figure = Figure(figsize=(3 + 4 * len(panels), 1.8 + 0.3 * len(rows)), layout="constrained")
    all_axes = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
    for axes, (label, prefix) in zip(all_axes, panels.items(), strict=True):
        for color, regime in enumerate(dict.fromkeys(row.regime for row in rows)):
            group = {at: row for at, row in enumerate(rows) if row.regime == regime}
            ratios = [row.speedup(prefix) or 0.0 for row in group.values()]
            bars = axes.barh(list(group), ratios, color=f"C{color}", label=regime)
            texts = [
                f"{ratio:.2f}x" if ratio else "failed" if row.we_failed else "not measured"
                for ratio, row in zip(ratios, group.values(), strict=True)
            ]
            axes.bar_label(bars, texts, padding=3, fontsize=9, bbox={"color": "white", "pad": 0})
        axes.axvline(1, color="black", linewidth=0.8, linestyle="--", zorder=0)
        axes.set_xlim(0, 1.15 * max(axes.get_xlim()[1], 1))
        axes.set_xlabel(f"speed-up over {label}")
        axes.spines[["top", "right"]].set_visible(False)
    all_axes[0].set_yticks(range(len(rows)), [row.name for row in rows], parse_math=False)
    all_axes[0].invert_yaxis()
    figure.suptitle(f"segment_gemm on {device}", parse_math=False)
    handles, labels = all_axes[0].get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside lower center", ncols=len(labels), frameon=False)
    figure.savefig(path, dpi=150)
