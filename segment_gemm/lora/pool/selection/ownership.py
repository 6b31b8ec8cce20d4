"""Which open `use` block a piece of code runs under.

A block belongs to the thread or asyncio task that opened it, and passes to whatever inherits that
context. A generator has no context of its own, so a block that it opens is tied to its frame
instead, and counts only while it runs. Code that can prove neither gets an error, never a guess.
"""

import asyncio
import inspect
import sys
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import suppress
from contextvars import ContextVar, Token
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any, NamedTuple

_GENERATOR = inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR
_ASYNC = inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_ADVICE = (
    "so its adapters are not known; write `with pool.use(names):` inside the function that it "
    "runs, with [None] for the base model"
)
_NO_BLOCK = f"this thread has no pool.use block while another has one open, {_ADVICE}"
ENDED = f"this thread or task was started in a pool.use block that has ended, {_ADVICE}"
_OF_A_GENERATOR = (
    f"this thread or task was started while a generator had a pool.use block open, {_ADVICE}"
)


class Owner(NamedTuple):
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
    owner: Owner
    generator: Generator | None
    has_adapters: bool = False
    older_threads: Sequence[threading.Thread] = ()  # while it is open, if it has adapters
    closed: bool = False
    left: bool = False  # its own context has dropped it, so any that still holds it is a copy
    token: "Token[tuple[Block, ...]] | None" = None

    def has_ended_under(self, heir: Owner) -> bool:
        """Whether `heir`, whose context holds this block, inherited it and has outlived it."""
        return self.closed and self.generator is None and (self.left or self.owner != heir)


_blocks: ContextVar[tuple[Block, ...]] = ContextVar("segment_gemm.lora", default=())


def _caller() -> Owner:
    task = None
    with suppress(RuntimeError):  # there is no event loop
        task = asyncio.current_task()
    return Owner(threading.current_thread(), None if task is None else weakref.ref(task))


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
    return Block(pool, _caller(), next(_running_generators(), None))


def enter(block: Block) -> None:
    kept = (b for b in _blocks.get() if not b.closed or b.has_ended_under(block.owner))
    block.token = _blocks.set((*kept, block))


def leave(block: Block) -> None:
    """Drops a closed block from the context, if this is the one that opened it."""
    token, block.token = block.token, None
    others = tuple(other for other in _blocks.get() if other is not block)
    if token is not None:
        with suppress(ValueError):  # it is another context
            _blocks.reset(token)
            _blocks.set(others)
            block.left = True


def current(pool: object, open_blocks: Sequence[Block]) -> Block | None:
    """The block that the calling code runs under, or None for the base model.

    `open_blocks` are all that the pool has, oldest first.
    """
    if any(block.generator for block in open_blocks):
        newest = {block.generator: block for block in open_blocks}
        for generator in _running_generators():
            if generator in newest:
                return newest[generator]

    in_context = [block for block in _blocks.get() if block.pool is pool]
    if not in_context and not open_blocks:
        return None
    if in_context and not (in_context[-1].closed or in_context[-1].generator):
        return in_context[-1]
    me = _caller()
    for block in reversed(in_context):
        if block.has_ended_under(me):
            raise RuntimeError(ENDED)
        if block.closed:
            continue
        if block.generator is None:
            return block
        if block.owner != me:  # either the generator or its caller may have started this code
            raise RuntimeError(_OF_A_GENERATOR)

    # A new thread inherits nothing, so it may be working for an open block or for somebody else.
    # A task does inherit, and the caller of a suspended generator is known to be outside it.
    for block in open_blocks:
        is_suspended = block.generator is not None and block.owner == me
        if block.has_adapters and not (is_suspended or (me.task and block.owner.task)):
            raise RuntimeError(_NO_BLOCK)
    return None
