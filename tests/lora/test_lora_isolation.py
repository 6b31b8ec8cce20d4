"""Rows, copies, traces and interrupts that could give a request another's adapter."""

import contextlib
import copy
import io
import itertools
import pickle
import sys
from pathlib import Path

import pytest
import torch
from adapters import ATOL, Toy, assert_served, build, load, logits, serving, tokens, tuned
from support import DEVICE, HALF
from test_lora_overlap import CONFIG, Tenants
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

import segment_gemm as sg


class Around(nn.Sequential):
    before = after = staticmethod(lambda x: x)

    def forward(self, x):
        return self.after(self[0](self.before(x)))


def test_rows_that_are_repeated_outside_generate_are_refused():
    tenants = Tenants(Around(nn.Linear(32, 32)))
    both = tenants.x.repeat(2, 1, 1)
    with tenants.pool.use(["a", "b"]):
        for run in (tenants.model, tenants.model[0]):
            with pytest.raises(ValueError, match="the batch has 4"):
                run(torch.cat([both, both]))
        tenants.model.before = lambda x: torch.cat([x, x])
        with pytest.raises(ValueError, match="repeated in any order"):
            tenants.model(both)
    with tenants.pool.use(["a"]):
        assert [tenants.whose(row[None]) for row in tenants.model(both)] == ["a"] * 4


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}])
def test_generate_needs_a_name_for_each_prompt(options):
    model, pool = serving(base := build(), {"a": tuned(base)})
    with pytest.raises(ValueError, match="was given 2 names"), pool.use(["a", None]):
        model.generate(tokens(4), max_new_tokens=1, **options)


def test_images_that_are_encoded_apart_from_their_text_are_refused():
    base = build("llava")
    model, pool = serving(base, {"a": tuned(base, target_modules=["fc1"])})
    with pytest.raises(ValueError, match="equal amounts of images"), pool.use(["a", None]):
        model.get_image_features(torch.randn(2, 3, 8, 8, device=DEVICE))


@pytest.mark.parametrize("compiled", [False, True])
def test_a_model_that_has_run_sequence_first_is_refused_a_square_batch(compiled):
    model = Around(nn.Linear(32, 32))
    model.before = model.after = lambda x: x.transpose(0, 1).contiguous()
    tenants = Tenants(model)
    run = torch.compile(model, backend="eager") if compiled else model
    with pytest.raises(ValueError, match="square batch"), tenants.pool.use([*"abca"]):
        run(tenants.x.repeat(4, 1, 1))


@pytest.mark.parametrize("change", ["head", "embedding", "layer", "block"])
def test_a_layer_that_was_replaced_after_attach_refuses_only_its_own_adapters(change):
    base, ids = build(), tokens(2)
    on = {"head": "lm_head", "embedding": "embed_tokens"}.get(change, "up_proj")
    adapters = {"on it": tuned(base, target_modules=[on]), "elsewhere": tuned(base)}
    model, pool = serving(base, adapters, targets="all")
    block = model.model.layers[1]
    if change == "embedding":
        model.resize_token_embeddings(72, mean_resizing=False)
    else:
        places = {"head": (model, "lm_head"), "layer": (block.mlp, "up_proj")}
        parent, name = places.get(change, (block, "mlp"))
        setattr(parent, name, copy.deepcopy(getattr(parent, name)))
    with pytest.raises(ValueError, match="after attach"), pool.use(["on it", None]):
        logits(model, ids)
    with pool.use(["elsewhere"]):
        want = logits(adapters["elsewhere"], ids)
        torch.testing.assert_close(logits(model, ids)[..., :64], want, atol=ATOL, rtol=0)


def test_a_layer_may_be_wrapped_after_attach():
    tenants = Tenants()
    tenants.model[0] = nn.Sequential(tenants.model[0])
    with tenants.pool.use(["a"]):
        assert tenants.step() == "a"


