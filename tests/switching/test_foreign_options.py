"""Another package's option is answered with what to write here."""

import pytest

import lsqformula as lsq


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("strata", "not supported"),
        ("groups", r"\(1 \| g\)"),
        ("subset", "Filter the rows"),
        ("na.action", "missing='drop'"),
        ("alpha", "lasso=, ridge="),
        ("vcov", "cov_type="),
        ("sample_weight", "freq_weights="),
        ("random", "in the formula"),
        ("wieghts", "Did you mean 'weights'"),
    ],
)
def test_the_error_says_what_to_write(name, advice):
    with pytest.raises(TypeError, match=advice):
        lsq.fit("price ~ area", lsq.datasets.load("house_sales"), **{name: 1})


@pytest.mark.parametrize(
    ("formula", "advice"),
    [
        ("price ~ area + strata(zip)", r"y ~ x \| g"),
        ("price ~ area + cluster(zip)", "cluster='g'"),
        ("Surv(price, condo) ~ area", "not supported"),
        ("price ~ te(area, beds)", r"s\(x, z\)"),
        ("price ~ rcs(area, 5)", r"ns\(x"),
        ("price ~ s(zip, bs='re')", r"\(1 \| g\)"),
        ("price ~ stratum(zip)", "It is not built in"),
        ("price ~ beds + area | baths + area", r"ivreg, write y ~ area \| d ~ z"),
    ],
)
def test_a_formula_from_r_gets_advice_and_no_look_alike(formula, advice, houses):
    with pytest.raises(lsq.FormulaError, match=advice):
        houses.lsq.fit(formula)


@pytest.mark.parametrize(
    ("call", "error", "advice"),
    [
        (lambda fit, df: fit.coef, AttributeError, "fit.theta"),
        (lambda fit, df: fit.fit(), AttributeError, "already fitted"),
        (lambda fit, df: fit.nonsense, AttributeError, "no attribute 'nonsense'"),
        (lambda fit, df: fit.predict(newdata=df), TypeError, "rows first"),
        (lambda fit, df: fit.predict(df, type="link"), TypeError, "scale="),
        (lambda fit, df: fit.anova(type=3), TypeError, "typ=3"),
        (lambda fit, df: fit.conf_int(level=0.9), TypeError, "alpha="),
        (lambda fit, df: lsq.kfold(5, groups="zip"), TypeError, "group="),
        (lambda fit, df: df.lsq.fit(fit.formula, instruments="z"), TypeError, "d ~ z"),
        (lambda fit, df: lsq.fit(df, fit.formula), lsq.DataError, "A formula comes first"),
    ],
)
def test_a_call_from_elsewhere_gets_advice(call, error, advice, houses):
    with pytest.raises(error, match=advice):
        call(houses.lsq.fit("price ~ area"), houses)


def test_a_fractional_column_can_still_be_absorbed_on_purpose(houses):
    with pytest.warns(lsq.LsqWarning, match="area"):
        fit = houses.lsq.fit("price ~ beds + area | C(area)")
    assert fit.theta["beds"] == pytest.approx(houses.lsq.fit("price ~ beds | area").theta["beds"])
