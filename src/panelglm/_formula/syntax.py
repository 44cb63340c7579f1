"""The syntax tree of a formula. Each node carries its label, spelt as R's deparse() would."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from .._errors import FormulaError

NAME = r"(?:[^\W\d_]|\.(?![0-9]))[\w.\u0300-\u036f\u0900-\u0dff\u0e31-\u0e4e\u3099\u309a・]*"
_RESERVED = {"TRUE", "FALSE", "NA", "NULL", "NaN", "Inf", "if", "else", "for", "in", "function"}
_UNSPACED = {"/", "^", ":", "%%", "%/%"}

Literal = float | bool | str


@dataclass(frozen=True, eq=False)
class Node:
    label: str
    position: int
    children: tuple["Node", ...]


@dataclass(frozen=True, eq=False)
class Name(Node):
    name: str


@dataclass(frozen=True, eq=False)
class Constant(Node):
    value: Literal


@dataclass(frozen=True, eq=False)
class Call(Node):
    function: str
    keywords: tuple[str | None, ...]  # one for each child


@dataclass(frozen=True, eq=False)
class Chain(Node):
    """Operands joined by operators of one precedence; flat, so long sums need no recursion."""

    operators: tuple[str, ...]


@dataclass(frozen=True, eq=False)
class Unary(Node):
    operator: str


@dataclass(frozen=True, eq=False)
class Parentheses(Node):
    pass


@dataclass(frozen=True, eq=False)
class Formula:
    text: str
    left: Node | None
    right: Node

    @cached_property
    def has_dot(self) -> bool:
        return any(map(is_dot, walk(self.right)))

    def error(self, node: Node, message: str) -> FormulaError:
        return error_at(self.text, node.position, message)


def error_at(text: str, position: int, message: str) -> FormulaError:
    """An error that shows the formula with a caret under `position`."""
    from unicodedata import east_asian_width

    start, stop = max(0, position - 60), position + 30
    flat = re.sub(r"[^\S\u3000]", " ", text)
    before = ("..." if start else "") + flat[start:position]
    after = flat[position:stop] + ("..." if stop < len(text) else "")
    width = sum(2 if east_asian_width(letter) in "WF" else 1 for letter in before)
    return FormulaError(f"{message}\n  {before}{after}\n  {' ' * width}^")


def walk(node: Node) -> Iterator[Node]:
    """A node and all those below it, in reading order."""
    pending = [node]
    while pending:
        node = pending.pop()
        yield node
        pending.extend(reversed(node.children))


def column_names(*nodes: Node) -> tuple[str, ...]:
    found = (part.name for node in nodes for part in walk(node) if isinstance(part, Name))
    return tuple(dict.fromkeys(found))


def is_dot(node: Node) -> bool:
    return isinstance(node, Name) and node.name == "."


def is_call(node: Node, *functions: str) -> bool:
    return isinstance(node, Call) and node.function in functions


def is_chain(node: Node, *operators: str) -> bool:
    return isinstance(node, Chain) and all(used in operators for used in node.operators)


def unwrap(node: Node) -> Node:
    while isinstance(node, Parentheses):
        node = node.children[0]
    return node


def name_node(name: str, position: int = 0) -> Name:
    plain = re.fullmatch(NAME, name) and name not in _RESERVED
    return Name(name if plain else quote(name, "`"), position, (), name)


def chain_node(operands: list[Node], operators: list[str]) -> Node:
    if not operators:
        return operands[0]
    pieces = [operands[0].label]
    for operator, operand in zip(operators, operands[1:], strict=True):
        pieces += [operator if operator in _UNSPACED else f" {operator} ", operand.label]
    return Chain("".join(pieces), operands[0].position, tuple(operands), tuple(operators))


def quote(text: str, mark: str) -> str:
    for plain, escaped in (("\\", "\\\\"), (mark, "\\" + mark), ("\n", "\\n"), ("\t", "\\t")):
        text = text.replace(plain, escaped)
    return mark + text + mark


def number_label(value: float) -> str:
    """A finite number as R prints it: 15 digits, in the shorter of the two notations."""
    mantissa, exponent = f"{value:.14e}".split("e")
    mantissa = mantissa.rstrip("0").rstrip(".")
    decimals = len(mantissa.partition(".")[2]) - int(exponent)
    fixed, scientific = f"{value:.{max(decimals, 0)}f}", f"{mantissa}e{exponent}"
    return fixed if len(fixed) <= len(scientific) else scientific
