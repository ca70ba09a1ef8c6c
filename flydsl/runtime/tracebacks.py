"""Shortens the traceback of a user's mistake to the user's own lines."""

from __future__ import annotations

from pathlib import Path

from flydsl.errors import CompileError, FlyError
from flydsl.runtime import environment

_PACKAGE = Path(__file__).resolve().parents[1]


def hide_own_frames(error: FlyError) -> None:
    """Drops flydsl's frames below the one that caught `error`. A `CompileError` may be its fault, and keeps them."""
    kept = error.__traceback__
    if kept is None or isinstance(error, CompileError) or environment.flag("FLYDSL_DEBUG_SHOW_STACKTRACE"):
        return
    entry, kept.tb_next = kept.tb_next, None
    while entry is not None:
        following = entry.tb_next
        if not Path(entry.tb_frame.f_code.co_filename).resolve().is_relative_to(_PACKAGE):
            entry.tb_next, kept.tb_next, kept = None, entry, entry
        entry = following
