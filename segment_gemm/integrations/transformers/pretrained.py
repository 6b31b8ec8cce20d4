"""Loads a whole model for the back end, and refuses what it can before any weight is fetched."""

import copy
import os
from contextlib import ExitStack, suppress
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto
from transformers.utils import GENERATION_CONFIG_NAME

from segment_gemm.moe import hf_experts
from segment_gemm.runtime.checks import FLOATS
from segment_gemm.weights import hub, schemes
from segment_gemm.weights.files import CONFIG, INDEX, Files, read_index
from segment_gemm.weights.matrix import SHUFFLED
from segment_gemm.weights.schemes import Quantization, Unlisted
from segment_gemm.weights.stored import CT_GROUPS

from .checkpoint import Checkpoint
from .quantizer import PackedConfig

HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "revision", "subfolder", "token")
# These would load other files, or hold the experts otherwise.
NOT_WHEN_QUANTIZED = """
    adapter_kwargs device_mesh disable_mmap distributed_config gguf_file ignore_mismatched_sizes
    proxies quantization_config state_dict tp_plan tp_size variant""".split()
SAME_MODELS = {"kimi_k2": "deepseek_v3"}  # whose own code Transformers has under another name
_QUANTIZED = (".qweight", ".weight_packed", ".weight_scale", ".weight_scale_inv")


def load(source: str | os.PathLike[str], options: dict[str, Any]) -> Any:
    """What Transformers' `from_pretrained` returns for those options."""
    name = options.setdefault("experts_implementation", hf_experts.BACKEND)
    if name != hf_experts.BACKEND:
        raise ValueError(f"experts_implementation is {name!r}; leave it out")
    fetching = {name: options[name] for name in HUB_OPTIONS if name in options}
    files = Files(source, fetching.pop("revision", None), **fetching)
    if not files.config:
        raise ValueError(f"{source} has no {CONFIG}; pass a model's folder or its Hub id")
    kind, quantization = _model_class(files.config), Quantization.of(files.config)
    if quantization is None and (settings := schemes.settings_beside(files.folder)):
        quantization = Quantization(settings)
    if quantization is None:
        return (kind or transformers.AutoModelForCausalLM).from_pretrained(source, **options)
    if kind is None:
        raise ValueError(
            f"Transformers {transformers.__version__} has no language model of model_type "
            f"{files.config.get('model_type')!r}, and a quantised model's own code is not run"
        )
    if given := [name for name in NOT_WHEN_QUANTIZED if options.get(name)]:
        raise ValueError(f"{given[0]} is not served for a quantised checkpoint; leave it out")
    options = {name: value for name, value in options.items() if name not in HUB_OPTIONS}
    return _load_quantized(kind, files, quantization, str(source), options)


def _model_class(config: hub.Config) -> Any:
    """The one that was saved, or else the one that generates text. None for a model's own code."""
    family = SAME_MODELS.get(family := hub.setting(config, "model_type", str), family)
    names = [
        *hub.setting(config, "architectures", list, []),
        modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.get(family),
        modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(family),
    ]
    kinds = (getattr(transformers, str(name), None) for name in names)
    found = (kind for kind in kinds if getattr(kind, "config_class", None))
    return next(found, None) if family in transformers.CONFIG_MAPPING else None


