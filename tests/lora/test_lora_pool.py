"""The pool: slots, selections, generation and captured graphs."""

import copy
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context

import pytest
import torch
from adapters import (
    ATOL,
    Toy,
    assert_served,
    build,
    fuse_on_cpu,
    load,
    logits,
    serving,
    state,
    tokens,
    tuned,
)
from support import DEVICE, FACTS, GPU, HALF, captured
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

import segment_gemm as sg
from segment_gemm.lora.pool.layers import linear as layers
from segment_gemm.lora.pool.selection import batch, forward, replays
from segment_gemm.runtime import ops

ALL = {"target_modules": "all-linear"}
QKV = {"target_modules": ["q_proj", "k_proj", "v_proj"]}


@pytest.fixture
def toy():
    base = Toy()
    return base, {name: tuned(base, **QKV, r=2 + i) for i, name in enumerate("abc")}


def assert_selected(model, base, adapters, names):
    ids = tokens(len(names))
    assert_served(logits(model, ids), base, [adapters.get(name) for name in names], ids)


def places(pool):
    """Each adapter's slot column, as printed."""
    rows = [line.split() for line in repr(pool).splitlines()[4:]]
    return {row[0].strip("'"): row[1].rstrip(",") for row in rows}


def counted(monkeypatch, module, name):
    calls, call = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *a, **k: (calls.append(name), call(*a, **k))[1])
    return calls


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {}),
        ("opt", {"num_beams": 3, "num_return_sequences": 2}),
        ("gpt2", {"do_sample": True, "top_k": 1, "num_return_sequences": 2}),
        ("t5", {"num_beams": 2}),
        ("bart", {"num_beams": 3}),
    ],
)
def test_generate_equals_each_adapter_alone(family, options):
    base = build(family, tie_word_embeddings=False)
    adapters = {"a": tuned(base, **ALL, lora_alpha=40), "b": tuned(base, **ALL, r=7, lora_alpha=70)}
    model, pool = serving(base, adapters)
    names, ids = ["b", None, "a"], tokens(3)
    options = {"input_ids": ids, "attention_mask": ids > 0, "max_new_tokens": 4, **options}
    with pool.use(names):
        got = model.generate(**options).unflatten(0, (3, -1))
    alone = [adapters.get(name, base).generate(**options).view_as(got) for name in names]
    assert not torch.equal(alone[0], alone[1])
    assert got.tolist() == [alone[row][row].tolist() for row in range(3)]


def test_an_adapter_on_q_and_v_leaves_k_bit_equal():
    sizes = {"hidden_size": 576, "num_attention_heads": 9, "num_key_value_heads": 3, "head_dim": 64}
    base = build(**sizes, num_hidden_layers=1, initializer_range=0.02)
    model, pool = serving(base, {"qv": (oracle := tuned(base))})
    keys = []
    for each in (model, base):
        k_proj = each.model.layers[0].self_attn.k_proj
        k_proj.register_forward_hook(lambda module, args, output: keys.append(output))
    with pool.use(["qv", None]):
        assert_selected(model, base, {"qv": oracle}, ["qv", None])
    assert torch.equal(*keys)


def test_a_reused_slot_keeps_nothing_of_its_last_adapter():
    base, ids = build(), tokens(2)
    large = tuned(base, **ALL, r=64, use_dora=True, modules_to_save=["lm_head"])
    small = tuned(base, r=8, target_modules=["q_proj"])
    options = {"slots": 1, "max_rank": 64, "targets": "all"}
    model, pool = serving(base, {"large": large, "small": small}, **options)
    fresh, fresh_pool = serving(base, {"small": small}, **options)
    with pool.use(["large", None]):
        assert_selected(model, base, {"large": large}, ["large", None])
    with pool.use(["small", None]), fresh_pool.use(["small", None]):
        assert torch.equal(logits(model, ids), logits(fresh, ids))


