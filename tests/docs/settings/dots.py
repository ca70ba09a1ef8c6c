import numpy as np

import flydsl.compiler as flyc
import flydsl.expr as fx
import flydsl.graph as fg

# block: from flydsl.schedule import MmaTile

product, side = fg.jit(lambda a, b: fg.gelu((a @ b).named("acc")).named("out")), fg.spec((256, 256), fg.float16)
for schedule in (big_tiles, same_as_a_record):
    plan = product.compile(side, side, schedule=schedule).kernels[0].plan
    assert (plan.bm, plan.bn, plan.bk, plan.warps_m, plan.warps_n, plan.stages) == (128, 128, 32, 2, 2, 2)

M, N, K = 70, 40, 72
# block: from flydsl import blocks

a, b = np.split(np.random.default_rng(0).standard_normal((M + N, K)).astype(np.float16), [M])
launch(a, b, out := np.full((M, N), np.nan, np.float32))
np.testing.assert_allclose(out, np.maximum(a.astype(float) @ b.T, 0), atol=1e-4)
