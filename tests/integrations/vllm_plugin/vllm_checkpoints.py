"""Random quantised experts as each kind of checkpoint stores them, and vLLM's loaders for them."""

from types import SimpleNamespace
from unittest import mock

import torch
from vllm.model_executor.layers.quantization import auto_awq, auto_gptq, fp8, modelopt, mxfp4
from vllm.model_executor.layers.quantization.compressed_tensors import compressed_tensors
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe import (
    compressed_tensors_moe_wna16,
)
from vllm.model_executor.models import gpt_oss

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def as_on_hopper():
    """vLLM finds no 4-bit kernel of its own here. On Hopper, Marlin is among its choices."""
    from vllm.model_executor.layers.fused_moe.experts.marlin_moe import MarlinExperts

    int4 = compressed_tensors_moe_wna16.WNA16MoEBackend.MARLIN, MarlinExperts
    for module in (auto_awq, auto_gptq, compressed_tensors_moe_wna16):
        module.select_wna16_moe_backend = lambda *_, **__: int4
    fp4 = mxfp4.Mxfp4MoeBackend.MARLIN, MarlinExperts
    mxfp4.select_mxfp4_moe_backend = lambda *_, **__: fp4
    mxfp4.select_deepseek_v4_mxfp4_moe_backend = mxfp4.select_mxfp4_moe_backend


def words(nibbles, order=range(8)):
    """Packs the last dimension. Nibble i of a word is entry order[i] of its eight."""
    eights = nibbles.unflatten(-1, (-1, 8))[..., list(order)]
    return (eights << 4 * torch.arange(8)).sum(-1).int()


