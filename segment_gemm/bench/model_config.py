"""Reads the shapes of a model's layers, on one tensor-parallel rank, from its config.json."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from segment_gemm.moe.experts import ACTIVATIONS, MAX_EXPERTS, MAX_TOP_K
from segment_gemm.moe.loading import families
from segment_gemm.moe.loading.families import EXPERTS, SHARED_EXPERTS, SHARED_WIDTH
from segment_gemm.weights import hub
from segment_gemm.weights.files import CONFIG
from segment_gemm.weights.hub import Config
from segment_gemm.weights.schemes import (
    MODELOPT_FILE,
    Quantization,
    Unlisted,
    settings_beside,
    settings_in,
)
from segment_gemm.weights.stored import GPT_OSS_MXFP4, Scheme

MAX_SIZE = 2**20

# The names that configurations have for each quantity. The first that is set counts.
HIDDEN = ("hidden_size", "n_embd")
HEADS = ("num_attention_heads", "n_head")
KV_HEADS = ("num_key_value_heads", "multi_query_group_num")
HEAD_DIM = ("head_dim", "attention_head_dim", "kv_channels")
MLP = ("intermediate_size", "ffn_hidden_size", "n_inner")
TOP_K = ("num_experts_per_tok", "num_experts_per_token", "moe_k", "top_k_experts")
EXPERT_MLP = ("moe_intermediate_size", "expert_intermediate_size", "intermediate_size")
SHARED_MLP = (*SHARED_WIDTH, "shared_intermediate_size")
ACTIVATION = ("mlp_hidden_act", "hidden_activation", "hidden_act")


def _names_experts(config: Config) -> bool:
    return any(config.get(key) for key in (*EXPERTS, *TOP_K))


def _has_expert_blocks(config: Config) -> bool:
    """Nemotron-H's dense models are saved with a number of experts too."""
    blocks, pattern = config.get("layers_block_type"), config.get("hybrid_override_pattern")
    return "moe" in str(blocks) if blocks else "E" in str(pattern)


class Family(NamedTuple):
    """How a family differs from Llama and Mixtral."""

    gated: bool = True
    gated_queries: bool = False  # the query projection also gives a gate for each head
    fused: tuple[str, ...] = ()  # projections that are one module, and so have one adapter
    mlp: tuple[str, ...] = MLP
    mlp_ratio: int | None = None  # to the hidden size, where the MLP's size is not given
    shared_mlp: tuple[str, ...] = SHARED_MLP
    has_experts: Callable[[Config], object] = _names_experts
    defaults: Mapping[str, Any] = {}  # what Transformers assumes for keys that are left out


_GEMMA = Family(defaults={"head_dim": 256})
_GLM = Family(fused=("gateup",), defaults={"head_dim": 128})
_PHI3 = Family(fused=("qkv", "gateup"))
_QWEN3_5 = Family(gated_queries=True, defaults={"head_dim": 256})
_LIKE_LLAMA = (
    *("llama", "mistral", "mistral4", "ministral", "ministral3", "qwen2", "qwen2_vl", "qwen2_5_vl"),
    *("granite", "olmo", "olmo2", "olmo3", "phimoe", "smollm3"),
)

# A row also covers its model_type with "_text" added.
FAMILIES: dict[str, Family] = {
    **dict.fromkeys(_LIKE_LLAMA, Family()),
    **dict.fromkeys(families.FAMILIES, Family(has_experts=lambda config: True)),
    "chatglm": _PHI3,
    "ernie4_5": Family(defaults={"head_dim": 128}),
    "gemma": _GEMMA,
    "gemma2": _GEMMA,
    "gemma3": Family(
        defaults={"head_dim": 256, "num_attention_heads": 8, "num_key_value_heads": 4}
    ),
    "gemma3n": _GEMMA,
    "gemma4": _GEMMA._replace(
        shared_mlp=MLP, has_experts=lambda config: config.get("enable_moe_block")
    ),
    "glm": _GLM,
    "glm4": _GLM,
    "gpt2": Family(gated=False, fused=("qkv",), mlp_ratio=4),
    "gpt_neox": Family(gated=False, fused=("qkv",)),
    "gpt_oss": Family(defaults={"head_dim": 64}),
    "granitemoehybrid": Family(
        fused=("gateup", "shared-gateup"),
        mlp=("shared_intermediate_size",),
        has_experts=lambda config: config.get("num_local_experts"),
    ),
    "granitemoeshared": Family(fused=("shared-gateup",)),
    "llama4": Family(mlp=("intermediate_size_mlp",), shared_mlp=MLP, defaults={"head_dim": 128}),
    "nemotron": Family(gated=False),
    "nemotron_h": Family(gated=False, has_experts=_has_expert_blocks, defaults={"head_dim": 128}),
    "phi": Family(gated=False),
    "phi3": _PHI3,
    "qwen3": Family(defaults={"head_dim": 128}),
    "qwen3_5": _QWEN3_5,
    "qwen3_5_moe": _QWEN3_5,
    "qwen3_next": _QWEN3_5,
    "qwen3_vl": Family(defaults={"head_dim": 128}),
    "qwen4_moe": _QWEN3_5,
    "starcoder2": Family(gated=False),
}


