"""Finds models that use a layer's weight or bias without calling the layer, as Mamba does.

No hook runs there, so an adapter cannot replace that tensor for some rows. Only the model's source
shows it before a forward.
"""

import functools
import inspect
import re

from torch import nn

# These uses compute nothing from the values, or only look for a padding or placeholder token.
_HARMLESS = r"\.(dtype|device|shape|size|ndim|is_\w+)\b| is | = |\[(None|[\w.]*pad_token_id)"


def reader_of(model: nn.Module, path: str, attribute: str, any_use: bool = False) -> str | None:
    """The class of a module above `path` whose forward reads that attribute of it."""
    parts, unless = path.split("."), "" if any_use else f"(?!{_HARMLESS})"
    for depth in range(len(parts)):
        kind: type = type(model.get_submodule(".".join(parts[:depth])))
        use = re.escape(".".join(["self", *parts[depth:], attribute]))
        if re.search(rf"\b{use}\b{unless}", _forward_source(kind)):
            return kind.__name__
    return None


@functools.lru_cache(256)
def _forward_source(kind: type) -> str:
    """That of `forward` and of the methods that it names, less comments. Empty if there is none."""
    names, sources = ["forward"], []
    for name in names:  # the list grows
        for method in (vars(each).get(name) for each in kind.__mro__ if each is not nn.Module):
            try:
                source = re.sub("#.*", "", inspect.getsource(method))  # type: ignore[arg-type]
            except (OSError, TypeError):
                continue
            sources.append(source)
            names += set(re.findall(r"\bself\.(\w+)\(", source)).difference(names)
    return "\n".join(sources)
