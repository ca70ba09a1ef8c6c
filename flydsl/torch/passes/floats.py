"""Keeps a Python float a constant until it is seen to change, also under `dynamic=True`.

That setting makes every float, such as a norm's epsilon, a tensor on the host. Each call would copy it to the GPU and
wait for the copy, and no CUDA graph could be replayed.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch
from torch import fx

from flydsl.torch import private
from flydsl.torch.translate.symbols import symbol_of

_values: dict[tuple[int, str], set[str]] = {}  # by Dynamo's frame and the input's name
_asked: set[str] = set()  # the symbols that Dynamo is to leave out of the graph that it is tracing


@contextlib.contextmanager
def steady_floats_fixed(graph: fx.Graph) -> Iterator[None]:
    """Around the compilation of Dynamo's graph. If that has such inputs, Dynamo traces again without them."""
    if steady := _steady_floats(graph):
        _asked.update(steady)
        private.TensorifyState.force_specializations.update(steady)
        raise private.TensorifyScalarRestartAnalysis
    yield
    private.TensorifyState.force_specializations.difference_update(_asked)  # Dynamo would keep them for later graphs
    _asked.clear()


def _steady_floats(graph: fx.Graph) -> list[str]:
    compilation = private.current_compile_id()
    if compilation is None or private.dynamo_config.assume_static_by_default:
        return []
    steady = []
    for node in graph.find_nodes(op="placeholder"):
        number = getattr(node.meta.get("example_value"), "item_memo", None)
        if isinstance(number, torch.SymFloat) and private.hint_of(number) is not None and (symbol := symbol_of(number)):
            seen = _values.setdefault((compilation.frame_id, node.name), set())
            seen.add(repr(private.hint_of(number)))
            if len(seen) == 1 and not private.TensorifyState.should_specialize(symbol.name):
                steady.append(symbol.name)
    return steady


def reset() -> None:
    _values.clear()
