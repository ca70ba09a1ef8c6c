"""The key of Dynamo's graph: all that decides which ATen graphs AOTAutograd and our passes make of it.

Only what is known to be PyTorch's own can be keyed by its name. A graph with anything else, such as a custom operator
whose gradient may have been edited, is traced in each process.
"""

from __future__ import annotations

import enum
import os
import sys
import types
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import fx

from flydsl.runtime import cache
from flydsl.torch import private
from flydsl.torch.aten import LOWERINGS
from flydsl.torch.options import Options
from flydsl.torch.translate.formulas import SYMBOLIC
from flydsl.torch.translate.nodes import location_of
from flydsl.torch.translate.symbols import symbols_in

_PLAIN = (bool, int, float, complex, str, types.NoneType, types.EllipsisType, range)
_OF_TENSORS = (torch.dtype, torch.device, torch.layout, torch.memory_format, torch.nn.attention.SDPBackend)
_NAMESPACES = ("aten", "prims", "_c10d_functional")
_HIGHER_ORDER = """
    associative_scan autograd_function_apply cond flex_attention invoke_subgraph map_impl scan tag_activation_checkpoint
    while_loop wrap
"""
_PACKAGES = ("torch", "einops")
_BUILT_IN = ("torch", "builtins", "math", "_operator")
_STATEFUL = ("dynamo", "higher_order_ops", "distributed")  # their functions read tables of this process


class Unkeyed(Exception):
    """Why a graph cannot be found again by another process."""


def graphs_in(module: torch.nn.Module) -> Iterator[fx.GraphModule]:
    return (each for each in module.modules() if isinstance(each, fx.GraphModule))


def tensors_held_by(module: torch.nn.Module) -> list[tuple[str, torch.Tensor]]:
    """Those whose address Dynamo guards, such as an optimiser's state. AOTAutograd puts them before the inputs."""
    return [*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)]


class Lines:
    """Numbers the user's lines. Entries hold the numbers, so a model that has moved is found, with new lines."""

    def __init__(self, module: fx.GraphModule) -> None:
        nodes = [node for each in graphs_in(module) for node in each.graph.nodes if _is_call(node)]
        traces = {location_of(node): node.meta.get("stack_trace") for node in nodes}
        self.traces = list(traces.values())
        self._numbers = {location: number for number, location in enumerate(traces)}

    def number(self, node: fx.Node) -> int | None:
        return self._numbers.get(location_of(node)) if _is_call(node) else None


def _is_call(node: fx.Node) -> bool:
    return node.op.startswith("call")


def key_of(module: fx.GraphModule, inputs: Sequence[Any], options: Options, lines: Lines) -> str:
    held = [x for _, x in tensors_held_by(module)]
    tensors = [x for x in (*held, *inputs) if not isinstance(x, torch.SymInt)]
    if any(type(x) not in (torch.Tensor, torch.nn.Parameter) or private.is_transformed(x) for x in tensors):
        raise Unkeyed("an input is neither a plain tensor nor a size")
    graphs = [(name, _graph(each, lines)) for name, each in module.named_modules()]
    layouts = list(map(_layout, held))
    storages: dict[int, int] = {}
    aliases = [(storages.setdefault(private.storage_of(x), len(storages)), private.history_of(x)) for x in tensors]
    cards = [torch.cuda.get_device_name(device) for device in dict.fromkeys(x.device for x in tensors if x.is_cuda)]
    chosen = options.fallback_random, options.cuda_graphs, options.early_gradients
    return cache.digest(graphs, layouts, aliases, cards, chosen, sorted(LOWERINGS), _settings())


