"""What a server asks of the pool: packed batches, strengths, mixes, replacement and towers."""

import copy

import moe_models
import pytest
import torch
import transformers as tf
from adapters import ATOL, Toy, assert_served, build, load, logits, serving, state, tokens, tuned
from support import DEVICE
from test_lora_pool import places, recorded
from torch import nn

EVERYWHERE = {"target_modules": ["embed_tokens", "q_proj", "v_proj", "up_proj", "lm_head"]}
ON_EXPERTS = {"target_parameters": ["experts.gate_up_proj", "experts.down_proj", "gate.weight"]}


@torch.no_grad()
def merged(base, adapters, entry):
    """`base` with each delta of an entry of `use` added to its weights, by PEFT."""
    result = copy.deepcopy(base)
    for name, strength in ({entry: 1} if isinstance(entry, str) else entry or {}).items():
        changed = copy.deepcopy(adapters[name]).merge_and_unload().state_dict()
        for key, value in result.state_dict().items():
            value += strength * (changed[key] - base.state_dict()[key])
    return result


def assert_entries(got, base, adapters, entries, ids, **inputs):
    for row, entry in enumerate(entries):
        want = logits(merged(base, adapters, entry), ids, **inputs)[row]
        torch.testing.assert_close(got[row], want, atol=ATOL, rtol=0)


def packed(lengths):
    """The inputs of requests that are packed in one row, and each one's own ids."""
    ids, positions = tokens(1, sum(lengths)), torch.cat([torch.arange(n) for n in lengths])
    inputs = {"position_ids": positions[None].to(DEVICE), "use_cache": False}
    return ids, inputs, ids.split(lengths, 1)


@pytest.fixture(params=["dense", "experts"])
def setup(request):
    """A base model, adapters on it, and a copy of it with their pool."""
    is_dense = request.param == "dense"
    base = build(num_hidden_layers=1) if is_dense else moe_models.build(num_hidden_layers=1)
    options = EVERYWHERE if is_dense else ON_EXPERTS
    adapters = {"a": tuned(base, **options), "b": tuned(base, **options, r=3), "q": tuned(base)}
    plain = base if is_dense else moe_models.on_ours(base)
    return base, adapters, *serving(plain, adapters, targets="all")


@pytest.mark.parametrize("keep", [0, 3, [0, 5, 6, 10]])
def test_a_packed_batch(setup, keep):
    base, adapters, model, pool = setup
    names, lengths = ["a", "q", None, {"b": -0.5}, "a"], [6, 0, 2, 1, 3]
    ids, inputs, requests = packed(lengths)
    keep = torch.tensor(keep, device=DEVICE) if isinstance(keep, list) else keep
    with pool.use(names, lengths=lengths):
        got = logits(model, ids, **inputs, logits_to_keep=keep)
    alone = [
        logits(merged(base, adapters, name), own)
        for name, own in zip(names, requests, strict=True)
        if own.numel()
    ]
    kept = slice(-keep, None) if isinstance(keep, int) else keep
    torch.testing.assert_close(got, torch.cat(alone, 1)[:, kept], atol=ATOL, rtol=0)


@torch.no_grad()
def test_a_flat_batch():
    oracle = tuned(base := Toy())
    (model, pool), ids = serving(base, {"a": oracle}), tokens(1, 8)[0]
    with pytest.raises(ValueError, match="lengths= for a packed or flat"), pool.use(["a", None]):
        model(ids)
    with pool.use(["a", None], lengths=torch.tensor([6, 2])):
        got = model(ids)
    want = torch.cat([oracle(ids[:6]), base(ids[6:])])
    torch.testing.assert_close(got, want, atol=ATOL, rtol=0)


