"""Stack one projection of every layer of a real model, and run a ragged batch through the bank.

    pip install '.[examples]'
    python examples/weight_bank.py [MODEL] [--suffix mlp.up_proj.weight]

MODEL is a Hugging Face model id, a .safetensors file or a folder of them. The default is a
download of 269 MB. It runs on the GPU if there is one, and on the CPU otherwise.
"""

import argparse
import re
import sys
from collections.abc import Sequence
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from safetensors import SafetensorError, safe_open
from torch import Tensor

import segment_gemm as sg

TOLERANCE = 0.01  # of a row's norm; rounding to bf16 costs about 0.002


def find_files(model: str) -> list[Path]:
    path = Path(model)
    if path.is_file():
        return [path]
    if not path.is_dir():
        if path.is_absolute() or model.startswith(".") or path.suffix == ".safetensors":
            raise FileNotFoundError(f"there is no file or folder {model}")
        path = Path(snapshot_download(model, allow_patterns="model*.safetensors"))
    if files := sorted(path.glob("*.safetensors")):
        return files
    raise FileNotFoundError(f"{model} holds no .safetensors file")


def load_bank(files: Sequence[Path], suffix: str) -> Tensor:
    """[layers, d_out, d_in], in layer order. Only the tensors that are used are read."""
    found: dict[str, Tensor] = {}
    names: list[str] = []
    for file in files:
        try:
            with safe_open(file, framework="pt") as tensors:
                keys = tensors.keys()
                names += keys
                found |= {key: tensors.get_tensor(key) for key in keys if key.endswith(suffix)}
        except SafetensorError as error:
            raise ValueError(f"{file} is not a safetensors file: {error}") from None
    if not found:
        raise ValueError(f"no tensor's name ends in {suffix!r}; the names look like {names[-4:]}")
    shapes = sorted({tuple(tensor.shape) for tensor in found.values()})
    if len(shapes) > 1 or len(shapes[0]) != 2:
        raise ValueError(f"the tensors ending in {suffix!r} must share a 2-D shape, not {shapes}")
    order = sorted(found, key=lambda name: [int(number) for number in re.findall(r"\d+", name)])
    return torch.stack([found[name] for name in order])


def run(bank: Tensor) -> float:
    """Send each of 12 requests through a layer of its own; return the worst row's error."""
    torch.manual_seed(0)
    layers, _, d_in = bank.shape
    seg_lens, weight_indices = torch.randint(1, 200, (12,)), torch.randint(layers, (12,))
    x = torch.randn(int(seg_lens.sum()), d_in).to(bank)
    print(f"bank      {list(bank.shape)}, {bank.dtype}, on {bank.device}")
    print(f"segments  {seg_lens.tolist()}")
    print(f"layers    {weight_indices.tolist()}")
    print(f"path      {sg.explain(x, bank, len(seg_lens), True)}")

    y = sg.SegmentGEMMWrapper().run(
        x, bank, len(seg_lens), True, seg_lens=seg_lens, weight_indices=weight_indices
    )

    requests = zip(x.split(seg_lens.tolist()), weight_indices.tolist(), strict=True)
    expected = torch.cat([rows.float() @ bank[layer].float().T for rows, layer in requests])
    norms = expected.norm(dim=1).clamp_min(torch.finfo(torch.float32).tiny)
    return ((y.float() - expected).norm(dim=1) / norms).max().item()


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--suffix", default="mlp.up_proj.weight", help="which tensors to stack")
    args = parser.parse_args(argv)
    try:
        bank = load_bank(find_files(args.model), args.suffix)
        error = run(bank.to("cuda" if torch.cuda.is_available() else "cpu"))
    except (OSError, TypeError, ValueError) as problem:
        parser.error(str(problem))
    correct = error <= TOLERANCE
    print(f"error     {error:.1e} in the worst row, against fp32: {'ok' if correct else 'WRONG'}")
    return 0 if correct else 1


if __name__ == "__main__":
    sys.exit(main())
