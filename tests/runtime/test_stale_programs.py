"""A `@fg.jit` call gives what tracing the function now would give, and traces only when it cannot know that."""

import collections
import copy
import dataclasses
import enum
import functools
import gc
import itertools
import logging
import math
import os
import pickle
import random
import sys
import types
import weakref

import numpy as np
import pytest
import torch

import flydsl.compiler as flyc
import flydsl.graph as fg
from flydsl.graph.tracing.jit import JitFunction
from flydsl.runtime.guards import Guards, hint, walk
from flydsl.runtime.program import dispatch
from tests.support.launchers import store

X = np.ones(4, np.float32)
GAIN = 1.0


@pytest.fixture
def work(monkeypatch):
    counts, trace, compile_function = collections.Counter(), JitFunction._trace, dispatch.compile_function
    monkeypatch.setattr(JitFunction, "_trace", lambda *args: counts.update(["traces"]) or trace(*args))
    monkeypatch.setattr(
        dispatch, "compile_function", lambda *a, **k: counts.update(["programs"]) or compile_function(*a, **k)
    )
    return counts


@pytest.fixture
def settings(monkeypatch):
    module = types.ModuleType("settings_of_a_test")
    module.gain = 1.0
    monkeypatch.setitem(sys.modules, module.__name__, module)
    return module


def imports_a_module():
    import settings_of_a_test

    return settings_of_a_test.gain


def imports_a_name():
    from settings_of_a_test import __name__, gain  # noqa: F401

    return gain


def optimizer(lr=1.0):
    return torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=lr)


def layer():
    made = torch.nn.Sequential(torch.nn.LayerNorm(4, eps=1.0))
    made.gain = torch.nn.Parameter(torch.ones(()))
    return made


class Forwarding:
    def __init__(self):
        self.values = {"gain": 1.0}

    def __getattr__(self, name):
        return self.values[name]


def constructs(state):
    class Made:
        def __init__(self):
            self.gain = state["gain"]

        @functools.cached_property
        def value(self):
            return self.gain

    return lambda: Made().value


def nested():
    return types.SimpleNamespace(inner=types.SimpleNamespace(g1=1.0))


def set_lr(state):
    state.param_groups[0]["lr"] = 2.0


# How to make some state, a function of nothing that reads it as 1, and what makes that 2.
WATCHED = {
    "optimizer": (optimizer, lambda s: lambda: s.param_groups[0]["lr"], set_lr),
    "large array": (lambda: np.ones(1 << 19), lambda s: lambda: s[-1], lambda s: s.fill(2)),
    "strided array": (lambda: np.ones((9, 9)).T[::2], lambda s: lambda: s.max(), lambda s: s.fill(2)),
    "read-only view": (lambda: np.broadcast_to(np.ones(1), 3), lambda s: lambda: s[0], lambda s: s.base.fill(2)),
    "tensor's data": (lambda: torch.ones(()), lambda s: lambda: s.item(), lambda s: s.data.fill_(2)),
    "torch module": (layer, lambda s: lambda: float(s.gain.detach()), lambda s: s.gain.data.fill_(2)),
    "module passed on": (lambda: Scaling(1), lambda s: lambda: (lambda m: m.gain)(s), lambda s: setattr(s, "gain", 2)),
    "module in a list": (layer, lambda s: lambda: s[0].eps, lambda s: setattr(s[0], "eps", 2)),
    "constructor": (lambda: {"gain": 1}, constructs, lambda s: s.update(gain=2)),
    "deque": (lambda: collections.deque([1.0]), lambda s: lambda: s[0], lambda s: s.appendleft(2.0)),
    "chain map": (lambda: collections.ChainMap({"a": 1}), lambda s: lambda: s["a"], lambda s: s.update(a=2)),
    "__getattr__": (Forwarding, lambda s: lambda: s.gain, lambda s: s.values.update(gain=2.0)),
    "computed name": (nested, lambda s: lambda k=1: getattr(s.inner, f"g{k}"), lambda s: setattr(s.inner, "g1", 2)),
    "new __dict__": (
        Forwarding,
        lambda s: lambda: s.values["gain"],
        lambda s: setattr(s, "__dict__", {"values": {"gain": 2}}),
    ),
    "array's shape": (lambda: np.ones((1, 2)), lambda s: lambda: s.shape[0], lambda s: s.resize((2, 1))),
}
DOUBTED = {
    "library method": (
        lambda: torch.optim.lr_scheduler.LambdaLR(optimizer(), lambda step: step + 1),
        lambda s: lambda: s.get_last_lr()[0],
        lambda s: (s.optimizer.step(), s.step()),
    ),
    "optimizer in a list": (
        lambda: [optimizer()],
        lambda s: lambda: max(o.param_groups[0]["lr"] for o in s),
        lambda s: set_lr(s[0]),
    ),
    "large tensor": (lambda: torch.ones(1 << 15), lambda s: lambda: s[0].item(), lambda s: s.data.fill_(2)),
    "bytearray": (lambda: bytearray([1]), lambda s: lambda: s[0], lambda s: s.insert(0, 2)),
    "dict view": (lambda: {0: 1}, lambda s: functools.partial(max, s.values()), lambda s: s.update({0: 2})),
}


