"""vLLM's CUDA platform, with our worker and our classes. Importing it needs a GPU."""

from typing import Any

from vllm.platforms.cuda import CudaPlatform

_STOCK_WORKER, _WORKER = "vllm.v1.worker.gpu_worker.Worker", f"{__package__}.worker.Worker"


def _active() -> tuple[str, ...]:
    from .startup import active  # vLLM imports this module before it can import its own logger

    return active()


class Platform(CudaPlatform):
    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        super().check_and_update_config(vllm_config)
        if _active() and vllm_config.parallel_config.worker_cls == _STOCK_WORKER:
            vllm_config.parallel_config.worker_cls = _WORKER
        elif _active():
            from vllm.utils.import_utils import resolve_obj_by_qualname as resolve

            from .startup import refusal

            own = vllm_config.parallel_config.worker_cls
            if own != _WORKER and not issubclass(resolve(own), resolve(_WORKER)):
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
