"""An index that is out of range is an error at the user's line, unless a `mode` gives it a meaning."""

import os
import runpy

import numpy as np
import pytest

import flydsl
import flydsl.compiler as flyc
import flydsl.expr as fx
import flydsl.graph as fg
from flydsl.backend.amd import assertions
from flydsl.errors import ArgumentError, BoundsError, DeviceError, KernelFault
from flydsl.schedule import MmaTile
from tests.support.devices import on_simulator
from tests.support.graphs import BF16, normal, pinned, run

equal = np.testing.assert_array_equal
WILD = np.array([1, 4, -5, -1, 1 << 40, -(1 << 40), 2, -4])  # for an axis of 4


@pytest.fixture
def simulator(monkeypatch):
    """A failed assertion would end this process's use of a real GPU."""
    monkeypatch.setenv("FLYDSL_DEVICE", "simulator")


@pytest.mark.parametrize("wrong", range(3))
def test_an_index_out_of_range_is_blamed_on_its_own_line(simulator, wrong):
    def fn(x, first, second, third):
        a = x[first]
        b = x[second]
        return x.at[third].add(a + b)

    with pytest.raises(KernelFault, match="out of range for an axis of 4") as caught:
        fg.jit(fn)(normal(4), *(np.array([1, 4 * (k == wrong)], np.int32) for k in range(3)))
    assert caught.value.location == (__file__, fn.__code__.co_firstlineno + 1 + wrong)


READERS = {
    "rows": lambda x, i: x[i],
    "before a reduction": lambda x, i: fg.softmax(x[i]),
    "after a reduction": lambda x, i: x.sum(1)[i],
    "before a product": lambda x, i: x[i] @ x.T,
    "of a constant": lambda x, i: fg.zeros_like(x)[i],
    "of a broadcast": lambda x, i: fg.broadcast_to(x[:1], x.shape)[i],
    "by a sum that may leave the range": lambda x, i: x[fg.clip(i, 0, 3) + 1 - (i == 3)],
    "only the gradient": lambda x, i: fg.grad(lambda y: y[i].sum())(x),
    "a scatter": lambda x, i: x.at[i].set(1),
    "a repeatable scatter": lambda x, i: x.at[i].set(x[:2], repeatable=True),
    "a scatter of maxima": lambda x, i: x.at[i].max(1),
}


@pytest.mark.parametrize("name", READERS)
def test_every_use_of_an_index_is_checked(simulator, name):
    x, fn = normal(4, 8), fg.jit(READERS[name])
    good, bad = np.array([3, -4]), np.array([3, 4])
    np.testing.assert_allclose(fn(x, good), fn.reference(x, good), rtol=1e-5, atol=1e-6)
    with pytest.raises(KernelFault, match="out of range") as caught:
        fn(x, bad)
    assert caught.value.location.file == __file__
    with pytest.raises(BoundsError):
        fn.reference(x, bad)


@pytest.mark.emulated
@pytest.mark.parametrize("bad", [4, -5, 1 << 32])
def test_machine_code_stops_at_a_bad_index(target, bad, monkeypatch):
    if not on_simulator(target) and "HIP_EMULATOR_ARCH" not in os.environ:
        monkeypatch.setenv("FLYDSL_DEVICE", "simulator")
    x, fn = normal(4, 8), fg.jit(lambda x, i: x[i])
    equal(fn(x, np.array([3, -4])), x[[3, 0]])
    named = r"test_index_checks.py:\d+: .*out of range for an axis of 4"
    with pytest.raises(KernelFault if on_simulator(target) else DeviceError, match=named):
        fn(x, np.array([3, bad]))


def test_the_assertions_of_an_amd_kernel_can_be_listed():
    message = 'a "quoted" \\41 message,\nin Größe'

    @flyc.kernel
    def positive(x: fx.Tensor):
        fx.device_assert(x[0] > 0, message)

    @flyc.jit
    def launch(x: fx.Tensor):
        positive(x).launch(grid=1, block=1)

    call = fg.jit(lambda x: fg.kernel_call(launch, out=fg.spec(x.shape, x.dtype)))
    (kernel,) = call.compile(normal(4), target="gfx942").buffers.launchers[0].kernels
    assert assertions.messages_of(kernel.ir) == [message]


