import numpy as np
import pytest

import flydsl.compiler as flyc
import flydsl.expr as fx
import flydsl.graph as fg
from flydsl import KernelFault
from flydsl.schedule import ElementwiseRank2, Generic, ReductionTree, RowPipeline
from tests.support.graphs import normal, pinned, plans, run

equal = np.testing.assert_array_equal


@flyc.kernel
def reverse_kernel(x: fx.Tensor, shift: fx.Float32, out: fx.Tensor, first: fx.Tensor):
    _, width = x.shape.unpack()
    row, column = fx.block_idx.x, fx.thread_idx.x
    out[row, column] = fx.get_iter(x)[row * width + width - 1 - column] + shift
    if column == 0:
        first[row] = x[row, 0]


@flyc.jit
def reverse_rows(x: fx.Tensor, shift: fx.Float32, out: fx.Tensor, first: fx.Tensor, stream: fx.Stream = None):
    rows, width = x.shape.unpack()
    reverse_kernel(x, shift, out, first).launch(grid=rows, block=width, stream=stream)


def reversed_rows(x):
    return fg.kernel_call(reverse_rows, x, 2.0, out=(fg.spec(x.shape, x.dtype), fg.spec(x.shape[:1], x.dtype)))


@pytest.mark.emulated
def test_fusion_goes_on_around_a_launcher(target):
    x = normal(6, 40).round()

    def fn(x):
        flipped, first = reversed_rows(x * x + 1)
        return fg.sum(flipped * x, axis=1) + first

    program, out = run(fn, x, target=target)
    assert plans(program) == ["ElementwiseVector", "KernelCall", "ReductionWarpRows"]
    equal(out, (((x * x + 3)[:, ::-1]) * x).sum(1) + x[:, 0] ** 2 + 1)


def test_a_launcher_gets_row_major_arrays_and_copies_only_for_that(target):
    x = normal(8, 8)
    for view, count in ((x, 1), (x.T, 2)):
        program = fg.jit(reversed_rows).compile(view, target=target)
        assert len(program.kernels) == count
        equal(program(view)[0], view[:, ::-1] + 2)


def test_an_unused_result_of_a_launcher_still_has_memory(target):
    x = normal(3, 5)
    equal(run(lambda x: reversed_rows(x)[1], x, target=target)[1], x[:, 0])


@flyc.kernel
def most_kernel(x, out, add: fx.Constexpr):
    if add:
        fx.atomic_add(fx.get_iter(out) + fx.thread_idx.x, x[fx.thread_idx.x])
    elif fx.thread_idx.x != 5:
        out[fx.thread_idx.x] = x[fx.thread_idx.x]


@flyc.jit
def most(x, add: fx.Constexpr, out):
    most_kernel(x, out, add).launch(block=8)


@pytest.mark.parametrize(("add", "words"), [(False, r"1 of the 8 .* first at \[5\]"), (True, "8 of the 8")])
def test_the_simulator_reports_an_output_that_is_not_all_written(add, words, monkeypatch):
    monkeypatch.setenv("FLYDSL_DEVICE", "simulator")
    monkeypatch.delenv("FLYDSL_SANITIZE")

    def fn(x):
        return fg.kernel_call(most, x, add, out=fg.spec((8,), fg.float32)) + 1

    with pytest.raises(KernelFault, match=rf"call.py:{fn.__code__.co_firstlineno + 1}: .* most leaves {words}"):
        fg.jit(fn)(normal(8))


def test_a_launcher_may_be_a_method(target):
    class Reverser:
        shift = 5.0

        @flyc.jit
        def launch(self, x, out, first):
            reverse_rows(x, self.shift, out, first)

    x, specs = normal(3, 5), (fg.spec((3, 5), fg.float32), fg.spec((3,), fg.float32))
    equal(run(lambda x: fg.kernel_call(Reverser().launch, x, out=specs)[0], x, target=target)[1], x[:, ::-1] + 5)


@flyc.jit
def collatz_steps(n):
    steps = fx.Int32(0)
    while n != 1:
        n = n // 2 if n % 2 == 0 else 3 * n + 1
        steps += 1
    return steps


def steps_by_python(n):
    return 0 if n == 1 else 1 + steps_by_python(3 * n + 1 if n % 2 else n // 2)


@pytest.mark.parametrize("record", [None, Generic(), ElementwiseRank2()], ids=str)
def test_a_scalar_function_with_a_loop_fuses_and_skips_missing_elements(target, record):
    x = np.arange(35, dtype=np.int32).reshape(5, 7)

    def fn(x):
        return fg.pad(fg.apply(collatz_steps, x + 1) * 2, 1)

    program, out = run(fn, x, target=target, schedule=record and pinned(record))
    assert len(program.kernels) == 1
    equal(out, np.pad(np.vectorize(steps_by_python)(x + 1) * 2, 1))


@pytest.mark.parametrize("record", [RowPipeline(), ReductionTree(blocks=2)], ids=str)
def test_a_scalar_function_fuses_into_reductions(target, record):
    x, y = normal(3, 301).round(), np.arange(301, dtype=np.int32)

    def fn(x, y):
        return fg.sum(fg.apply(lambda a, b: a * (b & 3), x, y), axis=1)

    program, out = run(fn, x, y, target=target, schedule=pinned(record))
    assert plans(program)[0] == type(record).__name__
    equal(out, (x * (y & 3)).sum(1))


def test_a_launcher_takes_arrays_of_rank_zero(target):
    @flyc.kernel
    def double(x, out):
        fx.get_iter(out)[0] = fx.get_iter(x)[0] * 2

    launch = flyc.jit(lambda x, out: double(x, out).launch())
    x, out = np.array(1.5, np.float32), np.array(0, np.float32)
    launch(flyc.from_dlpack(x).mark_layout_dynamic(), out)
    graph = fg.jit(lambda x: fg.kernel_call(launch, x, out=fg.spec((), x.dtype)))
    assert out == graph(x) == graph.reference(x) == 3
