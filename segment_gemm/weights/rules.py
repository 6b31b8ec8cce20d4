"""Finds which of a checkpoint's settings for single modules apply to a matrix."""

import itertools
import re
from collections.abc import Iterable, Mapping

from .hub import Config
from .regexes import Regexes

MAX_TRIED = 1024  # the patterns that one matrix's name is matched with


def _aliases(name: str) -> list[str]:
    """A multimodal model's settings may have been written for its language model alone."""
    return list(dict.fromkeys((name, name.replace("language_model.", "", 1))))


class _Patterns:
    """Settings may have a regex for each matrix of the model, so not all are tried on each name.

    One with no alternative or optional part can match only names that have the numbers of the
    layer and the expert that it spells out.
    """

    _PLAIN = re.compile(r"[\w.\\^$*+]*")
    _NUMBER = re.compile(r"(?<=[a-z])\\?\.(\d+)(?=\\?\.[a-z])")

    def __init__(self, key: str, patterns: Iterable[str]) -> None:
        self._key, self._regexes = key, Regexes(key)
        self._by_numbers: dict[tuple[str, ...], list[tuple[int, str]]] = {}
        for place, pattern in enumerate(patterns):
            numbers = self._NUMBER.findall(pattern) if self._PLAIN.fullmatch(pattern) else []
            self._by_numbers.setdefault(tuple(numbers[-2:]), []).append((place, pattern))

    def first(self, name: str) -> int | None:
        """The place of the first that matches."""
        numbers = re.findall(r"\d+", name)[-8:]
        subsets = {some for size in range(3) for some in itertools.combinations(numbers, size)}
        tried = sorted(each for some in subsets for each in self._by_numbers.get(some, ()))
        if len(tried) > MAX_TRIED:
            raise ValueError(
                f"the quantisation's {self._key} has {len(tried)} patterns that could match it; "
                f"it should have at most {MAX_TRIED}"
            )
        for place, pattern in tried:
            if any(self._regexes.matches(pattern, alias) for alias in _aliases(name)):
                return place
        return None


class Rules:
    """Those of the setting `key`. A matrix's name comes first, then a parent's, then a regex."""

    def __init__(
        self, key: str, named: Mapping[str, Config], matched: Mapping[str, Config]
    ) -> None:
        self._named = {_aliases(name)[-1]: own for name, own in named.items()} | dict(named)
        self._patterns, self._matched = _Patterns(key, matched), list(matched.values())

    def of(self, name: str) -> Config | None:
        for depth in range(name.count(".") + 1):
            for alias in _aliases(name):
                if (module := alias.rsplit(".", depth)[0]) in self._named:
                    return self._named[module]
        return None if (place := self._patterns.first(name)) is None else self._matched[place]
