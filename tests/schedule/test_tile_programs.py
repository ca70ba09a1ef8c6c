"""The tile programs that the plans are presets of, and their verifier."""

import re

import pytest

import flydsl.graph as fg
from flydsl.errors import CompileError
from flydsl.lower import lower
from flydsl.schedule.ir.tile_op_checks import verify_tile_ops
from flydsl.schedule.ir.tile_printer import format_tiles
from flydsl.schedule.plans.families import tile_program
from flydsl.targets import TARGETS

HOPPER = TARGETS["sm_90"]


def first_kernel(function, *shapes):
    graph = fg.jit(function).trace(*(fg.spec(shape, fg.float32) for shape in shapes))
    kernel = lower(graph, HOPPER).scheduled.kernels[0]
    return kernel, tile_program(kernel, HOPPER)


def running_sum(x):
    return fg.cumulative_sum(x, axis=-1)


@pytest.mark.parametrize(
    "function, shapes, pattern",
    [
        (lambda x, y: x + y.T, [(256, 256)] * 2, r"keep y in shared memory\n *write"),
        (lambda x: fg.softmax(x), [(512, 1024)], r"keep x in registers\n.*reduce .*\n.*reduce .*\n *write"),
        (lambda x: fg.softmax(x), [(512, 65536)], r"over the cluster"),
        (running_sum, [(4096, 20000)], r"serial loop of \d+ steps, carrying add:\n.*from the loop\n.*\n *barrier"),
        (running_sum, [(2, 1 << 20)], r"a carry from the grid"),
    ],
)
def test_a_plan_is_a_tile_program(function, shapes, pattern):
    assert re.search(pattern, format_tiles(first_kernel(function, *shapes)[1]))


@pytest.mark.parametrize(
    "damage, problem",
    [
        (lambda body: body.pop(), "a store is missing"),
        (lambda body: body.append(body[-1]), "made twice"),
        (lambda body: body.reverse(), "used before the pass"),
    ],
)
def test_the_verifier_finds_a_missing_or_misplaced_pass(damage, problem):
    kernel, program = first_kernel(lambda x: fg.softmax(x), (512, 1024))
    damage(program.body[0].body)
    with pytest.raises(CompileError, match=problem):
        verify_tile_ops(program, kernel.stores)


def test_the_verifier_finds_a_loop_without_its_barrier():
    kernel, program = first_kernel(running_sum, (4096, 20000))
    program.body[0].body[0].body.pop()
    with pytest.raises(CompileError, match="a barrier is missing"):
        verify_tile_ops(program, kernel.stores)


@pytest.mark.parametrize("dtype", [fg.float32, fg.bfloat16])
@pytest.mark.parametrize(
    "function, shape",
    [(lambda x: fg.relu(x @ x), (1024, 1024)), (lambda x: fg.flash_attention(x, x * 2, x), (2, 8, 1024, 64))],
)
def test_an_engine_launches_what_its_tile_program_says(target, function, shape, dtype):
    compiled = fg.jit(function).compile(fg.spec(shape, dtype), target=target)
    program = tile_program(compiled.lowered.scheduled.kernels[-1], TARGETS[target])
    launch = compiled.kernels[-1].launch
    assert (program.blocks, program.threads) == (launch.grid[0], launch.block[0])
    assert re.search(r"pipelined loop.*\n *keep .* in shared memory\n *accumulate", compiled.explain())
