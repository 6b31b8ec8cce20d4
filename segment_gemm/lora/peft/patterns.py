"""PEFT's `alpha_pattern` and `rank_pattern`: regexes that match a module's path, or its end."""

import re
from collections.abc import Iterator, Mapping

from segment_gemm.weights.regexes import Regexes

MAX_PATTERNS = 2**16
MAX_REGEXES = 1024  # of those, the keys that are more than a dotted name
_DOTTED_NAME = re.compile(r"[\w.]*")


class Patterns:
    def __init__(self, name: str, values: Mapping[str, float]) -> None:
        if len(values) > MAX_PATTERNS:
            raise ValueError(
                f"{name} has {len(values)} keys; it should have at most {MAX_PATTERNS}"
            )
        regexes = [key for key in values if not _DOTTED_NAME.fullmatch(key)]
        if len(regexes) > MAX_REGEXES:
            raise ValueError(
                f"{name} has {len(regexes)} regexes; it should have at most {MAX_REGEXES}"
            )
        self.values, self._matcher = values, Regexes(name, r"(.*\.)?({})$")
        self._regexes = {key: self._matcher.compile(key) for key in regexes}

    def candidates(self, path: str) -> list[float]:
        """As `matching`, but quick for the thousands of dotted names that some configs list."""
        if self._regexes or not self.values:
            return list(self.matching(path))
        parts = path.split(".")
        ends = (".".join(parts[start:]) for start in range(len(parts)))
        return [self.values[end] for end in ends if end in self.values]

    def matching(self, path: str) -> Iterator[float]:
        """The values of the keys that match, in the file's order."""
        if not self.values:
            return
        lengths = {len(path), *(len(path) - at - 1 for at, each in enumerate(path) if each == ".")}
        for key, value in self.values.items():
            if key in self._regexes:
                if self._matcher.matches(key, path):
                    yield value
            elif len(key) in lengths:  # a dot in a key stands for any character
                if all(a in (b, ".") for a, b in zip(reversed(key), reversed(path), strict=False)):
                    yield value
