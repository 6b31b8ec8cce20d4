"""The serving benchmark's models, traffic, arithmetic and check. None of these needs vLLM."""

import math
import statistics
from collections import Counter

import answers
import chats
import configs
import pytest
import served_models
import torch
import vllm_worker
from chats import LOADS, Reply

SIZES = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 1, "vocab_size": 64}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 128}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
DENSE = served_models.Model(configs.LLAMA3_8B | SIZES, 4, 2, (16, 5), checked=True)
SPARSE = DENSE._replace(config=configs.QWEN3_30B | SIZES | EXPERTS)


def test_the_traffic_is_seeded_and_follows_its_description():
    model = served_models.MODELS["llama3-8b"]
    sent = chats.chats_of(model, LOADS["256 swapping"])
    assert sent == chats.chats_of(model, LOADS["256 swapping"]) and len(sent) == 640
    asked = Counter(chat.tenant for chat in sent)
    assert asked[0] > asked[1] > asked[9] and len(asked) > model.slots
    assert len({(chat.tenant, *chat.prompt.split()[:48]) for chat in sent}) == len(asked)
    assert 260 < statistics.fmean(len(chat.prompt.split()) for chat in sent) < 320
    assert 115 < statistics.fmean(chat.tokens for chat in sent[256:]) < 145
    assert max(chat.tenant for chat in chats.chats_of(model, LOADS["128 resident"])) < model.slots


def test_only_the_timed_span_counts():
    replies = [
        Reply(0.0, [(0.5, 9), (0.75, 9), (1.25, 2)]),  # it settles, and then runs into the span
        Reply(1.0, [(1.1, 1), (1.2, 3)], "3 tokens of 5"),
        Reply(2.0),  # it is still waiting at the end
    ]
    figures = chats.client_figures(replies, 1, began=1.0, ended=3.0)
    assert figures["tokens_per_s"] == 3 and figures["failed"] == {"3 tokens of 5": 1}
    assert (figures["ttft_ms"]["median"], figures["ttft_ms"]["max"]) == (100, 1000)
    assert (figures["itl_ms"]["median"], figures["itl_ms"]["max"]) == (100, 500)


def test_steps_are_grouped_by_size_and_swaps():
    def step(began, tokens):
        return {"kind": "step", "began": began, "tokens": tokens, "requests": 8, "host": 1}

    mapping, sample = {"kind": "mapping", "host": 0.5, "adapters": 3}, {"kind": "sample", "host": 2}
    swap = {"kind": "swap", "began": 41, "ended": 44, "rank": 16, "host": 2}
    calls = [step(0, 8), mapping, sample, step(10, 600), step(40, 20), swap, step(60, 8)]
    figures = chats.inside_figures({"calls": calls, "compiled": [], "memory_mib": {}})
    found = {size: (s["period"], s["host"], s["adapters"]) for size, s in figures["steps"].items()}
    assert found == {"decode": (10, 3, 3), "to 1024": (30, 1, 3), "with a swap": (20, 1, 3)}
    assert figures["swaps"] == {"count": 1, "rank": 16, "host": 2, "gpu": 3}


def test_overlapping_kernels_are_counted_once():
    kernels = [(1, 0, "spin_kernel"), (1, 4, "a"), (3, 4, "b"), (9, 0, "spin_kernel"), (9, 1, "a")]
    in_ns = [(began * 10**6, length * 10**6, name) for began, length, name in kernels]
    vllm_worker.share_out(in_ns, iter(steps := [{}, {}]))
    assert [+step["kernels"] for step in steps] == [{"a": 4, "b": 2, "idle": 2}, {"a": 1}]


@pytest.mark.parametrize("format", ["fp8", "int4"])
def test_a_quantised_checkpoint_holds_the_weights_that_it_is_judged_by(tmp_path, format):
    import segment_gemm as sg

    served_models.write_model(tmp_path, SPARSE, format)
    layer = sg.moe.MoE.from_pretrained(tmp_path, layer=0, device="cpu", dtype=torch.float32)
    meant = served_models.checkpoint(SPARSE.config, format).meant
    reference, x = answers.merged_model(SPARSE, meant, None).cpu(), torch.randn(1, 9, 128)
    want = reference.model.layers[0].mlp(x)
    assert (layer(x) - want).norm() / want.norm() < (0.08 if format == "fp8" else 0.01)


@pytest.mark.parametrize("model", [DENSE, SPARSE], ids=["dense", "experts"])
def test_the_check_tells_a_tenants_adapter_from_another_and_from_none(tmp_path, model):
    """The answers come from our pool, which shares no code with the reference."""
    import segment_gemm as sg

    weights = served_models.checkpoint(model.config, "bf16").meant
    served = answers.merged_model(model, weights, None)
    if model is SPARSE:
        sg.register_transformers()
        served.set_experts_implementation("segment_gemm")
    pool = sg.lora.attach(served, max_rank=32, targets=["linear"] + ["experts"] * (model is SPARSE))
    prompt, tokens = [1, 2, 3], [*range(20, 44)]
    for number in (0, 3):
        served_models.write_adapter(tmp_path, model, number)
        pool.load(f"a{number}", tmp_path / f"a{number}")

    def answer(asked, used):
        with pool.use([used]):
            scores = answers.logprobs(served, prompt, tokens).tolist()
        return answers.Answer(asked, prompt, tokens, scores)

    def errors(*given):
        return answers.errors(model, "bf16", tmp_path, list(given))

    right = errors(*(answer(name, name) for name in ("a0", "a3", None)))
    assert right["error"]["worst_request"] < 1e-3
    assert right["error_if_adapters_were_ignored"]["best_request"] > answers.TOLERANCES["bf16"]
    assert errors(answer("a0", "a3"))["error"]["worst_request"] > answers.TOLERANCES["bf16"]
    broken = answer(None, None)._replace(logprobs=[math.nan] * len(tokens))
    assert math.isnan(errors(answer(None, None), broken)["error"]["worst_request"])