@pytest.mark.parametrize(
    "names,lengths,shape,error,message",
    [
        (["a", None], [6, 3], (1, 8), ValueError, r"add up to 9, but the input has shape \(1, 8\)"),
        (["a", "a"], [6, 1], (1, 8), ValueError, "add up to 7"),
        (["a", None], [6, 2], (2, 4), ValueError, r"packed as \[1, 8\]"),
        (["a", None], [8], (1, 8), ValueError, "lengths has 1 entries; it should have 2"),
        (["a", None], [9, -1], (1, 8), ValueError, "an entry of lengths is -1"),
        (["a", None], [4.0, 4.0], (1, 8), TypeError, "should be an integer"),
        (["a"], 8, (1, 8), TypeError, "lengths is 8"),
        ([{"a": "1"}], None, (1, 8), TypeError, "the strength of 'a' is '1'"),
        ([{"a": float("nan")}], None, (1, 8), ValueError, "the strength of 'a' is nan"),
        ([{"aa": 0}], None, (1, 8), ValueError, "no adapter 'aa'"),
        ([{"a": 1, "wide": 1}], None, (1, 8), ValueError, "add up to 20.* max_rank=20"),
        ([{"dora": 0.5}], None, (1, 8), ValueError, "'dora' uses DoRA or replaces"),
        ([{"a": 1, "head": 1}], None, (1, 8), ValueError, "'head' uses DoRA or replaces"),
        ([{"bias": 2}], None, (1, 8), ValueError, "'bias' uses DoRA or replaces"),
    ],
)
def test_bad_entries_and_lengths(names, lengths, shape, error, message):
    base, kinds = Toy(), {"wide": {"r": 16}, "dora": {"use_dora": True}, "bias": {"bias": "all"}}
    kinds |= {"a": {}, "head": {"modules_to_save": ["lm_head"]}}
    adapters = {name: tuned(base, **options) for name, options in kinds.items()}
    model, pool = serving(base, adapters, targets="all")
    with pytest.raises(error, match=message), pool.use(names, lengths=lengths):
        logits(model, tokens(*shape))
    with pool.use([{"dora": 1}, "a"]):
        ids = tokens(2)
        assert_served(logits(model, ids), base, [adapters["dora"], adapters["a"]], ids)


def test_a_layer_that_gets_only_some_of_the_packed_tokens_is_refused():
    oracle = tuned(base := build("bert"), target_modules=["pooler.dense"])
    model, pool = serving(base, {"a": oracle})
    with pytest.raises(ValueError, match=r"pooler\.dense got .* lengths add up to 8"):
        with pool.use(["a", None], lengths=[6, 2]):
            logits(model, tokens(1, 8))


def test_strengths_and_mixes(setup):
    base, adapters, model, pool = setup
    entries = [{"a": 0.5}, {"a": -2}, {"a": 0.7, "b": -0.3, "q": 2}, "b", {"a": 0}, {}]
    with pool.use(entries):
        got = logits(model, ids := tokens(len(entries)))
    assert_entries(got, base, adapters, entries, ids)


def test_one_name_takes_one_slot_at_any_strengths_and_a_mix_one_without_its_parts():
    base = Toy()
    adapters = {name: tuned(base) for name in "abcd"}
    model, pool = serving(base, adapters, slots=1)
    mix = {"a": 1, "b": 0.5, "c": -1, "d": 2}
    for entries in ([{"b": 0.1 * i} for i in range(9)], [mix, None, dict(reversed(mix.items()))]):
        with pool.use(entries):
            got = logits(model, ids := tokens(len(entries)))
            with pytest.raises(ValueError, match="'b' is in use"):
                pool.unload("b")
        assert_entries(got, base, adapters, entries, ids)
    assert set(places(pool).values()) == {"host"}


def test_a_mix_is_limited_only_by_its_ranks():
    base, mix = Toy(), {f"a{i}": (i - 3.5) / 4 for i in range(8)}
    adapters = {name: tuned(base, r=2) for name in mix}
    model, pool = serving(base, adapters, slots=1)
    with pool.use([mix, None]):
        got = logits(model, ids := tokens(2))
    assert_entries(got, base, adapters, [mix, None], ids)


def test_a_lora_bias_is_part_of_the_delta():
    base, entries = Toy(), [{"a": -1.5}, {"a": 0.5, "b": 2}]
    adapters = {"a": tuned(base, lora_bias=True), "b": tuned(base, lora_bias=True, r=2)}
    model, pool = serving(base, adapters)
    with pool.use(entries):
        got = logits(model, ids := tokens(2))
    assert_entries(got, base, adapters, entries, ids)


