"""What `explain()` says of the bytes that a graph has to move, and of why two kernels stay apart."""

import re

import pytest

import flydsl.graph as fg
from flydsl.lower import lower
from flydsl.schedule.report.explain import explain
from flydsl.targets import get_target

N = 4096
SQUARE, TABLE, ROWS = fg.spec((N, N), fg.bfloat16), fg.spec((100_000, N), fg.bfloat16), fg.spec((N,), fg.int32)


def explained(function, *specs, **options):
    return explain(lower(fg.jit(function, **options).trace(*specs), get_target("sm_90")).scheduled)


def normalised(x):
    return x / x.sum()


@pytest.mark.parametrize(
    ("function", "specs", "options", "least"),
    [
        (lambda table, i, w: table[i] @ w, (TABLE, ROWS, SQUARE), {}, 3 * 2 * N * N + 4 * N),
        (lambda table: normalised(table[:1000]), (TABLE,), {}, 2 * 2 * 1000 * N),
        (lambda table: normalised(table[1:1001] - table[:1000]), (TABLE,), {}, 2 * 2001 * N),
        (
            lambda table, i, a: table.at[i].set(a @ a @ a),
            (TABLE, ROWS, SQUARE),
            {"donate": "table"},
            2 * 2 * N * N + 4 * N,
        ),
    ],
    ids=["a gather", "a slice", "overlapping slices", "an update in place"],
)
def test_the_least_counts_only_the_parts_of_inputs_and_outputs_that_are_used(function, specs, options, least):
    heading = re.search(r"([\d,]+) B moved \(at least ([\d,]+) B\)", explained(function, *specs, **options))
    moved, printed = (int(number.replace(",", "")) for number in heading.groups())
    assert printed == least < moved


OBSTACLES = {
    "a dot of a dot": (lambda a: fg.relu(a @ a) @ a, "operand of dot1 comes from dot0, which has to be complete"),
    "a dot of a norm": (lambda a: fg.rms_norm(a) @ a, "operand of dot0 comes from reduce0, which has to be complete"),
    "a gather of a dot": (lambda a: (a @ a)[fg.arange(N) ^ 5], r"dot0 is read through a gather at test_explain.py:"),
    "a dot and its transpose": (lambda a: (y := a @ a) + y.T, "several elements of one dot"),
    "a shifted scan": (lambda a: (y := fg.cumulative_sum(a, 1))[:, 1:] * y[:, :-1], "scan0 is read through a slice"),
    "crossed scans": (
        lambda a: fg.cumulative_sum(fg.cumulative_sum(a, 0), 1),
        r"scan1 \(along axis 1 .*\) waits for all of scan0 \(along axis 0 ",
    ),
    "sums both ways": (lambda a: a / a.sum(0) / a.sum(1, keepdims=True), r"needs both reduce\d .* and reduce\d "),
}


@pytest.mark.parametrize("name", OBSTACLES)
def test_a_refusal_to_fuse_names_the_obstacle(name):
    function, obstacle = OBSTACLES[name]
    reasons = re.findall("not fused (.*)", explained(function, SQUARE))
    assert reasons and all(re.search(obstacle, reason) for reason in reasons), reasons
