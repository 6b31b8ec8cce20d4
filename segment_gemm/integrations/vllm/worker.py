"""vLLM's GPU worker. It hands us the model before anything is traced, profiled or captured."""

from typing import Any

from vllm.v1.worker import gpu_worker

from . import experts, startup, takeover
from .switch import SWITCH


class Worker(gpu_worker.Worker):
    def load_model(self, *args: Any, **kwargs: Any) -> None:
        super().load_model(*args, **kwargs)
        models = [each for each in (self.get_model(), self.get_draft_model()) if each is not None]
        startup.logger.info_once("%s", takeover.take_over(models, startup.active()))

    def reload_weights(self, *args: Any, **kwargs: Any) -> None:
        if any(map(experts.is_packed, self.get_model().modules())):
            raise RuntimeError(
                "segment_gemm has repacked this model's 4-bit experts, so its weights cannot be "
                f"reloaded. Start vLLM with {SWITCH}=lora,moe, which leaves them to vLLM."
            )
        super().reload_weights(*args, **kwargs)
