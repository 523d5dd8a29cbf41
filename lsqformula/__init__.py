"""Least squares from R-style formulas: fitted, validated and reported in one call.

Importing the package adds `df.lsq` to pandas, polars and Dask frames.

Examples
--------
>>> import lsqformula as lsq
>>> houses = lsq.datasets.load("house_sales")
>>> houses.lsq.fit("price ~ area + hinge(area,1.5) + beds + condo + C(zipgroup)", cv=5).rank
8
"""

from typing import TYPE_CHECKING

from lsqformula import datasets
from lsqformula.api import accessor as _accessor
from lsqformula.api.calls import auto, compare, fit, fit_by, load, select, tune
from lsqformula.api.comparison import Comparison
from lsqformula.api.cross_validation import CrossValidation
from lsqformula.api.factoring import Factor, Solution, factor
from lsqformula.api.fit import Fit
from lsqformula.api.fits import Fits
from lsqformula.api.forecaster import Forecaster, forecaster
from lsqformula.api.settings import arima, forward, holdout, kfold, leave_one_out, quantile, svr
from lsqformula.api.tables import side_by_side
from lsqformula.errors import (
    DataError,
    FormulaError,
    LimitError,
    LsqError,
    LsqWarning,
    ModelFileError,
    OptionError,
    UnavailableError,
)
from lsqformula.fitting import foreign_names as _foreign_names
from lsqformula.report.document import Summary

__version__ = "0.3.0"
__all__ = [
    "Comparison",
    "CrossValidation",
    "DataError",
    "Factor",
    "Fit",
    "Fits",
    "Forecaster",
    "FormulaError",
    "LimitError",
    "LsqError",
    "LsqWarning",
    "ModelFileError",
    "OptionError",
    "Solution",
    "Summary",
    "UnavailableError",
    "arima",
    "auto",
    "compare",
    "datasets",
    "factor",
    "fit",
    "fit_by",
    "forecaster",
    "forward",
    "holdout",
    "kfold",
    "leave_one_out",
    "load",
    "quantile",
    "select",
    "side_by_side",
    "svr",
    "tune",
]

_accessor.register()

if not TYPE_CHECKING:  # so that a type checker still finds a misspelt name

    def __getattr__(name: str) -> object:
        """Answer a call from R or statsmodels, such as `lm`, with what to write here."""
        raise _foreign_names.no_attribute_error("lsqformula", name, _foreign_names.CALLS, __all__)
