"""The scheduler's thresholds, by name. Every rule reads them from `Device.tuning`.

The defaults were measured on an H100. For another GPU, `gpus.py` scales those that follow from its
SMs, its memory's speed, its arithmetic and its L2. The GEMM's were fitted to about 1,470 random
shapes with `benchmarks/tuning/sweep.py`. On the 200 held-out shapes in
`benchmarks/results/sweep.json`, the pick is 1.5% behind the best tile on average.

A wave is one CTA on every SM, so "waves of 16x64" is the number of such tiles over the number of
SMs. "Mean rows" is the mean length of a segment.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

MIB = 2**20


class SplitCosts(NamedTuple):
    """Of the kernel that splits K, on weights of one format. They are fitted to put its choices in
    order, and do not predict its time."""

    extra_rows: float  # loading and dequantising a tile's weights takes as long as this many more
    speed: float  # of its products, in times of `flops_per_us`
    step_us: float  # what a CTA waits in each step
    start_us: float
    sm_bytes_per_us: float  # that one SM loads
    partial_bytes_per_us: float


class SplitLimits(NamedTuple):
    """Where that kernel beats the one with large tiles, on FP8 weights."""

    few_rows: int  # up to here, while those tiles make at most one wave,
    most_rows: int  # and then up to here,
    waves: float  # while they make at most this many


_BY_CHANNEL = SplitLimits(few_rows=128, most_rows=512, waves=0.75)  # with shrink hidden
_IN_BLOCKS = SplitLimits(few_rows=64, most_rows=256, waves=0.5)  # it scales each step's product
_FP8_COSTS = SplitCosts(
    extra_rows=53,
    speed=9.5,
    step_us=0.086,
    start_us=4.1,
    sm_bytes_per_us=320e3,
    partial_bytes_per_us=3e6,
)
_PACKED_COSTS = SplitCosts(
    extra_rows=53,
    speed=3.1,
    step_us=0.13,
    start_us=3.4,
    sm_bytes_per_us=320e3,
    partial_bytes_per_us=2.1e6,
)


@dataclass(frozen=True)
class Tuning:
    # The shape of the weights.
    thin: int = 64  # a K or N up to this is a single K step or a single column tile
    shallow_k: int = 1024  # up to here a deeper pipeline would only cost occupancy
    deep_k: int = 4096  # from here CTAs must stay at the same K to share their operands in L2

    # Decode. Routing is skewed, so a tile should hold twice the mean rows, or some weights are read
    # twice. But the smallest tile that still leaves each CTA an SM of its own finishes soonest.
    few_mean_rows: int = 8  # what a 16-row tile suits
    few_total_rows: int = 16  # one 16-row tile holds the whole batch
    mean_rows_32: int = 16  # what a 32-row tile suits
    mean_rows_32_stretched: int = 28  # it also wins up to here, if
    waves_64_stretched: float = 2.1  # 64-row tiles would make no more waves than this
    one_wave_32: float = 1.05  # up to here 32-row tiles finish in about one wave
    # More stages help while CTAs are few, unless their shared memory keeps out the next kernel's.
    narrow_waves: float = 0.55
    narrow_waves_fuller: float = 0.85  # when the segments are not short

    # Between decode and prefill. The Gluon kernel spends little on a half-empty tile, given enough
    # tiles to even out, but a plain TMA tile still reads deep weights faster.
    mean_rows_64: int = 64
    mean_rows_64_with_gluon: int = 40
    persistent_waves: float = 3  # of its tiles, from which it streams other weights faster
    underfilled_waves_64: float = 0.85  # up to here larger tiles would leave SMs idle

    # Prefill. The packing launch takes about 3 us, which counts in a call of about one wave, or of
    # few bytes along K in all its waves together.
    brief_waves: float = 1.2
    brief_wave_bytes: int = 10_000
    # Lockstep gives up the overlap with the kernel before, and computes half-empty tiles in full.
    lockstep_mean_rows: int = 320  # from here a segment's last tile is not worth skipping
    lockstep_waves: float = 0.45  # with fewer, too few CTAs have a neighbour to share loads with
    lockstep_waves_deep: float = 0.3
    wave_barrier_k: int = 1280  # shallower tiles end too soon to repay the barrier
    fp8_narrow_k: int = 2048

    # Thin weights.
    rowwise_k: int = 1024  # from here a K loop in registers beats a tile's two scans
    rowwise_waves: float = 4.5  # of the row-wise kernel's CTAs
    rowwise_waves_few: float = 12  # when the segments are short
    thin_k_waves_16: int = 2  # waves of 16x256 up to which 16-row tiles win, for K up to 64
    thinner_k_waves_16: int = 4  # the same for K up to 32
    thin_n_mean_rows_16: int = 20  # for N up to 16
    thin_n_waves_16: float = 1.5  # for N above 32 and K above `thin_n_long_k`; otherwise one wave
    thin_n_long_k: int = 2048
    direct_segments_per_row: int = 4  # with more, a CTA for each segment is mostly wasted

    # LoRA.
    l2_resident_bytes: int = 20 * MIB  # an H100's L2 is 50 MB, in two halves that copy each other
    evicting_rows: int = 1500  # fewer make too few CTAs for the loop that marks x to leave L2
    lora_decode_rows: int = 128  # up to here a batch is taken to be single tokens
    lora_prefill_rows: int = 512  # and above this to be mostly prompts
    adapters_with_prompts: int = 8  # that a longer batch is taken to have
    usual_rank: int = 64  # grids are sized for at most this; CTAs loop over any further ranks
    usual_splits: int = 4  # of a shrink whose work the host cannot foresee
    shrink_ctas: int = 132  # a wave; K is split until a shrink has one or two
    small_shrink_ctas: int = 400  # or this many, if each has few loads in flight
    large_shrink_ctas: int = 100  # or this many of the largest tile
    narrow_shrink_k: int = 3072  # a shallower K has too few steps to share among a CTA's warps
    tall_expand_rows: int = 400  # from here 64-row tiles win
    tall_expand_rows_rank_16: int = 1600  # later, as reading so thin a B again costs little
    tall_expand: int = 4_000_000  # elements of y, below which tall tiles are too few at rank 32
    small_expand: int = 400_000  # elements of y, up to which narrow tiles fill more SMs
    large_expand: int = 12_000_000  # and from which several waves of wide tiles win
    huge_expand: int = 80_000_000  # and twice as many
    # Padded slots. These were fitted with ranks of 8 to 64 in 32 slots, on four models.
    unpadded_rank: int = 16  # slots up to this rank have too little padding to matter
    wide_expand: int = 12_288  # columns of y
    streamed_expand: int = 1_000_000  # elements of y, above which CTAs take spans of it
    padded_ctas: int = 300  # of a shrink with prompts

    # A linear layer with LoRA.
    concurrent_rows: int = 160  # up to here the base GEMM always runs beside shrink
    most_concurrent_rows: int = 1280  # and above this never
    full_waves: float = 0.93  # in between, the share of several waves that must be useful work
    late_shrink: float = 1.2  # and the most that shrink may take, in times of the base GEMM
    shrink_us: float = 6.5  # what a shrink takes after cuBLAS,
    read_share: float = 0.65  # besides this much of the time to read x and A
    low_shrink_rows: int = 192  # beside the GEMM, 16 ranks take a tall tile from here on,
    low_shrink_mean_rows: int = 11  # or from this many for each slot
    shrink_bytes_per_us: float = 75e3  # what a shrink that has an SM to itself loads
    shrink_tile_start_us: float = 1  # and what each of its tiles takes besides
    folded_slowdown: float = 1.05  # of the Gluon kernel's base product, against `flops_per_us`
    lora_stage_us: float = 0.75  # one adapter, and 32 of its rank, in a tile of the Gluon kernel
    last_wave_shares: tuple[float, ...] = (0.4, 0.22, 0.38)  # what each quarter of the SMs adds
    launch_us: float = 3
    flops_per_us: float = 780e6
    memory_bytes_per_us: float = 3.05e6
    expand_bytes_per_us: float = 3.05e6  # in a second pass over y
    # The concurrent form's GEMM. These were fitted together, to 80 projections and steps.
    sm_bytes_per_us: float = 114e3  # from L2
    l2_bytes_per_us: float = 11e6
    base_shared_bytes: int = 192 * 1024
    low_box: float = 0.2  # what a second, low box of x adds to the tensor cores' time
    shrink_step_us: float = 1  # beside it,
    starved_shrink: float = 2  # and in times of that beside its largest tiles,
    starving_ctas: float = 0.92  # if they take over this share of the SMs
    split_us: float = 0.5
    split_bytes_per_us: float = 1.1e6

    # Experts.
    unsorted_pairs: int = 64  # up to this many (token, expert) pairs, each CTA finds its own rows
    small_expert: int = 2**23  # weights in a projection, up to which launches and first loads count
    prefetch_between_kernels: int = 6 * MIB  # what memory delivers between two short kernels
    prefetch_during_sort: int = 12 * MIB  # and while the pairs are sorted
    discard_bytes: int = 48 * MIB  # results up to this size are mostly still in L2 when summed
    # Adapters run between the GEMMs while a group of one expert and one slot has this few rows at
    # rank 16, and there are pairs enough to keep memory busy for as long as one group takes.
    group_mean_rows: float = 2.5
    group_bytes_per_pair: int = 2400
    fp8_shallow_k: int = 512  # up to here steps of two slices are too few to make a pipeline
    fp8_waves_deep_pipeline: float = 2  # of unsorted tiles, up to which more stages help

    # 4-bit weights, fitted to eight models' experts at 1 to 2,048 tokens. A second row tile
    # dequantises the whole weight again, so a tile should hold nearly every segment's rows.
    packed_mean_rows: tuple[int, ...] = (4, 10, 22, 56)  # that tiles of 8, 16, 32 and 64 rows suit
    packed_waves_narrow: float = 16  # of 8x128, up to which a deeper pipeline beats more CTAs
    packed_unsorted_pairs: int = 64  # more are sorted once there is one for every two experts
    # One warp dequantises too slowly to keep memory busy, so with few tiles several share K.
    packed_sliced_mean_rows: float = 0.5  # such a tile holds only two or four rows
    packed_k_in_2: int = 2048  # the least K for two warps
    packed_k_in_4: int = 2560
    packed_waves_k_in_2: float = 1.5  # the most waves of 8x128
    # With a K that four warps could share. The waves are an H200's, scaled by the memory's speed.
    packed_waves_k_in_2_long: float = 4.5
    packed_mean_rows_k_in_2_long: float = 3
    packed_waves_k_in_4: float = 0.75
    packed_waves_k_in_4_deep: float = 6
    packed_ticket_k: int = 1536  # of all the tiles for one ticket together
    packed_shallow_k: int = 512  # up to here a large tile's stores take as long as its loop

    # Quantised weights in few segments, fitted on an H200 to seven layers at 1 to 1,020 rows.
    split_fp8: SplitCosts = _FP8_COSTS
    split_packed: SplitCosts = _PACKED_COSTS
    split_by_channel: SplitLimits = _BY_CHANNEL
    split_in_blocks: SplitLimits = _IN_BLOCKS
    folded_fp8_rows: int = 1280  # above this, expand is folded even into a narrow layer


H100 = Tuning()
# Where memory is so fast that dequantising bounds decode, as on an H200. There an SM needs more
# CTAs, and an even share of the work.
FAST_MEMORY = 1.2  # for each SM, in times of an H100's
DEQUANTIZING: dict[str, Any] = {
    "packed_mean_rows": (5, 10, 22, 56),
    "packed_waves_narrow": 4,
    "packed_waves_k_in_2_long": 7,
    "packed_unsorted_pairs": 16,
}
# These stand for so much work on each SM.
BY_SMS: tuple[str, ...] = ("shrink_ctas", "small_shrink_ctas", "large_shrink_ctas", "padded_ctas")
BY_SMS += ("small_expand", "tall_expand", "large_expand", "huge_expand", "streamed_expand")
