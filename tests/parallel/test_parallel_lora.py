"""LoRA on sharded layers: real processes over gloo against the pool of one process."""

import os
import subprocess
import sys
from pathlib import Path

import lora_ranks as ranks
import pytest
import torch
import transformers as tf
from adapters import save, tuned
from lora_ranks import HIDDEN, NAMES, VOCAB, block
from torch import nn

import segment_gemm as sg

pytestmark = pytest.mark.xdist_group("parallel_lora")
SERVED = {
    "torch_plain": "32",
    "torch_autograd": "32",
    "torch_inference": "32",
    "torch_uneven": "31",
    "torch_sequence": "32",
    "by_hand": "31",
    "transformers_plain": "llama",
    "transformers_autograd": "llama",
}
CASES = {
    2: [*SERVED, "footprint", "refusals"],
    4: [*(case for case in SERVED if "transformers" not in case), "footprint"],  # a slow import
}
DENSE = ["gate_proj", "up_proj", "down_proj"]
SIZES = {"vocab_size": VOCAB, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 4, "initializer_range": 0.1}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """Models, adapters, and what one process makes of them."""
    root = tmp_path_factory.mktemp("parallel_lora")
    torch.manual_seed(0)
    llama = tf.LlamaForCausalLM(tf.LlamaConfig(**SIZES, **HEADS, mlp_bias=True)).eval()
    with torch.no_grad():
        for name in DENSE:
            getattr(llama.model.layers[0].mlp, name).bias.normal_(std=0.1)
    llama.save_pretrained(root / "llama" / "model")
    moe = tf.Qwen3MoeConfig(
        **SIZES, **HEADS, num_experts=4, num_experts_per_tok=2, moe_intermediate_size=16
    )
    tf.Qwen3MoeForCausalLM(moe).save_pretrained(root / "moe")
    for family, base in {"32": block(32), "31": block(31), "llama": llama}.items():
        attention = ["q_proj", "k_proj", "v_proj", "o_proj"] * (base is llama)
        adapters = {
            "plain": {"target_modules": [*DENSE, *attention, "lm_head"], "r": 7},
            "biased": {"target_modules": DENSE, "lora_bias": True, "bias": "lora_only"},
            "dora": {"target_modules": DENSE[:2], "use_dora": True, "modules_to_save": ["lm_head"]},
            "dense": {"target_modules": DENSE},
        }
        if family == "32":
            adapters["row_dora"] = {"target_modules": ["down_proj"], "use_dora": True}
            adapters["embedding"] = {"target_modules": ["embed"]}
        for name, options in adapters.items():
            save(tuned(base, **options), root / family / name)
        torch.save(ranks.serve(base, root / family), root / f"{family}.pt")
    return root


