"""gfx1250's tensor copies, which only the simulator can run."""

import re

import numpy as np
import pytest

import flydsl.compiler as flyc
import flydsl.expr as fx
from flydsl.backend.amd import device
from flydsl.errors import ArgumentError, KernelFault, TargetError
from tests.support.one_kernel import compiled, random, run, traced

pytestmark = pytest.mark.parametrize("target", ["gfx1250"])


def shared(dtype, shape, strides=None):
    layout = (
        fx.make_layout(shape, strides) if strides else fx.make_ordered_layout(shape, tuple(range(len(shape)))[::-1])
    )
    return fx.SharedAllocator().allocate(fx.Array[dtype, fx.cosize(layout).unpack(), 16]).peek().view(layout)


def corner(tensor, shape):
    return fx.composition(tensor, shape)


def test_ragged_padded_tiles(target):
    def body(source, out):
        start = fx.block_idx.x * 8
        tile = fx.make_view(source.iter + start * source.stride[0], fx.make_layout((8, 16), source.stride))
        staged = shared(fx.Float16, (8, 16), (20, 1))
        rows, columns = source.shape.unpack()
        atom = fx.rocdl.make_tdm_atom(tile, [rows - start, columns], num_warps=4, pad_interval=16, pad_amount=4)
        fx.copy(atom, tile, staged)
        fx.rocdl.tensor_wait(0)
        fx.gpu.barrier()
        row, column = fx.thread_idx.x // 16, fx.thread_idx.x % 16
        out[start + row, column] = staged[row, column]

    source = random((11, 13), "float16")
    run(body, source, out := np.full((16, 16), np.nan, np.float16), block=128, grid=2, static=False)
    np.testing.assert_array_equal(out, np.pad(source, ((0, 5), (0, 3))))


