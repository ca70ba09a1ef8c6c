"""Runs a case and compares it with the reference evaluator; shrinks one that fails."""

import ast
import contextlib
import os
from unittest import mock

import numpy as np

from flydsl.errors import ScheduleError
from flydsl.graph.ir.reference import evaluate
from flydsl.graph.passes.cleanup import simplify_nested
from flydsl.graph.passes.simplify import simplify
from flydsl.graph.printer import format_function
from flydsl.lower import lower
from flydsl.lower.module import Module
from flydsl.runtime.program.program import compile_function
from tests.support.random_programs.inexact import tolerances
from tests.support.random_programs.schedules import random_schedule

SCHEDULES_TRIED = 6


class RecordedDiffers(Exception):
    """Apart from a wrong value, so that shrinking does not turn one into the other."""


def _same(actual, expected, what):
    """Bit for bit, but for the sign and payload of a NaN."""
    np.testing.assert_equal((actual.shape, actual.dtype), (expected.shape, expected.dtype), what)
    if actual.dtype.kind not in "biu":
        actual, expected = actual.astype(np.float64), expected.astype(np.float64)
        actual, expected = (np.stack([x, np.signbit(x) & (x == 0)]) for x in (actual, expected))
    np.testing.assert_array_equal(actual, expected, what)


def _close(actual, expected, what, operation):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), what
    relative, absolute = tolerances(operation, expected)
    np.testing.assert_allclose(actual.astype(float), expected.astype(float), relative, absolute, err_msg=what)


def _compare(actual, expected, result, what):
    if result.inexact:
        _close(actual, expected, what, result.inexact)
    else:
        _same(actual, expected, what)


def _text_with_safe_names(module, *arguments, print_text=Module.text, **options):
    """A name that a kernel binds, and that was neither reserved nor fresh, could also be given to a user's value."""
    text = print_text(module, *arguments, **options)
    (kernel,) = (node for node in ast.parse(text).body if getattr(node, "name", None) == module.name)
    bound = {node.id for node in ast.walk(kernel) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    bound |= {node.name for node in ast.walk(kernel) if isinstance(node, ast.FunctionDef)}
    bound |= {node.arg for node in ast.walk(kernel) if isinstance(node, ast.arg)}
    assert not bound - module._taken - module._symbols.keys()
    return text


@contextlib.contextmanager
def _limits_of(case):
    with contextlib.ExitStack() as patches:
        if case.launch_bytes is not None:
            patches.enter_context(mock.patch("flydsl.schedule.fusion.cost.LAUNCH_BYTES", case.launch_bytes))
            patches.enter_context(mock.patch("flydsl.schedule.plans.elementwise.planning.WARPS_IN_A_LINE", 1 / 32))
        if case.wide:
            patches.enter_context(mock.patch("flydsl.lower.module._NARROW_LIMIT", 0))
            patches.enter_context(mock.patch("flydsl.lower.module.largest_grid", return_value=24))
        yield


def _compiled(case, function, target, log):
    """Under the first of several random schedules that is not refused. `log` is left empty if all are."""
    for attempt in range(0 if case.schedule is None else SCHEDULES_TRIED):
        with contextlib.suppress(ScheduleError):
            return compile_function(function, target, random_schedule(case.schedule + attempt, log), lazy=True)
    log.clear()
    return compile_function(function, target, lazy=True)


def check_recorded(program):
    """The text of `program.schedule` has to give the same plans."""
    scope = {}
    exec(text := str(program.schedule), scope)
    again = lower(program.function, program.target, scope["schedule"])
    before, after = ([step.plan for step in lowered.steps] for lowered in (program.lowered, again))
    if before != after:
        raise RecordedDiffers(f"{text}was recorded from\n{before}\nbut gives\n{after}")


def _check_values(case, function, simplified, arrays, actual):
    # Of the rewrites that move a rounding, contraction into FMAs is the one that touches exact results.
    plain = evaluate(function, *arrays)
    expected = exact = evaluate(simplified, *arrays)
    if "fma" in simplified.rewrites:
        exact = evaluate(simplify_nested(function), *arrays)
    for k, result in enumerate(case.results):
        if result.value not in case.rounded():
            _compare(exact[k], plain[k], result, f"simplification changed result {k}")
            _compare(actual[k], expected[k], result, f"result {k} is wrong")


def _check_against_default(case, function, target, actual):
    """Where no inexact sum is reordered, a schedule changes no bit. The reference has shown that for exact results."""
    judged = [
        k
        for k, result in enumerate(case.results)
        if result.inexact == "transcendental" or (result.value in case.rounded() and not result.inexact)
    ]
    if judged:
        default = compile_function(function, target, lazy=True).run(list(case.build()[1]))
        for k in judged:
            _same(actual[k], default[k], f"the schedule changed result {k}")


@np.errstate(all="ignore")
def check(case, target, log=None):
    """Raises if anything is wrong. Returns the program."""
    log = [] if log is None else log
    function, arrays, memories = case.build()
    _, old_arrays, old_memories = case.build()
    with _limits_of(case), mock.patch.object(Module, "text", _text_with_safe_names):
        program = _compiled(case, function, target, log)
        actual = program.run(list(arrays))
        with mock.patch.dict(os.environ, FLYDSL_GPU_ARCH=target):  # a loop's launcher holds kernels for this target
            _check_values(case, function, program.lowered.scheduled.function, old_arrays, actual)

        for output, array in zip(function.outputs, actual, strict=True):
            if output.into is not None:
                old_arrays[function.inputs.index(output.into)][...] = array
        for memory, wanted in zip(memories, old_memories, strict=True):
            _same(memory, wanted, "an input's memory is wrong afterwards")

        if log:
            _check_against_default(case, function, target, actual)
        check_recorded(program)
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
