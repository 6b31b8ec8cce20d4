"""A whole quantised checkpoint, as weights to keep packed and plain tensors for Transformers."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from segment_gemm.lora.model.bypasses import reader_of
from segment_gemm.moe import hf_experts
from segment_gemm.moe.loading.experts import Expert, ExpertFiles, Share
from segment_gemm.weights import matrix
from segment_gemm.weights.files import Box, OpenFiles, TensorHeader, opened
from segment_gemm.weights.fp8 import Quantized
from segment_gemm.weights.matrix import Cut, StoredMatrix
from segment_gemm.weights.schemes import Quantization
from segment_gemm.weights.stored import UNUSED_SUFFIXES

_EXPERTS = re.compile(r"(|.*?\.)(experts|input_linear|output_linear)\.")
_DOWN = ("experts.down_proj", "experts.0.down_proj.weight", "experts.0.w2.weight")
_ROWS, _ELEMENTS = 128, 2**21  # are dequantised together: whole blocks of rows, and about as many


class PackedExperts(NamedTuple):
    """Those of one module."""

    files: ExpertFiles
    experts: list[Expert]

    def allocate(self, device: torch.device) -> list[Quantized]:
        return self.files.allocate(self.experts, device)

    def fills(self, source: OpenFiles, weights: list[Quantized]) -> Iterator[Callable[[], None]]:
        return self.files.fills(source, weights, self.experts)


class PackedMatrix(NamedTuple):
    """A linear layer's, with the same methods."""

    cut: Cut

    def allocate(self, device: torch.device) -> list[Quantized]:
        return [matrix.allocate([self.cut], 1, device)]

    def fills(self, source: OpenFiles, weights: list[Quantized]) -> Iterator[Callable[[], None]]:
        yield partial(matrix.fill, source, weights[0], 0, [self.cut])


