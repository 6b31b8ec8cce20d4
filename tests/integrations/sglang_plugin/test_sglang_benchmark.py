"""The benchmark's options, against the real SGLang."""

import pytest


@pytest.mark.parametrize("name", ["llama3-8b-stock", "qwen3-30b-a3b-ours.lora"])
def test_sglang_takes_the_options(ranks, tmp_path, name):
    from sglang_engine import Setup, engine_options

    args = ranks.ServerArgs(**engine_options(Setup.parse(name), tmp_path, "lora_triton"))
    assert len(args.lora_paths or ()) == 8 * ("lora" in name)
    assert (args.moe_runner_backend == "lora_triton") == ("lora" in name)
