"""What only a whole call of `generate` shows: its prompts, and a batch that loses rows."""

from dataclasses import dataclass, field
from threading import get_ident
from typing import Any

from torch import Tensor, nn

from segment_gemm.lora.model.patches import Override


@dataclass
class Generation:
    prompts: Tensor | None  # it may encode their images before any forward has seen them
    first_rows: dict[nn.Module, int] = field(default_factory=dict)  # by the module that it called

    def check_rows(self, module: nn.Module, rows: int) -> None:
        """For a selection whose rows differ. Fewer rows might still divide among its names."""
        if rows < (first := self.first_rows.setdefault(module, rows)):
            raise ValueError(
                f"generate went from {first} rows to {rows}, and which it kept is unknown; for a "
                "model that drops finished rows, give every row the same adapter"
            )


class GeneratePatch(Override):
    """Stands in for a model's `generate` until `remove`, and keeps a `Generation` for each call."""

    def __init__(self, model: nn.Module, batch: Any) -> None:
        self._batch = batch
        super().__init__(model, "generate", self.generate)

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        ids = args[0] if args else kwargs.get("input_ids", kwargs.get("inputs"))
        is_text = isinstance(ids, Tensor) and not ids.is_floating_point()
        self._batch.generations[get_ident()] = Generation(ids if is_text else None)
        try:
            return self.original(*args, **kwargs)
        finally:
            self._batch.generations.pop(get_ident(), None)
