"""Options and results that R, statsmodels and scikit-learn have, and what to write here instead."""

import inspect
from collections.abc import Callable, Collection, Iterable
from functools import wraps
from typing import ParamSpec, TypeVar

from lsqformula.errors import MISSPELT, nearest

P = ParamSpec("P")
T = TypeVar("T")

# Each row has the names used elsewhere, the option here that the advice needs, and the advice.
_ADVICE = (
    ("subset", None, "Filter the rows first, as in df.query('age > 18')."),
    ("na.action na_action", "missing", "Write missing='drop', 'raise' or 'impute'."),
    ("offset", None, "Add offset(x) to the formula."),
    ("exposure", None, "Add offset(log(exposure)) to the formula."),
    ("fit_intercept intercept", None, "For no intercept, write 'y ~ 0 + x'."),
    ("contrasts", None, "Set contrasts in the formula, as in C(g, contr.sum)."),
    (
        "fixef absorb entity_effects time_effects",
        None,
        "Put absorbed effects after a bar, as in 'y ~ x | firm + year'.",
    ),
    (
        "random re_formula vc_formula",
        None,
        "Put random effects in the formula, as in 'y ~ x + (1 | g)' or 'y ~ x + (x | g)'.",
    ),
    (
        "groups group",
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
    ("id ids clusters cluster_var", "cluster", "Write cluster='g'."),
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
    ("M psi", "loss", "Write loss='huber'."),
    ("order seasonal_order", "errors", "Write errors=lsq.arima(p, d, q)."),
    ("correlation", "errors", "For errors that follow time, write errors=lsq.arima(p, d, q)."),
    (
        "method REML reml",
        "family",
        "The formula and family= decide the method. Variances are by REML, and llf, aic and "
        "anova by maximum likelihood.",
    ),
    ("use_t", "cov_type", "Leave it out: least squares always has t tests."),
    ("control maxiter maxit max_iter tol", "family", "Leave it out: fits run to convergence."),
    ("n_jobs nthreads", None, "Set the environment variable LSQFORMULA_THREADS."),
    ("nfolds foldid seed random_state", "cluster", "Write cv=lsq.kfold(10, seed=1) or cv='fold'."),
    ("index panel.id panel_id", "panel", "Write panel='firm', time='year'."),
    ("instruments", "cluster", "Put instruments in the formula, as in 'y ~ x | d ~ z'."),
    ("by split", "cluster", "For a fit to each group, call fit_by."),
    ("lower upper bounds positive", "constraints", "Write constraints='x >= 0'."),
    ("p0", "start", "Write start={'a': 1, 'b': 0}, with the names in the formula."),
    ("start_params", "start", "Leave it out: only a nonlinear curve needs start=."),
    # These are for other calls than a fit.
    ("newdata exog", "data", "Pass the rows first, as in fit.predict(new)."),
    ("type which linear", "scale", "Write scale='response' or 'link'. For terms, call explain."),
    ("se_fit se.fit", "std_err", "Write std_err=True."),
    ("level", "alpha", "Write alpha=0.1 for 90% intervals."),
    ("type", "typ", "Write typ=3."),
    ("test", "typ", "Leave it out: the model decides the test."),
    ("groups", "group", "Write group='g'."),
    ("n_splits v", "repeats", "Write the number of folds first, as in lsq.kfold(10)."),
    ("random_state", "seed", "Write seed=."),
    ("strata stratify", "repeats", "Folds are stratified under family='binomial', and only then."),
)
# The names of results elsewhere, and what to read on a `Fit`.
_RESULTS = (
    ("fit", "The model is already fitted: drop .fit(), and give its options to lsq.fit."),
    ("coef coef_ coefficients intercept_ fe_params", "Read fit.theta."),
    ("residuals", "Read fit.resid."),
    ("fitted", "Read fit.fittedvalues."),
    ("confint", "Call fit.conf_int()."),
    ("vcov", "Call fit.cov_params()."),
    ("tidy", "Call fit.table()."),
    ("scale mse_resid", "Read fit.sigma ** 2, or under a family fit.dispersion."),
    ("get_prediction", "Call fit.predict(new, interval='prediction')."),
    ("f_test t_test wald_test", "Call fit.test('a = b'), or fit.estimate('a - b')."),
    ("get_margeff", "Call fit.slopes('x')."),
    ("get_influence", "Call fit.influence()."),
    ("get_robustcov_results", "Fit again with cov_type='HC3' or cluster='g'."),
    ("random_effects ranef fixef", "Read fit.effects."),
    ("cov_re", "Read fit.variance_components."),
)


def refuse_unknown(given: Iterable[str], allowed: Collection[str]) -> None:
    """Raise a TypeError that says what to write, if a call got an option that is not `allowed`."""
    for name in given:
        if name not in allowed:
            raise TypeError(f"Unexpected keyword argument {name!r}. {advice_for(name, allowed)}")


def advice_for(name: str, allowed: Collection[str]) -> str:
    """Return what to write in place of an unknown option, in a call that takes those `allowed`."""
    for names, needed, advice in _ADVICE:
        if name in names.split() and (needed is None or needed in allowed):
            return advice
    return nearest(name, allowed, likeness=MISSPELT)


def with_advice(call: Callable[P, T]) -> Callable[P, T]:
    """Decorate a public call, so that an unknown option gets advice and not Python's bare error."""
    allowed = [
        name for name in inspect.signature(call).parameters if name not in ("self", "others")
    ]

    @wraps(call)
    def checked(*args: P.args, **options: P.kwargs) -> T:
        refuse_unknown(options, allowed)
        return call(*args, **options)

    return checked


def advice_for_result(name: str) -> str | None:
    """Return what to read in place of another package's result, or None if it is unknown."""
    return next((advice for names, advice in _RESULTS if name in names.split()), None)
