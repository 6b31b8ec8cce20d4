"""SGLang's real model runner on the CPU, with the plug-in. Each check suits any world size.

python sglang_ranks.py FOLDER RANK WORLD    # one rank of a test on several
"""

# ruff: noqa: E402
import contextlib
import itertools
import os
import sys
from importlib.metadata import EntryPoint
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import tomllib
import torch
import transformers
from torch.fx.experimental.proxy_tensor import make_fx

# SGLang would otherwise listen on every interface, and look for its own address on the network.
os.environ.update(SGLANG_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo", HF_HUB_OFFLINE="1")
os.environ.update(SGLANG_USE_MESSAGE_QUEUE_BROADCASTER="0", CUDA_VISIBLE_DEVICES="")
# It imports these for images, for a GPU's rotary kernel and for its server.
transformers.utils.is_torchvision_available()  # the answer is cached, and must not see the stand-in
for unused in (
    *(f"torchvision{part}" for part in ("", ".io", ".transforms", ".transforms.functional")),
    "vllm._custom_ops",
    "sglang.srt.entrypoints.engine",
):
    sys.modules.setdefault(unused, mock.MagicMock())

import sglang.srt.models

_models = {path.stem for path in Path(*sglang.srt.models.__path__).glob("*.py")}
os.environ["SGLANG_DISABLED_MODEL_ARCHS"] = ",".join(_models - {"llama", "qwen3_moe"})

from sglang.benchmark import model_batch
from sglang.kernels.ops.lora.dense import lora_tuning_config
from sglang.srt import distributed, plugins, runtime_context
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.distributed import bootstrap
from sglang.srt.distributed.device_communicators import pynccl
from sglang.srt.layers.dp_attention import initialize_dp_attention
from sglang.srt.layers.moe.token_dispatcher import standard
from sglang.srt.layers.moe.topk import StandardTopKOutput
from sglang.srt.layers.moe.utils import initialize_moe_config
from sglang.srt.layers.quantization import CompressedTensorsConfig
from sglang.srt.lora.moe.runner import MoeLoraRunner
from sglang.srt.model_executor import model_runner
from sglang.srt.model_executor.forward_batch_info import ForwardMode
from sglang.srt.model_executor.runner_utils.capture_mode import model_capture_mode
from sglang.srt.server_args import ServerArgs
from sglang_models import EXPERTS, HIDDEN, LLAMA, QWEN, RANKS, VOCAB, Files

from segment_gemm.integrations.sglang import SWITCH, startup

V2 = {"lora_backend": "triton_v2"}
# The lengths and adapters of each batch. There are four slots, and a request with no adapter takes
# one, so adapters of lower ranks replace those of higher ones.
BATCHES = (
    ((3, 9, 1, 4, 2), ("r24", None, "r16", "r8", "r24")),
    ((5, 2), (None, None)),
    ((2, 6, 3, 1), ("r5", "q and down", "r8", "r16")),
    ((4, 2), ("r24", None)),
)
PATTERNS = {
    "use_rslora": True,
    "rank_pattern": {"k_proj": 2, "layers.1.self_attn.o_proj": 28, "up_proj": 7},
    "alpha_pattern": {"v_proj": 5, "layers.0.self_attn.q_proj": 0, "down_proj": 1.5},
}
place = SimpleNamespace(count=itertools.count())


def unpinned(make):
    return lambda *args, pin_memory=False, **options: make(*args, **options)


@contextlib.contextmanager
def joined(folder, rank, world):
    place.folder, place.rank, place.world = Path(folder), rank, world
    project = tomllib.loads((Path(__file__).parents[3] / "pyproject.toml").read_text())["project"]
    group = plugins.GENERAL_PLUGINS_GROUP
    point = EntryPoint("segment_gemm", project["entry-points"][group]["segment_gemm"], group)
    with (
        mock.patch.object(plugins, "entry_points", lambda group: [point]),
        mock.patch.dict(os.environ, {SWITCH: "1"}),
    ):
        plugins.load_plugins()
    makers = {
        name: unpinned(getattr(torch, name)) for name in ("tensor", "empty", "zeros", "arange")
    }
    # Its kernels need a GPU to be built. A call of this stand-in gives no tensor, and so fails.
    no_runner = mock.Mock(derived_base_weights=None)
    with (
        mock.patch.multiple(torch, **makers),
        mock.patch.object(torch.Tensor, "pin_memory", lambda self: self),
        mock.patch.object(MoeLoraRunner, "from_layer", return_value=no_runner),
        mock.patch.object(pynccl, "NCCLLibrary", side_effect=OSError),  # SGLang then does without
        mock.patch.object(model_runner, "adjust_config_with_unaligned_cpu_tp", lambda c, *_: c),
        mock.patch.object(standard, "get_device", lambda: "cpu"),
        mock.patch.object(lora_tuning_config, "get_device_name", lambda: "CPU"),
        mock.patch.object(CompressedTensorsConfig, "_check_scheme_supported", return_value=True),
        mock.patch.object(startup, "is_hopper", lambda device: True),
        torch.no_grad(),
    ):
        yield
    distributed.destroy_model_parallel()
    distributed.destroy_distributed_environment()


def assert_near(got, want, tolerance):
    errors = (got.float() - want).norm(dim=-1) / want.norm(dim=-1)
    assert got.shape == want.shape and errors.max() < tolerance, errors


class Engine:
    """What SGLang's scheduler builds. `options` are the server's, and `line` is our log."""

    def __init__(self, config, targets=("_proj",), dtype="float32", settings=None, **options):
        folder = place.folder / f"{place.rank}-{next(place.count)}"
        self.files, self.dtype = Files(folder, config, targets, settings), getattr(torch, dtype)
        self.tolerance = {"float32": 1e-4, "float16": 5e-3, "bfloat16": 3e-2}[dtype]
        if targets:
            paths = {name: str(folder / name) for name in RANKS}
            options |= {"lora_paths": paths, "max_device_loras": 4}
        args = ServerArgs(
            model_path=str(folder),
            device="cpu",
            dtype=dtype,
            tp_size=place.world,
            host="127.0.0.1",
            nccl_port=1,  # never bound
            skip_tokenizer_init=True,
            grammar_backend="none",
            attention_backend="torch_native",
            max_total_tokens=2048,
            max_running_requests=32,
            **options,
        )
        args.resolve_once()
        args.check_server_args()
        if torch.distributed.is_initialized():
            distributed.destroy_model_parallel()
        runtime_context.get_resources().expert_location_metadata = None
        ranks = runtime_context.SpawnRanks(place.rank, gpu_id=0)
        runtime_context.publish(args, role="scheduler", ranks=ranks)
        initialize_moe_config()
        store = f"file://{place.folder}/store"
        distributed.init_distributed_environment(place.world, place.rank, store, 0, "gloo")
        distributed.initialize_model_parallel("gloo")
        initialize_dp_attention(args)
        model = ModelConfig.from_server_args(args)
        bootstrap.init_layer_runtime(model_config=model)
        with mock.patch.object(startup, "logger") as logger:
            self.runner = model_runner.ModelRunner(model, 0.9, 0, 1, args)
        ((_, (text, *values), _),) = logger.method_calls
        self.line, self.manager = text % tuple(values), self.runner.lora_manager
        self.layer = self.runner.model.model.layers[0]
        refs = self.manager.lora_refs if targets else {}
        self.ids = {None: None} | {ref.lora_name: key for key, ref in refs.items()}

    def check_model(self, batches=BATCHES):
        """A prefill and a decode step of each batch, against Transformers."""
        self.runner.alloc_memory_pool()
        self.runner.init_attention_backends()
        self.runner.init_cuda_graphs()
        for lengths, adapters in batches:
            adapters = adapters if self.manager else [None] * len(lengths)
            prompts = [torch.randint(VOCAB, (length,)).tolist() for length in lengths]
            requests = model_batch.prepare_synthetic_inputs_for_latency_test(0, 0, prompts)
            for request, adapter in zip(requests, adapters, strict=True):
                request.lora_id = self.ids[adapter]
            with self.runner.model_context():
                tokens, first, batch = model_batch.extend(requests, self.runner)
                _, second = model_batch.decode(tokens, batch, self.runner)
            texts = [
                [*prompt, token] for prompt, token in zip(prompts, tokens.tolist(), strict=True)
            ]
            want = torch.stack([*map(self.files.last_logits, texts, adapters)])
            assert_near(torch.stack([first, second], 1), want, self.tolerance)

    def select(self, lengths, adapters, mode=ForwardMode.EXTEND):
        """As a `ForwardBatch` does when it is made. Returns each row's adapter."""
        if self.manager is None:
            return [None] * sum(lengths)
        ids = [self.ids[adapter] for adapter in adapters]
        self.manager.fetch_new_loras(set(ids))
        self.manager.prepare_lora_batch(
            SimpleNamespace(
                lora_ids=ids,
                batch_size=len(ids),
                forward_mode=mode,
                extend_num_tokens=sum(lengths),
                extend_seq_lens_cpu=list(lengths),
                extend_seq_lens=torch.tensor(lengths, dtype=torch.int32),
                spec_info=SimpleNamespace(draft_token_num=lengths[0]),
                return_logprob=False,
                is_prefill_only=False,
            )
        )
        return [name for name, n in zip(adapters, lengths, strict=True) for _ in range(n)]

    def mlp(self, x):
        """The first layer's. Row t takes experts t and t + 1, so that all have some."""
        mlp = self.layer.mlp
        if hasattr(mlp, "experts"):
            ids = (torch.arange(len(x))[:, None] + torch.arange(2)).int() % EXPERTS
            routes = StandardTopKOutput(torch.tensor([0.7, 0.3]).repeat(len(x), 1), ids, None)
            return mlp.experts(x, routes)
        gate, up = mlp.gate_up_proj(x)[0].chunk(2, 1)
        return mlp.down_proj(torch.nn.functional.silu(gate) * up, skip_all_reduce=True)[0]

    def check_mlp(self, adapters, run=None, **arithmetic):
        x = torch.randn(len(adapters), HIDDEN).to(self.dtype)
        with self.runner.model_context():
            y = distributed.tensor_model_parallel_all_reduce((run or self.mlp)(x))
        assert_near(y, self.files.mlp(x.float(), adapters, **arithmetic), self.tolerance)

    def captured(self, lengths, mode):
        """Like a CUDA graph, a trace runs no Python again, and reads the tensors that it saw."""
        with self.runner.model_context(), model_capture_mode():
            self.select(lengths, [None] * len(lengths), mode)
            return make_fx(lambda x: self.mlp(x))(torch.zeros(sum(lengths), HIDDEN).to(self.dtype))

    def check_graphs(self, width=1):
        """In SGLang's order. With a `width`, decode steps verify that many tokens of a draft."""
        decode = ForwardMode.DECODE if width == 1 else ForwardMode.TARGET_VERIFY
        if hasattr(self.layer.mlp, "experts"):
            self.manager.init_cuda_graph_moe_buffers(
                8 * width, 4, self.dtype, self.layer.mlp.experts
            )
        self.manager.init_prefill_cuda_graph_batch_info(24, 8)
        prefill_graph = self.captured([24], ForwardMode.EXTEND)
        self.manager.init_decode_cuda_graph_batch_info(8, width)
        decode_graphs = {size: self.captured([width] * size, decode) for size in (8, 4)}
        for lengths, adapters in BATCHES:
            rows = self.select(lengths, adapters)
            self.check_mlp(rows + [None] * (24 - len(rows)), prefill_graph)
            self.check_mlp(self.select([30, 1], adapters[:2]))  # too long for a graph
            rows, size = self.select([width] * len(adapters), adapters, decode), 4
            size *= 1 + (len(adapters) > size)
            self.check_mlp(rows + [None] * (size * width - len(rows)), decode_graphs[size])


def check_whole(config, **options):
    engine = Engine(config, **options)
    assert engine.line.endswith("It left to SGLang: nothing."), engine.line
    engine.check_model()
    return engine


if __name__ == "__main__":
    with joined(sys.argv[1], int(sys.argv[2]), int(sys.argv[3])):
        check_whole(LLAMA).check_graphs()
        check_whole(LLAMA | {"num_key_value_heads": 1}, dtype="float16", **V2)
        check_whole(QWEN, **V2).check_graphs()
        check_whole(QWEN, ep_size=place.world)
        check_whole(QWEN, settings=PATTERNS)
