"""Plans `FlashAttention` for a few queries over a short cache, where the warps share the keys."""

from __future__ import annotations

from flydsl.schedule.language.pins import Pins
from flydsl.schedule.plans.attention.problem import Problem
from flydsl.schedule.plans.attention.records import FlashAttention
from flydsl.schedule.plans.rows.geometry import ceil_div, power_above, round_up
from flydsl.sizes import is_dynamic, upper_bound
from flydsl.targets import Target

MAX_QUERIES, MAX_FEATURES, MAX_WARPS = 16, 256, 16
KEYS, STRIP, WARPS = 16, 64, 8  # the keys of one instruction, and the features of v that a warp loads at once
STEP_REGISTERS, MOST_REGISTERS = 96, 160  # for the keys and values of one step: as a rule, and if a schedule asks
SHORT_BYTES = 32 << 20  # of keys and values. It skips no masked tile, which for more would be worth a kernel to find
MOST_STEPS = 6


def _obstacle(problem: Problem, target: Target) -> str | None:
    space = problem.space
    if target.isa != "sm_90":
        return f"{target} has no such engine"
    if not problem.gain or problem.factor or len(problem.own) > 1 or problem.dtype.bits != 16:
        return "it takes only the forward pass of a softmax, in 16 bits and without dropout"
    if is_dynamic(space.rows) or space.rows > MAX_QUERIES or space.repeats > 1:
        return f"it takes a fixed number of queries, at most {MAX_QUERIES} for each head of keys"
    if max(problem.own[0].cols, problem.region.cols) > MAX_FEATURES or len(problem.others) != 2:
        return f"its heads have at most {MAX_FEATURES} features"
    return None


def _registers(problem: Problem, bc: int) -> int:
    return bc * (round_up(problem.own[0].cols, 32) + round_up(problem.region.cols, STRIP)) // 64


def result_width(problem: Problem, threads: int) -> int:
    """The features that each thread finishes."""
    return next(n for n in (1, 2, 4, 8, 16) if problem.space.rows * ceil_div(problem.region.cols, n) <= threads)


def choose(problem: Problem, target: Target, pins: Pins) -> FlashAttention | None:
    """None if another engine is to run it. Raises ScheduleError if this one is pinned, and cannot."""
    is_pinned = bool(pins.get("share_keys"))
    if not is_pinned and (pins.values or _obstacle(problem, target)):
        return None
    if why := _obstacle(problem, target):
        raise pins.refusal(f"share_keys: {why}", "no plan", "share_keys")
    layers, keys = upper_bound(problem.layers), upper_bound(problem.space.others)
    useful = min(target.max_cluster, max(target.units // layers, 1), ceil_div(keys, KEYS * WARPS))
    splits, most = pins.get("splits", useful), max(STEP_REGISTERS // _registers(problem, KEYS), 1)
    # Each step waits for memory, so more warps are better than more steps, if their registers allow.
    is_light = _registers(problem, KEYS) <= STEP_REGISTERS and problem.space.rows <= 8 and problem.region.cols <= 128
    warps = pins.get("warps", MAX_WARPS if is_light and keys > KEYS * most * WARPS * splits else WARPS)
    chunks = ceil_div(keys, KEYS * warps * splits)
    bc = pins.get("bc", KEYS * ceil_div(chunks, ceil_div(chunks, most)))
    nbytes = layers * keys * sum(x.cols for x in problem.others) * problem.dtype.itemsize
    if not is_pinned and (nbytes > SHORT_BYTES or ceil_div(keys, bc * warps * splits) > MOST_STEPS):
        return None
    fixed = {"br": max(power_above(problem.space.rows), 8), "stages": 1, "tma": False}
    fits = bc % KEYS == 0 and _registers(problem, bc) <= MOST_REGISTERS and splits <= target.max_cluster
    fits &= WARPS <= warps <= MAX_WARPS and not pins.values.keys() & {"blocks", "pingpong"}
    if not fits or any(pins.get(name, value) != value for name, value in fixed.items()):
        message = (
            f"with share_keys, br={fixed['br']}, stages=1 and tma=False; warps is {WARPS} to {MAX_WARPS}, splits at "
        )
        message += f"most {target.max_cluster}, and bc a multiple of {KEYS} whose keys and values fit in registers"
        raise pins.refusal(message, "no plan", "bc", "warps", "splits", "share_keys")
    return FlashAttention(**fixed, bc=bc, warps=warps, splits=splits, share_keys=True)  # type: ignore[arg-type]
