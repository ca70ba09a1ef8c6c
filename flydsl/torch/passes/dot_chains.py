"""Cuts chains from one product to another out of Dynamo's graph, before autograd makes them save what lies between.

Only the flow of data is looked at here. The graph compiler says whether a chain is attention, and differentiates it.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import fx

from flydsl.graph.ir.attention_nodes import USUAL_FEATURES
from flydsl.torch import private
from flydsl.torch.passes import operators
from flydsl.torch.passes.attention import draw_seed
from flydsl.torch.passes.embedded import (
    CannotEmbedError,
    Writer,
    describe,
    insert,
    is_plain,
    size_sources,
    untransformed,
    value_of,
)
from flydsl.torch.translate.formulas import example_of

_PRODUCTS = ("matmul", "bmm", "mm", "baddbmm", "addmm", "einsum", "linear")
_VIEWS = ("view", "reshape", "flatten", "transpose", "permute", "contiguous")
_LONGEST = 400  # nodes of the graph, from a chain's first to its last
_LATE_STEPS = 6  # from the second product to a division by the rows' sums


@operators.operator("dropout(Tensor x, Tensor seed, float p) -> Tensor")
def _dropout(x: torch.Tensor, seed: torch.Tensor, p: float) -> torch.Tensor:
    return torch.empty_like(x)


def _name(node: Any) -> str:
    """The same for a method, an operator and a function of PyTorch's."""
    if not isinstance(node, fx.Node) or node.op not in ("call_method", "call_function"):
        return ""
    if node.op == "call_method":
        return str(node.target)
    module = getattr(node.target, "__module__", None) or ""
    return (
        str(getattr(node.target, "__name__", ""))
        if module in ("torch", "torch.functional", "torch.nn.functional", "_operator", private.NATIVE_NN)
        else ""
    )


def _argument(node: fx.Node, position: int, name: str, default: Any = None) -> Any:
    return node.args[position] if len(node.args) > position else node.kwargs.get(name, default)


def _written_storages(module: torch.nn.Module) -> set[int]:
    """Dynamo has run each operator on fake tensors, and PyTorch counts the writes to those.

    A call that gives no tensor can only be there for its effect, and so counts as writing its arguments.
    """
    graphs = (each.graph for each in module.modules() if isinstance(each, fx.GraphModule))
    written: list[torch.Tensor] = []
    for node in (node for graph in graphs for node in graph.nodes):
        results = [x for x in private.tree_leaves(value_of(node)) if x is not None]
        written += [x for x in results if isinstance(x, torch.Tensor) and private.writes_to(x)]
        if node.op.startswith("call_") and not results:
            written += [x for x in map(value_of, node.all_input_nodes) if isinstance(x, torch.Tensor)]
    return {private.storage_of(x) for x in written if type(x) is private.FakeTensor and x.layout == torch.strided}


def _is_written(node: Any, written: set[int]) -> bool:
    return is_plain(value_of(node)) and private.storage_of(value_of(node)) in written


def _copy(x: torch.Tensor) -> torch.Tensor:
    """It stays broadcast where `x` is."""
    distinct = tuple(slice(1) if isinstance(stride, int) and not stride else slice(None) for stride in x.stride())
    return x[distinct].clone().expand(x.shape)


def _count(node: fx.Node) -> int:
    """Its elements in this call."""
    return max((example_of(x.numel()) for x in private.tree_leaves(value_of(node)) if is_plain(x)), default=0)


def _is_switch(node: fx.Node) -> bool:
    """Whether it changes how PyTorch treats the operators after it, as the ends of a `with` block do."""
    module = getattr(node.target, "__module__", None) or ""
    return node.op == "call_function" and module.startswith((private.NATIVE, "torch.amp")) and value_of(node) is None


def _rate(node: fx.Node) -> float:
    """What a node drops, if it is a dropout that `_dropout` can stand for."""
    if _name(node) != "dropout" or not node.args or _argument(node, 3, "inplace", False):
        return 0
    p, training = _argument(node, 1, "p", 0.5), _argument(node, 2, "training", node.kwargs.get("train", True))
    return p if training is True and isinstance(p, float) and 0 < p < 1 else 0


