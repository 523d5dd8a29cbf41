"""One document model behind every format. Cells are text, and stay text in each."""

import html
import re
import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

WIDTH = 100
_LABEL_WIDTH = 40
_LATEX = str.maketrans(
    {symbol: f"\\{symbol}" for symbol in "&%$#_{}"}
    | {symbol: f"{{{symbol}}}" for symbol in "[]*"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "`": r"\textasciigrave{}"}
)


class TextTable(NamedTuple):
    """The first column holds labels, and the rest hold numbers."""

    headers: Sequence[str]
    rows: Sequence[Sequence[str]]


def number(value: Any, digits: int = 6) -> str:
    """A count in full, or so many significant digits."""
    if isinstance(value, str):
        return value
    if isinstance(value, int | np.integer):
        return f"{value:,}"
    return "NaN" if np.isnan(value) else f"{value:.{digits}g}"


def _visible(text: object) -> str:
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(text))


def _markdown(text: str) -> str:
    escaped = re.sub(r"([\\`*_\[\]|~$#@]|:(?=//))", r"\\\1", text)
    return html.escape(escaped, quote=False)


def _latex(text: str) -> str:
    return text.translate(_LATEX).replace("--", "-{}-")


def _render(table: TextTable, style: str, escape: Any) -> str:
    from tabulate import tabulate  # slow to import

    rows = [[escape(_visible(cell)) for cell in row] for row in table.rows]
    headers = [escape(_visible(cell)) for cell in table.headers]
    align = ("left", *["right"] * (len(headers) - 1)) if rows else None
    return str(tabulate(rows, headers, style, disable_numparse=True, colalign=align))


def _fitted(table: TextTable) -> Iterable[str]:
    """A table as text, its columns split over several tables if they are too wide together."""

    def wrapped(text: str) -> str:
        return text if len(text) <= _LABEL_WIDTH else "\n".join(textwrap.wrap(text, _LABEL_WIDTH))

    def width_of(header: str, *cells: str) -> int:
        # tabulate pads a header by two, and sets columns two apart.
        widest = max([len(_visible(header)) + 2, *(len(_visible(cell)) for cell in cells)])
        return min(widest, _LABEL_WIDTH + 2) + 2

    widths = list(map(width_of, table.headers, *table.rows))
    groups, room = [[0]], WIDTH + 2 - widths[0]
    for i, width in enumerate(widths[1:], 1):
        if width > room:
            groups.append([0])
            room = WIDTH + 2 - widths[0]
        groups[-1].append(i)
        room -= width
    for group in groups:
        rows = [[row[i] for i in group] for row in table.rows]
        yield _render(TextTable([table.headers[i] for i in group], rows), "simple", wrapped)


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

    def __str__(self) -> str:
        blocks: list[str] = []
        for part in (self.title, *self.parts):
            if isinstance(part, TextTable):
                blocks += _fitted(part)
            else:
                blocks.append(textwrap.fill(_visible(part), WIDTH))
        return "\n\n".join(blocks)

    __repr__ = __str__

    def _joined(self, style: str, escape: Any, title: str, paragraph: str) -> str:
        blocks = [title.format(escape(_visible(self.title)))]
        for part in self.parts:
            if isinstance(part, TextTable):
                blocks.append(_render(part, style, escape))
            else:
                blocks.append(paragraph.format(escape(_visible(part))))
        return "\n\n".join(blocks)

    def to_html(self) -> str:
        """The report as an HTML fragment."""
        body = self._joined("unsafehtml", html.escape, "<p><strong>{}</strong></p>", "<p>{}</p>")
        # The classes keep a notebook from reading dollar signs as mathematics.
        return f'<div class="lsq tex2jax_ignore mathjax_ignore">\n{body}\n</div>'

    def to_markdown(self) -> str:
        """The report as Markdown, with pipe tables."""
        return self._joined("pipe", _markdown, "**{}**", "{}")

    def to_latex(self) -> str:
        """The report as a LaTeX fragment that needs no extra package."""
        return self._joined("latex_raw", _latex, r"\noindent\textbf{{{}}}", r"\noindent {}")

    def _repr_html_(self) -> str:
        return self.to_html()
