"""The disk cache: one checksummed JSON file for each entry. Any trouble with it is a miss, never an error."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import logging
import re
from pathlib import Path
from typing import Any

from flydsl.files import write_atomically
from flydsl.runtime import environment

KINDS = ("binaries", "launchers", "tuning")
_log = logging.getLogger("flydsl")


def digest(*parts: object) -> str:
    """`parts` must have a `repr` that is the same in every process."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()


@functools.cache
def compiler_fingerprint() -> str:
    """Changes with any line of flydsl, and with the versions of MLIR and LLVM."""
    from importlib import metadata

    package, total = Path(__file__).resolve().parents[1], hashlib.sha256()
    for path in sorted(package.rglob("*.py")):
        total.update(path.relative_to(package).as_posix().encode() + b"\0" + path.read_bytes())
    for distribution in ("llvmlite", "xtc-mlir-python-bindings"):
        with contextlib.suppress(metadata.PackageNotFoundError):
            total.update(metadata.version(distribution).encode())
    return total.hexdigest()


def folder() -> Path:
    return environment.folder("FLYDSL_RUNTIME_CACHE_DIR", "~/.flydsl/cache")


def entries() -> list[Path]:
    """The cache's own files, and nothing else that may share its folder."""
    found = (path for kind in KINDS for path in (folder() / kind).glob("*.json"))
    return sorted(path for path in found if re.fullmatch("[0-9a-f]{64}", path.stem))


def _path(kind: str, key: str) -> Path | None:
    if not environment.flag("FLYDSL_RUNTIME_ENABLE_CACHE", default=True):
        return None
    return folder() / kind / f"{digest(compiler_fingerprint(), key)}.json"


def _checksum(path: Path, body: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + body).hexdigest().encode()  # the name too: an entry fits one key


def load(kind: str, key: str) -> Any | None:
    path = _path(kind, key)
    if path is None:
        return None
    try:
        checksum, _, body = path.read_bytes().partition(b"\n")
    except OSError:
        return None
    if checksum != _checksum(path, body):
        _log.warning("rebuilding the damaged cache entry %s", path)
        return None
    return json.loads(body)


def store(kind: str, key: str, value: Any) -> None:
    path = _path(kind, key)
    if path is None:
        return
    body = json.dumps(value).encode()
    try:
        write_atomically(path, _checksum(path, body) + b"\n" + body)
    except OSError as error:
        _log.info("cannot write the cache entry %s: %s", path, error)
