"""Runs a case and compares it with the reference evaluator; shrinks one that fails."""

import contextlib
from dataclasses import replace
from unittest import mock

import ml_dtypes
import numpy as np

from flydsl.errors import ScheduleError
from flydsl.graph.printer import format_function
from flydsl.graph.reference import evaluate
from flydsl.graph.simplify import simplify
from flydsl.runtime.program import compile_function
from tests.support.random_programs.schedules import random_schedule

SCHEDULES_TRIED = 6


def _same(actual, expected, what):
    """Bit for bit, but for the sign and payload of a NaN."""
    np.testing.assert_equal((actual.shape, actual.dtype), (expected.shape, expected.dtype), what)
    if actual.dtype.kind not in "biu":
        actual, expected = actual.astype(np.float64), expected.astype(np.float64)
        actual, expected = (np.stack([x, np.signbit(x) & (x == 0)]) for x in (actual, expected))
    np.testing.assert_array_equal(actual, expected, what)


def _close(actual, expected, what):
    tolerance = max(2 * float(ml_dtypes.finfo(expected.dtype).eps), 1e-4)
    np.testing.assert_allclose(actual.astype(float), expected.astype(float), tolerance, 1e-5, err_msg=what)


def _compiled(case, function, target, log):
    """Under the first of several random schedules that is not refused."""
    with contextlib.ExitStack() as patches:
        if case.launch_bytes is not None:
            patches.enter_context(mock.patch("flydsl.schedule.cost.LAUNCH_BYTES", case.launch_bytes))
        if case.wide:
            patches.enter_context(mock.patch("flydsl.lower.module._NARROW_LIMIT", 0))
            patches.enter_context(mock.patch("flydsl.lower.module.largest_grid", return_value=24))
        for attempt in range(0 if case.schedule is None else SCHEDULES_TRIED):
            with contextlib.suppress(ScheduleError):
                return compile_function(function, target, random_schedule(case.schedule + attempt, log), lazy=True)
        log.clear()
        return compile_function(function, target, lazy=True)


@np.errstate(all="ignore")
def check(case, target, log=None):
    """Raises if anything is wrong. Returns the program."""
    function, arrays, memories = case.build()
    # Contraction into FMAs is the one rewrite here that moves a rounding.
    plain, exact, expected = (
        evaluate(each, *arrays) for each in (function, simplify(function, contract=False), simplify(function))
    )
    program = _compiled(case, function, target, [] if log is None else log)
    actual = program.run(list(arrays))
    for k, result in enumerate(case.results):
        _same(exact[k], plain[k], f"simplification changed result {k}")
        (_close if result.inexact else _same)(actual[k], expected[k], f"result {k} is wrong")

    _, wanted_arrays, wanted_memories = case.build()
    for output, array in zip(function.outputs, actual, strict=True):
        if output.into is not None:
            wanted_arrays[function.inputs.index(output.into)][...] = array
    for memory, wanted in zip(memories, wanted_memories, strict=True):
        _same(memory, wanted, "an input's memory is wrong afterwards")

    if case.schedule is not None and any(result.inexact == "transcendental" for result in case.results):
        default = _compiled(replace(case, schedule=None), function, target, []).run(list(case.build()[1]))
        for k, result in enumerate(case.results):
            if result.inexact == "transcendental":
                _same(actual[k], default[k], f"the schedule changed result {k}")
    return program


def failure(case, target):
    try:
        check(case, target)
    except Exception as error:
        return error
    return None


def shrink(case, target):
    """A case that fails with the same kind of error, and from which nothing more can be taken."""
    kind, tried = type(failure(case, target)), {case}
    while True:
        for other in case.smaller():
            if other not in tried and (tried.add(other) or type(failure(other, target)) is kind):
                case = other
                break
        else:
            return case


def describe(case, target):
    """The case as data, its graph and its schedule."""
    log = []
    with contextlib.suppress(Exception):
        check(case, target, log)
    try:
        graph = format_function(simplify(case.build()[0]))
    except Exception as error:
        graph = f"no graph: {error!r}"
    return "\n".join([f"{target}: {case}", graph, *log])
