"""Programs in FLIR, the language's earlier form."""

import flydsl._mlir.extras.types as T
import numpy as np
import pytest

import flydsl
from flydsl.compiler.pipeline import Pipeline
from flydsl.dialects.ext import arith, flir


class Layouts(flir.MlirModule):
    @flir.jit
    def size(self: flir.T.i64):
        return flir.size(flir.make_layout(flir.make_shape(8, 16), flir.make_stride(1, 8)))

    @flir.jit
    def offset(self: flir.T.i64, row: T.index(), column: lambda: T.index()):
        layout = flir.make_layout(flir.make_shape(8, 16), flir.make_stride(1, 8))
        return flir.crd2idx(flir.make_coord(row, column), layout), flir.rank(layout)


def test_a_host_function_returns_what_it_computes_from_a_layout():
    module = Layouts().module
    functions = flydsl.compile(module)
    assert (functions.size(), functions.offset(3, 5), functions.offset(7, 15)) == (128, (43, 2), (127, 2))
    assert "return %c128_i32" in str(Pipeline().flir_to_standard().canonicalize().run(module))
    with pytest.raises(flydsl.ArgumentError, match="it has offset, size"):
        functions()


def vector():
    return T.memref(T.dynamic(), T.f32())


def matrix():
    return T.memref(T.dynamic(), T.dynamic(), T.f32())


def parts(tensors, shape, strides, threads, values, block):
    order = tuple(reversed(range(len(shape))))
    thread_layout, value_layout = (flir.make_ordered_layout(each, order=order) for each in (threads, values))
    atom = flir.make_copy_atom(T.f32(), vector_size=4)
    tiled = flir.make_tiled_copy_tv(atom, thread_layout, value_layout, thr_shape=threads, val_shape=values)
    tile = tuple(many * each for many, each in zip(threads, values, strict=True))
    whole = [flir.make_tensor(each, shape=shape, strides=strides) for each in tensors]
    mine = tiled.get_slice(flir.thread_idx("x"))
    *sources, destination = (flir.zipped_divide(each, tile)[block] for each in whole)
    return tiled, *map(mine.partition_S, sources), mine.partition_D(destination)


def fetched(tiled, part):
    flir.copy(tiled, part, fragment := flir.make_fragment_like(part, T.f32()))
    return fragment


class VectorSum(flir.MlirModule):
    GPU_MODULE_NAME = "sums"
    GPU_MODULE_TARGETS = ('#rocdl.target<chip = "gfx942">',)

    @flir.kernel
    def add(self: flir.T.i64, x: vector, y: vector, out: vector, n: T.index):
        tiled, x, y, out = parts((x, y, out), (n,), (1,), (256,), (8,), (flir.block_idx("x"),))
        left, right = fetched(tiled, x), fetched(tiled, y)
        for k in range(8):
            left[(k,)] = left[(k,)] + right[(k,)]
        flir.copy(tiled, left, out)

    @flir.jit
    def __call__(self: flir.T.i64, x: vector, y: vector, out: vector, n: T.index):
        one = arith.index(1)
        grid = ((n + 2047) // arith.index(2048), one, one)
        flir.gpu_ext.LaunchFuncOp(["sums", "add"], grid, (arith.index(256), one, one), kernel_operands=[x, y, out, n])


class MatrixSum(flir.MlirModule):
    @flir.kernel
    def add(self: flir.T.i64, x: matrix, y: matrix, out: matrix, m: T.index, n: T.index):
        block = flir.block_idx("y"), flir.block_idx("x")
        tiled, x, y, out = parts((x, y, out), (m, n), (n, 1), (4, 32), (4, 4), block)
        left, right = fetched(tiled, x), fetched(tiled, y)
        wanted = flir.make_rmem_tensor(tiled.val_shape, T.bool())
        for k in flir.range_constexpr(16):
            place = out.offsets_from_linear(k)
            left[place] = left[place] + right[place]
            wanted[place] = out.coords_from_linear(k)[1] != 5
        flir.copy(tiled, left, out, pred=wanted)

    @flir.jit
    def run(self: flir.T.i64, x: matrix, y: matrix, out: matrix, m: T.index, n: T.index):
        self.add(x, y, out, m, n).launch(grid=((n + 127) // 128, (m + 15) // 16), block=128)


def operands(*shape):
    x, y = np.random.default_rng(0).standard_normal((2, *shape)).astype(np.float32)
    return x, y, np.full(shape, np.nan, np.float32)


@pytest.mark.emulated
def test_a_vector_sum_of_any_length(target):
    add = flydsl.compile(VectorSum().module)
    for n in 4096, 2051, 3:
        x, y, out = operands(n + 2)
        add(x, y, out, n)
        np.testing.assert_array_equal(out, [*(x + y)[:n], np.nan, np.nan])


def test_a_matrix_sum_with_a_predicate(target):
    add = flydsl.compile(MatrixSum().module)
    for shape in (32, 256), (19, 131):
        x, y, out = operands(*shape)
        add(x, y, out, *shape)
        np.testing.assert_array_equal(out, np.where(np.arange(shape[1]) == 5, np.nan, x + y))


def test_a_pipeline_takes_a_module_to_a_binary():
    module = VectorSum().module
    assert 'gpu.module @sums [#rocdl.target<chip = "gfx942">]' in str(module) and "llvm.func @add(" in str(module)
    pipeline = Pipeline().flir_to_standard().canonicalize().cse().rocdl_attach_target(chip="gfx942")
    pipeline = pipeline.Gpu(Pipeline().convert_gpu_to_rocdl(runtime="HIP")).gpu_to_llvm().lower_to_llvm()
    text = str(pipeline.gpu_module_to_binary(format="bin").run(module))
    assert "gpu.binary @sums" in text and "\\7FELF" in text and "llvm.func @__call__(" in text


@pytest.mark.parametrize(
    ("wrong", "words"),
    [
        (lambda x: (x.astype(np.float64), x, x, 8), "x: expected a memref<.xf32>, but found float64"),
        (lambda x: (x, x[::2], x, 4), "y: a memref is contiguous"),
        (lambda x: (x, x, x, 1.5), "n: expected a number"),
        (lambda x: (x, x, x), "cannot take 3 arguments"),
    ],
)
def test_arguments_must_fit_their_annotations(wrong, words):
    with pytest.raises(flydsl.ArgumentError, match=words):
        flydsl.compile(VectorSum().module)(*wrong(np.zeros(8, np.float32)))
