"""The names that a saved file uses for the package's classes and their fields.

Only the classes in this table are written or read. A name here never changes, so a class can be
renamed or moved freely. When a field is renamed, list its saved name under `renamed`. A new field
needs no entry if it has a default. Removing a field, or changing its meaning, needs a migration.
"""

from collections.abc import Mapping
from types import MappingProxyType
from typing import NamedTuple

from lsqformula.data.time.calendar import Calendar
from lsqformula.data.time.step import Step
from lsqformula.estimators.losses.binomial import Binomial
from lsqformula.estimators.losses.gamma import Gamma
from lsqformula.estimators.losses.huber import Huber
from lsqformula.estimators.losses.negative_binomial import NegativeBinomial
from lsqformula.estimators.losses.poisson import Poisson
from lsqformula.fitting.forecaster.backtest import Backtest
from lsqformula.fitting.forecaster.build import ForecasterModel
from lsqformula.fitting.many.collection import Collection, FitTable
from lsqformula.formula.coding import Coding, Piece
from lsqformula.formula.design import Design
from lsqformula.formula.expression import Named
from lsqformula.linalg.absorb import Absorber, CrossedAbsorber
from lsqformula.linalg.arima import Orders, Process
from lsqformula.linalg.block import Combination
from lsqformula.linalg.cr2 import ClusterMoments
from lsqformula.linalg.forecasting.ensemble import Ensemble
from lsqformula.linalg.forecasting.lags import LagRegression
from lsqformula.linalg.forecasting.series import Ragged
from lsqformula.linalg.forecasting.spread import Calibration
from lsqformula.linalg.random_levels import RandomAbsorber
from lsqformula.linalg.solve import Regression
from lsqformula.results import calibration
from lsqformula.results.forecast.calibrated import ForecastSpread
from lsqformula.results.forecast.history import History
from lsqformula.results.model import Model
from lsqformula.results.nesting import Nest
from lsqformula.results.validation import Validation
from lsqformula.rows.selection import Tally
from lsqformula.solving.anderson_rubin import AndersonRubin
from lsqformula.solving.covariance import Covariance, Meat
from lsqformula.solving.estimate import Estimate, Sums
from lsqformula.solving.fixed_b import FixedB
from lsqformula.solving.penalty_results import Components, ElasticNetResult, RemlResult
from lsqformula.solving.smooth_terms import ShrunkenSmooth, SmoothWithLine


class SavedClass(NamedTuple):
    """A frozen dataclass or NamedTuple that a file can hold."""

    kind: type
    renamed: Mapping[str, str] = MappingProxyType({})  # from a field's name to its saved name


SAVED_CLASSES = {
    "Absorber": SavedClass(Absorber),
    "AndersonRubin": SavedClass(AndersonRubin),
    "Binomial": SavedClass(Binomial),
    "Calendar": SavedClass(Calendar),
    "Calibration": SavedClass(calibration.Calibration),
    "ClusterMoments": SavedClass(ClusterMoments),
    "Coding": SavedClass(Coding),
    "Collection": SavedClass(Collection),
    "Combination": SavedClass(Combination),
    "Components": SavedClass(Components),
    "Covariance": SavedClass(Covariance),
    "CrossedAbsorber": SavedClass(CrossedAbsorber),
    "Design": SavedClass(Design, {"cross_row_factors": "entangled"}),
    "ElasticNetResult": SavedClass(ElasticNetResult),
    "Estimate": SavedClass(Estimate),
    "FitTable": SavedClass(FitTable),
    "FixedB": SavedClass(FixedB),
    "ForecastSpread": SavedClass(ForecastSpread),
    "Forecaster": SavedClass(ForecasterModel),
    "ForecasterBacktest": SavedClass(Backtest),
    "ForecasterCalibration": SavedClass(Calibration),
    "ForecasterEnsemble": SavedClass(Ensemble),
    "ForecasterRegression": SavedClass(LagRegression),
    "ForecasterSeries": SavedClass(Ragged),
    "Gamma": SavedClass(Gamma),
    "History": SavedClass(History),
    "Huber": SavedClass(Huber),
    "Meat": SavedClass(Meat),
    "Model": SavedClass(Model),
    "Named": SavedClass(Named),
    "NegativeBinomial": SavedClass(NegativeBinomial),
    "Nest": SavedClass(Nest),
    "Orders": SavedClass(Orders),
    "Piece": SavedClass(Piece),
    "Poisson": SavedClass(Poisson),
    "Process": SavedClass(Process),
    "RandomAbsorber": SavedClass(RandomAbsorber),
    "Regression": SavedClass(Regression, {"needs_extended_precision": "delicate"}),
    "RemlResult": SavedClass(RemlResult),
    "ShrunkenSmooth": SavedClass(ShrunkenSmooth),
    "SmoothWithLine": SavedClass(SmoothWithLine),
    "Step": SavedClass(Step),
    "Sums": SavedClass(Sums),
    "Tally": SavedClass(Tally),
    "Validation": SavedClass(Validation),
}
