"""Names that have moved."""

from lsqformula.formula.bind import Formula
from lsqformula.formula.expression import Named, reach

__all__ = ["Formula", "Named", "reach"]
