"""Regions of one structure share the search for their plan, and no others do."""

import numpy as np
import pytest

import flydsl.graph as fg
from flydsl.lower import lower
from flydsl.schedule.plans import memo
from flydsl.targets import TARGETS


def blur(x, name):
    across = (x[:, :-2] + x[:, 1:-1] + x[:, 2:]).named(name)
    return across[:-2] + across[1:-1] + across[2:]


def plans(function, *specs):
    return [step.plan for step in lower(fg.jit(function).trace(*specs), TARGETS["sm_90"]).steps]


IMAGE, MATRIX = fg.spec((2050, 2050), np.float32), fg.spec((1024, 1024), fg.bfloat16)
CASES = [
    (lambda x: blur(x, "a"), IMAGE),
    (lambda y: blur(y, "c"), IMAGE),
    (lambda x: blur(x, "a"), fg.spec((2050, 2050), np.float32, strides=(1, 2050))),
    (lambda x: blur(x, "a"), fg.spec((2050, 2050), np.float16)),
    (lambda a, b: a @ b, MATRIX, MATRIX),
    (lambda p, q: p @ q, MATRIX, MATRIX),
    (lambda a, b: a @ b, MATRIX, fg.spec((1024, 1024), fg.bfloat16, alignment=2)),
    (lambda a, b: fg.tanh(a @ b) * a, MATRIX, MATRIX),
]


def test_shared_plans_are_those_of_separate_searches():
    apart = [plans(*case) for case in CASES]
    with memo.sharing_plans():
        assert [plans(*case) for case in CASES] == apart


@pytest.mark.parametrize("first", [0, 4])
def test_other_names_take_no_new_search(first):
    with memo.sharing_plans():
        plans(*CASES[first])
        searches = len(memo._found.get())
        plans(*CASES[first + 1])
        assert len(memo._found.get()) == searches > 0
