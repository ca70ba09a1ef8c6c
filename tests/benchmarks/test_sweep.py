"""The random programs of the sweep, and the checks of their kernels that need no GPU."""

import pytest

import flydsl.graph as fg
from benchmarks.sweep import checks
from benchmarks.sweep.programs import program
from flydsl.schedule import ElementwiseVector, ReductionSingleBlock


def test_a_seed_gives_one_program():
    assert program(3).name == program(3).name != program(4).name


@pytest.mark.filterwarnings("ignore:.*an autograd kernel was not registered")
@pytest.mark.parametrize("seed", range(10))
def test_no_kernel_has_a_known_cause_of_slowness(seed):
    assert checks.problems(seed) == []


@pytest.mark.parametrize(
    "function, plan, problem",
    [
        (lambda x: fg.sum(x), ReductionSingleBlock(), "leaves most of the device idle"),
        (lambda x: x.T + 1, ElementwiseVector(), "is not coalesced"),
    ],
)
def test_the_checks_find_a_poor_plan(function, plan, problem):
    named = fg.jit(lambda x: function(x).named("out"))
    compiled = named.compile(fg.spec((4096, 4096), fg.float32), target="sm_90", schedule=lambda s: s["out"].plan(plan))
    assert problem in " ".join(checks.problems_of(compiled))
