"""The average effect of a `sunab` term by period since adoption, as a plot and in the summary."""

import numpy as np

from lsqformula.report import drawing
from lsqformula.report.document import TextTable, number, p_value
from lsqformula.report.drawing import DATA, Axes
from lsqformula.results import event_studies
from lsqformula.results.model import Model


def plot(model: Model, ax: Axes) -> Axes:
    """Draw `att(by="period")` with 95% intervals, and each reference period at zero."""
    table = event_studies.att(model, "period", 0.05)
    estimate, upper = table.reindex(columns=["estimate", "upper"]).to_numpy().T
    ax.errorbar(table.index.to_numpy(), estimate, upper - estimate, fmt="o", color=DATA, capsize=3)
    ax.axhline(0, color="grey", lw=0.8, zorder=0)
    references = event_studies.reference_periods(model.estimate.design)
    ax.plot(references, np.zeros(len(references)), "o", color=DATA, mfc="white")
    ax.xaxis.get_major_locator().set_params(integer=table.index.dtype.kind == "i")
    title = "Effect on the treated" + (", with 95% intervals" if "upper" in table else "")
    response = model.estimate.design.responses[0].name
    return drawing.label_axes(ax, title, "periods since adoption", f"effect on {response}")


def summary_parts(model: Model) -> list[TextTable]:
    """Tabulate the effects by period and overall, if the model has a `sunab` term."""
    if event_studies.sunab_piece(model.estimate.design) is None:
        return []
    tables = {
        "period {}": event_studies.att(model, "period", 0.05),
        "all treated periods": event_studies.att(model, None, 0.05),
    }
    rows = [
        [label.format(key), *(_cell(name, value) for name, value in row.items())]
        for label, table in tables.items()
        for key, row in table.iterrows()
    ]
    headings = {"std_err": "std err", "lower": "95% lower", "upper": "95% upper"}
    columns = [headings.get(name, name) for name in tables["period {}"]]
    return [TextTable(["effect on the treated", *columns], rows)]


def _cell(name: str, value: float) -> str:
    digits = {"estimate": 6, "t": 3, "z": 3, "p": 3, "df": 3}.get(name, 5)
    return (p_value if name == "p" else number)(value, digits)
