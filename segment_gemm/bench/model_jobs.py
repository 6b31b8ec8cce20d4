"""The MoE, LoRA and linear jobs on the shapes of one model, for `bench --model`."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from segment_gemm.bench import model_config
from segment_gemm.bench.job import Job, Workload
from segment_gemm.bench.jobs import linear, lora, moe, moe4, moe_lora
from segment_gemm.bench.measure import MAX_COPIES, MAX_EXPERT_COPIES, ROTATED_BYTES, weight_copies
from segment_gemm.bench.model_config import ExpertShape, Model, Widths
from segment_gemm.bench.workloads import AdaptedLinear, Lora, Moe, Moe4, MoeLora, Step
from segment_gemm.moe.loading import refusals
from segment_gemm.weights import stored
from segment_gemm.weights.hub import Config
from segment_gemm.weights.stored import Scheme

ADAPTED = ("lora", "linear")
PARTS = ("moe", *ADAPTED)
TOKENS, CPU_TOKENS = (1, 64, 4096), (1, 16)
LIMITS = {"tokens": 2**16, "tp": 1024, "rank": 512, "adapters": 4096}
FORMATS = {  # what --experts may ask for
    "bf16": None,
    "fp8": Scheme(stored.FP8_BLOCKS, 128, 128),
    "int4": Scheme(stored.CT_INT4, 128),
    "mxfp4": Scheme(stored.CT_MXFP4, 32),
    "nvfp4": Scheme(stored.CT_NVFP4, 16),
}
MAX_DECODE = 256  # tokens; a larger batch is of prompts
PROMPT_TOKENS = 512

# A CPU makes about 100 million random weights a second, and calls each contender 13 times.
CPU_EXPERTS, CPU_WEIGHTS = 16, 2**23
CPU_BYTES, CPU_FLOPS = 2**31, 2e10
CPU_MULTIPLE = 128  # reduced widths keep whole blocks and groups of scales

# What the model has besides, where it has a key that starts so.
NOT_TIMED = {
    "linear_": "Its linear-attention layers are not timed.",
    "mamba_": "Its Mamba layers are not timed.",
    "index": "Its attention's indexer is not timed.",
    "global_head_dim": "Layers with attention shapes of their own are not timed.",
    "per_layer_config": "Layers with attention shapes of their own are not timed.",
}


@dataclass(frozen=True)
class Setup:
    """What `--model` and its options ask for. A file of results keeps it."""

    source: str
    config: Config
    parts: Sequence[str] = ()  # by default, all that the model has
    tokens: Sequence[int] = ()
    tp: int = 1
    rank: int = 16
    adapters: int = 8
    experts: str | None = None  # a format for them, in place of the model's own

    def __post_init__(self) -> None:
        if self.experts not in (None, *FORMATS):
            raise ValueError(f"--experts is {self.experts!r}; it should be one of {[*FORMATS]}")
        if not isinstance(self.config, dict) or not isinstance(self.parts, list | tuple):
            raise TypeError("config should be an object, and parts a list")
        for name, most in LIMITS.items():
            for value in self.tokens if name == "tokens" else [getattr(self, name)]:
                if type(value) is not int or not 1 <= value <= most:
                    raise ValueError(f"--{name} is {value!r}; it should be from 1 to {most}")


class Suite(NamedTuple):
    jobs: list[Job]
    notes: list[str]  # what is timed, and where that differs from the model


def suite(setup: Setup, on_cpu: bool, names: Sequence[str] | None = None) -> Suite:
    """The jobs of those `names`, or else the setup's. "moe-lora" runs only if it is named."""
    model, names = Model(setup.config, setup.tp), names or setup.parts
    tokens = sorted(set(setup.tokens)) or (CPU_TOKENS if on_cpu else TOKENS)
    own = PARTS if model.has_experts else ADAPTED
    known = (*own, "moe-lora") if model.has_experts else own
    if foreign := [name for name in names if name not in known]:
        advice = "; for another format, pass --job moe and --experts" * model.has_experts
        raise ValueError(
            f"--job {foreign[0]} is not one of this model's: {', '.join(known)}{advice}"
        )
    parts, jobs = names or own, []
    ranks = f", on one of {setup.tp} ranks, with no communication" if setup.tp > 1 else ""
    notes = [f"Model {setup.source} ({model.type}){ranks}. Weights and routing are random."]
    if model.type not in model_config.FAMILIES:
        notes.append("This model_type is not known, so its layers are read as Llama's would be.")
    if "moe" in parts:
        scheme = FORMATS[setup.experts] if setup.experts else model.expert_scheme()
        jobs.append(_expert_job(_experts(model, scheme, on_cpu, notes), scheme, tokens, notes))
    if "moe-lora" in parts:
        layer = _experts(model, None, on_cpu, notes)._asdict()
        notes.append(f"Adapters on the bf16 experts: {setup.adapters} of rank {setup.rank}.")
        steps = [_step(setup, count) for count in tokens]
        loads = [MoeLora(each.name, each.regime, each.tokens, **layer, step=each) for each in steps]
        jobs.append(_on(moe_lora.JOB, loads))
    if set(ADAPTED) & set(parts):
        projections = _projections(model, on_cpu, notes)
        notes.append(f"Adapters: {setup.adapters} of rank {setup.rank}.")
        notes.append("Projections are in bf16, but for any that follow.")
        bases = {
            each: _base(model, each, notes) if "linear" in parts else {} for each in projections
        }
        jobs += [job for job in _adapter_jobs(setup, bases, tokens) if job.name in parts]
    for job in jobs:
        if not on_cpu and (small := [load.name for load in job.workloads if _stays_cached(load)]):
            notes.append(
                f"The {job.name} job's weights are so small that they may stay in the GPU's cache, "
                f"on {', '.join(small)}."
            )
    return Suite(jobs, list(dict.fromkeys(notes)))


