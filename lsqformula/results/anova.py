"""Analysis of variance: by term, or between nested fits.

A classical least squares fit is refitted from its Gram, for sums of squares. Any other fit with a
covariance gets Wald tests of the same hypotheses, as in R's car.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd
import scipy  # loads scipy.special on first use

from lsqformula.errors import OptionError, UnavailableError, listing, warn
from lsqformula.formula.design import Coding, Piece
from lsqformula.formula.expression import Node
from lsqformula.formula.terms.categories import indicators
from lsqformula.linalg.precise import Array
from lsqformula.results import inference, prediction
from lsqformula.results.effects import crossing
from lsqformula.results.model import Model

_TYPES = {1: 1, 2: 2, 3: 3, "I": 1, "II": 2, "III": 3}
Row = tuple[int, float]  # degrees of freedom, and F


def _is_classical(model: Model) -> bool:
    """Whether differences in the residual sum of squares give valid F tests."""
    return model.require_covariance("anova").kind == "nonrobust" and model.method is None


def by_term(model: Model, typ: Any) -> pd.DataFrame:
    """Each term after those before it (type I), those that do not contain it (II), or all (III)."""
    if not isinstance(typ, int | str) or typ not in _TYPES:
        raise OptionError(f"typ must be 1, 2 or 3, not {typ!r}.")
    model.require_terms("anova")
    model.require_unpenalised("anova")
    covariance, design = model.require_covariance("anova"), model.estimate.design
    classical, typ, factors = _is_classical(model), _TYPES[typ], dict[str, set[str]]()
    for piece in design.pieces:
        factors.setdefault(piece.term, set()).update(coding.name for coding in piece.codings)
    terms = list(factors)
    # For each term, the others that the model goes without while it is tested.
    without = {
        term: terms[i + 1 :] if typ == 1 else [t for t in terms if factors[term] < factors[t]]
        for i, term in enumerate(terms)
    }
    if typ == 3:
        terms = ["Intercept"] * design.intercept + terms
        rows = list(_type_three(model))
    elif classical:
        rows = list(_by_refitting(model, without))
    else:
        rows = [_wald(model, term, without[term], typ == 2) for term in terms]
    table = pd.DataFrame([*rows, (covariance.df, np.nan)], [*terms, "Residual"], ["df", "F"], float)
    if classical:
        mean_sq = np.append(table["F"].iloc[:-1], 1.0) * covariance.sigma2
        table.insert(1, "sum_sq", np.where(table["df"] > 0, mean_sq * table["df"], 0.0))
        table.insert(2, "mean_sq", mean_sq)
    elif lost := [term for term, (df, fvalue) in zip(terms, rows) if df and np.isnan(fvalue)]:
        warn(f"F is NaN for {listing(lost)}: errors {covariance.kind} cannot support the test.")
    table["PR(>F)"] = scipy.special.fdtrc(table["df"], covariance.df, table["F"])
    return table


def _by_refitting(model: Model, without: dict[str, list[str]]) -> Iterator[Row]:
    """What each term takes off the residual sum of squares of a model that lacks some others."""
    design, problem = model.estimate.design, model.require_problem("anova")
    absorbed, target = design.absorbed and design.absorbed.term, design.layout.targets[:1]
    term_at = dict(zip(design.positions.tolist(), design.terms))

    @cache
    def fitted(dropped: frozenset[str]) -> tuple[float, int]:
        absorb = bool(design.absorbed_levels) and absorbed not in dropped
        constant = [0] if (design.intercept or absorbed) and not absorb else []
        columns = [c for c in design.order.tolist() if c and term_at[c] not in dropped]
        regression = problem.solve(np.array(constant + columns), target, absorb=absorb)
        return float(regression.ssr[0]), regression.rank

    sigma2 = model.require_covariance("anova").sigma2
    for term, others in without.items():
        (before, rank), (after, grown) = (fitted(frozenset(t)) for t in ([term, *others], others))
        with np.errstate(all="ignore"):
            gain = np.divide(max(before - after, 0.0), (grown - rank) * sigma2)
        yield grown - rank, gain if grown > rank else np.nan


def _wald(model: Model, term: str, others: list[str], robustly: bool) -> Row:
    """The test of what a term's coefficients add to those of some others.

    That is their part that is uncorrelated with the others'. For type II, car measures this by
    the fit's covariance. Type I uses the classical one, as its sums of squares would.
    """
    positions, known = inference.positions_by_term(model.estimate.design), ~np.isnan(model.theta)
    own = [i for i in positions[term] if known[i]]
    involved = own + [i for other in others for i in positions[other] if known[i]]
    inference.check_size(len(involved))
    weights = np.eye(len(involved))
    if own and len(involved) > len(own):
        loadings, meat = inference.coordinates(model, involved, weights)
        spread = loadings @ meat @ loadings.T if robustly else loadings @ loadings.T
        if not np.isfinite(spread).all() or not spread.diagonal().min() > 0:
            return len(own), np.nan
        scale, rest = spread.diagonal() ** -0.5, slice(len(own), None)
        spread *= np.outer(scale, scale)
        if np.linalg.matrix_rank(spread[rest, rest], hermitian=True) < len(involved) - len(own):
            return len(own), np.nan
        weights[: len(own), rest] = -np.linalg.solve(spread[rest, rest], spread[rest, : len(own)]).T
        weights *= scale
    return inference.tested(model, involved, weights[: len(own)])


def _type_three(model: Model) -> Iterator[Row]:
    """Tests that each term is zero on average over the levels of the categories that it lacks.

    These are the term's coefficients under sum-to-zero contrasts, whichever the fit has.
    """
    design = model.estimate.design
    pieces = [Piece("Intercept", ())] * design.intercept
    pieces += [_booleans_as_categories(piece, model.booleans) for piece in design.pieces]
    starts = np.cumsum([0] + [piece.width for piece in pieces]).tolist()
    for term in dict.fromkeys((bool(piece.codings), piece.term) for piece in pieces):
        own = [piece for piece in pieces if (bool(piece.codings), piece.term) == term]
        reaching = [i for i, other in enumerate(pieces) if any(_reaches(other, p) for p in own)]
        involved = [at for i in reaching for at in range(starts[i], starts[i + 1])]
        inference.check_size(len(involved))
        weights = np.block([[_averaged(pieces[i], piece) for i in reaching] for piece in own])
        known = ~np.isnan(model.theta[involved])
        if not known.all() and len(reaching) > len(own):
            lost = [design.all_names[i] for i in np.compress(~known, involved)]
            raise UnavailableError(
                f"Type III averages over every cell, but {listing(lost)} is aliased, as when a "
                "cell has no rows. Use anova(typ=2)."
            )
        if not known.all():
            weights = np.eye(int(known.sum()))
        yield inference.tested(model, np.compress(known, involved).tolist(), weights)


def _booleans_as_categories(piece: Piece, booleans: Collection[str]) -> Piece:
    """The same columns, with each boolean as a category whose baseline is False, as in R."""
    levels = pd.Index([False, True])
    codings = (
        indicators(c.node, c.name, levels, baseline=0) if c.name in booleans else c
        for c in piece.codings
    )
    return replace(piece, codings=tuple(codings))


def _is_contrast(coding: Coding) -> bool:
    """Whether a category has one column fewer than levels, to stand beside a lower term."""
    return coding.levels is not None and coding.width < coding.level_count


def _reaches(piece: Piece, target: Piece) -> bool:
    """Whether a piece's columns add to the target's once the other categories are averaged out."""
    numbers = ({(c.name, c.width) for c in p.codings if c.levels is None} for p in (piece, target))
    contrasts = {coding.name for coding in target.codings if _is_contrast(coding)}
    return next(numbers) == next(numbers) and contrasts <= {c.name for c in piece.codings}


def _by_level(coding: Coding) -> Array:
    """A category's columns at each level: (levels, columns)."""
    if coding.matrix is not None:
        return coding.matrix.T
    return (np.arange(coding.level_count)[:, None] == coding.picks).astype(float)


