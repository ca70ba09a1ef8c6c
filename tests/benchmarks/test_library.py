"""The ready kernels' benchmark: it must notice one wrong row, and go on after a case that fails."""

import math
from types import SimpleNamespace

import pytest
import torch

from benchmarks import library, timing
from benchmarks.isolation import JobFailed, Worker
from benchmarks.library import TOLERANCE, Row, difference, line
from benchmarks.library_cases import CASES


def test_one_wrong_row_shows_among_thousands():
    expected = torch.randn(16384, 16, generator=torch.Generator().manual_seed(0))
    assert difference(expected.bfloat16().float(), expected) < TOLERANCE
    for fault in (0, math.nan):
        wrong = expected.clone()
        wrong[77] = fault
        assert difference(wrong, expected) > TOLERANCE
    assert difference(expected.double(), expected) == difference((expected, expected), expected) == math.inf


def test_a_verdict_needs_a_right_result_and_takes_the_best_peer():
    assert "MISSES 1.2 x peer" in line("moe_256", Row(0, 100, 90, {"slow": 200, "quick": 110}))
    assert "meets 0.85 x floor" in line("softmax", Row(0, 100, 90, {"quick": 50}))
    assert line("softmax", Row(0.5, 100, 90, {"quick": 50})).endswith("| WRONG |")
    assert line("moe_256", Row(0, 100, 90)).endswith("|  |")


@pytest.mark.parametrize("target", ["sm_90"])
@pytest.mark.parametrize("writes", [True, False])
def test_the_timed_replay_is_checked_and_bad_peers_are_left_out(target, writes, monkeypatch):
    case = library.make("softmax", small=True)
    case.peers.update(wrong=torch.exp, missing=lambda x: x.no_such_form())

    def capture(function, inputs):
        output = function(*inputs)
        return timing.Captured(SimpleNamespace(replay=lambda: writes and output.copy_(function(*inputs))), (output,))

    monkeypatch.setattr(library, "make", lambda *_: case)
    monkeypatch.setattr(library, "has_gpu", lambda: True)
    clock = {"capture": capture, "median_microseconds": lambda contenders: dict.fromkeys(contenders, 1.0)}
    for name, function in (clock | {"copy_bandwidth": lambda: 1e9, "matrix_flops": lambda: 1e9}).items():
        monkeypatch.setattr(timing, name, function)
    row = library.measure("softmax", True, None)
    assert (row.error <= TOLERANCE) == writes
    assert list(row.peers) == ["eager"] and [note.split()[0] for note in row.notes] == ["wrong", "missing"]
    assert row.floor == pytest.approx(2 * case.inputs[0].nbytes / 1e3)


def test_a_failure_loses_only_its_own_case(monkeypatch, capsys):
    measured = {}

    def call(self, run, function, arguments, has_company, seconds):
        name, _, mode = arguments
        if name == "moe_4096":
            raise JobFailed("no result in 1 s")
        measured[name] = mode
        return Row(error=0)

    monkeypatch.setattr(Worker, "call", call)
    monkeypatch.setattr(library, "has_gpu", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "a card")
    assert library.main(["--jobs", "3"]) == 1
    assert set(measured) == set(CASES) - {"moe_4096"}
    assert (measured["softmax"], measured["linear"]) == ("inductor", None)
    assert capsys.readouterr().out.count("FAILED: no result") == 1
    assert library.main(["softmax"]) == 0 and library.main(["softmax", "--seconds", "0"]) == 1
