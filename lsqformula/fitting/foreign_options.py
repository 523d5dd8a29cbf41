"""Options that R, statsmodels and scikit-learn take, and what to write here instead."""

from collections.abc import Collection

from lsqformula.errors import nearest

# Each row has the names used elsewhere, the option here that the advice needs, and the advice.
_ADVICE = (
    ("subset", None, "Filter the rows first, as in df.query('age > 18')."),
    ("na.action na_action", "missing", "Write missing='drop', 'raise' or 'impute'."),
    ("offset", None, "Add offset(x) to the formula."),
    ("exposure", None, "Add offset(log(exposure)) to the formula."),
    ("fit_intercept intercept", None, "For no intercept, write 'y ~ 0 + x'."),
    ("contrasts", None, "Set contrasts in the formula, as in C(g, contr.sum)."),
    ("fixef absorb", None, "Put absorbed effects after a bar, as in 'y ~ x | firm + year'."),
    (
        "random re_formula vc_formula",
        None,
        "Put random effects in the formula, as in 'y ~ x + (1 | g)' or 'y ~ x + (x | g)'.",
    ),
    (
        "groups",
        "cluster",
        "For random intercepts add (1 | g) to the formula, for clustered errors write "
        "cluster='g', and for a fit to each group call fit_by.",
    ),
    (
        "strata fpc",
        "sampling_weights",
        "Survey strata and finite population corrections are not supported. "
        "sampling_weights= and cluster= give the rest of a survey's design.",
    ),
    ("ids clusters cluster_var", "cluster", "Write cluster='g'."),
    (
        "vcov se_type cov_kwds robust",
        "cov_type",
        "Write cov_type='HC3', cluster='g', or cov_type='HAC' with maxlags=.",
    ),
    (
        "sample_weight var_weights",
        "weights",
        "Write weights= for precisions, freq_weights= for counts of rows, or sampling_weights= "
        "for a survey.",
    ),
    (
        "alpha lambda lambda_ l1_ratio L1_wt penalty C",
        "lasso",
        "For a penalty write lasso=, ridge= or both, each a number or 'cv'. They are added to the "
        "sum of squares, not to its mean, so a value from elsewhere may need rescaling.",
    ),
    ("penalty.factor penalty_factor", "unpenalised", "Name the free terms in unpenalised=."),
    ("tau q", "loss", "Write loss=lsq.quantile(0.9)."),
    ("order seasonal_order", "errors", "Write errors=lsq.arima(p, d, q)."),
    ("correlation", "errors", "For errors that follow time, write errors=lsq.arima(p, d, q)."),
)


def advice_for(name: str, allowed: Collection[str]) -> str:
    """Return what to write in place of an unknown option, in a call that takes those `allowed`."""
    for names, needed, advice in _ADVICE:
        if name in names.split() and (needed is None or needed in allowed):
            return advice
    return nearest(name, allowed)