def _load_quantized(
    kind: Any, files: Files, quantization: Quantization, name: str, options: dict[str, Any]
) -> Any:
    dtype, wants_info = _dtype(files.config, options), options.pop("output_loading_info", False)
    if (row_dtype := options.pop("row_dtype", None)) not in (None, torch.float8_e4m3fn):
        raise ValueError(f"row_dtype is {row_dtype}; it should be None or torch.float8_e4m3fn")
    folder = files.folder.fetch(GENERATION_CONFIG_NAME)
    if not isinstance(config := options.pop("config", None), transformers.PreTrainedConfig):
        config, options = kind.config_class.from_pretrained(
            config or folder, return_unused_kwargs=True, **options
        )
    config = _without_settings(copy.deepcopy(config))
    config.model_type = SAME_MODELS.get(config.model_type, config.model_type)
    with torch.device("meta"):
        plain = kind(copy.deepcopy(config))
    _check_experts(plain)
    if not any(folder.glob("*.safetensors")):
        _check_before_fetching(files, quantization, plain)
    if (folder / GENERATION_CONFIG_NAME).is_file() and not options.get("generation_config"):
        options["generation_config"] = transformers.GenerationConfig.from_pretrained(folder)

    headers = {header.key: header for header in files.headers(files.shards(), "")}
    checkpoint = Checkpoint(headers, quantization, plain, options.get("key_mapping"))
    with ExitStack() as opened:
        model, info = kind.from_pretrained(
            None,
            config=config,
            state_dict=checkpoint.state_dict(opened, dtype),
            quantization_config=PackedConfig(checkpoint, fp8_rows=row_dtype is not None),
            dtype=dtype,
            output_loading_info=True,
            **options | {"experts_implementation": hf_experts.BACKEND},
        )
    _check_whole(model, plain, info["missing_keys"])
    model.name_or_path = model.config.name_or_path = name
    return (model, info) if wants_info else model


def _dtype(config: hub.Config, options: dict[str, Any]) -> torch.dtype:
    """The caller's, or else the config's. The tensors' own may be those of scales."""
    given = [options.pop(key, None) for key in ("dtype", "torch_dtype")]
    sections = config, hub.language_model(config)
    saved = [section.get(key) for section in sections for key in ("dtype", "torch_dtype")]
    name = next((each for each in (*given, *saved) if each not in (None, "auto")), torch.bfloat16)
    if (dtype := getattr(torch, name, name) if isinstance(name, str) else name) not in FLOATS:
        raise ValueError(f"the model's dtype is {name!r:.80}; pass dtype= one of {FLOATS}")
    return dtype


def _without_settings(config: Any) -> Any:
    """Or Transformers would ask for the library that wrote them."""
    for key in schemes.KEYS:
        vars(config).pop(key, None)
    for inner in vars(config).values():
        if isinstance(inner, transformers.PreTrainedConfig):
            _without_settings(inner)
    return config


def _check_experts(model: Any) -> None:
    for path, module in model.named_modules():
        if path.endswith(".experts") and not any(map(hf_experts.is_stacked, module.modules())):
            raise ValueError(
                f"model_type {model.config.model_type!r} runs {path}, a {type(module).__name__}, "
                "without Transformers' expert back ends, so it cannot stay quantised"
            )


def _check_before_fetching(files: Files, quantization: Quantization, model: Any) -> None:
    """By the index's names, or with no index by the usual ones. The tensors would say for sure."""
    keys, found = read_index(index) if (index := files.folder.find(INDEX)) else {}, []
    layers = hub.setting(hub.language_model(files.config), "num_hidden_layers", int, 1)
    with suppress(Unlisted):
        if not keys and any(map(hf_experts.is_stacked, model.modules())):
            found.append(quantization.expert_scheme(layers // 2))
    for stem in {key.rpartition(".")[0] for key in keys if key.endswith(_QUANTIZED)}:
        with suppress(Unlisted):  # an index may have layers that the model lacks
            found.append(scheme := quantization.scheme_of(stem))
            if ".experts." in stem and (why_not := scheme.why_not(stem)):
                raise ValueError(why_not)
    settings = schemes.settings_in(files.config) or {}
    desc_act = settings.get("desc_act") and not settings.get("static_groups")
    if any(each.group and (desc_act or CT_GROUPS in each.format.fields.values()) for each in found):
        raise ValueError(f"the quantisation {SHUFFLED}")


def _check_whole(model: Any, plain: Any, missing: set[str]) -> None:
    """Transformers draws a missing weight at random, and 5.17 checks no shape for a quantiser."""
    if missing:
        raise ValueError(f"the checkpoint has no {min(missing)} ({len(missing)} such tensors)")
    shapes = {key: tensor.shape for key, tensor in plain.state_dict().items()}
    for key, tensor in (*model.named_parameters(), *model.named_buffers()):
        if (wanted := shapes.get(key, tensor.shape)) != tensor.shape:
            raise ValueError(
                f"the checkpoint gives {key} the shape {list(tensor.shape)}; by {CONFIG} it "
                f"should be {list(wanted)}"
            )
