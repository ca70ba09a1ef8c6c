"""Kernels that start before the one ahead of them has ended. Only Hopper has this; elsewhere these emit nothing."""

from __future__ import annotations

from flydsl import isa
from flydsl.dsl import trace
from flydsl.dsl.phases import WAIT


def _execute(name: str) -> None:
    if isa.has(name, trace.current_kernel(name).target):
        trace.instruction(name)


def wait_for_dependencies() -> None:
    """Waits until the kernel before this one has ended, and its stores are visible.

    Under `launch(dependent=True)`, a kernel may until then only read global memory that no running kernel writes.
    """
    if wait := trace.current_kernel("wait_for_dependencies").state.get(WAIT):
        wait()
    else:
        _execute("wait_for_dependencies")


def launch_dependents() -> None:
    """Lets the next kernel start, if it is a dependent launch, once every block of this one has called it or ended."""
    _execute("launch_dependents")