def _on(job: Job, loads: Sequence[Workload]) -> Job:
    """The host is timed on the first workload, which has the fewest tokens."""
    return replace(job, workloads=loads, cpu_workloads=loads, host_timed=frozenset({loads[0].name}))


def _regime(tokens: int) -> str:
    return "decode" if tokens <= MAX_DECODE else "prefill"


def _step(setup: Setup, tokens: int) -> Step:
    singles = tokens if _regime(tokens) == "decode" else 0
    return Step(f"t{tokens}", singles, tokens - singles, setup.adapters, setup.adapters, setup.rank)


def _experts(model: Model, scheme: Scheme | None, on_cpu: bool, notes: list[str]) -> ExpertShape:
    layer = model.experts()
    gate = f"{layer.activation}, {'gated' if layer.gated else 'with no gate'}"
    notes.append(f"Experts: {_sizes(layer)}, {gate}, in {scheme or 'bf16'}.")
    try:
        refusals.check_supported(model.config, "any")
        refusals.check_clamp(model.config, layer.activation)
    except ValueError as reason:
        notes.append(f"Only plain experts of those sizes are timed: {reason}.")
    if on_cpu and (small := _reduced_experts(layer)) != layer:
        layer = small
        notes.append(f"Reduced for the CPU to {_sizes(layer)}.")
    return layer


def _expert_job(
    layer: ExpertShape, scheme: Scheme | None, tokens: Sequence[int], notes: list[str]
) -> Job:
    job, load = moe.JOB, Moe("", "", 0, **layer._asdict())
    if scheme and scheme.format.kind == stored.FP8:
        job, load = moe.FP8_JOB, replace(load, itemsize=1, block=(scheme.height, scheme.group))
    elif scheme:
        job, load = moe4.JOB, _in_4_bits(layer, scheme, notes)
    return _on(job, [replace(load, name=f"t{t}", regime=_regime(t), tokens=t) for t in tokens])


def _in_4_bits(layer: ExpertShape, scheme: Scheme, notes: list[str]) -> Moe4:
    """Rows hold whole groups: a shard is padded, and a long group's scale is repeated."""
    whole = scheme.group or 128
    least = min(whole, 32)
    if layer.hidden % least:
        raise ValueError(f"hidden_size is {layer.hidden}; 4-bit experts need a multiple of {least}")
    if padding := -layer.intermediate % least:
        layer = layer._replace(intermediate=layer.intermediate + padding)
        notes.append(f"The intermediate size is padded to {layer.intermediate}, for whole groups.")
    if (group := math.gcd(whole, layer.hidden, layer.intermediate)) != scheme.group:
        notes.append(f"Scales are repeated for groups of {group}, which divide both widths.")
    return Moe4("", "", 0, **layer._asdict(), **_encoding(scheme), group=group)


def _encoding(scheme: Scheme) -> dict[str, Any]:
    asymmetric = "zero_points" in scheme.format.fields and not scheme.symmetric
    return {"format": scheme.format.kind, "zero_points": asymmetric}


def _base(model: Model, projection: Widths, notes: list[str]) -> dict[str, Any]:
    """The fields of an `AdaptedLinear` that give its base the model's format."""
    name, k = projection.name, projection.d_in
    try:
        if (scheme := model.projection_scheme(name)) is None:
            return {}
        is_fp8, whole = scheme.format.kind == stored.FP8, scheme.group or 128
        if not scheme.fits_linear or (not is_fp8 and k % min(whole, 32)):
            raise ValueError(f"lora.linear is not timed on {scheme} with {k} inputs")
    except ValueError as reason:
        notes.append(f"The base of {name} is timed in bf16, since {reason}.")
        return {}
    notes.append(f"The base of {name} is {scheme}, and alone it runs on our own GEMM.")
    group = scheme.group if is_fp8 else math.gcd(whole, k)
    return _encoding(scheme) | {"height": scheme.height, "group": group}


def _sizes(layer: ExpertShape) -> str:
    return (
        f"top {layer.top_k} of {layer.experts}, hidden size {layer.hidden}, "
        f"intermediate size {layer.intermediate}"
    )


