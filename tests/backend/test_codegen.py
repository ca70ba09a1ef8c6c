"""Code generation from kernels written straight in MLIR."""

import re
import threading

import pytest

from flydsl import CompileError, TargetError
from flydsl.abi import KernelIR
from flydsl.backend.amd import elf, linker
from flydsl.backend.codegen.pipeline import Pipeline
from flydsl.backend.codegen.registry import get_backend
from flydsl.backend.codegen.resources import Usage, resources
from flydsl.backend.nvidia import ptxas
from flydsl.targets import TARGETS
from tests.support.targets import ISAS

every_target = pytest.mark.parametrize("target", ISAS)
needs_ptxas = pytest.mark.skipif(ptxas.find_ptxas() is None, reason="needs ptxas")

MULTIPLY_THEN_ADD = """
    %a = llvm.load %p : !llvm.ptr<1> -> {0}
    %b = llvm.load %q : !llvm.ptr<1> -> {0}
    %product = arith.mulf %a, %b : {0}
    %sum = arith.addf %product, %a : {0}
    llvm.store %sum, %p : {0}, !llvm.ptr<1>
"""


def compile_kernel(ir, observer=None):
    return get_backend(arch=ir.target.name).compile(ir, observer)


def kernel(target, body, declarations="", shared=0):
    target = TARGETS[target]
    marker = "rocdl.kernel" if target.vendor == "amd" else "nvvm.kernel"
    text = f"""module {{ gpu.module @kernels {{ {declarations}
        llvm.func @probe(%p: !llvm.ptr<1>, %q: !llvm.ptr<1>) attributes {{{marker}}} {{
        {body}
        llvm.return }} }} }}"""
    return KernelIR("probe", target, text, ("ptr", "ptr"), (256, 1, 1), static_shared_bytes=shared)


@every_target
@pytest.mark.parametrize("type_", ["f32", "f64", "f16", "vector<4xf32>", "vector<2xf16>"])
def test_a_product_and_a_sum_are_rounded_separately(target, type_):
    assembly = compile_kernel(kernel(target, MULTIPLY_THEN_ADD.format(type_))).assembly
    assert not re.search(r"\b[sv]_\w*(fma|mad|mac)|\bfma\.", assembly)
    if target.startswith("sm_"):  # without .rn, ptxas would contract them
        assert re.search(r"mul\.rn\.f", assembly) and re.search(r"add\.rn\.f", assembly)
    else:
        assert re.search(r"[sv]_\w*mul_f", assembly) and re.search(r"[sv]_\w*add_f", assembly)


@every_target
def test_denormals_are_kept(target):
    assembly = compile_kernel(kernel(target, MULTIPLY_THEN_ADD.format("f32"))).assembly
    if target.startswith("sm_"):
        assert "mul.rn.f32" in assembly and ".ftz" not in assembly
    else:
        assert re.findall(r"amdhsa_float_denorm_mode_\w+ (\d)", assembly) == ["3", "3"]


@every_target
def test_an_array_that_a_loop_indexes_stays_in_registers(target):
    pointer = "!llvm.ptr<5>" if target.startswith("gfx") else "!llvm.ptr"
    body = f"""
        %zero = arith.constant 0 : i32
        %one = arith.constant 1 : i32
        %eight = arith.constant 8 : i32
        %array = llvm.alloca %eight x f32 : (i32) -> {pointer}
        scf.for %i = %zero to %eight step %one : i32 {{
            %from = llvm.getelementptr %p[%i] : (!llvm.ptr<1>, i32) -> !llvm.ptr<1>, f32
            %to = llvm.getelementptr %array[%i] : ({pointer}, i32) -> {pointer}, f32
            %value = llvm.load %from : !llvm.ptr<1> -> f32
            llvm.store %value, %to : f32, {pointer}
        }}
        %all = llvm.load %array {{alignment = 4}} : {pointer} -> vector<8xf32>
        llvm.store %all, %q : vector<8xf32>, !llvm.ptr<1>"""
    stages = {}
    binary = compile_kernel(kernel(target, body), stages.__setitem__)
    assert "alloca" in stages["translated.ll"] and "alloca" not in stages["optimized.ll"]
    assert binary.usage.scratch_bytes in (0, None) and ".local" not in binary.assembly


