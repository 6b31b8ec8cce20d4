"""Quantised layers that release 0.1.0 saved still open. Never write the files in saved/ again."""

from pathlib import Path

import pytest
import torch
from quantized_files import Checkpoint
from safetensors.torch import load_file
from support import assert_rows

from segment_gemm.moe import MoE

SAVED = Path(__file__).parent / "saved"
FORMATS = {"int4": "awq", "fp8": "fp8 blocks"}


@pytest.mark.parametrize("form", ["state", "pickle"])
@pytest.mark.parametrize("name", FORMATS)
def test_it_opens_and_gives_the_same_output(name, form, tmp_path):
    if form == "pickle":
        layer = torch.load(SAVED / f"{name}-layer.pt", weights_only=False)
    else:
        folder = Checkpoint(FORMATS[name], hidden=32, inner=32).save(tmp_path)
        layer = MoE.from_pretrained(folder, 1, device="meta").to_empty(device="cpu")
        layer.load_state_dict(load_file(SAVED / f"{name}-state.safetensors"))
    rows = load_file(SAVED / f"{name}-rows.safetensors")
    with torch.no_grad():
        assert_rows(layer(rows["x"]), rows["y"])
    layer.load_state_dict(load_file(SAVED / f"{name}-state.safetensors"))  # through its own hook
