"""Operands that no wide load can read are copied first, if the product is large enough."""

import numpy as np
import pytest

import flydsl.graph as fg
from flydsl.lower import lower
from flydsl.schedule import MmaTile
from flydsl.schedule.plans.dot import planning, repack
from flydsl.targets import TARGETS
from tests.support.dots import check_product, operands
from tests.support.graphs import BF16, plans


def steps(m, n, k):
    function = fg.jit(lambda a, b: a @ b).trace(fg.spec((m, k), fg.bfloat16), fg.spec((k, n), fg.bfloat16))
    return lower(function, TARGETS["sm_90"]).steps


def test_only_what_is_unaligned_and_much_reused_is_copied():
    assert [len(steps(*shape)) for shape in [(4095, 4096, 4096), (4096, 4096, 4099), (4096, 4097, 4099)]] == [1, 2, 3]
    assert steps(4096, 4097, 4099)[-1].plan.producer_warps > 0
    assert len(steps(99, 101, 103)) == 1


@pytest.mark.parametrize(("dtype", "order"), [(BF16, "nt"), (BF16, "tn"), (np.int8, "tn")])
def test_results(monkeypatch, dtype, order):
    monkeypatch.setattr(repack, "MIN_WORK", 0)
    a, b = operands(67, 73, 131, dtype, order, batch=(2,))
    program = check_product(a, np.broadcast_to(b[0], b.shape), "sm_90", MmaTile(producer_warps=4, splits=1))
    assert plans(program)[2:] == ["MmaTile"]


@pytest.mark.parametrize("target", ["gfx942", "sm_90"])
def test_small_operands_with_equal_lines_share_one_copy(monkeypatch, target):
    monkeypatch.setattr(repack, "MIN_WORK", 0)
    monkeypatch.setattr(planning, "COPY_MARGIN", 0)
    monkeypatch.setattr(planning, "cost", lambda region, target: 0)
    a, b = operands(67, 73, 131, BF16, "nt", batch=(2,))
    assert plans(check_product(a, b, target, MmaTile(splits=1))) == ["AligningCopy", "MmaTile"]


def test_a_recorded_schedule_pins_the_dot_and_not_the_copy():
    product, specs = (
        fg.jit(lambda a, b: a @ b),
        [fg.spec((1024, 1027), fg.bfloat16), fg.spec((1027, 4096), fg.bfloat16)],
    )
    program = product.compile(*specs, target="sm_90")
    again = product.compile(*specs, target="sm_90", schedule=program.schedule)
    assert plans(program) == ["AligningCopy", "MmaTile"]
    assert [kernel.plan for kernel in again.kernels] == [kernel.plan for kernel in program.kernels]
