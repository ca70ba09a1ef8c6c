"""The lowerings of ATen operators to `flydsl.graph`. Importing a module here adds its operators to the table."""

from flydsl.torch.aten import (  # noqa: F401
    activations,
    attention,
    bags,
    convolution,
    embedded,
    flex_attention,
    pointwise,
    pooling,
    products,
    random,
    reductions,
    scans,
    scatters,
    searches,
    shapes,
    sorting,
    special,
)
from flydsl.torch.aten.table import LOWERINGS, find_lowering

__all__ = ["LOWERINGS", "find_lowering"]