@dataclass
class Dequantized:
    """Stands for a plain weight. Transformers reads it with `[...]`, as it does a file's slice."""

    stored: StoredMatrix
    shape: tuple[int, int]
    dtype: torch.dtype

    def __getitem__(self, index: Any) -> Tensor:
        (n, k), result = self.shape, torch.empty(self.shape, dtype=self.dtype, device="cpu")
        run = max(_ELEMENTS // (k * _ROWS), 1) * _ROWS
        with OpenFiles(16 * _ELEMENTS) as source:
            for start in range(0, n, run):
                cut = Cut(self.stored, None, range(n)[start : start + run], range(k))
                result[start : start + run] = matrix.dequantized(source, cut, result.device)
        return result[index]


class Checkpoint:
    """Matches its tensors with those of `model`, on the meta device, and reads no weight."""

    def __init__(
        self,
        headers: Mapping[str, TensorHeader],
        quantization: Quantization,
        model: Any,
        key_mapping: dict[str, str] | None,
    ) -> None:
        self._model, self._quantization, self._own = model, quantization, model.state_dict()
        transforms = get_model_conversion_mapping(model, key_mapping)
        self._renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
        self._converters = [each for each in transforms if isinstance(each, WeightConverter)]
        self._left = dict(headers)  # those that are no part of a quantised matrix
        self._stems: set[str] = set()
        self.packed: dict[str, PackedExperts | PackedMatrix] = {}  # by the module's path
        self.dequantized: dict[str, str] = {}  # the format that each module was stored in
        self._matrices: dict[str, StoredMatrix] = {}

        blocks = defaultdict(list)
        for key, header in headers.items():
            if match := _EXPERTS.match(key):
                blocks[match[1]].append(header)
        for prefix, own in blocks.items():
            path = next(filter(None, (self._module_of(prefix + name) for name in _DOWN)), None)
            if path and hf_experts.is_stacked(model.get_submodule(path)):
                self._add_experts(path, prefix, own)
        for stem, header in list(matrix.stems(self._left)):
            if (path := self._module_of(f"{stem}.weight")) is not None:
                self._add_other(path, stem, header)
        for key, header in list(self._left.items()):
            if not self._is_for_transformers(header):
                del self._left[key]

    def state_dict(self, files: ExitStack, dtype: torch.dtype) -> dict[str, Any]:
        """All but the packed weights, not yet read. `files` keeps them open."""
        paths = {header.path for header in self._left.values()}
        held = {path: files.enter_context(opened(path)) for path in paths}
        plain = {key: held[header.path].get_slice(key) for key, header in self._left.items()}
        return plain | {
            f"{stem}.weight": Dequantized(stored, stored.size(), dtype)
            for stem, stored in self._matrices.items()
        }

    def _module_of(self, key: str) -> str | None:
        """The path of the module that Transformers would load a plain tensor into, if any."""
        prefix = self._model.base_model_prefix
        for transforms in ((self._renamings, self._converters), ([], [])):
            if (name := rename_source_key(key, *transforms, prefix, self._own)[0]) in self._own:
                return name.rpartition(".")[0]
        return None

    def _add_experts(self, path: str, prefix: str, headers: list[TensorHeader]) -> None:
        scheme_of, module = self._quantization.scheme_of, self._model.get_submodule(path)
        files = ExpertFiles(headers, prefix, "the checkpoint", lambda key, _: scheme_of(key))
        if not files.quantized:
            return
        count, files.hidden, inner = hf_experts.weights(module)[1].shape
        files.intermediate, files.gated = inner, module.has_gate
        if not files.fused and (module.has_bias or not module.is_concatenated):
            raise ValueError(
                f"{prefix}experts are stored apart, and a {type(module).__name__} is read only "
                "from stacked tensors, since it has biases or interleaves its gate"
            )
        # A stack's rows keep their order, so the module's own gate and biases still fit them.
        experts = files.routed(Share(range(count), range(inner)), interleaved=False)
        files.check_routed(experts)
        last = {piece.stem: piece for expert in experts for pieces in expert for piece in pieces}
        for stem, stored in files.quantized.items():
            if (piece := last.get(stem)) is None:
                raise ValueError(f"{path} has no place for {stored.key}; check config.json")
            shape = *[count] * files.fused, piece.rows.stop, piece.columns.stop
            stored.check(shape, files.transposed)
            self._claim(stored, files.headers)
        self.packed[path] = PackedExperts(files, experts)

    def _add_other(self, path: str, stem: str, header: TensorHeader) -> None:
        if hf_experts.is_stacked(self._model.get_submodule(path)):
            raise ValueError(f"{header.key} holds quantised experts under a name that is not read")
        stored = StoredMatrix(stem, stem, self._quantization.scheme_of(stem), self._left)
        stored.check(size := stored.size())
        self._claim(stored, self._left)
        if stored.scheme.fits_linear and self._is_plain_linear(path, f"{stem}.weight", size):
            self.packed[path] = PackedMatrix(Cut(stored, None, range(size[0]), range(size[1])))
        else:
            self._matrices[stem], self.dequantized[path] = stored, str(stored.scheme)

    def _is_plain_linear(self, path: str, key: str, size: tuple[int, int]) -> bool:
        """Whether it would get the stored matrix unchanged, and only its own forward reads it."""
        model, module = self._model, self._model.get_submodule(path)
        transforms = self._renamings, self._converters, model.base_model_prefix, self._own
        tied = model.all_tied_weights_keys
        return (
            type(module) is torch.nn.Linear
            and module.weight.shape == size
            and rename_source_key(key, *transforms)[1] is None
            and module is not model.get_output_embeddings()
            and f"{path}.weight" not in (*tied, *tied.values())
            and reader_of(model, path, "weight", any_use=True) is None
        )

    def _claim(self, stored: StoredMatrix, headers: Mapping[str, TensorHeader]) -> None:
        self._stems.add(stored.key)
        for key in [headers[name].key for name in stored.names if name in headers]:
            del self._left[key]

    def _is_for_transformers(self, header: TensorHeader) -> bool:
        """Raises for a tensor whose meaning would be lost. It reports those of other layers."""
        key, (stem, _, name) = header.key, header.key.rpartition(".")
        if (path := self._module_of(key)) is not None:
            if header.dtype.startswith(("F4", "F6", "F8")):
                raise ValueError(f"{key} has dtype {header.dtype}, and no scales that are read")
            if path not in self.packed or not name.endswith(("weight", "_proj")):
                return True
        elif key.endswith(UNUSED_SUFFIXES):
            return False
        elif stem not in self._stems and not self._in_a_layer(key):
            return True
        with OpenFiles(0) as source:  # old GPTQ files give every matrix a bias of zeros
            if name == "bias" and not source.view(Box(header, [])).any():
                return False
        raise ValueError(f"the model has no place for {key}, which may change the result")

    def _in_a_layer(self, key: str) -> bool:
        """Whether it stands beside the weights of a linear layer or of experts."""
        path = self._module_of(f"{key.rpartition('.')[0]}.weight")
        if path is not None and isinstance(self._model.get_submodule(path), torch.nn.Linear):
            return True
        match = _EXPERTS.match(key)
        return bool(match and any(self._module_of(match[1] + name) for name in _DOWN))
