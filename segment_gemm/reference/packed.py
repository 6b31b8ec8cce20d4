"""The layout of packed 4-bit weights, and the values that it stands for.

For weights [E, N, K], with K padded to steps of 128:

    words   int16 [E, steps, N * 32]. In a step, word i of a row holds k = i, i + 32, i + 64 and
            i + 96. So a tile loads like any 16-bit operand, and each of the four places is a
            32-wide slice of K that is already in the layout that the tensor cores take.
    scales  int32 [E, 1 + words, N]. A row's first word is its fp32 multiplier. The others hold a
            field for each group, lowest bits first. An asynchronous copy moves at least 4 bytes.

A weight is code * its group's scale * its row's multiplier. The first product is made in the dtype
of x, so the multiplier is chosen to keep that product inside the range of fp16.

Saved weights have this layout. To change it, raise VERSION and convert the earlier ones on loading.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from segment_gemm.runtime import calls
from segment_gemm.scheduler.formats import PACKED_K, PACKED_WORDS, Encoding

VERSION = 1
E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # and bit 3 is the sign
LARGEST_E8M0 = 254  # the field of a row's largest MXFP4 scale, which stands for 2
SCALE_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}

# For each of a word's four codes, where its bits 0 to 3 are. Shifting left by 0, 3 or 6 brings an
# E2M1 code to the sign, the two lowest exponent bits and the top mantissa bit of a bf16. The fourth
# code takes the bits that are left.
BIT_PLACES = {
    "int4": ((0, 1, 2, 3), (4, 5, 6, 7), (8, 9, 10, 11), (12, 13, 14, 15)),
    "e2m1": ((6, 7, 8, 15), (3, 4, 5, 12), (0, 1, 2, 9), (13, 10, 11, 14)),
}


class Unpacked(NamedTuple):
    """The same information in plain order."""

    codes: Tensor  # uint8 [E, N, K]
    fields: Tensor  # int32 [E, N, groups]: a scale's bits, and any zero point above bit 16
    multipliers: Tensor  # fp32 [E, N]


def _moved(values: Tensor, sources: tuple[int, ...], targets: tuple[int, ...]) -> Tensor:
    """Bit sources[i] of each value, at targets[i]. Bits that move alike move together."""
    masks: dict[int, int] = {}
    for source, target in zip(sources, targets, strict=True):
        masks[target - source] = masks.get(target - source, 0) | 1 << target
    result = torch.zeros_like(values)
    for shift, mask in masks.items():
        signed = mask - 2**16 if mask >= 2**15 else mask
        result |= (values << shift if shift >= 0 else values >> -shift) & signed
    return result


def pack(plain: Unpacked, into: calls.Weights[Tensor]) -> None:
    encoding, k = into.encoding, into.depth
    codes = functional.pad(plain.codes, (0, -k % PACKED_K)).unflatten(2, (-1, 4, PACKED_WORDS))
    words = into.values.unflatten(2, (-1, PACKED_WORDS)).transpose(1, 2).zero_()
    for place, bits in enumerate(BIT_PLACES[encoding.codes]):
        words |= _moved(codes[:, :, :, place].short(), (0, 1, 2, 3), bits)

    per_word = 32 // encoding.field_bits
    missing = encoding.scale_words(k) * per_word - plain.fields.shape[2]
    fields = functional.pad(plain.fields, (0, missing)).unflatten(2, (-1, per_word))
    into.packed_scales[:, 0] = plain.multipliers.view(torch.int32)
    scales = into.packed_scales[:, 1:].transpose(1, 2).zero_()
    for place in range(per_word):
        scales |= fields[..., place] << place * encoding.field_bits


def unpack(packed: calls.Weights[Tensor]) -> Unpacked:
    encoding, k = packed.encoding, packed.depth
    words = packed.values.unflatten(2, (-1, PACKED_WORDS)).transpose(1, 2)
    places = [_moved(words, bits, (0, 1, 2, 3)).byte() for bits in BIT_PLACES[encoding.codes]]
    codes = torch.stack(places, 3).flatten(2)[..., :k]

    bits, scales = encoding.field_bits, packed.packed_scales[:, 1:].transpose(1, 2)
    mask = 2**bits - 1 if bits < 32 else -1
    fields = torch.stack([scales >> shift & mask for shift in range(0, 32, bits)], 3).flatten(2)
    multipliers = packed.packed_scales[:, 0].view(torch.float32)
    return Unpacked(codes, fields[..., : -(-k // encoding.group)], multipliers)


def _scales(fields: Tensor, encoding: Encoding) -> Tensor:
    if encoding.scale == "e8m0":
        return torch.exp2(fields - (LARGEST_E8M0 - 1.0))
    if encoding.scale == "e5m3":  # the top of an fp16 with no sign
        return (fields << 7).short().view(torch.float16).float() * 2.0**-14
    return fields.short().view(SCALE_DTYPES[encoding.scale]).float()


def dequantize(packed: calls.Weights[Tensor]) -> Tensor:
    """fp32 [E, N, K]."""
    encoding, (codes, fields, multipliers) = packed.encoding, unpack(packed)

    def spread(by_group: Tensor) -> Tensor:
        return by_group.repeat_interleave(encoding.group, 2)[..., : packed.depth]

    if encoding.codes == "e2m1":
        values = multipliers.new_tensor([*E2M1, *(-value for value in E2M1)])[codes.int()]
    else:
        values = codes.float() - (spread(fields >> 16) if encoding.zero_points else 8)
    return values * spread(_scales(fields, encoding)) * multipliers[..., None]


def matrix(weights: calls.Weights[Tensor], index: int) -> Tensor:
    """One weight of a bank, dequantised if it is packed."""
    if weights.name:
        return dequantize(weights.narrow(index, 1))[0]
    return weights.values[index]
