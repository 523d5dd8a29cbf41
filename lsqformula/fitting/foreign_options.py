"""Options that R, statsmodels and scikit-learn have, and what to write here instead."""

import inspect
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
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
        "vcov se se_type cov_kwds robust",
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
    ("nAGQ", "family", "Leave it out: random effects under a family use Laplace's approximation."),
    ("hasconst", "family", "Leave it out: the formula says whether there is an intercept."),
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
    ("se se_fit se.fit", "std_err", "Write std_err=True."),
    ("level", "alpha", "Write alpha=0.1 for 90% intervals."),
    ("type", "typ", "Write typ=3."),
    ("h n_ahead n.ahead horizon periods", "steps", "Write the steps first, as in forecast(12)."),
    ("h", "horizon", "Write horizon=."),
    ("exog xreg newxreg newdata", "future", "Give the drivers' future values as future=."),
    ("order seasonal_order", "d", "Write errors=lsq.arima(p, d, q, seasonal=(P, D, Q, period))."),
    ("tau", "q", "Write lsq.quantile(0.9)."),
    ("specs variables", "of", "Name the column first, as in fit.means('g') or fit.slopes('x')."),
    ("test_size", "test", "Write lsq.holdout(0.2)."),
    ("test", "typ", "Leave it out: the model decides the test."),
    ("groups", "group", "Write group='g'."),
    ("n_splits v", "repeats", "Write the number of folds first, as in lsq.kfold(10)."),
    ("random_state", "seed", "Write seed=."),
    ("strata stratify", "repeats", "Folds are stratified under family='binomial', and only then."),
)


def refuse_unknown(given: Iterable[str], allowed: Collection[str]) -> None:
    """Raise a TypeError that says what to write, if a call got an option that is not `allowed`."""
    for name in given:
        if name not in allowed:
            raise TypeError(_unexpected(name, allowed))


def _unexpected(name: str, allowed: Collection[str]) -> str:
    """Say what to write in place of an unknown option, in a call that takes those `allowed`."""
    known = (
        advice
        for names, needed, advice in _ADVICE
        if name in names.split() and (needed is None or needed in allowed)
    )
    advice = next(known, None) or nearest(name, allowed, likeness=MISSPELT)
    return f"Unexpected keyword argument {name!r}. {advice}"


def with_advice(call: Callable[P, T]) -> Callable[P, T]:
    """Decorate a public call, so that arguments that do not fit get advice, not Python's error."""

    @wraps(call)
    def checked(*args: P.args, **options: P.kwargs) -> T:
        try:
            return call(*args, **options)
        except TypeError:
            advice = _advice_for_call(call, args, options)
            if advice is None:  # the arguments fit, so the error arose within
                raise
        raise TypeError(advice)

    return checked


def _advice_for_call(
    call: Callable[..., object], args: Sequence[object], options: Mapping[str, object]
) -> str | None:
    """Return what to write if some arguments do not suit a call, or None if they do."""
    signature = inspect.signature(call)
    parameters = [p for p in signature.parameters.values() if p.name != "self"]
    positional = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
    named = [p.name for p in parameters if p.kind is p.KEYWORD_ONLY]
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)  # which it checks by itself
    usage = f"{call.__name__}({', '.join(positional)})"
    is_on_frame = call.__qualname__.startswith("Accessor.")
    if is_on_frame and ("data" in options or len(args) > 1 + len(positional)):
        return f"The frame before .lsq is the data. Write df.lsq.{usage}, and name any option."
    try:
        signature.bind(*args, **options)
    except TypeError as error:
        unknown = [name for name in options if name not in (*positional, *named)]
        if unknown and not takes_any:
            return _unexpected(unknown[0], [*positional, *named])
        rest = ", and name any option" if named or takes_any else ""
        return f"{str(error).capitalize()}. Write {usage}{rest}."
    return None
