"""The GEMM calls. This package's name, and the wrapper's in it, are FlashInfer's."""

from .offsets import pad_segments
from .torch_forms import grouped_mm
from .wrapper import SegmentGEMMWrapper

__all__ = ["SegmentGEMMWrapper", "grouped_mm", "pad_segments"]
