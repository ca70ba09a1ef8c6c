"""The graph as SVG, from top to bottom, with each value in the colour of the kernel that computes it."""

from __future__ import annotations

import itertools
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from xml.etree.ElementTree import Element, SubElement, tostring

from flydsl.graph.ir.core import Value
from flydsl.graph.ir.nodes import operation
from flydsl.schedule.pipeline import Scheduled

COLOURS = ("#a6cee3", "#fdbf6f", "#b2df8a", "#cab2d6", "#fb9a99", "#fff099", "#8dd3c7", "#f5c6e0", "#d9c29c")
INK, FAINT = "#222222", "#777777"
MAX_OPERATIONS = 80  # a larger graph shows only its inputs and stages
MAX_CHARACTERS = 32
CHARACTER, HEIGHT, GAP, PITCH, LINE = 7.3, 38, 16, 66, 20  # in pixels


@dataclass(eq=False)
class _Box:
    """Without lines, it is a point that a long edge passes through."""

    lines: tuple[str, ...] = ()
    kernels: Sequence[int] = ()
    stored: bool = False
    title: str = ""
    above: list[_Box] = field(default_factory=list)
    below: list[_Box] = field(default_factory=list)
    level: int = 0
    x: float = 0

    @property
    def width(self) -> float:
        return max((_length(line) + 16 for line in self.lines), default=0)


def _length(text: str) -> float:
    return CHARACTER * sum(1 if character < "\u1100" else 2 for character in text)


def _short(text: str) -> str:
    plain = "".join(character if character.isprintable() else "?" for character in text)
    return plain if len(plain) <= MAX_CHARACTERS else f"{plain[: MAX_CHARACTERS - 1]}…"


def _kernels_of_values(scheduled: Scheduled) -> dict[Value, list[int]]:
    """A value that is recomputed has several."""
    staged = {value for group in scheduled.fused for value in group.members}
    found: dict[Value, list[int]] = defaultdict(list)
    for group in scheduled.groups:
        number, queue = scheduled.kernels.index(group.kernels[0]), list(group.members)
        for value in queue:
            if number not in found[value] and value.node.op not in ("input", "literal"):
                found[value].append(number)
                queue += [operand for operand in value.node.operands if operand not in staged]
    return found


def _boxes(scheduled: Scheduled) -> list[_Box]:
    function, kernels = scheduled.function, _kernels_of_values(scheduled)
    stored = {output.value for output in function.outputs} | {v for g in scheduled.groups for v in g.boundaries}
    stages = stored | {value for group in scheduled.fused for value in group.members}
    values = [value for node in function.nodes for value in node.results]
    shown = {value for value in values if value.node.op not in ("constant", "reshape", "broadcast") or value.named}
    if len(shown) > MAX_OPERATIONS:
        shown = {value for value in shown if value.node.op == "input" or value.named}
    boxes: list[_Box] = []
    behind: dict[Value, list[_Box]] = {}
    for value in values:
        behind[value] = list(dict.fromkeys(box for operand in value.node.operands for box in behind[operand]))
        if value in shown or value in stages:
            name = f"{_short(value.name)} = {operation(value.node)}" if value.named else _short(value.name)
            numbers, kind = kernels[value], _short(f"{value.dtype}{list(value.shape)}")
            title = f"kernel {', '.join(map(str, numbers))}" if numbers else value.node.op
            box = _Box((name, kind), numbers, value in stored, title, behind[value])
            box.level = max((source.level + 1 for source in box.above), default=0)
            boxes.append(box)
            behind[value] = [box]
    return boxes


def _levels(boxes: Sequence[_Box]) -> list[list[_Box]]:
    """Brings each source down to its first reader, and gives an edge a point on every level that it crosses."""
    readers = defaultdict(list)
    for box in boxes:
        for source in box.above:
            readers[source].append(box)
    for box in reversed(boxes):
        if readers[box] and len(box.above) <= len(readers[box]):
            box.level = min(reader.level for reader in readers[box]) - 1
    levels: dict[int, list[_Box]] = defaultdict(list)
    trails = {box: [box] for box in boxes}  # the readers of a value share one trail of points
    for box in boxes:
        levels[box.level].append(box)
        for k, trail in enumerate([trails[source] for source in box.above]):
            while trail[-1].level < box.level - 1:
                trail.append(_Box(above=[trail[-1]], level=trail[-1].level + 1))
                trail[-2].below.append(trail[-1])
                levels[trail[-1].level].append(trail[-1])
            box.above[k] = trail[box.level - 1 - trail[0].level]
            box.above[k].below.append(box)
    return [levels[level] for level in sorted(levels)]


