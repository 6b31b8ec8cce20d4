"""A whole MoE layer as a module: router, experts and an optional shared expert."""

import os
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from segment_gemm.gemm.linear import Linear
from segment_gemm.reference.moe import CLAMPED_GATES, activate
from segment_gemm.runtime import autograd, checks, devices
from segment_gemm.scheduler.paths import BACKENDS
from segment_gemm.weights import fp8
from segment_gemm.weights.fp8 import Quantized

from .expert_lora import ExpertLora
from .experts import (
    ACTIVATIONS,
    DEFAULT_ALPHA,
    MAX_TOP_K,
    check_gate_options,
    fused_experts,
    limit_of,
)
from .loading.reader import StoredLayer
from .routing import Router, Rule


class Routing(NamedTuple):
    ids: Tensor  # int32 [..., top_k]
    weights: Tensor  # fp32, of the same shape


class SharedExpert(nn.Module):
    """The dense expert that every token uses, scaled by sigmoid(gate(x)) if it has a gate."""

    w13: Any  # an nn.Linear, or the quantised weights of one expert
    w2: Any

    def __init__(self, hidden: int, inner: int, gated: bool, scaled: bool, **like: Any) -> None:
        super().__init__()
        self.layout = "halves" if gated else "plain"
        self.w13 = Linear(hidden, inner * (2 if gated else 1), bias=False, **like)
        self.w2 = Linear(inner, hidden, bias=False, **like)
        self.gate = Linear(hidden, 1, bias=False, **like) if scaled else None

    @property
    def width(self) -> int:
        return self.w2.shape[2] if isinstance(self.w2, Quantized) else self.w2.in_features

    def forward(
        self, x: Tensor, activation: str, alpha: float, limit: float, backend: str = "auto"
    ) -> Tensor:
        with autograd.without_autocast(x):
            gate = None if self.gate is None else self.gate(x).sigmoid()
            if not isinstance(self.w2, Quantized):
                y = self.w2(activate(self.w13(x), activation, self.layout, alpha, limit))
                return y if gate is None else y * gate
        shape = x.shape[0], 1
        return fused_experts(
            x,
            topk_ids=x.new_zeros(shape, dtype=torch.int32),
            topk_weights=x.new_ones(shape) if gate is None else gate,
            **fp8.operands(self.w13, self.w2),
            activation=activation,
            alpha=alpha,
            limit=limit,
            backend=backend,
        )