def _chain(first: fx.Node) -> tuple[list[fx.Node], fx.Node]:
    """All that follows from a product until the last use of its scores, and the product that reads those."""
    members, scores, waiting = {first: None}, {first}, set(first.users)
    products, node = [], first
    for _ in range(_LONGEST):
        if not waiting:
            break
        node = node.next
        if node.op == "output" or _is_switch(node):
            raise CannotEmbedError
        if any(x in members for x in node.all_input_nodes):
            members[node] = None
            waiting.discard(node)
            reads_scores = not scores.isdisjoint(node.all_input_nodes)
            if reads_scores and _name(node) in _PRODUCTS:
                products.append(node)
                waiting.update(_late_division(node, members))
            elif reads_scores and _count(node) >= _count(first):
                scores.add(node)
                waiting.update(node.users)
    if waiting or not products:
        raise CannotEmbedError
    return list(members), products[0]


def _late_division(product: fx.Node, members: dict[fx.Node, None]) -> list[fx.Node]:
    """The division that soon follows the product, if its divisor comes from the chain too."""
    node = product
    for _ in range(_LATE_STEPS):
        if len(node.users) != 1:
            break
        before, (node,) = node, node.users
        if _name(node) in ("truediv", "div", "itruediv", "div_") and node.args[0] is before:
            divisors = node.all_input_nodes[1:]
            for _ in range(_LATE_STEPS):
                if any(x in members for x in divisors):
                    return [node]
                divisors = [x for divisor in divisors for x in divisor.all_input_nodes]
            break
    return []


def _is_promising(members: Sequence[fx.Node], second: fx.Node) -> bool:
    """Spares most layers the cost of being traced twice."""
    operands = [x for x in map(value_of, members[0].all_input_nodes) if isinstance(x, torch.Tensor)]
    if not all(map(is_plain, (*operands, value_of(members[0]), value_of(second)))):
        return False
    is_narrow = all(
        min(map(example_of, x.shape[-2:]), default=1) <= USUAL_FEATURES for x in (*operands, value_of(second))
    )
    has_softmax = any("softmax" in _name(node) or "exp" in _name(node).removesuffix("and") for node in members)
    is_wanted = value_of(second).requires_grad or any(map(_rate, members))
    return is_narrow and is_wanted and (has_softmax or _count(second) < _count(members[0]))


def _from_positions(nodes: Sequence[fx.Node], written: set[int]) -> set[fx.Node]:
    """The tensors that are made from numbers alone, such as a causal mask."""
    found: set[fx.Node] = set()
    for node in nodes:
        name, tensors = _name(node), (x for x in node.all_input_nodes if not isinstance(value_of(x), torch.SymInt))
        is_drawn = any(word in name for word in ("rand", "tensor", "empty", "normal", "bernoulli", "dropout"))
        if (
            name
            and not is_drawn
            and is_plain(value_of(node))
            and not _is_written(node, written)
            and found.issuperset(tensors)
        ):
            found.add(node)
    return found


def _preparations(nodes: Sequence[fx.Node], written: set[int]) -> set[fx.Node]:
    """The steps that repeat heads or widen to float32, with the views around them. Attention reads past those."""
    found: set[fx.Node] = set()
    for node in nodes:
        source, name = node.args[0] if node.args else None, _name(node)
        if not (is_plain(value_of(source)) and is_plain(value_of(node))) or any(
            _is_written(x, written) for x in (source, node)
        ):
            continue
        widens = name in ("float", "to") and (value_of(source).itemsize, value_of(node).dtype) == (2, torch.float32)
        is_view = name in _VIEWS or node.target is getattr
        is_followed = value_of(source).requires_grad == value_of(node).requires_grad  # by autograd
        if is_followed and (widens or name in ("expand", "repeat_interleave") or (is_view and source in found)):
            found.add(node)
    return found


def _autocasts(first: fx.Node) -> list[tuple[Any, ...]]:
    """The arguments of the `autocast` blocks that the node lies in."""
    blocks: list[tuple[Any, ...]] = []
    for node in itertools.takewhile(lambda node: node is not first, first.graph.nodes):
        if getattr(node.target, "__name__", "") == "_enter_autocast":
            blocks.append(node.args)
        elif getattr(node.target, "__name__", "") == "_exit_autocast":
            blocks.pop()
    return blocks


