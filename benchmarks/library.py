"""Times `flydsl.kernels` beside PyTorch on the GPU, and checks the results: `python -m benchmarks.library [names]`."""

from __future__ import annotations

import argparse
import gc
import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from benchmarks import peers, timing
from benchmarks.accuracy import as_tuple
from benchmarks.isolation import JobFailed, describe_error
from benchmarks.library_cases import CASES, Case, Function
from benchmarks.sharing import JOBS, alone, positive, side_by_side

TOLERANCE = 0.02  # for `difference` from the first peer, which rounds too
HEADER = "| Case | flydsl | Peers | Floor | Best peer / flydsl | Floor / flydsl | Error | |\n" + "|---" * 8 + "|"


@dataclass
class Row:
    """Times are microseconds, and are missing where nothing was timed."""

    error: float = math.nan
    ours: float | None = None
    floor: float = math.nan
    peers: dict[str, float] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    is_spoiled: bool = False  # a capture failed, after which PyTorch may fail in any later call of the process


def has_gpu() -> bool:
    return torch.cuda.is_available()


def difference(results: Any, expected: Any) -> float:
    """The worst row's distance, over its length or the mean one, so that one wrong row shows among thousands."""
    results, expected, worst = as_tuple(results), as_tuple(expected), 0.0
    if [(x.shape, x.dtype) for x in results] != [(x.shape, x.dtype) for x in expected]:
        return math.inf
    for x, y in zip(results, expected, strict=True):
        distances, lengths = (torch.linalg.vector_norm(t, dim=-1) for t in (x.float() - y.float(), y.float()))
        worst = max(worst, float((distances / lengths.clamp(min=lengths.mean())).nan_to_num(math.inf).max()))
    return worst


def make(name: str, small: bool) -> Case:
    gc.collect()
    torch.cuda.empty_cache()
    torch.manual_seed(0)
    return CASES[name].make(*(CASES[name].small_sizes if small else CASES[name].sizes))


def _under_inductor(case: Case, mode: str) -> Function:
    torch._dynamo.reset()
    return torch.compile(next(iter(case.peers.values())), mode=peers.INDUCTOR_MODES[mode], dynamic=False)


def _agreeing(rivals: dict[str, Function], inputs: Sequence[torch.Tensor], expected: Any, row: Row) -> list[str]:
    names = []
    for name, peer in rivals.items():
        try:
            error = difference(peer(*inputs), expected)
        except Exception as failure:  # such as a form that this release or this card lacks
            row.notes.append(f"{name} failed: {describe_error(failure)[:120]}")
            continue
        if error <= TOLERANCE:
            names.append(name)
        else:
            row.notes.append(f"{name} is left out, as it is off by {error:.1e}")
    return names


@torch.no_grad()
def measure(name: str, small: bool, mode: str | None) -> Row:
    """Without a GPU it only checks the results."""
    torch.backends.cudnn.benchmark = True
    case, row = make(name, small), Row()
    ours, rivals = partial(case.ours, **case.options), dict(case.peers)
    with alone():  # cuDNN times its algorithms in the first call
        expected = next(iter(rivals.values()))(*case.inputs)
    if mode:
        rivals[mode] = _under_inductor(case, mode)
    names = _agreeing(rivals, case.inputs, expected, row)
    if not has_gpu():
        row.error = difference(ours(*case.inputs), expected)
        return row

    captured = timing.capture(ours, case.inputs)
    moved = sum(x.nbytes for x in (*case.inputs, *captured.outputs))
    row.floor = 1e6 * max(moved / timing.copy_bandwidth(), case.flops / timing.matrix_flops())
    contenders = {"flydsl": captured}
    for peer in names:
        try:
            contenders[peer] = timing.capture(rivals[peer], case.inputs)
        except Exception as failure:
            row.notes.append(f"{peer} failed: {describe_error(failure)[:120]}")
            row.is_spoiled = True
    row.peers = timing.median_microseconds(contenders)
    row.ours = row.peers.pop("flydsl")
    with alone():
        captured.replay_poisoned()  # the very replay that was timed is checked
        row.error = difference(captured.outputs, expected)
    return row


def line(name: str, row: Row) -> str:
    cells, notes, goal = [""] * 5, list(row.notes), CASES[name].goal
    if row.error > TOLERANCE:
        notes.insert(0, "WRONG")
    if row.ours is not None:
        speeds = {"peer": min(row.peers.values(), default=math.nan) / row.ours, "floor": row.floor / row.ours}
        others = ", ".join(f"{peer} {microseconds:.1f}" for peer, microseconds in row.peers.items())
        cells = [f"{row.ours:.1f}", others, f"{row.floor:.1f}", *(f"{speed:.2f}" for speed in speeds.values())]
        if goal and row.error <= TOLERANCE and not math.isnan(speeds[goal[0]]):
            notes.insert(0, f"{'meets' if speeds[goal[0]] >= goal[1] else 'MISSES'} {goal[1]} x {goal[0]}")
    error = "" if math.isnan(row.error) else f"{row.error:.1e}"
    return f"| {' | '.join([name, *cells, error, '; '.join(notes)])} |"


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.library", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"beginnings of: {', '.join(CASES)}")
    parser.add_argument("--inductor", choices=("none", *peers.INDUCTOR_MODES), default="inductor", help="as a peer")
    parser.add_argument("--small", action="store_true", help="tiny shapes, which the simulator can check")
    parser.add_argument("--seconds", type=float, default=600, help="for the whole run; later cases are left out")
    parser.add_argument("--timeout", type=float, default=300, metavar="SECONDS", help="for one case")
    parser.add_argument("--jobs", type=positive, default=JOBS, help="the cases that compile side by side")
    options = parser.parse_args(argv)
    if unknown := [start for start in options.names if not any(name.startswith(start) for name in CASES)]:
        parser.error(f"no case begins with {' or '.join(unknown)}")
    if not options.small and not has_gpu():
        parser.error("it needs a GPU, or --small")
    options.names = [name for name in CASES if name.startswith(tuple(options.names or [""]))]
    return options


def main(argv: Sequence[str] | None = None) -> int:
    """Gives 1 if a case was wrong, failed or was left out. A missed goal is only reported."""
    options, all_well = parse(argv), True
    machine = f"{torch.cuda.get_device_name()}; microseconds" if has_gpu() else "The simulator, so nothing is timed"
    print(f"PyTorch {torch.__version__}. {machine}.\n\n{HEADER}", flush=True)
    mode = options.inductor if has_gpu() and options.inductor != "none" else None
    cases = {name: (name, options.small, mode if CASES[name].compiled else None) for name in options.names}
    limits = options.jobs, options.timeout, options.seconds
    for name, found in side_by_side(measure, cases, *limits, is_spoiled=lambda row: row.is_spoiled):
        row = Row(notes=[f"FAILED: {found}"]) if isinstance(found, JobFailed) else found
        all_well &= row.error <= TOLERANCE
        print(line(name, row), flush=True)
    return 0 if all_well else 1


if __name__ == "__main__":
    sys.exit(main())
