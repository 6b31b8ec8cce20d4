"""Says what an expert layer would launch, and why."""

from typing import Any

from torch import Tensor

from segment_gemm.gemm.explanation import weights_stand_in
from segment_gemm.runtime.rehearsal import Explanation, Rehearsal
from segment_gemm.weights.packed import PackedWeights

from .expert_lora import mapped
from .experts import fused_experts


def explain(
    x: Tensor,
    w13: Tensor | PackedWeights,
    w2: Tensor | PackedWeights,
    topk_ids: Tensor,
    topk_weights: Tensor,
    *,
    gpu: str | None = None,
    **options: Any,
) -> Explanation:
    """The `path`, `form`, `reason` and `launches` of `fused_experts`, whose options it takes.

    Any tensor may be a meta tensor. `gpu` names a GPU to answer for, such as "H100", in place of
    the tensors' own device. Nothing is allocated, compiled or launched, and a function as
    `activation` is not called.
    """
    rehearsal = Rehearsal(gpu)
    given = {"x": x, "w13": w13, "w2": w2, "topk_ids": topk_ids, "topk_weights": topk_weights}
    args = {name: weights_stand_in(rehearsal, name, v) for name, v in (given | options).items()}

    def activation(rows: Tensor) -> Tensor:
        rehearsal.add_torch("activation", "a function cannot be fused into the GEMM")
        return rows.new_empty((rows.shape[0], w2.shape[2]))

    if callable(args.get("activation")):
        args["activation"] = activation
    if (lora := args.get("lora")) is not None:
        args["lora"] = mapped(lora, lambda field: rehearsal.stand_in("lora", field))
    return rehearsal.run(lambda: fused_experts(**args), args.get("backend", "auto"))
