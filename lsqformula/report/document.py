"""`Summary`: a title, paragraphs and tables, written as plain text, HTML, Markdown or LaTeX.

Numbers are written once, so that every format shows the same digits. Cells may hold a user's names
and levels, so each format escapes whatever it would read as markup.
"""

import html
import re
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from lsqformula.fitting.foreign_names import OF_SUMMARY, Advised

_WIDTH = 100  # of plain text, in characters
_WIDEST_CELL = 40
_NARROWEST_LABEL = 18
_WIDEST_LATEX_LINE = 12  # of words above a column of decimals
_GAP = 2  # tabulate sets columns this far apart, and pads each header by as much
# A number, perhaps in brackets or with stars, cut at its decimal point.
_NUMBER = re.compile(r"([(<]?-?\d[\d,]*)((?:\.\d+)?(?:e[-+]\d+)?\)?\**)")
# Placeholders for padding and for a rule, which tabulate would strip. No printable text has them.
_PAD = "\ue000"
_RULE = "\ue001"
_LATEX_ESCAPES = str.maketrans(
    {symbol: f"\\{symbol}" for symbol in "&%$#_{}"}
    | {symbol: f"{{{symbol}}}" for symbol in "[]*"}
    | {"\\": r"\textbackslash{}", "~": r"\ensuremath{\sim}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "`": r"\textasciigrave{}"}
)
_LEAST_P = 1e-300  # about where float64 runs out


class TextTable(NamedTuple):
    """A table whose first column holds labels, and whose others hold numbers already written."""

    headers: Sequence[str]
    rows: Sequence[Sequence[str]]
    decimal: bool = False  # align numbers on their decimal points, not on their last digits
    rules: Sequence[int] = ()  # the rows that have a line above them


def number(value: Any, digits: int = 6) -> str:
    """Write a count in full, and any other number to so many significant digits. Text stays."""
    if isinstance(value, str):
        return value
    if isinstance(value, int | np.integer):
        return f"{value:,}"
    return "NaN" if np.isnan(value) else f"{value:.{digits}g}"


def p_value(value: float, digits: int = 3) -> str:
    """Write a p-value, and never as zero, however far it underflows."""
    return f"<{_LEAST_P:g}" if value < _LEAST_P else number(value, digits)


@dataclass(frozen=True, repr=False)
class Summary(Advised, advice=OF_SUMMARY):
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
        filled = partial(textwrap.fill, width=_WIDTH)
        blocks = self._blocks(text_table, filled, "{}")
        return "\n\n".join([filled(printable(self.title)), *blocks])

    __repr__ = __str__

    def _blocks(
        self, write_table: Callable[[TextTable], str], escape: Callable[[str], str], paragraph: str
    ) -> list[str]:
        """Write each part in one format. `paragraph` is a template, with {} for escaped text."""
        return [
            write_table(part)
            if isinstance(part, TextTable)
            else paragraph.format(escape(printable(part)))
            for part in self.parts
        ]

    def to_html(self) -> str:
        """Return the report as an HTML fragment."""

        def html_table(table: TextTable) -> str:
            padded = _tabulate(_cells(table, html.escape), "unsafehtml")
            return padded.replace(_PAD, "&#8199;")  # a space as wide as a digit

        title = f"<p><strong>{html.escape(printable(self.title))}</strong></p>"
        body = "\n\n".join([title, *self._blocks(html_table, html.escape, "<p>{}</p>")])
        # The classes keep a notebook from reading dollar signs as mathematics.
        return f'<div class="lsq tex2jax_ignore mathjax_ignore">\n{body}\n</div>'

    def to_markdown(self) -> str:
        """Return the report as Markdown, with pipe tables."""

        def markdown_table(table: TextTable) -> str:
            return _tabulate(_cells(table, escape_markdown), "pipe").replace(_PAD, " ")

        title = escape_markdown(printable(self.title))
        blocks = self._blocks(markdown_table, escape_markdown, "{}")
        return "\n\n".join([f"**{title}**", *blocks])

    def to_latex(self) -> str:
        """Return the report as a LaTeX fragment, for a document that uses the package booktabs."""
        title = escape_latex(printable(self.title))
        if self.label is None:
            blocks = self._blocks(latex_table, escape_latex, "{}")
            heading = rf"\textbf{{{title}}}"
            return "\n\n".join(rf"\smallskip\noindent {block}" for block in (heading, *blocks))
        caption = rf"\caption{{{title}}}" + (rf"\label{{{self.label}}}" if self.label else "")
        footnote = r"\par\smallskip{{\footnotesize {}\par}}"
        blocks = self._blocks(latex_table, escape_latex, footnote)
        opening = [r"\begin{table}[htbp]", r"\centering", caption, r"\smallskip"]
        return "\n".join([*opening, *blocks, r"\end{table}"])

    def _repr_html_(self) -> str:
        return self.to_html()


def printable(value: object) -> str:
    """Return a value as text, with line breaks and other control characters spelt as escapes."""
    text = str(value)
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def escape_markdown(text: str) -> str:
    """Escape what Markdown would read as emphasis, mathematics, a link, a table or HTML."""
    escaped = re.sub(r"([\\`*_\[\]|~$#@]|:(?=//))", r"\\\1", text)
    return html.escape(escaped, quote=False)


def escape_latex(text: str) -> str:
    """Escape LaTeX's special characters, and keep two hyphens from becoming a dash."""
    return text.translate(_LATEX_ESCAPES).replace("--", "-{}-")


def text_table(table: TextTable) -> str:
    """Write a table as plain text within `_WIDTH` characters.

    Labels wrap to make room. If that is not enough, the columns are split among several tables,
    each of which repeats the labels.
    """

    def width_of(header: str, *cells: str) -> int:
        padded = _align_decimals(cells) if table.decimal else cells
        lengths = [len(printable(cell.replace(_PAD, " "))) for cell in padded]
        widest = max([len(printable(header)) + _GAP, *lengths])
        return min(widest, _WIDEST_CELL + _GAP) + _GAP

    label_width, *widths = map(width_of, table.headers, *table.rows)
    total = _WIDTH + _GAP  # every width includes a gap, which the last column does not need
    if total - sum(widths) >= _NARROWEST_LABEL:
        label_width = min(label_width, total - sum(widths))
    groups = [[0]]  # the columns of each table
    room = total - label_width
    for column, width in enumerate(widths, 1):
        if width > room:
            groups.append([0])
            room = total - label_width
        groups[-1].append(column)
        room -= width
    parts = []
    for group in groups:
        headers, *rows = ([row[i] for i in group] for row in (table.headers, *table.rows))
        parts.append(_plain(table._replace(headers=headers, rows=rows), label_width - _GAP))
    return "\n\n".join(parts)


def _plain(table: TextTable, label_width: int) -> str:
    """Write a table that fits the page, wrapping its labels at a width and drawing its rules."""
    headers, *rows = _cells(table, lambda cell: _wrapped(cell, _WIDEST_CELL))
    headers[0] = _wrapped(printable(table.headers[0]), label_width - _GAP)
    for row, original in zip(rows, table.rows):
        row[0] = _wrapped(printable(original[0]), label_width)
    for position in sorted(table.rules, reverse=True):
        rows.insert(position, [_RULE, *[""] * (len(headers) - 1)])
    lines = _tabulate([headers, *rows], "simple").replace(_PAD, " ").split("\n")
    rule = next((line for line in lines if not line.strip("- ")), "")  # the one under the headers
    return "\n".join(rule if line.startswith(_RULE) else line.rstrip() for line in lines)


def _wrapped(text: str, width: int) -> str:
    return text if len(text) <= width else "\n".join(textwrap.wrap(text, width))


def _cells(table: TextTable, escape: Callable[[str], str]) -> list[list[str]]:
    """Return the headers and then the rows, with each cell printable, aligned and escaped."""
    columns = [[printable(cell) for cell in column] for column in zip(*table.rows)]
    if table.decimal:
        columns[1:] = map(_align_decimals, columns[1:])
    headers = [printable(header) for header in table.headers]
    return [list(map(escape, row)) for row in (headers, *zip(*columns))]


def _align_decimals(cells: Sequence[str]) -> list[str]:
    """Pad a column's numbers on the right, so that their decimal points line up."""
    matches = [_NUMBER.fullmatch(cell) for cell in cells]
    longest = max((len(match[2]) for match in matches if match), default=0)
    return [
        cell + _PAD * (longest - len(match[2])) if match else cell
        for cell, match in zip(cells, matches)
    ]


def _tabulate(cells: list[list[str]], style: str) -> str:
    """Lay out headers and rows in one of tabulate's styles: labels left, and numbers right."""
    from tabulate import tabulate  # slow to import

    headers, *rows = cells
    align = ("left", *["right"] * (len(headers) - 1)) if rows else None
    return str(tabulate(rows, headers, style, disable_numparse=True, colalign=align))


def latex_table(table: TextTable) -> str:
    """Write a table for booktabs. A decimal column is two columns that meet at the point."""

    def words(text: str) -> str:
        if not table.decimal:
            return escape_latex(printable(text))
        # Long text is stacked, or it would widen the column and push the numbers off centre.
        lines = textwrap.wrap(printable(text), _WIDEST_LATEX_LINE, break_long_words=False)
        text = r"\\".join(map(escape_latex, lines))
        if len(lines) > 1:
            text = rf"\shortstack{{{text}}}"
        return rf"\multicolumn{{2}}{{c}}{{{text}}}" if text else "&"

    def cell(text: str) -> str:
        if match := _NUMBER.fullmatch(text):
            return (" & " if table.decimal else "").join(map(_latex_number, match.groups()))
        return words(text)

    def line(row: Sequence[str], write: Callable[[str], str]) -> str:
        return " & ".join([escape_latex(printable(row[0])), *map(write, row[1:])]) + r" \\"

    columns = ("r@{}l" if table.decimal else "r") * (len(table.headers) - 1)
    lines = [rf"\begin{{tabular}}{{l{columns}}}", r"\toprule", line(table.headers, words)]
    for position, row in enumerate(table.rows):
        if position == 0 or position in table.rules:
            lines.append(r"\midrule")
        lines.append(line(row, cell))
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}"])


def _latex_number(text: str) -> str:
    """Write part of a number with a true minus sign and raised stars."""
    text = re.sub(r"[-<]", r"\\ensuremath{\g<0>}", text)
    return re.sub(r"\*+", r"\\ensuremath{^{\g<0>}}", text)
