"""Dense convolutions, their transposes and their gradients, against PyTorch in float64."""

import numpy as np
import pytest

import flydsl.graph as fg
from benchmarks.amd_code import main_loop
from flydsl.lower import lower
from flydsl.schedule import MmaTile
from flydsl.schedule.language.recorded import record
from flydsl.schedule.plans.dot import planning
from flydsl.targets import TARGETS
from tests.support.convolutions import exact, image, with_gradients
from tests.support.dynamic import programs_of
from tests.support.graphs import BF16, assert_close, pinned, run

hopper = pytest.mark.parametrize("target", ["sm_90"])


def on_wgmma(s):
    for stage in s.all("dot"):
        stage.plan(MmaTile(producer_warps=4))


def on_matrix_units(s):
    for stage in s.all("dot"):
        stage.plan(MmaTile())


def check(x, weight, transposed, target, schedule=None, **options):
    y, cotangent, *gradients = exact(x, weight, transposed, **options)
    program = fg.jit(with_gradients(transposed, **options), schedule=schedule).compile(
        x, weight, cotangent, target=target
    )
    for found, expected in zip(program(x, weight, cotangent), (y, *gradients), strict=True):
        assert_close(found, expected)
    return program


CASES = {
    "padded": ((2, 64, 5, 6), (32, 64, 3, 3), False, {"padding": 1}),
    "strided": ((2, 32, 8, 6), (48, 32, 3, 3), False, {"padding": 1, "stride": 2}),
    "few channels": ((2, 3, 9, 10), (16, 3, 5, 5), False, {"padding": 2, "stride": 2}),
    "odd channels": ((1, 21, 19), (13, 21, 3), False, {"padding": 3, "dilation": 2}),
    "pointwise, strided": ((2, 16, 5, 6), (24, 16, 1, 1), False, {"stride": 2}),
    "small groups": ((1, 32, 4, 5), (16, 4, 2, 3), False, {"groups": 8, "padding": (0, 1)}),
    "large groups": ((1, 80, 4, 5), (48, 40, 2, 2), False, {"groups": 2}),
    "groups that are read past": ((1, 96, 4, 5), (32, 48, 2, 2), False, {"groups": 2}),
    "3-D": ((1, 16, 3, 4, 5), (8, 16, 2, 3, 2), False, {"padding": (1, 0, 1), "stride": (1, 1, 2)}),
    "transposed": ((2, 32, 3, 4), (32, 16, 4, 4), True, {"stride": 2, "padding": 1}),
    "transposed, dilated": (
        (1, 16, 7),
        (16, 6, 3),
        True,
        {"stride": 3, "dilation": 2, "output_padding": 2, "groups": 2},
    ),
}


@hopper
@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients_on_wgmma(target, name):
    x, weight, transposed, options = CASES[name]
    program = check(image(*x), image(*weight, seed=1), transposed, target, on_wgmma, **options)
    assert any("window_atom" in kernel.source for kernel in program.kernels)


@pytest.mark.emulated
@pytest.mark.parametrize(
    ("target", "name", "plan"),
    [
        ("gfx942", "padded", {}),
        ("gfx942", "3-D", {}),
        ("gfx950", "large groups", {}),
        ("gfx950", "padded", {"bm": 128, "bn": 64, "bk": 64, "warps_m": 2, "warps_n": 4}),
        ("gfx1100", "odd channels", {}),
        ("sm_80", "strided", {}),
    ],
)
def test_values_and_gradients_on_the_other_matrix_units(target, name, plan):
    def schedule(s):
        for stage in s.all("dot"):
            stage.plan(MmaTile(**{"bm": 32, "bn": 32, "bk": 32, "warps_m": 2, "warps_n": 1, "stages": 2} | plan))

    x, weight, transposed, options = CASES[name]
    program = check(image(*x), image(*weight, seed=1), transposed, target, schedule, **options)
    assert sum("images=" in kernel.source for kernel in program.kernels) == 3


@pytest.mark.parametrize("target", ["gfx942", "gfx950"])
def test_the_windows_add_little_to_the_main_loop_on_cdna(target):
    def convolution(x, weight):
        return fg.moveaxis(fg.conv(fg.moveaxis(x, -1, 1), fg.moveaxis(weight, -1, 1), padding=1), 1, -1)

    def kernel_of(function, *shapes, schedule=None):
        specs = (fg.spec(shape, fg.bfloat16) for shape in shapes)
        (kernel,) = fg.jit(function).compile(*specs, target=target, schedule=schedule).kernels
        return kernel

    ours = kernel_of(convolution, (128, 28, 28, 256), (256, 3, 3, 256))
    plain = kernel_of(lambda a, b: (a @ b.mT).named("out"), (100352, 2304), (256, 2304), schedule=pinned(ours.plan))
    assert ours.resources.spills == 0
    assert main_loop(ours.assembly).others_per_tile <= 1.3 * main_loop(plain.assembly).others_per_tile


