"""What a checkpoint's quantisation settings say of each matrix, and which of them are refused."""

import fnmatch
import re
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple, TypeVar

from segment_gemm.scheduler.formats import SCALE_BLOCK

from . import stored
from .hub import Config, Folder, language_model, sections, setting
from .regexes import Regexes
from .rules import Rules
from .settings import check_keys, refusal
from .stored import Scheme, StoredFormat

MODELOPT_FILE = "hf_quant_config.json"
KEYS = ("quantization_config", "compression_config")
SKIPPED = "ignore ignored_layers exclude exclude_modules modules_to_not_convert".split()
FP8_BLOCK_SHAPES = ([SCALE_BLOCK, SCALE_BLOCK], [1, SCALE_BLOCK])
# Settings may tell matrices apart by name. These are the usual ones of an expert's.
EXPERT_MATRICES = (
    "mlp.experts.0.down_proj",
    "block_sparse_moe.experts.0.w2",
    "feed_forward.experts.0.down_proj",
    "mixer.experts.0.down_proj",
)

Choice = TypeVar("Choice")
SchemeOf = Callable[[str], Scheme]  # from the whole name of a matrix that is stored quantised


class Unlisted(ValueError):
    """The settings describe matrices by name, and not this one."""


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


def _objects(settings: Config, key: str) -> Config:
    """A setting that maps names to objects."""
    named: Config = setting(settings, key, dict, {})
    for name, value in named.items():
        if not isinstance(value, dict):
            raise refusal(f"{key}[{name!r:.80}]", value, "an object")
    return named


def _int_group(size: int | None) -> int | None:
    if size is None or (size != -1 and (not 0 < size < 2**31 or size % 32)):
        raise refusal("group_size", size, "a multiple of 32, or -1 for whole rows")
    return None if size == -1 else size


def _fixed(scheme: Scheme) -> Callable[[Config], Scheme]:
    """For a format that has only one size of group."""

    def scheme_of(settings: Config) -> Scheme:
        _require(settings, "group_size", scheme.group, default=scheme.group)
        return scheme

    return scheme_of


def _fp8_blocks(key: str, shape: Any) -> Scheme:
    if shape not in FP8_BLOCK_SHAPES:
        raise refusal(key, shape, " or ".join(map(str, FP8_BLOCK_SHAPES)))
    return Scheme(stored.FP8_BLOCKS, group=SCALE_BLOCK, height=int(shape[0]))


def _layout(settings: Config, keys: Iterable[str], choices: dict[str, Choice]) -> Choice:
    """Releases of a library have different keys for the layout. With none, it is the first."""
    named = {key: settings[key] for key in keys if settings.get(key) is not None}
    first, *others = [_choose(*item, choices) for item in named.items()] or [*choices.values()][:1]
    if any(other is not first for other in others):
        raise ValueError(f"the quantisation's settings name different layouts: {named}")
    return first


_FP8_FORMATS = ("fmt", "format", "checkpoint_format")
_FP8_TENSOR, _FP8_ROWS = Scheme(stored.FP8_TENSOR, height=None), Scheme(stored.FP8_BLOCKS)
_CT_MXFP4, _CT_NVFP4 = _fixed(Scheme(stored.CT_MXFP4, 32)), _fixed(Scheme(stored.CT_NVFP4, 16))
_MXFP8 = _fixed(Scheme(stored.FP8_BLOCKS, 32))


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


_MODELOPT_ALGORITHMS: dict[str, Callable[[Config], Scheme]] = {
    **dict.fromkeys(("NVFP4", "W4A16_NVFP4"), _fixed(Scheme(stored.MODELOPT_NVFP4, 16))),
    **dict.fromkeys(("FP8", "W8A16_FP8"), lambda own: _FP8_TENSOR),
    "FP8_PER_CHANNEL_PER_TOKEN": lambda own: _FP8_ROWS,
    **dict.fromkeys(
        ("FP8_PB_WO", "FP8_BLOCK_SCALES"), lambda own: _fp8_blocks("blocks", FP8_BLOCK_SHAPES[0])
    ),
    "MXFP8": _MXFP8,
}


