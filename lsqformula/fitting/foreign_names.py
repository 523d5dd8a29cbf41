"""Calls and results that R, statsmodels and scikit-learn have, and what to write here instead.

Each table has rows of the names used elsewhere, and the advice. `foreign_options` does the same for
the options of a call.
"""

import inspect
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, ClassVar

from lsqformula.errors import MISSPELT, nearest
from lsqformula.fitting.foreign_options import with_advice

Advice = tuple[tuple[str, str], ...]

# These are looked for on the package and on `df.lsq`.
CALLS: Advice = (
    ("lm ols OLS lm_robust LinearRegression regress", "Write df.lsq.fit('y ~ x')."),
    ("wls WLS", "Write df.lsq.fit('y ~ x', weights='w')."),
    ("glm GLM", "Write df.lsq.fit('y ~ x', family='binomial'), or another family."),
    ("logit Logit LogisticRegression", "Write df.lsq.fit('y ~ x', family='binomial')."),
    ("probit Probit", "Write df.lsq.fit('y ~ x', family='binomial', link='probit')."),
    ("poisson Poisson", "Write df.lsq.fit('y ~ x', family='poisson')."),
    (
        "glm_nb negativebinomial NegativeBinomial",
        "Write df.lsq.fit('y ~ x', family='negative_binomial').",
    ),
    ("families binomial gaussian Gamma", "Name the family in text, as in family='binomial'."),
    ("lmer lme mixedlm MixedLM", "Write df.lsq.fit('y ~ x + (1 | g)')."),
    ("glmer glmmTMB", "Write df.lsq.fit('y ~ x + (1 | g)', family='binomial')."),
    ("gam bam GLMGam", "Write df.lsq.fit('y ~ s(x)')."),
    ("feols felm plm PanelOLS", "Write df.lsq.fit('y ~ x | firm + year')."),
    ("fepois feglm", "Write df.lsq.fit('y ~ x | firm + year', family='poisson')."),
    ("ivreg iv_robust IV2SLS", "Write df.lsq.fit('y ~ x | d ~ z'), where z is the instrument."),
    ("rlm RLM", "Write df.lsq.fit('y ~ x', loss='huber')."),
    ("rq quantreg QuantReg", "Write df.lsq.fit('y ~ x', loss=lsq.quantile(0.5))."),
    (
        "glmnet cv_glmnet lasso ridge Lasso Ridge LassoCV RidgeCV ElasticNet",
        "Write df.lsq.fit('y ~ x', lasso='cv'), with lasso=, ridge= or both.",
    ),
    ("nls curve_fit", "Write df.lsq.fit('y ~ a * exp(b * x)', start={'a': 1, 'b': 0})."),
    ("svyglm", "Write df.lsq.fit('y ~ x', sampling_weights='w', cluster='psu')."),
    (
        "gls glsar GLSAR Arima ARIMA SARIMAX",
        "For errors that follow time, write df.lsq.fit('y ~ x', errors=lsq.arima(1, 0, 0)).",
    ),
    ("auto_arima ets", "For a model that is chosen for you, write df.lsq.forecaster('y', 12)."),
    ("AutoReg ar", "Write df.lsq.ar('y', 3)."),
    ("RollingOLS rolling", "Write df.lsq.rolling('y ~ x', 60)."),
    ("lmList", "Write df.lsq.fit_by('g', 'y ~ x')."),
    ("step stepAIC", "Write df.lsq.select('y ~ a + b + c'), which chooses by test error."),
    ("model_matrix dmatrix dmatrices design", "Write y, X = df.lsq.design('y ~ x')."),
    ("add_constant", "A formula has an intercept already, unless it starts with 0 +."),
    ("cross_val_score cross_validate", "Write df.lsq.fit('y ~ x', cv=5).cv."),
    ("etable stargazer modelsummary summary_col", "Write lsq.side_by_side([first, second])."),
    ("anova anova_lm aov Anova", "Fit first, then call fit.anova() or small.anova(large)."),
    ("predict", "Fit first, then call fit.predict(new)."),
    ("summary", "Fit first, then call fit.summary()."),
    ("coef", "Fit first, then read fit.theta."),
    ("emmeans", "Fit first, then call fit.means('g')."),
    ("FormulaRegressor FormulaClassifier", "Import it from lsqformula.sklearn."),
    (
        "mnlogit MNLogit multinom polr OrderedModel",
        "Responses with more than two categories are not supported.",
    ),
    ("coxph phreg PHReg survreg", "Survival models are not supported."),
    (
        "gee GEE geeglm",
        "Working correlations are not supported. For independence, fit with family= and cluster=.",
    ),
)
_ALREADY_FITTED = "fit", "The model is already fitted: drop .fit(), and give its options earlier."
OF_FITS: Advice = (
    _ALREADY_FITTED,
    ("coef coefs coef_ coefficients intercept_ fe_params", "Read fit.theta."),
    ("se std_errors", "Read fit.bse."),
    ("residuals", "Read fit.resid."),
    ("fitted fitted_values", "Read fit.fittedvalues."),
    ("r2 r_squared score", "Read fit.rsquared, or fit with cv=5 and read fit.cv."),
    ("summary2 glance", "Call fit.summary()."),
)
OF_ONE_FIT: Advice = (
    *OF_FITS,
    ("confint", "Call fit.conf_int()."),
    ("vcov", "Call fit.cov_params()."),
    ("tidy", "Call fit.table()."),
    ("scale mse_resid", "Read fit.sigma ** 2, or under a family fit.dispersion."),
    ("logLik loglik", "Read fit.llf."),
    ("AIC BIC", "Read fit.aic or fit.bic."),
    ("get_prediction", "Call fit.predict(new, interval='prediction')."),
    ("predict_proba", "Call fit.predict(new), which under family='binomial' is a probability."),
    ("get_forecast", "Call fit.forecast(12)."),
    ("f_test t_test wald_test", "Call fit.test('a = b'), or fit.estimate('a - b')."),
    ("compare_f_test compare_lr_test", "Call small.anova(large)."),
    ("get_margeff margins", "Call fit.slopes('x')."),
    ("emmeans", "Call fit.means('g')."),
    ("get_influence hatvalues cooks_distance rstandard rstudent", "Call fit.influence()."),
    ("get_robustcov_results", "Fit again with cov_type='HC3' or cluster='g'."),
    ("fit_regularized", "Fit again with lasso= or ridge=."),
    ("random_effects ranef fixef", "Read fit.effects."),
    ("cov_re VarCorr", "Read fit.variance_components."),
    ("model exog endog", "For the matrices, write y, X = df.lsq.design(formula)."),
)
OF_COMPARISON: Advice = (
    _ALREADY_FITTED,
    ("best_estimator_ predict theta params coef_", "The chosen fit is comparison.best."),
    ("best_params_", "Read comparison.choice."),
    ("cv_results_ best_score_", "Read comparison.table."),
)
OF_FORECASTER: Advice = (_ALREADY_FITTED, ("predict get_forecast", "Call forecaster.forecast()."))
OF_SUMMARY: Advice = (
    ("tables coefficients", "For the coefficients as a frame, call fit.table()."),
    ("as_text", "Write str(summary)."),
    ("as_html", "Call summary.to_html()."),
    ("as_latex", "Call summary.to_latex()."),
    ("as_csv", "Write fit.table().to_csv()."),
)


