"""vLLM's CUDA platform, with our worker and our classes. Importing it needs a GPU."""

from pkgutil import resolve_name
from typing import Any

from vllm.platforms.cuda import CudaPlatform

from .switch import refusal

_STOCK_WORKER, _WORKER = "vllm.v1.worker.gpu_worker.Worker", f"{__package__}.worker.Worker"


def _active() -> tuple[str, ...]:
    from .startup import active  # vLLM imports this module before it can import its own logger

    return active()


class Platform(CudaPlatform):
    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        super().check_and_update_config(vllm_config)
        if not _active():
            return
        parallel = vllm_config.parallel_config
        own = parallel.worker_cls
        if own in (_STOCK_WORKER, _WORKER):
            parallel.worker_cls = _WORKER
        elif not issubclass(resolve_name(own), resolve_name(_WORKER)):
            raise refusal(f"worker_cls is {own}, which should then subclass {_WORKER}")

    @classmethod
    def get_punica_wrapper(cls) -> str:
        return f"{__package__}.batch.Batch" if _active() else super().get_punica_wrapper()

    @classmethod
    def get_moe_backends(cls) -> dict[str, type]:
        if "moe" not in _active():
            return {}
        from .experts import Experts

        return {"segment_gemm": Experts}
