"""Shows the stages of a compilation, as the environment asks."""

from __future__ import annotations

import itertools
import logging
import os
import re
import sys

from flydsl.errors import ArgumentError
from flydsl.runtime import environment

_log = logging.getLogger("flydsl")


def wanted() -> bool:
    return any(map(environment.flag, ("FLYDSL_DUMP_IR", "FLYDSL_DEBUG_DUMP_ASM", "FLYDSL_DEBUG_PRINT_AFTER_ALL")))


def configure_logging() -> None:
    level = os.environ.get("FLYDSL_DEBUG_LOG_LEVEL", "").upper()
    if not level:
        return
    if level not in logging.getLevelNamesMapping():
        raise ArgumentError(f"FLYDSL_DEBUG_LOG_LEVEL: {level!r} is not DEBUG, INFO, WARNING or ERROR")
    _log.setLevel(level)
    if not _log.hasHandlers():
        _log.addHandler(logging.StreamHandler())


class Dump:
    """One kernel's folder, whose files are numbered in the order of the stages."""

    def __init__(self, kernel: str, target: str, digest: str) -> None:
        name = re.sub(r"[^\w-]", "_", kernel, flags=re.ASCII)[:100]
        self._folder = environment.folder("FLYDSL_DUMP_DIR", "~/.flydsl/debug") / f"{name}.{target}.{digest[:8]}"
        self._numbers = itertools.count()

    def __call__(self, stage: str, text: str) -> None:
        if environment.flag("FLYDSL_DEBUG_PRINT_AFTER_ALL"):
            print(f"// ----- {self._folder.name}: {stage} -----\n{text}", file=sys.stderr)
        is_assembly = stage.startswith("assembly")
        if environment.flag("FLYDSL_DUMP_IR") or (is_assembly and environment.flag("FLYDSL_DEBUG_DUMP_ASM")):
            try:
                self._folder.mkdir(parents=True, exist_ok=True)
                (self._folder / f"{next(self._numbers):02}_{stage}").write_text(text, encoding="utf-8")
            except OSError as error:
                raise ArgumentError(f"FLYDSL_DUMP_DIR: cannot write to {self._folder}: {error}") from error
