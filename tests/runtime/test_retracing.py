"""A repeated call does not retrace, yet sees whatever has changed."""

import dataclasses
import functools
import gc
import sys
import types

import numpy as np
import pytest

import flydsl.compiler as flyc
import flydsl.expr as fx
import flydsl.graph as fg
from tests.support.launchers import count_traces, store

OFFSET = 1


def helper(x):
    return x + OFFSET


@flyc.kernel
def helped_kernel(out, x):
    out[0] = helper(x)


@flyc.jit
def helped(out, x):
    helped_kernel(out, x).launch()


def result(function, *arguments):
    out = np.full(1, np.nan, np.float32)
    function(out, *arguments)
    return out[0]


def test_a_rebound_helper_or_global_is_seen_through_a_kernel(monkeypatch):
    traced, module = count_traces(monkeypatch), sys._getframe().f_globals
    assert [result(helped, 0), result(helped, 5)] == [1, 6] and len(traced) <= 1
    monkeypatch.setitem(module, "OFFSET", 10)
    assert result(helped, 0) == 10
    monkeypatch.setitem(module, "helper", lambda x: x + 2)
    traced.clear()
    assert [result(helped, 0), result(helped, 1)] == [2, 3] and len(traced) == 1


class Settings:
    gain = 1

    def read(self):
        return self.gain


@dataclasses.dataclass(slots=True)
class Slotted:
    gain: int = 1


def module_with_gain():
    module = types.ModuleType("settings")
    module.gain = 1
    return module


def with_default(gain=1):
    return gain


@pytest.mark.parametrize(
    ("make", "read", "change"),
    [
        (lambda: [1], lambda s: s[0], lambda s: s.__setitem__(0, 2)),
        (lambda: {"a": ([1],)}, lambda s: s["a"][0][0], lambda s: s["a"][0].insert(0, 2)),
        (lambda: np.ones(3), lambda s: float(s[1]), lambda s: s.fill(2)),
        (Settings, lambda s: s.read(), lambda s: setattr(s, "gain", 2)),
        (
            lambda: type("Derived", (Settings,), {"gain": 1})(),
            lambda s: s.read(),
            lambda s: setattr(type(s), "gain", 2),
        ),
        (Slotted, lambda s: s.gain, lambda s: setattr(s, "gain", 2)),
        (module_with_gain, lambda s: s.gain, lambda s: setattr(s, "gain", 2)),
        (lambda: types.SimpleNamespace(gain=1), lambda s: s.gain, lambda s: setattr(s, "gain", 2)),
        (lambda: functools.partial(with_default, gain=1), lambda s: s(), lambda s: s.keywords.update(gain=2)),
        (lambda: lambda gain=1: gain, lambda s: s(), lambda s: setattr(s, "__defaults__", (2,))),
        (lambda: lambda: 1, lambda s: s(), lambda s: setattr(s, "__code__", (lambda: 2).__code__)),
    ],
)
@pytest.mark.parametrize("passed", [False, True], ids=["captured", "passed"])
def test_a_change_inside_an_object_is_seen(make, read, change, passed, monkeypatch):
    traced, state = count_traces(monkeypatch), make()

    @flyc.jit
    def captures(out):
        store(out, read(state))

    @flyc.jit
    def takes(out, given: fx.Constexpr):
        store(out, read(given))

    call = (lambda: result(takes, state)) if passed else (lambda: result(captures))
    assert [call(), call()] == [1, 1] and len(traced) == 1
    change(state)
    assert [call(), call()] == [2, 2] and len(traced) == 2


def test_a_closure_variable_is_seen_and_a_counter_in_the_trace_is_not():
    gain, traces = 1, []

    @flyc.jit
    def scaled(out, extra: fx.Constexpr[int]):
        traces.append(extra)
        store(out, gain + extra)

    assert [result(scaled, extra) for extra in (0, 10, 0, 10)] == [1, 11, 1, 11] and traces == [0, 10]
    gain = 2
    assert result(scaled, 10) == 12


def test_constants_that_compare_equal_but_trace_differently_are_apart(monkeypatch):
    @flyc.jit
    def describe(out, value: fx.Constexpr):
        store(out, len(repr(value)))

    assert [result(describe, value) for value in (1, 1.0, True, 0.0, -0.0, (1,), [1])] == [1, 3, 4, 3, 4, 4, 3]


def test_a_fresh_lambda_for_each_call_is_traced_once(monkeypatch):
    traced = count_traces(monkeypatch)

    @flyc.jit
    def apply(out, function: fx.Constexpr):
        store(out, function())

    def adder(k):
        return lambda: k + 1

    assert [result(apply, adder(k)) for k in (1, 1, 5, 1)] == [2, 2, 6, 2] and len(traced) == 2


def test_a_method_sees_its_own_object():
    class Layer:
        def __init__(self, gain):
            self.gain, self.calls = gain, 0

        @flyc.jit
        def forward(self, out):
            store(out, self.gain)

    first, second = Layer(3), Layer(4)
    assert [result(first.forward), result(second.forward)] == [3, 4]
    first.gain = 5
    assert result(first.forward) == 5


def test_the_target_is_part_of_the_key(monkeypatch):
    @flyc.jit
    def lanes(out):
        store(out, fx.current_target().wave)

    for variable, value, wave in [
        ("HSA_OVERRIDE_GFX_VERSION", "11.0.0", 32),
        ("FLYDSL_GPU_ARCH", "gfx950", 64),
        ("ARCH", "x86_64", 64),
        ("ARCH", "sm_80", 32),
    ]:
        monkeypatch.setenv(variable, value)
        assert result(lanes) == wave


@pytest.mark.emulated
def test_code_outlives_a_collection_with_the_cache_off(target, monkeypatch):
    monkeypatch.setenv("FLYDSL_RUNTIME_ENABLE_CACHE", "0")
    first = result(helped, 6)
    gc.collect()
    assert first == result(helped, 6) == 7


def test_a_models_configuration_is_watched_without_tracing_again():
    transformers, traces = pytest.importorskip("transformers"), []

    class Config(transformers.GPT2Config):
        def scaled(self):
            return self.n_layer * OFFSET

    config = Config(n_embd=8, n_head=2, n_layer=3)
    functions = [
        fg.jit(lambda x: traces.append(0) or x * config.hidden_size),  # another name for n_embd
        fg.jit(lambda x: traces.append(1) or x * getattr(config, "gain", 1) * config.scaled()),
    ]

    def results():
        return [function(np.ones(1, np.float32)).item() for function in functions for _ in range(2)]

    assert results() == [8, 8, 3, 3] and traces == [0, 1]
    config.hidden_size, config.gain = 4, 10
    assert results() == [4, 4, 30, 30] and traces == [0, 1, 0, 1]
