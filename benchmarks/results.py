"""The results as text, and on disk as they arrive."""

from __future__ import annotations

import json
import statistics
from pathlib import Path
from typing import Any

from benchmarks.amd_code import Loop
from benchmarks.chart import draw

Row = dict[str, Any]

TIMING_HEADER = (
    f"{'workload':<25}{'flydsl µs':>10}{'eager':>9}{'inductor':>9}{'best peer':>10} {'':<13}"
    f"{'speed-up':>9}{'floor':>8}{'of floor':>9}{'error/bar':>10}"
)
COMPILE_HEADER = f"{'workload':<25}{'target':<8}{'cold s':>7}{'CPU s':>7}{'imports s':>10}  kernels"

# The manual quotes a mean for each of these parts of the workloads.
_MEMORY_BOUND = ("elementwise", "reduction", "row")
_OUTSIDE_THE_HEADLINE = ("gated_recurrence", "gemm_ragged", "gemm_batched", "gemm_long_k", "attention_causal_backward")


def speed_up(row: Row) -> float | None:
    return min(row["peers"].values()) / row["microseconds"] if row.get("peers") else None


def _cell(number: float | None, width: int, digits: int = 1) -> str:
    return f"{'-' if number is None else format(number, f'.{digits}f'):>{width}}"


def problem_line(name: str, row: Row) -> str:
    return f"{name:<25}{row['status']}: {row['reason']}"


def timing_line(name: str, row: Row) -> str:
    if "microseconds" not in row:
        return problem_line(name, row)
    peers = row["peers"]
    best = min(peers, key=peers.get, default="")
    cells = [f"{name:<25}", _cell(row["microseconds"], 10), _cell(peers.get("eager"), 9)]
    cells += [_cell(peers.get("inductor"), 9), _cell(peers.get(best), 10), f" {best:<13}", _cell(speed_up(row), 9, 2)]
    cells += [_cell(row["floor"], 8), f"{row['floor'] / row['microseconds']:>9.0%}"]
    cells += [_cell(row["error_over_bar"], 10, 2), "  WRONG RESULT" if row["status"] == "wrong" else ""]
    cells += [f"\n{'':<25}{peer} failed: {reason}" for peer, reason in row["failed_peers"].items()]
    return "".join(cells)


def _kernel_text(kernel: Row) -> str:
    if "registers" not in kernel:
        return str(kernel["plan"])
    loads, stores = (
        " ".join(f"{count}x{bits}b" for bits, count in kernel[direction].items()) or "none"
        for direction in ("load", "store")
    )
    used = f"{kernel['registers']} registers, {kernel['spills']} spills"
    text = f"{kernel['plan'].split('(')[0]}: {used}; loads {loads}; stores {stores}"
    if counts := kernel.get("main_loop"):
        loop = Loop(**counts)
        text += f"; main loop {loop.instructions} instructions, {loop.matrix} MFMA, {loop.valu} VALU"
        text += f" ({loop.others_per_tile:.0f} besides MFMA for each 64x64x32)"
    return text


def compile_line(name: str, target: str, row: Row) -> str:
    if "reason" in row:
        return f"{name:<25}{target:<8}failed: {row['reason']}"
    head = f"{name:<25}{target:<8}{row['seconds']:>7.2f}{row['cpu_seconds']:>7.2f}{row['import_seconds']:>10.2f}  "
    return head + f"\n{'':<{len(head)}}".join(map(_kernel_text, row["kernels"]))


def summary(rows: dict[str, Row]) -> str:
    """Only right results count."""
    timed = {name: row for name, row in rows.items() if row["status"] == "ok" and "microseconds" in row}
    lines = [f"{len(timed)} of {len(rows)} workloads were timed and right."]
    gains = {name: ratio for name, row in timed.items() if (ratio := speed_up(row))}
    suites: dict[str, dict[str, float]] = {}
    for name, ratio in gains.items():
        suites.setdefault(timed[name].get("suite") or "core", {})[name] = ratio
    core = suites.pop("core", {})
    memory_bound = {name: ratio for name, ratio in core.items() if timed[name]["family"] in _MEMORY_BOUND}
    headline = {name: ratio for name, ratio in core.items() if name not in _OUTSIDE_THE_HEADLINE}
    against = {
        "the best peer": gains,
        f"the best peer, for the {len(headline)} of the headline": headline,
        f"the best peer, for {len(memory_bound)} elementwise, reduction and row workloads": memory_bound,
        **{f"the best peer, for {len(ratios)} of the suite `{suite}`": ratios for suite, ratios in suites.items()},
        "the floor": {name: row["floor"] / row["microseconds"] for name, row in timed.items()},
    }
    for rival, ratios in against.items():
        if ratios:
            worst, mean = min(ratios, key=ratios.__getitem__), statistics.geometric_mean(ratios.values())
            lines.append(f"Against {rival}: geometric mean {mean:.3f}x, lowest {ratios[worst]:.3f}x ({worst}).")
    return "\n".join(lines)


class Results:
    def __init__(self, folder: Path, machine: Row) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.folder = folder
        self.machine = machine
        self.workloads: dict[str, Row] = {}
        self.simulator: Row = {}
        self.host_time: Row = {}
        self.tuning: dict[str, Row] = {}
        self._lines: list[str] = []

    def say(self, text: str) -> None:
        """Prints a line of the table, and saves everything so far."""
        print(text, flush=True)
        self._lines.append(text)
        data = {"machine": self.machine, "workloads": self.workloads, "simulator": self.simulator}
        data |= {"host_time": self.host_time, "tuning": self.tuning}
        self._write("results.json", json.dumps(data, indent=1))
        self._write("table.txt", "\n".join(self._lines))
        self._write("chart.svg", draw(self.machine, self.workloads))

    @property
    def all_well(self) -> bool:
        compiles = [each for row in self.workloads.values() for each in row.get("compile", {}).values()]
        bad_workload = any(row["status"] in ("wrong", "failed") for row in self.workloads.values())
        failed = any("reason" in row for row in (*compiles, *self.simulator.values(), self.host_time))
        return not bad_workload and not failed and all(row["status"] == "ok" for row in self.tuning.values())

    def _write(self, name: str, text: str) -> None:
        partial = self.folder / f"{name}.partial"
        partial.write_text(text + "\n", encoding="utf-8")
        partial.replace(self.folder / name)
