"""Sorts, top-k and what is made of them, as kernels against PyTorch's stable sort."""

import runpy

import numpy as np
import pytest
import torch

import flydsl
import flydsl.graph as fg
from flydsl.dtypes import BY_NAME
from tests.support.graphs import BF16, assert_close, normal, plans, run, softmax

equal = np.testing.assert_array_equal


def awkward(shape, dtype):
    """With many ties, both zeros, infinities and NaNs of either sign, or an integer type's ends."""
    rng, kind = np.random.default_rng(shape[-1]), BY_NAME[dtype]
    x = (rng.standard_normal(shape) * 30).round()
    if kind.is_float:
        x, special = x / 4, [0.0, -0.0, np.inf, -np.inf, np.nan, -np.nan]
    else:
        x, special = x.astype(np.int64), [0] if dtype == "bool" else [np.iinfo(dtype).min, np.iinfo(dtype).max]
    x = x.astype(kind.numpy)
    x.flat[rng.integers(0, x.size, 12)] = np.resize(np.array(special, kind.numpy), 12)
    return x


def first(x, k, axis, descending):
    wide = x.astype(np.float64) if BY_NAME[x.dtype.name].is_float else x
    indices = torch.from_numpy(wide).sort(dim=axis, descending=descending, stable=True).indices.narrow(axis, 0, k)
    return np.take_along_axis(x, indices.numpy(), axis), indices.numpy()


def check(found, expected):
    equal(found[1], expected[1], strict=True)
    assert found[0].tobytes() == expected[0].tobytes()


@pytest.mark.emulated
@pytest.mark.parametrize(
    ("shape", "dtype", "k", "largest"),
    [
        ((37, 72), "float32", 6, True),  # in registers
        ((9, 301), "bfloat16", 2, False),
        ((11, 70), "float64", 70, True),  # several rows in a block
        ((1, 1100), "float32", 1100, False),  # a row in several warps
        ((2, 2051), "float16", 20, False),  # the best groups first
    ],
)
def test_top_k(shape, dtype, k, largest, target):
    x = awkward(shape, dtype)
    check(run(lambda x: fg.top_k(x, k, largest=largest), x, target=target)[1], first(x, k, -1, largest))


@pytest.mark.parametrize("dtype", ["bool", "int8", "int16", "uint32", "int64", "float8_e4m3fn"])
def test_every_kind_of_element_sorts_along_a_middle_axis(dtype, target):
    x, descending = awkward((2, 19, 3), dtype), len(dtype) % 2 == 0
    _, found = run(lambda x: fg.sort(x, 1, descending=descending, return_indices=True), x, target=target)
    expected = first(x, 19, 1, descending)
    equal(found[1], expected[1])
    equal(found[0].astype(np.float64), expected[0].astype(np.float64))


@pytest.mark.emulated
def test_a_long_row_is_merged_across_blocks(target, monkeypatch):
    monkeypatch.setattr("flydsl.lower.sort.geometry.MAX_LANES", 128)
    monkeypatch.setattr("flydsl.lower.sort.geometry.MAX_LANES_OF_LONG_ROWS", 128)
    x = awkward((1, 2700), "int64")  # three parts, of which one has no partner
    check(run(lambda x: fg.sort(x, return_indices=True), x, target=target)[1], first(x, 2700, -1, False))


@pytest.mark.emulated
@pytest.mark.parametrize(
    ("dtype", "k", "results"), [("bfloat16", 1100, [0, 1]), ("int8", 500, [1]), ("float16", 1100, [0])]
)
def test_long_rows_sort_by_radix(dtype, k, results, target, monkeypatch):
    monkeypatch.setattr("flydsl.lower.sort.geometry._is_radix_faster", lambda *_: True)
    monkeypatch.setattr("flydsl.lower.sort.methods.longest_sorted", lambda *_: 0)
    monkeypatch.setattr("flydsl.lower.sort.methods.Request._selects", lambda *_: False)
    monkeypatch.setattr("flydsl.lower.sort.geometry.RADIX_ITEMS", 3)
    x, descending = awkward((2, 1100), dtype), len(results) == 1
    program, found = run(lambda x: tuple(fg.top_k(x, k, largest=descending)[r] for r in results), x, target=target)
    assert [each.tobytes() for each in found] == [first(x, k, -1, descending)[r].tobytes() for r in results]
    assert len(program.kernels) == 3 * x.itemsize


