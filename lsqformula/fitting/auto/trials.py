"""The trial of one more term beside a fit, and the evidence that it needs in order to stay.

An input is an expression that terms are made of, and an effect is the term for one input or for
the interaction of several. A term has three measures:

- Its gain is the fall in the REML criterion, which is on the scale of a chi-squared statistic.
- Its saving is the share of the leave-one-out loss that it removes.
- Its z is that saving over its standard error.

A term's width is its number of coefficients, and its edf is its effective degrees of freedom.
"""

import math
from dataclasses import dataclass

import numpy as np

from lsqformula.fitting.auto.inputs import Effect, Input
from lsqformula.fitting.auto.term_columns import TermColumns
from lsqformula.linalg.forward import Addition, PenalisedFit
from lsqformula.linalg.precise import Array

# The most columns of a model, and of one interaction. Time grows as the cube of the first.
MOST_COLUMNS, WIDEST = 1_400, 300
SCREEN_GAIN = 2.0  # the estimated gain that earns a candidate a trial
TRIALS_A_ROUND = 10
FEW_ROWS = 150  # below this, a bend or an interaction needs more evidence
LEAST_Z = 1.5
# A term must save this much in all, and this much for each of its columns. Otherwise large data
# would admit terms that are real but of no use.
LEAST_SAVING, _SAVING_A_COLUMN = 3e-3, 4e-5
# A curve whose edf is over this share of its width is offered more columns, if they gain so much.
_REFINE_SHARE, _FINER_GAIN = 0.3, 1.0


def least_gain(candidates: int) -> float:
    """Return the gain at which a term stands out from the best of so many that are only noise."""
    return 2 + 1.5 * math.log(max(candidates, 10))


@dataclass(frozen=True)
class Trials:
    """Tries terms on the rows of the search, with the penalties of the earlier terms held."""

    columns: TermColumns
    is_probability: bool = False  # if so, only the rows of the rarer outcome count as evidence

    @property
    def caution(self) -> float:
        """The factor by which few rows raise the bar, since noise can pass for a bend in them."""
        rows: float = self.columns.batch.size
        if self.is_probability:
            share = self.columns.response.mean()
            rows *= min(share, 1 - share)
        return max(FEW_ROWS / max(rows, 1), 1) ** 0.5

    def least_added_gain(self, candidates: int) -> float:
        """Return what a bend or an interaction must gain, if it is one of so many candidates."""
        return least_gain(candidates) * self.caution

    def add(self, fit: PenalisedFit, effect: Effect, least: float) -> Addition | None:
        """Return what adding an effect would do, or None if its gain is no more than `least`."""
        return fit.adding(*self.columns.of(effect), least)

    def sketch(self, fit: PenalisedFit, x: Input) -> Array:
        """Return a few centred columns, as (columns, rows), by which to screen an input."""
        return fit.centred(self.columns.sketch(x))

    def best_form(
        self, fit: PenalisedFit, effect: Effect, candidates: int
    ) -> tuple[Effect, PenalisedFit] | None:
        """Try an effect that is one of so many candidates, and return None if it does not pay.

        Otherwise return it, with more columns if those pay too, and the fit that has it.
        """
        trial = self.add(fit, effect, self.least_added_gain(candidates))
        width = self.columns.width(effect)
        least_saving = max(LEAST_SAVING, _SAVING_A_COLUMN * width)
        # The bar for z keeps a few outliers from deciding, and a yes or no has none.
        least_z = LEAST_Z if np.isfinite(fit.limit) else 0.0
        if not trial or trial.z < least_z or trial.saving < least_saving:
            return None
        if effect.curves and not effect.k and trial.edf > _REFINE_SHARE * width:
            per_curve = effect.shape[0]
            k = 2 * per_curve if effect.curves == 1 else (3 * per_curve // 2) ** effect.curves
            finer = effect._replace(k=k)
            extra = self.columns.width(finer) - width
            better = self.add(fit, finer, 0) if 0 < extra <= WIDEST - width else None
            if better and better.saving > trial.saving + _SAVING_A_COLUMN * extra:
                return finer, better.fit
        return effect, trial.fit

    def refined(self, fit: PenalisedFit, effect: Effect, edf: float) -> tuple[Effect, PenalisedFit]:
        """Double a main effect's columns while they find detail, and return it with the new fit."""
        x = effect.inputs[0]
        width = self.columns.width(effect)
        if x.curve and not effect.k and edf > _REFINE_SHARE * width:
            sizes = (min(multiple * width, self.columns.distinct(x)) for multiple in (2, 4))
            for k in dict.fromkeys(sizes):
                trial = self.add(fit, Effect.of(x, k=k), _FINER_GAIN) if k > width else None
                if not trial or trial.saving <= 0:
                    break
                effect = Effect.of(x, k=k)
                fit = trial.fit
        return effect, fit
