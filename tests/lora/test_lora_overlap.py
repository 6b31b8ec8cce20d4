"""Each request gets its own adapter: across tasks, threads, generators and CUDA streams."""

import asyncio
import contextlib
import contextvars
import functools
import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import DEVICE, GPU, captured
from test_lora_pool import recorded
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

    def rows(times):
        y = tenants.model(tenants.x.repeat(2, times, 1))
        return [tenants.whose(row[None, -4:]) for row in y]

    with tenants.pool.use(["a", "b"]), ThreadPoolExecutor(2) as threads:
        results = [threads.submit(contextvars.copy_context().run, rows, times) for times in (1, 3)]
        assert [result.result() for result in results] == [list("ab")] * 2


def test_a_thread_runs_only_a_block_that_it_opened_or_inherited(tenants):
    with tenants.pool.use([None]):
        assert in_thread(tenants.step) is None
    with tenants.pool.use(["c"]):
        with tenants.pool.use(["a"]):
            for run in (tenants.model, tenants.model[0]):
                with pytest.raises(RuntimeError, match=r"write `with pool\.use\(names\):` inside"):
                    in_thread(run, tenants.x)
            assert in_thread(contextvars.copy_context().run, tenants.step) == "a"
            late = contextvars.copy_context()
        for run in (late.run, functools.partial(in_thread, late.run)):
            with pytest.raises(RuntimeError, match="block that has ended"):
                run(tenants.step)
        assert in_thread(late.run, next, tenants.stream("b")) == "b"
    assert in_thread(contextvars.copy_context().run, tenants.step) is None


def test_a_thread_that_reaches_the_model_after_the_block_that_started_it_is_refused(tenants):
    go = threading.Event()
    with ThreadPoolExecutor(1) as older, ThreadPoolExecutor(1) as thread:
        older.submit(int).result()
        with tenants.pool.use(["a"]):
            late = thread.submit(lambda: go.wait(30) and tenants.step())
        go.set()
        with pytest.raises(RuntimeError, match="block that has ended"):
            late.result()
        assert [each.submit(tenants.step).result() for each in (older, thread)] == [None, None]


def test_a_task_borrows_no_block_of_a_thread_or_of_a_suspended_generator(tenants):
    async def request():
        return tenants.step()

    with tenants.pool.use(["a"]), pytest.raises(RuntimeError, match=r"has no pool\.use block"):
        in_thread(asyncio.run, request())
    next(stream := tenants.stream("a"))
    with pytest.raises(RuntimeError, match="while a generator had"):
        asyncio.run(request())
    stream.close()
    assert asyncio.run(request()) is None


class Generating(nn.Sequential):
    def generate(self, x, pause):
        return [self(x), pause(), self(x)][::2]


@pytest.mark.parametrize("name", ["a", None])
def test_generate_keeps_its_adapter_to_the_end(name):
    tenants = Tenants(Generating(nn.Linear(32, 32)), slots=2)
    stepped, go = threading.Event(), threading.Event()
    with ThreadPoolExecutor(1) as thread:
        with tenants.pool.use([name]) if name else contextlib.nullcontext():
            call = tenants.model.generate, tenants.x, lambda: (stepped.set(), go.wait(30))
            steps = thread.submit(contextvars.copy_context().run, *call)
            stepped.wait(30)
        for other in "bc":
            with tenants.pool.use([other]):
                assert tenants.step() == other
        with tenants.pool.use(["b"]):
            go.set()
            assert [tenants.whose(y) for y in steps.result()] == [name] * 2


def test_a_forward_is_eager_while_another_thread_compiles(tenants, monkeypatch):
    monkeypatch.setattr(torch.compiler, "is_compiling", lambda: True)  # it is one flag for all

    def step(name):
        with tenants.pool.use([name]):
            return tenants.step()

    def within_the_forward(*_):
        hook.remove()
        assert in_thread(step, "b") == "b"

    hook = tenants.model[0].register_forward_hook(within_the_forward)
    assert step("a") == "a"


def test_a_forward_keeps_its_adapter_when_the_block_that_it_inherited_ends():
    tenants = Tenants(slots=1)
    started, go = threading.Event(), threading.Event()
    tenants.model[0].register_forward_pre_hook(lambda *args: (started.set(), go.wait(30), None)[2])
    with ThreadPoolExecutor(1) as thread:
        with tenants.pool.use(["a"]):
            result = thread.submit(contextvars.copy_context().run, tenants.step)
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
    with pytest.raises(RuntimeError, match="while a generator had"):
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


