"""Signs that a frame came from a badly read file, and the messages that name the cause."""

import re
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache

import pandas as pd

from lsqformula.errors import DataError, listing, nearest, warn

_PLACEHOLDER = re.compile(
    r"[\W_]*|#.*[!?]|#?n[./]?[ad]\.?|nan|nat|null|none|nil|missing|unknown|<na>|tb[ad]|no data"
    r"|not (available|applicable)"
)
_CURRENCY = r"(?:[a-z]{0,2}[$€£¥₹₩₽]|usd|eur|gbp|chf|jpy)"
_NUMBER = re.compile(
    rf"['(]?[-+−–]?\s?{_CURRENCY}?\s?[-+−–]?[.,]?\d[\d.,'’_\s]*(e[-+]?\d+)?\s?(%|{_CURRENCY})?[-)]?"
    rf"|[-+]?inf|-?{_CURRENCY}\s?\d[\d.,]*\s?(k|m|bn?)"
)
_PLAIN_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+|inf)(e[-+]?\d+)?", re.ASCII | re.IGNORECASE)
_MONTHS = "january february march april may june july august september october november december"
_MONTH = rf"(?:sept|{'|'.join(f'{name}|{name[:3]}' for name in _MONTHS.split())})\.?"
_DAY = r"\d{1,2}(?:st|nd|rd|th)?"
_DATE = re.compile(
    rf"(?:[a-z]{{3,9}},?\s)?(?:\d{{1,4}}[-/.]\s?\d{{1,2}}[-/.]\s?\d{{1,4}}"
    rf"|(?:19|20)\d\d[-/](?:0?[1-9]|1[0-2])|\d{{1,2}}/\d{{4}}"
    rf"|(?:{_DAY}[-/. ]+)?{_MONTH}[-/. ]*(?:{_DAY},?[-/ ]+)?\d{{2,4}})"
    r"(?:,?[t ]\s?\d{1,2}:\d\d.*)?|\d{1,2}:\d\d(?::\d\d)?(?:\s?[ap]m)?"
    rf"|\d{{1,2}}-{_MONTH}|[a-z]{{3}} {_MONTH} \d{{1,2}} \d\d:\d\d.* \d{{4}}"
)
_CODE = re.compile(r"\d+(-\d+)?")
_SAMPLE = 500
_SIZEABLE = 30


def _folded(value: object) -> str:
    return " ".join(str(value).replace("\ufeff", "").casefold().split())


@lru_cache(maxsize=4 * _SAMPLE)
def _look(start: str) -> str:
    word = _folded(start)
    patterns = {"nothing": _PLACEHOLDER, "dates": _DATE, "numbers": _NUMBER}
    return next((noun for noun, pattern in patterns.items() if pattern.fullmatch(word)), "words")


def _reading(value: object) -> str:
    """What a piece of text looks like, judging by its start."""
    return _look(str(value).strip()[:60])


def _misread(name: str, values: Sequence[object], share: float = 0.5) -> str | None:
    """The message for text of which over a share, placeholders aside, is numbers or dates."""
    counts = Counter(map(_reading, values))
    if counts["dates"] + counts["numbers"] <= share * (len(values) - counts["nothing"]):
        return None
    noun = max(("dates", "numbers"), key=counts.__getitem__)
    readings = {value: _reading(value) for value in values}
    samples = [value for value, reading in readings.items() if reading == noun]
    odd = [value for value, reading in readings.items() if reading in ("nothing", "words")]
    remedy = f"pd.to_datetime(df[{name!r}], format=...)"
    if noun == "numbers":
        remedy = f"pd.to_numeric(df[{name!r}], errors='coerce'), or read the file with na_values="
        # Coercion would turn a number with a separator or a symbol into NaN.
        if dressed := [v for v in samples if not _PLAIN_NUMBER.fullmatch(str(v).strip())]:
            samples = dressed
            remedy = f"pd.to_numeric(df[{name!r}].str.replace(...)) to remove the symbols, or read "
            remedy += "the file with thousands= or decimal="
    others = f", along with {listing(odd, 3)}" if odd else ""
    return (
        f"Column {name!r} holds {noun} as text, such as {samples[0]!r}{others}. "
        f"Convert it with {remedy}."
    )


def not_numbers(series: pd.Series, name: str) -> DataError:
    """The error for text where numbers are needed."""
    values = list(dict.fromkeys(map(str, series.dropna().iloc[:20_000])))[:_SAMPLE]
    if message := _misread(name, values):
        return DataError(message)
    return DataError(
        f"Column {name!r} holds text, such as {values[0]!r}, where numbers are needed. Use a "
        f"numeric column, or a comparison such as I({quoted(name)} == {values[0]!r})."
    )