def follows(read, change, work):
    """Returns how often it was traced."""
    function = fg.jit(lambda x: x * read())
    assert [function(X)[0], function(X)[0]] == [1, 1]
    change()
    assert [function(X)[0], function(X)[0]] == [2, 2] and work["programs"] == 2
    return work["traces"]


@pytest.mark.parametrize("name", [*WATCHED, *DOUBTED])
def test_a_change_of_state_is_seen(name, work):
    make, reader, change = (WATCHED | DOUBTED)[name]
    state = make()
    assert follows(reader(state), lambda: change(state), work) == (2 if name in WATCHED else 4)


@pytest.mark.parametrize("read", [imports_a_module, imports_a_name])
def test_an_import_inside_the_function(read, settings, work):
    assert follows(read, lambda: setattr(settings, "gain", 2.0), work) == 2


@pytest.mark.parametrize(
    "make", [lambda: lambda: None, lambda: types.ModuleType("options")], ids=["function", "module"]
)
@pytest.mark.parametrize("read", [lambda x: getattr(x, "gain", 1), lambda x: x.__dict__.get("gain", 1)])
def test_an_attribute_that_was_absent(make, read, work):
    owner = make()
    assert follows(lambda: read(owner), lambda: setattr(owner, "gain", 2), work) == 2


def test_an_environment_variable(monkeypatch, work):
    change = functools.partial(monkeypatch.setenv, "A_GAIN", "2")
    assert follows(lambda: int(os.environ.get("A_GAIN", "1")), change, work) == 2


@pytest.mark.parametrize("load", [lambda path: float(path.read_text()), lambda path: np.loadtxt(str(path)).item()])
def test_a_file(load, tmp_path, work):
    (path := tmp_path / "gain").write_text("1")
    assert follows(lambda: load(path), lambda: path.write_text("2"), work) == 4


def test_more_objects_than_are_watched(monkeypatch, work):
    monkeypatch.setattr(walk, "MAX_VALUES", 50)
    rows = [[1.0] for _ in range(100)]
    assert follows(lambda: max(map(max, rows)), lambda: rows[50].append(2.0), work) == 4


def test_a_captured_array_of_any_size_is_a_constant_that_follows_its_contents():
    table = np.ones(300_000, np.float32)
    function = fg.jit(lambda x: x + fg.asarray(table)[-4:])
    assert function(X)[3] == 2
    table[-1] = 5
    assert function(X)[3] == 6


def test_a_global_of_a_custom_gradient(monkeypatch):
    scaled = fg.custom_vjp(lambda x: x * GAIN, lambda inputs, result, cotangent: (cotangent * GAIN**2,))
    function = fg.value_and_grad(lambda x: fg.sum(scaled(x)))
    for gain in (1.0, 3.0):
        monkeypatch.setitem(globals(), "GAIN", gain)
        value, gradient = function(X)
        assert (value, gradient[0]) == (4 * gain, gain**2)


def test_an_equal_graph_does_not_vouch_for_its_hand_written_code(tmp_path):
    gain, path = 1.0, tmp_path / "gain"

    def scale(value):
        return value * gain

    functions = [
        fg.jit(lambda x: fg.apply(scale, x)),
        fg.jit(lambda x: fg.apply(lambda value: value * float(path.read_text()), x)),
    ]
    for gain in (1.0, 2.0):
        path.write_text(str(gain))
        assert [function(X)[0] for function in functions] == [gain, gain]


def test_a_launcher_is_traced_again_too(tmp_path):
    path, out = tmp_path / "value", np.zeros(1, np.float32)
    launch = flyc.jit(lambda out: store(out, float(path.read_text())))
    for value in (1, 2):
        path.write_text(str(value))
        launch(out)
        assert out[0] == value


