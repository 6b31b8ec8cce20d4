"""Adapters brought into their slots by vLLM's real managers, against its own way of doing so."""

import random
from types import SimpleNamespace

import pytest
import torch

SLOTS, MAX_RANK = 3, 32
WIDTHS = {"q_proj": 32, "k_proj": 16, "v_proj": 16, "gate_proj": 24, "up_proj": 24, "o_proj": 40}


@pytest.fixture
def worker(engine, monkeypatch):
    """Makes a worker with a model of three layers. Host memory passes for pinned."""
    from vllm.lora import model_manager, worker_manager
    from vllm.model_executor.models import SupportsLoRA

    class Model(torch.nn.Module, SupportsLoRA):
        packed_modules_mapping = {  # noqa: RUF012
            "qkv_proj": ["q_proj", "k_proj", "v_proj"],
            "gate_up_proj": ["gate_proj", "up_proj"],
        }

        def __init__(self):
            super().__init__()
            linear, hidden, own = engine.linear, engine.HIDDEN, {"params_dtype": torch.half}
            self.config = SimpleNamespace(architectures=["AModel"])
            self.qkv_proj = linear.QKVParallelLinear(hidden, 8, 4, 2, **own)
            self.gate_up_proj = linear.MergedColumnParallelLinear(hidden, [24, 24], **own)
            self.o_proj = linear.RowParallelLinear(hidden, 40, **own)

    monkeypatch.setattr(torch.Tensor, "is_pinned", lambda _: True)
    monkeypatch.setattr(model_manager, "PIN_MEMORY", False)

    def worker(parts):
        sizes = {"max_loras": SLOTS, "max_cpu_loras": 16, "max_lora_rank": MAX_RANK}
        lora = engine.config.LoRAConfig(**sizes, lora_dtype=torch.half)
        model, settings = Model(), engine.config.get_current_vllm_config()
        manager = object.__new__(worker_manager.LRUCacheWorkerLoRAManager)
        manager._adapter_manager = model_manager.LRUCacheLoRAModelManager(
            model, 8, engine.CAPACITY, 100, lora, torch.device("cpu"), settings
        )
        manager._load_adapter = lambda request: adapter(request.lora_int_id, engine.HIDDEN)
        engine.takeover.take_over([model], parts)
        runner = SimpleNamespace(lora_manager=manager)
        return SimpleNamespace(model_runner=runner, get_model=lambda: model)

    return worker


def adapter(number, inputs):
    """Of several ranks, on some of the projections. Number 9 has a B that is not contiguous."""
    from vllm.lora.lora_model import LoRAModel
    from vllm.lora.lora_weights import LoRALayerWeights

    source, values, weights = random.Random(number), torch.Generator().manual_seed(number), {}
    for name in source.sample(list(WIDTHS), source.randint(2, 6)) + ["o_proj"] * (number == 9):
        rank = source.choice([3, 8, 16, MAX_RANK])
        a, b = (torch.randn(rank, n, generator=values).half() for n in (inputs, WIDTHS[name]))
        weights[name] = LoRALayerWeights(
            name, rank, rank, a, b.T if number == 9 else b.T.contiguous()
        )
    return LoRAModel(number, MAX_RANK, weights)


def step(worker, numbers):
    from vllm.lora.request import LoRARequest

    requests = [LoRARequest(f"a{number}", number, "unread") for number in numbers]
    worker.model_runner.lora_manager.set_active_adapters(requests, None)


def layers(worker):
    return list(worker.get_model().lora_manager.modules.values())


@pytest.mark.parametrize("rank_first", [False, True])
def test_a_slot_holds_what_vllm_would_have_written(worker, monkeypatch, rank_first):
    from segment_gemm.integrations.vllm import swaps

    monkeypatch.setattr(
        "segment_gemm.integrations.engine.slots.keeps_rank_first", lambda *_: rank_first
    )
    launches, launch = [], swaps.Swaps._launch
    monkeypatch.setattr(swaps.Swaps, "_launch", lambda *a: launches.append(len(a[1])) or launch(*a))
    ours, stock = worker(("lora",)), worker(())
    for number in (1, 2, 3, 4, 9, 5, 5, 6):
        for each in (ours, stock):
            step(each, [number])
        for layer, like in zip(layers(ours), layers(stock), strict=True):
            assert layer.lora_b_stacked[0].is_contiguous() != rank_first
            for name in ("lora_a_stacked", "lora_b_stacked"):
                assert all(map(torch.equal, getattr(layer, name), getattr(like, name)))
            ranks = torch.stack([a[:, 0].any(-1).sum(-1) for a in like.lora_a_stacked]).amax(0)
            assert layer._segment_gemm_ranks.tolist() == ranks.tolist()
    assert launches == [12] * 6, "none for number 9, nor for one that has a slot"


def test_memory_that_the_gpu_cannot_read_is_left_to_vllm(worker, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "is_pinned", lambda _: False)
    ours, stock = worker(("lora",)), worker(())
    for each in (ours, stock):
        step(each, [1, 2, 3])
        step(each, [4])
    for layer, like in zip(layers(ours), layers(stock), strict=True):
        assert all(map(torch.equal, layer.lora_a_stacked, like.lora_a_stacked))
        assert any(map(torch.any, layer.lora_a_stacked))


def test_a_newcomer_evicts_no_adapter_of_its_own_step(worker):
    from segment_gemm.integrations.vllm.swaps import keep_residents

    def slots_after_a_swap(worker):
        step(worker, [1, 2, 3])
        step(worker, [4, 1, 2])
        return worker.get_model().lora_manager.lora_index_to_id

    keep_residents(ours := worker(()))
    assert slots_after_a_swap(ours) == [1, 2, 4]
    assert slots_after_a_swap(worker(())) == [4, 1, 2], "vLLM alone moves all three"
