"""Finds the modules of a model that can carry adapters, and picks those that `targets` names."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any

import torch
from torch import Tensor, nn

from segment_gemm.moe import hf_experts
from segment_gemm.runtime.checks import FLOATS

from . import routers, sharding

GROUPS = ("linear", "experts", "embedding", "head")
_TASK_HEADS = ("classifier", "pre_classifier", "score", "qa_outputs", "classification_head", "head")
_EXPERT = re.compile(r"(^|\.)(experts|expert_\d+)(\.|$)")
_ROUTERS = ("gate", "router")
_MEDIA = re.compile(r"vision|visual|image|video|audio|multi_?modal|connector|projector|perceiver")
_MEDIA_INPUTS = ("pixel_values", "input_features", "input_values")
_SEQUENCE_FIRST_MODELS = ("xlnet", "fsmt")
_SHARDED_EXPERTS = f"sharded experts and their routers are not served; {sharding.MERGE_FIRST}"
_WIDTHS = (("in_features", "out_features"), ("infeatures", "outfeatures"), ("nx", "nf"))


class Layout(Enum):
    """How a layer's input relates to the rows of the batch."""

    ROWS = auto()  # row by row
    MEDIA = auto()  # image by image, and a row may have any number of images
    SEQUENCE_FIRST = auto()


@dataclass(frozen=True)
class Target:
    """A module that can carry adapters."""

    path: str
    module: nn.Module
    parent: nn.Module
    groups: tuple[str, ...]
    inputs: int  # for an embedding, the vocabulary
    outputs: int
    layout: Layout
    aliased: bool  # the model also holds it in another place
    experts: nn.Module | None = None  # the stacked experts that it is, or is the router of
    dtype: torch.dtype | None = None  # of its output, where the weight does not tell
    shard: sharding.Shard | None = None  # `inputs` and `outputs` are then this rank's
    why_not_sharded: str | None = None  # why the way in which it is sharded rules out adapters

    @property
    def why_not(self) -> str | None:
        """Why it can have no slots as the model is now."""
        if self.why_not_sharded is not None or self.experts is None:
            return self.why_not_sharded
        return hf_experts.why_not(self.experts)

    @property
    def row_parallel(self) -> bool:
        return self.shard is not None and self.shard.part.axis == sharding.ROW

    @property
    def bias_varies(self) -> bool:
        """Whether its ranks may hold different biases or none: a hand-made row-parallel layer."""
        return self.row_parallel and self.shard is not None and self.shard.mesh_axis is None

    @property
    def replaceable(self) -> bool:
        """Whether it is a head whose output a saved copy can overwrite, bias and all."""
        own_forward = self.shard is not None and self.shard.reach is sharding.Reach.PRODUCT
        return "head" in self.groups and not (
            self.row_parallel or own_forward or self.why_not_sharded
        )

    @property
    def scores_tokens(self) -> bool:
        """Whether it is an unsharded output embedding, whose weight has a row for each token."""
        return self.groups == ("head",) and self.shard is None and not hasattr(self.module, "nf")

    @property
    def whole(self) -> tuple[int, ...]:
        """The outputs and inputs of the layer before it was sharded."""
        shape = (self.outputs, self.inputs)
        return shape if self.shard is None else self.shard.part.whole(shape)


def is_expert(path: str) -> bool:
    return bool(_EXPERT.search(path))


def placeholder_tokens(model: nn.Module) -> list[int]:
    """The ids that stand for images, video or audio in a multimodal model's text."""
    names = [f"{m}_token_{end}" for m in ("image", "video", "audio") for end in ("id", "index")]
    configs = [getattr(module, "config", None) for module in model.modules()]
    configs = list({id(config): config for config in configs}.values())
    for config in configs:  # the list grows by the nested ones
        configs += [getattr(config, name, None) for name in getattr(config, "sub_configs", ())]
    found = (getattr(config, name, None) for config in configs for name in names)
    return sorted({token for token in found if isinstance(token, int)})


def media_paths(model: nn.Module) -> set[str]:
    """The modules of a multimodal model that see images or audio, and not rows of text."""
    found: set[str] = set()
    for path, module in model.named_modules() if placeholder_tokens(model) else ():
        is_tower = str(getattr(module, "main_input_name", "")).startswith(_MEDIA_INPUTS)
        if path and (is_tower or _MEDIA.search(path) or path.rpartition(".")[0] in found):
            found.add(path)
    return found


