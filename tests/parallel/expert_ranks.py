"""One rank of test_parallel_experts.py: `expert_ranks.py FOLDER BACKEND RANK SIZE CASE...`."""

import contextlib
import datetime
import json
import os
import signal
import sys
import time
import traceback
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import quantized_files
import torch
import torch.distributed as dist
from interpreter import repair_interpreter
from support import DEVICE, GPU, assert_rows, scratch_of
from torch.distributed.device_mesh import init_device_mesh

import segment_gemm as sg
from segment_gemm.parallel import ParallelMoE
from segment_gemm.weights.fp8 import dtype_of

FOLDER, BACKEND, RANK, SIZE = Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]), int(sys.argv[4])
DTYPE = torch.bfloat16 if GPU else torch.float32
HIDDEN, INNER = (256, 128) if GPU else (21, 10)
EXPERTS, CAPACITY = 7, 16


def whole(top_k=3, **options):
    torch.manual_seed(0)
    sizes = {"hidden_size": HIDDEN, "intermediate_size": INNER, "num_experts": EXPERTS}
    usual = {"expert_bias": True, "router_bias": True, "dtype": DTYPE, "device": DEVICE}
    return sg.moe.MoE(top_k=top_k, **sizes | usual | options)


def inputs(layer, count, seed=0):
    x = torch.randn(count, layer.w2.shape[1], generator=torch.Generator().manual_seed(seed))
    return x.to(DEVICE, dtype_of(layer))


def compare(layer, counts, build=None, place=RANK, spoil=False, **groups):
    """Every form against one process on the PyTorch path. The collectives all come first."""
    build = build or (lambda **options: ParallelMoE(layer, **options))
    replicated = build(**groups)
    sharded = build(**groups, tokens="sharded", decode_capacity=CAPACITY)
    same, own = inputs(layer, max(counts)), inputs(layer, counts[place], 1 + place)
    if spoil:
        same[1] = own[1] = torch.nan
    calls = (replicated, same), (sharded, own), (sharded, own), (sharded.decode, own)
    results = [call(x) for call, x in calls]
    with mock.patch.object(layer, "backend", "torch"):
        for y, (_, x) in zip(results, calls, strict=True):
            assert_rows(y, layer(x), roundings=4)
    assert torch.equal(results[1].nan_to_num(), results[2].nan_to_num())
    return sharded


def different_token_counts():
    part = compare(whole(), [16, 9, 1, 5])
    assert len(part.w2) == {1: [7], 2: [4, 3], 4: [2, 2, 2, 1]}[SIZE][RANK]


def rank_with_no_tokens():
    compare(whole(), [0, 9, 0, 5])


def no_tokens_at_all():
    compare(whole(), [0] * 4)


def skewed_routing():
    layer = whole()
    layer.router.bias[-1] = 4
    assert (layer.router(inputs(layer, 16)).argmax(1) == EXPERTS - 1).all()
    compare(layer, [16] * 4)


def rank_whose_experts_get_none():
    layer = whole()
    layer.router.bias[4:] = -50
    layer.w2[4:] = torch.nan
    assert not compare(layer, [16, 9, 1, 5])(inputs(layer, 9)).isnan().any()


def nan_stays_in_its_row():
    compare(whole(), [4, 9, 2, 5], spoil=True)


def layer_options():
    for options in (
        {"top_k": 1, "gated": False, "activation": "relu2"},
        {"top_k": EXPERTS, "activation": "gpt_oss", "limit": 0.5, "dtype": torch.bfloat16},
        {"scoring": "sigmoid", "shared_intermediate_size": 6, "shared_gate": True},
        {"dtype": torch.float16, "expert_bias": False},
    ):
        compare(whole(**options), [7, 9, 1, 5])
        compare(whole(**options), [7], place=0, tensor_group=dist.group.WORLD)


