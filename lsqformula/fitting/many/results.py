"""Names that have moved."""

from lsqformula.fitting.many.collection import Collection as Many

__all__ = ["Many"]
