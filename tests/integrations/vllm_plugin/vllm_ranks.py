"""vLLM's real layers on the CPU, through our hooks, against fp32. Each check suits any world size.

python vllm_ranks.py STORE RANK WORLD    # one rank of a test on several
"""

import contextlib
import itertools
import os
import sys
from types import SimpleNamespace
from unittest import mock

import torch
import torch.nn.functional as F

# Without a driver, vLLM imports its LoRA classes only if the GPUs are hidden on purpose.
if not torch.cuda.is_available():
    os.environ["CUDA_VISIBLE_DEVICES"] = ""

import vllm.platforms
from vllm.platforms.interface import UnspecifiedPlatform


class Host(UnspecifiedPlatform):
    """The CPU, without the repacked weights of vLLM's own CPU platform."""

    device_type = "cpu"


vllm.platforms._current_platform = Host()

import vllm.utils.torch_utils  # noqa: E402
from vllm import config, distributed  # noqa: E402
from vllm.forward_context import set_forward_context  # noqa: E402
from vllm.lora.layers import LoRAMapping  # noqa: E402
from vllm.lora.utils import from_layer  # noqa: E402
from vllm.model_executor.layers import linear  # noqa: E402
from vllm.model_executor.layers.fused_moe.layer import FusedMoEFactory  # noqa: E402
from vllm.model_executor.model_loader import reload  # noqa: E402
from vllm.model_executor.model_loader.reload import direct  # noqa: E402
from vllm.v1.worker.workspace import init_workspace_manager  # noqa: E402
from vllm_checkpoints import CHECKPOINTS, GptOss, Gptq, as_on_hopper  # noqa: E402

from segment_gemm.integrations.vllm import startup, takeover  # noqa: E402
from segment_gemm.integrations.vllm.batch import Batch  # noqa: E402
from segment_gemm.integrations.vllm.switch import PARTS  # noqa: E402

BOTH, HIDDEN, CAPACITY = ("lora", "moe"), 128, 32
IDS, RANKS = [11, None, 7, 3], [8, 0, 3, 16]  # by slot
TOKENS = [7, 7, 0, 11, 3, 3, 3, 0, 11, 7]  # each token's adapter; 0 is none
_names = (f"layer{i}" for i in itertools.count())


@contextlib.contextmanager
def joined(store, rank, world):
    vllm.utils.torch_utils.PIN_MEMORY = False
    assert startup.check_hooks(PARTS) == {}
    startup.install(PARTS)
    as_on_hopper()
    settings = config.VllmConfig(device_config=config.DeviceConfig("cpu"))
    settings.parallel_config.tensor_parallel_size = world
    no_gpu = mock.patch.object(torch.accelerator, "empty_cache")
    with config.set_current_vllm_config(settings), torch.no_grad(), no_gpu:
        distributed.init_distributed_environment(world, rank, f"file://{store}", rank, "gloo")
        distributed.initialize_model_parallel(world, backend="gloo")
        init_workspace_manager(torch.device("cpu"))
        yield
    distributed.destroy_model_parallel()
    distributed.destroy_distributed_environment()


def randn(*shape):
    return torch.randn(shape) * shape[-1] ** -0.5


def adapted(base, packed, architecture="AModel", **options):
    settings = config.LoRAConfig(max_loras=len(IDS), lora_dtype=torch.float32, **options)
    model = SimpleNamespace(architectures=[architecture])
    layer = from_layer(base, len(IDS), settings, [""] * packed, model)
    layer.set_mapping(Batch(CAPACITY, max_batches=8, device="cpu", lora_config=settings))
    return layer


def select(layer, tokens):
    mapping = LoRAMapping(tuple(tokens), tuple(tokens), is_prefill=True)
    layer.punica_wrapper.update_metadata(mapping, IDS, len(IDS) + 1, 100)


def slots_of(tokens):
    return [IDS.index(token) if token else None for token in tokens]


def assert_near(got, want, tolerance=1e-5):
    errors = (got.float() - want).norm(dim=-1) / want.norm(dim=-1)
    assert got.shape == want.shape and errors.max() < tolerance, errors


