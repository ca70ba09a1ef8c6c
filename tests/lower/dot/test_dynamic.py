"""Dots whose batch, M, N or K is known only at run time. One program takes each list of sizes."""

import itertools

import numpy as np
import pytest

import flydsl.graph as fg
from benchmarks.amd_code import main_loop
from flydsl.lower import lower
from flydsl.schedule import BlockTile, MmaTile
from flydsl.schedule.plans.candidates import Candidate, Space
from flydsl.schedule.plans.dot import repack
from flydsl.targets import TARGETS
from tests.support.dots import operands, wide
from tests.support.dynamic import check_sizes, programs_of
from tests.support.graphs import BF16, normal, pinned, plans

hopper = pytest.mark.parametrize("target", ["sm_90"], indirect=True)
cdna = pytest.mark.parametrize("target", ["gfx942"], indirect=True)

TILES = {"bm": 32, "bn": 32, "bk": 32, "warps_m": 2, "warps_n": 1, "producer_warps": 0, "splits": 1}
WGMMA = {"bm": 64, "bn": 32, "warps_m": 4, "turns": 1, "cluster": 1, "splits": 1, "blocks": 2, "producer_warps": 4}
FEW_ROWS = {"bm": 16, "bn": 16, "bk": 64, "warps_n": 1, "warps_k": 2, "stages": 2, "splits": 1}
THREADS = {"bm": 16, "bn": 16, "bk": 8, "tm": 2, "tn": 2, "splits": 1}
AXES = {"b": (-3, -3), "m": (-2, None), "n": (None, -1), "k": (-1, -2)}


def product(a, b):
    return fg.matmul(a, b, out_dtype=fg.float32).named("out")


def check(function, dynamic, arguments, sizes, expected, record=None, programs=1, **options):
    schedule = record if record is None or callable(record) else pinned(record)
    made = check_sizes(
        function, dynamic, lambda _, size: arguments(size), sizes, expected, programs, schedule=schedule, **options
    )
    assert not any(program.signature.guards for program in made)
    return made[-1]


def check_products(letters, sizes, record, order="nt", *, multiple=1, function=product, expected=np.matmul, **fixed):
    """`letters` names the dynamic extents, and each of `sizes` has a number for each."""
    sizes = [dict(zip(letters, np.atleast_1d(size).tolist(), strict=True)) for size in sizes]
    dynamic, dtype = {"a": {}, "b": {}}, fixed.pop("dtype", np.float16)
    for letter in letters:
        dim = fg.Dim(max=max(size[letter] for size in sizes), multiple_of=multiple)
        for name, axis in zip("ab", AXES[letter], strict=True):
            dynamic[name] |= {axis: dim} if axis else {}

    def arguments(size):
        b, m, n, k = ({"b": 2, "m": 40, "n": 40, "k": 72} | fixed | size).values()
        return operands(m, n, k, dtype, order, (b,))

    # The longest comes first, since a length of 1 does not show which axis is contiguous.
    sizes.sort(key=lambda size: -min(size.values()))
    return check(function, dynamic, arguments, sizes, lambda a, b: expected(*wide(a, b)), record, tolerance=2e-5)


@pytest.mark.emulated
@pytest.mark.parametrize(
    ("letters", "sizes", "order", "multiple", "fields"),
    [
        ("bm", [(1, 1), (3, 32), (1, 65), (2, 128), (1, 150)], "nt", 1, {"group": 2}),
        ("k", [1, 31, 32, 33, 64, 100, 224], "tn", 1, {"splits": 3, "stages": 3}),
        ("k", [32, 64, 160], "nt", 32, {"splits": 3, "blocks": 5}),
        ("mnk", [(8, 8, 8), (32, 64, 32), (72, 40, 104)], "tt", 8, {}),
        ("nk", [(1, 1), (32, 64), (35, 7), (67, 99)], "nn", 1, {"stages": 1}),
    ],
    ids=["batch_and_m", "ragged_k", "whole_steps", "aligned", "unaligned"],
)
def test_matrix_units(target, letters, sizes, order, multiple, fields):
    check_products(letters, sizes, MmaTile(**TILES | fields), order, multiple=multiple, b=1)


@pytest.mark.parametrize("target", ["sm_90"], indirect=True)
def test_compensated_product(target):
    sizes = [(1, 1, 1, 1), (1, 64, 32, 32), (2, 67, 35, 101)]
    check_products("bmnk", sizes, MmaTile(bm=64, bn=32, splits=3, blocks=2), "nn", dtype=np.float32)


@pytest.mark.emulated
def test_vector_units(target):
    sizes = [(1, 1, 1, 1), (2, 16, 32, 8), (1, 17, 5, 7), (3, 50, 33, 41)]
    check_products("bmnk", sizes, BlockTile(**THREADS | {"splits": 2, "group": 2}), "tn", dtype=np.float32)


