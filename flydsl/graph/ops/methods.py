"""The functions behind the operators and methods of `Tensor`. Importing this module fills `tensor.OPERATIONS`."""

from flydsl.graph.ops import elementwise, reductions
from flydsl.graph.ops.indexing import subscript
from flydsl.graph.ops.manipulation import matrix_transpose, permute_dims, reshape
from flydsl.graph.ops.products import matmul
from flydsl.graph.ops.promotion import astype
from flydsl.graph.ops.scatters import scatter
from flydsl.graph.ops.size_values import size_value
from flydsl.graph.tracing.tensor import OPERATIONS

_ELEMENTWISE = """
    abs add bitwise_and bitwise_invert bitwise_left_shift bitwise_or bitwise_right_shift bitwise_xor divide equal
    floor_divide greater greater_equal less less_equal multiply negative not_equal positive pow remainder subtract
"""
_REDUCTIONS = "all any argmax argmin max mean min prod std sum var"
_OTHERS = (astype, matmul, matrix_transpose, permute_dims, reshape, scatter, size_value, subscript)

OPERATIONS.update((name, getattr(elementwise, name)) for name in _ELEMENTWISE.split())
OPERATIONS.update((name, getattr(reductions, name)) for name in _REDUCTIONS.split())
OPERATIONS.update((function.__name__, function) for function in _OTHERS)
