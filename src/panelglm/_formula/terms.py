"""R's algebra of terms: one side of a formula to its ordered list of terms."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, reduce
from operator import and_, or_

from .lags import written_out
from .syntax import Chain, Constant, Formula, Node, Parentheses, Unary, is_call, is_chain, unwrap

MAX_COLUMNS = 5_000
MAX_ORDER = 30  # variables in one interaction or nested group
_MAX_PRODUCTS = 1_000_000  # in a whole expansion, so that a refusal comes at once
_TERM_OPERATORS = ("+", "-", "*", "/", ":", "^", "%in%")

_TermSet = dict[int, None]  # an ordered set; a term has a bit for each of its variables


@dataclass(frozen=True)
class Term:
    label: str
    variables: tuple[Node, ...]
    has_margin: tuple[bool, ...]  # for each variable: an earlier term spans the term without it


@dataclass(frozen=True)
class Side:
    terms: tuple[Term, ...]
    intercept: bool
    offsets: tuple[Node, ...]
    panel_terms: tuple[Node, ...]  # strata(), fe(), gee() and (x | id)

    @cached_property
    def single_columns(self) -> tuple[tuple[str, ...], dict[str, range]]:
        """The names and spans that the terms have if each is one column."""
        labels = tuple(term.label for term in self.terms)
        return labels, {label: range(k, k + 1) for k, label in enumerate(labels)}

    def without_panel_terms(self) -> "Side":
        return Side(self.terms, self.intercept, self.offsets, ())

    def text(self, terms: Iterable[Term] | None = None) -> str:
        """The side written out in full, or with only the given fixed terms."""
        labels = [term.label for term in (self.terms if terms is None else terms)]
        if not labels:
            labels = ["1" if self.intercept else "0"]
        elif not self.intercept:
            labels.insert(0, "0")
        return " + ".join(labels + [node.label for node in self.offsets + self.panel_terms])


def is_bar(node: Node) -> bool:
    return is_chain(node, "|", "||")


def _stands_alone(variable: Node) -> bool:
    return is_call(variable, "offset", "strata", "fe", "gee") or is_bar(unwrap(variable))


def split_parts(formula: Formula) -> tuple[Node, ...]:
    """The right side, or its two parts when it has a bar outside parentheses."""
    right = formula.right
    if not is_bar(right):
        return (right,)
    if len(right.children) > 2 or not is_chain(right, "|"):
        raise formula.error(
            right.children[-1],
            "Only a single | may stand outside parentheses; write a random effect as (1 | id).",
        )
    return right.children


def expand(formula: Formula, node: Node) -> Side:
    expansion = _Expansion(formula)
    fixed: list[list[int]] = []
    offsets: list[Node] = []
    panel_terms: list[Node] = []
    for term in sorted(expansion.terms(node), key=int.bit_count):
        members = list(_bits(term))
        check_order(formula, expansion.variables[members[-1]], len(members))
        for variable in (expansion.variables[member] for member in members):
            if _stands_alone(variable):
                if len(members) > 1:
                    raise formula.error(
                        variable, f"{variable.label} cannot be in an interaction; add it with +."
                    )
                (offsets if is_call(variable, "offset") else panel_terms).append(variable)
                break
        else:
            fixed.append(members)
    terms = tuple(_with_margins(fixed, expansion.variables))
    return Side(terms, expansion.intercept, tuple(offsets), tuple(panel_terms))


def check_order(formula: Formula, place: Node, count: int) -> None:
    if count > MAX_ORDER:
        raise formula.error(
            place, f"This term combines {count:,} variables; the limit is {MAX_ORDER}."
        )


def _bits(term: int) -> Iterator[int]:
    while term:
        lowest = term & -term
        yield lowest.bit_length() - 1
        term ^= lowest


def _with_margins(terms: list[list[int]], variables: list[Node]) -> Iterator[Term]:
    seen_in = [0] * len(variables)  # for each variable, a bit for each earlier term that has it
    for number, members in enumerate(terms):
        has_margin = tuple(
            reduce(and_, (seen_in[other] for other in members if other != member), -1) != 0
            for member in members
        )
        nodes = tuple(variables[member] for member in members)
        yield Term(":".join(node.label for node in nodes), nodes, has_margin)
        for member in members:
            seen_in[member] |= 1 << number


class _Expansion:
    def __init__(self, formula: Formula) -> None:
        self.formula = formula
        self.variables: list[Node] = []
        self.numbers: dict[str, int] = {}
        self.intercept = True
        self.products = 0

    def terms(self, node: Node, adding: bool = True) -> _TermSet:
        if isinstance(node, Constant):
            if node.value not in (0, 1):
                raise self.formula.error(
                    node,
                    f"{node.label} is not a term. Put arithmetic in I(), as in I(2 * x), "
                    "and an unusual column name in back-quotes.",
                )
            self.intercept = bool(node.value) == adding
            return {}
        if isinstance(node, Parentheses) and not is_bar(node.children[0]):
            return self.terms(node.children[0], adding)
        if isinstance(node, Unary) and node.operator != "!":
            inner = self.terms(node.children[0], adding == (node.operator == "+"))
            return inner if node.operator == "+" else {}
        if isinstance(node, Chain) and node.operators[0] in _TERM_OPERATORS:
            terms = self.terms(node.children[0], adding)
            for operator, operand in zip(node.operators, node.children[1:], strict=True):
                terms = self.combine(terms, operator, operand, adding)
                self.check_size(operand, len(terms))
            return terms
        if not _stands_alone(node) and (lags := written_out(self.formula, node)):
            terms = {}
            for lag in lags:
                terms.update(self.terms(lag, adding))
                self.check_size(node, len(terms))
            return terms
        number = self.numbers.setdefault(node.label, len(self.variables))
        if number == len(self.variables):
            self.variables.append(node)
        return {1 << number: None}

    def combine(self, left: _TermSet, operator: str, operand: Node, adding: bool) -> _TermSet:
        if operator == "^":
            return self.power(left, operand)
        if operator not in _TERM_OPERATORS:
            raise self.formula.error(operand, f"Put arithmetic with {operator} in I().")
        right = self.terms(operand, adding != (operator == "-"))
        if operator == "+":
            left.update(right)
            return left
        if operator == "-":
            for term in right:
                left.pop(term, None)
            return left
        if operator == ":":
            return self.cross(left, right, operand)
        if operator == "*":
            return left | right | self.cross(left, right, operand)
        if operator == "/":
            return left | self.cross({reduce(or_, left, 0): None}, right, operand)
        return self.cross(left, {reduce(or_, right, 0): None}, operand)

    def power(self, base: _TermSet, exponent: Node) -> _TermSet:
        order = exponent.value if isinstance(exponent, Constant) else None
        if not (isinstance(order, float) and order.is_integer() and order >= 1):
            raise self.formula.error(
                exponent,
                "^ crosses terms up to a whole order, as in (a + b + c)^2; "
                "for a power write I(x^0.5).",
            )
        terms = base
        for _ in range(min(int(order), len(base)) - 1):
            terms = self.cross(base, terms, exponent)
        return terms

    def cross(self, left: _TermSet, right: _TermSet, place: Node) -> _TermSet:
        terms: _TermSet = {}
        for first in left:
            terms.update(dict.fromkeys([first | second for second in right]))
            self.products += len(right)
            self.check_size(place, len(terms))
        return terms

    def check_size(self, place: Node, count: int) -> None:
        if count > MAX_COLUMNS or self.products > _MAX_PRODUCTS:
            raise self.formula.error(
                place,
                f"The formula expands to too many terms (the limit is {MAX_COLUMNS:,}); "
                "use fewer variables or interactions of a lower order.",
            )