def test_the_least_recently_used_adapter_leaves_unless_pinned(toy):
    base, adapters = toy
    model, pool = serving(base, adapters, slots=2)
    assert places(pool) == {"a": "0", "b": "1", "c": "host"}
    for name in "ac":
        with pool.use([name]):
            assert_selected(model, base, adapters, [name])
    assert places(pool) == {"a": "0", "b": "host", "c": "1"}
    pool.pin("a")
    for name in "cbc":
        with pool.use([name]):
            assert_selected(model, base, adapters, [name])
    assert places(pool) == {"a": "0", "b": "host", "c": "1"}
    with pytest.raises(ValueError, match="1 more are pinned"), pool.use(["b", "c"]):
        pass
    pool.unpin("a")
    with pool.use(["b", "c"]):
        assert_selected(model, base, adapters, ["b", "c"])
        with pytest.raises(ValueError, match="pinned or in use"):
            load(pool, "d", adapters["a"], pin=True)
    assert places(pool) == {"a": "host", "b": "0", "c": "1"}


@pytest.mark.parametrize(
    ("names", "error", "message"),
    [
        (["a", "bb"], ValueError, r"no adapter 'bb' is loaded; the nearest names are \['b'"),
        (["a", "b", "c"], ValueError, "3 adapters need a slot .* slots=3"),
        ([], ValueError, "number of names is 0"),
        ([None] * (2**16 + 1), ValueError, "from 1 to 65536"),
        ("ab", TypeError, "one name per row"),
        ([0], TypeError, "should be a string"),
        (["a", None, "a"], ValueError, "4 rows, but pool.use was given 3 names"),
    ],
)
def test_a_bad_selection_raises_and_the_pool_still_works(toy, names, error, message):
    base, adapters = toy
    model, pool = serving(base, adapters, slots=2)
    with pytest.raises(error, match=message), pool.use(names):
        logits(model, tokens(4))
    assert places(pool) == {"a": "0", "b": "1", "c": "host"}
    assert_selected(model, base, adapters, [None])
    with pool.use(["c", "a"]):
        assert_selected(model, base, adapters, ["c", "a"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"slots": 0}, "slots is 0"),
        ({"max_rank": 513}, "from 1 to 512"),
        ({"targets": ["q_prj"]}, "'q_prj', which names no .*'q_proj'"),
        ({"targets": []}, "no layer"),
    ],
)
def test_a_bad_attach_leaves_the_model_free(options, message):
    with pytest.raises(ValueError, match=message):
        sg.lora.attach(model := Toy(), **options)
    assert "3 layers" in repr(sg.lora.attach(model))


def test_nested_selections_threads_and_unloading(toy):
    base, adapters = toy
    model, pool = serving(base, adapters)
    with pool.use(["a", None]), ThreadPoolExecutor(1) as thread:
        with pool.use(["c", "b", None]):
            assert_selected(model, base, adapters, ["c", "b", None])
            with pytest.raises(ValueError, match="'a' is in use"):
                pool.unload("a")
        pool.unload("b")
        thread.submit(
            copy_context().run, assert_selected, model, base, adapters, ["a", None]
        ).result()
    with pytest.raises(ValueError, match="already loaded"):
        load(pool, "a", adapters["b"])
    assert places(pool) == {"a": "0", "c": "2"}


def test_an_exception_in_the_model_leaves_nothing_behind(toy):
    base, adapters = toy
    model, pool = serving(base, adapters)
    seen = []

    def interrupt(x):
        seen.append(weakref.ref(x))
        raise KeyboardInterrupt

    model.between = interrupt
    with pytest.raises(KeyboardInterrupt), pool.use(["a", "b"]):
        logits(model, tokens(2))
    gc.collect()
    assert seen[0]() is None
    model.between = base.between
    assert_selected(model, base, adapters, [None, None])
    with pool.use(["b", "a"]):
        assert_selected(model, base, adapters, ["b", "a"])


def test_detach_restores_the_model(toy):
    base, adapters = toy
    model, pool = serving(base, adapters, targets="all")
    assert repr(model) == repr(base) and model.state_dict().keys() == base.state_dict().keys()
    with pytest.raises(ValueError, match="already has a pool"):
        sg.lora.attach(model)
    with pytest.raises(ValueError, match="is a PEFT layer"):
        sg.lora.attach(adapters["a"])
    pool.detach()
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in model.modules())
    with pytest.raises(ValueError, match="detached"), pool.use(["a"]):
        pass
    load(again := sg.lora.attach(model), "b", adapters["b"])
    with again.use(["b"]):
        assert_selected(model, base, adapters, ["b"])


