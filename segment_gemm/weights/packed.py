"""4-bit weights: the value that the GEMMs take, and the call that makes it from a checkpoint's."""

import json
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from segment_gemm.reference import packed as layout
from segment_gemm.runtime import calls, checks
from segment_gemm.scheduler.formats import ENCODINGS, PACKED_K, PACKED_WORDS, int4_name
from segment_gemm.scheduler.tiles import ceil_div

_BYTES_AT_ONCE = 2**22  # of codes; small experts are packed together, and others one at a time
_INT4_EXPONENT = 12  # a row's scales are brought below 2^12, so that 15 times one is a finite fp16


class PackedWeights(nn.Module):
    """4-bit weights [E, N, K] in the kernels' layout, from `pack_4bit`.

    It moves with `.to(device)`, and serves x of any dtype. Its `state_dict` states the layout's
    version. The constructor makes an uninitialised one to load that into, from the `shape` and the
    `encoding` of the one that was saved.
    """

    words: Tensor
    scales: Tensor

    def __init__(
        self, shape: Sequence[int], encoding: str, device: torch.device | str | int | None = None
    ) -> None:
        super().__init__()
        if encoding not in ENCODINGS:
            raise ValueError(f"encoding is {encoding!r}; it should be one of {list(ENCODINGS)}")
        if len(shape) != 3:
            raise ValueError(f"shape is {tuple(shape)}; it should be (E, N, K)")
        count, n, k = (checks.count("a size of the weights", size, least=1) for size in shape)
        self.shape, self.encoding, self.version = (
            torch.Size((count, n, k)),
            encoding,
            layout.VERSION,
        )
        own = ENCODINGS[encoding]
        words = torch.empty(count, own.steps(k), n * PACKED_WORDS, dtype=torch.int16, device=device)
        self.register_buffer("words", words)
        scales = torch.empty(count, 1 + own.scale_words(k), n, dtype=torch.int32, device=device)
        self.register_buffer("scales", scales)

    @property
    def device(self) -> torch.device:
        return self.words.device

    @property
    def is_meta(self) -> bool:
        return self.words.is_meta

    @property
    def group_size(self) -> int:
        return ENCODINGS[self.encoding].group

    def dequantize(self) -> Tensor:
        """The weights in fp32."""
        result = self.words.new_empty(self.shape, dtype=torch.float32)
        for expert, matrix in enumerate(result):
            matrix.copy_(layout.matrix(opened(self), expert))
        return result

    def put(self, expert: int, one: "PackedWeights", *, row: int = 0) -> None:
        """Overwrite an expert's rows from `row` with the only expert of `one`, from any device."""
        (count, rows, k), (experts, n, depth) = one.shape, self.shape
        checks.count("expert", expert, 0, experts - 1)
        if (one.encoding, count, k) != (self.encoding, 1, depth) or not 0 <= row <= n - rows:
            raise ValueError(f"{one} cannot go in an expert of {self} from row {row}")
        self.words[expert].narrow(1, row * PACKED_WORDS, rows * PACKED_WORDS).copy_(one.words[0])
        self.scales[expert].narrow(1, row, rows).copy_(one.scales[0])

    def part(self, experts: range, rows: Sequence[int], columns: range) -> "PackedWeights":
        """A copy of some of the weights. `columns` is a run that starts at the start of a group."""
        first, offset = divmod(columns.start, self.group_size)
        if offset or columns.step != 1 or not 0 <= columns.start < columns.stop <= self.shape[2]:
            raise ValueError(
                f"columns is {columns}; it should be a run within the {self.shape[2]} columns that "
                f"starts at a multiple of {self.group_size}"
            )
        result = PackedWeights((len(experts), len(rows), len(columns)), self.encoding, self.device)
        chosen = torch.tensor(rows, device=self.device)
        groups = slice(first, ceil_div(columns.stop, self.group_size))
        for at, expert in enumerate(experts):
            whole = layout.unpack(opened(self).narrow(expert, 1))
            some = layout.Unpacked(
                codes=whole.codes[:, chosen, columns.start : columns.stop],
                fields=whole.fields[:, chosen, groups],
                multipliers=whole.multipliers[:, chosen],
            )
            layout.pack(some, opened(result).narrow(at, 1))
        return result

    def extra_repr(self) -> str:
        return f"{list(self.shape)}, {self.encoding}"

    def _description(self) -> dict[str, Any]:
        return {"version": self.version, "encoding": self.encoding, "shape": list(self.shape)}

    def get_extra_state(self) -> Tensor:
        """JSON in a tensor, since safetensors saves nothing else."""
        text = json.dumps(self._description()).encode()
        return torch.tensor(list(text), dtype=torch.uint8, device="cpu")

    def set_extra_state(self, state: Tensor) -> None:
        """`check_saved` has found it equal to this module's own."""

    def check_saved(self, state_dict: dict[str, Any], prefix: str) -> None:
        """Raises unless the entries under `prefix`, if there are any, can be loaded whole."""
        keys = [prefix + name for name in ("words", "scales", "_extra_state")]
        if len(missing := [key for key in keys if key not in state_dict]) == len(keys):
            return
        if missing:
            raise ValueError(f"the state has no {missing[0]}, without which {self} cannot be read")
        try:
            saved = json.loads(bytes(state_dict[keys[2]].tolist()))
        except (TypeError, ValueError) as error:
            raise ValueError(f"{keys[2]} is damaged; it should be JSON in uint8") from error
        if saved != self._description():
            raise ValueError(f"{keys[2]} describes {saved}; it should be {self._description()}")
        for key, own in zip(keys, (self.words, self.scales), strict=False):
            checks.tensor(key, state_dict[key], 3, (own.dtype,))
            checks.shape(key, state_dict[key], tuple(own.shape))

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:  # type: ignore[override]
        self.check_saved(state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *args)


