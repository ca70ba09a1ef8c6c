"""The passes that every graph goes through before it is scheduled. Each takes time linear in the graph's size."""

from __future__ import annotations

from collections import Counter

from flydsl import dtypes
from flydsl.graph.ir.core import Function, Node, Value
from flydsl.graph.ir.nodes import VIEWS, operation
from flydsl.graph.passes.attention_recognition import recognise_attention
from flydsl.graph.passes.cleanup import finished, with_rules_applied, without_dead_code
from flydsl.graph.passes.rewriter import Rewriter, producer
from flydsl.graph.passes.rules import RULES


def simplify(function: Function, *, only_softmax: bool = False) -> Function:
    """A new function with the same inputs and outputs. A named value that an output needs keeps its name.

    With `only_softmax`, no other chain of dots becomes attention.
    """
    function = with_rules_applied(function)
    if sum(node.op == "dot" for node in function.nodes) > 1 and recognise_attention(
        function, only_softmax=only_softmax
    ):
        function = with_rules_applied(without_dead_code(function))
    if "attention" not in function.rewrites and any(node.attrs.get("written") for node in function.nodes):
        function.rewrites.append("attention")
    return with_fmas(function)


def with_fmas(function: Function) -> Function:
    """The last step of `simplify`. The body of a loop on the chip takes it alone, since its dots stay dots."""
    return finished(without_dead_code(_contracted(function)))


def _contracted(function: Function) -> Function:
    """Fuses a product into the sum that is its only use.

    A product with a second use stays rounded: otherwise `x * s - max(x * s)` would not be zero at the maximum.
    """
    uses = Counter(operand for node in function.nodes for operand in node.operands)
    uses.update(output.value for output in function.outputs)
    products: set[Value] = set()
    for node in function.nodes:
        if operation(node) in ("mul", "div") or (operation(node) in (*VIEWS, "neg") and node.operands[0] in products):
            products.add(node.results[0])
    rewriter = Rewriter(function, RULES)

    def as_fma(node: Node) -> Value | None:
        name = operation(node)
        if name not in ("add", "sub") or node.results[0].dtype not in (dtypes.float32, dtypes.float64):
            return None
        # Equal products must cancel, as in `x * s - max(x) * s`, which they do only if both are rounded.
        if name == "sub" and products.issuperset(node.operands):
            return None
        for side, product in enumerate(node.operands):
            if producer(product, "mul") and uses[product] == 1:
                a, b, c = (rewriter.new[value] for value in (*product.node.operands, node.operands[1 - side]))
                if name == "sub":
                    b, c = (rewriter.apply("neg", b), c) if side else (b, rewriter.apply("neg", c))
                rewriter.note("fma")
                return rewriter.apply("fma", a, b, c)
        return None

    return rewriter.run(as_fma)
