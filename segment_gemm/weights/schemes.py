"""What a checkpoint's quantisation settings say of each matrix, and which of them are refused."""

import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

from segment_gemm.scheduler.formats import SCALE_BLOCK

from . import stored
from .hub import Config, language_model, sections, setting
from .regexes import Regexes
from .settings import check_keys, refusal
from .stored import Scheme, StoredFormat

MODELOPT_FILE = "hf_quant_config.json"
KEYS = ("quantization_config", "compression_config")
MAX_TRIED = 1024  # the patterns that one matrix's name is matched with
FP8_BLOCK_SHAPES = ([SCALE_BLOCK, SCALE_BLOCK], [1, SCALE_BLOCK])

Choice = TypeVar("Choice")
SchemeOf = Callable[[str], Scheme]  # from the whole name of a matrix that is stored quantised


def _choose(key: str, value: Any, choices: dict[str, Choice]) -> Choice:
    """Libraries differ in the case of these names."""
    for name, choice in choices.items():
        if str(value).lower() == name.lower():
            return choice
    raise refusal(key, value, " or ".join(choices))


def _require(settings: Config, key: str, wanted: Any, default: Any = None) -> None:
    if (value := setting(settings, key, type(wanted), default)) != wanted:
        raise refusal(key, value, repr(wanted))


def _first(settings: Config, *keys: str, default: Any = None) -> Any:
    return next((settings[key] for key in keys if settings.get(key) is not None), default)


def _aliases(name: str) -> set[str]:
    """A multimodal model's settings may have been written for its language model alone."""
    return {name, name.replace("language_model.", "", 1)}


def _objects(settings: Config, key: str) -> Config:
    """A setting that maps names to objects."""
    named: Config = setting(settings, key, dict, {})
    for name, value in named.items():
        if not isinstance(value, dict):
            raise refusal(f"{key}[{name!r:.80}]", value, "an object")
    return named


class _Patterns:
    """Settings may have a regex for each matrix of the model, so not all are tried on each name.

    One with no alternative or optional part can match only names that have the numbers of the
    layer and the expert that it spells out.
    """

    _PLAIN = re.compile(r"[\w.\\^$*+]*")
    _NUMBER = re.compile(r"(?<=[a-z])\\?\.(\d+)(?=\\?\.[a-z])")

    def __init__(self, key: str, patterns: Iterable[str]) -> None:
        self._key, self._regexes = key, Regexes(key)
        self._by_numbers: dict[tuple[str, ...], list[tuple[int, str]]] = {}
        for place, pattern in enumerate(patterns):
            numbers = self._NUMBER.findall(pattern) if self._PLAIN.fullmatch(pattern) else []
            self._by_numbers.setdefault(tuple(numbers[-2:]), []).append((place, pattern))

    def first(self, name: str) -> int | None:
        """The place of the first that matches."""
        numbers = re.findall(r"\d+", name)[-8:]
        subsets = {some for size in range(3) for some in itertools.combinations(numbers, size)}
        tried = sorted(each for some in subsets for each in self._by_numbers.get(some, ()))
        if len(tried) > MAX_TRIED:
            raise ValueError(
                f"the quantisation's {self._key} has {len(tried)} patterns that could match it; "
                f"it should have at most {MAX_TRIED}"
            )
        for place, pattern in tried:
            if any(self._regexes.matches(pattern, alias) for alias in _aliases(name)):
                return place
        return None


def _int4_group(size: int | None) -> int | None:
    if size is None or (size != -1 and (not 0 < size < 2**31 or size % 32)):
        raise refusal("group_size", size, "a multiple of 32, or -1 for whole rows")
    return None if size == -1 else size


def _fp8_blocks(key: str, shape: Any) -> Scheme:
    if shape not in FP8_BLOCK_SHAPES:
        raise refusal(key, shape, " or ".join(map(str, FP8_BLOCK_SHAPES)))
    return Scheme(stored.FP8_BLOCKS, group=SCALE_BLOCK, height=int(shape[0]))


def _layout(
    settings: Config, keys: Iterable[str], choices: dict[str, StoredFormat]
) -> StoredFormat:
    """Releases of a library have different keys for the layout. With none, it is the first."""
    named = {key: settings[key] for key in keys if settings.get(key) is not None}
    first, *others = [_choose(*item, choices) for item in named.items()] or [*choices.values()][:1]
    if any(other is not first for other in others):
        raise ValueError(f"the quantisation's settings name different layouts: {named}")
    return first


_FP8_FORMATS = ("fmt", "format", "checkpoint_format")
_FP8_TENSOR = Scheme(stored.FP8_TENSOR, height=None)


