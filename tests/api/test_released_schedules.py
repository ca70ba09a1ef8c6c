"""Commit 1296aae wrote the schedules in `released/schedules`, most for gfx942. They must never be written again."""

import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import flydsl.graph as fg
import flydsl.schedule
from flydsl.errors import ScheduleError
from flydsl.lower import lower
from flydsl.schedule import RowPipeline
from flydsl.schedule.language.recorded import record
from flydsl.targets import TARGETS
from tests.api import revised_graphs as graphs
from tests.support.graphs import normal

FOLDER = Path(__file__).parent / "released" / "schedules"
# The positions of the kernels that fall to the defaults.
REPLACED = {
    graphs.conv_gradient: [4, 5],
    graphs.depthwise: [0, 1],
    graphs.depthwise_then_head: [0],
    graphs.depthwise_gradient: [0, 1, 2, 3, 4, 5],
    graphs.pool_gradient: [1, 2],
    graphs.loss_gradient: [1],
}


def saved(function):
    return flydsl.schedule.load(FOLDER / f"{function.__name__}.json")


def applied(schedule, function):
    traced = fg.jit(function).trace(*(fg.spec(shape, fg.float32) for shape in graphs.SHAPES[function]))
    return record(lower(traced, TARGETS["gfx942"], schedule).scheduled)


@pytest.mark.parametrize("function", graphs.SHAPES)
def test_only_the_kernels_of_revised_operations_lose_their_plans(function):
    old, replaced = saved(function), REPLACED.get(function, [])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        new = applied(old, function)
    assert len(caught) == bool(replaced)
    for warning in caught:
        listed = "; ".join(", ".join(old.kernels[k].stages) for k in replaced)
        assert f"its kernels of {listed}." in str(warning.message) and warning.filename == __file__
    plans = [choice.plan for choice in new.kernels]
    assert all(choice.plan in plans for k, choice in enumerate(old.kernels) if k not in replaced and choice.plan)
    assert new.version == 2 and applied(new, function).kernels == new.kernels


@pytest.mark.filterwarnings("ignore:.*has format 1")
def test_a_plan_follows_its_stages_to_their_new_numbers():
    function, plan = graphs.depthwise_then_head, RowPipeline(threads=128, residence="streaming")
    old = saved(function)
    tuned = replace(old, kernels=(*old.kernels[:2], replace(old.kernels[2], plan=plan)))
    inputs = [normal(*shape, seed=k) / 4 for k, shape in enumerate(graphs.SHAPES[function])]
    program = fg.jit(function).compile(*inputs, target="gfx942", schedule=tuned)
    assert program.schedule.kernels[2].stages == ("reduce1", "reduce2", "div0")
    assert program.kernels[-1].plan.pinned().items() >= plan.pinned().items()
    np.testing.assert_allclose(program(*inputs), fg.jit(function).reference(*inputs), rtol=1e-4)


@pytest.mark.parametrize(
    ("made_for", "function"),
    [
        (graphs.gather, graphs.depthwise),
        (graphs.conv, graphs.depthwise),
        (graphs.depthwise, graphs.layer_norm),
        (graphs.depthwise_then_head, graphs.depthwise),
        (graphs.stencil, graphs.depthwise),
        (graphs.pool_gradient, graphs.stencil),
    ],
)
def test_the_schedule_of_another_graph_is_refused(made_for, function):
    with pytest.raises(ScheduleError, match="does not fit"):
        applied(saved(made_for), function)


def test_a_plan_that_never_fitted_an_unchanged_operation_is_refused():
    old = saved(graphs.depthwise_then_head)
    wrong = replace(old, kernels=(*old.kernels[:2], replace(old.kernels[2], plan=old.kernels[1].plan)))
    with pytest.raises(ScheduleError):
        applied(wrong, graphs.depthwise_then_head)


@pytest.mark.parametrize("target", ["gfx1100", "sm_80"])
def test_the_smallest_tile_of_attention_can_be_pinned_though_it_spills(target):
    old, q = flydsl.schedule.load(FOLDER / f"wide_heads.{target}.json"), fg.spec((2, 8, 1024, 256), fg.bfloat16)
    traced = fg.jit(lambda q, k, v: fg.flash_attention(q, k, v, causal=True)).trace(q, q, q)
    for schedule in (old, record(lower(traced, TARGETS[target]).scheduled)):
        assert record(lower(traced, TARGETS[target], schedule).scheduled).kernels == schedule.kernels


def test_format_2_is_strict_and_saving_keeps_the_format():
    old = saved(graphs.depthwise)
    assert old.to_json() == (FOLDER / "depthwise.json").read_text()
    with pytest.raises(ScheduleError, match="does not fit"):
        applied(replace(old, version=2), graphs.depthwise)
