"""Reads one MoE layer of a Hugging Face safetensors checkpoint, whole or one rank's share."""

import math
import os
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from tqdm import tqdm

from segment_gemm.weights import fp8
from segment_gemm.weights import matrix as stored_matrix
from segment_gemm.weights.files import CONFIG, DTYPES, Box, OpenFiles
from segment_gemm.weights.fp8 import Quantized
from segment_gemm.weights.matrix import Cut

from .experts import STACKED, Expert, MatrixPiece, Share, plain_name
from .names import LayerFiles

# The files are closed after each 1 / READS of the module, or MIN_READ bytes.
READS, MIN_READ = 64, 2**18


class Placement(NamedTuple):
    """Some of a stored tensor, and where it goes."""

    name: str
    target: Tensor
    box: list[range]  # the indices on each axis of the stored tensor


class StoredLayer:
    """A checkpoint's layer. `whole` is its module on the meta device, checked against the files."""

    def __init__(
        self,
        kind: Callable[..., Any],
        source: str | os.PathLike[str],
        layer: int | str,
        revision: str | None,
        dtype: torch.dtype | None,
        options: dict[str, Any],
    ) -> None:
        self.files = LayerFiles(source, layer, revision)
        (options, origins), dtype = self.files.options(options), dtype or self.files.dtype
        self._interleaved = options.pop("interleaved", False)
        try:
            self.whole = kind(**options, device=(meta := torch.device("meta")), dtype=dtype)
        except ValueError as error:
            if named := [origin for name, origin in origins.items() if name in str(error)]:
                raise ValueError(f"{error} (in {CONFIG}, {', '.join(named)})") from None
            raise
        if self.files.has_fp32_router and self.whole.router.fp32:
            self.whole.router.float()
        self._check()
        for owner, experts in self._owners(self.whole, self.files.whole_share):
            if experts[0].w2[0].stem in self.files.quantized and not self.files.why_not(experts):
                fp8.hold(owner, self.files.allocate(experts, meta), dtype)

    def _owners(self, module: Any, share: Share) -> Iterator[tuple[Any, list[Expert]]]:
        """The modules that have a w13 and a w2, and the experts that each holds."""
        yield module, self.files.routed(share, self._interleaved)
        if module.shared_expert is not None:
            yield module.shared_expert, [self.files.shared_expert()]

    def _check(self) -> None:
        """Raises unless the files' matrices and tensors match those of `whole`, one to one."""
        self.files.check_routed(self.files.routed(self.files.whole_share, self._interleaved))
        shapes: dict[str, tuple[int, ...]] = {}
        for part in self._parts(self.whole, self.files.whole_share):
            ends = tuple(indices[-1] + 1 for indices in part.box)
            shapes[part.name] = tuple(map(max, ends, shapes.get(part.name, ends)))
        unused, biases = set(self.files.headers), []
        for name, wanted in shapes.items():
            if matrix := self.files.quantized.get(stem := name.removesuffix(".weight")):
                swapped = stem in STACKED and self.files.transposed
                matrix.check((wanted[0], *wanted[:0:-1]) if swapped else wanted, swapped)
                unused -= matrix.names
                if (bias := f"{stem}.bias") in unused and bias not in shapes:
                    biases.append(Box(self.files.plain(bias), []))
                    unused.remove(bias)
            elif (header := self.files.plain(name)).shape != wanted:
                raise ValueError(f"{header.key} has shape {header.shape}; it should be {wanted}")
            else:
                unused.remove(name)
        down = f"{self.files.shared}.down_proj"
        if (
            self.files.has(down)
            and down not in self.files.quantized
            and not self.files.shared_width
        ):
            unused = {name for name in unused if not name.startswith("shared_expert")}
        if unused:
            key = self.files.headers[min(unused)].key
            raise ValueError(
                f"MoE has no place for {key} ({len(unused)} such tensors in {self.files.title}); "
                "call fused_experts from the model's own layer instead"
            )
        # Old GPTQ files give every matrix a bias of zeros.
        with OpenFiles(sum(math.prod(box.header.shape) for box in biases) + MIN_READ) as source:
            for box in biases:
                if source.view(box).any():
                    raise ValueError(
                        f"MoE has no place for {box.header.key}, which is not all zeros"
                    )

    def allocate(self, share: Share, device: torch.device) -> list[Quantized]:
        """An uninitialised w13 and w2 for a share of quantised experts."""
        return self.files.allocate(self.files.routed(share, self._interleaved), device)

    def read_into(self, module: Any, share: Share) -> None:
        """Fill an `MoE`, or one rank's part of it, reading nothing that it does not hold."""
        if module.w2.is_meta:
            return
        held = sum(tensor.nbytes for tensor in (*module.parameters(), *module.buffers()))
        source = OpenFiles(max(held // READS, MIN_READ))
        steps = [partial(self._copy, source, part) for part in self._parts(module, share)]
        for owner, experts in self._owners(module, share):
            if isinstance(owner.w2, Quantized):
                steps += self.files.fills(source, (owner.w13, owner.w2), experts)
        with torch.no_grad(), source:
            for step in tqdm(steps, self.files.prefix, leave=False, disable=None, delay=2):
                step()

    def _parts(self, module: Any, share: Share) -> Iterator[Placement]:
        """Those of the module's plain tensors."""
        router, shared = module.router, module.shared_expert
        corrected, correction = (
            f"{self.files.router}.e_score_correction_bias",
            router.correction_bias,
        )
        if (
            correction is not None and len(self.files.headers[corrected].shape) == 2
        ):  # ERNIE's is a row
            correction = correction[None]
        replicated = {
            f"{self.files.router}.weight": router.weight,
            f"{self.files.router}.bias": router.bias,
            corrected: correction,
            "shared_expert_gate.weight": shared and shared.gate and shared.gate.weight,
        }
        for name, target in replicated.items():
            if target is not None:
                yield Placement(name, target, [range(size) for size in target.shape])
        if shared is not None and not isinstance(shared.w2, Quantized):
            for linear, pieces in zip(
                (shared.w13, shared.w2), self.files.shared_expert(), strict=True
            ):
                yield from self._stacked(linear.weight, pieces)
        own = (module.w13, module.w13_bias), (module.w2, module.w2_bias)
        for at, expert in enumerate(self.files.routed(share, self._interleaved)):
            for (weights, biases), pieces in zip(own, expert, strict=True):
                for tensor in (weights, biases):
                    if isinstance(tensor, Tensor):
                        yield from self._stacked(tensor[at], pieces)

    def _stacked(self, whole: Tensor, pieces: list[MatrixPiece]) -> Iterator[Placement]:
        """`whole` is the matrix that the pieces make, or its bias."""
        for target, piece in zip(whole.chunk(len(pieces)), pieces, strict=True):
            name = plain_name(piece.stem) if whole.ndim == 2 else f"{piece.stem}_bias"
            box = [piece.rows, piece.columns][: whole.ndim]
            if piece.expert is not None:
                if self.files.transposed:
                    target, box = target.t(), box[::-1]
                target, box = target[None], [range(piece.expert, piece.expert + 1), *box]
            yield Placement(name, target, box)

    def _copy(self, source: OpenFiles, part: Placement) -> None:
        """In runs of rows, between which `source` may close its files."""
        if matrix := self.files.quantized.get(part.name.removesuffix(".weight")):
            cut = Cut(matrix, None, *part.box)
            part.target.copy_(stored_matrix.dequantized(source, cut, part.target.device))
            return
        header, box = self.files.headers[part.name], part.box
        axis = max(len(box) - 2, 0)
        row = math.prod(header.shape[axis + 1 :]) * box[axis].step
        rows = max(source.most // (row * DTYPES[header.dtype].itemsize), 1)
        for start in range(0, len(box[axis]), rows):
            some = [*box[:axis], box[axis][start : start + rows], *box[axis + 1 :]]
            target = part.target.narrow(axis, start, len(some[axis]))
            target.copy_(source.view(Box(header, some)))