class Checkpoint:
    """Of four experts, each with tensors of its own."""

    inner, layer_options, part, tolerance = 128, {}, "moe4", 1e-5

    def __init__(self, group=32, symmetric=True, bits=4):
        self.group, self.symmetric, self.bits = group, symmetric, bits

    def draw(self, n, k):
        """Tensors by their names, and what they stand for in fp32. Experts come first in each."""
        group = k if self.group == -1 else self.group
        codes, zeros = torch.randint(16, (4, n, k)), torch.randint(16, (4, n, k // group))
        zeros = torch.full_like(zeros, 8) if self.symmetric else zeros
        scales = ((torch.rand(zeros.shape) + 0.5) * k**-0.5 / 5).half()
        steps = codes - zeros.repeat_interleave(group, 2)
        return self.tensors(codes, scales, zeros), steps * scales.float().repeat_interleave(
            group, 2
        )

    def load(self, runner, projections):
        """`projections` has the tensors of the gate, of up and of down, or of the last two."""
        names = ("w1", "w3", "w2") if len(projections) == 3 else ("w1", "w2")
        base = getattr(runner.routed_experts, "lora_base_layer_prefix", "")  # gone in vLLM 0.36
        loaded = runner.load_weights(
            (f"{expert}.{projection}.{base}{name}", tensor[expert])
            for projection, tensors in zip(names, projections, strict=True)
            for name, tensor in tensors.items()
            for expert in range(4)
        )
        assert list(loaded)


class CompressedInt4(Checkpoint):
    format, kind, rows = "pack-quantized", "int", None

    def config(self):
        weights = {"type": self.kind, "num_bits": self.bits, "symmetric": self.symmetric}
        if self.group == -1:
            weights["strategy"] = "channel"
        else:
            weights |= {"strategy": "group", "group_size": self.group}
        groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
        groups["group_0"] |= {"input_activations": self.rows} if self.rows else {}
        settings = {"format": self.format, "config_groups": groups}
        return compressed_tensors.CompressedTensorsConfig.from_config(settings)

    def tensors(self, codes, scales, zeros):
        tensors = {"weight_packed": words(codes), "weight_scale": scales}
        tensors["weight_shape"] = torch.tensor([codes.shape[1:]] * 4)
        return tensors | ({} if self.symmetric else {"weight_zero_point": words(zeros.mT).mT})


class Awq(Checkpoint):
    def config(self):
        settings = {"bits": 4, "group_size": self.group, "zero_point": not self.symmetric}
        return auto_awq.AutoAWQConfig.from_config(settings)

    def tensors(self, codes, scales, zeros):
        qweight, qzeros = (words(each.mT, (0, 2, 4, 6, 1, 3, 5, 7)) for each in (codes, zeros))
        return {"qweight": qweight, "scales": scales.mT, "qzeros": qzeros}


class Gptq(Checkpoint):
    def config(self):
        settings = {"bits": self.bits, "group_size": self.group, "desc_act": False, "sym": True}
        return auto_gptq.AutoGPTQConfig.from_config(settings)

    def tensors(self, codes, scales, zeros):
        return {"qweight": words(codes).mT, "scales": scales.mT, "qzeros": words(zeros.mT - 1)}


class CompressedMxfp4(CompressedInt4):
    format, kind = "mxfp4-pack-quantized", "float"

    def draw(self, n, k):
        codes, scales = torch.randint(16, (4, n, k)), torch.randint(121, 124, (4, n, k // 32))
        tensors = {"weight_packed": words(codes).view(torch.uint8), "weight_scale": scales.byte()}
        return tensors, E2M1[codes] * (scales - 127.0).exp2().repeat_interleave(32, 2)


class GptOss(CompressedMxfp4):
    """All experts in each tensor. Two ranks get two groups and one, with padding after it."""

    inner, layer_options = 96, {"routed_experts_cls": gpt_oss.GptOssRoutedExperts}

    def config(self):
        return mxfp4.GptOssMxfp4Config()

    def load(self, runner, projections):
        gate, up, down = projections
        both = {name: torch.stack((gate[name], up[name]), 2).flatten(1, 2) for name in gate}
        tensors = {
            f"layers.0.mlp.experts.{projection}_{name.removesuffix('_packed')}": tensor
            for projection, own in (("w13", both), ("w2", down))
            for name, tensor in own.items()
        }
        parallel, model = runner.moe_config.moe_parallel_config, object.__new__(gpt_oss.GptOssModel)
        vars(model).update(
            config=SimpleNamespace(num_local_experts=4, intermediate_size=self.inner),
            parallel_config=SimpleNamespace(enable_expert_parallel=parallel.use_ep),
            named_parameters=lambda: runner.named_parameters("layers.0.mlp.experts"),
        )
        start, end = (4 * (parallel.ep_rank + i) // parallel.ep_size for i in (0, 1))
        with mock.patch.object(gpt_oss, "is_pp_missing_parameter", return_value=False):
            assert len(model._load_weights_mxfp4(end, start, tensors.items(), [])) == 6


def compressed_fp8(weights, rows, dynamic=True):
    kind = {"type": "float", "num_bits": 8, "symmetric": True}
    group = {"targets": ["Linear"], "weights": kind | {"strategy": weights}}
    group["input_activations"] = kind | {"strategy": rows, "dynamic": dynamic}
    if weights == "block":
        group["weights"]["block_structure"] = [128, 128]
        group["input_activations"]["group_size"] = 128
    settings = {"format": "float-quantized", "config_groups": {"group_0": group}}
    return compressed_tensors.CompressedTensorsConfig.from_config(settings)


def plain_fp8(scheme, **others):
    return fp8.Fp8Config.from_config({"quant_method": "fp8", "activation_scheme": scheme, **others})


FP8_CONFIGS = {
    "compressed by channel": lambda: compressed_fp8("channel", "token"),
    "compressed by channel, static": lambda: compressed_fp8("channel", "tensor", False),
    "compressed by tensor": lambda: compressed_fp8("tensor", "tensor"),
    "compressed by tensor, static": lambda: compressed_fp8("tensor", "tensor", False),
    "compressed in blocks": lambda: compressed_fp8("block", "group"),
    "fp8 by tensor": lambda: plain_fp8("dynamic"),
    "fp8 by tensor, static": lambda: plain_fp8("static"),
    "fp8 in blocks": lambda: plain_fp8("dynamic", weight_block_size=[128, 128]),
    "modelopt by tensor, static": lambda: modelopt.ModelOptFp8Config.from_config(
        {"quantization": {"quant_algo": "FP8"}}
    ),
}
CHECKPOINTS = {
    "gpt-oss": GptOss(),
    "compressed mxfp4": CompressedMxfp4(),
    "compressed int4": CompressedInt4(),
    "compressed int4 with zero points": CompressedInt4(64, symmetric=False),
    "compressed int4 by rows": CompressedInt4(-1),
    "awq": Awq(64, symmetric=False),
    "gptq": Gptq(64),
    "gptq by rows": Gptq(-1),
}
