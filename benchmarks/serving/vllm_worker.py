"""What runs inside vLLM: a probe in its worker, and the shortcuts that `--together` needs.

As a script, this is the `vllm` command with those shortcuts.
"""

import dataclasses
import multiprocessing
import os
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor

Call = dict[str, Any]


class Probe:
    """vLLM mixes this into its worker, and the benchmark calls it through /collective_rpc."""

    def probe_start(self: Any, profile: str = "") -> None:
        if not hasattr(self, "probe_calls"):
            _install(self)
        self.probe_calls, self.probe_compiled, self.probe_profiler = [], [], None
        if profile:
            on_gpu = [torch.profiler.ProfilerActivity.CUDA]
            self.probe_profiler = torch.profiler.profile(activities=on_gpu)
            self.probe_profiler.start()

    def probe_stop(self: Any) -> dict[str, Any]:
        """Each call with its times in ms: on the host, and when the GPU began and ended it."""
        torch.cuda.synchronize()
        calls, profiler = self.probe_calls, self.probe_profiler
        self.probe_calls, self.probe_profiler = [], None
        first = calls[0]["events"][0] if calls else None
        for call in calls:
            call["began"], call["ended"] = (first.elapsed_time(e) for e in call.pop("events"))
        if profiler:
            profiler.stop()
            events = profiler.profiler.kineto_results.events()
            on_gpu = (e for e in events if e.device_type() == torch.autograd.DeviceType.CUDA)
            kernels = sorted((e.start_ns(), e.duration_ns(), e.name()) for e in on_gpu)
            share_out(kernels, (call for call in calls if call["kind"] == "step"))
        held = {
            "allocated": torch.cuda.memory_allocated(),
            "reserved": torch.cuda.memory_reserved(),
        }
        memory = {name: round(size / 2**20) for name, size in held.items()}
        return {"calls": calls, "compiled": self.probe_compiled, "memory_mib": memory}


def share_out(kernels: list[tuple[int, int, str]], steps: Iterator[Call]) -> None:
    """Gives each step its kernels' times. Where two overlap, the first to begin gets the time."""
    times, reached = Counter[str](), 0
    for began, length, name in kernels:
        times["idle"] += max(began - (reached or began), 0) / 1e6
        if "spin_kernel" in name:  # which marks a step's start
            times = next(steps)["kernels"] = Counter[str]()
        times[name[:100]] += max(began + length - max(began, reached), 0) / 1e6
        reached = max(reached, began + length)


def _install(worker: Any) -> None:
    import triton

    def watch(owner: Any, name: str, kind: str, about: Callable[..., Call | None]) -> None:
        """`about` describes a call, or returns None for one that does nothing."""
        function = getattr(owner, name)

        def watched(*args: Any, **kwargs: Any) -> Any:
            if (call := about(*args)) is None:
                return function(*args, **kwargs)
            events = [torch.cuda.Event(enable_timing=True) for _ in range(2)]
            events[0].record()
            began = time.perf_counter()
            worker.probe_calls.append(call)
            result = function(*args, **kwargs)
            events[1].record()
            call.update(kind=kind, events=events, host=1e3 * (time.perf_counter() - began))
            return result

        setattr(owner, name, watched)

    def step(batch: Any) -> Call | None:
        if not (counts := batch.num_scheduled_tokens):
            return None
        if worker.probe_profiler:
            torch.cuda._sleep(1)
        return {"tokens": batch.total_num_scheduled_tokens, "requests": len(counts)}

    def swap(number: int) -> Call | None:
        is_absent = number not in manager._active_adapters
        return {"rank": manager._registered_adapters[number].rank} if is_absent else None

    def mapping(tokens: Any) -> Call:
        return {"adapters": len(set(tokens.prompt_mapping))}

    def compiled(*, src: Any, times: Any, **_: Any) -> None:
        worker.probe_compiled.append([src.name, round(times.total / 1e3)])

    watch(worker, "execute_model", "step", step)
    watch(worker, "sample_tokens", "sample", lambda *_: {})
    if worker.vllm_config.lora_config:
        manager = worker.model_runner.lora_manager._adapter_manager
        watch(worker, "add_lora", "load", lambda *_: {})
        watch(manager, "activate_adapter", "swap", swap)
        watch(manager, "_set_adapter_mapping", "mapping", mapping)
    triton.knobs.compilation.listener = compiled


