"""out[to[i]] = table[source[i]], for rows of four floats: a gather into registers and a scatter out of them."""

import numpy as np

import flydsl.compiler as flyc
import flydsl.expr as fx

THREADS, ROWS_A_THREAD, WIDTH = 64, 2, 4


@flyc.kernel
def move_kernel(table: fx.Tensor, source: fx.Tensor, to: fx.Tensor, out: fx.Tensor):
    first = (fx.block_idx.x * THREADS + fx.thread_idx.x) * ROWS_A_THREAD
    reads, writes = (fx.make_rmem_tensor(ROWS_A_THREAD, fx.Int32) for _ in range(2))
    exists = fx.make_rmem_tensor(ROWS_A_THREAD, fx.Boolean)
    for row in fx.range_constexpr(ROWS_A_THREAD):
        exists[row] = first + row < fx.size(source).unpack()
        if exists[row]:
            reads[row], writes[row] = source[first + row] * WIDTH, to[first + row] * WIDTH

    # One call of the atom moves one row, and `pred` switches off the calls past the end.
    atom = fx.make_copy_atom(fx.UniversalCopy128b(), fx.Float32)
    rows = fx.make_rmem_tensor((WIDTH, ROWS_A_THREAD), fx.Float32)
    fx.gather(atom, fx.get_iter(table), reads, rows, pred=exists)
    fx.scatter(atom, rows, fx.get_iter(out), writes, pred=exists)


@flyc.jit
def move(table: fx.Tensor, source: fx.Tensor, to: fx.Tensor, out: fx.Tensor):
    blocks = fx.ceildiv(fx.size(source).unpack(), THREADS * ROWS_A_THREAD)
    move_kernel(table, source, to, out).launch(grid=blocks, block=THREADS)


def main():
    rng = np.random.default_rng(0)
    table = rng.standard_normal((50, WIDTH), np.float32)
    source, to = rng.integers(0, 50, 201, np.int32), rng.permutation(201).astype(np.int32)
    out = np.full((201, WIDTH), np.nan, np.float32)
    move(table, source, to, out)
    np.testing.assert_array_equal(out[to], table[source])
    print("The results match NumPy.")


if __name__ == "__main__":
    main()