def test_dynamic_programs_survive_being_traced_again(work, caplog, monkeypatch):
    monkeypatch.setattr(hint, "TRACES_BEFORE_A_HINT", 4)
    function = fg.jit(lambda x: x + os.getpid() * 0, dynamic={"x": 0})
    with caplog.at_level(logging.WARNING, "flydsl"):
        assert [len(function(np.ones(n, np.float32))) for n in (3, 5, 100, 7, 120)] == [3, 5, 100, 7, 120]
    assert work == {"traces": 5, "programs": 2} and "getpid" in caplog.text


class Mode(enum.Enum):
    FAST = 1


@dataclasses.dataclass(frozen=True)
class Options:
    mode: Mode = Mode.FAST
    dtype: torch.dtype = torch.float16


Pair = collections.namedtuple("Pair", "low high")
OPTIONS, PAIR, LOG, COUNT, GENERATOR = (
    Options(),
    Pair(1, 2),
    logging.getLogger("a"),
    itertools.count(),
    np.random.default_rng(),
)
cached = functools.cache(lambda n: math.sqrt(n) * GAIN)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: fg.random.uniform(0, x.shape) * np.float32(np.pi) + np.arange(4) + np.finfo(np.float32).eps,
        lambda x: isinstance(x, torch.Tensor) or x.dtype == torch.float16 or torch.finfo(torch.half).max,
        lambda x: (str(OPTIONS), PAIR._asdict(), cached(2), sys.maxsize, getattr(x, "ndim", 0), LOG.debug("x")),
        lambda x: (np.where(x.load(), 1, 2), fg.grad(fg.sum), flyc.jit, store, print(x)),
    ],
)
def test_ordinary_code_is_proved_unchanged(function):
    guards = Guards(function)
    assert guards.doubt is None and guards.hold()


@pytest.mark.parametrize(
    "function",
    [
        lambda: next(COUNT),
        lambda: random.random(),
        lambda: np.random.rand(),
        lambda: np.random.default_rng(),
        lambda: GENERATOR.random(),
        lambda xp=np: xp.random.rand(),
        lambda: torch.is_grad_enabled(),
        lambda: torch.rand(1),
        lambda: torch.backends.cuda.matmul.allow_tf32,
        lambda: globals()["GAIN"],
        lambda: open("file").read(),  # noqa: SIM115
    ],
)
def test_what_has_hidden_state_is_not(function):
    assert not Guards(function).hold()


class Scaling(torch.nn.Module):
    def __init__(self, gain):
        super().__init__()
        self.gain, self.calls, self.unused = gain, 0, torch.nn.Linear(1, 1)

    @fg.jit(dynamic={"x": 0})
    def forward(self, x):
        return self.scaled(x).to(x.dtype)

    @fg.jit
    def scaled(self, x):
        return x * self.gain


def test_a_method_sees_its_own_object(work):
    first, second = Scaling(3), Scaling(4)
    first.calls += first(X)[0] == 3
    assert [first(X[:3])[0], second(X)[0], first.calls, work["traces"]] == [3, 4, 1, 2]
    copies = [copy.copy(first), copy.deepcopy(first)]
    first.gain = 5
    assert [each.forward(X)[0] for each in (first, *copies)] == [5, 3, 3]
    assert first.forward.reference(X)[0] == first.forward.compile(X)(X)[0] == 5
    assert not pickle.loads(pickle.dumps(vars(first)))["_flydsl_methods"]


def test_a_method_can_be_called_through_its_class(work):
    layer = Scaling(3)
    assert [Scaling.forward(layer, X)[0], layer.forward(X)[0], work["traces"]] == [3, 3, 1]


def test_a_method_does_not_keep_its_object_alive():
    layer = Scaling(2)
    layer(X)
    watcher = weakref.ref(layer)
    del layer
    gc.collect()
    assert watcher() is None


def test_a_method_of_an_object_without_a_dict():
    class Interval(collections.namedtuple("Interval", "low high")):
        __slots__ = ()
        negated = fg.jit(fg.negative)

        @fg.jit
        def clip(self, x):
            return fg.clip(x, self.low, self.high)

    assert [Interval(low, 9).clip(X)[0] for low in (2, 3)] == [2, 3] and Interval(0, 1).negated(X)[0] == -1
