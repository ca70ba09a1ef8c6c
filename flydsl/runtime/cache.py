"""The disk cache: one checksummed JSON file for each entry. Any trouble with it is a miss, never an error."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import logging
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

from flydsl.errors import ArgumentError, FlyError
from flydsl.files import write_atomically
from flydsl.runtime import environment
from flydsl.runtime.export.forms import MISREAD

KINDS = ("binaries", "graphs", "launchers", "programs", "tuning")
DEFAULT_MIB = 1024
SLACK = 0.1  # the share of the limit that eviction leaves free
_log = logging.getLogger("flydsl")
_unmeasured: dict[Path, int] = {}  # for each folder, the bytes that this process has written since it last evicted


class Mirror(Protocol):
    """A second place for entries, which gets each one that is used, and is asked for each one that is missing."""

    def keep(self, name: str, content: bytes) -> None: ...

    def find(self, name: str) -> bytes | None: ...


mirrors: list[Mirror] = []


def digest(*parts: object) -> str:
    """`parts` must have a `repr` that is the same in every process."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()


@functools.cache
def compiler_fingerprint() -> str:
    """Changes with any line of flydsl, and with the versions of MLIR and LLVM."""
    from importlib import metadata

    package, total = Path(__file__).resolve().parents[1], hashlib.sha256()
    for path in sorted({*package.rglob("*.py"), *(package / "kernels").rglob("*.py")}):  # a search follows no link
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


def is_enabled() -> bool:
    return environment.flag("FLYDSL_RUNTIME_ENABLE_CACHE", default=True)


def _path(kind: str, key: str) -> Path | None:
    return folder() / kind / f"{digest(compiler_fingerprint(), key)}.json" if is_enabled() else None


def _checksum(path: Path, body: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + body).hexdigest().encode()  # the name too: an entry fits one key


def has(kind: str, key: str) -> bool:
    """Whether there is an entry, which may yet prove to be damaged."""
    return (path := _path(kind, key)) is not None and os.path.exists(path)


def load(kind: str, key: str, read: Callable[[Any], Any] = lambda value: value) -> Any | None:
    """What `read` makes of the entry. One that it cannot read is a miss."""
    path = _path(kind, key)
    if path is None:
        return None
    try:
        content = path.read_bytes()
    except OSError:
        content = next(filter(None, (mirror.find(path.stem) for mirror in mirrors)), b"")
        if not content:
            return None
    checksum, _, body = content.partition(b"\n")
    try:
        if checksum != _checksum(path, body):
            raise ValueError("its checksum does not match")
        value = read(json.loads(body))
    except (FlyError, *MISREAD) as error:
        _log.warning("rebuilding the damaged cache entry %s (%.200s)", path, error)
        return None
    with contextlib.suppress(OSError):
        os.utime(path)  # eviction goes by the time of last use
    for mirror in mirrors:
        mirror.keep(path.stem, content)
    return value


def store(kind: str, key: str, value: Any) -> None:
    path = _path(kind, key)
    if path is None:
        return
    body, most = json.dumps(value).encode(), limit()
    content = _checksum(path, body) + b"\n" + body
    for mirror in mirrors:
        mirror.keep(path.stem, content)
    try:
        write_atomically(path, content)
    except OSError as error:
        _log.info("cannot write the cache entry %s: %s", path, error)
        return
    # Measuring reads the whole folder, so a process does it at its first write, and then only now and again.
    root = folder()
    _unmeasured[root] = _unmeasured.get(root, most) + len(body)
    if _unmeasured[root] >= most * SLACK:
        _unmeasured[root] = 0
        _evict(int(most * (1 - SLACK)))


def limit() -> int:
    """In bytes."""
    text = os.environ.get("FLYDSL_RUNTIME_CACHE_MIB", "").strip() or str(DEFAULT_MIB)
    if not re.fullmatch("[0-9]{1,12}", text):
        raise ArgumentError(f"FLYDSL_RUNTIME_CACHE_MIB: {text!r} is not a whole number of MiB")
    return int(text) << 20


def _evict(room: int) -> None:
    """Keeps tuning results, which are small and took long to find, and then whatever was used last."""
    found = []
    for path in entries():
        with contextlib.suppress(OSError):  # another process may be evicting too
            status = path.stat()
            found.append((path.parent.name == "tuning", status.st_mtime_ns, status.st_size, path))
    for *_, size, path in sorted(found, reverse=True):
        room -= size
        if room < 0:
            with contextlib.suppress(OSError):
                path.unlink()
