"""Finds the work that depends on an image's channel alone, such as a norm's scale, so that it is done once.

A kernel that walks the channels fastest would redo it for each element, and a convolution's epilogue for each tile.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from flydsl.graph.ir.core import Node, Value
from flydsl.graph.ir.nodes import VIEWS, operation
from flydsl.graph.passes.channel_order import is_image
from flydsl.sizes import upper_bound

LARGE_IMAGES = 1 << 20  # elements; for fewer, a launch costs more than the work
MIN_REUSE = 256  # elements of the images for each of the vector's


def size_of(value: Value) -> int:
    return upper_bound(math.prod(value.shape))


def per_channel_work(nodes: Sequence[Node]) -> Iterator[tuple[Value, Value]]:
    """Each such vector, after the images that are computed from it."""
    for node in nodes:
        images = node.results[0]
        if node.op != "elementwise" or not is_image(images.shape) or size_of(images) < LARGE_IMAGES:
            continue
        for x in node.operands:
            if x.node.op != "broadcast" or upper_bound(math.prod(x.node.operands[0].shape[2:])) > 1:
                continue
            while x.node.op in VIEWS or operation(x.node) == "cast":
                (x,) = x.node.operands
            if x.node.op == "elementwise" and size_of(x) > 1 and size_of(x) * MIN_REUSE <= size_of(images):
                yield images, x
