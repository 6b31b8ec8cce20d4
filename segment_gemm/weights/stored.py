"""How checkpoints store a quantised matrix W[N, K]: a table of formats, and of their tensors."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from segment_gemm.scheduler.formats import SCALE_BLOCK

from .files import FLOATS

FP8, INT8 = "fp8", "int8"  # kinds of matrix, beside the formats of `pack_4bit`


class Extent(NamedTuple):
    """An axis of a stored tensor, which has an entry for each `span` rows or columns of W."""

    along: str  # "n" or "k"
    span: int | None  # None for as many as share a scale


N, N_WORDS, N_BLOCKS = Extent("n", 1), Extent("n", 8), Extent("n", None)
K, K_BYTES, K_WORDS, GROUPS = (
    Extent("k", 1),
    Extent("k", 2),
    Extent("k", 8),
    Extent("k", None),
)


class Field(NamedTuple):
    """One of the tensors that stand for a matrix."""

    suffixes: tuple[str, ...]  # its name is the matrix's with one of these added
    dtypes: tuple[str, ...]
    axes: tuple[Extent | int, ...]  # an integer is a fixed size; with none, it is one number
    decode: Callable[[Tensor], Tensor] = lambda tensor: tensor
    optional: bool = False


class StoredFormat(NamedTuple):
    """The tensors of a matrix, by role. Once decoded, with any padding at the ends, they are:

    values        uint8 [N, K / 2] with even k in the low nibble, or uint8 or FP8 [N, K]
    scales        [blocks of rows, groups], which multiply
    zero_points   uint8 [N, groups]
    global_scale  one fp32 multiplier
    groups        [K], the group of each column
    size          (N, K)
    """

    name: str
    kind: str
    fields: dict[str, Field]

    def replacing(self, **fields: Field) -> "StoredFormat":
        return self._replace(fields=self.fields | fields)


def _bytes(words: Tensor) -> Tensor:
    return words.flatten().view(torch.uint8).view(len(words), -1)


def _nibbles(words: Tensor) -> Tensor:
    """Eight for each int32 of a row, the lowest first."""
    pairs = _bytes(words)
    return torch.stack((pairs & 15, pairs >> 4), 2).flatten(1)


def _awq_nibbles(words: Tensor) -> Tensor:
    """A word holds the rows 0, 2, 4, 6, 1, 3, 5, 7 of W."""
    return _nibbles(words).unflatten(1, (-1, 2, 4)).transpose(2, 3).flatten(1).T


def _awq_values(words: Tensor) -> Tensor:
    """A slice of K at a time, since a nibble takes a byte on the way."""
    slices = (pairs.unbind(1) for pairs in words.unflatten(0, (-1, 2)).chunk(4))
    return torch.cat([_awq_nibbles(even) | _awq_nibbles(odd) << 4 for even, odd in slices], 1)


def _e8m0(scales: Tensor) -> Tensor:
    return scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales


_I32, _U8, _E4M3, _E8M0 = ("I32",), ("U8",), ("F8_E4M3",), ("U8", "F8_E8M0")
_SCALE, _FP8_SCALE = (".weight_scale",), (".weight_scale", ".weight_scale_inv")
_PACKED_BYTES = Field((".weight_packed",), _U8, (N, K_BYTES))
_NVFP4_SCALES = Field(_SCALE, _E4M3, (N, GROUPS))
_TRANSPOSED_SCALES = Field((".scales",), FLOATS, (GROUPS, N), torch.t)
_QZEROS = Field((".qzeros",), _I32, (GROUPS, N_WORDS), lambda words: _nibbles(words).T)

GPT_OSS_MXFP4 = StoredFormat(
    "GPT-OSS's MXFP4",
    "mxfp4",
    {
        "values": Field(("_blocks",), _U8, (N, GROUPS, 16), lambda blocks: blocks.flatten(1)),
        "scales": Field(("_scales",), _E8M0, (N, GROUPS), lambda scales: scales.view(torch.uint8)),
    },
)
CT_INT4 = StoredFormat(
    "compressed-tensors INT4",
    "int4",
    {
        "values": Field((".weight_packed",), _I32, (N, K_WORDS), _bytes),
        "scales": Field(_SCALE, FLOATS, (N, GROUPS)),
        "size": Field((".weight_shape",), ("I64", "I32"), (2,)),
    },
)
CT_ZERO_POINTS = Field(
    (".weight_zero_point",), _I32, (N_WORDS, GROUPS), lambda words: _nibbles(words.T).T
)
CT_GROUPS = Field((".weight_g_idx",), _I32, (K,))
AWQ = StoredFormat(
    "AWQ",
    "int4",
    {
        "values": Field((".qweight",), _I32, (K, N_WORDS), _awq_values),
        "scales": _TRANSPOSED_SCALES,
        "zero_points": _QZEROS._replace(decode=_awq_nibbles),
    },
)
GPTQ_V2 = StoredFormat(
    "GPTQ",
    "int4",
    {
        "values": Field((".qweight",), _I32, (K_WORDS, N), lambda words: _bytes(words.T)),
        "scales": _TRANSPOSED_SCALES,
        "zero_points": _QZEROS,
        "groups": Field((".g_idx",), _I32, (K,)),
    },
)
# The first version took 1 from each nibble by one subtraction a word, so a 0 borrows from the next.
GPTQ = GPTQ_V2.replacing(
    zero_points=_QZEROS._replace(decode=lambda words: _nibbles(words + 0x11111111).T)
)
_N_QUADS, _K_QUADS = Extent("n", 4), Extent("k", 4)  # a word holds four bytes
GPTQ_V2_INT8 = GPTQ_V2._replace(name="GPTQ INT8", kind=INT8).replacing(
    values=GPTQ_V2.fields["values"]._replace(axes=(_K_QUADS, N)),
    zero_points=Field((".qzeros",), _I32, (GROUPS, _N_QUADS), lambda words: _bytes(words).T),
)
GPTQ_INT8 = GPTQ_V2_INT8.replacing(
    zero_points=Field(
        (".qzeros",), _I32, (GROUPS, _N_QUADS), lambda words: _bytes(words + 0x01010101).T
    )
)
CT_INT8 = CT_INT4._replace(name="compressed-tensors INT8", kind=INT8).replacing(
    values=CT_INT4.fields["values"]._replace(axes=(N, _K_QUADS))
)
CT_INT8_ZERO_POINTS = CT_ZERO_POINTS._replace(
    axes=(_N_QUADS, GROUPS), decode=lambda words: _bytes(words.T).T
)
CT_MXFP4 = StoredFormat(
    "compressed-tensors MXFP4",
    "mxfp4",
    {"values": _PACKED_BYTES, "scales": GPT_OSS_MXFP4.fields["scales"]._replace(suffixes=_SCALE)},
)
CT_NVFP4 = StoredFormat(
    "compressed-tensors NVFP4",
    "nvfp4",
    {
        "values": _PACKED_BYTES,
        "scales": _NVFP4_SCALES,
        "global_scale": Field((".weight_global_scale",), FLOATS, (), lambda s: 1 / s.float()),
    },
)
MODELOPT_NVFP4 = StoredFormat(
    "ModelOpt NVFP4",
    "nvfp4",
    {
        "values": _PACKED_BYTES._replace(suffixes=(".weight",)),
        "scales": _NVFP4_SCALES,
        "global_scale": Field((".weight_scale_2",), FLOATS, (), Tensor.float),
    },
)
QUARK_MXFP4 = CT_MXFP4._replace(name="Quark MXFP4").replacing(
    values=MODELOPT_NVFP4.fields["values"]
)
FP8_BLOCKS = StoredFormat(
    "FP8",
    FP8,
    {
        "values": Field((".weight",), _E4M3, (N, K)),
        "scales": Field(
            _FP8_SCALE, (*FLOATS, *_E8M0), (N_BLOCKS, GROUPS), lambda s: _e8m0(s).float()
        ),
    },
)
FP8_TENSOR = FP8_BLOCKS.replacing(scales=FP8_BLOCKS.fields["scales"]._replace(axes=()))

# A matrix is quantised if it has one of these tensors, other than a `weight` of 16 or 32 bits.
VALUE_SUFFIXES = (".weight_packed", ".qweight", "_blocks", ".weight")
# These say how to quantise a matrix's input or output, which is done by our own rule or not at all.
UNUSED_SUFFIXES = (
    *(".input_scale", ".input_global_scale", ".input_zero_point", ".activation_scale"),
    *(".output_scale", ".q_scale", ".k_scale", ".v_scale"),
)


class Scheme(NamedTuple):
    """A format, with the sizes that a configuration gives it."""

    format: StoredFormat
    group: int | None = None  # the columns that share a scale; None for all
    height: int | None = 1  # the rows that do
    symmetric: bool = False  # any zero points that are stored are all 8, or 128 in 8 bits

    def why_not(self, name: str) -> str | None:
        """Why the kernels do not take a matrix of that name, which can then only be dequantised."""
        if self.format.kind == INT8:
            return f"{name} is {self} (its bits or num_bits is 8), which the kernels do not take"
        if self.format.kind == FP8 and self.group not in (None, SCALE_BLOCK):
            return f"{name} is {self}, and the kernels take groups of {SCALE_BLOCK}"
        return None

    @property
    def fits_linear(self) -> bool:
        """Whether `lora.linear` takes it. Only experts take FP8 scales in 1x128 blocks."""
        by_row_blocks = self.format.kind == FP8 and self.group and self.height == 1
        return not (self.why_not("") or by_row_blocks)

    def __str__(self) -> str:
        if self.height is None:
            return f"{self.format.name} with one scale"
        if self.group is None:
            return f"{self.format.name} with a scale for each row"
        if self.height > 1:
            return f"{self.format.name} in {self.height}x{self.group} blocks"
        return f"{self.format.name} in groups of {self.group}"