def _are_codes(values: list[str]) -> bool:
    """Whether some have leading zeros, and most are digits padded to the same lengths."""
    lengths = {len(value.partition("-")[0]) for value in values if re.match(r"0\d", value)}
    codes = [v for v in values if _CODE.fullmatch(v) and len(v.partition("-")[0]) in lengths]
    return 2 * len(codes) > sum(_reading(v) != "nothing" for v in values)


def is_misread(values: Sequence[object]) -> bool:
    return _misread("", values) is not None


def check_not_misread(values: list[str], name: str) -> None:
    if not _are_codes(values) and (message := _misread(name, values)):
        raise DataError(message)


def check_bare_text(
    levels: pd.Index, some_rows: Sequence[object], rows: int, name: str, term: str
) -> None:
    """Refuse text, not wrapped in C(), that is unlikely to be a category."""
    values = levels[:: -(-len(levels) // _SAMPLE)].tolist()
    if _are_codes([str(value).strip() for value in values]):
        return
    otherwise = f"If each value really is a category, write C({term})."
    # A few rare words, such as "refused", do not make a category of a column of numbers.
    if message := _misread(name, values) or _misread(name, some_rows, 0.9):
        raise DataError(f"{message} {otherwise}")
    if rows >= _SIZEABLE and len(levels) > 0.9 * rows:
        raise DataError(
            f"Column {name!r} holds text that differs in nearly every row, such as {values[0]!r}. "
            f"Convert it to numbers, or leave it out. {otherwise}"
        )


def check_spellings(levels: pd.Index, name: str) -> None:
    """Refuse levels that would share a name, and warn of ones that look like one level."""
    if levels.dtype.kind not in "OU" or isinstance(levels, pd.IntervalIndex):
        return
    seen: dict[str, object] = {}
    twins = []
    for level in levels.tolist():
        twin = seen.setdefault("".join(str(level).casefold().split()), level)
        if twin is not level:
            twins.append((twin, level))
    for twin, level in twins:
        if str(twin) == str(level):
            raise DataError(
                f"{name!r} has both {twin!r} and {level!r} as levels. Convert the column to one "
                "type, for example with .astype(str)."
            )
    if twins:
        warn(
            f"Levels of {name!r} differ only by case or spaces: {twins[0][0]!r} and "
            f"{twins[0][1]!r}. They are fitted apart; .str.strip().str.lower() would merge them."
        )


def quoted(name: str) -> str:
    return name if name.isidentifier() else f"`{name}`"


def unknown_column(name: str, columns: Sequence[str], first_cells: Sequence[str]) -> DataError:
    """The error for a missing column, with its likeliest cause."""

    def bare(text: str) -> str:
        return re.sub(r"[\s_]|ï»¿", "", _folded(text)).strip("\"'")

    def holds(text: str) -> bool:
        return any(bare(name) in map(bare, re.split(s, text)) for s in ("[;\t|,]", r"\s+"))

    alike = [column for column in columns if bare(column) == bare(name)]
    joined = [c for c in columns if re.search(r"[;\t|]|,.*,", c) and holds(c)]
    joined = joined or [c for c in columns if len(columns) == 1 and re.search(r"[;\t|,]", c)]
    joined = joined or [c for c in columns if len(columns) == 1 and holds(c)]
    unnamed = [column for column in columns if re.match(r"Unnamed: [1-9]", column)]
    if alike:
        cause = (
            f"There is {alike[0]!r}, which differs by case or spaces. Write {quoted(alike[0])}, "
            "or rename the column."
        )
    elif any(map(holds, first_cells)) or (unnamed and not joined):
        cause = (
            f"The columns are {listing(columns, 4)}, so a title or other lines may lie above the "
            "header row. Read the file with skiprows= or header=."
        )
    elif joined:
        separator = next((s for s in ";\t|," if s in joined[0]), " ")
        cause = (
            f"One column is named {joined[0]!r}, so the file was probably read with the wrong "
            f"separator. Read it with sep={separator!r}."
        )
    elif len(columns) > 1 and all(_NUMBER.fullmatch(column) for column in columns):
        cause = (
            f"The columns are {listing(columns, 4)}, so the header row may be missing. Read the "
            "file with names=, or write such a name in backticks."
        )
    else:
        cause = nearest(name, columns)
    return DataError(f"No column {name!r}. {cause}")
