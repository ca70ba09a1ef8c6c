"""`f.tune`. The search runs on the simulator with a made-up clock, so no test depends on how long anything takes."""

import inspect
import itertools
import json
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

import flydsl.graph as fg
from flydsl import ArgumentError, dtypes
from flydsl.backend.nvidia import device as nvidia
from flydsl.lower import lower
from flydsl.runtime import cache
from flydsl.runtime.tuning import fusions, search, trials, tuner
from flydsl.schedule import ElementwiseVector, MmaTile, ReductionWarpRows, RowPipeline
from flydsl.schedule.plans.candidates import Candidate, Space
from flydsl.targets import TARGETS
from tests.support.graphs import BF16, normal

LONG = 600  # seconds, which no search here needs


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FLYDSL_RUNTIME_CACHE_DIR", str(tmp_path))


@pytest.fixture
def clock(monkeypatch):
    """`clock(microseconds)` makes that function of a plan its time. It returns the list of the plans timed."""
    monkeypatch.setenv("FLYDSL_DEVICE", "simulator")

    def install(microseconds, noise=0.0):
        seen, random = [], np.random.default_rng(0)

        def timer(found, rounds):
            seen.extend(step.plan for trial in found for step in trial.steps)
            means = [sum(microseconds(step.plan) for step in trial.steps) for trial in found]
            return [(mean + noise * random.standard_normal(rounds)).tolist() for mean in means]

        monkeypatch.setattr(trials, "timer_for", lambda gpu, target: timer)
        return seen

    return install


def only_unroll(s):
    s.outputs[0].plan(ElementwiseVector(threads=64, width=2))


def doubling(**options):
    return fg.jit(lambda x: x * 2, schedule=only_unroll, **options)


def best_at_four(plan):
    return 20 + 5 * abs(plan.unroll - 4)


def test_without_a_gpu_it_says_so_and_times_nothing(monkeypatch):
    monkeypatch.setenv("FLYDSL_DEVICE", "simulator")
    x = normal(100)
    with pytest.warns(RuntimeWarning, match="was not tuned, since it does not run on a GPU"):
        program = doubling().tune(x)
    assert program.tuning is None and (program(x) == 2 * x).all() and not list(cache.folder().glob("tuning/*"))
    with pytest.raises(ArgumentError, match="seconds: expected a positive number, not 0"):
        doubling().tune(x, seconds=0)


def test_it_climbs_to_the_best_open_field_and_later_calls_use_it(clock, capsys):
    seen, function, x = clock(best_at_four), doubling(), normal(1024)
    function(x)
    program = function.tune(x, seconds=LONG)
    assert program.kernels[0].plan == ElementwiseVector(threads=64, width=2, unroll=4)
    assert {(plan.threads, plan.width) for plan in seen} == {(64, 2)}
    assert (program.tuning.default_microseconds, program.tuning.microseconds) == (35, 20)
    assert "pinned by tuning on the simulator" in program.explain() and "20.0 us, from 35.0" in capsys.readouterr().err
    assert (function(x) == 2 * x).all() and (program(x[::-1]) == 2 * x[::-1]).all()
    assert function._dispatcher.programs == [program]


def test_the_winner_is_remembered_in_a_versioned_entry(clock):
    x = normal(1024)
    clock(best_at_four)
    first = doubling().tune(x, seconds=LONG)
    seen = clock(best_at_four)
    again = doubling().tune(x, seconds=2 * LONG)
    assert not seen and again.tuning.remembered and again.tuning == first.tuning
    assert again.kernels[0].plan == first.kernels[0].plan
    (path,) = cache.folder().glob("tuning/*")
    body = json.dumps(json.loads(path.read_bytes().partition(b"\n")[2]) | {"format": tuner.FORMAT + 1}).encode()
    path.write_bytes(cache._checksum(path, body) + b"\n" + body)
    assert not doubling().tune(x, seconds=LONG).tuning.remembered and seen


def test_a_search_that_ran_out_of_time_is_repeated_with_more(clock):
    clock(best_at_four)
    hurried = doubling().tune(normal(1024), seconds=1e-9)
    assert (hurried.tuning.timed, hurried.tuning.finished, hurried.kernels[0].plan.unroll) == (0, False, 1)
    assert doubling().tune(normal(1024), seconds=LONG).kernels[0].plan.unroll == 4