@pytest.mark.emulated
@pytest.mark.parametrize(("order", "multiple"), [("nt", 8), ("nn", 1)])
def test_few_rows(target, order, multiple):
    sizes = [(multiple, multiple, multiple), (16, 32, 256), (8, 56, 264), (24, 40, 600)]
    check_products("mnk", sizes, MmaTile(**FEW_ROWS | {"splits": 2}), order, multiple=multiple, b=1)


@hopper
@pytest.mark.parametrize(
    ("letters", "sizes", "order", "multiple", "fields"),
    [
        ("bm", [(1, 1), (2, 64), (1, 130), (1, 300)], "nt", 1, {"cluster": 2, "blocks": 4, "group": 4}),
        ("m", [1, 64, 200], "nn", 1, {"turns": 2, "blocks": 3, "splits": 2}),
        ("k", [1, 64, 65, 450], "tn", 1, {"splits": 3, "stages": 2}),
        ("nk", [(8, 8), (64, 64), (104, 136)], "nt", 8, {"resident": 2, "sweep": 2, "bm": 128, "warps_m": 8}),
    ],
    ids=["clusters", "turns", "splits", "resident"],
)
def test_wgmma(target, letters, sizes, order, multiple, fields):
    program = check_products(letters, sizes, MmaTile(**WGMMA | fields), order, multiple=multiple)
    assert "wgmma.mma_async" in program.kernels[0].assembly


@pytest.mark.parametrize(
    ("target", "record"),
    [
        ("gfx1100", BlockTile(**THREADS)),
        ("gfx950", MmaTile(**TILES)),
        ("sm_80", MmaTile(**FEW_ROWS)),
        ("sm_90", MmaTile(**WGMMA | {"sweep": 2})),
    ],
    indirect=["target"],
    ids=["threads", "tiles", "few_rows", "wgmma"],
)
def test_reductions_in_the_epilogue(target, record):
    def function(a, b):
        shifted = product(a, b) - 50  # so that padding would win the maximum
        return fg.max(shifted, axis=-1), fg.sum(shifted, axis=(0, 1))

    def expected(a, b):
        return (a @ b - 50).max(-1), (a @ b - 50).sum((0, 1))

    sizes = [(1, 1), (32, 64), (70, 67)]
    program = check_products("mn", sizes, record, function=function, expected=expected, k=16)
    assert plans(program).count(type(record).__name__) == 1 and len(program.kernels) == 3


@hopper
def test_a_gated_layer_over_batch_and_tokens(target):
    def layer(x, gate, up, residual):
        gates, ups = (fg.matmul(x, weight.T, out_dtype=fg.float32) for weight in (gate, up))
        return fg.tanh(gates / 4) * ups + residual

    def expected(*arrays):
        x, gate, up, residual = wide(*arrays)
        return np.tanh(x @ gate.T / 4) * (x @ up.T) + residual

    def arguments(size):
        return normal(*size, 32, dtype=BF16), *(normal(24, 32, dtype=BF16, seed=k) for k in (1, 2)), normal(*size, 24)

    axes = {0: fg.Dim(max=4), 1: fg.Dim(max=64)}
    program = check(layer, {"x": axes, "residual": axes}, arguments, [(3, 23), (1, 1), (2, 64)], expected)
    assert plans(program) == ["MmaTile"]


@cdna
def test_a_prologue_is_masked_along_k(target):
    def function(a, b):
        return product(fg.cos(a), b)

    def expected(a, b):
        return np.cos(a) @ b

    record = BlockTile(**THREADS)
    program = check_products("k", [3, 8, 21], record, function=function, expected=expected, dtype=np.float32, n=8)
    assert plans(program) == ["BlockTile"]


@hopper
@pytest.mark.parametrize(
    ("letters", "sizes", "fixed"),
    [("mk", [(1, 1), (5, 64), (33, 130)], {"n": 1}), ("b", [1, 70], {"m": 3, "n": 3, "k": 3})],
    ids=["vector", "tiny"],
)
def test_thin_dots(target, letters, sizes, fixed):
    program = check_products(letters, sizes, None, dtype=np.float32, **fixed)
    assert not {"BlockTile", "MmaTile"} & set(plans(program))


@cdna
def test_convolution(target):
    weight = normal(16, 4, 3, 3, seed=1)

    def expected(x, weight):
        windows = np.lib.stride_tricks.sliding_window_view(np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)]), (3, 3), (2, 3))
        return np.einsum("bchwij,ocij->bohw", *wide(windows[:, :, :, ::2], weight))

    def function(x, weight):
        return fg.conv(x, weight, stride=(1, 2), padding=1)

    dynamic, sizes = {"x": {0: fg.Dim(max=3), 3: fg.Dim(max=20)}}, [(2, 7), (1, 1), (3, 20)]
    check(function, dynamic, lambda size: (normal(size[0], 4, 5, size[1]), weight), sizes, expected)


