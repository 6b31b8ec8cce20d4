"""PEFT's `alpha_pattern` and `rank_pattern`: regexes that match a module's path, or its end.

They come from a stranger's file, so the time that they may take is bounded.
"""

import math
import re
import time
from collections.abc import Iterator, Mapping
from typing import Any

import regex

MAX_PATTERNS = 2**16
MAX_REGEXES = 1024  # of those, the keys that are more than a dotted name
MAX_LENGTH = 4096
MAX_REPEATS = 10_000  # a key's counts multiplied together, as each is unrolled when it is compiled
SECONDS = 1.0  # for all of a config's regexes together,
SECONDS_PER_MATCH = 5e-5  # and this much more for each one tried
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
        self._name, self._values, self._seconds_left = name, values, SECONDS
        self._regexes = {key: self._compile(key) for key in regexes}

    def candidates(self, path: str) -> list[float]:
        """As `matching`, but quick for the thousands of dotted names that some configs list."""
        if self._regexes or not self._values:
            return list(self.matching(path))
        parts = path.split(".")
        ends = (".".join(parts[start:]) for start in range(len(parts)))
        return [self._values[end] for end in ends if end in self._values]

    def matching(self, path: str) -> Iterator[float]:
        """The values of the keys that match, in the file's order."""
        if not self._values:
            return
        lengths = {len(path), *(len(path) - at - 1 for at, each in enumerate(path) if each == ".")}
        for key, value in self._values.items():
            if key in self._regexes:
                if self._matches(key, path):
                    yield value
            elif len(key) in lengths:  # a dot in a key stands for any character
                if all(a in (b, ".") for a, b in zip(reversed(key), reversed(path), strict=False)):
                    yield value

    def _compile(self, key: str) -> Any:
        try:
            repeats = math.prod(
                max(int(count), 1) for count in re.findall(r"\{(\d+)", key[:MAX_LENGTH])
            )
            if len(key) > MAX_LENGTH or repeats > MAX_REPEATS:
                raise OverflowError(f"over {MAX_LENGTH} characters or {MAX_REPEATS} repeats")
            re.compile(pattern := rf"(.*\.)?({key})$")  # PEFT uses `re`, which accepts less
            return regex.compile(pattern)
        except (re.error, regex.error, OverflowError, RecursionError) as error:
            raise ValueError(
                f"{self._name} has the key {key!r:.80}; it should be a regex ({error})"
            ) from None

    def _matches(self, key: str, path: str) -> bool:
        start, allowed = time.process_time(), self._seconds_left + SECONDS_PER_MATCH
        try:
            match = self._regexes[key].match(path, timeout=max(allowed, SECONDS_PER_MATCH))
        except TimeoutError:
            raise ValueError(
                f"{self._name} has the key {key!r:.80}, which takes too long to match {path}; "
                "write it without nested repeats"
            ) from None
        self._seconds_left = min(allowed - (time.process_time() - start), SECONDS)
        return match is not None