class Linear:
    """A layer with whole weights and adapters beside it, of which each rank loads its part."""

    KINDS = ("merged qkv", "qkv", "gate and up", "three slices", "column", "row", "replicated")

    def __init__(self, kind, parts=BOTH, **options):
        self.kind, own = kind, {"bias": True, "return_bias": False, "prefix": next(_names)}
        if "qkv" in kind:
            base, self.widths = linear.QKVParallelLinear(HIDDEN, 8, 4, 2, **own), [32, 16, 16]
        elif kind in ("gate and up", "three slices"):
            self.widths = [24, 24] if kind == "gate and up" else [8, 24, 16]
            base = linear.MergedColumnParallelLinear(HIDDEN, self.widths, **own)
        else:
            cls = {"column": linear.ColumnParallelLinear, "row": linear.RowParallelLinear}
            base, self.widths = cls.get(kind, linear.ReplicatedLinear)(HIDDEN, 40, **own), [40]
        self.weight, self.bias = randn(sum(self.widths), HIDDEN), randn(sum(self.widths))
        base.weight.weight_loader(base.weight, self.weight)
        base.bias.weight_loader(base.bias, self.bias)
        self.adapted_widths = [sum(self.widths)] if kind == "qkv" else self.widths
        self.layer = adapted(base, len(self.adapted_widths), **options)
        self.line, self.deltas = takeover.take_over([self.layer], parts), {None: 0}
        for slot, rank in enumerate(RANKS):
            if rank:
                self.load(slot, rank)

    def load(self, slot, rank, skipped=None):
        a = [randn(rank, HIDDEN) for _ in self.adapted_widths]
        b = [randn(width, rank) * (i != skipped) for i, width in enumerate(self.adapted_widths)]
        self.deltas[slot] = torch.cat([q @ p for p, q in zip(a, b, strict=True)])
        if skipped is not None:
            a[skipped] = b[skipped] = None
        self.layer.set_lora(slot, *((a, b) if len(a) > 1 else (a[0], b[0])))

    def check(self, tokens, lead=(), forward=None):
        """`tokens` are those of the rows, which may be more than were selected."""
        x, rank, world = torch.randn(len(tokens), HIDDEN), self.layer.tp_rank, self.layer.tp_size
        weights = [self.weight + self.deltas[slot] for slot in slots_of(tokens)]
        want = torch.stack([w @ row + self.bias for w, row in zip(weights, x, strict=True)])
        if self.kind == "row":
            x = x.chunk(world, -1)[rank]
        elif self.kind != "replicated":
            want = torch.cat([y.chunk(world, -1)[rank] for y in want.split(self.widths, -1)], -1)
        got = (self.layer if forward is None else forward)(x.reshape(*lead, *x.shape))
        assert_near(got, want.view(*lead, *want.shape))


def check_linear(kind):
    case = Linear(kind)
    for tokens, lead in itertools.product((TOKENS, [0, 0, 0], [3]), ((), (1,))):
        select(case.layer, tokens)
        case.check(tokens, lead)


def _gpt_oss(gate, up, alpha=1.702, limit=7.0):
    gate = gate.clamp(max=limit)
    return (up.clamp(-limit, limit) + 1) * gate * torch.sigmoid(alpha * gate)


GATES = {
    "silu": lambda h: F.silu(h.chunk(2)[0]) * h.chunk(2)[1],
    "gelu": lambda h: F.gelu(h.chunk(2)[0]) * h.chunk(2)[1],
    "gelu_tanh": lambda h: F.gelu(h.chunk(2)[0], approximate="tanh") * h.chunk(2)[1],
    "swigluoai": lambda h: _gpt_oss(h[::2], h[1::2]),
    "swigluoai_uninterleave": lambda h: _gpt_oss(*h.chunk(2), alpha=1.2, limit=0.5),
    "clamped silu": lambda h: F.silu(h.chunk(2)[0].clamp(max=0.5)) * h.chunk(2)[1].clamp(-0.5, 0.5),
    "swiglustep": lambda h: F.silu(h.chunk(2)[0]).clamp(max=0.5) * h.chunk(2)[1].clamp(-0.5, 0.5),
    "silu_no_mul": F.silu,
    "gelu_no_mul": F.gelu,
    "gelu_tanh_no_mul": lambda h: F.gelu(h, approximate="tanh"),
    "relu2_no_mul": lambda h: F.relu(h) ** 2,
}


