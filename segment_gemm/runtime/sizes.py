"""Symbolic sizes, so that one recorded program serves a range of row counts.

Checking and scheduling a call takes about a millisecond, and a server's token count changes at
every step. So the check and the launcher run once on `Size`s, which act as the numbers they hold
and write down what is done to them. Arithmetic becomes a line of Python. A comparison becomes a
guard, which says that it must come out the same way again. Running those lines on other sizes takes
microseconds, and gives either the launches' new arguments or the first guard that failed.

torch's own symbolic integers would do, but they take many milliseconds to trace and to evaluate.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

# From a call's sizes to its output's shape and its launches' values, or to a failed guard's number.
Evaluate = Callable[[Sequence[int]], tuple[tuple[int, ...], tuple[int, ...]] | int]


class Trace:
    """What has been computed from, and assumed about, one call's sizes."""

    def __init__(self) -> None:
        self._inputs: list[str] = []
        self._lines: list[str] = []
        self._computed: dict[str, Size] = {}  # by expression
        self._guards: set[str] = set()
        self.outputs: dict[str, int] = {}  # from a name to its place among the launches' values

    def input(self, value: int) -> Any:
        """The next entry of `Evaluate`'s argument. It is typed as Any, to pass for an int."""
        self._inputs.append(name := f"s{len(self._inputs)}")
        return Size(self, name, value)

    def computed(self, expression: str, value: float) -> "Size":
        if (size := self._computed.get(expression)) is None:
            size = self._computed[expression] = Size(self, f"t{len(self._computed)}", value)
            self._lines.append(f"{size.name} = {expression}")
        return size

    def guard(self, condition: str, outcome: bool) -> bool:
        if condition not in self._guards:
            failed = f"not ({condition})" if outcome else condition
            self._lines.append(f"if {failed}: return {len(self._guards)}")
            self._guards.add(condition)
        return outcome

    def output(self, size: "Size") -> int:
        return self.outputs.setdefault(size.name, len(self.outputs))

    def source(self, output_shape: Sequence[Any]) -> str:
        """Of its `Evaluate`."""
        shape = "".join(f"{_text(size)}, " for size in output_shape)
        values = "".join(f"{name}, " for name in self.outputs)
        body = [
            f"[{', '.join(self._inputs)}] = sizes",
            *self._lines,
            f"return ({shape}), ({values})",
        ]
        return "\n    ".join(["def evaluate(sizes):", *body])


def define(source: str, name: str, namespace: dict[str, Any]) -> Any:
    """The function that `source` defines. Sources hold only numbers and names made by us."""
    exec(compile(source, f"<segment_gemm {name}>", "exec"), namespace)
    return namespace.pop(name)


def pin(*numbers: Any) -> None:
    """Make the trace hold only for the present values of these."""
    for number in numbers:
        if isinstance(number, Size):
            number.pin()


def _value(number: Any) -> Any:
    return number.value if type(number) is Size else number


def _is_symbolic(number: Any) -> bool:
    return type(number) is Size and not number.pinned


def _text(number: Any) -> str:
    return number.name if _is_symbolic(number) else f"({_value(number)!r})"


def _arithmetic(symbol: str, function: Callable[[Any, Any], Any], reflected: bool = False) -> Any:
    def method(self: "Size", other: Any) -> Any:
        if not isinstance(other, Size | int | float):
            return NotImplemented
        left, right = (other, self) if reflected else (self, other)
        value = function(_value(left), _value(right))
        if self.pinned and not _is_symbolic(other):
            return value
        return self.trace.computed(f"{_text(left)} {symbol} {_text(right)}", value)

    return method


def _comparison(symbol: str, function: Callable[[Any, Any], bool]) -> Any:
    def method(self: "Size", other: Any) -> Any:
        if not isinstance(other, Size | int | float):
            return NotImplemented
        outcome = function(self.value, _value(other))
        if self is not other and (_is_symbolic(self) or _is_symbolic(other)):
            self.trace.guard(f"{_text(self)} {symbol} {_text(other)}", outcome)
            if symbol == "==" and outcome and not _is_symbolic(other):
                self.pinned = True
        return outcome

    return method


class Size:
    """A number in a `Trace`. Whatever needs a plain int, such as `range`, pins it to its value.

    It is deliberately no subclass of int, or such code could read it without leaving a guard.
    """

    __slots__ = ("name", "pinned", "trace", "value")

    def __init__(self, trace: Trace, name: str, value: Any) -> None:
        self.trace, self.name, self.value, self.pinned = trace, name, value, False

    __add__ = __radd__ = _arithmetic("+", operator.add)
    __mul__ = __rmul__ = _arithmetic("*", operator.mul)
    __sub__, __rsub__ = _arithmetic("-", operator.sub), _arithmetic("-", operator.sub, True)
    __mod__, __rmod__ = _arithmetic("%", operator.mod), _arithmetic("%", operator.mod, True)
    __truediv__ = _arithmetic("/", operator.truediv)
    __rtruediv__ = _arithmetic("/", operator.truediv, True)
    __floordiv__ = _arithmetic("//", operator.floordiv)
    __rfloordiv__ = _arithmetic("//", operator.floordiv, True)
    __eq__ = _comparison("==", operator.eq)
    __lt__, __le__ = _comparison("<", operator.lt), _comparison("<=", operator.le)
    __gt__, __ge__ = _comparison(">", operator.gt), _comparison(">=", operator.ge)

    def _applied(self, function: Callable[[Any], int]) -> Any:
        value = function(self.value)
        if self.pinned:
            return value
        return self.trace.computed(f"{function.__qualname__}({self.name})", value)

    def __round__(self) -> Any:
        return self._applied(round)

    def bit_length(self) -> int:
        return int(self._applied(int.bit_length))

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __index__(self) -> int:
        return operator.index(self.pin())

    def __int__(self) -> int:
        return int(self.pin() if isinstance(self.value, int) else self._applied(int))

    def __hash__(self) -> int:
        return hash(self.pin())

    def __repr__(self) -> str:
        return repr(self.value)

    def pin(self) -> Any:
        if not self.pinned:
            self.pinned = self.trace.guard(f"{self.name} == ({self.value!r})", True)
        return self.value
