"""Saving and loading a model's file: its envelope, its checksum and its format version.

A file is one JSON object, with the keys "format", "sha256", "version" and "model". The content of
an older version is migrated to the present one before it is read.
"""

import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lsqformula import limits
from lsqformula.errors import ModelFileError, check_limit
from lsqformula.results.model import Model
from lsqformula.storage import version_1, version_2
from lsqformula.storage.models import ModelReader, ModelWriter
from lsqformula.storage.values import check

FORMAT, VERSION = "lsqformula model", 3
_CONTENT = b',"model":'
# Reading costs about half as much as writing, which is worth it up to this size.
_READ_BACK_BYTES = 10_000_000
# What reading can raise when the content is not that of a model.
_MALFORMED = (
    ValueError,
    LookupError,
    TypeError,
    AttributeError,
    ArithmeticError,
    RecursionError,
    AssertionError,
)
Location = str | os.PathLike[str]


def write_atomically(path: Location, *parts: str | bytes) -> None:
    """Write a file whole or not at all, by renaming a finished draft over it."""
    target = Path(path).expanduser().resolve()
    draft = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with open(draft, "xb") as file:
            if target.exists():
                shutil.copymode(target, draft)
            file.writelines(part.encode() if isinstance(part, str) else part for part in parts)
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        draft.unlink(missing_ok=True)


def _canonical_json(content: object) -> bytes:
    """Encode some content in the one spelling of JSON that its checksum is taken of."""
    return json.dumps(content, separators=(",", ":"), sort_keys=True, allow_nan=False).encode()


def _checksum(content: bytes | memoryview) -> str:
    """Return the SHA-256 of the content, which shows a truncated or edited file."""
    return hashlib.sha256(content).hexdigest()


def save(record: object, path: Location) -> None:
    """Write a `Model`, or a record that holds several, to a file."""
    content = _canonical_json(ModelWriter().record(record))
    if len(content) <= _READ_BACK_BYTES:
        _check_that_it_opens(content)
    # The envelope is spliced around the content, which is so encoded only once.
    head = _canonical_json({"format": FORMAT, "sha256": _checksum(content)})[:-1]
    write_atomically(path, head, b',"version":%d' % VERSION, _CONTENT, content, b"}\n")


def _check_that_it_opens(content: bytes) -> None:
    """Read new content back, so as to fail while the fit is still at hand if it would not open."""
    try:
        ModelReader(None).value(json.loads(content))
    except _MALFORMED as error:
        raise ModelFileError(
            f"This model cannot be saved, as its file would not open ({error}). That is a fault in "
            "lsqformula; please report it."
        ) from error


def load(
    path: Location, context: Mapping[str, Any], kind: Any = Model, check_functions: bool = True
) -> Any:
    """Read a file of any version, which must hold a record of this `kind`.

    `context` has the user's own functions by name, and `check_functions` tests that they are
    unchanged. Whatever is wrong with the content is raised as `ModelFileError`.
    """
    file = Path(path).expanduser()
    what = f"{str(path)!r} has {{}} bytes"
    check_limit(file.stat().st_size, limits.FILE_BYTES, what, "It is not a saved model.")
    text = file.read_bytes()
    try:
        saved = json.loads(text)
        ours = saved["format"] == FORMAT and isinstance(saved["version"], int)
        check(ours and saved["version"] >= 1, "it has another format")
        if saved["version"] > VERSION:
            raise ModelFileError(
                f"{str(path)!r} has format version {saved['version']}, which is newer than the "
                f"version {VERSION} that this release reads. Upgrade lsqformula."
            )
        content = saved["model"]
        as_written = memoryview(text)[text.find(_CONTENT) + len(_CONTENT) : -2]
        if saved["sha256"] != _checksum(as_written):  # the file may only have been reformatted
            intact = saved["sha256"] == _checksum(_canonical_json(content))
            check(intact, "its checksum shows that it was altered")
        reader = ModelReader(context, check_functions)
        if saved["version"] == 1:
            content = version_1.migrate(content, ModelWriter(), reader)
        elif saved["version"] == 2:
            content = version_2.migrate(content)
        record = reader.value(content)
        check(isinstance(record, kind), "it holds something else")
    except ModelFileError:
        raise
    except _MALFORMED as error:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
        raise ModelFileError(
            f"{str(path)!r} is truncated, malformed or not a saved model ({reason}). Save the fit "
            "again."
        ) from error
    return record
