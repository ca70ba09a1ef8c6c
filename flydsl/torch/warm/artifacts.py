"""Has `torch.compiler.save_cache_artifacts()` carry the entries of our disk cache that this process has used.

They travel as AOTAutograd's entries, under keys of their own. PyTorch loads those even before flydsl is imported,
whereas one kind that it does not know would make it refuse all the artifacts.
"""

from __future__ import annotations

import contextlib
import os
import zlib
from pathlib import Path

from flydsl.torch import private


class Artifacts:
    """A `cache.Mirror`."""

    def keep(self, name: str, content: bytes) -> None:
        """PyTorch holds it for as long as the process lives."""
        private.record_artifact("aot_autograd", f"flydsl-{name}", zlib.compress(content, 1))

    def find(self, name: str) -> bytes | None:
        """What `load_cache_artifacts()` wrote last. It is under /tmp, where another user's files do not count."""
        with contextlib.suppress(OSError, zlib.error):
            found = [(path.stat(), path) for path in Path(private.artifact_folder(f"flydsl-{name}")).iterdir()]
            own = [(status.st_mtime_ns, path) for status, path in found if status.st_uid == os.getuid()]
            return zlib.decompress(max(own)[1].read_bytes()) if own else None
        return None
