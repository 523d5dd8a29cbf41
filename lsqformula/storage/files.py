"""The envelope around a saved model, and writing a file all at once or not at all."""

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
from lsqformula.storage import records
from lsqformula.storage.values import check

FORMAT, VERSION = "lsqformula model", 1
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


def write_atomically(path: Location, text: str) -> None:
    target = Path(path).expanduser().resolve()
    draft = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with open(draft, "x", encoding="utf-8") as file:
            if target.exists():
                shutil.copymode(target, draft)
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        draft.unlink(missing_ok=True)


def _compact(content: Any) -> str:
    return json.dumps(content, separators=(",", ":"), sort_keys=True, allow_nan=False)


def _checksum(content: Any) -> str:
    return hashlib.sha256(_compact(content).encode()).hexdigest()


def save(model: Model, path: Location) -> None:
    content = records.write(model)
    saved = {"format": FORMAT, "version": VERSION, "sha256": _checksum(content), "model": content}
    write_atomically(path, _compact(saved) + "\n")


def load(path: Location, context: Mapping[str, Any]) -> Model:
    file, what = Path(path).expanduser(), f"{str(path)!r} has {{}} bytes"
    check_limit(file.stat().st_size, limits.FILE_BYTES, what, "It is not a saved model.")
    try:
        saved = json.loads(file.read_bytes())
        ours = saved["format"] == FORMAT and isinstance(saved["version"], int)
        check(ours and saved["version"] >= 1, "it has another format")
        if saved["version"] > VERSION:
            raise ModelFileError(
                f"{str(path)!r} has format version {saved['version']}, which is newer than the "
                f"version {VERSION} that this release reads. Upgrade lsqformula."
            )
        intact = saved["sha256"] == _checksum(saved["model"])
        check(intact, "its checksum shows that it was altered")
        model = records.read(saved["model"], context)
        _ = model.theta, model.covariance and model.bse
    except ModelFileError:
        raise
    except _MALFORMED as error:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
        raise ModelFileError(
            f"{str(path)!r} is truncated, malformed or not a saved model ({reason}). Save the fit "
            "again."
        ) from error
    return model