def fields_of(weights: Any, scale: Tensor | None, scale_name: str) -> tuple[Any, Any, str, int]:
    """Those of a `calls.Weights`, from a call's arguments: a tensor and its scales, or 4 bits."""
    if type(weights) is not PackedWeights:
        return weights, scale, "", 0
    if scale is not None:
        raise ValueError(f"{scale_name} is for FP8 weights, and these are 4-bit; leave it out")
    return weights.words, weights.scales, weights.encoding, weights.shape[2]


def opened(weights: PackedWeights) -> calls.Weights[Tensor]:
    return calls.Weights(weights.words, weights.scales, weights.encoding, weights.shape[2])


def _int4(codes: Tensor, scales: Tensor) -> layout.Unpacked:
    exact = scales.double()
    finite = exact.isfinite()
    exact = exact.where(finite, 0)
    multipliers = torch.exp2(exact.abs().amax(2).frexp().exponent.double() - _INT4_EXPONENT)
    stored = torch.bfloat16 if scales.dtype == torch.bfloat16 else torch.float16
    fields = (exact / multipliers[..., None]).to(stored).view(torch.int16).int() & 0xFFFF
    return layout.Unpacked(codes, fields, multipliers.where(finite.all(2), math.nan).float())


def _by_group(codes: Tensor, groups: int, group: int) -> Tensor:
    padded = nn.functional.pad(codes, (0, groups * group - codes.shape[2]))
    return padded.unflatten(2, (groups, group))


def _mxfp4(codes: Tensor, scales: Tensor) -> layout.Unpacked:
    """A group of zeros may have any scale, so it must not set its row's multiplier."""
    exponents = scales.view(torch.uint8).int()
    used = (_by_group(codes, scales.shape[2], ENCODINGS["mxfp4"].group) & 7).amax(3) > 0
    largest = (exponents * used).amax(2).clamp(max=layout.LARGEST_E8M0)
    fields = (exponents + layout.LARGEST_E8M0 - largest[..., None]).clamp(max=layout.LARGEST_E8M0)
    multipliers = torch.exp2(largest.double() - 128).where((exponents < 255).all(2), math.nan)
    return layout.Unpacked(codes, fields, multipliers.float())


def _nvfp4(codes: Tensor, scales: Tensor) -> layout.Unpacked:
    """With five exponent bits no scale is subnormal. Its sign, and a zero, go into the codes."""
    values = scales.half()
    finite = values.isfinite()
    grouped = _by_group(codes, scales.shape[2], ENCODINGS["nvfp4"].group)
    grouped = (grouped ^ (values < 0).byte()[..., None] * 8) * (values != 0)[..., None]
    fields = (values.abs().where(finite, 0) * 2**7).view(torch.int16).int() >> 7
    multipliers = torch.where(finite.all(2), 2.0**7, math.nan).float()
    return layout.Unpacked(grouped.flatten(2)[..., : codes.shape[2]], fields, multipliers)


class _Conversion(NamedTuple):
    """A format as checkpoints store it."""

    scale_dtypes: tuple[torch.dtype, ...]
    convert: Callable[[Tensor, Tensor], layout.Unpacked]


