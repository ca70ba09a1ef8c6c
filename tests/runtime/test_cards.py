"""Cards that are smaller than their target's usual one, or that the table does not list."""

import re

import numpy as np
import pytest

import flydsl
import flydsl.graph as fg
from flydsl import TargetError
from flydsl.backend.nvidia import ptxas
from flydsl.runtime import placement
from flydsl.runtime.arrays import memory
from flydsl.schedule import MmaTile
from flydsl.schedule.ir.buffers import row_major
from flydsl.targets import TARGETS, target_of_chip
from tests.support.fake_cuda import fake_card

LINEAR = fg.jit(lambda a, b: a @ b.T)
SQUARE = fg.spec((4096, 4096), fg.bfloat16)


def on(card, spec):
    return memory.allocator("dlpack", card.gpu, spec.dtype, spec.shape, row_major(spec.shape))()[0]


def launches(card, function, *specs):
    """The grid and the dynamic shared memory of each, as the driver gets them."""
    card.log = []
    function(*(on(card, spec) for spec in specs))
    return [entry[2:] for entry in card.log if entry[0] == "launch"]


@pytest.mark.parametrize("units", [114, 78])
def test_a_persistent_grid_fits_the_card(units):
    heads = fg.spec((4, 32, 4096, 64), fg.bfloat16)
    with fake_card(units=units) as card:
        ((product, _),) = launches(card, fg.jit(LINEAR.function), SQUARE, SQUARE)
        ((attention, _),) = launches(card, fg.jit(lambda *qkv: fg.flash_attention(*qkv)), heads, heads, heads)
    assert 0.85 * units <= product[0] <= units and attention == (units, 1, 1)


@pytest.mark.parametrize(("capability", "name"), [(86, "sm_86"), (88, "sm_86"), (121, "sm_120")])
def test_a_default_product_launches_with_99_kib(capability, name):
    with fake_card(capability=capability, units=28, shared_kib=99) as card:
        ((_, shared),) = launches(card, fg.jit(LINEAR.function), SQUARE, SQUARE)
        assert card.gpu.target.name == placement.default_target().name == name and 0 < shared <= 99 << 10


def test_a_saved_program_runs_on_a_smaller_card_or_is_refused_before_any_launch(tmp_path):
    def doubled(a, b):
        return ((a * 2).named("twice") @ b.T).named("y")

    def schedule(stages):
        return lambda s: (s["twice"].compute_root(), s["y"].plan(MmaTile(bm=128, bn=128, bk=64, stages=stages)))

    small = fg.spec((256, 512), fg.bfloat16)
    for stages in (2, 4):
        fg.jit(doubled).compile(small, small, target="sm_80", schedule=schedule(stages)).save(tmp_path / str(stages))
    with fake_card(capability=89, units=58, shared_kib=99) as card:
        with pytest.raises(TargetError, match=r"needs 131,072 B .* has 101,376 B; compile it again for sm_89"):
            launches(card, flydsl.load(tmp_path / "4"), small, small)
        assert card.launches == 0
        program = flydsl.load(tmp_path / "2")
        assert len(launches(card, program, small, small)) == len(program.kernels)


def test_a_saved_program_keeps_its_card(tmp_path):
    with fake_card(capability=87, units=16, shared_kib=163):
        fg.jit(lambda x: x + 1).compile(fg.spec((8,), fg.int32)).save(tmp_path / "p")
    target = flydsl.load(tmp_path / "p", target="sm_86").target
    assert (target.name, target.units, target.shared_bytes) == ("sm_86", 16, 163 << 10)


def test_which_binaries_a_chip_takes():
    def taken(name):
        return " ".join(other for other in TARGETS if TARGETS[name].runs(TARGETS[other]))

    assert taken("sm_86") == "sm_80 sm_86" and taken("sm_90") == "sm_80 sm_86 sm_89 sm_90"
    assert taken("sm_100") == "sm_80 sm_86 sm_89 sm_100" and taken("gfx1101") == "gfx1101"


def test_unlisted_chips():
    assert [target_of_chip(chip) for chip in ("sm_75", "gfx1030", "gfx908", "gfx1170")] == [None] * 4
    assert target_of_chip("sm_103").name == "sm_100"
    a, b = np.random.default_rng(0).integers(-4, 4, (2, 32, 32)).astype(np.float16)
    program = LINEAR.compile(a, b, target="gfx1103")
    (kernel,) = program.kernels
    assert "amdhsa--gfx1103" in kernel.assembly and "v_wmma" in kernel.assembly
    np.testing.assert_array_equal(program(a, b), a @ b.T)


def test_a_value_for_a_target_serves_its_relatives():
    function = fg.jit(lambda x: fg.per_target(x, sm_80=x + 1, sm_120=x + 2, gfx1100=x + 3))
    x = np.zeros(1, np.int32)
    chosen = {name: function.compile(x, target=name)(x)[0] for name in ("sm_89", "sm_90", "sm_120", "gfx1151")}
    assert chosen == {"sm_89": 1, "sm_90": 0, "sm_120": 2, "gfx1151": 3}


def test_rocms_override_may_name_a_chip_without_a_target(monkeypatch):
    usual = placement.default_target()
    monkeypatch.setenv("HSA_OVERRIDE_GFX_VERSION", "10.3.0")
    assert placement.default_target() == usual


FP8 = fg.spec((128, 128), fg.float8_e4m3fn)


@pytest.mark.parametrize(
    ("chip", "function", "specs", "version"),
    [
        ("sm_90", LINEAR, (SQUARE, SQUARE), "8.0"),
        ("sm_90", LINEAR, (fg.spec((4096, 4096), FP8.dtype),) * 2, "8.0"),
        ("sm_90", fg.jit(lambda x: fg.softmax(x)), (fg.spec((2048, 131072), fg.bfloat16),), "8.1"),
        ("sm_90", LINEAR, (fg.spec((8, 128), fg.float8_e4m3fn), FP8), "8.4"),
        ("sm_89", fg.jit(lambda x: x + 1), (SQUARE,), "8.0"),
        ("sm_89", LINEAR, (FP8, FP8), "8.1"),
        ("sm_120", fg.jit(lambda x: x + 1), (SQUARE,), "8.7"),
    ],
)
def test_ptx_asks_for_the_lowest_version_that_will_do(chip, function, specs, version):
    ptx = function.compile(*specs, target=chip).kernels[0].assembly
    (asked,) = re.findall(r"^\.version (\S+)", ptx, re.MULTILINE)
    assert asked == version
    if ptxas.assemble(ptx, "kernel") is not None and asked != "8.0":
        older = ptx.replace(f".version {asked}", f".version {float(asked) - 0.1:.1f}")
        with pytest.raises(flydsl.CompileError, match=r"(?i)version"):
            ptxas.assemble(older, "kernel")
