"""The pool under torch.compile: one whole graph serves every selection."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers as tf
from adapters import ATOL, Toy, build, fuse_on_cpu, load, logits, serving, tokens, tuned
from support import DEVICE, GPU, HALF, randn
from test_lora_pool import Rearranged
from test_lora_serving import assert_entries, merged, packed, setup  # noqa: F401
from torch._dynamo.testing import CompileCounterWithBackend

import segment_gemm as sg


@pytest.fixture
def counter():
    torch.compiler.reset()
    return CompileCounterWithBackend("inductor" if GPU else "aot_eager")


def count_of(counter, operator):
    return sum(operator in str(node.target) for node in counter.graphs[-1].graph.nodes)


def test_one_graph_serves_every_selection(setup, counter):  # noqa: F811
    (base, adapters, model, pool), ids = setup, tokens(2)
    compiled = torch.compile(model, fullgraph=True, backend=counter)
    assert_entries(logits(compiled, ids, use_cache=False), base, adapters, [None, None], ids)
    adapters["late"] = tuned(base, use_dora=True)
    load(pool, "late", adapters["late"])
    for entries in (["a", None], ["q", "q"], [{"b": -1}, {"a": 0.5, "q": 2}], [None, "late"]):
        with pool.use(entries):
            got = logits(compiled, ids, use_cache=False)
        assert_entries(got, base, adapters, entries, ids)
    with pytest.raises(ValueError, match="was given 3 names"), pool.use(["a", None, "b"]):
        logits(compiled, ids, use_cache=False)
    assert counter.frame_count == 1
    assert count_of(counter, "lora_plan") <= 2  # the layers share one, and the head has its own


def test_packed_batches_of_any_size_share_a_graph(counter):
    base = build(num_hidden_layers=1)
    adapters = {"a": tuned(base, target_modules=["q_proj", "lm_head"])}
    model, pool = serving(base, adapters, targets="all")
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=counter)
    for lengths in ([5, 2], [3, 8]):
        ids, inputs, requests = packed(lengths)
        last = torch.tensor(lengths, device=ids.device).cumsum(0) - 1
        stance = "fail_on_recompile" if counter.frame_count else "default"
        with pool.use(["a", None], lengths=lengths), torch.compiler.set_stance(stance):
            got = logits(compiled, ids, **inputs, logits_to_keep=last)
        want = [logits(*each)[0, -1] for each in zip((adapters["a"], base), requests, strict=True)]
        torch.testing.assert_close(got[0], torch.stack(want), atol=ATOL, rtol=0)


@pytest.mark.parametrize("how", ["forward", "layers", "broken", "grad", "inductor"])
def test_other_ways_to_compile(counter, how):
    breaks = (lambda x: (torch._dynamo.graph_break(), x)[1]) if how == "broken" else None
    base, ids = build() if how in ("forward", "layers") else Toy(breaks), tokens(2)
    adapters = {"a": tuned(base), "b": tuned(base, modules_to_save=["lm_head"])}
    model, pool = serving(base, adapters, targets="all")
    options = {"fullgraph": how != "broken", "backend": how if how == "inductor" else counter}
    if how == "forward":
        model.forward = torch.compile(model.forward, **options)
    else:
        for part in model.model.layers if how == "layers" else [model]:
            part.compile(**options)
    for names in (["a", None], ["b", "a"], [None, None]):
        with pool.use(names):
            got = model(ids).detach() if how == "grad" else logits(model, ids)
        assert_entries(got, base, adapters, names, ids)
    assert not pool._attachment.batch.in_use() and pool._attachment.batch.traced is None
    assert how != "grad" or count_of(counter, "lora_plan") == 2


def test_threads_share_a_graph_and_not_a_selection(counter):
    base, ids, both_open = Toy(), tokens(2), threading.Barrier(2)
    adapters = {name: tuned(base) for name in "ab"}
    model, pool = serving(base, adapters)
    compiled = torch.compile(model, fullgraph=True, backend=counter)
    logits(compiled, ids)

    def serve(name):
        with pool.use([name, None]):
            both_open.wait(60)
            return [logits(compiled, ids) for _ in range(20)]

    with ThreadPoolExecutor(2) as threads:
        results = list(threads.map(serve, "ab"))
    for name, outputs in zip("ab", results, strict=True):
        assert all(torch.equal(each, outputs[0]) for each in outputs)
        assert_entries(outputs[0], base, adapters, [name, None], ids)


def test_fused_layers(monkeypatch, counter):
    fuse_on_cpu(monkeypatch)
    oracle, ids = tuned(base := Toy()), tokens(2)
    model, pool = serving(base.to(HALF), {"a": oracle})
    compiled = torch.compile(model, fullgraph=True, backend=counter)
    for names in ([None, None], [{"a": 2}, None]):
        with pool.use(names):
            got, want = logits(compiled, ids), logits(model, ids)
        assert (got - want).norm() < 0.02 * want.norm()
    assert (got[0] - logits(base, ids)[0]).norm() > 0.1 * want[0].norm()
    assert count_of(counter, "pool_linear") == 3 or GPU


class Doubled(torch.nn.Module):
    def forward(self, weight):
        return 2 * weight


@pytest.mark.parametrize("change", ["weight", "bias", "parametrization", "copy"])
def test_fused_layers_of_one_kind_keep_their_own_weights(monkeypatch, counter, change):
    fuse_on_cpu(monkeypatch)
    base = torch.nn.Sequential(*(torch.nn.Linear(32, 32) for _ in range(3))).to(DEVICE)
    oracle, x = tuned(base, target_modules=["1", "2"]), randn(2, 5, 32)
    model, pool = serving(base.to(HALF), {"a": oracle})

    @torch.no_grad()
    def compiled_and_eager(model):
        with pool.use(["a", None]):
            return torch.compile(model, backend=counter)(x), model(x)

    before, _ = compiled_and_eager(model)
    if change == "copy":
        model = copy.deepcopy(model)
    elif change == "parametrization":
        torch.nn.utils.parametrize.register_parametrization(model[2], "weight", Doubled())
    else:
        setattr(model[2], change, torch.nn.Parameter(-3 * getattr(model[2], change).data))
    got, want = compiled_and_eager(model)
    assert (got - want).norm() < 0.02 * want.norm() < (got - before).norm()


def test_a_copy_and_a_new_pool_do_not_run_the_old_adapters(counter):
    base, ids = Toy(), tokens(2)
    first, second = tuned(base), tuned(base)
    model, pool = serving(base, {"a": first}, fuse=False)
    compiled = torch.compile(model, fullgraph=True, backend=counter)
    with pool.use(["a", None]):
        assert_entries(logits(compiled, ids), base, {"a": first}, ["a", None], ids)
        twin = torch.compile(copy.deepcopy(model), fullgraph=True, backend=counter)
        assert_entries(logits(twin, ids), base, {}, [None, None], ids)
    pool.detach()
    load(again := sg.lora.attach(model, max_rank=4, fuse=False), "a", second)
    with again.use(["a", None]):
        assert_entries(logits(compiled, ids), base, {"a": second}, ["a", None], ids)


@torch.no_grad()
def test_tokens_that_cannot_be_matched_raise_when_the_graph_runs(counter):
    oracle = tuned(base := Rearranged(lambda x: x.transpose(0, 1)), target_modules=["q_proj"])
    model, pool = serving(base, {"a": oracle})
    compiled, x = torch.compile(model, fullgraph=True, backend=counter), base.q_proj.weight[:4]
    with pool.use(["a", "a"]):
        x = x.reshape(2, 2, 32)
        torch.testing.assert_close(compiled(x), oracle(x), atol=ATOL, rtol=0)
    with pytest.raises(ValueError, match="sequence-first"), pool.use(["a", None]):
        compiled(x)


@torch.no_grad()
def test_generate_with_a_static_cache(counter):
    base, ids = build(num_hidden_layers=1), tokens(2)
    adapters = {"a": tuned(base, lora_alpha=100)}
    model, pool = serving(base, adapters)

    def backend(*args):  # `generate` copies its configuration, and would copy a counter
        return counter(*args)

    # On a GPU this is the default, with its CUDA graphs.
    config = tf.CompileConfig(fullgraph=True, **{} if GPU else {"backend": backend, "mode": None})
    config._compile_all_devices = True
    options = {"max_new_tokens": 5, "output_logits": True, "return_dict_in_generate": True}
    options |= {"input_ids": ids, "prefix_allowed_tokens_fn": lambda *_: [5]}
    for entries in (["a", None], [{"a": -1}, "a"]):
        with pool.use(entries):
            got = model.generate(**options, cache_implementation="static", compile_config=config)
        for row, entry in enumerate(entries):
            want = merged(base, adapters, entry).generate(**options).logits[-1][row]
            torch.testing.assert_close(got.logits[-1][row], want, atol=5 * ATOL, rtol=0)
    assert counter.frame_count == (not GPU)