@pytest.mark.parametrize("target", ["gfx942"])
def test_the_windows_add_little_to_the_loop_of_a_filters_gradient(target):
    def gradient(x, weight, cotangent):
        return fg.vjp(lambda w: fg.conv(fg.moveaxis(x, -1, 1), w, padding=1), weight)[1](fg.moveaxis(cotangent, -1, 1))

    def loop_of(function, *shapes, schedule=None):
        program = fg.jit(function).compile(*(fg.spec(s, fg.bfloat16) for s in shapes), target=target, schedule=schedule)
        kernel = next(kernel for kernel in program.kernels if isinstance(kernel.plan, MmaTile))
        return main_loop(kernel.assembly).others_per_tile, kernel.plan

    ours, plan = loop_of(gradient, (128, 28, 28, 256), (256, 256, 3, 3), (128, 28, 28, 256))
    plain, _ = loop_of(lambda a, b: (a.mT @ b).named("out"), (100352, 2304), (100352, 256), schedule=pinned(plan))
    assert ours <= 1.35 * plain


@pytest.mark.parametrize(
    ("target", "shape", "taps", "dilation"),
    [
        ("gfx942", (3, 16, 7, 9), (3, 5), (2, 1)),
        ("sm_80", (2, 16, 3, 4, 6), (3, 1, 3), 1),
        ("gfx950", (5, 32, 31), (4,), 2),
    ],
)
def test_a_filters_gradient_finds_the_padding_of_pictures_that_keep_their_size(target, shape, taps, dilation):
    x, weight = image(*shape, last=True), image(16, shape[1], *taps, seed=1)
    _, cotangent, _, expected = exact(x, weight, False, padding="same", dilation=dilation)
    gradient = fg.jit(lambda x, w, g: fg.vjp(lambda w: fg.conv(x, w, padding="same", dilation=dilation), w)[1](g)[0])
    plan = MmaTile(bm=32, bn=32, bk=32, warps_m=2, warps_n=1, stages=2)
    program = gradient.compile(x, weight, cotangent, target=target, schedule=lambda s: s.find("dot").plan(plan))
    assert_close(program(x, weight, cotangent), expected)


@hopper
@pytest.mark.parametrize(("filters", "plan"), [(96, {"bm": 128, "bn": 32, "turns": 2}), (72, {"bn": 64, "cluster": 2})])
def test_the_sums_of_each_channel_stay_in_registers_across_tiles(target, filters, plan):
    def function(x, weight):
        y = fg.conv(x, weight, padding=1).to(fg.float32)
        return y, fg.sum(y * y, (0, 2, 3)).named("squares"), fg.max(y, (0, 2, 3)).named("peaks")

    def schedule(s):
        s.find("dot").plan(MmaTile(producer_warps=4, blocks=6 if filters == 96 else 4, **plan))

    x, weight = image(3, 16, 13, 14, last=True), image(filters, 16, 3, 3, seed=1)
    program = fg.jit(function).compile(x, weight, target=target, schedule=schedule)
    y, squares, peaks = program(x, weight)
    assert any("totals=True" in kernel.source for kernel in program.kernels)
    assert_close(y.astype(BF16), exact(x, weight, False, padding=1)[0])
    assert_close(squares, np.square(y.astype(np.float64)).sum((0, 2, 3)))
    np.testing.assert_array_equal(peaks, y.max((0, 2, 3)))


@pytest.mark.parametrize("target", ["sm_90", "gfx942"])
def test_one_program_takes_any_batch_and_picture(target):
    dims = {0: fg.Dim(max=4), 2: fg.Dim(min=3, max=40), 3: fg.Dim(min=3, max=40)}

    def function(x, weight):
        y, pull_back = fg.vjp(lambda x, weight: fg.conv(x, weight, stride=2, padding=1), x, weight)
        return y, *pull_back(y * 0 + 1)

    weight, jitted = image(32, 16, 3, 3, seed=1), fg.jit(function, dynamic={"x": dims}, schedule=on_matrix_units)
    for batch, height, width in ((2, 6, 9), (3, 7, 4)):
        x = image(batch, 16, height, width)
        for found, expected in zip(jitted(x, weight), fg.jit(function).reference(x, weight), strict=True):
            assert_close(found, expected)
    (program,) = programs_of(jitted)
    assert sum("Windows(" in kernel.source for kernel in program.kernels) == 3


