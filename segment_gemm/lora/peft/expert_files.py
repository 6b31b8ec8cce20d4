"""Reads an adapter's tensors for one module of stacked experts, in any of the known layouts."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from segment_gemm.lora.model.targets import Target
from segment_gemm.moe import hf_experts

from .config import MERGE, Config
from .files import Source
from .keys import Key, Role
from .unsloth import BY_EXPERT

_UP, _DOWN = 0, 1
_PARTS = {
    **dict.fromkeys(("gate_proj", "w1"), "gate"),
    **dict.fromkeys(("up_proj", "w3"), "up"),
    **dict.fromkeys(("down_proj", "w2"), "down"),
    **dict.fromkeys(("gate_up_proj", "w13"), "gate_up"),
}
_VERSION = re.compile(r"(\d+)\.(\d+)\.(\d+)(.*)")
_SWAPPED_RELEASE = (0, 19, 0)  # the one that swapped the factors of transposed experts


class ExpertKey(NamedTuple):
    """A key, read as a path to stacked experts and then perhaps to a projection."""

    name: str
    key: Key
    owner: str  # the path of the experts
    projection: str | None = None
    expert: int | None = None  # None is for all of them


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
    by_expert: bool  # B is [b, experts * r] instead, or [b, experts, r]
    swapped: bool | None  # A is the factor on the output's side; None while that is not known


class _Slice(NamedTuple):
    """One pair for some rows of one expert or of all. A factor that all share is broadcast."""

    pair: _Pair
    experts: slice
    rows: slice
    first: int  # of the ranks: the gate and the up projection each have their own


class ExpertFactors(NamedTuple):
    """Of one projection."""

    a: Tensor  # [experts, r, inputs]
    b: Tensor  # [experts, outputs, r]
    scale: float


def readings(name: str, key: Key) -> Iterator[ExpertKey]:
    """Only the model can tell which is right: `layers.0.experts` looks like `experts.0.w1`."""
    yield ExpertKey(name, key, key.path)
    above, _, projection = key.path.rpartition(".")
    yield ExpertKey(name, key, above, projection)
    owner, _, number = above.rpartition(".")
    if number.isdecimal():
        yield ExpertKey(name, key, owner, projection, int(number))


class ExpertFile:
    """Checks the shapes when it is made; `factors` then reads the data."""

    def __init__(self, source: Source, target: Target, found: list[ExpertKey]) -> None:
        self._source, self._site = source, target
        self._module: Any = target.module
        self._shapes = [weight.shape for weight in hf_experts.weights(target.module)]
        self._stacked: dict[int, _Stacked] = {}
        self._slices: dict[int, list[_Slice]] = defaultdict(list)
        self.repeats: list[tuple[str, str]] = []  # pairs of keys that mean the same tensor
        if source.config.dora or source.config.lora_bias:
            what = "DoRA" if source.config.dora else "lora_bias"
            raise ValueError(f"{what} on the experts {target.path} is not served; {MERGE}")

        groups: dict[tuple[str, int], dict[Role, str]] = defaultdict(dict)
        for name, key, *_ in found:
            if key.role not in (Role.A, Role.B):
                raise ValueError(f"{name} is on an expert, where only lora_A and lora_B are served")
            group = groups[key.path, name.count(".base_layer.")]
            if (first := group.setdefault(key.role, name)) != name:
                self.repeats.append((first, name))
        for (path, _), group in groups.items():
            for role in {Role.A, Role.B}.difference(group):
                raise ValueError(f"{path} has no {role.value}; save the adapter again")
        paths = {each.key.path: each for each in found}
        if all(each.projection is not None for each in found):
            self._find_slices([(paths[path], group) for (path, _), group in sorted(groups.items())])
        elif len(paths) == 1:
            by_depth = {depth: group for (_, depth), group in groups.items()}
            self._find_stacked(found[0].owner, by_depth)
        else:
            raise ValueError(
                f"{target.path} has keys in two layouts; pass one adapter's tensors only"
            )

    @property
    def rank(self) -> int:
        return max(map(self._rank, (_UP, _DOWN)))

    def factors(self) -> dict[int, ExpertFactors]:
        """By projection."""
        result, read = {}, self._source.floats
        for which, whole in self._stacked.items():
            pair, experts = whole.pair, self._shapes[which][0]
            a = read(pair.a).unflatten(0, (experts, pair.rank))
            if whole.by_expert:
                b = read(pair.b).reshape(-1, experts, pair.rank).permute(1, 0, 2)
            else:
                b = read(pair.b).unflatten(1, (pair.rank, experts)).permute(2, 0, 1)
            a, b = (b.mT, a.mT) if whole.swapped else (a, b)
            result[which] = ExpertFactors(a, b, pair.scale)
        for which, slices in self._slices.items():
            (experts, outputs, inputs), rank = self._shapes[which], self._rank(which)
            a = read(slices[0].pair.a).new_zeros(experts, rank, inputs, dtype=torch.float32)
            b = a.new_zeros(experts, outputs, rank)
            # A slot has one scale, so B makes up the difference where alpha_pattern gives several.
            scale = max((each.pair.scale for each in slices), key=abs)
            for pair, some, rows, first in slices:
                ranks = slice(first, first + pair.rank)
                a[some, ranks] = read(pair.a)
                b[some, rows, ranks] = read(pair.b).float() * (pair.scale / scale if scale else 1)
            result[which] = ExpertFactors(a, b, scale)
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
            which, group = names.index(name), by_depth[depth]
            if any(len(shape) == 3 for shape in self._stacked_shapes(group, name, which)):
                pair = self._pair(group, f"{path}.{name}", *self._shapes[which])
                self._slices[which].append(_Slice(pair, slice(None), slice(None), 0))
            else:
                self._stacked[which] = self._whole(group, path, name, which)
        if not self._stacked:
            return

        known = {whole.swapped for whole in self._stacked.values()} - {None}
        if len(known) > 1:
            raise ValueError(f"the factors of {path} are not in one layout; check the base model")
        swapped = known.pop() if known else _swapped_by(config, module.is_transposed, path)
        for whole in self._stacked.values():
            whole.swapped = swapped

    def _stacked_shapes(
        self, group: dict[Role, str], name: str, which: int
    ) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Unsloth gives a B that is grouped by expert three axes, so that PEFT refuses it."""
        a, b = (self._source.shapes[group[role]] for role in (Role.A, Role.B))
        if self._source.config.b_layouts.of(name) == BY_EXPERT and (len(a), len(b)) == (2, 3):
            if b[1] == self._shapes[which][0] and b[1] * b[2] == a[0]:
                b = b[0], a[0]
        return a, b

    def _whole(self, group: dict[Role, str], owner: str, name: str, which: int) -> _Stacked:
        (experts, outputs, inputs), config = self._shapes[which], self._source.config
        a, b, path = group[Role.A], group[Role.B], f"{owner}.{name}"
        shapes, layout = self._stacked_shapes(group, name, which), config.b_layouts.of(name)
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
        if layout is None and rank > 1 and experts > 1:
            raise ValueError(
                f"Unsloth saved {b}, and its releases order those columns in two ways that look "
                'alike; add "lora_B_layout" to the config: "grouped_by_expert" if it was trained '
                'before September 2026, or else "rank_major"'
            )
        pair = _Pair(a, b, rank, config.scale(path, rank))
        return _Stacked(pair, layout == BY_EXPERT, None if inputs == outputs else shapes == swapped)

    def _find_slices(self, groups: list[tuple[ExpertKey, dict[Role, str]]]) -> None:
        module, (experts, _, inner) = self._module, self._shapes[_DOWN]
        parts = {"up": slice(None), "down": slice(None)}
        if module.has_gate and module.is_concatenated:
            parts |= {"gate": slice(inner), "up": slice(inner, None), "gate_up": slice(None)}
        elif module.has_gate:
            parts |= {"gate": slice(0, None, 2), "up": slice(1, None, 2), "gate_up": slice(None)}
        names = _PARTS if module.has_gate else _PARTS | {"w1": "up"}

        used = {which: [0] * experts for which in (_UP, _DOWN)}  # ranks, by expert
        seen = set()
        for (_, (path, *_), _, projection, expert), group in groups:
            if all(0 in self._source.shapes[key] for key in group.values()):
                continue  # it stands in for a projection that these experts do not have
            part = names.get(projection or "", "")
            if (expert or 0) >= experts or part not in parts:
                raise ValueError(
                    f"{path} is not a projection ({', '.join(parts)}) of one of the {experts} "
                    f"experts in {self._site.path}; check the base model"
                )
            if (expert, part) in seen:
                raise ValueError(f"{path} is saved twice; pass one adapter's tensors only")
            seen.add((expert, part))
            which, rows = _DOWN if part == "down" else _UP, parts[part]
            _, outputs, inputs = self._shapes[which]
            count = experts if expert is None else None
            pair = self._pair(group, path, count, len(range(outputs)[rows]), inputs)
            some = slice(None) if expert is None else slice(expert, expert + 1)
            first = max(used[which][some])
            self._slices[which].append(_Slice(pair, some, rows, first))
            used[which][some] = [first + pair.rank] * (count or 1)

    def _pair(
        self, group: dict[Role, str], path: str, experts: int | None, outputs: int, inputs: int
    ) -> _Pair:
        """One expert's matrices, or with `experts`, a matrix for each or one that they share."""
        a, b, config = group[Role.A], group[Role.B], self._source.config
        shapes = self._source.shapes[a], self._source.shapes[b]
        rank = max(shapes[0][-2], 1) if len(shapes[0]) > 1 else 1
        wanted, axes = ((rank, inputs), (outputs, rank)), {shape[:-2] for shape in shapes}
        # Two plain matrices for all experts could also be PEFT's, with the experts side by side.
        fits = axes == {()} if experts is None else {()} != axes <= {(), (1,), (experts,)}
        if not fits or tuple(shape[-2:] for shape in shapes) != wanted:
            first = "" if experts is None else f" after an axis of {experts} experts, or of 1"
            raise ValueError(
                f"{a} and its lora_B have shapes {shapes}; they should be {wanted}{first}: check "
                "the base model"
            )
        config.check_rank(path, rank)
        return _Pair(a, b, rank, config.scale(path, rank))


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