def _fp8(settings: Config) -> SchemeOf:
    _require(settings, "bits", 8, default=8)
    _layout(
        settings, _FP8_FORMATS, dict.fromkeys(("e4m3", "float8_e4m3fn", "fp8"), stored.FP8_BLOCKS)
    )
    if "weight_scale_method" in settings:  # GPTQModel's, whose scales divide unless it says not
        _require(settings, "weight_scale_semantics", "multiplier", default="inverse")
    block = settings.get("weight_block_size")
    scheme = _FP8_TENSOR if block is None else _fp8_blocks("weight_block_size", block)
    return lambda name: scheme


def _mxfp4(settings: Config) -> SchemeOf:
    return lambda name: Scheme(stored.GPT_OSS_MXFP4, 32)


def _modelopt(settings: Config) -> SchemeOf:
    inner = setting(settings, "quantization", dict, {})
    check_keys(inner, ("quant_method", *METHODS["modelopt"].keys))
    settings = settings | inner
    algorithms = {"NVFP4": Scheme(stored.MODELOPT_NVFP4, 16), "FP8": _FP8_TENSOR}
    scheme = _choose("quant_algo", settings.get("quant_algo"), algorithms)
    if scheme.group:
        _require(settings, "group_size", scheme.group, default=scheme.group)
    return lambda name: scheme


def _with_overrides(settings: Config) -> Callable[[str], Config]:
    """By the first pattern of GPTQModel's `dynamic` that matches. One with "-:" skips a module."""
    dynamic = setting(settings, "dynamic", dict, {})
    kept = {"dynamic": {key: own for key, own in dynamic.items() if not key.startswith("-:")}}
    rules = _objects(kept, "dynamic")
    patterns = _Patterns("dynamic", (key.removeprefix("+:") for key in rules))
    overrides = list(rules.values())

    def settings_of(name: str) -> Config:
        if (place := patterns.first(name)) is None:
            return settings
        check_keys(own := overrides[place], ("bits", "group_size", "sym"))
        return settings | dict(own)

    return settings_of


def _awq(settings: Config) -> SchemeOf:
    if (backend := settings.get("backend")) == "llm-awq":  # its tensors are laid out otherwise
        raise refusal("backend", backend, "autoawq")
    format = _layout(settings, ("version", "format", "checkpoint_format"), {"gemm": stored.AWQ})
    settings_of = _with_overrides(settings)

    def scheme_of(name: str) -> Scheme:
        own = settings_of(name)
        _require(own, "bits", 4, default=own.get("w_bit"))
        size = setting(own, "group_size", int, default=setting(own, "q_group_size", int))
        return Scheme(format, _int4_group(size))

    return scheme_of


def _gptq(settings: Config) -> SchemeOf:
    _require(settings, "is_marlin_format", False, default=False)
    layouts = {"gptq": stored.GPTQ, "gptq_v2": stored.GPTQ_V2}
    format = _layout(settings, ("checkpoint_format", "format"), layouts)
    settings_of = _with_overrides(settings)

    def scheme_of(name: str) -> Scheme:
        own = settings_of(name)
        _require(own, "bits", 4)
        symmetric = setting(own, "sym", bool, False)
        return Scheme(format, _int4_group(setting(own, "group_size", int)), symmetric=symmetric)

    return scheme_of


def _ct_int4(weights: Config) -> Scheme:
    format = stored.CT_INT4
    if not setting(weights, "symmetric", bool, True):
        format = format.replacing(zero_points=stored.CT_ZERO_POINTS)
    if weights.get("actorder") in ("group", "dynamic", True):
        format = format.replacing(groups=stored.CT_GROUPS)
    sizes = {"group": setting(weights, "group_size", int), "channel": -1}
    return Scheme(format, _int4_group(_choose("strategy", weights.get("strategy"), sizes)))


def _ct_fp4(format: StoredFormat, group: int) -> Callable[[Config], Scheme]:
    def scheme_of(weights: Config) -> Scheme:
        _require(weights, "group_size", group)
        return Scheme(format, group)

    return scheme_of


