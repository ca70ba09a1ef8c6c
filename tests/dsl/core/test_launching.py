"""The decorators, kernel arguments, launch options, and the shape of the `fx` module."""

from __future__ import annotations

import importlib
import threading

import numpy as np
import pytest

import flydsl.compiler as flyc
import flydsl.expr as fx
from flydsl import ArgumentError, TargetError, TraceError, dtypes
from flydsl.abi import TensorSpec
from flydsl.compiler import protocol
from flydsl.dsl.launcher import trace
from flydsl.targets import TARGETS
from tests.support.one_kernel import run
from tests.support.targets import ISAS

SPEC = TensorSpec(dtypes.int32, (64,), (1,), 16)


@flyc.kernel
def add(out: fx.Tensor, amount: fx.Int32 = 1):
    out[fx.thread_idx.x] += amount


def launched(target, kernel=add, hints=None, **options):
    @flyc.jit
    def launch(out):
        kernel(out).launch(**options)

    launch.hints = hints or {}
    return trace(launch, [SPEC], target).kernels[0]


def test_launches_run_in_order_under_host_control_flow(target):
    @flyc.kernel(name="twice", known_block_size=[4, 1, 1])
    def double(out):
        out[fx.thread_idx.x] *= 2

    @flyc.jit()
    def launch(out, rounds: fx.Int32, *, stream: fx.Stream = fx.Stream(None)):
        pending = double(out)
        for i in range(rounds):
            if i == 1:
                continue
            add(out, amount=i + 1).launch(block=4, stream=stream)
            pending.launch(block=(4,))
        if rounds > 3:
            return
        add(out).launch(block=2)

    for rounds, expected in ((0, [1, 1, 0, 0]), (3, [11, 11, 10, 10]), (4, [28] * 4)):
        out = np.zeros(4, np.int32)
        launch(out, rounds=rounds)
        assert out.tolist() == expected


def test_symbols():
    @flyc.jit
    def launch(out):
        add(out).launch()
        flyc.kernel(name="chosen")(add.__wrapped__)(out).launch()
        add(out).launch()

    assert [kernel.name for kernel in trace(launch, [SPEC], "gfx942").kernels] == ["add_0", "chosen", "add_2"]


class Base:
    def bias(self):
        return 100


class Scaler(Base):
    def __init__(self, factor):
        self.__factor = factor

    @flyc.kernel
    def device(self, out):
        __result = -1
        if fx.thread_idx.x > 0:
            __result = self.power(fx.thread_idx.x, 2) * self.__factor + super().bias()
        out[fx.thread_idx.x] = __result

    @flyc.jit
    def power(self, x, n: fx.Constexpr[int]):
        return 1 if n == 0 else x * self.power(x, n - 1)

    @flyc.jit
    def launch(self, out):
        self.device(out).launch(block=3)


def test_methods(target):
    out = np.zeros(3, np.int32)
    Scaler(3).launch(out)
    assert out.tolist() == [-1, 103, 112]


class Interval:
    def __init__(self, low, high):
        self.low, self.high = low, high

    def __extract_to_ir_values__(self):
        return [self.low.ir_value(), self.high.ir_value()]

    @classmethod
    def __construct_from_ir_values__(cls, values):
        return cls(*map(fx.Int32, values))


def test_kernels_take_any_traced_value(target):
    @flyc.kernel
    def show(out, tail, flag, half, wide, layout, nested, interval, small: fx.Int8, plain, kind, text: fx.Constexpr):
        for _ in range(2):
            interval = Interval(interval.high, interval.low + interval.high)
        facts = [flag, half, wide, layout(1, 1).unpack(), nested["a"][0], [5, 6][nested["a"][1]], interval.high]
        for k, fact in enumerate([*facts, small + small, plain.to(kind), len(text)]):
            out[k] = fact
        tail[0] = -1

    @flyc.jit
    def launch(out, n, half: fx.Float16):
        layout = fx.make_layout((2, n), (n, 1))
        tail, interval = fx.get_iter(out) + n, Interval(n, n + 1)
        show(
            out, tail, n > 2, half, fx.Int64(n) << 40, layout, {"a": (n, 1)}, interval, 100, 2.5, fx.Int8, "abc"
        ).launch()

    out = np.full(11, np.nan)
    launch(out, 10, 0.25)
    assert out.tolist() == [1, 0.25, 10 << 40, 11, 10, 6, 32, -56, 2, 3, -1]


def test_values_come_apart_and_together():
    def body(out):
        t = fx.thread_idx.x
        value = {"pair": (t + 1, 2.5), "interval": Interval(t + 3, t + 4), "name": "kept"}
        low, high, first, second = fx.as_ir_value(value)
        again = fx.as_dsl_value([high, low, first, second], value)
        out[0], out[1], out[2] = again["interval"].low, again["pair"][1], len(again["name"])
        out[3] = len(protocol.extract_to_ir_values(again))

    out = np.zeros(4, np.float32)
    run(body, out)
    assert out.tolist() == [4, 2.5, 4, 4]


def test_a_kernel_defined_in_its_launcher_must_be_given_its_values():
    @flyc.jit
    def launch(out, n, captures: fx.Constexpr[bool]):
        @flyc.kernel
        def inner(out, m):
            if m > 0:
                out[0] = n if captures else m

        inner(out, n).launch()

    out = np.zeros(1, np.int32)
    launch(out, 7, False)
    assert out[0] == 7
    with pytest.raises(TraceError, match="pass it as an argument"):
        launch(out, 7, True)


