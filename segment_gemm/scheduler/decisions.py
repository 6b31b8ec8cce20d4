"""Lets a tuning file, or a trial for one, replace what a rule decides.

A replacement is only ever a name. It is looked up among the options that `options.py` lists for the
very problem at hand, so no file can bring in a choice that is not legal there.
"""

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar, cast

Rule = TypeVar("Rule", bound=Callable[..., Any])
Choices = Mapping[str, str]  # an option's name for each decision, such as "GEMM 1" or "form"


class Option(NamedTuple):
    name: str  # tuning files hold it, so it must not depend on the rows
    choice: Any
    promising: bool = True  # worth timing at these sizes


@dataclass
class Decisions:
    """Those of one call."""

    options: Mapping[str, Callable[..., Iterable[Option]]]  # each takes its rule's arguments
    forced: Choices
    others: dict[str, list[Option]] | None = None  # given a dict, it lists what was passed over
    made: dict[str, Any] = field(default_factory=dict)
    lacking: list[str] = field(default_factory=list)  # forced, and not among the options

    def decide(self, kind: str, numbered: bool, rule: Rule, args: list[Any], at: int) -> Any:
        # What one rule asks another is no decision of the call's, but all must agree on the sort.
        shared = {name: self.forced[name] for name in self.forced if name == "sort"}
        inner = Decisions(self.options, shared) if kind != "sort" else None
        args[at] = replace(args[at], decisions=inner)
        name = f"{kind} {sum(each.startswith(kind) for each in self.made)}" if numbered else kind
        choice, wanted = rule(*args), self.forced.get(name)
        if wanted is not None or self.others is not None:
            legal = {option.name: option for option in self.options[kind](*args)}
            if wanted in legal:
                choice = legal[wanted].choice
            elif wanted is not None:
                self.lacking.append(name)
            if self.others is not None:
                self.others[name] = [each for each in legal.values() if each.choice != choice]
        self.made[name] = choice
        return choice


def decision(kind: str, numbered: bool = False) -> Callable[[Rule], Rule]:
    """Marks a rule that has a `device`. If it is `numbered`, each use of it is decided apart."""

    def marked(rule: Rule) -> Rule:
        names = [*inspect.signature(rule).parameters]
        at = names.index("device")

        @functools.wraps(rule)
        def decided(*args: Any, **named: Any) -> Any:
            every = [*args, *(named[name] for name in names[len(args) :] if name in named)]
            if (decisions := every[at].decisions) is None:
                return rule(*args, **named)
            return decisions.decide(kind, numbered, rule, every, at)

        return cast(Rule, decided)

    return marked
