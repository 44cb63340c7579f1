"""What to write here for a formula of fixest's, y ~ x | a + b^c + d[t] + e[[t]]."""

from .syntax import Formula, Node, column_names, is_call, is_chain

BAR = "A bar outside parentheses starts the zero part of a zip, zinb or hurdle model."


def advice_for_bar(formula: Formula, main: Node, after: Node) -> str:
    given = after.children if is_chain(after, "+") else [after]
    terms = [_read(own) for own in given if column_names(own)]  # "| 0" stands for none
    slopes: dict[tuple[str, ...], list[str]] = {group: [] for group, _, own in terms if own}
    alone = []
    for group, columns, _ in terms:
        if group in slopes:
            slopes[group] += columns
        else:
            alone += [":".join([*map("factor({})".format, group), own]) for own in columns]
    start = f"{formula.left and formula.left.label} ~ {main.label}"
    fixed, mixed = [start, *alone], [start]
    for group, columns in slopes.items():
        brackets = f"[{', '.join(columns)}]" * bool(columns)
        fixed.append(f"fe({':'.join(group)}{brackets})")
        mixed.append(f"({' + '.join(columns) or 1} | {':'.join(group)})")
    if not terms:
        return f'{BAR} Write "{start}" for no fixed effects.'
    also = "" if alone else f', or "{" + ".join(mixed)}" for random ones'
    return f'{BAR} Write "{" + ".join(fixed)}" for fixed effects{also}.'


def is_caret(node: Node) -> bool:
    return is_chain(node, "^") and all(map(column_names, node.children))


def as_crossed(node: Node) -> str:
    """a^b as it is written here."""
    return ":".join(map(as_crossed, node.children)) if is_caret(node) else node.label


def _read(node: Node) -> tuple[tuple[str, ...], list[str], bool]:
    """A term's group, its slopes, and whether it has intercepts."""
    if is_caret(node):
        parts = list(map(_read, node.children))
        return sum((own[0] for own in parts), ()), *parts[-1][1:]
    if is_call(node, "[", "[["):
        group, *slopes = (own.label for own in node.children)
        return (group,), slopes, is_call(node, "[")
    return (node.label,), [], True
