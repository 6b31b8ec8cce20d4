"""What an expert GEMM fuses into its load and its epilogue, shared by Triton and Gluon kernels."""

from typing import Any, NamedTuple

import triton
import triton.language as tl


class Gather(NamedTuple):
    """Row i of the product reads row order[i] // share of a matrix with contiguous rows."""

    ptr: Any
    stride_row: Any
    order: Any
    share: Any


class Epilogue(NamedTuple):
    """activation(scale[pair] * acc + bias[expert]). `scale` and `bias` may be None."""

    scale: Any  # a Matrix, [token, choice]
    top_k: Any
    bias: Any  # a Matrix, [expert, row of the weight]
    alpha: Any
    limit: Any


@triton.jit
def _sigmoid(x: tl.tensor, FAST: tl.constexpr) -> tl.tensor:
    if FAST:  # one special-function instruction instead of two, and good to 2^-11
        tanh = tl.inline_asm_elementwise(
            "tanh.approx.f32 $0, $1;", "=r,r", [0.5 * x], tl.float32, True, 1
        )
        return 0.5 * tanh + 0.5
    else:
        return 1.0 / (1.0 + tl.exp(-x))


@triton.jit
def _activation(x: tl.tensor, NAME: tl.constexpr, FAST: tl.constexpr) -> tl.tensor:
    if NAME == "silu":
        x *= _sigmoid(x, FAST)
    elif NAME == "gelu":
        x *= 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
    elif NAME == "gelu_tanh":
        x *= _sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x), FAST)
    elif NAME == "relu":
        x = tl.where(x < 0, 0.0, x)
    elif NAME == "relu2":
        x = tl.where(x < 0, 0.0, x * x)
    return x


@triton.jit
def _clamped(gate: tl.tensor, up: tl.tensor, limit: tl.tensor) -> Any:
    """Comparisons, unlike min and max, let a NaN through."""
    gate = tl.where(gate > limit, limit, gate)
    return gate, tl.where(up > limit, limit, tl.where(up < -limit, -limit, up))


@triton.jit
def halves(tile: tl.tensor) -> Any:
    return tile.reshape(tile.shape[0], 2, tile.shape[1] // 2).permute(0, 2, 1).split()


@triton.jit
def gate_and_up(acc: tl.tensor, LAYOUT: tl.constexpr) -> Any:
    if LAYOUT == "halves":
        return halves(acc)
    elif LAYOUT == "interleaved":
        return acc.reshape(acc.shape[0], acc.shape[1] // 2, 2).split()
    else:
        return acc, acc


@triton.jit
def biases_of(
    epilogue: Epilogue, n: tl.tensor, N: tl.tensor, expert: tl.tensor, LAYOUT: tl.constexpr
) -> Any:
    """Of the gate and of its partner, for output columns `n` of the N."""
    if epilogue.bias is None:
        return ()
    else:
        bias, n = epilogue.bias, tl.minimum(n, N - 1).to(tl.int64)
        row = bias.ptr + expert.to(tl.int64) * bias.stride_row
        first = 2 * n if LAYOUT == "interleaved" else n
        second = first + (1 if LAYOUT == "interleaved" else N if LAYOUT == "halves" else 0)
        return tl.load(row + first * bias.stride_col), tl.load(row + second * bias.stride_col)


@triton.jit
def finish(
    gate: tl.tensor,
    up: tl.tensor,
    pairs: tl.tensor,
    biases: tl.tuple,
    epilogue: Epilogue,
    ACTIVATION: tl.constexpr,
    LAYOUT: tl.constexpr,
    FAST: tl.constexpr,
) -> tl.tensor:
    """The output for a column of `pairs`, from what `gate_and_up` and `biases_of` returned."""
    if epilogue.scale is not None:
        weights, top_k = epilogue.scale, epilogue.top_k
        at = (pairs // top_k).to(tl.int64) * weights.stride_row
        at += (pairs % top_k).to(tl.int64) * weights.stride_col
        scale = tl.load(weights.ptr + at).to(tl.float32)
        gate, up = gate * scale, up * scale
    if epilogue.bias is not None:
        gate, up = gate + biases[0][None, :], up + biases[1][None, :]
    limit = epilogue.limit
    if ACTIVATION == "gpt_oss":
        gate, up = _clamped(gate, up, limit)
        return (up + 1.0) * gate * _sigmoid(epilogue.alpha * gate, FAST)
    elif ACTIVATION == "clamped_silu":
        gate, up = _clamped(gate, up, limit)
        return _activation(gate, "silu", FAST) * up
    elif ACTIVATION == "silu_then_clamp":
        gate, up = _clamped(_activation(gate, "silu", FAST), up, limit)
        return gate * up
    elif LAYOUT == "plain":
        return _activation(gate, ACTIVATION, FAST)
    else:
        return _activation(gate, ACTIVATION, FAST) * up
