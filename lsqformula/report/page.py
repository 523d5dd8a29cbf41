"""One self-contained HTML page for a fit."""

import base64
import html
import io
from functools import partial
from typing import Any

from lsqformula.errors import require
from lsqformula.fitting.importance import importance
from lsqformula.report import plots, series, summaries, terms
from lsqformula.report.document import Summary
from lsqformula.results.forecast.history import is_timed
from lsqformula.results.model import Model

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


def _image(draw: Any, description: str, down: int = 1, across: int = 1, size: Any = (9, 4)) -> str:
    figure = require("matplotlib.figure", "plot").Figure(size, layout="constrained")
    axes = figure.subplots(down, across)
    draw(axes.ravel() if down * across > 1 else axes)
    picture = io.BytesIO()
    figure.savefig(picture, format="png", dpi=100, metadata={"Software": None})
    encoded = base64.b64encode(picture.getvalue()).decode()
    return f'<img alt="{description}" src="data:image/png;base64,{encoded}">'


def _by_term(model: Model) -> list[str]:
    """For `s` and `shrink` terms, whose coefficients say little: their curves, their importance,
    and how they add up in a few rows."""
    parts, rises = terms.parts(model, None), importance(model)
    down, across, size = terms.grid(len(parts))
    height = 1 + 0.25 * min(len(rises), terms.BARS)
    table = terms.example(model, rises)
    return [
        _image(partial(terms.draw, parts), "Terms", down, across, size),
        _image(partial(terms.importance, rises), "Importance", size=(9, height)),
        Summary("Each term's importance, and its part of some predictions", [table]).to_html(),
    ]


def page(model: Model) -> str:
    summary = summaries.of_fit(model)
    if model.estimate.design.penalised and model.problem is not None:
        images = _by_term(model)
    else:
        images = [_image(partial(plots.coefficients, model), "Coefficients")]
    if model.validation is not None:
        images.append(_image(partial(plots.folds, model), "Error by fold"))
    if model.validation is not None and not model.estimate.design.penalised:
        images.append(_image(partial(plots.stability, model), "Coefficients across folds"))
    if model.problem is not None and not model.problem.rows.lazy:
        if is_timed(model):
            images.append(_image(partial(series.plot, model, 0, None, None), "The series"))
        images.append(_image(partial(plots.panel, model), "Diagnostics", 2, 2, (9, 7)))
    return (
        '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f"<title>{html.escape(summary.title)}</title>\n<style>{_STYLE}</style>\n"
        + "\n".join([summary.to_html(), *images, "</html>\n"])
    )