_CONVERSIONS = {
    "int4": _Conversion(checks.FLOATS, _int4),
    "mxfp4": _Conversion((torch.uint8, torch.float8_e8m0fnu), _mxfp4),
    "nvfp4": _Conversion((torch.float8_e4m3fn,), _nvfp4),
}


def _group_size(format: str, given: int | None, k: int, groups: int) -> int:
    if format != "int4":
        if given not in (None, fixed := ENCODINGS[format].group):
            raise ValueError(f"group_size is {given}; for {format} it should be {fixed} or None")
        return fixed
    if given is None and (not groups or k % groups):
        raise ValueError(
            f"scales has {groups} groups, which do not divide K = {k}; pass group_size"
        )
    size = k // groups if given is None else checks.count("group_size", given, least=1)
    if size % 32 and size < k:
        raise ValueError(f"the group size is {size}; it should be a multiple of 32, or K = {k}")
    return size


@torch.no_grad()
def pack_4bit(
    codes: Tensor,
    scales: Tensor,
    format: str,
    *,
    group_size: int | None = None,
    zero_points: Tensor | None = None,
    global_scale: Tensor | None = None,
) -> PackedWeights:
    """Repack quantised weights [E, N, K] once, on their own device, for the GEMMs to take.

        "int4"    (code - zero point) * scale, with scales in fp16, bf16 or fp32
        "mxfp4"   e2m1(code) * 2^(scale - 127), with a uint8 scale for each 32 of K
        "nvfp4"   e2m1(code) * scale, with a float8_e4m3fn scale for each 16 of K

    Args:
        codes: uint8 [E, N, K / 2], with even k in the low four bits.
        scales: [E, N, groups]. A row's last group may be short. fp32 is rounded to 11 bits.
        group_size: for "int4", a multiple of 32, or K. By default K / groups.
        zero_points: for "int4", uint8 [E, N, groups], from 0 to 15. By default 8.
        global_scale: a further fp32 multiplier, [E] or [E, N].
    """
    if not isinstance(format, str) or format not in _CONVERSIONS:
        raise ValueError(f"format is {format!r}; it should be one of {list(_CONVERSIONS)}")
    checks.tensor("codes", codes, 3, (torch.uint8,))
    checks.tensor("scales", scales, 3, _CONVERSIONS[format].scale_dtypes, codes.device)
    (count, n, _), k = codes.shape, checks.count("K", 2 * codes.shape[2], least=1)
    size = _group_size(format, group_size, k, scales.shape[2])
    checks.shape("scales", scales, (count, n, ceil_div(k, size)))
    if zero_points is not None:
        _check_zero_points(zero_points, scales, format)
    if global_scale is not None:
        ndim = 2 if checks.ndim_of(global_scale) == 2 else 1
        checks.tensor("global_scale", global_scale, ndim, (torch.float32,), codes.device)
        checks.shape("global_scale", global_scale, (count, n)[:ndim])

    encoding = format
    if format == "int4":  # a longer group repeats its scale
        group = PACKED_K if size >= k else math.gcd(size, PACKED_K)
        stored = "bf16" if scales.dtype == torch.bfloat16 else "fp16"
        encoding = int4_name(group, stored, zero_points is not None)
    result = PackedWeights((count, n, k), encoding, codes.device)
    if codes.is_meta:
        return result
    source_group = torch.arange(0, k, result.group_size, device=codes.device) // size
    at_once = max(_BYTES_AT_ONCE // codes[0].numel(), 1)
    for start in range(0, count, at_once):
        own = slice(start, start + at_once)
        nibbles = torch.stack((codes[own] & 15, codes[own] >> 4), 3).flatten(2)
        nibbles, fields, multipliers = _CONVERSIONS[format].convert(nibbles, scales[own])
        if zero_points is not None:
            fields |= zero_points[own].int() << 16
        if global_scale is not None:
            multipliers *= global_scale[own].reshape(len(multipliers), -1)
        plain = layout.Unpacked(nibbles, fields[..., source_group], multipliers)
        layout.pack(plain, opened(result).narrow(start, len(multipliers)))
    return result


def _check_zero_points(zero_points: Tensor, scales: Tensor, format: str) -> None:
    if format != "int4":
        raise ValueError(f"zero_points is for int4, and the format is {format}; it should be None")
    checks.tensor("zero_points", zero_points, 3, (torch.uint8,), scales.device)
    checks.shape("zero_points", zero_points, tuple(scales.shape))
    if zero_points.numel() and not zero_points.is_meta and (most := int(zero_points.max())) > 15:
        raise ValueError(f"zero_points holds {most}; it should hold one value of 0 to 15 in a byte")
