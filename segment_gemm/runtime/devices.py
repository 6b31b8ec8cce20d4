"""Reads a device's facts from torch, for the scheduler."""

import functools
import importlib
import os
from dataclasses import replace

import torch

from segment_gemm.scheduler import Device, gpus, path_for
from segment_gemm.scheduler.formats import HALF, Format

# The Gluon kernel compiles on these, and `triton_compat` knows their private names.
KNOWN_TRITON_RELEASES = ("3.6", "3.7", "3.8", "3.9")

invariant = False  # the mode, which is part of every device's facts and of every program's key


def set_batch_invariant(mode: bool) -> None:
    """For the whole process: a row's bits then depend only on that row, its own weights and
    adapter, the weights' shapes and the GPU. A call that cannot promise this raises.

    Set it before warming up, and before capturing a CUDA graph, which keeps its kernels.
    """
    global invariant
    if not isinstance(mode, bool):
        raise TypeError(f"mode is a {type(mode).__name__}; it should be True or False")
    invariant = mode
    _forget_facts()


def is_batch_invariant() -> bool:
    """Whether that mode is on. Under torch.compile, asking makes the graph depend on the answer."""
    return True if invariant else False  # only a branch installs the guard


def _triton_is_known() -> bool:
    release = ".".join(importlib.import_module("triton").__version__.split(".")[:2])
    return release in KNOWN_TRITON_RELEASES


@functools.cache
def facts(device: torch.device) -> Device:
    """Describe `device`. Under TRITON_INTERPRET=1 a CPU can also run the Triton kernels."""
    if device.type == "cpu":
        interpreted = os.environ.get("TRITON_INTERPRET") == "1"
        return Device("cpu", interpreted=interpreted, invariant=invariant)
    if device.type != "cuda":
        return Device(device.type)
    if torch.version.hip:
        return Device("a ROCm GPU")
    gpu = torch.cuda.get_device_properties(device)
    capability, sms = 10 * gpu.major + gpu.minor, gpu.multi_processor_count
    gb_per_s = gpu.memory_clock_rate * 2e-6 * gpu.memory_bus_width / 8  # kHz, twice a clock; bits
    return Device(
        name=gpu.name,
        capability=capability,
        sms=sms,
        shared_memory=gpu.shared_memory_per_block_optin,  # type: ignore[attr-defined]
        gluon=gpu.major == 9 and _triton_is_known(),
        cuda=True,
        invariant=invariant,
        tuning=gpus.tuning_for(gpu.name, capability, sms, gb_per_s, gpu.L2_cache_size / 2**20),
    )


_forget_facts = facts.cache_clear


@functools.cache
def path(backend: str, device: torch.device, format: Format = HALF) -> str:
    return path_for(backend, facts(device), format)


def resolve(device: torch.device | str | int | None) -> torch.device:
    """`device` with its index. None is the current GPU, or the CPU where there is none."""
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    found = torch.device(device)
    if found.type == "cuda" and found.index is None:
        return torch.device("cuda", torch.cuda.current_device())
    return found


def asked_about(gpu: str | None, device: torch.device | None) -> Device:
    """The GPU of that name, or else `device`, which is None for meta tensors."""
    if gpu is not None:
        found = gpus.named(gpu)
        return replace(found, gluon=found.gluon and _triton_is_known(), invariant=invariant)
    if device is None and not torch.cuda.is_available():
        raise ValueError(
            "the tensors are on the meta device, and this machine has no GPU; name one, as in "
            "gpu='H100'"
        )
    return facts(resolve(device))


def tf32_allowed() -> bool:
    return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")
