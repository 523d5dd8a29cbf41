"""average="rows", slopes(at=), and the notes that say what a result holds fixed."""

import pickle

import numpy as np
import pandas as pd
import pytest
from references import close

import lsqformula as lsq
from lsqformula.formula import design


@pytest.mark.parametrize(
    "right",
    [
        "g * h * x + C(many) + I(z + 1e7)",
        "0 + C(g, contr.sum):h + bs(x, df=4):g + z",
        "g * cut(x, 3) + I(g == 'a'):z + h + offset(w)",
    ],
)
def test_means_over_rows_equal_mean_predictions(frame, right):
    fit = frame.lsq.fit(f"y ~ {right}", weights="w")
    table = fit.means("g", by="h", average="rows")
    expected = [fit.predict(frame.assign(h=h, g=g)).mean() for h, g in table.index]
    close(table["estimate"], expected, 1e-8)
    table = fit.means("g", at={"x": [0.2, 0.7]}, average="rows")
    both = pd.concat([frame.assign(x=0.2), frame.assign(x=0.7)])
    close(table["estimate"], [fit.predict(both.assign(g=g)).mean() for g in table.index], 1e-8)


def test_errors_over_rows_are_those_of_the_mean_row(frame):
    fit = frame.lsq.fit("y ~ g * log(z)", cov_type="HC1")
    mean = np.log(frame["z"]).mean()
    expected = fit.estimate(f"-g[T.b] - {mean} * g[T.b]:log(z)")
    close(fit.pairs("g", average="rows", adjust="none")[:1], expected)
    close(fit.means("g", average="rows")[:1], fit.estimate(f"Intercept + {mean} * log(z)"))


def test_every_way_to_hold_a_category_gives_the_same_means(frame, monkeypatch):
    def answers(fit):
        return pd.concat([fit.means("g", average="rows"), fit.pairs("g", average="rows")])

    formula = "y ~ g * x + C(firm)"
    expected = answers(frame.lsq.fit(formula))
    close(answers(frame.lsq.fit("y ~ g * x | firm")), expected, 1e-8)
    close(answers(lsq.fit(formula, lambda: [frame[:100], frame[100:]])), expected, 1e-8)
    monkeypatch.setattr(design, "ABSORBED_LEVELS", 20)
    close(answers(frame.lsq.fit(formula)), expected, 1e-8)


def test_a_computed_category_can_be_set(frame):
    fit = frame.lsq.fit("y ~ x * C(many % 3)")
    plain = frame.assign(many=frame["many"] % 3).lsq.fit("y ~ x * C(many)")
    close(fit.means("many", average="rows"), plain.means("many", average="rows"))


def test_slopes_at_given_values(frame):
    fit = frame.lsq.fit("y ~ x * z * g + I(x**2)")
    table = fit.slopes("x", at={"x": [0, 2], "g": "a"}, by="z", alpha=0.1)
    assert table.index.names == ["x", "g", "z"]
    x, _, z = table.index[-1]
    close(table[-1:], fit.estimate(f"x + {z} * x:z + {2 * x} * I(x**2)", alpha=0.1), 1e-7)
    table = fit.slopes(["x", "z"], at={"g": ["b", "a"]})
    assert table.index.tolist() == [("x", "b"), ("x", "a"), ("z", "b"), ("z", "a")]
    close(table[-1:], fit.estimate(f"z + {frame['x'].mean()} * x:z"), 1e-7)


def test_huber_means_with_absorbed_effects(frame):
    absorbed = frame.lsq.fit("y ~ g + x | firm", loss="huber")
    plain = frame.lsq.fit("y ~ g + x + C(firm)", loss="huber")
    close(absorbed.means("g"), plain.means("g", average="rows"), 1e-6)


def test_tables_say_what_they_held_fixed(frame):
    fit = frame.rename(columns={"h": "<b>"}).lsq.fit("y ~ g * `<b>` + x")
    table = fit.means("g", at={"x": 2}).round(2)
    note = f"Averaged over <b>; at x = 2. t has {fit.df_resid} degrees of freedom."
    assert repr(table).endswith(f"\n{note}")
    assert repr(pickle.loads(pickle.dumps(table))).endswith(note)
    assert "Averaged over &lt;b&gt;; at x = 2." in table._repr_html_()
    assert f"x = {frame['x'].mean():.4g}." in repr(fit.pairs("g"))
    assert "Tukey's method for 3 means" in fit.pairs("g").attrs["note"]
    assert "Averaged over the rows." in repr(fit.means("g", average="rows"))


