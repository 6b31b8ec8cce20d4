"""What a checkpoint's quantisation settings say of each matrix, and which of them are refused."""

import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

import regex

from segment_gemm.scheduler.formats import SCALE_BLOCK

from . import stored
from .hub import Config, language_model, sections
from .stored import Format, Scheme

MODELOPT_FILE = "hf_quant_config.json"
KEYS = ("quantization_config", "compression_config")
PATTERN_SECONDS = 1.0  # for one regex on one name
FP8_BLOCK_SHAPES = ([SCALE_BLOCK, SCALE_BLOCK], [1, SCALE_BLOCK])

Choice = TypeVar("Choice")
SchemeOf = Callable[[str], Scheme]  # from the whole name of a matrix that is stored quantised


def _refusal(key: str, value: Any, wanted: str) -> ValueError:
    return ValueError(
        f"the quantisation's {key} is {value!r}, which MoE cannot read; it should be {wanted}"
    )


def _choose(key: str, value: Any, choices: dict[str, Choice]) -> Choice:
    """Libraries differ in the case of these names."""
    for name, choice in choices.items():
        if str(value).lower() == name.lower():
            return choice
    raise _refusal(key, value, " or ".join(choices))


def _require(settings: Config, key: str, wanted: Any, default: Any = None) -> None:
    if (value := _first(settings, key, default=default)) != wanted:
        raise _refusal(key, value, repr(wanted))


def _first(settings: Config, *keys: str, default: Any = None) -> Any:
    return next((settings[key] for key in keys if settings.get(key) is not None), default)


def _aliases(name: str) -> set[str]:
    """A multimodal model's settings may have been written for its language model alone."""
    return {name, name.replace("language_model.", "", 1)}


# Settings may list a pattern for each matrix of the model, which is more than regex's cache holds.
_compiled = functools.lru_cache(maxsize=2**16)(regex.compile)


def _matches(pattern: str, name: str) -> bool:
    try:
        match = _compiled(pattern).match
        return any(match(alias, timeout=PATTERN_SECONDS) for alias in _aliases(name))
    except (regex.error, OverflowError, RecursionError, TimeoutError) as error:
        raise ValueError(f"the quantisation's pattern {pattern!r:.80} fails: {error}") from error


def _int4_group(size: Any) -> int | None:
    if type(size) is not int or (size != -1 and (size < 1 or size % 32)):
        raise _refusal("group_size", size, "a multiple of 32, or -1 for whole rows")
    return None if size == -1 else size


def _fp8_blocks(key: str, shape: Any) -> Scheme:
    if shape not in FP8_BLOCK_SHAPES:
        raise _refusal(key, shape, " or ".join(map(str, FP8_BLOCK_SHAPES)))
    return Scheme(stored.FP8_BLOCKS, group=SCALE_BLOCK, height=int(shape[0]))


def _layout(settings: Config, keys: Iterable[str], choices: dict[str, Format]) -> Format:
    """Releases of a library have different keys for the layout. With none, it is the first."""
    named = {key: settings[key] for key in keys if settings.get(key) is not None}
    first, *others = [_choose(*item, choices) for item in named.items()] or [*choices.values()][:1]
    if any(other is not first for other in others):
        raise ValueError(f"the quantisation's settings name different layouts: {named}")
    return first


_FP8_TENSOR = Scheme(stored.FP8_TENSOR, height=None)


def _fp8(settings: Config) -> SchemeOf:
    block = settings.get("weight_block_size")
    scheme = _FP8_TENSOR if block is None else _fp8_blocks("weight_block_size", block)
    return lambda name: scheme


def _mxfp4(settings: Config) -> SchemeOf:
    return lambda name: Scheme(stored.GPT_OSS_MXFP4, 32)


def _modelopt(settings: Config) -> SchemeOf:
    settings = settings | (settings.get("quantization") or {})
    algorithms = {"NVFP4": Scheme(stored.MODELOPT_NVFP4, 16), "FP8": _FP8_TENSOR}
    scheme = _choose("quant_algo", settings.get("quant_algo"), algorithms)
    if scheme.group:
        _require(settings, "group_size", scheme.group, default=scheme.group)
    return lambda name: scheme


def _with_overrides(settings: Config, name: str) -> Config:
    """The first pattern of GPTQModel's `dynamic` that matches. One with "-:" skips a module."""
    for pattern, overrides in (settings.get("dynamic") or {}).items():
        if not pattern.startswith("-:") and _matches(pattern.removeprefix("+:"), name):
            return settings | overrides
    return settings


def _awq(settings: Config) -> SchemeOf:
    format = _layout(settings, ("version", "format", "checkpoint_format"), {"gemm": stored.AWQ})

    def scheme_of(name: str) -> Scheme:
        own = _with_overrides(settings, name)
        _require(own, "bits", 4, default=own.get("w_bit"))
        return Scheme(format, _int4_group(_first(own, "group_size", "q_group_size")))

    return scheme_of


def _gptq(settings: Config) -> SchemeOf:
    _require(settings, "is_marlin_format", False, default=False)
    layouts = {"gptq": stored.GPTQ, "gptq_v2": stored.GPTQ_V2}
    format = _layout(settings, ("checkpoint_format", "format"), layouts)

    def scheme_of(name: str) -> Scheme:
        own = _with_overrides(settings, name)
        _require(own, "bits", 4)
        return Scheme(format, _int4_group(own.get("group_size")), symmetric=own.get("sym") is True)

    return scheme_of


