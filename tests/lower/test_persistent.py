"""`Schedule.persistent`: a program's kernels as the phases of one."""

import numpy as np
import pytest

import flydsl.graph as fg
from flydsl.backend import simulator
from flydsl.errors import ScheduleError
from flydsl.lower import lower
from flydsl.schedule import ElementwiseVector, RecordedSchedule
from flydsl.targets import TARGETS
from tests.support.graphs import BF16


def whole(*shape):
    return np.random.default_rng(shape).integers(-2, 3, shape).astype(BF16)


def layers(x, first, second):
    """Each of its three phases needs all of the one before."""
    hidden = fg.matmul(x, first.T, out_dtype=fg.float32).named("hidden")
    result = fg.matmul(fg.sign(hidden).to(x.dtype), second.T, out_dtype=fg.float32)
    return result - fg.max(result)


def expected(x, first, second):
    result = np.sign(x.astype(np.float64) @ first.astype(np.float64).T) @ second.astype(np.float64).T
    return result - result.max()


GIVEN = whole(3, 256), whole(192, 256), whole(192, 192)


@pytest.mark.emulated
def test_it_ends_however_few_blocks_are_resident(target):
    program = fg.jit(layers).compile(*GIVEN, target=target, schedule=lambda s: s.persistent(blocks=3))
    (kernel,) = program.kernels
    assert kernel.plan.phases >= 3 and kernel.launch.blocks > 1
    for resident in (1, 3):
        with simulator.session(resident_blocks=resident, seed=resident, count=False):
            np.testing.assert_array_equal(program(*GIVEN), expected(*GIVEN))
    again = RecordedSchedule.from_json(program.schedule.to_json())
    assert "s.persistent(3)" in str(again)
    assert lower(program.function, program.target, again).steps[0].source == kernel.source


@pytest.mark.parametrize(
    ("function", "plan", "message"),
    [
        (lambda x: x + 1, ElementwiseVector(threads=64), r"kernel 0 \(ElementwiseVector\) has blocks of 64 threads"),
        (lambda x: fg.sort(x.reshape(-1)), None, "has a launcher of its own"),
    ],
)
def test_what_cannot_be_a_phase_is_refused(function, plan, message):
    def schedule(s):
        s.persistent()
        if plan:
            s.outputs[0].plan(plan)

    with pytest.raises(ScheduleError, match=message) as caught:
        lower(fg.jit(function).trace(fg.spec((1000, 1000), fg.float32)), TARGETS["gfx942"], schedule)
    assert caught.value.location.file == __file__


@pytest.mark.gpu
def test_far_more_blocks_than_fit_beside_a_busy_stream(device):
    import torch

    given = whole(8, 2048), whole(8192, 2048), whole(4096, 8192)
    function, side = fg.jit(layers, schedule=lambda s: s.persistent(blocks=100_000)), torch.cuda.Stream()
    tensors = [torch.from_numpy(x.astype(np.float32)).cuda().bfloat16() for x in given]
    other, wanted = torch.randn(4096, 4096, device="cuda").bfloat16(), torch.from_numpy(expected(*given)).float().cuda()
    for _ in range(50):
        with torch.cuda.stream(side):
            other @ other
        assert torch.equal(function(*tensors), wanted)