def test_a_graph_follows_strengths_mixes_and_lengths(monkeypatch):
    base, ids = Toy(), tokens(1, 8)
    adapters = {name: tuned(base, target_modules=["embed", "q_proj", "lm_head"]) for name in "ab"}
    model, pool = serving(base, adapters, targets="all")
    replay = recorded(lambda: logits(model, ids), monkeypatch)
    entries = [{"a": 2}, {"a": 0.5, "b": -1}, "b"]
    with pool.use(entries, lengths=[1, 4, 2]):  # the last token is padding
        got = replay()
    parts = zip([*entries, None], ids.split([1, 4, 2, 1], 1), strict=True)
    want = torch.cat([logits(merged(base, adapters, entry), own) for entry, own in parts], 1)
    torch.testing.assert_close(got, want, atol=ATOL, rtol=0)


@pytest.mark.parametrize("slots", [2, 4])
def test_replace_leaves_open_blocks_their_weights(slots):
    base, ids = Toy(), tokens(2)
    old = {"a": tuned(base), "b": tuned(base)}
    new = old | {"a": tuned(base, target_modules=["k_proj"], r=2)}
    (model, pool), entries = serving(base, old, slots=slots), ["a", {"a": 1, "b": 1}]
    with pool.use(entries):
        load(pool, "a", new["a"], replace=True)
        assert_entries(logits(model, ids), base, old, entries, ids)
    with pool.use(entries):
        assert_entries(logits(model, ids), base, new, entries, ids)


def test_replace_reuses_the_slot_and_the_pin_and_a_failure_keeps_the_old():
    base, ids = Toy(), tokens(2)
    (model, pool), first, second = serving(base, {}, slots=1), tuned(base), tuned(base)
    load(pool, "a", first, pin=True, replace=True)
    broken = {key: value * torch.nan for key, value in state(second).items()}
    with pytest.raises(ValueError, match="NaN"):
        pool.load("a", broken, config=second.peft_config["default"], replace=True)
    with pytest.raises(ValueError, match="already loaded"):
        load(pool, "a", second)
    with pool.use(["a", None]):
        with pytest.raises(ValueError, match="pinned or in use"):  # a pin needs a slot at once
            load(pool, "a", second, replace=True)
        assert_served(logits(model, ids), base, [first, None], ids)
    load(pool, "a", second, replace=True)
    assert "0, pinned" in repr(pool)
    with pool.use(["a", None]):
        assert_served(logits(model, ids), base, [second, None], ids)


@pytest.mark.gpu
def test_forwards_that_are_queued_on_another_stream_keep_the_old_weights():
    base, ids, side = Toy(), tokens(2), torch.cuda.Stream()
    old, new = tuned(base), tuned(base)
    model, pool = serving(base, {"a": old}, slots=1)
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side), pool.use(["a", None]):
        torch.cuda._sleep(10**8)
        got = logits(model, ids)
    load(pool, "a", new, replace=True)
    torch.cuda.synchronize()
    assert_served(got, base, [old, None], ids)


def test_a_batch_may_shrink_only_if_its_rows_have_one_adapter():
    oracle = tuned(base := Toy())
    model, pool = serving(base, {"a": oracle})
    with pool.use(["a"] * 3):
        assert_served(logits(model, ids := tokens(2)), base, [oracle] * 2, ids)
    with pytest.raises(ValueError, match="drops finished rows"), pool.use(["a", "a", {"a": 2}]):
        logits(model, ids)


@torch.no_grad()
def test_a_generate_that_drops_rows_is_refused_even_if_the_names_still_divide_them():
    base, ids = build("t5"), tokens(4)
    base.generate = lambda ids, num_beams=2: [model.encoder(ids[:rows]) for rows in (4, 2)]
    model, pool = serving(base, {"a": tuned(base, target_modules=["q"])})
    with pytest.raises(ValueError, match="went from 4 rows to 2"), pool.use(["a", None]):
        model.generate(ids, num_beams=2)
    with pool.use(["a", "a"]):
        assert len(model.generate(ids)[1].last_hidden_state) == 2


