"""The search for main effects and interactions, on rows that are few enough to hold as arrays.

The main effects are fitted together. Then candidates are screened on the residuals, and the best
are tried one at a time. A term stays if it lowers the leave-one-out error by more than chance.
Gains are in the REML criterion, which is on the scale of a chi-squared statistic.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np

from lsqformula.data.progress import with_progress
from lsqformula.fitting.auto.additive import Additive, Near, TermColumns
from lsqformula.fitting.auto.family_fit import FamilyFit
from lsqformula.fitting.auto.inputs import Effect, Input, Slopes
from lsqformula.fitting.fit import pose
from lsqformula.fitting.options import Options
from lsqformula.formula.design import ABSORBED_LEVELS
from lsqformula.formula.formula import Formula
from lsqformula.linalg import reml
from lsqformula.linalg.forward import Addition, PenalisedFit, z_score
from lsqformula.linalg.precise import Array
from lsqformula.linalg.smoothing import tensor_product
from lsqformula.parallel import cached_property
from lsqformula.rows.rows import Rows
from lsqformula.solving.mixed import MixedModel

# The least gain that gives a curve more columns, and that earns a candidate a trial.
_FINER_GAIN, _SCREEN_GAIN = 1.0, 2.0
# A term must also save this many standard errors of leave-one-out loss, and this share of the loss
# for each of its columns, or large data would admit terms that are real but of no use.
_LEAST_Z, _SAVING_A_COLUMN = 1.5, 4e-5
# Nor does an interaction, or a main effect, earn its place in the formula with less than this.
_LEAST_SAVING, _LEAST_MAIN_SAVING = 3e-3, 5e-4
# A smooth whose edf is over this share of its columns is offered more.
_REFINE_SHARE = 0.3
# A saved model grows as the square of its columns. So among this many, a curve that barely bends
# gets only a few.
_LARGE, _PLAIN = 300, 5
# The most columns of a model, and of one interaction. Time grows as the cube of the first.
_MOST_COLUMNS, _WIDEST = 1_400, 300
_STRONGEST, _HINTED = 16, 8  # how many inputs may interact
# An input is in only a few of a round's trials, since one true interaction hints at many others.
_ROUNDS, _TRIALS_A_ROUND, _TRIALS_AN_INPUT = 5, 10, 3
_SCREENING_ROUNDS = 8
_FEW_ROWS = 150  # below this, a bend or an interaction needs more evidence
_ROWS_A_NUMBER, _MANY_NUMBERS = 15, 8  # with fewer rows or more numbers, pooling may always pay
_POOLED_SAVING = 0.005  # the share of the loss that one penalty must save: terms read better apart
_MOST_LEVERAGE = 0.8  # on average; a fit that nearly interpolates has no telling errors
# The log link must save this many standard errors of squared error, since least squares is simpler
# and will gain more from interactions.
_LINK_Z = 1.0
_FAMILY_ROUNDS = 2  # of choosing the penalties, and converging under them, before any is judged
_GIVEAWAY = 0.01  # the share of the variance that a column leaves, if it gives the response away
_WIDEST_BASE = 24  # a pair with a wider sketch is not crossed with a third input


class Found(NamedTuple):
    """The terms that a search kept, and how they predict its rows."""

    effects: list[Effect | Slopes]  # the main effects, strongest first, and the interactions
    tested: tuple[Array, Array, Array]  # leave-one-out predictions, responses and weights


def _least_gain(candidates: int) -> float:
    """Return the gain at which a term stands out from the best of so many that are only noise."""
    return 2 + 1.5 * math.log(max(candidates, 10))


def _may_cross(inputs: Sequence[Input]) -> bool:
    """Return whether some inputs can share a term, which has at most one period.

    Two curves along the days of one date would together pick out single days, which never return.
    """
    along_days = [x.column for x in inputs if x.dated and x.curve and x.period != 24]
    return sum(x.period is not None for x in inputs) <= 1 and len(set(along_days)) == len(
        along_days
    )


class TermSearch:
    """The search for the terms to make of some inputs.

    `bind` returns the formula with some effects, and its rows, which are the same for all effects.
    """

    def __init__(
        self,
        inputs: Sequence[Input],
        bind: Callable[[Sequence[Effect | Slopes]], tuple[Formula, Rows]],
        options: Options,
    ) -> None:
        self._inputs = [x for x in inputs if not x.doubtful]
        self._doubtful = [x for x in inputs if x.doubtful]
        self._bind = bind
        self._options = options
        formula, rows = bind([Effect.of(x) for x in inputs])
        self._columns = TermColumns(inputs, formula, rows)
        self._needed = rows.selection.inputs
        self._near = None
        if (family := options.estimator.family) is not None:
            self._near = Near.responses(family, self._columns.response, self._columns.weights)

    @property
    def _misses(self) -> Array:
        """The leave-one-out errors of the main effects, on the response's scale."""
        return self._main_effects.fit.misses

    def beats(self, other: "TermSearch") -> bool:
        """Return whether the main effects predict clearly better than those of another search."""
        return z_score(other._misses**2 - self._misses**2) > _LINK_Z * self._caution

    def giveaways(self) -> dict[str, float]:
        """Return the columns that alone all but give the response, with the variance they leave."""
        weights, response = self._columns.weights, self._columns.response
        total = weights @ (response - np.average(response, weights=weights)) ** 2
        additive = self._main_effects
        if not np.sum(self._misses**2) < _GIVEAWAY * total:
            return {}
        gains = dict(zip(additive.mains, additive.gains(reml.LEAST_GAIN)))
        strongest = sorted(gains, key=lambda effect: -gains[effect])[:_TRIALS_AN_INPUT]
        shares = {
            effect.inputs[0].column: float(
                np.sum(self._fit_mains([effect]).fit.misses ** 2) / total
            )
            for effect in strongest
            if not effect.inputs[0].dated
        }
        return {name: share for name, share in shares.items() if share < _GIVEAWAY}

    def run(self) -> Found:
        """Search for the main effects and then the interactions."""
        additive = self._main_effects
        # A gain is twice the logarithm of an odds ratio. So the bar rises by twice the logarithm of
        # the prior odds against an effect: the inputs that show none, over those with a clear one.
        first_gains = additive.gains(reml.LEAST_GAIN)
        idle = sum(gain < reml.LEAST_GAIN for gain in first_gains)
        clear = sum(gain > _least_gain(len(first_gains)) for gain in first_gains)
        least = reml.LEAST_GAIN + 2 * math.log(max((1 + idle) / (1 + clear), 1))
        least = max(
            least, _LEAST_MAIN_SAVING * min(np.sum(additive.fit.errors**2), len(self._misses))
        )
        # The effects are judged again at the final bar, so that one of two twins clears it.
        gains = dict(zip((effect.inputs[0] for effect in additive.mains), additive.gains(least)))
        own, fit = self._resize_curves(additive)
        ranked = sorted(
            dict.fromkeys([*gains, *self._inputs]), key=lambda x: -gains.get(x, -np.inf)
        )
        kept = {x for x in gains if gains[x] > least or x.needed or x.doubtful}
        # A number that serves only as a code has no order for an interaction to follow.
        ranked = [x for x in ranked if x in kept or x.codes not in kept]
        if additive.slopes:  # where weak numbers are worth keeping, so are weak categories
            kept.update(*(effect.inputs for effect in additive.in_use))
        room = _MOST_COLUMNS - additive.slope_count - self._count_columns([own[x] for x in kept])
        crossed = []
        for effect, later in self._interactions(fit, ranked, room):
            crossed.append(effect)
            fit = later
        # An interaction is read as a departure from its main effects, so those stay.
        kept.update(*(effect.inputs for effect in crossed))
        mains = [own.get(x, Effect.of(x)) for x in ranked if x in kept]
        columns = self._columns
        predictions = columns.response - fit.misses / np.sqrt(columns.weights)
        tested = predictions, columns.response, columns.weights
        return Found([*additive.slopes, *mains, *crossed], tested)

    def _count_columns(self, mains: Sequence[Effect]) -> int:
        """Count the columns of some main effects, where the largest category may need none."""
        widths = list(map(self._columns.width, mains))
        return sum(widths) - max((w for w in widths if w >= ABSORBED_LEVELS), default=0)

    def _least_added_gain(self, candidates: int) -> float:
        """Return what a bend or an interaction must gain: more on few rows, where noise can."""
        return _least_gain(candidates) * self._caution

    @property
    def _caution(self) -> float:
        return max(_FEW_ROWS / self._columns.batch.size, 1) ** 0.5

    # Main effects

    @cached_property
    def _main_effects(self) -> Additive:
        """Fit the main effects: screened if too many, pooled if better, and with any codes."""
        mains = [Effect.of(x) for x in self._inputs]
        if self._count_columns(mains) > _MOST_COLUMNS or len(mains) > self._columns.batch.size / 4:
            mains = self._screen_inputs()
        return self._with_codes(self._pooled_if_better(self._settled(mains)))

    def _settled(self, mains: list[Effect], slopes: Sequence[Slopes] = ()) -> Additive:
        """Fit some main effects. Under a family, later fits start from this one's weights."""
        additive = self._fit_mains(mains, slopes)
        for _ in range(_FAMILY_ROUNDS):
            if isinstance(additive.fit, FamilyFit):
                self._near = Near(additive.fit.family, additive.fit.rows)
                additive = self._fit_mains(mains, slopes)
        return additive

    def _resize_curves(self, additive: Additive) -> tuple[dict[Input, Effect], PenalisedFit]:
        """Return each input's main effect with the columns that it needs, and the fit with them."""
        fit = additive.fit
        large = self._count_columns(additive.mains) > _LARGE
        resized = {}
        for effect, edf in zip(additive.mains, additive.edf):
            x = effect.inputs[0]
            resized[x], fit = self._refine_curve(fit, effect, edf)
            barely_bends = 2 * edf < _PLAIN < self._columns.width(effect)
            if large and x.curve and not x.period and barely_bends:
                resized[x] = Effect.of(x, k=_PLAIN)
        return resized, fit

    def _fit_mains(self, mains: list[Effect], slopes: Sequence[Slopes] = ()) -> Additive:
        """Fit some main effects and pooled slopes together, with penalties chosen by REML."""
        formula, rows = self._bind([*mains, *slopes])
        problem = pose(formula, self._options.for_formula(formula), rows.requiring(self._needed))
        if self._near is not None:
            problem = self._near.approximate(problem, self._columns.batch)
        return Additive(mains, slopes, MixedModel(problem), self._columns.batch, self._near)

    def _refine_curve(
        self, fit: PenalisedFit, effect: Effect, edf: float
    ) -> tuple[Effect, PenalisedFit]:
        """Give a curve more columns while they find detail, and return it with the new fit."""
        x = effect.inputs[0]
        width = self._columns.width(effect)
        if x.curve and not effect.k and edf > _REFINE_SHARE * width:
            for k in dict.fromkeys(min(m * width, self._columns.distinct(x)) for m in (2, 4)):
                trial = self._try(fit, Effect.of(x, k=k), _FINER_GAIN) if k > width else None
                if not trial or trial.saving <= 0:
                    break
                effect, fit = Effect.of(x, k=k), trial.fit
        return effect, fit

    def _screen_inputs(self) -> list[Effect]:
        """Return the main effects that stand out, where the inputs are too many to fit at once.

        They are first fitted together as straight lines. The residuals then show which bend.
        """
        columns = self._columns
        least = _least_gain(len(self._inputs))
        plain = {x: Effect.of(x, k=2 if x.curve and not x.period else None) for x in self._inputs}
        narrow = [x for x in self._inputs if columns.width(plain[x]) < ABSORBED_LEVELS]
        likely = self._rank_by_residuals(self._fit_mains([]).fit, narrow)
        fits = np.cumsum([columns.width(plain[x]) for x in likely]) <= _MOST_COLUMNS
        # The likeliest of p inputs that are only noise explains about 2·log(p) rows' worth.
        most = columns.batch.size / max(2 * math.log(len(self._inputs)), 3)
        likely = likely[: min(int(fits.sum()), math.ceil(most))]
        wide = [x for x in self._inputs if x not in narrow]
        gains = self._settled([plain[x] for x in (*likely, *wide)]).gains(least)
        found = {
            x: plain[x] for x, gain in zip([*likely, *wide], gains) if gain > least or x.needed
        }
        return self._add_from_residuals(self._fit_mains(list(found.values())), narrow)

    def _add_from_residuals(self, additive: Additive, inputs: list[Input]) -> list[Effect]:
        """Return a fit's main effects, and those of some inputs that stand out in its residuals."""
        fit = additive.fit
        found = {effect.inputs[0]: effect for effect in additive.mains}
        least = (self._least_added_gain if additive.slopes else _least_gain)(len(self._inputs))
        # Lines leave outliers that a curve can reach, so there it must help many rows.
        least_z = _LEAST_Z if additive.slopes else -np.inf
        room = _MOST_COLUMNS - additive.slope_count - _WIDEST
        for _ in with_progress(range(_SCREENING_ROUNDS), None, "Screening", " rounds"):
            left = [x for x in inputs if found.get(x) != Effect.of(x)]
            before = fit
            for x in self._rank_by_residuals(fit, left)[:_TRIALS_A_ROUND]:
                has_room = self._count_columns(list(found.values())) < room
                trial = self._try(fit, Effect.of(x), least) if has_room else None
                if trial and trial.z > least_z:
                    fit, found[x] = trial.fit, Effect.of(x)
            if fit is before:
                break
        return list(found.values())

    def _pooled_if_better(self, apart: Additive) -> Additive:
        """Return the fit in which all numbers' slopes share one penalty, if that beats `apart`.

        It does where the rows are too few to show bends, where many numbers each say little, and
        where all say much the same, as in a spectrum.
        """
        numbers = [x for x in self._inputs if x.curve and not (x.dated or x.direction)]
        others = [Effect.of(x) for x in self._inputs if x not in numbers]
        if self._count_columns(others) > _MOST_COLUMNS / 2:
            others = [effect for effect in apart.mains if effect.inputs[0] not in numbers]
        room = _MOST_COLUMNS - _WIDEST - self._count_columns(others)
        if not numbers or room < 1 or self._need_no_pooling(apart, numbers):
            return apart
        slopes = Slopes(tuple(numbers[:: math.ceil(len(numbers) / room)]))
        lines = self._fit_mains(others, [slopes])
        price = self._least_added_gain(len(numbers))
        if lines.slopes_gain <= 0 or lines.fit.leverage.mean() > _MOST_LEVERAGE:
            return apart
        margin = _POOLED_SAVING * self._columns.batch.size
        # The lines get the benefit of the doubt here, since they have no curves beside them yet.
        if lines.deviance(2 * price) + margin > apart.deviance(2 * price):
            return apart
        pooled = self._fit_mains(self._add_from_residuals(lines, numbers), [slopes])
        return pooled if pooled.deviance(price) + margin < apart.deviance(price) else apart

    def _need_no_pooling(self, apart: Additive, numbers: list[Input]) -> bool:
        """Return whether the rows suffice to judge each number, and those in doubt add nothing."""
        rows = self._columns.batch.size
        least = _least_gain(len(numbers))
        if rows < _ROWS_A_NUMBER * len(numbers):
            return False
        clear = [effect for effect, gain in zip(apart.mains, apart.gains(least)) if gain > least]
        doubtful = tuple(x for x in numbers if all(x not in effect.inputs for effect in clear))
        if not doubtful:
            return rows > _FEW_ROWS and len(numbers) < _MANY_NUMBERS
        others = [e for e in apart.mains if e in clear or e.inputs[0] not in numbers]
        return self._fit_mains(others, [Slopes(doubtful)]).slopes_gain < reml.LEAST_GAIN

    def _rank_by_residuals(self, fit: PenalisedFit, inputs: list[Input]) -> list[Input]:
        """Sort some inputs by how much the residuals hint at their main effects."""
        constant = [np.ones((1, len(fit.residuals)), np.float32)]
        scores = [fit.screen(constant, [self._sketch(fit, x)]).item() for x in inputs]
        return [inputs[i] for i in np.argsort(np.negative(scores), kind="stable")]

    def _with_codes(self, additive: Additive) -> Additive:
        """Add the categories that say more than the rest: numbers read as codes, and doubtful ones.

        The likeliest is tried first. One with many levels needs a whole new fit, to absorb them.
        """
        columns = self._columns
        present = [x for effect in additive.mains for x in effect.inputs]
        present += [x for slopes in additive.slopes for x in slopes.inputs]
        left = list(dict.fromkeys([*(x.codes for x in present if x.codes), *self._doubtful]))
        among = len(left)
        fit, mains = additive.fit, additive.mains
        for _ in range(min(among, _TRIALS_A_ROUND)):
            scores = [fit.screen_levels(columns.values[x]) for x in left]
            if max(scores) <= _SCREEN_GAIN:
                break
            effect = Effect.of(left.pop(int(np.argmax(scores))))
            if columns.width(effect) <= _WIDEST:
                if found := self._best_form(fit, effect, among):
                    fit, mains = found[1], [*mains, effect]
            elif max(scores) > _least_gain(among) and self._has_room([*mains, effect]):
                near = self._near
                trial = self._settled([*mains, effect], additive.slopes)
                if trial.fit.criterion < fit.criterion - _least_gain(among):
                    additive, fit, mains = trial, trial.fit, trial.mains
                else:
                    self._near = near
        return additive if mains is additive.mains else self._fit_mains(mains, additive.slopes)

    def _has_room(self, mains: Sequence[Effect]) -> bool:
        """Return whether the columns suffice, once each category has the levels of all the rows."""
        widths = sorted(max(self._columns.width(e), e.inputs[0].levels) for e in mains)
        return sum(widths[:-1]) <= _MOST_COLUMNS

    # Interactions

    def _interactions(
        self, fit: PenalisedFit, inputs: list[Input], room: int
    ) -> Iterator[tuple[Effect, PenalisedFit]]:
        """Yield the interactions of two or three inputs that prove useful, up to `room` columns.

        Each round screens the candidates on the residuals, and tries the likeliest few. A pair that
        is kept becomes a base, which later rounds cross with a third input. Each comes
        with the fit that has it.
        """
        columns = self._columns
        tried: set[frozenset[Input]] = set()
        # An interaction could turn a monotone curve back.
        free = (x for x in inputs if not x.direction)
        narrow = [x for x in free if x.curve or columns.distinct(x) <= _WIDEST // 2]
        pairs = len(narrow) ** 2 // 2
        narrow = self._shortlist(fit, narrow)
        bases: dict[tuple[Input, ...], Array] = {(x,): self._sketch(fit, x) for x in narrow}
        for _ in with_progress(range(_ROUNDS), _ROUNDS, "Searching", " rounds"):
            uses: Counter[Input] = Counter()
            before = room
            limit = len(tried) + _TRIALS_A_ROUND
            for effect in self._candidates(fit, bases, narrow):
                key = frozenset(effect.inputs)
                overused = any(uses[x] >= _TRIALS_AN_INPUT for x in key)
                if key in tried or overused or columns.width(effect) > room:
                    continue
                tried.add(key)
                uses.update(key)
                if found := self._best_form(fit, effect, pairs):
                    effect, fit = found
                    room -= columns.width(effect)
                    yield effect, fit
                    base = [bases[x,][: 2 if x.curve else None] for x in effect.inputs]
                    if len(base) == 2 and math.prod(map(len, base)) <= _WIDEST_BASE:
                        bases[effect.inputs] = tensor_product(base)
                if len(tried) >= limit:
                    break
            if room == before:
                break

    def _shortlist(self, fit: PenalisedFit, inputs: list[Input]) -> list[Input]:
        """Return the strongest inputs, and the others whose lines hint most at an interaction."""
        strongest, others = inputs[:_STRONGEST], inputs[_STRONGEST:]
        if len(others) <= _HINTED:
            return inputs
        lines = [self._sketch(fit, x)[: 1 if x.curve else None] for x in inputs]
        scores = fit.screen(lines, lines)
        np.fill_diagonal(scores, 0)
        best = np.argsort(-scores.max(axis=1)[_STRONGEST:], kind="stable")[:_HINTED]
        return strongest + [others[i] for i in best]

    def _candidates(
        self, fit: PenalisedFit, bases: dict[tuple[Input, ...], Array], inputs: list[Input]
    ) -> Iterator[Effect]:
        """Yield the interactions that the residuals hint at, the likeliest first.

        Each comes in its finest form that is narrow enough.
        """
        if not inputs:
            return
        scores = fit.screen(list(bases.values()), [bases[x,] for x in inputs])
        scored = [
            (score, (*base, x))
            for base, row in zip(bases, scores)
            for score, x in zip(row, inputs)
            if all(x.text != other.text for other in base)
        ]
        for score, crossed in sorted(scored, key=lambda pair: -pair[0]):
            if score > _SCREEN_GAIN and _may_cross(crossed):
                curves = sum(x.curve for x in crossed)
                sizes = [None, 4**curves, 2**curves] if curves else [None]
                forms = (Effect.of(*crossed, k=k) for k in sizes)
                yield from islice((e for e in forms if self._columns.width(e) <= _WIDEST), 1)

    def _best_form(
        self, fit: PenalisedFit, effect: Effect, among: int
    ) -> tuple[Effect, PenalisedFit] | None:
        """Try an effect, which is one `among` so many, and return None if it does not pay.

        Otherwise return it, with more columns if those pay too, and the fit that has it.
        """
        trial = self._try(fit, effect, self._least_added_gain(among))
        width = self._columns.width(effect)
        if not trial or trial.z < _LEAST_Z or trial.saving < _SAVING_A_COLUMN * width:
            return None
        if trial.saving < _LEAST_SAVING:
            return None
        if effect.curves and not effect.k and trial.edf > _REFINE_SHARE * width:
            each = effect.shape[0]
            finer = effect._replace(
                k=2 * each if effect.curves == 1 else (3 * each // 2) ** effect.curves
            )
            extra = self._columns.width(finer) - width
            better = self._try(fit, finer, 0) if 0 < extra <= _WIDEST - width else None
            if better and better.saving > trial.saving + _SAVING_A_COLUMN * extra:
                return finer, better.fit
        return effect, trial.fit

    def _sketch(self, fit: PenalisedFit, x: Input) -> Array:
        return fit.centred(self._columns.sketch(x))

    def _try(self, fit: PenalisedFit, effect: Effect, least_gain: float) -> Addition | None:
        return fit.adding(*self._columns.of(effect), least_gain)
