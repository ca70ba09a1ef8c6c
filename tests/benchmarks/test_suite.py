"""The benchmark's own machinery: it must catch a wrong result, survive a failure, and save what it has."""

import contextlib
import fcntl
import json
import math
import os
import tempfile
import time
from xml.etree import ElementTree

import pytest
import torch

from benchmarks import amd_code, offline, peers, timing
from benchmarks.__main__ import main
from benchmarks.accuracy import error_over_bar, in_float64
from benchmarks.isolation import JobFailed, Worker
from benchmarks.results import Results, summary, timing_line
from benchmarks.sharing import alone
from benchmarks.workloads import Workload, gated_recurrence, gated_recurrence_graph, rmsnorm


def test_the_bar_passes_a_better_result_and_fails_faults():
    torch.manual_seed(0)
    inputs = torch.randn(64, 256).bfloat16(), torch.randn(256).bfloat16()
    eager, exact = rmsnorm(*inputs), in_float64(rmsnorm, inputs)
    assert exact[0].dtype == torch.float64 and not torch.equal(exact[0], exact[0].float().double())
    assert error_over_bar(exact[0].bfloat16(), eager, exact) <= 1
    one_wrong, one_nan = eager.clone(), eager.clone()
    one_wrong[3, 5] += 0.25
    one_nan[0, 0] = math.nan
    for wrong in (one_wrong, one_nan, eager * 1.02, eager.float(), eager[1:], (eager, eager)):
        assert error_over_bar(wrong, eager, exact) > 1


def test_a_worker_is_replaced_after_each_kind_of_failure():
    worker = Worker()
    try:
        for job, seconds, message in [
            ((int, "x"), 60, "ValueError"),
            ((os._exit, 1), 60, "died"),
            ((time.sleep, 60), 0.1, "no result"),
        ]:
            with pytest.raises(JobFailed, match=message):
                worker.call(*job, seconds=seconds)
        assert worker.call(abs, -3, seconds=60) == 3
    finally:
        worker.close()


def test_a_block_that_is_alone_shuts_others_out_until_its_outermost_end(tmp_path, monkeypatch):
    def is_free():
        with next(tmp_path.iterdir()).open() as file, contextlib.suppress(BlockingIOError):
            return fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB) is None

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with pytest.raises(KeyError), alone():
        with alone():
            assert not is_free()
        assert not is_free()
        raise KeyError
    assert is_free()


def test_access_widths():
    assembly = "\tglobal_load_dwordx4 v[0:3], v4\n\tbuffer_load_ushort v1\n\ts_load_dwordx2 s\n\tglobal_store_dword v0"
    assert amd_code.access_widths(assembly) == {"load": {"128": 1, "16": 1}, "store": {"32": 1}}


def test_the_main_loop_is_the_inner_one():
    inner = ["v_mfma_f32_32x32x8_bf16 a, b"] * 8 + ["ds_read_b128 v0 ; a comment", "v_add_u32 v1", "s_cbranch_scc1 .L2"]
    tail = [".L3:", inner[0], "s_cbranch_scc1 .L3", ".L4:", "s_cbranch_scc1 .L4"]
    assembly = "\n".join([".L1:", inner[0], ".L2: ; inner", ".p2align 2", *inner, *tail, "s_branch .L1"])
    loop = amd_code.main_loop(assembly)
    assert (loop.instructions, loop.matrix, loop.valu, loop.others_per_tile) == (11, 8, 1, 6)
    assert amd_code.main_loop("\n".join([inner[0], *tail[3:]])) is None


def test_the_recurrence_is_the_same_in_both_forms():
    inputs = torch.randn(2, 9, 3), torch.randn(2, 9, 3)
    torch.testing.assert_close(torch.from_numpy(gated_recurrence_graph.reference(*inputs)), gated_recurrence(*inputs))


def test_a_wrong_result_is_marked_and_left_out_of_the_mean(tmp_path):
    results = Results(tmp_path, {"gpu": "A & B"})
    common = {"peers": {"eager": 400.0, "inductor": 200.0}, "failed_peers": {}, "floor": 50.0, "error_over_bar": 0.5}
    for name, status, microseconds in [("a", "ok", 100.0), ("b", "ok", 25.0), ("c", "wrong", 1.0)]:
        family = "row" if name == "a" else "dot"
        results.workloads[name] = {**common, "family": family, "status": status, "microseconds": microseconds}
        results.say(timing_line(name, results.workloads[name]))
    assert "best peer: geometric mean 4.000x, lowest 2.000x (a)" in summary(results.workloads)
    assert "1 elementwise, reduction and row workloads: geometric mean 2.000x" in summary(results.workloads)
    assert (tmp_path / "table.txt").read_text().count("WRONG") == 1 and not results.all_well
    labels = [element.text for element in ElementTree.parse(tmp_path / "chart.svg").iter()]
    assert "25 µs" in labels and "c" not in labels


def test_the_command_without_a_gpu(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    unknown = Workload("eigenvalues", "other", lambda x: torch.linalg.eigvalsh(x), (((4, 4), torch.float32),))
    monkeypatch.setattr("benchmarks.__main__.WORKLOADS", [unknown, *peers.BY_NAME.values()])
    assert main(["--only", "swiglu,other", "--output", str(tmp_path)]) == 0
    saved = json.loads((tmp_path / "results.json").read_text())
    assert saved["workloads"]["eigenvalues"]["status"] == "needs fallback"
    swiglu = saved["workloads"]["swiglu"]
    (kernel,) = swiglu["compile"]["gfx950"]["kernels"]
    assert (list(kernel["load"]), kernel["spills"]) == (["128"], 0)
    assert "microseconds" not in swiglu and saved["simulator"][offline.SOFTMAX]["first_seconds"] > 0


@pytest.mark.gpu
def test_measuring_checks_the_result():
    row = timing.measure("row_argmax", "none")
    assert row["status"] == "ok" and row["microseconds"] > 0
