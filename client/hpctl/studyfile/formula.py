"""Reads a parameter's `formula` into the steps that compute it. Python only parses it."""

import ast
import re
import warnings
from collections.abc import Collection, Iterator

from hpctl.studyfile.node import MAX_DEPTH, Node, shorten
from hpctl.studyfile.spelling import nearest, no_such_parameter
from hpd.protocol.errors import Refusal
from hpd.protocol.formula import FUNCTIONS, is_in_bounds, is_number
from hpd.protocol.spec import Formula, Step

MAX_FORMULA = 500
_EXAMPLE = "arithmetic on other parameters, such as 2 * lora.r"
_OPERATORS = {
    ast.Add: "+",
    ast.Sub: "-",
    ast.Mult: "*",
    ast.Div: "/",
    ast.FloorDiv: "//",
    ast.Mod: "%",
    ast.Pow: "**",
}
_AS_TYPESET = str.maketrans(
    {"\N{MINUS SIGN}": "-", "\N{MULTIPLICATION SIGN}": "*", "\N{DIVISION SIGN}": "/"}
)
_HINTS = {
    "^": "For a power, write **.",
    "${": "Write a parameter's bare name, without ${}.",
    ",": "Decimals take a point.",
}


def read_formula(node: Node, names: Collection[str]) -> Formula:
    """`names` are those of the study's parameters."""
    text = " ".join(node.text(_EXAMPLE).translate(_AS_TYPESET).split())
    if len(text) > MAX_FORMULA:
        raise node.refusal(
            f"this is longer than {MAX_FORMULA} characters. Compute it in the script."
        )
    return Formula(text, tuple(_Reader(node, text, names).read()))


class _Reader:
    def __init__(self, node: Node, text: str, names: Collection[str]) -> None:
        self._node, self._text = node, text
        # Hydra's `+name` goes by its bare name, as the sign would be read as arithmetic.
        self._names = {x.lstrip("+"): x for x in sorted(names)}
        self._words: dict[str, str] = {}  # by the identifiers that stand for them

    def read(self) -> Iterator[Step]:
        # To Python, `batch-size`, `lambda` and `layers.0` are no names. The longest one wins.
        known = [x for x in self._names if x in self._text and re.match(r"[^\W\d]", x)]
        known.sort(key=len, reverse=True)
        word = "|".join([*map(re.escape, known), r"[^\W\d][\w.]*"])
        source = re.sub(rf"(?<![\w.])(?:{word})(?![\w.])", self._identifier, self._text)
        try:
            with warnings.catch_warnings(action="ignore"):
                tree = ast.parse(source.replace("#", "?"), mode="eval")  # no comment hides the rest
        except (SyntaxError, MemoryError):  # the latter is how the parser says "too deep"
            raise self._not_arithmetic() from None
        return self._steps(tree.body, 0)

    def _identifier(self, found: re.Match[str]) -> str:
        identifier = f"_{len(self._words)}"
        self._words[identifier] = found[0]
        return identifier

    def _steps(self, tree: ast.expr, depth: int) -> Iterator[Step]:
        if depth > MAX_DEPTH:
            raise self._node.place.too_deep()
        match tree:
            case ast.Constant(int() | float() as number) if is_number(number):
                if not is_in_bounds(number):
                    raise self._node.refusal("a number in this is too large. Write a smaller one.")
                yield number
            case ast.Name(id) if id in self._words:
                if self._words[id] not in self._names:
                    raise no_such_parameter(self._node, self._words[id], self._names)
                yield self._names[self._words[id]]
            case ast.UnaryOp(ast.UAdd() | ast.USub() as sign, operand):
                yield from self._steps(ast.BinOp(ast.Constant(0), _binary(sign), operand), depth)
            case ast.BinOp(left, operator, right) if type(operator) in _OPERATORS:
                yield from self._steps(left, depth + 1)
                yield from self._steps(right, depth + 1)
                yield _OPERATORS[type(operator)], 2
            case ast.Call(ast.Name(id), arguments, []) if id in self._words:
                function = self._function(self._words[id], len(arguments))
                for argument in arguments:
                    yield from self._steps(argument, depth + 1)
                yield function, len(arguments)
            case _:
                raise self._not_arithmetic()

    def _function(self, name: str, count: int) -> str:
        if name not in FUNCTIONS:
            guess = nearest(name.rpartition(".")[2], FUNCTIONS)
            hint = f"Did you mean `{guess}`?" if guess else f"There are {', '.join(FUNCTIONS)}."
            raise self._node.refusal(f"there is no function {shorten(repr(name))}. {hint}")
        _, least, most = FUNCTIONS[name]
        if not least <= count <= most:
            takes = least if least == most else f"{least} or {most if most == 2 else 'more'}"
            raise self._node.refusal(f"{name} takes {takes} in its brackets, and is given {count}.")
        return name

    def _not_arithmetic(self) -> Refusal:
        hint = next((f" {hint}" for sign, hint in _HINTS.items() if sign in self._text), "")
        return self._node.refusal(
            f"{shorten(repr(self._text))} is not {_EXAMPLE}.{hint} A formula has numbers, names, "
            f"brackets, {' '.join(_OPERATORS.values())}, and {', '.join(FUNCTIONS)}."
        )


def _binary(sign: ast.unaryop) -> ast.operator:
    return ast.Sub() if isinstance(sign, ast.USub) else ast.Add()
