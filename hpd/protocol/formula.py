"""Computes a formula from its steps. Every result is bounded, so none takes long."""

import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

from hpd.protocol.spec import Formula

Number = int | float
_LARGEST_INT = 2**63 - 1  # that MessagePack carries
_MOST_DIGITS = 400  # round() raises 10 to this power


class FormulaError(ValueError):
    """A formula has no value for some values of its operands."""


def _divide(a: Number, b: Number) -> Number:
    """`64 / batch_size` must suit an option of type int, if it can."""
    return a // b if type(a) is type(b) is int and a % b == 0 else a / b


def _power(base: Number, exponent: Number) -> Number:
    estimate = math.pow(base, exponent)  # it overflows at once, where ints would take for ever
    return base**exponent if type(base) is type(exponent) is int and exponent >= 0 else estimate


def _round(number: Number, digits: Number | None = None) -> Number:
    if digits is None:
        return round(number)
    if not isinstance(digits, int) or abs(digits) > _MOST_DIGITS:
        raise ValueError
    return round(number, digits)


#: Each with the fewest and the most arguments that it takes.
FUNCTIONS: dict[str, tuple[Callable[..., Number], int, float]] = {
    "min": (min, 2, math.inf),
    "max": (max, 2, math.inf),
    "abs": (abs, 1, 1),
    "round": (_round, 1, 2),
    "int": (int, 1, 1),
    "float": (float, 1, 1),
    "floor": (math.floor, 1, 1),
    "ceil": (math.ceil, 1, 1),
    "sqrt": (math.sqrt, 1, 1),
    "exp": (math.exp, 1, 1),
    "log": (math.log, 1, 2),
    "log2": (math.log2, 1, 1),
    "log10": (math.log10, 1, 1),
}
_OPERATIONS: dict[str, Callable[..., Number]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": _divide,
    "//": operator.floordiv,
    "%": operator.mod,
    "**": _power,
    **{name: function for name, (function, _, _) in FUNCTIONS.items()},
}


def is_number(value: object) -> bool:
    """A boolean is none."""
    return type(value) in (int, float)


def operands(formula: Formula) -> list[str]:
    return list(dict.fromkeys(step for step in formula.steps if isinstance(step, str)))


def evaluate(formula: Formula, values: Mapping[str, Any]) -> Number:
    """`values` are the other parameters', by dotted name. Raises FormulaError."""
    given = {name: values.get(name) for name in operands(formula)}
    try:
        return _run(formula, given)
    except FormulaError as error:
        where = " and ".join(f"{name} is {x!r:.60}" for name, x in given.items())
        raise FormulaError(f"`{formula.text}` {error}" + f" where {where}" * bool(where)) from None


def _run(formula: Formula, given: Mapping[str, Any]) -> Number:
    if not all(map(is_number, given.values())):
        raise FormulaError("needs numbers, and has no value")
    stack: list[Number] = []
    for step in formula.steps:
        if isinstance(step, tuple):
            name, count = step
            stack[-count:] = [_apply(name, stack[-count:])]
        else:
            stack.append(given[step] if isinstance(step, str) else step)
    return stack[0]


def _apply(name: str, arguments: list[Number]) -> Number:
    try:
        result = _OPERATIONS[name](*arguments)
    except ZeroDivisionError:
        raise FormulaError("divides by zero") from None
    except ValueError:
        raise FormulaError(f"is outside the domain of {name}") from None
    except OverflowError:
        result = math.inf
    if not is_in_bounds(result):
        raise FormulaError("gives too large a number")
    return result


def is_in_bounds(number: Number) -> bool:
    return abs(number) <= _LARGEST_INT if isinstance(number, int) else math.isfinite(number)
