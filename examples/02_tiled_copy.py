"""B = A, a tile for each block. A tiled copy says which thread moves which elements, 16 bytes at a time."""

import numpy as np

import flydsl.compiler as flyc
import flydsl.expr as fx

TILE = (32, 64)


@flyc.kernel
def copy_kernel(a: fx.Tensor, b: fx.Tensor):
    block = (fx.block_idx.x, fx.block_idx.y)
    a_tile, b_tile = fx.local_tile(a, TILE, block), fx.local_tile(b, TILE, block)

    # 8 x 16 threads, each with 1 x 4 values, cover 8 x 64 elements; the partitions repeat that down the tile.
    atom = fx.make_copy_atom(fx.UniversalCopy128b(), fx.Float32)
    threads, values = fx.make_layout((8, 16), (16, 1)), fx.make_layout((1, 4), (4, 1))
    mine = fx.make_tiled_copy_tv(atom, threads, values).get_slice(fx.thread_idx.x)
    source, destination = mine.partition_S(a_tile), mine.partition_D(b_tile)

    registers = fx.make_fragment_like(source)
    fx.copy(atom, source, registers)
    fx.copy(atom, registers, destination)


@flyc.jit
def copy(a: fx.Tensor, b: fx.Tensor):
    """For row-major matrices of whole tiles."""
    rows, columns = a.shape.unpack()
    copy_kernel(a, b).launch(grid=(rows // TILE[0], columns // TILE[1]), block=128)


def main():
    a = np.random.default_rng(0).standard_normal((96, 128), np.float32)
    b = np.full_like(a, np.nan)
    copy(a, b)
    np.testing.assert_array_equal(b, a)
    print("The results match NumPy.")


if __name__ == "__main__":
    main()
