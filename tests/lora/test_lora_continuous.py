"""`pool.generate_batch`, against PEFT or the merged model on one request at a time."""

import copy
import gc
import threading
from contextlib import ExitStack
from functools import partial

import pytest
import torch
from adapters import ATOL, VOCAB, Toy, build, load, logits, serving, tuned
from support import DEVICE, GPU
from transformers import (
    CompileConfig,
    ContinuousBatchingConfig,
    ContinuousBatchingManager,
    GenerationConfig,
)
from transformers.generation.continuous_batching import cache, offloading_manager, scheduler

import segment_gemm as sg
from segment_gemm.lora.pool import continuous

NEW, PAGE = 5, 4
MIX = {"a": 0.5, "b": -1.5}
ENTRIES = ["a", None, "b", {"a": 2.0}, "c", MIX, "a", {"b": -1.5, "a": 0.5}, {"a": 1.0, "c": 1.0}]
PAGE_SIZE = "page_size" if hasattr(ContinuousBatchingConfig, "page_size") else "block_size"


@pytest.fixture(autouse=True)
def no_collection(monkeypatch):
    """Transformers collects after every call, which takes longer than these calls do."""
    monkeypatch.setattr(gc, "collect", lambda *_: 0)


class Served:
    def __init__(self, slots=2, targets=None, modules=("q_proj", "k_proj", "v_proj", "up_proj")):
        self.base = build()
        self.adapters = {name: tuned(self.base, target_modules=list(modules)) for name in "abc"}
        self.model, self.pool = serving(self.base, self.adapters, slots=slots, targets=targets)
        self.steps, self.on_step = [], {}  # the tokens of each forward; what to do before some
        self.model.register_forward_pre_hook(self._step, with_kwargs=True, prepend=True)

    def _step(self, module, args, kwargs):
        if "cu_seq_lens_q" in kwargs:
            self.on_step.pop(len(self.steps), lambda: None)()
            self.steps.append(kwargs["input_ids"].shape[1])

    def run(self, inputs, names, generation=(), batching=(), **options):
        generation = {"max_new_tokens": NEW, "do_sample": False, **dict(generation)}
        sizes = {PAGE_SIZE: PAGE, "num_blocks": 128, "max_batch_tokens": 64}
        batching = {**sizes, "return_logprobs": True, **dict(batching)}
        self.steps.clear()
        return self.pool.generate_batch(
            inputs,
            names,
            generation_config=GenerationConfig(**generation),
            continuous_batching_config=ContinuousBatchingConfig(**batching),
            **options,
        )

    @torch.no_grad()
    def oracle(self, entry):
        if not isinstance(entry, dict):
            return self.adapters.get(entry, self.base)
        merged = copy.deepcopy(self.base)
        for name, strength in entry.items():
            for path, layer in self.adapters[name].base_model.model.named_modules():
                if hasattr(layer, "lora_A"):
                    merged.get_submodule(path).weight += strength * layer.get_delta_weight(
                        "default"
                    )
        return merged

    def check(self, results, inputs, names):
        """Every token's probability, so that sampled sequences can be checked as well."""
        requests = list(dict.fromkeys(key.partition("__")[0] for key in results))
        assert len(requests) == len(inputs)
        for key, result in results.items():
            at = requests.index(key.partition("__")[0])
            assert result.error is None and result.prompt_ids == inputs[at]
            ids = torch.tensor([inputs[at] + result.generated_tokens], device=DEVICE)
            assert len(result.generated_tokens) == len(result.logprobs) == NEW
            scores = logits(self.oracle(names[at]), ids)[0, -NEW - 1 : -1].log_softmax(-1)
            want = scores.gather(1, ids[0, -NEW:, None])[:, 0].cpu()
            torch.testing.assert_close(torch.tensor(result.logprobs), want, atol=ATOL, rtol=0)

    def serve(self, inputs, names, **options):
        results = self.run(inputs, names, **options)
        self.check(results, inputs, names)
        return results


@pytest.fixture
def served():
    return Served()


def prompts(count, shortest=3):
    return [torch.randint(3, VOCAB, (shortest + 3 * at % 14,)).tolist() for at in range(count)]


def calls(monkeypatch, kind, name):
    """What a method of Transformers returns, each time."""
    method, returned = getattr(kind, name), []

    def spy(*args, **kwargs):
        returned.append(method(*args, **kwargs))
        return returned[-1]

    spy.__wrapped__ = method
    monkeypatch.setattr(kind, name, spy)
    return returned


