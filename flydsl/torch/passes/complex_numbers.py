"""Complex arithmetic as that of real and imaginary parts, which fuses like any other.

A complex tensor is made only where something else needs one: as a view of the two parts, side by side.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from flydsl.torch import private
from flydsl.torch.translate.nodes import add_call, is_view, name_of, tensors_of

aten = torch.ops.aten
Parts = tuple[Any, Any]  # each a node or a number
Rule = Callable[..., Any]

# These do to each part what they do to the whole, whose first operand may be a list.
_LINEAR = """
    alias cat clone constant_pad_nd cumsum embedding expand flip gather index index_select mean neg permute repeat
    select slice squeeze sum unsqueeze view _unsafe_view
"""


def _is_complex(node: Any) -> bool:
    return isinstance(node, fx.Node) and isinstance(x := node.meta.get("val"), torch.Tensor) and x.is_complex()


class _Rewrite:
    """Each rule takes the node's arguments. It gives the result's parts or a real node, or None to leave the node."""

    def __init__(self, graph: fx.Graph) -> None:
        self.graph = graph
        self.parts: dict[fx.Node, Parts] = {}
        self.computed: set[fx.Node] = set()  # with their views; the others lie in memory that PyTorch holds
        self.node: Any = None

    def run(self) -> None:
        for node in list(self.graph.nodes):
            if node.op != "call_function" or not any(map(_is_complex, (node, *node.all_input_nodes))):
                continue
            if (rule := self._rule(node)) is None:
                continue
            self.node = node
            with self.graph.inserting_before(node):
                self._replace(node, rule(*node.args, **node.kwargs))
        self.graph.eliminate_dead_code(lambda node: node.is_impure() or not node.meta.get("is_complex_work"))

    def _rule(self, node: fx.Node) -> Rule | None:
        namespace, _, name = name_of(node).partition(".")
        tensors = [x for each in (node, *node.all_input_nodes) for x in tensors_of(each)]
        if namespace not in ("aten", "prims") or any(x.dtype == torch.complex32 or x.is_neg() for x in tensors):
            return None
        return self._linear if name in _LINEAR.split() else getattr(self, f"on_{name.strip('_')}", None)

    def _replace(self, node: fx.Node, result: Any) -> None:
        if result is None:
            return
        node.meta["is_complex_work"] = True
        if isinstance(result, fx.Node):
            node.replace_all_uses_with(result)
        elif is_view(node):
            self.parts[node] = result
            self.computed.update([node] * (node.args[0] in self.computed))
        else:
            whole = self.call(aten.view_as_complex.default, self._interleaved(result, tensors_of(node)[0]))
            node.replace_all_uses_with(whole)
            self.parts[whole] = result
            self.computed.add(whole)

    def call(self, target: Any, *args: Any, **kwargs: Any) -> fx.Node:
        new = add_call(self.node, target, *args, **kwargs)
        new.meta["is_complex_work"] = True
        return new

    def _interleaved(self, parts: Parts, like: Any) -> fx.Node:
        """With the order of axes in memory that the complex tensor `like` has."""
        order = [*like.dim_order(), like.ndim]
        columns = [self.call(aten.permute.default, self.call(aten.unsqueeze.default, x, -1), order) for x in parts]
        joined = self.call(aten.cat.default, columns, -1)
        dense = self.call(aten.clone.default, joined, memory_format=torch.contiguous_format)
        return self.call(aten.permute.default, dense, [order.index(axis) for axis in range(len(order))])

    def split(self, x: Any) -> Parts:
        """An imaginary part of None is that of a real operand."""
        if not _is_complex(x):
            return (x.real, x.imag) if isinstance(x, complex) else (x, None)
        if x not in self.parts:
            # PyTorch makes these views. Right after their base, they cut no run of our operators in two.
            last = x if x.op != "placeholder" else self.graph.find_nodes(op="placeholder")[-1]
            with self.graph.inserting_before(last.next):
                is_conjugate = tensors_of(x)[0].is_conj()
                pairs = self.call(aten.view_as_real.default, self.call(aten._conj.default, x) if is_conjugate else x)
            real, imaginary = self._halves(pairs)
            self.parts[x] = real, self.call(aten.neg.default, imaginary) if is_conjugate else imaginary
        return self.parts[x]

    def _halves(self, pairs: fx.Node) -> Parts:
        return self.call(aten.select.int, pairs, -1, 0), self.call(aten.select.int, pairs, -1, 1)

    def _cast(self, x: Any) -> Any:
        """To the dtype of the result's parts."""
        dtype = tensors_of(self.node)[0].dtype.to_real()
        is_other = isinstance(x, fx.Node) and any(each.dtype != dtype for each in tensors_of(x))
        return self.call(aten._to_copy.default, x, dtype=dtype) if is_other else x

    def _both(self, x: Any) -> Parts:
        """In the result's precision, with zeros for a real operand's imaginary part."""
        real, imaginary = map(self._cast, self.split(x))
        if imaginary is None:
            imaginary = (
                self.call(aten.full_like.default, real, 0) if isinstance(real, fx.Node) and tensors_of(real) else 0
            )
        return real, imaginary

    def _filled(self, parts: Parts) -> Parts:
        """Each with the result's shape."""
        shape = tensors_of(self.node)[0].shape
        if all(
            len(tensors_of(x)[0].shape) == len(shape)
            and private.statically_known_true(private.sym_eq(tensors_of(x)[0].shape, shape))
            for x in parts
        ):
            return parts
        mask = self.call(aten.eq.Tensor, *parts)  # any that broadcasts both, with no size to name
        real, imaginary = (self.call(aten.where.self, mask, x, x) for x in parts)
        return real, imaginary

    def _linear(self, x: Any, *args: Any, **kwargs: Any) -> Parts | None:
        pads_with_value = self.node.target is aten.constant_pad_nd.default and any(args[1:])
        if kwargs.get("dtype") or pads_with_value or self.node.target is aten.view.dtype:
            return None
        sides: Any = zip(*map(self._both, x), strict=True) if isinstance(x, Sequence) else self.split(x)
        target = self.node.target
        if target in (aten.view.default, aten._unsafe_view.default):  # a part need not have the whole's strides
            sides = [self.call(aten.clone.default, side, memory_format=torch.contiguous_format) for side in sides]
        real, imaginary = (self.call(target, list(s) if isinstance(s, tuple) else s, *args, **kwargs) for s in sides)
        return real, imaginary

    def on_view_as_complex(self, pairs: fx.Node) -> Parts:
        return self._halves(pairs)

    def on_view_as_real(self, z: fx.Node) -> fx.Node | None:
        """Only a view of what is computed here may become a copy, and so may one that only our operators read."""
        if z not in self.computed and _is_aliased_outside(self.node):
            return None
        return self._interleaved(self.split(z), tensors_of(z)[0])

    def on_conj(self, z: Any) -> Parts:
        real, imaginary = self.split(z)
        return real, self.call(aten.neg.default, imaginary)

    on_conj_physical = on_conj

    def on_to_copy(self, x: fx.Node, *unnamed: Any, **placement: Any) -> Any:
        (source,), (result,) = tensors_of(x), tensors_of(self.node)
        return self._both(x) if result.is_complex() and result.device == source.device else None

    on_convert_element_type = on_to_copy

    def on_full(self, size: Any, value: Any, **placement: Any) -> Parts:
        real_dtype = {**placement, "dtype": tensors_of(self.node)[0].dtype.to_real()}
        real, imaginary = (self.call(self.node.target, size, x or 0, **real_dtype) for x in self.split(value))
        return real, imaginary

    def on_scalar_tensor(self, value: Any, **placement: Any) -> Parts:
        real_dtype = {**placement, "dtype": tensors_of(self.node)[0].dtype.to_real()}
        real, imaginary = (self.call(self.node.target, x or 0, **real_dtype) for x in self.split(value))
        return real, imaginary

    def on_where(self, condition: fx.Node, x: fx.Node, y: fx.Node) -> Parts:
        pairs = zip(self._both(x), self._both(y), strict=True)
        real, imaginary = (self.call(aten.where.self, condition, *pair) for pair in pairs)
        return real, imaginary

    def on_full_like(self, x: fx.Node, value: Any, **placement: Any) -> Parts | None:
        return self.on_full(self.split(x)[0], value, **placement) if _is_complex(self.node) else None

    def on_slice_scatter(self, x: fx.Node, source: fx.Node, *place: Any) -> Parts | None:
        if not _is_complex(x):
            return None
        pairs = zip(self._both(x), self._both(source), strict=True)
        real, imaginary = (self.call(self.node.target, *pair, *place) for pair in pairs)
        return real, imaginary

    on_select_scatter = on_slice_scatter

    def on_complex(self, real: fx.Node, imaginary: fx.Node) -> Parts:
        return self._filled((real, imaginary))

    def on_polar(self, length: Any, angle: fx.Node) -> Parts:
        real, imaginary = (self._times(self.call(f, angle), length) for f in (aten.cos.default, aten.sin.default))
        return real, imaginary

    def on_exp(self, z: fx.Node) -> Parts:
        real, imaginary = self.split(z)
        length = self.call(aten.exp.default, real)
        x, y = self.on_polar(length, imaginary)
        return x, self.call(aten.where.self, self.call(aten.eq.Scalar, imaginary, 0), imaginary, y)

    def on_abs(self, z: fx.Node) -> fx.Node:
        return self._laid_out(self.call(aten.hypot.default, *self.split(z)))

    def on_angle(self, z: fx.Node) -> fx.Node:
        return self._laid_out(self.call(aten.atan2.default, *self.split(z)[::-1]))

    def _laid_out(self, real: fx.Node) -> fx.Node:
        real.meta["val"] = self.node.meta["val"]
        return real

    def _sum(self, target: Any, x: Any, y: Any, alpha: Any = 1) -> Parts | None:
        if isinstance(alpha, complex):
            return None
        real, imaginary = (
            self.call(target, a, b, alpha=alpha) for a, b in zip(self._both(x), self._both(y), strict=True)
        )
        return real, imaginary

    on_add = functools.partialmethod(_sum, aten.add.Tensor)
    on_sub = functools.partialmethod(_sum, aten.sub.Tensor)

    def _times(self, x: Any, y: Any) -> fx.Node:
        return self.call(aten.mul.Tensor, *((x, y) if isinstance(x, fx.Node) and tensors_of(x) else (y, x)))

    def on_mul(self, x: Any, y: Any) -> Parts:
        (a, b), (c, d) = (map(self._cast, self.split(each)) for each in (x, y))
        if b is None or d is None:
            return self._times(a, c), self._times(a, d) if b is None else self._times(b, c)
        real = self.call(aten.sub.Tensor, self._times(a, c), self._times(b, d))
        return real, self.call(aten.add.Tensor, self._times(a, d), self._times(b, c))

    def on_div(self, x: Any, y: Any, **rounding: Any) -> Parts | None:
        """Only by a real number."""
        if _is_complex(y) or isinstance(y, complex) or any(rounding.values()):
            return None
        real, imaginary = (self.call(aten.div.Tensor, part, self._cast(y)) for part in self._both(x))
        return real, imaginary


def _is_aliased_outside(view: fx.Node) -> bool:
    return any(
        user.op == "output" or (is_view(user) and _is_aliased_outside(user)) or name_of(user) == "aten.copy_"
        for user in view.users
    )


def split_complex_numbers(graph: fx.Graph) -> None:
    if any(map(_is_complex, graph.nodes)):
        _Rewrite(graph).run()
