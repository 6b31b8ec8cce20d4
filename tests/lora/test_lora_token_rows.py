"""Saved embeddings and trainable tokens, against PEFT: in a slot, in a table and in a graph."""

import copy
import gc
import weakref

import peft
import pytest
import torch
from adapters import (
    ATOL,
    VOCAB,
    Toy,
    assert_served,
    build,
    load,
    logits,
    save,
    serving,
    state,
    tuned,
)
from packaging.version import Version
from support import DEVICE, HALF
from test_lora_pool import recorded
from torch import distributed
from torch.distributed.fsdp import fully_shard
from torch.testing._internal.distributed.fake_pg import FakeStore

import segment_gemm as sg

FEW = [9, 3, 40]
EMBED = "base_model.model.model.embed_tokens"
IDS = torch.tensor([[3, 5, 9, 40, 63], [9, 3, 40, 7, 1], [40, 9, 8, 3, 3]], device=DEVICE)
TIED = {"tie_word_embeddings": True}
CASES = {
    "saved": ("llama", {}, {"modules_to_save": ["embed_tokens", "lm_head"]}),
    "saved, leaving a tied head": ("gemma", {}, {"modules_to_save": ["embed_tokens"]}),
    "saved with its tied head": (
        "gemma",
        {},
        {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    ),
    "a list": ("llama", {}, {"trainable_token_indices": FEW}),
    "a list, scaled and tied": ("gemma", {}, {"trainable_token_indices": FEW}),
    "tied, with the same ids": (
        "llama",
        TIED,
        {"trainable_token_indices": {"embed_tokens": FEW, "lm_head": FEW}},
    ),
    "tied, with other ids": (
        "llama",
        TIED,
        {"trainable_token_indices": {"embed_tokens": FEW, "lm_head": [5, 6, 7]}},
    ),
    "a tied head alone": ("llama", TIED, {"trainable_token_indices": {"lm_head": FEW}}),
    "tied three ways": ("t5", {}, {"trainable_token_indices": FEW}),
}


def assert_alternates(model, pool, base, oracle):
    inputs = {"decoder_input_ids": IDS} if base.config.is_encoder_decoder else {}
    with pool.use(["a", None, "a"]):
        got = logits(model, IDS, **inputs)
    assert_served(got, base, [oracle, None, oracle], IDS, **inputs)


@pytest.mark.parametrize("room", [2, 64])
@pytest.mark.parametrize("case", CASES)
def test_new_rows_give_pefts_logits(case, room, tmp_path):
    family, settings, options = CASES[case]
    modules = ["q"] if family == "t5" else ["q_proj"]
    oracle = tuned(base := build(family, **settings), target_modules=modules, **options)
    model, pool = serving(base, {}, targets="all", max_saved_tokens=room)
    pool.load("a", save(oracle, tmp_path))
    assert_alternates(model, pool, base, oracle)
    pool.load("a", oracle.state_dict(), config=oracle.peft_config["default"], replace=True)
    assert_alternates(model, pool, base, oracle)


@pytest.mark.parametrize("max_head_bytes", [0, 2**31])
@pytest.mark.parametrize("family", ["llama", "gemma"])
@pytest.mark.parametrize(
    "options", [{"target_modules": ["embed_tokens"]}, {"trainable_token_indices": FEW}, {}]
)
@pytest.mark.filterwarnings("ignore")
def test_an_embedding_that_was_changed_before_training(family, options, max_head_bytes, tmp_path):
    """As after resizing it. PEFT writes the saved copy over the base, and so over a tied head."""
    changed = copy.deepcopy(base := build(family))
    changed.model.embed_tokens.weight.data[[3, 8, 63]] += 0.1
    save(tuned(changed, **options), tmp_path, save_embedding_layers=True)
    oracle = peft.PeftModel.from_pretrained(copy.deepcopy(base), tmp_path)
    model, pool = serving(base, {}, targets="all", max_head_bytes=max_head_bytes)
    pool.load("a", tmp_path)
    assert_alternates(model, pool, base, oracle)


@pytest.fixture
def toy():
    base = Toy()
    if Version(peft.__version__) < Version("0.22"):  # it drops the bias of a head with such tokens
        base.lm_head.bias.data.zero_()
    return base, {
        "few": tuned(base, trainable_token_indices={"embed": FEW, "lm_head": [4, 9]}),
        "other": tuned(base, trainable_token_indices={"embed": [5]}),
        "many": tuned(base, trainable_token_indices={"lm_head": list(range(3, 20))}),
        "whole": tuned(base, modules_to_save=["embed"]),
        "plain": tuned(base),
    }


@pytest.mark.parametrize("mode", ["eager", "compiled", "autograd"])
def test_adapters_take_turns_in_the_slots(toy, mode):
    base, adapters = toy
    model, pool = serving(base, adapters, slots=2, targets="all", max_saved_tokens=4)
    run = torch.compile(model, backend="aot_eager", fullgraph=True) if mode == "compiled" else model
    for names in (["few", "whole", None], ["other", None, "many"], ["whole", "plain", "plain"]):
        with pool.use(names), torch.set_grad_enabled(mode == "autograd"):
            got = run(IDS).detach()
        assert_served(got, base, [adapters.get(name) for name in names], IDS)
    assert torch.equal(logits(copy.deepcopy(model), IDS), logits(base, IDS))
    for name in ("few", "whole"):
        with pytest.raises(ValueError, match="no delta to scale"), pool.use([{name: 0.5}]):
            pass


def test_a_graph_serves_later_rows_or_the_load_says_why_not(toy, monkeypatch):
    base, adapters = toy
    model, pool = serving(base, {"old": adapters["whole"]}, targets="all", max_saved_tokens=4)
    replay = recorded(lambda: logits(model, IDS), monkeypatch)

    def assert_replays(names, oracles):
        with pool.use(names):
            got = replay()
        want = [logits(oracle, IDS)[row] for row, oracle in enumerate(oracles)]
        torch.testing.assert_close(got, torch.stack(want), atol=ATOL, rtol=0)

    load(pool, "few", adapters["few"])
    assert_replays(["few", "old", None], [adapters["few"], adapters["whole"], base])
    smaller = tuned(base, trainable_token_indices={"embed": list(range(3, 10))})
    for adapter, rows in ((smaller, 7), (adapters["many"], 17)):
        with pytest.raises(ValueError, match=f"CUDA graphs .* max_saved_tokens={rows}"):
            load(pool, "new", adapter)
    pool.unload("old")
    load(pool, "new", smaller)  # into the table that the graph reads
    assert_replays(["new", None, "few"], [smaller, base, adapters["few"]])


def test_only_the_rows_that_differ_take_memory_and_only_while_loaded():
    _, pool = serving(base := Toy(), {}, targets="embedding", max_saved_tokens=4)
    weight = base.embed.weight.detach().clone()
    weight[10:30] += 1
    pool.load("a", {"embed.weight": weight}, config={"lora_alpha": 1})
    (table,) = (weakref.ref(each.table.values) for each in pool._adapters["a"].host.leases.values())
    assert table().shape == (20, 32)
    gc.disable()
    try:
        with pool.use(["a"]):
            pass
        pool.unload("a")
        assert table() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("room", [2, 64])
def test_scaled_rows_have_the_bits_of_the_models_own(room):
    base = build("gemma").to(HALF)
    model, pool = serving(base, {}, targets="all", max_saved_tokens=room)
    weight = torch.randn(VOCAB, 32)
    config = {"lora_alpha": 1, "modules_to_save": ["embed_tokens"]}
    pool.load("a", {f"{EMBED}.weight": weight}, config=config)
    base.model.embed_tokens.weight.data.copy_(weight)
    with pool.use(["a"]), torch.no_grad():
        assert torch.equal(model.model.embed_tokens(IDS), base.model.embed_tokens(IDS))


@pytest.mark.parametrize(
    ("ids", "value", "options", "message"),
    [
        ([3, 4, VOCAB], 0, {}, "token 64, but model.embed_tokens has 64 tokens; resize"),
        ([3, 4], 0, {}, r"it should be \(2, 32\)"),
        (None, 0, {}, "does not list"),
        (FEW, torch.nan, {}, "tokens_delta holds NaN"),
        (FEW, torch.nan, {"max_saved_tokens": 1}, "tokens_delta holds NaN"),
        (FEW, 0, {"targets": "linear"}, r"targets=\['linear', 'embedding', 'head'\]"),
    ],
)
def test_rows_that_cannot_be_served(ids, value, options, message):
    oracle = tuned(base := build("gemma"), trainable_token_indices=FEW)
    weights = {k: v + value if "tokens_delta" in k else v for k, v in state(oracle).items()}
    _, pool = serving(base, {}, **{"targets": "all", **options})
    with pytest.raises(ValueError, match=message):
        pool.load("a", weights, config={"lora_alpha": 12, "trainable_token_indices": ids})
    assert "a" not in pool


@pytest.mark.parametrize("name", ["embed", "lm_head"])
def test_a_copy_of_a_weight_that_fsdp_splits_is_refused(name):
    distributed.init_process_group("fake", rank=1, world_size=2, store=FakeStore())
    try:
        fully_shard(model := Toy(), mesh=distributed.init_device_mesh(DEVICE.type, (2,)))
        pool = sg.lora.attach(model, targets="all")
        with pytest.raises(ValueError, match="this rank has only a part"):
            pool.load("a", {f"{name}.weight": torch.ones(VOCAB, 32)}, config={"lora_alpha": 1})
    finally:
        distributed.destroy_process_group()
