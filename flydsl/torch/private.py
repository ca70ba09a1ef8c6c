"""PyTorch's private and experimental interfaces, which any release may move. The rest of the backend finds them here.

Each is looked up at its first use, so one that is gone breaks only what needs it.
"""

from __future__ import annotations

import contextlib
import pkgutil
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch

from flydsl.errors import CompileError

TESTED = "2.11 to 2.14"

PLACES = {
    "assert_async": "torch:_assert_async",
    "DispatchKey": "torch._C:DispatchKey",
    "are_transforms_active": "torch._C:_are_functorch_transforms_active",
    "below_autograd": "torch._C:_AutoDispatchBelowAutograd",
    "core_aten_decompositions": "torch._decomp:core_aten_decompositions",
    "get_decompositions": "torch._decomp:get_decompositions",
    "list_backends": "torch._dynamo:list_backends",
    "register_backend": "torch._dynamo:register_backend",
    "dynamo_config": "torch._dynamo:config",
    "aot_autograd": "torch._dynamo.backends.common:aot_autograd",
    "TensorifyScalarRestartAnalysis": "torch._dynamo.exc:TensorifyScalarRestartAnalysis",
    "TensorifyState": "torch._dynamo.symbolic_convert:TensorifyState",
    "counters": "torch._dynamo.utils:counters",
    "min_cut_partition": "torch._functorch.partitioners:min_cut_rematerialization_partition",
    "active_fake_mode": "torch._guards:active_fake_mode",
    "current_compile_id": "torch._guards:CompileContext.current_compile_id",
    "tracing_context": "torch._guards:TracingContext.get",
    "cudagraphify": "torch._inductor.cudagraph_trees:cudagraphify_impl",
    "cudagraph_manager": "torch._inductor.cudagraph_trees:get_manager",
    "reset_cudagraphs": "torch._inductor.cudagraph_trees:reset_cudagraph_trees",
    "placeholder_info": "torch._inductor.cudagraph_utils:get_placeholder_info",
    "inductor_decompositions": "torch._inductor.decomposition:decompositions",
    "first_uncapturable_node": "torch._inductor.utils:get_first_incompatible_cudagraph_node",
    "FakeTensor": "torch._subclasses.fake_tensor:FakeTensor",
    "FakeTensorMode": "torch._subclasses.fake_tensor:FakeTensorMode",
    "is_fake": "torch._subclasses.fake_tensor:is_fake",
    "unset_fake_temporarily": "torch._subclasses.fake_tensor:unset_fake_temporarily",
    "FunctionalTensor": "torch._subclasses.functional_tensor:FunctionalTensor",
    "get_proxy_mode": "torch.fx.experimental.proxy_tensor:get_proxy_mode",
    "untraced": "torch.fx.experimental.proxy_tensor:disable_proxy_modes_tracing",
    "guard_scalar": "torch.fx.experimental.symbolic_shapes:guard_scalar",
    "statically_known_true": "torch.fx.experimental.symbolic_shapes:statically_known_true",
    "sym_eq": "torch.fx.experimental.symbolic_shapes:sym_eq",
    "disable_current_modes": "torch.utils._python_dispatch:_disable_current_modes",
    "tree_leaves": "torch.utils._pytree:tree_leaves",
    "tree_map_only": "torch.utils._pytree:tree_map_only",
}


@contextlib.contextmanager
def _needing(interface: str) -> Iterator[None]:
    try:
        yield
    except (ImportError, AttributeError) as error:
        raise CompileError(
            f"flydsl needs {interface}, which PyTorch {torch.__version__} does not have; "
            f"upgrade flydsl, or install a PyTorch from {TESTED}"
        ) from error


def __getattr__(name: str) -> Any:
    if name not in PLACES:
        raise AttributeError(name)
    with _needing(PLACES[name].replace(":", ".")):
        found = globals()[name] = pkgutil.resolve_name(PLACES[name])
    return found


def is_loaded(name: str) -> bool:
    """Whether anything has imported the module that holds this interface."""
    return PLACES[name].partition(":")[0] in sys.modules


def _attribute(owner: Any, name: str) -> Any:
    if not hasattr(owner, name):
        with _needing(f"{getattr(owner, '__name__', type(owner).__name__)}.{name}"):
            raise AttributeError(name)
    return getattr(owner, name)


def dual_level() -> int:
    """Of forward-mode AD. It is negative while that is off."""
    level: int = _attribute(torch.autograd.forward_ad, "_current_level")
    return level


def formula_of(number: Any) -> Any:
    """The SymPy expression of a symbolic number."""
    return _attribute(number.node, "expr")


def hint_of(number: Any) -> Any:
    """A symbolic number's value in the call that is being traced. None if that depends on data."""
    return _attribute(number.node, "hint")


def storage_of(tensor: Any) -> int:
    """Equal for fake tensors that share memory."""
    identity: int = _attribute(tensor.untyped_storage(), "_cdata")
    return identity


def writes_to(tensor: Any) -> int:
    """How often a tensor, or a view of its base, has been written in place."""
    return 0 if tensor.is_inference() else int(_attribute(tensor, "_version"))


def static_inputs() -> list[int]:
    """Those of the graph being compiled that keep their address: parameters and buffers."""
    return list(_attribute(_attribute(__getattr__("tracing_context")(), "fw_metadata"), "static_input_indices"))


def call_composite(operator: Any, *args: Any, **kwargs: Any) -> Any:
    """PyTorch's own definition of an operator in terms of others."""
    return _attribute(operator, "_op_dk")(__getattr__("DispatchKey").CompositeImplicitAutograd, *args, **kwargs)


@contextlib.contextmanager
def composite_replaced(operator: Any, definition: Callable[..., Any]) -> Iterator[None]:
    """It acts in Python's dispatcher, which is on only while a graph is traced."""
    kernels, cache = _attribute(operator, "py_kernels"), _attribute(operator, "_dispatch_cache")
    before = dict(kernels)
    kernels[__getattr__("DispatchKey").CompositeImplicitAutograd] = definition
    cache.clear()
    try:
        yield
    finally:
        kernels.clear()
        kernels.update(before)
        cache.clear()