class MoE(nn.Module):
    """A mixture-of-experts layer for inference, from [..., hidden_size] to the same shape.

    Args:
        intermediate_size: of one expert.
        num_experts, top_k: at most 4,096 and 128.
        scoring: "softmax" over all experts, or "sigmoid".
        renormalize: make a token's weights sum to 1. With "softmax", that is a softmax over the
            chosen logits.
        routed_scale: multiplies the weights, after that.
        weight_on_input: a weight multiplies the expert's input, instead of its result.
        num_groups, top_groups: split the experts into equal runs, and choose from a token's
            `top_groups` best runs only.
        group_score: rank a group by the sum of its two best scores ("top2") or by one ("max").
        correction_bias: add an fp32 bias to the scores to choose experts, but not to weigh them.
        router_bias: add a bias to the logits.
        fp32_router: compute the logits in fp32.
        activation, alpha, limit: as in `fused_experts`, by name.
        gated: False for experts with an up projection but no gate.
        expert_bias: give both projections of the routed experts a bias.
        shared_intermediate_size: the width of the shared expert; 0 for none.
        shared_gate: scale the shared expert by a learned sigmoid of the input.
    """

    w13: Any  # a parameter, or quantised weights from a checkpoint
    w2: Any

    def __init__(
        self,
        hidden_size: int,
        intermediate_size: int,
        num_experts: int,
        top_k: int,
        *,
        scoring: str = "softmax",
        renormalize: bool = True,
        routed_scale: float = 1.0,
        weight_on_input: bool = False,
        num_groups: int = 1,
        top_groups: int | None = None,
        group_score: str = "top2",
        correction_bias: bool = False,
        router_bias: bool = False,
        fp32_router: bool = False,
        activation: str = "silu",
        alpha: float = DEFAULT_ALPHA,
        limit: float | None = None,
        gated: bool = True,
        expert_bias: bool = False,
        shared_intermediate_size: int = 0,
        shared_gate: bool = False,
        backend: str = "auto",
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        hidden = checks.count("hidden_size", hidden_size, least=1)
        inner = checks.count("intermediate_size", intermediate_size, least=1)
        shared = checks.count("shared_intermediate_size", shared_intermediate_size)
        top_k = checks.count("top_k", top_k, 1, MAX_TOP_K)
        groups = num_groups, top_groups, group_score
        rule = Rule(num_experts, top_k, scoring, renormalize, routed_scale, *groups)
        checks.floating("dtype", dtype or torch.get_default_dtype())
        if activation not in ACTIVATIONS:
            raise ValueError(f"activation is {activation!r}; it should be one of {ACTIVATIONS}")
        check_gate_options(activation, alpha, limit := limit_of(activation, limit))
        if backend not in BACKENDS:
            raise ValueError(f"backend is {backend!r}; it should be one of {BACKENDS}")
        if activation in CLAMPED_GATES and not gated:
            raise ValueError(f"activation {activation!r} is a gate; it needs gated=True")
        if shared_gate and not shared:
            raise ValueError("shared_gate scales a shared expert; pass shared_intermediate_size")

        like: dict[str, Any] = {"device": device, "dtype": dtype}

        def parameter(*shape: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(num_experts, *shape, **like))

        self.activation, self.alpha, self.limit = activation, float(alpha), limit
        self.weight_on_input, self.backend = bool(weight_on_input), backend
        self.router = Router(
            hidden, rule, bias=router_bias, corrected=correction_bias, fp32=fp32_router, **like
        )
        rows = 2 * inner if gated else inner
        self.w13, self.w2 = parameter(rows, hidden), parameter(hidden, inner)
        self.w13_bias = parameter(rows) if expert_bias else None
        self.w2_bias = parameter(hidden) if expert_bias else None
        self.shared_expert = (
            SharedExpert(hidden, shared, gated, shared_gate, **like) if shared else None
        )
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw each expert as `nn.Linear` draws its own parameters."""
        if isinstance(self.w2, Quantized):
            raise ValueError(f"the experts are {self.w2.encoding}; only plain ones can be drawn")
        for weight, bias in ((self.w13, self.w13_bias), (self.w2, self.w2_bias)):
            bound = weight.shape[2] ** -0.5
            nn.init.uniform_(weight, -bound, bound)
            if bias is not None:
                nn.init.uniform_(bias, -bound, bound)

    @classmethod
    def from_pretrained(
        cls,
        source: str | os.PathLike[str],
        layer: int | str,
        *,
        revision: str | None = None,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        **options: Any,
    ) -> "MoE":
        """Load one layer of a Hugging Face safetensors checkpoint, without a second copy of it.

        FP8 and 4-bit experts stay quantised.

        Args:
            source: a folder, a safetensors file, an index of shards, or a Hub id. Only the shards
                that hold the layer are opened or downloaded.
            layer: its number, or its module's name, such as "model.layers.3.mlp".
            device: by default the current GPU, or the CPU where there is none.
            dtype: by default that of the checkpoint's experts, or a quantised model's own.
            options: the constructor's, to add to or override config.json; and `interleaved`, for
                fused tensors whose gate is on the even rows.
        """
        stored = StoredLayer(cls, source, layer, revision, dtype, options)
        module: MoE = stored.whole.to_empty(device=devices.resolve(device))
        stored.read_into(module, stored.files.whole_share)
        return module.eval()

    def forward(self, x: Tensor, *, lora: ExpertLora | None = None) -> Tensor:
        """`lora` adapts the routed experts. Its slots are those of x's tokens, flattened."""
        rows = rows_of(x, self)
        y = routed(self, rows, *self.router.choose(self.router(rows), self.backend), lora)
        if self.shared_expert is not None:
            y += self.shared_expert(rows, self.activation, self.alpha, self.limit, self.backend)
        return y.view(x.shape)

    def route(self, x: Tensor) -> Routing:
        """The experts that `forward` gives each token of x, best first, and their weights."""
        return routing_of(self, x)

    def extra_repr(self) -> str:
        return f"w13={list(self.w13.shape)}, w2={list(self.w2.shape)}, {self.activation}"


def rows_of(x: Tensor, layer: Any) -> Tensor:
    """The input of an `MoE`, or of one rank's part of it, checked, as [tokens, hidden]."""
    hidden, device = layer.w2.shape[1], layer.w2.device
    checks.tensor("x", x, getattr(x, "ndim", 0), (fp8.dtype_of(layer),))
    if x.device != device:
        raise ValueError(f"x is on {x.device}; it should be on the layer's {device}")
    if x.shape[-1:] != (hidden,):
        raise ValueError(f"x has shape {tuple(x.shape)}; it should be [..., {hidden}]")
    return x.reshape(-1, hidden)


def routing_of(layer: Any, x: Tensor) -> Routing:
    """Of an `MoE`, or of one rank's part of it."""
    ids, weights = layer.router.choose(layer.router(rows_of(x, layer)), layer.backend)
    shape = *x.shape[:-1], ids.shape[1]
    return Routing(ids.view(shape), weights.view(shape))


def routed(
    layer: Any,
    rows: Tensor,
    ids: Tensor,
    weights: Tensor,
    lora: ExpertLora | None,
    expert_map: Tensor | None = None,
) -> Tensor:
    """Run the routed experts of an `MoE`, or of one rank's part of it."""
    return fused_experts(
        rows,
        topk_ids=ids,
        topk_weights=weights,
        **fp8.operands(layer.w13, layer.w2),
        activation=layer.activation,
        w13_bias=layer.w13_bias,
        w2_bias=layer.w2_bias,
        expert_map=expert_map,
        weight_on_input=layer.weight_on_input,
        alpha=layer.alpha,
        limit=layer.limit,
        lora=lora,
        backend=layer.backend,
    )
