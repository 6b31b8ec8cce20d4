"""Draws the speed-up on each workload, over the peers or over what else a job times."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure, SubFigure

from segment_gemm.bench.job import BASE
from segment_gemm.bench.report import Row, rivals

LABELS = {"": "speed-up over the fastest peer", BASE: "speed relative to the base with no adapters"}


def check_format(path: Path) -> None:
    formats = sorted(FigureCanvasBase.get_supported_filetypes())
    if path.suffix[1:].lower() not in formats:
        raise ValueError(f"cannot draw {path}: its extension must be one of {', '.join(formats)}")


def draw(jobs: Sequence[tuple[str, Sequence[Row]]], path: Path) -> None:
    """Each job, under its title, has a panel for each of its rivals."""
    heights = [1.8 + 0.3 * len(rows) for _, rows in jobs]
    width = 3 + 4 * max(len(rivals(rows)) or 1 for _, rows in jobs)
    figure = Figure(figsize=(width, sum(heights)), layout="constrained")
    parts = figure.subfigures(len(jobs), squeeze=False, height_ratios=heights)[:, 0]
    for part, (title, rows) in zip(parts, jobs, strict=True):
        part.suptitle(title, parse_math=False)
        _draw_job(part, rows)
    figure.savefig(path, dpi=150)


def _draw_job(figure: SubFigure, rows: Sequence[Row]) -> None:
    panels = sorted(rivals(rows).items(), key=lambda panel: panel[1]) or [("", "")]
    all_axes = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
    for axes, (title, prefix) in zip(all_axes, panels, strict=True):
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
        axes.set_xlabel(LABELS.get(prefix, f"speed-up over {title}"), parse_math=False)
        axes.spines[["top", "right"]].set_visible(False)
    all_axes[0].set_yticks(range(len(rows)), [row.name for row in rows], parse_math=False)
    all_axes[0].invert_yaxis()
    handles, labels = all_axes[0].get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside lower center", ncols=len(labels), frameon=False)
