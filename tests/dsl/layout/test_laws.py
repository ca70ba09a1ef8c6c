"""The defining property of each operation, at every point of seeded random layouts."""

import itertools
import math
import random

import numpy as np
import pytest

import flydsl.expr as fx
from flydsl import ArgumentError, KernelFault
from tests.support.one_kernel import run

L = fx.make_layout
seeds = pytest.mark.parametrize("seed", range(4))
TRIALS = 60


def flat(value):
    return [leaf for mode in value for leaf in flat(mode)] if isinstance(value, tuple) else [value]


def offsets(layout):
    """The layout's results in order, computed without the code under test."""
    result = np.zeros(1, int)
    for extent, stride in zip(flat(layout.shape.unpack()), flat(layout.stride.unpack()), strict=True):
        result = (np.arange(extent)[:, None] * stride + result).ravel()
    return result.tolist()


def nested(rng, extents, strides):
    if len(extents) > 2 and rng.random() < 0.5:
        at = rng.randrange(len(extents) - 1)
        extents, strides = ([*part[:at], part[at : at + 2], *part[at + 2 :]] for part in (extents, strides))
    return L(extents, strides)


def arbitrary(rng):
    extents = rng.choices([1, 2, 2, 3, 4, 6], k=rng.randint(1, 4))
    return nested(rng, extents, rng.choices([0, 1, 2, 3, 4, 6, 8, 12, 24], k=len(extents)))


def injective(rng, *, gaps, sizes=(1, 2, 3, 4), most=4):
    extents = rng.choices(sizes, k=rng.randint(1, most))
    strides, step = [0] * len(extents), 1
    for leaf in rng.sample(range(len(extents)), len(extents)):
        strides[leaf] = step = step * (rng.choice([1, 1, 2]) if gaps else 1)
        step *= extents[leaf]
    return nested(rng, extents, strides)


def trials(seed):
    return itertools.repeat(random.Random(seed), TRIALS)


@seeds
def test_coalesce_and_crd2idx_keep_the_function(seed):
    for rng in trials(seed):
        layout = arbitrary(rng)
        simple = fx.coalesce(layout)
        assert [layout(i) for i in range(fx.size(layout))] == offsets(layout) == offsets(simple)
        assert simple.depth <= 1 and fx.coalesce(simple) == simple
        assert fx.cosize(layout) == max(offsets(layout)) + 1


@seeds
def test_a_composition_is_right_or_refused(seed):
    answered = 0
    for rng in itertools.repeat(random.Random(seed), 10 * TRIALS):
        outer, inner = arbitrary(rng), arbitrary(rng)
        if fx.cosize(inner) > fx.size(outer):
            continue
        try:
            composed = fx.composition(outer, inner)
        except ArgumentError:
            continue
        answered += 1
        table = offsets(outer)
        assert offsets(composed) == [table[index] for index in offsets(inner)]
    assert answered > TRIALS


@seeds
def test_a_layout_and_its_complement_fill_the_codomain_once(seed):
    for rng in trials(seed):
        layout, size = injective(rng, gaps=True), rng.randint(1, 200)
        rest = offsets(fx.complement(layout, size))
        together = sorted(a + b for a in offsets(layout) for b in rest)
        assert together == list(range(len(together))) and len(together) >= size
        assert rest == sorted(rest)


@seeds
def test_inverses_undo_a_layout(seed):
    for rng in trials(seed):
        layout = injective(rng, gaps=True)
        table, left, right = offsets(layout), fx.left_inverse(layout), offsets(fx.right_inverse(layout))
        assert [left(offset) for offset in table] == list(range(len(table)))
        assert [table[index] for index in right] == list(range(len(right))) and len(right) not in table
        assert [fx.get_1d_coord(offset, layout) for offset in table] == list(range(len(table)))
        assert [layout(fx.idx2crd(offset, layout)) for offset in table] == table


@seeds
def test_divides_cut_an_array_into_its_tiles(seed):
    for rng in trials(seed):
        (m, n), (rows, columns) = rng.choices(range(1, 5), k=2), rng.choices(range(1, 4), k=2)
        layout = L((m * rows, n * columns), rng.choices(range(1, 40), k=2))
        array = np.reshape(offsets(layout), (m * rows, n * columns), order="F")
        i, j = rng.randrange(rows), rng.randrange(columns)
        tile, tensor = array[i * m : (i + 1) * m, j * n : (j + 1) * n].ravel("F").tolist(), fx.make_view(0, layout)
        assert list(fx.logical_divide(tensor, (m, n))[(None, i), (None, j)]) == tile
        assert list(fx.zipped_divide(tensor, (m, n))[None, (i, j)]) == tile
        assert list(fx.tiled_divide(tensor, (m, n))[None, i, j]) == tile
        assert list(fx.flat_divide(tensor, (m, n))[None, None, i, j]) == tile
        assert list(fx.local_tile(tensor, (m, n), (i, j))) == tile


