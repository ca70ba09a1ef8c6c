"""Times the tutorial's blur under each of its schedules."""

from __future__ import annotations

from typing import Any

import torch

import flydsl.graph as fg
from benchmarks.timing import capture, median_microseconds

SIDE = 8194


def blur(image: Any) -> Any:
    across = (image[:, :-2] + image[:, 1:-1] + image[:, 2:]) / 3
    across = across.named("across") if isinstance(across, fg.Tensor) else across
    return (across[:-2] + across[1:-1] + across[2:]) / 3


def stored(s: Any) -> None:
    s["across"].compute_root()


def tiled(s: Any) -> None:
    (out,) = s.outputs
    s["across"].compute_at(out, out.tile(dict(zip(out.axes, (32, 128), strict=True))))


def sliding(s: Any) -> None:
    (out,) = s.outputs
    strip, step, rows = out.split(out.axes[0], 16, 2)
    out.unroll(rows).vectorize(out.split(out.axes[1], 4)[1])
    s["across"].compute_at(out, step).store_at(out, strip)


def main() -> None:
    image = torch.rand(SIDE, SIDE, device="cuda")
    schedules = {"stored": stored, "tiled": tiled, "sliding": sliding, "default": None}
    programs = {name: fg.jit(blur).compile(image, schedule=schedule) for name, schedule in schedules.items()}
    captured = {name: capture(program, [image]) for name, program in programs.items()}
    for name, microseconds in median_microseconds(captured).items():
        captured[name].replay_poisoned()
        torch.testing.assert_close(captured[name].outputs[0], blur(image))
        print(f"{name:8} {microseconds:7.1f} us  {programs[name].kernels[-1].plan}")


if __name__ == "__main__":
    main()