def adapters_of(layer, tokens, seed, part=None, **changes):
    """Three slots, whole or cut for `part`. The slots of the tokens are longer than need be."""
    generator = torch.Generator().manual_seed(0)

    def factor(*shape):
        return (torch.randn(3, *shape, generator=generator) * shape[-1] ** -0.5).to(layer.w2)

    own, units = slice(None), slice(None)
    if part is not None:
        own, units = (slice(each.start, each.stop) for each in (part.experts, part.intermediate))
    wild = 2**32 if GPU else 3  # on the CPU, only -1 and the count mean no adapter
    slots = torch.tensor([0, 2, -1, 1, wild, 1], device=DEVICE).roll(seed).repeat(tokens + 1)
    arguments = {
        "token_slots": slots,
        "w13_a": [factor(EXPERTS, 4, HIDDEN)[:, own], factor(1, 4, HIDDEN)],
        "w13_b": [factor(EXPERTS, INNER, 4)[:, own, units] for _ in range(2)],
        "w2_a": factor(EXPERTS, 5, INNER)[:, own, :, units],
        "w2_b": factor(EXPERTS, HIDDEN, 5)[:, own],
        "ranks": torch.tensor([5, 2, 3], device=DEVICE),
        "scales": torch.tensor([1.0, 2.0, 0.5], device=DEVICE),
    }
    changed = {name: change(arguments[name]) for name, change in changes.items()}
    return sg.moe.ExpertLora(**arguments | changed)


def adapters():
    layouts = [{"place": RANK}, {"place": 0, "tensor_group": dist.group.WORLD}]
    for top_k, groups in zip((2, 3, 3), layouts + [mesh_groups()] * (SIZE == 4), strict=False):
        layer, place = whole(top_k), groups.pop("place")
        replicated = ParallelMoE(layer, **groups)
        sharded = ParallelMoE(layer, **groups, tokens="sharded", decode_capacity=CAPACITY)
        same, own = (9, 0), ([11, 7, 0, 5][place], 1 + place)
        calls = (replicated, same), (replicated.decode, same), (sharded, own), (sharded.decode, own)
        results = [
            call(inputs(layer, *tokens), lora=adapters_of(layer, *tokens, sharded))
            for call, tokens in calls
        ]
        layer.backend = "torch"
        for y, (_, tokens) in zip(results, calls, strict=True):
            want = layer(x := inputs(layer, *tokens), lora=adapters_of(layer, *tokens))
            assert not len(x) or (want - layer(x)).abs().max() > 0.1
            assert_rows(y, want, roundings=6)
    with pytest.raises(ValueError, match="token_slots has 6 entries"):
        sharded(inputs(layer, 7), lora=adapters_of(layer, 0, 0, sharded))


def adapters_that_disagree():
    """The last rank departs from the others. They all stay in step, and none returns a number."""
    odd = RANK == SIZE - 1
    more = dict.fromkeys(("w2_a", "w2_b", "ranks", "scales"), lambda each: each[[0, 1, 2, 0]])
    more |= dict.fromkeys(("w13_a", "w13_b"), lambda pair: [each[[0, 1, 2, 0]] for each in pair])
    valid = [
        {"scales": lambda _: None},
        {"ranks": lambda _: None},
        {"w2_a": lambda a: a[:, :, :3], "w2_b": lambda b: b[..., :3]},
        {"w13_a": lambda a: a[0], "w13_b": lambda b: torch.cat(b, 2)},
        more,
    ]
    invalid = [{"token_slots": lambda slots: slots[:1]}, {"w2_b": lambda b: b[:, :, 1:]}]
    layouts = [{}, {"tensor_group": dist.group.WORLD}] + [mesh_groups()] * (SIZE == 4)
    for top_k, groups in zip((2, 3, 3), layouts, strict=False):
        groups.pop("place", None)
        layer, spreads = whole(top_k), groups.keys() != {"tensor_group"}
        replicated = ParallelMoE(layer, **groups)
        sharded = ParallelMoE(layer, **groups, tokens="sharded", decode_capacity=CAPACITY)
        x, usual = inputs(layer, 9), adapters_of(layer, 9, 0, sharded)
        changed = [adapters_of(layer, 9, 0, sharded, **each) for each in valid + invalid]
        for call in (replicated, replicated.decode, sharded, sharded.decode):
            syncs, before = call is sharded and spreads, call(x, lora=usual)
            for lora in (None, *changed[: len(valid)]):
                for passed in (lora if odd else usual, usual if odd else lora):
                    if syncs:
                        with pytest.raises(ValueError, match="ranks disagree on lora"):
                            call(x, lora=passed)
                    else:
                        assert call(x, lora=passed).isnan().all()
            for lora in (*changed[len(valid) :], "no ExpertLora"):
                if odd:
                    with pytest.raises((TypeError, ValueError), match="it should"):
                        call(x, lora=lora)
                    continue
                with contextlib.suppress(*[ValueError] * syncs):
                    y = call(x, lora=usual)
                    assert (y.isnan() | (y == before)).all() and y.isnan().any()
            assert torch.equal(call(x, lora=usual), before)