@seeds
def test_a_product_repeats_a_layout_without_overlap(seed):
    for rng in trials(seed):
        block, repeats = (
            injective(rng, gaps=True, sizes=(1, 2, 4), most=3),
            injective(rng, gaps=True, sizes=(2, 4), most=2),
        )
        table = offsets(fx.logical_product(block, repeats))
        assert len(set(table)) == fx.size(block) * fx.size(repeats)
        assert table[: fx.size(block)] == offsets(block)
        for product in (fx.zipped_product, fx.tiled_product, fx.flat_product, fx.blocked_product, fx.raked_product):
            assert sorted(offsets(product(block, repeats))) == sorted(table)


@seeds
def test_the_threads_of_a_tiled_copy_cover_each_element_once(seed):
    atom = fx.make_copy_atom(fx.UniversalCopy32b(), fx.Int32)
    for rng in itertools.repeat(random.Random(seed), 10):
        threads, values = (fx.make_ordered_layout(rng.choices([1, 2, 3], k=2), rng.sample([0, 1], 2)) for _ in "tv")
        tiled = fx.make_tiled_copy_tv(atom, threads, values)
        shape = [2 * extent for extent in tiled.tile_mn.unpack()]
        coords = fx.make_view((0, 0), fx.make_identity_layout(shape))
        owned = {tuple(c): t for t in range(fx.size(threads)) for c in tiled.get_slice(t).partition_S(coords)}
        assert len(owned) == math.prod(shape)
        for coord, thread in owned.items():
            assert threads(fx.int_tuple_mod(fx.int_tuple_div(coord, values.shape), threads.shape)) == thread


@seeds
def test_a_swizzle_permutes_each_period_and_survives_slicing(seed):
    for rng in itertools.repeat(random.Random(seed), 15):
        mask, base, shift, start = rng.randint(0, 2), rng.randint(0, 2), rng.randint(1, 3), rng.randrange(64)
        swizzle, outer = fx.SwizzleType.get(mask, base, shift), L((8, 32), (32, 1))
        assert sorted(map(swizzle, range(swizzle.period))) == list(range(swizzle.period))
        row, composed = rng.randrange(8), fx.make_composed_layout(swizzle, start, outer)
        plain = start + 32 * row + np.arange(32)
        wanted = plain ^ ((plain >> shift) & ((1 << mask) - 1) << base)
        assert [fx.logical_divide(composed(row, None), 4)(i) for i in range(32)] == wanted.tolist()


def derived_layouts(m, n, pitch):
    layout = L((m, n), (pitch, 1))
    return [
        fx.flat_divide(layout, (2, 4)),
        fx.logical_divide(layout, L(2, 2)),
        fx.zipped_divide(layout, (m, 2)),
        fx.coalesce(fx.make_ordered_layout((m, n), (1, 0))),
        fx.recast_layout(layout, fx.Float16, fx.Float32),
        fx.tile_to_shape(L((2, 2)), (m, n), (1, 0)),
    ]


def test_run_time_leaves_give_the_static_answers(target):
    sizes, out = np.array([4, 6, 10], np.int32), np.full((6, 34), -7, np.int32)

    def body(sizes, out):
        for row, layout in enumerate(derived_layouts(*sizes)):
            out[row, fx.thread_idx.x] = layout(fx.thread_idx.x)
            if fx.thread_idx.x == 0:
                out[row, 32], out[row, 33] = fx.size(layout), fx.cosize(layout)

    run(body, sizes, out, block=32)
    for row, layout in zip(out.tolist(), derived_layouts(4, 6, 10), strict=True):
        table = offsets(layout)
        assert (row[: len(table)], row[32:]) == (table, [len(table), max(table) + 1])


def test_the_simulator_checks_a_run_time_composition(monkeypatch):
    def body(sizes):
        sizes[0] = fx.composition(L((sizes[0], 6), (6, 1)), L(4, 3))(1)

    monkeypatch.setenv("FLYDSL_DEVICE", "simulator")
    with pytest.raises(KernelFault, match="is not a layout"):
        run(body, np.array([4], np.int32))
