"""A stable counting sort of rows by adapter or expert, with the padding mapping's tile tables.

`order` lists the rows bucket by bucket, and each table has the sm90 layout of `packing`: a tile's
start and end index `order`, and its weight is the bucket. Rows with no bucket are in neither.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from segment_gemm.runtime.operands import Hint, Operand, integers
from segment_gemm.runtime.program import Program
from segment_gemm.scheduler.tiles import ceil_div

from .intrinsics import load_integers, pdl_wait_and_launch, prefetch_l2
from .packing import COORDINATES

STEP = 1024  # keys that a CTA counts at a time
GROUP = 64  # keys that it places at a time, comparing each with every other
ALONE = 2 * STEP  # up to here each CTA counts all the keys itself, which saves a launch
MAX_CHUNKS = 32


class Keys(NamedTuple):
    """Key i is vector[i // width, i % width], looked up in `lookup` if there is one."""

    vector: Any
    stride_row: Any
    width: Any
    count: Any
    lookup: Any
    lookup_size: Any
    buckets: Any


class TileTable(NamedTuple):
    ptr: Any
    height: Any  # of its row tiles


class Prefetch(NamedTuple):
    """What the next kernel reads first."""

    ptr: Any
    count: Any  # of elements


def keys_of(values: Operand, buckets: int, lookup: Operand | None = None) -> Keys:
    """`values` is a vector or a matrix."""
    words, width = integers(values), values.shape[1] if values.ndim == 2 else 1
    return Keys(
        vector=words,
        stride_row=words.ptr.strides[0],
        width=Hint(width),
        count=values.shape[0] * width,
        lookup=integers(lookup) if lookup else None,
        lookup_size=lookup.shape[0] if lookup else 0,
        buckets=buckets,
    )


@triton.jit
def bucket_of(keys: Keys, at: tl.tensor) -> tl.tensor:
    """-1 past the last key, and for a key out of range."""
    live, row = at < keys.count, (at // keys.width).to(tl.int64) * keys.stride_row
    key = load_integers(keys.vector, at % keys.width, live, row)
    if keys.lookup is not None:
        live &= (key >= 0) & (key < keys.lookup_size)
        key = load_integers(keys.lookup, key, live)
    return tl.where(live & (key >= 0) & (key < keys.buckets), key, -1)


@triton.jit
def _histogram(
    keys: Keys, start: tl.tensor, end: tl.tensor, BINS: tl.constexpr, STEP: tl.constexpr
) -> tl.tensor:
    counts = tl.zeros((BINS,), tl.int32)
    for base in range(start, tl.minimum(end, keys.count), STEP):
        at = base + tl.arange(0, STEP)
        bucket = bucket_of(keys, at)
        counts += tl.histogram(tl.maximum(bucket, 0), BINS, (bucket >= 0) & (at < end))
    return counts


@triton.jit
def _equals(
    keys: Keys, key: tl.tensor, start: tl.tensor, end: tl.tensor, STEP: tl.constexpr
) -> tl.tensor:
    """For each of `key`, how many of the keys [start, end) equal it."""
    found = tl.zeros_like(key)
    for base in range(start, end, STEP):
        at = base + tl.arange(0, STEP)
        others = tl.gather(tl.where(at < end, bucket_of(keys, at), -1), at - base, 0)
        found += tl.sum((others[:, None] == key[None, :]).to(tl.int32), 0)
    return found


@triton.jit
def count_keys(
    counts_ptr: tl.tensor,
    keys: Keys,
    span: tl.tensor,
    BINS: tl.constexpr,
    STEP: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_wait_and_launch(PDL)
    start = tl.program_id(0) * span
    counts = _histogram(keys, start, start + span, BINS, STEP)
    tl.store(counts_ptr + tl.program_id(0) * BINS + tl.arange(0, BINS), counts)


@triton.jit
def _write_tiles(
    table: tl.tensor, block_m: tl.tensor, counts: tl.tensor, cta: tl.tensor, ctas: tl.tensor
) -> None:
    """The CTAs share out each bucket's tiles."""
    ends, tiles = tl.cumsum(counts, 0), tl.cdiv(counts, block_m)
    first = tl.cumsum(tiles, 0) - tiles
    fields = ends - counts, ends, tl.arange(0, counts.shape[0]), first
    for nth in range(cta, tl.max(tiles), ctas):
        for field in tl.static_range(COORDINATES):
            tl.store(table + (1 + first + nth) * COORDINATES + field, fields[field], nth < tiles)
    if cta == 0:
        tl.store(table, tl.sum(tiles))
        tl.store(table + 1, 0)


@triton.jit
def place_keys(
    order_ptr: tl.tensor,
    labels_ptr: tl.tensor,
    tables: tl.tuple,
    counts_ptr: tl.tensor,
    prefetch: Prefetch,
    keys: Keys,
    span: tl.tensor,
    run: tl.tensor,
    num_labels: tl.tensor,
    PLACES: tl.constexpr,
    BINS: tl.constexpr,
    STEP: tl.constexpr,
    GROUP: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A CTA for each `run` of keys, which divides a chunk's `span`, then some for each table.

    Memory idles meanwhile, so each CTA prefetches its share of `prefetch`.
    """
    pdl_wait_and_launch(PDL)
    if prefetch is not None and PDL:
        prefetch_l2(prefetch.ptr + tl.program_id(0) * prefetch.count, prefetch.count)
    start, bins = tl.program_id(0) * run, tl.arange(0, BINS)
    placing = tl.cdiv(num_labels, run)
    chunks, earlier = tl.cdiv(num_labels, span), tl.zeros((BINS,), tl.int32)
    if chunks <= 1:
        counts = _histogram(keys, 0, span, BINS, STEP)
    else:
        counts = earlier
        for base in range(0, chunks, 8):
            for i in tl.static_range(8):  # independent loads, so that they share one latency
                found = tl.load(counts_ptr + (base + i) * BINS + bins, base + i < chunks, 0)
                counts += found
                earlier += tl.where(base + i < start // span, found, 0)
    if placing <= tl.program_id(0):
        cta = (tl.program_id(0) - placing) // len(tables)
        ctas = (tl.num_programs(0) - placing) // len(tables)
        for i in tl.static_range(len(tables)):
            if (tl.program_id(0) - placing) % len(tables) == i:
                _write_tiles(tables[i].ptr, tables[i].height, counts, cta, ctas)
    else:
        # A histogram's time grows with its bins. With many, a single group instead compares its
        # keys with the chunk's earlier ones.
        counted = tl.where((BINS >= STEP) & (run == GROUP), start // span * span, start)
        earlier += _histogram(keys, start // span * span, counted, BINS, STEP)
        free, lanes = tl.cumsum(counts, 0) - counts + earlier, tl.arange(0, GROUP)
        for base in range(start, tl.minimum(start + run, num_labels), GROUP):
            at = base + lanes
            key = tl.gather(bucket_of(keys, at), lanes, 0)  # or each comparison would load it anew
            before = (key[:, None] == key[None, :]) & (lanes[:, None] < lanes[None, :])
            places = tl.gather(free, tl.maximum(key, 0), 0) + tl.sum(before.to(tl.int32), 0)
            if BINS >= STEP:
                places += _equals(keys, key, counted, start, 4 * GROUP)
            tl.store(order_ptr + places, at, key >= 0)
            tl.store(
                labels_ptr + at, tl.where(key >= 0, places, -1) if PLACES else key, at < num_labels
            )
            if run > GROUP:
                free += tl.histogram(tl.maximum(key, 0), BINS, key >= 0)


def sort(
    program: Program,
    keys: Keys,
    order: Operand,
    labels: Operand,
    tables: list[TileTable],
    places: bool,
    prefetch: Prefetch | None = None,
) -> None:
    """Fill `order`, and each table for its tile height.

    `labels` gets each row's place in `order` if `places`, else its bucket; -1 if it has none.
    """
    size, bins = labels.shape[0], max(32, triton.next_power_of_2(keys.buckets))
    span = ALONE if size <= ALONE else ceil_div(size, MAX_CHUNKS * STEP) * STEP
    chunks = ceil_div(size, span)
    run = GROUP if size <= ALONE else span // (STEP // GROUP)
    counts = program.scratch(torch.int32, chunks, bins) if chunks > 1 else order
    options: dict[str, Any] = {"BINS": bins, "STEP": STEP, "warps": 8, "registers": 128}
    if chunks > 1:
        program.launch(count_keys, (chunks,), counts, keys, span, **options)
    ctas = ceil_div(size, run) + len(tables) * min(1 + size // 256, MAX_CHUNKS)
    if prefetch:  # spare CTAs only find no tiles to write
        ctas += len(tables) * max((program.device.sms - ctas) // len(tables), 0)
        vector = prefetch.ptr.vector
        prefetch = prefetch._replace(count=prefetch.count // ctas // vector * vector)
    args = order, labels, tuple(tables), counts, prefetch, keys, span, run, size
    # Smaller CTAs then make one wave. The gain is slight, and on other cards one more kernel would
    # make an engine's self-check run its longest step.
    if ctas > 2 * program.device.sms and bins < STEP and program.device.capability == 90:
        options["warps"] = 4
    program.launch(place_keys, (ctas,), *args, PLACES=places, GROUP=GROUP, **options)
