"""Small quantised checkpoints. A packer draws codes and scales, and gives the matrix they mean."""

import json
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from safetensors.torch import save_file

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
E4M3 = torch.float8_e4m3fn
BLOCK = "model.layers.1.mlp."
PROJECTIONS = "gate_proj", "up_proj", "down_proj"


def words(codes, order=range(8)):
    """int32, from runs of 8 on the last axis. Nibble i holds the run's element order[i]."""
    runs = torch.nn.functional.pad(codes, (0, -codes.shape[-1] % 8)).unflatten(-1, (-1, 8))
    total = sum(runs[..., element].long() << 4 * i for i, element in enumerate(order))
    return wrapped(total)


def wrapped(numbers):
    return torch.from_numpy(numbers.numpy().astype(np.int32))


def pairs(codes):
    return (codes[:, ::2] + 16 * codes[:, 1::2]).byte()


def spread(table, n, k, height, group):
    return table.float()[torch.arange(n) // height][:, torch.arange(k) // group]


def sizes(n, k, height, group, typical):
    """A scale for each block, for codes of a `typical` size."""
    return (torch.rand(-(-n // height), -(-k // group)) + 0.5) / typical / k**0.5


def int4(n, k, group, symmetric, dtype=torch.float16):
    group = k if group == -1 else group
    codes, scales = torch.randint(16, (n, k)), sizes(n, k, 1, group, 5).to(dtype)
    zeros = torch.full(scales.shape, 8) if symmetric else torch.randint(16, scales.shape)
    matrix = (codes - spread(zeros, n, k, 1, group)) * spread(scales, n, k, 1, group)
    return matrix, codes, scales, zeros, (torch.arange(k) // group).int()


def plain(n, k):
    weight = (torch.randn(n, k) / k**0.5).bfloat16()
    return weight.float(), {"weight": weight}


def ct_int4(n, k, group=32, symmetric=True):
    matrix, codes, scales, zeros, _ = int4(n, k, group, symmetric, torch.bfloat16)
    tensors = {"weight_packed": words(codes), "weight_scale": scales}
    tensors["weight_shape"] = torch.tensor([n, k])
    return matrix, tensors if symmetric else tensors | {"weight_zero_point": words(zeros.T).T}


def awq(n, k, group=32):
    matrix, codes, scales, zeros, _ = int4(n, k, group, symmetric=False)
    pack = partial(words, order=(0, 2, 4, 6, 1, 3, 5, 7))
    return matrix, {"qweight": pack(codes.T), "qzeros": pack(zeros.T), "scales": scales.T}


def gptq(n, k, group=32, symmetric=False, less=0x11111111):
    matrix, codes, scales, zeros, groups = int4(n, k, group, symmetric)
    tensors = {"qweight": words(codes).T, "qzeros": wrapped(words(zeros.T).long() - less)}
    return matrix, tensors | {"scales": scales.T, "g_idx": groups, "bias": torch.zeros(n).half()}


def autoround(n, k, less=0x11111111):
    """Half of its scales are negative, and it saves no g_idx."""
    matrix, tensors = gptq(n, k, symmetric=bool(less), less=less)
    signs = torch.randn(tensors["scales"].shape).sign().half()
    kept = {"qweight": tensors["qweight"], "qzeros": tensors["qzeros"]}
    return matrix * spread(signs.T, n, k, 1, 32), kept | {"scales": tensors["scales"] * signs}


def int8(n, k, library="gptq"):
    """With zero points, in groups of 32."""
    codes, scales = torch.randint(256, (n, k)), sizes(n, k, 1, 32, 80).half()
    zeros = torch.randint(96, 160, scales.shape)
    matrix = (codes - spread(zeros, n, k, 1, 32)) * spread(scales, n, k, 1, 32)

    def quads(values):
        padded = torch.nn.functional.pad(values, (0, -values.shape[1] % 4))
        return padded.byte().flatten().view(torch.int32).view(len(values), -1)

    if library == "gptq":
        tensors = {"qweight": quads(codes).T, "qzeros": quads(zeros.T - 1), "scales": scales.T}
        return matrix, tensors | {"g_idx": (torch.arange(k) // 32).int()}
    tensors = {"weight_packed": quads(codes), "weight_zero_point": quads(zeros.T).T}
    return matrix, tensors | {"weight_scale": scales, "weight_shape": torch.tensor([n, k])}


def mxfp4(n, k, name="weight_packed"):
    codes, exponents = torch.randint(16, (n, k)), torch.randint(120, 124, (n, k // 32))
    matrix = E2M1[codes] * spread(2.0 ** (exponents - 127), n, k, 1, 32)
    return matrix, {name: pairs(codes), "weight_scale": exponents.byte()}


def nvfp4(n, k, modelopt=False):
    codes, scales = torch.randint(16, (n, k)), (torch.rand(n, k // 16) * 400 + 40).to(E4M3)
    overall = sizes(n, k, n, k, 700).view(())
    matrix = E2M1[codes] * spread(scales, n, k, 1, 16) * overall
    if modelopt:
        tensors = {"weight": pairs(codes), "weight_scale_2": overall, "input_scale": overall + 1}
    else:
        tensors = {"weight_packed": pairs(codes), "weight_global_scale": 1 / overall[None]}
        tensors["input_global_scale"] = torch.ones(1)
    return matrix, tensors | {"weight_scale": scales}


def fp8(n, k, height=128, group=128, name="weight_scale", dtype=torch.float32, shape=None):
    """A `height` or a `group` of None spans the matrix."""
    height, group = height or n, group or k
    values, scales = (torch.randn(n, k) * 50).to(E4M3), sizes(n, k, height, group, 50).to(dtype)
    matrix = values.float() * spread(scales, n, k, height, group)
    return matrix, {"weight": values, name: scales if shape is None else scales.view(shape)}


def ct_group(format, targets=("Linear",), **weights):
    return {"format": format, "targets": list(targets), "weights": weights}


def ct(*groups, **more):
    formats = {group["format"] for group in groups}
    return {
        "quant_method": "compressed-tensors",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "config_groups": {f"group_{i}": group for i, group in enumerate(groups)},
    } | more


INT4_GROUP = partial(
    ct_group, "pack-quantized", type="int", num_bits=4, strategy="group", group_size=32
)
FP4_GROUP = partial(ct_group, type="float", num_bits=4)
FP8_GROUP = partial(ct_group, "float-quantized", type="float", num_bits=8)
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32, "zero_point": True, "version": "GEMM"}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": False}
FP8_BLOCKS = {"quant_method": "fp8", "weight_block_size": [128, 128]}
AUTOROUND = {"quant_method": "auto-round", "bits": 4, "group_size": 32, "data_type": "int"}
whole_fp8 = partial(fp8, height=None, group=None)
flat_fp8_rows = partial(fp8, height=1, group=None, shape=(-1,))


def modelopt(algorithm, **more):
    return {"quant_method": "modelopt", "quant_algo": algorithm} | more


def quark(dtype, qscheme, **weight):
    weight |= {"dtype": dtype, "qscheme": qscheme, "is_dynamic": False, "round_method": "half_even"}
    return {
        "quant_method": "quark",
        "quant_mode": "eager_mode",
        "global_quant_config": {"weight": weight, "input_tensors": weight, "bias": None},
        "export": {
            "weight_format": "real_quantized",
            "pack_method": "reorder",
            "min_kv_scale": 0.0,
        },
        "algo_config": [{"name": "autosmoothquant"}],
    }


def fp8_blocks_in_4d(n, k):
    matrix, tensors = fp8(n, k)
    return matrix, tensors | {"weight_scale": tensors["weight_scale"][:, None, :, None]}


def stacked(tensors, transposed=False, joint="_"):
    """A layer's tensors with each projection's experts in one, and the gate above the up's rows.

    A `joint` of "_" gives names like `down_proj_scale`, and "." `down_proj.weight_scale`.
    """
    result = {key: tensor for key, tensor in tensors.items() if not key.startswith("experts.")}
    count = len({key.split(".")[1] for key in tensors.keys() - result.keys()})
    for end in {key.split(".")[3] for key in tensors.keys() - result.keys()}:
        for name, parts in (("gate_up_proj", PROJECTIONS[:2]), ("down_proj", PROJECTIONS[2:])):
            own = [[tensors[f"experts.{e}.{part}.{end}"] for part in parts] for e in range(count)]
            whole = torch.stack([torch.cat(each) for each in own])
            if end == "weight_shape":
                whole = torch.tensor([count, len(parts) * own[0][0][0], own[0][0][1]])
            elif transposed and whole.ndim == 3:
                whole = whole.mT
            suffix = end.removeprefix("weight") if joint == "_" else f".{end}"
            result[f"experts.{name}{suffix}"] = whole
    return result


class Case(NamedTuple):
    settings: dict
    packer: Callable
    encoding: str  # of w2
    hidden: int = 96
    inner: int = 160


CASES = {
    "ct int4": Case(ct(INT4_GROUP()), ct_int4, "int4-g32-bf16"),
    "ct int4 zeros": Case(
        ct(INT4_GROUP(group_size=64, symmetric=False, actorder="weight")),
        partial(ct_int4, group=64, symmetric=False),
        "int4-g64-bf16",
        hidden=100,  # so the last word of codes, and that of zero points, are partial
    ),
    "ct int4 rows": Case(
        ct(INT4_GROUP(strategy="channel", group_size=None)),
        partial(ct_int4, group=-1),
        "int4-g128-bf16",
        inner=136,
    ),
    "awq": Case(AWQ, awq, "int4-g32-fp16"),
    "awq 96": Case(AWQ | {"group_size": 96}, partial(awq, group=96), "int4-g32-fp16", inner=288),
    "gptq": Case(GPTQ, gptq, "int4-g32-fp16", inner=64),
    "gptq sym": Case(
        GPTQ | {"sym": True, "desc_act": True, "static_groups": True, "group_size": 128},
        partial(gptq, group=128, symmetric=True),
        "int4-g128-fp16",
    ),
    "gptq v2": Case(GPTQ | {"format": "gptq_v2"}, partial(gptq, less=0), "int4-g32-fp16"),
    "ct mxfp4": Case(ct(FP4_GROUP("mxfp4-pack-quantized", group_size=32)), mxfp4, "mxfp4"),
    "gpt-oss": Case({"quant_method": "mxfp4"}, mxfp4, "mxfp4"),
    "ct nvfp4": Case(ct(FP4_GROUP("nvfp4-pack-quantized", group_size=16)), nvfp4, "nvfp4", 80, 48),
    "modelopt nvfp4": Case(
        {"quant_method": "modelopt", "quant_algo": "NVFP4"}, partial(nvfp4, modelopt=True), "nvfp4"
    ),
    "fp8 blocks": Case(FP8_BLOCKS, partial(fp8, name="weight_scale_inv"), "fp8-128x128", 144, 256),
    "fp8 e8m0": Case(
        FP8_BLOCKS | {"scale_fmt": "ue8m0"},
        partial(fp8, name="weight_scale_inv", dtype=torch.float8_e8m0fnu),
        "fp8-128x128",
    ),
    "ct fp8 blocks": Case(
        ct(FP8_GROUP(strategy="block", block_structure=[128, 128])),
        partial(fp8, dtype=torch.bfloat16),
        "fp8-128x128",
        hidden=272,
    ),
    "ct fp8 groups": Case(
        ct(FP8_GROUP(strategy="group", group_size=128)), partial(fp8, height=1), "fp8-1x128"
    ),
    "ct fp8 rows": Case(
        ct(FP8_GROUP(strategy="channel") | {"format": "naive-quantized"}),
        partial(fp8, height=1, group=None, dtype=torch.bfloat16),
        "fp8-rows",
    ),
    "ct fp8 tensor": Case(
        ct(FP8_GROUP(strategy="tensor")), partial(whole_fp8, shape=(1,)), "fp8-rows"
    ),
    "fp8 tensor": Case(
        {"quant_method": "fp8"}, partial(whole_fp8, name="weight_scale_inv", shape=()), "fp8-rows"
    ),
    "modelopt fp8": Case(
        {"quant_method": "modelopt", "quant_algo": "FP8"}, partial(whole_fp8, shape=()), "fp8-rows"
    ),
    "modelopt fp8 rows": Case(modelopt("FP8_PER_CHANNEL_PER_TOKEN"), flat_fp8_rows, "fp8-rows"),
    "modelopt fp8 blocks": Case(modelopt("fp8_pb_wo"), fp8_blocks_in_4d, "fp8-128x128"),
    "autoround": Case(
        AUTOROUND | {"sym": True, "packing_format": "auto_round:auto_gptq"}, autoround, "int4-g32"
    ),
    "autoround zeros": Case(
        AUTOROUND | {"packing_format": "auto_round"}, partial(autoround, less=0), "int4-g32"
    ),
    "quark mxfp4": Case(
        quark("fp4", "per_group", group_size=32, scale_format="e8m0", ch_axis=-1),
        partial(mxfp4, name="weight"),
        "mxfp4",
    ),
    "quark fp8": Case(quark("fp8_e4m3", "per_channel", ch_axis=0), flat_fp8_rows, "fp8-rows"),
}


class Checkpoint:
    """Layer 1 of a quantised model, and `twin`, the same layer as plain fp32 matrices.

    `packers` replaces the case's packer for the matrices whose names contain a key.
    """

    def __init__(self, name, packers=(), experts=3, **sizes):
        torch.manual_seed(0)
        case, stacked = CASES[name]._replace(**sizes), name == "gpt-oss"
        self.config = {"model_type": "gpt_oss" if stacked else "qwen2_moe", "hidden_act": "silu"}
        self.config |= {"num_experts_per_tok": 2, "norm_topk_prob": True, "dtype": "float32"}
        self.config["quantization_config"] = case.settings
        self.tensors, self.twin = {}, {}
        if stacked:
            self._add("router", plain, experts, case.hidden)
            self.tensors["router.bias"] = self.twin["router.bias"] = torch.randn(experts) / 8
            self._stack("gate_up_proj", experts, 2 * case.inner, case.hidden)
            self._stack("down_proj", experts, case.hidden, case.inner)
            return
        shapes = {"gate": (experts, case.hidden), "shared_expert_gate": (1, case.hidden)}
        for owner in (*(f"experts.{e}" for e in range(experts)), "shared_expert"):
            shapes |= {f"{owner}.{up}": (case.inner, case.hidden) for up in PROJECTIONS[:2]}
            shapes[f"{owner}.down_proj"] = case.hidden, case.inner
        for stem, shape in shapes.items():
            usual = case.packer if stem.endswith(PROJECTIONS) else plain
            own = (packer for key, packer in dict(packers).items() if key in f".{stem}.")
            self._add(stem, next(own, usual), *shape)

    def _add(self, stem, packer, n, k):
        self.twin[f"{stem}.weight"], tensors = packer(n, k)
        self.tensors |= {f"{stem}.{name}": tensor for name, tensor in tensors.items()}

    def _stack(self, name, experts, n, k):
        matrix, tensors = mxfp4(experts * n, k)
        bias = {f"experts.{name}_bias": torch.randn(experts, n)}
        self.twin |= bias | {f"experts.{name}": matrix.view(experts, n, k).mT}
        self.tensors |= bias | {
            f"experts.{name}_blocks": tensors["weight_packed"].view(experts, n, -1, 16),
            f"experts.{name}_scales": tensors["weight_scale"].view(experts, n, -1),
        }

    def save(self, folder, block=BLOCK):
        return _save(folder, self.config, self.tensors, block)

    def save_twin(self, folder):
        config = {key: value for key, value in self.config.items() if "quant" not in key}
        return _save(folder, config, self.twin, BLOCK)


def _save(folder, config, tensors, block):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    tensors = {block + key: tensor.contiguous() for key, tensor in tensors.items()}
    save_file(tensors, folder / "model.safetensors")
    return folder
