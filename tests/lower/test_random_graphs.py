"""A slice of the random programs. `python -m tests.support.random_programs` runs any others."""

import zlib

import pytest

from flydsl.graph.ir import verify
from flydsl.graph.ir.functions import FUNCTIONS, PRECISE
from flydsl.graph.ir.nodes import operation
from flydsl.graph.passes.convolutions import expand_convolutions
from flydsl.lower import spelling
from flydsl.lower.sort import expand_sorts
from flydsl.targets import TARGETS
from tests.support.random_programs.cases import (
    OPERATIONS,
    Case,
    Input,
    Result,
    Step,
    random_case,
    random_chain_case,
    random_loop_case,
)
from tests.support.random_programs.checking import check, describe, failure, shrink


def check_seed(number, target, make=random_case):
    case = make(zlib.crc32(target.encode()) + number)  # each target gets programs of its own
    try:
        check(case, target)
    except Exception as error:
        error.add_note(f"The smallest case that fails is for {describe(shrink(case, target), target)}")
        raise


@pytest.mark.parametrize("number", range(28))
def test_a_random_program_matches_the_reference(target, number):
    check_seed(number, target)


@pytest.mark.parametrize("number", range(3))
def test_a_random_chain_of_dots_matches_the_reference(target, number):
    check_seed(number, target, random_chain_case)


@pytest.mark.parametrize("number", range(4))
def test_a_random_loop_matches_the_reference(target, number):
    check_seed(number, target, random_loop_case)


def test_the_operations_reach_every_primitive_and_scalar_function():
    tries = {"unary": 60, "binary": 160, "transcendental": 200, "attention": 12}
    inputs = Input(0, (4, 6), "int32"), Input(0, (4, 6), "float32")
    steps = [Step(name, seed, seed % 2, 1) for name in OPERATIONS for seed in range(tries.get(name, 8))]
    nodes = Case(inputs, tuple(steps), (Result(0),)).build()[0].nodes
    convolved = Case(inputs, (Step("convolve", 0, 1, 1),), (Result(2),)).build()[0]
    nodes = [*nodes, *expand_convolutions(convolved, TARGETS["gfx942"]).nodes]  # only this pass makes an im2col
    chosen = Case(
        inputs, tuple(Step("sort", seed, 1, 1) for seed in range(9)), tuple(map(Result, range(2, 11)))
    ).build()[0]
    nodes += expand_sorts(chosen, TARGETS["gfx942"]).nodes  # and only this one sorts words
    missed = (
        {*verify._RULES, *FUNCTIONS} - set(PRECISE) - {name for node in nodes for name in (node.op, operation(node))}
    )
    assert missed == {"size"}  # which the random dynamic programs reach


def test_a_planted_fault_is_found_and_shrunk(monkeypatch):
    monkeypatch.setitem(spelling._OPERATORS, "sub", "{1} - {0}")
    steps = Step("transpose", 0, 0, 0), Step("normalise", 0, 1, 0), Step("pad", 0, 2, 0)
    case = Case((Input(0, (4, 6), "int32"),), steps, (Result(3), Result(1)))
    small = shrink(case, "gfx942")
    assert isinstance(failure(small, "gfx942"), AssertionError)
    assert [step.operation for step in small.steps] == [None, "normalise", None] and len(small.results) == 1
