"""vLLM's GPU worker. The plug-in joins it, and any class derived from it, as it is built."""

from vllm.v1.worker.gpu_worker import Worker

__all__ = ["Worker"]
