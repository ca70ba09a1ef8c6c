"""Replays a compiled graph as one CUDA or HIP graph.

PyTorch's graph trees own the memory: they copy the inputs that move, and share one pool between the forward and
backward graphs and across graph breaks.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch
from torch import fx

from flydsl.torch import private
from flydsl.torch.report import ReplayWarning
from flydsl.torch.translate.nodes import is_update, tensors_of

Phase = Literal["inference", "forward", "backward"]
Boxed = Callable[[list[Any]], Any]


def devices_of(module: fx.GraphModule) -> set[torch.device]:
    return {tensor.device for node in module.graph.nodes if node.op != "output" for tensor in tensors_of(node)}


def obstacle(module: fx.GraphModule) -> str | None:
    """Why the graph cannot be captured."""
    devices = devices_of(module)
    if len(devices) != 1 or next(iter(devices)).type != "cuda":
        return f"its tensors are on {' and '.join(sorted(map(str, devices))) or 'no device'}, not on one GPU"
    if node := private.first_uncapturable_node(module):
        return f"{node.target} waits for the GPU"
    return None


def _fixed_inputs(inputs: Sequence[fx.Node], phase: Phase) -> list[int]:
    """Those that keep their address: parameters and buffers, or what the forward graph saved."""
    if phase == "backward":
        return [k for k, node in enumerate(inputs) if not node.name.startswith("tangents")]
    return [k for k in private.static_inputs() if "from_host" not in inputs[k].meta]


class Replayer:
    """Wraps the graphs of one compiled function, the forward graph first."""

    def __init__(self) -> None:
        self._device: int | None = None  # of the forward graph, if that is replayed

    def wrap(self, run: Boxed, module: fx.GraphModule, phase: Phase) -> Boxed:
        if phase == "backward" and self._device is None:
            return run
        reason = obstacle(module)
        if reason is not None:
            private.counters["inductor"]["cudagraph_skips"] += 1  # where PyTorch's own tools look
            warnings.warn(f"flydsl does not replay the {phase} graph: {reason}", ReplayWarning, stacklevel=2)
            return self._ending_the_step(run) if phase == "backward" else run
        self._device = devices_of(module).pop().index
        return self._replayed(run, module, phase)

    def _replayed(self, run: Boxed, module: fx.GraphModule, phase: Phase) -> Boxed:
        graph = module.graph
        inputs = graph.find_nodes(op="placeholder")
        fixed = _fixed_inputs(inputs, phase)
        details = {
            "device_index": self._device,
            "is_backward": phase == "backward",
            "is_inference": phase == "inference",
            "stack_traces": [getattr(result, "stack_trace", None) for result in graph.output_node().args[0]],
            "placeholders": tuple(private.placeholder_info(graph)),
            "mutated_input_idxs": tuple(k for k, node in enumerate(inputs) if _is_written(node)),
        }
        replay: Boxed | None = None

        def call(arguments: list[Any]) -> Any:
            nonlocal replay
            if replay is None:  # it needs real arguments, to tell the sizes among them from the tensors
                replay = private.cudagraphify(run, arguments, fixed, **details)
            return replay(arguments)

        return private.boxed(call)

    def _ending_the_step(self, run: Boxed) -> Boxed:
        """The pool is reused only once the forward graph's backward has run."""

        def call(arguments: list[Any]) -> Any:
            if manager := private.cudagraph_manager(self._device, create_if_none_exists=False):
                manager.set_to_running_backward()
            return run(arguments)

        return private.boxed(call)


def _is_written(node: fx.Node) -> bool:
    return "is_written" in node.meta or any(is_update(user) and user.args[0] is node for user in node.users)


def reset() -> None:
    if private.is_loaded("reset_cudagraphs"):
        private.reset_cudagraphs()
