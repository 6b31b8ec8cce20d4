"""vLLM's quantised linear layers, from a checkpoint's tensors through its own loaders.

Only its GPU kernels are stood in for: CUTLASS's FP8 product, and the choice of a 4-bit one.
"""

import contextlib
import itertools
from importlib import import_module
from types import SimpleNamespace
from unittest import mock

import torch
import vllm_ranks as ranks
from vllm import _custom_ops, config
from vllm.model_executor.kernels import linear as kernels
from vllm.model_executor.layers import linear
from vllm.model_executor.layers.quantization import auto_awq, auto_gptq, fp8
from vllm.model_executor.layers.quantization.compressed_tensors import compressed_tensors, schemes
from vllm.model_executor.model_loader import reload
from vllm_checkpoints import CHECKPOINTS, FP8_CONFIGS

from segment_gemm.integrations.vllm.compat import KERNELS

FP8, K = torch.float8_e4m3fn, 256
SHARDS = {
    "qkv": {"q": 512, "k": 256, "v": 256},
    "gate and up": {0: 256, 1: 256},
    "row": {None: 128},
}
stock_calls = []  # the names of vLLM's kernels that have run


def _scaled_mm(a, b, scale_a, scale_b, out_dtype, bias=None):
    def dequantized(values, scales):
        for axis, count in enumerate(scales.shape if scales.ndim == 2 else ()):
            scales = scales.repeat_interleave(values.shape[axis] // count, axis)
        return values.float() * scales

    stock_calls.append("cutlass")
    scale_b = scale_b.T if scale_b.shape == (b.shape[1], 1) else scale_b
    y = dequantized(a, scale_a) @ dequantized(b, scale_b)
    return (y if bias is None else y + bias).to(out_dtype)


class Machete:
    def __init__(self, settings=None, **names):
        self.config, self.w_zp_name = settings, None

    def process_weights_after_loading(self, layer):
        stock_calls.append("repack")

    @staticmethod
    def supports_batch_invariance():
        return False


@contextlib.contextmanager
def as_on_hopper():
    cutlass = import_module(f"{KERNELS[ranks.vllm.__version_tuple__ < (0, 35)]}.cutlass")
    by_row, by_block = (c for n, c in vars(cutlass).items() if n.lower().startswith("cutlassfp8"))

    def choose(config, **_):
        return by_block if config.activation_quant_key.scale.group_shape.col > 1 else by_row

    settings, yes = config.get_current_vllm_config(), lambda *_, **__: True
    patches = [
        (kernels, "choose_scaled_mm_linear_kernel", choose),
        *((cls, "is_supported", lambda *_: (True, None)) for cls in (by_row, by_block)),
        (_custom_ops, "cutlass_scaled_mm", _scaled_mm),
        (_custom_ops, "scaled_fp8_quant", lambda x, s: ((x / s).to(FP8), s)),
        (fp8, "cutlass_fp8_supported", yes),
        (compressed_tensors.CompressedTensorsConfig, "_check_scheme_supported", yes),
        (schemes.compressed_tensors_w4a4_mxfp4, "init_mxfp4_linear_kernel", Machete),
        *((module, "verify_marlin_supported", yes) for module in (auto_awq, auto_gptq)),
        *(
            (module, "choose_mp_linear_kernel", lambda _: Machete)
            for module in (auto_awq, auto_gptq, schemes.compressed_tensors_wNa16)
        ),
        (settings, "lora_config", config.LoRAConfig()),
        (settings.compilation_config, "backend", "eager"),  # or vLLM compiles each quantiser
        (settings, "model_config", SimpleNamespace(dtype=torch.float32)),
    ]
    with contextlib.ExitStack() as stack:
        for patch in patches:
            stack.enter_context(mock.patch.object(*patch))
        stock_calls.clear()
        yield settings


def draw_fp8(name, n):
    """Scales come from a range that a wrong one would show in. Shards by tensor agree on theirs."""
    values = (torch.randn(n, K) * 8).to(FP8)
    if "tensor" in name:
        scales = whole = torch.tensor(2.0**-7)
    else:
        shape = (n, 1) if "channel" in name else (n // 128, K // 128)
        scales = torch.randint(-8, -5, shape).exp2()
        whole = scales.repeat_interleave(n // shape[0], 0).repeat_interleave(K // shape[1], 1)
    tensors = {"weight": values, "weight_scale" + "_inv" * (name == "fp8 in blocks"): scales}
    tensors |= {"input_scale": torch.tensor(0.02)} if "static" in name else {}
    return tensors, values.float() * whole


class Layer:
    """`name` is of `FP8_CONFIGS` or of `CHECKPOINTS`. Each rank loads its part."""

    def __init__(self, name, kind="gate and up", lora=True, checkpoint=None, hopper=True):
        self.name, self.kind, self.shards = name, kind, SHARDS[kind]
        self.checkpoint = checkpoint or CHECKPOINTS.get(name)
        options = {"bias": True, "return_bias": False, "prefix": f"{next(ranks._names)}.a_proj"}
        options["quant_config"] = (
            self.checkpoint.config() if self.checkpoint else FP8_CONFIGS[name]()
        )
        self.widths = [*self.shards.values()]
        if kind == "qkv":
            self.base = linear.QKVParallelLinear(K, 128, 4, 2, **options)
        elif kind == "row":
            self.base = linear.RowParallelLinear(K, *self.widths, **options)
        else:
            self.base = linear.MergedColumnParallelLinear(K, self.widths, **options)
        reload.record_metadata_for_reloading(self.base)
        self.load()
        self.base.quant_method.process_weights_after_loading(self.base)
        self.layer = ranks.adapted(self.base, len(self.widths)) if lora else self.base
        self.line = ranks.takeover.take_over([self.layer], ("lora", "lora4"), hopper=hopper)
        self.deltas = {None: 0}
        for slot, rank in enumerate(ranks.RANKS if lora else []):
            if rank:
                a = [ranks.randn(rank, K) for _ in self.widths]
                b = [ranks.randn(width, rank) for width in self.widths]
                self.deltas[slot] = torch.cat([q @ p for p, q in zip(a, b, strict=True)])
                self.layer.set_lora(slot, *((a, b) if len(a) > 1 else (a[0], b[0])))

    def load(self):
        weights, biases = [], []
        for shard, n in self.shards.items():
            if self.checkpoint:
                tensors, weight = self.checkpoint.draw(n, K)
                tensors, weight = {name: each[0] for name, each in tensors.items()}, weight[0]
            else:
                tensors, weight = draw_fp8(self.name, n)
            weights.append(weight)
            biases.append(torch.randn(n))
            for name, tensor in (tensors | {"bias": biases[-1]}).items():
                parameter = getattr(self.base, name)
                parameter.weight_loader(parameter, tensor, *[shard] * (shard is not None))
        self.weight, self.bias = torch.cat(weights), torch.cat(biases)

    def reload(self):
        reload.start_reload(self.layer)
        self.load()
        reload.finish_reload(self.layer, None, torch.device("cpu"))

    def check(self, tokens, lead=(), forward=None):
        if self.layer is not self.base:
            ranks.select(self.layer, tokens)
        x, rank, world = torch.randn(len(tokens), K), self.base.tp_rank, self.base.tp_size
        weights = [self.weight + self.deltas[slot] for slot in ranks.slots_of(tokens)]
        want = torch.stack([w @ row + self.bias for w, row in zip(weights, x, strict=True)])
        if self.kind == "row":
            x = x.chunk(world, -1)[rank].contiguous()
        else:
            want = torch.cat([y.chunk(world, -1)[rank] for y in want.split(self.widths, -1)], -1)
        got = (self.layer if forward is None else forward)(x.reshape(*lead, *x.shape))
        ranks.assert_near(got, want.view(*lead, *want.shape), 1e-5 if self.checkpoint else 0.05)


def check_quantized_ranks():
    names = "compressed int4 with zero points", "compressed int4 by rows", "awq", "gptq"
    names += "compressed by channel", "fp8 by tensor, static", "fp8 in blocks"
    with as_on_hopper():
        for name, kind in itertools.product(names, ("qkv", "row")):
            case = Layer(name, kind)
            assert "1 FP8 linear" in case.line or "1 4-bit linear" in case.line
            case.check(ranks.TOKENS)
            case.reload()
            case.check([0, 0, 0])