@hopper
@pytest.mark.parametrize(("filters", "height"), [(64, 16), (24, 13)])
def test_the_epilogue_finds_a_small_variance_beside_a_large_mean(target, monkeypatch, filters, height):
    def function(x, weight, bias):
        y = fg.conv(x, weight, bias, padding=1)
        wide = y.to(fg.float32)
        return y, fg.mean(wide, (0, 2, 3)), fg.var(wide, (0, 2, 3))

    monkeypatch.setattr(planning, "LAUNCH_BYTES", 0)  # or so small a result would be read again
    x, weight = image(3, 16, height, 16, dtype=np.float16, last=True), image(filters, 16, 3, 3, dtype=np.float16) / 8
    bias = np.linspace(-1000, 1000, filters, dtype=np.float16)
    program = fg.jit(function).compile(x, weight, bias, target=target)
    y, mean, variance = program(x, weight, bias)
    assert any("totals=True" in kernel.source and "Moments" in kernel.source for kernel in program.kernels)
    np.testing.assert_allclose(mean, y.astype(np.float64).mean((0, 2, 3)), rtol=1e-6)
    np.testing.assert_allclose(variance, y.astype(np.float64).var((0, 2, 3)), rtol=2e-4)


@hopper
def test_a_recorded_schedule_gives_the_same_kernels(target):
    def function(x, first, second, scale):
        y = fg.relu(fg.conv(x, first, stride=2, padding=3) * fg.reshape(fg.rsqrt(scale), (-1, 1, 1)))
        return fg.conv_transpose(y, second, stride=2, padding=1)

    specs = [fg.spec(shape, fg.bfloat16) for shape in ((16, 3, 64, 64), (64, 3, 7, 7), (64, 8, 4, 4), (64,))]
    traced = fg.jit(function).trace(*specs)
    first = lower(traced, TARGETS[target])
    again = lower(traced, TARGETS[target], record(first.scheduled))
    assert [step.source for step in again.steps] == [step.source for step in first.steps]


@pytest.mark.emulated
@pytest.mark.parametrize(
    ("target", "plan"),
    [
        ("sm_90", {"producer_warps": 4, "bm": 64, "turns": 2, "blocks": 3, "stages": 3}),
        ("sm_90", {"producer_warps": 4, "bm": 64, "cluster": 2, "blocks": 2, "warps_m": 4}),
        ("gfx942", {"bm": 32}),
    ],
)
def test_each_phase_of_a_transposed_convolution_skips_the_taps_that_it_lacks(target, plan):
    def function(x, weight):
        return fg.moveaxis(fg.conv_transpose(x, weight, **options), 1, -1)

    x, weight = image(2, 96, 7, 6, last=True), image(96, 32, 3, 3, seed=1)
    options, record = {"stride": 2, "padding": 1}, MmaTile(bn=32, bk=64, splits=1, **plan)
    program, y = run(function, x, weight, target=target, schedule=lambda s: s.find("dot").plan(record))
    assert "spans=((0, 2), (0, 3), (0, 5), (0, 6))" in program.kernels[-1].source
    assert_close(np.moveaxis(y, -1, 1), exact(x, weight, True, **options)[0])


@hopper
@pytest.mark.parametrize(
    ("shape", "transposed", "stride", "outlet"),
    [
        ((2, 32, 4, 6), False, 1, '"rows", 8'),
        ((2, 32, 3, 6), False, 1, '"rows", 2'),
        ((3, 32, 3, 5), False, 1, '"rows", 1'),
        ((2, 32, 4, 5), True, 2, "woven=2"),
    ],
)
def test_the_epilogue_writes_the_channels_first(target, shape, transposed, stride, outlet):
    def function(x, weight):
        return (fg.conv_transpose if transposed else fg.conv)(x, weight, stride=stride, padding=1)

    x, weight = image(*shape, last=True), image(32, 32, 3, 3, seed=1)
    program, y = run(function, x, weight, target=target)
    assert outlet in program.kernels[-1].source and "window_atom" in program.kernels[-1].source
    assert_close(y, exact(x, weight, transposed, stride=stride, padding=1)[0])


@hopper
@pytest.mark.parametrize("taps", [1, 3])
def test_tf32_operands_are_rounded_and_not_truncated(target, taps):
    x, weight = (np.abs(image(*shape, dtype=np.float32, last=True)) for shape in ((1, 64, 6, 8), (32, 64, taps, taps)))
    _, y = run(lambda x, w: fg.conv(x, w, precision="tf32"), x, weight, target=target, schedule=on_wgmma)
    errors = y / exact(x, weight, False)[0] - 1
    assert abs(errors.mean()) < 5e-5 and 1e-6 < abs(errors).max() < 5e-4  # truncation takes 7e-4 off each