def _place(levels: list[list[_Box]]) -> None:
    """Sweeps down and up, moving each box towards the mean of its neighbours."""
    for sweep in range(9):
        for level in levels[::-1] if sweep % 2 else levels:
            near = {box: (box.below if sweep % 2 else box.above) or [box] for box in level}
            wishes = {box: statistics.fmean(other.x for other in near[box]) for box in level}
            level.sort(key=wishes.__getitem__)
            level[0].x = wishes[level[0]]
            for left, box in itertools.pairwise(level):
                box.x = max(wishes[box], left.x + (left.width + box.width) / 2 + GAP)
            drift = statistics.fmean(box.x - wishes[box] for box in level)
            for box in level:
                box.x -= drift


def _add(parent: Element, tag: str, text: str | None = None, **attributes: object) -> Element:
    spelled = {k.replace("_", "-"): f"{v:.1f}" if isinstance(v, float) else str(v) for k, v in attributes.items()}
    element = SubElement(parent, tag, spelled)
    element.text = text
    return element


def _draw(svg: Element, box: _Box, top: int) -> None:
    y = top + box.level * PITCH
    for source in box.above:
        start, middle = y - PITCH + HEIGHT, y - (PITCH - HEIGHT) // 2
        end = box.x + max(min(source.x - box.x, box.width / 4), -box.width / 4)
        path = f"M{source.x:.1f} {start} C{source.x:.1f} {middle} {end:.1f} {middle} {end:.1f} {y}"
        _add(svg, "path", d=path + f" v{HEIGHT}" * (not box.lines), fill="none", stroke=FAINT)
    if not box.lines:
        return
    group, left = _add(svg, "g"), box.x - box.width / 2
    _add(group, "title", box.title)
    for k, number in enumerate(box.kernels):
        share = box.width / len(box.kernels)
        _add(group, "rect", x=left + k * share, y=y, width=share, height=HEIGHT, fill=COLOURS[number % len(COLOURS)])
    outline = {"stroke": INK, "stroke_width": 2.5} if box.stored else {"stroke": FAINT}
    _add(group, "rect", x=left, y=y, width=box.width, height=HEIGHT, fill="none", **outline)
    for k, line in enumerate(box.lines):
        _add(group, "text", line, x=box.x, y=y + 16 + 15 * k, text_anchor="middle", fill="#444444" if k else INK)


def _legend(scheduled: Scheduled) -> Iterator[tuple[int | None, str]]:
    yield None, f"{_short(scheduled.function.name)} on {scheduled.target}; a thick outline is stored in memory"
    for group in scheduled.groups:
        numbers = [scheduled.kernels.index(kernel) for kernel in group.kernels]
        names = [f"kernel {k}: {type(scheduled.kernels[k].plan).__name__}" for k in numbers]
        yield numbers[0], ", then ".join(names)


def picture(scheduled: Scheduled) -> str:
    levels, legend = _levels(_boxes(scheduled)), list(_legend(scheduled))
    _place(levels)
    boxes = [box for level in levels for box in level]
    left = min(box.x - box.width / 2 for box in boxes) - GAP
    for box in boxes:
        box.x -= left
    top = 2 * GAP + LINE * len(legend)
    width = GAP + max(*(box.x + box.width / 2 for box in boxes), *(GAP + LINE + _length(text) for _, text in legend))
    height = top + max(box.level for box in boxes) * PITCH + HEIGHT + GAP

    size = {"width": f"{width:.0f}", "height": str(height), "viewBox": f"0 0 {width:.0f} {height}"}
    svg = Element("svg", {"xmlns": "http://www.w3.org/2000/svg", "font-family": "monospace", "font-size": "12", **size})
    _add(svg, "rect", width=size["width"], height=height, fill="white")
    for row, (number, text) in enumerate(legend):
        y = GAP + row * LINE
        if number is not None:
            _add(svg, "rect", x=GAP, y=y, width=14, height=14, fill=COLOURS[number % len(COLOURS)], stroke=FAINT)
        _add(svg, "text", text, x=GAP + LINE * (number is not None), y=y + 11, fill=INK)
    for box in boxes:
        _draw(svg, box, top)
    return tostring(svg, encoding="unicode")
