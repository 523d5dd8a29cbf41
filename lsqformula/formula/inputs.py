"""Names that have moved."""

from lsqformula.formula.expression import inputs, is_tolerant

__all__ = ["inputs", "is_tolerant"]
