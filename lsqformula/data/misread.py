"""Signs that a frame came from a badly read file, and the messages that name the cause."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence
from numbers import Real

import pandas as pd

from lsqformula.errors import DataError, UnknownColumnError, listing, nearest

# These patterns match text in lower case. A placeholder is what a file has for a missing value.
_PLACEHOLDER = re.compile(
    r"[\W_]*|#.*[!?]|#?n[./]?[ad]\.?|nan|nat|null|none|nil|missing|unknown|<na>|tb[ad]|no data"
    r"|not (available|applicable)"
)
_CURRENCY = r"(?:[a-z]{0,2}[$€£¥₹₩₽]|usd|eur|gbp|chf|jpy)"
# A number as a spreadsheet shows it: with separators, currency, percent or accounting brackets.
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
    rf"|(?:{_DAY}[-/. ]*)?{_MONTH}[-/. ]*(?:{_DAY},?[-/ ]+)?\d{{2,4}})"
    r"(?:,?[t ]\s?\d{1,2}:\d\d.*)?|\d{1,2}:\d\d(?::\d\d)?(?:\s?[ap]m)?"
    rf"|\d{{1,2}}-{_MONTH}|[a-z]{{3}} {_MONTH} \d{{1,2}} \d\d:\d\d.* \d{{4}}"
)
_QUARTER = re.compile(r"\d{4}[- ]?q[1-4]")
_MOST_UNITS = 3  # in one column, as with kg and lb. More would be the letters of codes.
_WITH_UNIT = re.compile(rf"[-+−~<>]?{_CURRENCY}?\d[\d.,'’ ]*(\D[^\d]{{0,11}}[23]?)")
_CODE = re.compile(r"\d+(-\d+)?")
_SAMPLE_VALUES = 500
_ENOUGH_ROWS = 30  # to tell an identifier from a category
_MANY_NUMBERS = 8  # more than the unlabelled points of a rating scale
# Invisible characters, terminal colours, HTML, Markdown's bold, and a full stop at the end.
_STRAY = re.compile(
    r"\x1b\[[\d;]*m|[\x00-\x1f\xad\u200b-\u200f\u2060\ufeff]|</?[a-z]+\s?/?>|&nbsp;|^\*\*(.+)\*\*$|\.$"
)


def _folded(value: object) -> str:
    """Return text in lower case, with single spaces and no byte order mark."""
    return " ".join(str(value).replace("\ufeff", "").casefold().split())


def _looks_like(value: object) -> str:
    """Classify text, by its start, as "nothing" (such as N/A), "dates", "numbers" or "words"."""
    word = _folded(str(value).strip()[:60])
    patterns = {"nothing": _PLACEHOLDER, "dates": _DATE, "numbers": _NUMBER}
    return next((noun for noun, pattern in patterns.items() if pattern.fullmatch(word)), "words")


def _misread_message(name: str, values: Sequence[object], share: float = 0.5) -> str | None:
    """Return a message if text is really numbers or dates, or else None.

    That is so if more than `share` of the values look like those, not counting placeholders.
    """
    readings = {value: _looks_like(value) for value in dict.fromkeys(values)}
    counts = Counter(readings[value] for value in values)
    if counts["dates"] + counts["numbers"] <= share * (len(values) - counts["nothing"]):
        return None
    noun = max(("dates", "numbers"), key=counts.__getitem__)
    samples = [value for value, reading in readings.items() if reading == noun]
    odd = [value for value, reading in readings.items() if reading in ("nothing", "words")]
    remedy = f"pd.to_datetime(df[{name!r}], format=...)"
    if noun == "numbers":
        remedy = f"pd.to_numeric(df[{name!r}], errors='coerce'), or read the file with na_values="
        # Coercion would turn a number with a separator or a symbol into NaN.
        if formatted := [v for v in samples if not _PLAIN_NUMBER.fullmatch(str(v).strip())]:
            samples = formatted
            remedy = f"pd.to_numeric(df[{name!r}].str.replace(...)) to remove the symbols, or read "
            remedy += "the file with thousands= or decimal="
    others = f", along with {listing(odd, 3)}" if odd else ""
    return (
        f"Column {name!r} holds {noun} as text, such as {samples[0]!r}{others}. "
        f"Convert it with {remedy}."
    )


def not_numbers_error(series: pd.Series, name: str) -> DataError:
    """Return the error for text where numbers are needed."""
    values = list(dict.fromkeys(map(str, series.dropna().iloc[:20_000])))[:_SAMPLE_VALUES]
    if message := _misread_message(name, values):
        return DataError(message)
    return DataError(
        f"Column {name!r} holds text, such as {values[0]!r}, where numbers are needed. Use a "
        f"numeric column, or a comparison such as I({quoted(name)} == {values[0]!r})."
    )


def _are_codes(values: list[str]) -> bool:
    """Return whether text is codes such as ZIP codes, which only look like numbers.

    Some must have leading zeros, and most must be digits padded to the same lengths as those.
    """
    lengths = {len(value.partition("-")[0]) for value in values if re.match(r"0\d", value)}
    codes = [v for v in values if _CODE.fullmatch(v) and len(v.partition("-")[0]) in lengths]
    return bool(codes) and 2 * len(codes) > sum(_looks_like(v) != "nothing" for v in values)


def is_misread(values: Sequence[object]) -> bool:
    """Return whether most of some text looks like numbers or dates."""
    return _misread_message("", values) is not None


def check_not_misread(values: list[str], name: str) -> None:
    """Raise if most of some text looks like numbers or dates, and not like codes."""
    if not _are_codes(values) and (message := _misread_message(name, values)):
        raise DataError(message)


def _some_levels(levels: pd.Index) -> list[object]:
    return levels[:: math.ceil(len(levels) / _SAMPLE_VALUES) or 1].tolist()


def misread_message(levels: pd.Index, some_rows: Sequence[object], name: str) -> str | None:
    """Return a message if a column's levels are really numbers or dates, and not codes."""
    values = _some_levels(levels)
    if _are_codes([str(value).strip() for value in values]):
        return None
    return _numbers_or_dates_message(values, some_rows, name)


