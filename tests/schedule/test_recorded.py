"""`program.schedule`, `explain()` and the picture."""

import json
from xml.etree import ElementTree

import pytest

import flydsl.graph as fg
import flydsl.schedule
from examples.add_rmsnorm import add_rmsnorm, two_rows_a_block, unfused
from flydsl import ArgumentError, ScheduleError
from flydsl.graph.ir.core import Function
from flydsl.lower import lower
from flydsl.schedule.language.recorded import RecordedSchedule, record
from flydsl.schedule.report.explain import explain
from flydsl.schedule.report.picture import picture
from flydsl.targets import TARGETS
from tests.support.random_programs.cases import random_case
from tests.support.sample_programs import SAMPLES, inputs

NORM = add_rmsnorm.trace(*[fg.spec((64, 4096), fg.bfloat16)] * 2, fg.spec((4096,), fg.bfloat16))
SVG = "{http://www.w3.org/2000/svg}"


def traced(function, *shapes):
    return fg.jit(function).trace(*(fg.spec(shape, fg.bfloat16) for shape in shapes))


def comes_back(function: Function, target, schedule=None):
    first = lower(function, TARGETS[target], schedule)
    recorded, scope = record(first.scheduled), {}
    exec(str(recorded), scope)
    for again in (scope["schedule"], RecordedSchedule.from_json(recorded.to_json())):
        assert [step.plan for step in lower(function, TARGETS[target], again).steps] == [s.plan for s in first.steps]
    explain(first.scheduled)
    ElementTree.fromstring(picture(first.scheduled))
    return recorded


def test_every_plan_comes_back(target):
    for function, schedule in SAMPLES.values():
        comes_back(function.trace(*inputs()), target, schedule)
    for schedule in (None, two_rows_a_block, unfused):
        comes_back(NORM, target, schedule)


def test_plans_of_large_tensors_come_back(target):
    comes_back(traced(lambda x: fg.softmax(x, axis=1), (64, 1 << 17)), target)
    comes_back(traced(lambda x: (fg.softmax(x, axis=1), fg.sum(x * x, axis=0)), (16384, 1024)), target)
    comes_back(traced(lambda a, b: fg.gelu(a @ b), (4096, 1024), (1024, 4096)), target)
    comes_back(traced(lambda a, b: a @ b.T, (4096, 4095), (4096, 4095)), target)
    comes_back(traced(lambda a, b: a @ b, (4096, 4096), (4096,)), target)
    comes_back(traced(lambda x: fg.cumulative_sum(x), (1 << 24,)), target)
    attend = fg.grad(lambda q: fg.sum(fg.flash_attention(q, q * 2, q + 1, causal=True)))
    comes_back(traced(attend, (2, 8, 1024, 64)), target)
    assert comes_back(traced(lambda a, b: (a @ b).T + 1, (512, 1024), (1024, 256)), target).kernels[0].transposed


def test_random_graphs_come_back():
    for seed in range(8):  # tests/lower/test_random_graphs.py checks the text of many more
        comes_back(random_case(seed).build()[0], ("gfx942", "sm_90")[seed % 2])


def test_copies_stay_where_they_were():
    def thrice(x):
        y = (x + 1).named("y")
        return y, y, y, x

    def schedule(s):
        s.kernel("y")
        s.kernel("copy of y", "copy of x")
        s.kernel("copy 2 of y")

    function = traced(thrice, (40, 8))
    assert len(comes_back(function, "gfx942").kernels) == 1
    groups = {frozenset(choice.stages) for choice in comes_back(function, "gfx942", schedule).kernels}
    assert groups == set(map(frozenset, [["y"], ["copy of y", "copy of x"], ["copy 2 of y"]]))
    for name, message in (("copy 3 of y", "no kernel computes copy 3 of y"), ("copy of z", "no stage is called 'z'")):
        with pytest.raises(ScheduleError, match=message):
            lower(function, TARGETS["gfx942"], lambda s, name=name: s.kernel(name))


def test_a_reshape_that_is_two_outputs_comes_back():
    with fg.Graph("twice") as graph:
        y = fg.sum(graph.input("x", (48, 3, 40), fg.int32), 2).reshape(6, 8, 3)
        graph.output(y, strides=(8, 1, 48))
        graph.output(y)
    comes_back(graph.function, "gfx942")


def test_an_unused_value_is_not_given_a_kernel():
    function = traced(lambda x: fg.concat([x, (x + 1).named("unused")])[:4] * 2, (6,))
    with pytest.raises(ScheduleError, match="none of its elements is used"):
        lower(function, TARGETS["gfx942"], lambda s: s["unused"].compute_root())