def entries(model: nn.Module) -> list[nn.Module]:
    """The model and its Transformers sub-models: the modules that are called with whole rows."""
    media = media_paths(model)
    return [
        module
        for path, module in model.named_modules()
        if not path or (hasattr(module, "main_input_name") and path not in media)
    ]


def find(model: nn.Module, declared: Mapping[nn.Module, sharding.Shard]) -> list[Target]:
    places = defaultdict(set)
    modules = dict(model.named_modules(remove_duplicate=False))
    for path, module in modules.items():
        if hasattr(module, "base_layer") and hasattr(module, "lora_A"):
            raise ValueError(f"{path} is a PEFT layer; attach to the base model, without PEFT")
        above, _, name = path.rpartition(".")
        places[module].add((modules[above], name))

    head, tokens = _declared(model, "output"), _declared(model, "input")
    media = media_paths(model)
    fsdp = [p for p, module in modules.items() if hasattr(module, "set_reshard_after_forward")]
    found = []
    for path, module in model.named_modules():
        parent = modules[path.rpartition(".")[0]]
        experts = module if hf_experts.is_stacked(module) else _routed(path, modules)
        if isinstance(module, nn.Embedding):
            widths = _embedding_widths(module)
            of_tokens = tokens is None or module.weight is getattr(tokens, "weight", None)
            groups: tuple[str, ...] = ("embedding",) if of_tokens else ()
        else:
            widths = None if isinstance(parent, nn.MultiheadAttention) else _linear_widths(module)
            groups = _linear_groups(path, module is head)
        if module in declared:
            weight: Any = module.weight
            widths = weight.shape[1], weight.shape[0]
        if (widths is None or is_expert(path)) and experts is None:
            continue
        if _sequence_first(model, parent):
            layout = Layout.SEQUENCE_FIRST
        else:
            layout = Layout.MEDIA if path in media else Layout.ROWS
        inputs, outputs = widths or (0, 0)
        target = Target(
            path, module, parent, groups, inputs, outputs, layout, len(places[module]) > 1
        )
        gathered = any(not above or f"{path}.".startswith(f"{above}.") for above in fsdp)
        if module is not experts and widths is not None:
            target = _on_this_rank(target, declared.get(module), gathered)
        if experts is None:
            found.append(target)
        elif (of_mixture := _in_mixture(target, experts)) is not None:
            if of_mixture.experts is not None and _is_sharded(experts, gathered):
                of_mixture = replace(of_mixture, why_not_sharded=_SHARDED_EXPERTS)
            found.append(of_mixture)
    return found


def _is_sharded(experts: nn.Module, gathered: bool) -> bool:
    return (sharding.is_split(experts) and not gathered) or sharding.style_of(experts) is not None


def _on_this_rank(target: Target, shard: sharding.Shard | None, gathered: bool) -> Target:
    try:
        shard = shard or sharding.detect(target.module, target.inputs, target.outputs, gathered)
    except ValueError as error:
        return replace(target, why_not_sharded=str(error))
    if shard is None:
        return target
    weight = sharding.local(target.module.weight)
    outputs, inputs = weight.shape
    return replace(target, inputs=inputs, outputs=outputs, dtype=weight.dtype, shard=shard)


def _routed(path: str, modules: dict[str, nn.Module]) -> nn.Module | None:
    """The stacked experts whose router is at `path`, or holds it."""
    parts = path.split(".")
    for at, name in enumerate(parts):
        if name in _ROUTERS:
            siblings = modules[".".join(parts[:at])].children()
            return next(filter(hf_experts.is_stacked, siblings), None)
    return None


def _in_mixture(target: Target, experts: Any) -> Target | None:
    """The target of the experts, of their router, or of a plain linear layer in that."""
    if target.module is experts:
        dtype = getattr(getattr(experts, hf_experts.DOWN, None), "dtype", None)
        return replace(target, groups=("experts",), experts=experts, dtype=dtype)
    if target.inputs:
        return replace(target, groups=(*target.groups, "experts"))
    if (dtype := routers.logits_dtype(target.module)) is None:
        return None
    weight: Any = target.module.weight
    outputs, inputs = weight.shape
    return replace(
        target, groups=("experts",), inputs=inputs, outputs=outputs, experts=experts, dtype=dtype
    )


