"""New formulas from old ones: R's update(), the dot, and subsets of terms."""

from collections.abc import Collection, Iterable
from typing import Literal, NamedTuple

from .._errors import FormulaError
from .parser import MAX_LENGTH, parse
from .syntax import Chain, Formula, Node, Unary, is_dot, name_node, walk
from .terms import Term, expand, split_parts


class FixedTerm(NamedTuple):
    label: str
    variables: frozenset[str]  # a term is marginal to those whose variables include its own
    part: Literal["main", "zero"]


def fixed_terms(formula: str, *, two_part: bool = False) -> tuple[FixedTerm, ...]:
    """The fixed terms in R's order. With `two_part`, a formula without a bar has them twice."""
    parsed = parse(formula)
    return tuple(
        FixedTerm(term.label, _variables(term), "zero" if number else "main")
        for number, part in enumerate(_parts(parsed, two_part))
        for term in expand(parsed, part).terms
    )


def keep_terms(formula: str, kept: Collection[FixedTerm], *, two_part: bool = False) -> str:
    """The formula with only these fixed terms; intercepts, offsets and panel terms stay."""
    parsed = parse(formula)
    wanted = {(term.part == "zero", term.variables) for term in kept}
    sides = [expand(parsed, part) for part in _parts(parsed, two_part)]
    parts = [
        side.text(t for t in side.terms if (bool(number), _variables(t)) in wanted)
        for number, side in enumerate(sides)
    ]
    return _join(_left(parsed), parts)


def update_formula(old: str, change: str) -> str:
    """R's update(): a dot in `change` stands for that side of `old`.

    A change without a bar leaves the zero part of a formula that has one as it is.
    """
    before, after = parse(old), parse(change)
    left = _left(before)
    if after.left is not None:
        left = _fill_dots(after, after.left, left or ".")
    changes = split_parts(after)
    parts = [part.label for part in _parts(before, len(changes) == 2)]
    for number, part in enumerate(changes):
        parts[number] = _fill_dots(after, part, f"({parts[number]})")
    updated = _join(left, parts)
    return updated if before.has_dot else _simplify(updated)


def expand_dot(formula: Formula, columns: Iterable[str]) -> Formula:
    """Put the sum of `columns` in place of each dot on the right side."""
    total = " + ".join(name_node(name).label for name in columns if name not in ("", "."))
    if not total:
        raise FormulaError("The dot stands for the other columns, but the data has none.")
    right = _fill_dots(formula, formula.right, f"({total})")
    literal = parse(_join(_left(formula), [right]))
    simple = parse(_simplify(literal.text))
    # Writing the terms out can turn b:a into a:b, and so rename coefficients.
    return simple if fixed_terms(simple.text) == fixed_terms(literal.text) else literal


def _variables(term: Term) -> frozenset[str]:
    return frozenset(node.label for node in term.variables)


def _parts(formula: Formula, two_part: bool) -> tuple[Node, ...]:
    parts = split_parts(formula)
    if not two_part or len(parts) == 2:
        return parts
    # The implied zero part has the count part's terms and offsets, but no random terms.
    return (*parts, parse("~" + expand(formula, parts[0]).without_panel_terms().text()).right)


def _left(formula: Formula) -> str:
    return formula.left.label if formula.left else ""


def _join(left: str, parts: Iterable[str]) -> str:
    return f"{left} ~ {' | '.join(parts)}".strip()


def _simplify(text: str) -> str:
    formula = parse(text)
    parts = (expand(formula, part).text() for part in split_parts(formula))
    return _join(_left(formula), parts)


def _fill_dots(formula: Formula, node: Node, filling: str) -> str:
    """The label of `node`, with `filling` for each dot."""
    own = parse("~" + node.label)
    if not own.has_dot:
        return node.label
    inner = parse("~" + filling).right
    operands = {
        child.position
        for parent in walk(own.right)
        if isinstance(parent, Chain | Unary)
        for child in parent.children
    }
    pieces, start = [], 1
    for dot in filter(is_dot, walk(own.right)):
        protect = isinstance(inner, Chain | Unary) and dot.position in operands
        pieces += [own.text[start : dot.position], f"({filling})" if protect else filling]
        start = dot.position + 1
    if len(filling) * len(pieces) > 10 * MAX_LENGTH:
        raise formula.error(node, "The formula is too long once its dots are filled in.")
    return "".join(pieces) + own.text[start:]