def test_an_error_in_llvm_is_an_exception_and_the_next_kernel_compiles():
    lacking = """%a = llvm.load %p : !llvm.ptr<1> -> f32
        %b = llvm.call_intrinsic "llvm.amdgcn.tanh"(%a) : (f32) -> f32
        llvm.store %b, %q : f32, !llvm.ptr<1>"""
    with pytest.raises(CompileError, match=r"(?s)test_codegen.py:\d+: LLVM cannot compile probe for gfx942.*tanh"):
        compile_kernel(kernel("gfx942", lacking))
    assert "v_tanh_f32" in compile_kernel(kernel("gfx1250", lacking)).assembly


@pytest.mark.parametrize("target", ["gfx942", "sm_90"])
def test_an_undefined_function_is_named(target):
    with pytest.raises(CompileError, match="nothing defines absent"):
        compile_kernel(kernel(target, "llvm.call @absent() : () -> ()", "llvm.func @absent()"))


def test_too_much_shared_memory_is_refused():
    with pytest.raises(TargetError, match="65,537 B of shared memory; gfx942 has 65,536 B"):
        compile_kernel(kernel("gfx942", "", shared=65537))


def test_bad_mlir_is_an_exception():
    with pytest.raises(CompileError, match="not valid MLIR"):
        compile_kernel(kernel("gfx942", "%x = arith.addf %p, %q : f32"))


def test_threads_compile_at_once_and_each_gets_its_own_answer():
    results = {}

    def work(name):
        results[name] = compile_kernel(kernel(name, MULTIPLY_THEN_ADD.format("f32"))).assembly

    threads = [threading.Thread(target=work, args=(name,)) for name in ("gfx942", "gfx1100", "sm_80")]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(results) == 3 and all(name in assembly for name, assembly in results.items())


def test_a_code_object_is_a_shared_object_that_exports_its_descriptor():
    image = compile_kernel(kernel("gfx950", MULTIPLY_THEN_ADD.format("f32"))).image
    sections = elf.read_sections(image)
    exported = {symbol.name: symbol for symbol in elf.read_symbols(image, sections, elf.SHT_DYNSYM)}
    assert int.from_bytes(image[16:18], "little") == linker.ET_DYN
    descriptor = exported["probe.kd"]
    at = descriptor.value - sections[descriptor.shndx].addr + sections[descriptor.shndx].offset
    assert descriptor.value + int.from_bytes(image[at + 16 : at + 24], "little", signed=True) == exported["probe"].value
    with pytest.raises(CompileError, match="not a relocatable object"):
        linker.link_alone(image)


@needs_ptxas
@pytest.mark.parametrize("target", ["sm_80", "sm_90"])
def test_ptxas_takes_the_ptx(target):
    usage = ptxas.assemble(compile_kernel(kernel(target, MULTIPLY_THEN_ADD.format("f32"))).assembly, "probe")
    assert 0 < usage.registers <= 32 and usage.spills == 0


@pytest.mark.parametrize(
    ("target", "usage", "threads", "blocks", "limiter"),
    [
        ("gfx942", Usage(24, 20), 256, 8, "threads"),
        ("gfx942", Usage(130, 20), 256, 3, "VGPR"),
        ("gfx942", Usage(24, 104), 256, 7, "SGPR"),
        ("gfx942", Usage(24, 20, static_shared_bytes=20000), 256, 3, "LDS"),
        ("gfx1100", Usage(97, 20), 128, 12, "VGPR"),
        ("sm_90", Usage(168), 384, 1, "registers"),
        ("sm_90", Usage(32, static_shared_bytes=76 * 1024), 128, 2, "shared memory"),
        ("sm_90", Usage(16), 32, 32, "blocks"),
    ],
)
def test_occupancy_and_its_limiter(target, usage, threads, blocks, limiter):
    found = resources(TARGETS[target], usage, threads)
    assert (found.blocks_per_unit, found.limiter, found.occupancy) == (blocks, limiter, blocks * threads / 2048)
    assert f"limited by {limiter}" in str(found)