@pytest.mark.parametrize(
    ("slots", "batching"),
    [
        (1, {}),
        (2, {"max_batch_tokens": 7}),
        (2, {"max_batch_tokens": 7, "scheduler_type": "prefill_first"}),
        (8, {"max_queue_size": 2, "allow_block_sharing": False}),
    ],
)
def test_each_prompt_gets_its_entry(slots, batching):
    Served(slots).serve(prompts(len(ENTRIES)), ENTRIES, batching=batching)


def test_adapters_on_the_head():
    served = Served(targets=["linear", "head"], modules=("v_proj", "lm_head"))
    served.serve(prompts(len(ENTRIES)), ENTRIES, batching={"max_batch_tokens": 16}, warmup=False)


def test_base_requests_give_what_the_model_gives(served):
    inputs = prompts(3)
    options = {"max_new_tokens": NEW}
    options["continuous_batching_config"] = ContinuousBatchingConfig(
        num_blocks=8, max_batch_tokens=64
    )
    ours = served.pool.generate_batch(inputs, [None] * 3, **options)
    theirs = served.model.generate_batch(inputs, **options)
    assert list(ours) == list(theirs)
    assert all(ours[key].generated_tokens == theirs[key].generated_tokens for key in ours)
    assert served.pool.generate_batch([], []) == {}


def test_blocks_are_shared_within_an_entry_only(served, monkeypatch):
    matched = calls(monkeypatch, cache.PagedAttentionCache, "search_prefix_match")
    inputs = prompts(1, shortest=3 * PAGE + 1) * len(ENTRIES)
    served.serve(inputs, ENTRIES, batching={"max_requests_per_batch": 1})
    assert [length for length in matched if length] == [3 * PAGE] * 2  # "a" and MIX come twice


def test_equal_prompts_in_one_step_keep_their_own_blocks():
    Served(slots=8).serve(prompts(1, shortest=2 * PAGE) * len(ENTRIES), ENTRIES)


@pytest.mark.parametrize("host_gib", [0.0, 0.001])
def test_preempted_requests_keep_their_adapters(served, host_gib, monkeypatch):
    if not GPU:  # there is no pinned memory
        empty = torch.empty
        monkeypatch.setattr(torch, "empty", lambda *a, pin_memory=False, **k: empty(*a, **k))
    offloads = calls(monkeypatch, offloading_manager.OffloadingManager, "offload_requests")
    inputs = prompts(1, shortest=PAGE + 2) * len(ENTRIES)
    batching = {"num_blocks": 6, "safety_margin": 0.0, "cpu_offload_space": host_gib}
    served.serve(inputs, ENTRIES, batching=batching)
    assert any(offloads)


def test_several_return_sequences(served):
    generation = {"do_sample": True, "num_return_sequences": 3, "top_k": None}
    results = served.serve(prompts(5, shortest=6), ENTRIES[:5], generation=generation)
    assert len(results) == (15 if PAGE_SIZE == "page_size" else 5)  # 5.17 drops the further ones


def test_padded_steps(monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)  # it pads for a compiler
    served = Served(targets=["linear", "head"], modules=("v_proj", "lm_head"))
    batching = {"varlen_compile_config": CompileConfig(), "q_padding_interval_size": 16}
    served.serve(prompts(5), ENTRIES[:5], batching=batching | {"use_cuda_graph": False})
    assert all(size % 16 == 0 or size in (1, 2, 4, 5) for size in served.steps)


@pytest.mark.gpu
@pytest.mark.parametrize("graphs", [False, True])
@pytest.mark.parametrize("overlap", [False, True])
def test_cuda_graphs_and_async_batching(served, graphs, overlap):
    batching = {"use_cuda_graph": graphs, "use_async_batching": overlap, "max_batch_tokens": 16}
    served.serve(prompts(len(ENTRIES)), ENTRIES, batching=batching)


def test_pins_and_open_blocks_keep_their_slots():
    served = Served(slots=3)
    served.pool.pin("c")
    ids = torch.tensor(prompts(1), device=DEVICE)
    with served.pool.use(["b"], lengths=[ids.shape[1]]):
        served.serve(prompts(len(ENTRIES)), ENTRIES)
        got = logits(served.model, ids)
    torch.testing.assert_close(got, logits(served.adapters["b"], ids), atol=ATOL, rtol=0)


def test_no_free_slot_is_refused_unless_none_is_needed(served):
    served.pool.pin("a")
    with served.pool.use(["b"]):
        with pytest.raises(ValueError, match="all 2 slots are pinned or in use"):
            served.run(prompts(2), ["a", "c"])
        assert served.steps == []
        served.serve(prompts(3), ["a", None, {"b": 0.5}])


