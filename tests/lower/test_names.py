"""A user's name for a value ends up in a kernel's text, where it must not disturb anything."""

import re

import numpy as np
import pytest

import flydsl.graph as fg
from flydsl import schedule as plans

X = np.random.default_rng(0).integers(-3, 4, (24, 72)).astype(np.float32)
PROGRAMS = {
    "tile": (lambda x, chain: chain(x.T) + x.reshape(72, 24), None),
    "pipeline": (lambda x, chain: chain(x) - fg.max(chain(x), 1, keepdims=True), plans.RowPipeline(residence="shared")),
    "generic": (lambda x, chain: fg.cumulative_sum(chain(x), 1) + x, plans.Generic()),
    "look-back": (lambda x, chain: fg.cumulative_sum(chain(x), 1) + x, plans.Scan(blocks=2)),
    "row values": (lambda x, chain: x + chain(fg.max(x, 1, keepdims=True)), None),
    "dot operand": (lambda x, chain: chain(x) @ x.T, None),
    "dot result": (lambda x, chain: chain(x @ x.T) + chain(x[:, :1]), None),
}


def compiled(name, labels, target):
    function, record = PROGRAMS[name]

    def chain(x):
        for label in labels:
            x = (1 - x).named(label)
        return x

    def schedule(s):
        for stage in s:
            if s[stage].value.named and stage != "result!":
                s[stage].compute_inline()
        if record:
            s["result!"].plan(record)

    jitted = fg.jit(lambda argument: function(argument, chain).named("result!"), target=target, schedule=schedule)
    return jitted, jitted.compile(X)


@pytest.mark.parametrize("name", PROGRAMS)
def test_values_named_like_each_word_of_the_kernel(target, name):
    words = {
        word
        for k in compiled(name, ["a"], target)[1].kernels
        for word in re.findall(r"(?<![.\w])[A-Za-z_]\w*", k.source)
    }
    jitted, program = compiled(name, sorted(words), target)
    np.testing.assert_array_equal(program(X), jitted.reference(X))


def test_names_that_are_not_identifiers(target):
    jitted, program = compiled(
        "pipeline", ["größe", "1st", "a\"b'\\", "#{x}", " ", "a.b", "a b", "名", "x" * 500], target
    )
    np.testing.assert_array_equal(program(X), jitted.reference(X))
    assert "größe" in program.explain()
