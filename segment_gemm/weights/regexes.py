"""Regexes from a stranger's file, with bounds on the memory and the time that they may take."""

import math
import re
import time
from typing import Any

import regex

MAX_LENGTH = 4096
MAX_UNROLLED = 2**20  # characters, in all of a setting's regexes together
SECONDS = 1.0  # for all of their matches together,
SECONDS_PER_MATCH = 5e-5  # and this much more for each one tried
_REPEAT = re.compile(r"(\)?)(?:\{(\d+)|\+)")
_VERBOSE = re.compile(r"\(\?[a-zA-Z]*x")


class Regexes:
    """Those of the setting `name`. Each is put into `form`, and matched at the start of a text."""

    def __init__(self, name: str, form: str = "{}") -> None:
        self._name, self._form = name, form
        self._compiled: dict[str, Any] = {}
        self._characters_left, self._seconds_left = MAX_UNROLLED, SECONDS

    def compile(self, key: str) -> Any:
        if key not in self._compiled:
            try:
                self._reserve(key)
                re.compile(pattern := self._form.format(key))  # the file's own library uses `re`
                self._compiled[key] = regex.compile(pattern, cache_pattern=False)
            except (re.error, regex.error, OverflowError, RecursionError) as error:
                raise ValueError(
                    f"{self._name} has the key {key!r:.80}; it should be a regex ({error})"
                ) from None
        return self._compiled[key]

    def matches(self, key: str, text: str) -> bool:
        compiled = self.compile(key)
        start, allowed = time.process_time(), self._seconds_left + SECONDS_PER_MATCH
        try:
            match = compiled.match(text, timeout=max(allowed, SECONDS_PER_MATCH))
        except TimeoutError:
            raise ValueError(
                f"{self._name} has the key {key!r:.80}, which takes too long to match {text}; "
                "write it without nested repeats"
            ) from None
        self._seconds_left = min(allowed - (time.process_time() - start), SECONDS)
        return match is not None

    def _reserve(self, key: str) -> None:
        """Compiling copies what is repeated, once for each repeat that a match must have."""
        if len(key) > MAX_LENGTH:
            raise OverflowError(f"over {MAX_LENGTH} characters")
        if _VERBOSE.search(key):  # its spaces and comments could hide a repeat
            raise OverflowError("without the flag x")
        repeats = [(group, int(least or 1)) for group, least in _REPEAT.findall(key)]
        size = len(key) + sum(least for group, least in repeats if not group)
        size *= math.prod(least + 1 for group, least in repeats if group)
        if size > self._characters_left:
            raise OverflowError(f"all keys, with their repeats, exceed {MAX_UNROLLED} characters")
        self._characters_left -= size