def test_a_dynamic_axis_is_checked_at_its_present_length(simulator):
    fn = fg.jit(lambda x, i: x[i], dynamic={"x": 0})
    equal(fn(normal(9), np.array([8, -9])), normal(9)[[8, 0]])
    with pytest.raises(KernelFault, match="out of range"):
        fn(normal(8), np.array([8, 0]))


def test_saved_and_ejected_programs_name_the_line(simulator, tmp_path):
    def fn(x, i):
        return x[i]

    x, bad, line = normal(4, 8), np.array([0, 4]), f"test_index_checks.py:{fn.__code__.co_firstlineno + 1}"
    program = fg.jit(fn).compile(x, bad)
    program.save(tmp_path / "program")
    (tmp_path / "ejected.py").write_text(program.source())
    for function in (flydsl.load(tmp_path / "program"), runpy.run_path(tmp_path / "ejected.py")["run"]):
        with pytest.raises(KernelFault, match=f"{line}: an index is out of range"):
            function(x, bad)


def test_a_bad_update_is_not_written(simulator):
    x = np.zeros((4, 8), np.float32)
    with pytest.raises(KernelFault):
        fg.jit(lambda x, i: x.at[i].set(1), donate="x")(x, np.array([4, -5]))
    assert not x.any()


PROVEN = {
    "clip": lambda x, i: x[fg.clip(i, -4, 3)],
    "remainder": lambda x, i: x[i % 4],
    "mask": lambda x, i: x[i & 3],
    "choice": lambda x, i: x[fg.where(i > 0, 1, 3)],
    "small dtype": lambda x, i: fg.tile(x, (64, 1))[i.to(fg.uint8)],
    "table": lambda x, i: x[fg.asarray(np.array([3, 0, 2]))[i % 3]],
    "mode": lambda x, i: fg.take(x, i, 0, mode="fill"),
}


@pytest.mark.parametrize("name", PROVEN)
def test_an_index_whose_range_is_known_has_no_check(name):
    fn = fg.jit(PROVEN[name])
    assert not any("Check" in kernel.source for kernel in fn.compile(normal(4, 8), WILD).kernels)
    equal(fn(normal(4, 8), WILD), fn.reference(normal(4, 8), WILD))


def test_a_range_that_wraps_in_its_dtype_proves_nothing(simulator):
    with pytest.raises(KernelFault, match="out of range"):
        fg.jit(lambda x, i: x[fg.minimum(i, 3) - 1])(normal(4), np.array([-128, 0], np.int8))


@pytest.mark.emulated
def test_the_modes_of_a_gather(target):
    x, inside = normal(4, 8), (WILD >= -4) & (WILD < 4)

    def fn(x, i):
        taken = [fg.take(x, i, 0, mode=mode) for mode in ("clip", "wrap", "fill")]
        along = fg.take_along_axis(x, i[:, None], 0, mode="fill", fill_value=7)
        return (*taken, along, x.at[i].get(mode="clip"), x.at[9, 1:].get(mode="clip"))

    clipped, wrapped, filled, along, subscripted, last = run(fn, x, WILD, target=target)[1]
    equal(clipped, np.take(x, WILD, 0, mode="clip"))
    equal(wrapped, x[WILD % 4])
    equal(filled, np.where(inside[:, None], x[WILD % 4], np.nan))
    equal(along, np.where(inside[:, None], x[WILD % 4], 7))
    equal(subscripted, x[WILD.clip(-4, 3)])
    equal(last, x[3, 1:])