def _settings() -> object:
    backends, devices = torch.backends, ("cpu", "cuda")
    products = (backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn)
    return (
        (torch.__version__, torch.version.git_version, sys.version, torch.compiler.config.cache_key_tag),
        (torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.are_deterministic_algorithms_enabled()),
        [(torch.is_autocast_enabled(device), torch.get_autocast_dtype(device)) for device in devices],
        (torch.is_autocast_cache_enabled(), torch.get_default_dtype(), torch.get_default_device()),
        torch.cuda.current_device() if torch.cuda.is_initialized() else None,
        [product.fp32_precision for product in products],
        (backends.cudnn.enabled, backends.mkldnn.enabled, backends.cuda.fp16_bf16_reduction_math_sdp_allowed()),
        (backends.opt_einsum.enabled, backends.opt_einsum.strategy),
        _data(private.tracing_settings(), {}),
    )


def _graph(module: torch.nn.Module, lines: Lines) -> object:
    if not isinstance(module, fx.GraphModule) or private.calls_back(module):
        raise Unkeyed("it has a module, a hook or a checkpointing policy of the user's")
    positions = {node: position for position, node in enumerate(module.graph.nodes)}
    held = [name for name, _ in (*module.named_children(), *tensors_held_by(module))]
    for node in module.graph.find_nodes(op="get_attr"):
        if node.target not in held:
            raise Unkeyed(f"it holds the constant {node.target}")
    return held, [
        (
            node.op,
            lines.number(node),
            private.keeps_address(node),
            _data((node.op != "placeholder" and node.target, node.args, node.kwargs), positions),
            _data((node.meta.get("example_value"), node.meta.get("custom")), positions),
        )
        for node in positions
    ]


def _data(item: Any, positions: dict[fx.Node, int]) -> Any:
    if isinstance(item, fx.Node):
        return positions[item]
    if type(item) in _PLAIN or isinstance(item, (*_OF_TENSORS, enum.Enum)):
        return repr(item)
    if isinstance(item, tuple | list):
        return type(item).__name__, [_data(each, positions) for each in item]
    if isinstance(item, dict):
        return [_data(pair, positions) for pair in item.items()]
    if isinstance(item, slice):
        return "slice", _data((item.start, item.stop, item.step), positions)
    if isinstance(item, SYMBOLIC):
        if not all(symbol.is_integer for symbol in symbols_in([item])):
            raise Unkeyed("it has a float that changes, and tracing may fix its value")
        return str(item)
    if type(item) is torch.Tensor and private.is_transformed(item):  # inside `torch.vmap` or another transform
        return repr((item.shape, item.dtype))
    return _layout(item) if type(item) is private.FakeTensor else _name(item)


def _layout(x: torch.Tensor) -> str:
    if x.layout != torch.strided or x.is_nested:
        raise Unkeyed("it has a tensor that is not plain")
    return repr((x.shape, x.stride(), x.storage_offset(), x.dtype, x.device, x.requires_grad, x.is_conj(), x.is_neg()))


def _name(function: Any) -> object:
    if isinstance(function, private.HigherOrderOperator):
        is_own = function.name() in _HIGHER_ORDER.split()
    elif isinstance(function, private.OpOverload | private.OpOverloadPacket):
        is_own = str(function).partition(".")[0] in _NAMESPACES
    elif isinstance(function, types.BuiltinFunctionType | types.MethodDescriptorType | type):
        home = getattr(function, "__objclass__", function).__module__ or ""
        is_own = home.partition(".")[0] in _BUILT_IN
    else:
        return _python_function(function)
    if not is_own:
        raise Unkeyed(f"it calls {function}")
    if isinstance(function, private.OpOverload | private.OpOverloadPacket):
        return str(function)
    return [getattr(function, part, None) for part in ("__module__", "__qualname__", "__name__")]


def _python_function(function: Any) -> object:
    home = str(getattr(function, "__module__", ""))
    top = home.partition(".")[0]
    if isinstance(function, types.FunctionType) and top in _PACKAGES and not any(word in home for word in _STATEFUL):
        package, code = sys.modules[top], function.__code__
        is_inside = code.co_filename.startswith(os.path.dirname(package.__file__ or "") + os.sep)
        if is_inside and getattr(sys.modules[home], name := function.__name__, None) is function:
            return home, name, package.__version__
    raise Unkeyed(f"it holds {getattr(function, '__qualname__', None) or type(function).__name__}")