def _averaged(piece: Piece, target: Piece) -> Array:
    """The weights of a piece's coefficients in the target's effects: (effects, coefficients)."""
    if not _reaches(piece, target):
        return np.zeros((len(_averaged(target, target)), piece.width))
    own = {coding.name: coding for coding in piece.codings}
    blocks: list[Array] = []
    order: list[str] = []
    for coding in target.codings:
        if coding.levels is None:
            blocks.append(np.eye(coding.width))
        elif coding.name not in own:
            blocks.append(np.ones((coding.level_count, 1)))
        else:
            values = _by_level(own[coding.name])
            blocks.append(values[1:] - values[0] if _is_contrast(coding) else values)
        order += [coding.name] * (coding.name in own)
    for name in [name for name in own if name not in order]:
        blocks.append(_by_level(own[name]).mean(axis=0, keepdims=True))
        order.append(name)
    weights = np.full((1, 1), piece.scale)
    for block in blocks:
        weights = np.kron(weights, block)
    # The product has the last factor varying fastest, and the coefficients have their first.
    weights = weights.reshape(len(weights), *(own[name].width for name in order))
    axes = [1 + order.index(name) for name in reversed(own)]
    return weights.transpose(0, *axes).reshape(len(weights), piece.width)


def between(models: Sequence[Model]) -> pd.DataFrame:
    """Each of some nested fits against the next smaller, with the errors of the largest."""
    for model in models:
        model.require_unpenalised("anova")
    models = sorted(models, key=lambda model: -model.df_resid("anova"))
    for small, large in pairwise(models):
        _check_nested(small, large)
    largest, dfs = models[-1], np.array([model.df_resid() for model in models], float)
    covariance = largest.require_covariance("anova")
    table = pd.DataFrame({"df_resid": dfs, "df_diff": np.diff(-dfs, prepend=-dfs[0])})
    if all(map(_is_classical, models)):
        table.insert(1, "ssr", [model.estimate.sums.ssr for model in models])
        table["ss_diff"] = (-table["ssr"].diff()).clip(lower=0)
        table["F"] = table["ss_diff"] / table["df_diff"] / covariance.sigma2
        df: Any = covariance.df
    else:  # each by the larger fit's own covariance
        tests = [_extra_terms(small, large) for small, large in pairwise(models)]
        table["F"] = [np.nan, *(fvalue for _, fvalue in tests)]
        df = [model.require_covariance("anova").df for model in models]
    table["Pr(>F)"] = scipy.special.fdtrc(table["df_diff"], df, table["F"])
    return table