def _modelopt(settings: Config) -> SchemeOf:
    inner = setting(settings, "quantization", dict, {})
    check_keys(inner, ("quant_method", *METHODS["modelopt"].keys))
    settings = settings | inner

    def scheme(own: Config) -> Scheme:
        return _choose("quant_algo", own.get("quant_algo"), _MODELOPT_ALGORITHMS)(own)

    if str(settings.get("quant_algo")).upper() != "MIXED_PRECISION":
        only = scheme(settings)
        return lambda name: only
    rules = Rules("quantized_layers", _objects(settings, "quantized_layers"), {})

    def scheme_of(name: str) -> Scheme:
        if (own := rules.of(name)) is None:
            raise Unlisted("the quantisation's quantized_layers has no entry for it")
        check_keys(own, ("quant_algo", "group_size"))
        return scheme(own)

    return scheme_of


def _overridden(settings: Config, rules: Rules, name: str, *keys: str) -> Config:
    check_keys(own := rules.of(name) or {}, ("bits", "group_size", "sym", *keys))
    return settings | own


def _with_overrides(settings: Config) -> Callable[[str], Config]:
    """By the first pattern of GPTQModel's `dynamic` that matches. One with "-:" skips a module."""
    dynamic = setting(settings, "dynamic", dict, {})
    kept = {key.removeprefix("+:"): own for key, own in dynamic.items() if key[:2] != "-:"}
    rules = Rules("dynamic", {}, _objects({"dynamic": kept}, "dynamic"))
    return partial(_overridden, settings, rules)


def _integers(formats: dict[str, StoredFormat], own: Config) -> Scheme:
    """`formats` are one layout's, by their bits. AWQ's earliest files have other keys."""
    format = _choose("bits", setting(own, "bits", int, own.get("w_bit")), formats)
    size = setting(own, "group_size", int, default=setting(own, "q_group_size", int))
    symmetric = format is not stored.AWQ and setting(own, "sym", bool, False)
    return Scheme(format, _int_group(size), symmetric=symmetric)


_AWQ = {"4": stored.AWQ}
_GPTQ = {"4": stored.GPTQ, "8": stored.GPTQ_INT8}
_GPTQ_V2 = {"4": stored.GPTQ_V2, "8": stored.GPTQ_V2_INT8}


def _awq(settings: Config) -> SchemeOf:
    if (backend := settings.get("backend")) == "llm-awq":  # its tensors are laid out otherwise
        raise refusal("backend", backend, "autoawq")
    formats = _layout(settings, ("version", "format", "checkpoint_format"), {"gemm": _AWQ})
    settings_of = _with_overrides(settings)
    return lambda name: _integers(formats, settings_of(name))


def _gptq(settings: Config) -> SchemeOf:
    _require(settings, "is_marlin_format", False, default=False)
    layouts = {"gptq": _GPTQ, "gptq_v2": _GPTQ_V2}
    formats = _layout(settings, ("checkpoint_format", "format"), layouts)
    settings_of = _with_overrides(settings)
    return lambda name: _integers(formats, settings_of(name))


def _autoround(settings: Config) -> SchemeOf:
    """It saves other libraries' layouts, but GPTQ's with no g_idx."""

    def in_order(formats: dict[str, StoredFormat]) -> Callable[[Config], Scheme]:
        groups = stored.GPTQ.fields["groups"]._replace(optional=True)
        return partial(_integers, {n: own.replacing(groups=groups) for n, own in formats.items()})

    def floats(own: Config) -> Scheme:
        kinds = {"mx_fp in 4": _CT_MXFP4, "nv_fp in 4": _CT_NVFP4, "mx_fp in 8": _MXFP8}
        kind = f"{own.get('data_type')!s:.5} in {own.get('bits')}"  # the rest names a rounding
        return _choose("data_type in bits", kind, kinds)(own)

    packings: dict[str, Callable[[Config], Scheme]] = {
        **dict.fromkeys(("auto_round:auto_gptq", "auto_round:gptq"), in_order(_GPTQ)),
        "auto_round:auto_awq": partial(_integers, _AWQ),
        "auto_round:llm_compressor": floats,
        **dict.fromkeys(("auto_round", "auto_round:gptqmodel"), in_order(_GPTQ_V2)),
    }
    # Its earliest files state the layout as their backend.
    old = "packing_format" not in settings and settings.get("backend") != "auto"
    packing = _layout(settings, ["backend" if old else "packing_format"], packings)
    extra = _objects(settings, "extra_config")
    matched = {f".*(?:{key})": own for key, own in extra.items() if re.search(r"[^\w.]", key)}
    rules = Rules("extra_config", extra, matched)

    def scheme_of(name: str) -> Scheme:
        own = _overridden(settings, rules, name, "data_type")
        if packing is not floats:
            check_keys({"data_type": own.get("data_type")}, ())
        return packing(own)

    return scheme_of


