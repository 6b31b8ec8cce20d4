"""Imports the package and uses it once for each private name of torch, with that name taken away.

torch is imported once, and each trial is a fork. It prints each name with its outcome.
"""

import functools
import os
import sys
import traceback

import torch
import torch._dynamo

# These are bound on import. torch's own code uses some of them, so they are put back afterwards.
BOUND = (
    "_C._is_alias_of",
    "_C._increment_version",
    "_C._cuda_getDevice",
    "_C._cuda_getCurrentRawStream",
    "_C._dynamo.guards._empty_strided_cuda",
    "_C._dynamo.guards.TensorGuards",
    "_C._dispatch_tls_local_include_set",
)
OPTIONAL = "_dynamo.mark_static_address", "autograd.forward_ad._current_level"
OF_THE_POOL = (
    "_C._is_fwd_grad_enabled",
    "_C._dynamo.eval_frame._FrameAction",
    "_C._dynamo.eval_frame._FrameExecStrategy",
    "_C._dynamo.eval_frame.set_code_exec_strategy",
)


def use_the_calls(sg, device):
    """Those that the vLLM plug-in makes, twice, since a GPU replays the second from its cache."""
    x, w = (torch.ones(shape, dtype=torch.half, device=device) for shape in ((4, 64), (2, 64, 64)))
    ids = torch.zeros(4, 1, dtype=torch.int32, device=device)
    for _ in range(2):
        plan, out = sg.lora.plan(ids[:, 0], 2), torch.empty_like(x)
        assert (sg.lora.linear(x, w[0], w[:, :8], w[..., :8], plan, out=out) == 576).all()
        assert (sg.moe.fused_experts(x, w, w, ids, x[:, :1], activation="relu") == 4096).all()
    assert sg.moe.explain(x, w, w, ids, x[:, :1], gpu="H100").launches


def use_the_pool(sg, device):
    model = torch.nn.Sequential(torch.nn.Linear(64, 64, False, device, torch.half))
    torch.nn.init.ones_(model[0].weight)
    pool, key = sg.lora.attach(model, max_rank=8), "base_model.model.0.lora_{}.weight".format
    factors = {key("A"): torch.ones(8, 64), key("B"): torch.ones(64, 8)}
    pool.load("a", factors, config={"peft_type": "LORA", "r": 8, "lora_alpha": 8})
    for _ in range(2):
        with pool.use(["a"]):
            assert (model(torch.ones(1, 2, 64, dtype=torch.half, device=device)) == 576).all()


def trial(path):
    *parents, name = path.split(".")
    owner = functools.reduce(getattr, parents, torch)
    value = vars(owner).pop(name, None)  # a build for the CPU lacks some of them anyway
    import segment_gemm as sg
    import segment_gemm.integrations.vllm

    if path in BOUND and value is not None:
        setattr(owner, name, value)
    if name == "_current_level":  # a release that renamed it would still unpack dual tensors
        sg.runtime.autograd.unpack_dual = functools.partial(owner.unpack_dual, level=-1)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    use_the_calls(sg, device)
    try:
        use_the_pool(sg, device)
    except RuntimeError as error:
        return str(error)
    return "works"


if __name__ == "__main__":
    for path in (*BOUND, *OPTIONAL, *OF_THE_POOL):
        if not os.fork():
            try:
                with torch.no_grad():
                    print(path, trial(path), flush=True)
            except BaseException:
                traceback.print_exc()
                sys.stderr.flush()
            os._exit(0)
        os.wait()
