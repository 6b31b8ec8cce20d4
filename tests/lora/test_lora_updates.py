"""Loading from live tensors, as a training loop does at every step."""

import copy
import warnings
from collections import Counter

import pytest
import torch
from adapters import ATOL, Toy, assert_served, load, logits, serving, state, tokens, tuned
from support import DEVICE, HALF
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import segment_gemm as sg


def live(oracle):
    return {name: p for name, p in oracle.named_parameters() if p.requires_grad}


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": ["q_proj"]},
        {"lora_bias": True},
        {"use_dora": True, "modules_to_save": ["lm_head", "embed"]},
        {"trainable_token_indices": {"embed": list(range(3, 60))}},
    ],
)
@torch.no_grad()
def test_an_adapter_shares_nothing_with_the_callers_tensors(options):
    base, ids = Toy(), tokens(2)
    oracle = copy.deepcopy(trained := tuned(base, **options))
    model, pool = serving(base, {}, slots=1, targets="all", max_saved_tokens=8)
    pool.load("a", live(trained), config=trained.peft_config["default"])
    for parameter in live(trained).values():
        parameter.fill_(torch.nan)
    with pytest.raises(ValueError, match="holds NaN"):
        pool.load("a", live(trained), config=trained.peft_config["default"], replace=True)
    load(pool, "other", tuned(base))
    for _ in range(2):  # the second time, from the host's copy
        with pool.use(["a", None]):
            assert_served(logits(model, ids), base, [oracle, None], ids)
        with pool.use(["other"]):
            pass
    assert not any(adapter.host.staged for adapter in pool._adapters.values())


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.counts[operator] += 1
        return operator(*args, **(kwargs or {}))


def test_the_operators_of_a_load_do_not_grow_with_the_layers():
    counts = []
    for layers in (2, 20):
        model = nn.Sequential(*(nn.Linear(8, 16) for _ in range(layers))).to(DEVICE, HALF)
        shapes = {"A": (4, 8), "B": (16, 4)}
        weights = {
            f"{layer}.lora_{side}.weight": torch.ones(shape, device=DEVICE)
            for layer in range(layers)
            for side, shape in shapes.items()
        }
        pool = sg.lora.attach(model, max_rank=4)
        with Operators() as seen:
            pool.load("a", weights, config={"lora_alpha": 8})
        counts.append(seen.counts)
    assert counts[0] == counts[1]


@pytest.mark.gpu
def test_a_load_from_the_gpu_syncs_once_and_keeps_no_second_copy():
    oracle = tuned(base := Toy(), lora_bias=True)
    _, pool = serving(base, {"a": oracle})
    weights, config = state(oracle), oracle.peft_config["default"]
    before = torch.cuda.memory_allocated()
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            pool.load("a", weights, config=config, replace=True)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert sum("synchronizing" in str(each.message) for each in caught) == 1
    assert torch.cuda.memory_allocated() <= before


@pytest.mark.gpu
@pytest.mark.parametrize("entry", ["a", {"a": 1.0, "zero": 1.0}])
def test_a_late_host_copy_is_waited_for_on_any_stream(entry):
    base, ids = Toy(), tokens(2)
    oracle, zero = tuned(base), tuned(base)
    for parameter in live(zero).values():
        parameter.data.zero_()
    model, pool = serving(base, {"zero": zero}, slots=1)
    with torch.cuda.stream(pool._attachment.memory._to_host):
        torch.cuda._sleep(10**9)
    load(pool, "a", oracle)  # there is no slot, so only the host's copy is left
    with torch.cuda.stream(torch.cuda.Stream()), pool.use([entry, None]):
        got = logits(model, ids)
    torch.cuda.synchronize()
    torch.testing.assert_close(got[0], logits(oracle, ids)[0], atol=ATOL, rtol=0)
