"""From Dynamo's graph, through AOTAutograd, to functional ATen operators."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._decomp import core_aten_decompositions, get_decompositions
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func

from flydsl.torch.aten import find_lowering
from flydsl.torch.execution import Runner
from flydsl.torch.options import parse_options

# Outside Core ATen's own list, but made of operators that we lower.
_ALSO_DECOMPOSED = (
    "_native_batch_norm_legit_functional",
    "_native_batch_norm_legit_no_training",
    "elu",
    "hardtanh",
    "leaky_relu",
    "linalg_vector_norm",
    "native_group_norm",
)


def _only_floats(decomposition: Callable[..., Any], *args: Any, dtype: Any = None, **kwargs: Any) -> Any:
    """The decomposition of an integer `linspace` does not round its ends as eager mode does."""
    if dtype is not None and not dtype.is_floating_point:
        return NotImplemented
    return decomposition(*args, dtype=dtype, **kwargs)


@functools.cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    """PyTorch's decompositions, for the operators without a lowering of their own."""
    extra = get_decompositions([getattr(torch.ops.aten, name) for name in _ALSO_DECOMPOSED])
    table = {**dict(core_aten_decompositions().items()), **extra}
    table[torch.ops.aten.linspace.default] = functools.partial(_only_floats, table[torch.ops.aten.linspace.default])
    return {operator: function for operator, function in table.items() if find_lowering(operator) is None}


def backend(
    module: torch.fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Any:
    """What `torch.compile(fn, backend="flydsl")` calls."""
    settings = parse_options(options, mode)

    def compile_aten(aten_module: torch.fx.GraphModule, inputs: Sequence[Any]) -> Any:
        return make_boxed_func(Runner(aten_module, aten_module.graph, settings).run)

    # AOTAutograd copies results into the inputs that the function changed, and rebuilds outputs that alias inputs.
    return aot_autograd(fw_compiler=compile_aten, decompositions=decompositions())(module, example_inputs)