@pytest.mark.parametrize(("gain", "noise"), [(0.2, 0), (1, 10)])
def test_the_default_stays_unless_it_loses_by_more_than_the_noise(clock, gain, noise):
    clock(lambda plan: 20 - gain if plan.unroll == 2 else 20 if plan.unroll == 1 else 60, noise)
    program = doubling().tune(normal(256), seconds=LONG)
    assert program.kernels[0].plan.unroll == 1 and program.tuning.timed and "not beaten" in program.explain()


@pytest.mark.parametrize(("new", "why"), [("3.0", "differs"), ("2.0 +* 1", "SyntaxError")])
def test_a_candidate_that_is_wrong_or_does_not_compile_cannot_win(clock, monkeypatch, new, why):
    def faulty(kernel, scheduled):
        step = expand(kernel, scheduled)
        return replace(step, source=step.source.replace("2.0", new)) if kernel.plan.unroll == 4 else step

    expand = tuner.expand
    monkeypatch.setattr(tuner, "expand", faulty)
    clock(best_at_four)
    program = doubling().tune(normal(1024), seconds=LONG)
    assert program.kernels[0].plan.unroll == 2 and why in program.tuning.rejected[0]


def test_kernels_are_tuned_one_by_one_and_no_argument_is_written(clock):
    def step(table, rows, x):
        scaled = (x / fg.sum(x * x, axis=1, keepdims=True).named("total")).named("scaled")
        return table.at[rows].add(scaled)

    def schedule(s):
        s["total"].compute_root().plan(ReductionWarpRows(threads=64, rows=8, width=2))
        s.outputs[0].plan(ElementwiseVector(threads=64, width=1))

    clock(lambda plan: 20 + 10 * abs(plan.unroll - 2))
    arguments = normal(10, 64), np.array([7, 1, 1, 3]), normal(4, 64)
    before, function = [array.copy() for array in arguments], fg.jit(step, schedule=schedule, donate="table")
    program = function.tune(*arguments, seconds=LONG)
    assert [kernel.plan.unroll for kernel in program.kernels] == [2, 2] and not program.tuning.rejected
    np.testing.assert_equal(arguments, tuple(before))
    np.testing.assert_allclose(function(*arguments), function.reference(*before), rtol=1e-5, atol=1e-6)