def test_imputation_leaves_only_the_intervals_of_means(frame):
    frame.loc[::5, "z"] = np.nan
    fit = frame.lsq.fit("y ~ g + x + z", missing="impute")
    assert fit.means("g").isna().all().tolist() == [False, False, True, True, False, False]
    for table in (fit.pairs("g"), fit.slopes("x")):
        assert table.isna().all().tolist() == [False, False, True, True, True, True]
        assert "missing='drop'" in table.attrs["note"]


def test_each_row_shows_its_own_degrees_of_freedom():
    """In a balanced split plot, a treatment of whole plots has plots - treatments of them."""
    random = np.random.default_rng(0)
    plot = np.arange(60) // 5
    rows = pd.DataFrame({"plot": plot, "g": plot % 3})
    rows["y"] = 2 * random.normal(size=12)[plot] + random.normal(size=60)
    fit = rows.lsq.fit("y ~ C(g) + shrink(plot)")
    close(fit.means("g")["df"], [9] * 3, 1e-3)
    close(fit.pairs("g")["df"], [9] * 3, 1e-3)
    assert fit.means("g").attrs["note"] == "With random effects at 0."


@pytest.mark.parametrize(
    ("right", "tested", "words"),
    [
        ("g * h", "g", "g at h = north"),
        ("g * h", "h[T.south] = 0", "h at g = a"),
        ("g * x * z", "g", "g at x = 0 and at z = 0"),
        ("x * C(g, contr.sum)", "x", "x at the average over C(g, contr.sum)"),
    ],
)
def test_a_main_effect_says_where_it_is_tested(frame, right, tested, words):
    fit = frame.lsq.fit(f"y ~ {right}")
    assert words in repr(fit.test(tested))
    assert words in " ".join(str(fit.summary()).split())


def test_a_type_three_table_says_which_numbers_it_holds_at_zero(frame):
    fit = frame.lsq.fit("y ~ g * x + g * I(z > 2) + w")
    assert repr(fit.anova(typ=3)).endswith("crossed with x is tested where that is 0.")
    assert not fit.anova(typ=2).attrs


def test_a_test_that_covers_the_interaction_has_no_such_note(frame):
    fit = frame.lsq.fit("y ~ g * h + x")
    assert all("Under an" not in repr(fit.test(text)) for text in ("g, g:h", "g:h", "x"))


@pytest.mark.parametrize(
    ("ask", "words"),
    [
        (lambda fit: fit.means("g", average="row"), "Did you mean 'rows'"),
        (lambda fit: fit.means("g", scale="log"), "scale='log'"),
        (lambda fit: fit.means("g", at={"z": -1}, average="rows"), "undefined"),
        (lambda fit: fit.pairs("g", by="firm", average="rows"), "absorbed"),
        (lambda fit: fit.slopes("x", at={"g": "d"}), "no level 'd'"),
        (lambda fit: fit.slopes("x", at={"zz": 1}), "no predictor 'zz'"),
        (lambda fit: fit.slopes("x", at=["z"]), "at= takes a dict"),
        (lambda fit: fit.slopes("x", at={"g": "a"}, by="g"), "Drop one"),
    ],
)
def test_refusals(frame, ask, words):
    with pytest.raises(lsq.LsqError, match=words):
        ask(frame.lsq.fit("y ~ g + x + log(z) | firm"))


def test_the_note_names_chosen_values_and_computed_categories():
    random = np.random.default_rng(0)
    data = pd.DataFrame(random.normal(size=(90, 3)), columns=list("xzy")).assign(g=list("abc") * 30)
    fit = data.lsq.fit("y ~ g + cut(x, 2) + z")
    assert (
        "Averaged over cut(x, 2), z (0, 1.5)." in fit.pairs("g", at={"z": [0, 1.5]}).attrs["note"]
    )
    absorbed = data.lsq.fit("y ~ z | g", cov_type="HC1")
    assert "so means have none" in absorbed.means("z", at={"z": [0, 1]}).attrs["note"]


def test_a_slope_that_a_constraint_fixes_has_no_test():
    random = np.random.default_rng(0)
    data = pd.DataFrame(random.normal(size=(90, 3)), columns=list("xzy")).assign(g=list("abc") * 30)
    fit = data.lsq.fit("y ~ x + g + z", constraints="x = 0.3")
    for table in (fit.slopes("x"), fit.estimate("2 * x"), fit.pairs("x", at={"x": [0, 1]})):
        assert table["std_err"].item() == 0 and np.isnan(table["p"].item())
