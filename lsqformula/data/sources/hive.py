"""The columns that folder names such as year=2024 give a Parquet file, which Hive calls keys.

A name holds only text. So a key gets the type that pandas noted in the files' metadata, or else the
one that all its values spell.
"""

import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

from lsqformula.data.sources.arrow import pa

# Without leading zeros, which mark a code such as a ZIP code.
_NUMBER = re.compile(r"-?(0|[1-9]\d*)(\.\d+)?([eE][-+]\d+)?")
_DATE = re.compile(r"\d{4}-\d\d-\d\d")
_NO_VALUE = "__HIVE_DEFAULT_PARTITION__"


def folder_keys(base: str, files: list[str], notes: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Return each file's Hive partition keys, such as year=2024, as Arrow scalars by name.

    `notes` holds pandas' metadata for each column, which may give a key's type.
    """
    texts = []
    for file in files:
        folders = [] if file == base else file.removeprefix(f"{base}/").split("/")[:-1]
        pairs = (folder.split("=", 1) for folder in folders if "=" in folder)
        texts.append({unquote(name): unquote(text) for name, text in pairs})
    values = {}
    for name in dict.fromkeys(name for keys in texts for name in keys):
        distinct = sorted({keys[name] for keys in texts if name in keys})
        values[name] = dict(zip(distinct, _parse_key(distinct, notes.get(name, {}))))
    return [{name: values[name][text] for name, text in keys.items()} for keys in texts]


def _parse_key(texts: list[str], note: Mapping[str, Any]) -> Any:
    """Parse one key's values as the type that pandas noted, or else the one that they all spell."""
    present = set(texts) - {_NO_VALUE, "NULL"}  # as DuckDB once wrote it
    strings = pa.array([text if text in present else None for text in texts], pa.string())
    for kind in _possible_types(present, note):
        try:
            values = strings.cast(kind)
        except pa.ArrowInvalid:
            continue
        if len(values.drop_null().unique()) == len(present):  # unlike the versions 1.1 and 1.10
            return values
    return pa.array([None if text == _NO_VALUE else text for text in texts], pa.string())


def _possible_types(texts: set[str], note: Mapping[str, Any]) -> list[Any]:
    """Return the Arrow types other than text to try for a key's values, the likeliest first."""
    stored = {note.get("pandas_type"), note.get("numpy_type")}
    if stored & {"unicode", "str", "string"}:
        return []
    if stored & {"float32", "float64"}:
        return [pa.float32() if "float32" in stored else pa.float64()]
    if all(map(_NUMBER.fullmatch, texts)):
        whole = all(text.lstrip("-").isdigit() for text in texts)
        return [pa.int64() if whole else pa.float64()]
    if {text.lower() for text in texts} <= {"true", "false"}:
        return [pa.bool_()]
    if all(map(_DATE.match, texts)):
        zone = (note.get("metadata") or {}).get("timezone") or "UTC"
        times = (pa.timestamp(unit, tz) for tz in (None, zone) for unit in ("us", "ns"))
        return [pa.date32(), *times]
    return []
