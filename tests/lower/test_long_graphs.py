"""Long graphs, and short ones that would grow exponentially if everything were folded or recomputed."""

import cProfile

import numpy as np
import pytest

import flydsl.graph as fg
from flydsl import TraceError
from flydsl.lower import lower
from flydsl.schedule.fusion.builder import Builder
from flydsl.targets import get_target

X = np.random.default_rng(0).integers(0, 99, (16, 96), dtype=np.int32)


def repeated(step):
    def function(x, count):
        for k in range(count):
            x = step(x, k)
        return x

    return function


def hashed_positions(x, count):
    return x + repeated(lambda i, k: (i // 3 * 7 + i % 5 * 11 + i // 7) % 1009)(fg.arange(96), count)


CHAINS = {
    "elementwise": repeated(lambda x, k: abs(x) ^ k),
    "residual": repeated(lambda x, k: x + (x >> 3)),
    "reductions": repeated(lambda x, k: x - fg.max(x, 1, keepdims=True)),
    "scatters": repeated(lambda x, k: x.at[k % 16].add(1)),
    "shuffles": repeated(lambda x, k: fg.concat([x[:, 1::2], x[:, ::2]], 1)),
    "stencils": repeated(lambda x, k: fg.roll(x, 1, 0) + fg.roll(x, -1, 1) - x),
    "hashed positions": hashed_positions,
}


def lowered(name, count):
    return lower(fg.jit(CHAINS[name]).trace(X, count), get_target("gfx942"))


@pytest.mark.parametrize("name", CHAINS)
def test_kernels_stay_small_and_right(name):
    assert max(len(step.source) for step in lowered(name, 9).steps) < 40_000
    jitted = fg.jit(CHAINS[name], target="gfx942")
    np.testing.assert_array_equal(jitted(X, 9), jitted.reference(X, 9))


@pytest.mark.parametrize("name", ["reductions", "shuffles", "scatters"])
def test_the_expressions_that_fusion_builds_grow_linearly(name, monkeypatch):
    made, make = [], Builder.make

    def counted(*args, **fields):
        made[-1] += 1
        return make(*args, **fields)

    monkeypatch.setattr(Builder, "make", counted)
    for count in (50, 150):
        made.append(0)
        lowered(name, count)
    assert made[1] < 4.5 * made[0]


def test_ten_thousand_nodes():
    assert len(fg.jit(CHAINS["elementwise"]).trace(X, 2500).nodes) >= 10_000
    assert len(lowered("elementwise", 2500).steps) < 30


def test_a_graph_past_the_limit_is_refused_as_it_gets_there(monkeypatch):
    monkeypatch.setattr("flydsl.graph.tracing.builder.MAX_NODES", 1000)
    with pytest.raises(TraceError, match=r"test_long_graphs.py:\d+: function has more than 1,000 nodes"):
        fg.jit(CHAINS["residual"]).trace(X, 10**12)


def calls(work):
    profile = cProfile.Profile()
    profile.runcall(work)
    return sum(entry.callcount for entry in profile.getstats())


def with_a_directive_for_each_kernel(count):
    def schedule(s):
        for k in range(count):
            s.kernel(f"a{k}", f"b{k}")

    chain = repeated(lambda x, k: (abs(x).named(f"a{k}") ^ 1).named(f"b{k}"))
    return lower(fg.jit(chain).trace(X, count), get_target("gfx942"), schedule)


def with_donated_parameters(count):
    update = fg.jit(lambda parameters: [p + 1 for p in parameters], donate="parameters")
    return lower(update.trace([fg.spec((k + 1,), fg.int32) for k in range(count)]), get_target("gfx942"))


@pytest.mark.parametrize("work", [with_a_directive_for_each_kernel, with_donated_parameters])
def test_the_calls_that_lowering_makes_grow_linearly(work):
    work(1)
    assert calls(lambda: work(120)) < 4.6 * calls(lambda: work(30))