@hopper
def test_unaligned_operands_are_copied(target, monkeypatch):
    monkeypatch.setattr(repack, "MIN_WORK", 0)
    program = check_products("k", [1, 8, 64, 131], MmaTile(**WGMMA), "nt")
    assert plans(program) == ["AligningCopy", "AligningCopy", "MmaTile"]


@cdna
def test_directives(target):
    def schedule(s):
        out = s["out"]
        _, m, n = out.axes
        out.tile({m: 32, n: 32})
        steps, _ = out.split(out.reduce_axes[0], 16)
        out.tensorize(warps=(1, 2)).pipeline(steps, stages=2).persistent(3)

    plan = check_products("mk", [(1, 1), (70, 50)], schedule, "tn").kernels[0].plan
    assert (*plan.tile, plan.warps_n, plan.stages, plan.blocks) == (32, 32, 16, 2, 2, 3)


def layer(tokens, dynamic=True):
    """A linear layer's product and its weight's gradient, each as a function and its specs."""
    x, weight = fg.spec((tokens, 4096), fg.bfloat16), fg.spec((4096, 4096), fg.bfloat16)
    return [
        (fg.jit(lambda a, b: a @ b.T, dynamic={"a": 0} if dynamic else None), (x, weight)),
        (fg.jit(lambda a, b: a.T @ b, dynamic={"a": 0, "b": 0} if dynamic else None), (x, x)),
    ]


@pytest.mark.parametrize(("tokens", "engine"), [(5, "few_rows"), (3001, "wgmma")])
def test_the_fast_engines_take_a_range(tokens, engine):
    graphs = [function.trace(*specs) for function, specs in layer(tokens)]
    forward, backward = (lower(graph, TARGETS["sm_90"]).scheduled for graph in graphs)
    assert [kernel.engine for kernel in (*forward.kernels, *backward.kernels)] == [engine, "wgmma"]
    assert not forward.domain.guards and not backward.domain.guards


def test_tuning_candidates_keep_the_range():
    function, specs = layer(200)[1]
    scheduled = lower(function.trace(*specs), TARGETS["sm_90"]).scheduled
    (group,) = scheduled.fused
    space = Space(group.region, TARGETS["sm_90"], group.pins, group.main.plan)
    assert len(list(itertools.islice(space.neighbours(Candidate(group.kernels)), 8))) == 8
    assert not scheduled.domain.guards


def test_the_main_loop_on_amd_has_no_masks():
    (fixed,), (ranged,) = (
        function.compile(*specs, target="gfx950").kernels for function, specs in (layer(4096, False)[1], layer(3001)[1])
    )
    assert main_loop(ranged.assembly).others_per_tile <= main_loop(fixed.assembly).others_per_tile + 1
    assert ranged.resources.spills == 0


@pytest.mark.gpu
@hopper
@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (lambda x, weight, bias: x @ weight.T + bias, [(None, 4096), (6144, 4096), (6144,)]),
        (lambda x, grad: grad.T @ x, [(None, 4096), (None, 1024)]),
        (lambda x, weight: x @ weight.T, [(2048, None), (1024, None)]),
        (lambda x, weight: x @ weight.T, [(2048, 1024), (None, 1024)]),
        (lambda a, b: a @ b, [(None, 64, 128), (None, 128, 96)]),
        (lambda x, weight: (x @ weight.T).sum(0), [(None, 512), (4096, 512)]),
    ],
    ids=["tokens", "weight_gradient", "depth", "columns", "batch", "column_sums"],
)
def test_large_products(target, device, function, shapes):
    import torch

    dynamic = {f"xs[{k}]": shape.index(None) for k, shape in enumerate(shapes) if None in shape}
    jitted, generator = fg.jit(lambda *xs: function(*xs), dynamic=dynamic), torch.Generator().manual_seed(0)
    for length in (1, 2, 16, 17, 64, 65, 255, 257, 1000, 1024, 1025, 2048, 2049, 3001, 3008, 4096):
        sized = ([n or length for n in shape] for shape in shapes)
        arrays = [torch.randn(shape, generator=generator).bfloat16().cuda() for shape in sized]
        expected = function(*(array.double() for array in arrays))
        scale = expected.abs().mean().item()
        torch.testing.assert_close(jitted(*arrays).double(), expected, rtol=2**-7, atol=2**-6 * scale)
    assert len(programs_of(jitted)) <= 8
