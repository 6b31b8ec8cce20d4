"""FP8 experts with scales by channel or by tensor, through vLLM's own loaders."""

import pytest
import torch

FP8 = torch.float8_e4m3fn


CONFIGS = [
    "compressed by channel",
    "compressed by tensor",
    "compressed by tensor, static",
    "fp8 by tensor",
    "fp8 by tensor, static",
    "modelopt by tensor, static",
]


@pytest.fixture
def checkpoint(engine, monkeypatch):
    from vllm import _custom_ops
    from vllm.model_executor.layers.quantization.compressed_tensors import compressed_tensors
    from vllm_checkpoints import FP8_CONFIGS, Checkpoint

    if engine.vllm.__version_tuple__ < (0, 35):
        pytest.skip("this release has no way in for FP8 experts")
    # These two need a GPU. With the first, vLLM gives the gate and the up projection one scale.
    monkeypatch.setattr(_custom_ops, "scaled_fp8_quant", lambda x, s: ((x / s).to(FP8), s))
    config = compressed_tensors.CompressedTensorsConfig
    monkeypatch.setattr(config, "_check_scheme_supported", lambda *_, **__: True)

    class Fp8(Checkpoint):
        part, tolerance = "moe", 0.15  # the rows are rounded to FP8 twice

        def __init__(self, name, inner=128):
            self.name, self.config, self.inner = name, FP8_CONFIGS[name], inner

        def draw(self, n, k):
            """The scales are powers of two, from a range that a wrong one would show in."""
            shape = (4, n, 1) if "channel" in self.name else (4,)
            values, scales = (torch.randn(4, n, k) * 8).to(FP8), torch.randint(-8, -5, shape).exp2()
            tensors = {"weight": values, "weight_scale": scales}
            tensors |= {"input_scale": torch.full((4,), 0.02)} if "static" in self.name else {}
            return tensors, values.float() * scales.view(4, -1, 1)

    return Fp8


@pytest.mark.parametrize("lora", [None, "2d"])
@pytest.mark.parametrize("name", CONFIGS)
def test_each_kind_of_checkpoint(engine, checkpoint, name, lora):
    engine.check_experts(lora=lora, checkpoint=checkpoint(name))


@pytest.mark.parametrize("activation", ["clamped silu", "relu2_no_mul"])
@pytest.mark.parametrize("name", ["compressed by channel", "fp8 by tensor"])
def test_other_gates_and_sizes(engine, checkpoint, name, activation):
    engine.check_experts(activation, checkpoint=checkpoint(name, inner=80))


def test_weights_alone_in_fp8_stay_with_vllm(engine):
    from segment_gemm.integrations.vllm import experts

    config = engine.moe_layer().moe_config
    for weights in experts.FP8_WEIGHTS:
        assert "they are quantised" in experts.why_not_config(config, (weights, None))