@pytest.mark.parametrize("released", [True, False])
def test_it_waits_a_while_for_a_slot_that_was_taken_meanwhile(released, monkeypatch):
    served = Served(slots=1)
    served.on_step[1] = lambda: served.pool.pin("a")
    inputs = [[9, 9], [3, 3]]  # Transformers starts with the greatest
    if released:
        served.on_step[NEW - 1] = threading.Timer(0.3, served.pool.unpin, ["a"]).start
        served.serve(inputs, ["a", "b"])
    else:
        monkeypatch.setattr(continuous, "SLOT_WAIT_S", 0.05)
        with pytest.raises(ValueError, match=r"for 0\.05 seconds, all 1 slots"):
            served.run(inputs, ["a", "b"])


def test_a_request_that_loses_its_slot_resumes(monkeypatch):
    served, added, kind = Served(slots=1), threading.Event(), ContinuousBatchingManager
    add, loop = kind.add_requests, kind._run_generation_loop
    # The steps below hold only if the first sees all the requests.
    monkeypatch.setattr(kind, "add_requests", lambda *a, **k: (add(*a, **k), added.set())[0])
    monkeypatch.setattr(
        kind, "_run_generation_loop", lambda *a, **k: added.wait() and loop(*a, **k)
    )

    def take_the_slot():
        served.pool.pin("c")
        threading.Timer(0.3, served.pool.unpin, ["c"]).start()

    # The base request's prompt takes all of steps 1 and 2, which "a" sits out.
    served.on_step[1] = take_the_slot
    batching = {"scheduler_type": "prefill_first", "max_batch_tokens": 4}
    batching["allow_block_sharing"] = False  # so that the requests start in their order
    served.serve([[9, 9], [3] * 10, [4, 4]], ["a", None, "b"], batching=batching)
    assert not served.on_step


def test_a_call_keeps_the_weights_that_it_began_with(served):
    new = {name: tuned(served.base) for name in "abc"}

    def replace():
        for name, adapter in new.items():
            with pytest.raises(ValueError, match="in use"):
                served.pool.unload(name)
            load(served.pool, name, adapter, replace=True)

    served.on_step[2] = replace
    served.serve(prompts(len(ENTRIES)), ENTRIES)
    assert not served.on_step
    served.adapters = new
    served.serve(prompts(len(ENTRIES)), ENTRIES)
    served.pool.unload("a")
    served.pool.detach()


def test_a_persistent_manager_shares_blocks_until_an_adapter_changes(served, monkeypatch):
    matched = calls(monkeypatch, cache.PagedAttentionCache, "search_prefix_match")
    inputs, names = prompts(1, shortest=2 * PAGE + 1) * 4, ["a", "c", MIX, None]

    def hits():
        matched.clear()
        served.serve(inputs, names, persistent_manager=True)
        return sum(map(bool, matched))

    assert [hits(), hits()] == [0, 4]
    served.adapters["a"] = tuned(served.base)
    load(served.pool, "a", served.adapters["a"], replace=True)
    assert hits() == 2

    manager = served.model._cached_continuous_batching_manager
    processor = manager.batch_processor
    parts = manager, *(getattr(processor, name) for name in vars(processor))
    held = [item for part in parts for item in getattr(part, "__dict__", {}).items()]
    assert [name for name, value in held if isinstance(value, partial)] == ["add_request"]
    plain = served.model.generate_batch(inputs[:1], persistent_manager=True)
    served.check(plain, inputs[:1], [None])

    with pytest.raises(ValueError, match=r"made with another \['do_sample'\]"):
        served.run(inputs, names, generation={"do_sample": True})
    with pytest.raises(ValueError, match=r"made with another \['max_batch_tokens'\]"):
        served.run(inputs, names, batching={"max_batch_tokens": 32})
    served.serve(inputs, names)
    served.serve(inputs, names, batching={"max_batch_tokens": 32})


def own_options():
    sizes = {PAGE_SIZE: PAGE, "num_blocks": 128, "max_batch_tokens": 64, "return_logprobs": True}
    return {
        "generation_config": GenerationConfig(max_new_tokens=NEW, do_sample=False),
        "continuous_batching_config": ContinuousBatchingConfig(**sizes),
    }


def test_the_models_own_generate_batch_shares_no_block_between_adapters(served):
    inputs = prompts(1, shortest=4 * PAGE + 1) * 2
    for name in (None, "a", "b", None):
        with served.pool.use([name]):
            results = served.model.generate_batch(inputs, **own_options(), persistent_manager=True)
        served.check(results, inputs, [name] * 2)
    with pytest.raises(ValueError, match=r"call pool\.generate_batch"), served.pool.use(["a", "b"]):
        served.model.generate_batch(inputs, **own_options())


