"""PyTorch's private and experimental interfaces, which any release may move. The rest of the backend finds them here.

Each is looked up at its first use, so one that is gone breaks only what needs it.
"""

from __future__ import annotations

import contextlib
import dataclasses
import pkgutil
import sys
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch

from flydsl.errors import CompileError

TESTED = "2.11 to 2.14"
POLICY = "_checkpoint_context_fn"  # in the `meta` of a subgraph of Dynamo's that is checkpointed selectively
NATIVE, NATIVE_NN = "torch._C", "torch._C._nn"  # the `__module__` of functions that are written in C++

PLACES = {
    "check": "torch:_check",
    "assert_async": "torch:_assert_async",
    "DispatchKey": "torch._C:DispatchKey",
    "are_transforms_active": "torch._C:_are_functorch_transforms_active",
    "is_transformed": "torch._C:_functorch.is_functorch_wrapped_tensor",
    "below_autograd": "torch._C:_AutoDispatchBelowAutograd",
    "core_aten_decompositions": "torch._decomp:core_aten_decompositions",
    "get_decompositions": "torch._decomp:get_decompositions",
    "list_backends": "torch._dynamo:list_backends",
    "register_backend": "torch._dynamo:register_backend",
    "dynamo_config": "torch._dynamo:config",
    "aot_autograd": "torch._dynamo.backends.common:aot_autograd",
    "GlobalStateSource": "torch._dynamo.source:GlobalStateSource",
    "TensorifyScalarRestartAnalysis": "torch._dynamo.exc:TensorifyScalarRestartAnalysis",
    "TensorifyState": "torch._dynamo.symbolic_convert:TensorifyState",
    "disable_dynamo": "torch._dynamo:disable",
    "counters": "torch._dynamo.utils:counters",
    "functorch_config": "torch._functorch:config",
    "autograd_cache": "torch._functorch._aot_autograd.autograd_cache",
    "artifact_folder": "torch._functorch._aot_autograd.autograd_cache:AOTAutogradCache._get_tmp_dir_for_key",
    "min_cut_partition": "torch._functorch.partitioners:min_cut_rematerialization_partition",
    "active_fake_mode": "torch._guards:active_fake_mode",
    "Guard": "torch._guards:Guard",
    "current_compile_id": "torch._guards:CompileContext.current_compile_id",
    "tracing_context": "torch._guards:TracingContext.get",
    "any_tracing_context": "torch._guards:TracingContext.try_get",
    "auto_functionalized": "torch._higher_order_ops.auto_functionalize:auto_functionalized_v2",
    "call_auto_functionalized": "torch._higher_order_ops.auto_functionalize:auto_functionalized_v2_dense",
    "cudagraphify": "torch._inductor.cudagraph_trees:cudagraphify_impl",
    "cudagraph_manager": "torch._inductor.cudagraph_trees:get_manager",
    "reset_cudagraphs": "torch._inductor.cudagraph_trees:reset_cudagraph_trees",
    "placeholder_info": "torch._inductor.cudagraph_utils:get_placeholder_info",
    "inductor_decompositions": "torch._inductor.decomposition:decompositions",
    "first_uncapturable_node": "torch._inductor.utils:get_first_incompatible_cudagraph_node",
    "HigherOrderOperator": "torch._ops:HigherOrderOperator",
    "OpOverload": "torch._ops:OpOverload",
    "OpOverloadPacket": "torch._ops:OpOverloadPacket",
    "FakeTensor": "torch._subclasses.fake_tensor:FakeTensor",
    "FakeTensorMode": "torch._subclasses.fake_tensor:FakeTensorMode",
    "is_fake": "torch._subclasses.fake_tensor:is_fake",
    "unset_fake_temporarily": "torch._subclasses.fake_tensor:unset_fake_temporarily",
    "FunctionalTensor": "torch._subclasses.functional_tensor:FunctionalTensor",
    "record_artifact": "torch.compiler._cache:CacheArtifactManager.record_artifact",
    "lazy_graph_module": "torch.fx._lazy_graph_module:_LazyGraphModule",
    "shapes_config": "torch.fx.experimental._config",
    "SymNode": "torch.fx.experimental.sym_node:SymNode",
    "make_fx": "torch.fx.experimental.proxy_tensor:make_fx",
    "subscripts_as_gathers": "torch._dynamo._trace_wrapped_higher_order_op:TransformGetItemToIndex",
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


def boxed(function: Any) -> Callable[[list[Any]], Any]:
    """Tells AOTAutograd that the function takes its arguments as one list."""
    function._boxed_call = True
    return function


def add_guard(make_test: Callable[[], Callable[[], bool]], meaning: str) -> None:
    """Dynamo runs the graph that it is compiling only while the test holds. It is made when all tracing is over."""

    def install(builder: Any, guard: Any) -> None:
        holds = make_test()
        _attribute(builder.guard_manager.root, "add_lambda_guard")(lambda frame: holds(), [f"False  # {meaning}"], None)

    guards = _attribute(__getattr__("tracing_context")().guards_context, "dynamo_guards")
    guards.add(__getattr__("Guard")(__getattr__("GlobalStateSource")(), install))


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


# What the warm start needs. A "traced" is the record from which AOTAutograd makes its wrappers without tracing.


def may_cache_tracing() -> bool:
    context = __getattr__("any_tracing_context")()
    is_plain = context is not None and not _attribute(context, "fakify_first_call")
    bundles = _attribute(__getattr__("autograd_cache"), "should_bundle_autograd_cache")()
    return is_plain and not bundles and bool(__getattr__("autograd_cache").should_use_local_autograd_cache())


def tracing_settings() -> list[Any]:
    """The private options that AOTAutograd and the symbolic sizes read."""
    configs = __getattr__("functorch_config"), __getattr__("shapes_config")
    return [sorted(_attribute(config, "get_config_copy")().items()) for config in configs]


def history_of(tensor: torch.Tensor) -> tuple[bool, ...]:
    """What AOTAutograd asks about an input besides its layout."""
    return tensor.is_leaf, tensor.requires_grad, tensor.is_inference(), _attribute(tensor, "_is_view")()


def keeps_address(node: torch.fx.Node) -> bool:
    """For an input of Dynamo's graph."""
    return bool(node.meta.get("tensor_dict", {}).get("_dynamo_static_input_type"))


def calls_back(module: torch.fx.GraphModule) -> bool:
    """Whether AOTAutograd runs functions of the user's that are no nodes of this graph of Dynamo's."""
    return POLICY in module.meta or hasattr(module, "saved_tensors_hooks_pack_0")


def examples_of(symbols: Iterable[Any], fake_mode: Any) -> dict[Any, Any]:
    shapes = _attribute(fake_mode, "shape_env")
    return {symbol: _attribute(shapes, "backed_var_to_val")[symbol] for symbol in symbols}


def symbolic(kind: str, formula: Any, example: Any, fake_mode: Any) -> Any:
    """A `torch.SymInt`, `SymFloat` or `SymBool`."""
    plain = {"SymInt": int, "SymFloat": float, "SymBool": bool}[kind]
    return getattr(torch, kind)(__getattr__("SymNode")(formula, fake_mode.shape_env, plain, plain(example)))


def fake_tensor(shape: Any, strides: Any, offset: Any, dtype: torch.dtype, device: torch.device, fake_mode: Any) -> Any:
    with _attribute(fake_mode.shape_env, "suppress_guards")():
        if isinstance(offset, int) and not offset:
            layout = torch.empty_strided(shape, strides, dtype=dtype, device="meta")
        else:
            end = offset + 1 + sum(extent * stride for extent, stride in zip(shape, strides, strict=True))
            layout = torch.empty(end, dtype=dtype, device="meta").as_strided(shape, strides, offset)
        return __getattr__("FakeTensor")(fake_mode, layout, device)


def as_cacheable(runner: Any) -> Any:
    """AOTAutograd makes a record only if the compiled graphs have keys."""
    runner._fx_graph_cache_key = "flydsl"
    return runner


def donate_nothing() -> None:
    """While a backward graph is compiled. Ours leave what was saved as it is, so they may run twice."""
    if (context := __getattr__("any_tracing_context")()) and (metadata := _attribute(context, "fw_metadata")):
        metadata.bw_donated_idxs = []


@contextlib.contextmanager
def _replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    before = vars(owner)[name] if isinstance(owner, type) else _attribute(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


@contextlib.contextmanager
def tracing_captured(module: torch.fx.GraphModule) -> Iterator[list[Any]]:
    """Around AOTAutograd's work on `module`. The list gets the record, unless that would lose guards on aliasing.

    PyTorch's own cache is not used: its key hashes all of PyTorch's source, and knows nothing of ours.
    """
    cache, key, captured = __getattr__("autograd_cache"), f"flydsl-{uuid.uuid4().hex}", list[Any]()
    key_of, save = _attribute(cache, "autograd_cache_key"), _attribute(cache.AOTAutogradCache, "save")
    guards = _attribute(__getattr__("tracing_context")().guards_context, "aotautograd_guards")

    def own_key(given: Any, *args: Any, **kwargs: Any) -> Any:
        return (key, []) if given is module else key_of(given, *args, **kwargs)

    def own_save(given: str, traced: Any, *args: Any, **kwargs: Any) -> None:
        if given != key:
            save(given, traced, *args, **kwargs)
        elif not guards:
            captured.append(dataclasses.replace(traced, **{name: None for name in vars(traced) if "_str" in name}))

    with (
        __getattr__("functorch_config").patch(force_autograd_cache=True, force_non_lazy_backward_lowering=True),
        _replaced(cache, "autograd_cache_key", own_key),
        _replaced(cache.AOTAutogradCache, "save", staticmethod(own_save)),
    ):
        yield captured


def guards_of(traced: Any) -> str | None:
    guards: str | None = _attribute(traced, "guards_expr")
    return guards


def guards_hold(guards: str | None, sizes: Sequence[torch.SymInt]) -> bool:
    """In the call that is being traced. It makes no guard."""
    shapes = __getattr__("tracing_context")().fake_mode.shape_env
    return not guards or bool(_attribute(shapes, "evaluate_guards_expression")(guards, list(map(hint_of, sizes))))


def metadata_of(traced: Any) -> contextlib.AbstractContextManager[None]:
    """Inside it, graphs are compiled as they were under AOTAutograd."""
    return _replaced(__getattr__("tracing_context")(), "fw_metadata", _attribute(traced, "runtime_metadata"))


def wrap_as_traced(traced: Any, runners: Sequence[Any], held: Sequence[Any], inputs: Sequence[Any]) -> Any:
    """What AOTAutograd would return, for these forward and backward functions. Dynamo gets the record's guards."""
    disable = __getattr__("disable_dynamo")
    functions = [runners[0], *map(disable, runners[1:])]
    for part, function in zip((traced.compiled_fw, traced.compiled_bw), functions, strict=False):
        part.load, part.post_compile = lambda inputs, function=function: function, lambda loaded, config: loaded
    compiled = _attribute(traced, "wrap_post_compile")([*held, *inputs], traced.sanitized_aot_config, {})
    return disable(lambda *arguments: compiled([*held, *arguments]))
