"""One document model behind every format. Cells are text, and stay text in each."""

import html
import re
import textwrap
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

WIDTH = 100
_WIDEST_CELL, _NARROWEST_LABEL, _STACKED = 40, 18, 12  # in characters
_LEAST_P = 1e-300  # about where float64 runs out
# A number, perhaps in brackets or with stars, cut at its decimal point.
_NUMBER = re.compile(r"([(<]?-?\d[\d,]*)((?:\.\d+)?(?:e[-+]\d+)?\)?\**)")
# Stand-ins for padding and for a line, which tabulate would strip. No visible text holds them.
_PAD, _RULE = "\ue000", "\ue001"
_LATEX = str.maketrans(
    {symbol: f"\\{symbol}" for symbol in "&%$#_{}"}
    | {symbol: f"{{{symbol}}}" for symbol in "[]*"}
    | {"\\": r"\textbackslash{}", "~": r"\ensuremath{\sim}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "`": r"\textasciigrave{}"}
)


class TextTable(NamedTuple):
    """The first column holds labels, and the rest hold numbers."""

    headers: Sequence[str]
    rows: Sequence[Sequence[str]]
    decimal: bool = False  # align numbers on their decimal points, not on their last digits
    rules: Sequence[int] = ()  # the rows that have a line above them


def number(value: Any, digits: int = 6) -> str:
    """A count in full, or so many significant digits."""
    if isinstance(value, str):
        return value
    if isinstance(value, int | np.integer):
        return f"{value:,}"
    return "NaN" if np.isnan(value) else f"{value:.{digits}g}"


def p_value(value: float, digits: int = 3) -> str:
    """A p-value, which is never zero however far it underflows."""
    return f"<{_LEAST_P:g}" if value < _LEAST_P else number(value, digits)


def _visible(text: object) -> str:
    if (shown := str(text)).isprintable():
        return shown
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in shown)


def _markdown(text: str) -> str:
    escaped = re.sub(r"([\\`*_\[\]|~$#@]|:(?=//))", r"\\\1", text)
    return html.escape(escaped, quote=False)


def _latex(text: str) -> str:
    return text.translate(_LATEX).replace("--", "-{}-")


def _latex_number(text: str) -> str:
    """Part of a number, with a true minus sign and raised stars."""
    text = re.sub(r"[-<]", r"\\ensuremath{\g<0>}", text)
    return re.sub(r"\*+", r"\\ensuremath{^{\g<0>}}", text)


def _aligned(cells: Sequence[str], space: str) -> list[str]:
    """A column with its numbers padded on the right, so that their decimal points line up."""
    numbers = [_NUMBER.fullmatch(cell) for cell in cells]
    longest = max((len(found[2]) for found in numbers if found), default=0)
    return [
        cell + space * (longest - len(found[2])) if found else cell
        for cell, found in zip(cells, numbers)
    ]


def _wrapped(text: str, width: int) -> str:
    return text if len(text) <= width else "\n".join(textwrap.wrap(text, width))


def _render(style: str, escape: Callable[[str], str], table: TextTable, labels: int = 0) -> str:
    """A table in one of tabulate's styles. `labels` is a width to wrap the first column at."""
    from tabulate import tabulate  # slow to import

    columns = [[_visible(cell) for cell in column] for column in zip(*table.rows)]
    if table.decimal:
        columns[1:] = [_aligned(column, _PAD) for column in columns[1:]]
    rows = [list(map(escape, row)) for row in zip(*columns)]
    headers = [escape(_visible(cell)) for cell in table.headers]
    if style == "simple":
        for first, row in zip([table.headers[0], *(r[0] for r in table.rows)], [headers, *rows]):
            row[0] = _wrapped(_visible(first), labels - 2 * (row is headers))
        for at in sorted(table.rules, reverse=True):
            rows.insert(at, [_RULE, *[""] * (len(headers) - 1)])
    align = ("left", *["right"] * (len(headers) - 1)) if rows else None
    text = str(tabulate(rows, headers, style, disable_numparse=True, colalign=align))
    if style != "simple":
        return text.replace(_PAD, "&#8199;" if style == "unsafehtml" else " ")  # a digit's width
    lines = text.replace(_PAD, " ").split("\n")
    rule = next((line for line in lines if not line.strip("- ")), "")
    return "\n".join(rule if line.startswith(_RULE) else line.rstrip() for line in lines)


def _tabular(table: TextTable) -> str:
    """A booktabs table. A decimal column is two columns that meet at the point."""

    def words(text: str) -> str:
        if not table.decimal:
            return _latex(_visible(text))
        # Long text is stacked, or it would widen the column and push the numbers off centre.
        lines = textwrap.wrap(_visible(text), _STACKED, break_long_words=False)
        text = r"\\".join(map(_latex, lines))
        text = rf"\shortstack{{{text}}}" if len(lines) > 1 else text
        return rf"\multicolumn{{2}}{{c}}{{{text}}}" if text else "&"

    def cell(text: str) -> str:
        if found := _NUMBER.fullmatch(text):
            return (" & " if table.decimal else "").join(map(_latex_number, found.groups()))
        return words(text)

    def line(row: Sequence[str], write: Callable[[str], str]) -> str:
        return " & ".join([_latex(_visible(row[0])), *map(write, row[1:])]) + r" \\"

    columns = ("r@{}l" if table.decimal else "r") * (len(table.headers) - 1)
    lines = [rf"\begin{{tabular}}{{l{columns}}}", r"\toprule", line(table.headers, words)]
    for at, row in enumerate(table.rows):
        lines += [r"\midrule"] * (at == 0 or at in table.rules) + [line(row, cell)]
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}"])


def _within_width(table: TextTable) -> Iterable[str]:
    """A table as text. Labels wrap to make room, and only then are the columns split up."""

    def width_of(header: str, *cells: str) -> int:
        # tabulate pads a header by two, and sets columns two apart.
        shown = _aligned(cells, " ") if table.decimal else cells
        widest = max([len(_visible(header)) + 2, *(len(_visible(cell)) for cell in shown)])
        return min(widest, _WIDEST_CELL + 2) + 2

    labels, *widths = map(width_of, table.headers, *table.rows)
    if (room := WIDTH + 2 - sum(widths)) >= _NARROWEST_LABEL:
        labels = min(labels, room)
    groups, room = [[0]], WIDTH + 2 - labels
    for i, width in enumerate(widths, 1):
        if width > room:
            groups.append([0])
            room = WIDTH + 2 - labels
        groups[-1].append(i)
        room -= width
    for group in groups:
        headers, *rows = ([row[i] for i in group] for row in (table.headers, *table.rows))
        part = table._replace(headers=headers, rows=rows)
        yield _render("simple", partial(_wrapped, width=_WIDEST_CELL), part, labels - 2)


@dataclass(frozen=True, repr=False)
class Summary:
    """A report that prints as text, displays as HTML in a notebook, and exports.

    Examples
    --------
    >>> summary = lsq.datasets.load("house_sales").lsq.fit("price ~ area").summary()
    >>> summary.to_markdown().splitlines()[0]
    '**Least squares: price \\\\~ area**'
    """

    title: str
    parts: Sequence[str | TextTable]
    label: str | None = None  # if not None, LaTeX floats the report as a numbered table

    def __str__(self) -> str:
        blocks: list[str] = []
        for part in (self.title, *self.parts):
            if isinstance(part, TextTable):
                blocks += _within_width(part)
            else:
                blocks.append(textwrap.fill(_visible(part), WIDTH))
        return "\n\n".join(blocks)

    __repr__ = __str__

    def _blocks(
        self, render: Callable[[TextTable], str], escape: Callable[[str], str], paragraph: str
    ) -> list[str]:
        return [
            render(part)
            if isinstance(part, TextTable)
            else paragraph.format(escape(_visible(part)))
            for part in self.parts
        ]

    def to_html(self) -> str:
        """The report as an HTML fragment."""
        title = f"<p><strong>{html.escape(_visible(self.title))}</strong></p>"
        blocks = self._blocks(partial(_render, "unsafehtml", html.escape), html.escape, "<p>{}</p>")
        body = "\n\n".join([title, *blocks])
        # The classes keep a notebook from reading dollar signs as mathematics.
        return f'<div class="lsq tex2jax_ignore mathjax_ignore">\n{body}\n</div>'

    def to_markdown(self) -> str:
        """The report as Markdown, with pipe tables."""
        blocks = self._blocks(partial(_render, "pipe", _markdown), _markdown, "{}")
        return "\n\n".join([f"**{_markdown(_visible(self.title))}**", *blocks])

    def to_latex(self) -> str:
        """The report as a LaTeX fragment, for a document that uses the package booktabs."""
        title = _latex(_visible(self.title))
        if self.label is None:
            blocks = [rf"\textbf{{{title}}}", *self._blocks(_tabular, _latex, "{}")]
            return "\n\n".join(rf"\smallskip\noindent {block}" for block in blocks)
        caption = rf"\caption{{{title}}}" + (rf"\label{{{self.label}}}" if self.label else "")
        blocks = self._blocks(_tabular, _latex, r"\par\smallskip{{\footnotesize {}\par}}")
        opening = [r"\begin{table}[htbp]", r"\centering", caption, r"\smallskip"]
        return "\n".join([*opening, *blocks, r"\end{table}"])

    def _repr_html_(self) -> str:
        return self.to_html()