def test_a_saved_schedule_steers_another_compilation(tmp_path):
    x = fg.spec((64, 4096), fg.bfloat16)
    arguments = (x, x, fg.spec((4096,), fg.bfloat16))
    program = add_rmsnorm.compile(*arguments, target="gfx942", schedule=unfused)
    program.schedule.save(tmp_path / "norm.json")
    loaded = flydsl.schedule.load(tmp_path / "norm.json")
    again = add_rmsnorm.compile(*arguments, target="gfx942", schedule=loaded)
    assert [kernel.source for kernel in again.kernels] == [kernel.source for kernel in program.kernels]
    assert "(pinned by norm.json)" in again.explain()
    with pytest.raises(ScheduleError, match=r"test_recorded.py:\d+: norm.json, made for add_rmsnorm on gfx942"):
        fg.jit(lambda x: x + 1).compile(x, target="gfx942", schedule=loaded)


GOOD = record(lower(NORM, TARGETS["gfx942"]).scheduled)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_from_another_editor(encoding):
    text = GOOD.to_json().replace("\n", "\r\n").replace('"width": 8', '"width": 8.0')
    assert RecordedSchedule.from_json(text.encode(encoding)).kernels == GOOD.kernels


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ('"version": 2', '"version": 3', "upgrade flydsl"),
        ("flydsl-schedule", "other", "lacks"),
        ('"width": 8', '"widht": 8', "unknown key 'widht'"),
        ('"width": 8', '"width": 8, "width": 4', "given twice"),
        ('"width": 8', '"width": "8"', "positive integer"),
        ('"width": 8', '"width": 8,', r"line \d+"),
        ('"RowPipeline"', '"Rows"', "use one of"),
        ('"plan": "RowPipeline",', "", "has the plan None"),
        ('"y"', "3", "list of names"),
    ],
)
def test_a_file_that_could_be_misread_is_refused(old, new, words):
    assert old in GOOD.to_json()
    with pytest.raises(ArgumentError, match=words):
        RecordedSchedule.from_json(GOOD.to_json().replace(old, new))


def test_format_1_stays_readable():
    kernel = {"stages": ["y"], "plan": "ElementwiseRank2", "fields": {"axes": [0, 1]}}
    loaded = RecordedSchedule.from_json(json.dumps({"format": "flydsl-schedule", "version": 1, "kernels": [kernel]}))
    assert str(loaded).endswith('    s.kernel("y", plan=ElementwiseRank2(axes=(0, 1)))\n')


def test_explain_gives_each_field_its_line_or_its_reason():
    plan = flydsl.schedule.RowPipeline(rows=2)
    scheduled = lower(NORM, TARGETS["gfx942"], lambda s: s["y"].plan(plan)).scheduled
    text = explain(scheduled)
    assert "rows=2 (pinned at test_recorded.py:" in text
    assert "width=8 (chosen: 16 B of bfloat16, the widest access)" in text
    assert "cluster=1 (chosen: gfx942 has no clusters)" in text
    assert all(f"{name}={value}" in text for name, value in scheduled.kernels[0].plan.pinned().items())


def test_the_picture_colours_by_kernel_and_keeps_names_plain():
    name = "<b>&\"a'</b>"
    function = fg.jit(lambda x: (fg.sum(x, axis=1).named(name) * 2).named("y"))
    program = function.compile(fg.spec((8, 8), fg.float32), schedule=lambda s: s[name].compute_root())
    root = ElementTree.fromstring(program._repr_svg_())
    boxes = {box.find(f"{SVG}text").text: box.find(f"{SVG}rect").get("fill") for box in root.iter(f"{SVG}g")}
    assert list(boxes) == ["x", f"{name} = reduce", "y = mul"] and len(set(boxes.values())) == 3
    tags = {element.tag.removeprefix(SVG) for element in root.iter()}
    assert tags == {"svg", "g", "rect", "text", "title", "path"}
    comes_back(program.function, "gfx942", program.schedule)


def test_the_correction_of_a_mean_does_not_count_among_the_numbered_stages():
    def schedule(s):
        s.kernel("reduce0", "reduce1", "mul1")
        s.kernel("dot0")
        s.kernel("reduce2", "reduce3", "reduce4", "reduce5", "div4")

    function = fg.jit(lambda x, w: fg.softmax(fg.layer_norm(fg.layer_norm(x) @ w)))
    specs = fg.spec((256, 96), fg.float32), fg.spec((96, 96), fg.float32)
    assert len(function.compile(*specs, target="sm_90", schedule=schedule).kernels) == 3
