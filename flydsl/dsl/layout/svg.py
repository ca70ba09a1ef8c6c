"""Pictures of layouts, which notebooks show through `_repr_svg_`."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from html import escape
from typing import TYPE_CHECKING

from flydsl.dsl.layout import tuples
from flydsl.dsl.layout.leaves import show

if TYPE_CHECKING:
    from flydsl.dsl.layout.types import AnyLayout, Layout

# The lines of text in a cell, and a number that picks its colour.
Cell = tuple[Sequence[str], int]
Grid = Mapping[tuple[int, int], Cell]

MOST_CELLS = 16384
_WIDTH, _HEIGHT, _MARGIN, _LINE = 40, 30, 36, 12
_COLOURS = ("#cfe3f7", "#fde0c5", "#d3eecd", "#f9d2d4", "#e3d9f2", "#fbf2c0", "#cdeeec", "#e6e2dc")


def _text(x: float, y: float, words: object, anchor: str = "middle") -> str:
    return f'<text x="{x:g}" y="{y:g}" text-anchor="{anchor}" dominant-baseline="central">{escape(str(words))}</text>'


def draw_grid(title: str, rows: int, columns: int, cells: Grid) -> str:
    width, height = max(2 * _MARGIN + columns * _WIDTH, _MARGIN + 7 * len(title)), 2 * _MARGIN + rows * _HEIGHT
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}"'
        ' font-family="monospace" font-size="11">',
        f'<rect width="{width}" height="{height}" fill="white"/>',
        _text(_MARGIN, _LINE, title, "start"),
    ]
    top = _MARGIN + _LINE
    parts += [_text(_MARGIN - 6, top + (row + 0.5) * _HEIGHT, row, "end") for row in range(rows)]
    parts += [_text(_MARGIN + (column + 0.5) * _WIDTH, top - 9, column) for column in range(columns)]
    for (row, column), (lines, colour) in sorted(cells.items()):
        x, y = _MARGIN + column * _WIDTH, top + row * _HEIGHT
        fill = _COLOURS[colour % len(_COLOURS)]
        parts.append(f'<g data-row="{row}" data-column="{column}">')
        parts.append(f'<rect x="{x}" y="{y}" width="{_WIDTH}" height="{_HEIGHT}" fill="{fill}" stroke="#555"/>')
        first = y + (_HEIGHT - _LINE * (len(lines) - 1)) / 2
        parts += [_text(x + _WIDTH / 2, first + _LINE * number, line) for number, line in enumerate(lines)]
        parts.append("</g>")
    return "\n".join([*parts, "</svg>"])


def draw_layout(layout: AnyLayout) -> str | None:
    """Mode 0 down and the other modes across, with each offset. None if run-time values or size prevent it."""
    if not layout.is_static or not 0 < tuples.product(layout.extents) <= MOST_CELLS:
        return None
    rows = tuples.product(layout.extents[0]) if layout.rank > 1 else 1
    columns = tuples.product(layout.extents) // rows
    cells = {}
    for index in range(rows * columns):
        offset = layout.offset_of(index)
        cells[index % rows, index // rows] = ([show(offset)], sum(tuples.flatten(offset)))
    return draw_grid(layout.notation(), rows, columns, cells)


def draw_ownership(title: str, layout_tv: Layout, tile: Sequence[int]) -> str | None:
    """A tile with the thread and value at each position; of several owners, the lowest."""
    threads, values = (tuples.product(mode.extents) for mode in layout_tv)
    if threads * values > MOST_CELLS:
        return None
    rows = tile[0] if len(tile) > 1 else 1
    cells: dict[tuple[int, int], Cell] = {}
    for thread in range(threads):
        for value in range(values):
            column, row = divmod(layout_tv.offset_of((thread, value)), rows)
            cells.setdefault((row, column), ([f"T{thread}", f"V{value}"], thread))
    return draw_grid(title, rows, tuples.product(tuple(tile)) // rows, cells)


def side_by_side(pictures: Sequence[str]) -> str | None:
    """Several of these pictures as one."""
    parts, width, height = [], 0, 0
    for picture in pictures:
        own_width, own_height = map(int, re.findall(r'(?:width|height)="(\d+)"', picture)[:2])
        parts.append(f'<g transform="translate({width},0)">{picture}</g>')
        width, height = width + own_width, max(height, own_height)
    start = f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}">'
    return "\n".join([start, *parts, "</svg>"]) if parts else None
