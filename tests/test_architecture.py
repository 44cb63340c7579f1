"""The rules of docs/architecture.md that a program can check. The layers are import-linter's."""

import ast
from collections import Counter
from pathlib import Path

import panelglm
from panelglm._families import FAMILIES, VARIANCES
from panelglm._families.links import LINKS

PACKAGE = Path(panelglm.__file__).parent
MODULES = {
    path.relative_to(PACKAGE): ast.parse(path.read_text(encoding="utf-8"))
    for path in PACKAGE.rglob("*.py")
}


def classes(*packages):
    return [
        node.name
        for path, tree in MODULES.items()
        for node in tree.body
        if isinstance(node, ast.ClassDef) and (not packages or path.parts[0] in packages)
    ]


def outside(package, kind):
    for path, tree in MODULES.items():
        if path.parts[0] != package:
            yield from ((path, node) for node in ast.walk(tree) if isinstance(node, kind))


def comparisons(package, words):
    """Of an attribute such as `family.name` with one of those words."""
    return [
        f"{path}:{node.lineno}"
        for path, node in outside(package, ast.Compare)
        if isinstance(node.left, ast.Attribute)
        and any(word in ast.unparse(node.left) for word in ("family", "link", "effects"))
        and any(isinstance(own, ast.Constant) and own.value in words for own in ast.walk(node))
    ]


def type_tests(package):
    known = set(classes(package))
    return [
        f"{path}:{node.lineno}"
        for path, node in outside(package, ast.Call)
        if ast.unparse(node.func) in ("isinstance", "issubclass")
        and known & {own.id for own in ast.walk(node.args[1]) if isinstance(own, ast.Name)}
    ]


def test_nothing_else_tests_which_family_it_has():
    names = {*FAMILIES, *VARIANCES, *(link.name for link in LINKS)}
    assert comparisons("_families", names) + type_tests("_families") == []


def test_nothing_else_tests_which_effects_it_has():
    names = {"pooled", "conditional", "absorbed", "random"}
    assert comparisons("_effects", names) + type_tests("_effects") == []


def test_no_two_classes_share_a_name():
    assert [name for name, count in Counter(classes()).items() if count > 1] == []


def test_the_public_names_are_listed_and_typed():
    imported = {
        alias.name
        for node in ast.walk(MODULES[Path("__init__.py")])
        if isinstance(node, ast.ImportFrom) and node.module.startswith("panelglm")
        for alias in node.names
    }
    assert imported == set(panelglm.__all__)
    assert all(getattr(panelglm, name).__doc__ for name in imported)