def names(targets: str | Iterable[str] | None) -> list[str]:
    """`targets` as a list, with "all" spelled out."""
    if targets is None:
        return ["linear"]
    single = isinstance(targets, str) or not isinstance(targets, Iterable)
    found: list[str] = []
    for selector in [targets] if single else targets:
        if not isinstance(selector, str):
            raise TypeError(f"targets holds {selector!r}; it should hold groups or module names")
        found += GROUPS if selector == "all" else [selector]
    return list(dict.fromkeys(found))


def picks(selector: str, target: Target) -> bool:
    """A module name is one or more whole parts of a path, and takes every layer below it."""
    return (
        selector in target.groups if selector in GROUPS else f".{selector}." in f".{target.path}."
    )


def select(found: Sequence[Target], selectors: Sequence[str]) -> list[Target]:
    for selector in selectors:
        if selector not in GROUPS and not any(picks(selector, target) for target in found):
            known = sorted({target.path.rpartition(".")[2] for target in found})
            raise ValueError(
                f"targets holds {selector!r}, which names no linear or embedding layer; it should "
                f"be 'all', a group in {GROUPS} or a module name such as {known[:16]}"
            )
    chosen = [target for target in found if any(picks(selector, target) for selector in selectors)]
    if not chosen:
        raise ValueError(f"the model has no layer that targets={list(selectors)} selects")
    if not (usable := [target for target in chosen if target.why_not is None]):
        raise ValueError(f"{chosen[0].path} cannot take adapters: {chosen[0].why_not}")
    return usable


def device_of(model: nn.Module, found: Sequence[Target]) -> torch.device:
    devices = {t.device for target in found for t in _tensors(target.module)}
    devices = devices or {t.device for t in _tensors(model)} or {torch.device("cpu")}
    if len(devices) > 1 or any(device.type not in ("cpu", "cuda") for device in devices):
        raise ValueError(
            f"the layers are on {sorted(map(str, devices))}; they should be on one GPU or the "
            "CPU: move the model, or pass targets= that name the layers of one device"
        )
    return devices.pop()


def dtype_of(model: nn.Module, target: Target) -> torch.dtype:
    """The dtype of the layer's activations. A quantised layer's is taken from the model."""
    if target.dtype in FLOATS:
        return target.dtype
    weight = getattr(target.module, "weight", None)
    if isinstance(weight, Tensor) and weight.dtype == torch.float64:
        raise ValueError(f"{target.path} has dtype float64; it should be one of {FLOATS}")
    if isinstance(weight, Tensor) and weight.dtype in FLOATS:
        if weight.numel() == target.inputs * target.outputs:
            return weight.dtype
    return next((t.dtype for t in _tensors(model) if t.dtype in FLOATS), torch.float32)


def _tensors(module: nn.Module) -> Iterable[Tensor]:
    yield from module.parameters()
    yield from module.buffers()


def _declared(model: nn.Module, end: str) -> nn.Module | None:
    """A Transformers model's input or output embedding."""
    getter = getattr(model, f"get_{end}_embeddings", None)
    try:
        return getter() if getter else None
    except NotImplementedError:
        return None


def _linear_widths(module: nn.Module) -> tuple[int, int] | None:
    if isinstance(module, nn.Linear) and "Router" in type(module).__name__:
        return None  # returns routing decisions, not the product
    for first, second in _WIDTHS:
        inputs, outputs = getattr(module, first, None), getattr(module, second, None)
        if isinstance(inputs, int) and isinstance(outputs, int) and inputs > 0 and outputs > 0:
            return inputs, outputs
    return None


def _embedding_widths(module: nn.Embedding) -> tuple[int, int] | None:
    """None for a subclass that does more than look up and scale, as positional ones do."""
    plain = type(module).forward is nn.Embedding.forward or hasattr(module, "embed_scale")
    return (module.num_embeddings, module.embedding_dim) if plain else None


def _linear_groups(path: str, is_output_embedding: bool) -> tuple[str, ...]:
    if is_output_embedding or path.rpartition(".")[2] == "lm_head":
        return ("head",)
    return ("linear", "head") if path.partition(".")[0] in _TASK_HEADS else ("linear",)


def _sequence_first(model: nn.Module, parent: nn.Module) -> bool:
    if getattr(getattr(model, "config", None), "model_type", None) in _SEQUENCE_FIRST_MODELS:
        return parent is not model
    if isinstance(parent, nn.TransformerEncoderLayer | nn.TransformerDecoderLayer):
        return not parent.self_attn.batch_first
    return getattr(parent, "batch_first", True) is False
