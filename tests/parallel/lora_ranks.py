"""One rank of test_parallel_lora.py: runs every case, and saves what it saw."""

import sys
import traceback
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import segment_gemm as sg

NAMES = ["plain", None, "biased", "dora"]
HIDDEN, VOCAB = 16, 24


class Block(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.embed = nn.Embedding(VOCAB, HIDDEN)
        self.gate_proj, self.up_proj = nn.Linear(HIDDEN, inner), nn.Linear(HIDDEN, inner)
        self.down_proj = nn.Linear(inner, HIDDEN)
        self.lm_head = nn.Linear(HIDDEN, VOCAB)

    def forward(self, input_ids):
        x = self.embed(input_ids)
        return self.lm_head(self.down_proj(self.gate_proj(x).tanh() * self.up_proj(x)))


class Reducing(nn.Module):
    """Megatron's row-parallel layer."""

    def __init__(self, whole, held):
        super().__init__()
        self.weight, self.bias = nn.Parameter(whole.weight[:, held].detach()), whole.bias

    def forward(self, x):
        y = F.linear(x, self.weight)
        dist.all_reduce(y)
        return y + self.bias


def block(inner=32):
    torch.manual_seed(inner)
    return Block(inner).eval()


def ids():
    return torch.randint(VOCAB, (len(NAMES), 4), generator=torch.Generator().manual_seed(0))


def plan(**changes):
    columns = {name: ColwiseParallel() for name in ("gate_proj", "up_proj")}
    return {**columns, "down_proj": RowwiseParallel(), **changes}


def by_torch(styles, inner=32):
    return parallelize_module(
        block(inner), init_device_mesh("cpu", (dist.get_world_size(),)), styles
    )


def by_transformers(folder, **options):
    import transformers as tf

    config = tf.DistributedConfig(tp_size=dist.get_world_size(), **options)
    mesh = init_device_mesh("cpu", (dist.get_world_size(),), mesh_dim_names=("tp",))
    return tf.AutoModelForCausalLM.from_pretrained(
        folder, distributed_config=config, device_mesh=mesh
    )


def run(model, device="cpu"):
    """The output, and the collectives that gloo ran for it."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        output = model(input_ids=ids().to(device))
        output = getattr(output, "logits", output).detach().clone().cpu()
    return output, collectives(profile)


def collectives(profile):
    return sorted(event.name for event in profile.events() if event.name.startswith("c10d::"))


def serve(model, folder, device="cpu", mode=torch.no_grad, **options):
    with mode():
        base, before = run(model, device)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as loading:
            pool = sg.lora.attach(model, slots=3, max_rank=8, targets=["linear", "head"], **options)
            for name in filter(None, NAMES):
                pool.load(name, folder / name)
        with pool.use(NAMES):
            output, during = run(model, device)
        second = refusal(sg.lora.attach, model)
        pool.detach()
        after, _ = run(model, device)
    calls = {"before": before, "during": during, "loading": collectives(loading)}
    return {"output": output, "base": base, "after": after, "second": second, **calls}


def refusal(call, *args, **options):
    try:
        call(*args, **options)
    except ValueError as error:
        return str(error)
    return "not refused"


def torch_plain(root):
    return serve(by_torch(plan(lm_head=ColwiseParallel(output_layouts=Replicate()))), root / "32")


def torch_autograd(root):
    return serve(by_torch(plan()), root / "32", mode=torch.enable_grad)


def torch_inference(root):
    return serve(by_torch(plan()), root / "32", mode=torch.inference_mode)


def torch_uneven(root):
    columns = {name: ColwiseParallel(use_local_output=False) for name in ("gate_proj", "up_proj")}
    return serve(by_torch(plan(**columns), 31), root / "31")


def torch_sequence(root):
    head = ColwiseParallel(input_layouts=Shard(1), output_layouts=Replicate())
    styles = plan(down_proj=RowwiseParallel(output_layouts=Shard(1)), lm_head=head)
    return serve(by_torch(styles), root / "32")


def by_hand(root, device="cpu"):
    """Each rank holds two runs of the features, as with packed projections."""
    model = block(31)
    halves = [torch.arange(*ends).tensor_split(dist.get_world_size()) for ends in ((15,), (15, 31))]
    runs = [range(h[dist.get_rank()][0], h[dist.get_rank()][-1] + 1) for h in halves]
    held = [at for each in runs for at in each]
    for name in ("gate_proj", "up_proj"):
        whole, part = getattr(model, name), nn.Linear(HIDDEN, len(held))
        part.load_state_dict({key: value[held] for key, value in whole.state_dict().items()})
        setattr(model, name, part)
    model.down_proj = Reducing(model.down_proj, held)
    column = ("column", runs, 31)
    shards = {"gate_proj": column, "up_proj": column, "down_proj": ("row", runs, 31)}
    return serve(model.to(device), root / "31", device, shards=shards)


def by_hand_gpu(root):
    return by_hand(root, "cuda:0")


def transformers_plain(root):
    return serve(by_transformers(root / "llama" / "model"), root / "llama")


def transformers_autograd(root):
    return serve(by_transformers(root / "llama" / "model"), root / "llama", mode=torch.enable_grad)


def footprint(root):
    pool = sg.lora.attach(by_torch(plan(), 31), slots=4, max_rank=8)
    pool.load("dense", root / "31" / "dense")
    return {"host": pool._adapters["dense"].host.nbytes, "slots": pool._attachment.memory.nbytes}


def refusals(root):
    model = by_torch(plan(embed=RowwiseParallel(input_layouts=Replicate())))
    seen = {"embedding target": refusal(sg.lora.attach, model, targets="embedding")}
    pool = sg.lora.attach(model, targets="all")
    for name in ("row_dora", "embedding"):
        seen[name] = refusal(pool.load, name, root / "32" / name)

    pool = sg.lora.attach(model := block())
    pool.load("dense", root / "32" / "dense")
    parallelize_module(model, init_device_mesh("cpu", (dist.get_world_size(),)), plan())
    with pool.use(["dense"]):
        seen["sharded late"] = refusal(model, ids())

    columns = {name: ColwiseParallel(input_layouts=Shard(0)) for name in ("gate_proj", "up_proj")}
    pool = sg.lora.attach(model := by_torch(plan(**columns)))
    pool.load("dense", root / "32" / "dense")
    with pool.use(["dense", None] * (len(ids()) // 2)):
        seen["gathered rows"] = refusal(model, ids())

    from transformers.distributed.tensor_parallel import ALL_PARALLEL_STYLES

    model, style = block(), ALL_PARALLEL_STYLES["packed_colwise"]
    style.shard_param(model.up_proj, "weight", init_device_mesh("cpu", (dist.get_world_size(),)))
    seen["packed"] = refusal(sg.lora.attach(model).load, "dense", root / "32" / "dense")

    import transformers

    plain = transformers.AutoModelForCausalLM.from_pretrained(root / "moe")
    whole_shape = plain.model.layers[0].mlp.experts.down_proj.shape
    for name, options in (
        ("split experts", {}),
        ("spread experts", {"enable_expert_parallel": True}),
    ):
        model = by_transformers(root / "moe", **options)
        weight = model.model.layers[0].mlp.experts.down_proj
        whole = type(weight) is torch.nn.Parameter and weight.shape == whole_shape
        seen[name] = None if whole else refusal(sg.lora.attach, model, targets="experts")
    return seen


def main(root, rank, world, *cases):
    root, seen = Path(root), {}
    torch.set_num_threads(1)
    store, timeout = (root / f"store{world}{cases[0]}").as_uri(), timedelta(seconds=120)
    dist.init_process_group("gloo", store, timeout, int(world), int(rank))
    for case in cases:
        try:
            seen[case] = globals()[case](root)
        except Exception:
            seen[case] = traceback.format_exc()
    torch.save(seen, root / f"{world}.{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
