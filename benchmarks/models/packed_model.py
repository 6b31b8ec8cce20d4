"""GPT-OSS-20B's configuration with random MXFP4 experts, loaded whole, beside the bf16 model.

    pip install . transformers accelerate
    python benchmarks/models/packed_model.py [--json FILE]
    python benchmarks/models/packed_model.py --tiny     # a dry run that needs no GPU

It writes a checkpoint of 13 GiB to the temporary folder, with the same weights in every layer.
`sg.from_pretrained` loads that, and generates, while torch may use only 16 GiB of the GPU. The bf16
model has the same weights, dequantised, and needs 39 GiB more.

The exit status is 1 if the two models' logits differ, or if loading takes too much memory.
"""

import json
import sys
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

sys.path.append(str(Path(__file__).parents[1]))  # for what the benchmarks share

import configs
import script
import torch
import transformers
from moe_model import DEFAULT, OURS, Figures, decode
from safetensors.torch import save_file
from torch import Tensor, nn

import segment_gemm as sg
from segment_gemm.bench import measure

GIB, MEMORY, MAX_PEAK = 2**30, 16, 1.2
BATCHES, PROMPT = (1, 16), 64
STACKS = "gate_up_proj", "down_proj"
LOGITS_TOLERANCE = 0.1  # of a row's norm; rounding to bf16 grows through 24 layers


def random_tensors(name: str, shape: torch.Size, device: torch.device) -> dict[str, Tensor]:
    """What the checkpoint has for one of the bf16 model's tensors."""
    if name.endswith(STACKS):
        experts, k, n = shape
        exponent = round(127 - 2.5 - torch.tensor(k).log2().item() / 2)  # outputs of about 0.5
        like: dict[str, Any] = {"dtype": torch.uint8, "device": device}
        return {
            f"{name}_blocks": torch.randint(256, (experts, n, k // 32, 16), **like).cpu(),
            f"{name}_scales": (exponent - torch.randint(2, (experts, n, k // 32), **like)).cpu(),
        }
    values = torch.randn(shape, dtype=torch.bfloat16, device=device)
    # With small embeddings, attention makes all tokens alike and they pick the same few experts.
    spread = 4.0 if "embed" in name else 0.5 * shape[-1] ** -0.5
    return {name: (values * spread + ("norm" in name)).cpu()}


def write_checkpoint(folder: Path, config: Any, device: torch.device) -> int:
    """Returns its size in bytes."""
    with torch.device("meta"):
        state = transformers.AutoModelForCausalLM.from_config(config).state_dict()
    shards, layer = [], {}
    for name, tensor in state.items():
        if ".layers.0." in name:
            layer |= random_tensors(name, tensor.shape, device)
        elif ".layers." not in name:
            shards.append(random_tensors(name, tensor.shape, device))
    for at in range(config.num_hidden_layers):
        shards.append({name.replace(".0.", f".{at}."): tensor for name, tensor in layer.items()})
    paths = [folder / f"model-{at}.safetensors" for at in range(len(shards))]
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(save_file, shards, paths))
    index = {key: path.name for shard, path in zip(shards, paths, strict=True) for key in shard}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))
    settings = {"quantization_config": {"quant_method": "mxfp4"}}
    (folder / "config.json").write_text(json.dumps(config.to_dict() | settings))
    return sum(path.stat().st_size for path in paths)


def in_bf16(packed: Any, config: Any) -> Any:
    with packed.device:
        model = transformers.AutoModelForCausalLM.from_config(
            config, experts_implementation=DEFAULT
        )
    model.load_state_dict(packed.state_dict(), strict=False)
    for name in STACKS:
        weights = getattr(packed.model.layers[0].mlp.experts, name).dequantize().mT
        for layer in model.model.layers:
            getattr(layer.mlp.experts, name).copy_(weights)
    return model.eval()


def check_logits(packed: Any, plain: Any, figures: Figures) -> None:
    """Holds the routing to that of the bf16 model: rounding alone flips near ties."""
    ids = torch.randint(plain.config.vocab_size, (1, PROMPT), device=plain.device)
    routing: dict[int, Any] = {}

    def hold(at: int, router: nn.Module) -> Any:
        return router.register_forward_hook(lambda _, __, out: routing.setdefault(at, out))

    layers = [*enumerate(plain.model.layers), *enumerate(packed.model.layers)]
    hooks = [hold(at, layer.mlp.router) for at, layer in layers]
    want = plain(ids).logits[0]
    figures.check("mxfp4 against bf16", packed(ids).logits[0], want, LOGITS_TOLERANCE)
    for hook in hooks:
        hook.remove()


def time_generate(model: Any, label: str, count: int, figures: Figures) -> None:
    """With its prefill, after a short call that compiles the kernels."""
    for rows in BATCHES:
        ids = torch.randint(model.config.vocab_size, (rows, PROMPT), device=model.device)
        for new in (2, count):
            start = time.perf_counter()
            model.generate(ids, max_new_tokens=new, min_new_tokens=new, do_sample=False).tolist()
        speed = rows * count / (time.perf_counter() - start)
        figures.add(f"generate {rows}: {label}", speed, "tokens/s")


def time_graphs(model: Any, label: str, figures: Figures) -> None:
    for rows in BATCHES:
        us = measure.call_us([decode(model, rows, PROMPT)], model.device)
        figures.add(f"decode {rows} graph: {label}", rows * 1e6 / us, "tokens/s")


def main(argv: Sequence[str] | None = None) -> int:
    args = script.parse(script.parser(__doc__, "narrow layers and few tokens"), argv)
    on_gpu, count = torch.cuda.is_available(), 3 if args.tiny else 32
    device = torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")
    figures, peak = Figures(args.json), 0.0
    for name, value in script.about(device, transformers).items():
        figures.add(name, value)
    config = transformers.AutoConfig.for_model(
        **(configs.TINY_GPT_OSS if args.tiny else configs.GPT_OSS_20B)
    )
    torch.manual_seed(0)
    with torch.no_grad(), measure.side_stream(device), tempfile.TemporaryDirectory() as folder:
        size = write_checkpoint(Path(folder), config, device)
        figures.add("checkpoint", size / GIB, "GiB")
        if on_gpu:
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
            total = torch.cuda.get_device_properties(device).total_memory
            torch.cuda.set_per_process_memory_fraction(min(MEMORY * GIB / total, 1.0))
        start = time.perf_counter()
        packed = sg.from_pretrained(folder, device_map=device)
        figures.add("loading", time.perf_counter() - start, "s")
        if on_gpu:
            peak = torch.cuda.max_memory_allocated() / size
            figures.add("peak of loading", peak, "times the checkpoint")
        time_generate(packed, "mxfp4", count, figures)
        if on_gpu:
            figures.add("most that torch reserved", torch.cuda.max_memory_reserved() / GIB, "GiB")
            torch.cuda.set_per_process_memory_fraction(1.0)

        check_logits(packed, plain := in_bf16(packed, config), figures)
        time_generate(plain, f"bf16 on {DEFAULT}", count, figures)
        if on_gpu:
            time_graphs(packed, "mxfp4", figures)
            time_graphs(plain, f"bf16 on {DEFAULT}", figures)
            plain.set_experts_implementation(OURS)
            time_graphs(plain, f"bf16 on {OURS}", figures)
    passed = all(check["passed"] for check in figures.values["checks"].values())
    return int(not passed or (peak > MAX_PEAK and not args.tiny))


if __name__ == "__main__":
    sys.exit(main())