def test_a_radix_tile_of_the_widest_elements_fits_the_least_shared_memory():
    assert "Scan" in plans(fg.jit(fg.argsort).compile(fg.spec((1 << 23,), fg.int64), target="gfx1100"))


@pytest.mark.parametrize("fill", [np.nan, -np.inf])
def test_groups_keep_the_lowest_indices_among_equals(fill):
    x = np.full((2, 2100), fill, np.float32)
    x[0, [5, 2099]], x[1, 700:710] = [1, -1], [np.nan, np.inf, -np.inf, -0.0, 0.0] * 2
    _, found = run(lambda x: (*fg.top_k(x, 7), *fg.top_k(x, 7, largest=False)), x, target="sm_90")
    check(found[:2], first(x, 7, -1, True))
    check(found[2:], first(x, 7, -1, False))


def test_kthvalue_and_median():
    x = awkward((20, 10), "float32")
    _, found = run(lambda x: (*fg.kthvalue(x, 3, 0), *fg.median(x, return_indices=True)), x, target="gfx942")
    check(found[:2], [each[2] for each in first(x, 3, 0, False)])
    check(found[2:], [each.numpy() for each in torch.from_numpy(x).median(-1)])


def test_the_gradient_goes_to_the_chosen_elements():
    x = np.random.default_rng(0).standard_normal((4, 9), np.float32)
    _, found = run(fg.grad(lambda x: fg.sum(fg.top_k(x, 3)[0] * x[:, :3]) + fg.sum(fg.median(x, 0))), x, target="sm_90")
    t = torch.tensor(x, requires_grad=True)
    ((t.topk(3).values * t[:, :3]).sum() + t.median(0).values.sum()).backward()
    np.testing.assert_allclose(found, t.grad, atol=1e-6)


def test_one_program_takes_any_number_of_rows(target):
    function = fg.jit(lambda x: fg.argsort(x), dynamic={"x": {0: fg.Dim(max=100)}})
    program = function.compile(fg.spec((7, 40), fg.float32), target=target)
    for rows in (1, 35):
        x = awkward((rows, 40), "float32")
        equal(program(x), first(x, 40, -1, False)[1])


def test_equal_sorts_run_once_and_an_unread_result_is_not_written():
    x = awkward((3, 20), "float32")
    assert plans(fg.jit(lambda x: (fg.sort(x), fg.argsort(x))).compile(x, target="sm_90")) == ["RowPipeline"]
    assert "out1" not in fg.jit(fg.sort).compile(x, target="sm_90").kernels[0].source


def test_an_ejected_sort_runs(tmp_path):
    x, path = awkward((3, 20), "float32"), tmp_path / "ejected.py"
    path.write_text(fg.jit(fg.argsort).compile(x, target="gfx942").source())
    equal(runpy.run_path(str(path))["run"](x), first(x, 20, -1, False)[1])


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: fg.top_k(x, 5), "k: expected 0 to 4"),
        (lambda x: fg.kthvalue(x, 0), "k: expected 1 to 4"),
        (lambda x: fg.top_k(x, 1.5), "k: expected an integer"),
        (lambda x: fg.median(x[:0]), "no median"),
        (lambda x: fg.sort(x, 1), "out of range"),
        (lambda x: fg.bincount(x, length=3), "takes integers"),
    ],
)
def test_a_mistake_is_reported_at_its_line(function, message):
    with pytest.raises(flydsl.errors.FlyError, match=rf"test_sorting.py:\d+: .*{message}"):
        fg.jit(function).trace(np.zeros(4, np.float32))


