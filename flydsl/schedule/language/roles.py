"""Gives the parts of a split axis their roles in a plan: blocks, threads, unrolled steps and vector elements."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from flydsl.schedule.language.axes import Axis, no_plan
from flydsl.schedule.language.pins import Pins
from flydsl.targets import Target

_PREFERENCE = ("thread", "vector", "unroll", "warp", "cluster", "step", "block")  # for an inner part left unbound


def roles_of(axis: Axis | None, roles: Sequence[str]) -> dict[str, Axis]:
    """Gives each part of the axis a role, in order. An unbound outermost part gets none: heuristics divide it."""
    if axis is None or not axis.touched:
        return {}
    leaves = axis.leaves()
    if leaves[0].binding is None:
        leaves, roles = leaves[1:], roles[1:]
    fitting = [
        chosen
        for chosen in itertools.combinations(roles, len(leaves))
        if all(leaf.binding in (None, role) for leaf, role in zip(leaves, chosen, strict=True))
    ]
    if not fitting:
        nest = ", ".join(leaf.binding or "unbound" for leaf in axis.leaves())
        hint = "; rfactor spreads a reduction over blocks" if "block" not in roles and "block" in nest else ""
        raise no_plan(
            f"no plan runs {axis} as ({nest}): its parts can be {', '.join(roles)}, in that order{hint}", axis
        )
    best = min(fitting, key=lambda chosen: sorted(map(_PREFERENCE.index, chosen)))
    return dict(zip(best, leaves, strict=True))


def pin_roles(pins: Pins, axis: Axis, found: dict[str, Axis], roles: Sequence[str], names: dict[str, str]) -> None:
    """Pins `names[role]` for each role: to its part's extent, or to 1 if the parts leave no room for it."""
    first = 0 if axis.leaves()[0].binding not in (None, "block") else min(map(roles.index, found))
    for role, name in names.items():
        if role in found:
            pins.set(name, found[role].extent, found[role].location)
        elif roles.index(role) >= first:
            pins.set(name, 1, axis.location)


def merge_warps(found: dict[str, Axis], target: Target) -> dict[str, Axis]:
    """Turns (warp, thread) into one thread part."""
    if "warp" not in found:
        return found
    warp, lanes = found["warp"], found["thread"].extent if "thread" in found else 1
    if lanes != target.wave:
        raise no_plan(f"a warp axis needs a thread axis of {target.wave} inside it on {target}, not {lanes}", warp)
    merged = Axis(warp.stage, warp.name, warp.extent * lanes, warp.reduced, location=warp.location)
    return {role: axis for role, axis in found.items() if role != "warp"} | {"thread": merged}


def inner_extent(axis: Axis) -> int:
    return math.prod(leaf.extent for leaf in axis.leaves()[1:])


def divides(last: Axis, outer: Sequence[Axis]) -> bool:
    """Whether the parts of `last` never reach into the next step of an axis outside it."""
    return last.span % inner_extent(last) == 0 or all(last.into and axis.into is last.into for axis in outer)