def no_attribute_error(
    owner: str, name: str, table: Advice, known: Iterable[str]
) -> AttributeError:
    """Return the error for a name that `owner` lacks, with advice or else the nearest it has."""
    advice = next((advice for names, advice in table if name in names.split()), None)
    public = (word for word in known if word[0].islower())
    advice = advice or nearest(name, public, likeness=MISSPELT)
    # With a name of its own, Python would add a look-alike word to the advice.
    return AttributeError(f"{owner} has no attribute {name!r}. {advice}", name="")


class Advised:
    """The base of the public classes, which answer another package's spelling with ours.

    A subclass gives its table as `advice=`, and each of its public methods gets `with_advice`.
    """

    _advice: ClassVar[Advice] = ()

    def __init_subclass__(cls, advice: Advice = ()) -> None:
        cls._advice = advice or cls._advice
        for name, method in list(vars(cls).items()):
            if inspect.isfunction(method) and (name == "__call__" or not name.startswith("_")):
                setattr(cls, name, with_advice(method))

    if not TYPE_CHECKING:  # so that a type checker still finds a misspelt name

        def __getattr__(self, name: str) -> Any:
            kind = type(self)
            if name.startswith("_") or hasattr(kind, name):  # a probe, or a property that failed
                return object.__getattribute__(self, name)  # which raises Python's own error
            owner = "df.lsq" if self._advice is CALLS else kind.__name__
            raise no_attribute_error(owner, name, self._advice, dir(self))
