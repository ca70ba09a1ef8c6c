"""`program.source()`."""

import ast
import runpy

import numpy as np
import pytest

import flydsl.graph as fg
from flydsl import ArgumentError
from flydsl.lower import lower
from flydsl.runtime.export import source
from flydsl.schedule import MmaTile
from flydsl.schedule.language.recorded import records
from flydsl.targets import TARGETS
from tests.support.device_arrays import from_device, to_device
from tests.support.graphs import BF16, normal
from tests.support.sample_programs import SAMPLES, bits, inputs, sample


@pytest.fixture
def as_module(tmp_path):
    def load(text):
        path = tmp_path / f"ejected{len(list(tmp_path.iterdir()))}.py"
        path.write_text(text)
        return runpy.run_path(str(path))

    return load


@pytest.mark.parametrize("name", SAMPLES)
def test_it_gives_the_same_bits_whatever_the_default_target(name, target, as_module, monkeypatch):
    program = sample(name)
    text = program.source()
    monkeypatch.setenv("FLYDSL_GPU_ARCH", "gfx1201" if target == "gfx942" else "gfx950")
    assert bits(as_module(text)["run"](*inputs(1))) == bits(program(*inputs(1)))
    imports = {ast.unparse(node) for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Import | ast.ImportFrom)}
    allowed = {"import flydsl.compiler as flyc", "import flydsl.expr as fx", "from flydsl import blocks"}
    assert bool(imports - allowed) == (name in ("own code", "host loop"))


def test_the_samples_cover_every_plan():
    functions = [(function.trace(*inputs()), schedule) for function, schedule in SAMPLES.values()]
    steps = [step for function, schedule in functions for step in lower(function, TARGETS["gfx942"], schedule).steps]
    assert {type(step.plan) for step in steps} >= {record for record in records().values() if not record.PREPARES}


def test_run_updates_its_inputs_as_the_program_does(as_module):
    x, weight = inputs()
    expected = x * weight, weight[::-1].copy()
    results = as_module(sample("in place").source())["run"](x, weight)
    assert results[0] is x and results[1] is weight and bits(results) == bits(expected)


@pytest.mark.parametrize("rows", [8, 128])
def test_hoppers_own_engines(rows, as_module):
    a, b = normal(rows, 128, dtype=BF16), normal(64, 128, dtype=BF16)
    plan = MmaTile(warps_k=1) if rows == 8 else MmaTile(producer_warps=4)
    program = fg.jit(lambda a, b: a @ b.T).compile(a, b, target="sm_90", schedule=lambda s: s.find("dot").plan(plan))
    assert bits(as_module(program.source())["run"](a, b)) == bits(program(a, b))


@pytest.mark.emulated
def test_it_runs_on_device_arrays(device, as_module):
    program = sample("atomic")
    result = as_module(program.source())["run"](*(to_device(device, array) for array in inputs()))
    assert bits(from_device(result)) == bits(program(*inputs()))


def test_it_returns_torch_tensors_for_torch_tensors(as_module):
    import torch

    program = sample("layered")
    result, _ = as_module(program.source())["run"](*map(torch.from_numpy, inputs()))
    assert torch.equal(result["rows"], torch.from_numpy(program(*inputs())[0]["rows"]))


def test_an_edit_takes_effect_and_goes_back_into_a_graph(target, as_module):
    x, _ = inputs()
    text = fg.jit(lambda v: v * 3).compile(x).source()
    assert text.count("3.0") == 1
    module = as_module(text.replace("3.0", "4.0"))
    np.testing.assert_array_equal(module["run"](x), x * 4)
    (launch,) = [value for name, value in module.items() if name.startswith("launch_")]
    around = fg.jit(lambda v: fg.kernel_call(launch, v + 1, out=fg.spec(x.shape, fg.float32)) - v)
    np.testing.assert_array_equal(around(x), (x + 1) * 4 - x)


def test_run_refuses_what_its_kernels_were_not_made_for(as_module):
    run, (x, weight) = as_module(sample("generic").source())["run"], inputs()
    with pytest.raises(ArgumentError, match=r"x: has the shape \(23, 40\)"):
        run(x[1:], weight)
    with pytest.raises(ArgumentError, match=r"x: has the strides \(1, 24\)"):
        run(np.asfortranarray(x), weight)
    with pytest.raises(ArgumentError, match="weight: is aligned to 4 B"):
        run(x, np.zeros(41, np.float32)[1:])


def test_names_of_any_text_stay_plain(as_module):
    names = ["run", "arrays", "class", '"); 1/0 #', "0", "é"]
    with fg.Graph('"""\\') as graph:
        graph.output(sum(graph.input(name, (4,), fg.int32) for name in names).named("flyc"))
    arrays = [np.full(4, 10**power, np.int32) for power in range(6)]
    assert as_module(graph.compile().source())["run"](*arrays).tolist() == [111111] * 4


def test_a_function_that_cannot_be_imported_is_left_to_the_reader():
    text = fg.jit(lambda x: fg.apply(lambda value: value + 1, x)).compile(inputs()[1]).source()
    assert "# Define `" in text


def test_definitions_are_shared_only_when_all_that_they_use_is_equal():
    class Step:
        def __init__(self, index):
            self.name, self.captured = "step", {}
            self.source = f"def launch():\n    return early() + same()\n\ndef early():\n    return N\n\nN = {index}\n\n"
            self.source += "def same():\n    return 10\n"

    steps = [Step(1), Step(2), Step(1)]
    module, scope = source._Module(steps), {}
    launchers = [module.add(step) for step in steps]
    text = "\n".join(module.definitions.values())
    exec(text, scope)
    assert [scope[name]() for name in launchers] == [11, 12, 11] and text.count("def ") == 5
