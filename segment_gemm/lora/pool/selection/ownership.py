"""Which open `use` block a piece of code runs under.

A block belongs to the thread or asyncio task that opened it, and passes to whatever inherits that
context. A generator has no context of its own, so a block that it opens is tied to its frame
instead, and counts only while it runs.
"""

import asyncio
import inspect
import sys
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any, NamedTuple

_GENERATOR = inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR
_ASYNC = inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_AMBIGUOUS = (
    "several pool.use blocks are open, and this code runs in none of them; call pool.use here, "
    "with [None] for the base model, or start the thread with contextvars.copy_context().run"
)
_AMBIGUOUS_GENERATORS = (
    "this thread or task was started while several generators had pool.use blocks open, so its "
    "adapters are not known; call pool.use here, or run each generator in a task of its own"
)


class Worker(NamedTuple):
    thread: threading.Thread
    task: "weakref.ref[asyncio.Task[Any]] | None"


class Generator(NamedTuple):
    """A generator's frame. A reference to it would keep a dropped generator from being closed."""

    frame_id: int
    code: CodeType


@dataclass(eq=False)
class Block:
    """One `with pool.use(...)`. It is small, as contexts may hold it long after it is closed."""

    pool: object
    worker: Worker
    generator: Generator | None
    closed: bool = False


# Closing a block leaves this as it is: the garbage collector may do that in any context.
_blocks: ContextVar[tuple[Block, ...]] = ContextVar("segment_gemm.lora", default=())


def _worker() -> Worker:
    task = asyncio.current_task() if asyncio._get_running_loop() else None
    return Worker(threading.current_thread(), None if task is None else weakref.ref(task))


def _running_generators() -> Iterator[Generator]:
    """Innermost first, within the current task. Those behind `contextmanager` do not count."""
    frame: FrameType = sys._getframe()
    while (caller := frame.f_back) is not None:
        flags = frame.f_code.co_flags
        is_manager = caller.f_code.co_name in ("__enter__", "__aenter__")
        if flags & _GENERATOR and not is_manager and frame.f_globals is not globals():
            yield Generator(id(frame), frame.f_code)
        if flags & _ASYNC and not caller.f_code.co_flags & (_ASYNC | _GENERATOR):
            return  # the event loop
        frame = caller


def new_block(pool: object) -> Block:
    return Block(pool, _worker(), next(_running_generators(), None))


def enter(block: Block) -> None:
    _blocks.set((*(other for other in _blocks.get() if not other.closed), block))


def nests(block: Block, open_blocks: Sequence[Block]) -> bool:
    """Whether all the open blocks surround `block`, so that none can run until it is closed."""
    running = {None, *_running_generators()}
    return all(other.worker == block.worker and other.generator in running for other in open_blocks)


def current(pool: object, open_blocks: Sequence[Block]) -> Block | None:
    """The block that the calling code runs under, of `open_blocks`, which are oldest first."""
    if any(block.generator for block in open_blocks):
        newest = {block.generator: block for block in open_blocks}
        for generator in _running_generators():
            if generator in newest:
                return newest[generator]

    me, in_context = _worker(), [block for block in _blocks.get() if block.pool is pool]

    def is_suspended(block: Block) -> bool:
        return block.generator is not None and block.worker == me

    if own := [block for block in in_context if not (block.closed or is_suspended(block))]:
        last = own[-1]
        generators = {block.generator for block in own if block.worker == last.worker}
        if generators - {None, last.generator}:
            raise RuntimeError(_AMBIGUOUS_GENERATORS)
        return last
    if any(block.worker != me for block in in_context):
        return None  # it was started inside a block that has ended, and must not get another's

    # A thread with no block sees the only open one, as when `generate` streams from a new thread.
    # A task with no block is a request of its own, and never sees another task's.
    innermost = {
        (block.worker, block.generator): block
        for block in open_blocks
        if not is_suspended(block) and not (me.task and block.worker.task)
    }
    if len(innermost) > 1:
        raise RuntimeError(_AMBIGUOUS)
    return next(iter(innermost.values()), None)