def saved_and_loaded(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("dtype", [torch.float32, HALF])
@pytest.mark.parametrize("make_copy", [copy.deepcopy, saved_and_loaded])
def test_a_copy_is_the_plain_model_and_takes_a_pool(make_copy, dtype):
    base, ids = build(), tokens(2)
    oracle = tuned(base)
    model, pool = serving(base.to(dtype), {"a": oracle}, targets="all")
    with pool.use(["a", None]):
        want, twin = logits(model, ids), make_copy(model)
        assert torch.equal(logits(twin, ids), logits(base, ids))
    for whole in (model, model.model.layers[0], model.lm_head):
        assert b"segment_gemm" not in pickle.dumps(whole)
    load(other := sg.lora.attach(twin, slots=4, max_rank=16, targets="all"), "a", oracle)
    with other.use(["a", None]), pool.use(["a", None]):
        assert torch.equal(logits(twin, ids), want) and torch.equal(logits(model, ids), want)


def test_a_copy_keeps_the_users_hooks_and_parametrisations():
    model = nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Linear(32, 32))).to(DEVICE)
    model[0].register_forward_hook(lambda module, args, y: 2 * y)
    want = model(x := torch.randn(2, 32, device=DEVICE))
    sg.lora.attach(model)
    sg.lora.attach(twin := copy.deepcopy(model)).detach()
    assert torch.equal(twin(x), want)


def test_a_copy_through_a_later_wrapper_is_refused():
    tenants = Tenants()
    tenants.model._old_forward = tenants.model.forward
    with pytest.raises(TypeError, match="detach the pool first"):
        copy.deepcopy(tenants.model)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "trace",
    [
        lambda model, x: make_fx(model)(x),
        lambda model, x: torch.jit.trace(model, x, check_trace=False),
        lambda model, x: torch.export.export(model, (x,), strict=False).module(),
    ],
)
def test_a_trace_under_a_block_is_refused(trace):
    tenants = Tenants()
    with pytest.raises(RuntimeError, match="a trace of a model"), tenants.pool.use(["a"]):
        trace(tenants.model, tenants.x)
    assert tenants.whose(trace(tenants.model, tenants.x)(tenants.x)) is None


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("forward,backward", [("a", None), ("a", "b"), (None, "b")])
def test_a_checkpointed_backward_with_adapters_is_refused(forward, backward, reentrant):
    with torch.no_grad():
        tenants = Tenants(nn.Sequential(nn.Linear(32, 32), nn.Tanh()))
    x = tenants.x.requires_grad_()
    checkpoint(tenants.model, x, use_reentrant=reentrant).sum().backward()  # the base model's
    with tenants.pool.use([forward]):
        y = checkpoint(tenants.model, x, use_reentrant=reentrant)
    with pytest.raises(RuntimeError, match=r"checkpointed|no pool\.use block"):
        with tenants.pool.use([backward]):
            y.sum().backward()


def interrupted(action, nth):
    """Runs `action` with Ctrl-C at the pool's nth line. False if it has fewer."""
    folder, lines = str(Path(sg.lora.pool.__file__).parent), itertools.count(1)

    def trace(frame, kind, _):
        if not frame.f_code.co_filename.startswith(folder) or frame.f_code.co_name[0] == "<":
            return None
        if kind == "line" and next(lines) == nth:
            raise KeyboardInterrupt
        return trace

    sys.settrace(trace)
    try:
        action()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(None)
    return False


@pytest.mark.parametrize("action", ["pin", "use", "replace", "unload"])
@torch.no_grad()
def test_an_interrupt_at_any_line_gives_nobody_anothers_adapter(action):
    def run():
        if action == "use":
            with pool.use(["a"]):
                pass
        elif action == "replace":
            pool.load("b", tenants.tensors["b"], config=CONFIG, replace=True, pin=True)
        else:
            getattr(pool, action)("a" if action == "pin" else "b")

    step = 7 if action == "replace" else 1  # most of a load reads the adapter
    for nth in itertools.count(1, step):
        pool = (tenants := Tenants(slots=2)).pool  # "b" and "c" have the slots
        was_interrupted = interrupted(run, nth)
        assert tenants.step() is None
        for name in "abc":
            with pool.use([name]) if name in pool else contextlib.nullcontext():
                assert tenants.step() == (name if name in pool else None)
        if not was_interrupted:
            assert nth > 10
            break


def test_dora_adapters_on_one_weight_all_follow_it():
    base, ids = Toy(), tokens(2)
    adapters = {name: tuned(base, use_dora=True) for name in "ab"}
    model, pool = serving(base, adapters)
    for layer in (model.q_proj, base.q_proj, *(a.q_proj.base_layer for a in adapters.values())):
        layer.weight.data[16:, :8] *= -9
    for _ in range(2):  # on a GPU the host learns of the change only after the first
        with pool.use(["a", "b"]):
            got = logits(model, ids).cpu().to(DEVICE)
    assert_served(got, base, list(adapters.values()), ids)
