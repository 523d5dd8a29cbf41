"""Functions that formulas have in R and its packages but not here, and what to write instead."""

# Each row has the names used elsewhere, and the advice.
_FUNCTIONS = (
    ("paste paste0", "Write interaction(a, b) for the combinations of categories."),
    ("cbind", "Write (a + b) for several columns, or poly(a, b, degree=2)."),
    ("grepl", "Write x.str.contains(pattern)."),
    ("startsWith", "Write x.str.startswith(prefix)."),
    ("findInterval", "Write cut(x, breaks, labels=FALSE, right=FALSE)."),
    ("IQR", "Write (quantile(x, 0.75) - quantile(x, 0.25))."),
    (
        "Error",
        "Write (1 | block) for each stratum, as in (1 | block/plot).",
    ),
    ("l L", "Write lag(x, 1)."),
    ("d", "Write diff(x, 1)."),
    ("addNA", "Write x.fillna('none'), or pass missing='impute'."),
    ("case_when if_else", "Write ifelse(test, yes, no), nested if need be."),
    ("year month wday hour", "Write day.dt.year, day.dt.month, day.dt.weekday or day.dt.hour."),
    ("te t2", "Write s(x, z) for a surface."),
    ("ti", "Write s(x) + s(z) + s(x, z), in which the surface is the interaction alone."),
    ("lo pspline", "Write s(x) for a smooth curve."),
    ("rcs", "Write ns(x, df=4) for a natural spline with five knots."),
    ("cluster", "Pass cluster='g' to the fit."),
    ("strata", "Strata are not supported. For an intercept in each, write y ~ x | g."),
    ("Surv", "Survival models are not supported."),
    ("sw sw0 csw csw0", "Fit each formula, and pass the fits to lsq.side_by_side."),
)
# By a built-in function, and an option that its namesake takes elsewhere.
_OPTIONS = {
    ("s", "bs"): "Drop bs=. For 'cc' give period=, for 're' write (1 | g), and for 'ts' ss(x).",
    ("s", "df"): "The fit chooses the smoothness. For a fixed one, write ns(x, df=4).",
    ("s", "fx"): "For a curve with no penalty, write ns(x, df=4).",
}


def instead_of_function(name: str) -> str | None:
    """Return what to write in place of another package's function, or None if it is unknown."""
    return next((advice for names, advice in _FUNCTIONS if name in names.split()), None)


def instead_of_arguments(function: str, options: list[str]) -> str:
    """Return advice, or "", for a built-in function that was given the wrong arguments."""
    if function.endswith(("max", "min")):
        return "To compare two values, use np.maximum or np.minimum."
    return " ".join(_OPTIONS[function, name] for name in options if (function, name) in _OPTIONS)
