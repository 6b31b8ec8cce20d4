"""The matrices of a layer's experts in a checkpoint: their names, shapes and formats."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, partial
from typing import NamedTuple

import torch

from segment_gemm.weights.files import FLOATS, OpenFiles, TensorHeader
from segment_gemm.weights.fp8 import Quantized
from segment_gemm.weights.matrix import Cut, HeldAs, StoredMatrix, allocate, fill, stems
from segment_gemm.weights.stored import FP8, VALUE_SUFFIXES, Scheme

STACKED = {"experts.gate_up_proj", "experts.up_proj", "experts.down_proj"}
ONE_FORMAT = "the routed experts should all have one format, in 4 bits, FP8 or plain floats"
_STACK = r"experts\.(?:gate_up|up|down)_proj"
# Other families' and libraries' names within a layer, and those that this reader uses for them.
RENAMED = [
    (re.compile(old), new)
    for old, new in [
        (r"^((gate\.)?moe_statics\.)?(?=e_score_correction_bias$)", "gate."),
        (r"^input_linear\.", "experts.gate_up_proj."),
        (r"^output_linear\.", "experts.down_proj."),
        (r"^router\.layer\.", "router."),
        (r"^experts\.([a-z]\w*)\.(\d+)\.", r"experts.\2.\1."),
        (
            rf"^({_STACK})(_weight)?_(?=scale(_inv|_2)?$|packed|shape|zero_point|global)",
            r"\1.weight_",
        ),
        (rf"^({_STACK})_(?=input_|activation_)", r"\1."),
    ]
]


class Share(NamedTuple):
    """What a module holds of a layer's routed experts."""

    experts: range
    intermediate: range


class MatrixPiece(NamedTuple):
    """Some of a stored matrix W[N, K], plain or quantised."""

    stem: str  # the matrix's name, without that of any of its tensors
    expert: int | None  # where all experts are stacked
    rows: range
    columns: range


class Expert(NamedTuple):
    """The pieces that make an expert's two matrices, each one below the last."""

    w13: list[MatrixPiece]
    w2: list[MatrixPiece]


