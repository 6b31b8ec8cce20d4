"""Each request gets its own adapter: across tasks, threads, generators and CUDA streams."""

import asyncio
import contextlib
import contextvars
import copy
import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import DEVICE, GPU, captured
from torch import nn

import segment_gemm as sg

CONFIG = {"r": 4, "lora_alpha": 8}
BUSY = 200_000_000  # GPU cycles, which stand for work that is already queued


class Tenants:
    """A model with adapters "a", "b" and "c", which can tell whose result a tensor is."""

    def __init__(self, model=None, slots=3):
        self.model = (model or nn.Sequential(nn.Linear(32, 32))).to(DEVICE).requires_grad_(False)
        self.x, self.tensors = torch.randn(1, 4, 32, device=DEVICE), {}
        self.pool = sg.lora.attach(self.model, slots=slots, max_rank=4)
        self.want = {None: self.model(self.x)}
        paths = [path for path, layer in self.model.named_modules() if type(layer) is nn.Linear]
        for name in "abc":
            self.tensors[name] = {f"{path}.lora_A.weight": torch.randn(4, 32) for path in paths}
            self.tensors[name] |= {f"{path}.lora_B.weight": torch.randn(32, 4) for path in paths}
            self.pool.load(name, self.tensors[name], config=CONFIG)
            with self.pool.use([name]):
                self.want[name] = self.model(self.x)
        if GPU:
            torch.cuda.synchronize()

    def whose(self, y):
        (name,) = [name for name, want in self.want.items() if torch.allclose(y, want, atol=1e-3)]
        return name

    def step(self):
        return self.whose(self.model(self.x))

    def stream(self, name):
        with self.pool.use([name]):
            while True:
                yield self.step()


@pytest.fixture
def tenants():
    return Tenants()


def in_thread(function, *args):
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function, *args).result()


def test_tasks_overlap_and_one_with_no_selection_is_the_base_model(tenants):
    async def request(name):
        steps = []
        with tenants.pool.use([name]) if name else contextlib.nullcontext():
            for _ in range(3):
                await asyncio.sleep(0)
                steps.append(tenants.step())
            if name:
                steps.append(await asyncio.to_thread(tenants.step))
        return set(steps)

    async def serve(*names):
        return await asyncio.gather(*map(request, names))

    assert asyncio.run(serve("a", "b", None)) == [{"a"}, {"b"}, {None}]
    assert asyncio.run(serve("a", None)) == [{"a"}, {None}]


def test_threads_overlap_even_within_a_forward(tenants):
    barrier = threading.Barrier(3, timeout=30)
    tenants.model[0].register_forward_pre_hook(lambda *args: (barrier.wait(), None)[1])

    def request(name, rows):
        with tenants.pool.use([name, *[None] * (rows - 1)]):
            return tenants.whose(tenants.model(tenants.x.expand(rows, -1, -1))[:1])

    with ThreadPoolExecutor(3) as threads:
        assert list(threads.map(request, "abc", (1, 2, 3))) == ["a", "b", "c"]


def test_two_forwards_of_different_sizes_share_one_selection(tenants):
    barrier = threading.Barrier(2, timeout=30)
    tenants.model[0].register_forward_pre_hook(lambda *args: (barrier.wait(), None)[1])

    def rows(count):
        return [tenants.whose(y[None]) for y in tenants.model(tenants.x.expand(count, -1, -1))]

    with tenants.pool.use(["a", "b"]), ThreadPoolExecutor(2) as threads:
        assert list(threads.map(rows, (2, 6))) == [list("ab"), list("aaabbb")]


def test_a_thread_with_no_selection_sees_the_only_one_and_refuses_to_guess(tenants):
    with tenants.pool.use(["c"]), tenants.pool.use(["a"]):
        assert in_thread(tenants.step) == "a"
        in_thread(next, other := tenants.stream("b"))
        with pytest.raises(RuntimeError, match=r"several pool\.use blocks are open"):
            in_thread(tenants.step)
        assert in_thread(contextvars.copy_context().run, tenants.step) == "a"
        late = contextvars.copy_context()
    assert in_thread(late.run, tenants.step) is None, "its block has ended, and b is another's"
    other.close()


def test_a_forward_keeps_its_adapter_when_the_block_that_it_borrowed_ends():
    tenants = Tenants(slots=1)
    started, go = threading.Event(), threading.Event()
    tenants.model[0].register_forward_pre_hook(lambda *args: (started.set(), go.wait(30), None)[2])
    with ThreadPoolExecutor(1) as thread:
        with tenants.pool.use(["a"]):
            result = thread.submit(tenants.step)
            started.wait(30)
        with pytest.raises(ValueError, match="pinned or in use"), tenants.pool.use(["b"]):
            pass
        go.set()
        assert result.result() == "a"


