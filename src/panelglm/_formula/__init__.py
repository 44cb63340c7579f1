"""R's formula language: text and data in, a Design out."""

from .edit import FixedTerm, fixed_terms, keep_terms, update_formula
from .parser import parse
from .recipe import Recipe, build_design
from .syntax import Formula

__all__ = [
    "FixedTerm",
    "Formula",
    "Recipe",
    "build_design",
    "fixed_terms",
    "keep_terms",
    "parse",
    "update_formula",
]
