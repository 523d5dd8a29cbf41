"""`side_by_side`, which sets several fits in one table."""

from collections.abc import Iterable, Mapping

from lsqformula.api.fit import Fit
from lsqformula.errors import OptionError
from lsqformula.fitting.foreign_options import with_advice
from lsqformula.report import side_by_side as tables
from lsqformula.report.document import Summary


@with_advice
def side_by_side(
    fits: Iterable[Fit] | Mapping[str, Fit],
    *,
    keep: str | Iterable[str] | None = None,
    drop: str | Iterable[str] | None = None,
    labels: Mapping[str, str] | None = None,
    digits: int | None = None,
    stars: bool | Iterable[float] = True,
    exp: bool = False,
    stats: Iterable[str] | None = None,
    caption: str | None = None,
    label: str | None = None,
) -> Summary:
    """Build a journal's table of several fits, with their test RMS where they have one.

    Parameters
    ----------
    fits : list of Fit, or dict from column heading to Fit
    keep, drop : str or list of str, optional
        Names of coefficients or terms, or regular expressions. `keep` also sets the order.
    labels : dict, optional
        What to call coefficients, effects, statistics and responses.
    digits : int, optional
        Decimal places. By default coefficients have five significant digits.
    stars : bool or list of float
        The p-values that earn a star; by default 0.05, 0.01 and 0.001.
    exp : bool
        Show exp(θ), such as odds ratios, as `Fit.table` does.
    stats : list of str, optional
        The rows at the foot, such as "nobs", "rsquared_adj" and "aic".
    caption, label : str, optional
        The title, and LaTeX's label. With either, `to_latex` gives a floating table.

    Examples
    --------
    >>> table = lsq.side_by_side({"small": houses.lsq.fit("price ~ area", cv=5), "large": fit})
    >>> "Test RMS" in table.to_latex()
    True
    """
    if not isinstance(fits, Mapping):
        listed = fits if isinstance(fits, Iterable) else [fits]
        fits = {f"({i})": fit for i, fit in enumerate(listed, 1)}
    if not fits or not all(isinstance(fit, Fit) for fit in fits.values()):
        raise OptionError("side_by_side takes a list of fits, or a dict from names to fits.")
    models = {str(name): fit._model for name, fit in fits.items()}
    return tables.table(
        models,
        keep=keep,
        drop=drop,
        labels=labels,
        digits=digits,
        stars=stars,
        exp=exp,
        stats=stats,
        caption=caption,
        label=label,
    )
