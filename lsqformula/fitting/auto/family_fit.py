"""A penalised fit under a family, to which the search can add terms without refitting it all.

It is the last weighted least squares problem of Fisher scoring, called the working problem. As in
linalg/forward.py, `basis` is a Q of the shape (columns, rows), and QᵀQ is its hat matrix.
In the coordinates of Q, the cross-products QQᵀ and the penalty P sum to the identity, so Q alone
gives P. That is enough to take further steps with every penalty's weight held, and without the
formula's columns, which estimators/newton.py reads again at each step. η is the linear predictor.

A row's leave-one-out prediction is one Newton step away from the fit (Rahnama Rad and Maleki,
2020), and a term is judged by the deviance of those predictions.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy import linalg

from lsqformula.linalg.forward import HUBER, LEAST_ROOM, Extension, PenalisedFit, combined, crossed
from lsqformula.linalg.precise import Array
from lsqformula.parallel import cached_property
from lsqformula.solving.family import Family
from lsqformula.solving.loss import FittedRows

# Steps end when one is expected to lower the deviance by less than this, in units of φ.
_SETTLED, _MOST_STEPS, _MOST_HALVINGS = 1.0, 8, 12
_LEAST_WEIGHT = 1e-6  # as a share of the mean weight, so that single precision holds their ratios
_FARTHEST = 5.0  # how far leaving a row out may move its η
_JITTER = 1e-5
_DRIFT = 0.05  # Q is kept while the roots of the weights move by less than this share


def fixes_dispersion(family: Family) -> bool:
    """Return whether φ is taken as 1. For counts, extra spread would then pass for bends."""
    return family.known_dispersion and not family.may_be_overdispersed(False)


def working_rows(family: Family, rows: FittedRows) -> tuple[Array, Array]:
    """Return each row's weight in Fisher scoring, and its working residual (y − μ)·dη/dμ."""
    curvature = family.fisher_weights(rows)
    curvature = np.maximum(curvature, _LEAST_WEIGHT * curvature.mean())
    return curvature * rows.weights, family.score(rows) / curvature


