"""The forward search for interactions of two or three inputs, in the manner of Friedman's MARS.

An input is an expression that terms are made of, and an effect is the term for some inputs. Each
round screens the candidates on the residuals, and tries the likeliest few in full. Screening uses
an input's sketch: a few columns that show its broad shape, as a (columns, rows) array. A base is
the sketch of one input, or of a pair that was kept, and each base is crossed with a further input.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice

import numpy as np

from lsqformula.data.progress import with_progress
from lsqformula.fitting.auto.inputs import Effect, Input
from lsqformula.fitting.auto.trials import SCREEN_GAIN, TRIALS_A_ROUND, WIDEST, Trials
from lsqformula.linalg.forward import PenalisedFit
from lsqformula.linalg.precise import Array
from lsqformula.linalg.smoothing import tensor_product

# So many inputs may interact for their strong main effects, and so many more for a hint of it.
_STRONGEST, _HINTED = 16, 8
_ROUNDS = 5
# An input is in only a few of a round's trials, since one true interaction hints at many others.
_TRIALS_AN_INPUT = 3
_WIDEST_BASE = 24  # a pair with a wider sketch is not crossed with a third input


def search(
    trials: Trials, fit: PenalisedFit, ranked: Sequence[Input], room: int
) -> tuple[list[Effect], PenalisedFit]:
    """Return the interactions that prove useful, and the fit that has them.

    `fit` has the main effects, `ranked` has the strongest input first, and the interactions may
    have `room` columns in all.
    """
    columns = trials.columns
    inputs = [x for x in ranked if not x.alone and (x.curve or columns.distinct(x) <= WIDEST // 2)]
    pairs = len(inputs) ** 2 // 2
    inputs = _shortlist(trials, fit, inputs)
    bases: dict[tuple[Input, ...], Array] = {(x,): trials.sketch(fit, x) for x in inputs}
    tried: set[frozenset[Input]] = set()
    kept: list[Effect] = []
    for _ in with_progress(range(_ROUNDS), _ROUNDS, "Searching", " rounds"):
        uses: Counter[Input] = Counter()
        kept_before = len(kept)
        most_tried = len(tried) + TRIALS_A_ROUND
        for effect in _candidates(trials, fit, bases, inputs):
            key = frozenset(effect.inputs)
            overused = any(uses[x] >= _TRIALS_AN_INPUT for x in key)
            if key in tried or overused or columns.width(effect) > room:
                continue
            tried.add(key)
            uses.update(key)
            if accepted := trials.best_form(fit, effect, pairs):
                effect, fit = accepted
                kept.append(effect)
                room -= columns.width(effect)
                _add_base(bases, effect)
            if len(tried) >= most_tried:
                break
        if len(kept) == kept_before:
            break
    return kept, fit


def _add_base(bases: dict[tuple[Input, ...], Array], kept: Effect) -> None:
    """Let a pair that was kept be crossed with a third input, unless its sketch is too wide.

    That sketch is the product of each curve's two smoothest columns, and of all of any levels.
    """
    sketches = [bases[(x,)][:2] if x.curve else bases[(x,)] for x in kept.inputs]
    if len(sketches) == 2 and math.prod(map(len, sketches)) <= _WIDEST_BASE:
        bases[kept.inputs] = tensor_product(sketches)


def _shortlist(trials: Trials, fit: PenalisedFit, ranked: list[Input]) -> list[Input]:
    """Return the strongest inputs, and the others whose lines hint most at an interaction."""
    strongest, others = ranked[:_STRONGEST], ranked[_STRONGEST:]
    if len(others) <= _HINTED:
        return ranked
    lines = [trials.sketch(fit, x)[: 1 if x.curve else None] for x in ranked]
    scores = fit.screen(lines, lines)
    np.fill_diagonal(scores, 0)
    best = np.argsort(-scores.max(axis=1)[_STRONGEST:], kind="stable")[:_HINTED]
    return strongest + [others[i] for i in best]


def _candidates(
    trials: Trials, fit: PenalisedFit, bases: dict[tuple[Input, ...], Array], inputs: list[Input]
) -> Iterator[Effect]:
    """Yield the interactions that the residuals hint at, the likeliest first.

    Each comes with the most columns for its curves that keep it within the widest allowed.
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
        if score > SCREEN_GAIN and _may_cross(crossed):
            curves = sum(x.curve for x in crossed)
            sizes = [None, 4**curves, 2**curves] if curves else [None]
            forms = (Effect.of(*crossed, k=k) for k in sizes)
            yield from islice((form for form in forms if trials.columns.width(form) <= WIDEST), 1)


def _may_cross(inputs: Sequence[Input]) -> bool:
    """Return whether some inputs can share a term, which has at most one period.

    Two curves along the days of one date would together pick out single days, which never return.
    """
    along_days = [x.column for x in inputs if x.dated and x.curve and x.period != 24]
    cycles = sum(x.period is not None for x in inputs)
    return cycles <= 1 and len(set(along_days)) == len(along_days)