def test_printing_keeps_names_as_text(toy):
    base, adapters = toy
    _, pool = serving(base, {"007": adapters["a"], "1e3\n": adapters["b"]}, slots=1)
    lines = repr(pool).splitlines()
    assert lines[0].startswith(f"LoRA pool on {DEVICE}: 1 slots of rank 16, 1 taken, 12.8 KiB")
    assert lines[1] == "3 layers: 1 x q_proj, 1 x k_proj, 1 x v_proj"
    assert places(pool) == {"007": "0", r"1e3\n": "host"}


def test_one_plan_for_a_forward_and_one_shrink_for_an_input(monkeypatch):
    base = build()
    model, pool = serving(
        base, {"all": tuned(base, **ALL), "q": tuned(base, target_modules=".*q_proj")}
    )
    plans = counted(monkeypatch, forward, "plan_with_strengths")
    shared, alone = (counted(monkeypatch, layers, name) for name in ("shrink_split", "add_delta"))
    for names, counts in ((["all", None], (1, 4, 4)), (["q"], (2, 4, 6)), ([None], (2, 4, 6))):
        with pool.use(names), torch.inference_mode():
            model(tokens(2))
        assert (len(plans), len(shared), len(alone)) == counts


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("between", [lambda x: x.mul_(2), lambda x: x * 2])
def test_a_shrink_is_not_shared_once_the_input_changes(between, mode):
    adapters = {"a": tuned(base := Toy(between), **QKV)}
    model, pool = serving(base, adapters)
    with pool.use(["a", None]), mode():
        assert_selected(model, base, adapters, ["a", None])


class Rearranged(nn.Module):
    def __init__(self, rearrange):
        super().__init__()
        self.q_proj, self.rearrange = nn.Linear(32, 32, device=DEVICE), rearrange

    def forward(self, x):
        return self.q_proj(self.rearrange(x))


@pytest.mark.parametrize(
    ("rearrange", "length", "message"),
    [
        (lambda x: x.transpose(0, 1), 2, "sequence-first"),
        (lambda x: x.transpose(0, 1).contiguous(), 4, "second axis"),
        (lambda x: x.flatten(0, 1)[:4], 3, "loop over experts"),
        (lambda x: x[:1], 4, "no multiple"),
    ],
)
@torch.no_grad()
def test_tokens_that_cannot_be_matched_to_rows_need_one_adapter(rearrange, length, message):
    oracle = tuned(base := Rearranged(rearrange), target_modules=["q_proj"])
    model, pool = serving(base, {"a": oracle})
    x = torch.randn(2, length, 32, device=DEVICE)
    with pytest.raises(ValueError, match=f"q_proj got .*{message}"), pool.use(["a", None]):
        model(x)
    with pool.use(["a", "a"]):
        torch.testing.assert_close(model(x), oracle(x), atol=ATOL, rtol=0)


@pytest.mark.parametrize("autocast", [False, True])
def test_half_precision(autocast):
    base, ids = Toy(), tokens(2)
    oracle = tuned(base, target_modules=["embed", "q_proj", "v_proj"], modules_to_save=["lm_head"])
    want = logits(oracle, ids)
    model, pool = serving(
        base if autocast else base.to(HALF), {"a": oracle}, targets="all", fuse=False
    )
    with pool.use(["a", None]), torch.autocast(DEVICE.type, HALF, enabled=autocast):
        got, plain = logits(model, ids), logits(base, ids)
    assert got.dtype == HALF and torch.equal(got[1], plain[1])
    assert (got[0] - want[0]).norm() < 0.03 * want[0].norm() < (plain[0] - want[0]).norm()