@dataclass(frozen=True)
class FamilyFit(PenalisedFit):
    """Its `residuals` are Pearson's, and its `unit` is the dispersion φ."""

    family: Family
    rows: FittedRows

    @classmethod
    def of(cls, working: PenalisedFit, family: Family, rows: FittedRows) -> "FamilyFit":
        """Converge from the solution of a working problem, whose linear predictors `rows` has."""
        start = cls(
            working.residuals,
            working.basis,
            working.leverage,
            working.root_weights,
            working.squares,
            working.unit,
            family,
            rows,
        )
        fit = start._converged(start._gradient)
        if fixes_dispersion(family):
            return fit._in_units(1.0)
        df = max(len(fit.residuals) - fit.leverage.sum(), 1.0)
        return fit._in_units(fit.unit * float(fit.residuals @ fit.residuals) / df)

    def _in_units(self, unit: float) -> "FamilyFit":
        """Return the same fit, with its residuals scaled by another dispersion."""
        ratio = self.unit / unit
        residuals = self.residuals * ratio**0.5
        return replace(self, residuals=residuals, squares=self.squares * ratio, unit=unit)

    @property
    def dispersion(self) -> float:
        return 1.0

    @property
    def limit(self) -> float:
        """A rare event is no outlier, so a probability's errors are never clipped."""
        return np.inf if self.family.is_probability else HUBER

    @cached_property
    def _left_out(self) -> FittedRows:
        """The rows, each with its linear predictor in the fit that leaves it out."""
        working_residuals = self.residuals * np.sqrt(self.unit) / self.root_weights
        room = np.maximum(1 - self.leverage, LEAST_ROOM)
        step = -working_residuals * (1 - room) / room
        return self.rows.moved(step.clip(-_FARTHEST, _FARTHEST))

    @property
    def errors(self) -> Array:
        """The size of each row's deviance residual in the fit that leaves it out."""
        return np.sqrt(self.rows.weights * self.family.deviance(self._left_out) / self.unit)

    @property
    def misses(self) -> Array:
        """Each response less its leave-one-out mean, times the root of the user's weight."""
        return self._misses_of(self._left_out)

    @property
    def misses_in_fit(self) -> Array:
        return self._misses_of(self.rows)

    def _misses_of(self, rows: FittedRows) -> Array:
        return (rows.response - self.family.mean(rows.linear_predictor)) * np.sqrt(rows.weights)

    @property
    def criterion(self) -> float:
        """The leave-one-out deviance, on the scale of a chi-squared statistic."""
        return float(np.sum(self.errors**2)) if fixes_dispersion(self.family) else super().criterion

    @property
    def _gradient(self) -> Array:
        """Half the gradient of the penalty, which at a solution balances that of the deviance."""
        return self.basis @ (self.residuals * np.sqrt(self.unit)).astype(np.float32)

    def extended(self, term: Extension) -> "FamilyFit":
        """Converge again, from zero coefficients for the new term."""
        gradient = self._gradient
        wider = replace(
            self,
            basis=np.concatenate([self.basis, term.rows]),
            leverage=self.leverage + np.einsum("ij,ij->j", term.rows, term.rows),
        )
        return wider._converged(np.append(gradient, -term.overlap @ gradient))

    @np.errstate(over="ignore", invalid="ignore")
    def _converged(self, gradient: Array) -> "FamilyFit":
        """Take steps of Fisher scoring, each halved until it lowers the penalised deviance.

        `gradient` is Pθ, for the present coefficients θ in the coordinates of Q. In those the
        curvature is the identity, so a step needs no solving until the weights have drifted.
        """
        fit, gradient = self._reweighted(gradient)
        for _ in range(_MOST_STEPS):
            weights, residuals = working_rows(fit.family, fit.rows)
            step = (
                fit.basis @ (weights * residuals / fit.root_weights).astype(np.float32) - gradient
            )
            if step @ step < _SETTLED * self.unit:
                break
            fit, gradient = fit._stepped(step.astype(np.float32), gradient)
            fit, gradient = fit._reweighted(gradient)
        weights, residuals = working_rows(fit.family, fit.rows)
        pearson = residuals * weights / fit.root_weights / np.sqrt(self.unit)
        return replace(fit, residuals=pearson, squares=float(pearson @ pearson))

    def _stepped(self, step: Array, gradient: Array) -> tuple["FamilyFit", Array]:
        """Take a step s, or a share of it. It raises the penalty by s·(2Pθ + Ps)."""
        weighted_change = step @ self.basis
        pull = step - self.basis @ weighted_change  # Ps
        deviance = self.rows.weights @ self.family.deviance(self.rows)
        for share in 0.5 ** np.arange(_MOST_HALVINGS):
            moved = self.rows.moved(share * weighted_change / self.root_weights)
            rise = share * step @ (2 * gradient + share * pull)
            if moved.weights @ self.family.deviance(moved) + rise <= deviance:
                return replace(self, rows=moved), gradient + share * pull
        return self, gradient

    def _reweighted(self, gradient: Array) -> tuple["FamilyFit", Array]:
        """Return the fit with a Q for its present weights, and the gradient in those coordinates.

        Both stay as they are if the weights have hardly changed, as under the gamma they never do.
        """
        root_weights = np.sqrt(working_rows(self.family, self.rows)[0]).astype(np.float32)
        ratios = root_weights / self.root_weights
        if not self.leverage @ np.log(ratios) ** 2 > _DRIFT**2 * self.leverage.sum():
            return self, gradient
        weighted = self.basis * ratios
        curvature = (crossed(weighted, weighted) - crossed(self.basis, self.basis)).astype(float)
        lower = _cholesky(curvature + np.eye(len(curvature)) * (1 + _JITTER))
        inverse = linalg.solve_triangular(lower, np.eye(len(lower)), lower=True)
        basis = combined(inverse.astype(np.float32), weighted)
        # What Q lacks of the leverage is that of the absorbed levels, which is held.
        change = np.einsum("ij,ij->j", basis, basis) - np.einsum("ij,ij->j", self.basis, self.basis)
        fit = replace(self, basis=basis, leverage=self.leverage + change, root_weights=root_weights)
        return fit, inverse @ gradient


def _cholesky(matrix: Array) -> Array:
    """Return the lower factor of a matrix that rounding may have left short of definite."""
    try:
        return np.linalg.cholesky(matrix)
    except np.linalg.LinAlgError:
        values = np.linalg.eigvalsh(matrix)
        return np.linalg.cholesky(matrix + (_JITTER * values[-1] - values[0]) * np.eye(len(matrix)))
