"""Notices when base weights change under an adapter that was computed from them, as DoRA's are."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from segment_gemm.runtime.checks import FLOATS

SAMPLES = 32  # values of each tensor


class Watch:
    """Most changes show in a tensor's identity or version, which the host can read.

    A write through `.data`, or to an inference tensor, leaves no such mark, so some of each
    tensor's values are compared too. On a GPU the host learns the outcome of that only later.
    """

    def __init__(self, modules: Sequence[nn.Module], device: torch.device) -> None:
        self._modules = [inner for module in modules for inner in module.modules()]
        self._marks = self._read_marks()
        readable = (t for t in self._tensors() if _is_plain(t) and t.dtype in FLOATS and t.ndim)
        self._views = [_sample(tensor) for tensor in readable if tensor.device == device]
        self._values = torch.cat(self._views) if self._views else None
        self._on_gpu = device.type == "cuda"
        if self._on_gpu:  # any stream may compare with the values. This is part of a load.
            torch.cuda.current_stream(device).synchronize()
        with torch.inference_mode(False):
            self._differed = torch.zeros(
                (), dtype=torch.bool, device="cpu", pin_memory=self._on_gpu
            )

    def has_changed(self) -> bool:
        """As far as is known with no host sync."""
        if not self._on_gpu:
            self.compare_values()
        return self._read_marks() != self._marks or bool(self._differed)

    def compare_values(self) -> Tensor | None:
        """Whether the samples differ, on the device. `has_changed` follows once that has run."""
        if self._values is None:
            return None
        differ = (torch.cat(self._views) != self._values).any()
        self._differed.copy_(differ, non_blocking=True)
        return differ

    def _tensors(self) -> Iterator[Tensor]:
        for module in self._modules:
            owned = *module._parameters.values(), *module._buffers.values()
            yield from (tensor for tensor in owned if tensor is not None)

    def _read_marks(self) -> list[tuple[int, int]]:
        return [
            (t.data_ptr() if _is_plain(t) else id(t), 0 if t.is_inference() else t._version)
            for t in self._tensors()
        ]


def _is_plain(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, nn.Parameter)


def _sample(tensor: Tensor) -> Tensor:
    """A view of a few values, spread along the diagonal."""
    line = tensor.detach()
    while line.ndim > 1:
        line = line.diagonal()
    return line[:: max(len(line) // SAMPLES, 1)]
