"""Counts and numbers the points of a grid, without listing them.

Parameters that have nothing to do with each other multiply. One that others depend on splits the
grid into branches, each with the values that have the same effect on those.
"""

import contextlib
import math
from collections.abc import Callable, Hashable, Sequence
from decimal import Decimal
from functools import lru_cache
from typing import Any, Protocol

import msgspec

from hpd.protocol import dependencies
from hpd.protocol.dependencies import Values, holds, identity, needs
from hpd.protocol.errors import Refusal
from hpd.protocol.formula import FormulaError, evaluate, operands
from hpd.protocol.space import multiple, multiples
from hpd.protocol.spec import Choice, Constant, Domain, FloatRange, Formula, IntRange, Parameter

#: The count is hard in general, and the daemon must not be kept long.
_MOST_WORK, _MOST_LEVELS = 200_000, 64
CONTINUOUS = (
    "a grid cannot walk a continuous range. List its `values`, or use another method, such as "
    "bayes."
)


class Grid(Protocol):
    size: int

    def point(self, number: int) -> Values: ...


def grid_size(parameters: Sequence[Parameter]) -> int:
    """Raises Refusal."""
    return _grid(msgspec.msgpack.encode(parameters)).size


def grid_point(parameters: Sequence[Parameter], number: int) -> dict[str, Any]:
    point = _grid(msgspec.msgpack.encode(parameters)).point(number)
    return dependencies.nest(parameters, dependencies.resolve_with(parameters, point))


def listing(domain: Domain | Formula) -> tuple[int, Callable[[int], Any]] | None:
    """How many values a grid has for it, and the value at an index. None if it is continuous."""
    match domain:
        case Constant(value):
            return 1, lambda index: value
        case Choice(values):
            return len(values), values.__getitem__
        case IntRange(low, high):
            return high - low + 1, lambda index: low + index
        case FloatRange(q=int() | float() as q, log=False):
            steps = multiples(domain)
            return steps.stop - steps.start, lambda index: multiple(q, steps[index])
    return None


class Axis:
    def __init__(self, name: str, size: int, value: Callable[[int], Any]) -> None:
        self.name, self.size, self.value = name, size, value

    def point(self, number: int) -> Values:
        return {self.name: self.value(number)}

    def only(self, indices: list[int]) -> "Axis":
        return Axis(self.name, len(indices), lambda at: self.value(indices[at]))

    def without(self, ascending: list[int]) -> "Axis":
        def value(at: int) -> Any:
            for index in ascending:
                at += index <= at
            return self.value(at)

        return Axis(self.name, self.size - len(ascending), value)


class Product:
    """Each part is shifted by the positions on the faster ones, so that every parameter varies from
    the start. The first few trials then say something about the whole grid, and one bad value
    cannot make them all fail."""

    def __init__(self, parts: Sequence[Grid]) -> None:
        self._parts, self.size = parts, math.prod(part.size for part in parts)

    def point(self, number: int) -> Values:
        values: Values = {}
        shift = 0
        for part in reversed(self._parts):
            number, digit = divmod(number, part.size)
            values |= part.point((digit + shift) % part.size)
            shift += digit
        return values


class _Branches:
    """They take turns, for as long as each has points left."""

    def __init__(self, branches: Sequence[Grid]) -> None:
        self._branches, self.size = branches, sum(branch.size for branch in branches)

    def point(self, number: int) -> Values:
        left, done = self._branches, 0
        while True:
            smallest = min(branch.size for branch in left)
            turn, at = divmod(number, len(left))
            if done + turn < smallest:
                return left[at].point(done + turn)
            number -= (smallest - done) * len(left)
            left, done = [branch for branch in left if branch.size > smallest], smallest


@lru_cache(maxsize=64)
def _grid(encoded: bytes) -> Grid:
    """The parameters come encoded, as lists can't be hashed."""
    ordered = dependencies.in_order(msgspec.msgpack.decode(encoded, type=list[Parameter]))
    axes = [x for x in ordered if not isinstance(x.domain, Constant | Formula)]
    return _Builder().product(dependencies.with_ancestors(axes, ordered), {}, 0)