def round_trip(tile, waves=1):
    def body(source, out):
        staged = shared(source.dtype, tile)
        load = fx.make_copy_atom(fx.rocdl.TDM(len(tile), waves), source.dtype)
        for _ in range(2):
            load = fx.rocdl.advance_tdm_atom(load, source.dtype.width // 8)
        fx.copy(load, corner(source, tile), staged)
        fx.rocdl.tensor_wait()
        limits = [None] * (len(tile) - 1) + [tile[-1] - 1]
        store = fx.rocdl.make_tdm_atom(out, limits, out.stride.unpack() if len(tile) > 1 else None, num_warps=waves)
        fx.copy(store, staged, corner(out, tile))
        fx.rocdl.tensor_wait()
        fx.copy(store.set_value("extent_" + str(len(tile) - 1), None), staged, corner(out, tile), pred=False)

    return body


@pytest.mark.parametrize(
    "tile, dtype, waves", [((70,), "int8", 2), ((4, 3, 5), "float32", 2), ((2, 3, 2, 3, 4), "float64", 1)]
)
def test_load_advance_and_store(target, tile, dtype, waves):
    source = random(tuple(extent + 2 for extent in tile), dtype)
    out, expected = np.full((2, *source.shape), -7, source.dtype)
    run(round_trip(tile, waves), source, out, block=32 * waves)
    rows = tuple(map(slice, tile[:-1]))
    expected[(*rows, slice(tile[-1] - 1))] = source[(*rows, slice(2, tile[-1] + 1))]
    np.testing.assert_array_equal(out, expected)


@pytest.mark.parametrize("tile", [(4, 8), (2, 4, 8)])
def test_machine_code(target, tile):
    code = compiled(round_trip(tile, 2), target, "float32", "float32", shape=(16,) * len(tile)).assembly
    assert re.findall(r"\b(?:s_wait_)?tensor\w+", code)[:4] == [
        "tensor_load_to_lds",
        "s_wait_tensorcnt",
        "tensor_store_from_lds",
        "s_wait_tensorcnt",
    ]


@pytest.mark.parametrize("pending", [0, 1, 2])
def test_only_finished_copies_may_be_read(target, pending):
    def body(source, out):
        stages = shared(fx.Float32, (2, 32))
        atom = fx.rocdl.make_tdm_atom(source[0, None])
        for stage in fx.range_constexpr(2):
            fx.copy(atom, source[stage, None], stages[stage, None])
        fx.rocdl.tensor_wait(pending)
        out[fx.thread_idx.x] = stages[0, 31 - fx.thread_idx.x]

    source, out = random((2, 32), "float32"), np.full(32, np.nan, np.float32)
    if pending == 2:
        with pytest.raises(KernelFault, match="asynchronous"):
            run(body, source, out, block=32)
    else:
        run(body, source, out, block=32)
        np.testing.assert_array_equal(out, source[0, ::-1])


def test_a_wave_has_one_descriptor(target):
    def body(source):
        row = source[fx.thread_idx.x % 2, None]
        fx.copy(fx.rocdl.make_tdm_atom(row), row, shared(fx.Float32, (32,)))

    with pytest.raises(KernelFault, match="same addresses"):
        run(body, random((2, 32), "float32"), block=32)


def test_refusals(target):
    def attempt(strides=None, arch=target, backwards=False, transposed=False, **options):
        def body(a):
            tile = fx.select(a, [1, 0]) if transposed else a
            sides = [tile, shared(fx.Float32, (8, 8), strides)]
            fx.copy(fx.rocdl.make_tdm_atom(a, **options), *sides[:: -1 if backwards else 1])

        traced(body, arch, "float32", shape=(8, 8))

    with pytest.raises(TargetError, match="gfx950 has no TDM atom; it needs gfx1250"):
        attempt(arch="gfx950")
    for message, options in {
        "row-major shared tile": {"strides": (9, 1)},
        "must have stride 1": {"transposed": True},
        "num_warps: 3": {"num_warps": 3},
        "a power of two": {"pad_interval": 6, "pad_amount": 1},
        "pads only loads": {"pad_interval": 8, "pad_amount": 1, "backwards": True},
        "tensor_extents: it has 1": {"tensor_extents": [4]},
    }.items():
        with pytest.raises(ArgumentError, match=message):
            attempt(**options)


def shared_load(mask):
    @flyc.kernel
    def kernel(source: fx.Tensor, out: fx.Tensor):
        staged, tile = shared(fx.Int32, (2, 32)), source.iter.view(fx.make_layout((2, 32), (32, 1)))
        atom = fx.rocdl.make_tdm_atom(tile, num_warps=2, early_timeout=True).set_value("workgroup_mask", mask)
        fx.copy(atom, tile, staged)
        fx.rocdl.tensor_wait(0)
        row, column, block = fx.thread_idx.x // 32, fx.thread_idx.x % 32, fx.block_idx.x
        out[0, block, row, column] = fx.cluster_rank()
        fx.cluster_arrive()
        fx.cluster_wait()
        out[1, block, row, column] = staged[1 - row, column] + 1000 * out[0, block ^ 1, 1 - row, column]

    return flyc.jit(lambda source, out: kernel(source, out).launch(grid=4, block=64, cluster=(2, 1, 1)))


def test_a_cluster_shares_a_load_and_a_barrier(target):
    source, out = random((2, 32), "int32"), np.full((2, 4, 2, 32), -7, np.int32)
    code = flyc.compile(shared_load(0b11), source, out).kernels[0].assembly
    np.testing.assert_array_equal(out[1], [source[::-1] + 1000 * (1 - block % 2) for block in range(4)])
    assert "s_barrier_signal -3" in code and ".cluster_dims" in code
    with pytest.raises(KernelFault, match="workgroup_mask of a tensor copy leaves out"):
        shared_load(0b01)(source, out)


def test_a_cluster_launch_fills_in_hips_own_structures(target, monkeypatch):
    hip = pytest.importorskip("hip.hip")
    seen = []

    def launch(address, *rest):
        config = hip.HIP_LAUNCH_CONFIG.fromObj(address)
        attribute = hip.hipLaunchAttribute.fromObj(config.attrs)
        extents = hip.hipLaunchAttributeValue.fromObj(int(attribute) + attribute.c_sizeof() - 64).clusterDim
        seen.extend([config.gridDimY, config.blockDimZ, config.sharedMemBytes, int(config.hStream), config.numAttrs])
        seen.extend([attribute.id.name, extents.x, extents.y, extents.z, *rest])

    monkeypatch.setattr(hip, "hipDrvLaunchKernelEx", launch)
    device.launch_clusters((2, 3, 1), "function", 4, 6, 1, 32, 1, 2, 512, 77, "table", None)
    assert seen == [6, 2, 512, 77, 1, "hipLaunchAttributeClusterDimension", 2, 3, 1, "function", "table", None]
