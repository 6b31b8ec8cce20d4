"""Transformers' continuous batching, with an adapter for each request.

The model's own `generate_batch` runs, on a manager that is hooked for the length of the call. The
hooks admit only the requests whose adapters fit the slots, select each step's adapters, and keep
the prefix cache from sharing a block between entries. A manager that the model makes inside a `use`
block is hooked in the same way, and any other takes no request that has an adapter. Transformers is
never imported here.
"""

import copy
import inspect
import itertools
import operator
import time
import uuid
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch

from segment_gemm.lora.model.patches import Override, wrap
from segment_gemm.runtime import checks

SLOT_WAIT_S = 60.0  # for other users of the pool, when they leave no slot for any request

_CACHED_MANAGER = "_cached_continuous_batching_manager"
_CHILD = "__child#"  # in the id of a further return sequence, after that of its prompt
_UNSUPPORTED = ("num_beams", "stop_strings", "max_time")  # Transformers ignores them here
_UNHOOKED = (
    "this manager would share keys and values between adapters; call pool.generate_batch, or enter "
    "model.continuous_batching_context_manager() inside a pool.use block that has an adapter"
)
_ADVICE = "call model.destroy_cached_continuous_batching_manager() first"


class Method(NamedTuple):
    """One of Transformers' methods that we rely on."""

    owner: str  # the path to its object, from the manager
    names: tuple[str, ...]  # in the releases that we know, newest first
    parameters: tuple[str, ...] = ()  # its first ones

    def find(self, manager: Any) -> tuple[Any, str]:
        owner = manager
        for part in filter(None, self.owner.split(".")):
            owner = getattr(owner, part, None)
        for name in self.names:
            if callable(method := getattr(owner, name, None)):
                parameters = tuple(inspect.signature(method).parameters)
                if parameters[: len(self.parameters)] == self.parameters:
                    return owner, name
        raise RuntimeError(
            "pool.generate_batch does not know this release of Transformers: its manager has no "
            f"{self.owner}.{self.names[0]}({', '.join(self.parameters)}); use 5.17 or 5.27"
        )


_BUILD = Method("", ("_get_batch_processor", "_create_batch_processor"))
_ADD = Method("", ("add_request",), ("input_ids", "request_id"))
_SCHEDULE = Method("batch_processor.scheduler", ("_process_candidates",), ("candidates",))
_PACK = Method(
    "batch_processor.inputs_and_outputs", ("prepare_batch_tensors",), ("requests_in_batch",)
)
_COMPUTE = Method("batch_processor.model_runner", ("compute_batch",), ("model", "batch_data"))
_MATCH = Method("batch_processor.cache", ("search_prefix_match",), ("request_id", "prompt_ids"))
_MARK = Method(
    "batch_processor.cache",
    ("mark_complete_blocks", "mark_shareable_blocks_as_complete"),
    ("state",),
)


class Slots(NamedTuple):
    """What the pool lends to a call. A row is an entry as the pool has resolved it: an `adapter`,
    which is None for the base model and has `parts` if it is a mix, and its `strength`."""

    total: int
    lock: AbstractContextManager[Any]
    turn: AbstractContextManager[Any]  # held while a hooked manager runs
    taken: Callable[[], set[Any]]  # the adapters that are pinned, or that others are using
    hold: Callable[[list[Any]], None]  # keeps these adapters in slots, in place of the last ones
    select: Callable[[list[Any], list[int] | None], AbstractContextManager[None]]  # as `use` does
    current: Callable[[], Sequence[Any]]  # the rows of the caller's block
    base: Any  # the row of the base model


@dataclass
class _History:
    """What outlasts a call on a persistent manager."""

    generation_config: Any
    batching_config: Any
    pool_lock: object  # tells which pool its CUDA graphs read
    salts: dict[tuple[Any, int], int] = field(default_factory=dict)
    unused_salts: Iterator[int] = field(default_factory=lambda: itertools.count(-2, -1))

    def salted(self, row: Any, tokens: list[int]) -> list[int]:
        """A block's hash covers every token before it. So a first token that no vocabulary has,
        and that only this entry gives this token, sets all the blocks of a request apart."""
        parts = (row.adapter.parts or [row]) if row.adapter else []
        key = tuple((weakref.ref(part.adapter), part.strength) for part in parts), tokens[0]
        if key not in self.salts:
            self.salts[key] = next(self.unused_salts)
        return [self.salts[key], *tokens[1:]]

    def forget_dead_adapters(self) -> None:
        self.salts = {
            key: salt for key, salt in self.salts.items() if all(ref() for ref, _ in key[0])
        }


