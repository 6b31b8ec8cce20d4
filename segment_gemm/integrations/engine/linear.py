"""A linear layer's calls, at the least cost to the host, which bounds a step that has no graph."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from segment_gemm import lora
from segment_gemm.lora import delta, fused_linear, precompile
from segment_gemm.runtime import keys, warming
from segment_gemm.runtime.bound import Bound
from segment_gemm.runtime.rehearsal import meta_like
from segment_gemm.weights.packed import PackedWeights, fields_of

from .steps import Steps

_GIVEN = "x", "weight", "bias", "weight_scales", "x_fp8", "x_scale"
_OWN = "lora_a", "lora_b", "lora_ranks"
# By plan, then by the adapters' layout, then by call.
_last_calls: WeakKeyDictionary[lora.Plan, dict[Any, dict[str, Bound | None]]] = WeakKeyDictionary()


class Adapters:
    """One layer's slots, whose layout must not change afterwards.

    Layers with the same layout share their last call. So in each step only the first of them is
    checked and scheduled, and the others repeat its launches on their own tensors.
    """

    def __init__(
        self, steps: Steps, a: Sequence[Tensor], b: Sequence[Tensor], ranks: Tensor
    ) -> None:
        self.steps, self.a, self.b, self.ranks, self._own = steps, a, b, ranks, (*a, *b, ranks)
        layout = tuple(keys.describe(self._own, range(len(self._own)), [], []))
        self.last = _last_calls.setdefault(steps.plan, {}).setdefault(layout, {})
        self._fields = delta.lora_fields(steps.plan, a, b, ranks)

    def linear(
        self,
        x: Tensor,
        weight: Tensor | PackedWeights,
        bias: Tensor | None,
        w_scale: Tensor | None = None,
        x_fp8: Tensor | None = None,
        x_scale: Tensor | None = None,
    ) -> Tensor:
        # Two 4-bit encodings may have tensors of the same shapes, so each has its own last call.
        values, scales, encoding, _ = fields_of(weight, w_scale, "w_scale")
        given = x, values, bias, scales, x_fp8, x_scale
        if (last := self.last.get(encoding)) and last.accepts(*given):
            return last.run(*given, *self._own)
        fp8: dict[str, Any] = {"w_scale": w_scale, "x_fp8": x_fp8, "x_scale": x_scale}
        adapters = self.a, self.b, self.steps.plan
        y = lora.linear(x, weight, *adapters, bias=bias, ranks=self.ranks, **fp8)
        call = fused_linear.arguments(x, weight, bias, None, self._fields, **fp8)
        guarded = dict(zip(_GIVEN, given, strict=True))
        self.last[encoding] = fused_linear.linear_op.bind(call, y.shape, guarded, _OWN)
        return y

    def add_delta(self, y: Tensor, x: Tensor) -> None:
        if (last := self.last.get("add_delta")) and last.accepts(y, x):
            last.run(y, x, *self._own)
        else:
            lora.add_delta(y, x, self.a, self.b, self.steps.plan, ranks=self.ranks)
            call = y, x, *self._fields, "auto"
            self.last["add_delta"] = delta.add_delta_op.bind(call, None, {"y": y, "x": x}, _OWN)


class Use(NamedTuple):
    """How a layer will be called: as `linear` if it has a `weight`, and else as `add_delta`."""

    adapters: Adapters
    weight: Tensor | PackedWeights | None = None
    bias: Tensor | None = None
    out_dtype: torch.dtype | None = None
    w_scale: Tensor | None = None
    x_scale: str = ""  # if the engine passes its own FP8 rows, "row" or "tensor": what has a scale

    def run(self, x: Tensor, base: Callable[[], Tensor]) -> Tensor:
        """`base` is the engine's own product. Mamba's has further columns, with no adapter."""
        if self.weight is not None:
            return self.adapters.linear(x, self.weight, self.bias, self.w_scale)
        y = base()
        self.adapters.add_delta(y[:, : sum(b.shape[-2] for b in self.adapters.b)], x)
        return y

    def kind(self) -> tuple[Any, ...]:
        """Equal for layers that launch the same kernels."""
        values, scales, encoding, _ = fields_of(self.weight, self.w_scale, "w_scale")
        layouts = (
            None if t is None else (t.shape, t.stride()) for t in (values, scales, self.bias)
        )
        return id(self.adapters.last), *layouts, encoding, self.out_dtype, self.x_scale


def warm_up(uses: Sequence[Use]) -> None:
    """Compiles just what these layers can launch, before their first step.

    It then runs them at each size, since recording a new range of sizes takes milliseconds too.
    """
    kinds = {use.kind(): use for use in uses}
    capacities = {use.adapters.steps.plan.capacity for use in uses}
    counts = sorted({*precompile.ROW_COUNTS, *capacities}, reverse=True)  # so memory is reused

    def each_call(seen: Callable[[Tensor], Tensor], rows: int) -> None:
        for use in kinds.values():
            _call(use, min(rows, use.adapters.steps.plan.capacity), seen)

    counts, device = counts[counts.index(max(capacities)) :], uses[0].adapters.ranks.device
    warming.compile_calls(partial(each_call, meta_like), device, counts)
    if device.type == "cuda":
        for rows in counts:
            each_call(Tensor.detach, rows)
        torch.cuda.empty_cache()


def _call(use: Use, rows: int, seen: Callable[[Tensor], Tensor]) -> None:
    """On tensors as they are `seen`. No token has an adapter yet."""
    own, steps = use.adapters, use.adapters.steps
    a, b, ranks = [*map(seen, own.a)], [*map(seen, own.b)], seen(own.ranks)
    plan = replace(steps.plan, _buffer=seen(steps.plan._buffer))
    lora.plan(seen(steps.token_slots)[:rows], plan.num_slots, out=plan)
    x = a[0].new_empty(rows, a[0].shape[-1])
    if use.weight is None:
        y = x.new_empty(rows, sum(each.shape[-2] for each in b), dtype=use.out_dtype)
        delta.add_delta(y, x, a, b, plan, ranks=ranks)
        return
    given = {"bias": use.bias, "w_scale": use.w_scale}
    options: dict[str, Any] = {name: seen(t) for name, t in given.items() if t is not None}
    if use.x_scale:
        options["x_fp8"] = torch.empty_like(x, dtype=torch.float8_e4m3fn)
        options["x_scale"] = x.new_empty((rows, 1) if use.x_scale == "row" else ()).float()
    if isinstance(weight := use.weight, Tensor):
        weight = seen(weight)
    elif x.is_meta:
        weight = PackedWeights(weight.shape, weight.encoding, "meta")
    fused_linear.linear(x, weight, a, b, plan, ranks=ranks, **options)