def launch(root, world, cases, **variables):
    path = os.pathsep.join([str(Path(sg.__file__).parents[1]), os.environ.get("PYTHONPATH", "")])
    env = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": path, **variables}
    start = [sys.executable, ranks.__file__, str(root)]
    processes = [
        subprocess.Popen(
            [*start, str(rank), str(world), *cases],
            env={**env, "RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(world)},
        )
        for rank in range(world)
    ]
    try:
        assert [process.wait(240) for process in processes] == [0] * world
    finally:
        for process in processes:
            process.kill()
    return [torch.load(root / f"{world}.{rank}.pt") for rank in range(world)]


@pytest.fixture(scope="module")
def seen(root):
    return {n: launch(root, n, cases, CUDA_VISIBLE_DEVICES="") for n, cases in CASES.items()}


def of_case(seen, case):
    for rank in seen:
        if isinstance(rank[case], str):
            pytest.fail(rank[case])
    return [rank[case] for rank in seen]


def assert_served(results, alone, atol):
    changes = (alone["output"] - alone["base"]).flatten(1).abs().amax(1)
    assert [change > 0.02 for change in changes] == [name is not None for name in NAMES]
    for got in results:
        torch.testing.assert_close(got["output"], alone["output"], atol=atol, rtol=0)
        assert torch.equal(got["output"][NAMES.index(None)], got["base"][NAMES.index(None)])
        assert got["before"]
        # Where DTensor gathers a row-parallel layer's operands, nothing else sums the deltas.
        reduces = any("allreduce" in name or "reduce_scatter" in name for name in got["before"])
        assert got["during"] == got["before"] + ([] if reduces else ["c10d::allreduce_"])
        assert got["loading"] == []
        assert "already has a pool" in got["second"]
        assert torch.equal(got["after"], got["base"])


@pytest.mark.parametrize(
    ("world", "case"), [(n, c) for n in CASES for c in CASES[n] if c in SERVED]
)
def test_ranks_equal_one_process_with_no_more_collectives(root, seen, world, case):
    assert_served(of_case(seen[world], case), torch.load(root / f"{SERVED[case]}.pt"), 2e-5)


@pytest.mark.gpu
def test_two_ranks_on_one_gpu_run_the_kernels(root):
    results = of_case(launch(root, 2, ["by_hand_gpu"]), "by_hand_gpu")
    assert_served(results, torch.load(root / "31.pt"), 1e-3)


@pytest.mark.parametrize("world", CASES)
def test_a_rank_holds_only_its_shard(seen, world):
    shards = torch.arange(31).chunk(world)
    for got, held in zip(of_case(seen[world], "footprint"), map(len, shards), strict=True):
        assert got["host"] == 3 * 4 * (HIDDEN + held) * 4  # layers, rank, features, fp32
        factors, affine, tables = 3 * 8 * (HIDDEN + held), 2 * (2 * held + HIDDEN), 2 * 3
        assert got["slots"] == 4 * (factors + affine + tables) * 4


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("embedding target", "sharded embedding"),
        ("embedding", "sharded embedding"),
        ("row_dora", "DoRA on down_proj is not served: it is row-parallel"),
        ("sharded late", "attach after sharding"),
        ("gathered rows", "rows of other ranks"),
        ("packed", "only one plain Shard"),
        ("split experts", "sharded experts"),
        ("spread experts", "sharded experts"),
    ],
)
def test_every_rank_refuses_what_is_not_served(seen, case, message):
    for got in of_case(seen[2], "refusals"):
        if case == "split experts" and got[case] is None:
            pytest.skip("this release of Transformers keeps experts whole under its tensor plan")
        assert message in got[case]


@pytest.mark.parametrize(
    ("shards", "message"),
    [
        ({"up_proj": "column"}, "it should be"),
        ({"up_proj": ("diagonal", range(32), 64)}, "it should be"),
        ({"up_proj": ("column", range(40, 72), 64)}, "within range"),
        ({"up_proj": ("column", [range(16), range(8, 24)], 64)}, "overlap"),
        ({"up_proj": ("row", range(32), 64)}, "should cover 16"),
        ({"proj": ("column", range(32), 64)}, "no module"),
        ({"embed": ("column", range(VOCAB), 64)}, r"no \[outputs, inputs\] weight"),
    ],
)
def test_a_bad_declaration_changes_nothing(shards, message):
    model = block()
    with pytest.raises(ValueError, match=message):
        sg.lora.attach(model, shards=shards)
    assert not any(module._forward_hooks for module in model.modules())


def test_an_undeclared_shard_is_refused(root):
    model = block()
    model.down_proj.weight = nn.Parameter(model.down_proj.weight[:, :16])
    with pytest.raises(ValueError, match="describe the part in shards="):
        sg.lora.attach(model).load("dense", root / "32" / "dense")


def test_a_bias_that_is_summed_over_ranks_cannot_be_replaced(root):
    pool = sg.lora.attach(block(), shards={"down_proj": ("row", range(32), 32)})
    with pytest.raises(ValueError, match="biases are summed"):
        pool.load("biased", root / "32" / "biased")


def test_a_declared_layer_that_hides_its_product_raises(root):
    model = block()
    model.down_proj.forward = lambda x: x @ model.down_proj.weight.T
    pool = sg.lora.attach(model, shards={"down_proj": ("row", range(32), 32)})
    pool.load("dense", root / "32" / "dense")
    with pool.use(["dense"]), pytest.raises(ValueError, match=r"did not call F\.linear"):
        model(ranks.ids())


def halves(kind, name="lm_head", dtype=torch.float16):
    """The two ranks of a layer of 8 by 8, each with its model and its pool."""
    torch.manual_seed(0)
    whole, found = nn.Linear(8, 8), []
    for held in (range(4), range(4, 8)):
        part = nn.Linear(8, 4) if kind == "column" else nn.Linear(4, 8)
        weight = whole.weight[held] if kind == "column" else whole.weight[:, held]
        bias = whole.bias[held] if kind == "column" else whole.bias * (held.start == 0)
        part.load_state_dict({"weight": weight, "bias": bias})
        model = nn.ModuleDict({name: part}).to(dtype)
        found.append((part, sg.lora.attach(model, targets="all", shards={name: (kind, held, 8)})))
    return whole.requires_grad_(False), found