def interpreted_kernels():
    """The kernels read rows, ids and weights in place, as strided views of the packets."""
    repair_interpreter()
    compare(whole(2, num_experts=3, backend="sm80", dtype=torch.float16), [3, 0])


def tensor_parallel():
    layer = whole(weight_on_input=True)
    part, x = compare(layer, [16], place=0, tensor_group=dist.group.WORLD), inputs(layer, 5)
    assert all(map(torch.equal, part.route(x), layer.route(x)))
    assert part.w2.shape == (EXPERTS, HIDDEN, INNER // SIZE + (RANK < INNER % SIZE))


def mesh_groups():
    mesh = init_device_mesh("cpu", (SIZE // 2, 2), mesh_dim_names=("ep", "tp"))
    with pytest.raises(ValueError, match="2-D DeviceMesh"):
        ParallelMoE(whole(), expert_group=mesh)
    return {"place": RANK // 2, "expert_group": mesh["ep"], "tensor_group": mesh["tp"]}


def device_mesh():
    compare(whole(), [3, 11], **mesh_groups())


def checkpoints():
    folders = sorted(FOLDER.parent.glob("models/*"))
    assert len(folders) == 5
    for groups in ({}, mesh_groups()) if SIZE == 2 else (mesh_groups(),):
        for folder in folders:
            with mock.patch("segment_gemm.moe.loading.reader.MIN_READ", 1024):
                compare(
                    sg.moe.MoE.from_pretrained(folder, 1),
                    [7, 9, 1, 5],
                    lambda at=folder, **options: ParallelMoE.from_pretrained(at, 1, **options),
                    **groups,
                )


def quantized_checkpoints():
    """A rank's weights are exactly the whole layer's, whether it read them or copied them."""
    groups = mesh_groups()
    place, folders = groups.pop("place"), sorted(FOLDER.parent.glob("quantized/*"))
    assert len(folders) == len(quantized_files.CASES)
    for folder in folders if SIZE == 2 else folders[::6]:
        layer = sg.moe.MoE.from_pretrained(folder, 1)
        x, halves = inputs(layer, 5, place), layer.w13.dequantize().unflatten(1, (2, -1))
        for build in (partial(ParallelMoE, layer), partial(ParallelMoE.from_pretrained, folder, 1)):
            part = build(**groups, tokens="sharded")
            y, own, units = part(x), list(part.experts), list(part.intermediate)
            assert torch.equal(part.w13.dequantize(), halves[own][:, :, units].flatten(1, 2))
            assert torch.equal(part.w2.dequantize(), layer.w2.dequantize()[own][..., units])
            if layer.w2.encoding == "fp8-rows":  # the ranks quantise their rows in other blocks
                assert ((y - layer(x)).norm(dim=1) < 0.1 * y.norm(dim=1)).all()
            else:
                assert_rows(y, layer(x), roundings=4)
    narrow = sg.moe.MoE.from_pretrained(FOLDER.parent / "one_block", 1)
    with pytest.raises(ValueError, match="at most 1, the intermediate size in scale groups of 128"):
        ParallelMoE(narrow, **groups)
    other = FOLDER.parent / "quantized" / ("awq" if RANK else "ct int4")
    with pytest.raises(ValueError, match="disagree on the experts' encoding"):
        ParallelMoE.from_pretrained(other, 1, **groups)


def resident(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(field))


def peak_memory():
    """Two large experts: the hardest case, as one matrix is a third of a rank's share."""
    path = FOLDER.parent / "large" / "model.safetensors"
    for groups in ({}, {"tensor_group": dist.group.WORLD}):
        if GPU:
            peak = scratch_of(ParallelMoE.from_pretrained, path, 0, **groups)
        else:
            Path("/proc/self/clear_refs").write_text("5")  # resets the peak
            before = resident("VmRSS")
            ParallelMoE.from_pretrained(path, 0, **groups)
            peak = resident("VmHWM") - before
        ratio = peak / (path.stat().st_size / SIZE)
        print(f"peak over share with {list(groups)}: {ratio:.3f}")
        assert 0.9 < ratio < 1.1, ratio


@contextlib.contextmanager
def counted():
    """The bytes that all-to-alls address to other ranks, and those handed to all-reduces."""
    total = {"all_to_all": 0, "all_reduce": 0}
    with (
        mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as exchanges,
        mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as sums,
    ):
        yield total
    for (_, x, _, sent), _ in exchanges.call_args_list:
        total["all_to_all"] += x.nbytes - x.split(sent or len(x) // SIZE)[RANK].nbytes
    total["all_reduce"] = sum(call.args[0].nbytes for call in sums.call_args_list)


def bytes_sent():
    layer = whole(8, hidden_size=2048, intermediate_size=1, num_experts=128, dtype=torch.bfloat16)
    x, row, packet = inputs(layer, 12), 2048 * 2, 2048 * 2 + 8 * 8 + 16
    ids, _ = layer.router.choose(layer.router(x), "torch")
    trips = sum(len({e // (128 // SIZE) for e in chosen} - {RANK}) for chosen in ids.tolist())
    assert trips < (ids // (128 // SIZE) != RANK).sum()
    sharded = ParallelMoE(layer, tokens="sharded", decode_capacity=CAPACITY)
    for call, exchanged, summed in (
        (ParallelMoE(layer), 0, len(x) * row + 8 * SIZE),
        (sharded, trips * (packet + row) + 16 * (SIZE - 1), 0),
        (sharded.decode, CAPACITY * (SIZE - 1) * (packet + row), 0),
    ):
        with counted() as total:
            call(x)
        sizes = torch.tensor([[total["all_to_all"], total["all_reduce"]], [exchanged, summed]])
        dist.all_reduce(sizes)  # a token's way back is counted by the rank that returns it
        assert torch.equal(*sizes), sizes


def disagreement():
    odd = RANK == SIZE - 1
    for groups in ({}, mesh_groups()):
        groups.pop("place", None)
        changes = {"hidden_size": 8, "intermediate_size": 8, "num_experts": 8, "top_k": 2}
        for name, value in (changes | {"dtype": torch.float16}).items():
            with pytest.raises(ValueError, match=f"disagree on {name}: .* rank {SIZE - 1} has"):
                ParallelMoE(whole(**{name: value} if odd else {}), **groups)
        with pytest.raises(ValueError, match="disagree on decode_capacity"):
            ParallelMoE(whole(), decode_capacity=4 + odd, **groups)
        layer = whole()
        layer.router.weight[0, 0] += odd
        with pytest.raises(ValueError, match="router's weights"):
            ParallelMoE(layer, **groups)
        folder = FOLDER.parent / ("absent" if odd else "models/mixtral")
        with pytest.raises(ValueError, match="no file or folder"):
            ParallelMoE.from_pretrained(folder, 1, **groups)


def bad_calls():
    layer, world = whole(), dist.group.WORLD
    x = inputs(layer, 5)
    for message, call in {
        "should cross": lambda: ParallelMoE(layer, expert_group=world, tensor_group=world),
        "tokens is 'split'": lambda: ParallelMoE(layer, tokens="split"),
        "at most 1, the number of experts": lambda: ParallelMoE(whole(1, num_experts=1)),
        "decode_capacity=": lambda: ParallelMoE(layer, tokens="sharded").decode(x),
        "x has 5 tokens": lambda: ParallelMoE(layer, tokens="sharded", decode_capacity=4).decode(x),
        "x has shape": lambda: ParallelMoE(layer)(x.T),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()
    sg.set_batch_invariant(True)
    refusal = pytest.raises(ValueError, match="more than two ranks")
    with refusal if world.size() > 2 else contextlib.nullcontext():
        assert_rows(ParallelMoE(layer, tokens="sharded")(x), layer(x))
    sg.set_batch_invariant(False)
    with torch.enable_grad():
        y = ParallelMoE(layer, tokens="sharded")(x[None])
        assert_rows(y[0].detach(), layer(x).detach())
        with pytest.raises(RuntimeError, match="no backward"):
            y.sum().backward()


@mock.patch("torch._C._get_accelerator", lambda: torch.device("cpu"))  # in a CUDA build too
def transformers_plan():
    import transformers as tf
    from transformers.distributed import DistributedConfig

    from segment_gemm.integrations.transformers import backend as back_end

    sg.register_transformers()
    load, tokens = tf.AutoModelForCausalLM.from_pretrained, torch.arange(2, 14).view(2, 6)
    plans = [{"enable_expert_parallel": True}]
    if hasattr(DistributedConfig, "ep_implementation"):
        ways = "all_reduce", "all_to_all"
        plans = [{"ep_size": SIZE, "tp_plan": {}, "ep_implementation": way} for way in ways]
    for family in ("qwen3_moe", "gpt_oss"):
        folder = FOLDER.parent / "models" / family
        want = load(folder, experts_implementation="eager")(tokens).logits
        for plan in plans:
            config = DistributedConfig(tp_size=SIZE, **plan)
            model = load(folder, experts_implementation="segment_gemm", distributed_config=config)
            with mock.patch.object(back_end, "fused_experts", wraps=back_end.fused_experts) as run:
                got = model(tokens).logits
            assert [len(call.args[2]) for call in run.call_args_list] == [4 // SIZE] * 2
            assert_rows(got, want, roundings=4)


def killed_rank():
    limit, layer = 4, whole()
    dist.barrier()
    groups = [dist.new_group(timeout=datetime.timedelta(seconds=limit)) for _ in range(3)]
    calls = [
        ParallelMoE(layer, expert_group=groups[0], tokens="sharded"),
        ParallelMoE(layer, expert_group=groups[1], tokens="sharded", decode_capacity=8).decode,
        ParallelMoE(layer, expert_group=groups[2]),
    ]
    dist.barrier()
    if RANK == SIZE - 1:
        time.sleep(0.3)  # the others are inside a collective by now
        os.kill(os.getpid(), signal.SIGKILL)
    for call in calls:
        start = time.monotonic()
        with pytest.raises(RuntimeError):
            call(inputs(layer, 8))
        assert time.monotonic() - start < limit + 2


def graph_of_decode():
    layer = whole()
    for form in ("sharded", "replicated"):
        part = ParallelMoE(layer, tokens=form, decode_capacity=CAPACITY)
        x = inputs(layer, 9)
        part.decode(x)  # compiles the kernels and connects NCCL
        torch.cuda.synchronize()
        time.sleep(0.3)  # NCCL's watchdog lets go of the finished collectives
        graph = torch.cuda.CUDAGraph()
        try:
            with (
                mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as sent,
                torch.cuda.graph(graph, capture_error_mode="thread_local"),
            ):
                y = part.decode(x)
            assert sent.call_count == (2 if form == "sharded" else 0)
            for seed in (1, 2):
                x.copy_(inputs(layer, 9, seed))
                graph.replay()
                with mock.patch.object(layer, "backend", "torch"):
                    assert_rows(y, layer(x), roundings=4)
        finally:
            torch.cuda.synchronize()
            graph.reset()  # a live graph would keep the process group from closing


def main(cases):
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    if GPU:
        torch.cuda.set_device(DEVICE)
    store, limit = (FOLDER / "store").as_uri(), datetime.timedelta(seconds=60)
    dist.init_process_group(BACKEND, store, limit, SIZE, RANK)
    outcomes = {}
    for case in cases:
        start = time.monotonic()
        try:
            globals()[case]()
            outcomes[case] = "passed"
        except (Exception, pytest.fail.Exception):
            outcomes[case] = traceback.format_exc()
        print(f"{case}: {time.monotonic() - start:.1f} s", flush=True)
        (FOLDER / f"{RANK}.json").write_text(json.dumps(outcomes))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[5:])