def _ct_fp8(weights: Config) -> Scheme:
    strategies: dict[str, Callable[[], Scheme]] = {
        "block": lambda: _fp8_blocks("block_structure", weights.get("block_structure")),
        "group": lambda: _fp8_blocks("[1, group_size]", [1, weights.get("group_size")]),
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
_WEIGHT_KEYS = (
    *("type", "num_bits", "symmetric", "strategy", "group_size", "block_structure", "actorder"),
)


class _ConfigGroups:
    """Finds a matrix's group by its name or a parent's, then by a pattern, then by its class."""

    def __init__(self, groups: Iterable[Config]) -> None:
        weighted = [group for group in groups if setting(group, "weights", dict)]
        self._by_target: dict[str, Config] = {}
        for group in weighted:
            if not all(isinstance(t, str) for t in setting(group, "targets", list, [])):
                raise refusal("targets", group["targets"], "a list of names")
            self._by_target |= dict.fromkeys(group.get("targets") or (), group)
        self._regexes = sorted(target for target in self._by_target if target.startswith("re:"))
        self._patterns = _Patterns("config_groups", (target[3:] for target in self._regexes))
        alike = weighted and all(group["weights"] == weighted[0]["weights"] for group in weighted)
        self._only = weighted[0] if alike else None

    def _targets(self, name: str) -> Iterator[str]:
        for depth in range(name.count(".") + 1):
            yield from sorted(alias.rsplit(".", depth)[0] for alias in _aliases(name))
        if (place := self._patterns.first(name)) is not None:
            yield self._regexes[place]
        yield "Linear"

    def of(self, name: str) -> Config:
        for target in self._targets(name):
            if target in self._by_target:
                return self._by_target[target]
        if self._only is None:
            raise ValueError(
                "the quantisation's config_groups have no target that matches it and has weights"
            )
        return self._only


def _compressed_tensors(settings: Config) -> SchemeOf:
    sparsity = setting(settings, "sparsity_config", dict, {})
    if (sparse := sparsity.get("format")) not in (None, "dense"):
        raise refusal("sparsity_config.format", sparse, "dense")
    transforms = _objects(setting(settings, "transform_config", dict, {}), "config_groups")
    for use in (use for each in transforms.values() for use in setting(each, "apply", list, [])):
        where = use.get("location") if isinstance(use, dict) else None
        if where not in ("weight_input", "weight_output"):
            raise ValueError(
                f"the quantisation's transform_config rotates at run time (it has {use!r:.80} in "
                "apply), which MoE cannot do; use a checkpoint whose rotations are in its weights"
            )
    groups = _ConfigGroups(_objects(settings, "config_groups").values())

    def scheme_of(name: str) -> Scheme:
        check_keys(group := groups.of(name), ("format", "targets", "weights"))
        check_keys(group["weights"], _WEIGHT_KEYS)
        compressor = _choose("format", group.get("format") or settings.get("format"), _COMPRESSORS)
        _require(group["weights"], "type", compressor.type, default="int")
        _require(group["weights"], "num_bits", compressor.num_bits)
        if compressor.type == "float":
            _require(group["weights"], "symmetric", True, default=True)
        return compressor.scheme_of(group["weights"])

    return scheme_of


class _Quantizer(NamedTuple):
    """A `quant_method`."""

    open: Callable[[Config], SchemeOf]  # refuses what no layer of the model could be read with
    keys: tuple[str, ...]  # those that it reads, or that repeat what it reads


_GPTQ_KEYS = ("bits", "group_size", "sym", "dynamic", "format", "checkpoint_format")
METHODS = {
    "awq": _Quantizer(_awq, (*_GPTQ_KEYS, "w_bit", "q_group_size")),
    "compressed-tensors": _Quantizer(
        _compressed_tensors, ("format", "config_groups", "sparsity_config", "transform_config")
    ),
    "fp8": _Quantizer(
        _fp8,
        (*_FP8_FORMATS, "weight_block_size", "weight_scale_method", "bits", "group_size", "sym"),
    ),
    "gptq": _Quantizer(_gptq, (*_GPTQ_KEYS, "is_marlin_format")),
    "modelopt": _Quantizer(
        _modelopt, ("quantization", "quant_algo", "group_size", "config_groups")
    ),
    "mxfp4": _Quantizer(_mxfp4, ()),
}
# Older files have no quant_method, and one of these keys.
IMPLIED_METHODS = {
    "quantization": "modelopt",
    "quant_algo": "modelopt",
    "config_groups": "compressed-tensors",
}


def settings_in(config: Config) -> Config | None:
    """Those of config.json. The language model's own come first."""
    places = language_model(config), *sections(config)
    return next(filter(None, (setting(own, key, dict) for own in places for key in KEYS)), None)


class Quantization:
    """A checkpoint's settings. They say how a matrix is quantised, and its tensors say whether."""

    def __init__(self, settings: Config) -> None:
        implied = next((name for key, name in IMPLIED_METHODS.items() if key in settings), None)
        name = _first(settings, "quant_method", default=implied)
        method = _choose("quant_method", name, METHODS)
        self._scheme_of = method.open(settings)
        _require(settings, "method", name, default=name)  # GPTQModel's name for it
        check_keys(settings, ("quant_method", "method", *method.keys))

    @classmethod
    def of(cls, config: Config) -> "Quantization | None":
        if (settings := settings_in(config)) is None:
            return None
        for section in sections(config):
            if section.get("expert_dtype") == "fp4":
                raise refusal("expert_dtype", "fp4", "that of the model's other weights")
        return cls(settings)

    def scheme_of(self, name: str) -> Scheme:
        try:
            return self._scheme_of(name)
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from error