@pytest.mark.parametrize("target", ISAS)
def test_block_and_occupancy_requests_reach_the_code(target):
    def assembly(**options):
        return flyc.get_backend(arch=target).compile(launched(target, block=256, **options)).assembly

    code = assembly(value_attrs={"min_blocks_per_unit": 2, "rocdl.waves_per_eu": None}, unit_attrs=["marker"])
    if TARGETS[target].vendor == "nvidia":
        assert ".reqntid 256, 1, 1" in code and ".minnctapersm 2" in code
        assert "rocdl" not in launched(target, hints={"waves_per_eu": 3}).text
    else:
        assert ".max_flat_workgroup_size: 256" in code
        waves = 2 if TARGETS[target].wave == 64 else 4
        assert f"waves_per_eu = {waves} " in launched(target, block=256, value_attrs={"min_blocks_per_unit": 2}).text
        assert "waves_per_eu = 3 " in launched(target, hints={"waves_per_eu": 3}).text


def test_the_fastmath_hint_is_the_default_for_float_operations():
    @flyc.kernel
    def square(out):
        out[0] = out[0] * 0.5

    assert "fastmath" not in launched("gfx942", square).text
    assert "fastmath<fast>" in launched("gfx942", square, hints={"fast_fp_math": True}).text
    assert "fastmath<nnan>" in launched("gfx942", square, hints={"fastmath": "nnan"}).text


@flyc.kernel(known_block_size=(64,))
def carves_shared_memory(out):
    fx.SharedAllocator(static=False).allocate(4096)


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"block": 2048}, TargetError, "2048 threads; sm_90 allows 1024"),
        ({"block": (1, 1, 128)}, TargetError, "along z"),
        ({"block": 0}, ArgumentError, "at least 1"),
        ({"grid": (1, 1, 1, 1)}, ArgumentError, "grid: expected one to three"),
        ({"grid": 2.5}, ArgumentError, "grid: expected an integer"),
        ({"grid": -1}, ArgumentError, "grid: expected an integer"),
        ({"grid": (1, 70000)}, TargetError, "along y"),
        ({"grid": 6, "cluster": 4}, ArgumentError, "not whole clusters"),
        ({"grid": 16, "cluster": 16}, TargetError, "allows 8"),
        ({"smem": 300_000}, TargetError, "300,000 B of shared memory; sm_90 has 232,448 B"),
        ({"stream": "main"}, ArgumentError, "stream"),
        ({"value_attrs": {"min_blocks_per_unit": -1}}, ArgumentError, "min_blocks_per_unit"),
        ({"value_attrs": {"nvvm.maxnreg": "many"}}, TraceError, "nvvm.maxnreg"),
        ({"kernel": carves_shared_memory, "block": 32}, ValueError, "contradicts"),
        ({"kernel": carves_shared_memory, "block": 64, "smem": 100}, ValueError, "less than the 4096 B"),
        ({"kernel": flyc.kernel(lambda out: 1)}, TraceError, "returns 1"),
        ({"kernel": flyc.kernel(lambda out, more: None)}, ArgumentError, "missing a required argument: 'more'"),
    ],
)
def test_a_bad_launch_is_refused(options, kind, message):
    with pytest.raises(kind, match=rf"test_launching.py:\d+: .*{message}"):
        launched("sm_90", **options)


def test_misplaced_calls():
    with pytest.raises(TraceError, match=r"only inside a @flyc\.jit"):
        add(np.zeros(1))
    with pytest.raises(TraceError, match="can return nothing"):
        flyc.jit(lambda: 3)()
    with pytest.raises(ArgumentError, match="pass it to the jit function first"):
        flyc.jit(lambda: add(np.zeros(1)).launch())()
    with pytest.raises(ArgumentError, match="amount: 4294967296 does not fit in Int32"):
        trace(flyc.jit(lambda out: add(out, 2**32).launch()), [SPEC], "gfx942")


def test_likely_slips_warn():
    @flyc.jit
    def forgets(out):
        add(out)

    with pytest.warns(UserWarning, match="never launched"):
        trace(forgets, [SPEC], "gfx942")
    with pytest.warns(UserWarning, match="amount is annotated as Int32"):
        trace(flyc.jit(lambda out: add(out, fx.Int64(1)).launch()), [SPEC], "gfx942")


def test_threads_trace_independently():
    meeting, texts = threading.Barrier(2, timeout=60), {}

    @flyc.kernel
    def waits(out):
        for i in range(fx.thread_idx.x):
            meeting.wait()
            out[i] = fx.num_warp_threads()

    def work(target):
        texts[target] = launched(target, waits).text

    workers = [threading.Thread(target=work, args=(target,)) for target in ("gfx942", "sm_90")]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    assert "constant 64 " in texts["gfx942"] and "nvvm" not in texts["gfx942"]
    assert "constant 32 " in texts["sm_90"] and "rocdl" not in texts["sm_90"]


@pytest.mark.parametrize(
    "child", ["numeric", "typing", "enum", "primitive", "gpu", "derived", "struct", "arith", "math", "llvm", "control"]
)
def test_every_name_of_a_child_is_on_fx(child):
    module = importlib.import_module(f"flydsl.expr.{child}")
    assert [name for name in module.__all__ if getattr(fx, name) is not getattr(module, name)] == []
    assert getattr(fx, child) is (module.struct if child == "struct" else module)


def test_markers_called_as_functions():
    assert (fx.const_expr("x"), fx.range_constexpr(1, 7, 2)) == ("x", range(1, 7, 2))