@pytest.mark.emulated
@pytest.mark.parametrize(("dtype", "length", "k"), [("float32", 2300, 300), ("int16", 700, 300)])
def test_a_long_row_is_selected_from_by_radix(dtype, length, k, target, monkeypatch):
    monkeypatch.setattr("flydsl.lower.sort.methods.longest_sorted", lambda *_: length - 1)
    monkeypatch.setattr("flydsl.lower.sort.methods.MIN_GROUP", length)
    monkeypatch.setattr("flydsl.lower.sort.calls.SELECTING_THREADS", 256)
    x = awkward((2, length), dtype)
    program, found = run(lambda x: (*fg.top_k(x, k), *fg.kthvalue(x, k)), x, target=target)
    assert sum("select_in_rows" in kernel.source for kernel in program.kernels) == 2
    check(found[:2], first(x, k, -1, True))
    check(found[2:], [each[:, -1] for each in first(x, k, -1, False)])


def test_a_router_is_one_kernel(target):
    def route(logits):
        weights, experts = fg.top_k(fg.softmax(logits), 6)
        return weights / fg.sum(weights, -1, keepdims=True), experts

    x = normal(37, 72)
    program, (weights, experts) = run(route, x, target=target)
    best, expected = first(x, 6, -1, True)
    assert plans(program) == ["RowPipeline"]
    equal(experts, expected)
    assert_close(weights, softmax(best))


def test_a_sort_shares_a_kernel_with_the_scan_and_the_reductions_around_it(target):
    def mass_before(logits):
        ordered = fg.sort(logits - fg.max(logits, -1, keepdims=True), descending=True)
        return fg.cumulative_sum(fg.softmax(ordered), axis=-1), fg.median(logits)

    x = normal(5, 200)
    program, (mass, middle) = run(mass_before, x, target=target)
    assert plans(program) == ["RowPipeline"]
    assert_close(mass, softmax(-np.sort(-x)).cumsum(-1))
    equal(middle, np.sort(x)[:, 99])


@pytest.mark.emulated
def test_a_top_k_is_the_epilogue_of_a_dot(target):
    queries, points = (normal(rows, 32).round().astype(BF16) for rows in (40, 300))
    function = lambda q, p: fg.top_k(fg.matmul(q, p.T, out_dtype=fg.float32), 3)  # noqa: E731
    program, found = run(function, queries, points, target=target, schedule=lambda s: s.find("dot", 0).compute_inline())
    assert plans(program) == ["MmaTile", "ReductionTree"]
    expected = first(queries.astype(np.float32) @ points.astype(np.float32).T, 3, -1, True)
    equal(found, expected)


@pytest.mark.parametrize("largest", [True, False])
def test_values_alone_keep_their_order(largest, target):
    x = awkward((3, 12), "float16")
    equal(run(lambda x: fg.top_k(x, 11, largest=largest)[0], x, target=target)[1], first(x, 11, -1, largest)[0])


def test_one_program_takes_any_length_and_any_k():
    def function(x):
        return *fg.sort(x, return_indices=True), *fg.top_k(x, 2), *fg.top_k(x, x.shape[1] // 2), fg.median(x)

    program = fg.jit(function, dynamic={"x": {1: fg.Dim(min=4, max=70)}}).compile(normal(3, 9), target="sm_90")
    for length in (4, 13, 70):
        found = program(x := awkward((3, length), "float32"))
        for at, k, descending in ((0, length, False), (2, 2, True), (4, length // 2, True)):
            check(found[at : at + 2], first(x, k, -1, descending))
        equal(found[6], torch.from_numpy(x).median(-1).values)


def test_a_short_dynamic_row_is_sorted_by_all_the_warps_of_the_longest():
    program = fg.jit(fg.argsort, dynamic={"x": {1: fg.Dim(min=2, max=1024)}}).compile(normal(1, 9), target="sm_90")
    equal(program(normal(1, 300)), np.argsort(normal(1, 300)))


def test_a_dynamic_row_may_be_too_long_for_a_block(monkeypatch):
    monkeypatch.setattr("flydsl.lower.sort.methods.longest_sorted", lambda *_: 16)
    function = fg.jit(lambda x: (*fg.sort(x, return_indices=True), *fg.kthvalue(x, x.shape[1] - 1)), dynamic={"x": [1]})
    program = function.compile(normal(2, 30), target="gfx942")
    for length in (25, 60):
        found, expected = program(x := awkward((2, length), "float32")), first(x, length, -1, False)
        check(found[:2], expected)
        check(found[2:], [each[:, -2] for each in expected])