class _Piece:
    """The chain as a graph of its own. Each of its `reads` is a node outside it, with the first that reads that.

    It has copies of those of its operands that are to be `repeated`.
    """

    def __init__(self, members: Sequence[fx.Node], repeated: set[fx.Node], written: set[int], own_random: bool) -> None:
        self.graph, self.reads = fx.Graph(), list[tuple[fx.Node | None, fx.Node]]()
        self._repeated, self._written, self._copies = repeated, written, dict[fx.Node, fx.Node]()
        self._device, self._start = value_of(members[0]).device, self.graph.output(())
        for node in members:
            self._copies[node] = self._copied(node, own_random and _rate(node))
        self.outputs = [node for node in members if not set(node.users) <= set(members)]
        self._start.args = ([self._copies[node] for node in self.outputs],)

    def _input(self, node: fx.Node | None, reader: fx.Node) -> fx.Node:
        self.reads.append((node, reader))
        with self.graph.inserting_before(next(each for each in self.graph.nodes if each.op != "placeholder")):
            return self.graph.placeholder(f"input{len(self.reads)}")

    def _copied(self, node: fx.Node, rate: float = 0) -> fx.Node:
        def operand(x: fx.Node) -> fx.Node:
            if x in self._copies:
                return self._copies[x]
            copy = self._copied(x) if x in self._repeated else self._input(x, node)
            if not _is_written(x, self._written):  # else it may change between its readers
                self._copies[x] = copy
            return copy

        args, kwargs = fx.node.map_arg((node.args, node.kwargs), operand)
        target: Any = node.target
        if rate:
            target, args, kwargs = torch.ops.flydsl.dropout.default, (args[0], self._input(None, node), rate), {}
        with self.graph.inserting_before(self._start):
            return self.graph.create_node(node.op, target, args, kwargs, name="step")

    def examples(self) -> list[Any]:
        with value_of(self.outputs[0]).fake_mode:
            return [value_of(node) if node else draw_seed(self._device) for node, _ in self.reads]

    def arguments(self) -> Iterator[fx.Node]:
        """The operator reads its tensors at the chain's end, and again in the backward pass."""
        for node, reader in self.reads:
            if node is None or _is_written(node, self._written):
                with reader.graph.inserting_before(reader):
                    made = reader.graph.call_function(*((_copy, (node,)) if node else (draw_seed, (self._device,))))
                made.meta.update(node.meta if node else {"stack_trace": reader.meta.get("stack_trace")})
                yield made
            elif isinstance(value_of(node), torch.Tensor):
                yield node


def _embed(first: fx.Node, repeated: set[fx.Node], written: set[int], own_random: bool, tried: dict[Any, Any]) -> None:
    graph, (members, second) = first.graph, _chain(first)
    if not _is_promising(members, second) or any(node.op not in ("call_function", "call_method") for node in members):
        return
    piece = _Piece(members, repeated, written, own_random)
    outputs = list(map(value_of, piece.outputs))
    if (
        not outputs
        or not all(map(is_plain, outputs))
        or (outputs[1:] and any(_is_written(x, written) for x in piece.outputs))
    ):
        return
    examples, autocasts = piece.examples(), _autocasts(first)
    if not all(is_plain(x) or isinstance(x, torch.SymInt | int) for x in examples):
        return
    module, tensors = (
        fx.GraphModule(torch.nn.Module(), piece.graph),
        [x for x in examples if isinstance(x, torch.Tensor)],
    )
    sources = size_sources(graph, [node for node, _ in piece.reads if node])
    described = [(x.shape, x.stride(), x.dtype, x.device, x.requires_grad) for x in (*tensors, *outputs)]
    key = module.code, repr((described, [x for x in examples if not isinstance(x, torch.Tensor)], autocasts))
    if key not in tried:
        tried[key], writer = None, Writer()
        with contextlib.ExitStack() as stack:
            for settings in autocasts:
                stack.enter_context(torch.autocast(*settings))
            steps = writer.graph(torch.func.functionalize(module), examples)
        embedded, has_attention = describe(writer, steps, tensors, outputs, sources, value_of(second))
        # Dropout must draw the same bits with and without gradients, as checkpointing runs a function in both ways.
        if has_attention or any(node is None for node, _ in piece.reads):
            tried[key] = embedded, list(writer.symbols)
    if tried[key] is None or not set(tried[key][1]) <= sources.keys():
        return
    embedded, symbols = tried[key]
    arguments = list(piece.arguments())
    with graph.inserting_before(members[-1].next):
        insert(graph, embedded, arguments, [sources[symbol] for symbol in symbols], piece.outputs)
    for node in reversed(members):
        graph.erase_node(node)


def embed_chains(module: torch.nn.Module, *, own_random: bool) -> None:
    """Without `own_random`, a chain with dropout stays as it is."""
    written, tried = _written_storages(module), dict[Any, Any]()
    for each, nodes in untransformed(module):
        products = [node for node in nodes if _name(node) in _PRODUCTS]
        repeated = _from_positions(nodes, written) | _preparations(nodes, written) if products[1:] else set()
        for first in products[:-1]:
            with contextlib.suppress(CannotEmbedError):
                if first.users:  # else it was part of an earlier chain
                    _embed(first, repeated, written, own_random, tried)
        if any(tried.values()):
            each.recompile()
