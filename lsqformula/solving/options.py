"""The options of a fit, checked alone and in combination."""

import numbers
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from lsqformula.errors import OptionError, nearest, whole_number
from lsqformula.formula.design import Design, Storage

COV_TYPES = ("nonrobust", "HC0", "HC1", "HC2", "HC3", "HAC", "cluster")
LOSSES = ("squared", "absolute", "max", "huber")


@dataclass(frozen=True)
class SupportVectors:
    epsilon: float
    C: float

    def __str__(self) -> str:
        return f"svr(epsilon={self.epsilon:g}, C={self.C:g})"


def non_negative(value: Any, what: str, hint: str = "") -> float:
    real = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not (real and 0 <= float(value) < float("inf")):
        raise OptionError(f"{what} must be a finite number of at least 0, not {value!r}.{hint}")
    return float(value)


def choice(value: Any, what: str, allowed: Iterable[str]) -> str:
    names = {name.lower(): name for name in allowed}
    if not isinstance(value, str) or value.lower() not in names:
        raise OptionError(f"{what}={value!r} is not known. {nearest(str(value), names.values())}")
    return names[value.lower()]


@dataclass(frozen=True)
class Options:
    """Columns are held by name. Values given for each row are first attached to the data."""

    weights: str | None = None
    cov_type: str = "nonrobust"
    cluster: tuple[str, ...] = ()
    maxlags: int | None = None
    ridge: float = 0.0
    constraints: tuple[str, ...] = ()
    loss: str | SupportVectors = "squared"
    time: str | None = None
    panel: str | None = None
    missing: str = "drop"
    # Coefficients that a fit may lack, yet constraints may name, each with its term.
    related: tuple[tuple[str, str], ...] = ()

    @classmethod
    def checked(
        cls,
        *,
        cov_type: Any = None,
        cluster: tuple[str, ...] = (),
        maxlags: Any = None,
        ridge: Any = None,
        constraints: Any = None,
        loss: Any = None,
        missing: Any = "drop",
        **columns: Any,
    ) -> "Options":
        default = "cluster" if cluster else "nonrobust"
        kind = choice(default if cov_type is None else cov_type, "cov_type", COV_TYPES)
        if (kind == "cluster") != bool(cluster):
            raise OptionError(
                "cov_type='cluster' and cluster= go together. Give cluster= alone, or another "
                "cov_type alone."
            )
        if (kind == "HAC") != (maxlags is not None):
            raise OptionError("cov_type='HAC' and maxlags= go together. Give both or neither.")
        if len(cluster) > 2:
            raise OptionError("cluster= takes one or two columns.")
        if not isinstance(constraints, list | tuple):
            constraints = [] if constraints is None else [constraints]
        if not isinstance(loss, SupportVectors):
            loss = choice(loss or "squared", "loss", LOSSES)
        several = " To try several, use tune."
        options = cls(
            cov_type=kind,
            cluster=cluster,
            maxlags=None if maxlags is None else whole_number(maxlags, "maxlags", 0),
            ridge=0.0 if ridge is None else non_negative(ridge, "ridge", several),
            constraints=tuple(constraints),
            loss=loss,
            missing=choice(missing, "missing", ("drop", "raise")),
            **columns,
        )
        options.check_method()
        return options

    def among(self, designs: Iterable[Design]) -> "Options":
        """The options for one of several fits, which have these designs between them."""
        if not self.constraints:
            return self
        pairs = (pair for design in designs for pair in zip(design.names, design.terms))
        return replace(self, related=tuple(dict.fromkeys((*self.related, *pairs))))

    def check_method(self) -> None:
        if self.loss != "squared" and (self.ridge or self.constraints):
            other = "ridge=" if self.ridge else "constraints="
            raise OptionError(f"loss={self.loss} does not combine with {other}. Drop one of them.")
        if self.loss == "max" and self.weights:
            raise OptionError("loss='max' does not combine with weights=. Drop one of them.")
        if self.method and self.cov_type != "nonrobust":
            asked = "cluster=" if self.cluster else f"cov_type={self.cov_type!r}"
            raise OptionError(
                f"{asked} has no valid formula under {self.method}. Drop one of them."
            )

    @property
    def method(self) -> str | None:
        """How the fit departs from least squares, if it does."""
        parts = [f"ridge={self.ridge:g}"] if self.ridge else []
        parts += ["constraints"] if self.constraints else []
        parts += [f"loss={self.loss}"] if self.loss != "squared" else []
        return " and ".join(parts) or None

    @property
    def storage(self) -> Storage:
        return "sparse" if self.method else "eliminated"

    @property
    def columns(self) -> list[str]:
        names = self.weights, *self.cluster, self.time, self.panel
        return [name for name in names if name is not None]
