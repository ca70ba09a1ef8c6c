"""A layout's picture as Typst source."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

from flydsl.dsl.layout import make_layout
from flydsl.dsl.mma.atom import MmaAtom
from flydsl.dsl.mma.tiled import make_tiled_mma
from flydsl.errors import ArgumentError

_PAGE = "#set page(width: auto, height: auto, margin: 1em)\n"
_started: set[str] = set()  # the files that this process has written to


def print_typst(arg: Any, *, file: str | os.PathLike[str] | None = None) -> None:
    """Prints the picture that a notebook shows of a layout, an MMA atom, a tiled MMA or a tiled copy.

    With `file`, a process's first picture replaces the file, and each later one adds a page.
    """
    shown = make_tiled_mma(arg, make_layout((1, 1, 1))) if isinstance(arg, MmaAtom) else arg
    picture = shown._repr_svg_() if hasattr(shown, "_repr_svg_") else None
    if picture is None:
        raise ArgumentError(f"arg: {arg!r} is not a static layout, MMA or tiled copy that is small enough to draw")
    page = f'#pagebreak(weak: true)\n#image(bytes({json.dumps(picture, ensure_ascii=False)}), format: "svg")\n'
    if file is None:
        return print(_PAGE + page, end="")
    path = os.path.abspath(file)
    with Path(path).open("a" if path in _started else "w", encoding="utf-8") as stream:
        stream.write(page if path in _started else _PAGE + page)
    _started.add(path)