def _ct_int4(weights: Config) -> Scheme:
    format = stored.CT_INT4
    if not weights.get("symmetric", True):
        format = format.replacing(zero_points=stored.CT_ZERO_POINTS)
    if weights.get("actorder") in ("group", "dynamic", True):
        format = format.replacing(groups=stored.CT_GROUPS)
    sizes = {"group": weights.get("group_size"), "channel": -1}
    return Scheme(format, _int4_group(_choose("strategy", weights.get("strategy"), sizes)))


def _ct_fp4(format: Format, group: int) -> Callable[[Config], Scheme]:
    def scheme_of(weights: Config) -> Scheme:
        _require(weights, "group_size", group)
        return Scheme(format, group)

    return scheme_of


def _ct_fp8(weights: Config) -> Scheme:
    strategies: dict[str, Callable[[], Scheme]] = {
        "block": lambda: _fp8_blocks("block_structure", weights.get("block_structure")),
        "group": lambda: _fp8_blocks("block of one group", [1, weights.get("group_size")]),
        "channel": lambda: Scheme(stored.FP8_BLOCKS),
        "tensor": lambda: _FP8_TENSOR,
    }
    return _choose("strategy", weights.get("strategy"), strategies)()


class _Compressor(NamedTuple):
    """A `format` of compressed-tensors, and what it must hold."""

    type: str
    num_bits: int
    scheme_of: Callable[[Config], Scheme]  # from a config group's `weights`


_COMPRESSORS = {
    "pack-quantized": _Compressor("int", 4, _ct_int4),
    "mxfp4-pack-quantized": _Compressor("float", 4, _ct_fp4(stored.CT_MXFP4, 32)),
    "nvfp4-pack-quantized": _Compressor("float", 4, _ct_fp4(stored.CT_NVFP4, 16)),
    "float-quantized": _Compressor("float", 8, _ct_fp8),
    "naive-quantized": _Compressor("float", 8, _ct_fp8),
}


class _ConfigGroups:
    """Finds a matrix's group by its name or a parent's, then by a pattern, then by its class."""

    def __init__(self, groups: Iterable[Config]) -> None:
        self._groups = [group for group in groups if group.get("weights")]
        self._by_target = {t: group for group in self._groups for t in group.get("targets") or ()}
        self._patterns = sorted(target for target in self._by_target if target.startswith("re:"))

    def _targets(self, name: str) -> Iterator[str]:
        for depth in range(name.count(".") + 1):
            yield from sorted(alias.rsplit(".", depth)[0] for alias in _aliases(name))
        yield from (target for target in self._patterns if _matches(target[3:], name))
        yield "Linear"

    def of(self, name: str) -> Config:
        for target in self._targets(name):
            if target in self._by_target:
                return self._by_target[target]
        groups = self._groups
        if groups and all(group["weights"] == groups[0]["weights"] for group in groups):
            return groups[0]
        raise ValueError("the quantisation's config_groups have no target that matches it")


def _compressed_tensors(settings: Config) -> SchemeOf:
    if (sparse := _first(settings.get("sparsity_config") or {}, "format")) not in (None, "dense"):
        raise _refusal("sparsity_config.format", sparse, "dense")
    transforms = (settings.get("transform_config") or {}).get("config_groups") or {}
    for use in (use for transform in transforms.values() for use in transform.get("apply") or ()):
        if (where := use.get("location")) not in ("weight_input", "weight_output"):
            raise ValueError(
                f"the quantisation's transform_config rotates at run time (location is {where!r}), "
                "which MoE cannot do; use a checkpoint whose rotations are all in its weights"
            )
    groups = _ConfigGroups((settings.get("config_groups") or {}).values())

    def scheme_of(name: str) -> Scheme:
        group = groups.of(name)
        compressor = _choose("format", group.get("format") or settings.get("format"), _COMPRESSORS)
        _require(group["weights"], "type", compressor.type, default="int")
        _require(group["weights"], "num_bits", compressor.num_bits)
        if compressor.type == "float":
            _require(group["weights"], "symmetric", True, default=True)
        return compressor.scheme_of(group["weights"])

    return scheme_of


# Each refuses what no layer of the model could be read with, before any tensor is fetched.
METHODS: dict[str, Callable[[Config], SchemeOf]] = {
    "awq": _awq,
    "compressed-tensors": _compressed_tensors,
    "fp8": _fp8,
    "gptq": _gptq,
    "modelopt": _modelopt,
    "mxfp4": _mxfp4,
}
# Older files have no quant_method, and one of these keys.
IMPLIED_METHODS = {
    "quantization": "modelopt",
    "quant_algo": "modelopt",
    "config_groups": "compressed-tensors",
}


@contextmanager
def _well_formed() -> Iterator[None]:
    """The settings are nested JSON, in which any value may have the wrong type."""
    try:
        yield
    except (AttributeError, TypeError) as error:
        raise ValueError(f"the quantisation's settings are malformed: {error}") from error


class Quantization:
    """A checkpoint's settings. They say how a matrix is quantised, and its tensors say whether."""

    def __init__(self, settings: Config) -> None:
        with _well_formed():
            implied = next((name for key, name in IMPLIED_METHODS.items() if key in settings), None)
            method = _first(settings, "quant_method", default=implied)
            self._scheme_of = _choose("quant_method", method, METHODS)(settings)

    @classmethod
    def of(cls, config: Config) -> "Quantization | None":
        """From config.json. The language model's own settings come first."""
        found = [section[key] for section in sections(config) for key in KEYS if section.get(key)]
        if not found:
            return None
        own = _first(language_model(config), *KEYS) or found[0]
        quantization = cls(own)
        for section in (*sections(config), own):
            if section.get("expert_dtype") == "fp4":
                raise _refusal("expert_dtype", "fp4", "that of the model's other weights")
        return quantization

    def scheme_of(self, name: str) -> Scheme:
        try:
            with _well_formed():
                return self._scheme_of(name)
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from error