def test_generators_overlap_wherever_they_are_resumed(tenants):
    a, b = tenants.stream("a"), tenants.stream("b")
    assert [next(a), next(b), next(a), tenants.step(), next(b)] == ["a", "b", "a", None, "b"]
    with tenants.pool.use(["c"]):
        assert [next(a), tenants.step(), in_thread(next, b)] == ["a", "c", "b"]
    a.close()
    assert next(b) == "b"


def test_async_generators_overlap_or_are_refused(tenants):
    async def stream(name, on_thread):
        with tenants.pool.use([name]):
            while True:
                yield await asyncio.to_thread(tenants.step) if on_thread else tenants.step()

    async def serve(on_thread):
        a, b = stream("a", on_thread), stream("b", on_thread)
        return [
            await anext(a),
            await asyncio.ensure_future(anext(a)),
            await anext(b),
            await anext(a),
        ]

    assert asyncio.run(serve(False)) == ["a", "a", "b", "a"]
    with pytest.raises(RuntimeError, match="several generators"):
        asyncio.run(serve(True))


def test_a_context_manager_may_wrap_use(tenants):
    @contextlib.contextmanager
    def tenant(name):
        with tenants.pool.use([name]):
            yield

    with tenant("a"), contextlib.ExitStack() as stack:
        assert tenants.step() == "a"
        stack.enter_context(tenant("b"))
        assert tenants.step() == "b"
    assert tenants.step() is None


@pytest.mark.parametrize("during", ["bring_in", "show"])
def test_the_collector_may_close_a_dropped_stream_while_the_pool_is_locked(
    tenants, monkeypatch, during
):
    table = tenants.pool._attachment.batch.selections.for_graphs
    owner = tenants.pool._attachment.residency if during == "bring_in" else table
    original = getattr(owner, during)

    def serve():
        cycle = [tenants.stream("a")]
        cycle.append(cycle)
        next(cycle[0])
        del cycle
        monkeypatch.setattr(owner, during, lambda *args: (gc.collect(), original(*args))[1])
        with tenants.pool.use(["b"]):
            steps.append(tenants.step())

    steps, thread = [], threading.Thread(target=serve, daemon=True)
    thread.start()
    thread.join(30)
    assert steps == ["b"] and (table.values[0] == -1).all()
    tenants.pool.unload("a")


def test_a_copy_of_the_model_is_the_base_model(tenants):
    with tenants.pool.use(["a"]):
        assert tenants.whose(copy.deepcopy(tenants.model)(tenants.x)) is None


@pytest.mark.gpu
def test_a_slot_is_read_after_its_load_and_rewritten_after_its_readers():
    tenants = Tenants(slots=1)
    streams, results = [torch.cuda.Stream() for _ in range(3)], []
    torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.cuda.stream(streams[0]):
            torch.cuda._sleep(BUSY)
            tenants.pool.pin("a")
            tenants.pool.unpin("a")
        with tenants.pool.use(["a"]), torch.cuda.stream(streams[1]):
            results.append(tenants.model(tenants.x))
            torch.cuda._sleep(BUSY)
            results.append(tenants.model(tenants.x))
        with torch.cuda.stream(streams[2]), tenants.pool.use(["b"]):
            results.append(tenants.model(tenants.x))
        tenants.pool.unload("b")
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.cuda.synchronize()
    assert [tenants.whose(y) for y in results] == ["a", "a", "b"]


class Forking(nn.Module):
    """Its first layer runs late, on a stream of its own."""

    def __init__(self):
        super().__init__()
        self.q_proj, self.k_proj, self.delay = nn.Linear(32, 32), nn.Linear(32, 32), 0
        self.side = torch.cuda.Stream()

    def forward(self, x):
        main = torch.cuda.current_stream()
        self.side.wait_stream(main)
        with torch.cuda.stream(self.side):
            torch.cuda._sleep(self.delay)
            q = self.q_proj(x)
        k = self.k_proj(x)
        main.wait_stream(self.side)
        return q + k


@pytest.mark.gpu
def test_a_model_may_fork_streams():
    tenants = Tenants(Forking())
    tenants.model.delay = BUSY
    for name in "ab":
        with tenants.pool.use([name]):
            assert tenants.step() == name


@pytest.mark.gpu
def test_replays_take_turns_on_streams_and_may_not_overlap(tenants):
    (graph, y), results = captured(lambda: tenants.model(tenants.x)), {}
    for name, delay in (("a", BUSY), ("b", 0)):
        with torch.cuda.stream(torch.cuda.Stream()), tenants.pool.use([name]):
            torch.cuda._sleep(delay)
            graph.replay()
            results[name] = y.clone()
    torch.cuda.synchronize()
    assert {name: tenants.whose(y) for name, y in results.items()} == {"a": "a", "b": "b"}
    with tenants.pool.use(["a"]), pytest.raises(RuntimeError, match="may nest but not overlap"):
        in_thread(next, tenants.stream("b"))
