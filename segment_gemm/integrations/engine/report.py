"""The line in the log that says what runs where."""

from collections import Counter
from collections.abc import Iterable


def report(engine: str, layers: Iterable[tuple[str, str]]) -> str:
    """From each layer's kind, and why it stays with the engine if it does."""
    counts = Counter(layers).items()
    ran = ", ".join(f"{count} {kind}" for (kind, why), count in counts if not why) or "nothing"
    left = "; ".join(f"{count} {kind}, as {why}" for (kind, why), count in counts if why)
    return f"segment_gemm took over: {ran}. It left to {engine}: {left or 'nothing'}."
