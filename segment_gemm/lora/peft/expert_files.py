"""Reads an adapter's tensors for one module of stacked experts, in any of PEFT's layouts."""

import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from segment_gemm.lora.model.targets import Target
from segment_gemm.moe import hf_experts

from .config import MERGE, Config
from .files import Source
from .keys import Key, Role

_UP, _DOWN = 0, 1
_PER_EXPERT = re.compile(r"(.+)\.(\d+)\.(\w+)")
_PARTS = {
    **dict.fromkeys(("gate_proj", "w1"), "gate"),
    **dict.fromkeys(("up_proj", "w3"), "up"),
    **dict.fromkeys(("down_proj", "w2"), "down"),
}
_VERSION = re.compile(r"(\d+)\.(\d+)\.(\d+)(.*)")
_SWAPPED_RELEASE = (0, 19, 0)  # the one that swapped the factors of transposed experts


class _Pair(NamedTuple):
    """The keys of one lora_A and its lora_B."""

    a: str
    b: str
    rank: int
    scale: float


@dataclass
class _Stacked:
    """One pair for all experts: A is [experts * r, a], and B is [b, r * experts]."""

    pair: _Pair
    swapped: bool | None  # A is the factor on the output's side; None while that is not known


class _Slice(NamedTuple):
    """One pair for some rows of one expert."""

    pair: _Pair
    expert: int
    rows: slice
    first: int  # of the ranks: the gate and the up projection each have their own


class Factors(NamedTuple):
    """Of one projection."""

    a: Tensor  # [experts, r, inputs]
    b: Tensor  # [experts, outputs, r]
    scale: float


def module_path(path: str) -> str:
    """The path of the experts, for one that may go on to one expert's projection."""
    return match[1] if (match := _PER_EXPERT.fullmatch(path)) else path