_QUARK_SCHEMES: dict[str, Callable[[Config], Scheme]] = {
    "fp4 per_group": _fixed(Scheme(stored.QUARK_MXFP4, 32)),
    "fp8_e4m3 per_tensor": lambda weight: _FP8_TENSOR,
    "fp8_e4m3 per_channel": lambda weight: _FP8_ROWS,
    "fp8_e4m3 per_block": lambda weight: _fp8_blocks("block_size", weight.get("block_size")),
}
_QUARK_FOLDED = ("awq", "gptq", "gptaq", "qronos", "smooth", "autosmoothquant")  # into the weights


def _quark(settings: Config) -> SchemeOf:
    check_keys(setting(settings, "export", dict, {}), ())
    for each in setting(settings, "algo_config", list, []):
        name = each.get("name") if isinstance(each, dict) else each
        _choose("algo_config's name", name, dict.fromkeys(_QUARK_FOLDED))
    layers = _objects(settings, "layer_quant_config")
    globs = {fnmatch.translate(key): own for key, own in layers.items() if "*" in key}
    rules = Rules("layer_quant_config", layers, globs)

    def scheme_of(name: str) -> Scheme:
        own = rules.of(name) or setting(settings, "global_quant_config", dict, {})
        check_keys(own, ("weight",))
        weight = setting(own, "weight", dict, {})
        kind = f"{weight.get('dtype')} {weight.get('qscheme')}"
        scheme = _choose("dtype and qscheme", kind, _QUARK_SCHEMES)(weight)
        check_keys(weight, ("dtype", "qscheme", "group_size", "block_size", "ch_axis", "symmetric"))
        if scheme == _FP8_ROWS:
            _require(weight, "ch_axis", 0, default=0)
        return scheme

    return scheme_of


def _ct_packed(format: StoredFormat, zero_points: stored.Field, weights: Config) -> Scheme:
    if not setting(weights, "symmetric", bool, True):
        format = format.replacing(zero_points=zero_points)
    if weights.get("actorder") in ("group", "dynamic", True):
        format = format.replacing(groups=stored.CT_GROUPS)
    sizes = {"group": setting(weights, "group_size", int), "channel": -1}
    return Scheme(format, _int_group(_choose("strategy", weights.get("strategy"), sizes)))


def _ct_fp8(weights: Config) -> Scheme:
    strategies: dict[str, Callable[[], Scheme]] = {
        "block": lambda: _fp8_blocks("block_structure", weights.get("block_structure")),
        "group": lambda: _fp8_blocks("[1, group_size]", [1, weights.get("group_size")]),
        "channel": lambda: _FP8_ROWS,
        "tensor": lambda: _FP8_TENSOR,
    }
    return _choose("strategy", weights.get("strategy"), strategies)()


class _Compressor(NamedTuple):
    """A `format` of compressed-tensors, and what it must hold."""

    type: str
    by_bits: dict[str, Callable[[Config], Scheme]]  # from a config group's `weights`


_COMPRESSORS = {
    "pack-quantized": _Compressor(
        "int",
        {
            "4": partial(_ct_packed, stored.CT_INT4, stored.CT_ZERO_POINTS),
            "8": partial(_ct_packed, stored.CT_INT8, stored.CT_INT8_ZERO_POINTS),
        },
    ),
    "mxfp4-pack-quantized": _Compressor("float", {"4": _CT_MXFP4}),
    "nvfp4-pack-quantized": _Compressor("float", {"4": _CT_NVFP4}),
    "float-quantized": _Compressor("float", {"8": _ct_fp8}),
    "naive-quantized": _Compressor("float", {"8": _ct_fp8}),
}
_WEIGHT_KEYS = (
    *("type", "num_bits", "symmetric", "strategy", "group_size", "block_structure", "actorder"),
)


