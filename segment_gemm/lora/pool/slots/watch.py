"""Notices when base weights change under an adapter that was computed from them, as DoRA's are."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from segment_gemm.runtime import torch_compat

Sums = dict[int, list[Tensor]]  # by a tensor's id. Adapters that are checked together share them.


class Watch:
    """Most changes show in a tensor's identity or version, which the host can read.

    A write through `.data`, or to an inference tensor, leaves no such mark, so a checksum of each
    row is compared too. On a GPU the host learns the outcome of that only later.
    """

    def __init__(self, modules: Sequence[nn.Module], device: torch.device) -> None:
        self._modules = [inner for module in modules for inner in module.modules()]
        self._device, self._marks = device, self._read_marks()
        self._values = self._read_values({})
        self._on_gpu = device.type == "cuda"
        if self._on_gpu:  # any stream may compare with the values. This is part of a load.
            torch.cuda.current_stream(device).synchronize()
        with torch.inference_mode(False):
            self._differed = torch.zeros(
                (), dtype=torch.bool, device="cpu", pin_memory=self._on_gpu
            )

    def has_changed(self, sums: Sums) -> bool:
        """As far as is known with no host sync."""
        if self._read_marks() != self._marks:
            return True
        if not self._on_gpu:
            self.compare_values(sums)
        return bool(self._differed)

    def compare_values(self, sums: Sums) -> Tensor:
        """Whether the checksums differ, on the device. `has_changed` follows once that has run."""
        differ = (self._read_values(sums) != self._values).any()
        self._differed.copy_(differ, non_blocking=True)
        return differ

    def _tensors(self) -> Iterator[Tensor]:
        for module in self._modules:
            owned = *module._parameters.values(), *module._buffers.values()
            yield from (tensor for tensor in owned if tensor is not None)

    def _read_marks(self) -> list[tuple[int, int]]:
        version = torch_compat.version_reader("DoRA")
        return [
            (t.data_ptr() if _is_plain(t) else id(t), 0 if t.is_inference() else version(t))
            for t in self._tensors()
        ]

    def _read_values(self, sums: Sums) -> Tensor:
        found = [torch.empty(0, dtype=torch.int64, device=self._device)]
        for tensor in self._tensors():
            if id(tensor) not in sums:
                held = (each for each in _plain_parts(tensor) if each.device == self._device)
                sums[id(tensor)] = [_row_sums(each) for each in held if each.numel()]
            found += sums[id(tensor)]
        return torch.cat(found)


def _is_plain(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, nn.Parameter)


def _plain_parts(tensor: Tensor) -> list[Tensor]:
    """The tensors that hold the values of a sharded or quantised one."""
    if not hasattr(tensor, "__tensor_flatten__"):
        return [tensor.detach().as_subclass(Tensor)]
    inner = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
    return [part for each in inner if isinstance(each, Tensor) for part in _plain_parts(each)]


def _row_sums(tensor: Tensor) -> Tensor:
    """Of the bits, as integers, so that the order of summation does not matter."""
    rows = tensor.reshape(-1, tensor.shape[-1] if tensor.ndim else 1).contiguous().view(torch.uint8)
    in_words = rows.shape[1] % 8 == rows.storage_offset() % 8 == 0
    return (rows.view(torch.int64) if in_words else rows).sum(1)
