"""What a pool has room for, and how to ask for more."""

from collections.abc import Sequence
from typing import NoReturn

from torch import nn

from segment_gemm.lora.model.targets import Target
from segment_gemm.lora.peft.keys import Modules
from segment_gemm.lora.pool.layers.linear import Layer


class Capacity:
    def __init__(
        self,
        model: nn.Module,
        targets: Sequence[Target],
        layers: Sequence[Layer],
        selectors: list[str],
        head_bytes_needed: int | None,
    ) -> None:
        self.modules = Modules(model)
        self.targets = {target.module: target for target in targets}  # with or without slots
        self.layers = {layer.target.module: layer for layer in layers}
        self.head_bytes_needed = head_bytes_needed  # set if max_head_bytes left saved heads out
        self._selectors = selectors

    def ask_for(self, targets: Sequence[Target], group: str | None = None) -> NoReturn:
        more = [group or (target.groups[0] if target.groups else target.path) for target in targets]
        selectors = list(dict.fromkeys([*self._selectors, *more]))
        again = ""
        if selectors == self._selectors:
            again = " again, now that the experts run on segment_gemm,"
        raise ValueError(
            f"it changes {targets[0].path}, for which the pool has no room; "
            f"attach{again} with targets={selectors}"
        )