@pytest.mark.parametrize("target", [name for name in TARGETS if name.startswith("gfx")])
def test_occupancy_agrees_with_llvm_when_registers_limit_it(target):
    body = """%a = llvm.load volatile %p : !llvm.ptr<1> -> vector<128xi32>
        llvm.inline_asm has_side_effects "", "~{v139}" : () -> ()
        llvm.store %a, %q : vector<128xi32>, !llvm.ptr<1>"""
    binary = compile_kernel(kernel(target, body))
    found = resources(TARGETS[target], binary.usage, 4 * TARGETS[target].wave)
    assert found.limiter == "VGPR" and found.registers >= 140
    assert found.blocks_per_unit == int(re.search(r"; Occupancy: (\d+)", binary.assembly)[1])


@pytest.mark.parametrize("target", ["gfx950", "gfx1250"])
def test_a_code_object_needs_no_listing_and_agrees_with_it(target):
    body = """%a = llvm.load volatile %p : !llvm.ptr<1> -> vector<160xi32>
        %n = llvm.mlir.constant(1000 : i32) : i32
        %array = llvm.alloca %n x i32 : (i32) -> !llvm.ptr<5>
        %i = llvm.load %p : !llvm.ptr<1> -> i32
        %at = llvm.getelementptr %array[%i] : (!llvm.ptr<5>, i32) -> !llvm.ptr<5>, i32
        llvm.store volatile %n, %at : i32, !llvm.ptr<5>
        %tile = llvm.mlir.addressof @tile : !llvm.ptr<3>
        llvm.store volatile %n, %tile : i32, !llvm.ptr<3>
        llvm.store volatile %a, %q : vector<160xi32>, !llvm.ptr<1>"""
    ir = kernel(target, body, "llvm.mlir.global internal @tile() {addr_space = 3 : i32} : !llvm.array<70000 x i8>")
    listed, brief = compile_kernel(ir), get_backend(arch=target).compile(ir, listing=False)
    assert (brief.image, brief.usage, brief.assembly) == (listed.image, listed.usage, "")
    said = {name: int(count) for name, count in re.findall(r"\.(\w+): +(\d+)$", listed.assembly, re.MULTILINE)}
    spills, scratch = said["vgpr_spill_count"] + said["sgpr_spill_count"], said["private_segment_fixed_size"]
    assert brief.usage == Usage(said["vgpr_count"], said["sgpr_count"], spills, scratch, 70000) and scratch >= 4000


def test_unknown_registers_are_not_guessed():
    found = resources(TARGETS["sm_90"], Usage(static_shared_bytes=16), 128, 16)
    assert found.occupancy is None and str(found).startswith("registers unknown") and found.shared_bytes == 32


def test_a_pipeline_is_built_fluently_and_runs():
    first = Pipeline().canonicalize(top_down=False)
    both = Pipeline().nested("func.func", first.cse())
    assert str(first) == "builtin.module(canonicalize{top-down=false})"
    text = "func.func @f(%a: i32) -> i32 { %z = arith.constant 0 : i32 %b = arith.addi %a, %z : i32 return %b : i32 }"
    stages = {}
    assert "addi" not in both.run(text, stages.__setitem__)
    assert list(stages) == ["canonicalize", "cse"]
    with pytest.raises(CompileError, match="no-such-pass"):
        Pipeline().no_such_pass().run(text)
