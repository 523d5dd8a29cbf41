"""Which coefficients of several fits are the same one, and so share a row of a table."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import product
from typing import NamedTuple

from lsqformula.formula.design import Coding, Design


class Part(NamedTuple):
    """One factor's part in a coefficient's name."""

    factor: str
    label: str  # which begins with the factor's name, as "g[T.b]" does
    against: str  # for a category, what its levels are compared with; else empty


class Row(NamedTuple):
    """A coefficient, and its position in each fit that has it."""

    name: str
    parts: tuple[Part, ...]
    positions: list[int | None]
    against: str = ""  # what it is compared with, where fits differ in that

    def heading(self, labels: Mapping[str, str]) -> str:
        """Its name, under the caller's label for the whole of it, or else for its categories."""
        name, labelled = self.name, [p for p in self.parts if p.against and p.factor in labels]
        if name in labels:
            name = labels[name]
        elif labelled:
            new = {p: labels[p.factor] + p.label.removeprefix(p.factor) for p in labelled}
            name = ":".join(new.get(part, part.label) for part in self.parts)
        return f"{name} ({self.against})" if self.against else name


def rows_of(designs: Sequence[Design], names: Iterable[str], without: set[str]) -> list[Row]:
    """A row for each of some coefficients, whatever the order of an interaction's factors.

    Coefficients of one name get separate rows if they are compared with different baselines.
    """
    spelt: dict[str, frozenset[str]] = {}
    found: dict[frozenset[str], dict[frozenset[Part], Row]] = {}
    for i, design in enumerate(designs):
        for at, (name, parts) in enumerate(zip(design.all_names, _parts(design))):
            spelt[name] = frozenset(part.label for part in parts)
            versions = found.setdefault(spelt[name], {})
            row = versions.setdefault(frozenset(parts), Row(name, parts, [None] * len(designs)))
            row.positions[i] = at
    dropped = {spelt[name] for name in without}
    keys = (key for key in dict.fromkeys(spelt[name] for name in names) if key not in dropped)
    return [row for key in keys for row in _told_apart(list(found[key].values()))]


def _told_apart(versions: list[Row]) -> list[Row]:
    shared = set.intersection(*(set(row.parts) for row in versions))
    return [
        row._replace(against="; ".join(p.against for p in row.parts if p not in shared))
        for row in versions
    ]


def _parts(design: Design) -> Iterable[tuple[Part, ...]]:
    """Those of each coefficient, in the order of `all_names`."""
    if design.intercept:
        yield ()
    for piece in design.pieces:
        each = []
        for coding in piece.codings:
            against = _against(coding)
            each.append([Part(coding.name, label, against) for label in coding.labels])
        yield from (parts[::-1] for parts in product(*each[::-1]))


def _against(coding: Coding) -> str:
    if coding.levels is None:
        return ""
    if coding.matrix is not None:  # whose columns rest on all the levels
        return f"levels {', '.join(map(str, coding.levels))}"
    baselines = coding.levels.delete(coding.picked)
    return f"baseline {', '.join(map(str, baselines))}" if len(baselines) else "no baseline"
