"""The smaller names that programs for ROCm/FlyDSL use."""

import re

import numpy as np
import pytest

import flydsl.compiler as flyc
import flydsl.expr as fx
from flydsl import ArgumentError, DeviceError, TargetError
from flydsl.autotune import do_bench
from flydsl.expr.rocdl import cluster
from flydsl.utils.smem_allocator import check_smem_capacity
from tests.support.one_kernel import run


@fx.struct
class Tuning:
    depth: fx.Constexpr[int]
    slots: fx.Array[fx.Int32, 8]


def test_type_names_make_and_recognise_values():
    copy = fx.CopyOpUniversalCopyType.get(64)
    assert copy == fx.UniversalCopy64b() and isinstance(copy, fx.CopyOpUniversalCopyType)
    assert not isinstance(copy, fx.rocdl.CopyOpCDNA3BufferCopyType)
    assert fx.CopyOpUniversalAtomicType.get(1, fx.T.i32) == fx.UniversalAtomicMax(fx.Int32)
    assert fx.PointerType.get(fx.Float8E5M2.ir_type).element_type is fx.Float8E5M2
    assert fx.is_specializable_struct_type(fx.Struct["inner":Tuning])
    assert not fx.is_specializable_struct_type(fx.Struct["a" : fx.Int32])
    union = fx.Union["a" : fx.Int32]
    assert fx.is_composite_type(union) and not fx.is_struct_type(union) and not fx.is_composite_type(fx.Int32)
    assert fx.is_generic_address_space(fx.AddressSpace.Shared, fx.AddressSpace.Shared)
    assert not fx.is_target_address_space(fx.AddressSpace.Shared, fx.rocdl.enum.TargetAddressSpace.BufferDesc)
    assert [int(each) for each in fx.Tuple3D("xyz".index)] == [0, 1, 2]


def test_a_swizzle_of_coordinates():
    swizzle = fx.static(fx.CoordSwizzleType.get(2, 1, [0], 2, [1]))
    layout = fx.make_composed_layout(swizzle, fx.make_identity_layout((8, 16)))
    assert [layout(row, 5).unpack() for row in (1, 2, 7)] == [(1, 5), (2, 5 ^ 4), (7, 5 ^ 12)]


def test_a_field_of_storage_may_be_replaced_by_its_handle(target):
    def body(out):
        storage = fx.SharedAllocator().allocate(Tuning)
        storage.slots = storage.slots.peek()
        storage.slots[fx.thread_idx.x] = fx.thread_idx.x
        fx.barrier()
        out[fx.thread_idx.x] = storage.slots[7 - fx.thread_idx.x]
        with pytest.raises(ArgumentError, match="assigning stores nothing"):
            storage.slots = 1

    run(body, out := np.full(8, -1, np.int32), block=8)
    assert out.tolist() == list(range(8))[::-1]


@pytest.mark.parametrize("target", ["gfx1250"])
def test_a_blocks_place_in_its_cluster(target):
    @flyc.kernel
    def kernel(out):
        cluster.cluster_barrier()
        x, y = cluster.compute_cluster_position()
        if cluster.is_wave_leader():
            out[fx.block_idx.y, fx.block_idx.x] = 10 * y + x + 100 * (fx.thread_idx.x // 32)

    out = np.full((3, 4), -1, np.int32)
    flyc.jit(lambda out: kernel(out).launch(grid=(4, 3), block=64, cluster=(2, 3)))(out)
    assert out.tolist() == [[0, 1] * 2, [10, 11] * 2, [20, 21] * 2]


def test_pictures_become_pages_of_one_typst_file(tmp_path):
    (path := tmp_path / "layouts.typ").write_text("stale")
    fx.utils.print_typst(fx.make_layout((2, 3), (30, 7)), file=path)
    fx.utils.print_typst(fx.make_mma_atom(fx.rocdl.MFMA(16, 16, 4, fx.Float32)), file=path)
    setup, layout, atom = path.read_text().split("#pagebreak")
    assert setup.startswith("#set page") and re.findall(">(37|44)<", layout) == ["37", "44"] and ">T63<" in atom


def test_limits_and_timing_without_a_gpu(monkeypatch):
    check_smem_capacity(65537, "gfx950")
    with pytest.raises(TargetError, match="gfx942 has 65,536 B"):
        check_smem_capacity(65537, "gfx942")
    monkeypatch.setenv("FLYDSL_DEVICE", "simulator")
    with pytest.raises(DeviceError, match="needs a GPU"):
        do_bench(print)


@pytest.mark.emulated
def test_do_bench_times_each_run(device):
    calls = []
    low, high = do_bench(lambda: calls.append(run(lambda x: x.iter.store(1), np.zeros(1))), 1, 3, [0, 1])
    assert len(calls) == 4 and 0 < low <= high
