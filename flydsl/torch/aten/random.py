"""Random numbers, from a seed that PyTorch's generator drew."""

from __future__ import annotations

from typing import Any

import flydsl.graph as fg
from flydsl.dtypes import as_dtype
from flydsl.graph import Tensor
from flydsl.torch.aten.table import lowers, shape_of


@lowers("random", namespace="flydsl")
def random(out: Any, seeds: Tensor, size: Any, dtype: Any, normal: bool) -> Tensor:
    draw = fg.random.normal if normal else fg.random.uniform
    return draw(seeds[0], shape_of(out), dtype=as_dtype(dtype))