class ExpertFiles:
    """One layer's tensors, by their names after the layer's prefix. It reads only headers.

    `scheme_of` takes the whole name of a quantised matrix, and the header of its values. `title`
    names the checkpoint, for errors.
    """

    hidden: int  # from the router, or from the module that is to hold the experts

    def __init__(
        self,
        headers: Iterable[TensorHeader],
        prefix: str,
        title: str,
        scheme_of: Callable[[str, TensorHeader], Scheme],
    ) -> None:
        self.prefix, self.title = prefix, title
        self.headers: dict[str, TensorHeader] = {}
        for header in headers:
            if (name := _usual_name(header, prefix)) in self.headers:
                other = self.headers[name].key
                raise ValueError(f"{header.key} and {other} are the same thing twice")
            self.headers[name] = header
        self.quantized: dict[str, StoredMatrix] = {}
        for stem, header in stems(self.headers):
            key = header.key.removesuffix(next(filter(header.key.endswith, VALUE_SUFFIXES), ""))
            self.quantized[stem] = StoredMatrix(stem, key, scheme_of(key, header), self.headers)

    @cached_property
    def down(self) -> str:
        return self.first("experts.down_proj", "experts.0.down_proj", "experts.0.w2")

    @property
    def fused(self) -> bool:
        return self.down == "experts.down_proj"

    @cached_property
    def gated(self) -> bool:
        return any(map(self.has, ("experts.gate_up_proj", "experts.0.gate_proj", "experts.0.w3")))

    def has(self, stem: str) -> bool:
        return stem in self.quantized or plain_name(stem) in self.headers

    def first(self, *stems: str) -> str:
        for stem in stems:
            if self.has(stem):
                return stem
        raise self._missing(*map(plain_name, stems))

    def _missing(self, *names: str) -> ValueError:
        return ValueError(f"{self.title} has no {' or '.join(self.prefix + n for n in names)}")

    def plain(self, name: str) -> TensorHeader:
        if (header := self.headers.get(name)) is None:
            raise self._missing(name)
        if header.dtype not in FLOATS:
            raise ValueError(
                f"{header.key} has dtype {header.dtype}; it is read only as {' or '.join(FLOATS)}"
            )
        return header

    def _size(self, stem: str, transposed: bool = False) -> tuple[int, ...]:
        """A matrix's N and K."""
        if matrix := self.quantized.get(stem):
            return matrix.size(transposed)
        header, ndim = self.plain(plain_name(stem)), 3 if stem in STACKED else 2
        if len(header.shape) != ndim:
            raise ValueError(f"{header.key} has shape {header.shape}; it should be {ndim}-D")
        return header.shape[:-3:-1] if transposed else header.shape[-2:]

    @property
    def _fused_up(self) -> str:
        return "experts.gate_up_proj" if self.gated else "experts.up_proj"

    @cached_property
    def transposed(self) -> bool:
        """Of stacked experts. Either matrix may be square, but not both, so their shapes tell."""

        def fits(transposed: bool) -> bool:
            up, down = (self._size(stem, transposed) for stem in (self._fused_up, self.down))
            return up[1] == down[0] == self.hidden

        return self.fused and self.gated and not fits(False) and fits(True)

    @cached_property
    def intermediate(self) -> int:
        return self._size(self.down, self.transposed)[1]

    def routed(self, share: Share, interleaved: bool) -> list[Expert]:
        inner, full = share.intermediate, self.intermediate
        if not self.fused:
            numbered = self.down.endswith("w2")
            return [self._apart(f"experts.{e}", inner, numbered) for e in share.experts]
        if interleaved:
            runs = [range(2 * inner.start + half, 2 * inner.stop, 2) for half in (0, 1)]
        else:
            runs = [inner, range(full + inner.start, full + inner.stop)][: 1 + self.gated]
        hidden = range(self.hidden)
        return [
            Expert(
                [MatrixPiece(self._fused_up, expert, rows, hidden) for rows in runs],
                [MatrixPiece(self.down, expert, hidden, inner)],
            )
            for expert in share.experts
        ]

    def _apart(self, owner: str, inner: range, numbered: bool) -> Expert:
        """An expert whose matrices have names of their own."""
        *ups, down = ("w1", "w3", "w2") if numbered else ("gate_proj", "up_proj", "down_proj")
        hidden = range(self.hidden)
        return Expert(
            [MatrixPiece(f"{owner}.{up}", None, inner, hidden) for up in ups[not self.gated :]],
            [MatrixPiece(f"{owner}.{down}", None, hidden, inner)],
        )

    def why_not(self, experts: list[Expert]) -> str | None:
        """Why one `fused_experts` call cannot take these. w13 and w2 may differ only in details."""

        def described(stem: str) -> str:
            if (matrix := self.quantized.get(stem)) is None:
                return f"{self.prefix}{stem} is not quantised"
            held_as = matrix.held_as
            zeros = "with" if held_as.zero_points else "without"
            scales = f"{held_as.scale_dtype} scales {zeros} zero points"
            return f"{matrix.key} is {matrix.scheme} ({scales})"

        def held_as(stem: str) -> HeldAs | None:
            matrix = self.quantized.get(self.first(stem))
            return None if matrix is None else matrix.held_as

        up, down = (pieces[0].stem for pieces in experts[0])
        is_fp8 = {None if own is None else own.kind == FP8 for own in map(held_as, (up, down))}
        if len(is_fp8) > 1:
            return f"{described(up)}, but {described(down)}"
        for expert in experts:
            for first, pieces in zip((up, down), expert, strict=True):
                for piece in pieces:
                    if held_as(piece.stem) != held_as(first):
                        return f"{described(first)}, but {described(piece.stem)}"
        matrices = filter(None, map(self.quantized.get, (up, down)))
        return next(filter(None, (each.scheme.why_not(each.key) for each in matrices)), None)

    def check_routed(self, experts: list[Expert]) -> None:
        """Raises unless one `fused_experts` call can take them."""
        if reason := self.why_not(experts):
            raise ValueError(f"{reason}; {ONE_FORMAT}")

    def allocate(self, experts: list[Expert], device: torch.device) -> list[Quantized]:
        """An uninitialised w13 and w2 for quantised experts."""
        return [allocate(self._cuts(own), len(experts), device) for own in experts[0]]

    def fills(
        self, source: OpenFiles, weights: Sequence[Quantized], experts: list[Expert]
    ) -> Iterator[partial[None]]:
        """The steps that read what `allocate` gave."""
        for at, expert in enumerate(experts):
            for own, pieces in zip(weights, expert, strict=True):
                yield partial(fill, source, own, at, self._cuts(pieces))

    def _cuts(self, pieces: list[MatrixPiece]) -> list[Cut]:
        return [Cut(self.quantized[p.stem], p.expert, p.rows, p.columns) for p in pieces]


def _usual_name(header: TensorHeader, prefix: str) -> str:
    """A plain stack has the matrix's own name, and a quantised one has tensors below that name."""
    name = header.key.removeprefix(prefix)
    for pattern, usual in RENAMED:
        name = pattern.sub(usual, name, count=1)
    if (stem := name.removesuffix(".weight")) in STACKED:
        return stem if header.dtype in FLOATS else f"{stem}.weight"
    return name


def plain_name(stem: str) -> str:
    """Of the tensor that holds a matrix that is not quantised."""
    return stem if stem in STACKED else f"{stem}.weight"
