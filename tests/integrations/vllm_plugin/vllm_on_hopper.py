"""Goes through vLLM's own plug-in loader and worker as if on an H100, and prints what it finds."""

import sys
from types import SimpleNamespace
from unittest import mock

import torch
from vllm_ranks import config, startup, vllm  # first: on CUDA, vLLM's layers need the driver

from segment_gemm.integrations.vllm.worker import Worker


class OwnWorker(Worker):
    """A user's, whose model is empty."""

    def __init__(self, vllm_config):
        super(Worker, self).__init__(vllm_config, 0, 0, "")
        self.model_runner = SimpleNamespace(get_draft_model=lambda: None)

    def load_model(self):
        self.model_runner.get_model = torch.nn.Module


def main():
    from vllm.platforms.interface import DeviceCapability
    from vllm.plugins import load_general_plugins

    settings = config.VllmConfig(device_config=config.DeviceConfig("cpu"))
    sys.modules["vllm._C_stable_libtorch"] = mock.Mock()
    vllm.utils.torch_utils.PIN_MEMORY = False
    vllm.platforms.builtin_platform_plugins["cuda"] = lambda: "vllm.platforms.cuda.CudaPlatform"
    vllm.platforms._current_platform = None
    platform = vllm.platforms.current_platform
    type(platform).get_device_capability = classmethod(lambda *_, **__: DeviceCapability(9, 0))
    startup.logger.info_once = lambda text, line: print(line)
    load_general_plugins()
    OwnWorker(settings).load_model()
    print(type(platform).__module__, platform.get_punica_wrapper())


if __name__ == "__main__":
    main()