def _numbers_or_dates_message(
    values: list[object], some_rows: Sequence[object], name: str
) -> str | None:
    """Return a message if some of a column's levels, or nearly all of its rows, look like those."""
    # A few rare words, such as "refused", do not make a category of a column of numbers.
    return _misread_message(name, values) or _misread_message(name, some_rows, 0.9)


def units_message(levels: pd.Index, name: str, repeats: bool) -> str | None:
    """Return a message if nearly all of a column's levels are numbers with a unit, as 12 kg.

    Several units are suspected only if the text hardly `repeats`, unlike codes such as 1A and 1B.
    """
    values = _some_levels(levels)
    matches = [match for value in values if (match := _WITH_UNIT.fullmatch(_folded(value)))]
    units = Counter(match[1] for match in matches)
    commonest = units.most_common(1 if repeats else _MOST_UNITS)
    if sum(count for _, count in commonest) <= 0.9 * len(values):
        return None
    rescale = ", and bring the values to one scale" * (len(units) > 1)
    return (
        f"Column {name!r} holds numbers as text with a unit, such as {matches[0][0]!r}. Convert it "
        f"with pd.to_numeric(df[{name!r}].str.replace(...)) to remove the unit{rescale}."
    )


def quarters_message(levels: pd.Index, name: str) -> str | None:
    """Return a message if all of a column's levels are quarters of years, as 1950Q1 is."""
    if not all(_QUARTER.fullmatch(_folded(value)) for value in _some_levels(levels)):
        return None
    return (
        f"Column {name!r} holds quarters as text, such as {levels[0]!r}. Convert it with "
        f"pd.PeriodIndex(df[{name!r}].str.replace(' ', ''), freq='Q').to_timestamp()."
    )


def check_bare_text(
    levels: pd.Index, some_rows: Sequence[object], rows: int, name: str, term: str
) -> None:
    """Refuse text, not wrapped in C(), that is unlikely to be a category.

    It may be numbers or dates that were read as text, or an identifier. `some_rows` is a sample of
    the column, and `rows` is its length.
    """
    values = _some_levels(levels)
    if _are_codes([str(value).strip() for value in values]):
        return
    otherwise = f"If each value really is a category, write C({term})."
    if message := _numbers_or_dates_message(values, some_rows, name):
        raise DataError(f"{message} {otherwise}")
    if rows >= _ENOUGH_ROWS and len(levels) > 0.9 * rows:
        raise DataError(
            f"Column {name!r} holds text that differs in nearly every row, such as {values[0]!r}. "
            f"Convert it to numbers, or leave it out. {otherwise}"
        )