_histories: "weakref.WeakKeyDictionary[Any, _History]" = weakref.WeakKeyDictionary()


def overrides(model: Any, slots: Slots) -> list[Override]:
    """For the model's own ways into continuous batching, whose prefix cache knows no adapters."""
    if not hasattr(model, "init_continuous_batching"):
        return []

    def has_adapters() -> bool:
        return any(row.adapter for row in slots.current())

    def add_request(manager: Any, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        if has_adapters():
            raise RuntimeError(_UNHOOKED)
        return original(*args, **kwargs)

    def new_manager(model: Any, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        manager = original(*args, **kwargs)
        if "add_request" not in vars(manager):  # a persistent one comes back
            wrap(manager, "add_request", add_request)
        return manager

    @contextmanager
    def running_manager(model: Any, original: Any, /, *args: Any, **kwargs: Any) -> Iterator[Any]:
        if not has_adapters():
            with original(*args, **kwargs) as manager:
                yield manager
            return
        _one_entry(slots)
        _check_unsharded(model)
        options = inspect.signature(original).bind(*args, **kwargs)
        options.apply_defaults()
        with slots.turn, _Call(model, slots, {}).running_manager(**options.arguments) as manager:
            yield manager

    return [
        wrap(model, "init_continuous_batching", new_manager),
        wrap(model, "continuous_batching_context_manager", running_manager),
    ]


def _one_entry(slots: Slots) -> Any:
    """The row of a request that is added in the caller's block."""
    if len(rows := set(slots.current())) > 1:
        raise ValueError(
            "continuous batching orders requests itself, so the block's names cannot be matched to "
            "them; give pool.use one name, or call pool.generate_batch(inputs, names)"
        )
    return next(iter(rows), slots.base)


def prompts_of(model: Any, inputs: Any) -> list[list[int]]:
    """Checked, and each a list of its own."""
    if not hasattr(model, "generate_batch"):
        raise TypeError(
            f"the pool's {type(model).__name__} has no generate_batch; attach to a language model "
            "of Transformers"
        )
    if isinstance(inputs, str | bytes | Mapping) or not isinstance(inputs, Sized):
        raise TypeError(f"inputs is a {type(inputs).__name__}; it should be a list of prompts")
    vocabulary = getattr(model.get_input_embeddings(), "num_embeddings", 2**31)
    prompts = []
    for at, prompt in enumerate(inputs):  # type: ignore[arg-type, var-annotated]
        try:
            tokens = list(map(operator.index, prompt))
        except TypeError:
            raise TypeError(
                f"inputs[{at}] is {prompt!r:.80}; it should be a list of token ids"
            ) from None
        checks.count(f"the length of inputs[{at}]", len(tokens), 1)
        for token in min(tokens), max(tokens):
            checks.count(f"a token of inputs[{at}]", token, 0, vocabulary - 1)
        prompts.append(tokens)
    return prompts


def generate(
    model: Any, prompts: list[list[int]], rows: list[Any], slots: Slots, options: dict[str, Any]
) -> dict[str, Any]:
    """`model.generate_batch(prompts, **options)`, with the adapter of `rows[i]` for prompt i."""
    if len(rows) != len(prompts):
        raise ValueError(
            f"names has {len(rows)} entries; it should have {len(prompts)}, like inputs"
        )
    _check_options(model, options)
    with slots.lock:
        taken = slots.taken()
        if len(taken) >= slots.total and any(r.adapter and r.adapter not in taken for r in rows):
            raise ValueError(_no_slot(slots))
    # Transformers sorts the prompts before it names them, so they are known by identity.
    call = _Call(model, slots, dict(zip(map(id, prompts), rows, strict=True)))
    # It needs no more of the model than this.
    stand_in = SimpleNamespace(
        generation_config=model.generation_config,
        continuous_batching_context_manager=call.running_manager,
    )
    results: dict[str, Any] = type(model).generate_batch(stand_in, prompts, **options)
    if len(call.rows) < len(prompts) or not call.rows.keys() <= results.keys():
        raise RuntimeError("Transformers' manager lost some requests; its log has the cause")
    return results


def _check_options(model: Any, options: dict[str, Any]) -> None:
    named = inspect.signature(model.generate_batch).parameters
    known = {*named, "max_new_tokens"} - {"inputs", "kwargs"}
    if unknown := sorted(options.keys() - known):
        raise TypeError(
            f"generate_batch would ignore {unknown}; put them in generation_config=. Its options "
            f"are {sorted(known)}"
        )
    for name, sign in (("generation", "do_sample"), ("continuous_batching", "max_batch_tokens")):
        if (given := options.get(f"{name}_config")) is not None and not hasattr(given, sign):
            raise TypeError(
                f"{name}_config is a {type(given).__name__}; it should be Transformers' "
                f"{name.title().replace('_', '')}Config"
            )
    config = options.get("generation_config") or model.generation_config
    for limit in options.get("max_new_tokens"), config.max_new_tokens:
        if limit is not None:
            checks.count("max_new_tokens", limit, 1)
    for name in _UNSUPPORTED:
        if (value := getattr(config, name, None)) and (name, value) != ("num_beams", 1):
            raise ValueError(f"continuous batching cannot honour {name}={value!r}; leave it unset")
    _check_unsharded(model)


def _check_unsharded(model: Any) -> None:
    if (getattr(model, "tp_size", None) or 1) > 1:
        raise ValueError("a pool does not batch a tensor-parallel model continuously; use generate")


def _no_slot(slots: Slots) -> str:
    return (
        f"all {slots.total} slots are pinned or in use, so none is left for the requests' "
        "adapters; unpin an adapter, close a use block, or attach with more slots"
    )


def _check_reuse(manager: Any, slots: Slots, generation_config: Any, batching_config: Any) -> None:
    """Transformers reuses a persistent manager as it is, whatever the call asks for."""
    history, resolved = _histories.get(manager), manager.continuous_batching_config
    if manager.is_running():
        raise RuntimeError("the model's persistent manager is running; stop it first")
    if any(resolved.cuda_graph_booleans) and not (history and history.pool_lock is slots.lock):
        raise ValueError(f"the persistent manager's CUDA graphs may not read this pool; {_ADVICE}")
    kept = (history or manager).generation_config.to_dict()
    asked = generation_config.to_dict()
    if asked["eos_token_id"] is None:
        asked["eos_token_id"] = -1  # as the manager writes it
    differ = [name for name, value in asked.items() if value != kept.get(name)]
    if batching_config is not None and not (history and batching_config == history.batching_config):
        differ += [
            name
            for name, value in vars(batching_config).items()
            if (value or value is False) and value != getattr(resolved, name)
        ]
    if differ := [name for name in differ if not name.startswith(("_", "transformers_version"))]:
        raise ValueError(f"the persistent manager was made with another {differ}; {_ADVICE}")


class _Call:
    """The hooks of one call. Each takes the method that it wraps, then that method's arguments."""

    def __init__(self, model: Any, slots: Slots, by_prompt: dict[int, Any]) -> None:
        self._model, self._slots, self._by_prompt = model, slots, by_prompt
        self.rows: dict[str, Any] = {}  # by request id
        self._step: list[Any] = []  # the requests of the next forward, in their packed order
        self._stalled_since: float | None = None

    @contextmanager
    def running_manager(
        self,
        *,
        generation_config: Any,
        continuous_batching_config: Any,
        workload_hints: Any,
        persistent_manager: bool,
        warmup: bool,
        block: bool,
        timeout: float | None,
    ) -> Iterator[Any]:
        """The model's `continuous_batching_context_manager`, with the hooks in place. Whatever
        `block` and `timeout` say, the thread must have ended before they are removed."""
        model, configs = self._model, (generation_config, continuous_batching_config)
        config = generation_config or model.generation_config
        if (cached := getattr(model, _CACHED_MANAGER, None)) is not None:
            _check_reuse(cached, self._slots, config, continuous_batching_config)
        with ExitStack() as stack:
            stack.callback(self._release_slots)
            stack.callback(_restore_attention, model, model.config._attn_implementation)
            manager = model.init_continuous_batching(*configs, workload_hints=workload_hints)
            keep = False
            try:
                self._prepare(manager, continuous_batching_config, warmup, stack)
                manager.start()
                failed = True
                try:
                    yield manager
                    failed = False
                finally:
                    manager.stop(hard_stop=failed, keep_for_next_session=persistent_manager)
                if (error := manager.background_thread_status.fatal_error) is not None:
                    raise error
                keep = persistent_manager
            finally:
                if not keep:  # after a failure, its queues and its cache are in no known state
                    manager.destroy()
                    model.destroy_cached_continuous_batching_manager()

    def _release_slots(self) -> None:
        with self._slots.lock:
            self._slots.hold([])

    def _prepare(self, manager: Any, batching_config: Any, warmup: bool, stack: ExitStack) -> None:
        if manager not in _histories:
            configs = copy.deepcopy((manager.generation_config, batching_config))
            _histories[manager] = _History(configs[0], configs[1], self._slots.lock)
        self._history = _histories[manager]
        self._history.forget_dead_adapters()
        # Sizing and warming up run the model, and must not see a selection of the caller's.
        with torch.no_grad(), self._slots.select([self._slots.base], None):
            if manager.batch_processor is None:
                manager.batch_processor = getattr(*_BUILD.find(manager))()
            if warmup and not manager.warmed_up:
                manager.warmup()
        hooks: dict[Method, Callable[..., Any]] = {
            _ADD: self._add,
            _SCHEDULE: self._schedule,
            _PACK: self._pack,
            _COMPUTE: self._compute,
            _MATCH: self._match,
            _MARK: self._mark,
        }
        for method, hook in hooks.items():
            owner, name = method.find(manager)
            stack.callback(Override(owner, name, partial(hook, getattr(owner, name))).remove)
        self._stream = manager.batch_processor.inputs_and_outputs.compute_stream

    def _row(self, request_id: str) -> Any:
        """A request keeps its id when it is preempted."""
        return self.rows[request_id.partition(_CHILD)[0]]

    def _add(
        self, add: Any, input_ids: list[int], request_id: str | None = None, *args: Any, **kw: Any
    ) -> Any:
        request_id = uuid.uuid4().hex if request_id is None else request_id
        row = self._by_prompt[id(input_ids)] if self._by_prompt else _one_entry(self._slots)
        if self.rows.setdefault(request_id, row) != row:
            raise ValueError(f"request_id {request_id!r} has been used with another adapter")
        with self._slots.select([self._slots.base], None):  # the manager takes no other
            return add(input_ids, request_id, *args, **kw)

    def _schedule(self, schedule: Any, candidates: list[Any], *budgets: Any) -> Any:
        """Requests that have started come first among the candidates, so they keep their slots."""
        with self._slots.lock:
            needed, admitted, displaced = self._slots.taken(), [], False
            for state in candidates:
                has_started = state.status.name != "PENDING"
                if displaced and not has_started:
                    break  # a displaced request still holds cache, which none may wait for
                adapter = self._row(state.request_id).adapter
                if adapter and len(needed) < self._slots.total:
                    needed.add(adapter)
                if adapter is None or adapter in needed:
                    admitted.append(state)
                else:
                    displaced |= has_started
            self._note_progress(bool(admitted) or not candidates)
            outcome = schedule(admitted, *budgets)
            adapters = (self._row(each.state.request_id).adapter for each in outcome[0])
            self._slots.hold([adapter for adapter in dict.fromkeys(adapters) if adapter])
        return outcome

    def _note_progress(self, possible: bool) -> None:
        if possible:
            self._stalled_since = None
        elif self._stalled_since is None:
            self._stalled_since = time.monotonic()
        elif time.monotonic() - self._stalled_since > SLOT_WAIT_S:
            raise ValueError(f"for {SLOT_WAIT_S:g} seconds, {_no_slot(self._slots)}")

    def _pack(self, pack: Any, requests_in_batch: list[Any], *args: Any, **kwargs: Any) -> Any:
        self._step = requests_in_batch
        return pack(requests_in_batch, *args, **kwargs)

    def _compute(self, compute: Any, model: Any, batch_data: Any) -> Any:
        """An eager forward, a capture or a replay. The selection is made on the stream that they
        run on, so that with async batching it changes only once the step before is done."""
        rows = [self._row(each.state.request_id) for each in self._step]
        lengths = [each.query_length for each in self._step]
        if padding := batch_data["input_ids"].shape[1] - sum(lengths):
            rows, lengths = [*rows, self._slots.base], [*lengths, padding]
        stream = nullcontext() if self._stream is None else torch.cuda.stream(self._stream)
        with stream, self._slots.select(rows, lengths):
            return compute(model, batch_data)

    def _match(self, match: Any, request_id: str, prompt_ids: list[int]) -> Any:
        return match(request_id, self._history.salted(self._row(request_id), prompt_ids))

    def _mark(self, mark: Any, state: Any, complete_blocks: Any) -> None:
        if complete_blocks:
            state = copy.copy(state)
            row = self._row(state.request_id)
            state.initial_tokens = self._history.salted(row, state.initial_tokens)
            mark(state, complete_blocks)


def _restore_attention(model: Any, implementation: str) -> None:
    """A manager switches it, and switches it back only if it was started."""
    if model.config._attn_implementation != implementation:
        model.set_attn_implementation(implementation)
