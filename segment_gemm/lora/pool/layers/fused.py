"""The forward of a 16-bit or FP8 linear layer, as one call for its product and its adapters."""

import weakref
from typing import Any, NamedTuple, TypeGuard

import torch
from torch import Tensor, nn

from segment_gemm.gemm import linear as plain
from segment_gemm.lora.fused_linear import linear_op
from segment_gemm.lora.model.patches import ForwardPatch
from segment_gemm.runtime import devices
from segment_gemm.runtime.bound import Bound
from segment_gemm.scheduler.formats import SCALE_BLOCK

from . import compiled
from .linear import Layer, Linear

# Before each call of a compiled model, torch.compile checks every attribute that its trace read.
# So a trace reads nearly all of them from one layer of each kind. Of each layer it reads only the
# parameters and one key, which holds the layer's handle and its kind.
_first_of_kind: dict[str, "weakref.ref[Linear]"] = {}
_FP8_FORWARD = "transformers.integrations.finegrained_fp8", "FP8Linear.forward"
_SCALES = "weight_scale_inv"


def can_fuse(layer: Layer) -> TypeGuard[Linear]:
    """Its forward is known to be the product that the fused kernels compute, on their hardware."""
    module = layer.target.module
    return (
        type(layer) is Linear
        and layer.target.shard is None
        and (type(module).forward in (nn.Linear.forward, plain.Linear.forward) or _is_fp8(module))
        and "forward" not in vars(module)
        # It has a fast path that skips its layers' forward, unless they have hooks.
        and not isinstance(layer.target.parent, nn.TransformerEncoderLayer)
        and layer.dtype in (torch.bfloat16, torch.float16)
        and devices.facts(layer.batch.device).capability == 90
    )


def _is_fp8(module: Any) -> bool:
    """Transformers' own, if it quantises its rows on each call, by scales that we take."""
    forward = type(module).forward
    if (forward.__module__, getattr(forward, "__qualname__", "")) != _FP8_FORWARD:
        return False
    block, scales = module.block_size, getattr(module, _SCALES)
    fits = [*block] == [SCALE_BLOCK] * 2 if block else scales is not None and not scales.ndim
    return fits and module.activation_scale is None


def _kind_of(layer: Linear) -> str:
    target = layer.target
    kind = f"{id(layer.batch)} {layer.dtype} {target.inputs} {target.layout} {target.groups}"
    if kind not in _first_of_kind:
        _first_of_kind[kind] = weakref.ref(layer, lambda _: _first_of_kind.pop(kind, None))
    return kind


def _is_plain(layer: Linear, x: Any, weight: Any, bias: Any, scales: Any) -> bool:
    """Checked on each call: a model can be quantised, cast or moved after `attach`."""
    return (
        type(x) is Tensor
        and not x.is_nested
        and type(weight) is nn.Parameter
        and (bias is None or (type(bias) is nn.Parameter and bias.dtype == layer.dtype))
        and (scales is None or (type(scales) is nn.Parameter and scales.dtype == torch.float32))
        and weight.dtype == (layer.dtype if scales is None else torch.float8_e4m3fn)
        and x.dtype == layer.dtype
        and x.device == weight.device == layer.batch.device
        and x.shape[-1:] == (layer.target.inputs,)
        and not torch.is_autocast_enabled(x.device.type)
        and x.numel() > 0
    )


def _traced(key: str, parameters: dict[str, Any], x: Any) -> Tensor | None:
    """None for an unusual call."""
    if torch.is_grad_enabled():
        return None
    number, kind = key.split(" ", 1)
    # A parametrised weight or bias is missing from the table, and `_is_plain` then refuses it.
    base = parameters.get("weight", False), parameters.get("bias", False), parameters.get(_SCALES)
    like, handle = _first_of_kind[kind](), int(number)
    if like is None or not _is_plain(like, x, *base):
        return None
    tokens = compiled.tokens(like, handle, x)
    return compiled.linear(handle, x, base, tokens).view(*x.shape[:-1], -1)


class _Step(NamedTuple):
    """The layer's last call, which a decode loop makes again and again."""

    call: Bound
    has_affine: bool
    token_shape: torch.Size


class FusedForward(ForwardPatch):
    """Stands in for the layer's hook. Unusual inputs get the module's forward, then the hook."""

    traceable = True

    def __init__(self, layer: Linear) -> None:
        super().__init__(layer.target.path, layer.target.module, layer, self._is_left_to_torch)
        self._layer, self._key = layer, f"{layer.handle} {_kind_of(layer)}"
        # Its default, which is quicker for torch.compile to check on the module than on its class.
        vars(self._module).setdefault("_compiled_call_impl", None)
        self._held: dict[str, Any] = self._module._parameters
        self._last: _Step | None = None

    def _is_left_to_torch(self) -> bool:
        """A row with no adapter must not get cuBLAS's bits only when no other row has one."""
        return self._layer.idle() and not devices.invariant

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if len(args) != 1 or kwargs:
            y = None
        elif torch.compiler.is_dynamo_compiling():
            y = _traced(self._key, self._held, args[0])
        else:
            y = self._repeated(args[0])
        return super().__call__(*args, **kwargs) if y is None else y

    def _repeated(self, x: Any) -> Tensor | None:
        """Eager decoding is bound by the host, so a call like the last goes straight to its
        launches. The pool's own tensors never change their layout. None for any other call."""
        layer, last, held = self._layer, self._last, self._held
        batch = layer.batch
        if last is None or (forward := batch.forward) is None:
            return None
        base = held.get("weight"), held.get("bias"), held.get(_SCALES)
        if not (
            layer.row in forward.selection.active
            and last.has_affine == forward.selection.affine
            and last.call.accepts(x, *base)
            and not batch.capturing()
        ):
            return None
        plan = batch.tokens(forward, layer.target, last.token_shape, False).plan
        return last.call.run(x, *base, plan._buffer)

    def _adapted(self, input: Tensor) -> Tensor:
        module: Any = self._module
        layer, x, weight, bias = self._layer, input, module.weight, module.bias
        base = weight, bias, self._held.get(_SCALES)
        if torch.compiler.is_dynamo_compiling() or not _is_plain(layer, x, *base):
            return self._changed(x, self.original(x))
        if devices.invariant and layer.idle():
            return layer.unadapted(x, base).view(*x.shape[:-1], -1)
        call = layer.fused_call(x, base, layer.tokens_of(x))
        y = linear_op(*call).view(*x.shape[:-1], -1)
        # Longer batches may share a shrink.
        if x.is_contiguous() and not layer.takes_h(x.shape[:-1].numel()):
            guarded = {"x": x, "weight": weight, "bias": bias, "weight_scales": base[2]}
            if bound := linear_op.bind(call, y.shape, guarded, trusted=["lora_plan"]):
                self._last = _Step(bound, bool(layer.affine_in_use()), x.shape[:-1])
        return y
