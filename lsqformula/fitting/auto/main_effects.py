"""The search for main effects, on rows that are few enough to hold as arrays.

An input is an expression that terms are made of, and its main effect is a curve or a shrunken
effect for each level. All are fitted together, with penalties chosen by REML. Then two changes are
tried: pooled slopes, which are straight lines in all the numbers under one ridge penalty; and
codes, which are whole numbers read as the levels of a category.

A term's gain is the fall in the REML criterion, which is on the scale of a chi-squared statistic.
Its saving is the share of the leave-one-out loss that it removes.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from lsqformula.data.progress import with_progress
from lsqformula.fitting.auto.additive import Additive, WorkingPoint
from lsqformula.fitting.auto.family_fit import FamilyFit
from lsqformula.fitting.auto.inputs import TIME_NAME, Effect, Input, Slopes
from lsqformula.fitting.auto.term_columns import TermColumns
from lsqformula.fitting.auto.trials import (
    FEW_ROWS,
    LEAST_SAVING,
    LEAST_Z,
    MOST_COLUMNS,
    SCREEN_GAIN,
    TRIALS_A_ROUND,
    WIDEST,
    Trials,
    least_gain,
)
from lsqformula.fitting.fit import pose
from lsqformula.fitting.options import Options
from lsqformula.formula.design import ABSORBED_LEVELS
from lsqformula.formula.formula import Formula
from lsqformula.linalg import reml
from lsqformula.linalg.forward import PenalisedFit, z_score
from lsqformula.parallel import cached_property
from lsqformula.rows.rows import Rows
from lsqformula.solving.mixed import MixedModel

_SCREENING_ROUNDS = 8
_SCREENED_TOGETHER = 100  # inputs in one matrix product, which bounds its memory
_ROWS_A_NUMBER, _MANY_NUMBERS = 15, 8  # with fewer rows or more numbers, pooling may always pay
_POOLED_SAVING = 0.005  # what one penalty must save, since terms read better apart
_MOST_LEVERAGE = 0.8  # on average; a fit that nearly interpolates has no telling errors
# A number whose curve has a clear effect is probably a measurement. Hundreds of levels for it are
# slow and hard to read, and leave no room for its interactions, so they must save this much.
_MEASUREMENT_SAVING = 0.05
# A curve is rough if its edf is over this share of its input's values, and over this number.
_ROUGH_SHARE, _LEAST_ROUGH_EDF = 0.6, 5
# The log link must save this many standard errors of squared error. Least squares is simpler, and
# will gain more from interactions.
_LINK_Z = 1.0
_FAMILY_ROUNDS = 2  # of converging under the penalties, and choosing them again


class MainEffects:
    """The search for the main effects of some inputs.

    `bind` returns the formula with some effects, and its rows, which are the same for all effects.
    """

    def __init__(
        self,
        inputs: Sequence[Input],
        bind: Callable[[Sequence[Effect | Slopes]], tuple[Formula, Rows]],
        options: Options,
    ) -> None:
        self.inputs = [x for x in inputs if not x.doubtful]
        self._doubtful = [x for x in inputs if x.doubtful]
        self._bind = bind
        self._options = options
        formula, rows = bind([Effect.of(x) for x in inputs])
        self.columns = TermColumns(inputs, formula, rows)
        family = options.estimator.family
        self.trials = Trials(self.columns, family is not None and family.is_probability)
        self._needed = rows.selection.inputs
        self._point: WorkingPoint | None = None
        if family is not None:
            self._point = WorkingPoint.start(family, self.columns.response, self.columns.weights)

    @cached_property
    def first_fit(self) -> Additive:
        """The fit of every main effect, or of those that stand out if there are too many."""
        mains = [Effect.of(x) for x in self.inputs]
        if self.columns.total_width(mains) > MOST_COLUMNS or 4 * len(mains) > self._rows:
            mains = self._screen_inputs()
        return self.fit(mains)

    def beats(self, other: "MainEffects") -> bool:
        """Return whether these main effects predict clearly better than those under another link.

        If the first fit has under half of that lead, the rest of this search is not worth its time.
        """

        def lead(ours: Additive, theirs: Additive) -> float:
            return z_score(theirs.fit.misses**2 - ours.fit.misses**2)

        if not lead(self.first_fit, other.first_fit) > _LINK_Z / 2:
            return False
        return lead(self.best_fit, other.best_fit) > _LINK_Z * self.trials.caution

    @cached_property
    def best_fit(self) -> Additive:
        """The fit of the main effects, with pooled slopes and codes where they help."""
        pooled = self._pooled_if_better(self._settled(self.first_fit))
        return self._with_codes(self._with_codes_for_rough_curves(pooled))

    def fit(self, mains: list[Effect], slopes: Sequence[Slopes] = ()) -> Additive:
        """Fit some main effects and pooled slopes together, with penalties chosen by REML."""
        formula, rows = self._bind([*mains, *slopes])
        problem = pose(formula, self._options.for_formula(formula), rows.requiring(self._needed))
        if self._point is not None:
            problem = self._point.approximate(problem, self.columns.batch)
        return Additive(mains, slopes, MixedModel(problem), self.columns.batch, self._point)

    @property
    def _rows(self) -> int:
        return self.columns.batch.size

    def _settled(self, additive: Additive) -> Additive:
        """Under a family, choose a fit's penalties again at its own predictions.

        Later fits start from those predictions too. Least squares is returned as it is.
        """
        for _ in range(_FAMILY_ROUNDS):
            if isinstance(additive.fit, FamilyFit):
                self._point = WorkingPoint(additive.fit.family, additive.fit.rows)
                additive = self.fit(additive.mains, additive.slopes)
        return additive

    # Screening

    def _screen_inputs(self) -> list[Effect]:
        """Return the main effects that stand out, where the inputs are too many to fit at once.

        They are first fitted together as straight lines. The residuals then show which bend.
        """
        width = self.columns.width
        least = least_gain(len(self.inputs))
        plain = {x: Effect.of(x, k=2 if x.curve and not x.period else None) for x in self.inputs}
        narrow = [x for x in self.inputs if width(plain[x]) < ABSORBED_LEVELS]
        wide = [x for x in self.inputs if x not in narrow]
        likely = self._rank_by_residuals(self.fit([]).fit, narrow)
        has_room = np.cumsum([width(plain[x]) for x in likely]) <= MOST_COLUMNS
        # The likeliest of p inputs that are only noise explains about 2·log(p) rows' worth.
        most = self._rows / max(2 * math.log(len(self.inputs)), 3)
        fitted = [*likely[: min(int(has_room.sum()), math.ceil(most))], *wide]
        gains = self._settled(self.fit([plain[x] for x in fitted])).gains(least)
        clear = [plain[x] for x, gain in zip(fitted, gains) if gain > least or x.needed]
        return self._add_from_residuals(self.fit(clear), narrow)

    def _add_from_residuals(self, additive: Additive, inputs: list[Input]) -> list[Effect]:
        """Return a fit's main effects, and those of some inputs that stand out in its residuals."""
        fit = additive.fit
        mains = {effect.inputs[0]: effect for effect in additive.mains}
        least, least_z = least_gain(len(self.inputs)), -np.inf
        if additive.slopes:
            # Lines leave outliers that a curve can reach, so there it must help many rows.
            least, least_z = self.trials.least_added_gain(len(self.inputs)), LEAST_Z
        room = MOST_COLUMNS - additive.slope_count - WIDEST  # which leaves one interaction its own
        for _ in with_progress(range(_SCREENING_ROUNDS), None, "Screening", " rounds"):
            candidates = [x for x in inputs if mains.get(x) != Effect.of(x)]
            before = fit
            for x in self._rank_by_residuals(fit, candidates)[:TRIALS_A_ROUND]:
                # A fit with a direction for every row has no residuals left to judge by.
                has_room = len(fit.basis) < self._rows
                has_room &= self.columns.total_width(mains.values()) < room
                trial = self.trials.add(fit, Effect.of(x), least) if has_room else None
                if trial and trial.z > least_z:
                    fit = trial.fit
                    mains[x] = Effect.of(x)
            if fit is before:
                break
        return list(mains.values())

    def _rank_by_residuals(self, fit: PenalisedFit, inputs: list[Input]) -> list[Input]:
        """Sort some inputs by how much the residuals hint at their main effects, the most first."""
        constant = [np.ones((1, self._rows), np.float32)]
        scores: list[float] = []
        for start in range(0, len(inputs), _SCREENED_TOGETHER):
            sketches = [self.trials.sketch(fit, x) for x in inputs[start:][:_SCREENED_TOGETHER]]
            scores.extend(fit.screen(constant, sketches)[0])
        return [inputs[i] for i in np.argsort(np.negative(scores), kind="stable")]

    # Pooled slopes

    def _pooled_if_better(self, apart: Additive) -> Additive:
        """Return the fit with pooled slopes, if it beats the one whose numbers are `apart`.

        It does where the rows are too few to show bends, where many numbers each say little, and
        where all say much the same, as in a spectrum.
        """
        numbers = [x for x in self.inputs if x.curve and not (x.dated or x.direction)]
        others = [Effect.of(x) for x in self.inputs if x not in numbers]
        if self.columns.total_width(others) > MOST_COLUMNS / 2:
            others = [effect for effect in apart.mains if effect.inputs[0] not in numbers]
        room = MOST_COLUMNS - WIDEST - self.columns.total_width(others)
        if not numbers or room < 1 or self._need_no_pooling(apart, numbers):
            return apart
        slopes = Slopes(tuple(numbers[:: math.ceil(len(numbers) / room)]))
        lines = self.fit(others, [slopes])
        price = self.trials.least_added_gain(len(numbers))
        if lines.slopes_gain <= 0 or lines.fit.leverage.mean() > _MOST_LEVERAGE:
            return apart
        margin = _POOLED_SAVING * self._rows
        # The lines get the benefit of the doubt here, since they have no curves beside them yet.
        if lines.deviance(2 * price) + margin > apart.deviance(2 * price):
            return apart
        pooled = self.fit(self._add_from_residuals(lines, numbers), [slopes])
        return pooled if pooled.deviance(price) + margin < apart.deviance(price) else apart

    def _need_no_pooling(self, apart: Additive, numbers: list[Input]) -> bool:
        """Return whether the rows suffice to judge each number, and those in doubt add nothing."""
        if self._rows < _ROWS_A_NUMBER * len(numbers):
            return False
        clear = apart.clear_inputs(least_gain(len(numbers)))
        in_doubt = tuple(x for x in numbers if x not in clear)
        if not in_doubt:
            return self._rows > FEW_ROWS and len(numbers) < _MANY_NUMBERS
        others = [effect for effect in apart.mains if effect.inputs[0] not in in_doubt]
        return self.fit(others, [Slopes(in_doubt)]).slopes_gain < reml.LEAST_GAIN

    # Codes

    def _with_codes_for_rough_curves(self, additive: Additive) -> Additive:
        """Replace each curve that jumps from value to value by levels, if those fit as well.

        Such a curve follows a few ids closely, but gives a new id the effect of its neighbours.
        """
        for effect, edf in list(zip(additive.mains, additive.edf)):
            x = effect.inputs[0]
            if x.codes is None or x.dated or x.direction or TIME_NAME.search(x.column):
                continue
            if edf > max(_ROUGH_SHARE * self.columns.distinct(x), _LEAST_ROUGH_EDF):
                mains = [Effect.of(x.codes) if main == effect else main for main in additive.mains]
                levels = self.fit(mains, additive.slopes)
                if additive.fit.saving_by(levels.fit)[0] > -LEAST_SAVING:
                    additive = levels
        return additive

    def _with_codes(self, additive: Additive) -> Additive:
        """Add the categories that say more than the rest: codes, and those of very many levels.

        The likeliest is tried first. One that is too wide for a trial needs a whole new fit.
        """
        present = [effect.inputs[0] for effect in additive.mains]
        present += [x for slopes in additive.slopes for x in slopes.inputs]
        candidates = list(dict.fromkeys([*(x.codes for x in present if x.codes), *self._doubtful]))
        count = len(candidates)
        measurements = {x.codes for x in additive.clear_inputs(least_gain(count))} if count else ()
        fit, mains = additive.fit, additive.mains
        for _ in range(min(count, TRIALS_A_ROUND)):
            scores = [fit.screen_levels(self.columns.values[x]) for x in candidates]
            if max(scores) <= SCREEN_GAIN:
                break
            x = candidates.pop(int(np.argmax(scores)))
            wider = [*mains, Effect.of(x)]
            if self.columns.distinct(x) <= WIDEST:
                if accepted := self.trials.best_form(fit, Effect.of(x), count):
                    fit, mains = accepted[1], wider
                continue
            least_saving = _MEASUREMENT_SAVING if x in measurements else LEAST_SAVING
            # A gain is about the saving times the rows, but the screen's can be far too low.
            is_likely = max(scores) > max(least_gain(count), least_saving * self._rows / 3)
            if is_likely and (refit := self._refit_if_saving(fit, wider, additive, least_saving)):
                additive, fit, mains = refit, refit.fit, wider
        return additive if mains is additive.mains else self.fit(mains, additive.slopes)

    def _refit_if_saving(
        self, fit: PenalisedFit, mains: list[Effect], earlier: Additive, least_saving: float
    ) -> Additive | None:
        """Fit some main effects beside the `earlier` slopes, if they save enough of `fit`'s loss.

        All but the largest category must have room, with the levels that they have in all the rows.
        """
        widths = [max(self.columns.width(effect), effect.inputs[0].levels) for effect in mains]
        if sum(widths) - max(widths) > MOST_COLUMNS:
            return None
        point = self._point
        refit = self._settled(self.fit(mains, earlier.slopes))
        saving, z = fit.saving_by(refit.fit)
        if saving > least_saving and z > LEAST_Z:
            return refit
        self._point = point
        return None