class Widths(NamedTuple):
    """Linear layers that share an input. Each of `d_outs` has an adapter of its own."""

    name: str
    d_in: int
    d_outs: tuple[int, ...]


class ExpertShape(NamedTuple):
    experts: int
    top_k: int
    hidden: int
    intermediate: int
    activation: str
    gated: bool


def load(source: str) -> Config:
    """From a folder, the file itself, or a Hub id. ModelOpt's own file is read into it."""
    folder, path = hub.locate(source, "model")
    if not (path := path or folder.fetch(CONFIG, MODELOPT_FILE) / CONFIG).is_file():
        raise ValueError(
            f"there is no file {str(path)!r}; --model takes a folder that has a {CONFIG}, "
            "that file, or a Hub id such as Qwen/Qwen3-30B-A3B"
        )
    config = hub.read_json(path)
    if not settings_in(config) and (settings := settings_beside(folder)):
        config["quantization_config"] = settings
    return config


class Model:
    """A language model's layers on one of `tp` ranks. Each method reads only the keys it needs."""

    def __init__(self, config: Config, tp: int = 1) -> None:
        own = hub.language_model(config)
        self.config, self.tp, self.type = config, tp, families.family_of(own)
        self.family = FAMILIES.get(self.type, Family())
        self.settings = {**self.family.defaults, **own}
        self.has_experts = bool(self.family.has_experts(self.settings))
        self.hidden = self._size(*HIDDEN)

    def projections(self) -> list[Widths]:
        """Attention's, and then those of the MLP or of the shared expert."""
        latent = self._key("kv_lora_rank", "q_lora_rank")
        found = self._latent_attention() if latent else self._attention()
        prefix, inner = ("shared-", self._shared()) if self.has_experts else ("", self._dense())
        if inner:
            name, parts = ("gateup", 2) if self.family.gated else ("up", 1)
            found.append(Widths(prefix + name, self.hidden, (inner,) * parts))
            found.append(Widths(prefix + "down", inner, (self.hidden,)))
        return [
            each._replace(d_outs=(sum(each.d_outs),)) if each.name in self.family.fused else each
            for each in found
        ]

    def experts(self) -> ExpertShape:
        count = self._size(*EXPERTS, most=MAX_EXPERTS)
        return ExpertShape(
            experts=count,
            top_k=self._size(*TOP_K, most=min(count, MAX_TOP_K)),
            hidden=self._size("moe_latent_size", default=self.hidden),
            intermediate=self._shard(*EXPERT_MLP),
            activation="gpt_oss" if self.type == "gpt_oss" else self._activation(),
            gated=self.family.gated,
        )

    def expert_scheme(self) -> Scheme | None:
        """How the experts are quantised, going by the middle layer."""
        if (quantization := Quantization.of(self.config)) is None:
            return None
        return quantization.expert_scheme(self._size("num_hidden_layers", default=1) // 2)

    def projection_scheme(self, projection: str) -> Scheme | None:
        """Likewise for a projection. With no tensors to go by, it reads which ones were skipped."""
        if (quantization := Quantization.of(self.config)) is None:
            return None
        layer = self._size("num_hidden_layers", default=1) // 2
        module = projection.removeprefix("shared-").removeprefix("gate").removesuffix("kv")
        parents = ["mlp"] if module in ("up", "down") else ["self_attn"]
        if projection.startswith("shared-"):
            parents = ["mlp.shared_experts", "mlp.shared_expert"]
        names = [f"model.layers.{layer}.{each}.{module.partition('-')[0]}_proj" for each in parents]
        if not any(map(quantization.skips, names)):
            for name in names:
                with suppress(Unlisted):
                    scheme = quantization.scheme_of(name)
                    return None if scheme.format is GPT_OSS_MXFP4 else scheme  # only its experts
        return None

    def _attention(self) -> list[Widths]:
        heads, own_heads = self._size(*HEADS), self._shard(*HEADS)
        kv_heads = self._size(*KV_HEADS, default=heads, most=heads)
        # With fewer KV heads than ranks, each rank has a copy of one.
        own_kv_heads = 1 if self.tp % kv_heads == 0 else self._shard(*KV_HEADS, *HEADS)
        dim = self._size(*HEAD_DIM, default=self.hidden // heads or None)
        v_dim = self._size("v_head_dim", default=dim)
        queries = own_heads * dim * (2 if self.family.gated_queries else 1)
        return [
            Widths("qkv", self.hidden, (queries, own_kv_heads * dim, own_kv_heads * v_dim)),
            Widths("o", own_heads * v_dim, (self.hidden,)),
        ]

    def _latent_attention(self) -> list[Widths]:
        """DeepSeek's MLA. Every rank has the whole of the projections down to the latents."""
        heads, latent = self._shard(*HEADS), self._size("kv_lora_rank")
        plain, rotary = self._size("qk_nope_head_dim"), self._size("qk_rope_head_dim", least=0)
        queries, v_dim = heads * (plain + rotary), self._size("v_head_dim")
        if q_latent := self._size("q_lora_rank", default=0, least=0):
            first = [
                Widths("q_a-kv_a", self.hidden, (q_latent, latent + rotary)),
                Widths("q_b", q_latent, (queries,)),
            ]
        else:
            first = [Widths("q-kv_a", self.hidden, (queries, latent + rotary))]
        return [
            *first,
            Widths("kv_b", latent, (heads * (plain + v_dim),)),
            Widths("o", heads * v_dim, (self.hidden,)),
        ]

    def _dense(self) -> int:
        if self.family.mlp_ratio and not self._key(*self.family.mlp):
            return self.family.mlp_ratio * self._shard(*HIDDEN)
        return self._shard(*self.family.mlp)

    def _shared(self) -> int:
        if self._key(*self.family.shared_mlp):
            return self._shard(*self.family.shared_mlp, least=0)
        count = self._size(*SHARED_EXPERTS, default=0, least=0, most=MAX_EXPERTS)
        return count * self._shard(*EXPERT_MLP)

    def _activation(self) -> str:
        key = self._key(*ACTIVATION)
        name = self.settings[key] if key else "silu"
        if (name := families.ACTIVATIONS.get(str(name), name)) not in ACTIVATIONS:
            raise ValueError(
                f"{CONFIG}: {key} is {name!r:.60}; the experts take one of {', '.join(ACTIVATIONS)}"
            )
        return str(name)

    def _key(self, *keys: str) -> str | None:
        return next((key for key in keys if self.settings.get(key) is not None), None)

    def _size(
        self, *keys: str, default: int | None = None, least: int = 1, most: int = MAX_SIZE
    ) -> int:
        if (key := self._key(*keys)) is None:
            if default is not None:
                return default
            others = f" (nor {', '.join(keys[1:])})" if keys[1:] else ""
            raise ValueError(f"{CONFIG} gives its language model no {keys[0]}{others}")
        value = self.settings[key]
        if isinstance(value, list) and value and value.count(value[0]) == len(value):
            value = value[0]  # one for each layer
        if type(value) is not int or not least <= value <= most:
            raise ValueError(
                f"{CONFIG}: {key} is {value!r:.60}; it should be a whole number "
                f"from {least} to {most}"
            )
        return value

    def _shard(self, *keys: str, least: int = 1) -> int:
        if (size := self._size(*keys, least=least)) % self.tp:
            raise ValueError(f"--tp {self.tp} does not divide {self._key(*keys)}, which is {size}")
        return size // self.tp
