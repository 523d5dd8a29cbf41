"""One self-contained HTML page for a fit."""

import base64
import html
import io
from functools import partial
from typing import Any

from lsqformula.errors import require
from lsqformula.report import plots, summaries
from lsqformula.results.model import Model
from lsqformula.results.series.forecast import is_timed

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #222;
  max-width: 60rem; margin: 2rem auto; padding: 0 1rem; }
strong { font-size: 1.2em; }
table { border-collapse: collapse; margin: 1rem 0; font-variant-numeric: tabular-nums;
  display: block; overflow-x: auto; }
th, td { padding: 0.15rem 0.8rem; }
th { border-bottom: 1px solid #444; }
tbody tr:nth-child(even) { background: #f4f6f8; }
img { display: block; max-width: 100%; margin: 1.5rem 0; }
"""


def _image(draw: Any, description: str, side: int = 1) -> str:
    size = 9, 7 if side > 1 else 4
    figure = require("matplotlib.figure", "plot").Figure(size, layout="constrained")
    axes = figure.subplots(side, side)
    draw(axes.ravel() if side > 1 else axes)
    picture = io.BytesIO()
    figure.savefig(picture, format="png", dpi=100, metadata={"Software": None})
    encoded = base64.b64encode(picture.getvalue()).decode()
    return f'<img alt="{description}" src="data:image/png;base64,{encoded}">'


def page(model: Model) -> str:
    summary = summaries.of_fit(model)
    images = [_image(partial(plots.coefficients, model), "Coefficients")]
    if model.validation is not None:
        images.append(_image(partial(plots.folds, model), "Error by fold"))
        images.append(_image(partial(plots.stability, model), "Coefficients across folds"))
    if model.problem is not None and not model.problem.rows.lazy:
        if is_timed(model):
            images.append(_image(partial(plots.series, model, 0, None, None), "The series"))
        images.append(_image(partial(plots.panel, model), "Diagnostics", 2))
    return (
        '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f"<title>{html.escape(summary.title)}</title>\n<style>{_STYLE}</style>\n"
        + "\n".join([summary.to_html(), *images, "</html>\n"])
    )
