"""Waits that the hardware needs and LLVM 22 leaves out. Neither the simulator nor the emulator would miss them."""

import itertools
import re

import numpy as np
import pytest

import flydsl.expr as fx
import flydsl.graph as fg
from flydsl.schedule import MmaTile
from tests.support.one_kernel import compiled, run


def store_at_a_wave_offset(out):
    lane, registers = fx.thread_idx.x, fx.make_rmem_tensor(4, fx.Int32)
    registers.store(fx.Vector.from_elements([lane] * 4))
    start = fx.rocdl.make_buffer_tensor(out, max_size=False).iter + fx.where(lane == 1, -4, 4 * lane)
    atom = fx.make_copy_atom(fx.rocdl.BufferCopy128b(), fx.Int32)
    fx.copy(atom, registers, start.view(fx.make_layout(4, 1)), soffset=(fx.block_idx.x + 1) * 100)


@pytest.mark.emulated
@pytest.mark.parametrize("target", ["gfx942", "gfx950"])
def test_a_wide_store_has_no_offset_in_a_scalar_register(target):
    code = compiled(store_at_a_wave_offset, target, "int32").assembly
    assert re.findall(r"buffer_store_dwordx4 .*, (\w+) offen", code) == ["0"]
    run(store_at_a_wave_offset, out := np.full(112, -1, np.int32), block=64)
    assert out.tolist() == [-1] * 100 + [0] * 4 + [-1] * 4 + [2] * 4  # the negative offset does not wrap into range


@pytest.mark.parametrize(("atom", "is_padded"), [((32, 32, 64), True), (None, False)])
def test_only_a_kernel_with_the_longest_mfma_is_padded(atom, is_padded):
    x, plan = fg.spec((128, 128), fg.float8_e4m3fn), MmaTile(bm=64, bn=64, splits=1, atom=atom)
    program = fg.jit(lambda a, b: a @ b.T).compile(x, x, target="gfx950", schedule=lambda s: s.outputs[0].plan(plan))
    names = re.findall(r"(?m)^\t([sv]_\w+)", program.kernels[0].assembly)
    pairs = [(first, second) for first, second in itertools.pairwise(names) if second.startswith("v_")]
    assert all(first == "s_nop" for first, _ in pairs) == is_padded
