"""Goes through vLLM's own plug-in loader as if on an H100, and prints what vLLM would then use."""

import sys
from unittest import mock

from vllm_ranks import config, vllm  # first, since with a CUDA platform its layers need the driver


def main():
    from vllm.platforms.interface import DeviceCapability
    from vllm.plugins import load_general_plugins
    from vllm.v1.worker import gpu_worker  # noqa: F401

    settings = config.VllmConfig(device_config=config.DeviceConfig("cpu"))
    sys.modules["vllm._C_stable_libtorch"] = mock.Mock()
    vllm.platforms.cuda_platform_plugin = lambda: "vllm.platforms.cuda.CudaPlatform"
    vllm.platforms._current_platform = None
    platform = vllm.platforms.current_platform
    type(platform).get_device_capability = classmethod(lambda *_, **__: DeviceCapability(9, 0))
    load_general_plugins()
    platform.check_and_update_config(settings)
    used = settings.parallel_config.worker_cls, platform.get_punica_wrapper()
    print(*used, *platform.get_moe_backends())
    settings.parallel_config.worker_cls = "vllm.v1.worker.worker_base.WorkerBase"
    try:
        platform.check_and_update_config(settings)
    except RuntimeError as error:
        print(error)


if __name__ == "__main__":
    main()