def _config_groups(groups: Iterable[Config]) -> Callable[[str], Config]:
    """Finds a matrix's group by its name or a parent's, then by a pattern, then by its class."""
    weighted = [group for group in groups if setting(group, "weights", dict)]
    named: dict[str, Config] = {}
    for group in weighted:
        if not all(isinstance(t, str) for t in setting(group, "targets", list, [])):
            raise refusal("targets", group["targets"], "a list of names")
        named |= dict.fromkeys(group.get("targets") or (), group)
    matched = {target[3:]: named[target] for target in sorted(named) if target.startswith("re:")}
    rules = Rules("config_groups", named, matched)
    alike = weighted and all(group["weights"] == weighted[0]["weights"] for group in weighted)
    default = named.get("Linear", weighted[0] if alike else None)

    def group_of(name: str) -> Config:
        if (group := rules.of(name) or default) is None:
            raise Unlisted(
                "the quantisation's config_groups have no target that matches it and has weights"
            )
        return group

    return group_of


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
    group_of = _config_groups(_objects(settings, "config_groups").values())

    def scheme_of(name: str) -> Scheme:
        check_keys(group := group_of(name), ("format", "targets", "weights"))
        check_keys(group["weights"], _WEIGHT_KEYS)
        compressor = _choose("format", group.get("format") or settings.get("format"), _COMPRESSORS)
        _require(group["weights"], "type", compressor.type, default="int")
        bits = setting(group["weights"], "num_bits", int)
        if compressor.type == "float":
            _require(group["weights"], "symmetric", True, default=True)
        return _choose("num_bits", bits, compressor.by_bits)(group["weights"])

    return scheme_of


class _Quantizer(NamedTuple):
    """A `quant_method`."""

    open: Callable[[Config], SchemeOf]  # refuses what no layer of the model could be read with
    keys: tuple[str, ...]  # those that it reads, or that repeat what it reads


_GPTQ_KEYS = ("bits", "group_size", "sym", "dynamic", "format", "checkpoint_format")
_AUTOROUND = _Quantizer(
    _autoround, ("bits", "group_size", "sym", "data_type", "packing_format", "extra_config")
)
METHODS = {
    **dict.fromkeys(("auto-round", "auto_round", "intel/auto-round"), _AUTOROUND),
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
        _modelopt, ("quantization", "quant_algo", "group_size", "config_groups", "quantized_layers")
    ),
    "mxfp4": _Quantizer(_mxfp4, ()),
    "quark": _Quantizer(
        _quark, ("export", "algo_config", "global_quant_config", "layer_quant_config")
    ),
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


def settings_beside(folder: Folder) -> Config | None:
    """Those of ModelOpt's own file. A null algorithm says that only the KV cache is quantised."""
    settings = folder.settings(MODELOPT_FILE)
    algorithm = setting(settings, "quantization", dict, settings).get("quant_algo", "")
    return settings if settings and algorithm is not None else None


class Quantization:
    """A checkpoint's settings. They say how a matrix is quantised, and its tensors say whether."""

    def __init__(self, settings: Config) -> None:
        implied = next((name for key, name in IMPLIED_METHODS.items() if key in settings), None)
        name = _first(settings, "quant_method", default=implied)
        method = _choose("quant_method", name, METHODS)
        self._scheme_of, self._settings = method.open(settings), settings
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
            kind = Unlisted if isinstance(error, Unlisted) else ValueError
            raise kind(f"{name}: {error}") from error

    def skips(self, name: str) -> bool:
        """A guess from the lists of skipped modules: regexes, globs or parts of names."""
        own, regexes = self._settings, Regexes("a list of skipped modules")
        own = own | setting(own, "quantization", dict, {})
        listed = [str(each) for key in SKIPPED for each in setting(own, key, list, [])]
        listed += [f"re:{key[2:]}" for key in setting(own, "dynamic", dict, {}) if key[:2] == "-:"]
        return any(
            regexes.matches(each[3:], name)
            if each.startswith("re:")
            else fnmatch.fnmatchcase(f".{name}.", f"*.{each}.*")
            for each in (each.replace("language_model.", "") for each in listed)
        )

    def expert_scheme(self, layer: int) -> Scheme:
        """With no tensors to go by: that of a layer's experts, under the usual names."""
        errors = []
        for name in (f"model.layers.{layer}.{name}" for name in EXPERT_MATRICES):
            try:
                if why_not := (scheme := self.scheme_of(name)).why_not(name):
                    raise ValueError(why_not)
                return scheme
            except ValueError as error:
                errors.append(error)
        raise min(errors, key=lambda error: isinstance(error, Unlisted))
