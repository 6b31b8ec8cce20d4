"""The LoRA wrapper where vLLM, or a model, uses it other than through a step of our layers."""

import pytest
import torch


@pytest.fixture
def stock_kernels(engine, monkeypatch):
    """In place of vLLM's GPU kernels: operators that find their rows in the same metadata."""
    from vllm.lora.punica_wrapper import punica_gpu

    def shrink(x, a, h, _, *metadata, **__):
        h.zero_()
        _multiply(x.expand(len(a), -1, -1), list(a), h, *metadata[:5])

    def expand(h, b, y, _, *metadata, **__):
        whole = h.new_zeros(len(b), len(y), b[0].shape[-2])
        _multiply(h, list(b), whole, *metadata[:5])
        y += whole.transpose(0, 1).flatten(1)

    monkeypatch.setattr(punica_gpu, "lora_shrink", shrink, raising=False)
    monkeypatch.setattr(punica_gpu, "lora_expand", expand, raising=False)


@torch.library.custom_op("vllm_tests::multiply", mutates_args=["y"])
def _multiply(
    x: torch.Tensor,
    factors: list[torch.Tensor],
    y: torch.Tensor,
    order: torch.Tensor,
    counts: torch.Tensor,
    starts: torch.Tensor,
    slots: torch.Tensor,
    idle: torch.Tensor,
) -> None:
    for slot, start, count in zip(slots.tolist(), starts.tolist(), counts.tolist(), strict=False):
        if count and slot >= 0 and not idle:
            rows = order[start : start + count].long()
            for i, factor in enumerate(factors):
                y[i, rows] = x[i, rows] @ factor[slot, 0].T


def add_lora_linear(layer, y, x):
    factors = layer.lora_a_stacked, layer.lora_b_stacked
    layer.punica_wrapper.add_lora_linear(y, x, *factors, 1.0, layer.output_slices)


def shrink_and_expand(layer, y, x):
    h = x.new_empty(1, len(x), layer.lora_config.max_lora_rank)
    layer.punica_wrapper.add_shrink(h, x, layer.lora_a_stacked, 1.0)
    layer.punica_wrapper.add_expand(y, h, layer.lora_b_stacked, layer.output_slices)


def add_lora_logits(layer, y, x):
    layer.punica_wrapper.add_lora_logits(y, x, *layer.lora_a_stacked, *layer.lora_b_stacked, 1.0)


def its_own_product(layer, y, x):
    slots = layer.punica_wrapper.token_lora_indices
    a, b = layer.lora_a_stacked[0][slots, 0], layer.lora_b_stacked[0][slots, 0]
    y += (b @ a @ x[..., None])[..., 0] * (slots >= 0)[:, None]


def check(engine, case, tokens, add):
    engine.select(case.layer, tokens)
    x, y = torch.randn(len(tokens), engine.HIDDEN), torch.ones(len(tokens), 40)
    add(case.layer, y, x)
    deltas = [torch.zeros(case.weight.shape) + case.deltas[s] for s in engine.slots_of(tokens)]
    engine.assert_near(y, 1 + (torch.stack(deltas) @ x[..., None])[..., 0])


@pytest.mark.parametrize(
    "add", [add_lora_linear, shrink_and_expand, add_lora_logits, its_own_product]
)
def test_a_model_calls_the_wrapper_itself(engine, stock_kernels, add):
    case = engine.Linear("row")
    for tokens in (engine.TOKENS, [3, 0, 11], [0, 0]):
        check(engine, case, tokens, add)
        case.check(tokens)


@pytest.mark.parametrize("add", [add_lora_linear, shrink_and_expand, its_own_product])
def test_slots_that_keep_the_rank_first(engine, stock_kernels, monkeypatch, add):
    monkeypatch.setattr("segment_gemm.integrations.engine.slots.keeps_rank_first", lambda *_: True)
    for kind in engine.Linear.KINDS:
        engine.select((case := engine.Linear(kind)).layer, engine.TOKENS)
        case.check(engine.TOKENS)
        assert all(b.mT.is_contiguous() for b in case.layer.lora_b_stacked)
    check(engine, case, engine.TOKENS, add)


def test_a_compiled_model_calls_the_wrapper_itself(engine, stock_kernels):
    case = engine.Linear("row")
    compiled = torch.compile(add_lora_linear, backend="aot_eager", fullgraph=True, dynamic=True)
    for tokens in (engine.TOKENS, [0, 0, 0], [3, 0, 11]):
        check(engine, case, tokens, compiled)


def test_asking_for_what_the_wrapper_never_had_brings_nothing_back(engine):
    batch = engine.Linear("row").layer.punica_wrapper
    assert not hasattr(batch, "nothing") and "indices_len" not in vars(batch)


@pytest.mark.parametrize("kind,call", [("row", "linear"), ("replicated", "add_delta")])
def test_a_graph_captured_before_the_first_step_has_the_adapters(engine, monkeypatch, kind, call):
    """vLLM captures a vision tower so. A replay repeats the launches, and none of the Python."""
    from segment_gemm import lora

    case, launches, function = engine.Linear(kind), [], getattr(lora, call)
    monkeypatch.setattr(lora, call, lambda *a, **k: launches.append((a, k)) or function(*a, **k))
    x = torch.randn(len(engine.TOKENS), engine.HIDDEN)
    engine.assert_near(case.layer(x), x @ case.weight.T + case.bias)
    ((args, kwargs),) = launches
    engine.select(case.layer, engine.TOKENS)
    weights = torch.stack([case.weight + case.deltas[s] for s in engine.slots_of(engine.TOKENS)])
    engine.assert_near(function(*args, **kwargs), (weights @ x[..., None])[..., 0] + case.bias)
