"""Writing files."""

from __future__ import annotations

import contextlib
import os
import stat
import tempfile
from pathlib import Path


def write_atomically(path: Path, data: bytes) -> None:
    """A reader sees the old file or the new one, whole. The new one has the old one's permissions."""
    if path.exists() and not path.is_file():  # a device or a pipe must not be replaced
        path.write_bytes(data)
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".writing-") as drafts:
        draft = Path(drafts, path.name)
        draft.write_bytes(data)
        with contextlib.suppress(FileNotFoundError):
            _take_over_access(draft, path.stat())
        draft.replace(path)


def _take_over_access(draft: Path, old: os.stat_result) -> None:
    for owner in (old.st_uid, -1):  # only root may give a file away
        with contextlib.suppress(OSError):
            os.chown(draft, owner, old.st_gid)
    mode = stat.S_IMODE(old.st_mode) & 0o777
    draft.chmod(mode if draft.stat().st_gid == old.st_gid else mode & ~stat.S_IRWXG)
