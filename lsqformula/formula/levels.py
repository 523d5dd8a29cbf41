"""Names that have moved."""

from lsqformula.formula.terms.categories import present, seen_levels

__all__ = ["present", "seen_levels"]