def _extra_terms(small: Model, large: Model) -> Row:
    """The Wald test of the coefficients that only the larger fit has."""
    errors = [model.require_covariance("anova").kind for model in (small, large)]
    if errors[0] != errors[1]:
        raise OptionError(
            f"anova needs one kind of standard errors; these have {errors[0]} and {errors[1]}. "
            "Refit one."
        )
    if _effects(small) != _effects(large):
        raise UnavailableError(
            f"With errors {errors[1]}, anova cannot test absorbed effects. Give both fits the same "
            "ones, or write them with C()."
        )
    shared, names = set(small.estimate.design.all_names), large.estimate.design.all_names
    extra = [i for i in np.flatnonzero(~np.isnan(large.theta)).tolist() if names[i] not in shared]
    if not shared <= set(names) or len(extra) != small.df_resid() - large.df_resid():
        raise UnavailableError(
            f"With errors {errors[1]}, anova tests the terms that {large.formula!r} adds to "
            f"{small.formula!r}. Write it as that formula plus further terms, or use fit.test."
        )
    inference.check_size(len(extra))
    return inference.tested(large, extra, np.eye(len(extra)))


def _effects(model: Model) -> set[frozenset[Node]]:
    return set(map(crossing, model.estimate.design.effects))


def _check_nested(small: Model, large: Model) -> None:
    a, b = small.estimate.sums, large.estimate.sums
    if a.rows != b.rows:
        which = "incomplete rows"
        if small.estimate.design.singletons != large.estimate.design.singletons:
            which = "the singletons, whose resid is NaN, and any incomplete rows"
        raise OptionError(
            f"anova needs fits on the same rows; these have {a.rows:,} and {b.rows:,} rows. Drop "
            f"{which} before fitting both."
        )
    if not np.allclose([a.weight, a.response], [b.weight, b.response], rtol=1e-10, atol=0):
        raise OptionError(
            "anova needs fits of one response on the same rows and weights; these differ in their "
            f"{'weights' if small.weights != large.weights else 'response or rows'}. Refit one."
        )
    if small.method != large.method:
        first, second = (model.method or "least squares" for model in (small, large))
        raise OptionError(f"anova cannot compare {first} with {second}. Use df.lsq.compare.")
    if small.df_resid() == large.df_resid() or not _is_within(small, large):
        raise OptionError(
            f"{small.formula!r} is not a special case of {large.formula!r}. Use df.lsq.compare "
            "instead."
        )


def _is_within(small: Model, large: Model) -> bool:
    """If it is, the smaller model's residual is the larger's plus something orthogonal to it.

    Without least squares and both models' rows in memory, only their names can tell.
    """
    if large.method or any(
        model.problem is None or model.problem.rows.lazy for model in (small, large)
    ):
        names = [{*model.estimate.design.all_names, *_effects(model)} for model in (small, large)]
        return names[0] <= names[1]
    weights = [prediction.row_weights(model).to_numpy() for model in (small, large)]
    a, b = (
        prediction.fitted(model, residual=True).to_numpy()[used > 0]
        for model, used in zip((small, large), weights)
    )
    sums, slant = small.estimate.sums, weights[1][weights[1] > 0] @ (b * (a - b))
    return bool(abs(slant) <= 1e-9 * sums.ssr + 1e-14 * np.sqrt(sums.ssr * sums.response))
