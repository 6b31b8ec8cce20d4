"""A record's fields in one flat row, which is how torch's operators and the cache take them."""

import dataclasses
from collections.abc import Sequence
from typing import Annotated, Any, Optional, Union, get_args, get_origin

from .calls.common import WRITTEN, Count, T

_TORCH_TYPES: dict[object, str] = {
    T: "Tensor",
    Annotated[T, WRITTEN]: "Tensor(b!)",
    Optional[T]: "Tensor?",  # noqa: UP045
    list[T]: "Tensor[]",  # type: ignore[valid-type]
    Count: "SymInt",
    **{kind: kind.__name__ for kind in (bool, int, float, str)},
}


class Schema:
    """A nested record's fields take its place, as w13, w13_scales, ..., lora_token_slots.

    One that may be None holds only tensors. Each is then None or, if it is a list, empty.
    """

    def __init__(self, record: Any) -> None:
        self._record = get_origin(record)
        fields = dataclasses.fields(self._record)
        self._fields = [field.name for field in fields]
        self._nested: list[tuple[int, Schema, bool]] = []  # its place, and if it may be None
        self.names: list[str] = []
        self.types: list[str] = []
        for at, field in enumerate(fields):
            if field.type in _TORCH_TYPES:
                self.names.append(field.name)
                self.types.append(_TORCH_TYPES[field.type])
                continue
            optional = get_origin(field.type) is Union
            inner = Schema(get_args(field.type)[0] if optional else field.type)
            self._nested.append((at, inner, optional))
            self.names += [f"{field.name}_{name}".removesuffix("_values") for name in inner.names]
            self.types += ["Tensor?" if optional and t == "Tensor" else t for t in inner.types]

    def flatten(self, record: Any) -> list[Any]:
        if record is None:
            return [[] if kind == "Tensor[]" else None for kind in self.types]
        values = [getattr(record, name) for name in self._fields]
        for at, inner, _ in self._nested[::-1]:
            values[at : at + 1] = inner.flatten(values[at])
        return values

    def build(self, flat: Sequence[Any]) -> Any:
        """The inverse of `flatten`."""
        values = list(flat)
        for at, inner, optional in self._nested:
            own = values[at : at + len(inner.names)]
            values[at : at + len(own)] = [None if optional and own[0] is None else inner.build(own)]
        return self._record(*values)
