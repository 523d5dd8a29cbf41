"""The shape that the manual describes: typed calls, and seams that suffice."""

import re
import typing
from pathlib import Path

import numpy as np
from references import close, folds_equal_refits, label_splits, same_fit

import lsqformula as lsq
from lsqformula.api.accessor import Accessor
from lsqformula.estimators import losses, registry
from lsqformula.fitting import options
from lsqformula.solving.loss import Loss
from lsqformula.storage import names as saved_names
from lsqformula.storage import records


def test_an_editor_knows_what_a_fit_returns():
    for call in (lsq.fit, Accessor.fit, lsq.auto, Accessor.ar):
        assert typing.get_type_hints(call)["return"] is lsq.Fit


def test_every_option_is_in_the_docstring_and_the_manual():
    manual = (Path(__file__).parents[2] / "docs/api.md").read_text("utf-8")
    for name in options.FitKeywords.__annotations__:
        assert re.search(rf"\b{name}\b[\w, ]* :", lsq.fit.__doc__) and f"`{name}`" in manual


def test_the_manuals_estimator_gets_folds_groups_sources_and_saving(frame, tmp_path, monkeypatch):
    manual, names = (Path(__file__).parents[2] / "docs/contributing.md").read_text("utf-8"), {}
    exec("import numpy as np\n" + re.findall(r"```python\n(.*?)```", manual, re.S)[-1], names)
    monkeypatch.setattr(registry, "ESTIMATORS", (*registry.ESTIMATORS, names["Trimmed"]))
    monkeypatch.setattr(options, "ESTIMATOR_KEYWORDS", options.ESTIMATOR_KEYWORDS | {"trim"})
    monkeypatch.setitem(options.FitKeywords.__annotations__, "trim", float)

    formula = "y ~ x + g"
    fit = folds_equal_refits(frame, formula, "k", label_splits(frame["k"]), trim=1.5)
    close(fit.theta, frame[frame.lsq.fit(formula).resid.abs() < 1.5].lsq.fit(formula).theta)
    same_fit(lsq.fit(formula, lambda: [frame[:99], frame[99:]], cv="k", trim=1.5), fit)
    north = frame[frame["h"] == "north"].lsq.fit(formula, trim=1.5)
    close(frame.lsq.fit_by("h", formula, trim=1.5).theta.loc["north"], north.theta)
    fit.save(tmp_path / "model.json")
    same_fit(lsq.load(tmp_path / "model.json"), fit)


def test_the_manuals_loss_gets_penalties_effects_folds_and_saving(frame, tmp_path, monkeypatch):
    manual = (Path(__file__).parents[2] / "docs/contributing.md").read_text("utf-8")
    example = re.findall(
        r"```python\n(.*?)print", manual[manual.index("## Adding a loss") :], re.S
    )[0]
    exec(example, names := {"np": np})
    kind = names["UpperExpectile"]
    monkeypatch.setitem(losses.LOSSES, "expectile", kind())
    monkeypatch.setitem(saved_names.SAVED_CLASSES, "Expectile", saved_names.SavedClass(kind))
    monkeypatch.setitem(records._SAVED_NAME, kind, "Expectile")

    options = {"loss": "expectile", "ridge": 5}
    fit = folds_equal_refits(frame, "y ~ x + z | g", "k", label_splits(frame["k"]), **options)
    # At the optimum, least squares with the loss's weights gives the same fit.
    weights = np.where(fit.resid > 0, 0.8, 0.2)
    close(fit.theta, frame.lsq.fit("y ~ x + z | g", weights=weights, ridge=5).theta)
    assert fit.resid.mean() < -0.1
    fit.save(tmp_path / "model.json")
    close(lsq.load(tmp_path / "model.json").predict(frame), fit.predict(frame))


def test_a_step_that_raises_the_loss_is_halved(frame):
    """Far from its minimum, Newton's method on log cosh overshoots by more at every step."""

    class LogCosh(Loss):
        name = "log cosh"

        def deviance(self, rows):
            return 2 * np.logaddexp(rows.residuals, -rows.residuals)

        def score(self, rows):
            return np.tanh(rows.residuals)

        def curvature(self, rows):
            return 1 - np.tanh(rows.residuals) ** 2

    frame.loc[::20, "y"] += 100
    fit = frame.lsq.fit("y ~ x + z", loss=LogCosh())
    gradient = frame[["x", "z"]].assign(constant=1.0).T @ np.tanh(fit.resid)
    assert gradient.abs().max() < 1e-8
