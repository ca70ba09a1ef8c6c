"""The tensor IR. Operands of an elementwise node have the result's shape: broadcasts and casts are explicit.

| `op` | operands | `attrs` |
|---|---|---|
| `input` | | `position`, `strides` (elements, any sign), `alignment` (bytes, of element 0) |
| `literal` | | `array`: NumPy data that the function captured |
| `constant` | | `value`: a Python number, already rounded to the dtype, in every element |
| `size` | | `value`: a dynamic `Size`, in every element; the dtype is an integer |
| `iota` | | `axis`: each element is its own index along it |
| `elementwise` | 1 to 3 | `function`: a key of `flydsl.graph.ir.functions.FUNCTIONS` |
| `reshape` | x | none; row-major order is kept |
| `transpose` | x | `axes`: result axis k is operand axis `axes[k]` |
| `broadcast` | x | none; the ranks are equal, and operand axes of extent 1 stretch |
| `slice` | x | `starts`, `steps` (any sign): result index i reads `starts + i * steps` |
| `concat` | 2 or more | `axis` |
| `pad` | x | `before` (for each axis, not negative), `value` |
| `gather` | x, an index for each axis of x | optionally `message`, or `side` and `window`; see below |
| `reduce` | n of one shape | `axes` (sorted, dropped from the shape), `combiner`; it has n results |
| `scan` | n of one shape | `axis`, `combiner`, `exclusive`; it has n results |
| `sort` | x, and optionally groups | see `flydsl.graph.ir.sort_nodes` |
| `dot` | a of (B, M, K), b of (B, N, K) | `tf32`; the result is (B, M, N), in the accumulator's dtype |
| `convolution`, `im2col` | 2, and 1 | see `flydsl.graph.ir.convolution_nodes` |
| `attention`, `attention_backward` | q, k, v and more | see `flydsl.graph.ir.attention_nodes` |
| `scatter` | base, updates, an index for each axis of base | `combine`: None, "add", "maximum" or "minimum"; `drops` |
| `iterate` | n carried and m read-only, of one shape | `step`, `until`, `max_steps`; it has n results |
| `loop` | the state, sequences, and others | see `flydsl.graph.ir.loop_nodes` |
| `custom` | 1 or more, of the result's shape | `function`: a plain or `@flyc.jit` function of `fx` scalars |
| `kernel_call` | any | `function`: a `@flyc.jit` launcher; `arguments`; it has a result for each of its outputs |

The indices of a `gather` are integer values of the result's shape, and `result[i] = x[index_0[i], index_1[i], ...]`.
An axis that passes through has an `iota` for its index. A negative index counts from the end. One that is out of range
is an error at run time, which `message` may describe.

A gather with a `side` has indices that are always in range. It is "padding", or "patches" or "covering" of a `window`,
as in `ops.patches`.

The indices of a `scatter` have the shape of its updates, and mean the same. With `combine` its dtype is an integer of
32 or 64 bits, or for "add" also float32 or float64. If it `drops`, an update that is out of range is left out.

The operands of a `dot` share a dtype, unless both are 8-bit floats. It accumulates in float32, float64, int32 or int64.
One that a convolution has become also has the attribute `convolution`.
The `step` of an `iterate` is a `Function` of n + m rank-0 inputs with n outputs, made of `elementwise` and `constant`
nodes. `until` is None, or such a function with one bool output that is tested before each step.

The operands of a `custom` node keep their own dtypes, and what its function returns is converted to the result's.
The `arguments` of a `kernel_call` are the launcher's inputs in order, each an `Operand` or a plain Python value.
The results follow them as row-major arrays, and then `stream=` if the launcher has that parameter.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from flydsl.dtypes import DType
from flydsl.errors import Location
from flydsl.sizes import Extent

Number = bool | int | float
Shape = tuple[Extent, ...]


@dataclass(eq=False, repr=False)
class Value:
    """One result of a node. `name` is unique in its graph, and the same every time the function is traced."""

    node: Node
    position: int
    shape: Shape
    dtype: DType
    name: str
    named: bool = False  # the user chose the name, so simplification keeps the value

    def __repr__(self) -> str:
        return f"{self.name}: {self.dtype}{list(self.shape)}"


@dataclass(eq=False, repr=False)
class Node:
    op: str
    operands: tuple[Value, ...]
    attrs: dict[str, Any]
    location: Location | None = None
    results: tuple[Value, ...] = ()
    prefix: str = ""  # of its results' names, if it only checks or corrects; such nodes are numbered apart
    revised: str = ""  # the operation that it is part of, if that had other nodes when schedules had format 1


@dataclass(frozen=True)
class Operand:
    """Stands for the node's operand at `position`, among a `kernel_call`'s arguments."""

    position: int


@dataclass(eq=False, frozen=True)
class Output:
    """A result of the program: a new array with `strides` (row-major when None), or written into an input."""

    value: Value
    strides: tuple[Extent, ...] | None = None
    into: Value | None = None


@dataclass(eq=False, repr=False)
class Function:
    """Nodes in an order in which each follows its operands."""

    name: str
    nodes: list[Node] = field(default_factory=list)
    inputs: list[Value] = field(default_factory=list)
    outputs: list[Output] = field(default_factory=list)
    rewrites: list[str] = field(default_factory=list)  # the named rewrites that moved a rounding


@dataclass(eq=False, frozen=True)
class Combiner:
    """An associative function of n left and n right rank-0 values, made of `elementwise` and `constant` nodes.

    Operands, state and results share their dtypes: a narrow float is cast to float32 before it is reduced.
    """

    body: Function
    identity: tuple[Number, ...]
    commutative: bool
    builtin: str | None = None  # the elementwise function, when the body is just that, with its usual identity