def share_memory() -> None:
    """Layers reuse a ring of weights and of adapter slots, and one KV cache, so that many servers
    fit on one GPU. Far more than L2 holds is read between two uses. The outputs mean nothing."""
    from vllm.lora import model_manager
    from vllm.model_executor.model_loader import base_loader
    from vllm.v1.worker.gpu import attn_utils

    rings: dict[Any, list[Tensor]] = defaultdict(list)
    zeros, wrap, allocate = torch.zeros, model_manager.from_layer, attn_utils.allocate_kv_cache
    process = base_loader.process_weights_after_loading

    def shared(tensor: Tensor, length: int) -> Tensor:
        ring = rings[tensor.shape, tensor.stride(), tensor.dtype]
        ring.append(ring[-length] if len(ring) >= length else tensor)
        return ring[-1].detach()

    def share_weight(module: Any, name: str, new: Tensor) -> None:
        if new.is_cuda and new.nbytes >= 2**25:
            new.data = shared(new.data, 1 if new.ndim == 2 and new.nbytes >= 2**29 else 2)
            if new.dtype == torch.int32:  # vLLM's dummy loader leaves these as they come
                new.data.random_(-(2**31), 2**31 - 1)

    def process_and_share(model: Any, *args: Any, **kwargs: Any) -> None:
        process(model, *args, **kwargs)
        for name, tensor in (*model.named_parameters(), *model.named_buffers()):
            share_weight(model, name, tensor)
        torch.cuda.empty_cache()

    def shared_slots(*args: Any, **kwargs: Any) -> Tensor:
        new = zeros(*args, **kwargs)
        return shared(new, 8) if new.ndim == 4 else new

    def from_layer(*args: Any, **kwargs: Any) -> Any:
        with mock.patch.object(torch, "zeros", shared_slots):
            return wrap(*args, **kwargs)

    def one_cache(settings: Any, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        (whole,) = settings.kv_cache_tensors
        size, page = whole.size // len(whole.layers), min(whole.layer_stride, whole.block_stride)
        one = dataclasses.replace(whole, size=size, layers=whole.layers[:1], block_stride=page)
        settings = dataclasses.replace(settings, kv_cache_tensors=[one])
        (cache,) = allocate(settings, *args, **kwargs).values()
        return {name: cache.detach() for name in whole.layers}

    torch.nn.modules.module.register_module_parameter_registration_hook(share_weight)
    model_manager.from_layer, attn_utils.allocate_kv_cache = from_layer, one_cache
    base_loader.process_weights_after_loading = process_and_share


def _in_a_fork(function: Callable[[], Any]) -> Any:
    reader, writer = multiprocessing.Pipe(duplex=False)
    multiprocessing.get_context("fork").Process(target=lambda: writer.send(function())).start()
    writer.close()
    return reader.recv()


def start_sooner() -> None:
    """Forks where vLLM would import everything again, and skips the top-k sampler's warm-up."""
    from vllm import SamplingParams
    from vllm.model_executor.models import registry
    from vllm.model_executor.warmup.jit_warmup import JitWarmupRegistry

    os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"
    registry._run_in_subprocess = _in_a_fork
    JitWarmupRegistry.warmup = lambda self: None
    SamplingParams.for_sampler_warmup = staticmethod(lambda: SamplingParams(temperature=0.7))


if __name__ == "__main__":
    from vllm.entrypoints.cli.main import main

    start_sooner()
    main()
elif os.environ.get("BENCHMARK_SHARES_MEMORY"):  # a worker, which imports this for `Probe`
    share_memory()
