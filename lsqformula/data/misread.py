"""Signs that a frame came from a badly read file, and the messages that name the cause."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence
from functools import lru_cache
from numbers import Real

import pandas as pd

from lsqformula.errors import DataError, listing, nearest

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
_MANY_NUMBERS = 8  # more than the unlabelled points of a rating scale
# Invisible characters, terminal colours, HTML, Markdown's bold, and a full stop at the end.
_STRAY = re.compile(
    r"\x1b\[[\d;]*m|[\x00-\x1f\xad\u200b-\u200f\u2060\ufeff]|</?[a-z]+\s?/?>|&nbsp;|^\*\*(.+)\*\*$|\.$"
)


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


def check_names(levels: pd.Index, name: str) -> None:
    """Refuse levels that would share a name, such as 1 and '1'."""
    if levels.inferred_type.startswith("mixed") and (twins := _twins(levels, str)):
        raise DataError(
            f"{name!r} has both {twins[0]!r} and {twins[1]!r} as levels. Convert the column to one "
            "type, for example with .astype(str)."
        )


def check_spellings(levels: pd.Index, name: str, term: str) -> None:
    """Refuse bare text with levels that look like one level."""
    if twins := _twins(levels, letters):
        shown = map(ascii if _folded(twins[0]) != _folded(twins[1]) else repr, twins)
        raise DataError(
            f"Levels of {name!r} differ only by case, spaces, stray marks or Unicode form: "
            f"{' and '.join(shown)}. To merge them, clean the column, as with "
            ".str.normalize('NFKC').str.strip().str.lower(). To keep them apart, write "
            f"C({term}) or use the category dtype."
        )


def letters(value: object) -> str:
    """Text without its case, spaces, stray marks, or choice among equal Unicode characters."""
    text = str(value)
    if not text.isalnum() or not text.isascii():
        text = unicodedata.normalize("NFKD", text).strip()
        text = _STRAY.sub(lambda found: found[1] or "", text) or text
    return "".join(text.casefold().split())


def _twins(levels: pd.Index, key: Callable[[object], str]) -> tuple[object, object] | None:
    """The first two levels with the same key."""
    seen: dict[str, object] = {}
    for level in levels.tolist():
        if (twin := seen.setdefault(key(level), level)) is not level:
            return twin, level
    return None


def check_labelled_numbers(levels: pd.Index, name: str, term: str) -> None:
    """Refuse a bare category of many numbers and a few labels, as Stata and SPSS files give."""
    labels = [level for level in levels.tolist() if isinstance(level, str)]
    numbers = sum(isinstance(level, Real) for level in levels.tolist())
    if labels and numbers >= _MANY_NUMBERS and numbers > len(labels):
        raise DataError(
            f"{name!r} is a category of {numbers:,} numbers along with {listing(labels, 3)}, as "
            "value labels give. To fit it as a number, read the file with "
            f"convert_categoricals=False. For a column for each level, write C({term})."
        )


def quoted(name: str) -> str:
    """A column's name as a formula must write it."""
    if "`" in name or not name:
        return f"Q({name!r})"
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