def test_a_request_has_the_adapter_of_the_block_that_adds_it(served):
    inputs, names, results = prompts(1, shortest=2 * PAGE + 1) * 3, ["a", "b", None], {}
    running = served.model.continuous_batching_context_manager(**own_options())
    with served.pool.use(["a"]), running as manager:
        for name in names:
            with served.pool.use([name]):
                key = manager.add_request(inputs[0])
            results[key] = manager.get_result(key, timeout=120)
    served.check(results, inputs, names)


def test_a_manager_that_the_pool_does_not_drive_takes_no_adapter(served):
    manager = served.model.init_continuous_batching(**own_options())
    with pytest.raises(RuntimeError, match="would share keys and values"), served.pool.use(["a"]):
        manager.add_requests([[3, 4]])


@pytest.mark.parametrize("persistent", [False, True])
def test_an_error_in_the_background_reaches_the_caller(served, persistent):
    served.model.set_attn_implementation("eager")
    before, threads = set(vars(served.model)), threading.active_count()
    served.on_step[2] = lambda: 1 / 0
    with pytest.raises(ZeroDivisionError):
        served.run(prompts(5), ENTRIES[:5], persistent_manager=persistent)
    assert set(vars(served.model)) == before and threading.active_count() <= threads + 1  # tqdm's
    assert served.model.config._attn_implementation == "eager"
    served.serve(prompts(5), ENTRIES[:5], persistent_manager=persistent)


def test_an_interrupt_stops_the_thread(served, monkeypatch):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("transformers.ContinuousBatchingManager.get_result", interrupt)
        served.run(prompts(2), ["a", "b"], generation={"max_new_tokens": 200})
    assert len(served.steps) < 200
    served.serve(prompts(2), ["c", MIX])


def test_calls_from_two_threads_take_turns(served):
    inputs, results = prompts(4), {}
    other = threading.Thread(target=lambda: results.update(served.run(inputs, ENTRIES[4:8])))
    served.on_step[1] = other.start
    with ExitStack() as stack:
        stack.callback(other.join)
        served.serve(inputs, ENTRIES[:4])
    served.check(results, inputs, ENTRIES[4:8])


@pytest.mark.parametrize(
    ("inputs", "names", "options", "cause"),
    [
        ("text", ["a"], {}, "inputs is a str"),
        (["text"], ["a"], {}, r"inputs\[0\] is 'text'"),
        ([3, 4], ["a", "a"], {}, r"inputs\[0\] is 3"),
        ([[3], []], ["a", "a"], {}, r"the length of inputs\[1\] is 0"),
        ([[3, VOCAB]], ["a"], {}, rf"a token of inputs\[0\] is {VOCAB}"),
        ([[3], [4]], ["a"], {}, "names has 1 entries; it should have 2"),
        ([], ["a"], {}, "names has 1 entries; it should have 0"),
        ([[3]], "a", {}, "names is a str"),
        ([[3], [4]], ["a", "d"], {}, "no adapter 'd' is loaded"),
        ([[3]], ["a"], {"temperature": 0.5}, r"would ignore \['temperature'\]"),
        ([[3]], ["a"], {"max_new_tokens": 0}, "max_new_tokens is 0"),
        ([[3]], ["a"], {"generation_config": {}}, "should be Transformers' GenerationConfig"),
        ([[3]], ["a"], {"generation_config": GenerationConfig(num_beams=2)}, "num_beams=2"),
    ],
)
def test_bad_input_is_refused_before_anything_runs(served, inputs, names, options, cause):
    served.model.register_forward_pre_hook(lambda *_: pytest.fail("the model ran"))
    with pytest.raises((TypeError, ValueError), match=cause):
        served.pool.generate_batch(inputs, names, **options)
    served.pool.unload("a")


def test_a_model_without_generate_batch_is_refused():
    with pytest.raises(TypeError, match="Toy has no generate_batch"):
        sg.lora.attach(Toy()).generate_batch([[3]], [None])


def test_another_release_of_transformers_is_refused(served, monkeypatch):
    served.model.set_attn_implementation("eager")
    monkeypatch.setattr(scheduler.Scheduler, "_process_candidates", lambda self, requests: None)
    with pytest.raises(RuntimeError, match=r"this release.*_process_candidates\(candidates\)"):
        served.run([[3]], ["a"])
    assert served.steps == [] and served.model.config._attn_implementation == "eager"
