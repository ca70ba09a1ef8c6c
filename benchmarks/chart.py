"""A bar chart in SVG: speed as a share of the floor where a GPU was timed, and else cold compile times."""

from __future__ import annotations

from typing import Any
from xml.sax.saxutils import escape

_LEFT, _PLOT, _TOP, _BAR, _GAP = 190, 520, 62, 11, 9
_COLOURS = ("#1f6feb", "#9aa4b2", "#d9822b")

Bars = dict[str, dict[str, tuple[float, str]]]  # workload -> series -> (length, label)


def draw(machine: dict[str, Any], rows: dict[str, dict[str, Any]]) -> str:
    bars: Bars = {}
    for name, row in rows.items():
        if row["status"] == "ok" and "microseconds" in row:
            times = {"flydsl": row["microseconds"]}
            if row["peers"]:
                times["best peer"] = min(row["peers"].values())
            bars[name] = {series: (row["floor"] / time, f"{time:.0f} µs") for series, time in times.items()}
    if bars:
        return _bar_chart(f"Speed as a share of the floor on {machine['gpu']} (longer is better)", "floor", bars)
    for name, row in rows.items():
        seconds = {target: each["seconds"] for target, each in row.get("compile", {}).items() if "seconds" in each}
        if seconds:
            bars[name] = {target: (time, f"{time:.2f} s") for target, time in seconds.items()}
    return _bar_chart("Cold compile time (shorter is better)", "1 s", bars)


def _text(x: float, y: float, content: str, attributes: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" {attributes}>{escape(content)}</text>'


def _bar_chart(title: str, unit: str, bars: Bars) -> str:
    series = list(dict.fromkeys(name for group in bars.values() for name in group))
    colours = dict(zip(series, _COLOURS, strict=False))
    scale = _PLOT / max([1.0, *(length for group in bars.values() for length, _ in group.values())])
    parts = [_text(12, 22, title, 'font-size="15" font-weight="bold"')]
    for position, (name, colour) in enumerate(colours.items()):
        x = _LEFT + 110 * position
        parts += [f'<rect x="{x}" y="34" width="{_BAR}" height="{_BAR}" fill="{colour}"/>', _text(x + 16, 44, name)]
    y = _TOP
    for workload, group in bars.items():
        parts.append(_text(_LEFT - 8, y + len(group) * _BAR / 2 + 4, workload, 'text-anchor="end"'))
        for name, (length, label) in group.items():
            width = length * scale
            parts.append(f'<rect x="{_LEFT}" y="{y}" width="{width:.1f}" height="{_BAR - 1}" fill="{colours[name]}"/>')
            parts.append(_text(_LEFT + width + 4, y + _BAR - 2, label, 'font-size="10"'))
            y += _BAR
        y += _GAP
    mark = _LEFT + scale
    parts.append(f'<path d="M{mark:.1f} {_TOP - 6}V{y}" stroke="#57606a" stroke-dasharray="3 3"/>')
    parts.append(_text(mark, _TOP - 10, unit, 'text-anchor="middle"'))
    size = f'width="{_LEFT + _PLOT + 70}" height="{y + 8}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    return "\n".join([opening, f'<rect {size} fill="white"/>', *parts, "</svg>"])
