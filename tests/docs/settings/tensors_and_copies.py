import ml_dtypes
import numpy as np

import flydsl.compiler as flyc
import flydsl.expr as fx

# block: @flyc.kernel

x, out = np.random.default_rng(0).standard_normal((2, 48)).astype(ml_dtypes.bfloat16)
expected = np.concatenate([x[:40] * 2, out[40:]])
flyc.jit(lambda x, out, n: double(x, out, n).launch(block=256))(x, out, 40)
np.testing.assert_array_equal(out, expected)


@flyc.kernel
def guarded(x, out):
    tile, block, k = (4, 4), (1, 1), 0
    copy = fx.make_tiled_copy_tv(
        fx.make_copy_atom(fx.UniversalCopy32b(), x.dtype), fx.make_layout((4, 4), (4, 1)), fx.make_layout((1, 1))
    )
    thread_copy = copy.get_slice(fx.thread_idx.x)
    # block: where = fx.make_view
    out[fx.thread_idx.x] = inside


out = np.full(16, -1, np.int32)
flyc.jit(lambda x, out: guarded(x, out).launch(block=16))(np.zeros((7, 6), np.float32), out)
np.testing.assert_array_equal(out.reshape(4, 4), np.pad(np.ones((3, 2)), ((0, 1), (0, 2))))


@flyc.kernel
def staged(out):
    layout = fx.make_layout((64, 64))
    # block: @fx.struct
    tile[63, 63] = 3.0
    out[0], out[1] = tile[63, 63], storage.total.peek()


flyc.jit(lambda out: staged(out).launch(block=1))(out := np.full(2, np.nan, np.float32))
assert out.tolist() == [3, 0]