class ExpertFile:
    """Checks the shapes when it is made; `factors` then reads the data."""

    def __init__(self, source: Source, target: Target, found: list[tuple[str, Key]]) -> None:
        self._source, self._site = source, target
        self._module: Any = target.module
        self._shapes = [weight.shape for weight in hf_experts.weights(target.module)]
        self._stacked: dict[int, _Stacked] = {}
        self._slices: dict[int, list[_Slice]] = defaultdict(list)
        self.repeats: list[tuple[str, str]] = []  # pairs of keys that mean the same tensor
        if source.config.dora:
            raise ValueError(f"DoRA on the experts {target.path} is not served; {MERGE}")

        groups: dict[tuple[str, int], dict[Role, str]] = defaultdict(dict)
        for name, key in found:
            if key.role not in (Role.A, Role.B):
                raise ValueError(f"{name} is on an expert, where only lora_A and lora_B are served")
            group = groups[key.path, name.count(".base_layer.")]
            if (first := group.setdefault(key.role, name)) != name:
                self.repeats.append((first, name))
        for (path, _), group in groups.items():
            for role in {Role.A, Role.B}.difference(group):
                raise ValueError(f"{path} has no {role.value}; save the adapter again")
        paths = {path for path, _ in groups}
        if all(module_path(path) != path for path in paths):
            self._find_slices(groups)
        elif len(paths) == 1:
            self._find_stacked(paths.pop(), {depth: group for (_, depth), group in groups.items()})
        else:
            raise ValueError(
                f"{target.path} has keys in two layouts; pass one adapter's tensors only"
            )

    @property
    def rank(self) -> int:
        return max(map(self._rank, (_UP, _DOWN)))

    def factors(self, read: Callable[[str], Tensor]) -> dict[int, Factors]:
        """By projection."""
        result = {}
        for which, whole in self._stacked.items():
            pair, experts = whole.pair, self._shapes[which][0]
            a = read(pair.a).unflatten(0, (experts, pair.rank))
            if self._source.config.b_layout == "grouped_by_expert":
                b = read(pair.b).unflatten(1, (experts, pair.rank)).permute(1, 0, 2)
            else:
                b = read(pair.b).unflatten(1, (pair.rank, experts)).permute(2, 0, 1)
            a, b = (b.mT, a.mT) if whole.swapped else (a, b)
            result[which] = Factors(a, b, pair.scale)
        for which, slices in self._slices.items():
            (experts, outputs, inputs), rank = self._shapes[which], self._rank(which)
            a = torch.zeros(experts, rank, inputs, dtype=torch.float32, device="cpu")
            b = a.new_zeros(experts, outputs, rank)
            # A slot has one scale, so B makes up the difference where alpha_pattern gives several.
            scale = max((each.pair.scale for each in slices), key=abs)
            for pair, expert, rows, first in slices:
                ranks = slice(first, first + pair.rank)
                a[expert, ranks] = read(pair.a)
                b[expert, rows, ranks] = read(pair.b) * (pair.scale / scale if scale else 1)
            result[which] = Factors(a, b, scale)
        return result

    def _rank(self, which: int) -> int:
        if which in self._stacked:
            return self._stacked[which].pair.rank
        return max((s.first + s.pair.rank for s in self._slices.get(which, ())), default=0)

    def _find_stacked(self, path: str, by_depth: dict[int, dict[Role, str]]) -> None:
        """PEFT wraps the module once for each parameter, so the first lies deepest."""
        config, module = self._source.config, self._module
        names = [hf_experts.up_name(module), hf_experts.DOWN]
        for other, _ in module.named_parameters(recurse=False):
            if other not in names and config.targets_parameter(f"{path}.{other}"):
                raise ValueError(f"it adapts {path}.{other}, which is not served; {MERGE}")
        targeted = [name for name in names if config.targets_parameter(f"{path}.{name}")] or names
        if sorted(by_depth) != list(range(len(targeted))):
            raise ValueError(
                f"{path} has {len(by_depth)} pairs of factors, which does not fit the config's "
                f"target_parameters, {list(config.parameters)}; check that it is this adapter's"
            )
        for depth, name in enumerate(reversed(targeted)):
            which = names.index(name)
            self._stacked[which] = self._whole(by_depth[depth], f"{path}.{name}", which)

        known = {whole.swapped for whole in self._stacked.values()} - {None}
        if len(known) > 1:
            raise ValueError(f"the factors of {path} are not in one layout; check the base model")
        swapped = known.pop() if known else _swapped_by(config, module.is_transposed, path)
        for whole in self._stacked.values():
            whole.swapped = swapped

    def _whole(self, group: dict[Role, str], path: str, which: int) -> _Stacked:
        (experts, outputs, inputs), config = self._shapes[which], self._source.config
        a, b = group[Role.A], group[Role.B]
        shapes = self._source.shapes[a], self._source.shapes[b]
        rank = max(shapes[0][0] // experts, 1) if shapes[0] else 1
        total = experts * rank
        plain, swapped = ((total, inputs), (outputs, total)), ((total, outputs), (inputs, total))
        if shapes not in (plain, swapped):
            raise ValueError(
                f"{a} and its lora_B have shapes {shapes}; they should be {plain} for {experts} "
                f"experts that map {inputs} to {outputs}: check the base model"
            )
        # Shapes alone cannot tell twice the experts from twice the rank.
        if (stated := config.stated_ranks(path)) and rank not in stated:
            raise ValueError(
                f"{a} has {total} rows, which is not rank {stated[0]} for each of {experts} "
                "experts; check the base model, and that the config is this adapter's"
            )
        if config.b_layout is None and rank > 1 and experts > 1:
            raise ValueError(
                f"Unsloth saved {b}, and its releases order those columns in two ways that look "
                'alike; add "lora_B_layout" to the config: "grouped_by_expert" if it was trained '
                'before September 2026, or else "rank_major"'
            )
        pair = _Pair(a, b, rank, config.scale(path, rank))
        return _Stacked(pair, None if inputs == outputs else shapes == swapped)

    def _find_slices(self, groups: dict[tuple[str, int], dict[Role, str]]) -> None:
        module, shapes = self._module, self._source.shapes
        experts, hidden, inner = self._shapes[_DOWN]
        parts = {"up": slice(None), "down": slice(None)}
        if module.has_gate and module.is_concatenated:
            parts |= {"gate": slice(inner), "up": slice(inner, None)}
        elif module.has_gate:
            parts |= {"gate": slice(0, None, 2), "up": slice(1, None, 2)}

        used: dict[tuple[int, int], int] = defaultdict(int)
        seen = set()
        for (path, _), group in sorted(groups.items()):
            _, number, name = path.rsplit(".", 2)
            expert, part = int(number), _PARTS.get(name, "")
            if expert >= experts or part not in parts:
                raise ValueError(
                    f"{path} is not a projection ({', '.join(parts)}) of one of the {experts} "
                    f"experts in {self._site.path}; check the base model"
                )
            if (expert, part) in seen:
                raise ValueError(f"{path} is saved twice; pass one adapter's tensors only")
            seen.add((expert, part))
            which, inputs, outputs = (
                (_DOWN, inner, hidden) if part == "down" else (_UP, hidden, inner)
            )
            a, b = group[Role.A], group[Role.B]
            rank = max(shapes[a][0], 1) if shapes[a] else 1
            if (shapes[a], shapes[b]) != (wanted := ((rank, inputs), (outputs, rank))):
                raise ValueError(
                    f"{a} and its lora_B have shapes {shapes[a], shapes[b]}; they should be "
                    f"{wanted}: check the base model"
                )
            self._source.config.check_rank(path, rank)
            pair = _Pair(a, b, rank, self._source.config.scale(path, rank))
            self._slices[which].append(_Slice(pair, expert, parts[part], used[which, expert]))
            used[which, expert] += rank


def _swapped_by(config: Config, transposed: bool, path: str) -> bool:
    """For square weights, where only the release of PEFT tells which factor meets the input."""
    before, during, after = not transposed, True, False
    if config.version is None:
        return before
    answers = {during, after}
    if match := _VERSION.fullmatch(config.version):
        release = tuple(map(int, match.groups()[:3]))
        if release >= _SWAPPED_RELEASE:
            answers = {during if release == _SWAPPED_RELEASE else after}
        else:
            answers = {before}
        if match[4] and (0, 18, 1) <= release <= (0, 19, 1):  # built between two releases
            answers = {during, after if release > _SWAPPED_RELEASE else before}
    if len(answers) > 1:
        raise ValueError(
            f"the weights of {path} are square, and peft_version {config.version!r} does not say "
            "which way its factors go; set it to the release that the training code matches"
        )
    return answers.pop()
