"""The HTML report of a fit: one page with its summary, and its plots as embedded images."""

import base64
import html
import io
from collections.abc import Callable
from functools import partial

import pandas as pd

from lsqformula.errors import require
from lsqformula.fitting.importance import importance
from lsqformula.report import drawing, fit_summary, plots, series, term_plots
from lsqformula.report.document import Summary, TextTable, number
from lsqformula.report.drawing import Axes
from lsqformula.results import explain
from lsqformula.results.forecast.history import is_timed
from lsqformula.results.model import Model

_MOST_BARS = 25
_EXAMPLE_ROWS = 4
_ROUNDING = 1e-9  # an importance below this share of the largest is shown as 0
_KEY = (
    "<p><small>theta (θ) holds the coefficients. RMS is the root mean square of the errors. edf is "
    "the effective degrees of freedom of a penalised term, about 1 for a straight line.</small></p>"
)
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #222;
  max-width: 60rem; margin: 2rem auto; padding: 0 1rem; }
strong { font-size: 1.2em; }
table { border-collapse: collapse; margin: 1rem 0; font-variant-numeric: tabular-nums;
  display: block; overflow-x: auto; }
th, td { padding: 0.15rem 0.8rem; }
th { border-bottom: 1px solid #444; }
th:first-child { text-align: left; }
tbody tr:nth-child(even) { background: #f4f6f8; }
img { display: block; max-width: 100%; margin: 1.5rem 0; }
"""


def page(model: Model) -> str:
    """Return the page, with each plot that the model has the folds or the rows for."""
    summary = fit_summary.of_fit(model)
    penalised = model.estimate.design.penalised
    sections = [summary.to_html(), _KEY]
    if penalised and model.problem is not None:
        sections += _by_term(model)
    else:
        sections.append(_image(partial(plots.coefficient_intervals, model), "Coefficients"))
    if model.validation is not None:
        sections.append(_image(partial(plots.error_by_fold, model), "Error by fold"))
        if not penalised:
            draw = partial(plots.coefficients_across_folds, model)
            sections.append(_image(draw, "Coefficients across folds"))
    if model.problem is not None and not model.problem.rows.lazy:
        if is_timed(model):
            sections.append(_image(partial(series.plot, model, 0, None, None), "The series"))
        if model.validation is not None and model.validation.aucs is not None:
            sections.append(_image(partial(plots.calibration, model), "Calibration"))
        draw = partial(plots.diagnostic_panel, model)
        sections.append(_image(draw, "Diagnostics", 2, 2, plots.PANEL_SIZE))
    return (
        '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f"<title>{html.escape(summary.title)}</title>\n<style>{_STYLE}</style>\n"
        + "\n".join([*sections, "</html>\n"])
    )


def _image(
    draw: Callable[[Axes], object],
    description: str,
    down: int = 1,
    across: int = 1,
    size: tuple[float, float] = (9, 4),
) -> str:
    """Draw on a new figure, which pyplot never sees, and return it as an <img> holding a PNG."""
    figure = require("matplotlib.figure", "plot").Figure(size, layout="constrained")
    figure.get_layout_engine().set(hspace=drawing.ROW_GAP)
    draw(figure.subplots(down, across))
    picture = io.BytesIO()
    figure.savefig(picture, format="png", dpi=100, metadata={"Software": None})
    encoded = base64.b64encode(picture.getvalue()).decode()
    return f'<img alt="{description}" src="data:image/png;base64,{encoded}">'


def _by_term(model: Model) -> list[str]:
    """Return the sections for a model with `s` or `shrink` terms, whose coefficients say little.

    They show each term's curve and importance, and how the terms add up in a few rows.
    """
    effects = term_plots.term_effects(model, None)
    importances = importance(model)
    measure = "RMS" if model.estimate.family is None else "deviance"
    height = 1 + 0.25 * min(len(importances), _MOST_BARS)
    batch = model.require_problem("The report").rows.sample_rows(_EXAMPLE_ROWS)
    contributions = explain.of_batch(model.estimate, batch).T
    contributions.loc["prediction"] = model.estimate.mean(contributions.sum().to_numpy())
    is_rounding = importances.abs() < _ROUNDING * importances.abs().max()
    written = {term: number(value, 4) for term, value in importances.mask(is_rounding, 0).items()}
    rows = [
        [term, written.get(term, ""), *(number(value, 4) for value in contributions.loc[term])]
        for term in (*importances.index, *contributions.index.drop(importances.index))
    ]
    headers = ["term", "importance", *(f"example {i + 1}" for i in range(batch.size))]
    table = TextTable(headers, rows)
    return [
        _image(partial(term_plots.draw, effects), "Terms", *term_plots.layout(len(effects))),
        _image(partial(_importance_bars, importances, measure), "Importance", size=(9, height)),
        Summary("Each term's importance, and its part of some predictions", [table]).to_html(),
    ]


def _importance_bars(importances: pd.Series, measure: str, ax: Axes) -> None:
    """Draw a bar for each of the terms that save the most test error, the largest at the top."""
    shown = importances.iloc[:_MOST_BARS].iloc[::-1]
    ax.barh(range(len(shown)), shown, color=drawing.DATA)
    ax.set_yticks(range(len(shown)), list(map(drawing.short_text, shown.index)), fontsize=8)
    drawing.label_axes(ax, "Importance", f"rise in test {measure} without the term", "")
