"""In the batch-invariant mode, no decision that changes a row's bits follows the batch."""

from dataclasses import fields, replace
from itertools import product

import pytest
from support import H100

from segment_gemm.scheduler import concurrent, gemm, gpus, linear, lora, moe, usable_paths
from segment_gemm.scheduler.formats import ENCODINGS, FP8, HALF, W4A16, W8A16
from segment_gemm.scheduler.menus import GemmProblem

ROWS = [1, 2, 7, 24, 64, 120, 200, 320, 520, 768, 1300, 2900, 8192]
SHAPES = [(4096, 4096), (1536, 2048), (4096, 14336), (16, 4096), (64, 4096), (4096, 16)]
FORMATS = [(HALF, 128), (FP8, 128), (W4A16, 128), (W4A16, 16)]  # with their groups of K
INT4 = ENCODINGS["int4-g128-bf16"]


def retuned(device, factor):
    """As another card might have it. `thin` is the size of some tiles, and not a threshold."""
    values = {each.name: getattr(device.tuning, each.name) for each in fields(device.tuning)}
    numbers = {name: value for name, value in values.items() if isinstance(value, int | float)}
    scaled = {name: type(value)(value * factor) for name, value in numbers.items()}
    fixed = {name: values[name] for name in ("thin", "base_shared_bytes")}
    return replace(device, tuning=replace(device.tuning, **scaled | fixed))


def order_of(tile, format, device, group=128):
    """All that decides how a tile sums along K."""
    reorders = tile.m < 16 and (format.w_bits == 8 or group == 16) and device.capability == 90
    warps_sharing_k = tile.k_slices if tile.kernel == "pointer" else 1
    part = tile.k if warps_sharing_k > 1 or format.w_bits == 8 else 0
    scales_sums = format.packed and gemm.scales_sums(INT4, tile, device)
    return tile.kernel == "rowwise", warps_sharing_k, part, scales_sums, reorders


def gemms(device, path):
    for (n, k), (format, group) in product(SHAPES, FORMATS):
        for rows, segments in product(ROWS, (1, 32)):
            problem = GemmProblem(rows, segments, n, k, format, group=group)
            tile = gemm.tile_for(problem, device, path)
            yield (n, k, format, group), order_of(tile, format, device, group)


def experts(device, path):
    for (n, k), (format, group) in product(SHAPES[:2], [*FORMATS, (W8A16, 128)]):
        for rows, plain, slots in product(ROWS, (False, True), (0, 8)):
            no_tma = "only the pointer kernel takes these" if format == W8A16 else ""
            problem = GemmProblem(2 * rows, 16, n, k, format, no_tma, group=group)
            tile = moe.choose(problem, device, path, plain, slots).tile
            yield (n, k, format, group), order_of(tile, format, device, group)
            yield "rank step", moe.rank_step(64, tile, device)
            adapters = lora.LoraProblem(2 * rows, 8, 64, 2, k, 0, HALF)
            yield "shrink", order_of(moe.shrink(adapters, 16, format, device).tile, HALF, device)


def splits_of(choice, k, device):
    depth = lora.split_steps(choice, k, device) * choice.tile.k * choice.tile.k_slices
    return choice.splits, depth, choice.tile.k_slices


def layers():
    """The slots' number and rank, and whether a shrink is shared, must not matter either."""
    padding = (8, 16, 1, False), (32, 64, 3, True), (8, 128, 2, False)
    for (n, k), rows, (slots, rank, slices, rank_first) in product(SHAPES, ROWS, padding):
        yield lora.LoraProblem(rows, slots, rank, slices, k, n, HALF, rank_first)


def shrinks(device, path):
    for problem in layers():
        for each in (problem, problem._replace(n=0)):
            yield each.k, splits_of(lora.shrink(each, device), each.k, device)


def linears(device, path):
    for problem in layers():
        n, k, by_tma = problem.n, problem.k, linear.Operands(True, True, True)
        form = linear.choose(problem, [n], by_tma, device, path).form
        yield "folds", form is linear.Form.FOLDED
        if form is linear.Form.CONCURRENT:
            base = concurrent.base(problem, device)
            tile, splits, shrink = base.tile, base.splits, concurrent.shrink(problem, base, device)
        else:
            tile = gemm.tile_for(GemmProblem(problem.rows, 1, n, k, HALF), device, path)
            splits, shrink = 1, lora.shrink(problem, device)
        yield (n, k), (splits, order_of(tile, HALF, device), splits_of(shrink, k, device))


def varying(decisions, devices):
    """The weights for which there is more than one answer."""
    found = {}
    for device in devices:
        for weights, answer in decisions(device, usable_paths(device)[0]):
            found.setdefault(weights, set()).add(answer)
    return {weights: answers for weights, answers in found.items() if len(answers) > 1}


@pytest.mark.parametrize("decisions", [gemms, experts, shrinks, linears])
def test_neither_the_batch_nor_the_tuning_changes_an_order_of_summation(decisions):
    hopper = replace(H100, invariant=True)
    assert varying(decisions, [hopper, retuned(hopper, 0.5), retuned(hopper, 3)]) == {}
    assert varying(decisions, [H100])


@pytest.mark.parametrize("name", ["A100", "L40", "RTX 5090", "B200"])
@pytest.mark.parametrize("decisions", [gemms, experts, shrinks])
def test_nor_does_the_batch_on_another_gpu(decisions, name):
    assert varying(decisions, [replace(gpus.named(name), invariant=True)]) == {}