def _projections(model: Model, on_cpu: bool, notes: list[str]) -> list[Widths]:
    projections = model.projections()
    notes.append(f"Projections: {_shapes(projections)}.")
    if on_cpu and (small := _reduced_projections(projections)) != projections:
        projections = small
        notes.append(f"Reduced for the CPU to {_shapes(projections)}.")
    keys = [key for key, value in model.settings.items() if value]
    found = (note for start, note in NOT_TIMED.items() for key in keys if key.startswith(start))
    notes += dict.fromkeys(found)
    return projections


def _shapes(projections: Sequence[Widths]) -> str:
    return ", ".join(f"{p.name} {p.d_in} to {'+'.join(map(str, p.d_outs))}" for p in projections)


def _adapter_jobs(setup: Setup, bases: dict[Widths, Any], batches: Sequence[int]) -> list[Job]:
    deltas, layers = [], []
    for tokens in batches:
        regime, slots, rank = _regime(tokens), setup.adapters, setup.rank
        step = _step(setup, tokens)
        # The LoRA job's requests have equal lengths.
        most = step.singles or -(-tokens // PROMPT_TOKENS)
        requests = max(count for count in range(1, most + 1) if tokens % count == 0)
        for (name, d_in, d_outs), base in bases.items():
            layers.append(layer := AdaptedLinear(step, name, d_in, d_outs, **base))
            length = tokens // requests
            deltas.append(Lora(layer.name, regime, requests, length, slots, rank, d_in, d_outs))
    return [_on(lora.JOB, deltas), _on(linear.JOB, layers)]


def _narrower(weights: int) -> Callable[[int], int]:
    """Scales widths so that a layer of that many weights comes to about `CPU_WEIGHTS`."""
    if weights <= CPU_WEIGHTS:
        return lambda width: width
    share = math.sqrt(CPU_WEIGHTS / weights) / CPU_MULTIPLE
    return lambda width: min(width, max(int(width * share), 1) * CPU_MULTIPLE)


def _reduced_experts(layer: ExpertShape) -> ExpertShape:
    each = (2 + layer.gated) * layer.hidden * layer.intermediate
    if layer.experts * each <= CPU_WEIGHTS:
        return layer
    count = min(layer.experts, max(layer.top_k, CPU_EXPERTS))
    narrow = _narrower(count * each)
    return layer._replace(
        experts=count, hidden=narrow(layer.hidden), intermediate=narrow(layer.intermediate)
    )


def _reduced_projections(projections: Sequence[Widths]) -> list[Widths]:
    narrow = _narrower(sum(each.d_in * sum(each.d_outs) for each in projections))
    return [Widths(p.name, narrow(p.d_in), tuple(map(narrow, p.d_outs))) for p in projections]


def check_fits(name: str, load: Any, device: torch.device) -> None:
    """Refuses a workload that the device has no memory for, or that a CPU would take long over."""
    on_gpu = device.type == "cuda"
    most = torch.cuda.get_device_properties(device).total_memory if on_gpu else CPU_BYTES
    advice = "lower --tokens, --rank or --adapters, or raise --tp"
    if not on_gpu and load.flops() > CPU_FLOPS:
        raise ValueError(
            f"{name} is {load.flops() / 1e9:.0f} GFLOP a call, and the limit on a CPU is "
            f"{CPU_FLOPS / 1e9:.0f}; {advice}"
        )
    if (needed := _bytes_held(load, device)) > most:
        raise ValueError(
            f"{name} needs about {needed / 2**30:.1f} GiB, and the limit on {device.type} is "
            f"{most / 2**30:.1f}; {advice}"
        )


def _rotation(load: Any) -> tuple[int, int]:
    """About how many bytes of weights a call reads, and the most copies of them that are made."""
    if isinstance(load, MoeLora):
        return load.weight_bytes(), MAX_COPIES
    if isinstance(load, Moe):
        experts = load.top_k * min(load.tokens, load.experts // load.top_k)
        return experts * load.expert_bytes(), MAX_EXPERT_COPIES
    read = load.weight_bytes() if isinstance(load, Lora) else load.base_bytes
    return read, MAX_COPIES


def _stays_cached(load: Any) -> bool:
    return math.prod(_rotation(load)) < ROTATED_BYTES


def _slot_bytes(load: MoeLora | AdaptedLinear) -> int:
    return 2 * load.step.slots * load.step.rank * load.rank_size


def _bytes_held(load: Moe | Lora | AdaptedLinear, device: torch.device) -> int:
    """The copies of the weights, and the rows in bf16 and in fp32 for the check."""
    read, most = _rotation(load)
    copies = weight_copies(read, device, most)
    if isinstance(load, Moe):
        rows = load.tokens * load.top_k * (load.hidden + load.up_rows)
        adapters = _slot_bytes(load) if isinstance(load, MoeLora) else 0
        return copies * load.experts * (load.expert_bytes() + adapters) + 6 * rows
    if isinstance(load, Lora):
        tokens, weights = load.tokens, 2 * load.adapters * load.adapter_size
    else:
        tokens, weights = load.step.tokens, read + _slot_bytes(load)
    return copies * weights + 16 * tokens * (load.d_in + sum(load.d_outs))
