"""What only a whole call of `generate` shows: its prompts, and how it repeats or drops rows."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

_REPEATING_OPTIONS = ("num_beams", "num_return_sequences")


@dataclass
class Generation:
    prompts: Tensor | None  # it may encode their images before any forward has seen them
    repeats: int  # the rows that it makes of each prompt, side by side
    first_rows: dict[nn.Module | None, int] = field(default_factory=dict)  # by the module called

    @classmethod
    def of(cls, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> "Generation":
        """From the arguments of `model.generate`."""
        ids = args[0] if args else kwargs.get("input_ids", kwargs.get("inputs"))
        is_text = isinstance(ids, Tensor) and not ids.is_floating_point()
        repeats = 1
        if hasattr(model, "generation_config"):  # another `generate` may order its rows any way
            config = args[1] if len(args) > 1 else kwargs.get("generation_config")
            for name in _REPEATING_OPTIONS:
                defaults = (getattr(each, name, None) for each in (config, model.generation_config))
                repeats = max(repeats, next(filter(None, (kwargs.get(name), *defaults)), 1))
        return cls(ids if is_text else None, repeats)

    def check_rows(self, module: nn.Module | None, rows: int) -> None:
        """For a selection whose rows differ. Fewer rows might still fit its names."""
        if rows < (first := self.first_rows.setdefault(module, rows)):
            raise ValueError(
                f"generate went from {first} rows to {rows}, and which it kept is unknown; for a "
                "model that drops finished rows, give every row the same adapter"
            )
