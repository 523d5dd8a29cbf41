"""Names that have moved."""

from lsqformula.formula.bind import plan

__all__ = ["plan"]
