"""Gives a call the choices that the file in SEGMENT_GEMM_TUNING has for its layer and rows."""

import os
import re
import warnings
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from segment_gemm.scheduler import Device, gpus
from segment_gemm.scheduler.decisions import Choices, Decisions
from segment_gemm.scheduler.options import OPTIONS

from . import calls, tuning_file
from .program import Note, Program

VARIABLE = "SEGMENT_GEMM_TUNING"


@dataclass
class Trial:
    """Choices that take the place of any file's. Recording a call fills in the other fields."""

    forced: Choices
    lists_others: bool = False
    layer: str = ""
    decisions: Any = None


trial: ContextVar[Trial | None] = ContextVar("trial", default=None)
_warned: set[tuple[str, str]] = set()
_SLOTS = re.compile(r"\d+ slots of rank \d+")


def layer_of(call: Any, path: str) -> str:
    """All that a call's choices are filed under, but its rows. Empty if it cannot be tuned."""
    if isinstance(call, calls.FusedExperts):
        (count, hidden, inner), top_k = call.w2.shape, call.topk_ids.shape[1]
        sizes = f"top {top_k} of {count}, {hidden} to {call.w13.shape[1]}, {inner} to {hidden}"
        layer = f"fused_experts, {_format_of(call, call.w2)}, {sizes}"
    elif isinstance(call, calls.LoraLinear) and not call.h:
        blocks = " in blocks" * (call.format.scaled and call.scales_per_row > 1)
        layer = f"linear, {_format_of(call, call.weight)}{blocks}"
    elif isinstance(call, calls.LoraAddDelta):
        layer = f"add_delta, {8 * call.x.dtype.itemsize}-bit"
    else:
        return ""
    if (lora := call.lora) is not None:
        a, widths = lora.a[0].shape, "+".join(str(b.shape[-2]) for b in lora.b)
        layout = " with the rank first" * (lora.b[-1].strides[-2] == 1)
        layer += f", {a[0]} slots of rank {a[-2]}{layout}, {a[-1]} to {widths}"
    return f"{path} {layer}"


def _format_of(call: Any, weights: calls.Weights[Any]) -> str:
    """The dtype of 4-bit weights' scales makes no difference to their speed."""
    bits = f"w{call.format.w_bits}a{call.format.x_bits}"
    return f"{bits} {weights.name.replace('-bf16', '').replace('-fp16', '')}".strip()


@cache
def _read(name: str) -> tuning_file.TuningFile:
    try:
        return tuning_file.read(Path(name).expanduser())
    except (ValueError, OSError) as error:
        raise _refusal(name, str(error)) from None


def _refusal(name: str, why: str) -> ValueError:
    return ValueError(f"{VARIABLE} is {name!r}, but {why}; unset it, or run `segment-gemm tune`")


def row_counts() -> set[int]:
    """The first and the last of each range in which the file has choices."""
    layers = _read(name).layers.values() if (name := os.environ.get(VARIABLE)) else ()
    return {rows for steps in layers for each in steps for rows in (each.first, each.last)}


def _filed(name: str, layer: str, rows: int, device: Device) -> Choices:
    file = _read(name)
    if (gpus.key_of(file.gpu), file.sms) != (gpus.key_of(device.name), device.sms):
        gpu, present = f"{file.gpu!r:.80} with {file.sms} SMs", f"{device.name!r} with {device.sms}"
        raise _refusal(name, f"it is for {gpu}, and this GPU is {present}")
    own, filed = _SLOTS.findall(layer), _SLOTS.findall(" ".join(file.layers))
    if own and filed and own[0] not in filed:
        _warn(name, "was tuned for other --adapters or another --rank", f"not for {own[0]}")
    found = (each for each in file.layers.get(layer, ()) if each.first <= rows <= each.last)
    return next((each.choices for each in found), {})


def _warn(name: str, kind: str, example: str) -> None:
    if (name, kind) not in _warned:
        _warned.add((name, kind))
        advice = "The rules decide such calls; run `segment-gemm tune` again."
        warnings.warn(f"{VARIABLE} is {name!r}, which {kind}: {example}. {advice}", stacklevel=2)


def record(build: Callable[[Device], Program], call: Any, device: Device, path: str) -> Program:
    """`build(device)`, with the choices for `call` if it has any. They would let the batch change a
    row's bits, so batch-invariant calls have none."""
    name, tried = os.environ.get(VARIABLE, ""), trial.get()
    if device.invariant or not (name or tried) or not (layer := layer_of(call, path)):
        return build(device)
    if tried:
        tried.layer = layer
        tried.decisions = Decisions(OPTIONS, tried.forced, {} if tried.lists_others else None)
        return build(replace(device, decisions=tried.decisions))
    forced = _filed(name, layer, call.x.shape[0], device)
    program = build(replace(device, decisions=(decisions := Decisions(OPTIONS, forced))))
    unknown = [each for each in forced if each.rstrip(" 0123456789") not in OPTIONS]
    if lacking := unknown + decisions.lacking:  # the others were timed together with it
        example = f"{lacking[0]!r:.60} for {layer} is {forced[lacking[0]]!r:.80}"
        _warn(name, "has a choice that this release cannot give that call", example)
        return build(device)
    if program.form and (used := [each for each in forced if each in decisions.made]):
        reason = f"{program.form.reason}; {VARIABLE} chose: {', '.join(used)}"
        program.form = Note(program.form.name, reason)
    return program