def check_names(levels: pd.Index, name: str) -> None:
    """Refuse levels that would share a name, such as 1 and '1'."""
    if levels.inferred_type.startswith("mixed") and (pair := _first_collision(levels, str)):
        raise DataError(
            f"{name!r} has both {pair[0]!r} and {pair[1]!r} as levels. Convert the column to one "
            "type, for example with .astype(str)."
        )


def check_spellings(levels: pd.Index, name: str, term: str) -> None:
    """Refuse bare text with levels that look like one level."""
    if pair := _first_collision(levels, normalised_spelling):
        shown = map(ascii if _folded(pair[0]) != _folded(pair[1]) else repr, pair)
        raise DataError(
            f"Levels of {name!r} differ only by case, spaces, stray marks or Unicode form: "
            f"{' and '.join(shown)}. To merge them, clean the column, as with "
            ".str.normalize('NFKC').str.strip().str.lower(). To keep them apart, write "
            f"C({term}) or use the category dtype."
        )


def normalised_spelling(value: object) -> str:
    """Return text without its case, spaces, stray marks, or choice among equal Unicode forms."""
    text = str(value)
    if not text.isalnum() or not text.isascii():
        text = unicodedata.normalize("NFKD", text).strip()
        text = _STRAY.sub(lambda match: match[1] or "", text) or text
    return "".join(text.casefold().split())


def _first_collision(
    levels: pd.Index, key: Callable[[object], str]
) -> tuple[object, object] | None:
    """Return the first two levels that have the same key, or None."""
    seen: dict[str, object] = {}
    for level in levels.tolist():
        earlier = seen.setdefault(key(level), level)
        if earlier is not level:
            return earlier, level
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
    """Return a column's name as a formula must write it."""
    if "`" in name or not name:
        return f"Q({name!r})"
    return name if name.isidentifier() else f"`{name}`"


def unknown_column_error(
    name: str, columns: Sequence[str], first_cells: Sequence[str]
) -> DataError:
    """Return the error for a column that the data lacks, with the likeliest cause."""
    return UnknownColumnError(f"No column {name!r}. {_why_absent(name, columns, first_cells)}")


def _why_absent(name: str, columns: Sequence[str], first_cells: Sequence[str]) -> str:
    """Guess the cause: a different case, a wrong header row or separator, or else a typo."""
    alike = [column for column in columns if _bare(column) == _bare(name)]
    if alike:
        return (
            f"There is {alike[0]!r}, which differs by case or spaces. Write {quoted(alike[0])}, "
            "or rename the column."
        )
    unsplit = _unsplit_header(name, columns)
    unnamed = any(re.match(r"Unnamed: [1-9]", column) for column in columns)
    if any(_has_field(cell, name) for cell in first_cells) or (unnamed and not unsplit):
        return (
            f"The columns are {listing(columns, 4)}, so a title or other lines may lie above the "
            "header row. Read the file with skiprows= or header=."
        )
    if unsplit:
        separator = next((mark for mark in ";\t|," if mark in unsplit), " ")
        return (
            f"One column is named {unsplit!r}, so the file was probably read with the wrong "
            f"separator. Read it with sep={separator!r}."
        )
    if len(columns) > 1 and all(_NUMBER.fullmatch(column) for column in columns):
        return (
            f"The columns are {listing(columns, 4)}, so the header row may be missing. Read the "
            "file with names=, or write such a name in backticks."
        )
    return nearest(name, columns)


def _unsplit_header(name: str, columns: Sequence[str]) -> str | None:
    """Return a column's name that looks like a whole header line, such as "price;area"."""
    for column in columns:
        if re.search(r"[;\t|]|,.*,", column) and _has_field(column, name):
            return column
    if len(columns) == 1 and (re.search(r"[;\t|,]", columns[0]) or _has_field(columns[0], name)):
        return columns[0]
    return None


def _has_field(line: str, name: str) -> bool:
    """Return whether a line has the name as a field, when it is split at any usual separator."""
    fields = *re.split(r"[;\t|,]", line), *re.split(r"\s+", line)
    return _bare(name) in map(_bare, fields)


def _bare(name: str) -> str:
    """Strip a name of its case, spaces, underscores, quotes and misdecoded byte order mark."""
    return re.sub(r"[\s_]|ï»¿", "", _folded(name)).strip("\"'")