@pytest.mark.skipif(GPU and FACTS.capability != 90, reason="needs the sm90 path")
@pytest.mark.parametrize("dora", [False, True])
@pytest.mark.parametrize("length", [3, 2048 if GPU else 128])
def test_plain_linear_layers_are_fused_at_any_length(monkeypatch, dora, length):
    fuse_on_cpu(monkeypatch)
    sizes = (
        {"hidden_size": 512, "intermediate_size": 4096, "initializer_range": 0.01} if GPU else {}
    )
    base, ids = build(**sizes, num_hidden_layers=1), tokens(2, length)
    oracle, calls = (
        tuned(base, **ALL, r=8, use_dora=dora),
        counted(monkeypatch, layers.Linear, "fused_call"),
    )
    want = [logits(each, ids)[row] for row, each in enumerate((oracle, base))]
    model, pool = serving(base.to(HALF), {"a": oracle})
    with pool.use(["a", None]):
        got = logits(model, ids)
    assert len(calls) == 7
    change = (logits(model, ids)[0] - want[0]).norm()
    assert max((got[row] - want[row]).norm() for row in range(2)) < 0.2 * change
    pool.detach()
    assert not any("forward" in vars(module) for module in model.modules())


@pytest.mark.kernels
@pytest.mark.skipif(GPU and FACTS.capability != 90, reason="needs the sm90 path")
def test_a_repeated_step_follows_its_adapters_its_input_and_its_weights(monkeypatch):
    fuse_on_cpu(monkeypatch)
    made, fused_call = [], layers.Linear.fused_call

    def on_kernels(*args):
        made.append(None)
        return *fused_call(*args)[:-1], "sm90"

    monkeypatch.setattr(layers.Linear, "fused_call", on_kernels)
    base = nn.Sequential(nn.Linear(32, 48)).to(DEVICE)
    options = {"target_modules": ["0"]}
    oracles = {"a": tuned(base, **options), "b": tuned(base, **options)}
    oracles["dora"] = tuned(base, **options, use_dora=True)
    model, pool = serving(copy.deepcopy(base).to(HALF), oracles)

    @torch.no_grad()
    def repeats(names, length=2):
        x, before = torch.randn(len(names), length, 32, device=DEVICE).to(HALF), len(made)
        with pool.use(names):
            got = model(x)
        for row, name in enumerate(names):
            want = oracles.get(name, base)(x[row].float())
            assert ((got[row] - want).norm(dim=1) < 0.02 * want.norm(dim=1)).all()
        return len(made) == before

    assert [repeats(["a", None]), repeats([None, "b"]), repeats(["b", "a"])] == [False, True, True]
    assert [repeats(["dora", "a"]), repeats(["b", "dora"]), repeats(["a", "b"])] == [0, 1, 0]
    assert not repeats(["a", "b"], length=3) and not repeats(["a", "b", "a"])
    model[0].weight.data = model[0].weight.data.clone()
    assert repeats(["b", "b", None])
    model[0].weight.data = model[0].weight.data.T.contiguous().T
    assert not repeats(["b", "b", None])
    model[0].weight.data = torch.empty(1 + 48 * 32, dtype=HALF, device=DEVICE)[1:].view(32, 48).T
    model[0].weight.data.copy_(base[0].weight)
    assert not repeats(["b", "b", None])  # it is no longer aligned
    copy.deepcopy(model)


def test_forward_works_with_autograd_on_and_under_compile(toy):
    base, adapters = toy
    model, pool = serving(base, adapters)
    compiled = torch.compile(model, backend="eager")
    for names in ([None, None], ["a", None], ["c", "b"]):
        with pool.use(names):
            got = model(ids := tokens(2))
            assert_served(got.detach(), base, [adapters.get(name) for name in names], ids)
            assert_selected(compiled, base, adapters, names)


class TracedGraph:
    """Stands in for a CUDA graph on the CPU."""

    def capture_begin(self):
        pass

    def replay(self):
        self.output = self.operators()


def recorded(call, monkeypatch):
    """A function that repeats the operators of `call`: a CUDA graph, or a trace on the CPU."""
    if GPU:
        graph, output = captured(call)
        return lambda: (graph.replay(), output.clone())[1]
    with monkeypatch.context() as patch:
        patch.setattr(batch.Batch, "capturing", lambda self: True)
        replays.watch_graphs(TracedGraph)
        (graph := TracedGraph()).capture_begin()
        graph.operators = make_fx(call)()
    return lambda: (graph.replay(), graph.output)[1]