@pytest.mark.parametrize(
    ("kind", "name", "key", "value", "message"),
    [
        ("column", "up", "lora_B.weight", torch.nan, "NaN"),
        ("column", "up", "lora_B.weight", 1e6, "overflow torch.float16"),
        ("row", "up", "lora_A.weight", -torch.inf, "NaN or infinity"),
        ("row", "up", "lora_B.bias", torch.nan, "NaN"),
        ("column", "up", "lora_magnitude_vector", torch.nan, "NaN"),
        ("column", "up", "lora_B.other.weight", 2, "one adapter's tensors"),
        ("column", "up", "base_layer.weight", 2, "only a part to compare"),
        ("column", "up", "base_layer.bias", torch.nan, "NaN"),
        ("row", "up", "base_layer.bias", None, "biases are summed"),
        ("column", "lm_head", "weight", torch.nan, "NaN"),
        ("column", "lm_head", "weight", 1e6, "overflow torch.float16"),
        ("row", "lm_head", "weight", 2, "only a part to compare"),
    ],
)
def test_every_rank_refuses_what_is_wrong_in_one_shard(kind, name, key, value, message):
    whole, both = halves(kind, name)
    good = {"lora_A.weight": torch.ones(2, 8), "lora_B.weight": torch.ones(8, 2)}
    others = {"lora_B.other.weight": torch.ones(8, 2), "weight": whole.weight}
    others |= {"base_layer.weight": whole.weight, "base_layer.bias": whole.bias}
    bad = good | {key: (good | others).get(key, torch.ones(8)).clone()}
    if value is not None:
        bad[key].view(-1)[-1] = value
    good, bad = ({f"{name}.{key}": tensor for key, tensor in each.items()} for each in (good, bad))
    for part, pool in both:
        x = torch.ones(1, part.in_features, dtype=torch.float16)
        pool.load("a", good, config={"lora_alpha": 2})
        config = {"lora_alpha": 4, "use_dora": "magnitude" in key}
        with pytest.raises(ValueError, match=message):
            pool.load("a", bad, config=config, replace=True)
        with torch.no_grad():
            want = part(x) + 2 * part.in_features
            with pool.use(["a"]):
                torch.testing.assert_close(part(x), want)


@torch.no_grad()
def test_a_saved_head_that_changes_one_shard_is_taken_by_both():
    whole, both = halves("column", dtype=torch.float32)
    whole.weight[-1] += 1
    x, got = torch.ones(1, 8), []
    for part, pool in both:
        pool.load("a", {"lm_head.weight": whole.weight}, config={"lora_alpha": 2})
        with pool.use(["a"]):
            got.append(part(x))
    torch.testing.assert_close(torch.cat(got, 1), whole(x))


@torch.no_grad()
def test_dora_on_a_zero_row_of_one_shard_gives_nan():
    _, both = halves("column", "up", torch.float32)
    both[1][0].weight[-1] = 0
    weights = {"up.lora_A.weight": torch.ones(2, 8), "up.lora_B.weight": torch.zeros(8, 2)}
    weights["up.lora_magnitude_vector"] = torch.ones(8)
    for rank, (part, pool) in enumerate(both):
        pool.load("a", weights, config={"lora_alpha": 2, "use_dora": True})
        with pool.use(["a", None]):
            assert part(torch.ones(2, 8)).isnan().any(1).tolist() == [rank == 1, False]


class BiasOnFirstRank(nn.Linear):
    def forward(self, x):
        return nn.functional.linear(x, self.weight, self.bias)


@torch.no_grad()
def test_a_bias_that_only_the_first_rank_holds_is_replaced_once():
    x, bias, got, want = torch.ones(1, 4), torch.arange(8.0), 0, 0
    for held in (range(4), range(4, 8)):
        model = nn.Sequential(BiasOnFirstRank(4, 8, bias=held.start == 0))
        pool = sg.lora.attach(model, shards={"0": ("row", held, 8)})
        pool.load("a", {"0.bias": bias}, config={"lora_alpha": 2, "bias": "all"})
        with pool.use(["a"]):
            got += model(x)
        want += x @ model[0].weight.T
    torch.testing.assert_close(got, want + bias)