def test_candidates_come_from_the_records_and_keep_the_pins(target):
    def neighbours(function, shapes, schedule=None):
        graph = fg.jit(function).trace(*(fg.spec(shape, fg.bfloat16) for shape in shapes))
        (group,) = lower(graph, TARGETS[target], schedule).scheduled.fused
        space = Space(group.region, TARGETS[target], group.pins, group.main.plan)
        return [each.plan for each in itertools.islice(space.neighbours(Candidate(group.kernels)), 40)]

    sums = {type(plan).__name__ for plan in neighbours(lambda x: fg.sum(x, axis=1), [(512, 4096)])}
    assert sums == {"ReductionSingleBlock", "ReductionWarpRows", "ReductionTree", "RowPipeline"}
    rows = neighbours(lambda x: fg.softmax(x, axis=1), [(512, 4096)], lambda s: s.outputs[0].plan(RowPipeline(width=4)))
    assert {plan.residence for plan in rows} == {"registers", "shared", "streaming"}
    assert {plan.width for plan in rows} == {4} and len(set(rows)) == len(rows)

    def two_warps(s):
        columns = s.outputs[0].axes[1]
        s.outputs[0].bind(s.outputs[0].split(columns, 64)[1], "thread")

    split = neighbours(lambda x: fg.softmax(x, axis=1), [(16, 1024)], two_warps)
    assert len(split) > 5 and {plan.threads // plan.pinned().get("rows", 1) for plan in split} == {64}
    dots = neighbours(lambda a, b: a @ b.T, [(1024, 512)] * 2, lambda s: s.find("dot").plan(MmaTile(bm=128)))
    assert {plan.bm for plan in dots} == {128} and len({plan.bn for plan in dots}) > 1


def test_results_agree_up_to_a_reordered_sum():
    exact = normal(1000, dtype=BF16)
    bits, relative = exact.view(np.uint16), trials.tolerance([dtypes.float32, dtypes.bfloat16])
    assert trials.agree(bits ^ 1, bits, dtypes.bfloat16, relative)
    assert not trials.agree(bits ^ 1, bits, dtypes.int16, relative)
    for wrong in (0xFFFF, (exact[:1] + 1).astype(BF16).view(np.uint16)[0]):
        assert not trials.agree(np.r_[np.uint16(wrong), bits[1:]], bits, dtypes.bfloat16, relative)


@pytest.mark.emulated
def test_a_search_replays_graphs_on_the_device(device, monkeypatch):
    monkeypatch.setattr(trials, "FLUSH_BYTES", dict.fromkeys(trials.FLUSH_BYTES, 16))
    monkeypatch.setattr(search, "PROMISING", 0)  # only the default's neighbours
    for module in (search, tuner):
        monkeypatch.setattr(module, "rounds_for", lambda microseconds: 2)
    x = normal(128)
    program = doubling().tune(x, seconds=LONG)
    report = program.tuning
    assert (report.device, report.timed, report.rejected) == (device.name, 1, ()) and report.microseconds > 0
    assert (program(x) == 2 * x).all()


@pytest.mark.gpu
def test_a_real_search_on_torch_tensors():
    import torch

    function = fg.jit(lambda x, w: (fg.softmax(x @ w.T, axis=1), x + 1), donate="x")
    x, w = (torch.randn(rows, 256, device="cuda", dtype=torch.bfloat16) / 4 for rows in (2048, 1024))
    before = x.clone()
    report = function.tune(x, w, seconds=4).tuning
    assert report.timed and not report.rejected and 0 < report.microseconds <= report.default_microseconds
    assert torch.equal(x, before) and function.tune(x, w, seconds=4).tuning.remembered
    torch.testing.assert_close(function(x, w)[0], torch.softmax(before @ w.T, 1), rtol=0.05, atol=1e-5)
    assert torch.equal(x, before + 1)


def test_the_replay_uses_calls_that_cuda_has_and_frees_what_it_makes(monkeypatch):
    driver, calls = pytest.importorskip("cuda.bindings.driver"), Counter()

    def call(name, *arguments, tolerated=0):
        inspect.signature(getattr(driver, name)).bind(*arguments)
        calls[name.removeprefix("cu")] += 1
        return 7

    monkeypatch.setattr(nvidia, "_call", call)
    gpu, streams = nvidia.CudaGpu.__new__(nvidia.CudaGpu), []
    gpu.context = None
    assert gpu.time_replays([streams.append] * 2, streams.append, 3) == [[7] * 3] * 2 and streams == [7] * 3
    made = [calls[name] for name in ("StreamCreate", "StreamEndCapture", "GraphInstantiate", "EventCreate")]
    assert made == [calls[f"{kind}Destroy"] for kind in ("Stream", "Graph", "GraphExec", "Event")] == [1, 3, 3, 12]


def test_a_position_that_the_program_advances_stays_in_range_while_it_is_timed(monkeypatch):
    def timer(found, rounds):
        for trial in found * 4:
            trial.run()
        return [[20.0] * rounds for _ in found]

    monkeypatch.setenv("FLYDSL_DEVICE", "simulator")
    monkeypatch.setattr(trials, "timer_for", lambda gpu, target: timer)
    step = fg.jit(lambda table, position: (table[position], position + 1), donate="position")
    table, position = normal(3, 8), np.array([2])
    assert step.tune(table, position, seconds=1e-3).tuning and position == 2


@pytest.mark.parametrize("pipeline_time, kernels", [(100, 2), (1, 1)])
def test_it_cuts_a_kernel_in_two_only_where_that_is_faster(clock, monkeypatch, pipeline_time, kernels):
    monkeypatch.setattr(fusions, "SMALLEST_KERNEL", 0)
    monkeypatch.setattr(Space, "neighbours", lambda self, plan: [])
    clock(lambda plan: pipeline_time if isinstance(plan, RowPipeline) else 10)
    function, x = fg.jit(lambda x: x / fg.max(x, axis=1, keepdims=True)), normal(8, 64)
    program = function.tune(x, seconds=LONG)
    assert len(program.kernels) == kernels == len(function.compile(x, schedule=program.schedule).kernels)
    np.testing.assert_allclose(program(x), x / x.max(1, keepdims=True), rtol=1e-6)