@torch.no_grad()
def test_an_empty_first_argument_is_not_the_batch():
    class Prefixed(Toy):
        def forward(self, prefix, ids):
            return super().forward(ids)

    oracle, ids = tuned(base := Prefixed()), tokens(2)
    model, pool = serving(base, {"a": oracle})
    with pool.use(["a", None]):
        got = model(ids[:0], ids)
    want = torch.stack([oracle(ids[:0], ids)[0], base(ids[:0], ids)[1]])
    torch.testing.assert_close(got, want, atol=ATOL, rtol=0)


def qwen2_vl():
    text = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 24, "num_hidden_layers": 1}
    text |= {"num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.2}
    text |= {"rope_parameters": {"rope_type": "default", "mrope_section": [4, 2, 2]}}
    vision = {"depth": 1, "embed_dim": 16, "hidden_size": 32, "num_heads": 2, "patch_size": 2}
    vision |= {"temporal_patch_size": 1, "initializer_range": 0.2}
    ids = {"image_token_id": 62, "video_token_id": 63, "vision_start_token_id": 61}
    config = tf.Qwen2VLConfig(text_config=text, vision_config=vision, **ids)
    return tf.Qwen2VLForConditionalGeneration(config).to(DEVICE).eval()


@pytest.mark.parametrize("generating", [False, True])
@torch.no_grad()
def test_a_tower_with_unequal_images(generating):
    """The first row has two images, the second none, and the third one."""
    base, ids = qwen2_vl(), tokens(3, 10) % 50
    adapters = {name: tuned(base, target_modules=["qkv", "fc1", "mlp.0"]) for name in "ab"}
    ids[0, 1:5], ids[0, 6:7], ids[2, 2:4] = 62, 62, 62
    ids[0, 0], ids[0, 5], ids[2, 1] = 61, 61, 61
    inputs = {"input_ids": ids, "pixel_values": torch.randn(28, 12, device=DEVICE)}
    inputs["image_grid_thw"] = torch.tensor([[1, 4, 4], [1, 2, 2], [1, 2, 4]], device=DEVICE)
    inputs["mm_token_type_ids"] = (ids == 62).int()

    def last_logits(model):
        if not generating:
            return model(**inputs).logits[:, -1]
        options = {"max_new_tokens": 1, "output_logits": True, "return_dict_in_generate": True}
        return model.generate(**inputs, **options, pad_token_id=60).logits[0]

    (model, pool), entries = serving(base, adapters), ["a", "b", {"b": -1}]
    with pool.use(entries):
        got = last_logits(model)
    for row, entry in enumerate(entries):
        want = last_logits(merged(base, adapters, entry))[row]
        assert row == 1 or (want - last_logits(base)[row]).abs().max() > 5 * ATOL
        torch.testing.assert_close(got[row], want, atol=ATOL, rtol=0)
    pool.detach()
    assert "generate" not in vars(model)


class Towered(nn.Module):
    def __init__(self):
        super().__init__()
        self.config = tf.PreTrainedConfig(image_token_id=1, video_token_id=2)
        self.vision = nn.Sequential(nn.Linear(8, 8, device=DEVICE))

    def forward(self, input_ids, patches):
        return self.vision(patches)


@pytest.mark.parametrize(
    "ids,shape",
    [
        ([[1, 1, 0], [1, 0, 0]], (7,)),  # no whole number of patches for a placeholder
        ([[1, 1, 1], [1, 0, 0]], (2, 5)),  # images with unequal numbers of placeholders
        ([[1, 1, 0], [2, 0, 0]], (8,)),  # it could be the image or the video
    ],
)
def test_a_tower_whose_tokens_do_not_fit_the_placeholders_is_refused(ids, shape):
    model, pool = serving(base := Towered(), {"a": tuned(base, target_modules=["0"])})
    with pytest.raises(ValueError, match="equal amounts of images"), pool.use(["a", None]):
        model(torch.tensor(ids, device=DEVICE), torch.randn(*shape, 8, device=DEVICE))