@pytest.mark.parametrize("inside_use", [False, True])
@pytest.mark.parametrize("family", ["toy", "llama"])
def test_a_graph_captured_with_no_adapter_sees_later_ones(family, inside_use, monkeypatch):
    base, ids, inputs = Toy() if family == "toy" else build(), tokens(4), {}
    if family == "llama":
        mask = torch.ones(4, 1, 5, 5, dtype=torch.bool, device=DEVICE).tril()
        inputs = {"attention_mask": mask, "use_cache": False}
    model, pool = serving(base, {}, slots=2, targets="all")
    if inside_use:
        with pool.use([None] * 4):
            replay = recorded(lambda: logits(model, ids, **inputs), monkeypatch)
    else:
        replay = recorded(lambda: logits(model, ids, **inputs), monkeypatch)
    adapters = {
        "dora": tuned(base, use_dora=True),
        "head": tuned(base, modules_to_save=["lm_head"]),
        "embed": tuned(base, target_modules=r".*(embed|embed_tokens|k_proj)"),
    }
    for name, adapter in adapters.items():
        load(pool, name, adapter)
    for names, rows in [
        (["dora", None, "head", "dora"], ["dora", None, "head", "dora"]),
        (["embed", "head"], ["embed", "head", None, None]),
        (["dora"], ["dora"] * 4),
        ([None, "embed", "dora"], [None, "embed", "dora", None]),
    ]:
        with pool.use(names):
            got = replay()
        with pool.use(rows):
            torch.testing.assert_close(got, logits(model, ids, **inputs), atol=ATOL, rtol=0)
        for row, name in enumerate(rows):
            want = logits(adapters.get(name, base), ids, **inputs)
            torch.testing.assert_close(got[row], want[row], atol=ATOL, rtol=0)
    torch.testing.assert_close(replay(), logits(base, ids, **inputs), atol=ATOL, rtol=0)


@pytest.mark.gpu
def test_use_cannot_be_captured(toy):
    _, pool = serving(*toy)
    counter = torch.zeros(1, device=DEVICE)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        counter += 1
        with pytest.raises(ValueError, match="cannot be captured"), pool.use(["a"]):
            pass


@pytest.mark.gpu
def test_swapping_adapters_and_running_make_no_sync(toy):
    base, adapters = toy
    model, pool = serving(base, adapters, slots=2)
    ids = tokens(2)
    with pool.use(["a", "b"]):
        logits(model, ids)
    torch.cuda.set_sync_debug_mode("error")
    try:
        with pool.use(["c", "a"]):
            got = logits(model, ids)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_served(got, base, [adapters["c"], adapters["a"]], ids)


def footprint():
    gc.collect()
    tensors = sum(issubclass(type(each), torch.Tensor) for each in gc.get_objects())
    return tensors, torch.cuda.memory_allocated() if GPU else 0


def test_memory_is_flat_over_10_000_loads_and_evictions():
    oracle = tuned(base := Toy(), target_modules=["q_proj"])
    model, pool = serving(base, {"0": oracle}, slots=1)
    weights = {key: value.cpu() for key, value in state(oracle).items()}

    def churn(start, stop):
        for i in range(start, stop):
            pool.load(str(i + 1), weights, config={"lora_alpha": 12})
            with pool.use([str(i + 1)]):
                pool.unload(str(i))

    churn(0, 10)
    before = footprint()
    churn(10, 10_010)
    assert all(now <= then for now, then in zip(footprint(), before, strict=True))
    with pool.use(["10010"]):
        assert_selected(model, base, {"it": oracle}, ["it"])


@pytest.mark.gpu
def test_warmup_compiles_all_that_the_pool_launches(monkeypatch):
    base = Toy().to(HALF)
    model, pool = serving(base, {"a": tuned(Toy(), **QKV, use_dora=True)})
    monkeypatch.setattr(sg.runtime.compiler, "compiled", {})
    ops.programs.clear()
    options = {"ranks": True, "scales": True, "affine": True, "linear": True, "bias": True}
    for slices in (1, 3):
        sg.lora.warmup(32, [32] * slices, 16, HALF, num_slots=4, **options)
    before = len(sg.runtime.compiler.compiled)
    for length in (1, 20, 50, 700):
        with pool.use(["a", None]):
            logits(model, tokens(2, length))
    assert len(sg.runtime.compiler.compiled) == before