@pytest.mark.parametrize("mode", ["clip", "wrap", "drop"])
@pytest.mark.parametrize(("combine", "repeatable"), [(None, True), ("add", False), ("add", True), ("maximum", False)])
def test_the_modes_of_a_scatter(mode, combine, repeatable):
    x, updates = (normal(4, 3) * 8).round(), (normal(8, 3) * 8).round() + 0.5
    expected, gradient = x.copy(), np.zeros_like(updates)
    rows = {"clip": WILD.clip(-4, 3), "wrap": WILD % 4, "drop": WILD}[mode]
    for k, row in enumerate(rows):
        if -4 <= row < 4:
            expected[row] = getattr(np, combine)(expected[row], updates[k]) if combine else updates[k]
            gradient[k] = x[row]

    def fn(x, i, updates):
        result, pull_back = fg.vjp(
            lambda u: fg.scatter(x, i, u, combine=combine, repeatable=repeatable, mode=mode), updates
        )
        return result, *pull_back(x)

    for result, cotangent in (fg.jit(fn)(x, WILD, updates), fg.jit(fn).reference(x, WILD, updates)):
        equal(result, expected)
        if combine == "add":
            equal(cotangent, gradient)


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda x, i: fg.take(x, i, mode="drop"), "mode: expected one of"),
        (lambda x, i: x.at[i].set(0, mode="fill"), "mode: expected one of"),
        (lambda x, i: fg.take(x, i, fill_value=0), 'needs mode="fill"'),
    ],
)
def test_a_wrong_mode_is_refused(fn, message):
    with pytest.raises(ArgumentError, match=message):
        fg.jit(fn).trace(normal(4), WILD)


def test_cross_entropy_ignores_minus_100_and_refuses_other_negative_labels(simulator):
    logits = normal(3, 128)
    loss = fg.jit(lambda x, y: (fg.cross_entropy(x, y), fg.grad(lambda z: fg.cross_entropy(z, y).sum())(x)))
    losses, gradient = loss(logits, np.array([5, -100, 127]))
    expected = np.log(np.exp(logits).sum(1)) - logits[range(3), [5, 0, 127]]
    np.testing.assert_allclose(losses, expected * [1, 0, 1], rtol=1e-5)
    assert not gradient[1].any()
    for label in (-1, 128):
        with pytest.raises(KernelFault, match="out of range"):
            loss(logits, np.array([5, label, 127]))


def test_a_hand_written_kernel_can_assert(simulator, target):
    @flyc.kernel
    def kernel(x: fx.Tensor):
        fx.device_assert(x[fx.thread_idx.x] > 0, "x must be positive")

    @flyc.jit
    def launch(x: fx.Tensor):
        kernel(x).launch(grid=1, block=2)

    launch(np.array([1, 2], np.int32))
    with pytest.raises(KernelFault, match="x must be positive") as caught:
        launch(np.array([1, 0], np.int32))
    assert caught.value.thread == (1, 0, 0)


def test_a_kernel_with_wgmma_asserts_without_a_call(simulator):
    """With a call, `ptxas` would run its products one after another."""
    a, b, rows = normal(128, 64, dtype=BF16), normal(64, 64, dtype=BF16), np.arange(1, 129)
    fn = fg.jit(lambda a, b, i: (a @ b + a[i]).named("out"))
    program = fn.compile(a, b, rows, target="sm_90", schedule=pinned(MmaTile(atom=(64, 64, 16))))
    (kernel,) = program.kernels
    assert "wgmma" in kernel.assembly and "trap;" in kernel.assembly and "__assertfail" not in kernel.assembly
    with pytest.raises(KernelFault, match="out of range for an axis of 128"):
        program(a, b, rows)


def test_an_index_is_not_checked_in_the_padding(target):
    x = normal(10, 14)
    result = fg.jit(lambda x: fg.pad(x[fg.arange(4) * 3], ((0, 2), (1, 1))), target=target)(x)
    np.testing.assert_array_equal(result, np.pad(x[::3], ((0, 2), (1, 1))))


def test_a_huge_unsigned_index_does_not_count_from_the_end():
    with pytest.raises(BoundsError):
        fg.jit(lambda x, index: x[index]).reference(np.arange(4), np.uint64([2**64 - 1]))
