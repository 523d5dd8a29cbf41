"""What `auto` built, and the sentences of the summary that say how."""

from typing import NamedTuple

from lsqformula.errors import listing, warn
from lsqformula.fitting.options import Options
from lsqformula.linalg.precise import Array

# A column that leaves less than this share of the variance is the response, in other units.
_COPY = 1e-4


class Built(NamedTuple):
    """A formula, with the options to fit it under."""

    text: str
    options: Options
    floored: bool  # whether least squares' predictions are to be raised to zero
    capped: bool  # whether predictions under the log link are to have a ceiling
    left_out: dict[str, str]  # the reason, by column
    giveaways: dict[str, float]  # the share of the variance that each such column leaves
    clipped: list[str]  # the columns whose infinite values count as the nearest finite one
    tested: tuple[Array, Array, Array] | None  # the search's leave-one-out predictions, y and w


def of(built: Built, ceiling: float | None, scaled: bool) -> tuple[str, ...]:
    """Return the summary's sentences: how to fit the formula again, and what was left out."""
    options = built.options
    given = {
        "missing": "impute",
        "family": options.keywords.get("family"),
        "link": options.keywords.get("link"),
        "weights": not scaled and options.weights,
        "freq_weights": options.freq_weights,
        "time": options.time,
        "panel": list(options.panel),
        "step": options.step,
    }
    shown = ", ".join(f"{name}={value!r}" for name, value in given.items() if value)
    notes = [f"auto built this formula. To fit it again, pass {shown}."]
    if built.floored:
        notes.append("The response was never negative, so a prediction below 0 is raised to 0.")
    if ceiling is not None:
        notes.append(f"Effects multiply, so a prediction above {ceiling:g} is lowered to that.")
    if scaled:
        notes.append(
            "The series differ in scale, so each has the weight 1 / scale², where its scale is its "
            "mean absolute change over that of the median series. To fit again, pass those too."
        )
    notes += [_giveaway(name, share) for name, share in built.giveaways.items()]
    for reason in dict.fromkeys(built.left_out.values()):
        names = [name for name, why in built.left_out.items() if why == reason]
        notes.append(f"Left out, {reason}: {listing(names, 40)}.")
    return tuple(notes)


def warn_of_columns(built: Built) -> None:
    """Warn of each column that has infinite values, or is as good as a copy of the response."""
    for name in built.clipped:
        warn(
            f"Column {name!r} has infinite values, which auto takes as the nearest finite one. If "
            "they stand for missing values, write .replace([np.inf, -np.inf], np.nan)."
        )
    for name, share in built.giveaways.items():
        if share < _COPY:
            warn(_giveaway(name, share))


def _giveaway(name: str, share: float) -> str:
    return (
        f"{name!r} alone gives the response away: it explains {min(1 - share, 0.9999):.2%} of the "
        "variance or more. If it is not known before the response is, that is a leak: drop it."
    )
