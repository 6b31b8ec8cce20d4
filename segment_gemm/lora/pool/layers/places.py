"""Notices when a layer that has slots is taken out of the model."""

from collections.abc import Sequence
from operator import attrgetter

from torch import nn

from segment_gemm.lora.pool.selection.selections import Selection

from .linear import Layer

_children = attrgetter("_modules")


class Places:
    """Where the model holds its modules. The one that takes a layer's place has no slots."""

    def __init__(self, model: nn.Module, layers: Sequence[Layer]) -> None:
        self._model, self._layers = model, layers
        self._read()

    def check(self, selection: Selection) -> None:
        """Runs before each forward with adapters, so it compares without a loop in Python."""
        parents, children, gone = self._state
        if list(map(_children, parents)) != children:
            gone = self._read()
        for layer in gone:
            if not layer.rows.isdisjoint(selection.active):
                raise ValueError(
                    f"{layer.target.path} was replaced after attach, and the new layer has no "
                    "adapters; detach the pool, and attach a new one"
                )

    def _read(self) -> list[Layer]:
        modules = set(self._model.modules())
        parents = [module for module in modules if module._modules]
        gone = [layer for layer in self._layers if layer.target.module not in modules]
        self._state = parents, [dict(parent._modules) for parent in parents], gone
        return gone
