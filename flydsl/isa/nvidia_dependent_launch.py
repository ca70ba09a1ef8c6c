"""Programmatic dependent launch: a kernel starts while the one before it still runs, and waits where it has to."""

from __future__ import annotations

from flydsl.isa.meaning import Effect
from flydsl.isa.table import HOPPER, ptx

ptx("wait_for_dependencies", HOPPER, "griddepcontrol.wait;", (), Effect(lambda lanes: lanes.wait_for_dependencies()))
ptx(
    "launch_dependents",
    HOPPER,
    "griddepcontrol.launch_dependents;",
    (),
    Effect(lambda lanes: lanes.launch_dependents()),
)
