"""Whether an engine's release still behaves as a plug-in expects. Each answer is "" or why not."""

import inspect
import pkgutil
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple


class Hook(NamedTuple):
    """Something of the engine's, and for a function, the call that passes between us and it.

    The names of positional parameters do not matter. Nor does a new optional parameter, unless we
    replace the function: the engine could then ask us for something that we would not do.
    """

    path: str  # "module:name"
    positional: int = 0  # with `self`
    keywords: str = ""
    replaced: bool = False

    def why_not(self) -> str:
        try:
            found = pkgutil.resolve_name(self.path)
        except (ImportError, AttributeError) as error:
            return f"{self.path} is missing ({error})"
        if not (self.positional or self.keywords):
            return ""
        signature = inspect.signature(found)
        try:
            call = signature.bind(*range(self.positional), **dict.fromkeys(self.keywords.split()))
        except TypeError as error:
            return f"{self.path} takes other arguments ({error})"
        unknown = sorted(signature.parameters.keys() - call.arguments.keys())
        return f"{self.path} has a new parameter, {unknown[0]}" if self.replaced and unknown else ""


def first_change(hooks: Iterable[Hook]) -> str:
    return next(filter(None, map(Hook.why_not, hooks)), "")


def tried(why_not: Callable[..., str], *args: Any) -> str:
    try:
        return why_not(*args)
    except Exception as error:  # a later release may fail in any way
        return f"a trial raised {error!r}"
