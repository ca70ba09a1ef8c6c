"""A user's name for a value ends up in a kernel's text, where it must not disturb anything."""

import ast
import re
from xml.etree import ElementTree

import numpy as np
import pytest

import flydsl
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


def test_scalars_named_like_each_word_of_a_kernel_with_two_forms(target):
    arrays = X.reshape(-1)[:1031], X[:3, :1], X[0, 0:1]

    def compile_with(labels):
        def function(x, scale, first):
            return sum(((first + k).named(label) for k, label in enumerate(labels, 1)), x * scale)

        jitted = fg.jit(function, target=target)
        return jitted, jitted.compile(*arrays)

    (kernel,) = compile_with(["a"])[1].kernels
    assert "in one line" in kernel.source
    jitted, program = compile_with(sorted(set(re.findall(r"(?<![.\w])[A-Za-z_]\w*", kernel.source))))
    np.testing.assert_array_equal(program(*arrays), jitted.reference(*arrays))


def test_names_that_are_not_identifiers(target):
    jitted, program = compiled(
        "pipeline", ["größe", "1st", "a\"b'\\", "#{x}", " ", "a.b", "a b", "名", "x" * 500], target
    )
    np.testing.assert_array_equal(program(X), jitted.reference(X))
    assert "größe" in program.explain()


HOSTILE = ['"; import os #', "'''", "</text><script>&amp;", "../../up", '%0 = @x loc("', "{0}\\n", "]]>--", "名"]
SVG_TAGS = {"svg", "g", "rect", "text", "title", "path"}


def test_no_name_reaches_the_mlir_or_breaks_what_is_written_out(tmp_path, monkeypatch):
    """The function, its inputs, its values and its results' keys all have such names."""

    def function(arrays):
        return {key: fg.sum((x * 2).named(key + "!"), 1) for key, x in arrays.items()}

    function.__name__ = "../\0\ud800" + "".join(HOSTILE) + "\n"
    monkeypatch.setenv("FLYDSL_DUMP_DIR", str(tmp_path / "a" / "dumps"))
    monkeypatch.setenv("FLYDSL_DUMP_IR", "1")
    arrays = {key: X[:4] + k for k, key in enumerate([*HOSTILE[:5], "".join(HOSTILE[5:])])}
    program = fg.jit(function).compile(arrays, target="gfx942")
    monkeypatch.delenv("FLYDSL_DUMP_IR")
    assert {path.parent.parent for path in tmp_path.rglob("*.*") if path.is_file()} == {tmp_path / "a" / "dumps"}
    assert not any(name in kernel.ir + kernel.source for name in HOSTILE for kernel in program.kernels)
    assert {node.tag.split("}")[1] for node in ElementTree.fromstring(program.svg()).iter()} <= SVG_TAGS

    program.save(tmp_path / "saved"), program.schedule.save(tmp_path / "schedule")
    assert plans.load(tmp_path / "schedule").kernels == program.schedule.kernels
    scope = {}
    exec(str(program.schedule), scope)
    again = fg.jit(function).compile(arrays, target="gfx942", schedule=scope["schedule"])
    assert again.schedule == program.schedule
    ast.parse(program.source())
    for key, result in flydsl.load(tmp_path / "saved")(*arrays.values()).items():
        np.testing.assert_array_equal(result, arrays[key].sum(1) * 2)