def moe_layer(top_k=2, inner=32, **options):
    def route(hidden_states, gating_output, topk, renormalize):  # vLLM's own needs a GPU
        weights, ids = gating_output.softmax(-1).topk(topk)
        return weights, ids.int()

    options |= {"custom_routing_function": route, "prefix": f"{next(_names)}.experts"}
    with mock.patch.object(Host, "is_xpu", lambda _: True):  # or it refuses experts with no gate
        return FusedMoEFactory(4, top_k, HIDDEN, inner, **options)


def load_plain(held, joined, ups, down, up_biases, down_bias):
    parallel = held.moe_config.moe_parallel_config
    own = torch.arange(4).chunk(parallel.ep_size)[parallel.ep_rank]
    part = torch.arange(down.shape[2]).chunk(parallel.tp_size)[parallel.tp_rank]
    held.w13_weight.copy_(joined([w[own][:, part] for w in ups]))
    held.w2_weight.copy_(down[own][..., part])
    if held.moe_config.has_bias:
        held.w13_bias.copy_(joined([each[own][:, part] for each in up_biases]))
        held.w2_bias.copy_(down_bias[own] * (parallel.tp_rank == 0))


def addresses(held):
    """Of all that a graph of 4-bit experts reads."""
    kernel = held.quant_method.moe_kernel.fused_experts
    packed = [tensor for each in kernel.packed for tensor in (each.words, each.scales)]
    tensors = [*held.parameters(), *packed, kernel.w1_bias, kernel.w2_bias]
    return sorted(tensor.data_ptr() for tensor in tensors if tensor is not None)


