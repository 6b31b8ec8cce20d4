"""vLLM's GPU worker. It hands us the model before anything is traced, profiled or captured."""

from typing import Any

from vllm.v1.worker import gpu_worker

from . import startup, takeover


class Worker(gpu_worker.Worker):
    def load_model(self, *args: Any, **kwargs: Any) -> None:
        super().load_model(*args, **kwargs)
        models = [each for each in (self.get_model(), self.get_draft_model()) if each is not None]
        startup.logger.info_once("%s", takeover.take_over(models, startup.active()))
