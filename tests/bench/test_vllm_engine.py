"""The engine benchmark's own arithmetic and files, with a stand-in for vLLM's engine."""

import json
import sys
from types import SimpleNamespace

import configs
import pytest
import torch
import vllm_engine
import vllm_models
from torch import nn
from vllm_engine import Setup

import segment_gemm as sg

SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "vocab_size": 64}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16}
TINY = configs.LLAMA3_8B | SIZES | HEADS
PREFILL_SECONDS, STEP_SECONDS = 0.5, 0.01


class StandIn:
    """Its clock moves by a fixed time for a prefill, and for each later token."""

    def __init__(self, model, **options):
        self.options, self.now, self.missing = options, 0.0, 0

    def sleep(self, level):
        pass

    def wake_up(self, tags):
        self.now += PREFILL_SECONDS + STEP_SECONDS * (self.tokens - 1)

    def enqueue(self, prompts, sampling, lora_request, use_tqdm):
        self.prompts, self.tokens, self.adapters = prompts, sampling.max_tokens, lora_request

    def wait_for_completion(self, use_tqdm):
        answer = SimpleNamespace(token_ids=[0] * (self.tokens - self.missing))
        return [SimpleNamespace(outputs=[answer]) for _ in self.prompts]


@pytest.fixture
def engine(monkeypatch, tmp_path):
    vllm = SimpleNamespace(LLM=StandIn, SamplingParams=SimpleNamespace)
    requests = SimpleNamespace(LoRARequest=lambda name, number, path: number)
    monkeypatch.setitem(sys.modules, "vllm", vllm)
    monkeypatch.setitem(sys.modules, "vllm.lora.request", requests)
    monkeypatch.setitem(vllm_models.MODELS, "tiny", TINY)
    monkeypatch.setattr(vllm_models, "share_weights", lambda: None)
    monkeypatch.setattr(vllm_engine, "os", SimpleNamespace(environ={}))
    made = vllm_engine.Engine(Setup("tiny", 3, plug_in=True), tmp_path)
    monkeypatch.setattr(vllm_engine, "time", SimpleNamespace(perf_counter=lambda: made.llm.now))
    return made


def test_decode_leaves_out_the_prefill(engine):
    decode = [requests / STEP_SECONDS for requests in (1, 32)]
    prefill = [requests * 512 / PREFILL_SECONDS for requests in (1, 16)]
    assert list(engine.one_pass().values()) == pytest.approx(decode + prefill)


def test_requests_are_dealt_the_adapters_in_turn(engine):
    engine.prefill(5)
    assert engine.llm.adapters == [1, 2, 3, 1, 2]
    assert engine.llm.options["max_loras"] == 3
    assert vllm_engine.os.environ["SEGMENT_GEMM_VLLM"] == "1"


def test_an_answer_that_stops_early_is_not_timed(engine):
    engine.llm.missing = 1
    with pytest.raises(RuntimeError, match=r"2 requests for 4 tokens were given \[3, 3\]"):
        engine.decode(2)


def test_the_gain_is_over_stock_with_the_same_adapters():
    results = {
        Setup("model", 0, plug_in=False): {"decode": [900.0, 900.0, 900.0]},
        Setup("model", 8, plug_in=False): {"decode": [400.0, 500.0, 510.0]},
        Setup("model", 8, plug_in=True): {"decode": [750.0, 780.0, 705.0]},
        Setup("other", 8, plug_in=True): {"decode": [1000.0, 1000.0, 1000.0]},
    }
    lines = vllm_engine.table(results).splitlines()[2:]
    cells = [[cell.strip() for cell in line.split("|")[2:4]] for line in lines]
    assert cells == [["900", "0%"], ["500", "22%"], ["750 (1.50x)", "10%"], ["1,000", "0%"]]


def test_large_weights_repeat_in_a_ring(monkeypatch):
    monkeypatch.setattr(vllm_models, "SHARED_FROM", 64)
    with vllm_models.share_weights():
        with torch.device("meta"):
            nn.Linear(8, 8)
        dense = [nn.Linear(8, 8) for _ in range(9)]
        experts = nn.ParameterList(torch.zeros(2, 8, 8) for _ in range(5))

    def first_users(tensors):
        addresses = [tensor.data_ptr() for tensor in tensors]
        return [addresses.index(address) for address in addresses]

    assert first_users(layer.weight for layer in dense) == [0, 1, 2, 3, 0, 1, 2, 3, 0]
    assert first_users(layer.bias for layer in dense) == list(range(9))
    assert first_users(experts) == [0, 1, 0, 1, 0]


@torch.no_grad()
def test_the_adapter_changes_every_projection(tmp_path):
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.from_pretrained(vllm_models.write_model(tmp_path / "model", TINY))
    model = AutoModelForCausalLM.from_config(config)
    linears = {path: each for path, each in model.named_modules() if path.endswith("_proj")}
    shapes = {(path, *layer.weight.shape) for path, layer in linears.items()}
    assert set(vllm_models.projections(TINY)) == shapes

    folder = vllm_models.write_adapter(tmp_path / "adapter", TINY)
    targets = json.loads((folder / "adapter_config.json").read_text())["target_modules"]
    assert set(targets) == {path.rpartition(".")[2] for path in linears}
    pool, ids = sg.lora.attach(model, slots=1, max_rank=16), torch.arange(6).expand(2, 6)
    pool.load("adapter", folder)
    with pool.use(["adapter", None]):
        adapted, base = model(ids).logits
    assert not torch.allclose(adapted, base, atol=1e-2)
