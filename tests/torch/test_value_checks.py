"""What eager PyTorch refuses for a tensor's values is an error when compiled too, at the user's line."""

import inspect
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import flydsl.torch
from flydsl import KernelFault
from tests.torch import bad_values
from tests.torch.bad_values import CASES


def _line_of(function):
    lines, first = inspect.getsourcelines(function)
    return first + len(lines) - 1


@pytest.mark.parametrize("name", CASES)
def test_what_eager_mode_refuses_raises_at_its_line(name, monkeypatch):
    monkeypatch.setenv("FLYDSL_DEVICE", "simulator")
    function, good, bad = CASES[name]
    x, good, bad = torch.rand(10, 10), torch.tensor(good), torch.tensor(bad)
    compiled = torch.compile(function, backend="flydsl", fullgraph=True, options={"fallback": False})
    torch.testing.assert_close(compiled(x.clone(), good), function(x.clone(), good))
    with pytest.raises((IndexError, RuntimeError)):
        function(x.clone(), bad)
    with pytest.raises(KernelFault) as caught:
        compiled(x.clone(), bad)
    assert caught.value.location == (bad_values.__file__, _line_of(function))


def test_positions_that_count_up_need_no_check():
    compiled = torch.compile(lambda table: F.embedding(torch.arange(2, 8), table), backend="flydsl")
    with flydsl.torch.record() as report:
        compiled(torch.empty(8, 4))
    (program,) = report.programs
    assert "_index(" not in program.kernels[0].source


@pytest.mark.gpu
def test_a_gpu_stops_and_names_the_line():
    """A failed assertion ends a process's use of the GPU, so each case has a process."""
    runs = [(name,) for name in ("label past the end", "negative token", "cache past the end", "one_hot", "graph")]
    runs += [("product",), ("negative label", "reduce-overhead"), ("token past the end", "reduce-overhead")]
    options = {"cwd": Path(__file__).parents[2], "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    processes = [subprocess.Popen([sys.executable, "-m", bad_values.__name__, *run], **options) for run in runs]
    for (name, *_), process, output in [(run, p, p.communicate()[0]) for run, p in zip(runs, processes, strict=True)]:
        function = CASES[name][0] if name in CASES else getattr(bad_values, f"_{name}")
        assert process.returncode and "good\n" in output and "read tensor" not in output, (name, output[-2000:])
        assert f"bad_values.py:{_line_of(function)}: " in output, (name, output[-2000:])


WRITES = {
    "index_copy": lambda x, i, rows: x.index_copy(0, i, rows),
    "index_put": lambda x, i, rows: x.index_put([i], rows),
    "scatter": lambda x, i, rows: x.scatter(0, i[:, None].expand_as(rows), rows),
}


@pytest.mark.parametrize("name", WRITES)
def test_the_last_of_repeated_updates_stays_under_deterministic_algorithms(name, machine):
    count, width = (4096, 1024) if machine == "cuda" else (96, 40)
    x, rows, at = torch.zeros(5, width), torch.randn(count, width), torch.randint(4, (count,))
    expected = x.clone()
    for place, row in zip(at, rows, strict=True):
        expected[place] = row
    torch.use_deterministic_algorithms(True)
    try:
        result = torch.compile(WRITES[name], backend="flydsl")(*(each.to(machine) for each in (x, at, rows)))
    finally:
        torch.use_deterministic_algorithms(False)
    assert torch.equal(result.cpu(), expected)


def test_equal_programs_on_two_lines_each_name_their_own(monkeypatch):
    def function(table, first, second):
        rows = torch.special.bessel_j0(F.embedding(first, table))
        return F.embedding(second, rows)

    monkeypatch.setenv("FLYDSL_DEVICE", "simulator")
    with pytest.raises(KernelFault) as caught, pytest.warns(flydsl.torch.FallbackWarning):
        torch.compile(function, backend="flydsl")(torch.rand(2, 4), torch.tensor([0, 1]), torch.tensor([0, 2]))
    assert caught.value.location == (__file__, _line_of(function))