def check_experts(
    activation="silu",
    lora=None,
    bias=False,
    on_input=False,
    spread=False,
    checkpoint=None,
    reloads=0,
):
    """`lora` is "2d", "3d" or "shared". `spread` gives each rank whole experts.

    `checkpoint` is one of `vllm_checkpoints`. It is drawn anew for each of the `reloads`, which
    must keep every address. Returns vLLM's `RoutedExperts`.
    """
    settings, inner, top_k = config.get_current_vllm_config(), 32, 1 if on_input else 2
    settings.parallel_config.enable_expert_parallel = spread
    options = {"activation": activation, "has_bias": bias, "apply_router_weight_on_input": on_input}
    if activation == "swigluoai_uninterleave":
        options |= {"swiglu_alpha": 1.2, "swiglu_limit": 0.5, "swiglu_beta": 1.0}
    if activation in ("clamped silu", "swiglustep"):
        options |= {"activation": activation.removeprefix("clamped "), "swiglu_limit": 0.5}
    count = 1 if activation.endswith("no_mul") else 2  # projections in w13
    options["ckpt_names"] = "w1", "w2", "w3" if count == 2 else None
    if checkpoint:
        inner = checkpoint.inner
        options |= {"quant_config": checkpoint.config(), **checkpoint.layer_options}
        options["has_bias"] &= not isinstance(checkpoint, Gptq)  # its files have them unannounced
    layer = runner = moe_layer(top_k, inner, **options)
    held, parallel = runner.routed_experts, runner.moe_config.moe_parallel_config
    own = torch.arange(4).chunk(parallel.ep_size)[parallel.ep_rank]

    def joined(projections):
        """Rows in the order of w13."""
        return torch.stack(projections, 2 if activation == "swigluoai" else 1).flatten(1, 2)

    shapes = [(inner, HIDDEN)] * count + [(HIDDEN, inner)]

    def load():
        biases = [randn(4, n).bfloat16().float() * bias for n, _ in shapes]
        if checkpoint:
            tensors, matrices = zip(*(checkpoint.draw(*shape) for shape in shapes), strict=True)
            for stored, each in zip(tensors, biases, strict=True):
                stored |= {"bias": each.clone()} if bias else {}  # a loader may zero it
            checkpoint.load(runner, tensors)
        else:
            matrices = [randn(4, *shape) for shape in shapes]
            load_plain(held, joined, matrices[:-1], matrices[-1], biases[:-1], biases[-1])
        return matrices, biases

    reload.record_metadata_for_reloading(runner)
    (*ups, down), (*up_biases, down_bias) = load()
    if reloads and direct.direct_reload_enabled():  # as vLLM's loader does
        direct.record_checkpoint_layout(runner)
    held.quant_method.process_weights_after_loading(held)
    if lora:
        model = "GptOssForCausalLM" if isinstance(checkpoint, GptOss) else "AModel"
        shared = lora == "shared"
        layer = adapted(runner, 1 if lora == "3d" else 2, model, enable_moe_shared_loras=shared)
    parts = (checkpoint.part,) if checkpoint else BOTH
    line = takeover.take_over([layer], parts)
    kind = "4-bit " * ("moe4" in parts) + "expert layers" + " with LoRA" * bool(lora)
    assert line.endswith(f"1 {kind}. It left to vLLM: nothing.")
    for _ in range(reloads):
        before = addresses(held)
        reload.start_reload(layer)
        (*ups, down), (*up_biases, down_bias) = load()
        reload.finish_reload(layer, None, torch.device("cpu"))
        assert addresses(held) == before

    merged = {None: (joined(ups), down)}
    for slot, rank in enumerate(RANKS if lora else []):
        if not rank:
            continue
        outer = 1 if lora == "shared" else 4
        a = [randn(outer, rank, HIDDEN).expand(4, -1, -1) for _ in ups]
        a = a[:1] * count if lora == "3d" else a
        b = [randn(4, inner, rank) for _ in ups]
        a2, b2 = randn(4, rank, inner), randn(outer, HIDDEN, rank).expand(4, -1, -1)
        sums = [w + q @ p for w, p, q in zip(ups, a, b, strict=True)]
        merged[slot] = joined(sums), down + b2 @ a2
        given = (
            ([a[0], a2], [joined(b), b2])
            if lora == "3d"
            else ([a[0], a2, a[-1]], [b[0], b2, b[-1]])
        )
        layer.set_lora(slot, *([each[own] for each in factors] for factors in given))

    for tokens in (TOKENS, [0, 0, 0]) if lora else ([0] * 10,):
        if lora:
            select(layer, tokens)
        tokens = [*tokens, 0, 0]  # as a graph pads them
        x, logits = torch.randn(len(tokens), HIDDEN), torch.randn(len(tokens), 4)
        want = torch.zeros_like(x)
        for t, slot in enumerate(slots_of(tokens)):
            w13, w2 = merged[slot]
            for weight, e in zip(*logits[t].softmax(-1).topk(top_k), strict=True):
                early, late = (weight, 1) if on_input else (1, weight)
                h = GATES[activation](w13[e] @ (early * x[t]) + joined(up_biases)[e])
                want[t] += late * (w2[e] @ h + down_bias[e])
        with set_forward_context(None, settings):
            assert_near(layer(x, logits), want, checkpoint.tolerance if checkpoint else 1e-5)
    return held


def check_4bit(name, bias=False, **options):
    if name == "gpt-oss":
        bias, options["activation"] = True, "swigluoai"
    return check_experts(bias=bias, checkpoint=CHECKPOINTS[name], **options)


if __name__ == "__main__":
    from vllm_quantized import check_quantized_ranks

    with joined(sys.argv[1], int(sys.argv[2]), int(sys.argv[3])):
        torch.manual_seed(0)
        for kind in Linear.KINDS:
            check_linear(kind)
        check_quantized_ranks()
        for lora, spread in itertools.product((None, "2d", "3d", "shared"), (False, True)):
            check_experts(lora=lora, bias=True, spread=spread)
        for name, spread in itertools.product(CHECKPOINTS, (False, True)):
            check_4bit(name, lora="3d" if name == "gpt-oss" else "2d", spread=spread, reloads=1)