class _Builder:
    """Parameters are always in the order of their dependencies."""

    def __init__(self) -> None:
        self._built: dict[Hashable, Grid] = {}
        self._work = 0

    def product(self, parameters: list[Parameter], known: Values, level: int) -> Grid:
        """The grid of these, given the values of the others that exist."""
        known = dict(known)
        undecided: dict[str, Parameter] = {}
        for each in parameters:
            if not holds({x: y for x, y in each.when.items() if x not in undecided}, known):
                continue
            is_ready = undecided.keys().isdisjoint(needs(each))
            if is_ready and isinstance(each.domain, Constant):
                known[each.name] = each.domain.value
            elif is_ready and isinstance(each.domain, Formula):
                with contextlib.suppress(FormulaError):
                    known[each.name] = evaluate(each.domain, known)
            else:
                undecided[each.name] = each
        return Product([self._linked(x, known, level) for x in _components(undecided)])

    def _linked(self, parameters: list[Parameter], known: Values, level: int) -> Grid:
        first, *rest = parameters
        if (listed := listing(first.domain)) is None:
            raise Refusal(f"parameters.{first.name}: {CONTINUOUS}")
        axis = Axis(first.name, *listed)
        if not rest:
            return axis
        # What is known of a `when` holds by now, so only operands can still make a difference.
        given = [repr(known.get(name)) for name in _operands(rest)]
        key = tuple(each.name for each in parameters), tuple(given)
        if key not in self._built:
            branches = []
            for part in self._split(first, axis, rest):
                self._spend(len(known) + sum(map(dependencies.effort, rest)), level)
                below = self.product(rest, known | part.point(0), level + 1)
                branches.append(Product([part, below]))
            self._built[key] = _Branches(branches)
        return self._built[key]

    def _split(self, parameter: Parameter, axis: Axis, rest: list[Parameter]) -> list[Axis]:
        """Its values, in sets of those that have the same effect on the rest."""
        if axis.name in _operands(rest):
            self._spend(axis.size)
            return [axis.only([at]) for at in range(axis.size)]
        wanted = [x.when[axis.name] for x in rest if axis.name in x.when]
        conditions = [set(map(identity, values)) for values in wanted]
        named = _indices(parameter.domain, [x for values in wanted for x in values])
        self._spend(len(named) * len(conditions))
        alike: dict[tuple[bool, ...], list[int]] = {}
        for at in named:
            value = identity(axis.value(at))
            alike.setdefault(tuple(value in each for each in conditions), []).append(at)
        return [x for x in (*map(axis.only, alike.values()), axis.without(named)) if x.size]

    def _spend(self, work: int, level: int = 0) -> None:
        self._work += work
        if self._work > _MOST_WORK or level > _MOST_LEVELS:
            raise Refusal(
                "the grid has too many cases of `when` to be counted. "
                "Use fewer, or method random or bayes."
            )


def _operands(parameters: list[Parameter]) -> list[str]:
    formulas = (x.domain for x in parameters if isinstance(x.domain, Formula))
    return [name for formula in formulas for name in operands(formula)]


def _indices(domain: Domain | Formula, values: list[Any]) -> list[int]:
    """Ascending. They include those of the values, which a range is too long to be searched for."""
    match domain:
        case IntRange(low):
            return sorted({value - low for value in values})
        case FloatRange(q=int() | float() as q):
            first = multiples(domain).start
            return sorted({round(Decimal(repr(x)) / Decimal(repr(q))) - first for x in values})
    assert isinstance(domain, Choice)
    return list(range(len(domain.values)))


def _components(parameters: dict[str, Parameter]) -> list[list[Parameter]]:
    """The sets that are linked by `when` and formulas."""
    leaders = {name: name for name in parameters}

    def leader(name: str) -> str:
        while leaders[name] != name:
            name = leaders[name]
        return name

    for name, parameter in parameters.items():
        for other in filter(parameters.__contains__, needs(parameter)):
            leaders[leader(name)] = leader(other)
    found: dict[str, list[Parameter]] = {}
    for name, parameter in parameters.items():
        found.setdefault(leader(name), []).append(parameter)
    return list(found.values())
