"""The lowerings of ATen operators to `flydsl.graph`. Importing a module here adds its operators to the table."""

from flydsl.torch.aten import pointwise, reductions, shapes
from flydsl.torch.aten.table import LOWERINGS, find_lowering

__all__ = ["LOWERINGS", "find_lowering", "pointwise", "reductions", "shapes"]
