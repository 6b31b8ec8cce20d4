"""Expert and tensor parallelism on torch.distributed."""

from .experts import ParallelMoE

__all__ = ["ParallelMoE"]