def test_the_collector_may_close_a_dropped_stream_while_the_pool_is_locked(tenants, monkeypatch):
    owner = tenants.pool._attachment.residency
    original = owner.bring_in

    def serve():
        cycle = [tenants.stream("a")]
        cycle.append(cycle)
        next(cycle[0])
        del cycle
        monkeypatch.setattr(owner, "bring_in", lambda *args: (gc.collect(), original(*args))[1])
        with tenants.pool.use(["b"]):
            steps.append(tenants.step())

    steps, thread = [], threading.Thread(target=serve, daemon=True)
    thread.start()
    thread.join(30)
    assert steps == ["b"]
    tenants.pool.unload("a")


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
def test_replays_take_turns_on_any_stream_inside_or_outside_the_block(tenants):
    (graph, y), results = captured(lambda: tenants.model(tenants.x)), []
    rows = torch.zeros(4, *y.shape, device=DEVICE)
    for at, (name, delay) in enumerate((("a", BUSY), ("b", BUSY), (None, 0), ("c", 0))):
        stream = torch.cuda.Stream()
        if results:
            stream.wait_event(results[-1])  # the graph's output is the caller's to guard
        with tenants.pool.use([name]), torch.cuda.stream(stream):
            torch.cuda._sleep(delay)
            graph.replay()
            rows[at].copy_(y)
            results.append(stream.record_event())
    torch.cuda.synchronize()
    assert [tenants.whose(row) for row in rows] == ["a", "b", None, "c"]


@pytest.mark.gpu
def test_graphs_that_replay_on_two_streams_at_once_keep_their_adapters(tenants):
    def slow():
        torch.cuda._sleep(BUSY)
        return tenants.model(tenants.x)

    graphs = {"a": captured(slow), "b": captured(lambda: tenants.model(tenants.x))}
    torch.cuda.synchronize()
    for name, (graph, _) in graphs.items():
        with tenants.pool.use([name]), torch.cuda.stream(torch.cuda.Stream()):
            graph.replay()
    torch.cuda.synchronize()
    assert [tenants.whose(y) for _, y in graphs.values()] == ["a", "b"]


def test_a_replay_has_the_block_of_whoever_asks_for_it(tenants, monkeypatch):
    replay = recorded(lambda: tenants.model(tenants.x), monkeypatch)

    def request(name):
        with tenants.pool.use([name]):
            return tenants.whose(replay())

    with tenants.pool.use(["a"]):
        assert [in_thread(request, "b"), tenants.whose(replay())] == ["b", "a"]
        with pytest.raises(RuntimeError, match=r"has no pool\.use block"):
            in_thread(replay)
    assert tenants.whose(replay()) is None


@pytest.mark.parametrize("rows", [4, 6])
def test_in_a_replay_row_i_has_name_i(tenants, monkeypatch, rows):
    inputs = [tenants.x.repeat(rows, 1, 1)]
    replay = recorded(lambda: tenants.model(inputs[0]), monkeypatch)
    inputs[:] = [inputs.pop().shape]  # the graph keeps its input, so new tensors do not replace it
    inputs += [torch.zeros(inputs[0], device=DEVICE) for _ in range(8)]
    for names in ("ab", "abc", "cbab"):
        with tenants.pool.use(list(names)):
            got = [tenants.whose(row[None]) for row in replay()]
        assert got == [*names, *[None] * (rows - len(names))]
    with pytest.raises(ValueError, match=f"graph has {rows} rows"), tenants.pool.use([*"ab"] * 4):
        replay()


def test_a_replay_after_detach_is_the_base_model_until_there_is_another_pool(tenants, monkeypatch):
    replay = recorded(lambda: tenants.model(tenants.x), monkeypatch)
    with tenants.pool.use(["a"]):
        replay()
    tenants.pool.detach()
    gc.collect()
    others = [torch.ones(2**n, dtype=torch.int32, device=DEVICE) for n in [*range(7, 19)] * 8]
    assert others and tenants.whose(replay()) is None
    sg.lora.attach(tenants.model)
    with pytest.raises(RuntimeError, match="capture it again"):
        replay()
